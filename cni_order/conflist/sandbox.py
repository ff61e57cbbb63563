"""`try`'s throwaway host: making it, with no link to the machine's network or CNI state, and seeing what it has."""

from __future__ import annotations

import os
import re
import socket
import sys
import time
from collections.abc import Collection, Iterable, Iterator

from pyroute2 import IPRoute

from ..context import Context
from ..host import netns
from ..known import plugins as known
from ..spec.document import get
from ..spec.parameters import is_ifname
from .loading import Conflist

_HIDDEN = ("/run", "/var/lib/cni")
_STATE_FOLDERS = ("/var/lib/cni", "/run/cni")
_IPTABLES_TABLES = ("filter", "nat", "mangle", "raw", "security")
_MAIN_AND_LOCAL, _BY_KERNEL = (254, 255), 2


def enter(plugin_folders: Iterable[str]) -> None:
    """There is no way back. Our code and the programs stay visible, even if they are inside a hidden folder."""
    keep = (
        *plugin_folders,
        *sys.path,
        sys.base_prefix,
        *os.get_exec_path(),
        os.path.dirname(os.path.dirname(__file__)),
    )
    kept = {os.path.realpath(path) for path in keep if os.path.isdir(path)}
    netns.unshare(netns.CLONE_NEWNS | netns.CLONE_NEWNET)
    netns.mount("none", "/", flags=netns.MS_REC | netns.MS_PRIVATE)
    for folder in map(os.path.realpath, _HIDDEN):
        while not os.path.isdir(folder):  # Making it to mount on would change the machine.
            folder = os.path.dirname(folder)  # noqa: PLW2901
        inside = {path: os.open(path, os.O_PATH) for path in sorted(kept) if path.startswith(folder + "/")}
        netns.mount("tmpfs", folder, "tmpfs")
        for path, fd in inside.items():
            os.makedirs(path, exist_ok=True)
            netns.mount(f"/proc/self/fd/{fd}", path, flags=netns.MS_BIND | netns.MS_REC)
            os.close(fd)


def furnish(conflist: Conflist) -> Iterator[str]:
    """A veth stands in for each master or device. Both its ends are here, so it leads nowhere."""
    users = [plugin for plugin in conflist.members if plugin.has(known.ON_A_MASTER) or plugin.has(known.TAKES_A_DEVICE)]
    mtu = max([1500, *(n for plugin in conflist.members if type(n := get(plugin.config, "mtu")) is int and n <= 65535)])
    bridges = {plugin.bridge for plugin in conflist.members}
    wanted = dict.fromkeys(plugin.master or str(get(plugin.config, "device") or "") for plugin in users)
    with IPRoute() as ip:
        ip.link("set", ifname="lo", state="up")
        for number, master in enumerate(wanted):
            name, peer = master or "try-uplink", f"try-peer{number}"
            if not is_ifname(name) or name in bridges or ip.link_lookup(ifname=name):
                continue
            ip.link("add", ifname=name, kind="veth", mtu=mtu, peer={"ifname": peer, "mtu": mtu})
            for end in (name, peer):
                ip.link("set", ifname=end, state="up")
            if not master:  # The plugin will take the link that has the default route.
                (index,) = ip.link_lookup(ifname=name)
                ip.addr("add", index=index, address="198.18.0.1", prefixlen=32)
                ip.route("add", dst="0.0.0.0/0", oif=index, scope="link")
            yield f"a veth stands in for {master or 'the default interface'}"


def firewall(context: Context) -> list[str]:
    """Every chain, rule and set, as lines."""
    found = []
    for tool in context.firewalls.all:
        for table in filter(None, map(tool.save, _IPTABLES_TABLES)):
            lines = (line for line in table.text.split("\n") if re.match(r"-A |:\S+ - ", line))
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


def network() -> list[str]:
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


def added_to_network(before: Collection[str]) -> list[str]:
    """The kernel dismantles a netns in its own time."""
    deadline = time.monotonic() + 2
    while (found := [one for one in network() if one not in before]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def files() -> list[str]:
    """But for locks, and host-local's note of where to go on."""
    return [
        f"file {os.path.join(folder, name)}"
        for root in _STATE_FOLDERS
        for folder, _, names in os.walk(root)
        for name in sorted(names)
        if name != "lock" and not name.startswith("last_reserved_ip")
    ]
