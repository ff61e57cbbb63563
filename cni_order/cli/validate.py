"""`validate`: every problem of some conflists at once. It runs plugins only to ask their VERSION."""

from __future__ import annotations

import os
import re
from argparse import Namespace

from ..config.chains import OUR_TYPE, Delegate
from ..context import Context
from ..delegates import Delegates, MissingPluginError
from ..spec import versions
from ..spec.document import get
from ..spec.errors import CniError
from . import lint
from .conflist import Conflist, read_conflist
from .console import Console
from .forecast import forecast
from .lint import ERROR, NOTE, WARNING, at
from .overlaps import overlaps


def run(args: Namespace, context: Context, console: Console) -> int:
    findings: dict[str, list[tuple[str, str]]] = {}
    conflists, delegates = [], context.delegates()
    for file in {os.path.realpath(file): file for file in args.files}.values():
        try:
            conflist = read_conflist(file)
        except CniError as error:
            findings[file] = [(ERROR, error.msg)]
            continue
        conflists.append(conflist)
        findings[file] = [
            *((ERROR, error.msg) for error in conflist.problems),
            *lint.structure(conflist),
            *_plugins(conflist, delegates),
            *_forecast(conflist),
        ]
        if conflist.has_bom:
            console.complain(f"warning: {file} has a byte order mark; remove it, or runtimes won't load the file")
    for conflist, finding in overlaps(conflists):
        findings[conflist.file].append(finding)
    for file, found in findings.items():
        for status, text in sorted(dict.fromkeys(found), key=lambda item: (ERROR, WARNING, NOTE).index(item[0])):
            console.line(f"{file}: {text}", status)
        if all(status != ERROR for status, _ in found):
            console.line(file, "ok")
    return 1 if any(status == ERROR for found in findings.values() for status, _ in found) else 0


def _forecast(conflist: Conflist) -> list[tuple[str, str]]:
    """An invalid config has no future to tell, but may have more mistakes, as long as its chains are known."""
    if not conflist.plugins or any(re.search("delegates|type", error.msg) for error in conflist.problems):
        return []
    return [finding for finding in forecast(conflist) if finding[0] == ERROR or not conflist.problems]


def _plugins(conflist: Conflist, delegates: Delegates) -> lint.Findings:
    for plugin in (*conflist.ours, *(delegate for chain in conflist.chains for delegate in chain.delegates)):
        for name, key in ((plugin.type, "type"), (plugin.ipam_type, "ipam.type")):
            try:
                if name:
                    delegates.find(name, at(plugin, key))
                if name == plugin.type != OUR_TYPE:
                    yield from _age(plugin, delegates, wrapped=plugin not in conflist.plugins)
            except MissingPluginError as error:
                yield WARNING if name == OUR_TYPE else ERROR, error.msg
            except CniError as error:
                yield ERROR, f"{error.msg}; upgrade the plugin, or use a cniVersion that it speaks"


def _age(plugin: Delegate, delegates: Delegates, *, wrapped: bool) -> lint.Findings:
    version = delegates.negotiate(plugin).version
    if wrapped and versions.has_verb(plugin.version, "CHECK") and not versions.has_verb(version, "CHECK"):
        yield WARNING, f"{at(plugin, 'type')}: {plugin.type} stops at {version}, so it is never CHECKed; upgrade it"
    # The stock plugins gained both in release 1.6, and older ones ignore the key.
    for key in ("ipMasqBackend", "backend"):
        if get(plugin.config, key) == "nftables" and "1.1.0" not in delegates.supported(plugin.type, plugin.path):
            yield (
                ERROR,
                f"{at(plugin, key)}: this {plugin.type} is too old for nftables; upgrade it, or remove the key",
            )
