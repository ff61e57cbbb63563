"""The state of the throwaway host as lines of text, so that `try` can tell what a container has left."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Collection

from pyroute2 import IPRoute

from ...context import Context

_STATE_FOLDERS = ("/var/lib/cni", "/run/cni")
_IPTABLES_TABLES = ("filter", "nat", "mangle", "raw", "security")
_MAIN_AND_LOCAL = (254, 255)  # Routing tables.
_BY_KERNEL = 2  # RTPROT_KERNEL


def list_firewall(context: Context) -> list[str]:
    """Every chain, rule and set of iptables and nftables, each as a line of text."""
    lines = []
    for tool in context.firewalls.all:
        for table in filter(None, map(tool.save, _IPTABLES_TABLES)):
            chains_and_rules = (line for line in table.text.split("\n") if re.match(r"-[AN] |:\S+ - ", line))
            lines += [f"{tool.name} -t {table.name} {line}" for line in chains_and_rules]
    if nft := context.runner.which("nft"):
        listing = context.runner.run([nft, "--stateless", "list", "ruleset"]).stdout.decode(errors="replace")
        for name, body in re.findall(r"^(table .*?) \{\n(.*?)^\}", listing, re.M | re.S):
            if context.firewalls.all and re.match(rf"table ip6? ({'|'.join(_IPTABLES_TABLES)})$", name):
                continue  # iptables has listed it.
            for part, rules in re.findall(r"^\t(\w.*?) \{\n(.*?)^\t\}", body, re.M | re.S):
                lines += [f"nft {name} {part} {line.strip()}".strip() for line in ("", *rules.splitlines())]
    return lines


def list_network() -> list[str]:
    """The links, routes and routing rules, each as a line, but for bridges, which stay, and the kernel's own routes."""
    with IPRoute() as ip:
        links = {link["index"]: link for link in ip.get_links()}
        bridges = {index for index, link in links.items() if link.get(("linkinfo", "kind")) == "bridge"}
        lines = [f"link {link.get('ifname')}" for index, link in links.items() if index not in bridges]
        for route in ip.get_routes():
            table = route.get_attr("RTA_TABLE")
            if route.get("oif") not in bridges and not (table in _MAIN_AND_LOCAL and route["proto"] == _BY_KERNEL):
                lines.append(f"route {route.get('dst') or 'default'}/{route['dst_len']} table {table}")
        for family, version in ((socket.AF_INET, 4), (socket.AF_INET6, 6)):
            for rule in ip.get_rules(family):
                words = (f"{name.removeprefix('FRA_').lower()} {setting}" for name, setting in rule["attrs"])
                lines.append(f"IPv{version} routing rule {' '.join(words)}")
    return lines


def lasting_network_additions(before: Collection[str]) -> list[str]:
    """What `list_network` shows now and didn't before, after waiting up to two seconds for it to go.

    The kernel dismantles a netns in its own time.
    """
    deadline = time.monotonic() + 2
    while True:
        added = [line for line in list_network() if line not in before]
        if not added or time.monotonic() >= deadline:
            return added
        time.sleep(0.05)


def list_state_files() -> list[str]:
    """The files in the plugins' state folders, each as a line, but for locks and host-local's note of
    where to go on.
    """
    return [
        f"file {os.path.join(folder, name)}"
        for root in _STATE_FOLDERS
        for folder, _, names in os.walk(root)
        for name in sorted(names)
        if name != "lock" and not name.startswith("last_reserved_ip")
    ]
