"""Addresses as values that parse, print and sort. Matching and set arithmetic are in `cidr`."""

from __future__ import annotations

from _socket import AF_INET, AF_INET6, inet_ntop, inet_pton  # `socket` takes 8 ms to import.

from .value import comparable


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
    def is_link_local(self) -> bool:
        first, second = self.packed[:2]
        return (first, second) == (169, 254) if self.version == 4 else (first, second >> 6) == (0xFE, 2)

    @property
    def sort_key(self) -> tuple[int, bytes, int]:
        return self.version, self.packed, self.prefix

    def __repr__(self) -> str:
        return f"{self.ip}/{self.prefix}"
