"""What can be wrong with a conflist as it is written: the form of the file, and cni-order's own entry. Pure."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...config.chains import Delegate
from ...config.conflicts import conflicts
from ...config.reader import probably_meant
from ...config.services import RESOLVED_REMEDY, RESOLVED_STUBS
from ...config.settings import Settings
from ...config.workloads import NAMESPACE_REMEDY
from ...findings import ERROR, NOTE, WARNING, Finding
from ...known.runtimes import (
    DEFAULT_NAMESPACE,
    DROP_IN_SUFFIX,
    FIRST_IFNAME,
    LIST_SUFFIX,
    PLUGIN_SUFFIXES,
)
from ...spec import versions
from ...spec.document import BOM, get
from .loading import LIST_KEYS, Conflist, at, message_and_remedy


def form(conflist: Conflist) -> Iterator[Finding]:
    """Findings for what keeps a runtime from loading the file as it was meant, its invalid values included."""
    for error in conflist.problems:
        yield Finding("config-invalid", ERROR, *message_and_remedy(error))
    if conflist.data.startswith(BOM):
        text = "has a byte order mark, so runtimes won't load it"
        yield Finding("byte-order-mark", WARNING, text, "save it without one")
    if not conflist.definition:
        yield from _check_suffix(conflist)
    if conflist.is_list:
        yield from _keys_in_wrong_case(conflist)
    if not get(conflist.document, "cniVersion"):
        which = "older runtimes" if get(conflist.document, "cniVersions") else "runtimes"
        text = f"cniVersion: is missing, so {which} speak {versions.DEFAULT}, which has no CHECK and some plugins lack"
        yield Finding("version-missing", WARNING, text, 'add "cniVersion": "1.0.0"')
    for error in conflist.drop_in_problems:
        yield Finding(
            "drop-in", WARNING, message_and_remedy(error)[0], "mend or remove it, or some runtimes drop the network"
        )
    if conflist.drop_ins:
        names = ", ".join(plugin.path for plugin in conflist.drop_ins)
        text = f"{names}: newer runtimes run these after the list's plugins, and older ones never do"
        remedy = 'move them into the list, or set "loadOnlyInlinedPlugins": true'
        yield Finding("drop-in", WARNING, text, remedy)


def _keys_in_wrong_case(conflist: Conflist) -> Iterator[Finding]:
    """A finding for each top-level key of a list that libcni would read, if only its case were right."""
    for key in conflist.document:
        for meant in LIST_KEYS:
            if key != meant and key.lower() == meant.lower():
                severity = WARNING if meant == "cniVersion" else ERROR
                yield Finding(
                    "key-case", severity, f"{key}: runtimes ignore this key, because of its case", f'spell it "{meant}"'
                )


def _check_suffix(conflist: Conflist) -> Iterator[Finding]:
    """A finding if the file's suffix makes runtimes load a list as one plugin, or one plugin as a list."""
    suffix = os.path.splitext(conflist.file)[1]
    if conflist.is_list and suffix in PLUGIN_SUFFIXES and conflist.plugins:
        severity = ERROR if suffix == DROP_IN_SUFFIX else WARNING  # Any JSON file on its way there may be a .json.
        text = f"is a list, but runtimes load a {suffix} file as one plugin"
        yield Finding("wrong-suffix", severity, text, f"rename it to end in {LIST_SUFFIX}")
    elif not conflist.is_list and suffix == LIST_SUFFIX:
        text = f"is one plugin's config, but runtimes load a {suffix} file as a list"
        yield Finding("wrong-suffix", ERROR, text, f'put it into "plugins", or rename it to end in {DROP_IN_SUFFIX}')


def our_entry(conflist: Conflist) -> Iterator[Finding]:
    """Findings for each cni-order entry's own settings: conflicting chains, capabilities, likely slips
    and workloads.
    """
    for plugin, settings in conflist.ours.items():
        # ADD refuses only the conflicts that it can see, and it can't see the plugins before it.
        refused = [message_and_remedy(error) for error in conflicts(conflist.chains_on_add(plugin))]
        every = [message_and_remedy(error) for error in conflicts(conflist.chains_up_to(plugin))]
        for conflict in dict.fromkeys(refused + every):
            yield Finding("chains-conflict", ERROR if conflict in refused else WARNING, *conflict)
        yield from _check_capabilities(conflist, plugin, settings)
        yield from _check_for_slips(settings, conflist.ifname)
        if conflist.definition:
            yield from _check_ifnames_in_a_pod(plugin, settings)
        yield from _check_resolved_stubs(plugin, settings)
        yield from _check_workloads(settings)


def _check_workloads(settings: Settings) -> Iterator[Finding]:
    """Warnings for entries of `workloads` that an earlier one hides, or that name no namespace."""
    if not settings.workloads:
        return
    for entry, earlier in settings.workloads.hidden():
        text = f"{entry.path}: never applies, as {earlier.path} comes first and matches all that it does"
        yield Finding("workload-hidden", WARNING, text, "put the narrower entry first")
    for entry in settings.workloads.entries:
        if entry.lacks_namespace:
            text = f"{entry.path}.match: has no namespace, so ADD refuses what it matches outside {DEFAULT_NAMESPACE}"
            remedy = f"{NAMESPACE_REMEDY}, unless the entry is for podman, which has no namespaces"
            yield Finding("workload-namespace-missing", WARNING, text, remedy)


def _check_capabilities(conflist: Conflist, wrapper: Delegate, settings: Settings) -> Iterator[Finding]:
    """Findings for capabilities that a delegate declares and the wrapper doesn't, or the other way round."""
    delegates = [delegate for chain in settings.chains for delegate in chain.delegates]
    if not delegates:
        return
    declared = wrapper.capabilities
    where = at(wrapper, "capabilities")
    for delegate in delegates:
        for name in delegate.capabilities:
            if name not in declared:
                text = f"{at(delegate, 'capabilities')}.{name}: runtimes won't send it"
                yield Finding("capability-undeclared", ERROR, text, f'add "{name}": true to {where}')
    wanted = {name for delegate in delegates for name in delegate.capabilities}
    for name in declared:
        if name != "ips" and name not in wanted:
            text = f"{where}.{name}: no delegate gets it"
            yield Finding("capability-unused", WARNING, text, "declare it on the one that needs it")
    if declared and "ips" not in declared and not conflist.definition:
        text = f"{where}: podman drops these on --ip and network reload, so ADD may be refused"
        yield Finding("podman-needs-ips", NOTE, text, 'for podman, add "ips": true')


def _check_ifnames_in_a_pod(wrapper: Delegate, settings: Settings) -> Iterator[Finding]:
    """A warning for each interface of a definition that has the name of the one which a pod has already."""
    paths = [at(chain.delegates[0], "ifname") for chain in settings.chains if chain.ifname == FIRST_IFNAME]
    if settings.host_link and settings.host_link.ifname == FIRST_IFNAME:
        paths.append(at(wrapper, "hostLink.ifname"))
    for path in paths:
        text = f"{path}: a pod has {FIRST_IFNAME} from the cluster's network, so ADD is refused"
        yield Finding("chains-conflict", WARNING, text, "remove the key, or choose another name")


def _check_for_slips(settings: Settings, ifname: str) -> Iterator[Finding]:
    """Warnings for a delegate's key that looks like `ifname`, and for a `name` that moves the first leases."""
    for chain in settings.chains:
        for delegate in chain.delegates:
            if not delegate.is_stock:
                continue
            for key in delegate.config:
                if key != "name" and (key.lower() == "interface" or probably_meant(key, ["ifname"])):
                    text = f"{at(delegate, key)}: means nothing to cni-order, which passes it on to {delegate.type}"
                    yield Finding("ifname-misspelled", WARNING, text, 'did you mean "ifname"?')
        if chain.named and chain.ifname == ifname and chain.delegates:
            text = f'{at(chain.delegates[0], "name")}: files its leases under "{chain.network}", unlike a bare plugin'
            remedy = "remove it if the network was in use before it was wrapped"
            yield Finding("leases-renamed", WARNING, text, remedy)


def _check_resolved_stubs(wrapper: Delegate, settings: Settings) -> Iterator[Finding]:
    """A warning for each `services` or `dns` that leads to systemd-resolved's stub, which won't answer over a link."""
    paths = {}
    if settings.workloads:
        paths = {entry.host_link: f"{entry.path}.hostLink" for entry in settings.workloads.entries}
    paths[settings.host_link] = at(wrapper, "hostLink")
    for link, where in paths.items():
        if not link:
            continue
        for key, services in (("services", link.services), ("dns", link.dns_services)):
            stubs = [service.target.ip for service in services if service.target.ip in RESOLVED_STUBS]
            if stubs:
                text = f"{where}.{key}: systemd-resolved answers at {stubs[0]} only what comes by the device lo"
                yield Finding("loopback-only", WARNING, text, RESOLVED_REMEDY)
