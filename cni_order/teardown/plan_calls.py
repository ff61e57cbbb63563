"""The part of the plan that calls the delegates' DEL. Pure.

A stock plugin's DEL takes whatever has its names, whoever's that is now. So each is told only what it may act on, and
some aren't called at all. The next round sees whose DEL failed: it releases their leases, and reports or excuses them.

A delegate's config lacks what has been swept already, such as `portMappings`. With no netns it gets an empty CNI_NETNS,
and if it would then skip its IPAM plugin, that is called directly. The addresses' locks are released before these
calls. For firewall's DEL they are taken again, and it is called only if nobody has claimed the address meanwhile.
"""

from __future__ import annotations

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..objects.owner import lease_folder
from ..objects.sweep import Swept
from ..spec.document import get
from ..spec.errors import INVALID_NETNS, TRY_AGAIN_LATER, UNKNOWN_CONTAINER, CniError, DelegateError, NoAnswerError
from ..spec.value import replace
from .actions import Call, DeleteLinks
from .facts import Cause, Facts, Node, Source, Target, leased_ips
from .holders import lease_in
from .ownership import InterfaceState, Owned
from .steps import Purpose, StepName, TargetDraft

_NO_NETNS = (UNKNOWN_CONTAINER, INVALID_NETNS)


def plan_calls(draft: TargetDraft, owned: Owned, swept: Swept, node: Node) -> None:
    """Plan the DEL of a chain's delegates, last first, and deal with those that failed in an earlier round."""
    if owned.interface == InterfaceState.SUPERSEDED:
        return
    delegates = _delegates_to_call(draft, owned, node)
    waiting = [delegate for delegate in delegates.values() if _is_call_due(draft, owned, delegate)]
    for delegate in waiting:
        chain = _chain_for_del(owned, delegate, swept, node)
        request = _delegate_for_del(draft, owned, delegate, swept, node)
        call = Call(request, chain, netns=owned.has_netns, interface=owned.has_interface)
        draft.add(_call_name(delegate), call, by_address=delegate.has(known.FORWARDS) and bool(chain.ips))
    failed = any(draft.last_error(_call_name(delegate)) for delegate in delegates.values())
    if failed and (waiting or _delete_stuck_interface(draft, owned)):
        draft.unfinished = True
        return
    may_be_stuck = owned.interface == InterfaceState.PRESENT and not owned.chain.inherited
    stuck = failed and may_be_stuck and owned.chain.ifname != "lo"
    for position, delegate in delegates.items():
        if not stuck:  # An interface that is stuck keeps its address.
            _release_left_lease(draft, owned, position)
        if error := draft.last_error(_call_name(delegate)):
            is_expected = _never_worked(draft.target, owned, position, error) or _lacks_interface(
                owned, delegate, error
            )
            _report(draft, error, excused=is_expected and not stuck)


def _call_name(delegate: Delegate) -> StepName:
    """The name of the step that calls this delegate's DEL."""
    return Purpose.CALL, delegate.path


def _delegates_to_call(draft: TargetDraft, owned: Owned, node: Node) -> dict[int, Delegate]:
    """The chain's delegates that are to get a DEL, last first, by their position in the chain.

    While rules that name its addresses may stay, none is called up to the last that has a lease to release.
    """
    numbered = list(enumerate(owned.chain.delegates))
    if draft.blocked and owned.owner.ips:
        last_leasing = max((position for position, delegate in numbered if delegate.ipam_type), default=0)
        numbered = numbered[last_leasing + 1 :]
    return {
        position: delegate
        for position, delegate in reversed(numbered)
        if not _would_only_harm(draft.facts, owned, delegate) and not _has_nothing_to_undo(delegate, node)
    }


def _would_only_harm(facts: Facts, owned: Owned, delegate: Delegate) -> bool:
    """Whether all that a delegate's DEL would do is to take something that another attachment needs."""
    if delegate.has(known.SHAPES):  # Its DEL deletes a device by a name that can be another's.
        return not owned.owns_ifb and owned.owner.ifb in facts.outside
    if delegate.has(known.SETS_LO):  # Its DEL takes lo down, under the container's other networks too.
        assert facts.target.record
        other_interfaces = set(facts.inside or ()) - {"lo", *facts.target.record.ifnames}
        return owned.has_netns and bool(other_interfaces)
    return False


def _has_nothing_to_undo(delegate: Delegate, node: Node) -> bool:
    """Whether a delegate needs no DEL, since its ADD never ran and the sweep has the direct rules that stood for it.

    It does need one if `repair` may have put its addresses in a zone of firewalld.
    """
    in_a_zone = delegate.has(known.FORWARDS) and node.firewalld and not get(delegate.config, "backend")
    return delegate.direct and not delegate.has(known.MAKES_INTERFACE) and not in_a_zone


def _is_call_due(draft: TargetDraft, owned: Owned, delegate: Delegate) -> bool:
    """Whether a delegate's DEL is still to be called: for the first time, or again now that its interface has gone.

    bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds.
    """
    match draft.history.get(_call_name(delegate), []):
        case []:
            return True
        case [first] if first.error and first.error.code != TRY_AGAIN_LATER:
            return isinstance(first.action, Call) and first.action.interface and not owned.has_interface
    return False


def _delegate_for_del(draft: TargetDraft, owned: Owned, delegate: Delegate, swept: Swept, node: Node) -> Delegate:
    """The delegate, with a config that asks its DEL neither to repeat the sweep nor to take another's rules."""
    may_take_nothing = owned.owner.shared or draft.blocked
    is_stock = delegate.is_stock
    for kind in node.kinds:
        if may_take_nothing or kind.name in swept.shared or (is_stock and kind.name in swept.removed):
            delegate = kind.without_request(delegate)
    return delegate


def _chain_for_del(owned: Owned, delegate: Delegate, swept: Swept, node: Node) -> Chain:
    """The chain, with only those addresses in its result on which the delegate's DEL may act."""
    chain = owned.chain
    if not chain.result:
        return chain
    withheld = set(chain.ips - owned.owner.free)
    if delegate.has(known.FORWARDS):
        backend = get(delegate.config, "backend")
        if backend == "iptables" or not (backend or node.firewalld):
            withheld |= swept.unforwarded
    folder = lease_folder(chain)
    if chain.has(known.LEASES_IN_FILES) and not owned.has_interface and folder in node.lease_folders:
        # A released address could be leased again, without our lock, while the delegate runs.
        withheld |= {ip for ip in chain.ips if not lease_in(node.holders_of(ip), [folder])}
    addresses = tuple(address for address in chain.result.addresses if address.cidr.ip not in withheld)
    return replace(chain, result=replace(chain.result, addresses=addresses))


def _delete_stuck_interface(draft: TargetDraft, owned: Owned) -> bool:
    """Plan to delete an interface that a failed DEL has left, if we may. Returns whether a step was added.

    A veth can go from the host's side. Any other stays for the next attempt, unless its ADD never worked.
    """
    if owned.interface != InterfaceState.PRESENT:
        return False
    name = Purpose.DELETE_STUCK, owned.chain.ifname
    draft.note_failure_of(name)
    if not draft.is_untried(name):
        return False
    if owned.veths:
        draft.add(name, DeleteLinks(inside=False, indexes=owned.veths))
        return True
    if owned.index and not owned.chain.added:
        draft.add(name, DeleteLinks(inside=True, indexes=(owned.index,)))
        return True
    return False


def _release_left_lease(draft: TargetDraft, owned: Owned, position: int) -> None:
    """Plan to call the IPAM plugin of the delegate at `position`, if that one's DEL has failed or will skip it."""
    delegate = owned.chain.delegates[position]
    skips_ipam = not owned.has_netns and not known.has(delegate.type, known.RELEASES_WITHOUT_NETNS)
    if not delegate.ipam_type or not (skips_ipam or draft.last_error(_call_name(delegate))):
        return
    name = Purpose.CALL_IPAM, delegate.path
    if draft.is_untried(name):
        draft.add(name, Call(delegate, owned.chain, ipam=True))
    elif error := draft.last_error(name):
        is_leased = bool(leased_ips(draft.facts, owned.chain))
        _report(draft, error, excused=not is_leased and _never_worked(draft.target, owned, position, error))


def _never_worked(target: Target, owned: Owned, position: int, error: CniError) -> bool:
    """Whether a DEL's error is excused because its ADD failed too: what broke that breaks DEL for ever."""
    if position < owned.chain.added:
        return False
    if error.code == TRY_AGAIN_LATER:
        # A delegate that itself asks for a retry means it. One that hung is left to the DEL that follows a rollback.
        return isinstance(error, NoAnswerError) and target.cause == Cause.ROLLBACK
    if target.source == Source.RECORD:
        return True
    # With no record, nothing shows that the ADD failed, and only a stock plugin is known to keep nothing else.
    return owned.chain.delegates[position].is_stock or not isinstance(error, DelegateError)


def _lacks_interface(owned: Owned, delegate: Delegate, error: CniError) -> bool:
    """Whether a delegate's DEL failed only because its interface or its netns is gone."""
    if not isinstance(error, DelegateError) or error.code == TRY_AGAIN_LATER or owned.has_interface:
        return False
    if known.has(delegate.type, known.NEEDS_INTERFACE):
        return True
    return not owned.has_netns and (error.code in _NO_NETNS or known.error_says(error.said, known.NO_NETNS))


def _report(draft: TargetDraft, error: CniError, *, excused: bool) -> None:
    """Add an error to the target's failures or, if it is excused, only to its notes."""
    if excused:
        draft.notes.append(error.msg)
    else:
        draft.failures.append(error)
