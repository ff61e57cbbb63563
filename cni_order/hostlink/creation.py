"""Making a host link in ADD, and writing the rules that it needs, which `mending` does in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..config.hostlink import PREFIX, HostLink
from ..config.settings import Primary
from ..context import Context
from ..host.background import Task
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..ordering import Ordered, order
from ..records.identity import is_recorded
from ..records.link import LinkPlan
from ..records.model import ATTACHED, Record
from ..spec.addresses import Cidr
from ..spec.results import Interface, Result
from ..spec.value import replace
from . import accepts, barrier, nftables, policy
from .flows import forget_stale_flows
from .groups import LOCK, Groups
from .plan import make_plan, numbered, primary_addresses, refusal
from .taken import is_routed, taken_error
from .wire import VethPair, View, put_right, routing_rule_defects

_DEFAULT_MTU = 1500


def plan_link(context: Context, record: Record, wanted: HostLink, ordered: Ordered, netns: Netns) -> LinkPlan:
    """The plan of the link that an ADD is about to make. Raises CniError if the attachment can't have one."""
    primary_name = ordered.primary[0] if ordered.primary else ""
    chains = [chain for chain in record.chains if chain.ifname == primary_name]
    for chain in chains:
        if chain.obstacle_to_host_link:
            raise refusal(f"{chain.obstacle_to_host_link}; remove hostLink")
    plan = make_plan(
        wanted,
        primary_addresses(ordered.full, primary_name),
        netns.mtu(primary_name) or _DEFAULT_MTU,
        maps_ports=any(chain.port_mappings for chain in chains),
        of_host=host_addresses(context, but=wanted.fixed),
    )
    if any(is_routed(netns, address) for address in plan.fixed):
        raise taken_error(netns, wanted)
    return numbered(plan)


def add_detours(context: Context, record: Record, netns: Netns) -> None:
    """Keep the traffic of interfaces that a container has gained off the record's link, if that is in this netns.

    Hold the container's lock. Raises CniError or OSError if it can't be done.
    """
    assert record.link
    if record.state == ATTACHED and not record.link.is_outdated and is_recorded(record, netns):
        mend_detours(VethPair(context.host, record, lambda: netns))


def mend_detours(wire: VethPair) -> None:
    """Give a link's container the detours that it lacks. Raises CniError or OSError if it can't be done."""
    for defect in wire.detour_defects():
        put_right(defect)


def host_addresses(context: Context, *, but: tuple[Cidr, ...]) -> list[Cidr]:
    """The addresses on all of the host's interfaces, except those in `but`."""
    return [address for _, address in Rtnetlink(context.host).addresses(but=but)]


def create(context: Context, record: Record, ordered: Ordered, netns: Netns) -> tuple[LinkPlan, Ordered, Task]:
    """Make the link that the record plans. Returns its final plan, the ADD's result with both ends in it, and a task.

    The rules that restrict it come first, so that it is never up without them. The task forgets the flows that began
    before it was up, and the ADD must wait for that. The kernel's search for them takes as long as all the rest.
    """
    assert record.link
    plan = record.link
    host = View(context.host, blank=True)
    if plan.keeps_client:
        sync_container_rules(context, VethPair(context.host, record, lambda: netns), write=True)
    with context.locks.node_wide(LOCK):
        groups = None
        listed = nftables.ListedTable(context.host)
        if _group_lacks_its_rules(context, listed, plan):  # Only then is it worth reading other links' records.
            groups = Groups(context)
            plan = groups.claim_number(plan)
        if plan is not record.link:
            record = replace(record, link=plan)
            context.store.save(record, lasting=False)
        wire = VethPair(context.host, record, lambda: netns)
        wire.refuse_rivals(host)
        _sync_routing_and_restrictions(context, host, [wire], write=True, just_listed=listed)
        wire.add_pair(host, netns)
        _configure_ends(wire, host)
        others = groups.addresses if groups else {}
        forgetting = Task(partial(forget_stale_flows, context.host, [(plan, record)], others))
        _sync_accepts(context, [wire], write=True)
    mend_detours(wire)
    return plan, _with_link_ends(ordered, wire, netns), forgetting


def _group_lacks_its_rules(context: Context, listed: nftables.ListedTable, plan: LinkPlan) -> bool:
    """Whether the plan's group has links but not its rules: they are another policy's, or a reload has taken them."""
    if nftables.has_policy(listed, plan):
        return False
    return plan.group in Rtnetlink(context.host).link_groups(PREFIX).values()


def _configure_ends(wire: VethPair, host: View) -> None:
    """Give both ends of a new veth pair their settings, bring them up, and then add their addresses and routes.

    This is the code that repairs a link: everything that a new pair lacks is a defect, and is put right.
    """
    sides = list(wire.sides(host))
    for stage in (wire.device_defects, wire.routing_defects):
        for end, view in sides:
            for defect in stage(end, view):
                put_right(defect)


def _with_link_ends(ordered: Ordered, wire: VethPair, netns: Netns) -> Ordered:
    """An ADD's result with the link's two ends added to its interfaces."""
    assert ordered.primary
    ends = (
        Interface({"name": wire.inner.name, "mac": wire.inner.mac, "mtu": wire.plan.mtu, "sandbox": netns.path}),
        Interface({"name": wire.outer.name, "mac": wire.outer.mac, "mtu": wire.plan.mtu}),
    )
    interfaces = order([ordered.full, Result(ends)], Primary(ordered.primary[0]), "").full.interfaces
    return replace(
        ordered,
        full=replace(ordered.full, interfaces=interfaces),
        primary_only=replace(ordered.primary_only, interfaces=interfaces),
    )


def sync_host_rules(context: Context, host: View, wires: Sequence[VethPair], *, write: bool) -> list[str]:
    """Say how the host's routing and firewall rules differ from what these links need.

    With `write`, for which the caller must hold LOCK, put that right too.
    """
    if not wires:
        return []
    differing = _sync_routing_and_restrictions(context, host, wires, write=write)
    return differing + _sync_accepts(context, wires, write=write)


def _sync_routing_and_restrictions(
    context: Context,
    host: View,
    wires: Sequence[VethPair],
    *,
    write: bool,
    just_listed: nftables.ListedTable | None = None,
) -> list[str]:
    """The part of `sync_host_rules` that must stand before a link is up. `just_listed` is as for `nftables.sync`."""
    policies = {wire.outer.group: wire.plan for wire in wires}
    wanted = [rule for plan in policies.values() for rule in policy.routing_rules(plan)]
    defects = list(routing_rule_defects(host.netlink, wanted, "host"))
    if write:
        for defect in defects:
            put_right(defect)
    addresses = {
        address: wire.outer.group
        for wire in wires
        for address in wire.plan.container
        if not wire.is_routed_to_another_link(address, host)
    }
    differing = [defect.what for defect in defects]
    differing += barrier.sync(context.host, write)
    differing += nftables.sync(context, policies, addresses, write, just_listed)
    return differing


def _sync_accepts(context: Context, wires: Sequence[VethPair], *, write: bool) -> list[str]:
    """The part of `sync_host_rules` that only lets through what is granted. A dropped packet begins no flow."""
    plans = {wire.outer.group: wire.plan for wire in wires}.values()
    return accepts.sync(context, sorted({version for plan in plans for version in policy.versions(plan)}), write)


def sync_container_rules(context: Context, wire: VethPair, *, write: bool) -> list[str]:
    """Say how the nftables rules inside a link's container differ from its plan. With `write`, put that right too."""
    netns = wire.open_netns()
    if not netns:
        return []
    return [f"in the container, {text}" for text in nftables.sync_container(context, netns, wire.plan, write)]
