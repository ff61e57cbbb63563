"""Making the host as live attachments' records say: the one loop behind CHECK, `repair`, `apply` and `doctor`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from ..context import Context
from ..findings import ERROR, NOTE, Finding, Progress, Report
from ..known import plugins as known
from ..objects.kind import RENEWALS, Difference, Kind, Obstacle, kinds
from ..objects.state import HostState, noting, withheld
from ..records.cache import is_unchanged
from ..records.identity import Live, gone_interfaces
from ..records.model import ADDING, Record
from ..spec.parameters import Attachment
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .adoption import SignsOfLife
    from .stopping import Patience

_RESTART = "Restart the container."
_MOST_SILENCES = 3  # After so many renewals of a network have failed in a row, its others are left for the next run.


class RepairReport(Report):
    """A report, and what `watch` needs to plan its next jobs."""

    def __init__(self, findings: Iterable[Finding], patience: Patience | None) -> None:
        super().__init__(findings)
        self.patience = patience
        self.restored_after_waiting = 0  # How many of the changes had first waited for a DEL to end.
        self.leaves_renewals = False  # Whether `resume_renewals` has something to do.
        self.signs_of_life: SignsOfLife | None = None


def mend(
    context: Context,
    chosen: Collection[Kind],
    live: Live,
    *,
    dry_run: bool,
    wait: bool,
    patience: Patience | None = None,
) -> list[Difference]:
    """Returns all that differed: what has no obstacle has been put right, unless in a dry run.

    It first looks without locks, and locks only the containers that lack something. So with nothing to do it delays no
    DEL, and it never brings back what one has just removed. With `patience`, it leaves out for now what an unwrapped
    container's DEL may have removed.
    """

    def work(records: Sequence[Record]) -> list[Difference]:
        from . import adoption  # CHECK loads this module.

        called = adoption.in_calls(context, records)
        busy = [record for record in records if record.attachment.container_id in called]
        passed_over = [Difference("", record=record, obstacle=Obstacle.BUSY) for record in busy]
        state = HostState(context, _still_live(context, [record for record in records if record not in busy]))
        found = _compare(state, chosen, patience)
        if dry_run or not found:
            return passed_over + withheld(found)
        with adoption.restoring({difference.record for difference in found if difference.record}):
            return passed_over + state.write(chosen, found)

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
    found = _compare(state, chosen)
    return withheld(found) if dry_run or not found else state.write(chosen, found)


def _compare(state: HostState, chosen: Collection[Kind], patience: Patience | None = None) -> list[Difference]:
    """What differs, in the order in which it is to be written."""
    by_kind = {kind.name: list(kind.find(state)) for kind in chosen}
    found = [difference for differences in by_kind.values() for difference in differences]
    found += [difference for difference in state.unchecked if not _is_unknown(difference)]
    if patience:
        from .stopping import losses  # CHECK loads this module.

        wanted = {kind.name: state.wanted(kind) for kind in chosen}
        postponed = patience.postponed(losses(by_kind, wanted), time.monotonic())
        found = [difference for difference in found if difference.record not in postponed]
    return _in_order_of_writing(found)


def _in_order_of_writing(found: list[Difference]) -> list[Difference]:
    """Rules come back in their old order, with one exception.

    An unwrapped container whose host port a later one has too is probably stopping, and the first mapping wins. So
    such containers come last, the oldest last of all.
    """
    mappings = [(d.record, (d.port.protocol, d.port.number, d.port.host_ip)) for d in found if d.record and d.port]
    latest: dict[tuple[str, int, str], float] = {}
    for record, port in mappings:
        latest[port] = max(record.created, latest.get(port, 0))
    succeeded = {record for record, port in mappings if record.cache and record.created < latest[port]}

    def place(difference: Difference) -> tuple[bool, float]:
        created = difference.record.created if difference.record else 0
        return (True, -created) if difference.record in succeeded else (False, created)

    return sorted(found, key=place)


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
    from ..hostlink.kind import KIND  # Most CHECKs do without.

    return [KIND]


def mend_links(context: Context, live: Live, *, dry_run: bool, wait: bool) -> list[Difference]:
    from .masters import is_cut  # CHECK loads this module, and most have no link.

    linked = [(record, opener) for record, opener in live if record.link and not is_cut(context.host, record, opener)]
    return mend(context, link_kinds(linked), linked, dry_run=dry_run, wait=wait)


def repair(
    context: Context,
    *,
    dry_run: bool = False,
    wait: bool = True,
    progress: Progress = lambda *_: None,
    patience: Patience | None = None,
) -> RepairReport:
    """Restore all that the live attachments lack. What takes a plugin's ADD for each container comes last.

    `watch` gives `patience`, and runs `resume_renewals` as a job of its own, so that no later repair waits for that.
    """
    from . import adoption, loopback, misdirected  # CHECK loads this module.

    if refusal := exposure(context):
        return RepairReport([refusal], patience)
    cached = adoption.adopted(context)
    report, records = RepairReport(cached.unusable, patience), list(cached.live)
    for stored in context.store.all():
        if isinstance(stored, Record):
            records.append(stored)
        else:
            remedy = "If it has a host link, that may be unguarded: restart the container."
            report.findings.append(Finding("record-unusable", ERROR, stored.msg, remedy))
    with context.locks.without_writing() if dry_run else nullcontext():
        to_remake: list[Record] = []
        live = living(context, records, report, progress, dry_run=dry_run, to_remake=to_remake)
        loopback.mend(context, [*(record for record, _ in live), *to_remake], report, dry_run=dry_run)
        found = _mend_links_and_rules(context, live, report, progress, dry_run=dry_run, wait=wait)
        if remade := living(context, to_remake, report, progress, dry_run=dry_run):
            found += _mend_links_and_rules(context, remade, report, progress, dry_run=dry_run, wait=wait)
        live = [*live, *remade]
        restored = {one.record for one in found if one.record and not one.obstacle and not dry_run}
        report.findings += adoption.await_calls(context, restored, wait=wait)
        adoption.take_back(context, cached, report, dry_run=dry_run)
        misdirected.close_misdirected_ports(context, [record for record, _ in live], report, dry_run=dry_run)
        lapsed = _lapsed_renewals(context, [record for record, _ in live])
        if patience:
            report.leaves_renewals, report.signs_of_life = bool(lapsed), adoption.signs_of_life(cached)
        else:
            _renew(context, lapsed, report, progress, dry_run=dry_run, wait=wait)
    report.findings = list(dict.fromkeys(report.findings))
    return report


def _mend_links_and_rules(
    context: Context, live: Live, report: RepairReport, progress: Progress, *, dry_run: bool, wait: bool
) -> list[Difference]:
    """Adds both to the report, and returns what differed in the stock plugins' rules and leases."""
    progress(0, 2, "comparing the host links")
    add_to_report(report, "the host links", mend_links(context, live, dry_run=dry_run, wait=wait), dry_run=dry_run)
    progress(1, 2, "comparing the rules")
    quick = [kind for kind in kinds().values() if kind.name != RENEWALS]
    found = mend(context, quick, live, dry_run=dry_run, wait=wait, patience=report.patience)
    add_to_report(report, "the rules", found, dry_run=dry_run)
    if report.patience:
        restored = (difference.record for difference in found if difference.record and not difference.obstacle)
        report.restored_after_waiting += sum(record.attachment in report.patience.waited_out for record in restored)
    return found


def resume_renewals(context: Context, *, wait: bool) -> Report:
    """Have dhcp's daemon renew again the leases that it has forgotten."""
    if refusal := exposure(context):
        return Report([refusal])
    report, records = Report(), [stored for stored in context.store.all() if isinstance(stored, Record)]
    _renew(context, _lapsed_renewals(context, records), report, lambda *_: None, dry_run=False, wait=wait)
    return report


def _lapsed_renewals(context: Context, records: Sequence[Record]) -> list[Record]:
    """The live attachments that have a DHCP lease which isn't being renewed. It takes no lock."""
    leasing = [record for record in records if any(chain.has(known.NEEDS_DAEMON) for chain in record.chains)]
    return _in_need(HostState(context, _still_live(context, leasing)), [kinds()[RENEWALS]], [])


def _renew(
    context: Context, records: Sequence[Record], report: Report, progress: Progress, *, dry_run: bool, wait: bool
) -> None:
    """Each exchange takes seconds, so each container is locked alone, and only for its own."""
    work, silences = partial(_renew_locked, context, dry_run), Counter[str]()
    for done, record in enumerate(records):
        progress(done, len(records), "resuming the DHCP renewals")
        network = record.attachment.network
        if silences[network] >= _MOST_SILENCES:
            why = f"it wasn't tried, as the last {_MOST_SILENCES} on {network} failed"
            found = [Difference("the renewal of its DHCP lease", record=record, obstacle=Obstacle.FAILED, detail=why)]
        else:
            found = under_locks(context, [record], work, wait=wait)
        failed = any(difference.obstacle == Obstacle.FAILED for difference in found)
        silences[network] = silences[network] + 1 if failed else 0
        add_to_report(report, str(record.attachment), found, dry_run=dry_run)


def _renew_locked(context: Context, dry_run: bool, records: Sequence[Record]) -> list[Difference]:
    return compare_and_write(HostState(context, _still_live(context, records)), [kinds()[RENEWALS]], dry_run=dry_run)


def exposure(context: Context, of: Attachment | None = None) -> Finding | None:
    if not (path := context.store.exposure(of)):
        return None
    message = f"refusing to write rules from records: others can write {path}"
    return Finding("data-folder-exposed", ERROR, message, "Make it root's alone.")


def is_unsettled(report: Report) -> bool:
    """Whether trying again soon may do more."""
    return any(one.id in ("repair-failed", "container-busy") for one in report.findings)


def living(
    context: Context,
    records: Sequence[Record],
    report: Report,
    progress: Progress = lambda *_: None,
    *,
    dry_run: bool,
    to_remake: list[Record] | None = None,
) -> Live:
    """Out of sight, a container is known to be live by its host end. What is amiss with the others is reported.

    An interface that is gone is made again first, since all else of it depends on that. With `to_remake`, such an
    attachment is added to that list instead, for a later call.
    """
    search, live = NetnsSearch(context), []
    for done, record in enumerate(records):
        progress(done, len(records), "finding the containers")
        seen = search.look(record)
        if seen.state in (State.LIVE, State.DETACHED):
            if to_remake is not None and gone_interfaces(record, seen.netns):
                to_remake.append(record)
                continue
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
