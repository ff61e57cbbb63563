"""From facts to an ordered list of steps. Pure.

The record is marked first. Then go the links, so that no address answers once its lease is free and no host link is
up without its rules. Then the rules, in one transaction for each program, and the flows that they mapped. Only then do
the delegates release the leases. The record goes last, unless something failed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..objects import forwarding, masquerade, native
from ..objects.kind import BANDWIDTH, FORWARDING, HOST_LINK, LEASES, MASQUERADE, PORTS, SPOOFCHECK, Thing, kinds
from ..objects.owner import Lease, lease_folder
from ..objects.sweep import Found, Sweep
from ..records.model import ATTACHED, DELETING, port_name
from ..ruleset import Change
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
    Purpose,
    Remove,
    Restore,
    Save,
    Step,
    StepName,
    TargetPlan,
    Withdraw,
)
from .facts import Cause, Facts, Node, Source, State, Target, leased_ips
from .ownership import Owned, Place, decide, doubt, emptied_leases, held_by_another, lease_in

_TRIES = 3


@value
class Plan:
    """A target's failures and notes are its outcome, if all of its steps succeed and it isn't `unfinished`."""

    steps: tuple[Step, ...]
    todos: tuple[TargetPlan, ...]


def plan(observed: Sequence[Facts], node: Node, histories: Mapping[Target, History]) -> Plan:
    todos = [TargetPlan(decide(facts, node), histories.get(facts.target, {})) for facts in observed]
    acting = [one for one in todos if not one.verdict.spared and not one.failures and _begin(one)]
    steps = [step for one in acting for step in one.take()]
    going: set[object] = {
        one.target.attachment.container_id if one.target.leak else one.target.attachment for one in acting
    }
    owning = {one: [_with_free(one, owned, node, going) for owned in reversed(one.verdict.chains)] for one in acting}
    sweep = Sweep(node.listings)
    for todo in acting:
        for owned in owning[todo]:
            _sweep(todo, owned, sweep)
        owning[todo] = _delete_links(todo, owning[todo], sweep)
        steps += todo.take()
    steps += _transactions([one for one in acting if any(owned.has_rules for owned in owning[one])], owning, sweep)
    steps += _forget_flows(owning, sweep, node, going)
    for todo in acting:
        if todo.verdict.facts.claims and not todo.blocked and not todo.target.only_link:
            todo.add(Purpose.WITHDRAW, Withdraw(todo.verdict.facts.claims), by_address=True)
            steps += todo.take()
    steps += _unlink(acting)
    for todo in acting:
        for owned in owning[todo]:
            _plan_calls(todo, owned, sweep.found(owned.owner), node)
            _after_calls(todo, owned, sweep.found(owned.owner))
            _free_emptied(todo, owned, node, going)
        _conclude(todo)
        steps += todo.take()
    return Plan(tuple(steps), tuple(todos))


def _begin(todo: TargetPlan) -> bool:
    """A teardown that is killed must never be taken for live. A DEL or rollback is seldom repeated, so it goes on."""
    target, record = todo.target, todo.target.record
    whole = target.source == Source.RECORD and not target.only_link
    if record and whole and record.state == ATTACHED and todo.verdict.facts.state != State.DEAD:
        if error := todo.error(Purpose.MARK):
            if target.cause not in (Cause.DEL, Cause.ROLLBACK):
                todo.failures.append(error)
                return False
            todo.notes.append(error.msg)
        elif Purpose.MARK not in todo.history:
            todo.add(Purpose.MARK, Save(replace(record, state=DELETING)))
    return True


def _not_held(todo: TargetPlan, owned: Owned, node: Node, going: set[object], trait: known.Trait) -> frozenset[str]:
    leak, facts = todo.target.leak, todo.verdict.facts
    names: Callable[[str | None], bool] = leak.mark.names if leak else lambda one: one == owned.owner.container_id
    candidates = (leak.alone if leak else owned.owner.ips) - owned.owner.elsewhere
    return frozenset(ip for ip in candidates if not held_by_another(facts, node.of(ip), names, going, trait))


def _with_free(todo: TargetPlan, owned: Owned, node: Node, going: set[object]) -> Owned:
    free = _not_held(todo, owned, node, going, known.FORWARDS)
    for ip in sorted(owned.owner.ips - free) if FORWARDING in owned.kinds else ():
        if not any(forwarding.rules_in(table, [ip]) for _, table in node.listings.each("filter")):
            continue
        if error := doubt(node.of(ip)):
            todo.failures.append(CniError(error.code, f"left the forwarding rules for {ip}: {error.msg}"))
            todo.blocked = True
        else:
            todo.notes.append(f"leaving the forwarding rules for {ip}: another attachment holds it now")
    return replace(owned, owner=replace(owned.owner, free=free))


def _sweep(todo: TargetPlan, owned: Owned, sweep: Sweep) -> None:
    names, found = set(owned.kinds), sweep.found(owned.owner)
    # A plugin that we don't know may run bridge, which fails if its rules go before its interface does.
    if owned.interface == Place.PRESENT and not owned.chain.is_stock and Purpose.LOOK_AGAIN not in todo.history:
        names -= {MASQUERADE, SPOOFCHECK}
        todo.unfinished = True
    if owned.interface == Place.FOLLOWED and MASQUERADE in names:
        names.remove(MASQUERADE)
        masquerade.sweep_rules(owned.owner, sweep, spare_default=True)
    for kind in (kind for kind in kinds().values() if kind.name in names):
        kind.sweep(owned.owner, sweep)
    in_force = [CniError(IO_FAILURE, text) for text in found.in_force]
    in_force += sweep.listings.errors.values() if owned.has_rules else ()
    todo.failures += [*in_force, *(CniError(IO_FAILURE, text) for text in found.empty)]
    todo.blocked |= bool(in_force and owned.kinds & {PORTS, FORWARDING})


def _delete_links(todo: TargetPlan, owning: list[Owned], sweep: Sweep) -> list[Owned]:
    """Those in the netns go as one group. Returns the chains as the delegates will find them."""
    verdict, record = todo.verdict, todo.target.record
    early = [
        owned
        for owned in owning
        if owned.index
        and (owned.interface != Place.PRESENT or _can_do_without_interface(owned, sweep.found(owned.owner)))
    ]
    inside = [owned.index for owned in early if owned.index]
    link = record and record.link and record.inside.get(record.link.ifname)
    if verdict.host_end and link and link in (verdict.facts.inside or {}).values():
        inside.append(link[0])
    if inside and todo.is_due(Purpose.DELETE_INSIDE):
        todo.add(Purpose.DELETE_INSIDE, DeleteLinks(True, tuple(inside)))
        owning = [
            replace(s, interface=Place.MISSING) if s in early and s.interface == Place.PRESENT else s for s in owning
        ]
    if verdict.host_end:
        todo.once(Purpose.DELETE_HOST_END, DeleteLinks(False, (verdict.host_end,)))
    for owned in owning:  # A veth outlives its netns's path for as long as anything holds the namespace.
        for index in owned.veths if owned.interface != Place.PRESENT else ():
            todo.once((Purpose.DELETE_VETH, index), DeleteLinks(False, (index,)))
    return owning


def _transactions(todos: list[TargetPlan], owning: Mapping[TargetPlan, list[Owned]], sweep: Sweep) -> Iterator[Step]:
    """A refusal means that the rules have changed, or that a rule which we didn't list jumps to a chain."""
    target_of = {owned.owner: one.target for one in todos for owned in owning[one]}
    for tool in dict.fromkeys(edit.tool for edit in sweep.edits):
        edits = [edit for edit in sweep.edits if edit.tool == tool]
        changes = [edit.change for edit in edits if edit.change]
        name = Purpose.RESTORE, tool
        if max((_refusals(one, name) for one in todos), default=0) < _TRIES - 1:
            yield from _together(todos, name, Restore(tool, tuple(changes)) if changes else None)
            continue
        drops = {(edit.table.name, chain): target_of[owner] for edit in edits for chain, owner in edit.dropped.items()}
        emptied = tuple(Change(change.table, delete=change.delete, reset=change.drop) for change in changes)
        yield from _together(todos, name, Restore(tool, emptied) if changes else None)
        due = [one for one in todos if one.target in drops.values() and one.is_due((Purpose.DROP_CHAINS, tool))]
        if due:
            yield Step((Purpose.DROP_CHAINS, tool), DropChains(tool, drops), tuple(one.target for one in due))
    commands = native.removal(sweep.native_rules.values(), sweep.native_chains)
    yield from _together(todos, Purpose.COMMIT, Commit(commands) if commands else None)


def _refusals(todo: TargetPlan, name: StepName) -> int:
    return sum(isinstance(attempt.error, RefusedError) for attempt in todo.history.get(name, ()))


def _together(todos: list[TargetPlan], name: StepName, action: Action | None) -> Iterator[Step]:
    if not action:
        return
    errors = (
        one.error(name)
        for one in todos
        if not isinstance(one.error(name), RefusedError) or _refusals(one, name) >= _TRIES
    )
    if not (error := next(filter(None, errors), None)):
        yield Step(name, action, tuple(one.target for one in todos), by_address=True)
        return
    for todo in todos:
        todo.failures.append(error)
        todo.blocked |= any(owned.kinds & {PORTS, FORWARDING} for owned in todo.verdict.chains)


def _forget_flows(
    owning: Mapping[TargetPlan, list[Owned]], sweep: Sweep, node: Node, going: set[object]
) -> Iterator[Step]:
    """A tracked flow keeps its translation, and would reach the address's next holder."""
    stale: dict[TargetPlan, frozenset[str]] = {}
    for todo, own in owning.items():
        record = todo.target.record
        maps_udp = record and any((port_name(one) or "").startswith("udp") for one in record.port_mappings)
        for owned in (owned for owned in own if PORTS in owned.kinds):
            ips = owned.owner.ips if maps_udp else sweep.found(owned.owner).udp_targets
            if ips := _not_held(todo, owned, node, going, known.MAPS_PORTS) & ips:
                stale[todo] = stale.get(todo, frozenset()) | ips
    for todo in stale:
        todo.blocked |= bool(todo.error(Purpose.FORGET_FLOWS))
    if due := [one for one in stale if one.is_due(Purpose.FORGET_FLOWS)]:
        action = ForgetFlows(frozenset(ip for one in due for ip in stale[one]))
        yield Step(Purpose.FORGET_FLOWS, action, tuple(one.target for one in due), by_address=True)


def _unlink(todos: list[TargetPlan]) -> Iterator[Step]:
    """All that host links leave once their veths are gone, in one step."""
    name, things = (Purpose.REMOVE, HOST_LINK), {}
    for one in (
        one for one in todos if one.verdict.unlinks and not one.error(Purpose.DELETE_HOST_END) and one.is_due(name)
    ):
        attachment, link = one.target.attachment, one.target.record and one.target.record.link
        step = f"remove the host link's rules and routing for {attachment}"
        things[Thing(HOST_LINK, (attachment, link), step)] = one.target
    if things:
        yield Step(name, Remove(HOST_LINK, things), tuple(things.values()))


def _after_calls(todo: TargetPlan, owned: Owned, found: Found) -> None:
    """What a delegate's DEL needs to find, and may leave."""
    if todo.unfinished or (todo.blocked and owned.interface == Place.PRESENT):
        return
    for index in owned.veths if owned.interface == Place.PRESENT else ():
        todo.once((Purpose.DELETE_VETH, index), DeleteLinks(False, (index,)))
    for thing in found.things:
        todo.remove([thing])


def _free_emptied(todo: TargetPlan, owned: Owned, node: Node, going: set[object]) -> None:
    """host-local doesn't sync a lease, and its DEL can't free one that a power cut has emptied."""
    stuck = todo.failures and owned.interface == Place.PRESENT
    if todo.target.source != Source.RECORD or todo.unfinished or todo.blocked or stuck:
        return
    folder, known_ips = lease_folder(owned.chain), (ip for ip in sorted(owned.owner.ips) if not doubt(node.of(ip)))
    if found := [one for ip in known_ips for one in emptied_leases(todo.verdict.facts, node.of(ip), folder, going)]:
        todo.remove(_as_things(found))


def _as_things(leases: Iterable[Lease]) -> list[Thing]:
    return [Thing(LEASES, lease, f"remove {lease.path}") for lease in leases]


def _conclude(todo: TargetPlan) -> None:
    target, record, leak = todo.target, todo.target.record, todo.target.leak
    if todo.unfinished:
        todo.add(Purpose.LOOK_AGAIN, LookAgain())
    elif leak and leak.leases and not todo.blocked:
        for folder in dict.fromkeys(lease.folder for lease in leak.leases):
            todo.remove(_as_things(one for one in leak.leases if one.folder == folder))
    elif not record or target.source not in (Source.RECORD, Source.DAMAGED):
        return
    elif target.only_link:
        if todo.verdict.unlinks and not todo.failures:  # Without it in the record, `repair` won't bring it back.
            todo.once(Purpose.NOTE_CUT, Save(replace(record, link=None)))
    else:
        _close_record(todo)


def _close_record(todo: TargetPlan) -> None:
    """A disk that can't be written doesn't fail a teardown: the record will be found dead later."""
    target, name = todo.target, Purpose.NOTE_FAILURE if todo.failures else Purpose.FORGET
    assert target.record
    if error := todo.error(name):
        todo.notes.append(error.msg)
    elif not todo.failures:
        todo.add(name, Forget())
    elif target.source == Source.RECORD:
        todo.add(name, Save(replace(target.record, state=DELETING, failure=todo.failures[0].msg)))


_NO_NETNS = (UNKNOWN_CONTAINER, INVALID_NETNS)


def _can_do_without_interface(owned: Owned, found: Found) -> bool:
    """Whether we may delete the interface ourselves, with the others, and leave the delegates nothing to miss."""
    chain = owned.chain
    needed = chain.has(known.MOVES_ROUTES) or chain.has(known.NEEDS_DAEMON)
    return chain.is_stock and not needed and (not chain.masquerades or MASQUERADE in found.removed)


def _plan_calls(todo: TargetPlan, owned: Owned, found: Found, node: Node) -> None:
    chain = owned.chain
    if owned.interface == Place.SUPERSEDED:
        return
    blocked = todo.blocked and owned.owner.ips
    last_leasing = max((number for number, one in enumerate(chain.delegates) if one.ipam_type), default=0)
    called = [
        (number, delegate)
        for number, delegate in reversed(list(enumerate(chain.delegates)))
        if not (blocked and number <= last_leasing) and not _would_only_harm(todo, owned, delegate)
    ]
    waiting = [delegate for _, delegate in called if _is_due(todo, delegate, owned.has_interface)]
    for delegate in waiting:
        told = _as_told(owned, delegate, found, node)
        call = Call(_request(todo, owned, delegate, found), told, owned.has_netns, owned.has_interface)
        todo.add(_name(delegate), call, by_address=delegate.has(known.FORWARDS) and bool(told.ips))
    failed = any(todo.error(_name(delegate)) for _, delegate in called)
    if failed and (waiting or _deletes_stuck_interface(todo, owned)):
        todo.unfinished = True
        return
    stuck = failed and owned.interface == Place.PRESENT and not chain.inherited and chain.ifname != "lo"
    for number, delegate in called:
        _settle(todo, owned, number, delegate, stuck=stuck)


def _name(delegate: Delegate) -> StepName:
    return Purpose.CALL, delegate.path


def _is_due(todo: TargetPlan, delegate: Delegate, there: bool) -> bool:
    """bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds."""
    match todo.history.get(_name(delegate), []):
        case []:
            return True
        case [first] if first.error and first.error.code != TRY_AGAIN_LATER:
            return isinstance(first.action, Call) and first.action.interface and not there
    return False


def _would_only_harm(todo: TargetPlan, owned: Owned, delegate: Delegate) -> bool:
    facts = todo.verdict.facts
    if delegate.has(known.SHAPES):  # Its DEL deletes a device by a name that can be another's.
        return BANDWIDTH not in owned.kinds and owned.owner.ifb in facts.outside
    if delegate.has(known.SETS_LO):  # Its DEL takes lo down, under the container's other networks too.
        assert facts.target.record
        others = set(facts.inside or ()) - {"lo", *facts.target.record.ifnames}
        return owned.has_netns and bool(others)
    return False


def _request(todo: TargetPlan, owned: Owned, delegate: Delegate, found: Found) -> Delegate:
    """Without what the sweep has just done for a stock plugin, and without what would take another's rules."""
    unsafe = {MASQUERADE, PORTS} if owned.owner.shared or todo.blocked else found.shared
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
        withheld |= found.removed if backend == "iptables" or not (backend or node.firewalld) else set()
    if chain.has(known.LEASES_IN_FILES) and not owned.has_interface:
        # A released address could be leased again, without our lock, while the delegate runs.
        withheld |= {
            ip
            for ip in chain.ips
            if not lease_in(node.of(ip), [lease_folder(chain)]) and lease_folder(chain) in node.lease_folders
        }
    addresses = tuple(one for one in chain.result.addresses if one.cidr.ip not in withheld)
    return replace(chain, result=replace(chain.result, addresses=addresses))


def _deletes_stuck_interface(todo: TargetPlan, owned: Owned) -> bool:
    """A veth can go from the host's side. Any other stays for the next attempt, unless its ADD never worked."""
    name = Purpose.DELETE_STUCK, owned.chain.ifname
    if owned.interface != Place.PRESENT or not todo.is_due(name):
        return False
    indexes = owned.veths or ((owned.index,) if owned.index and not owned.chain.added else ())
    if indexes:
        todo.add(name, DeleteLinks(not owned.veths, indexes))
    return bool(indexes)


def _settle(todo: TargetPlan, owned: Owned, number: int, delegate: Delegate, *, stuck: bool) -> None:
    """Release a lease that the delegate didn't, and report its failure or excuse it."""
    chain, error = owned.chain, todo.error(_name(delegate))
    skipped = not owned.has_netns and not known.has(delegate.type, known.RELEASES_WITHOUT_NETNS)
    if delegate.ipam_type and (error or skipped) and not stuck:  # An interface that is stuck keeps its address.
        name = Purpose.CALL_IPAM, delegate.path
        if name not in todo.history:
            todo.add(name, Call(delegate, chain, ipam=True))
        elif failure := todo.error(name):
            leased = leased_ips(todo.verdict.facts, chain)
            _report(todo, failure, excused=not leased and _never_worked(todo, owned, number, failure))
    if error:
        expected = _never_worked(todo, owned, number, error) or _lacks_its_interface(owned, delegate, error)
        _report(todo, error, excused=not stuck and expected)


def _never_worked(todo: TargetPlan, owned: Owned, number: int, error: CniError) -> bool:
    """What broke a delegate's ADD breaks its DEL for ever."""
    target = todo.target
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
    return not owned.has_netns and (error.code in _NO_NETNS or known.means(error.said, known.NO_NETNS))


def _report(todo: TargetPlan, error: CniError, *, excused: bool) -> None:
    if excused:
        todo.notes.append(error.msg)
    else:
        todo.failures.append(error)
