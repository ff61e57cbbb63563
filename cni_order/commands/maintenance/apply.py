"""`apply`: bring a network's live host links to the settings in its conflist."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...config.chains import Delegate
from ...config.hostlink import ALLOW_REMEDY, KEYS
from ...config.settings import DEFAULT_DATA_DIR, Settings, read_settings
from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Report, first_of
from ...hostlink import flows, reconfiguring
from ...hostlink.plan import primary_addresses, with_settings
from ...objects.kind import Difference, Obstacle
from ...objects.state import HostState
from ...records.model import ADDING, ATTACHED, Record
from ...repair.loop import compare_and_write, exposure, link_kinds, under_locks
from ...spec.document import get
from ...spec.errors import CniError
from ...spec.parameters import Attachment
from ...spec.value import replace
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch
from ..conflist.links import refused_keys
from ..conflist.loading import Conflist, load, message_and_remedy

# What takes effect only in an ADD.
_FIXED_KEYS = ("delegates", "primary", "secondaryAddresses")


def apply(context: Context, file: str, name: str | None = None, *, dry_run: bool = False) -> Report:
    """`name` serves if the file has none."""
    try:
        conflist = load(file, name)
    except CniError as error:
        return Report([Finding("conflist-unreadable", ERROR, f"{file}: {error.msg}")])
    if faults := list(_faults(conflist)):
        return Report(faults)
    ((plugin, settings),) = conflist.ours.items()
    if settings.data_dir != DEFAULT_DATA_DIR:
        context = Context(context.env, context.log, settings.data_dir, context.path, None, context.timeout)
    if refusal := exposure(context):
        return Report([refusal])
    return _Applying(context, plugin, settings, dry_run).run(conflist.network)


def _faults(conflist: Conflist) -> Iterator[Finding]:
    for error in conflist.problems:
        fault, remedy = message_and_remedy(error)
        yield Finding("config-invalid", ERROR, f"{conflist.file}: {fault}", remedy)
    if len(conflist.ours) != 1 and not conflist.problems:
        yield Finding("config-invalid", ERROR, f"{conflist.file}: needs exactly one cni-order entry")
    for finding in refused_keys(conflist):
        yield replace(finding, message=f"{conflist.file}: {finding.message}")


def pending(conflists: Sequence[Conflist], records: Iterable[Record]) -> Iterator[Finding]:
    """For `doctor`. Two runtimes may each have a network of one name, and a link need only agree with one."""
    files: dict[str, list[tuple[str, Settings]]] = defaultdict(list)
    for conflist in (one for one in conflists if not one.problems):
        files[conflist.network] += [(conflist.file, settings) for settings in conflist.ours.values()]
    behind: dict[tuple[str, Settings, str], list[Attachment]] = defaultdict(list)
    left_open: dict[str, list[Attachment]] = defaultdict(list)
    for record in records:
        refusals = [_refusal(record, settings) for _, settings in files[record.attachment.network]]
        if refusals and all(refusals):
            yield from filter(None, refusals[:1])
            continue
        changes = [(*one, _changes(record, one[1])) for one in files[record.attachment.network]]
        if changes and all(_would_close_unasked(record, settings) for _, settings, _ in changes):
            left_open[changes[0][0]].append(record.attachment)
        elif changes and all(words for *_, words in changes):
            behind[changes[0]].append(record.attachment)
        if changes and all(_lacks_reservation(record, one) or _has_anothers(record, one) for _, one, _ in changes):
            message = f"{record.attachment}: its address or MAC isn't as workloads in {changes[0][0]} has it now"
            yield Finding("apply-needs-restart", WARNING, message, "Restart the container.")
    for file, attachments in left_open.items():
        message = f'{first_of(attachments)}: reaches every port of the host until it restarts: {file} has no "allow"'
        remedy = f"In hostLink, {ALLOW_REMEDY}. Then run cni-order apply {shlex.quote(file)}."
        yield Finding("link-allow-missing", WARNING, message, remedy)
    for (file, settings, words), attachments in behind.items():
        # Without workloads, a file may be meant for new containers only, and that has never failed `doctor`.
        message, severity = (
            f"{first_of(attachments)}: {file} would change {words}",
            WARNING if settings.workloads else NOTE,
        )
        yield Finding("apply-needed", severity, message, f"Run cni-order apply {shlex.quote(file)}.")


def _refusal(record: Record, settings: Settings) -> Finding | None:
    """The warning for a running container whose names leave its entry in doubt, as an ADD of it would be refused."""
    if not settings.workloads or not (error := settings.workloads.refusal(record.cni_args)):
        return None
    message = f"{record.attachment} keeps its settings, and would be refused if it restarted: {error.fault}"
    return Finding("workload-refused", WARNING, message, error.remedy)


def _would_close_unasked(record: Record, settings: Settings) -> bool:
    """Whether its link is open to every port, and the file would close it only because it doesn't state `allow`."""
    wanted = settings.link_of(record.cni_args)
    return bool(record.link and record.link.allow is None and wanted and not wanted.allow_is_stated)


def _changes(record: Record, settings: Settings) -> str:
    wanted, link = settings.link_of(record.cni_args), record.link
    if not (wanted and link and record.result):
        return ""
    try:
        plan = with_settings(link, wanted, primary_addresses(record.result, record.primary))
    except CniError as error:
        return f"its link, but can't: {error.msg}"
    return ", and ".join(reconfiguring.changed_keys(link, plan))


def _reserved_for(record: Record, settings: Settings) -> set[str]:
    entry = settings.workloads and settings.workloads.entry_for(record.cni_args)
    return set(entry.reservation.names if entry else ())


def _in_use(record: Record) -> set[str]:
    return {*record.ips, *(mac for _, mac in record.inside.values())}


def _lacks_reservation(record: Record, settings: Settings) -> bool:
    return not _reserved_for(record, settings) <= _in_use(record)


def _has_anothers(record: Record, settings: Settings) -> bool:
    reserved = settings.workloads.reservations.paths if settings.workloads else {}
    return any(name in reserved for name in _in_use(record) - _reserved_for(record, settings))


def _needing_restart(record: Record, plugin: Delegate, settings: Settings) -> Iterator[str]:
    wanted = settings.host_link
    if _lacks_reservation(record, settings) or _has_anothers(record, settings):
        yield "what workloads reserves"
    yield from (key for key in _FIXED_KEYS if get(record.config, key) != get(plugin.config, key))
    added = read_settings(record.config, record.attachment.network, plugin.version, record.attachment.ifname).host_link
    if bool(wanted) != bool(record.link):
        yield "hostLink"
    elif wanted and added and record.link:
        added = replace(added, backend=wanted.backend)  # Whatever it says, the link is on nftables.
        fixed = ((field, key) for field, key in KEYS.items() if not key.live)
        yield from (f"hostLink.{key.name}" for field, key in fixed if getattr(added, field) != getattr(wanted, field))


class _Applying:
    def __init__(self, context: Context, plugin: Delegate, settings: Settings, dry_run: bool) -> None:
        self._context = context
        self._plugin = plugin
        self._settings = settings
        self._dry_run = dry_run
        self._report = Report()
        self._restarts: dict[str, list[Attachment]] = defaultdict(list)
        self._links = 0

    def run(self, network: str) -> Report:
        context, records = self._context, []
        for found in context.store.all(network):
            if not isinstance(found, Record):
                self._fail(found.msg, "Restart the container.")
            elif found.state in (ADDING, ATTACHED):  # An ADD under way has the old settings, so wait for it.
                records.append(found)
        for left in under_locks(context, records, self._change, wait=True):
            whose = f"{left.record.attachment}: " if left.record else ""
            if left.obstacle == Obstacle.RESTART:
                self._fail(whose + left.what, "Restart the container.")
            elif left.obstacle:
                self._fail(whose + left.detail)
        self._conclude(network)
        return self._report

    def _change(self, records: Sequence[Record]) -> list[Difference]:
        """Each is saved with its new plan before its link is touched, so `repair` can finish the change."""
        context, search, changed = self._context, NetnsSearch(self._context), []
        for record in (context.store.load(one.attachment) for one in records):
            if isinstance(record, Record) and (new := self._save_new_plan(record, search)) and record.link:
                changed.append((record.link, new))
        self._links += len(changed)
        if self._dry_run:
            return []
        live = [(new, search.opener(new)) for _, new in changed]
        found = compare_and_write(HostState(context, live), link_kinds(live))
        flows.end_revoked_connections(context.host, changed)
        flows.forget_stale_flows(context.host, changed)
        return found

    def _save_new_plan(self, record: Record, search: NetnsSearch) -> Record | None:
        """Its record, saved with the new settings, if it has a live link that can take them."""
        if (seen := search.look(record)).state not in (State.LIVE, State.UNKNOWN):
            return None
        if doubt := _refusal(record, self._settings):
            self._report.findings.append(replace(doubt, severity=ERROR))
            return None
        for key in _needing_restart(record, self._plugin, self._settings):
            self._restarts[key].append(record.attachment)
        if not (record.link and (wanted := self._settings.link_of(record.cni_args))):
            return None
        if _would_close_unasked(record, self._settings):
            message = f'{record.attachment}: its link reaches every port, and the file has no "allow"'
            self._fail(message, f"In hostLink, {ALLOW_REMEDY}.")
            return None
        if not (search.shares_host(record) and seen.netns):
            self._fail(f"{record.attachment}: its netns can't be seen from here", "Run this on the host itself.")
            # If it is known to be live, its host end can be seen, and takes the change.
            if not (search.shares_host(record) and seen.state == State.LIVE):
                return None
        try:
            plan, trouble = reconfiguring.replan(self._context, record, seen.netns, wanted)
            words = list(reconfiguring.changed_keys(record.link, plan))
            if plan is not record.link and not self._dry_run:
                self._context.store.save(replace(record, link=plan))
        except CniError as refusal:
            self._fail(f"{record.attachment}: {refusal.msg}")
            return None
        if trouble:
            self._fail(f"{record.attachment}: {trouble.msg}")
        verb = "would change" if self._dry_run else "changed"
        self._report.changed += [(verb, f"{record.attachment}: {what}") for what in words]
        return replace(record, link=plan)

    def _conclude(self, network: str) -> None:
        findings = self._report.findings
        for key, attachments in self._restarts.items():
            message = f"{key} is not as it was at the start of {first_of(attachments)}"
            findings.append(Finding("apply-needs-restart", WARNING, message, "Restart those containers."))
        if not findings and not self._links:
            findings.append(Finding("apply-no-links", NOTE, f"{network} has no live host link"))
        elif not findings and not self._report.changed:
            findings.append(Finding("apply-unchanged", OK, f"the host links of {network} already have these settings"))

    def _fail(self, message: str, remedy: str = "Remove the cause, and apply the file again.") -> None:
        self._report.findings.append(Finding("apply-failed", ERROR, message, remedy))
