"""Doing what the plan says. Where a step fails, its targets are observed and planned again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

from ..context import Context
from ..firewall.programs import Iptables
from ..host.conntrack import forget_mapped_udp
from ..host.netns import Netns, boot_id, uptime
from ..host.rtnetlink import delete_links
from ..objects.kind import HOST_LINK, Kind, kinds
from ..records.identity import Opener
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.errors import IO_FAILURE, CallUnderWayError, CniError, Failures, RefusedError, as_cni_error
from ..spec.value import replace, value
from .actions import (
    Attempt,
    Call,
    Commit,
    DeleteLinks,
    DropChains,
    Forget,
    ForgetFlows,
    History,
    MoveToHost,
    PutNamesBack,
    Remove,
    RenameReturned,
    Restore,
    Save,
    Step,
    Withdraw,
    needs_netns,
)
from .facts import Cause, Holders, Node, Source, Target
from .observe import Observer
from .plan import plan

# Holds the locks of these targets' containers from now on, and no others. Returns those that it could get unchanged.
Hold = Callable[[Sequence[Target]], Sequence[Target]]
# A batch's rules are removed together, under all of its locks. The kernel's list of locks gets slow as it grows.
_RECORDS_AT_ONCE, _MARKS_AT_ONCE = 100, 2000


@value
class Outcome:
    target: Target
    failures: Failures
    spared: str = ""  # Why it was left alone, or not finished.
    steps: tuple[Step, ...] = ()  # Of a dry run: those that it is the first target of.
    busy: bool = False  # It was spared only because another call is working on it.


def _busy(target: Target) -> Outcome:
    return Outcome(target, Failures(), "a call is working on it", busy=True)


def tear_down(
    context: Context, targets: Sequence[Target], hold: Hold = list, *, dry_run: bool = False
) -> list[Outcome]:
    """Go on past any failure. The caller holds the containers' locks."""
    teardown = _Teardown(context, targets, hold)
    while pending := [target for target in targets if target not in teardown.outcomes]:
        teardown.round(pending, dry_run)
    return [teardown.outcomes[target] for target in targets]


class _Teardown:
    """A delegate may hang. So all else is done first, for all targets, and each is called under its own locks alone."""

    def __init__(self, context: Context, targets: Sequence[Target], hold: Hold) -> None:
        self._context = context
        self._hold = hold
        self._histories: dict[Target, History] = {target: {} for target in targets}
        self._broken: dict[str, CniError] = {}
        self._namespaces: Mapping[Target, Opener] = {}
        self._holders: Mapping[str, Holders] = {}
        self._disturbed: set[Target] = set()  # Those for which this round's plan no longer holds.
        self.outcomes: dict[Target, Outcome] = {}

    def round(self, pending: Sequence[Target], dry_run: bool) -> None:
        held = self._held(pending)
        attempts = (attempt for target in held for some in self._histories[target].values() for attempt in some)
        whole = any(isinstance(attempt.error, RefusedError) for attempt in attempts)
        with ExitStack() as address_locks:
            observer = Observer(self._context)
            try:
                observed, node = observer.observe(held, address_locks, whole=whole, broken=self._broken)
            except (CniError, OSError) as error:
                self.outcomes |= {target: Outcome(target, Failures([as_cni_error(error)])) for target in held}
                return
            self._broken, self._namespaces, self._disturbed = node.listings.errors, observer.namespaces, set()
            self._holders = node.holders
            planned = plan(observed, node, self._histories)
            first, own = _from_first_call(planned.steps)
            for step in () if dry_run else first:
                self._do(step)
        for target, steps in () if dry_run else own.items():
            self._call_delegates(target, steps, node)
        shown: dict[Target, list[Step]] = {target: [] for target in held}
        for step in planned.steps if dry_run else ():
            shown[step.targets[0]].append(step)
        for target_plan in (
            target_plan for target_plan in planned.target_plans if target_plan.target not in self.outcomes
        ):
            target = target_plan.target
            if dry_run or not (target in self._disturbed or target_plan.unfinished):
                self.outcomes[target] = Outcome(
                    target, target_plan.failures, target_plan.verdict.spared, tuple(shown[target])
                )
                for note in target_plan.notes:
                    self._context.log.warning(f"{target}: {note}" if len(self._histories) > 1 else note)

    def _held(self, targets: Sequence[Target]) -> Sequence[Target]:
        held = self._hold(targets)
        self.outcomes |= {target: _busy(target) for target in set(targets).difference(held)}
        return held

    def _call_delegates(self, target: Target, steps: Sequence[Step], node: Node) -> None:
        if target in self._disturbed:
            return
        if target.only_rules:
            self.outcomes[target] = Outcome(
                target, Failures(), "its rules are gone, and its delegates are left for cleanup"
            )
        elif self._held([target]):
            for step in steps:
                self._do(step, node)

    def _do(self, step: Step, unlocked: Node | None = None) -> None:
        """`unlocked` is what was observed, if the addresses' locks have been released since."""
        context, action = self._context, step.action
        if not self._disturbed.isdisjoint(step.targets):
            self._disturbed.update(step.targets)
            return
        try:
            with ExitStack() as locks:
                stale = False
                if unlocked and step.by_address and isinstance(action, Call):
                    locks.enter_context(context.locks.named(action.chain.ips))
                    stale = _has_new_holder(context, step.targets[0], action.chain.ips, unlocked)
                inside = needs_netns(action)
                netns = self._namespaces[step.targets[0]]() if inside else None
                if stale or (inside and not netns):
                    self._disturbed.update(step.targets)
                    return
                errors = _perform(context, step, netns, partial(_last_look, context, step.targets, self._holders))
        except CallUnderWayError as call:
            called = (target for target in step.targets if target.attachment.container_id in call.container_ids)
            self.outcomes |= {target: _busy(target) for target in called}
            self._disturbed.update(step.targets)
            return
        except Exception as error:
            errors = dict.fromkeys(step.targets, failure := as_cni_error(error))
            context.log.trace(failure)  # Now, as the next plan may find another way.
            failure.trace = ""
        for target in step.targets:
            self._histories[target].setdefault(step.name, []).append(Attempt(action, errors.get(target)))
        self._disturbed.update(target for target in step.targets if target in errors)
        if not errors and context.log.shows("info"):
            for line in str(action).split("\n"):
                context.log.info(line)


def _from_first_call(steps: Sequence[Step]) -> tuple[list[Step], dict[Target, list[Step]]]:
    """The steps that wait for no delegate, and each target's others. Those are all its own."""
    first: list[Step] = []
    own: dict[Target, list[Step]] = {}
    for step in steps:
        if isinstance(step.action, Call) or step.targets[0] in own:
            own.setdefault(step.targets[0], []).append(step)
        else:
            first.append(step)
    return first, own


def _has_new_holder(context: Context, target: Target, ips: frozenset[str], before: Node) -> bool:
    return any(
        isinstance(found, Record)
        and all((one.attachment, one.created) != (found.attachment, found.created) for one in before.of(ip).claimants)
        for ip in ips
        for found in context.store.claimants(ip, but=target.attachment)
    )


def _last_look(context: Context, targets: Sequence[Target], holders: Mapping[str, Holders]) -> None:
    """Raise CallUnderWayError if the runtime has begun a call that concerns a target which has no record."""
    if any(target.leak for target in targets):
        from .bare_calls import with_calls, with_new_leases  # A runtime's own call has no such target.

        if called := with_new_leases(targets, holders) | with_calls(context, targets):
            raise CallUnderWayError({target.attachment.container_id for target in called})


def _perform(
    context: Context, step: Step, netns: Netns | None, last_look: Callable[[], None]
) -> Mapping[object, CniError]:
    """`netns` is given if the step acts in it. Returns the errors that concern only some of its targets."""
    target, action = step.targets[0], step.action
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
            _call(context, target, action, netns)
        case Remove():
            errors = _kind(action.kind).remove(context, action.removals)
            return {action.removals[removal]: error for removal, error in errors.items()}
        case Forget():
            _forget(context, target)
    return {}


def _call(context: Context, target: Target, action: Call, netns: Netns | None) -> None:
    if action.ipam:
        context.delegates(target.record).release_lease(action.delegate, action.chain)
        return
    path = "" if not netns else netns.path if netns.still_at_path else netns.held_path
    delegates = context.delegates(target.record, by_deadline=not action.delegate.is_stock)
    delegates.call("DEL", action.delegate, action.chain, path)


def _return_device(host: Netns, action: PutNamesBack | MoveToHost | RenameReturned, netns: Netns | None) -> None:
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
    if target.record and target.cause != Cause.DEL and target.record.origin.boot_id != boot_id():
        context.store.note_former(target.record)
    if names := target.record and target.record.reservations:
        with context.locks.named(names):
            context.store.withdraw(target.attachment, names)
    context.store.remove(target.attachment)


def _drop_chains(tool: Iptables, action: DropChains) -> dict[object, CniError]:
    errors: dict[object, CniError] = {}
    for table in dict(action.chains.keys()):
        for chain in tool.drop_singly(table, [name for one, name in action.chains if one == table]):
            why = f"{tool.name}: left {chain}, empty: a rule that isn't ours jumps to it"
            errors[action.chains[table, chain]] = CniError(IO_FAILURE, why)
    return errors


def _kind(name: str) -> Kind:
    if name != HOST_LINK:
        return kinds()[name]
    from ..hostlink.kind import KIND  # Most attachments have no host link.

    return KIND


def collect(context: Context, targets: Sequence[Target], *, dry_run: bool = False, held: str = "") -> Iterator[Outcome]:
    """A target that has gone meanwhile has no outcome. `held` is a container whose lock the caller has."""
    recorded, marked = ([t for t in targets if (t.source == Source.MARKS) == by_marks] for by_marks in (False, True))
    for group, size in ((recorded, _RECORDS_AT_ONCE), (marked, _MARKS_AT_ONCE)):
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            with context.locks.without_writing() if dry_run else nullcontext(), ExitStack() as stack:
                locks = _BatchLocks(context, stack, held)
                idle = locks.take(_without_bare_calls(context, batch))
                current = list(filter(None, (_as_it_is_now(context, one) for one in idle)))
                outcomes = tear_down(context, current, locks.hold, dry_run=dry_run)
            yield from (one for one in outcomes if not one.busy or _as_it_is_now(context, one.target))
            yield from (_busy(one) for one in batch if one not in idle)


def _without_bare_calls(context: Context, targets: Sequence[Target]) -> Sequence[Target]:
    """The targets, except those for which an unwrapped plugin is running. Such a one takes no lock of ours."""
    if not any(target.leak for target in targets):
        return targets
    from .bare_calls import with_calls  # A runtime's own call has no such target.

    called = with_calls(context, targets)
    return [target for target in targets if target not in called]


class _BatchLocks:
    def __init__(self, context: Context, stack: ExitStack, held: str) -> None:
        self._context = context
        self._stack = stack
        self._held = held
        self._ids: set[str] = set()
        self._began = uptime()
        self._whole = True  # No lock has been given up yet.

    def take(self, targets: Sequence[Target]) -> dict[Target, None]:
        """Give up what is held, lock those of these that are idle, and say which."""
        self._stack.close()
        wanted = {target.attachment.container_id for target in targets} - {self._held}
        self._ids = self._stack.enter_context(self._context.locks.idle_containers(wanted)) | {self._held}
        return dict.fromkeys(target for target in targets if target.attachment.container_id in self._ids)

    def hold(self, targets: Sequence[Target]) -> Sequence[Target]:
        if self._whole and self._ids == {self._held, *(target.attachment.container_id for target in targets)}:
            return targets
        self._whole = False
        return [one for one in self.take(targets) if self._is_unchanged(one)]

    def _is_unchanged(self, target: Target) -> bool:
        """Between two of our turns its container may have been added again, on this network or another."""
        now, own = _as_it_is_now(self._context, target), target.record
        if not now or (now.source == Source.RECORD and now.record and own and now.record.created != own.created):
            return False
        siblings = self._context.store.of_container(target.attachment.container_id, but=target.attachment)
        of_this_boot = (other for other in siblings if isinstance(other, Record) and other.origin.boot_id == boot_id())
        return all((other.created_uptime or 0) < self._began for other in of_this_boot)


def _as_it_is_now(context: Context, target: Target) -> Target | None:
    if target.leak:
        return target
    found = context.store.load(target.attachment)
    if target.source == Source.RECORD:
        return replace(target, record=found) if isinstance(found, Record) else None
    if target.source == Source.DAMAGED:
        return target if isinstance(found, UnusableRecordError) and found.damaged else None
    return None if isinstance(found, Record) and found.link else target


def remove_unfinished_writes(context: Context) -> None:
    """What a call leaves if it is killed before its first record is in place."""
    if unfinished := context.store.unfinished():
        with context.locks.idle_containers(unfinished) as locked:
            for container_id in locked:
                context.store.tidy(container_id)
