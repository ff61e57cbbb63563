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
        written = text if isinstance(text, str) else ""
        address, _, prefix = written.partition("/")
        host = cls.host(address)
        if not (prefix.isascii() and prefix.isdigit() and len(prefix) <= 3 and int(prefix) <= host.prefix):
            raise ValueError(f"not a CIDR: {text!r}")
        return cls(host.packed, int(prefix))

    @classmethod
    def host(cls, text: object) -> Cidr:
        """Read a bare address as a /32 or /128, or raise ValueError."""
        try:
            return cls.from_packed(inet_pton(AF_INET6 if ":" in str(text) else AF_INET, str(text)))
        except OSError:
            raise ValueError(f"not an IP address: {text!r}") from None

    @classmethod
    def from_packed(cls, packed: bytes) -> Cidr:
        """The /32 or /128 of an address that is given as its 4 or 16 bytes."""
        return cls(packed, len(packed) * 8)

    @classmethod
    def everything(cls, version: int) -> Cidr:
        """The network of all addresses of an IP version: 0.0.0.0/0 or ::/0."""
        return cls(bytes(4 if version == 4 else 16), 0)

    @property
    def version(self) -> int:
        """The IP version: 4 or 6."""
        return 4 if len(self.packed) == 4 else 6

    @property
    def family(self) -> int:
        """The socket family: AF_INET or AF_INET6."""
        return AF_INET if self.version == 4 else AF_INET6

    @property
    def ip(self) -> str:
        """The address as text, without the prefix length."""
        return inet_ntop(self.family, self.packed)

    @property
    def alone(self) -> Cidr:
        """The same address as a /32 or /128."""
        return Cidr.from_packed(self.packed)

    @property
    def network(self) -> Cidr:
        """The same prefix with its host bits cleared."""
        host_bits = len(self.packed) * 8 - self.prefix
        first = int.from_bytes(self.packed, "big") >> host_bits << host_bits
        return Cidr(first.to_bytes(len(self.packed), "big"), self.prefix)

    def is_within(self, networks: Iterable[Cidr]) -> bool:
        """Whether this address lies in any of the networks. Its own prefix length is ignored."""
        address = int.from_bytes(self.packed, "big")
        for network in networks:
            if len(network.packed) == len(self.packed):
                host_bits = len(network.packed) * 8 - network.prefix
                if address >> host_bits == int.from_bytes(network.packed, "big") >> host_bits:
                    return True
        return False

    @property
    def is_link_local(self) -> bool:
        """Whether the address is in 169.254.0.0/16 or fe80::/10."""
        first, second = self.packed[:2]
        if self.version == 4:
            return first == 169 and second == 254
        return first == 0xFE and second & 0xC0 == 0x80

    @property
    def sort_key(self) -> tuple[int, bytes, int]:
        """A key that sorts IPv4 before IPv6, then by address, then by prefix length."""
        return self.version, self.packed, self.prefix

    def __repr__(self) -> str:
        return f"{self.ip}/{self.prefix}"


IPV4_LOOPBACK = Cidr.parse("127.0.0.0/8")
LOOPBACKS = (IPV4_LOOPBACK, Cidr.host("::1"))


@comparable
class KernelRoute:
    """A route in one of the kernel's tables, without its link. `source` is the address that it prefers to send from."""

    destination: Cidr
    source: Cidr | None
    gateway: Cidr | None = None
    table: int = MAIN_TABLE
    metric: int = 0  # For adding it. Routes are listed without theirs, so that they compare equal whatever it is.


@comparable
class RoutingRule:
    """A rule as `ip rule` lists it, which has the packets that it matches looked up in a routing table."""

    version: int
    priority: int
    table: int
    source: Cidr | None = None
    local: bool = False  # `iif lo`: this namespace's own packets, and the reverse path of packets for it.
    mark: tuple[int, int] = (0, 0)  # Value and mask.
    finds_source: bool = False  # IPv6: match too if no source is chosen yet and the route would give this one.
    by_kernel: bool = True  # Whether its protocol is `kernel`, which the rules that we add claim too.

    def __str__(self) -> str:
        """The rule's selectors and table, in the words of `ip rule`."""
        words = [f"from {self.source or 'all'}"]
        mark, mask = self.mark
        if mask:
            words.append(f"fwmark {mark:#x}/{mask:#x}")
        if self.local:
            words.append("iif lo")
        return " ".join([*words, f"lookup {self.table}"])


def packed_mac(mac: str) -> bytes:
    """The bytes of a MAC that is written with colons."""
    return bytes.fromhex(mac.replace(":", ""))
