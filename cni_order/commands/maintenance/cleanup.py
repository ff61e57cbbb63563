"""`cleanup`: tear down what is dead, without a runtime."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress

from ...config.chains import Chain
from ...context import Context, Request
from ...findings import ERROR, NOTE, WARNING, Finding, Progress, Report, count
from ...host.census import sees_all_processes, settled_census
from ...host.netns import uptime
from ...hostlink import removal as link_removal
from ...hostlink.policy import Names
from ...known import plugins as known
from ...known.runtimes import BUILT_IN_BRIDGES, CONFLIST_FOLDERS, LEASE_FOLDERS
from ...objects import leases
from ...records import cache
from ...records.model import Record
from ...records.store import RUN_FOLDER, UnusableRecordError
from ...repair import loopback
from ...repair.adoption import Cached, take_back
from ...repair.misdirected import close_misdirected_ports
from ...spec import versions
from ...spec.document import get
from ...spec.errors import CniError, Failures
from ...spec.parameters import Attachment
from ...spec.value import replace, value
from ...teardown.batches import collect, remove_unfinished_writes
from ...teardown.configured import from_config
from ...teardown.execute import Outcome
from ...teardown.facts import Cause, Source, State, Target
from ...teardown.liveness import NetnsSearch
from ...teardown.unrecorded import LiveIds, Survey
from ...teardown.verdict import LEASE_GRACE
from ..conflist.loading import files_in, load

_NAMED = 20  # Of many things alike, this many are named.


@value
class Options:
    network: str | None = None
    valid: Sequence[str] | None = None  # The IDs that are live on `network`.
    unrecorded: bool = False
    lease_roots: Sequence[str] = LEASE_FOLDERS
    everything: bool = False  # Our shared chains too, for uninstalling.
    force: bool = False
    dry_run: bool = False


class CleanupReport(Report):
    def __init__(self) -> None:
        super().__init__()
        self.refusal: Finding | None = None  # Why nothing was done. It is among the findings too.
        self.removed = self.failed = self.live = 0


def cleanup(context: Context, options: Options, progress: Progress = lambda *_: None) -> CleanupReport:
    with context.locks.without_writing() if options.dry_run else nullcontext():
        return _Cleanup(context, options, progress).run()


def leaks(context: Context, lease_roots: Sequence[str] = LEASE_FOLDERS) -> list[Target]:
    """What `--unrecorded` would take, now or once its lease is old enough, on all networks. It changes nothing."""
    survey = Survey(context, lease_roots)
    survey.failures.check()
    targets = survey.unrecorded(None, LiveIds(()), time.time() - LEASE_GRACE, take_leases=True)
    # An ADD configures its address before it writes rules, so what has rules can be judged at once.
    targets = [replace(one, since=time.time()) if one.leak and one.leak.chains else one for one in targets]
    outcomes = collect(context, targets, dry_run=True)
    dead = [outcome.target for outcome in outcomes if not outcome.spared and not outcome.failures]
    blind = {name for name in {one.attachment.network for one in dead} if _blind_spot(context, name, survey)}
    return [target for target in dead if target.attachment.network not in blind]


class _Cleanup:
    def __init__(self, context: Context, options: Options, progress: Progress) -> None:
        self._context = context
        self._options = options
        self._progress = progress
        self._started, self._started_uptime = time.time(), uptime()
        self._valid = None if options.valid is None else LiveIds(options.valid, loose=True)
        self._report = CleanupReport()
        self._find = self._report.findings.append
        self._targets: list[Target] = []
        self._staying: dict[Attachment, bool] = {}  # With whether it has a host link.
        self._live: list[Record] = []
        self._recorded: set[tuple[str, str]] = set()  # Their chains' networks, each with the ID.
        self._unusable: list[UnusableRecordError] = []
        self._spared: dict[str, list[str]] = {}  # By reason.

    def run(self) -> CleanupReport:
        report, options = self._report, self._options
        if exposed := self._context.store.exposure():
            message = f"refusing to run plugins named in records: others can write {exposed}"
            return self._refuse(Finding("cleanup-refused", ERROR, message, "make it root's alone"))
        self._read_records()
        if options.everything and not options.force and (in_use := self._in_use()):
            message = f"--all: {count(len(in_use), 'attachment')} may be live, such as {min(in_use)}"
            return self._refuse(Finding("cleanup-refused", ERROR, message, "stop them, or add --force"))
        self._collect(self._targets)
        for unusable in self._unusable:
            self._damaged(unusable)
        if not options.dry_run:
            remove_unfinished_writes(self._context)
        self._unrecorded()
        self._close_misdirected_ports()
        if options.everything:
            self._uninstall()
        else:
            self._remove(link_removal.unused, link_removal.remove_unused)
        for reason, names in self._spared.items():
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            self._find(Finding("cleanup-spared", NOTE, f"spared {', '.join(names[:_NAMED])}{more}: {reason}"))
        report.live += len(self._staying)
        return report

    def _refuse(self, finding: Finding) -> CleanupReport:
        self._report.findings, self._report.refusal = [finding], finding
        return self._report

    def _is_unlisted(self, attachment: Attachment) -> bool:
        return self._valid is not None and not self._valid.keep(attachment.container_id)

    def _read_records(self) -> None:
        """Only to choose candidates: each is judged again under its lock."""
        search, hidden = NetnsSearch(self._context), 0
        for found in self._context.store.all(self._options.network):
            if not isinstance(found, Record):
                self._unusable.append(found)
                continue
            look, unlisted = search.look(found), self._is_unlisted(found.attachment)
            if look.state in (State.DEAD, State.PARTIAL) or (unlisted and look.state != State.LIVE):
                cause = Cause.UNLISTED if unlisted else Cause.ABANDONED
                target = Target(found.attachment, cause, Source.RECORD, found)
                self._targets.append(replace(target, since=self._started, since_uptime=self._started_uptime))
                continue
            self._staying[found.attachment] = bool(found.link)
            if look.state == State.LIVE:
                self._live.append(found)
            self._recorded.update((chain.network, found.attachment.container_id) for chain in found.chains)
            hidden += not look.visible
            if unlisted:
                self._spared.setdefault("not on the list, but still in a live netns", []).append(str(found.attachment))
            if not self._options.dry_run:
                self._claim_ports(found)
        if hidden:
            remedy = "Run cleanup with the runtime's mounts, or say who is live with --network NAME --valid FILE."
            message = f"skipped {count(hidden, 'attachment')} whose netns can't be seen from here"
            self._find(Finding("cleanup-hidden", NOTE, message, remedy))

    def _claim_ports(self, record: Record) -> None:
        """Release 0.1.0 claimed none, so an ADD wouldn't know whose they are."""
        context, attachment = self._context, record.attachment
        if (ports := record.ports) and not context.store.has_claim(attachment, min(ports)):
            with context.locks.idle_containers([attachment.container_id]) as idle:
                if idle and isinstance(current := context.store.load(attachment), Record):
                    with context.locks.named(current.ports):
                        context.store.claim(attachment, current.ports)

    def _in_use(self) -> set[str]:
        """A link that is up counts even without a record, which may be damaged or in another data folder."""
        context, going = self._context, {target.attachment for target in self._targets}
        linked = (
            one for one in link_removal.linked_attachments(context) - going if context.host.index(Names(one).host_end)
        )
        spared = (one.target.attachment for one in collect(context, self._targets, dry_run=True) if one.spared)
        return set(
            map(str, (*self._staying, *linked, *spared, *(one.attachment or one.path for one in self._unusable)))
        )

    def _collect(self, targets: Sequence[Target]) -> list[Outcome]:
        report, dry_run, outcomes = self._report, self._options.dry_run, []
        if targets:
            self._progress(0, len(targets), "cleaning up")
        for outcome in collect(self._context, targets, dry_run=dry_run):
            outcomes.append(outcome)
            self._progress(len(outcomes), len(targets), "cleaning up")
            if outcome.spared:
                self._spared.setdefault(outcome.spared, []).append(str(outcome.target))
                report.live += not outcome.busy and outcome.target.cause != Cause.CUT
            else:
                self._note(str(outcome.target), outcome.failures)
            lines = (line for step in outcome.steps for line in str(step.action).split("\n"))
            report.changed += [("would do", line) for line in lines]
        return outcomes

    def _note(self, subject: str, failures: Sequence[CniError]) -> None:
        for error in {error.msg: error for error in failures}.values():
            self._context.log.trace(error)
            self._find(Finding("cleanup-failed", ERROR, f"{subject}: {error.msg}"))
        if failures:
            self._report.failed += 1
        else:
            self._report.removed += 1
            self._report.changed.append(("would remove" if self._options.dry_run else "removed", subject))

    def _damaged(self, unusable: UnusableRecordError) -> None:
        """Without its record or its config, we can neither call its delegates nor know its other chains' names."""
        context, attachment = self._context, unusable.attachment
        if not (unusable.damaged and attachment and self._is_unlisted(attachment)):
            remedy = "; a DEL, or cleanup --network NAME --valid FILE, removes it" if unusable.damaged else ""
            self._note(str(attachment or unusable.path), [CniError(unusable.code, unusable.msg + remedy)])
            return
        request = Request.on_behalf_of(attachment, {}, versions.LATEST, context.path)
        outcomes = self._collect([from_config(context, request, Cause.UNLISTED, Source.DAMAGED, None)])
        folders = (folder for root in self._options.lease_roots for folder in leases.folders_in(root))
        own = (
            one for folder in folders for one in leases.in_folder(folder) if one.container_id == attachment.container_id
        )
        if not any(one.spared for one in outcomes) and (networks := ", ".join(sorted({one.network for one in own}))):
            message = f"{attachment}: its leases, and perhaps rules, stay under {networks}"
            self._find(Finding("cleanup-failed", ERROR, message, "Run cleanup --network NAME --unrecorded for each."))

    def _unrecorded(self) -> None:
        """An adopted network is treated as `--unrecorded` would, unless a list says who is live."""
        options, context = self._options, self._context
        adopted = [one for one in context.store.adopted() if options.network in (None, one) and self._valid is None]
        cached = Cached(context, adopted)
        take_back(context, cached, self._report, dry_run=options.dry_run, failure="cleanup-failed")
        self._report.live += len(cached.live)
        self._live += cached.live
        self._recorded.update((one.attachment.network, one.attachment.container_id) for one in cached.live)
        survey = Survey(context, [*options.lease_roots, *cached.lease_roots], self._recorded)
        if survey.failures:
            self._note("the search for unrecorded rules", survey.failures)
        for network in adopted:
            forced = options.force and options.unrecorded
            self._take_unrecorded(survey, network, replace(options, unrecorded=True, force=forced))
        if options.network in adopted:
            return
        if options.network and (options.unrecorded or self._valid is not None):
            self._take_unrecorded(survey, options.network, options)
            return
        left = survey.unrecorded(options.network, LiveIds(()), self._started)
        left = [one for one in left if one.attachment.network not in adopted]
        self._mention([one for one in left if one.attachment.network or not options.network])

    def _close_misdirected_ports(self) -> None:
        report, before = self._report, len(self._report.changed)
        dry_run = self._options.dry_run
        close_misdirected_ports(self._context, self._live, report, dry_run=dry_run, failure="cleanup-failed")
        report.removed += len(report.changed) - before

    def _take_unrecorded(self, survey: Survey, network: str, options: Options) -> None:
        since = self._started - LEASE_GRACE * options.unrecorded
        targets = survey.unrecorded(network, self._valid or LiveIds(()), since, take_leases=options.unrecorded)
        if options.valid:
            self._count_recognised(options.valid, survey.ids(network))
        # A list speaks only for its own network, so whatever may be another's needs the census's word alone.
        unproved = [
            one
            for one in targets
            if options.unrecorded or not (one.attachment.network or (one.leak and one.leak.passed_on))
        ]
        if (
            unproved
            and not (options.force and options.unrecorded)
            and (blind := _blind_spot(self._context, network, survey))
        ):
            left = set(unproved)
            targets = [target for target in targets if target not in left]
            self._say_blind(unproved, blind, ERROR if options.unrecorded else NOTE)
        self._collect(targets)

    def _say_blind(self, targets: list[Target], blind: str, severity: str) -> None:
        unseen = [outcome for outcome in collect(self._context, targets, dry_run=True) if not outcome.spared]
        self._report.live += len(targets) - len(unseen)
        if unseen:
            message = f"left {unseen[0].target} and {len(unseen) - 1} more, as not every container can be seen: {blind}"
            remedy = "Run cleanup on the host itself. If you are sure that they are dead, use --unrecorded --force."
            self._find(Finding("cleanup-blind", severity, message, remedy))

    def _count_recognised(self, listed: Sequence[str], unrecorded: set[str]) -> None:
        recorded = {one.container_id.lower() for one in (*self._staying, *(t.attachment for t in self._targets))}
        known, wanted = LiveIds(recorded | unrecorded, loose=True), {one.lower() for one in listed}
        assert self._valid
        self._report.live += sum(self._valid.keep(one) for one in unrecorded if one.lower() not in recorded)
        number = sum(known.keep(one, cut=True) for one in wanted)
        message = f"{number} of the {count(len(wanted), 'listed ID')} can be found on {self._options.network}"
        remedy = "Are they the right kind? They must be those that the runtime gives as CNI_CONTAINERID."
        self._find(Finding("cleanup-recognised", NOTE if number else WARNING, message, "" if number else remedy))

    def _mention(self, targets: list[Target]) -> None:
        for network, number in sorted(Counter(target.attachment.network for target in targets).items()):
            names = ", ".join([str(target) for target in targets if target.attachment.network == network][:_NAMED])
            message = f"left {count(number, 'container')} with no record, which may be live: {names}"
            remedy = f"To remove the dead ones: cni-order cleanup --network {network or 'NAME'} --unrecorded"
            self._find(Finding("cleanup-unrecorded", NOTE, message, remedy))

    def _uninstall(self) -> None:
        """A link must never be up without its rules, so the links go first, and one that stays stops us."""
        context, cause = self._context, Cause.CUT_BY_FORCE if self._options.force else Cause.CUT
        recorded = {attachment for attachment, linked in self._staying.items() if linked}
        links = [
            Target(one, cause, Source.MARKS)
            for one in sorted(link_removal.linked_attachments(context) - recorded, key=str)
        ]
        self._collect(links + [Target(one, cause, Source.RECORD) for one in sorted(recorded, key=str)])
        self._remove(link_removal.shared, link_removal.remove_shared)
        if kept := loopback.reason_to_keep(context):
            self._find(kept)
        else:
            self._remove(loopback.protections, loopback.remove)
        if not self._options.dry_run:
            shutil.rmtree(RUN_FOLDER, ignore_errors=True)  # It may be absent, or a mount point. A reboot empties it.

    def _remove(self, find: Callable[[Context], list[str]], remove: Callable[[Context], object]) -> None:
        """What attachments share, and so is no one attachment's."""
        failures, subjects = Failures(), ["our shared rules"]
        with failures:
            if (subjects := find(self._context)) and not self._options.dry_run:
                remove(self._context)
        for subject in subjects:
            self._note(subject, failures)


def _blind_spot(context: Context, network: str, survey: Survey) -> str:
    """Why a live container of the network may be out of sight. Empty if none can be."""
    seen = settled_census(context.host).interfaces
    if seen.gaps:
        return seen.gaps[0]
    makers = [one for chain in _chains(context, network) for one in chain.delegates if one.has(known.MAKES_INTERFACE)]
    kinds = {one.type for one in makers if get(one.config, "mode") != "passthru"}
    ips = (ip for mark, under in survey.found.items() if mark.network == network for ip in under.ips)
    kinds |= {seen.kinds[ip] for ip in ips if seen.kinds.get(ip) not in (None, "veth")}
    signless = [
        kind
        for kind in sorted(kinds)
        if not known.has(kind, known.MAKES_VETH) and not known.has(kind, known.SHOWS_ON_MASTER)
    ]
    if signless or any(get(one.config, "mode") == "passthru" for one in makers):
        return f"{(signless or ['passthru'])[0] or 'its kind of interface'} leaves no sign of a container on the host"
    if not kinds and network not in BUILT_IN_BRIDGES and not sees_all_processes():
        return "this is a container, and nothing says what kind of interface the network makes"
    return ""


def _chains(context: Context, network: str) -> Iterator[Chain]:
    for found in (*context.store.all(), *cache.entries({network}.intersection(context.store.adopted()))):
        yield from (chain for chain in found.chains if chain.network == network) if isinstance(found, Record) else ()
    for file in (file for folder in CONFLIST_FOLDERS for file in files_in(folder)):
        with suppress(CniError):  # A runtime can't use it either.
            yield from (chain for chain in load(file).chains if chain.network == network)
