"""For `doctor`: whether each container on this node, recorded or not, is as it should be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Report, count, first_of
from ...host.process import find_program
from ...hostlink import surroundings
from ...known import plugins as known
from ...live.outcome import Outcome
from ...records.model import Record
from ...records.store import UnusableRecordError
from ...repair.paths import GATEWAYS
from ...repair.plugins import PluginComparison
from ...repair.reporting import add_to_report
from ...teardown.liveness import NetnsSearch
from ..conflist.loading import Conflist
from . import loopback, reachability
from .adoption import Cached
from .drift import pending
from .mending import is_at_rest, living, mend, mend_links, mend_paths
from .misdirected import LiveAttachment, close_misdirected_ports
from .why import unserved_ports
from .wiring import check_severed, check_wiring

_RUN_REPAIR = "Run cni-order repair."


def check_unfinished(
    context: Context, entries: Sequence[Record | UnusableRecordError], search: NetnsSearch
) -> Iterator[Finding]:
    """A finding for each record that is unusable, dead or partial, unless a call is at work on it."""
    for entry in entries:
        if not isinstance(entry, Record):
            unusable = Finding("record-unusable", ERROR, entry.msg, _remedy_for_unusable(entry))
            yield unusable.about(entry.attachment) if entry.attachment else unusable
            continue
        state = search.look(entry).word(entry)
        if state == "live" or not is_at_rest(context, entry):
            continue
        message = f"{entry.attachment} is {state}"
        if entry.failure:
            message += f": {entry.failure}"
        elif state != "dead":
            message += ": its ADD or DEL was cut short"
        if state == "dead":
            yield Finding("attachment-dead", WARNING, message, "Run cni-order cleanup.").about(entry.attachment)
        else:
            yield Finding("attachment-partial", WARNING, message, "Run cni-order cleanup.").about(entry.attachment)


def _remedy_for_unusable(error: UnusableRecordError) -> str:
    """What to do about a record that is too new, damaged or unreadable."""
    if error.newer:
        return "Upgrade cni-order."
    if error.damaged:
        return "A DEL, or cleanup --network NAME --valid FILE, removes it."
    return "Make it readable."


def check_live(context: Context, records: Sequence[Record], conflists: Sequence[Conflist]) -> Iterator[Finding]:
    """Every finding for the live containers: their interfaces, lost rules, surroundings, ports and settings."""
    report = Report()
    live = living(context, records, report, dry_run=True)
    yield Finding("attachments", OK, count(len(live), "live attachment"))
    of_links = mend_links(context, live, dry_run=True, wait=False)
    of_paths = mend_paths(context, live, dry_run=True, wait=False)
    yield from check_wiring(context, live, [*of_links, *of_paths])
    outcomes = [*of_links, *mend(context, PluginComparison, live, dry_run=True, wait=False), *of_paths]
    yield from (_repair_needed(outcome) for outcome in outcomes if not outcome.obstacle)
    add_to_report(report, "the rules", [outcome for outcome in outcomes if outcome.obstacle], dry_run=True)
    close_misdirected_ports(context, [LiveAttachment.of(record) for record, _ in live], report, dry_run=True)
    yield from report.findings
    for verb, what in report.changed:
        yield Finding("repair-needed", ERROR, f"repair {verb} {what}", _RUN_REPAIR)
    yield from loopback.findings(context, [record for record, _ in live])
    yield from surroundings.findings(context, live)
    yield from reachability.findings(context, live)
    yield from pending(conflists, (record for record, _ in live if not record.cache))
    yield from unserved_ports(context, [record for record, _ in live])


def _repair_needed(outcome: Outcome) -> Finding:
    """The error for something that is lost, and that `repair` restores."""
    if not outcome.record:
        return Finding("repair-needed", ERROR, f"the host links need repair: {outcome.what}", _RUN_REPAIR)
    attachment = outcome.record.attachment
    if outcome.wanted.kind == GATEWAYS:
        finding = Finding("gateway-missing", ERROR, f"{attachment}: the host no longer has {outcome.what}", _RUN_REPAIR)
    else:
        finding = Finding("repair-needed", ERROR, f"{attachment} needs repair: {outcome.what}", _RUN_REPAIR)
    return finding.about(attachment)


def check_unadopted(context: Context, conflists: Sequence[Conflist]) -> Iterator[Finding]:
    """Findings for containers that were started without cni-order: whether they have lost rules, and what to do."""
    adopted = context.store.adopted()
    cached = Cached(context, None)
    yield from check_severed(context, (entry for entry in cached.stale if entry.attachment.network in adopted))
    search = NetnsSearch(context)
    by_network: dict[str, list[Record]] = {}
    for record in cached.live:
        if any(delegate.rules or delegate.has(known.LEASES_IN_FILES) for delegate in record.chains[0].delegates):
            by_network.setdefault(record.attachment.network, []).append(record)
    unadopted = []
    for network, records in by_network.items():
        if network not in adopted:
            unadopted += [record for record in records if record.origin.netns]
    outcomes = mend(
        context, PluginComparison, [(record, search.opener(record)) for record in unadopted], dry_run=True, wait=False
    )
    lost = {outcome.record: outcome.what for outcome in reversed(outcomes) if outcome.record and not outcome.obstacle}
    for network, records in sorted(by_network.items()):
        names = first_of([record.attachment for record in records])
        adopt = f"cni-order adopt {network}"
        if needy := [record for record in records if record in lost]:
            message = f"{first_of([record.attachment for record in needy])}: rules are lost, such as {lost[needy[0]]}"
            yield Finding("rules-lost", WARNING, message, f"Run {adopt}, and then cni-order repair.", network=network)
        if any(conflist.network == network and conflist.ours for conflist in conflists):
            remedy = "Restart them." if network in adopted else f"Restart them. Until then, {adopt} covers repair."
            message = f"{names}: started before {network} was wrapped"
            yield Finding("started-unwrapped", NOTE, message, remedy, network=network)
        elif not needy and network not in adopted:
            message = f"{names}: not wrapped, so nothing restores the rules after a firewall reload"
            yield Finding("not-adopted", NOTE, message, f"Run {adopt}.", network=network)


def check_delegates(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """An error for each plugin that a record's DEL will need, and that is no longer installed."""
    used = Counter(
        (plugin, tuple(dict.fromkeys(record.cni_path + context.path)))
        for record in records
        if not record.cache  # The cache doesn't say where they are.
        for plugin in _plugin_names(record)
    )
    for (plugin, path), users in sorted(used.items()):
        if not find_program(plugin, path):
            message = f"{plugin} is no longer in {':'.join(path)}, and the DEL of {users} of the attachments needs it"
            yield Finding("delegate-missing", ERROR, message, "Install it again.")


def _plugin_names(record: Record) -> set[str]:
    """The plugins and IPAM plugins that the record's DEL will run."""
    delegates = (delegate for chain in record.chains for delegate in chain.delegates)
    return {name for delegate in delegates for name in (delegate.type, delegate.ipam_type) if name}
