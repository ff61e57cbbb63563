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
from ..spec.addresses import Cidr
from ..spec.results import Interface, Result
from ..spec.value import replace
from . import LOCK, backends, mending
from .plan import make_plan, refusal
from .wire import View, Wire


def primary_addresses(result: Result, ifname: str | None) -> list[Cidr]:
    cidrs = (address.cidr for address in result.addresses if address.interface == (ifname, True))
    return [cidr for cidr in cidrs if not (cidr.version == 6 and cidr.is_link_local)]


def plan(context: Context, record: Record, wanted: HostLink, ordered: Ordered, netns: Netns) -> LinkPlan:
    for key, fault in misplaced_keys(record.config).items():
        context.log.warning(f"{key}: {fault}; move it into hostLink")
    name = ordered.primary[0] if ordered.primary else ""
    chains = [chain for chain in record.chains if chain.ifname == name]
    for chain in chains:
        if chain.obstacle_to_host_link:
            raise refusal(f"{chain.obstacle_to_host_link}; remove hostLink")
    return make_plan(
        wanted,
        backends.choose(context, wanted.backend),
        primary_addresses(ordered.full, name),
        netns.mtu(name) or 1500,
        maps_ports=any(chain.port_mappings for chain in chains),
        of_host=[address for _, address in Rtnetlink(context.host).addresses(but=wanted.addresses)],
    )


def create(context: Context, record: Record, ordered: Ordered, netns: Netns) -> Ordered:
    """Rules first: the link is never up without them. Returns the result with both ends in it."""
    assert ordered.primary
    wire, host, container = Wire(record, lambda: netns), View(context.host, blank=True), View(netns, blank=True)
    if wire.plan.keeps_client:
        mending.sync_container(context, wire, write=True)
    with context.locks.node_wide(LOCK):
        mending.sync_rules(context, host, [wire], write=True)
        wire.add_pair(host, netns)
        for stage in (wire.devices, wire.paths):
            for flaw in stage(host, container):
                flaw.mend()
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
