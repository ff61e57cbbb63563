"""The kinds of rule that the stock plugins leave. A new kind is a file that provides `Kind`, and a word in KINDS."""

from __future__ import annotations

from . import forwarding, masquerade, ports, spoofcheck

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Protocol

    from .kind import Made, Mark, Need, Owner
    from .native import NativeChain
    from .sweep import Listings, Sweep, Wanted

    class Kind(Protocol):
        NAME: str

        def wanted(self, owner: Owner) -> tuple[list[Wanted], list[NativeChain]]:
            """The iptables chains and the native chains in which an owner's rules would be."""

        def addresses(self, owner: Owner, listings: Listings) -> set[str]:
            """Those that the rules under an owner's marks name."""

        def remove(self, owner: Owner, sweep: Sweep) -> None:
            """Add the removal of an owner's rules to a sweep."""

        def marks(self, listings: Listings) -> Iterator[tuple[Mark, str, str]]:
            """For every marked rule on the host: whom it names, its chain, and its address or nothing."""

        def needs(self, made: Made) -> Iterator[Need]:
            """What a live interface should have, for `restore` to compare and put back."""


KINDS: tuple[Kind, ...] = (ports, forwarding, masquerade, spoofcheck)


def named_addresses(owner: Owner, listings: Listings) -> set[str]:
    """Those that the rules of any kind under an owner's marks name."""
    return {ip for kind in KINDS for ip in kind.addresses(owner, listings)} - {""}
