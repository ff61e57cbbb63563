"""`try`: ADD, CHECK, destroy the netns, DEL, as a runtime would, on a throwaway host."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..config.chains import OUR_TYPE, Chain, Delegate, lease_ranges
from ..config.settings import DEFAULT_TIMEOUT
from ..context import Context
from ..delegates import Delegates
from ..host import sandbox
from ..host.netns import Netns
from ..host.pyroute import RtnetlinkWriter
from ..known import plugins as known
from ..known.runtimes import FIRST_IFNAME
from ..spec.addresses import Cidr
from ..spec.document import Json, decode, encode, get, objects, without
from ..spec.errors import CniError, DelegateError, MissingPluginError, as_cni_error
from ..spec.parameters import Attachment, is_ifname
from ..spec.results import Result, read_result, write_result
from ..spec.value import replace, value
from .loading import Conflist

Write = Callable[[bytes], object]
# The plugin's entry point, which is in a layer above this one: environment, stdin, stdout and stderr to exit status.
Serve = Callable[[Mapping[str, str], Callable[[int], bytes], Write, Write], int]

FAILED, LEFT = "failed", "left"
_NETNS = "/run/netns/cni-order-try"
_CONTAINER_ID = "cni-order-try-4e1d0c7a"


@value
class TrialStep:
    """One thing that happened. A successful ADD's has its result."""

    status: str
    text: str
    result: Json | None = None


def trial(context: Context, conflist: Conflist, timeout: float | None, serve: Serve, log: Write) -> Iterator[TrialStep]:
    """This moves the process into the throwaway host, for good."""
    package = os.path.dirname(os.path.dirname(__file__))
    sandbox.enter([*context.path, *sys.path, sys.base_prefix, *os.get_exec_path(), package])
    context = Context(context.env, context.log, "/run/unused", context.path, timeout, DEFAULT_TIMEOUT)
    notes = list(furnish(context.host, conflist))
    plugins = [replace(plugin, config=as_tried(plugin, notes)) for plugin in conflist.plugins]
    yield from (TrialStep("", note) for note in notes)
    sandbox.create_netns(_NETNS)
    links = set(context.host.names())
    runtime = _Runtime(context, conflist.network, plugins, serve, log)
    yield from (added := list(runtime.perform("ADD")))
    names = (name for plugin in conflist.members for name in (plugin.type, plugin.ipam_type) if name)
    if added[-1].status != FAILED:
        yield from runtime.perform("CHECK") if conflist.is_checked else ()
    elif strangers := ", ".join(dict.fromkeys(name for name in names if not known.is_stock(name))):
        reason = f"{strangers} may need files, daemons or a network that the throwaway host lacks"
        yield TrialStep("unknown", f"whether it fails on a real host too: {reason}")
    sandbox.destroy_netns(_NETNS)
    yield TrialStep("", "destroyed the netns")
    yield from runtime.perform("DEL")
    left = [TrialStep(LEFT, item) for item in leftovers(context, _CONTAINER_ID, links)]
    yield from left or [TrialStep("ok", "nothing is left")]


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(self, context: Context, network: str, plugins: list[Delegate], serve: Serve, log: Write) -> None:
        self._context = context
        self._plugins = plugins
        self._entry = serve
        self._log = log
        self._chain = Chain(FIRST_IFNAME, network)
        attachment = Attachment(network, _CONTAINER_ID, FIRST_IFNAME)
        self._delegates = Delegates(context.runner, context.log, context.path, attachment)
        self._result: Json | None = None

    def perform(self, verb: str) -> Iterator[TrialStep]:
        """The last step is the verdict."""
        for plugin in reversed(self._plugins) if verb == "DEL" else self._plugins:
            try:
                self._call(verb, plugin)
            except Exception as error:
                said = error.said if isinstance(error, DelegateError) and plugin.has(known.MAPS_PORTS) else ""
                if not known.means(said, known.PORTS_UNCHECKED):
                    yield TrialStep(FAILED, f"{verb}: {as_cni_error(error).msg}")
                    return
                yield TrialStep("note", f"this old {plugin.type} fails every CHECK, unless it is one of the delegates")
        yield TrialStep("ok", verb, self._result if verb == "ADD" else None)

    def _call(self, verb: str, plugin: Delegate) -> None:
        if plugin.type != OUR_TYPE and verb != "ADD":
            self._delegates.call(verb, plugin, self._chain, _NETNS)
        elif plugin.type != OUR_TYPE:
            self._keep(self._delegates.add(plugin, self._chain, _NETNS)[1], plugin.version)
        elif answer := self._serve(verb, plugin):
            self._keep(read_result(answer, plugin.version, FIRST_IFNAME, _NETNS, "the result"), plugin.version)

    def _keep(self, result: Result, version: str) -> None:
        self._chain = replace(self._chain, result=result)
        self._result = write_result(result.stated, version)

    def _serve(self, verb: str, plugin: Delegate) -> Json:
        own = {"cniVersion": plugin.version, "prevResult": self._result, "syslog": False}
        if verb == "DEL" and not get(plugin.config, "logLevel"):  # Its warnings would be about the netns that we took.
            own["logLevel"] = "error"
        netconf = {**without(plugin.config, own), **own}
        env = {
            "PATH": self._context.env.get("PATH", ""),
            "CNI_COMMAND": verb,
            "CNI_CONTAINERID": _CONTAINER_ID,
            "CNI_NETNS": _NETNS,
            "CNI_IFNAME": FIRST_IFNAME,
            "CNI_PATH": ":".join(self._context.path),
        }
        output = bytearray()
        status = self._entry(env, lambda _: encode(netconf), output.extend, self._log)
        answer = decode(bytes(output) or b"{}", "the answer")
        if status:
            raise CniError(answer["code"], answer["msg"])
        return answer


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
    netlink = RtnetlinkWriter(host)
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


# Rules that all of a host's containers share name no container, no single address and no hash.
_OWNED = re.compile(r"CNI-(DN-|ORDER-[IF]-)?[0-9a-f]{16}|^-A CNI-FORWARD -[sd] ")
_STATE_FOLDERS = ("/var/lib/cni", "/run/cni")


def leftovers(context: Context, container_id: str, links_before: set[str]) -> list[str]:
    return [*_rules(context, container_id), *_links(context, links_before), *_files()]


def _rules(context: Context, container_id: str) -> list[str]:
    found = []
    for tool in context.firewalls.all:
        for table in filter(None, map(tool.save, ("filter", "nat", "mangle"))):
            found += [f"{tool.name} -t {table.name} {line}" for line in table.text.split("\n") if _OWNED.search(line)]
    if nft := context.runner.which("nft"):
        lines = context.runner.run([nft, "list", "ruleset"]).stdout.decode(errors="replace").split("\n")
        found += [f"nft {line.strip()}" for line in lines if container_id in line and "name: " not in line]
    return found


def _links(context: Context, before: set[str]) -> list[str]:
    netlink, deadline = RtnetlinkWriter(context.host), time.monotonic() + 2
    while True:
        try:
            links = filter(None, map(netlink.link, sorted(set(context.host.names()) - before)))
            found = [f"link {link.name}" for link in links if link.kind != "bridge"]
        except OSError:  # One went while we looked.
            continue
        if not found or time.monotonic() > deadline:  # The kernel dismantles a netns in its own time.
            return found
        time.sleep(0.05)


def _files() -> list[str]:
    return [
        f"file {os.path.join(folder, name)}"
        for root in _STATE_FOLDERS
        for folder, _, names in os.walk(root)
        for name in sorted(names)
        if name != "lock" and not name.startswith("last_reserved_ip")
    ]
