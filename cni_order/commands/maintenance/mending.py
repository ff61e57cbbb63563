"""Mending many attachments beside the runtime's own calls: find the living, look, lock, look again, write and check.

`repair`, `apply`, `doctor` and `why` share this. CHECK holds its one container's lock already, and needs none of it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from ...context import Context
from ...findings import NOTE, Finding, Progress, Report
from ...live.outcome import Obstacle, Outcome, noting_failure, outcome_for, withhold_unguarded
from ...objects.wanted import Wanted
from ...records.cache import is_unchanged
from ...records.identity import Live, gone_interfaces
from ...records.model import ADDING, Record
from ...repair import masters
from ...repair.comparison import Comparison, LinkComparison, in_order_of_writing, known_differences
from ...repair.paths import PathComparison
from ...repair.reporting import add_to_report, busy_finding
from ...spec.parameters import Attachment
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch
from ..conflist.loading import installed_chains
from . import adoption
from .stopping import Patience, losses

Compare = Callable[[Context, Live], Comparison]


def mend(
    context: Context, compare: Compare, live: Live, *, dry_run: bool, wait: bool, patience: Patience | None = None
) -> list[Outcome]:
    """Put right all that a comparison finds, and return it. What has no obstacle is mended, unless in a dry run.

    It first looks without locks, and locks only the containers that lack something. So with nothing to do it delays no
    DEL, and it never brings back what one has just removed. With `patience`, it leaves out for now what an unwrapped
    container's DEL may have removed.
    """

    def mend_locked(records: Sequence[Record]) -> list[Outcome]:
        """Compare and write for locked containers, passing over any that an unwrapped plugin is working on."""
        called = adoption.in_calls(context, records)
        busy = [record for record in records if record.attachment.container_id in called]
        passed_over = [outcome_for("", record, Obstacle.BUSY) for record in busy]
        comparison = compare(context, still_live(context, [record for record in records if record not in busy]))
        differences = known_differences(comparison)
        if patience:
            postponed = patience.postpone(losses(differences, comparison.wanted), time.monotonic())
            differences = [outcome for outcome in differences if outcome.record not in postponed]
        differences = in_order_of_writing(differences)
        if dry_run or not differences:
            return passed_over + withhold_unguarded(differences)
        with adoption.restoring({outcome.record for outcome in differences if outcome.record}):
            written = comparison.write(differences)
        return passed_over + confirmed(context, compare, comparison.live, written)

    outcomes: list[Outcome] = []
    with noting_failure(outcomes, Wanted("")):
        needy, unknown_plugins = records_in_need(compare(context, live))
        outcomes += unknown_plugins
        outcomes += under_locks(context, needy, mend_locked, wait=wait)
    return outcomes


def confirmed(context: Context, compare: Compare, live: Live, written: list[Outcome]) -> list[Outcome]:
    """Compare again after a write, and return its outcomes with an obstacle for each thing that is missing even so.

    What those attachments have lost since the first look is added. Hold the containers' locks.
    """
    restored = {_attachment_of(outcome) for outcome in written if not outcome.obstacle}
    if not restored:
        return written
    # What attachments share is compared by way of them all.
    records = [record for record, _ in live if None in restored or record.attachment in restored]
    differences = known_differences(compare(context, still_live(context, records)))
    lacking = {(_attachment_of(outcome), outcome.what): outcome for outcome in differences if not outcome.obstacle}
    called = adoption.in_calls(context, (outcome.record for outcome in lacking.values() if outcome.record))

    def undone(outcome: Outcome) -> Outcome:
        """The outcome of something that is missing after the write. A runtime's own call may have taken it."""
        is_in_call = outcome.record and outcome.record.attachment.container_id in called
        return outcome.stopped_by(Obstacle.BUSY if is_in_call else Obstacle.UNDONE)

    checked = []
    for outcome in written:
        is_lacking = lacking.pop((_attachment_of(outcome), outcome.what), None)
        checked.append(undone(outcome) if is_lacking and not outcome.obstacle else outcome)
    stuck = {_attachment_of(outcome) for outcome in checked if outcome.obstacle}
    return checked + [undone(outcome) for (attachment, _), outcome in lacking.items() if attachment in restored - stuck]


def _attachment_of(outcome: Outcome) -> Attachment | None:
    """The attachment that an outcome concerns. None for what attachments share."""
    return outcome.record.attachment if outcome.record else None


def mend_paths(context: Context, live: Live, *, dry_run: bool, wait: bool) -> list[Outcome]:
    """`mend` the host's side of each bridge's and ptp's veth."""
    with_veths = [(record, opener) for record, opener in live if any(chain.veths for chain in record.chains)]
    return mend(context, partial(PathComparison, configured=installed_chains), with_veths, dry_run=dry_run, wait=wait)


def mend_links(context: Context, live: Live, *, dry_run: bool, wait: bool) -> list[Outcome]:
    """`mend` the host links, except any that is kept down because its container's interface is gone."""
    linked = [
        (record, opener) for record, opener in live if record.link and not masters.is_cut(context.host, record, opener)
    ]
    return mend(context, LinkComparison, linked, dry_run=dry_run, wait=wait)


def records_in_need(comparison: Comparison) -> tuple[list[Record], list[Outcome]]:
    """The attachments in which the host differs, and the outcomes for their plugins that can't be compared at all."""
    differing, unknown_plugins = set(), list[Outcome]()
    for outcome in comparison.differences():
        if not outcome.record:  # What they share concerns all, so there is no need to look further.
            return [record for record, _ in comparison.live], unknown_plugins
        if outcome.obstacle == Obstacle.UNKNOWN_PLUGIN:
            unknown_plugins.append(outcome)
        else:
            differing.add(outcome.record.attachment)
    return [record for record, _ in comparison.live if record.attachment in differing], unknown_plugins


def under_locks(
    context: Context, records: Sequence[Record], work: Callable[[Sequence[Record]], list[Outcome]], *, wait: bool
) -> list[Outcome]:
    """Run `work` on records with their containers locked, and return all of its outcomes, with any failures.

    The idle containers go together, and then each that a call was working on. Without `wait`, those are passed over.
    """
    if not records:
        return []
    outcomes: list[Outcome] = []
    container_ids = {record.attachment.container_id for record in records}
    # Where it can't lock, it can't save a record either.
    with context.locks.idle_containers(container_ids, strict=False) as idle, noting_failure(outcomes, Wanted("")):
        if idle:
            outcomes += work([record for record in records if record.attachment.container_id in idle])
    for record in records:
        container_id = record.attachment.container_id
        if container_id in idle:
            continue
        if not wait:
            outcomes.append(outcome_for("", record, Obstacle.BUSY))
            continue
        with noting_failure(outcomes, Wanted("", record=record)), context.locks.container(container_id):
            outcomes += work([record])
    return outcomes


def still_live(context: Context, records: Sequence[Record]) -> Live:
    """Those of the attachments that are live now, read afresh, since a DEL, an ADD or `apply` may have come between."""
    search = NetnsSearch(context)
    current = filter(None, (_as_it_is_now(context, record) for record in records))
    return [(record, search.opener(record)) for record in current if search.look(record).state == State.LIVE]


def _as_it_is_now(context: Context, record: Record) -> Record | None:
    """An attachment's record, read again. None if it is gone or unusable, or is a cache entry that has changed."""
    if record.cache:
        return record if is_unchanged(record) else None
    stored = context.store.load(record.attachment)
    return stored if isinstance(stored, Record) else None


def is_at_rest(context: Context, record: Record) -> bool:
    """Whether no call is working on an attachment, and none has since its record was read."""
    if context.locks.is_busy(record.attachment.container_id):
        return False
    current = _as_it_is_now(context, record)
    return current is not None and (current.created, current.state) == (record.created, record.state)


def living(
    context: Context,
    records: Sequence[Record],
    report: Report,
    progress: Progress = lambda *_: None,
    *,
    dry_run: bool,
    to_remake: list[Record] | None = None,
) -> Live:
    """Return the attachments that are live, after making any lost interface again, and report on the others.

    Out of sight, a container is known to be live by its host end. An interface that is gone is made first, since all
    else of it depends on that. With `to_remake`, such an attachment is added to that list instead, for a later call.
    """
    search, live = NetnsSearch(context), []
    for done, record in enumerate(records):
        progress(done, len(records), "finding the containers")
        seen = search.look(record)
        if seen.state in (State.LIVE, State.DETACHED):
            current = record
            if gone_interfaces(record, seen.netns):
                if to_remake is not None:
                    to_remake.append(record)
                    continue
                current = _remake_interfaces(context, record, report, dry_run)
            if current is not record:
                seen = search.look(current)
            if seen.state == State.LIVE:
                live.append((current, search.opener(current)))
        elif record.state == ADDING and not is_at_rest(context, record):
            # A flush may have taken what its first delegates wrote.
            report.findings.append(busy_finding(record.attachment).about(record.attachment))
        elif seen.state == State.UNKNOWN:
            message = f"{record.attachment}: its netns can't be seen from here"
            hidden = Finding("netns-hidden", NOTE, message, "Run this on the host itself.")
            report.findings.append(hidden.about(record.attachment))
    return live


def _remake_interfaces(context: Context, record: Record, report: Report, dry_run: bool) -> Record:
    """Make an attachment's lost interfaces again under its lock, report on that, and return its record as it is now."""

    def remake_locked(_: Sequence[Record]) -> list[Outcome]:
        """Make the interfaces, unless a call has changed the attachment since it was read."""
        nonlocal record
        current = context.store.load(record.attachment)
        if not isinstance(current, Record) or (current.created, current.state) != (record.created, record.state):
            return []
        netns = NetnsSearch(context).look(current).netns
        if not netns:
            return []
        record, outcomes = masters.restore(context, current, netns, dry_run=dry_run)
        return outcomes

    outcomes = under_locks(context, [record], remake_locked, wait=False)
    add_to_report(report, str(record.attachment), outcomes, dry_run=dry_run)
    return record
