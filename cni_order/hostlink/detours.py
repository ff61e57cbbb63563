"""Keeping the traffic of a container's other interfaces off its link, which carries only the primary's.

The link's routes are in the container's main table, so they would also capture what it sends from another interface's
address, such as the replies to the kubelet's probes of a pod's eth0. The host would drop those. So each such address
has a routing rule, which leads to a table in which the link's destinations are reached by that address's own interface.

Nothing of this is recorded. It follows from the interfaces that the container has now, whoever made them and when.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..host.rtnetlink import Rtnetlink
from ..records.link import LinkPlan
from ..spec.addresses import MAIN_TABLE, Cidr, KernelRoute, RoutingRule
from ..spec.value import value
from . import policy

Routes = list[tuple[int, KernelRoute]]  # Each after the index of its interface.
# These are made by a VPN in the container, which sees to its own routing.
_TUNNEL_KINDS = ("tun", "wireguard")
_TABLES = 0xFFFF  # How many numbers follow a link's `inner_number`.
_LO = 1  # The index of the loopback interface.


@value
class Detour:
    """One IP version's table for another interface: the rules that lead to it, and its routes in the order to add."""

    version: int
    table: int
    rules: list[RoutingRule]
    routes: Routes


def wanted(netlink: Rtnetlink, plan: LinkPlan) -> Iterator[Detour]:
    """The detours for those of the container's other interfaces whose routes lead to the link's destinations."""
    holders = _other_addresses(netlink, plan)
    for version in policy.versions(plan):
        sources: dict[int, list[Cidr]] = {}  # By interface. Another link's end has copies, and is made after it.
        for address in policy.of_family(holders, version):
            sources.setdefault(min(holders[address]), []).append(address)
        main = netlink.routes(version, MAIN_TABLE) if sources else {}
        for interface, addresses in sources.items():
            table = policy.inner_number(plan) + 1 + interface % _TABLES
            indexes = sorted({index for address in addresses for index in holders[address]})
            present = [(index, route) for index in indexes for route in main.get(index, ())]
            routes = plan_routes(policy.reachable(plan, version), present, table)
            if routes and not _is_tunnel(netlink, interface):
                rules = [RoutingRule(version, policy.BEFORE_MAIN, table, source, local=True) for source in addresses]
                yield Detour(version, table, rules, routes)


def _other_addresses(netlink: Rtnetlink, plan: LinkPlan) -> dict[Cidr, list[int]]:
    """Each address of an interface other than lo, the primary and the link, with the indexes of those that have it."""
    addresses = netlink.addresses()
    ignored = {_LO, *(index for index, address in addresses if address in plan.container)}
    holders: dict[Cidr, list[int]] = {}
    for index, address in addresses:
        if index not in ignored and not (address.version == 6 and address.is_link_local):
            holders.setdefault(address, []).append(index)
    return holders


def _is_tunnel(netlink: Rtnetlink, index: int) -> bool:
    """Whether the interface with this index is a VPN's."""
    name = netlink.netns.name(index)
    link = netlink.link(name) if name else None
    return link is not None and link.kind in _TUNNEL_KINDS


def plan_routes(destinations: list[Cidr], present: Routes, table: int) -> Routes:
    """Routes for `table` that lead to the destinations as an interface's `present` routes would by themselves. Pure.

    Where those don't lead to a destination, any gateway of theirs is used. With none, that destination is left out.
    """
    narrowest_first = sorted(present, key=lambda pair: -pair[1].destination.prefix)
    by_a_gateway = [(index, route) for index, route in reversed(narrowest_first) if route.gateway]
    ways: dict[Cidr, tuple[int, Cidr | None]] = {}  # For each network, the interface's index and the gateway.
    for destination in destinations:
        covering = [(index, route) for index, route in narrowest_first if _covers(route.destination, destination)]
        choices = covering or by_a_gateway
        if not choices:
            continue
        for index, route in narrowest_first:
            if _covers(destination, route.destination):
                ways.setdefault(route.destination, (index, route.gateway))
        index, route = choices[0]
        ways.setdefault(destination, (index, route.gateway))
    # The kernel refuses a gateway that it has no route to, and the interface's own routes may say "onlink" instead.
    to_gateways = {gateway: (index, None) for index, gateway in ways.values() if gateway}
    ordered = {**to_gateways, **ways, **to_gateways}
    return [(index, KernelRoute(network, None, gateway, table)) for network, (index, gateway) in ordered.items()]


def _covers(wide: Cidr, narrow: Cidr) -> bool:
    """Whether the first network has all of the second."""
    return wide.prefix <= narrow.prefix and narrow.is_within([wide])


def remove_routes(netlink: Rtnetlink, rule: RoutingRule) -> None:
    """Empty the table that a detour's rule leads to. Its routes don't go with the link, as they aren't over it."""
    for index, routes in netlink.routes(rule.version, rule.table).items():
        for route in routes:
            netlink.delete_route(index, route)
