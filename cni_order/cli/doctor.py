"""`doctor`: check the host, and give each finding its remedy."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from ..config.chains import OUR_TYPE
from ..context import Context
from ..delegates import Delegates
from ..host.folders import list_folder
from ..host.process import find_program
from ..hostlink import mending
from ..maintenance.cleanup import leaks
from ..records.identity import find_netns
from ..records.model import Record
from ..spec.document import MAX_BYTES
from ..spec.errors import CniError, Failures
from ..teardown.sight import Sight
from .console import Console, count

# A status, what was found, and the remedy.
Findings = Iterator[tuple[str, str, str]]


def run(args: Namespace, context: Context, console: Console) -> int:
    troubled = False
    checks = {
        "plugins": _plugins,
        "iptables": _iptables,
        "data folder": _data_folder,
        "attachments": _attachments,
        "rules": _leaks,
    }
    for topic, check in checks.items():
        failures = Failures()
        with failures:
            for status, text, remedy in check(context):
                console.finding(status, text, remedy)
                troubled |= status not in ("ok", "note")
        for error in failures:
            console.finding(
                "error", f"can't check the {topic}: {error.msg}", "" if os.geteuid() == 0 else "Run doctor as root."
            )
            troubled = True
    return 1 if troubled else 0


def _plugins(context: Context) -> Findings:
    runner = context.runner.with_timeout(3)  # What Nomad allows.
    delegates = Delegates(runner, context.log, context.path)
    names = sorted({name for folder in context.path for name in list_folder(folder)})
    programs = {name: program for name in names if (program := find_program(name, context.path))}
    for name, program in programs.items():
        try:
            speaks = delegates.supported(name, "VERSION")
            about = runner.run([program], env={"CNI_COMMAND": ""}, limit=MAX_BYTES)
        except CniError as error:
            yield "warning", f"{program}: {error.msg}", "Move it out: Nomad runs every executable in a plugin folder."
            continue
        release = re.search(rb"v?\d+\.\d+\.\d+\S*", (about.stderr + about.stdout).partition(b"\n")[0])
        version = release[0].decode(errors="replace") if release else "(release not stated)"
        yield "ok", f"{program} {version}, spec {' to '.join(dict.fromkeys(speaks[:1] + speaks[-1:]))}", ""
    path = ":".join(context.path)
    if not programs.keys() - {OUR_TYPE}:
        yield (
            "error",
            f"no plugin to delegate to in {path}",
            "Install containernetworking-plugins, or give --cni-path.",
        )
    if OUR_TYPE not in programs:
        yield (
            "note",
            f"cni-order itself is not in {path}",
            "Run install.sh, or link it into the runtime's plugin folder.",
        )


def _iptables(context: Context) -> Findings:
    firewalls = context.firewalls
    default, used = firewalls.default(4), set()
    for tool in firewalls.all:
        for name in ("filter", "nat", "mangle"):
            table = tool.save(name)
            if table is None:
                remedy = "Move native nft rules into a table of their own."
                yield "warning", f"{tool.name} can't read its {name} table", remedy
            if table is None or "\n-A " in table.text:
                used.add(tool.backend)
    if not default:
        yield "note", "iptables is not installed", "hostLink, ipMasq and portmap need it."
    elif used - {default.backend}:
        mix = f"the default back end is {default.backend}, but there are rules in {' and '.join(sorted(used))}"
        yield (
            "warning",
            f"iptables: a mix: {mix}",
            "Packets must pass both. Choose one with update-alternatives, and reboot.",
        )
    else:
        yield "ok", f"iptables: back end {default.backend}", ""


def _data_folder(context: Context) -> Findings:
    folder = existing = context.store.data_dir
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    disk = os.statvfs(existing)
    if not os.path.isdir(existing):
        yield "error", f"{existing} is not a folder", "Remove it, or choose another dataDir."
    elif exposed := context.store.exposure():
        yield "error", f"others can write {exposed}", "Check the records, then chown it to root and chmod go-w."
    elif disk.f_flag & os.ST_RDONLY or disk.f_bfree * disk.f_frsize < 1 << 20:
        yield "error", f"{folder} is on a disk that is read-only or full", "Make room: every ADD fails until then."
    else:
        yield "ok", f"data folder {folder}" + ("" if existing == folder else ", to be made by the first ADD"), ""


def _attachments(context: Context) -> Findings:
    sight, live, links = Sight(context.host), 0, []
    for found in context.store.all():
        if not isinstance(found, Record):
            remedy = (
                "Upgrade cni-order." if found.newer else "A DEL, or cleanup --network NAME --valid FILE, removes it."
            )
            yield "error", found.msg, remedy
        elif (state := sight.state(found)) != "live":
            yield "warning", f"{found.attachment} is {state}", "Run cni-order cleanup."
        elif not sight.look(found).visible:
            yield "note", f"{found.attachment}: its netns can't be seen from here", "Run doctor on the host itself."
        else:
            live += 1
            links += [(found, netns)] if found.link and (netns := find_netns(found)) else []
    yield "ok", count(live, "live attachment"), ""
    if mending.differences(context, links):
        yield "error", "the host links' rules are not as recorded", "Run cni-order repair."
    yield from ((one.severity, one.message, one.remedy) for one in mending.findings(context, links))


def _leaks(context: Context) -> Findings:
    networks = Counter(leak.attachment.network for leak in leaks(context))
    for network, number in sorted(networks.items()):
        remedy = (
            f"Unless they are live and not wrapped, these are leaks: cni-order cleanup --network {network} --valid FILE"
        )
        yield "warning", f"{network}: rules of {count(number, 'container')} with no record", remedy
    if not networks:
        yield "ok", "no leaked rules", ""
