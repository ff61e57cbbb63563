"""The firewall rules of host links: a module for each back end, each with the functions of `Backend`.

`released` is apart. It serves the links that release 0.1 made, which have chains of their own.
"""

from __future__ import annotations

from importlib import import_module

from ...config.hostlink import IPTABLES, NFTABLES
from ...context import Context
from ...spec.digest import sha512

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Protocol

    from ...host.netns import Netns
    from ...records.link import LinkPlan
    from ..policy import Policies

    class Backend(Protocol):
        def sync(self, context: Context, policies: Policies, write: bool) -> list[str]:
            """Say how the host's rules differ from those of these policies, and put that right if told to `write`."""

        def sync_container(self, context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
            """The same for a container's own rules, of which there are none unless it keeps its clients' addresses."""

        def numbers(self, context: Context) -> set[int]:
            """The policies that have rules."""

        def remove(self, context: Context, numbers: Collection[int]) -> None: ...

        def describe(self, context: Context, number: int) -> list[str]: ...

        def shared(self, context: Context) -> list[str]:
            """What outlives all policies, in words."""

        def remove_shared(self, context: Context) -> None: ...


NAMES = (IPTABLES, NFTABLES)


def named(name: str) -> Backend:
    return import_module(f".{name}", __name__)


def choose(context: Context, wanted: str | None) -> str:
    return wanted or (IPTABLES if context.runner.which("iptables") else NFTABLES)


def comment(rule: str, owner: str = "cni-order") -> str:
    """Rules are compared by their comments, as each version of iptables and nft prints a rule in its own way."""
    return f"{owner} {sha512(rule)[:8]}"
