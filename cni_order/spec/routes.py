"""The kernel's routes and routing rules, as values."""

from __future__ import annotations

from .addresses import Cidr
from .results import MAIN_TABLE
from .value import comparable


@comparable
class Route:
    destination: Cidr
    source: Cidr | None
    gateway: Cidr | None = None
    table: int = MAIN_TABLE


@comparable
class RoutingRule:
    """`local` is `iif lo`: packets of this namespace's own, and the reverse path of packets for it."""

    version: int
    priority: int
    table: int
    source: Cidr | None = None
    local: bool = False
    mark: tuple[int, int] = (0, 0)  # Value and mask.
    finds_source: bool = False  # IPv6: match too if no source is chosen yet and the route would give this one.
    by_kernel: bool = True  # Its protocol, which those that we add claim too.

    def __str__(self) -> str:
        mark = " fwmark {:#x}/{:#x}".format(*self.mark) if self.mark[1] else ""
        return f"from {self.source or 'all'}{mark}{' iif lo' * self.local} lookup {self.table}"
