"""Finding the rules, leases and host links that no record explains."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from functools import cached_property

from .. import hostlink
from ..context import Context
from ..objects import leases
from ..objects.listing import list_marks
from ..objects.owner import Mark
from ..records.model import Record
from ..spec.errors import Failures
from ..spec.parameters import Attachment
from ..spec.value import replace
from .facts import MARKS, UNLISTED, Target
from .leaks import Marked, as_leaks, marked_rules, with_leases
from .liveids import LiveIds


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
            self._links = hostlink.marked(context)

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
            Target(link, UNLISTED, MARKS)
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
                UNLISTED,
                MARKS,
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
