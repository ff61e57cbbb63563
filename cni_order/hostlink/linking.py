"""The host link's part in ADD and CHECK."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.hostlink import HostLink
from ..config.settings import Primary
from ..context import Context
from ..host.netns import Netns
from ..hostlink import firewall, wire
from ..hostlink.plan import Names
from ..ordering import Ordered, order
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.results import Interface, Result
from ..spec.value import replace


def plan(context: Context, record: Record, wanted: HostLink, ordered: Ordered, netns: Netns) -> LinkPlan:
    name, in_sandbox = ordered.primary or (None, False)
    for chain in record.chains:
        if chain.ifname == name and chain.obstacle_to_host_link:
            raise CniError(INVALID_CONFIG, f"hostLink: {chain.obstacle_to_host_link}; remove hostLink")
    addresses = [a.cidr for a in ordered.primary_only.addresses if not (a.cidr.version == 6 and a.cidr.is_link_local)]
    maps_ports = any(chain.port_mappings for chain in record.chains if chain.ifname == name)
    return wire.make_plan(wanted, name if in_sandbox else None, addresses, maps_ports, context.host, netns)


def create(context: Context, record: Record, ordered: Ordered, netns: Netns) -> Ordered:
    """Rules first: the link is never up without them. Returns the result with both ends in it."""
    assert record.link and ordered.primary
    names = Names(record.attachment)
    with context.locks.named([firewall.LOCK]):
        firewall.ensure(context.firewalls, [(names, record.link)])
    wire.create(names, record.link, context.host, netns)
    ends = (
        Interface(
            {"name": record.link.ifname, "mac": names.container_mac, "mtu": record.link.mtu, "sandbox": netns.path}
        ),
        Interface({"name": names.host_end, "mac": names.host_mac, "mtu": record.link.mtu}),
    )
    interfaces = order([ordered.full, Result(ends)], Primary(ordered.primary[0]), "").full.interfaces
    return replace(
        ordered,
        full=replace(ordered.full, interfaces=interfaces),
        primary_only=replace(ordered.primary_only, interfaces=interfaces),
    )


def differences(context: Context, record: Record, netns: Netns) -> Iterator[str]:
    assert record.link
    names = Names(record.attachment)
    yield from wire.differences(names, record.link, context.host, netns)
    for tool, change in firewall.differences(context.firewalls, [(names, record.link)]):
        chains = " ".join(change.chains)
        yield f"{tool.name} rules differ in {change.table} {chains} (cni-order repair restores them)"
