"""CHECK: put back what the attachment has lost since its ADD, and then have its delegates judge it.

A runtime destroys a network that fails CHECK. So `check_mending` first mends what it can, the delegates are told what
to expect by `expectations`, and `false_alarms` overrules those of their errors that are known to be wrong.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from ..config.chains import RULES_MATCHED, Chain, Delegate
from ..context import Context, Request, new_record
from ..host.netns import Netns
from ..known import plugins as known
from ..records.identity import is_recorded
from ..records.model import ATTACHED, Record
from ..spec.document import get
from ..spec.errors import INVALID_NETNS, UNKNOWN_CONTAINER, CniError, DelegateError, Failures
from ..spec.results import Result
from ..spec.value import replace
from . import expectations

_EARLY_CHECK_SECONDS = 3  # A delegate that hangs must not hold up the mending for longer.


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
    failures = Failures()
    sound: set[str] = set()
    if netns:
        sound = _paths_that_pass_early(context, record, netns_path, final)
        from .check_mending import mend  # As a rule it was loaded while that delegate ran.

        mended = mend(context, record, netns, request.settings.chains)
        failures += mended.failures
        if mended.rules_stand:
            delegates = (delegate for chain in record.chains for delegate in chain.delegates)
            sound |= {delegate.path for delegate in delegates if _checks_only_compared_rules(delegate)}
    failures += _check_chains(context, record, netns_path, final, sound)
    failures.check()


def _paths_that_pass_early(context: Context, record: Record, netns_path: str, final: Result | None) -> set[str]:
    """Send the first delegate CHECK while the code that mends is loaded, and return its path if it passes.

    What is right before the mending is right after it. A failure means nothing yet, and the delegate will be asked
    again. So this is only for a stock plugin whose CHECK is known to change nothing. dhcp's has the daemon take a lease
    if it has none, of any address, and the mending would then find nothing amiss.
    """
    chain = next((chain for chain in record.chains if chain.delegates), None)
    if not chain or not chain.is_stock or not chain.delegates[0].has(known.MAKES_INTERFACE):
        return set()
    if chain.has(known.NEEDS_DAEMON):
        return set()
    modules = ["verbs.check_mending"]
    if record.link:
        modules.append("hostlink.mending")
    context.load_meanwhile(modules)
    expected = _as_expected(context, record, chain, final)
    first = expected.delegates[0]
    try:
        context.delegates(record, timeout=_EARLY_CHECK_SECONDS).call("CHECK", first, expected, netns_path)
    except CniError:
        return set()
    return {first.path}


def _check_chains(
    context: Context, record: Record, netns_path: str, final: Result | None, sound: Collection[str] = ()
) -> Failures:
    """Send CHECK to a record's delegates, and return their failures. `final` is the conflist's result.

    The delegates whose paths are in `sound` are left out, since all that they would look at is known to be right.
    """
    failures = Failures()
    for chain in record.chains:
        if not chain.delegates:
            continue
        expected = _as_expected(context, record, chain, final)
        for delegate in expected.delegates:
            if delegate.path not in sound:
                with failures:
                    _check_delegate(context, record, expected, delegate, netns_path)
    return failures


def _as_expected(context: Context, record: Record, chain: Chain, final: Result | None) -> Chain:
    """One of the record's chains, with the configs and the result that its delegates are to compare with the kernel."""
    # Only the chain of CNI_IFNAME gets the MAC in CNI_ARGS.
    cni_args = record.cni_args if chain.ifname == record.attachment.ifname else ""
    expected = expectations.after_later_plugins(chain, record.result, final)
    return expectations.in_kernels_spelling(expected, context.host, cni_args)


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
        from . import false_alarms  # Few CHECKs fail.

        corrected = false_alarms.with_corrected_config(delegate, chain, error.said, context.host, netns_path)
        if corrected and corrected.config != delegate.config:
            _check_delegate(context, record, chain, corrected, netns_path)
        elif not false_alarms.is_false_alarm(context, record, chain, delegate, netns_path, error.said):
            raise
