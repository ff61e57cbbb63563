"""From facts to an ordered list of steps. Pure.

The record is marked first. Then go the links, so that no address answers once its lease is free and no host link is
up without its rules. Then the rules, in one transaction for each program, and the flows that they mapped. Only then do
the delegates release the leases. The record goes last, unless something failed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from ..known import plugins as known
from ..objects import forwarding, masquerade, native, ports, spoofcheck
from ..objects.kinds import KINDS
from ..objects.owner import lease_folder
from ..objects.sweep import Sweep
from ..records.model import ATTACHED, DELETING, port_name
from ..ruleset import Change
from ..spec.errors import IO_FAILURE, CniError, RefusedError
from ..spec.value import replace, value
from . import actions as do
from . import facts as why
from .actions import Action, History
from .agenda import Agenda, Step
from .calls import can_do_without_interface, plan_calls
from .facts import Facts, Node, Target
from .holders import doubt, emptied_leases, held_by_another
from .liveness import DEAD
from .ownership import decide
from .shares import FOLLOWED, MISSING, PRESENT, Share

_MARK, _CUT, _DROP = "mark the record", "delete the host link", "drop chains"
_TRIES = 3


@value
class Plan:
    """An agenda's failures and notes are its outcome, if all of its steps succeed and it isn't `unfinished`."""

    steps: tuple[Step, ...]
    agendas: tuple[Agenda, ...]


def plan(observed: Sequence[Facts], node: Node, histories: Mapping[Target, History]) -> Plan:
    agendas = [Agenda(decide(facts, node), histories.get(facts.target, {})) for facts in observed]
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
            plan_calls(agenda, share, sweep.found(share.owner), node)
            _after_calls(agenda, share)
            _free_emptied(agenda, share, node, going)
        _conclude(agenda)
        steps += agenda.take()
    return Plan(tuple(steps), tuple(agendas))


def _begin(agenda: Agenda) -> bool:
    """A teardown that is killed must never be taken for live. A DEL or rollback is seldom repeated, so it goes on."""
    target, record = agenda.target, agenda.target.record
    whole = target.source == why.RECORD and not target.only_link
    if record and whole and record.state == ATTACHED and agenda.job.facts.state != DEAD:
        if error := agenda.error(_MARK):
            if target.cause not in (why.DEL, why.ROLLBACK):
                agenda.failures.append(error)
                return False
            agenda.notes.append(error.msg)
        elif _MARK not in agenda.history:
            agenda.add(_MARK, do.Save(replace(record, state=DELETING)))
    return True


def _not_held(agenda: Agenda, share: Share, node: Node, going: set[object], trait: str) -> frozenset[str]:
    leak, facts = agenda.target.leak, agenda.job.facts
    names: Callable[[str | None], bool] = leak.mark.names if leak else lambda one: one == share.owner.container_id
    candidates = (leak.alone if leak else share.owner.ips) - share.owner.elsewhere
    return frozenset(ip for ip in candidates if not held_by_another(facts, node.of(ip), names, going, trait))


def _with_free(agenda: Agenda, share: Share, node: Node, going: set[object]) -> Share:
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


def _sweep(agenda: Agenda, share: Share, sweep: Sweep) -> None:
    kinds, found = set(share.kinds), sweep.found(share.owner)
    # A plugin that we don't know may run bridge, which fails if its rules go before its interface does.
    if share.interface == PRESENT and not share.chain.is_stock and "wait for the delegates" not in agenda.history:
        kinds -= {masquerade.NAME, spoofcheck.NAME}
        agenda.unfinished = True
    if share.interface == FOLLOWED and masquerade.NAME in kinds:
        kinds.remove(masquerade.NAME)
        masquerade.remove(share.owner, sweep, spare_default=True)
    for kind in KINDS:
        if kind.NAME in kinds:
            kind.remove(share.owner, sweep)
    in_force = [CniError(IO_FAILURE, text) for text in found.in_force]
    in_force += sweep.listings.errors.values() if share.kinds else ()
    agenda.failures += [*in_force, *(CniError(IO_FAILURE, text) for text in found.empty)]
    agenda.blocked |= bool(in_force and share.kinds & {ports.NAME, forwarding.NAME})


def _delete_links(agenda: Agenda, shares: list[Share], sweep: Sweep) -> list[Share]:
    """Those in the netns go as one group. Returns the shares as the delegates will find them."""
    job, record = agenda.job, agenda.target.record
    early = [
        share
        for share in shares
        if share.index and (share.interface != PRESENT or can_do_without_interface(share, sweep.found(share.owner)))
    ]
    inside = [share.index for share in early if share.index]
    link = record and record.link and record.inside.get(record.link.ifname)
    if job.host_end and link and link in (job.facts.inside or {}).values():
        inside.append(link[0])
    if inside and agenda.is_due("delete interfaces"):
        agenda.add("delete interfaces", do.DeleteLinks(True, tuple(inside)))
        shares = [replace(s, interface=MISSING) if s in early and s.interface == PRESENT else s for s in shares]
    if job.host_end:
        agenda.once(_CUT, do.DeleteLinks(False, (job.host_end,)))
    for share in shares:  # A veth outlives its netns's path for as long as anything holds the namespace.
        for index in share.veths if share.interface != PRESENT else ():
            agenda.once(f"delete link {index}", do.DeleteLinks(False, (index,)))
    return shares


def _transactions(agendas: list[Agenda], shares: Mapping[Agenda, list[Share]], sweep: Sweep) -> Iterator[Step]:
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


def _refusals(agenda: Agenda, name: str) -> int:
    return sum(isinstance(attempt.error, RefusedError) for attempt in agenda.history.get(name, ()))


def _together(agendas: list[Agenda], name: str, action: Action | None) -> Iterator[Step]:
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


def _forget_flows(shares: Mapping[Agenda, list[Share]], sweep: Sweep, node: Node, going: set[object]) -> Iterator[Step]:
    """A tracked flow keeps its translation, and would reach the address's next holder."""
    stale: dict[Agenda, frozenset[str]] = {}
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


def _unlink(agendas: list[Agenda]) -> Iterator[Step]:
    due = [one for one in agendas if one.job.unlinks and not one.error(_CUT) and one.is_due("unlink")]
    if due:
        links = {one.target.attachment: one.target.record.link if one.target.record else None for one in due}
        yield Step("unlink", do.Unlink(links), tuple(one.target for one in due))


def _after_calls(agenda: Agenda, share: Share) -> None:
    """What a delegate's DEL needs to find, and may leave."""
    if agenda.unfinished or (agenda.blocked and share.interface == PRESENT):
        return
    for index in (*(share.veths if share.interface == PRESENT else ()), *filter(None, [share.ifb])):
        agenda.once(f"delete link {index}", do.DeleteLinks(False, (index,)))
    if share.backup:
        agenda.once(f"remove {share.backup}", do.RemoveFile(share.backup))


def _free_emptied(agenda: Agenda, share: Share, node: Node, going: set[object]) -> None:
    """host-local doesn't sync a lease, and its DEL can't free one that a power cut has emptied."""
    stuck = agenda.failures and share.interface == PRESENT
    if agenda.target.source != why.RECORD or agenda.unfinished or agenda.blocked or stuck:
        return
    folder, known_ips = lease_folder(share.chain), (ip for ip in sorted(share.owner.ips) if not doubt(node.of(ip)))
    if found := [one for ip in known_ips for one in emptied_leases(agenda.job.facts, node.of(ip), folder, going)]:
        agenda.once(f"free {folder}", do.FreeLeases(folder, tuple(found)))


def _conclude(agenda: Agenda) -> None:
    target, record, leak = agenda.target, agenda.target.record, agenda.target.leak
    if agenda.unfinished:
        agenda.add("wait for the delegates", do.LookAgain())
    elif leak and leak.leases and not agenda.blocked:
        for folder in dict.fromkeys(lease.folder for lease in leak.leases):
            agenda.once(
                f"free {folder}", do.FreeLeases(folder, tuple(one for one in leak.leases if one.folder == folder))
            )
    elif not record or target.source not in (why.RECORD, why.DAMAGED):
        return
    elif target.only_link:
        if agenda.job.unlinks and not agenda.failures:  # Without it in the record, `repair` won't bring it back.
            agenda.once("note the cut", do.Save(replace(record, link=None)))
    else:
        _close_record(agenda)


def _close_record(agenda: Agenda) -> None:
    """A disk that can't be written doesn't fail a teardown: the record will be found dead later."""
    target, name = agenda.target, "keep the record" if agenda.failures else "forget"
    assert target.record
    if error := agenda.error(name):
        agenda.notes.append(error.msg)
    elif not agenda.failures:
        agenda.add(name, do.Forget())
    elif target.source == why.RECORD:
        agenda.add(name, do.Save(replace(target.record, state=DELETING, failure=agenda.failures[0].msg)))
