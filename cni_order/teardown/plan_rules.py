"""The part of the plan that removes firewall rules, and the tracked flows that they translated. Pure.

Each kind adds what is a chain's own to one sweep for all targets, which becomes one transaction for each program. A
target whose rules may stay is `blocked`, and keeps its leases.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..config.portmappings import port_name
from ..firewall.ruleset import Change
from ..known import plugins as known
from ..objects.sweep import Sweep
from ..spec.errors import IO_FAILURE, CniError, RefusedError
from ..spec.value import replace
from .actions import Action, Commit, DropChains, ForgetFlows, Restore
from .facts import Node, Target
from .holders import Going, unheld_addresses, why_holder_is_unknown
from .ownership import InterfaceState, Owned
from .steps import Purpose, Step, StepName, TargetDraft

_TRIES = 3  # How often a transaction that the kernel refuses is attempted.


def with_free_addresses(draft: TargetDraft, owned: Owned, node: Node, going: Going) -> Owned:
    """The chain, with those of its addresses marked as free that nobody else holds.

    Rules that name nothing but an address go only if it is free. The draft is told of those that stay, and why.
    """
    free = unheld_addresses(draft.facts, owned, node, going, known.FORWARDS)
    for ip in sorted(owned.owner.ips - free):
        for kind in owned.kinds:
            if not kind.has_unmarked_rules(ip, node.listing):
                continue
            if error := why_holder_is_unknown(node.holders_of(ip)):
                draft.failures.append(CniError(error.code, f"left the {kind.name} rules for {ip}: {error.msg}"))
                draft.blocked = True
            else:
                draft.notes.append(f"leaving the {kind.name} rules for {ip}: another attachment holds it now")
    return replace(owned, owner=replace(owned.owner, free=free))


def sweep_chain(draft: TargetDraft, owned: Owned, sweep: Sweep) -> None:
    """Have each kind add a chain's objects to the sweep, and note in the draft whatever must stay."""
    kinds = owned.kinds
    # A plugin that we don't know may run bridge, which fails if its rules go before its interface does.
    if owned.interface == InterfaceState.PRESENT and not owned.chain.is_stock and draft.is_untried(Purpose.LOOK_AGAIN):
        kinds = tuple(kind for kind in kinds if not kind.goes_with_interface)
        draft.unfinished = True
    for kind in kinds:
        if owned.interface == InterfaceState.FOLLOWED:
            kind.sweep_ahead_of_plugin(owned.owner, sweep)
        else:
            kind.sweep(owned.owner, sweep)
    swept = sweep.about(owned.owner)
    in_force = [CniError(IO_FAILURE, reason) for reason in swept.in_force]
    if owned.has_rules:
        in_force += sweep.listing.errors.values()
    draft.failures += in_force
    draft.failures += [CniError(IO_FAILURE, reason) for reason in swept.empty]
    if in_force and owned.leads_to_address:
        draft.blocked = True


def rule_steps(drafts: Sequence[TargetDraft], sweep: Sweep) -> list[Step]:
    """The transactions that remove the swept rules: one for each iptables program, and then one for nft."""
    drafts = [draft for draft in drafts if any(owned.has_rules for owned in draft.chains)]
    steps = []
    for tool in dict.fromkeys(edit.tool for edit in sweep.transaction.edits):
        steps += _iptables_steps(drafts, sweep, tool)
    if commands := sweep.transaction.native_commands:
        steps += _transaction(drafts, Purpose.COMMIT, Commit(commands))
    return steps


def _iptables_steps(drafts: Sequence[TargetDraft], sweep: Sweep, tool: str) -> list[Step]:
    """The steps that remove the swept rules and chains of one iptables program.

    A refusal means that the rules have changed, or that a rule which we didn't list jumps to a chain. So the last try
    only empties the chains, and then drops each on its own.
    """
    changes = tuple(sweep.transaction.changes(tool))
    if not changes:
        return []
    name = Purpose.RESTORE, tool
    if all(_count_refusals(draft, name) < _TRIES - 1 for draft in drafts):
        return _transaction(drafts, name, Restore(tool, changes))
    emptying = tuple(Change(change.table, delete=change.delete, reset=change.drop) for change in changes)
    target_of = {owned.owner: draft.target for draft in drafts for owned in draft.chains}
    chains = {
        (table, chain): target_of[owner] for (program, table, chain), owner in sweep.dropped.items() if program == tool
    }
    return _transaction(drafts, name, Restore(tool, emptying)) + _drop_steps(drafts, DropChains(tool, chains))


def _drop_steps(drafts: Sequence[TargetDraft], action: DropChains) -> list[Step]:
    """The step that drops emptied chains, for those of their targets that haven't tried it. Empty if all have."""
    name = Purpose.DROP_CHAINS, action.tool
    concerned = [draft for draft in drafts if draft.target in action.chains.values()]
    for draft in concerned:
        draft.note_failure_of(name)
    due = tuple(draft.target for draft in concerned if draft.is_untried(name))
    return [Step(name, action, due)] if due else []


def _transaction(drafts: Sequence[TargetDraft], name: StepName, action: Action) -> list[Step]:
    """One step for all these targets. If it has failed for good there is none, and all of them fail with its error."""
    error = _final_error(drafts, name)
    if not error:
        return [Step(name, action, tuple(draft.target for draft in drafts))]
    for draft in drafts:
        draft.failures.append(error)
        if any(owned.leads_to_address for owned in draft.chains):
            draft.blocked = True
    return []


def _final_error(drafts: Sequence[TargetDraft], name: StepName) -> CniError | None:
    """The error that ends the attempts at a transaction: the last refusal that is allowed, or any other failure."""
    for draft in drafts:
        error = draft.last_error(name)
        if error and (not isinstance(error, RefusedError) or _count_refusals(draft, name) >= _TRIES):
            return error
    return None


def _count_refusals(draft: TargetDraft, name: StepName) -> int:
    """How often the kernel has refused this step for the target."""
    return sum(isinstance(attempt.error, RefusedError) for attempt in draft.history.get(name, ()))


def flow_steps(drafts: Sequence[TargetDraft], sweep: Sweep, node: Node, going: Going) -> list[Step]:
    """The one step, if any is due, that has the kernel forget the UDP flows which were mapped to the targets.

    A tracked flow keeps its translation, and would reach the address's next holder.
    """
    due: list[Target] = []
    ips: set[str] = set()
    for draft in drafts:
        stale = _addresses_with_flows(draft, sweep, node, going)
        if not stale:
            continue
        if draft.is_untried(Purpose.FORGET_FLOWS):
            due.append(draft.target)
            ips |= stale
        elif error := draft.last_error(Purpose.FORGET_FLOWS):
            draft.failures.append(error)
            draft.blocked = True
    if not due:
        return []
    return [Step(Purpose.FORGET_FLOWS, ForgetFlows(frozenset(ips)), tuple(due))]


def _addresses_with_flows(draft: TargetDraft, sweep: Sweep, node: Node, going: Going) -> set[str]:
    """The target's addresses to which UDP ports were mapped, except those that another container holds now."""
    mappings = draft.target.record.port_mappings if draft.target.record else []
    maps_udp = any((port_name(mapping) or "").startswith("udp") for mapping in mappings)
    ips: set[str] = set()
    for owned in draft.chains:
        if any(kind.translates_flows for kind in owned.kinds):
            mapped = owned.owner.ips if maps_udp else sweep.about(owned.owner).udp_targets
            ips |= unheld_addresses(draft.facts, owned, node, going, known.MAPS_PORTS) & mapped
    return ips
