"""Doing what the plan says. Where a step fails, its targets are observed and planned again."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from ..context import Context
from ..host.links import delete_links
from ..host.netns import Netns
from ..objects import leases
from ..records.model import ATTACHED
from ..spec.errors import IO_FAILURE, CniError, Failures, RefusedError, as_cni_error
from ..spec.value import value
from . import actions as do
from .actions import Attempt, History
from .agenda import Step
from .facts import Target
from .observe import Observer
from .plan import plan


@value
class Outcome:
    target: Target
    failures: Failures
    spared: str = ""  # Why it was left alone.
    steps: tuple[Step, ...] = ()  # Of a dry run: those that it is the first target of.


def tear_down(context: Context, targets: Sequence[Target], *, dry_run: bool = False) -> list[Outcome]:
    """Go on past any failure. The caller holds the containers' locks."""
    histories: dict[Target, History] = {target: {} for target in targets}
    outcomes: dict[Target, Outcome] = {}
    broken: dict[str, CniError] = {}
    while pending := [target for target in targets if target not in outcomes]:
        errors = (
            attempt.error for target in pending for attempts in histories[target].values() for attempt in attempts
        )
        whole = any(isinstance(error, RefusedError) for error in errors)
        with ExitStack() as address_locks:
            observer = Observer(context)
            try:
                observed, node = observer.observe(pending, address_locks, whole=whole, broken=broken)
            except (CniError, OSError) as error:
                outcomes |= {target: Outcome(target, Failures([as_cni_error(error)])) for target in pending}
                break
            broken, planned = node.listings.errors, plan(observed, node, histories)
            disturbed = (
                set() if dry_run else _execute(context, planned.steps, observer.namespaces, histories, address_locks)
            )
        steps: dict[Target, list[Step]] = {target: [] for target in pending}
        for step in planned.steps if dry_run else ():
            steps[step.targets[0]].append(step)
        for agenda in planned.agendas:
            target = agenda.target
            if dry_run or not (target in disturbed or agenda.unfinished):
                outcomes[target] = Outcome(target, agenda.failures, agenda.job.spared, tuple(steps[target]))
                for note in agenda.notes:
                    context.log.warning(f"{target}: {note}" if len(targets) > 1 else note)
    return [outcomes[target] for target in targets]


def _execute(
    context: Context,
    steps: Sequence[Step],
    namespaces: Mapping[Target, Netns],
    histories: dict[Target, History],
    address_locks: ExitStack,
) -> set[Target]:
    """Returns the targets for which the plan no longer holds."""
    disturbed: set[Target] = set()
    last_by_address = max((number for number, step in enumerate(steps) if step.by_address), default=-1)
    for number, step in enumerate(steps):
        if number > last_by_address:
            address_locks.close()
        if not disturbed.isdisjoint(step.targets):
            disturbed.update(step.targets)
            continue
        try:
            errors = _perform(context, step, namespaces.get(step.targets[0]))
        except Exception as error:
            errors = dict.fromkeys(step.targets, failure := as_cni_error(error))
            context.log.trace(failure)  # Now, as the next plan may find another way.
            failure.trace = ""
        for target in step.targets:
            histories[target].setdefault(step.name, []).append(Attempt(step.action, errors.get(target)))
        disturbed.update(target for target in step.targets if target in errors)
        if not errors and context.log.shows("info"):
            for line in str(step.action).split("\n"):
                context.log.info(line)
    return disturbed


def _perform(context: Context, step: Step, netns: Netns | None) -> Mapping[object, CniError]:  # noqa: C901 (a table)
    """Returns the errors that concern only some of its targets."""
    target, action = step.targets[0], step.action
    match action:
        case do.Save():
            context.store.save(action.record, lasting=action.record.state == ATTACHED)
        case do.DeleteLinks():
            assert netns or not action.inside
            delete_links(netns if netns and action.inside else context.host, action.indexes)
        case do.Unlink():
            from ..hostlink import remove_remains  # Most attachments have no host link.

            failed = remove_remains(context, action.links)
            return {one: failures.merged() for one in step.targets if (failures := failed[one.attachment])}
        case do.Restore():
            context.firewalls.named(action.tool).apply(list(action.changes))
        case do.DropChains():
            stuck = context.firewalls.named(action.tool).drop_singly("nat", list(action.chains))
            why = "{}: left {}, empty: a rule that isn't ours jumps to it"
            return {action.chains[chain]: CniError(IO_FAILURE, why.format(action.tool, chain)) for chain in stuck}
        case do.Commit():
            context.nft.apply(action.commands)
        case do.ForgetFlows():
            from ..host.conntrack import forget_mapped_udp  # Most attachments map no UDP port.

            forget_mapped_udp(context.host, action.ips)
        case do.Withdraw():
            context.store.withdraw(target.attachment, action.claims)
        case do.Call() if action.ipam:
            context.delegates(target.record).release_lease(action.delegate, action.chain)
        case do.Call():
            path = "" if not (netns and action.netns) else netns.path if netns.still_at_path else netns.held_path
            context.delegates(target.record).call("DEL", action.delegate, action.chain, path)
        case do.RemoveFile():
            with suppress(FileNotFoundError):
                os.unlink(action.path)
        case do.FreeLeases():
            leases.remove(action.folder, action.leases, context.timeout)
        case do.Forget():
            context.store.remove(target.attachment)
    return {}
