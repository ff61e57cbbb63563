"""Which delegates get a DEL, what they are asked for, and which of their errors are excused. Pure."""

from __future__ import annotations

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..objects import masquerade, ports
from ..objects.owner import lease_folder
from ..objects.sweep import Found
from ..spec.document import get, without
from ..spec.errors import (
    INVALID_NETNS,
    TRY_AGAIN_LATER,
    UNKNOWN_CONTAINER,
    CniError,
    DelegateError,
    NoAnswerError,
)
from ..spec.value import replace
from . import facts as why
from .actions import Call, DeleteLinks
from .agenda import Agenda
from .facts import Node
from .holders import lease_in
from .scope import leased_ips
from .shares import PRESENT, SUPERSEDED, Share

_NO_NETNS = (UNKNOWN_CONTAINER, INVALID_NETNS)


def can_do_without_interface(share: Share, found: Found) -> bool:
    """Whether we may delete the interface ourselves, with the others, and leave the delegates nothing to miss."""
    chain = share.chain
    needed = chain.has(known.MOVES_ROUTES) or chain.has(known.NEEDS_DAEMON)
    return chain.is_stock and not needed and (not chain.masquerades or masquerade.NAME in found.removed)


def plan_calls(agenda: Agenda, share: Share, found: Found, node: Node) -> None:
    chain = share.chain
    if share.interface == SUPERSEDED:
        return
    blocked = agenda.blocked and share.owner.ips
    last_leasing = max((number for number, one in enumerate(chain.delegates) if one.ipam_type), default=0)
    called = [
        (number, delegate)
        for number, delegate in reversed(list(enumerate(chain.delegates)))
        if not (blocked and number <= last_leasing) and not _would_only_harm(agenda, share, delegate)
    ]
    waiting = [delegate for _, delegate in called if _is_due(agenda, delegate, share.has_interface)]
    for delegate in waiting:
        told = _as_told(share, delegate, found, node)
        call = Call(_request(agenda, share, delegate, found), told, share.has_netns, share.has_interface)
        agenda.add(_name(delegate), call, by_address=delegate.has(known.FORWARDS) and bool(told.ips))
    failed = any(agenda.error(_name(delegate)) for _, delegate in called)
    if failed and (waiting or _deletes_stuck_interface(agenda, share)):
        agenda.unfinished = True
        return
    stuck = failed and share.interface == PRESENT and not chain.inherited and chain.ifname != "lo"
    for number, delegate in called:
        _settle(agenda, share, number, delegate, stuck=stuck)


def _name(delegate: Delegate) -> str:
    return f"DEL {delegate.path}"


def _is_due(agenda: Agenda, delegate: Delegate, there: bool) -> bool:
    """bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds."""
    match agenda.history.get(_name(delegate), []):
        case []:
            return True
        case [first] if first.error and first.error.code != TRY_AGAIN_LATER:
            return isinstance(first.action, Call) and first.action.interface and not there
    return False


def _would_only_harm(agenda: Agenda, share: Share, delegate: Delegate) -> bool:
    facts = agenda.job.facts
    if delegate.has(known.SHAPES):  # Its DEL deletes a device by a name that can be another's.
        return share.ifb is None and share.owner.ifb in facts.outside
    if delegate.has(known.SETS_LO):  # Its DEL takes lo down, under the container's other networks too.
        assert facts.target.record
        others = set(facts.inside or ()) - {"lo", *facts.target.record.ifnames}
        return share.has_netns and bool(others)
    return False


def _request(agenda: Agenda, share: Share, delegate: Delegate, found: Found) -> Delegate:
    """Without what the sweep has just done for a stock plugin, and without what would take another's rules."""
    unsafe = {masquerade.NAME, ports.NAME} if share.owner.shared or agenda.blocked else found.shared
    left_out = unsafe | (found.removed if delegate.is_stock else set())
    config = delegate.config
    if masquerade.NAME in left_out and delegate.masquerades:
        config = without(config, ["ipMasq"])
    if ports.NAME in left_out and delegate.port_mappings:
        config = {**config, "runtimeConfig": without(get(config, "runtimeConfig"), ["portMappings"])}
    return replace(delegate, config=config)


def _as_told(share: Share, delegate: Delegate, found: Found, node: Node) -> Chain:
    """The chain, with only those addresses that the delegate may act on."""
    chain = share.chain
    if not chain.result:
        return chain
    withheld = set(chain.ips - share.owner.free)
    if delegate.has(known.FORWARDS):
        backend = get(delegate.config, "backend")
        withheld |= found.removed if backend == "iptables" or not (backend or node.firewalld) else set()
    if chain.has(known.LEASES_IN_FILES) and not share.has_interface:
        # A released address could be leased again, without our lock, while the delegate runs.
        withheld |= {
            ip
            for ip in chain.ips
            if not lease_in(node.of(ip), [lease_folder(chain)]) and lease_folder(chain) in node.lease_folders
        }
    addresses = tuple(one for one in chain.result.addresses if one.cidr.ip not in withheld)
    return replace(chain, result=replace(chain.result, addresses=addresses))


def _deletes_stuck_interface(agenda: Agenda, share: Share) -> bool:
    """A veth can go from the host's side. Any other stays for the next attempt, unless its ADD never worked."""
    name = f"delete {share.chain.ifname} after its plugin"
    if share.interface != PRESENT or not agenda.is_due(name):
        return False
    indexes = share.veths or ((share.index,) if share.index and not share.chain.added else ())
    if indexes:
        agenda.add(name, DeleteLinks(not share.veths, indexes))
    return bool(indexes)


def _settle(agenda: Agenda, share: Share, number: int, delegate: Delegate, *, stuck: bool) -> None:
    """Release a lease that the delegate didn't, and report its failure or excuse it."""
    chain, error = share.chain, agenda.error(_name(delegate))
    skipped = not share.has_netns and not known.has(delegate.type, known.RELEASES_WITHOUT_NETNS)
    if delegate.ipam_type and (error or skipped) and not stuck:  # An interface that is stuck keeps its address.
        name = f"{_name(delegate)}.ipam"
        if name not in agenda.history:
            agenda.add(name, Call(delegate, chain, ipam=True))
        elif failure := agenda.error(name):
            leased = leased_ips(agenda.job.facts, chain)
            _report(agenda, failure, excused=not leased and _never_worked(agenda, share, number, failure))
    if error:
        expected = _never_worked(agenda, share, number, error) or _lacks_its_interface(share, delegate, error)
        _report(agenda, error, excused=not stuck and expected)


def _never_worked(agenda: Agenda, share: Share, number: int, error: CniError) -> bool:
    """What broke a delegate's ADD breaks its DEL for ever."""
    target = agenda.target
    if number < share.chain.added:
        return False
    if error.code == TRY_AGAIN_LATER:  # It never says so itself in vain. The runtime's DEL follows a rollback.
        return isinstance(error, NoAnswerError) and target.cause == why.ROLLBACK
    # With no record, nothing shows that the ADD failed, and only a stock plugin is known to keep nothing else.
    known_well = share.chain.delegates[number].is_stock or not isinstance(error, DelegateError)
    return target.source == why.RECORD or known_well


def _lacks_its_interface(share: Share, delegate: Delegate, error: CniError) -> bool:
    if not isinstance(error, DelegateError) or error.code == TRY_AGAIN_LATER or share.has_interface:
        return False
    if known.has(delegate.type, known.NEEDS_INTERFACE):
        return True
    return not share.has_netns and (error.code in _NO_NETNS or known.means(error.said, known.NO_NETNS))


def _report(agenda: Agenda, error: CniError, *, excused: bool) -> None:
    if excused:
        agenda.notes.append(error.msg)
    else:
        agenda.failures.append(error)
