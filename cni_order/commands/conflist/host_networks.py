"""Whether a network's subnets clash with those that the host itself is on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...config.chains import Delegate
from ...findings import ERROR, WARNING, Finding
from ...host.netns import Netns
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...spec.addresses import MAIN_TABLE, Cidr, KernelRoute
from . import pools

# <linux/rtnetlink.h>: RTPROT_BOOT and RTPROT_STATIC. Overlays and VPNs add such routes for ranges that contain others.
_ADDED_BY_HAND = (3, 4)


def check_host_subnets(plugins: Iterable[Delegate], host: Netns) -> Iterator[Finding]:
    """A finding for each subnet that the host is to route to containers, and needs for its own LAN or router.

    It is an error once the host has the gateway's address. Until then the network may be one that is never used here.
    """
    for plugin in plugins:
        if not (plugin.is_bridge_gateway or plugin.has(known.HOST_IS_GATEWAY)):
            continue
        for gateway in dict.fromkeys(Cidr.parse(str(address)) for address in pools.gateways(plugin)):
            if clash := _clash(plugin, gateway, host):
                text = f"{pools.subnet_path(plugin, gateway)}: {gateway.network} {clash}"
                severity = ERROR if _has_gateway(plugin, gateway, host) else WARNING
                yield Finding("subnets-overlap", severity, text, "choose a subnet that the host isn't on")


def _has_gateway(plugin: Delegate, gateway: Cidr, host: Netns) -> bool:
    """Whether the host has the gateway's address already, and on the plugin's bridge if it has one."""
    indexes = {index for index, address in Rtnetlink(host).addresses() if address == gateway.alone}
    return host.index(plugin.bridge) in indexes if plugin.bridge else bool(indexes)


def _clash(plugin: Delegate, gateway: Cidr, host: Netns) -> str:
    """What the host loses when the plugin gives it this gateway address, in words. Empty if nothing.

    A bridge draws its whole subnet to itself. ptp routes single containers, so only the gateway is in the way.
    """
    taken = gateway.network if plugin.bridge else gateway.alone
    routes = list(_routes_beside(plugin.bridge, gateway.version, host))
    for name, route, _ in routes:
        if not route.destination.prefix and route.gateway and route.gateway.is_within([taken]):
            return f"takes {route.gateway.ip}, this host's router on {name}, so the host loses that"
    for name, route, protocol in routes:
        lan = route.destination
        is_a_lan = 0 < lan.prefix < lan.alone.prefix and not route.gateway and protocol not in _ADDED_BY_HAND
        if plugin.bridge and is_a_lan and (lan.is_within([taken]) or taken.is_within([lan])):
            return f"overlaps {lan} on this host's {name}, so the host can't reach both"
    return ""


def _routes_beside(bridge: str | None, version: int, host: Netns) -> Iterator[tuple[str, KernelRoute, int]]:
    """The host's routes, each with its interface's name and its protocol, except those by the bridge or its VLANs."""
    for index, routes in Rtnetlink(host).routes(version, MAIN_TABLE).items():
        name = host.name(index)
        if name and name != bridge and name.rpartition(".")[0] != bridge:
            yield from ((name, route, protocol) for route, protocol in routes.items())
