"""`repair` and CHECK: make the host as live attachments' records say.

Host links come first, as their rules guard the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from ..context import Context
from ..findings import ERROR, NOTE, Finding, Progress, Report
from ..host.netns import Netns
from ..objects.present import ADDRESS_TAKEN, PORT_TAKEN, UNPROVEN, Gap, Gaps, Restorer, withheld
from ..records.identity import Live, Opener
from ..records.model import ADDING, Record
from ..spec.errors import INTERNAL, CniError, Failures
from ..spec.value import replace
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch

_RESTART = "Restart the container."


def repair(
    context: Context, *, dry_run: bool = False, wait: bool = True, progress: Progress = lambda *_: None
) -> Report:
    """Without `wait`, a container that another call is working on is left for the next time."""
    if exposed := context.store.exposure():
        message = f"refusing to write rules from records: others can write {exposed}"
        return Report([Finding("data-folder-exposed", ERROR, message, "Make it root's alone.")])
    mender, records = Mender(context, dry_run=dry_run, wait=wait, progress=progress), []
    for found in context.store.all():
        if isinstance(found, Record):
            records.append(found)
        else:
            remedy = "If it has a host link, that may be unguarded: restart the container."
            mender.report.findings.append(Finding("record-unusable", ERROR, found.msg, remedy))
    with context.locks.without_writing() if dry_run else nullcontext():
        mender.mend(mender.live(records))
    return mender.report


def is_unsettled(report: Report) -> bool:
    """Whether trying again soon may do more."""
    return any(one.id in ("repair-failed", "container-busy") for one in report.findings)


class Mender:
    """It looks without locks, and then again under the locks of those containers that lack something.

    So a repair with nothing to do delays no DEL, and none brings back what a DEL has just removed.
    """

    def __init__(
        self, context: Context, *, dry_run: bool = False, wait: bool = True, progress: Progress = lambda *_: None
    ) -> None:
        self._context = context
        self._dry_run = dry_run
        self._wait = wait
        self._progress = progress
        self.report = Report()
        self.unmended = Failures()  # Of what is reported, that which is known to be wrong still.

    def mend_locked(self, record: Record, opener: Opener) -> None:
        """One attachment, whose lock the caller holds. No whole table is listed for it."""
        live = [(record, opener)]
        with self.unmended:
            if self._links_in_need(live):
                self._links(live)
        self._rules(live, whole=False)

    def live(self, records: Sequence[Record]) -> Live:
        """Out of sight, a container is known to be live by its host end."""
        sight, live = NetnsSearch(self._context), []
        for done, record in enumerate(records):
            self._progress(done, len(records), "finding the containers")
            seen = sight.look(record)
            if seen.state in (State.LIVE, State.DETACHED):
                live += [(record, sight.opener(record))] if seen.state == State.LIVE else []
                if (gone := _gone(record, seen.netns)) and is_at_rest(self._context, record):
                    message = f"{record.attachment}: {min(gone)} is gone, as when its master or host end is deleted"
                    self._note(Finding("restart-needed", ERROR, message, _RESTART))
            elif record.state == ADDING and not is_at_rest(self._context, record):
                self._busy(record)  # A flush may have taken what its first delegates wrote.
            elif seen.state == State.UNKNOWN:
                message = f"{record.attachment}: its netns can't be seen from here"
                self._note(Finding("netns-hidden", NOTE, message, "Run this on the host itself."))
        return live

    def mend(self, live: Live) -> None:
        steps = ("the host links", self._links_in_need, self._links), ("the rules", self._rules_in_need, self._rules)
        for done, (what, in_need, restore) in enumerate(steps):
            self._progress(done, len(steps), f"comparing {what}")
            failures = Failures()
            with failures:
                self._under_locks(in_need(live), restore)
            self.report.findings += [_failed(f"{what}: {error.msg}") for error in failures]

    def _under_locks(self, records: list[Record], restore: Callable[[Live], None]) -> None:
        if not records:
            return
        ids = {record.attachment.container_id for record in records}
        with self._context.locks.idle_containers(
            ids, strict=False
        ) as locked:  # Where it can't lock, it can't save either.
            restore(self._again([record for record in records if record.attachment.container_id in locked]))
        for record in (record for record in records if record.attachment.container_id not in locked):
            if not self._wait:
                self._busy(record)
                continue
            failures = Failures()
            with failures, self._context.locks.container(record.attachment.container_id):
                restore(self._again([record]))
            self.report.findings += [_failed(f"{record.attachment}: {error.msg}") for error in failures]

    def _again(self, records: list[Record]) -> Live:
        """As they are now: a DEL, an ADD or `apply` may have come between."""
        sight, current = NetnsSearch(self._context), (self._context.store.load(record.attachment) for record in records)
        usable = (record for record in current if isinstance(record, Record))
        return [(record, sight.opener(record)) for record in usable if sight.look(record).state == State.LIVE]

    def _links_in_need(self, live: Live) -> list[Record]:
        if not any(record.link for record, _ in live):
            return []
        from ..hostlink import mending  # It loads pyroute2, which most CHECKs do without.

        differing = {difference.attachment for difference in mending.differences(self._context, live)}
        return [record for record, _ in live if record.link and (None in differing or record.attachment in differing)]

    def _links(self, live: Live) -> None:
        from ..hostlink import mending

        for difference in (mending.differences if self._dry_run else mending.restore)(self._context, live):
            what = f"{difference.attachment or 'host links'}: {difference.text}"
            if difference.restorable:
                self._changed(what)
            else:
                self._note(Finding("restart-needed", ERROR, what, _RESTART))
                self.unmended.append(CniError(INTERNAL, f"hostLink: {difference.text}"))

    def _rules_in_need(self, live: Live) -> list[Record]:
        gaps = Gaps(self._context, [_as_attached(*one) for one in live])
        self.report.findings += _unknown_plugins(gaps.unknown)
        return list(dict.fromkeys(gap.record for gap in gaps.found))

    def _rules(self, live: Live, *, whole: bool = True) -> None:
        gaps = Gaps(self._context, [_as_attached(*one) for one in live], whole=whole)
        if not gaps.found:
            return
        for gap in withheld(gaps.found) if self._dry_run else Restorer(self._context, gaps.present).restore(gaps.found):
            if gap.obstacle:
                self._note(left := _left(gap))
                self.unmended += [CniError(INTERNAL, left.message)] if gap.parts else []
            else:
                self._changed(f"{gap.record.attachment}: {gap.need.what}")

    def _changed(self, what: str) -> None:
        self.report.changed.append(("would restore" if self._dry_run else "restored", what))

    def _busy(self, record: Record) -> None:
        self._note(Finding("container-busy", NOTE, f"{record.attachment}: another call is working on it"))

    def _note(self, finding: Finding) -> None:
        self.report.findings.append(finding)


def _gone(record: Record, netns: Netns | None) -> set[str]:
    """The interfaces that its plugins made, and that are no longer in its netns."""
    made = (chain.ifname for chain in record.chains if chain.ifname in record.inside)
    return {name for name in made if netns and not netns.name(record.inside[name][0])}


def _as_attached(record: Record, opener: Opener) -> Record:
    gone = _gone(record, opener())
    return replace(record, chains=tuple(chain for chain in record.chains if chain.ifname not in gone))


def is_at_rest(context: Context, record: Record) -> bool:
    """Whether no call is working on it, and none has since it was read."""
    current = None if context.locks.is_busy(record.attachment.container_id) else context.store.load(record.attachment)
    return isinstance(current, Record) and (current.created, current.state) == (record.created, record.state)


def _failed(message: str) -> Finding:
    return Finding("repair-failed", ERROR, message, "Remove the cause, and run cni-order repair.")


def _left(gap: Gap) -> Finding:
    what = f"{gap.record.attachment}: can't restore {gap.need.what}"
    if gap.obstacle == ADDRESS_TAKEN:
        message = f"{what}: the address is now leased to {gap.detail}"
        return Finding("address-taken", ERROR, message, "Restart one of the two containers.")
    if gap.obstacle == PORT_TAKEN:
        remedy = "Give one of the two containers another port. If none has that address, run repair on the host itself."
        return Finding("port-taken", ERROR, f"{what}: the port now leads to {gap.detail}", remedy)
    if gap.obstacle == UNPROVEN:
        return Finding("restart-needed", ERROR, f"{what}: nothing records how portmap was configured", _RESTART)
    return _failed(f"{what}: {gap.detail}")


def _unknown_plugins(unknown: list[tuple[Record, str]]) -> Iterator[Finding]:
    for network, plugin in sorted({(record.attachment.network, plugin) for record, plugin in unknown}):
        whose = f"the plugin {plugin}" if plugin else "the plugins before cni-order"
        message = f"{network}: what {whose} wrote isn't recorded, so it is neither checked nor restored"
        yield Finding("not-checked", NOTE, message, "If a firewall reload took it, restart the containers.")
