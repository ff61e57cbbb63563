"""For `doctor`: whether this node has what cni-order needs: plugins, orjson, iptables and a data folder."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...config.chains import OUR_TYPE
from ...context import Context
from ...delegates import Delegates
from ...findings import ERROR, NOTE, OK, WARNING, Finding
from ...host.folders import list_folder
from ...host.process import find_program
from ...spec.document import MAX_BYTES, on_fallback
from ...spec.errors import CniError


def check_plugins(context: Context, well: list[str]) -> Iterator[Finding]:
    """A finding for each executable in the plugin folders, and for missing ones. Adds those that answer to `well`."""
    names = sorted({name for folder in context.path for name in list_folder(folder)})
    programs = {name: program for name in names if (program := find_program(name, context.path))}
    with ThreadPoolExecutor(4) as pool:  # Each is started twice.
        answers = list(pool.map(partial(_ask_plugin, context), programs, programs.values()))
    well += (name for name, answer in zip(programs, answers, strict=True) if answer.severity == OK)
    yield from answers
    path = ":".join(context.path)
    if not programs.keys() - {OUR_TYPE}:
        remedy = "Install containernetworking-plugins, or give --cni-path."
        yield Finding("no-plugins", ERROR, f"no plugin to delegate to in {path}", remedy)
    if OUR_TYPE not in programs:
        remedy = "Install it there, or link it into the runtime's plugin folder."
        yield Finding("not-installed", NOTE, f"cni-order itself is not in {path}", remedy)


def _ask_plugin(context: Context, name: str, program: str) -> Finding:
    """Run a program as a plugin, and return a finding with its release and spec versions, or one that it is none."""
    runner = context.runner.with_timeout(3)  # What Nomad allows.
    try:
        speaks = Delegates(runner, context.log, context.path).supported(name, "VERSION")
        about = runner.run([program], env={"CNI_COMMAND": ""}, limit=MAX_BYTES)
    except CniError as error:
        remedy = "Move it out: Nomad runs every executable in a plugin folder."
        return Finding("not-a-plugin", WARNING, f"{program}: {error.msg}", remedy)
    release = re.search(rb"v?\d+\.\d+\.\d+\S*", (about.stderr + about.stdout).partition(b"\n")[0])
    version = release[0].decode(errors="replace") if release else "(release not stated)"
    return Finding("plugin", OK, f"{program} {version}, spec {' to '.join(dict.fromkeys(speaks[:1] + speaks[-1:]))}")


def check_python() -> Iterator[Finding]:
    """A warning if this installation has no orjson for the running Python."""
    if on_fallback():
        message = "this installation has no orjson for Python {}.{}, so the standard library does its work"
        remedy = "Reinstall cni-order's latest release."
        yield Finding("json-fallback", WARNING, message.format(*sys.version_info), remedy)


def check_iptables(context: Context) -> Iterator[Finding]:
    """Findings on which iptables back end is the default, whether the other has rules too, and unreadable tables."""
    default = context.firewalls.default(4)
    used = set()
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
        message = (
            f"iptables: the default back end is {default.backend}, but there are rules in {' and '.join(sorted(used))}"
        )
        remedy = "Packets must pass both. Choose one with update-alternatives, and reboot."
        yield Finding("iptables-mixed", WARNING, message, remedy)
    else:
        yield Finding("iptables", OK, f"iptables: back end {default.backend}")


def check_data_folder(context: Context) -> Iterator[Finding]:
    """One finding that says whether records can be kept safely in the data folder."""
    folder = existing = context.store.data_dir
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    disk = os.statvfs(existing)
    if not os.path.isdir(existing):
        remedy = "Move it away, or choose another dataDir."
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
