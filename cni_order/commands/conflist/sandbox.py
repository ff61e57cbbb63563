"""The throwaway host of `try`: its namespaces, and what stands in there for a real host's devices and daemons."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from ...config.chains import Delegate, lease_ranges
from ...delegates import Delegates
from ...host.netns import CLONE_NEWNET, CLONE_NEWNS, MS_BIND, MS_PRIVATE, MS_REC, Netns, mount, unshare
from ...known import plugins as known
from ...spec.addresses import Cidr
from ...spec.document import Json, get, objects, without
from ...spec.errors import MissingPluginError
from ...spec.parameters import is_ifname
from .loading import Conflist

_SUBNET = Cidr.parse("198.19.0.0/24")
_OFFERED = {"portMappings": [{"hostPort": 18080, "containerPort": 80, "protocol": "tcp"}]}
_HIDDEN = ("/run", "/var/lib/cni")


def obstacles(conflist: Conflist, delegates: Delegates) -> Iterator[str]:
    """Each reason why the conflist can't be tried: a missing plugin, or a need that nothing can stand in for."""
    for plugin in conflist.members:
        try:
            delegates.require(plugin)
        except MissingPluginError as error:
            yield error.msg
        if plugin.has(known.TAKES_A_DEVICE) and not get(plugin.config, "device"):
            yield f"{plugin.path} is {plugin.type}, which needs a real device"
        if get(plugin.config, "backend") == "firewalld":
            yield f"{plugin.path} uses firewalld, which would change the real firewall"
        if get(plugin.config, "linkInContainer"):
            yield f"{plugin.path} needs a master that is already in the container"


def enter_sandbox(plugin_folders: Iterable[str]) -> None:
    """Move this process into new network and mount namespaces, with empty folders over /run and /var/lib/cni.

    There is no way back. Our code and the programs stay visible, even if they are inside a hidden folder.
    """
    keep = (
        *plugin_folders,
        *sys.path,
        sys.base_prefix,
        *os.get_exec_path(),
        os.path.dirname(os.path.dirname(__file__)),
    )
    kept = {os.path.realpath(path) for path in keep if os.path.isdir(path)}
    unshare(CLONE_NEWNS | CLONE_NEWNET)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    for folder in map(os.path.realpath, _HIDDEN):
        while not os.path.isdir(folder):  # Making it to mount on would change the machine.
            folder = os.path.dirname(folder)  # noqa: PLW2901
        inside = {path: os.open(path, os.O_PATH) for path in sorted(kept) if path.startswith(folder + "/")}
        mount("tmpfs", folder, "tmpfs")
        for path, fd in inside.items():
            os.makedirs(path, exist_ok=True)
            mount(f"/proc/self/fd/{fd}", path, flags=MS_BIND | MS_REC)
            os.close(fd)


def skip_duplicate_detection(netns: Netns) -> None:
    """Let a netns's new interfaces use their IPv6 addresses at once, if that can be set.

    The plugins would wait up to two seconds for each, and a throwaway host has no neighbour that could object.
    """
    with netns.entered(), suppress(OSError):  # The kernel may have no IPv6, and a container's /proc/sys is read-only.
        for scope in ("all", "default"):
            Path(f"/proc/sys/net/ipv6/conf/{scope}/accept_dad").write_text("0")


def make_masters(conflist: Conflist) -> Iterator[str]:
    """Make a veth for each master or device that the conflist needs, and yield a note for each.

    Both ends of the veth are in the throwaway host, so it leads nowhere.
    """
    users = [plugin for plugin in conflist.members if plugin.has(known.ON_A_MASTER) or plugin.has(known.TAKES_A_DEVICE)]
    stated_mtus = (get(plugin.config, "mtu") for plugin in conflist.members)
    mtu = max([1500, *(stated for stated in stated_mtus if type(stated) is int and stated <= 65535)])
    bridges = {plugin.bridge for plugin in conflist.members}
    wanted = dict.fromkeys(plugin.master or str(get(plugin.config, "device") or "") for plugin in users)
    with IPRoute() as ip:
        ip.link("set", ifname="lo", state="up")
        for number, master in enumerate(wanted):
            name = master if is_ifname(master) else f"try-uplink{number}"
            peer = f"try-peer{number}"
            if name in bridges or ip.link_lookup(ifname=name):
                continue
            ip.link("add", ifname=name, kind="veth", mtu=mtu, peer={"ifname": peer, "mtu": mtu})
            if master and master != name:
                with suppress(NetlinkError):  # It can be no name at all, and the plugin will say so.
                    ip.link("property_add", ifname=name, altname=master)
            for end in (name, peer):
                ip.link("set", ifname=end, state="up")
            if not master:  # The plugin will take the link that has the default route.
                (index,) = ip.link_lookup(ifname=name)
                ip.addr("add", index=index, address="198.18.0.1", prefixlen=32)
                ip.route("add", dst="0.0.0.0/0", oif=index, scope="link")
            yield f"a veth stands in for {master or 'the default interface'}"


def config_for_trial(plugin: Delegate, notes: list[str]) -> Json:
    """A plugin's config as the trial's runtime sends it: confined, and with a port mapping if it takes them.

    A line is added to `notes` for each thing that stands in for another.
    """
    config: Json = _confined(plugin.config, notes)
    granted = {key: value for key, value in _OFFERED.items() if key in plugin.capabilities}
    return {**config, "runtimeConfig": granted} if granted else config


def _confined(config: Any, notes: list[str]) -> Any:
    """A copy of a config, at any depth, without `dataDir` and `logFile`, and with stand-ins for dhcp and missing
    addresses.

    Without its own paths, a config writes only to the default folders, and those are hidden. Each stand-in is added to
    `notes`.
    """
    if isinstance(config, list):
        return [_confined(item, notes) for item in config]
    if not isinstance(config, dict):
        return config
    kept = {key: _confined(value, notes) for key, value in without(config, ("dataDir", "logFile")).items()}
    plugin = Delegate("", {**kept, "type": get(kept, "type")}, "")
    if plugin.has(known.MAKES_INTERFACE) and plugin.has(known.NEEDS_DAEMON):
        sample = f"198.19.{len(notes) + 1}.77/24"
        notes.append(f"{sample} stands in for what {plugin.ipam_type} would give {plugin.type}")
        return {**without(kept, ["ipam"]), "ipam": {"type": known.STATIC_IPAM, "addresses": [{"address": sample}]}}
    if plugin.has(known.MAKES_INTERFACE) and (added := _missing_addresses(plugin)):
        notes.append(f"{plugin.type} has no addresses of its own, so some stand in for those that it would be given")
        return {**without(kept, ["ipam"]), "ipam": {**get(kept, "ipam"), **added}}
    return kept


def _missing_addresses(plugin: Delegate) -> Json:
    """The IPAM keys to add if host-local or static has no addresses in its config. Empty if it has some."""
    if plugin.has(known.LEASES_IN_FILES) and not lease_ranges(plugin):
        return {"subnet": str(_addresses_beside_gateways(plugin, 0)[0])}
    if plugin.has(known.FIXED_ADDRESSES) and not objects(plugin.config, "ipam", "addresses"):
        return {"addresses": [{"address": str(address)} for address in _addresses_beside_gateways(plugin, 77)]}
    return {}


def _addresses_beside_gateways(plugin: Delegate, last_byte: int) -> list[Cidr]:
    """For each gateway in the plugin's routes, an address that differs from it only in the last byte.

    If its routes name no gateway, one address in the trial's own subnet.
    """
    gateways = []
    for route in objects(plugin.config, "ipam", "routes"):
        with suppress(ValueError):
            gateways.append(Cidr.host(get(route, "gw")))
    if not gateways:
        gateways = [_SUBNET]
    addresses = (Cidr(gateway.packed[:-1] + bytes([last_byte]), gateway.alone.prefix - 8) for gateway in gateways)
    return list(dict.fromkeys(addresses))
