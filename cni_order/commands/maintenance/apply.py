"""`apply`: bring a network's live host links to the settings in its conflist."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ...config.hostlink import ALLOW_REMEDY
from ...config.settings import DEFAULT_DATA_DIR
from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Report, first_of
from ...hostlink import flows, reconfiguring
from ...hostlink.mending import planner
from ...live.outcome import Obstacle, Outcome
from ...records.link import LinkPlan
from ...records.model import ADDING, ATTACHED, Record
from ...repair.comparison import LinkComparison, compare_and_write, exposure
from ...spec.errors import CniError
from ...spec.parameters import Attachment
from ...spec.value import replace
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch
from ..conflist.links import refused_keys
from ..conflist.loading import Conflist, message_and_remedy
from ..conflist.sources import load_all
from .audience import Audience, audience_faults
from .drift import keys_needing_restart, workload_refusal, would_close_unasked
from .mending import under_locks

_TRY_AGAIN = "Remove the cause, and apply the file again."


def apply(context: Context, file: str, name: str | None, namespaces: Sequence[str], *, dry_run: bool) -> Report:
    """Give the live host links of a conflist's network its settings, and report what needs a restart instead.

    The file may instead hold definitions. `name` is as for `load_all`, and `namespaces` as for `Audience`.
    """
    try:
        conflists = load_all(file, name)
    except CniError as error:
        return Report([Finding("conflist-unreadable", ERROR, f"{file}: {error.msg}")])
    # A list of all of a cluster's definitions may have some that aren't wrapped.
    conflists = [conflist for conflist in conflists if conflist.ours or not conflist.is_whole] or conflists
    audiences = [Audience(conflist, namespaces, is_named_by_flag=bool(name)) for conflist in conflists]
    faults = [fault for conflist in conflists for fault in _reasons_not_to_apply(conflist)]
    if faults := faults or list(audience_faults(audiences)):
        return Report(faults)
    report = Report()
    for audience in audiences:
        part = _Applying(context, audience, dry_run).run()
        report.findings += part.findings
        report.changed += part.changed
    return report


def _reasons_not_to_apply(conflist: Conflist) -> Iterator[Finding]:
    """An error for each invalid or refused key, and for a conflist that hasn't exactly one cni-order entry."""
    for error in conflist.problems:
        fault, remedy = message_and_remedy(error)
        yield Finding("config-invalid", ERROR, f"{conflist.file}: {fault}", remedy)
    if len(conflist.ours) != 1 and not conflist.problems:
        yield Finding("config-invalid", ERROR, f"{conflist.file}: needs exactly one cni-order entry")
    for finding in refused_keys(conflist):
        yield replace(finding, message=f"{conflist.file}: {finding.message}")


class _Applying:
    """The work of `apply` for one conflist."""

    def __init__(self, context: Context, audience: Audience, dry_run: bool) -> None:
        """Prepare to apply the audience's conflist, which has exactly one cni-order entry."""
        ((self._plugin, self._settings),) = audience.conflist.ours.items()
        if self._settings.data_dir != DEFAULT_DATA_DIR:
            context = Context(context.env, context.log, self._settings.data_dir, context.path, None, context.timeout)
        self._context = context
        self._audience = audience
        self._dry_run = dry_run
        self._report = Report()
        self._restarts: dict[str, list[Attachment]] = defaultdict(list)
        self._links = 0

    def run(self) -> Report:
        """Change the link of each live container of the audience, under its lock, and return the report."""
        context = self._context
        if refusal := exposure(context):
            return Report([refusal])
        records = []
        for record in context.store.all(self._audience.conflist.network):
            if not isinstance(record, Record):
                self._fail(record.attachment, record.msg, "Restart the container.")
            elif record.state in (ADDING, ATTACHED):  # An ADD under way has the old settings, so wait for it.
                records.append(record)
        records, doubts = self._audience.choose(records)
        self._report.findings += doubts
        for left in under_locks(context, records, self._change_links, wait=True):
            attachment = left.record.attachment if left.record else None
            whose = f"{attachment}: " if attachment else ""
            if left.obstacle == Obstacle.RESTART:
                self._fail(attachment, whose + left.what, "Restart the container.")
            elif left.obstacle:
                self._fail(attachment, whose + left.detail)
        self._conclude()
        return self._report

    def _change_links(self, records: Sequence[Record]) -> list[Outcome]:
        """Give these containers' links the new settings, and end the connections that are no longer allowed.

        Hold their locks. Each record is saved with its new plan before its link is touched, so `repair` can finish the
        change. Returns what came of writing the links.
        """
        context = self._context
        search = NetnsSearch(context)
        present_plan = planner(context)  # It lists the host's addresses once for all links.
        changed = []
        for record in (context.store.load(earlier.attachment) for earlier in records):
            if (
                isinstance(record, Record)
                and (new := self._save_new_plan(record, search, present_plan))
                and record.link
            ):
                changed.append((record.link, new))
        self._links += len(changed)
        if self._dry_run:
            return []
        live = [(new, search.opener(new)) for _, new in changed]
        outcomes = compare_and_write(LinkComparison(context, live))
        flows.end_revoked_connections(context.host, changed)
        flows.forget_stale_flows(context.host, changed)
        return outcomes

    def _save_new_plan(
        self, record: Record, search: NetnsSearch, present_plan: Callable[[Record], LinkPlan]
    ) -> Record | None:
        """Save the record with its link's new plan, unless this is a dry run, and return it.

        Returns None if it has no live link that can take the settings, and reports why if that is a fault.
        """
        if (seen := search.look(record)).state not in (State.LIVE, State.UNKNOWN):
            return None
        if doubt := workload_refusal(record, self._settings):
            self._report.findings.append(replace(doubt, severity=ERROR))
            return None
        for key in keys_needing_restart(record, self._plugin, self._settings):
            self._restarts[key].append(record.attachment)
        if not (record.link and (wanted := self._settings.link_of(record.cni_args))):
            return None
        if would_close_unasked(record, self._settings):
            message = f'{record.attachment}: its link reaches every port, and the file has no "allow"'
            self._fail(record.attachment, message, f"In hostLink, {ALLOW_REMEDY}.")
            return None
        if not (search.shares_host(record) and seen.netns):
            message = f"{record.attachment}: its netns can't be seen from here"
            self._fail(record.attachment, message, "Run this on the host itself.")
            # If it is known to be live, its host end can be seen, and takes the change.
            if not (search.shares_host(record) and seen.state == State.LIVE):
                return None
        try:
            plan, trouble = reconfiguring.replan(self._context, record, seen.netns, wanted, present_plan)
            words = list(reconfiguring.changed_keys(record.link, plan))
            if plan is not record.link and not self._dry_run:
                self._context.store.save(replace(record, link=plan))
        except CniError as refusal:
            self._fail(record.attachment, f"{record.attachment}: {refusal.msg}")
            return None
        if trouble:
            self._fail(record.attachment, f"{record.attachment}: {trouble.msg}")
        verb = "would change" if self._dry_run else "changed"
        self._report.changed += [(verb, f"{record.attachment}: {what}") for what in words]
        return replace(record, link=plan)

    def _conclude(self) -> None:
        """Add the closing findings: who needs a restart, or that there was nothing to change."""
        findings = self._report.findings
        for key, attachments in self._restarts.items():
            were = "was" if len(attachments) == 1 else "were"
            message = f"{first_of(attachments)} {were} started with other settings for {key}"
            remedy = "Restart those containers to use the new settings."
            findings.append(Finding("apply-needs-restart", WARNING, message, remedy).about(*attachments))
        network = self._audience.conflist.network
        if not findings and not self._links:
            findings.append(Finding("apply-no-links", NOTE, f"{self._audience} has no live host link", network=network))
        elif not findings and not self._report.changed:
            message = f"the host links of {self._audience} already have these settings"
            findings.append(Finding("apply-unchanged", OK, message, network=network))

    def _fail(self, attachment: Attachment | None, message: str, remedy: str = _TRY_AGAIN) -> None:
        """Add an `apply-failed` error to the report. With no `attachment`, it concerns the whole network."""
        finding = Finding("apply-failed", ERROR, message, remedy, network=self._audience.conflist.network)
        self._report.findings.append(finding.about(attachment) if attachment else finding)
