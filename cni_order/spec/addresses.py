"""Addresses, routes and routing rules, as values that parse, print and sort.

The arithmetic here is the little that every call needs. The rest is netaddr's, in `cidr`.
"""

from __future__ import annotations

from _socket import AF_INET, AF_INET6, inet_ntop, inet_pton  # `socket` takes 8 ms to import.
from collections.abc import Iterable

from .value import comparable

MAIN_TABLE = 254
# Where an address is: the netns's inode and cookie, and the interface's index.
Use = tuple[tuple[int, int | None], int]


@comparable
class Cidr:
    """An address with a prefix length. Host bits are kept."""

    packed: bytes
    prefix: int

    @classmethod
    def parse(cls, text: object) -> Cidr:
        """Read `ADDRESS/PREFIX`, or raise ValueError."""
        address, _, prefix = text.partition("/") if isinstance(text, str) else ("", "", "")
        host = cls.host(address)
        if not (prefix.isascii() and prefix.isdigit() and len(prefix) <= 3 and int(prefix) <= host.prefix):
            raise ValueError(f"not a CIDR: {text!r}")
        return cls(host.packed, int(prefix))

    @classmethod
    def host(cls, text: object) -> Cidr:
        """Read a bare address as a /32 or /128, or raise ValueError."""
        try:
            packed = inet_pton(AF_INET6 if ":" in str(text) else AF_INET, str(text))
        except OSError:
            raise ValueError(f"not an IP address: {text!r}") from None
        return cls(packed, len(packed) * 8)

    @property
    def version(self) -> int:
        return 4 if len(self.packed) == 4 else 6

    @property
    def family(self) -> int:
        return AF_INET if self.version == 4 else AF_INET6

    @property
    def ip(self) -> str:
        return inet_ntop(self.family, self.packed)

    @property
    def alone(self) -> Cidr:
        return Cidr(self.packed, len(self.packed) * 8)

    @property
    def network(self) -> Cidr:
        """The same prefix with its host bits cleared."""
        size, spare = len(self.packed), len(self.packed) * 8 - self.prefix
        return Cidr((int.from_bytes(self.packed, "big") >> spare << spare).to_bytes(size, "big"), self.prefix)

    def is_within(self, networks: Iterable[Cidr]) -> bool:
        own, bits = int.from_bytes(self.packed, "big"), len(self.packed) * 8
        ours = (one for one in networks if len(one.packed) == len(self.packed))
        return any(not (own ^ int.from_bytes(one.packed, "big")) >> bits - one.prefix for one in ours)

    @property
    def is_link_local(self) -> bool:
        first, second = self.packed[:2]
        return (first, second) == (169, 254) if self.version == 4 else (first, second >> 6) == (0xFE, 2)

    @property
    def sort_key(self) -> tuple[int, bytes, int]:
        return self.version, self.packed, self.prefix

    def __repr__(self) -> str:
        return f"{self.ip}/{self.prefix}"


@comparable
class KernelRoute:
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
