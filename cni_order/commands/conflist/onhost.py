"""Whether a conflist can work on this host: with the plugins that are installed, and the interfaces that exist."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...config.chains import OUR_TYPE, Delegate
from ...config.conflicts import default_route_conflicts
from ...delegates import Delegates
from ...findings import ERROR, WARNING, Finding
from ...host import installed
from ...host.ipv6 import why_disabled
from ...host.lan import routers_at_risk
from ...host.netns import Netns, forwarding_off
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...spec import versions
from ...spec.addresses import Cidr
from ...spec.document import get, objects, without
from ...spec.errors import CniError, MissingPluginError
from ...spec.value import replace
from . import pools
from .loading import Conflist, at, message_and_remedy


def check_installed_plugins(conflist: Conflist, delegates: Delegates) -> Iterator[Finding]:
    """Findings for plugins that aren't installed on this host, or are too old for the conflist."""
    for plugin in (*conflist.ours, *conflist.members):
        severity = WARNING if plugin.type == OUR_TYPE else ERROR
        for name, key in ((plugin.type, "type"), (plugin.ipam_type, "ipam.type")):
            try:
                if name:
                    delegates.find(name, at(plugin, key))
                if key == "type" and name != OUR_TYPE:
                    yield from _check_version(conflist, plugin, delegates)
            except MissingPluginError as error:
                yield Finding("plugin-missing", severity, *message_and_remedy(error))
            except CniError as error:
                remedy = "upgrade the plugin, or use a cniVersion that it speaks"
                yield Finding("plugin-version", severity, error.msg, remedy)
    yield from _check_newer_settings(conflist, delegates)
    yield from _check_route_options(conflist, delegates)


def _check_version(conflist: Conflist, plugin: Delegate, delegates: Delegates) -> Iterator[Finding]:
    """A warning if the plugin lacks the spec version that newer runtimes will choose, or is too old for CHECK.

    Raises CniError if it speaks no version that could be used.
    """
    spoken = delegates.supported(plugin.type, plugin.path)
    stated = get(conflist.document, "cniVersion")
    if plugin in conflist.plugins and plugin.version not in spoken and stated in spoken:
        text = f"cniVersions: newer runtimes will choose {plugin.version}, which {plugin.type} lacks"
        yield Finding("plugin-version", WARNING, text, "upgrade the plugin, or take that version off the list")
        return
    version = delegates.negotiate(plugin).version
    if not versions.has_verb(version, "CHECK") and conflist.is_checked:
        text = f"{at(plugin, 'type')}: {plugin.type} stops at {version}, so it is never CHECKed"
        yield Finding("plugin-version", WARNING, text, "upgrade it")


def _lacks_feature(delegates: Delegates, name: str | None, feature: str) -> bool:
    """Whether `name` is a stock plugin whose installed build is too old for the feature."""
    try:
        return known.is_stock(name) and not installed.supports(delegates.find(str(name), ""), feature)
    except MissingPluginError:
        return False


def _check_newer_settings(conflist: Conflist, delegates: Delegates) -> Iterator[Finding]:
    """A finding for each setting that the installed plugin is too old for."""
    for plugin in conflist.members:
        for trait, key, wanted, feature, release, vital in known.NEWER_SETTINGS:
            is_set = plugin.has(trait) and get(plugin.config, key) == wanted
            if is_set and _lacks_feature(delegates, plugin.type, feature):
                text = f"{at(plugin, key)}: this {plugin.type} is too old for {key if wanted is True else wanted}"
                remedy = f"upgrade to plugins {release}, or remove the key"
                yield Finding("plugin-too-old", ERROR if vital else WARNING, text, remedy)


def _check_route_options(conflist: Conflist, delegates: Delegates) -> Iterator[Finding]:
    """Errors for default routes that differ only in a priority or table, which the installed plugins ignore."""

    def as_run(delegate: Delegate) -> Delegate:
        """The delegate with only the route options that the installed plugins will obey."""
        if any(_lacks_feature(delegates, name, known.ROUTE_OPTIONS) for name in (delegate.type, delegate.ipam_type)):
            return _without_route_options(delegate)
        return delegate

    for chains in map(conflist.chains_on_add, conflist.ours):
        if any(default_route_conflicts(chains)):  # Those are reported whatever the plugins' age.
            continue
        chains_as_run = [replace(chain, delegates=tuple(map(as_run, chain.delegates))) for chain in chains]
        for error in default_route_conflicts(chains_as_run):
            text = f"{error.fault}, as plugins before 1.6 ignore a route's priority and table"
            yield Finding("plugin-too-old", ERROR, text, error.remedy)


def _without_route_options(plugin: Delegate) -> Delegate:
    """The delegate without `priority` and `table` in its IPAM routes."""
    if not (routes := objects(plugin.config, "ipam", "routes")):
        return plugin
    plain = [without(route, ("priority", "table")) for route in routes]
    ipam = {**without(get(plugin.config, "ipam"), ["routes"]), "routes": plain}
    return replace(plugin, config={**without(plugin.config, ["ipam"]), "ipam": ipam})


def check_masters(conflist: Conflist, host: Netns) -> Iterator[Finding]:
    """A warning for each master that this host lacks, unless the conflist makes it as a bridge, or can't lend."""
    bridges = {member.bridge for member in conflist.members}
    for plugin in conflist.members:
        master = plugin.master
        if master and master not in bridges and not host.index(master):
            text = f"{at(plugin, 'master')}: this host has no interface {master}"
            yield Finding("master-missing", WARNING, text, "create it, or name one that exists")
        elif master and plugin.type in known.MODES and (owner := _bridge_or_bond_of(host, master)):
            text = (
                f"{at(plugin, 'master')}: {master} is a port of {owner} on this host, so it can have no {plugin.type}"
            )
            yield Finding("master-conflict", WARNING, text, f"name {owner} instead")


def _bridge_or_bond_of(host: Netns, name: str) -> str | None:
    """The name of the bridge or bond that an interface of the host is a port of, if it is one."""
    netlink = Rtnetlink(host)
    link = netlink.link(name)
    owner_name = host.name(link.master) if link and link.master else None
    owner = netlink.link(owner_name) if owner_name else None
    return owner.name if owner and owner.kind in ("bridge", "bond") else None


def check_gateways(conflist: Conflist, host: Netns) -> Iterator[Finding]:
    """Warnings for the plugins that make this host their containers' router, where that clashes with its state."""
    for plugin in conflist.members:
        if not (plugin.is_bridge_gateway or plugin.has(known.HOST_IS_GATEWAY)):
            continue
        gateways = pools.gateways(plugin)
        netlink = Rtnetlink(host)
        families = {gateway.version for gateway in gateways}
        if 6 in families and (disabled := why_disabled(plugin.bridge)):
            cause, remedy = disabled
            subnet = next(Cidr.parse(str(gateway)) for gateway in gateways if gateway.version == 6)
            text = f"{pools.subnet_path(plugin, subnet)}: is IPv6, and {cause}, so ADD fails"
            yield Finding("ipv6-disabled", WARNING, text, f"{remedy}, or remove that subnet")
        elif 6 in families and forwarding_off(6):
            yield from _check_ipv6_routers(plugin, host)
        uplinks = [name for version in families for name in netlink.uplinks(version)]
        yield from _check_mtu(plugin, host, uplinks)
        ipv4_gateways = {str(gateway.ip) for gateway in gateways if gateway.version == 4}
        yield from _check_bridge_address(plugin, host, netlink, ipv4_gateways)


def _check_ipv6_routers(plugin: Delegate, host: Netns) -> Iterator[Finding]:
    """A warning for each interface that will lose its advertised default route when IPv6 forwarding is turned on."""
    for name in routers_at_risk(host):
        text = f"{plugin.path}: it will turn on IPv6 forwarding, and {name} will lose its router's default route"
        remedy = f"first set net/ipv6/conf/{name}/accept_ra = 2, with sysctl and in /etc/sysctl.d"
        yield Finding("ipv6-router-lost", WARNING, text, remedy)


def _check_mtu(plugin: Delegate, host: Netns, uplinks: Iterable[str]) -> Iterator[Finding]:
    """A warning if the containers' MTU will be larger than that of every uplink."""
    uplinks_by_mtu = {host.mtu(name) or 0: name for name in uplinks if name not in ("lo", plugin.bridge)}
    mtu = get(plugin.config, "mtu") or host.mtu(plugin.bridge or "") or 1500
    if uplinks_by_mtu and isinstance(mtu, int | float) and mtu > (largest := max(uplinks_by_mtu)):
        uplink = uplinks_by_mtu[largest]
        text = f"{at(plugin, 'mtu')}: {mtu} is above the {largest} of {uplink}, so large packets may be lost"
        yield Finding("mtu-too-large", WARNING, text, f'set "mtu": {largest}')


def _check_bridge_address(plugin: Delegate, host: Netns, netlink: Rtnetlink, gateways: set[str]) -> Iterator[Finding]:
    """A warning if the plugin's bridge exists with IPv4 addresses, and none of them is among its `gateways`."""
    bridge_index = host.index(plugin.bridge or "")
    if not bridge_index or not gateways or get(plugin.config, "forceAddress") or get(plugin.config, "vlan"):
        return
    present = {address.ip for index, address in netlink.addresses() if index == bridge_index and address.version == 4}
    if present and present.isdisjoint(gateways):
        text = f"{at(plugin, 'bridge')}: {plugin.bridge} on this host still has {min(present)}, so ADD fails"
        yield Finding("bridge-conflict", WARNING, text, 'give this network a "bridge" of another name')
