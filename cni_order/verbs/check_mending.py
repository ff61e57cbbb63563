"""What CHECK puts back before it judges an attachment, and which of the faults that stay fail it."""

from __future__ import annotations

from collections.abc import Sequence

from ..config.chains import Chain
from ..context import Context
from ..findings import Report
from ..history.repairs import log_repairs
from ..host.netns import Netns
from ..live.outcome import Outcome, noting_failure
from ..objects.wanted import DETOUR, Wanted
from ..records.identity import gone_interfaces
from ..records.model import Record
from ..repair import loopback
from ..repair.comparison import Comparison, LinkComparison, compare_and_write, exposure, guarded
from ..repair.plugins import PluginComparison
from ..repair.reporting import add_to_report, as_finding
from ..spec.errors import INTERNAL, CniError, Failures
from ..spec.value import value
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch


@value
class Mended:
    """What came of mending an attachment."""

    failures: Failures  # For what stays broken.
    rules_stand: bool = False  # The stock plugins' rules were compared for every interface, and none is missing now.


def mend(context: Context, record: Record, netns: Netns, configured: Sequence[Chain]) -> Mended:
    """Put back an attachment's lost interfaces, host link, rules and path, and return what came of that.

    What can't be looked at is left to the delegates to judge. Nothing is written if others can change the record.
    `configured` are the chains of the call's own config, which may be newer than the record's.
    """
    report = Report()
    refusal = exposure(context, record.attachment)
    if not refusal and gone_interfaces(record, netns):
        from ..repair import masters  # As a rule they are all there.

        record, outcomes = masters.restore(context, record, netns, dry_run=False)
        add_to_report(report, "", [outcome for outcome in outcomes if not outcome.obstacle])
        if record.link and masters.is_cut(context.host, record, lambda: netns):
            return Mended(Failures([CniError(INTERNAL, f"hostLink: it is down while {record.primary} is gone")]))
    if NetnsSearch(context).look(record, netns.path).state != State.LIVE:
        if record.link:
            return Mended(Failures([CniError(INTERNAL, "hostLink: the container's interfaces are gone")]))
        return Mended(Failures())
    if refusal:
        context.log.warning(refusal.message)
        return Mended(Failures())

    loopback.mend(context, [record], report, dry_run=False)
    live = [(record, lambda: netns)]
    of_link = _mend_noting_failure(LinkComparison(context, live), record)
    of_plugins = _mend_noting_failure(PluginComparison(context, live, whole=False), record)
    add_to_report(report, str(record.attachment), of_link + of_plugins)
    if any(chain.veths for chain in record.chains):  # What stays wrong there is for the delegates to judge.
        from ..repair.paths import PathComparison  # A macvlan has none.

        paths = PathComparison(context, guarded(live, of_plugins), lambda: configured)
        of_paths = _mend_noting_failure(paths, record)
        add_to_report(report, str(record.attachment), of_paths)
    log_repairs(report, [record])
    for change in report.changed:
        context.log.warning(" ".join(change))
    for finding in report.findings:
        context.log.warning(finding.message)
    rules_stand = not any(outcome.obstacle for outcome in of_plugins) and not gone_interfaces(record, netns)
    return Mended(_failures_after_mending(context, record, of_link, of_plugins), rules_stand)


def _failures_after_mending(
    context: Context, record: Record, of_link: list[Outcome], of_plugins: list[Outcome]
) -> Failures:
    """An error for each fault of the host link that stays, and for each plugin's object that is known to be missing.

    A link that can't be mended because an earlier release made it, or nft is gone, fails no CHECK. It works as it was
    made, and a new ADD might not. Nor does a detour, without which the attachment itself still works.
    """
    failures = Failures()
    is_link_excused = record.link and (record.link.is_outdated or not context.runner.which("nft"))
    for outcome in of_link:
        if outcome.obstacle and not is_link_excused and outcome.wanted.kind != DETOUR:
            failures.append(outcome.error or CniError(INTERNAL, f"hostLink: {outcome.what}"))
    for outcome in of_plugins:
        if outcome.obstacle and (outcome.missing or outcome.in_the_way):
            failures.append(CniError(INTERNAL, as_finding(outcome, record.attachment).message))
    return failures


def _mend_noting_failure(comparison: Comparison, record: Record) -> list[Outcome]:
    """Compare and write for one attachment, and return the outcomes. An error becomes one of them."""
    outcomes: list[Outcome] = []
    with noting_failure(outcomes, Wanted("", record=record)):
        outcomes += compare_and_write(comparison)
    return outcomes
