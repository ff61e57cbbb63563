"""`try`: ADD, CHECK, destroy the netns and DEL, as a runtime would, on a throwaway host with no way out."""

from __future__ import annotations

import os
import re
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pyroute2 import IPRoute, NetlinkError, netns
from pyroute2 import config as pyroute2_config

from ...config.chains import OUR_TYPE, Chain, Delegate, lease_ranges
from ...config.settings import DEFAULT_TIMEOUT
from ...context import Context
from ...delegates import Delegates
from ...host.netns import CLONE_NEWNET, CLONE_NEWNS, MS_BIND, MS_PRIVATE, MS_REC, mount, unshare
from ...known import plugins as known
from ...known.runtimes import FIRST_IFNAME, Workload
from ...log import Log
from ...spec.addresses import Cidr
from ...spec.document import Json, decode, encode, get, objects, without
from ...spec.errors import CniError, DelegateError, MissingPluginError, as_cni_error
from ...spec.parameters import Attachment, is_ifname
from ...spec.results import Result, read_result, write_result
from ...spec.value import replace, value
from .loading import Conflist

Write = Callable[[bytes], object]
# The plugin's entry point, which is in a layer above this one: environment, stdin, stdout and stderr to exit status.
Serve = Callable[[Mapping[str, str], Callable[[int], bytes], Write, Write], int]

FAILED, LEFT = "failed", "left"
_NETNS = "/run/netns/cni-order-try"
_CONTAINER_ID = "cni-order-try-4e1d0c7a"
_SUBNET = Cidr.parse("198.19.0.0/24")
_OFFERED = {"portMappings": [{"hostPort": 18080, "containerPort": 80, "protocol": "tcp"}]}
_HIDDEN = ("/run", "/var/lib/cni")
_STATE_FOLDERS = ("/var/lib/cni", "/run/cni")
_IPTABLES_TABLES = ("filter", "nat", "mangle", "raw", "security")
_MAIN_AND_LOCAL, _BY_KERNEL = (254, 255), 2


@value
class TrialStep:
    """One thing that happened. A successful ADD's has its result."""

    status: str
    text: str
    result: Json | None = None


def trial(
    context: Context, conflist: Conflist, timeout: float | None, serve: Serve, log: Write, workload: Workload | None
) -> Iterator[TrialStep]:
    """This moves the process into the throwaway host, for good."""
    args = workload.cni_args if workload else ""
    context, notes = _on_a_new_host(context, conflist, timeout)
    plugins = [replace(plugin, config=_as_tried(plugin, notes)) for plugin in conflist.plugins]
    for workloads in (settings.workloads for settings in conflist.ours.values() if settings.workloads or workload):
        entry = workloads and workloads.entry_for(args)
        notes.append(
            f"{entry.path if entry else 'no entry of workloads'} applies to {workload or 'a nameless container'}"
        )
    yield from (TrialStep("", note) for note in notes)
    network, firewall = _network(), _firewall(context)
    runtime = _Runtime(context, Attachment(conflist.network, _CONTAINER_ID, FIRST_IFNAME), args, plugins, serve, log)
    yield from (added := list(runtime.perform("ADD")))
    names = (name for plugin in conflist.members for name in (plugin.type, plugin.ipam_type) if name)
    if added[-1].status != FAILED:
        yield from runtime.perform("CHECK") if conflist.is_checked else ()
    elif strangers := ", ".join(dict.fromkeys(name for name in names if not known.is_stock(name))):
        reason = f"{strangers} may need files, daemons or a network that the throwaway host lacks"
        yield TrialStep("unknown", f"whether it fails on a real host too: {reason}")
    netns.remove(_NETNS)
    yield TrialStep("", "destroyed the netns")
    yield from runtime.perform("DEL")
    rules = [line for line in _firewall(context) if line not in firewall]
    others = [*_added_to_network(network), *_files()]
    if (shared := _shared_rules(context, conflist, args, plugins, serve, added[-1].status) if rules else set()) is None:
        yield TrialStep("unknown", "which of the firewall's new rules are shared: a second container didn't start")
        shared = {line for line in rules if _CONTAINER_ID not in line}
    left = [TrialStep(LEFT, item) for item in (*(line for line in rules if line not in shared), *others)]
    yield from left or [TrialStep("ok", "nothing is left")]


def _on_a_new_host(context: Context, conflist: Conflist, timeout: float | None) -> tuple[Context, list[str]]:
    """With a netns for the container. Says what stands in for what."""
    _enter_sandbox(context.path)
    notes = list(_furnish(conflist))
    # It forks for each step in another netns, and by default gives a loaded node two seconds for that.
    pyroute2_config.default_communicate_timeout = pyroute2_config.default_create_socket_timeout = DEFAULT_TIMEOUT
    netns.create(_NETNS)
    return Context(context.env, context.log, "/run/unused", context.path, timeout, DEFAULT_TIMEOUT), notes


def _shared_rules(
    context: Context, conflist: Conflist, args: str, plugins: list[Delegate], serve: Serve, first: str
) -> set[str] | None:
    """Those that are nobody's, and so stay. No list of names says which, so that we can catch our own teardown out.

    They are what another container leaves too, on another host and with another link policy, unless they name its
    address. None if that one's ADD fares worse than the `first`.
    """
    context, _ = _on_a_new_host(context, conflist, context.timeout)
    context.log = Log(lambda _: None)
    attachment = Attachment(conflist.network, f"{_CONTAINER_ID}-other", FIRST_IFNAME)
    runtime = _Runtime(context, attachment, args, list(map(_with_another_policy, plugins)), serve, lambda _: None)
    if list(runtime.perform("ADD"))[-1].status == FAILED != first:
        return None
    added = runtime.addresses()
    list(runtime.perform("DEL"))
    return {line for line in _firewall(context) if added.isdisjoint(re.findall(r"[0-9a-f.:]+", line))}


def _with_another_policy(plugin: Delegate) -> Delegate:
    def changed(owner: Json) -> Json:
        if (link := get(owner, "hostLink")) is None:
            return owner
        other = {**without(link, ["allow"]), "allow": [] if get(link, "allow") else ["9/tcp"]}
        return {**without(owner, ["hostLink"]), "hostLink": other}

    if plugin.type != OUR_TYPE:
        return plugin
    entries = list(map(changed, objects(plugin.config, "workloads")))
    return replace(plugin, config={**without(changed(plugin.config), ["workloads"]), "workloads": entries})


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(
        self, context: Context, attachment: Attachment, args: str, plugins: list[Delegate], serve: Serve, log: Write
    ) -> None:
        self._context = context
        self._args = args
        self._plugins = plugins
        self._entry = serve
        self._log = log
        self._chain = Chain(attachment.ifname, attachment.network)
        self._container_id = attachment.container_id
        self._delegates = Delegates(context.runner, context.log, context.path, attachment, args)
        self._result: Json | None = None

    def perform(self, verb: str) -> Iterator[TrialStep]:
        """The last step is the verdict."""
        for plugin in reversed(self._plugins) if verb == "DEL" else self._plugins:
            try:
                self._call(verb, plugin)
            except Exception as error:
                said = error.said if isinstance(error, DelegateError) and plugin.has(known.MAPS_PORTS) else ""
                if not known.error_says(said, known.PORTS_UNCHECKED):
                    yield TrialStep(FAILED, f"{verb}: {as_cni_error(error).msg}")
                    return
                yield TrialStep("note", f"this old {plugin.type} fails every CHECK, unless it is one of the delegates")
        yield TrialStep("ok", verb, self._result if verb == "ADD" else None)

    def addresses(self) -> set[str]:
        """Those in its netns, whether or not the result has them."""
        with IPRoute(netns=_NETNS) as ip:
            found = (one.get("address") for one in ip.get_addr() if one["scope"] == 0)
            return {*found, *self._chain.ips}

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
            "CNI_CONTAINERID": self._container_id,
            "CNI_NETNS": _NETNS,
            "CNI_IFNAME": FIRST_IFNAME,
            "CNI_ARGS": self._args,
            "CNI_PATH": ":".join(self._context.path),
        }
        output = bytearray()
        status = self._entry(env, lambda _: encode(netconf), output.extend, self._log)
        answer = decode(bytes(output) or b"{}", "the answer")
        if status:
            raise CniError(answer["code"], answer["msg"])
        return answer


def obstacles(conflist: Conflist, delegates: Delegates) -> Iterator[str]:
    """What nothing can stand in for."""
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


def _as_tried(plugin: Delegate, notes: list[str]) -> Json:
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
    if plugin.has(known.MAKES_INTERFACE) and plugin.has(known.NEEDS_DAEMON):
        sample = f"198.19.{len(notes) + 1}.77/24"
        notes.append(f"{sample} stands in for what {plugin.ipam_type} would give {plugin.type}")
        return {**without(kept, ["ipam"]), "ipam": {"type": known.STATIC_IPAM, "addresses": [{"address": sample}]}}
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


def _enter_sandbox(plugin_folders: Iterable[str]) -> None:
    """There is no way back. Our code and the programs stay visible, even if they are inside a hidden folder."""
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


def _furnish(conflist: Conflist) -> Iterator[str]:
    """A veth stands in for each master or device. Both its ends are here, so it leads nowhere."""
    users = [plugin for plugin in conflist.members if plugin.has(known.ON_A_MASTER) or plugin.has(known.TAKES_A_DEVICE)]
    mtu = max([1500, *(n for plugin in conflist.members if type(n := get(plugin.config, "mtu")) is int and n <= 65535)])
    bridges = {plugin.bridge for plugin in conflist.members}
    wanted = dict.fromkeys(plugin.master or str(get(plugin.config, "device") or "") for plugin in users)
    with IPRoute() as ip:
        ip.link("set", ifname="lo", state="up")
        for number, master in enumerate(wanted):
            name, peer = master if is_ifname(master) else f"try-uplink{number}", f"try-peer{number}"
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


def _firewall(context: Context) -> list[str]:
    """Every chain, rule and set, as lines."""
    found = []
    for tool in context.firewalls.all:
        for table in filter(None, map(tool.save, _IPTABLES_TABLES)):
            lines = (line for line in table.text.split("\n") if re.match(r"-[AN] |:\S+ - ", line))
            found += [f"{tool.name} -t {table.name} {line}" for line in lines]
    if nft := context.runner.which("nft"):
        listing = context.runner.run([nft, "--stateless", "list", "ruleset"]).stdout.decode(errors="replace")
        of_iptables = rf"table ip6? ({'|'.join(_IPTABLES_TABLES)})$" if context.firewalls.all else "$"
        for name, body in re.findall(r"^(table .*?) \{\n(.*?)^\}", listing, re.M | re.S):
            for part, rules in (
                () if re.match(of_iptables, name) else re.findall(r"^\t(\w.*?) \{\n(.*?)^\t\}", body, re.M | re.S)
            ):
                found += [f"nft {name} {part} {line.strip()}".strip() for line in ("", *rules.splitlines())]
    return found


def _network() -> list[str]:
    """Links, routes and routing rules, but for bridges, which stay, and what the kernel adds by itself."""
    with IPRoute() as ip:
        links = {one["index"]: one for one in ip.get_links()}
        bridges = {index for index, one in links.items() if one.get(("linkinfo", "kind")) == "bridge"}
        found = [f"link {one.get('ifname')}" for index, one in links.items() if index not in bridges]
        for route in ip.get_routes():
            table = route.get_attr("RTA_TABLE")
            if route.get("oif") not in bridges and not (table in _MAIN_AND_LOCAL and route["proto"] == _BY_KERNEL):
                found.append(f"route {route.get('dst') or 'default'}/{route['dst_len']} table {table}")
        for family, version in ((socket.AF_INET, 4), (socket.AF_INET6, 6)):
            for rule in ip.get_rules(family):
                words = (f"{name.removeprefix('FRA_').lower()} {setting}" for name, setting in rule["attrs"])
                found.append(f"IPv{version} routing rule {' '.join(words)}")
    return found


def _added_to_network(before: Collection[str]) -> list[str]:
    """The kernel dismantles a netns in its own time."""
    deadline = time.monotonic() + 2
    while (found := [one for one in _network() if one not in before]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _files() -> list[str]:
    """But for locks, and host-local's note of where to go on."""
    return [
        f"file {os.path.join(folder, name)}"
        for root in _STATE_FOLDERS
        for folder, _, names in os.walk(root)
        for name in sorted(names)
        if name != "lock" and not name.startswith("last_reserved_ip")
    ]
