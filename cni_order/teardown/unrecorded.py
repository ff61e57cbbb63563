"""Finding the rules, leases and host links that no record explains, and whose they are by their marks."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property

from ..context import Context
from ..hostlink.removal import linked_attachments
from ..objects import leases
from ..objects.kind import MASQUERADE, kinds
from ..objects.owner import Lease, Mark, whole_mark
from ..objects.sweep import Listings
from ..records.model import Record
from ..spec.errors import Failures
from ..spec.parameters import Attachment
from ..spec.value import replace
from .facts import Cause, Leak, Source, Target
from .observe import list_marks


class LiveIds:
    """Container IDs whose rules must stay. With `loose`, case is ignored and a short ID keeps all that it starts."""

    def __init__(self, ids: Iterable[str], *, loose: bool = False) -> None:
        self._loose = loose
        self._ids = {one.lower() if loose else one for one in ids}
        self._sorted = sorted(self._ids)
        self._lengths = {len(one) for one in self._ids} if loose else set()

    def keep(self, container_id: str, *, cut: bool = False) -> bool:
        wanted = container_id.lower() if self._loose else container_id
        if wanted in self._ids or any(wanted[:length] in self._ids for length in self._lengths):
            return True
        position = bisect_left(self._sorted, wanted)
        return cut and any(one.startswith(wanted) for one in self._sorted[position : position + 1])


class Marked:
    """What stands under one mark."""

    def __init__(self) -> None:
        self.chains: set[str] = set()
        self.ips: set[str] = set()
        self.masqueraded: set[str] = set()
        self.leases: list[Lease] = []


def marked_rules(listings: Listings) -> dict[Mark, Marked]:
    found: dict[Mark, Marked] = {}
    for kind in kinds().values():
        for mark, chain, ip in kind.marks(listings):
            under = found.setdefault(mark, Marked())
            under.chains.add(chain)
            under.ips |= {ip} - {""}
            under.masqueraded |= {ip} - {""} if kind.name == MASQUERADE else set()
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


class Survey:
    """Rules are listed before records, as an ADD writes them the other way round."""

    def __init__(self, context: Context, lease_roots: Sequence[str], recorded: Container[tuple[str, str]] = ()) -> None:
        """`recorded` has networks and IDs whose records were just seen, and needn't be read again."""
        self._recorded = recorded
        self._context = context
        self._roots = lease_roots
        listings = list_marks(context)
        self.failures = Failures(listings.errors.values())
        self._rules = marked_rules(listings)
        self._links: set[Attachment] = set()
        with self.failures:
            self._links = linked_attachments(context)

    @cached_property
    def _folders(self) -> dict[str, tuple[str, ...]]:
        """By network. /var/run and /run may be one folder."""
        found: dict[str, tuple[str, ...]] = {}
        for root in {os.path.realpath(root): root for root in self._roots}.values():
            for folder in leases.folders_in(root):
                network = os.path.basename(folder)
                found[network] = (*found.get(network, ()), folder)
        return found

    @cached_property
    def found(self) -> dict[Mark, Marked]:
        folders = (folder for own in self._folders.values() for folder in own)
        return with_leases(self._rules, (lease for folder in folders for lease in leases.in_folder(folder)))

    def ids(self, network: str) -> set[str]:
        """Those that anything on a network names."""
        marks = (mark.container_id for mark in self.found if mark.network == network)
        return {*marks, *(link.container_id for link in self._links if link.network == network)} - {""}

    def unrecorded(
        self, network: str | None, live: LiveIds, since: float, *, take_leases: bool = False
    ) -> list[Target]:
        """What neither a record nor the list accounts for. The plan says which of it is dead.

        A native port mapping that nothing ties to a network is offered for any.
        """
        links = [
            Target(link, Cause.UNLISTED, Source.MARKS)
            for link in sorted(self._links, key=str)
            if network in (None, link.network)
            and not live.keep(link.container_id)
            and not self._context.store.load(link)
        ]
        if not take_leases and all(live.keep(mark.container_id, cut=mark.cut) for mark in self._rules):
            return links
        chosen = [
            mark
            for mark, under in self.found.items()
            if (under.chains or take_leases)
            and (not network or mark.network in (network, ""))
            and not live.keep(mark.container_id, cut=mark.cut)
            and not self._is_recorded(mark)
        ]
        passed_on = {mark for mark in chosen if not mark.network and self._is_passed_on(mark, network or "", live)}
        # Where a mark names no network, a lease counts only if the list vouches for the container that it names.
        folders = {mark: self._folders.get(network or "" if mark in passed_on else mark.network, ()) for mark in chosen}
        return links + [
            Target(
                Attachment(leak.mark.network, leak.mark.container_id, ""),
                Cause.UNLISTED,
                Source.MARKS,
                leak=replace(leak, passed_on=leak.mark in passed_on),
                since=since,
            )
            for leak in as_leaks(self.found, folders, take_leases=take_leases)
        ]

    def _is_passed_on(self, mark: Mark, network: str, live: LiveIds) -> bool:
        held = [leases.read(folder, ip) for folder in self._folders.get(network, ()) for ip in self.found[mark].ips]
        return any(held) and all(live.keep(lease.container_id or "") for lease in held if lease)

    def _is_recorded(self, mark: Mark) -> bool:
        if (mark.network, mark.container_id) in self._recorded:
            return True
        if mark.cut:
            return self._recorded_ids.keep(mark.container_id, cut=True)
        return any(
            not isinstance(found, Record)
            or any(chain.network == mark.network for chain in found.chains)
            or (not mark.network and bool(found.ips & self.found[mark].ips))
            for found in (self._context.store.of_container(mark.container_id) if mark.container_id else ())
        )

    @cached_property
    def _recorded_ids(self) -> LiveIds:
        return LiveIds(found.attachment.container_id for found in self._context.store.all() if found.attachment)
