"""`try`: ADD, CHECK, destroy the netns, DEL, as a runtime would, on a throwaway host."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from .. import plugin as entry
from ..config.chains import ON_A_MASTER, OUR_TYPE, Chain, Delegate
from ..config.settings import DEFAULT_TIMEOUT
from ..context import Context
from ..delegates import Delegates
from ..host import sandbox
from ..host.netlink import Netlink
from ..host.netns import Netns
from ..spec import versions
from ..spec.addresses import Cidr
from ..spec.conversion import read_result, write_result
from ..spec.document import Json, decode, encode, get, without
from ..spec.errors import CniError, Failures
from ..spec.parameters import Attachment, is_ifname
from ..spec.results import Result
from ..spec.value import replace
from .conflist import IFNAME, Conflist, read_conflist
from .console import Console
from .leftovers import leftovers

_NETNS = "/run/netns/cni-order-try"
_CONTAINER_ID = "cni-order-try-4e1d0c7a"
_OFFERED = {"portMappings": [{"hostPort": 18080, "containerPort": 80, "protocol": "tcp"}]}


def run(args: Namespace, context: Context, console: Console) -> int:
    try:
        conflist = read_conflist(args.file)
        conflist.problems.check()
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    if obstacles := list(_obstacles(conflist)):
        for obstacle in obstacles:
            console.complain(f"{args.file} can't be tried in throwaway namespaces: {obstacle}")
        return 1
    sandbox.enter([*context.path, *sys.path, sys.base_prefix, *os.get_exec_path(), os.path.dirname(entry.__file__)])
    context = Context(context.env, context.log, "/run/unused", context.path, args.timeout, DEFAULT_TIMEOUT)
    _furnish(context.host, conflist, console)
    sandbox.create_netns(_NETNS)
    links = set(context.host.names())
    runtime = _Runtime(context, console, conflist)
    passed = runtime.perform("ADD")
    if passed:
        console.json(runtime.printed)
        passed = not versions.has_verb(conflist.version, "CHECK") or runtime.perform("CHECK")
    sandbox.destroy_netns(_NETNS)
    console.line("destroyed the netns")
    passed &= runtime.perform("DEL")
    left = leftovers(context, _CONTAINER_ID, links)
    for item in left:
        console.line(item, "left")
    if not left:
        console.line("nothing is left", "ok")
    return 0 if passed and not left else 1


def _all_plugins(conflist: Conflist) -> list[Delegate]:
    return [delegate for chain in conflist.chains for delegate in chain.delegates]


def _obstacles(conflist: Conflist) -> Iterator[str]:
    for plugin in _all_plugins(conflist):
        if plugin.ipam_type == "dhcp":
            yield f"{plugin.path} uses dhcp, which needs its daemon and the real network"
        if plugin.type == "host-device":
            yield f"{plugin.path} is host-device, which needs a real device"
        if get(plugin.config, "backend") == "firewalld":
            yield f"{plugin.path} uses firewalld, which would change the real firewall"
        if get(plugin.config, "linkInContainer"):
            yield f"{plugin.path} needs a master that is already in the container"


def _furnish(host: Netns, conflist: Conflist, console: Console) -> None:
    """A veth stands in for each master. Both its ends are here, so it leads nowhere."""
    netlink = Netlink(host)
    netlink.set_up("lo")
    users = [plugin for plugin in _all_plugins(conflist) if plugin.type in ON_A_MASTER]
    mtu = max([1500, *(n for plugin in users if type(n := get(plugin.config, "mtu")) is int and n <= 65535)])
    for number, master in enumerate(dict.fromkeys(str(get(plugin.config, "master") or "") for plugin in users)):
        name, peer = master or "try-uplink", f"try-peer{number}"
        if not is_ifname(name) or host.index(name):
            continue
        netlink.add_veth(name, peer, host, mtu=mtu)
        netlink.set_up(name)
        netlink.set_up(peer)
        if not master:  # The plugin will take the link that has the default route.
            index, address = host.index(name) or 0, Cidr.host("198.18.0.1")
            netlink.add_address(index, address)
            netlink.add_route(index, Cidr.parse("0.0.0.0/0"), address, None)
        console.line(f"a veth stands in for {master or 'the default interface'}")


def _confined(config: Any) -> Any:
    """Without its own paths, a config writes only to the default folders, and those are hidden."""
    if isinstance(config, dict):
        return {key: _confined(value) for key, value in without(config, ("dataDir", "logFile")).items()}
    return [_confined(item) for item in config] if isinstance(config, list) else config


class _Runtime:
    """What libcni does with a conflist. The cni-order entry is served by this very code, installed or not."""

    def __init__(self, context: Context, console: Console, conflist: Conflist) -> None:
        self._context = context
        self._console = console
        self._plugins = [self._prepare(plugin) for plugin in conflist.plugins]
        self._chain = Chain(IFNAME, conflist.network)
        attachment = Attachment(conflist.network, _CONTAINER_ID, IFNAME)
        self._delegates = Delegates(context.runner, context.log, context.path, attachment)
        self.printed: Json = {}

    @staticmethod
    def _prepare(plugin: Delegate) -> Delegate:
        config = _confined(plugin.config)
        granted = {key: value for key, value in _OFFERED.items() if get(config, "capabilities", key) is True}
        return replace(plugin, config={**config, "runtimeConfig": granted} if granted else config)

    def perform(self, verb: str) -> bool:
        failures = Failures()
        with failures:
            for plugin in reversed(self._plugins) if verb == "DEL" else self._plugins:
                self._call(verb, plugin)
        self._console.line(f"{verb}: {failures[0].msg}" if failures else verb, "failed" if failures else "ok")
        return not failures

    def _call(self, verb: str, plugin: Delegate) -> None:
        if plugin.type != OUR_TYPE and verb != "ADD":
            self._delegates.call(verb, plugin, self._chain, _NETNS)
        elif plugin.type != OUR_TYPE:
            self._keep(self._delegates.add(plugin, self._chain, _NETNS)[1], plugin.version)
        elif answer := self._serve(verb, plugin):
            self._keep(read_result(answer, plugin.version, IFNAME, _NETNS, "the result"), plugin.version)

    def _keep(self, result: Result, version: str) -> None:
        self._chain = replace(self._chain, result=result)
        self.printed = write_result(result, version)

    def _serve(self, verb: str, plugin: Delegate) -> Json:
        netconf = {**plugin.config, "cniVersion": plugin.version, "prevResult": self.printed or None}
        env = {
            "PATH": self._context.env.get("PATH", ""),
            "CNI_COMMAND": verb,
            "CNI_CONTAINERID": _CONTAINER_ID,
            "CNI_NETNS": _NETNS,
            "CNI_IFNAME": IFNAME,
            "CNI_PATH": ":".join(self._context.path),
        }
        output = bytearray()
        status = entry.serve(env, lambda _: encode(netconf), output.extend, self._console.log)
        answer = decode(bytes(output) or b"{}", "the answer")
        if status:
            raise CniError(answer["code"], answer["msg"])
        return answer
