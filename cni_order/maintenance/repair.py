"""Making the host as live attachments' records say: the one loop behind CHECK, `repair`, `apply` and `doctor`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

from ..context import Context
from ..findings import ERROR, NOTE, Finding, Progress, Report
from ..objects.kind import Difference, Kind, Obstacle, kinds
from ..objects.state import HostState, noting, withheld
from ..records.cache import is_unchanged
from ..records.identity import Live, gone_interfaces
from ..records.model import ADDING, Record
from ..spec.parameters import Attachment
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch

_RESTART = "Restart the container."


def mend(context: Context, chosen: Collection[Kind], live: Live, *, dry_run: bool, wait: bool) -> list[Difference]:
    """Returns all that differed: what has no obstacle has been put right, unless in a dry run.

    It first looks without locks, and locks only the containers that lack something. So with nothing to do it delays no
    DEL, and it never brings back what one has just removed.
    """

    def work(records: Sequence[Record]) -> list[Difference]:
        from .adoption import restoring  # CHECK loads this module.

        with restoring(context, records, dry_run=dry_run) as (ready, passed_over):
            state = HostState(context, _still_live(context, ready))
            return passed_over + compare_and_write(state, chosen, dry_run=dry_run)

    found: list[Difference] = []
    with noting(found, Difference("")):
        found += under_locks(context, _in_need(HostState(context, live), chosen, found), work, wait=wait)
    return found


def under_locks(
    context: Context, records: Sequence[Record], work: Callable[[Sequence[Record]], list[Difference]], *, wait: bool
) -> list[Difference]:
    """The idle containers together, and then each that a call was working on. Without `wait`, those are passed over."""
    if not (ids := {record.attachment.container_id for record in records}):
        return []
    found: list[Difference] = []
    # Where it can't lock, it can't save a record either.
    with context.locks.idle_containers(ids, strict=False) as idle, noting(found, Difference("")):
        found += work([record for record in records if record.attachment.container_id in idle]) if idle else ()
    for record in (record for record in records if record.attachment.container_id not in idle):
        if not wait:
            found.append(Difference("", record=record, obstacle=Obstacle.BUSY))
            continue
        with noting(found, Difference("", record=record)), context.locks.container(record.attachment.container_id):
            found += work([record])
    return found


def compare_and_write(state: HostState, chosen: Collection[Kind], *, dry_run: bool = False) -> list[Difference]:
    """Hold the containers' locks."""
    found = [one for one in state.differences(chosen) if one.obstacle != Obstacle.UNKNOWN_PLUGIN]
    found.sort(key=lambda one: one.record.created if one.record else 0)  # Rules come back in their old order.
    return withheld(found) if dry_run or not found else state.write(chosen, found)


def _in_need(state: HostState, chosen: Collection[Kind], found: list[Difference]) -> list[Record]:
    """What can't be compared at all is added to `found`."""
    differing = set()
    for one in state.differences(chosen):
        if not one.record:  # What they share concerns all, so there is no need to look further.
            return [record for record, _ in state.live]
        if one.obstacle == Obstacle.UNKNOWN_PLUGIN:
            found.append(one)
        else:
            differing.add(one.record.attachment)
    return [record for record, _ in state.live if record.attachment in differing]


def _still_live(context: Context, records: Sequence[Record]) -> Live:
    """A DEL, an ADD or `apply` may have come between."""
    search, usable = NetnsSearch(context), filter(None, (_as_it_is_now(context, record) for record in records))
    return [(record, search.opener(record)) for record in usable if search.look(record).state == State.LIVE]


def _as_it_is_now(context: Context, record: Record) -> Record | None:
    if record.cache:
        return record if is_unchanged(record) else None
    return found if isinstance(found := context.store.load(record.attachment), Record) else None


def link_kinds(live: Live) -> list[Kind]:
    """Links are mended before all else, and apart from it, as their rules guard the host."""
    if not any(record.link for record, _ in live):
        return []
    from ..hostlink import KIND  # Most CHECKs do without.

    return [KIND]


def mend_links(context: Context, live: Live, *, dry_run: bool, wait: bool) -> list[Difference]:
    from .masters import is_cut  # CHECK loads this module, and most have no link.

    linked = [(record, opener) for record, opener in live if record.link and not is_cut(context.host, record, opener)]
    return mend(context, link_kinds(linked), linked, dry_run=dry_run, wait=wait)


def repair(
    context: Context, *, dry_run: bool = False, wait: bool = True, progress: Progress = lambda *_: None
) -> Report:
    from . import adoption, loopback, misdirected  # CHECK loads this module.

    if refusal := exposure(context):
        return Report([refusal])
    cached = adoption.adopted(context)
    report, records = Report(cached.unusable), list(cached.live)
    for stored in context.store.all():
        if isinstance(stored, Record):
            records.append(stored)
        else:
            remedy = "If it has a host link, that may be unguarded: restart the container."
            report.findings.append(Finding("record-unusable", ERROR, stored.msg, remedy))
    with context.locks.without_writing() if dry_run else nullcontext():
        live = living(context, records, report, progress, dry_run=dry_run)
        loopback.mend(context, [record for record, _ in live], report, dry_run=dry_run)
        progress(0, 2, "comparing the host links")
        add_to_report(report, "the host links", mend_links(context, live, dry_run=dry_run, wait=wait), dry_run=dry_run)
        progress(1, 2, "comparing the rules")
        found = mend(context, kinds().values(), live, dry_run=dry_run, wait=wait)
        add_to_report(report, "the rules", found, dry_run=dry_run)
        restored = {one.record for one in found if one.record and one.parts and not dry_run}
        report.findings += adoption.await_calls(context, restored, wait=wait)
        adoption.take_back(context, cached, report, dry_run=dry_run)
        misdirected.close_misdirected_ports(context, [record for record, _ in live], report, dry_run=dry_run)
    return report


def exposure(context: Context, of: Attachment | None = None) -> Finding | None:
    if not (path := context.store.exposure(of)):
        return None
    message = f"refusing to write rules from records: others can write {path}"
    return Finding("data-folder-exposed", ERROR, message, "Make it root's alone.")


def is_unsettled(report: Report) -> bool:
    """Whether trying again soon may do more."""
    return any(one.id in ("repair-failed", "container-busy") for one in report.findings)


def living(
    context: Context, records: Sequence[Record], report: Report, progress: Progress = lambda *_: None, *, dry_run: bool
) -> Live:
    """Out of sight, a container is known to be live by its host end. What is amiss with the others is reported.

    An interface that is gone is made again first, since all else of it depends on that.
    """
    search, live = NetnsSearch(context), []
    for done, record in enumerate(records):
        progress(done, len(records), "finding the containers")
        seen = search.look(record)
        if seen.state in (State.LIVE, State.DETACHED):
            now = _with_interfaces(context, record, report, dry_run) if gone_interfaces(record, seen.netns) else record
            live += (
                [(now, search.opener(now))] if (seen if now is record else search.look(now)).state == State.LIVE else []
            )
        elif record.state == ADDING and not is_at_rest(context, record):
            report.findings.append(_busy(record.attachment))  # A flush may have taken what its first delegates wrote.
        elif seen.state == State.UNKNOWN:
            message = f"{record.attachment}: its netns can't be seen from here"
            report.findings.append(Finding("netns-hidden", NOTE, message, "Run this on the host itself."))
    return live


def _with_interfaces(context: Context, record: Record, report: Report, dry_run: bool) -> Record:
    from .masters import restore

    def work(_: Sequence[Record]) -> list[Difference]:
        nonlocal record
        current = context.store.load(record.attachment)
        if not isinstance(current, Record) or (current.created, current.state) != (record.created, record.state):
            return []
        if not (netns := NetnsSearch(context).look(current).netns):
            return []
        record, found = restore(context, current, netns, dry_run=dry_run)
        return found

    add_to_report(report, str(record.attachment), under_locks(context, [record], work, wait=False), dry_run=dry_run)
    return record


def is_at_rest(context: Context, record: Record) -> bool:
    """Whether no call is working on it, and none has since it was read."""
    current = None if context.locks.is_busy(record.attachment.container_id) else _as_it_is_now(context, record)
    return current is not None and (current.created, current.state) == (record.created, record.state)


def add_to_report(report: Report, subject: str, differences: Sequence[Difference], *, dry_run: bool = False) -> None:
    """Add what `mend` has returned to a report. `subject` is what it was asked to compare."""
    unknown = {(d.record.attachment.network, d.what) for d in differences if d.record and _is_unknown(d)}
    for network, plugin in sorted(unknown):
        whose = f"the plugin {plugin}" if plugin else "the plugins before cni-order"
        message = f"{network}: what {whose} wrote isn't recorded, so it is neither checked nor restored"
        remedy = "If a firewall reload took it, restart the containers."
        report.findings.append(Finding("not-checked", NOTE, message, remedy))
    for one in (one for one in differences if not _is_unknown(one)):
        if one.obstacle:
            report.findings.append(as_finding(one, one.record.attachment if one.record else subject))
        else:
            what = f"{one.record.attachment if one.record else 'host links'}: {one.what}"
            report.changed.append(("would restore" if dry_run else "restored", what))


def _is_unknown(difference: Difference) -> bool:
    return difference.obstacle == Obstacle.UNKNOWN_PLUGIN


def as_finding(one: Difference, whose: object) -> Finding:
    what = f"{whose}: can't restore {one.what}" if one.what else str(whose)
    match one.obstacle:
        case Obstacle.BUSY:
            return _busy(whose)
        case Obstacle.RESTART:
            return Finding("restart-needed", ERROR, f"{whose}: {one.what}", _RESTART)
        case Obstacle.NO_MASTER:
            message = f"{whose}: {one.what}, and its master {one.detail} is missing or down"
            return Finding("interface-down", ERROR, message, f"Bring {one.detail} back, and run cni-order repair.")
        case Obstacle.ADDRESS_TAKEN:
            message = f"{what}: the address is now leased to {one.detail}"
            return Finding(
                "address-taken", ERROR, message, "Restart one of the two containers, and run cni-order repair."
            )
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
