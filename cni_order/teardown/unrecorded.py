"""Finding the rules, leases and host links that no record explains, and whose they are by their marks.

A `Survey` groups all that it finds by mark. A mark that neither a record nor the list of live IDs accounts for becomes
a `Leak`, and is only a candidate: the plan decides whether its container is dead.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property

from ..context import Context
from ..hostlink.removal import linked_attachments
from ..live import leases
from ..live.places import list_marks
from ..objects.kinds import kinds
from ..objects.owner import Lease, Mark, whole_mark
from ..objects.sweep import HostListing
from ..records.model import Record
from ..spec.errors import Failures
from ..spec.parameters import Attachment
from ..spec.value import replace
from .facts import Cause, Leak, Source, Target


class LiveIds:
    """Container IDs whose rules must stay. With `loose`, case is ignored and a short ID keeps all that it starts."""

    def __init__(self, ids: Iterable[str], *, loose: bool = False) -> None:
        """Index these container IDs. With `loose`, case is ignored, and a short ID stands for all that it starts."""
        self._loose = loose
        self._ids = {live_id.lower() if loose else live_id for live_id in ids}
        self._sorted = sorted(self._ids)
        self._lengths = {len(live_id) for live_id in self._ids} if loose else set()

    def includes(self, container_id: str, *, cut: bool = False) -> bool:
        """Whether a container ID counts as live. With `cut` it is only the start of an ID, and any match counts."""
        wanted = container_id.lower() if self._loose else container_id
        if wanted in self._ids or any(wanted[:length] in self._ids for length in self._lengths):
            return True
        position = bisect_left(self._sorted, wanted)
        return cut and any(live_id.startswith(wanted) for live_id in self._sorted[position : position + 1])


class Marked:
    """What stands under one mark."""

    def __init__(self) -> None:
        self.chains: set[str] = set()
        self.ips: set[str] = set()
        self.telltale_ips: set[str] = set()  # Those of which any other holder would have a mark too.
        self.leases: list[Lease] = []


def marked_rules(listing: HostListing) -> dict[Mark, Marked]:
    """The chains and addresses of all marked rules in the listings, by mark."""
    by_mark: dict[Mark, Marked] = {}
    for kind in kinds().values():
        for mark, chain, ip in kind.marks(listing):
            marked = by_mark.setdefault(mark, Marked())
            marked.chains.add(chain)
            if ip:
                marked.ips.add(ip)
                if kind.marks_every_holder:
                    marked.telltale_ips.add(ip)
    return by_mark


def with_leases(rules: dict[Mark, Marked], leases: Iterable[Lease]) -> dict[Mark, Marked]:
    """The marked rules together with the leases, by mark.

    A native port mapping names no network, and is given one if a lease or another rule ties it to one. Each lease that
    names nobody, being empty or unreadable, has a mark of its own with no ID.
    """
    by_mark = {mark: marked for mark, marked in rules.items() if mark.network}
    for lease in leases:
        holder = lease.container_id
        mark = whole_mark(lease.network, holder) if holder else Mark(lease.network, "", lease.path)
        marked = by_mark.setdefault(mark, Marked())
        marked.leases.append(lease)
        marked.ips.add(lease.ip)
    marks_by_ip: dict[str, list[Mark]] = {}
    for mark, marked in by_mark.items():
        for ip in marked.ips:
            marks_by_ip.setdefault(ip, []).append(mark)
    without_network = {mark: marked for mark, marked in rules.items() if not mark.network}
    for mark, loose in without_network.items():
        for ip in loose.ips:
            networks = {holder.network for holder in marks_by_ip.get(ip, ()) if holder.names(mark.container_id)}
            placed = whole_mark(networks.pop(), mark.container_id) if len(networks) == 1 and not mark.cut else mark
            marked = by_mark.setdefault(placed, Marked())
            marked.chains |= loose.chains
            marked.ips.add(ip)
    return by_mark


def as_leaks(by_mark: dict[Mark, Marked], going: Mapping[Mark, tuple[str, ...]], *, take_leases: bool) -> list[Leak]:
    """A leak for each mark in `going`, which gives the lease folders of that mark's network.

    Its leases go with it only if `take_leases`.
    """
    staying = [(mark, marked) for mark, marked in by_mark.items() if mark not in going and marked.chains]
    kept_ips = {ip for _, marked in staying for ip in marked.ips}
    kept_devices = {mark.digest[:12] for mark, _ in staying}
    leaks = []
    for mark, places in going.items():
        marked = by_mark[mark]
        # Without leases to ask, only a masquerade rule shows that a live holder would have a mark too.
        alone = (marked.ips if places else marked.telltale_ips) - kept_ips
        leases = tuple(marked.leases if take_leases else ())
        owns_ifb = bool(mark.network and mark.container_id) and mark.digest[:12] not in kept_devices
        leaks.append(
            Leak(mark, frozenset(marked.chains), frozenset(marked.ips), frozenset(alone), places, leases, owns_ifb)
        )
    return leaks


class Survey:
    """One listing of the host's marked rules and host links, and of the leases, to find what no record explains.

    Rules are listed before records, as an ADD writes them the other way round.
    """

    def __init__(self, context: Context, lease_roots: Sequence[str], recorded: Container[tuple[str, str]] = ()) -> None:
        """List the rules and links. `recorded` has the networks and IDs whose records needn't be read again."""
        self._recorded = recorded
        self._context = context
        self._roots = lease_roots
        listing = list_marks(context)
        self.failures = Failures(listing.errors.values())
        self._rules = marked_rules(listing)
        self._links: set[Attachment] = set()
        with self.failures:
            self._links = linked_attachments(context)

    @cached_property
    def _folders(self) -> dict[str, tuple[str, ...]]:
        """The folders of leases under all roots, by network. /var/run and /run may be one folder, and count once."""
        by_network: dict[str, tuple[str, ...]] = {}
        for root in {os.path.realpath(root): root for root in self._roots}.values():
            for folder in leases.folders_in(root):
                network = os.path.basename(folder)
                by_network[network] = (*by_network.get(network, ()), folder)
        return by_network

    @cached_property
    def found(self) -> dict[Mark, Marked]:
        """All the marked rules and all the leases, by mark."""
        folders = (folder for of_network in self._folders.values() for folder in of_network)
        return with_leases(self._rules, (lease for folder in folders for lease in leases.in_folder(folder)))

    def ids(self, network: str) -> set[str]:
        """The container IDs that any rule, lease or host link on a network names."""
        marks = (mark.container_id for mark in self.found if mark.network == network)
        return {*marks, *(link.container_id for link in self._links if link.network == network)} - {""}

    def unrecorded(
        self, network: str | None, live: LiveIds, since: float, *, take_leases: bool = False
    ) -> list[Target]:
        """A target for each host link and mark, on one network or all, that no record or live ID accounts for.

        The plan says which of them are dead. A native port mapping that nothing ties to a network is offered for any.
        """
        links = [
            Target(link, Cause.UNLISTED, Source.MARKS)
            for link in sorted(self._links, key=str)
            if network in (None, link.network)
            and not live.includes(link.container_id)
            and not self._context.store.load(link)
        ]
        if not take_leases and all(live.includes(mark.container_id, cut=mark.cut) for mark in self._rules):
            return links
        chosen = [
            mark
            for mark, marked in self.found.items()
            if (marked.chains or take_leases)
            and (not network or mark.network in (network, ""))
            and not live.includes(mark.container_id, cut=mark.cut)
            and not self._is_recorded(mark)
        ]
        passed_on = {mark for mark in chosen if not mark.network and self._is_passed_on(mark, network or "", live)}
        # Where a mark names no network, a lease counts only if the list vouches for the container that it names.
        folders = {mark: self._folders.get(mark.network, ()) for mark in chosen}
        folders |= dict.fromkeys(passed_on, self._folders.get(network or "", ()))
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
        """Whether a mark's addresses are leased on this network, and only to containers that are listed as live."""
        held = [leases.read(folder, ip) for folder in self._folders.get(network, ()) for ip in self.found[mark].ips]
        return any(held) and all(live.includes(lease.container_id or "") for lease in held if lease)

    def _is_recorded(self, mark: Mark) -> bool:
        """Whether a record, even an unusable one, may account for what stands under a mark."""
        if (mark.network, mark.container_id) in self._recorded:
            return True
        if mark.cut:
            return self._recorded_ids.includes(mark.container_id, cut=True)
        if not mark.container_id:
            return False
        for record in self._context.store.of_container(mark.container_id):
            if not isinstance(record, Record) or any(chain.network == mark.network for chain in record.chains):
                return True
            if not mark.network and record.ips & self.found[mark].ips:
                return True
        return False

    @cached_property
    def _recorded_ids(self) -> LiveIds:
        """The IDs of all containers that have a record."""
        return LiveIds(record.attachment.container_id for record in self._context.store.all() if record.attachment)
