"""Making the host as live attachments' records say: the one loop behind CHECK, `repair`, `apply` and `doctor`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from ..context import Context
from ..findings import ERROR, NOTE, Finding, Progress, Report
from ..objects.kind import Difference, Kind, Obstacle, kinds
from ..objects.present import Present, withheld
from ..records.identity import Live, gone_interfaces
from ..records.model import ADDING, Record
from ..spec.errors import Failures
from ..spec.parameters import Attachment
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_RESTART = "Restart the container."
# Given records whose containers are locked, it says which are live, and what they should have now.
Reread = Callable[[Sequence[Record]], Live]


def mend(
    context: Context,
    chosen: Collection[Kind],
    live: Live,
    *,
    dry_run: bool = False,
    wait: bool = True,
    locked: bool = False,
    reread: Reread | None = None,
) -> list[Difference]:
    """Lock, compare and write. Returns all that differed: what has no obstacle has been put right, unless in a dry run.

    It first looks without locks, and locks only the containers that lack something. So with nothing to do it delays no
    DEL, and it never brings back what one has just removed. There is no first look if the caller has `locked` them, or
    will `reread` them to change them. Without `wait`, a container that another call is working on is passed over.
    """
    found: list[Difference] = []

    def compare_and_write(records: Sequence[Record]) -> None:
        now = live if locked else (reread or partial(_still_live, context))(records)
        present = Present(context, now, whole=not locked)
        own = [one for one in present.differences(chosen) if one.obstacle != Obstacle.UNKNOWN_PLUGIN]
        own.sort(key=lambda one: one.record.created if one.record else 0)  # Rules come back in their old order.
        found.extend(withheld(own) if dry_run or not own else present.write(chosen, own))

    waiting = [record for record, _ in live]
    with _noting(found):
        if locked:
            compare_and_write(waiting)
            return found
        waiting, records = [], waiting if reread else _in_need(Present(context, live), chosen, found)
        ids = {record.attachment.container_id for record in records}
        # Where it can't lock, it can't save a record either.
        with context.locks.idle_containers(ids, strict=False) if ids else nullcontext(ids) as idle:
            waiting = [record for record in records if record.attachment.container_id not in idle]
            if idle:
                compare_and_write([record for record in records if record.attachment.container_id in idle])
    for record in () if locked else waiting:
        if not wait:
            found.append(Difference("", record=record, obstacle=Obstacle.BUSY))
            continue
        with _noting(found, record), context.locks.container(record.attachment.container_id):
            compare_and_write([record])
    return found


@contextmanager
def _noting(found: list[Difference], record: Record | None = None) -> Iterator[None]:
    failures = Failures()
    with failures:
        yield
    for error in failures:
        found.append(Difference("", record=record, obstacle=Obstacle.FAILED, detail=error.msg))


def _in_need(present: Present, chosen: Collection[Kind], found: list[Difference]) -> list[Record]:
    """What can't be compared at all is added to `found`."""
    differing = set()
    for one in present.differences(chosen):
        if not one.record:  # What they share concerns all, so there is no need to look further.
            return [record for record, _ in present.live]
        if one.obstacle == Obstacle.UNKNOWN_PLUGIN:
            found.append(one)
        else:
            differing.add(one.record.attachment)
    return [record for record, _ in present.live if record.attachment in differing]


def _still_live(context: Context, records: Sequence[Record]) -> Live:
    """A DEL, an ADD or `apply` may have come between."""
    search, current = NetnsSearch(context), (context.store.load(record.attachment) for record in records)
    usable = (record for record in current if isinstance(record, Record))
    return [(record, search.opener(record)) for record in usable if search.look(record).state == State.LIVE]


def mend_links(context: Context, live: Live, **options: Any) -> list[Difference]:
    """`mend`, for the host links. They come before all else, as their rules guard the host."""
    if not (linked := [(record, opener) for record, opener in live if record.link or options.get("reread")]):
        return []
    from ..hostlink import KIND  # Most CHECKs do without.

    return mend(context, [KIND], linked, **options)


def repair(
    context: Context, *, dry_run: bool = False, wait: bool = True, progress: Progress = lambda *_: None
) -> Report:
    if refusal := exposure(context):
        return Report([refusal])
    report, records = Report(), []
    for found in context.store.all():
        if isinstance(found, Record):
            records.append(found)
        else:
            remedy = "If it has a host link, that may be unguarded: restart the container."
            report.findings.append(Finding("record-unusable", ERROR, found.msg, remedy))
    with context.locks.without_writing() if dry_run else nullcontext():
        live = living(context, records, report, progress)
        progress(0, 2, "comparing the host links")
        tell(report, "the host links", mend_links(context, live, dry_run=dry_run, wait=wait), dry_run=dry_run)
        progress(1, 2, "comparing the rules")
        tell(report, "the rules", mend(context, kinds().values(), live, dry_run=dry_run, wait=wait), dry_run=dry_run)
    return report


def exposure(context: Context, of: Attachment | None = None) -> Finding | None:
    if not (path := context.store.exposure(of)):
        return None
    message = f"refusing to write rules from records: others can write {path}"
    return Finding("data-folder-exposed", ERROR, message, "Make it root's alone.")


def is_unsettled(report: Report) -> bool:
    """Whether trying again soon may do more."""
    return any(one.id in ("repair-failed", "container-busy") for one in report.findings)


def living(context: Context, records: Sequence[Record], report: Report, progress: Progress = lambda *_: None) -> Live:
    """Out of sight, a container is known to be live by its host end. What is amiss with the others is reported."""
    search, live = NetnsSearch(context), []
    for done, record in enumerate(records):
        progress(done, len(records), "finding the containers")
        seen = search.look(record)
        if seen.state in (State.LIVE, State.DETACHED):
            live += [(record, search.opener(record))] if seen.state == State.LIVE else []
            if (gone := gone_interfaces(record, seen.netns)) and is_at_rest(context, record):
                message = f"{record.attachment}: {min(gone)} is gone, as when its master or host end is deleted"
                report.findings.append(Finding("restart-needed", ERROR, message, _RESTART))
        elif record.state == ADDING and not is_at_rest(context, record):
            report.findings.append(_busy(record.attachment))  # A flush may have taken what its first delegates wrote.
        elif seen.state == State.UNKNOWN:
            message = f"{record.attachment}: its netns can't be seen from here"
            report.findings.append(Finding("netns-hidden", NOTE, message, "Run this on the host itself."))
    return live


def is_at_rest(context: Context, record: Record) -> bool:
    """Whether no call is working on it, and none has since it was read."""
    current = None if context.locks.is_busy(record.attachment.container_id) else context.store.load(record.attachment)
    return isinstance(current, Record) and (current.created, current.state) == (record.created, record.state)


def tell(report: Report, subject: str, differences: Sequence[Difference], *, dry_run: bool = False) -> None:
    """Add what `mend` has returned to a report. `subject` is what it was asked to compare."""
    unknown = {(d.record.attachment.network, d.what) for d in differences if d.record and _is_unknown(d)}
    for network, plugin in sorted(unknown):
        whose = f"the plugin {plugin}" if plugin else "the plugins before cni-order"
        message = f"{network}: what {whose} wrote isn't recorded, so it is neither checked nor restored"
        remedy = "If a firewall reload took it, restart the containers."
        report.findings.append(Finding("not-checked", NOTE, message, remedy))
    for one in (one for one in differences if not _is_unknown(one)):
        if one.obstacle:
            report.findings.append(_left(one, one.record.attachment if one.record else subject))
        else:
            what = f"{one.record.attachment if one.record else 'host links'}: {one.what}"
            report.changed.append(("would restore" if dry_run else "restored", what))


def _is_unknown(difference: Difference) -> bool:
    return difference.obstacle == Obstacle.UNKNOWN_PLUGIN


def _left(one: Difference, whose: object) -> Finding:
    what = f"{whose}: can't restore {one.what}" if one.what else str(whose)
    match one.obstacle:
        case Obstacle.BUSY:
            return _busy(whose)
        case Obstacle.RESTART:
            return Finding("restart-needed", ERROR, f"{whose}: {one.what}", _RESTART)
        case Obstacle.ADDRESS_TAKEN:
            message = f"{what}: the address is now leased to {one.detail}"
            return Finding("address-taken", ERROR, message, "Restart one of the two containers.")
        case Obstacle.PORT_TAKEN:
            remedy = (
                "Give one of the two containers another port. If none has that address, run repair on the host itself."
            )
            return Finding("port-taken", ERROR, f"{what}: the port now leads to {one.detail}", remedy)
        case Obstacle.UNRECORDED:
            return Finding("restart-needed", ERROR, f"{what}: nothing records how portmap was configured", _RESTART)
    return Finding("repair-failed", ERROR, f"{what}: {one.detail}", "Remove the cause, and run cni-order repair.")


def _busy(whose: object) -> Finding:
    return Finding("container-busy", NOTE, f"{whose}: another call is working on it")
