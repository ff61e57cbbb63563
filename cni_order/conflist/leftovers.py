"""What a trial left on its throwaway host, found without the sweep's help so that it can catch the sweep out."""

from __future__ import annotations

import os
import re
import time

from ..context import Context
from ..host.netlink import Netlink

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
    netlink, deadline = Netlink(context.host), time.monotonic() + 2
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
