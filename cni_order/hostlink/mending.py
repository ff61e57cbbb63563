"""Live links against their records, for CHECK and the commands. Each function takes many links at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from ..context import Context
from ..host.rtnetlink import Rtnetlink
from ..records.identity import Live
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import CniError, Failures
from ..spec.parameters import Attachment
from ..spec.value import comparable, replace
from . import LOCK, backends, policy, remove_remains
from .flows import forget_astray
from .groups import Groups
from .names import PREFIX
from .plan import End, numbered, primary_addresses, with_host
from .wire import Flaw, View, Wire, routing_rule_flaws

Stage = Callable[[Wire, End, View], Iterator[Flaw]]
_STAGES: tuple[Stage, ...] = (Wire.pair, Wire.devices, Wire.paths)


@comparable
class Difference:
    """Something that is not as it should be. `attachment` is None for what links share."""

    attachment: Attachment | None
    text: str
    restorable: bool = True  # If not, it takes a restart of the container.


def planner(context: Context) -> Callable[[Record], LinkPlan]:
    """Gives a record's plan as this release would make it, for the addresses that the host has now."""
    backend = cache(partial(backends.choose, context, None))
    of_host = cache(lambda fixed: [address for _, address in Rtnetlink(context.host).addresses(but=fixed)])

    def plan(record: Record) -> LinkPlan:
        assert record.link and record.result
        made = record.link if record.link.backend else replace(record.link, backend=backend(), converted=True)
        with suppress(CniError):  # A host with too many addresses for the guard keeps those that it had.
            primary = primary_addresses(record.result, record.primary)
            return numbered(with_host(made, primary, of_host(made.fixed)), record.link)
        return numbered(made, record.link)

    return plan


def _wires(context: Context, live: Live) -> dict[Wire, LinkPlan]:
    """Each link as it should be now, with the plan that its record has."""
    plan = planner(context)
    plans = {record.attachment: plan(record) for record, _ in live if record.link}
    groups = Groups(context, plans)
    return {
        Wire(context.host, replace(record, link=groups.settled(plans[record.attachment])), opener): record.link
        for record, opener in live
        if record.link
    }


def sync_rules(context: Context, host: View, wires: Sequence[Wire], *, write: bool) -> list[str]:
    """The host's routing and firewall rules for these links. Write them only under LOCK."""
    policies = {wire.outer.group: wire.plan for wire in wires}
    wanted = [rule for plan in policies.values() for rule in policy.routing_rules(plan)]
    flaws = list(routing_rule_flaws(host.netlink, wanted, "host"))
    for flaw in flaws if write else ():
        flaw.mend()
    found = [flaw.text for flaw in flaws]
    for name in backends.NAMES:
        if some := {number: plan for number, plan in policies.items() if plan.backend == name}:
            addresses = {
                address: wire.outer.group
                for wire in wires
                for address in wire.plan.container
                if wire.outer.group in some and not (wire.rival(address, host) or "").startswith(PREFIX)
            }
            found += backends.named(name).sync(context, some, addresses, write)
    if any(plan.clients or plan.keeps_client for plan in policies.values()):
        from .backends import released

        found += released.exempt_newer_links(context, write)
    return found


def sync_container(context: Context, wire: Wire, *, write: bool) -> list[str]:
    assert wire.plan.backend
    if not (netns := wire.open_netns()):
        return []
    found = backends.named(wire.plan.backend).sync_container(context, netns, wire.plan, write)
    return [f"in the container, {text}" for text in found]


def _unmendable(wire: Wire, failures: Failures) -> list[Difference]:
    """One link's trouble must not stop the work on the others."""
    texts = dict.fromkeys(error.msg.removeprefix("hostLink: ") for error in failures)
    return [Difference(wire.record.attachment, text, restorable=False) for text in texts]


def _of_link(context: Context, host: View, wire: Wire) -> list[Difference]:
    attachment, found, failures = wire.record.attachment, list[Difference](), Failures()
    with failures:
        for side in wire.sides(host):
            flaws = (flaw for stage in _STAGES for flaw in stage(wire, *side))
            found += (Difference(attachment, flaw.text, bool(flaw.remedy)) for flaw in flaws)
        if wire.plan.keeps_client:
            found += (Difference(attachment, text) for text in sync_container(context, wire, write=False))
    return found + _unmendable(wire, failures)


def _of_links(context: Context, host: View, wires: dict[Wire, LinkPlan]) -> dict[Wire, list[Difference]]:
    """Those that differ. Where a link's plan has changed, that is said in place of all that follows from it."""
    from .backends import released

    unconverted = released.marked(context) if any(wire.plan.converted for wire in wires) else set()
    found: dict[Wire, list[Difference]] = {}
    for wire, old in wires.items():
        attachment, own = wire.record.attachment, _of_link(context, host, wire)
        if attachment in unconverted or (own and wire.plan is not old):
            own = [Difference(attachment, _change(old, wire.plan)), *(one for one in own if not one.restorable)]
        found |= {wire: own} if own else {}
    return found


def _change(old: LinkPlan, new: LinkPlan) -> str:
    if not old.backend or old is new:
        return "its link, which release 0.1 made"
    if set(old.host) != set(new.host):
        return f"its routes to the host's own addresses, which are now {', '.join(a.ip for a in new.host) or 'none'}"
    return "its link, which release 0.2 made" if not old.group else "its link's number, which another policy has"


def differences(context: Context, live: Live) -> list[Difference]:
    """Changes nothing, and needs no lock."""
    wires, host = _wires(context, live), View(context.host)
    shared = [Difference(None, text) for text in sync_rules(context, host, list(wires), write=False)]
    return shared + [one for own in _of_links(context, host, wires).values() for one in own]


def _mend(stage: Stage, wire: Wire, host: View, failures: Failures) -> None:
    """As much as can be done. But an end that lacks its guard must not go on to be set up."""
    with failures:
        for side in wire.sides(host):
            for flaw in stage(wire, *side):
                before = len(failures)
                with failures:
                    flaw.mend()
                if stage is Wire.devices and len(failures) > before:
                    break


def restore(context: Context, live: Live) -> list[Difference]:
    """Returns what differed: all that is `restorable` has been restored. Hold the containers' locks."""
    with context.locks.node_wide(LOCK):
        wires = _wires(context, live)
        for wire in (wire for wire, old in wires.items() if wire.plan is not old):
            with suppress(CniError):  # On a disk that can't be written, the next look comes to the same plan.
                context.store.save(wire.record)
        shared = [Difference(None, text) for text in sync_rules(context, View(context.host), list(wires), write=True)]
        found = _of_links(context, View(context.host), wires)
        failures = {wire: Failures() for wire in found}
        for stage in _STAGES:
            host = View(context.host)
            for wire in found:
                _mend(stage, wire, host, failures[wire])
    for wire in found:
        with failures[wire]:
            sync_container(context, wire, write=True)
    forget_astray(context.host, [(old, wire.record) for wire, old in wires.items() if shared or wire in found])
    _remove_replaced(context, failures)
    return shared + [one for wire, own in found.items() for one in _unmendable(wire, failures[wire]) or own]


def _remove_replaced(context: Context, failures: dict[Wire, Failures]) -> None:
    """What these links used before. The rules of release 0.1 go only once the link is in its group."""
    netlink = Rtnetlink(context.host)
    moved = [wire for wire in failures if (link := netlink.link(wire.outer.name)) and link.group == wire.outer.group]
    left = remove_remains(context, {wire.record.attachment: replace(wire.plan, keeps_client=False) for wire in moved})
    for wire in moved:
        failures[wire] += left[wire.record.attachment]
