"""Keeping the traffic of a container's other interfaces off its link, which carries only the primary's.

The link's routes are in the container's main table, so they would also capture what it sends from another interface's
address, such as the replies to the kubelet's probes of a pod's eth0. The host would drop those. So each such address
has a routing rule and a table, in which the link's destinations are reached by that address's own interface.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..records.link import LinkPlan
from ..spec.addresses import MAIN_TABLE, Cidr, KernelRoute, RoutingRule
from ..spec.value import value
from . import policy

Routes = list[tuple[int, KernelRoute]]  # Each after the index of its interface.


@value
class Detour:
    """The rule for one address of another interface, and the routes in its table, in the order in which to add them."""

    rule: RoutingRule
    routes: Routes


def other_addresses(netns: Netns, plan: LinkPlan, primary: str) -> tuple[Cidr, ...]:
    """The addresses that a link's plan has in `others`, and then any more that the container's other interfaces have.

    `primary` is the name of the interface that the link belongs to.
    """
    ignored = {netns.index(name) for name in ("lo", primary, plan.ifname)}
    addresses = list(plan.others)
    for index, address in Rtnetlink(netns).addresses(but=plan.container):
        is_carried = address.version in policy.versions(plan)
        if index not in ignored and is_carried and not (address.version == 6 and address.is_link_local):
            addresses.append(address)
    return tuple(dict.fromkeys(addresses))


def wanted(netlink: Rtnetlink, plan: LinkPlan) -> Iterator[Detour]:
    """The detour of each address in the plan's `others` that the container still has, and has routes for."""
    addresses = netlink.addresses()
    main = {version: netlink.routes(version, MAIN_TABLE) for version in policy.versions(plan)}
    for table, source in enumerate(plan.others, start=policy.inner_number(plan) + 1):
        holders = [index for index, address in addresses if address == source]  # Another link's end has a copy.
        present = [(index, route) for index in holders for route in main[source.version].get(index, ())]
        if routes := plan_routes(policy.reachable(plan, source.version), present, table):
            yield Detour(RoutingRule(source.version, policy.BEFORE_MAIN, table, source, local=True), routes)


def plan_routes(destinations: list[Cidr], present: Routes, table: int) -> Routes:
    """Routes for `table` that lead to the destinations as an interface's `present` routes would by themselves. Pure.

    Where those don't lead to a destination, any gateway of theirs is used.
    """
    narrowest_first = sorted(present, key=lambda pair: -pair[1].destination.prefix)
    by_a_gateway = [(index, route) for index, route in reversed(narrowest_first) if route.gateway]
    ways: dict[Cidr, tuple[int, Cidr | None]] = {}  # For each network, the interface's index and the gateway.
    for destination in destinations:
        covering = []
        for index, route in narrowest_first:
            if _covers(route.destination, destination):
                covering.append((index, route))
            elif _covers(destination, route.destination):
                ways.setdefault(route.destination, (index, route.gateway))
        if choices := covering or by_a_gateway:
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
