"""Whose the rules and leases on a node are, going by their marks alone. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..objects import masquerade
from ..objects.kinds import KINDS
from ..objects.owner import Lease, Mark, whole_mark
from ..objects.sweep import Listings
from .facts import Leak


class Marked:
    """What stands under one mark."""

    def __init__(self) -> None:
        self.chains: set[str] = set()
        self.ips: set[str] = set()
        self.masqueraded: set[str] = set()
        self.leases: list[Lease] = []


def marked_rules(listings: Listings) -> dict[Mark, Marked]:
    found: dict[Mark, Marked] = {}
    for kind in KINDS:
        for mark, chain, ip in kind.marks(listings):
            under = found.setdefault(mark, Marked())
            under.chains.add(chain)
            under.ips |= {ip} - {""}
            under.masqueraded |= {ip} - {""} if masquerade.NAME == kind.NAME else set()
    return found


def with_leases(rules: dict[Mark, Marked], leases: Iterable[Lease]) -> dict[Mark, Marked]:
    """Adds the leases, and gives a network to each native port mapping that a lease or another rule ties to one.

    Each lease that names nobody, being empty or unreadable, has a mark of its own with no ID.
    """
    found = {mark: under for mark, under in rules.items() if mark.network}
    for lease in leases:
        holder = lease.container_id
        mark = whole_mark(lease.network, holder) if holder else Mark(lease.network, "", lease.path)
        under = found.setdefault(mark, Marked())
        under.leases.append(lease)
        under.ips.add(lease.ip)
    having: dict[str, list[Mark]] = {}
    for mark, under in found.items():
        for ip in under.ips:
            having.setdefault(ip, []).append(mark)
    for mark, loose in ((mark, under) for mark, under in rules.items() if not mark.network):
        for ip in loose.ips:
            networks = {one.network for one in having.get(ip, ()) if one.names(mark.container_id)}
            placed = whole_mark(networks.pop(), mark.container_id) if len(networks) == 1 and not mark.cut else mark
            under = found.setdefault(placed, Marked())
            under.chains |= loose.chains
            under.ips.add(ip)
    return found


def as_leaks(found: dict[Mark, Marked], going: Mapping[Mark, tuple[str, ...]], *, take_leases: bool) -> list[Leak]:
    """`going` has the chosen marks, each with its network's lease folders."""
    staying = [(mark, under) for mark, under in found.items() if mark not in going and under.chains]
    kept_ips = {ip for _, under in staying for ip in under.ips}
    kept_devices = {mark.digest[:12] for mark, _ in staying}
    leaks = []
    for mark, places in going.items():
        under = found[mark]
        # Without leases to ask, only a masquerade rule shows that a live holder would have a mark too.
        alone = (under.ips if places else under.masqueraded) - kept_ips
        leases = tuple(under.leases if take_leases else ())
        owns_ifb = bool(mark.network and mark.container_id) and mark.digest[:12] not in kept_devices
        leaks.append(
            Leak(mark, frozenset(under.chains), frozenset(under.ips), frozenset(alone), places, leases, owns_ifb)
        )
    return leaks
