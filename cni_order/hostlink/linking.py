"""The host link's part in ADD."""

from __future__ import annotations

from ..config.hostlink import HostLink, misplaced_keys
from ..config.settings import Primary
from ..context import Context
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..ordering import Ordered, order
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.results import Interface, Result
from ..spec.value import replace
from . import LOCK, backends, flows, mending
from .groups import Groups
from .names import PREFIX
from .plan import make_plan, numbered, primary_addresses, refusal
from .wire import View, Wire


def plan(context: Context, record: Record, wanted: HostLink, ordered: Ordered, netns: Netns) -> LinkPlan:
    for key, fault in misplaced_keys(record.config).items():
        context.log.warning(f"{key}: {fault}; move it into hostLink")
    name = ordered.primary[0] if ordered.primary else ""
    chains = [chain for chain in record.chains if chain.ifname == name]
    for chain in chains:
        if chain.obstacle_to_host_link:
            raise refusal(f"{chain.obstacle_to_host_link}; remove hostLink")
    made = make_plan(
        wanted,
        backends.choose(context, wanted.backend),
        primary_addresses(ordered.full, name),
        netns.mtu(name) or 1500,
        maps_ports=any(chain.port_mappings for chain in chains),
        of_host=[address for _, address in Rtnetlink(context.host).addresses(but=wanted.addresses)],
    )
    return numbered(made)


def _joins_other_rules(context: Context, plan: LinkPlan) -> bool:
    """Whether its group has links, and not its rules: they are another policy's, or a reload has taken them."""
    assert plan.backend
    members = Rtnetlink(context.host).links(PREFIX, plan.group)
    return bool(members) and not backends.named(plan.backend).has_policy(context, plan)


def create(context: Context, record: Record, ordered: Ordered, netns: Netns) -> tuple[LinkPlan, Ordered]:
    """Rules first: the link is never up without them. Returns its final plan, and the result with both ends in it."""
    assert ordered.primary and record.link
    host = View(context.host, blank=True)
    if record.link.keeps_client:
        mending.sync_container(context, Wire(context.host, record, lambda: netns), write=True)
    with context.locks.node_wide(LOCK):
        groups = Groups(context) if _joins_other_rules(context, record.link) else None  # Seldom, as it reads records.
        if (settled := groups.settled(record.link) if groups else record.link) is not record.link:
            context.store.save(record := replace(record, link=settled), lasting=False)
        wire = Wire(context.host, record, lambda: netns)
        wire.refuse_rivals(host)
        mending.sync_rules(context, host, [wire], write=True)
        wire.add_pair(host, netns)
        sides = list(wire.sides(host))
        for flaw in (flaw for stage in (wire.devices, wire.paths) for side in sides for flaw in stage(*side)):
            flaw.mend()
    flows.forget_astray(context.host, [(settled, record)], groups.addresses if groups else {})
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
