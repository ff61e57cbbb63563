"""`cleanup`: tear down what is dead, without a runtime."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from ...context import Context, Request
from ...findings import ERROR, NOTE, STEP, WARNING, Finding, Progress, Report, count, first_of
from ...host.netns import uptime
from ...hostlink import removal as link_removal
from ...hostlink.policy import Names
from ...known.runtimes import LEASE_FOLDERS
from ...live import leases
from ...records.model import Record
from ...records.store import RUN_FOLDER, UnusableRecordError
from ...spec import versions
from ...spec.errors import CniError, Failures
from ...spec.parameters import Attachment
from ...spec.value import replace, value
from ...teardown.batches import collect, remove_unfinished_writes
from ...teardown.configured import from_config
from ...teardown.execute import TargetOutcome
from ...teardown.facts import Cause, Source, State, Target
from ...teardown.liveness import NetnsSearch
from ...teardown.unrecorded import LiveIds, Survey
from ...teardown.verdict import LEASE_GRACE
from . import loopback
from .adoption import Cached, take_back
from .leaks import blind_spot
from .misdirected import LiveAttachment, close_misdirected_ports

_NAMED = 20  # Of many things alike, this many are named.


@value
class Options:
    """What the command line asks of a cleanup."""

    network: str | None = None  # None is every network.
    valid: Sequence[str] | None = None  # The IDs that are live on `network`.
    unrecorded: bool = False  # The dead rules and leases of `network` that have no record, too.
    lease_roots: Sequence[str] = LEASE_FOLDERS
    everything: bool = False  # Our shared chains too, for uninstalling.
    force: bool = False
    dry_run: bool = False


class CleanupReport(Report):
    """A report, with the counts of the last line that `cleanup` prints."""

    def __init__(self) -> None:
        super().__init__()
        self.refusal: Finding | None = None  # Why nothing was done. It is among the findings too.
        self.removed = self.failed = self.live = 0


def cleanup(context: Context, options: Options, progress: Progress = lambda *_: None) -> CleanupReport:
    """Tear down the dead containers that the options cover, and the shared rules that nothing uses any more."""
    with context.locks.without_writing() if options.dry_run else nullcontext():
        return _Cleanup(context, options, progress).run()


class _Cleanup:
    """One run of `cleanup`."""

    def __init__(self, context: Context, options: Options, progress: Progress) -> None:
        """Note the options and the time at which this cleanup starts. Nothing is read or removed yet."""
        self._context = context
        self._options = options
        self._progress = progress
        self._started = time.time()
        self._started_uptime = uptime()
        self._valid = None if options.valid is None else LiveIds(options.valid, loose=True)
        self._report = CleanupReport()
        self._targets: list[Target] = []  # The records that seem dead.
        self._staying: dict[Attachment, bool] = {}  # The other records, each with whether it has a host link.
        self._live: list[LiveAttachment] = []
        self._recorded: set[tuple[str, str]] = set()  # The network and container ID of each chain that stays.
        self._unusable: list[UnusableRecordError] = []
        self._spared: dict[str, list[str]] = {}  # The names of what was spared, by the reason.

    def run(self) -> CleanupReport:
        """Tear down the dead records, then what has no record, then what is shared, and return the report."""
        options = self._options
        if exposed := self._context.store.exposure():
            message = f"refusing to run plugins named in records: others can write {exposed}"
            return self._refuse(Finding("cleanup-refused", ERROR, message, "chown it to root and chmod go-w"))
        self._read_records()
        if options.everything and not options.force and (in_use := self._possibly_live()):
            message = f"--all: {count(len(in_use), 'attachment')} may be live, such as {min(in_use)}"
            return self._refuse(Finding("cleanup-refused", ERROR, message, "stop them, or add --force"))
        self._tear_down(self._targets)
        for unusable in self._unusable:
            self._handle_unusable(unusable)
        if not options.dry_run:
            remove_unfinished_writes(self._context)
        self._handle_unrecorded()
        self._close_misdirected_ports()
        if options.everything:
            self._uninstall()
        else:
            self._remove_shared(link_removal.unused, link_removal.remove_unused)
        for reason, names in self._spared.items():
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            self._report.findings.append(
                Finding("cleanup-spared", NOTE, f"spared {', '.join(names[:_NAMED])}{more}: {reason}")
            )
        self._report.live += len(self._staying)
        return self._report

    def _refuse(self, finding: Finding) -> CleanupReport:
        """Return the report with this as its only finding, the reason why nothing was done."""
        self._report.findings = [finding]
        self._report.refusal = finding
        return self._report

    def _is_unlisted(self, attachment: Attachment) -> bool:
        """Whether a list of live IDs was given, and lacks this attachment's container."""
        return self._valid is not None and not self._valid.includes(attachment.container_id)

    def _read_records(self) -> None:
        """Sort the records into those to tear down, those that stay and those that are unusable.

        This only chooses candidates: each is judged again under its lock. One that stays has its host ports claimed.
        """
        search = NetnsSearch(self._context)
        hidden = []
        for record in self._context.store.all(self._options.network):
            if not isinstance(record, Record):
                self._unusable.append(record)
                continue
            look = search.look(record)
            unlisted = self._is_unlisted(record.attachment)
            if look.state in (State.DEAD, State.PARTIAL) or (unlisted and look.state != State.LIVE):
                cause = Cause.UNLISTED if unlisted else Cause.ABANDONED
                target = Target(record.attachment, cause, Source.RECORD, record)
                self._targets.append(replace(target, since=self._started, since_uptime=self._started_uptime))
                continue
            self._staying[record.attachment] = bool(record.link)
            if look.state == State.LIVE:
                self._live.append(LiveAttachment.of(record))
            self._recorded.update((chain.network, record.attachment.container_id) for chain in record.chains)
            if not look.visible:
                hidden.append(record.attachment)
            if unlisted:
                self._spared.setdefault("not on the list, but still in a live netns", []).append(str(record.attachment))
            if not self._options.dry_run:
                self._claim_ports(record)
        if hidden:
            remedy = "Run cleanup with the runtime's mounts, or say who is live with --network NAME --valid FILE."
            message = f"skipped {count(len(hidden), 'attachment')} whose netns can't be seen from here"
            self._report.findings.append(Finding("cleanup-hidden", NOTE, message, remedy).about(*hidden))

    def _claim_ports(self, record: Record) -> None:
        """Claim the record's host ports if they aren't claimed yet, unless a call is at work on its container.

        Release 0.1.0 claimed none, so an ADD wouldn't know whose they are.
        """
        context = self._context
        attachment = record.attachment
        if (ports := record.ports) and not context.store.has_claim(attachment, min(ports)):
            with context.locks.idle_containers([attachment.container_id]) as idle:
                if idle and isinstance(current := context.store.load(attachment), Record):
                    with context.locks.named(current.ports):
                        context.store.claim(attachment, current.ports)

    def _possibly_live(self) -> set[str]:
        """The names of the attachments that may be live, for which `--all` is refused.

        A link that is up counts even without a record, which may be damaged or in another data folder.
        """
        context = self._context
        going = {target.attachment for target in self._targets}
        linked = (
            attachment
            for attachment in link_removal.linked_attachments(context) - going
            if context.host.index(Names(attachment).host_end)
        )
        spared = (
            outcome.target.attachment for outcome in collect(context, self._targets, dry_run=True) if outcome.spared
        )
        unusable = (error.attachment or error.path for error in self._unusable)
        return set(map(str, (*self._staying, *linked, *spared, *unusable)))

    def _tear_down(self, targets: Sequence[Target]) -> list[TargetOutcome]:
        """Tear down the targets that prove dead, and add each outcome to the report. A dry run only plans."""
        report = self._report
        outcomes = []
        if targets:
            self._progress(0, len(targets), "cleaning up")
        for outcome in collect(self._context, targets, dry_run=self._options.dry_run):
            outcomes.append(outcome)
            self._progress(len(outcomes), len(targets), "cleaning up")
            if record := outcome.target.record:
                report.former_args[record.attachment] = record.cni_args
            if outcome.spared:
                self._spared.setdefault(outcome.spared, []).append(str(outcome.target))
                if not outcome.busy and outcome.target.cause != Cause.CUT:
                    report.live += 1
            else:
                self._report_removal(str(outcome.target), outcome.failures, outcome.target.attachment)
            lines = (line for step in outcome.steps for line in str(step.action).split("\n"))
            report.changed += [(STEP, line) for line in lines]
        return outcomes

    def _report_removal(self, subject: str, failures: Sequence[CniError], owner: Attachment | None = None) -> None:
        """Count the subject as removed, or, if there are failures, as failed with a finding for each."""
        for error in {error.msg: error for error in failures}.values():
            self._context.log.trace(error)
            finding = Finding("cleanup-failed", ERROR, f"{subject}: {error.msg}")
            self._report.findings.append(finding.about(owner) if owner else finding)
        if failures:
            self._report.failed += 1
        else:
            self._report.removed += 1
            self._report.changed.append(("would remove" if self._options.dry_run else "removed", subject))

    def _handle_unusable(self, unusable: UnusableRecordError) -> None:
        """Tear down what can be found of a damaged record whose container isn't on the list. Report any other as
        failed.

        Without its record or its config, we can neither call its delegates nor know its other chains' names.
        """
        context = self._context
        attachment = unusable.attachment
        if not (unusable.damaged and attachment and self._is_unlisted(attachment)):
            remedy = "; a DEL, or cleanup --network NAME --valid FILE, removes it" if unusable.damaged else ""
            failure = CniError(unusable.code, unusable.msg + remedy)
            self._report_removal(str(attachment or unusable.path), [failure], attachment)
            return
        request = Request.on_behalf_of(attachment, {}, versions.LATEST, context.path)
        outcomes = self._tear_down([from_config(context, request, Cause.UNLISTED, Source.DAMAGED, None)])
        folders = (folder for root in self._options.lease_roots for folder in leases.folders_in(root))
        if any(outcome.spared for outcome in outcomes):
            return
        all_leases = (lease for folder in folders for lease in leases.in_folder(folder))
        if networks := {lease.network for lease in all_leases if lease.container_id == attachment.container_id}:
            message = f"{attachment}: its leases, and perhaps rules, stay under {', '.join(sorted(networks))}"
            remedy = "Run cleanup --network NAME --unrecorded for each."
            self._report.findings.append(Finding("cleanup-failed", ERROR, message, remedy).about(attachment))

    def _handle_unrecorded(self) -> None:
        """Remove the dead rules and leases that have no record, where the options allow it, and otherwise mention them.

        An adopted network is treated as `--unrecorded` would, unless a list says who is live.
        """
        options = self._options
        context = self._context
        adopted = [name for name in context.store.adopted() if options.network in (None, name) and self._valid is None]
        cached = Cached(context, adopted)
        take_back(context, cached, self._report, dry_run=options.dry_run, failure="cleanup-failed")
        self._report.live += len(cached.live)
        self._live += map(LiveAttachment.of, cached.live)
        self._recorded.update((record.attachment.network, record.attachment.container_id) for record in cached.live)
        survey = Survey(context, [*options.lease_roots, *cached.lease_roots], self._recorded)
        if survey.failures:
            self._report_removal("the search for unrecorded rules", survey.failures)
        for network in adopted:
            forced = options.force and options.unrecorded
            self._take_unrecorded(survey, network, replace(options, unrecorded=True, force=forced))
        if options.network in adopted:
            return
        if options.network and (options.unrecorded or self._valid is not None):
            self._take_unrecorded(survey, options.network, options)
            return
        left = survey.unrecorded(options.network, LiveIds(()), self._started)
        left = [target for target in left if target.attachment.network not in adopted]
        self._report_unrecorded([target for target in left if target.attachment.network or not options.network])

    def _close_misdirected_ports(self) -> None:
        """Remove dead containers' port rules that now lead to a live one, and count them as removed."""
        report = self._report
        before = len(self._report.changed)
        dry_run = self._options.dry_run
        close_misdirected_ports(self._context, self._live, report, dry_run=dry_run, failure="cleanup-failed")
        report.removed += len(report.changed) - before

    def _take_unrecorded(self, survey: Survey, network: str, options: Options) -> None:
        """Tear down one network's dead containers that have no record, but for those that a blind spot
        leaves in doubt.
        """
        since = self._started - LEASE_GRACE if options.unrecorded else self._started
        targets = survey.unrecorded(network, self._valid or LiveIds(()), since, take_leases=options.unrecorded)
        if options.valid:
            self._report_recognised_ids(options.valid, survey.ids(network))
        # A list speaks only for its own network, so whatever may be another's needs the census's word alone.
        unproved = [
            target
            for target in targets
            if options.unrecorded or not (target.attachment.network or (target.leak and target.leak.passed_on))
        ]
        forced = options.force and options.unrecorded
        if unproved and not forced and (blind := blind_spot(self._context, network, survey)):
            left = set(unproved)
            targets = [target for target in targets if target not in left]
            self._report_blind_spot(unproved, blind, ERROR if options.unrecorded else NOTE)
        self._tear_down(targets)

    def _report_blind_spot(self, targets: list[Target], blind: str, severity: str) -> None:
        """Report the targets that look dead, and are left because of the blind spot that `blind` describes."""
        unseen = [outcome for outcome in collect(self._context, targets, dry_run=True) if not outcome.spared]
        self._report.live += len(targets) - len(unseen)
        if unseen:
            targets_left = first_of([outcome.target for outcome in unseen])
            message = f"left {targets_left} in place, as not every container can be seen: {blind}"
            remedy = "Run cleanup on the host itself. If you are sure that they are dead, use --unrecorded --force."
            attachments = [outcome.target.attachment for outcome in unseen]
            self._report.findings.append(Finding("cleanup-blind", severity, message, remedy).about(*attachments))

    def _report_recognised_ids(self, listed: Sequence[str], unrecorded: set[str]) -> None:
        """Report how many of the listed IDs exist on the network, and count the unrecorded ones among them as live.

        If none does, the list probably has the wrong kind of ID.
        """
        attachments = (*self._staying, *(target.attachment for target in self._targets))
        recorded = {attachment.container_id.lower() for attachment in attachments}
        present = LiveIds(recorded | unrecorded, loose=True)
        wanted = {container_id.lower() for container_id in listed}
        assert self._valid
        self._report.live += sum(
            self._valid.includes(container_id) for container_id in unrecorded if container_id.lower() not in recorded
        )
        number = sum(present.includes(container_id, cut=True) for container_id in wanted)
        message = f"{number} of the {count(len(wanted), 'listed ID')} can be found on {self._options.network}"
        remedy = "Are they the right kind? They must be those that the runtime gives as CNI_CONTAINERID."
        finding = Finding("cleanup-recognised", NOTE, message, network=self._options.network or "")
        self._report.findings.append(finding if number else replace(finding, severity=WARNING, remedy=remedy))

    def _report_unrecorded(self, targets: list[Target]) -> None:
        """Add a note for each network that has containers with no record, which this run leaves alone."""
        for network, number in sorted(Counter(target.attachment.network for target in targets).items()):
            names = ", ".join([str(target) for target in targets if target.attachment.network == network][:_NAMED])
            message = f"left {count(number, 'container')} with no record, which may be live: {names}"
            remedy = f"To remove the dead ones: cni-order cleanup --network {network or 'NAME'} --unrecorded"
            self._report.findings.append(Finding("cleanup-unrecorded", NOTE, message, remedy, network))

    def _uninstall(self) -> None:
        """Remove every host link, then the shared rules, the loopback's protections and our folder in /run.

        A link must never be up without its rules, so the links go first, and one that stays stops us.
        """
        context = self._context
        cause = Cause.CUT_BY_FORCE if self._options.force else Cause.CUT
        recorded = {attachment for attachment, linked in self._staying.items() if linked}
        links = [
            Target(attachment, cause, Source.MARKS)
            for attachment in sorted(link_removal.linked_attachments(context) - recorded, key=str)
        ]
        self._tear_down(links + [Target(attachment, cause, Source.RECORD) for attachment in sorted(recorded, key=str)])
        self._remove_shared(link_removal.shared, link_removal.remove_shared)
        if kept := loopback.reason_to_keep(context):
            self._report.findings.append(kept)
        else:
            self._remove_shared(loopback.protections, loopback.remove)
        if not self._options.dry_run:
            shutil.rmtree(RUN_FOLDER, ignore_errors=True)  # It may be absent, or a mount point. A reboot empties it.

    def _remove_shared(self, find: Callable[[Context], list[str]], remove: Callable[[Context], object]) -> None:
        """Call `remove` if `find` lists anything, and report each thing listed. These belong to no one attachment."""
        failures = Failures()
        subjects = ["our shared rules"]  # What the report names if they can't even be listed.
        with failures:
            subjects = find(self._context)
            if subjects and not self._options.dry_run:
                remove(self._context)
        for subject in subjects:
            self._report_removal(subject, failures)
