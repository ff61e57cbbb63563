"""`repair`: making the host as the records of all live attachments say. `watch` runs it after each disturbance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from ...context import Context
from ...findings import ERROR, NOTE, Finding, Progress, Report
from ...history.repairs import log_and_count_repairs
from ...hostlink.surroundings import obstructions
from ...known import plugins as known
from ...live.outcome import Obstacle, Outcome, outcome_for
from ...objects.kind import RENEWALS
from ...objects.kinds import kinds
from ...records.identity import Live
from ...records.model import Record
from ...repair import loopback
from ...repair.comparison import compare_and_write, exposure, guarded
from ...repair.plugins import PluginComparison
from ...repair.reporting import add_to_report
from ...spec.errors import Failures
from . import adoption, misdirected
from .adoption import SignsOfLife
from .blockages import check_firewalls
from .mending import confirmed, living, mend, mend_links, mend_paths, records_in_need, still_live, under_locks
from .stopping import Patience
from .wiring import check_severed, check_wiring

_MOST_SILENCES = 3  # After so many renewals of a network have failed in a row, its others are left for the next run.


class RepairReport(Report):
    """A report, and what `watch` needs to plan its next jobs."""

    def __init__(self, findings: Iterable[Finding], patience: Patience | None) -> None:
        """Start a repair's report with these findings. `patience` holds the losses that are left for a later repair."""
        super().__init__(findings)
        self.patience = patience
        self.unmended: list[Outcome] = []  # What the host links and the paths still lack.
        self.undone = 0  # How many things were written, and were gone again at once.
        self.restored_after_waiting = 0  # How many of the changes had first waited for a DEL to end.
        self.leaves_renewals = False  # Whether `resume_renewals` has something to do.
        self.signs_of_life: SignsOfLife | None = None


def repair(
    context: Context,
    *,
    dry_run: bool = False,
    wait: bool = True,
    progress: Progress = lambda *_: None,
    patience: Patience | None = None,
) -> RepairReport:
    """Restore all that the live attachments lack. What takes a plugin's ADD for each container comes last.

    It ends by reporting what else keeps packets from them. `watch` gives `patience`. It runs `resume_renewals` as a job
    of its own, and doesn't look into other firewalls, so that no later repair waits for those.
    """
    if refusal := exposure(context):
        return RepairReport([refusal], patience)
    cached = adoption.adopted(context)
    report, records = RepairReport(cached.unusable, patience), list(cached.live)
    for stored in context.store.all():
        if isinstance(stored, Record):
            records.append(stored)
        else:
            remedy = "If it has a host link, that may be unguarded: restart the container."
            unusable = Finding("record-unusable", ERROR, stored.msg, remedy)
            report.findings.append(unusable.about(stored.attachment) if stored.attachment else unusable)
    with context.locks.without_writing() if dry_run else nullcontext():
        to_remake: list[Record] = []
        live = living(context, records, report, progress, dry_run=dry_run, to_remake=to_remake)
        loopback.mend(context, [*(record for record, _ in live), *to_remake], report, dry_run=dry_run)
        outcomes = _mend_in_turn(context, live, report, progress, dry_run=dry_run, wait=wait)
        if remade := living(context, to_remake, report, progress, dry_run=dry_run):
            outcomes += _mend_in_turn(context, remade, report, progress, dry_run=dry_run, wait=wait)
        live_records = [record for record, _ in (*live, *remade)]
        if not dry_run:
            restored = {outcome.record for outcome in outcomes if outcome.record and not outcome.obstacle}
            report.findings += adoption.await_calls(context, restored, wait=wait)
        adoption.take_back(context, cached, report, dry_run=dry_run)
        holders = [misdirected.LiveAttachment.of(record) for record in live_records]
        misdirected.close_misdirected_ports(context, holders, report, dry_run=dry_run)
        lapsed = _lapsed_renewals(context, live_records)
        if patience:
            report.leaves_renewals = bool(lapsed)
            report.signs_of_life = adoption.signs_of_life(cached)
        else:
            _renew(context, lapsed, report, progress, dry_run=dry_run, wait=wait)
            obstructed = _obstructions(context, [*live, *remade])
            if obstructed:  # A container may have stopped since it was found, and a new link needs a moment.
                obstructed = _obstructions(context, still_live(context, live_records))
            report.findings += obstructed
        report.findings += check_wiring(context, [*live, *remade], report.unmended)
        report.findings += check_severed(context, cached.stale)
    if not dry_run:
        log_and_count_repairs(report, records)
    report.findings = list(dict.fromkeys(report.findings))
    return report


def _obstructions(context: Context, live: Live) -> list[Finding]:
    """The warnings and errors for what stops these attachments' packets, such as another firewall."""
    failures = Failures()
    with failures:
        findings = [*check_firewalls(context, [record for record, _ in live]), *obstructions(context, live)]
        return [finding for finding in findings if finding.severity != NOTE]
    message = f"can't check whether another firewall stops the containers' traffic: {failures[0].msg}"
    return [Finding("not-checked", NOTE, message)]


def is_unsettled(report: Report) -> bool:
    """Whether something failed or was busy, so that trying again soon may do more."""
    return any(finding.id in ("repair-failed", "repair-undone", "container-busy") for finding in report.findings)


def _mend_in_turn(
    context: Context, live: Live, report: RepairReport, progress: Progress, *, dry_run: bool, wait: bool
) -> list[Outcome]:
    """Mend the host links, the stock plugins' rules and leases, and then their veths' paths, which those rules guard.

    It reports on all, and returns the outcomes for the rules and leases.
    """
    progress(0, 3, "comparing the host links")
    of_links = mend_links(context, live, dry_run=dry_run, wait=wait)
    add_to_report(report, "the host links", of_links, dry_run=dry_run)
    progress(1, 3, "comparing the rules")
    compare_quick_kinds = partial(PluginComparison, only=[name for name in kinds() if name != RENEWALS])
    outcomes = mend(context, compare_quick_kinds, live, dry_run=dry_run, wait=wait, patience=report.patience)
    add_to_report(report, "the rules", outcomes, dry_run=dry_run)
    progress(2, 3, "comparing the paths")
    of_paths = mend_paths(context, guarded(live, outcomes), dry_run=dry_run, wait=wait)
    add_to_report(report, "the paths", of_paths, dry_run=dry_run)
    report.unmended += (outcome for outcome in (*of_links, *of_paths) if dry_run or outcome.obstacle)
    report.undone += sum(outcome.obstacle == Obstacle.UNDONE for outcome in (*of_links, *outcomes, *of_paths))
    if report.patience:
        written = (outcome.record for outcome in outcomes if outcome.obstacle in (None, Obstacle.UNDONE))
        waited_out = report.patience.waited_out
        report.restored_after_waiting += sum(record.attachment in waited_out for record in written if record)
    return outcomes


def resume_renewals(context: Context, *, wait: bool) -> Report:
    """Have dhcp's daemon renew again the leases that it has forgotten."""
    if refusal := exposure(context):
        return Report([refusal])
    report, records = Report(), [stored for stored in context.store.all() if isinstance(stored, Record)]
    _renew(context, _lapsed_renewals(context, records), report, lambda *_: None, dry_run=False, wait=wait)
    log_and_count_repairs(report, records)
    return report


def _compare_renewals(context: Context, records: Sequence[Record]) -> PluginComparison:
    """The comparison of DHCP renewals alone, for those of the attachments that are still live."""
    return PluginComparison(context, still_live(context, records), only=[RENEWALS])


def _lapsed_renewals(context: Context, records: Sequence[Record]) -> list[Record]:
    """The live attachments that have a DHCP lease which isn't being renewed. It takes no lock."""
    leasing = [record for record in records if any(chain.has(known.NEEDS_DAEMON) for chain in record.chains)]
    lapsed, _ = records_in_need(_compare_renewals(context, leasing))
    return lapsed


def _renew(
    context: Context, records: Sequence[Record], report: Report, progress: Progress, *, dry_run: bool, wait: bool
) -> None:
    """Resume these attachments' DHCP renewals, and report on each.

    Each exchange takes seconds, so each container is locked alone, and only for its own.
    """

    def renew_locked(locked: Sequence[Record]) -> list[Outcome]:
        """Resume whichever renewals of a locked container have lapsed."""
        comparison = _compare_renewals(context, locked)
        outcomes = compare_and_write(comparison, dry_run=dry_run)
        if dry_run:
            return outcomes
        return confirmed(context, partial(PluginComparison, only=[RENEWALS]), comparison.live, outcomes)

    silences = Counter[str]()
    for done, record in enumerate(records):
        progress(done, len(records), "resuming the DHCP renewals")
        network = record.attachment.network
        if silences[network] >= _MOST_SILENCES:
            why = f"it wasn't tried, as the last {_MOST_SILENCES} on {network} failed"
            outcomes = [outcome_for("the renewal of its DHCP lease", record, Obstacle.FAILED, why)]
        else:
            outcomes = under_locks(context, [record], renew_locked, wait=wait)
        if any(outcome.obstacle == Obstacle.FAILED for outcome in outcomes):
            silences[network] += 1
        else:
            silences[network] = 0
        add_to_report(report, str(record.attachment), outcomes, dry_run=dry_run)
