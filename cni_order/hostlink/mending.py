"""Comparing host links with their records, and putting right what differs. CHECK and `repair` come here.

A link is compared with its plan as that would be made now, which may not be the recorded one: the host's addresses
change, and another policy may have taken its number. An outdated link is never mended, but deleted and made anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

from ..config.hostlink import NEEDS_NFT, NFTABLES
from ..context import Context
from ..host.rtnetlink import delete_links
from ..live.outcome import Obstacle, Outcome, noting_failure, outcome_for
from ..objects.wanted import DETOUR, NEW_PLAN, Wanted
from ..records.identity import Live, Opener
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import CniError, Failures, LinkError, charged_to
from ..spec.value import replace
from . import outdated
from .creation import host_addresses, mend_detours, sync_container_rules, sync_host_rules
from .flows import forget_stale_flows
from .groups import LOCK, Groups
from .plan import End, numbered, primary_addresses, with_host
from .removal import prune
from .wire import Defect, VethPair, View, put_right

Stage = Callable[[VethPair, End, View], Iterator[Defect]]
_STAGES: tuple[Stage, ...] = (VethPair.pair_defects, VethPair.device_defects, VethPair.routing_defects)
_OUTDATED = "its host link, which an earlier release made and which must be made anew"


def differences(context: Context, live: Live) -> Iterator[Outcome]:
    """How the host links of these attachments differ from their plans, starting with the rules that they share.

    Where a plan itself has changed, that is said in place of all that follows from it.
    """
    live, stuck = _split_off_stuck(context, live)
    recorded_plans = _wires(context, live)
    host = View(context.host)
    current = [wire for wire, recorded in recorded_plans.items() if not recorded.is_outdated]
    yield from map(outcome_for, sync_host_rules(context, host, current, write=False))
    for wire, recorded in recorded_plans.items():
        if recorded.is_outdated:
            yield outcome_for(_OUTDATED, record=wire.record)
            continue
        of_link = _link_differences(context, host, wire)
        if of_link and wire.plan is not recorded:
            yield Outcome(Wanted(_describe_plan_change(recorded, wire.plan), record=wire.record, kind=NEW_PLAN))
            of_link = [difference for difference in of_link if difference.obstacle]
        yield from of_link
    yield from stuck


def restore(context: Context, live: Live, compared: list[Outcome]) -> list[Outcome]:
    """Put right the links that `compared` says differ, and the rules that all share. Hold the containers' locks.

    Returns the differences that were mended, and for a link that couldn't be mended, those that say why not.
    """
    differing = {difference.record.attachment for difference in compared if difference.record}
    live, unmended = _split_off_stuck(context, live)
    with context.locks.node_wide(LOCK):
        recorded_plans = _wires(context, live)
        _save_changed_plans(context, recorded_plans)
        shared = sync_host_rules(context, View(context.host), list(recorded_plans), write=True)
        failures: dict[VethPair, Failures] = {}  # It has an entry for each link that is to be mended.
        for wire, recorded in recorded_plans.items():
            if wire.record.attachment not in differing and wire.plan is recorded:
                continue
            try:
                if recorded.is_outdated:
                    _delete_outdated(context, wire, recorded)
            except CniError as error:
                unmended.append(_cannot_remake(wire.record, error.msg))
            else:
                failures[wire] = Failures()
        _mend_pairs(context, failures)
        if failures:
            with charged_to(failures.values()):
                prune(context, sweep=any(recorded_plans[wire].is_outdated for wire in failures), write=True)
    for wire in failures:
        with failures[wire]:
            sync_container_rules(context, wire, write=True)
        with noting_failure(unmended, _detours_of(wire)):
            mend_detours(wire)
    changed = [(recorded, wire.record) for wire, recorded in recorded_plans.items() if shared or wire in failures]
    forget_stale_flows(context.host, changed)
    for wire, errors in failures.items():
        unmended += _needing_restart(wire, errors)
    stuck = {difference.record.attachment for difference in unmended if difference.record}
    mended = [difference for difference in compared if difference.record and difference.record.attachment not in stuck]
    return [*map(outcome_for, shared), *mended, *unmended]


def planner(context: Context) -> Callable[[Record], LinkPlan]:
    """A function that gives a record's plan as this release would make it, for the addresses that the host has now."""
    cached_host_addresses = cache(lambda fixed: host_addresses(context, but=fixed))

    def present_plan(record: Record) -> LinkPlan:
        """The record's link as it should be now, on nftables and with the host's present addresses."""
        assert record.link and record.result
        plan = replace(record.link, backend=NFTABLES)
        with suppress(CniError):  # A host with too many addresses for the guard keeps those that it had.
            primary = primary_addresses(record.result, record.primary)
            return numbered(with_host(plan, primary, cached_host_addresses(plan.fixed)), record.link)
        return numbered(plan, record.link)

    return present_plan


def _wires(context: Context, live: Live) -> dict[VethPair, LinkPlan]:
    """Each attachment's link as it should be now, mapped to the plan that its record has."""
    present_plan = planner(context)
    plans = {record.attachment: present_plan(record) for record, _ in live if record.link}
    groups = Groups(context, plans)
    recorded_plans = {}
    for record, opener in live:
        if record.link:
            plan = groups.claim_number(plans[record.attachment])
            recorded_plans[VethPair(context.host, replace(record, link=plan), opener)] = record.link
    return recorded_plans


def _split_off_stuck(context: Context, live: Live) -> tuple[Live, list[Outcome]]:
    """The attachments whose link can be mended, and a difference for each outdated link that can't be made anew."""
    workable = []
    stuck = []
    for record, opener in live:
        if record.link and record.link.is_outdated and (reason := _reason_not_to_remake(context, opener)):
            stuck.append(_cannot_remake(record, reason))
        else:
            workable.append((record, opener))
    return workable, stuck


def _reason_not_to_remake(context: Context, opener: Opener) -> str | None:
    """Why an outdated link, whose netns `opener` opens, can't be made anew. None if it can."""
    if not context.runner.which("nft"):
        return NEEDS_NFT
    if not opener():
        return "its netns can't be seen from here"
    return None


def _cannot_remake(record: Record, reason: str) -> Outcome:
    """The report that a record's link is outdated and could not be made anew."""
    return outcome_for(_OUTDATED, record=record, obstacle=Obstacle.FAILED, detail=reason)


def _link_differences(context: Context, host: View, wire: VethPair) -> list[Outcome]:
    """How one link's ends, and the rules in its container, differ from its plan.

    An error is returned as a difference too, since one link's trouble must not stop the work on the others.
    """
    differing = []
    failures = Failures()
    with failures:
        for end, view in wire.sides(host):
            for stage in _STAGES:
                for defect in stage(wire, end, view):
                    obstacle = None if defect.remedy else Obstacle.RESTART
                    differing.append(outcome_for(defect.what, record=wire.record, obstacle=obstacle))
        if wire.plan.keeps_client:
            for text in sync_container_rules(context, wire, write=False):
                differing.append(outcome_for(text, record=wire.record))
    with noting_failure(differing, _detours_of(wire)):
        differing += [outcome_for(defect.what, record=wire.record) for defect in wire.detour_defects()]
    return differing + _needing_restart(wire, failures)


def _detours_of(wire: VethPair) -> Wanted:
    """A link's detours as one wanted thing, for reporting that they couldn't be compared or written."""
    return Wanted("the routes that keep its other interfaces off its host link", record=wire.record, kind=DETOUR)


def _needing_restart(wire: VethPair, failures: Failures) -> list[Outcome]:
    """The errors that a link has met, as outcomes that only a restart of its container puts right."""
    texts = dict.fromkeys(error.problem if isinstance(error, LinkError) else error.msg for error in failures)
    return [outcome_for(text, record=wire.record, obstacle=Obstacle.RESTART) for text in texts]


def _describe_plan_change(old: LinkPlan, new: LinkPlan) -> str:
    """Name, for a report, what has changed in a link's plan: the host's addresses, or else its policy's number."""
    if set(old.host) != set(new.host):
        addresses = ", ".join(address.ip for address in new.host) or "none"
        return f"its routes to the host's own addresses, which are now {addresses}"
    return "its link's number, which another policy has"


def _save_changed_plans(context: Context, recorded_plans: dict[VethPair, LinkPlan]) -> None:
    """Save the record of each link whose plan is no longer the recorded one, unless the link is outdated."""
    for wire, recorded in recorded_plans.items():
        if wire.plan is not recorded and not recorded.is_outdated:
            with suppress(CniError):  # On a disk that can't be written, the next look comes to the same plan.
                context.store.save(wire.record)


def _delete_outdated(context: Context, wire: VethPair, recorded: LinkPlan) -> None:
    """Delete an outdated link and record its new plan, from which it is then made like any that was deleted.

    The link goes first, so that after a kill in between the record still says what is left to do.
    """
    context.store.save(replace(wire.record, link=recorded))  # If the disk can't be written, it fails before any harm.
    if recorded.keeps_client and (netns := wire.open_netns()):
        outdated.clear_container(context, netns, recorded)
    if index := context.host.index(wire.outer.name):
        delete_links(context.host, [index])
    context.store.save(wire.record)


def _mend_pairs(context: Context, failures: dict[VethPair, Failures]) -> None:
    """Mend the veth pairs that are the keys of `failures`, one stage at a time, and note each one's errors there."""
    for stage in _STAGES:
        host = View(context.host)  # The stage before has changed what the host has.
        for wire, errors in failures.items():
            with errors:
                for end, view in wire.sides(host):
                    _mend_end(stage, wire, end, view, errors)


def _mend_end(stage: Stage, wire: VethPair, end: End, view: View, failures: Failures) -> None:
    """Put right as much as possible of what one stage finds at one end of a link, and note the errors in `failures`."""
    for defect in stage(wire, end, view):
        failures_before = len(failures)
        with failures:
            put_right(defect)
        if stage is VethPair.device_defects and len(failures) > failures_before:
            return  # An end that lacks its guard must not go on to be set up.
