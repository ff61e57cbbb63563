"""From facts to an ordered list of steps. Pure.

The record is marked first. Then go the links, so that no address answers once its lease is free and no host link is
up without its rules. Then the rules, in one transaction for each program, and the flows that they mapped. Only then do
the delegates release the leases. The record goes last, unless something failed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..objects import forwarding, masquerade, native, ports, spoofcheck
from ..objects.kind import lease_folder
from ..objects.kinds import KINDS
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
from . import actions as do
from .actions import Action, Call, DeleteLinks, History, Step, TargetPlan
from .facts import Cause, Facts, Node, Source, State, Target, leased_ips
from .ownership import (
    Owned,
    Place,
    decide,
    doubt,
    emptied_leases,
    held_by_another,
    lease_in,
)

_MARK, _CUT, _DROP = "mark the record", "delete the host link", "drop chains"
_TRIES = 3


@value
class Plan:
    """An agenda's failures and notes are its outcome, if all of its steps succeed and it isn't `unfinished`."""

    steps: tuple[Step, ...]
    agendas: tuple[TargetPlan, ...]


def plan(observed: Sequence[Facts], node: Node, histories: Mapping[Target, History]) -> Plan:
    agendas = [TargetPlan(decide(facts, node), histories.get(facts.target, {})) for facts in observed]
    acting = [one for one in agendas if not one.job.spared and not one.failures and _begin(one)]
    steps = [step for one in acting for step in one.take()]
    going: set[object] = {
        one.target.attachment.container_id if one.target.leak else one.target.attachment for one in acting
    }
    shares = {one: [_with_free(one, share, node, going) for share in reversed(one.job.shares)] for one in acting}
    sweep = Sweep(node.listings)
    for agenda in acting:
        for share in shares[agenda]:
            _sweep(agenda, share, sweep)
        shares[agenda] = _delete_links(agenda, shares[agenda], sweep)
        steps += agenda.take()
    steps += _transactions([one for one in acting if any(share.kinds for share in shares[one])], shares, sweep)
    steps += _forget_flows(shares, sweep, node, going)
    for agenda in acting:
        if agenda.job.facts.claims and not agenda.blocked and not agenda.target.only_link:
            agenda.add("withdraw", do.Withdraw(agenda.job.facts.claims), by_address=True)
            steps += agenda.take()
    steps += _unlink(acting)
    for agenda in acting:
        for share in shares[agenda]:
            _plan_calls(agenda, share, sweep.found(share.owner), node)
            _after_calls(agenda, share)
            _free_emptied(agenda, share, node, going)
        _conclude(agenda)
        steps += agenda.take()
    return Plan(tuple(steps), tuple(agendas))


def _begin(agenda: TargetPlan) -> bool:
    """A teardown that is killed must never be taken for live. A DEL or rollback is seldom repeated, so it goes on."""
    target, record = agenda.target, agenda.target.record
    whole = target.source == Source.RECORD and not target.only_link
    if record and whole and record.state == ATTACHED and agenda.job.facts.state != State.DEAD:
        if error := agenda.error(_MARK):
            if target.cause not in (Cause.DEL, Cause.ROLLBACK):
                agenda.failures.append(error)
                return False
            agenda.notes.append(error.msg)
        elif _MARK not in agenda.history:
            agenda.add(_MARK, do.Save(replace(record, state=DELETING)))
    return True


def _not_held(agenda: TargetPlan, share: Owned, node: Node, going: set[object], trait: known.Trait) -> frozenset[str]:
    leak, facts = agenda.target.leak, agenda.job.facts
    names: Callable[[str | None], bool] = leak.mark.names if leak else lambda one: one == share.owner.container_id
    candidates = (leak.alone if leak else share.owner.ips) - share.owner.elsewhere
    return frozenset(ip for ip in candidates if not held_by_another(facts, node.of(ip), names, going, trait))


def _with_free(agenda: TargetPlan, share: Owned, node: Node, going: set[object]) -> Owned:
    free = _not_held(agenda, share, node, going, known.FORWARDS)
    for ip in sorted(share.owner.ips - free) if forwarding.NAME in share.kinds else ():
        if not any(forwarding.find(table, [ip]) for _, table in node.listings.each("filter")):
            continue
        if error := doubt(node.of(ip)):
            agenda.failures.append(CniError(error.code, f"left the forwarding rules for {ip}: {error.msg}"))
            agenda.blocked = True
        else:
            agenda.notes.append(f"leaving the forwarding rules for {ip}: another attachment holds it now")
    return replace(share, owner=replace(share.owner, free=free))


def _sweep(agenda: TargetPlan, share: Owned, sweep: Sweep) -> None:
    kinds, found = set(share.kinds), sweep.found(share.owner)
    # A plugin that we don't know may run bridge, which fails if its rules go before its interface does.
    if share.interface == Place.PRESENT and not share.chain.is_stock and "wait for the delegates" not in agenda.history:
        kinds -= {masquerade.NAME, spoofcheck.NAME}
        agenda.unfinished = True
    if share.interface == Place.FOLLOWED and masquerade.NAME in kinds:
        kinds.remove(masquerade.NAME)
        masquerade.remove(share.owner, sweep, spare_default=True)
    for kind in KINDS:
        if kind.NAME in kinds:
            kind.remove(share.owner, sweep)
    in_force = [CniError(IO_FAILURE, text) for text in found.in_force]
    in_force += sweep.listings.errors.values() if share.kinds else ()
    agenda.failures += [*in_force, *(CniError(IO_FAILURE, text) for text in found.empty)]
    agenda.blocked |= bool(in_force and share.kinds & {ports.NAME, forwarding.NAME})


def _delete_links(agenda: TargetPlan, shares: list[Owned], sweep: Sweep) -> list[Owned]:
    """Those in the netns go as one group. Returns the shares as the delegates will find them."""
    job, record = agenda.job, agenda.target.record
    early = [
        share
        for share in shares
        if share.index
        and (share.interface != Place.PRESENT or _can_do_without_interface(share, sweep.found(share.owner)))
    ]
    inside = [share.index for share in early if share.index]
    link = record and record.link and record.inside.get(record.link.ifname)
    if job.host_end and link and link in (job.facts.inside or {}).values():
        inside.append(link[0])
    if inside and agenda.is_due("delete interfaces"):
        agenda.add("delete interfaces", do.DeleteLinks(True, tuple(inside)))
        shares = [
            replace(s, interface=Place.MISSING) if s in early and s.interface == Place.PRESENT else s for s in shares
        ]
    if job.host_end:
        agenda.once(_CUT, do.DeleteLinks(False, (job.host_end,)))
    for share in shares:  # A veth outlives its netns's path for as long as anything holds the namespace.
        for index in share.veths if share.interface != Place.PRESENT else ():
            agenda.once(f"delete link {index}", do.DeleteLinks(False, (index,)))
    return shares


def _transactions(agendas: list[TargetPlan], shares: Mapping[TargetPlan, list[Owned]], sweep: Sweep) -> Iterator[Step]:
    """A refusal means that the rules have changed, or that a rule which we didn't list jumps to a chain."""
    target_of = {share.owner: one.target for one in agendas for share in shares[one]}
    for tool in dict.fromkeys(edit.tool for edit in sweep.edits):
        edits = [edit for edit in sweep.edits if edit.tool == tool]
        changes = [edit.change for edit in edits if edit.change]
        name = f"restore {tool}"
        if max((_refusals(one, name) for one in agendas), default=0) < _TRIES - 1:
            yield from _together(agendas, name, do.Restore(tool, tuple(changes)) if changes else None)
            continue
        drops = {chain: target_of[owner] for edit in edits for chain, owner in edit.dropped.items()}
        emptied = tuple(Change(change.table, delete=change.delete, reset=change.drop) for change in changes)
        yield from _together(agendas, name, do.Restore(tool, emptied) if changes else None)
        due = [one for one in agendas if one.target in drops.values() and one.is_due(f"{_DROP} {tool}")]
        if due:
            yield Step(f"{_DROP} {tool}", do.DropChains(tool, drops), tuple(one.target for one in due))
    commands = native.removal(sweep.native_rules.values(), sweep.native_chains)
    yield from _together(agendas, "commit", do.Commit(commands) if commands else None)


def _refusals(agenda: TargetPlan, name: str) -> int:
    return sum(isinstance(attempt.error, RefusedError) for attempt in agenda.history.get(name, ()))


def _together(agendas: list[TargetPlan], name: str, action: Action | None) -> Iterator[Step]:
    if not action:
        return
    errors = (
        one.error(name)
        for one in agendas
        if not isinstance(one.error(name), RefusedError) or _refusals(one, name) >= _TRIES
    )
    if not (error := next(filter(None, errors), None)):
        yield Step(name, action, tuple(one.target for one in agendas), by_address=True)
        return
    for agenda in agendas:
        agenda.failures.append(error)
        agenda.blocked |= any(share.kinds & {ports.NAME, forwarding.NAME} for share in agenda.job.shares)


def _forget_flows(
    shares: Mapping[TargetPlan, list[Owned]], sweep: Sweep, node: Node, going: set[object]
) -> Iterator[Step]:
    """A tracked flow keeps its translation, and would reach the address's next holder."""
    stale: dict[TargetPlan, frozenset[str]] = {}
    for agenda, own in shares.items():
        record = agenda.target.record
        maps_udp = record and any((port_name(one) or "").startswith("udp") for one in record.port_mappings)
        for share in (share for share in own if ports.NAME in share.kinds):
            ips = share.owner.ips if maps_udp else sweep.found(share.owner).udp_targets
            if ips := _not_held(agenda, share, node, going, known.MAPS_PORTS) & ips:
                stale[agenda] = stale.get(agenda, frozenset()) | ips
    for agenda in stale:
        agenda.blocked |= bool(agenda.error("forget flows"))
    if due := [one for one in stale if one.is_due("forget flows")]:
        action = do.ForgetFlows(frozenset(ip for one in due for ip in stale[one]))
        yield Step("forget flows", action, tuple(one.target for one in due), by_address=True)


def _unlink(agendas: list[TargetPlan]) -> Iterator[Step]:
    due = [one for one in agendas if one.job.unlinks and not one.error(_CUT) and one.is_due("unlink")]
    if due:
        links = {one.target.attachment: one.target.record.link if one.target.record else None for one in due}
        yield Step("unlink", do.Unlink(links), tuple(one.target for one in due))


def _after_calls(agenda: TargetPlan, share: Owned) -> None:
    """What a delegate's DEL needs to find, and may leave."""
    if agenda.unfinished or (agenda.blocked and share.interface == Place.PRESENT):
        return
    for index in (*(share.veths if share.interface == Place.PRESENT else ()), *filter(None, [share.ifb])):
        agenda.once(f"delete link {index}", do.DeleteLinks(False, (index,)))
    if share.backup:
        agenda.once(f"remove {share.backup}", do.RemoveFile(share.backup))


def _free_emptied(agenda: TargetPlan, share: Owned, node: Node, going: set[object]) -> None:
    """host-local doesn't sync a lease, and its DEL can't free one that a power cut has emptied."""
    stuck = agenda.failures and share.interface == Place.PRESENT
    if agenda.target.source != Source.RECORD or agenda.unfinished or agenda.blocked or stuck:
        return
    folder, known_ips = lease_folder(share.chain), (ip for ip in sorted(share.owner.ips) if not doubt(node.of(ip)))
    if found := [one for ip in known_ips for one in emptied_leases(agenda.job.facts, node.of(ip), folder, going)]:
        agenda.once(f"free {folder}", do.FreeLeases(folder, tuple(found)))


def _conclude(agenda: TargetPlan) -> None:
    target, record, leak = agenda.target, agenda.target.record, agenda.target.leak
    if agenda.unfinished:
        agenda.add("wait for the delegates", do.LookAgain())
    elif leak and leak.leases and not agenda.blocked:
        for folder in dict.fromkeys(lease.folder for lease in leak.leases):
            agenda.once(
                f"free {folder}", do.FreeLeases(folder, tuple(one for one in leak.leases if one.folder == folder))
            )
    elif not record or target.source not in (Source.RECORD, Source.DAMAGED):
        return
    elif target.only_link:
        if agenda.job.unlinks and not agenda.failures:  # Without it in the record, `repair` won't bring it back.
            agenda.once("note the cut", do.Save(replace(record, link=None)))
    else:
        _close_record(agenda)


def _close_record(agenda: TargetPlan) -> None:
    """A disk that can't be written doesn't fail a teardown: the record will be found dead later."""
    target, name = agenda.target, "keep the record" if agenda.failures else "forget"
    assert target.record
    if error := agenda.error(name):
        agenda.notes.append(error.msg)
    elif not agenda.failures:
        agenda.add(name, do.Forget())
    elif target.source == Source.RECORD:
        agenda.add(name, do.Save(replace(target.record, state=DELETING, failure=agenda.failures[0].msg)))


_NO_NETNS = (UNKNOWN_CONTAINER, INVALID_NETNS)


def _can_do_without_interface(share: Owned, found: Found) -> bool:
    """Whether we may delete the interface ourselves, with the others, and leave the delegates nothing to miss."""
    chain = share.chain
    needed = chain.has(known.MOVES_ROUTES) or chain.has(known.NEEDS_DAEMON)
    return chain.is_stock and not needed and (not chain.masquerades or masquerade.NAME in found.removed)


def _plan_calls(agenda: TargetPlan, share: Owned, found: Found, node: Node) -> None:
    chain = share.chain
    if share.interface == Place.SUPERSEDED:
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
    stuck = failed and share.interface == Place.PRESENT and not chain.inherited and chain.ifname != "lo"
    for number, delegate in called:
        _settle(agenda, share, number, delegate, stuck=stuck)


def _name(delegate: Delegate) -> str:
    return f"DEL {delegate.path}"


def _is_due(agenda: TargetPlan, delegate: Delegate, there: bool) -> bool:
    """bridge 1.1.1 deletes its interface and then fails if its chain is gone. A second DEL succeeds."""
    match agenda.history.get(_name(delegate), []):
        case []:
            return True
        case [first] if first.error and first.error.code != TRY_AGAIN_LATER:
            return isinstance(first.action, Call) and first.action.interface and not there
    return False


def _would_only_harm(agenda: TargetPlan, share: Owned, delegate: Delegate) -> bool:
    facts = agenda.job.facts
    if delegate.has(known.SHAPES):  # Its DEL deletes a device by a name that can be another's.
        return share.ifb is None and share.owner.ifb in facts.outside
    if delegate.has(known.SETS_LO):  # Its DEL takes lo down, under the container's other networks too.
        assert facts.target.record
        others = set(facts.inside or ()) - {"lo", *facts.target.record.ifnames}
        return share.has_netns and bool(others)
    return False


def _request(agenda: TargetPlan, share: Owned, delegate: Delegate, found: Found) -> Delegate:
    """Without what the sweep has just done for a stock plugin, and without what would take another's rules."""
    unsafe = {masquerade.NAME, ports.NAME} if share.owner.shared or agenda.blocked else found.shared
    left_out = unsafe | (found.removed if delegate.is_stock else set())
    config = delegate.config
    if masquerade.NAME in left_out and delegate.masquerades:
        config = without(config, ["ipMasq"])
    if ports.NAME in left_out and delegate.port_mappings:
        config = {**config, "runtimeConfig": without(get(config, "runtimeConfig"), ["portMappings"])}
    return replace(delegate, config=config)


def _as_told(share: Owned, delegate: Delegate, found: Found, node: Node) -> Chain:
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


def _deletes_stuck_interface(agenda: TargetPlan, share: Owned) -> bool:
    """A veth can go from the host's side. Any other stays for the next attempt, unless its ADD never worked."""
    name = f"delete {share.chain.ifname} after its plugin"
    if share.interface != Place.PRESENT or not agenda.is_due(name):
        return False
    indexes = share.veths or ((share.index,) if share.index and not share.chain.added else ())
    if indexes:
        agenda.add(name, DeleteLinks(not share.veths, indexes))
    return bool(indexes)


def _settle(agenda: TargetPlan, share: Owned, number: int, delegate: Delegate, *, stuck: bool) -> None:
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


def _never_worked(agenda: TargetPlan, share: Owned, number: int, error: CniError) -> bool:
    """What broke a delegate's ADD breaks its DEL for ever."""
    target = agenda.target
    if number < share.chain.added:
        return False
    if error.code == TRY_AGAIN_LATER:  # It never says so itself in vain. The runtime's DEL follows a rollback.
        return isinstance(error, NoAnswerError) and target.cause == Cause.ROLLBACK
    # With no record, nothing shows that the ADD failed, and only a stock plugin is known to keep nothing else.
    known_well = share.chain.delegates[number].is_stock or not isinstance(error, DelegateError)
    return target.source == Source.RECORD or known_well


def _lacks_its_interface(share: Owned, delegate: Delegate, error: CniError) -> bool:
    if not isinstance(error, DelegateError) or error.code == TRY_AGAIN_LATER or share.has_interface:
        return False
    if known.has(delegate.type, known.NEEDS_INTERFACE):
        return True
    return not share.has_netns and (error.code in _NO_NETNS or known.means(error.said, known.NO_NETNS))


def _report(agenda: TargetPlan, error: CniError, *, excused: bool) -> None:
    if excused:
        agenda.notes.append(error.msg)
    else:
        agenda.failures.append(error)
