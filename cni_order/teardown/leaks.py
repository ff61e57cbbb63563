"""Marked rules that have no record: finding them, and sweeping those of containers known to be gone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..context import Context
from ..host.conntrack import forget_mapped_udp
from ..host.leases import Leases
from ..hostlink import Names, marked
from ..objects import marks, native
from ..objects.marks import Mark, Marked
from ..objects.owner import FORWARD, IFB, MASQUERADE, PORTS, SPOOF_CHECK, Owner
from ..objects.sweeper import Sweeper
from ..objects.tables import DNAT_ENTRY, MASQUERADE_ENTRY
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment
from ..spec.value import replace, value
from .liveids import LiveIds
from .teardown import remove_links

_BATCH = 2000  # Each costs a listing, and the kernel's list of locks gets slow as it grows.


@value
class Leak:
    """The rules under one mark: the stock plugins', or those of a host link."""

    mark: Mark
    found: Marked
    link: Attachment | None = None

    def is_among(self, ids: LiveIds) -> bool:
        return ids.keep(self.mark.container_id, cut=self.mark.cut)

    def __str__(self) -> str:
        return f"{self.mark.network}/{self.mark.container_id}{'...' if self.mark.cut else ''}"


class Survey:
    """Every marked rule on the host. Rules are listed before records, as an ADD writes them the other way round."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.failures = Failures()
        self.marked: dict[Mark, Marked] = {}
        self._links: set[Attachment] = set()
        self._recorded_ids: LiveIds | None = None
        for tool in context.firewalls.all:
            with self.failures:
                table = tool.survey("nat", [MASQUERADE_ENTRY, DNAT_ENTRY], whole=True)
                marks.collect(table, self.marked)
                if table.unreadable:
                    raise CniError(
                        IO_FAILURE, f"{tool.name}: a native nft rule makes nat {min(table.unreadable)} unreadable"
                    )
        with self.failures:
            marks.collect_native(context.nft.rules(*native.MASQUERADE_CHAIN), self.marked)
        with self.failures:
            self._links = marked(context)

    def leaks(self, network: str | None = None, live: LiveIds | None = None) -> list[Leak]:
        """The marks, of one network or all, that neither a record nor the list accounts for."""
        leaks = [Leak(mark, found) for mark, found in self.marked.items()]
        for link in sorted(self._links, key=str):
            leaks.append(
                Leak(Mark(link.network, link.container_id, "", cut=False), Marked({Names(link).input_chain}), link)
            )
        return [
            leak
            for leak in leaks
            if network in (None, leak.mark.network)
            and not (live and leak.is_among(live))
            and not self._is_recorded(leak)
        ]

    def dead_leaks(self, network: str, live: LiveIds, leases: Leases, started: float) -> list[Leak]:
        """Those of containers known to be gone, given who was live when the caller `started`."""
        if not (leaks := self.leaks(network, live)):
            return []
        # In chained mode an ADD under way has rules and a lease, but no record or lock as yet.
        recent = LiveIds(leases.granted_since(started))
        return [leak for leak in leaks if not leak.is_among(recent)]

    def _is_recorded(self, leak: Leak) -> bool:
        store = self._context.store
        if leak.link:
            return store.load(leak.link) is not None
        if leak.mark.cut:
            self._recorded_ids = self._recorded_ids or LiveIds(
                r.attachment.container_id for r in store.all() if r.attachment
            )
            return leak.is_among(self._recorded_ids)
        return any(
            not isinstance(found, Record) or any(chain.network == leak.mark.network for chain in found.chains)
            for found in store.of_container(leak.mark.container_id)
        )

    def sweep(self, leaks: Sequence[Leak], leases: Leases) -> Iterator[tuple[Leak, Failures | None]]:
        """Yields each with its failures, or with None if a call has taken up its container since."""
        doomed = {leak.mark for leak in leaks}
        in_use = {ip for mark, found in self.marked.items() if mark not in doomed for ip in found.ips}
        for start in range(0, len(leaks), _BATCH):
            batch = leaks[start : start + _BATCH]
            with self._context.locks.idle_containers({leak.mark.container_id for leak in batch}) as locked:
                self._recorded_ids = None
                idle = [leak for leak in batch if leak.mark.container_id in locked and not self._is_recorded(leak)]
                outcomes = self._sweep_links([leak for leak in idle if leak.link])
                outcomes |= self._sweep_rules([leak for leak in idle if not leak.link], leases, in_use, doomed)
            yield from ((leak, outcomes.get(leak)) for leak in batch)

    def _sweep_links(self, leaks: list[Leak]) -> dict[Leak, Failures]:
        by_attachment = {leak.link: leak for leak in leaks if leak.link}
        failed = remove_links(self._context, dict.fromkeys(by_attachment))
        return {leak: failed[attachment] for attachment, leak in by_attachment.items()}

    def _sweep_rules(
        self, leaks: list[Leak], leases: Leases, in_use: set[str], doomed: set[Mark]
    ) -> dict[Leak, Failures]:
        context = self._context
        whole = {mark.container_id for mark in doomed if not mark.cut}
        cut = LiveIds((mark.container_id for mark in doomed if mark.cut), loose=True)
        kept_digests = {mark.digest[:12] for mark in self.marked if mark not in doomed}
        owners = {_owner(leak, kept_digests): leak for leak in leaks}
        owners.update(self._spoof_checks(leaks))
        with context.locks.named(ip for leak in leaks for ip in leak.found.ips):
            # Without leases to ask, only a masquerade rule shows that a live holder would have a mark too.
            candidates = {ip for leak in leaks for ip in (leak.found.ips if leases.in_use else leak.found.masqueraded)}
            free = {
                ip
                for ip in candidates - in_use - {""}
                if not context.store.claimants(ip) and all(map(cut.keep, leases.holders_anywhere(ip) - whole))
            }
            outcome = Sweeper(context.firewalls, context.nft, context.host, context.log).sweep(list(owners), free)
            if stale := outcome.udp_targets & free:
                with charged_to(outcome.failures.values()):
                    forget_mapped_udp(context.host, stale)
        failures = {leak: Failures() for leak in leaks}
        for owner, leak in owners.items():
            failures[leak] += outcome.failures[owner]
        return failures

    def _spoof_checks(self, leaks: list[Leak]) -> Iterator[tuple[Owner, Leak]]:
        """These name no network, so they go only if the veth that they guard is gone."""
        by_id = {leak.mark.container_id: leak for leak in leaks if not leak.mark.cut}
        for rule in self._context.nft.rules(*native.SPOOF_ENTRY) if by_id else ():
            words, veth = native.comment(rule).split("-"), native.matched(rule, "iifname")
            if words[0] != "macspoofchk" or not veth or self._context.host.index(veth):
                continue
            for split in range(2, len(words)):  # Both the ID and the ifname may hold a dash.
                if leak := by_id.get("-".join(words[1:split])):
                    ifname = "-".join(words[split:])
                    yield replace(_owner(leak, set()), ifname=ifname, kinds=frozenset([SPOOF_CHECK])), leak


def _owner(leak: Leak, kept_digests: set[str]) -> Owner:
    mark = leak.mark
    kinds = {MASQUERADE, PORTS, FORWARD} | ({IFB} if mark.digest and mark.digest[:12] not in kept_digests else set())
    return Owner(mark.network, mark.container_id, None, mark.digest, leak.found.ips, frozenset(kinds))
