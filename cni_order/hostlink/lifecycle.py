"""A link's life: making it in ADD, comparing it with its record and mending it, and giving it new settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from ..config.hostlink import ANY_PORT, IPTABLES, KEYS, NEEDS_NFT, NFTABLES, PREFIX, HostLink
from ..config.settings import Primary
from ..context import Context
from ..host.conntrack import Flow, forget_flows, is_unanswered
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink, delete_links
from ..host.sockets import end_connection
from ..objects.kind import Difference, Obstacle
from ..ordering import Ordered, order
from ..records.identity import Live, Opener
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.addresses import MAIN_TABLE, Cidr
from ..spec.errors import CniError, Failures, LinkError, charged_to
from ..spec.results import Interface, Result
from ..spec.value import replace
from . import LOCK, accepts, barrier, nftables, outdated, policy, prune
from .groups import Groups
from .plan import End, make_plan, numbered, primary_addresses, refusal, with_host, with_settings
from .wire import VethPair, View, put_right, routing_rule_differences

Stage = Callable[[VethPair, End, View], Iterator[Difference]]
_STAGES: tuple[Stage, ...] = (VethPair.pair, VethPair.devices, VethPair.paths)
_OUTDATED = "its host link, which an earlier release made and which must be made anew"


def plan_link(context: Context, record: Record, wanted: HostLink, ordered: Ordered, netns: Netns) -> LinkPlan:
    name = ordered.primary[0] if ordered.primary else ""
    chains = [chain for chain in record.chains if chain.ifname == name]
    for chain in chains:
        if chain.obstacle_to_host_link:
            raise refusal(f"{chain.obstacle_to_host_link}; remove hostLink")
    made = make_plan(
        wanted,
        primary_addresses(ordered.full, name),
        netns.mtu(name) or 1500,
        maps_ports=any(chain.port_mappings for chain in chains),
        of_host=[address for _, address in Rtnetlink(context.host).addresses(but=wanted.fixed)],
    )
    return numbered(made)


def _joins_other_rules(context: Context, plan: LinkPlan) -> bool:
    """Whether its group has links, and not its rules: they are another policy's, or a reload has taken them."""
    members = Rtnetlink(context.host).links(PREFIX, plan.group)
    return bool(members) and not nftables.has_policy(context, plan)


def create(context: Context, record: Record, ordered: Ordered, netns: Netns) -> tuple[LinkPlan, Ordered]:
    """Rules first: the link is never up without them. Returns its final plan, and the result with both ends in it."""
    assert ordered.primary and record.link
    host = View(context.host, blank=True)
    if record.link.keeps_client:
        sync_container(context, VethPair(context.host, record, lambda: netns), write=True)
    with context.locks.node_wide(LOCK):
        groups = Groups(context) if _joins_other_rules(context, record.link) else None  # Seldom, as it reads records.
        if (settled := groups.settled(record.link) if groups else record.link) is not record.link:
            context.store.save(record := replace(record, link=settled), lasting=False)
        wire = VethPair(context.host, record, lambda: netns)
        wire.refuse_rivals(host)
        _sync_rules(context, host, [wire], write=True)
        wire.add_pair(host, netns)
        sides = list(wire.sides(host))
        for one in (one for stage in (wire.devices, wire.paths) for side in sides for one in stage(*side)):
            put_right(one)
    forget_stale_flows(context.host, [(settled, record)], groups.addresses if groups else {})
    ends = (
        Interface({"name": wire.inner.name, "mac": wire.inner.mac, "mtu": wire.plan.mtu, "sandbox": netns.path}),
        Interface({"name": wire.outer.name, "mac": wire.outer.mac, "mtu": wire.plan.mtu}),
    )
    interfaces = order([ordered.full, Result(ends)], Primary(ordered.primary[0]), "").full.interfaces
    return settled, replace(
        ordered,
        full=replace(ordered.full, interfaces=interfaces),
        primary_only=replace(ordered.primary_only, interfaces=interfaces),
    )


def _planner(context: Context) -> Callable[[Record], LinkPlan]:
    """Gives a record's plan as this release would make it, for the addresses that the host has now."""
    of_host = cache(lambda fixed: [address for _, address in Rtnetlink(context.host).addresses(but=fixed)])

    def plan(record: Record) -> LinkPlan:
        assert record.link and record.result
        made = replace(record.link, backend=NFTABLES)
        with suppress(CniError):  # A host with too many addresses for the guard keeps those that it had.
            primary = primary_addresses(record.result, record.primary)
            return numbered(with_host(made, primary, of_host(made.fixed)), record.link)
        return numbered(made, record.link)

    return plan


def _wires(context: Context, live: Live) -> dict[VethPair, LinkPlan]:
    """Each link as it should be now, with the plan that its record has."""
    plan = _planner(context)
    plans = {record.attachment: plan(record) for record, _ in live if record.link}
    groups = Groups(context, plans)
    return {
        VethPair(context.host, replace(record, link=groups.settled(plans[record.attachment])), opener): record.link
        for record, opener in live
        if record.link
    }


def _sync_rules(context: Context, host: View, wires: Sequence[VethPair], *, write: bool) -> list[str]:
    """The host's routing and firewall rules for these links. Write them only under LOCK."""
    if not wires:
        return []
    policies = {wire.outer.group: wire.plan for wire in wires}
    wanted = [rule for plan in policies.values() for rule in policy.routing_rules(plan)]
    lacking = list(routing_rule_differences(host.netlink, wanted, "host"))
    for one in lacking if write else ():
        put_right(one)
    found = [one.what for one in lacking]
    addresses = {
        address: wire.outer.group
        for wire in wires
        for address in wire.plan.container
        if not (wire.rival(address, host) or "").startswith(PREFIX)
    }
    versions = sorted({version for plan in policies.values() for version in policy.versions(plan)})
    found += barrier.sync(context.host, write)
    found += nftables.sync(context, policies, addresses, write)
    return found + accepts.sync(context, versions, write)


def sync_container(context: Context, wire: VethPair, *, write: bool) -> list[str]:
    if not (netns := wire.open_netns()):
        return []
    found = nftables.sync_container(context, netns, wire.plan, write)
    return [f"in the container, {text}" for text in found]


def _unmendable(wire: VethPair, failures: Failures) -> list[Difference]:
    """One link's trouble must not stop the work on the others."""
    texts = dict.fromkeys(error.problem if isinstance(error, LinkError) else error.msg for error in failures)
    return [Difference(text, record=wire.record, obstacle=Obstacle.RESTART) for text in texts]


def _of_link(context: Context, host: View, wire: VethPair) -> list[Difference]:
    found, failures = list[Difference](), Failures()
    with failures:
        for side in wire.sides(host):
            found += (replace(one, record=wire.record) for stage in _STAGES for one in stage(wire, *side))
        if wire.plan.keeps_client:
            found += (Difference(text, record=wire.record) for text in sync_container(context, wire, write=False))
    return found + _unmendable(wire, failures)


def _change(old: LinkPlan, new: LinkPlan) -> str:
    if set(old.host) != set(new.host):
        return f"its routes to the host's own addresses, which are now {', '.join(a.ip for a in new.host) or 'none'}"
    return "its link's number, which another policy has"


def _set_aside(context: Context, live: Live) -> tuple[Live, list[Difference]]:
    """The attachments whose link can be mended, and a difference for each outdated link that can't be made anew."""
    workable, stuck = [], []
    for record, opener in live:
        reason = _reason_not_to_remake(context, opener) if record.link and record.link.is_outdated else ""
        if reason:
            stuck.append(Difference(_OUTDATED, record=record, obstacle=Obstacle.FAILED, detail=reason))
        else:
            workable.append((record, opener))
    return workable, stuck


def _reason_not_to_remake(context: Context, opener: Opener) -> str:
    if not context.runner.which("nft"):
        return NEEDS_NFT
    return "" if opener() else "its netns can't be seen from here"


def differences(context: Context, live: Live) -> Iterator[Difference]:
    """Those of what links share come first. Where a plan has changed, that is said in place of all that follows."""
    live, stuck = _set_aside(context, live)
    wires, host = _wires(context, live), View(context.host)
    current = [wire for wire, old in wires.items() if not old.is_outdated]
    yield from map(Difference, _sync_rules(context, host, current, write=False))
    for wire, old in wires.items():
        if old.is_outdated:
            yield Difference(_OUTDATED, record=wire.record)
            continue
        own = _of_link(context, host, wire)
        if own and wire.plan is not old:
            own = [Difference(_change(old, wire.plan), record=wire.record), *(one for one in own if one.obstacle)]
        yield from own
    yield from stuck


def _mend(stage: Stage, wire: VethPair, host: View, failures: Failures) -> None:
    """As much as can be done. But an end that lacks its guard must not go on to be set up."""
    with failures:
        for side in wire.sides(host):
            for one in stage(wire, *side):
                before = len(failures)
                with failures:
                    put_right(one)
                if stage is VethPair.devices and len(failures) > before:
                    break


def restore(context: Context, live: Live, found: list[Difference]) -> list[Difference]:
    """Returns what was `found`, or in its place what couldn't be put right. Hold the containers' locks."""
    differing = {one.record.attachment for one in found if one.record}
    live, left = _set_aside(context, live)
    with context.locks.node_wide(LOCK):
        wires = _wires(context, live)
        for wire in (wire for wire, old in wires.items() if wire.plan is not old and not old.is_outdated):
            with suppress(CniError):  # On a disk that can't be written, the next look comes to the same plan.
                context.store.save(wire.record)
        shared = list(map(Difference, _sync_rules(context, View(context.host), list(wires), write=True)))
        failures = {w: Failures() for w, old in wires.items() if w.record.attachment in differing or w.plan is not old}
        for wire in [wire for wire in failures if wires[wire].is_outdated]:
            try:
                _delete_outdated(context, wire, wires[wire])
            except CniError as error:
                left.append(Difference(_OUTDATED, record=wire.record, obstacle=Obstacle.FAILED, detail=error.msg))
                del failures[wire]
        for stage in _STAGES:
            host = View(context.host)
            for wire in failures:
                _mend(stage, wire, host, failures[wire])
        if failures:
            with charged_to(failures.values()):
                prune(context, sweep=any(wires[wire].is_outdated for wire in failures), write=True)
    for wire in failures:
        with failures[wire]:
            sync_container(context, wire, write=True)
    forget_stale_flows(context.host, [(old, wire.record) for wire, old in wires.items() if shared or wire in failures])
    left += (difference for wire, own in failures.items() for difference in _unmendable(wire, own))
    stuck = {difference.record.attachment for difference in left if difference.record}
    return [*shared, *(one for one in found if one.record and one.record.attachment not in stuck), *left]


def _delete_outdated(context: Context, wire: VethPair, old: LinkPlan) -> None:
    """Delete an outdated link and record its new plan, from which it is then made like any that was deleted.

    The link goes first, so that after a kill in between the record still says what is left to do.
    """
    context.store.save(replace(wire.record, link=old))  # If the disk can't be written, it fails before any harm.
    if old.keeps_client and (netns := wire.open_netns()):
        outdated.clear_container(context, netns, old)
    if index := context.host.index(wire.outer.name):
        delete_links(context.host, [index])
    context.store.save(wire.record)


def replan(context: Context, record: Record, netns: Netns | None, wanted: HostLink) -> tuple[LinkPlan, CniError | None]:
    """Changes nothing. Raises CniError for settings that an ADD would refuse.

    But no route in the container may keep a port open. If something is revoked, the plan goes without the routes
    that can't be made, and comes with that error.
    """
    assert record.link and record.result
    if record.link.is_outdated:  # It must stay so until it has been made anew, with these settings.
        before = replace(record.link, backend=record.link.backend or IPTABLES)
        return with_settings(before, wanted, primary_addresses(record.result, record.primary)), None
    current = _planner(context)(record)
    plan = with_settings(current, wanted, primary_addresses(record.result, record.primary))
    wire = VethPair(context.host, replace(record, link=plan), lambda: netns)
    if (link := View(context.host).netlink.link(wire.outer.name)) and link.alias == wire.names.unguarded_mark:
        wire.check_needs_no_guard()
    taken = [cidr for cidr in plan.routes if cidr not in current.routes and netns and _is_routed(netns, plan, cidr)]
    error = refusal(f"the container already has a route to {taken[0]}") if taken else None
    if error and not _revokes(current, plan):
        raise error
    return numbered(replace(plan, routes=tuple(cidr for cidr in plan.routes if cidr not in taken)), current), error


def _is_routed(netns: Netns, plan: LinkPlan, cidr: Cidr) -> bool:
    others = (
        routes
        for index, routes in View(netns).routes(cidr.version, MAIN_TABLE).items()
        if index != netns.index(plan.ifname)
    )
    return any(route.destination == cidr for routes in others for route in routes)


def _revokes(old: LinkPlan, new: LinkPlan) -> bool:
    """Or may: entries are compared as they are written."""
    fewer_ports = new.allow is not None and (old.allow is None or not set(old.allow) <= set(new.allow))
    granted = ({*plan.services, *(("to", one) for one in plan.routes), *plan.clients} for plan in (old, new))
    return fewer_ports or not next(granted) <= next(granted)


def changed_keys(old: LinkPlan, new: LinkPlan) -> Iterator[str]:
    """In words. The order within a list makes no difference."""
    for field, key in ((field, key) for field, key in KEYS.items() if key.live):
        before, after = (_show(key.name, key.save(getattr(plan, field))) for plan in (old, new))
        yield from [f"{key.name} to {after}"] if after != before else ()


def _show(key: str, setting: object) -> str:
    if isinstance(setting, dict):
        setting = [f"{key}={target}" for key, target in setting.items()]
    if isinstance(setting, list):
        return ", ".join(sorted(setting)) or "none"
    return str(setting or (ANY_PORT if key == "allow" else "none"))


def _is_stale(flow: Flow, old: LinkPlan, new: LinkPlan) -> bool:
    address, port = flow.dialled
    if flow.client not in new.container:
        return address in new.container and flow.client.is_within(old.clients) > flow.client.is_within(new.clients)
    if address not in new.fixed:
        return address.is_within(old.routes) > address.is_within(new.routes + new.host)
    was, now = (
        {(one.target, one.target_port) for one in plan.services if (one.port, one.protocol) == (port, flow.protocol)}
        for plan in (old, new)
    )
    # A UDP client that began while the rule was missing would never get through.
    return flow.server not in now and bool(flow.server in was or (now and flow.protocol == "udp"))


def end_revoked_connections(host: Netns, links: Sequence[tuple[LinkPlan, Record]]) -> None:
    """Reset the TCP connections to the host that `allow` no longer has. Each link comes with the plan that it had.

    Our rules drop their packets, but the guard passes all of an open connection's, so a reload would revive them.
    """
    changed = (record.link for old, record in links if record.link and record.link.allow not in (None, old.allow))
    plans = {address: plan for plan in changed for address in plan.container}

    def end_if_revoked(flow: Flow) -> bool:
        if flow.protocol == "tcp" and flow.client in plans and not _allows(plans[flow.client], flow):
            end_connection(host, flow.server, (flow.client, flow.client_port))
        return False  # The reset needs the flow on its way to the container.

    if plans:
        forget_flows(host, end_if_revoked, lambda entry: any(address.packed in entry for address in plans))


def _allows(plan: LinkPlan, flow: Flow) -> bool:
    """Whether `allow` or `services` has the port that a TCP connection dialled, or the one that it was sent to."""
    ports = (flow.dialled[1], flow.server[1])
    if any(first <= port <= last for first, last in policy.allowed_ports(plan, "tcp") for port in ports):
        return True
    offered = {(service.port, service.protocol) for service in plan.services}
    return flow.dialled[0] in plan.fixed and (flow.dialled[1], "tcp") in offered


def _udp_ports(record: Record) -> set[int]:
    return {int(name.removeprefix("udp-")) for name in record.ports if name.startswith("udp-")}


def forget_stale_flows(host: Netns, links: Sequence[tuple[LinkPlan, Record]], others: Mapping[Cidr, int] = {}) -> None:
    """For links that have come up or changed. Each has the plan that it had, which may be its record's.

    A UDP flow that began while a link or its rules were missing has had no answer, so it loses nothing. `others`
    are the addresses of links whose rules have come back with theirs, each with its group.
    """
    plans = {address: (old, r.link) for old, r in links if r.link for address in r.link.container}
    groups = {new.group: new for _, new in plans.values()}
    fellows = {one: replace(groups[group], container=(one,)) for one, group in others.items() if group in groups}
    plans = {address: (plan, plan) for address, plan in fellows.items()} | plans
    addresses = {*plans, *others, *(address for _, new in plans.values() for address in new.fixed)}
    clients = {cidr for _, new in plans.values() for cidr in new.clients}
    ports = {port for _, record in links for port in _udp_ports(record)}

    def is_astray(flow: Flow) -> bool:
        ends = {flow.client, flow.dialled[0], flow.server[0]}
        if flow.protocol == "udp" and not flow.answered:
            return bool(ends & addresses) or flow.dialled[1] in ports or flow.client.is_within(clients)
        return any(_is_stale(flow, *plans[end]) for end in (flow.client, flow.dialled[0]) if end in plans)

    # A busy host tracks very many connections. Of those with an answer, only a service's matter, as a rule.
    served = {address.packed for old, new in plans.values() if _services_matter(old, new) for address in new.fixed}
    wider = any((old.routes, old.clients) != (new.routes, new.clients) for old, new in plans.values())

    def may_be(entry: bytes) -> bool:
        return wider or any(address in entry for address in served) or is_unanswered(entry)

    if plans:
        forget_flows(host, is_astray, may_be if wider or served else is_unanswered)


def _services_matter(old: LinkPlan, new: LinkPlan) -> bool:
    return old.services != new.services or any(service.protocol == "udp" for service in new.services)
