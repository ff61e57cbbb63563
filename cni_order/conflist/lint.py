"""What can be wrong with a file's form, and with its cni-order entry. Pure."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..config.chains import Delegate, conflicts
from ..config.hostlink import misplaced_keys
from ..config.reader import probably_meant
from ..config.settings import Settings
from ..findings import ERROR, NOTE, WARNING, Finding
from ..known.runtimes import DROP_IN_SUFFIX, FIRST_IFNAME, LIST_SUFFIX, PLUGIN_SUFFIXES
from ..spec import versions
from ..spec.document import BOM, get
from ..spec.errors import CniError, ConfigError
from .loading import LIST_KEYS, Conflist, at

Findings = Iterator[Finding]


def explained(error: CniError) -> tuple[str, str]:
    """An error as a finding's message and remedy."""
    return (error.fault, error.remedy) if isinstance(error, ConfigError) else (error.msg, "")


def form(conflist: Conflist) -> Findings:
    """What keeps a runtime from loading the file as it was meant."""
    for error in conflist.problems:
        yield Finding("config-invalid", ERROR, *explained(error))
    if conflist.data.startswith(BOM):
        text = "has a byte order mark, so runtimes won't load it"
        yield Finding("byte-order-mark", WARNING, text, "save it without one")
    yield from _suffix(conflist)
    for key, meant in ((key, meant) for key in conflist.document for meant in LIST_KEYS if conflist.is_list):
        if key != meant and key.lower() == meant.lower():
            severity = WARNING if meant == "cniVersion" else ERROR
            yield Finding("key-case", severity, f"{key}: runtimes don't see it", f'spell it "{meant}"')
    if not get(conflist.document, "cniVersion"):
        which = "older runtimes" if get(conflist.document, "cniVersions") else "runtimes"
        text = f"cniVersion: is missing, so {which} speak {versions.DEFAULT}, which has no CHECK and some plugins lack"
        yield Finding("version-missing", WARNING, text, 'add "cniVersion": "1.0.0"')
    for error in conflist.drop_in_problems:
        yield Finding("drop-in", WARNING, explained(error)[0], "mend or remove it, or newer runtimes drop the network")
    if conflist.drop_ins:
        names = ", ".join(plugin.path for plugin in conflist.drop_ins)
        text = f"{names}: newer runtimes run these after the list's plugins, and older ones never do"
        remedy = 'move them into the list, or set "loadOnlyInlinedPlugins": true'
        yield Finding("drop-in", WARNING, text, remedy)


def _suffix(conflist: Conflist) -> Findings:
    suffix = os.path.splitext(conflist.file)[1]
    if conflist.is_list and suffix in PLUGIN_SUFFIXES and conflist.plugins:
        severity = ERROR if suffix == DROP_IN_SUFFIX else WARNING  # Any JSON file on its way there may be a .json.
        text = f"is a list, but runtimes load a {suffix} file as one plugin"
        yield Finding("wrong-suffix", severity, text, f"rename it to end in {LIST_SUFFIX}")
    elif not conflist.is_list and suffix == LIST_SUFFIX:
        text = f"is one plugin's config, but runtimes load a {suffix} file as a list"
        yield Finding("wrong-suffix", ERROR, text, f'put it into "plugins", or rename it to end in {DROP_IN_SUFFIX}')


def our_entry(conflist: Conflist) -> Findings:
    for plugin, settings in conflist.ours.items():
        refused, every = (
            [explained(error) for error in conflicts(list(chains))]
            for chains in (conflist.chains_on_add(plugin), conflist.chains_up_to(plugin))
        )
        for conflict in dict.fromkeys(refused + every):
            yield Finding("chains-conflict", ERROR if conflict in refused else WARNING, *conflict)
        yield from _capabilities(plugin, settings)
        yield from _slips(settings)
        for key, fault in misplaced_keys(plugin.config).items():
            severity = ERROR if key == "allow" else WARNING
            yield Finding("link-key-misplaced", severity, f"{at(plugin, key)}: {fault}", "move it into hostLink")


def _capabilities(wrapper: Delegate, settings: Settings) -> Findings:
    delegates = [delegate for chain in settings.chains for delegate in chain.delegates]
    ours, where = wrapper.capabilities, at(wrapper, "capabilities")
    for delegate in delegates:
        for name in (name for name in delegate.capabilities if name not in ours):
            text = f"{at(delegate, 'capabilities')}.{name}: runtimes won't send it"
            yield Finding("capability-undeclared", ERROR, text, f'add "{name}": true to {where}')
    wanted = {"ips", *(name for delegate in delegates for name in delegate.capabilities)}
    for name in (name for name in ours if delegates and name not in wanted):
        text = f"{where}.{name}: no delegate gets it"
        yield Finding("capability-unused", WARNING, text, "declare it on the one that needs it")
    if delegates and ours and "ips" not in ours:
        text = f"{where}: podman drops these on --ip and network reload"
        yield Finding("podman-needs-ips", NOTE, text, 'for podman, add "ips": true')


def _slips(settings: Settings) -> Findings:
    for chain in settings.chains:
        for delegate in (delegate for delegate in chain.delegates if delegate.is_stock):
            for key in delegate.config:
                if key != "name" and (key.lower() == "interface" or probably_meant(key, ["ifname"])):
                    text = f"{at(delegate, key)}: is passed on as it is"
                    yield Finding("ifname-misspelled", WARNING, text, 'did you mean "ifname"?')
        if chain.named and chain.ifname == FIRST_IFNAME and chain.delegates:
            text = f'{at(chain.delegates[0], "name")}: files its leases under "{chain.network}", unlike a bare plugin'
            remedy = "remove it if the network was in use before it was wrapped"
            yield Finding("leases-renamed", WARNING, text, remedy)
