"""From facts to an ordered list of steps. Pure.

The record is marked first. Then go the links, so that no address answers once its lease is free and no host link is
up without its rules. Then the rules, in one transaction for each program, and the flows that they mapped. Only then do
the delegates release the leases. The record goes last, unless something failed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ..config.chains import Chain, Delegate
from ..config.portmappings import port_name
from ..firewall import native
from ..firewall.ruleset import Change
from ..known import plugins as known
from ..objects import forwarding, masquerade
from ..objects.kind import BANDWIDTH, FORWARDING, HOST_LINK, LEASES, MASQUERADE, PORTS, SPOOFCHECK, Removal, kinds
from ..objects.owner import Lease, lease_folder
from ..objects.sweep import Found, Sweep
from ..records.model import ATTACHED, DELETING
from ..spec.document import get, without
from ..spec.errors import (
    INVALID_NETNS,
    IO_FAILURE,
    TRY_AGAIN_LATER,
    UNKNOWN_CONTAINER,
    CniError,
    DelegateError,
    NoAnswerError,
    RefusedError,
)
from ..spec.value import replace, value
from .actions import (
    Action,
    Call,
    Commit,
    DeleteLinks,
    DropChains,
    Forget,
    ForgetFlows,
    History,
    LookAgain,
    MoveToHost,
    Purpose,
    PutNamesBack,
    Remove,
    RenameReturned,
    Restore,
    Save,
    Step,
    StepName,
    TargetPlan,
    Withdraw,
)
from .facts import Cause, Facts, Node, Source, State, Target, inherited_folders, leased_ips
from .ownership import InterfaceState, Owned, decide, doubt, emptied_leases, held_by_another, inherited_leases, lease_in

_TRIES = 3
Going = set[object]  # The attachments that go together, and the container IDs of the leaks.
_NO_NETNS = (UNKNOWN_CONTAINER, INVALID_NETNS)


@value
class Plan:
    """A target's failures and notes are its outcome, if all of its steps succeed and it isn't `unfinished`."""

    steps: tuple[Step, ...]
    target_plans: tuple[TargetPlan, ...]


def plan(observed: Sequence[Facts], node: Node, histories: Mapping[Target, History]) -> Plan:
    target_plans = [TargetPlan(decide(facts, node), histories.get(facts.target, {})) for facts in observed]
    acting = [one for one in target_plans if not one.verdict.spared and not one.failures and _begin(one)]
    steps = [step for one in acting for step in one.take()]
    going: Going = {one.target.attachment.container_id if one.target.leak else one.target.attachment for one in acting}
    owning = {one: [_with_free(one, owned, node, going) for owned in reversed(one.verdict.chains)] for one in acting}
    sweep = Sweep(node.listings)
    for target_plan in acting:
        owning[target_plan] = [_return_device(target_plan, owned) for owned in owning[target_plan]]
        for owned in owning[target_plan]:
            _sweep(target_plan, owned, sweep)
        owning[target_plan] = _delete_links(target_plan, owning[target_plan], sweep)
        steps += target_plan.take()
    steps += _transactions([one for one in acting if any(owned.has_rules for owned in owning[one])], owning, sweep)
    steps += _forget_flows(owning, sweep, node, going)
    for target_plan in acting:
        if target_plan.verdict.facts.claims and not target_plan.blocked and not target_plan.target.only_link:
            target_plan.add(Purpose.WITHDRAW, Withdraw(target_plan.verdict.facts.claims), by_address=True)
            steps += target_plan.take()
    steps += _unlink(acting)
    for target_plan in acting:
        for owned in owning[target_plan]:
            _plan_calls(target_plan, owned, sweep.found(owned.owner), node)
            _after_calls(target_plan, owned, sweep.found(owned.owner))
            _free_leases(target_plan, owned, node, going)
        _conclude(target_plan)
        steps += target_plan.take()
    return Plan(tuple(steps), tuple(target_plans))


def _begin(target_plan: TargetPlan) -> bool:
    """A teardown that is killed must never be taken for live. A DEL or rollback is seldom repeated, so it goes on."""
    target, record = target_plan.target, target_plan.target.record
    whole = target.source == Source.RECORD and not target.only_link
    if record and whole and record.state == ATTACHED and target_plan.verdict.facts.state != State.DEAD:
        if error := target_plan.error(Purpose.SAVE_DELETING):
            if target.cause not in (Cause.DEL, Cause.ROLLBACK):
                target_plan.failures.append(error)
                return False
            target_plan.notes.append(error.msg)
        elif Purpose.SAVE_DELETING not in target_plan.history:
            target_plan.add(Purpose.SAVE_DELETING, Save(replace(record, state=DELETING)))
    return True


def _not_held(target_plan: TargetPlan, owned: Owned, node: Node, going: Going, trait: known.Trait) -> frozenset[str]:
    leak, facts = target_plan.target.leak, target_plan.verdict.facts
    is_own_id: Callable[[str | None], bool] = leak.mark.names if leak else lambda one: one == owned.owner.container_id
    candidates = (leak.alone if leak else owned.owner.ips) - owned.owner.elsewhere
    return frozenset(ip for ip in candidates if not held_by_another(facts, node.of(ip), is_own_id, going, trait))


def _with_free(target_plan: TargetPlan, owned: Owned, node: Node, going: Going) -> Owned:
    free = _not_held(target_plan, owned, node, going, known.FORWARDS)
    for ip in sorted(owned.owner.ips - free) if FORWARDING in owned.kinds else ():
        if not any(forwarding.rules_in(table, [ip]) for _, table in node.listings.each("filter")):
            continue
        if error := doubt(node.of(ip)):
            target_plan.failures.append(CniError(error.code, f"left the forwarding rules for {ip}: {error.msg}"))
            target_plan.blocked = True
        else:
            target_plan.notes.append(f"leaving the forwarding rules for {ip}: another attachment holds it now")
    return replace(owned, owner=replace(owned.owner, free=free))


def _return_device(target_plan: TargetPlan, owned: Owned) -> Owned:
    """See that a device of the host gets back under its own name. Returns the chain as its delegates will find it."""
    facts, chain, record = target_plan.verdict.facts, owned.chain, target_plan.target.record
    identity = record.inside.get(chain.ifname) if record else None
    if not identity or chain.inherited or not chain.has(known.TAKES_A_DEVICE) or not facts.same_boot:
        return owned
    step, own_name = (Purpose.RETURN_DEVICE, chain.ifname), chain.device.name if chain.device else ""
    if facts.inside is None:
        if chain.device:
            target_plan.once(step, RenameReturned(chain.device, identity))
    elif _holds_device(facts, chain.ifname, identity):
        if owned.interface not in (InterfaceState.PRESENT, InterfaceState.MISSING):
            target_plan.once(step, MoveToHost(identity[0], own_name))
        elif target_plan.try_once(step):
            target_plan.add(step, PutNamesBack(identity[0], chain.ifname, own_name))
            return replace(owned, interface=InterfaceState.PRESENT)
    return owned


def _holds_device(facts: Facts, ifname: str, identity: tuple[int, str]) -> bool:
    """Whether the container still has the device on this attachment's behalf. An index alone can pass to another."""
    of_others = {sibling.ifname for sibling in facts.siblings}
    return any(
        index == identity[0] and (name == ifname or mac == identity[1]) and name not in of_others
        for name, (index, mac) in (facts.inside or {}).items()
    )


def _sweep(target_plan: TargetPlan, owned: Owned, sweep: Sweep) -> None:
    names, found = set(owned.kinds), sweep.found(owned.owner)
    # A plugin that we don't know may run bridge, which fails if its rules go before its interface does.
    if (
        owned.interface == InterfaceState.PRESENT
        and not owned.chain.is_stock
        and Purpose.LOOK_AGAIN not in target_plan.history
    ):
        names -= {MASQUERADE, SPOOFCHECK}
        target_plan.unfinished = True
    if owned.interface == InterfaceState.FOLLOWED and MASQUERADE in names:
        names.remove(MASQUERADE)
        masquerade.sweep_rules(owned.owner, sweep, spare_default=True)
    for kind in (kind for kind in kinds().values() if kind.name in names):
        kind.sweep(owned.owner, sweep)
    in_force = [CniError(IO_FAILURE, text) for text in found.in_force]
    in_force += sweep.listings.errors.values() if owned.has_rules else ()
    target_plan.failures += [*in_force, *(CniError(IO_FAILURE, text) for text in found.empty)]
    target_plan.blocked |= bool(in_force and owned.kinds & {PORTS, FORWARDING})


def _delete_links(target_plan: TargetPlan, owning: list[Owned], sweep: Sweep) -> list[Owned]:
    """Those in the netns go as one group. Returns the chains as the delegates will find them."""
    verdict, record = target_plan.verdict, target_plan.target.record
    early = [
        owned
        for owned in owning
        if owned.index
        and (owned.interface != InterfaceState.PRESENT or _can_do_without_interface(owned, sweep.found(owned.owner)))
    ]
    inside = [owned.index for owned in early if owned.index]
    link = record and record.link and record.inside.get(record.link.ifname)
    if verdict.host_end and link and link in (verdict.facts.inside or {}).values():
        inside.append(link[0])
    if inside and target_plan.try_once(Purpose.DELETE_INSIDE):
        target_plan.add(Purpose.DELETE_INSIDE, DeleteLinks(True, tuple(inside)))
        owning = [
            replace(one, interface=InterfaceState.MISSING)
            if one in early and one.interface == InterfaceState.PRESENT
            else one
            for one in owning
        ]
    if verdict.host_end:
        target_plan.once(Purpose.DELETE_HOST_END, DeleteLinks(False, (verdict.host_end,)))
    for owned in owning:  # A veth outlives its netns's path for as long as anything holds the namespace.
        for index in owned.veths if owned.interface != InterfaceState.PRESENT else ():
            target_plan.once((Purpose.DELETE_VETH, index), DeleteLinks(False, (index,)))
    return owning


def _transactions(
    target_plans: list[TargetPlan], owning: Mapping[TargetPlan, list[Owned]], sweep: Sweep
) -> Iterator[Step]:
    """A refusal means that the rules have changed, or that a rule which we didn't list jumps to a chain."""
    target_of = {owned.owner: one.target for one in target_plans for owned in owning[one]}
    for tool in dict.fromkeys(edit.tool for edit in sweep.edits):
        edits = [edit for edit in sweep.edits if edit.tool == tool]
        changes = [edit.change for edit in edits if edit.change]
        name = Purpose.RESTORE, tool
        if max((_refusals(one, name) for one in target_plans), default=0) < _TRIES - 1:
            yield from _together(target_plans, name, Restore(tool, tuple(changes)) if changes else None)
            continue
        drops = {(edit.table.name, chain): target_of[owner] for edit in edits for chain, owner in edit.dropped.items()}
        emptied = tuple(Change(change.table, delete=change.delete, reset=change.drop) for change in changes)
        yield from _together(target_plans, name, Restore(tool, emptied) if changes else None)
        due = [
            one for one in target_plans if one.target in drops.values() and one.try_once((Purpose.DROP_CHAINS, tool))
        ]
        if due:
            yield Step((Purpose.DROP_CHAINS, tool), DropChains(tool, drops), tuple(one.target for one in due))
    commands = native.removal(sweep.native_rules.values(), sweep.native_chains)
    yield from _together(target_plans, Purpose.COMMIT, Commit(commands) if commands else None)


def _refusals(target_plan: TargetPlan, name: StepName) -> int:
    return sum(isinstance(attempt.error, RefusedError) for attempt in target_plan.history.get(name, ()))


def _together(target_plans: list[TargetPlan], name: StepName, action: Action | None) -> Iterator[Step]:
    if not action:
        return
    errors = (
        one.error(name)
        for one in target_plans
        if not isinstance(one.error(name), RefusedError) or _refusals(one, name) >= _TRIES
    )
    if not (error := next(filter(None, errors), None)):
        yield Step(name, action, tuple(one.target for one in target_plans), by_address=True)
        return
    for target_plan in target_plans:
        target_plan.failures.append(error)
        target_plan.blocked |= any(owned.kinds & {PORTS, FORWARDING} for owned in target_plan.verdict.chains)


def _forget_flows(owning: Mapping[TargetPlan, list[Owned]], sweep: Sweep, node: Node, going: Going) -> Iterator[Step]:
    """A tracked flow keeps its translation, and would reach the address's next holder."""
    stale: dict[TargetPlan, frozenset[str]] = {}
    for target_plan, own in owning.items():
        record = target_plan.target.record
        maps_udp = record and any((port_name(one) or "").startswith("udp") for one in record.port_mappings)
        for owned in (owned for owned in own if PORTS in owned.kinds):
            ips = owned.owner.ips if maps_udp else sweep.found(owned.owner).udp_targets
            if ips := _not_held(target_plan, owned, node, going, known.MAPS_PORTS) & ips:
                stale[target_plan] = stale.get(target_plan, frozenset()) | ips
    for target_plan in stale:
        target_plan.blocked |= bool(target_plan.error(Purpose.FORGET_FLOWS))
    if due := [one for one in stale if one.try_once(Purpose.FORGET_FLOWS)]:
        action = ForgetFlows(frozenset(ip for one in due for ip in stale[one]))
        yield Step(Purpose.FORGET_FLOWS, action, tuple(one.target for one in due), by_address=True)


def _unlink(target_plans: list[TargetPlan]) -> Iterator[Step]:
    """All that host links leave once their veths are gone, in one step."""
    name, removals = (Purpose.REMOVE, HOST_LINK), {}
    for one in (
        one
        for one in target_plans
        if one.verdict.unlinks and not one.error(Purpose.DELETE_HOST_END) and one.try_once(name)
    ):
        attachment, link = one.target.attachment, one.target.record and one.target.record.link
        step = f"remove the host link's rules and routing for {attachment}"
        removals[Removal(HOST_LINK, (attachment, link), step)] = one.target
    if removals:
        yield Step(name, Remove(HOST_LINK, removals), tuple(removals.values()))


def _after_calls(target_plan: TargetPlan, owned: Owned, found: Found) -> None:
    """What a delegate's DEL needs to find, and may leave."""
    if target_plan.unfinished or (target_plan.blocked and owned.interface == InterfaceState.PRESENT):
        return
    for index in owned.veths if owned.interface == InterfaceState.PRESENT else ():
        target_plan.once((Purpose.DELETE_VETH, index), DeleteLinks(False, (index,)))
    for removal in found.removals:
        target_plan.remove([removal])


def _free_leases(target_plan: TargetPlan, owned: Owned, node: Node, going: Going) -> None:
    """Remove the leases that no DEL releases: those that a power cut emptied, and those of the plugins before us."""
    stuck = target_plan.failures and owned.interface == InterfaceState.PRESENT
    if target_plan.target.source != Source.RECORD or target_plan.unfinished or target_plan.blocked or stuck:
        return
    facts = target_plan.verdict.facts
    addresses = [node.of(ip) for ip in sorted(owned.owner.ips) if not doubt(node.of(ip))]
    inherited = [lease for holders in addresses for lease in inherited_leases(facts, owned, holders)]
    for folder in dict.fromkeys((lease_folder(owned.chain), *inherited_folders(facts))):
        found = [lease for holders in addresses for lease in emptied_leases(facts, holders, folder, going)]
        found += [lease for lease in inherited if lease.folder == folder]
        if found:
            target_plan.remove(_as_removals(found))
    # Another IPAM plugin's DEL goes by the container's ID alone, and so could undo an ADD that is running just now.
    if facts.before_us and owned.chain.inherited:
        for plugin in facts.before_us.delegates:
            if plugin.ipam_type and not (plugin.has(known.LEASES_IN_FILES) or plugin.has(known.FIXED_ADDRESSES)):
                target_plan.notes.append(f"leaving {plugin.ipam_type}'s lease: only a delegate's can be released")


def _as_removals(leases: Iterable[Lease]) -> list[Removal]:
    return [Removal(LEASES, lease, f"remove {lease.path}") for lease in leases]


def _conclude(target_plan: TargetPlan) -> None:
    target, record, leak = target_plan.target, target_plan.target.record, target_plan.target.leak
    if target_plan.unfinished:
        target_plan.add(Purpose.LOOK_AGAIN, LookAgain())
    elif leak and leak.leases and not target_plan.blocked:
        for folder in dict.fromkeys(lease.folder for lease in leak.leases):
            target_plan.remove(_as_removals(one for one in leak.leases if one.folder == folder))
    elif not record or target.source not in (Source.RECORD, Source.DAMAGED):
        return
    elif target.only_link:
        if (
            target_plan.verdict.unlinks and not target_plan.failures
        ):  # Without it in the record, `repair` won't bring it back.
            target_plan.once(Purpose.NOTE_CUT, Save(replace(record, link=None)))
    else:
        _close_record(target_plan)


def _close_record(target_plan: TargetPlan) -> None:
    """A disk that can't be written doesn't fail a teardown: the record will be found dead later."""
    target, name = target_plan.target, Purpose.NOTE_FAILURE if target_plan.failures else Purpose.FORGET
    assert target.record
    if error := target_plan.error(name):
        target_plan.notes.append(error.msg)
    elif not target_plan.failures:
        target_plan.add(name, Forget())
    elif target.source == Source.RECORD:
        target_plan.add(name, Save(replace(target.record, state=DELETING, failure=target_plan.failures[0].msg)))


def _can_do_without_interface(owned: Owned, found: Found) -> bool:
    """Whether we may delete the interface ourselves, with the others, and leave the delegates nothing to miss."""
    chain = owned.chain
    needed = chain.has(known.MOVES_ROUTES) or chain.has(known.NEEDS_DAEMON)
    return chain.is_stock and not needed and (not chain.masquerades or MASQUERADE in found.removed)


def _plan_calls(target_plan: TargetPlan, owned: Owned, found: Found, node: Node) -> None:
    chain = owned.chain
    if owned.interface == InterfaceState.SUPERSEDED:
        return
    blocked = target_plan.blocked and owned.owner.ips
    last_leasing = max((number for number, one in enumerate(chain.delegates) if one.ipam_type), default=0)
    called = [
        (number, delegate)
        for number, delegate in reversed(list(enumerate(chain.delegates)))
        if not (blocked and number <= last_leasing)
        and not _would_only_harm(target_plan, owned, delegate)
        and not _has_nothing_to_undo(delegate, node)
    ]
    waiting = [delegate for _, delegate in called if _needs_call(target_plan, delegate, owned.has_interface)]
    for delegate in waiting:
        told = _as_told(owned, delegate, found, node)
        call = Call(_request(target_plan, owned, delegate, found), told, owned.has_netns, owned.has_interface)
        target_plan.add(_name(delegate), call, by_address=delegate.has(known.FORWARDS) and bool(told.ips))
    failed = any(target_plan.error(_name(delegate)) for _, delegate in called)
    if failed and (waiting or _plan_stuck_deletion(target_plan, owned)):
        target_plan.unfinished = True
        return
    stuck = failed and owned.interface == InterfaceState.PRESENT and not chain.inherited and chain.ifname != "lo"
    for number, delegate in called:
        _settle(target_plan, owned, number, delegate, stuck=stuck)


def _name(delegate: Delegate) -> StepName:
    return Purpose.CALL, delegate.path


def _needs_call(target_plan: TargetPlan, delegate: Delegate, there: bool) -> bool:
    """bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds."""
    match target_plan.history.get(_name(delegate), []):
        case []:
            return True
        case [first] if first.error and first.error.code != TRY_AGAIN_LATER:
            return isinstance(first.action, Call) and first.action.interface and not there
    return False


def _has_nothing_to_undo(delegate: Delegate, node: Node) -> bool:
    """Its ADD was never run, and the sweep has what was written in its place. But `repair` may have used firewalld."""
    in_a_zone = delegate.has(known.FORWARDS) and node.firewalld and not get(delegate.config, "backend")
    return delegate.direct and not delegate.has(known.MAKES_INTERFACE) and not in_a_zone


def _would_only_harm(target_plan: TargetPlan, owned: Owned, delegate: Delegate) -> bool:
    facts = target_plan.verdict.facts
    if delegate.has(known.SHAPES):  # Its DEL deletes a device by a name that can be another's.
        return BANDWIDTH not in owned.kinds and owned.owner.ifb in facts.outside
    if delegate.has(known.SETS_LO):  # Its DEL takes lo down, under the container's other networks too.
        assert facts.target.record
        others = set(facts.inside or ()) - {"lo", *facts.target.record.ifnames}
        return owned.has_netns and bool(others)
    return False


def _request(target_plan: TargetPlan, owned: Owned, delegate: Delegate, found: Found) -> Delegate:
    """Without what the sweep has just done for a stock plugin, and without what would take another's rules."""
    unsafe = {MASQUERADE, PORTS} if owned.owner.shared or target_plan.blocked else found.shared
    left_out = unsafe | (found.removed if delegate.is_stock else set())
    config = delegate.config
    if MASQUERADE in left_out and delegate.masquerades:
        config = without(config, ["ipMasq"])
    if PORTS in left_out and delegate.port_mappings:
        config = {**config, "runtimeConfig": without(get(config, "runtimeConfig"), ["portMappings"])}
    return replace(delegate, config=config)


def _as_told(owned: Owned, delegate: Delegate, found: Found, node: Node) -> Chain:
    """The chain, with only those addresses that the delegate may act on."""
    chain = owned.chain
    if not chain.result:
        return chain
    withheld = set(chain.ips - owned.owner.free)
    if delegate.has(known.FORWARDS):
        backend = get(delegate.config, "backend")
        withheld |= found.unforwarded if backend == "iptables" or not (backend or node.firewalld) else set()
    if chain.has(known.LEASES_IN_FILES) and not owned.has_interface:
        # A released address could be leased again, without our lock, while the delegate runs.
        withheld |= {
            ip
            for ip in chain.ips
            if not lease_in(node.of(ip), [lease_folder(chain)]) and lease_folder(chain) in node.lease_folders
        }
    addresses = tuple(one for one in chain.result.addresses if one.cidr.ip not in withheld)
    return replace(chain, result=replace(chain.result, addresses=addresses))


def _plan_stuck_deletion(target_plan: TargetPlan, owned: Owned) -> bool:
    """A veth can go from the host's side. Any other stays for the next attempt, unless its ADD never worked."""
    name = Purpose.DELETE_STUCK, owned.chain.ifname
    if owned.interface != InterfaceState.PRESENT or not target_plan.try_once(name):
        return False
    indexes = owned.veths or ((owned.index,) if owned.index and not owned.chain.added else ())
    if indexes:
        target_plan.add(name, DeleteLinks(not owned.veths, indexes))
    return bool(indexes)


def _settle(target_plan: TargetPlan, owned: Owned, number: int, delegate: Delegate, *, stuck: bool) -> None:
    """Release a lease that the delegate didn't, and report its failure or excuse it."""
    chain, error = owned.chain, target_plan.error(_name(delegate))
    skipped = not owned.has_netns and not known.has(delegate.type, known.RELEASES_WITHOUT_NETNS)
    if delegate.ipam_type and (error or skipped) and not stuck:  # An interface that is stuck keeps its address.
        name = Purpose.CALL_IPAM, delegate.path
        if name not in target_plan.history:
            target_plan.add(name, Call(delegate, chain, ipam=True))
        elif failure := target_plan.error(name):
            leased = leased_ips(target_plan.verdict.facts, chain)
            _report(target_plan, failure, excused=not leased and _never_worked(target_plan, owned, number, failure))
    if error:
        expected = _never_worked(target_plan, owned, number, error) or _lacks_its_interface(owned, delegate, error)
        _report(target_plan, error, excused=not stuck and expected)


def _never_worked(target_plan: TargetPlan, owned: Owned, number: int, error: CniError) -> bool:
    """What broke a delegate's ADD breaks its DEL for ever."""
    target = target_plan.target
    if number < owned.chain.added:
        return False
    if error.code == TRY_AGAIN_LATER:  # It never says so itself in vain. The runtime's DEL follows a rollback.
        return isinstance(error, NoAnswerError) and target.cause == Cause.ROLLBACK
    # With no record, nothing shows that the ADD failed, and only a stock plugin is known to keep nothing else.
    known_well = owned.chain.delegates[number].is_stock or not isinstance(error, DelegateError)
    return target.source == Source.RECORD or known_well


def _lacks_its_interface(owned: Owned, delegate: Delegate, error: CniError) -> bool:
    if not isinstance(error, DelegateError) or error.code == TRY_AGAIN_LATER or owned.has_interface:
        return False
    if known.has(delegate.type, known.NEEDS_INTERFACE):
        return True
    return not owned.has_netns and (error.code in _NO_NETNS or known.error_says(error.said, known.NO_NETNS))


def _report(target_plan: TargetPlan, error: CniError, *, excused: bool) -> None:
    if excused:
        target_plan.notes.append(error.msg)
    else:
        target_plan.failures.append(error)
