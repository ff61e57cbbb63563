"""`try`: ADD, CHECK, destroy the netns, DEL, as a runtime would, on a throwaway host."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pyroute2 import IPRoute, netns

from ..config.chains import OUR_TYPE, Chain, Delegate, lease_ranges
from ..config.settings import DEFAULT_TIMEOUT
from ..context import Context
from ..delegates import Delegates
from ..known import plugins as known
from ..known.runtimes import FIRST_IFNAME
from ..log import Log
from ..spec.addresses import Cidr
from ..spec.document import Json, decode, encode, get, objects, without
from ..spec.errors import CniError, DelegateError, MissingPluginError, as_cni_error
from ..spec.parameters import Attachment
from ..spec.results import Result, read_result, write_result
from ..spec.value import replace, value
from . import sandbox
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
    context, notes = _on_a_new_host(context, conflist, timeout)
    plugins = [replace(plugin, config=as_tried(plugin, notes)) for plugin in conflist.plugins]
    yield from (TrialStep("", note) for note in notes)
    network, firewall = sandbox.network(), sandbox.firewall(context)
    runtime = _Runtime(context, Attachment(conflist.network, _CONTAINER_ID, FIRST_IFNAME), plugins, serve, log)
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
    rules = [line for line in sandbox.firewall(context) if line not in firewall]
    others = [*sandbox.added_to_network(network), *sandbox.files()]
    shared = _shared_rules(context, conflist, plugins, serve) if rules else ()
    left = [TrialStep(LEFT, item) for item in (*(line for line in rules if line not in shared), *others)]
    yield from left or [TrialStep("ok", "nothing is left")]


def _on_a_new_host(context: Context, conflist: Conflist, timeout: float | None) -> tuple[Context, list[str]]:
    """With a netns for the container. Says what stands in for what."""
    sandbox.enter(context.path)
    notes = list(sandbox.furnish(conflist))
    netns.create(_NETNS)
    return Context(context.env, context.log, "/run/unused", context.path, timeout, DEFAULT_TIMEOUT), notes


def _shared_rules(context: Context, conflist: Conflist, plugins: list[Delegate], serve: Serve) -> set[str]:
    """Those that are nobody's, and so stay. No list of names says which, so that we can catch our own teardown out.

    They are what another container leaves too, on another host and with another link policy, unless they name its
    address.
    """
    context, _ = _on_a_new_host(context, conflist, context.timeout)
    context.log = Log(lambda _: None)
    attachment = Attachment(conflist.network, f"{_CONTAINER_ID}-other", FIRST_IFNAME)
    runtime = _Runtime(context, attachment, list(map(_with_another_policy, plugins)), serve, lambda _: None)
    list(runtime.perform("ADD"))
    added = runtime.addresses()
    list(runtime.perform("DEL"))
    return {line for line in sandbox.firewall(context) if added.isdisjoint(re.findall(r"[0-9a-f.:]+", line))}


def _with_another_policy(plugin: Delegate) -> Delegate:
    if plugin.type != OUR_TYPE or (link := get(plugin.config, "hostLink")) is None:
        return plugin
    other = {**without(link, ["allow"]), "allow": [] if get(link, "allow") else ["9/tcp"]}
    return replace(plugin, config={**without(plugin.config, ["hostLink"]), "hostLink": other})


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(
        self, context: Context, attachment: Attachment, plugins: list[Delegate], serve: Serve, log: Write
    ) -> None:
        self._context = context
        self._plugins = plugins
        self._entry = serve
        self._log = log
        self._chain = Chain(attachment.ifname, attachment.network)
        self._container_id = attachment.container_id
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
