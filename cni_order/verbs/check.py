"""CHECK: put back what the attachment has lost since its ADD, and then have its delegates judge it.

A runtime destroys a network that fails CHECK. So what can be mended is mended first, the delegates are told what to
expect by `expectations`, and `false_alarms` overrules those of their errors that are known to be wrong.
"""

from __future__ import annotations

from contextlib import suppress

from ..config.chains import RULES_MATCHED, Chain, Delegate
from ..context import Context, Request, new_record
from ..findings import Report
from ..history.repairs import log_repairs
from ..host.netns import Netns
from ..known import plugins as known
from ..live.outcome import Outcome, noting_failure
from ..objects.wanted import DETOUR, Wanted
from ..records.identity import gone_interfaces, is_recorded
from ..records.model import ATTACHED, Record
from ..repair import loopback
from ..repair.comparison import Comparison, LinkComparison, compare_and_write, exposure, guarded
from ..repair.plugins import PluginComparison
from ..repair.reporting import add_to_report, as_finding
from ..spec.document import get
from ..spec.errors import INTERNAL, INVALID_NETNS, UNKNOWN_CONTAINER, CniError, DelegateError, Failures
from ..spec.results import Result
from ..spec.value import replace, value
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch
from . import expectations, false_alarms


@value
class _Mended:
    """What came of mending an attachment."""

    failures: Failures  # For what stays broken.
    rules_stand: bool = False  # The stock plugins' rules were compared for every interface, and none is missing now.


def check(context: Context, request: Request) -> None:
    """Mend and check an attachment under its container's lock, and raise if it is broken."""
    netns = request.open_netns()
    with context.locks.container(request.attachment.container_id):
        stored = context.store.load(request.attachment)
        if not isinstance(stored, Record):
            cause = stored.msg if stored else "there is no record"
        elif _is_superseded(request, stored, netns):
            cause = "the record is from an earlier life of this container"
        else:
            _check_recorded(context, request, stored, netns)
            return
        context.log.warning(f"{cause}; checking {request.attachment.ifname} alone")
        _check_unrecorded(context, request)


def _is_superseded(request: Request, record: Record, netns: Netns | None) -> bool:
    """Whether the container is in another netns than its record's, and has the prevResult's interface there."""
    if not netns or is_recorded(record, netns):
        return False
    previous = request.previous()
    ifname = request.attachment.ifname
    interface = previous.interface(ifname) if previous else None
    return interface is not None and interface.mac == netns.mac(ifname)


def _check_unrecorded(context: Context, request: Request) -> None:
    """Send CHECK to the delegates of CNI_IFNAME, going by the call's config and prevResult, and raise if one fails.

    To have no record is no failure: the container may be older than the wrapping, and Nomad would destroy its netns.
    """
    from ..teardown.configured import own_part  # Few containers lack a record.

    request.settings.delegate_problems.check()
    previous = request.previous()
    chains = tuple(
        replace(chain, result=own_part(previous, chain, request) if previous else None)
        for chain in request.settings.chains
        if chain.ifname == request.attachment.ifname
    )
    _check_chains(context, new_record(context, request, chains, None), request.parameters.netns, None).check()


def _check_recorded(context: Context, request: Request, record: Record, netns: Netns | None) -> None:
    """Mend a recorded attachment, send CHECK to its delegates, and raise whatever is still wrong."""
    if record.state != ATTACHED:
        raise CniError(UNKNOWN_CONTAINER, f"{record.attachment} is not attached: its last ADD or DEL did not finish")
    if record.origin.netns and not (netns and is_recorded(record, netns)):
        raise CniError(
            INVALID_NETNS, f"{request.parameters.netns} is not the netns that {record.attachment} was added to"
        )
    netns_path = request.parameters.netns
    recorded_netns = Netns.open(record.origin.path)
    if recorded_netns and netns and recorded_netns.inode == netns.inode:
        netns_path = record.origin.path  # The stock plugins compare the path with the one in their result.
    final = None
    with suppress(CniError):  # The record is enough, so a malformed prevResult is ignored.
        final = request.previous()
    mended = _mend(context, record, netns) if netns else _Mended(Failures())
    failures = mended.failures
    failures += _check_chains(context, record, netns_path, final, rules_stand=mended.rules_stand)
    failures.check()


def _mend(context: Context, record: Record, netns: Netns) -> _Mended:
    """Put back an attachment's lost interfaces, host link, rules and path, and return what came of that.

    What can't be looked at is left to the delegates to judge. Nothing is written if others can change the record.
    """
    report = Report()
    refusal = exposure(context, record.attachment)
    if not refusal and gone_interfaces(record, netns):
        from ..repair import masters  # As a rule they are all there.

        record, outcomes = masters.restore(context, record, netns, dry_run=False)
        add_to_report(report, "", [outcome for outcome in outcomes if not outcome.obstacle])
        if record.link and masters.is_cut(context.host, record, lambda: netns):
            return _Mended(Failures([CniError(INTERNAL, f"hostLink: it is down while {record.primary} is gone")]))
    if NetnsSearch(context).look(record, netns.path).state != State.LIVE:
        if record.link:
            return _Mended(Failures([CniError(INTERNAL, "hostLink: the container's interfaces are gone")]))
        return _Mended(Failures())
    if refusal:
        context.log.warning(refusal.message)
        return _Mended(Failures())

    loopback.mend(context, [record], report, dry_run=False)
    live = [(record, lambda: netns)]
    of_link = _mend_noting_failure(LinkComparison(context, live), record)
    of_plugins = _mend_noting_failure(PluginComparison(context, live, whole=False), record)
    add_to_report(report, str(record.attachment), of_link + of_plugins)
    if any(chain.veths for chain in record.chains):  # What stays wrong there is for the delegates to judge.
        from ..repair.paths import PathComparison  # A macvlan has none.

        of_paths = _mend_noting_failure(PathComparison(context, guarded(live, of_plugins)), record)
        add_to_report(report, str(record.attachment), of_paths)
    log_repairs(report, [record])
    for change in report.changed:
        context.log.warning(" ".join(change))
    for finding in report.findings:
        context.log.warning(finding.message)
    rules_stand = not any(outcome.obstacle for outcome in of_plugins) and not gone_interfaces(record, netns)
    return _Mended(_failures_after_mending(context, record, of_link, of_plugins), rules_stand)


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


def _check_chains(
    context: Context, record: Record, netns_path: str, final: Result | None, *, rules_stand: bool = False
) -> Failures:
    """Send CHECK to a record's delegates, and return their failures. `final` is the conflist's result.

    With `rules_stand`, a delegate is left out if it would only look at those rules again.
    """
    failures = Failures()
    for chain in record.chains:
        if not chain.delegates:
            continue
        # Only the chain of CNI_IFNAME gets the MAC in CNI_ARGS.
        cni_args = record.cni_args if chain.ifname == record.attachment.ifname else ""
        expected = expectations.after_later_plugins(chain, record.result, final)
        expected = expectations.in_kernels_spelling(expected, context.host, cni_args)
        for delegate in expected.delegates:
            if rules_stand and _checks_only_compared_rules(delegate):
                continue
            with failures:
                _check_delegate(context, record, expected, delegate, netns_path)
    return failures


def _checks_only_compared_rules(delegate: Delegate) -> bool:
    """Whether a delegate's CHECK looks at nothing but rules that we know word for word, and so can compare.

    portmap's conditions are the exception: iptables lists them in a spelling of its own, so only it can compare them.
    """
    if delegate.has(known.MAKES_INTERFACE) or any(get(delegate.config, f"conditionsV{version}") for version in (4, 6)):
        return False
    return delegate.direct or delegate.reason == RULES_MATCHED


def _check_delegate(context: Context, record: Record, chain: Chain, delegate: Delegate, netns_path: str) -> None:
    """Send a delegate CHECK, and raise its error unless a corrected config gets past it or it is a false alarm."""
    try:
        context.delegates(record).call("CHECK", delegate, chain, netns_path)
    except DelegateError as error:
        corrected = false_alarms.with_corrected_config(delegate, chain, error.said, context.host, netns_path)
        if corrected and corrected.config != delegate.config:
            _check_delegate(context, record, chain, corrected, netns_path)
        elif not false_alarms.is_false_alarm(context, record, chain, delegate, netns_path, error.said):
            raise
