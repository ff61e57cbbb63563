"""What `try` puts in the place of the things that a config expects of a real host and a real runtime."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..config.chains import Delegate
from ..config.routing import lease_ranges
from ..delegates import Delegates
from ..host.netlink import Netlink
from ..host.netns import Netns
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, get, objects, without
from ..spec.errors import MissingPluginError
from ..spec.parameters import is_ifname
from .loading import Conflist

_SUBNET = Cidr.parse("198.19.0.0/24")
_OFFERED = {"portMappings": [{"hostPort": 18080, "containerPort": 80, "protocol": "tcp"}]}


def obstacles(conflist: Conflist, delegates: Delegates) -> Iterator[str]:
    """What nothing can stand in for."""
    for plugin in conflist.members:
        try:
            delegates.require(plugin)
        except MissingPluginError as error:
            yield error.msg
        if plugin.has(known.NEEDS_DAEMON):
            yield f"{plugin.path} uses {plugin.ipam_type}, which needs its daemon and the real network"
        if plugin.has(known.TAKES_A_DEVICE) and not get(plugin.config, "device"):
            yield f"{plugin.path} is {plugin.type}, which needs a real device"
        if get(plugin.config, "backend") == "firewalld":
            yield f"{plugin.path} uses firewalld, which would change the real firewall"
        if get(plugin.config, "linkInContainer"):
            yield f"{plugin.path} needs a master that is already in the container"


def furnish(host: Netns, conflist: Conflist) -> Iterator[str]:
    """A veth stands in for each master or device. Both its ends are here, so it leads nowhere."""
    netlink = Netlink(host)
    netlink.set_up("lo")
    users = [plugin for plugin in conflist.members if plugin.has(known.ON_A_MASTER) or plugin.has(known.TAKES_A_DEVICE)]
    mtu = max([1500, *(n for plugin in conflist.members if type(n := get(plugin.config, "mtu")) is int and n <= 65535)])
    bridges = {plugin.bridge for plugin in conflist.members}
    wanted = dict.fromkeys(plugin.master or str(get(plugin.config, "device") or "") for plugin in users)
    for number, master in enumerate(wanted):
        name, peer = master or "try-uplink", f"try-peer{number}"
        if not is_ifname(name) or name in bridges or host.index(name):
            continue
        netlink.add_veth(name, peer, host, mtu=mtu)
        netlink.set_up(name)
        netlink.set_up(peer)
        if not master:  # The plugin will take the link that has the default route.
            index, address = host.index(name) or 0, Cidr.host("198.18.0.1")
            netlink.add_address(index, address)
            netlink.add_route(index, Cidr.parse("0.0.0.0/0"), address, None)
        yield f"a veth stands in for {master or 'the default interface'}"


def as_tried(plugin: Delegate, notes: list[str]) -> Json:
    """A plugin's config, as the trial's runtime sends it. What stands in for something is added to `notes`."""
    config: Json = _confined(plugin.config, notes)
    granted = {key: value for key, value in _OFFERED.items() if key in plugin.capabilities}
    return {**config, "runtimeConfig": granted} if granted else config


def _confined(config: Any, notes: list[str]) -> Any:
    """Without its own paths, a config writes only to the default folders, and those are hidden."""
    if isinstance(config, list):
        return [_confined(item, notes) for item in config]
    if not isinstance(config, dict):
        return config
    kept = {key: _confined(value, notes) for key, value in without(config, ("dataDir", "logFile")).items()}
    plugin = Delegate("", {**kept, "type": get(kept, "type")}, "")
    if plugin.has(known.MAKES_INTERFACE) and (added := _missing_addresses(plugin)):
        notes.append(f"{plugin.type} has no addresses of its own, so some stand in for those that it would be given")
        return {**without(kept, ["ipam"]), "ipam": {**get(kept, "ipam"), **added}}
    return kept


def _missing_addresses(plugin: Delegate) -> Json:
    if plugin.has(known.LEASES_IN_FILES) and not lease_ranges(plugin):
        return {"subnet": str(_beside_gateways(plugin, 0)[0])}
    if plugin.has(known.FIXED_ADDRESSES) and not objects(plugin.config, "ipam", "addresses"):
        return {"addresses": [{"address": str(address)} for address in _beside_gateways(plugin, 77)]}
    return {}


def _beside_gateways(plugin: Delegate, last_byte: int) -> list[Cidr]:
    """An address in the subnet of each of its routes' gateways."""
    found = []
    for route in objects(plugin.config, "ipam", "routes"):
        with suppress(ValueError):
            found.append(Cidr.host(get(route, "gw")))
    near = (Cidr(one.packed[:-1] + bytes([last_byte]), one.alone.prefix - 8) for one in found or [_SUBNET])
    return list(dict.fromkeys(near))
