"""Doing what the plan says. Where a step fails, its targets are observed and planned again.

`tear_down` repeats a round of observe, plan and execute until every target has an outcome. A delegate may hang. So a
round first does all else, for all targets, and then calls each target's delegates under that target's locks alone.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from ..context import Context
from ..firewall.programs import Iptables
from ..host.conntrack import forget_mapped_udp
from ..host.netns import Netns, boot_id
from ..host.rtnetlink import delete_links
from ..live import leases
from ..objects.sweep import HostDevice
from ..records.identity import Opener
from ..records.last_holders import note_last_holder
from ..records.model import ATTACHED, Record
from ..spec.errors import IO_FAILURE, CallUnderWayError, CniError, Failures, RefusedError, as_cni_error
from ..spec.value import replace, value
from .actions import (
    Call,
    Commit,
    DeleteLinks,
    DropChains,
    Forget,
    ForgetFlows,
    MoveToHost,
    PutNamesBack,
    Remove,
    RemoveHostLinks,
    RemoveLeases,
    RenameReturned,
    Restore,
    Save,
    Withdraw,
    needs_netns,
)
from .facts import Cause, Holders, Node, Target
from .observe import Observer
from .plan import plan
from .steps import Attempt, Plan, Step, StepName

# Holds the locks of these targets' containers from now on, and no others. Returns those that it could get unchanged.
Hold = Callable[[Sequence[Target]], Sequence[Target]]


@value
class TargetOutcome:
    """What became of one target."""

    target: Target
    failures: Failures
    spared: str = ""  # Why it was left alone, or not finished.
    steps: tuple[Step, ...] = ()  # Of a dry run: those that it is the first target of.
    busy: bool = False  # It was spared only because another call is working on it.
    has_acted: bool = False  # Some step was performed for it.


def busy_outcome(target: Target) -> TargetOutcome:
    """The outcome of a target that is spared because another call is working on its container."""
    return TargetOutcome(target, Failures(), "a call is working on it", busy=True)


def _keep_all_locks(targets: Sequence[Target]) -> Sequence[Target]:
    """The `Hold` of a caller that keeps every target's lock throughout. It returns all the targets."""
    return targets


def tear_down(
    context: Context, targets: Sequence[Target], hold: Hold = _keep_all_locks, *, dry_run: bool = False
) -> list[TargetOutcome]:
    """Tear down the targets, going on past any failure, and return the outcome of each in their order.

    The caller holds the containers' locks, and may give `hold` to have them narrowed while a delegate runs. A dry run
    only plans.
    """
    teardown = _Teardown(context, targets, hold, dry_run=dry_run)
    while pending := [target for target in targets if target not in teardown.outcomes]:
        teardown.run_round(pending)
    return [teardown.outcome_of(target) for target in targets]


class _Teardown:
    """One call of `tear_down`: what each target has attempted so far, and the outcomes of those that are done."""

    def __init__(self, context: Context, targets: Sequence[Target], hold: Hold, *, dry_run: bool) -> None:
        self._context = context
        self._hold = hold
        self._dry_run = dry_run
        self._histories: dict[Target, dict[StepName, list[Attempt]]] = {target: {} for target in targets}
        self._broken: dict[str, CniError] = {}  # The firewall programs that have failed to list, by name.
        self.outcomes: dict[Target, TargetOutcome] = {}
        # These three are of the current round.
        self._namespaces: Mapping[Target, Opener] = {}
        self._holders: Mapping[str, Holders] = {}
        self._disturbed: set[Target] = set()  # The targets for which its plan no longer holds.

    def outcome_of(self, target: Target) -> TargetOutcome:
        """What became of a target that needs no further round."""
        return replace(self.outcomes[target], has_acted=bool(self._histories[target]))

    def run_round(self, pending: Sequence[Target]) -> None:
        """Observe, plan and execute once, and give an outcome to each target that needs no further round."""
        targets = self._lock(pending)
        with ExitStack() as address_locks:
            observer = Observer(self._context)
            whole = any(map(self._was_refused, targets))
            try:
                observed, node = observer.observe(targets, address_locks, whole=whole, broken=self._broken)
            except (CniError, OSError) as error:
                self.outcomes |= {target: TargetOutcome(target, Failures([as_cni_error(error)])) for target in targets}
                return
            self._broken = node.listing.errors
            self._namespaces = observer.namespaces
            self._holders = node.holders
            self._disturbed = set()

            planned = plan(observed, node, self._histories)

            early_steps, late_steps = _split_at_first_call(() if self._dry_run else planned.steps)
            for step in early_steps:
                self._run_step(step)
        for target, steps in late_steps.items():
            self._call_delegates(target, steps, node)
        self._record_outcomes(planned)

    def _was_refused(self, target: Target) -> bool:
        """Whether the kernel has refused a change of rules for this target in an earlier round of the teardown."""
        history = self._histories[target]
        return any(isinstance(attempt.error, RefusedError) for attempts in history.values() for attempt in attempts)

    def _lock(self, targets: Sequence[Target]) -> Sequence[Target]:
        """Hold these targets' locks and no others. Returns those that it got, and settles the others as busy."""
        held = self._hold(targets)
        self.outcomes |= {target: busy_outcome(target) for target in set(targets).difference(held)}
        return held

    def _record_outcomes(self, planned: Plan) -> None:
        """Give an outcome to each target whose plan has run to its end, and log its notes."""
        shown: dict[Target, list[Step]] = {target_plan.target: [] for target_plan in planned.target_plans}
        if self._dry_run:
            for step in planned.steps:
                shown[step.targets[0]].append(step)
        for target_plan in planned.target_plans:
            target = target_plan.target
            needs_another_round = not self._dry_run and (target in self._disturbed or target_plan.unfinished)
            if target in self.outcomes or needs_another_round:
                continue
            self.outcomes[target] = TargetOutcome(
                target, target_plan.failures, target_plan.spared, tuple(shown[target])
            )
            for note in target_plan.notes:
                self._context.log.warning(f"{target}: {note}" if len(self._histories) > 1 else note)

    def _call_delegates(self, target: Target, steps: Sequence[Step], node: Node) -> None:
        """Run one target's steps from its first delegate on, under its container's lock alone."""
        if target in self._disturbed:
            return
        if target.only_rules:
            spared = "its rules are gone, and its delegates are left for cleanup"
            self.outcomes[target] = TargetOutcome(target, Failures(), spared)
        elif self._lock([target]):
            for step in steps:
                self._run_step(step, observed_earlier=node)

    def _run_step(self, step: Step, observed_earlier: Node | None = None) -> None:
        """Perform a step and add it to its targets' histories, or skip it if its plan no longer holds.

        `observed_earlier` is what the plan rests on, if the addresses' locks have been released since.
        """
        if not self._disturbed.isdisjoint(step.targets):
            self._disturbed.update(step.targets)
            return
        try:
            errors = self._perform_if_current(step, observed_earlier)
        except CallUnderWayError as call:
            called = (target for target in step.targets if target.attachment.container_id in call.container_ids)
            self.outcomes |= {target: busy_outcome(target) for target in called}
            errors = None
        except Exception as error:
            failure = as_cni_error(error)
            self._context.log.trace(failure)  # Now, as the next plan may find another way.
            failure.trace = ""
            errors = dict.fromkeys(step.targets, failure)
        if errors is None:
            self._disturbed.update(step.targets)
            return
        for target in step.targets:
            self._histories[target].setdefault(step.name, []).append(Attempt(step.action, errors.get(target)))
        self._disturbed.update(target for target in step.targets if target in errors)
        if not errors and self._context.log.shows("info"):
            for line in str(step.action).split("\n"):
                self._context.log.info(line)

    def _perform_if_current(self, step: Step, observed_earlier: Node | None) -> Mapping[Target, CniError] | None:
        """Perform a step and return its errors by target.

        If its address has a new holder or its netns has gone, don't perform it, and return None.
        """
        context = self._context
        action = step.action
        target = step.targets[0]
        with ExitStack() as locks:
            if observed_earlier and step.by_address and isinstance(action, Call):
                locks.enter_context(context.locks.named(action.chain.ips))
                if _has_new_holder(context, target, action.chain.ips, observed_earlier):
                    return None
            netns = None
            if needs_netns(action):
                netns = self._namespaces[target]()
                if not netns:
                    return None
            return _perform(context, step, netns, partial(_last_look, context, step.targets, self._holders))


def _split_at_first_call(steps: Sequence[Step]) -> tuple[list[Step], dict[Target, list[Step]]]:
    """The steps that wait for no delegate, and by target those from its first delegate on, which are its alone."""
    early: list[Step] = []
    late: dict[Target, list[Step]] = {}
    for step in steps:
        if isinstance(step.action, Call) or step.targets[0] in late:
            late.setdefault(step.targets[0], []).append(step)
        else:
            early.append(step)
    return early, late


def _has_new_holder(context: Context, target: Target, ips: frozenset[str], before: Node) -> bool:
    """Whether another ADD has claimed one of these addresses since `before` was observed."""
    for ip in ips:
        seen = {(record.attachment, record.created) for record in before.holders_of(ip).claimants}
        for claimant in context.store.claimants(ip, but=target.attachment):
            if isinstance(claimant, Record) and (claimant.attachment, claimant.created) not in seen:
                return True
    return False


def _last_look(context: Context, targets: Sequence[Target], holders: Mapping[str, Holders]) -> None:
    """Raise CallUnderWayError if the runtime has begun a call that concerns a target which has no record."""
    if any(target.leak for target in targets):
        from .bare_calls import with_calls, with_new_leases  # A runtime's own call has no such target.

        if called := with_new_leases(targets, holders) | with_calls(context, targets):
            raise CallUnderWayError({target.attachment.container_id for target in called})


def _perform(
    context: Context, step: Step, netns: Netns | None, last_look: Callable[[], None]
) -> Mapping[Target, CniError]:
    """Do what a step's action says. Returns the errors that concern only some of its targets, and raises any other.

    `netns` is given if the step acts in it. `last_look` is called just before rules are changed, and may raise.
    """
    target = step.targets[0]
    action = step.action
    match action:
        case Save():
            context.store.save(action.record, lasting=action.record.state == ATTACHED)
        case DeleteLinks():
            delete_links(netns or context.host, action.indexes)
        case PutNamesBack() | MoveToHost() | RenameReturned():
            _return_device(context.host, action, netns)
        case Restore():
            context.firewalls.named(action.tool).apply(list(action.changes), last_look)
        case DropChains():
            last_look()
            return _drop_chains(context.firewalls.named(action.tool), action)
        case Commit():
            context.nft.apply(action.commands, last_look)
        case ForgetFlows():
            forget_mapped_udp(context.host, action.ips)
        case Withdraw():
            context.store.withdraw(target.attachment, action.claims)
        case Call():
            _call_del(context, target, action, netns)
        case Remove() | RemoveLeases() | RemoveHostLinks():
            return _remove(context, action)
        case Forget():
            _forget(context, target)
    return {}


def _call_del(context: Context, target: Target, action: Call, netns: Netns | None) -> None:
    """Run the DEL of a delegate, or of its IPAM plugin. With no `netns` it gets an empty CNI_NETNS."""
    if action.ipam:
        context.delegates(target.record).release_lease(action.delegate, action.chain)
        return
    path = netns.usable_path if netns else ""
    delegates = context.delegates(target.record, by_deadline=not action.delegate.is_stock)
    delegates.call("DEL", action.delegate, action.chain, path)


def _return_device(host: Netns, action: PutNamesBack | MoveToHost | RenameReturned, netns: Netns | None) -> None:
    """Rename or move a device that the host lent to a container, as the action says."""
    from ..host import lent  # Few networks use host-device.

    if isinstance(action, RenameReturned):
        lent.rename_returned(host, action.device.name, action.identity, physical=action.device.physical)
        return
    assert netns
    if isinstance(action, PutNamesBack):
        lent.put_names_back(netns, action.index, action.ifname, action.own_name)
    else:
        lent.move_to_host(netns, action.index, host, action.own_name)


def _forget(context: Context, target: Target) -> None:
    """Remove a target's record and its claims to reservations, and note which MAC had its addresses.

    The addresses of a record from an earlier boot are noted for its next ADD, unless the runtime has deleted it.
    """
    record = target.record
    if record:
        note_last_holder(record)
    if record and target.cause != Cause.DEL and record.origin.boot_id != boot_id():
        context.store.note_former(record)
    if record and record.reservations:
        with context.locks.named(record.reservations):
            context.store.withdraw(target.attachment, record.reservations)
    context.store.remove(target.attachment)


def _drop_chains(tool: Iptables, action: DropChains) -> dict[Target, CniError]:
    """Delete empty chains one at a time. Returns an error for each target whose chain something still jumps to."""
    errors: dict[Target, CniError] = {}
    by_table: dict[str, list[str]] = {}
    for table, chain in action.chains:
        by_table.setdefault(table, []).append(chain)
    for table, chains in by_table.items():
        for chain in tool.drop_singly(table, chains):
            why = f"{tool.name}: left {chain}, empty: a rule that isn't ours jumps to it"
            errors[action.chains[table, chain]] = CniError(IO_FAILURE, why)
    return errors


def _remove(context: Context, action: Remove | RemoveLeases | RemoveHostLinks) -> dict[Target, CniError]:
    """Remove objects that aren't rules. A failure is raised, but those of host links are returned, by target."""
    if isinstance(action, RemoveHostLinks):
        return _remove_host_links(context, action.targets)
    if isinstance(action, RemoveLeases):
        leases.remove_unchanged(action.leases, context.timeout)
    elif isinstance(action.removal.item, HostDevice):
        delete_links(context.host, [action.removal.item.index])
    else:
        with suppress(FileNotFoundError):
            os.unlink(action.removal.item.path)
    return {}


def _remove_host_links(context: Context, targets: Sequence[Target]) -> dict[Target, CniError]:
    """Remove the rules and routing of the targets' host links. Returns the errors of those that failed."""
    from ..hostlink.removal import remove_remains  # Most attachments have no host link.

    links = {target.attachment: target.record.link if target.record else None for target in targets}
    failures = remove_remains(context, links)
    return {target: failures[target.attachment].merged() for target in targets if failures[target.attachment]}
