"""Checks of the machine: its plugins, iptables, Python and our data folder."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator

from ...config.chains import OUR_TYPE
from ...context import Context
from ...delegates import Delegates
from ...findings import ERROR, NOTE, OK, WARNING, Finding
from ...host.folders import list_folder
from ...host.process import find_program
from ...objects import localnet
from ...spec.document import MAX_BYTES, on_fallback
from ...spec.errors import CniError


def plugins(context: Context) -> Iterator[Finding]:
    runner = context.runner.with_timeout(3)  # What Nomad allows.
    delegates = Delegates(runner, context.log, context.path)
    names = sorted({name for folder in context.path for name in list_folder(folder)})
    programs = {name: program for name in names if (program := find_program(name, context.path))}
    for name, program in programs.items():
        try:
            speaks = delegates.supported(name, "VERSION")
            about = runner.run([program], env={"CNI_COMMAND": ""}, limit=MAX_BYTES)
        except CniError as error:
            remedy = "Move it out: Nomad runs every executable in a plugin folder."
            yield Finding("not-a-plugin", WARNING, f"{program}: {error.msg}", remedy)
            continue
        release = re.search(rb"v?\d+\.\d+\.\d+\S*", (about.stderr + about.stdout).partition(b"\n")[0])
        version = release[0].decode(errors="replace") if release else "(release not stated)"
        yield Finding("plugin", OK, f"{program} {version}, spec {' to '.join(dict.fromkeys(speaks[:1] + speaks[-1:]))}")
    path = ":".join(context.path)
    if not programs.keys() - {OUR_TYPE}:
        remedy = "Install containernetworking-plugins, or give --cni-path."
        yield Finding("no-plugins", ERROR, f"no plugin to delegate to in {path}", remedy)
    if OUR_TYPE not in programs:
        remedy = "Install it there, or link it into the runtime's plugin folder."
        yield Finding("not-installed", NOTE, f"cni-order itself is not in {path}", remedy)


def python() -> Iterator[Finding]:
    if on_fallback():
        message = "this installation has no orjson for Python {}.{}, so the standard library does its work"
        yield Finding(
            "json-fallback", WARNING, message.format(*sys.version_info), "Reinstall cni-order's latest release."
        )


def iptables(context: Context) -> Iterator[Finding]:
    default, used = context.firewalls.default(4), set()
    for tool in context.firewalls.all:
        for name in ("filter", "nat", "mangle"):
            table = tool.save(name)
            if table is None:
                remedy = "Move native nft rules into a table of their own."
                yield Finding("iptables-unreadable", WARNING, f"{tool.name} can't read its {name} table", remedy)
            if table is None or "\n-A " in table.text:
                used.add(tool.backend)
    if not default:
        yield Finding("iptables-absent", NOTE, "iptables is not installed", "Plugins older than 1.6 need it.")
    elif used - {default.backend}:
        mix = f"the default back end is {default.backend}, but there are rules in {' and '.join(sorted(used))}"
        remedy = "Packets must pass both. Choose one with update-alternatives, and reboot."
        yield Finding("iptables-mixed", WARNING, f"iptables: a mix: {mix}", remedy)
    else:
        yield Finding("iptables", OK, f"iptables: back end {default.backend}")


def loopback(context: Context) -> Iterator[Finding]:
    for name in localnet.exposing(context.host):
        message = f"route_localnet is on for {name}, so other machines can reach what listens on this host's 127.0.0.1"
        remedy = (
            f"Run sysctl -w {shlex.quote(f'net/ipv4/conf/{name}/route_localnet')}=0. "
            "Containers behind it then need a host link to serve their host ports at 127.0.0.1."
        )
        yield Finding("loopback-exposed", WARNING, message, remedy)


def data_folder(context: Context) -> Iterator[Finding]:
    folder = existing = context.store.data_dir
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    disk = os.statvfs(existing)
    if not os.path.isdir(existing):
        remedy = "Remove it, or choose another dataDir."
        yield Finding("data-folder-unusable", ERROR, f"{existing} is not a folder", remedy)
    elif exposed := context.store.exposure():
        remedy = "Check the records, then chown it to root and chmod go-w."
        yield Finding("data-folder-exposed", ERROR, f"others can write {exposed}", remedy)
    elif disk.f_flag & os.ST_RDONLY or disk.f_bfree * disk.f_frsize < 1 << 20:
        message = f"{folder} is on a disk that is read-only or full"
        yield Finding("data-folder-unusable", ERROR, message, "Make room: every ADD fails until then.")
    else:
        unmade = "" if existing == folder else ", to be made by the first ADD"
        yield Finding("data-folder", OK, f"data folder {folder}{unmade}")
