"""Whether this host has what a conflist needs. Plugins are run only to ask their VERSION."""

from __future__ import annotations

from itertools import product

from ..config.chains import OUR_TYPE, Delegate
from ..config.routing import default_route_conflicts
from ..delegates import Delegates
from ..findings import ERROR, WARNING, Finding
from ..host import builds
from ..host.netns import Netns
from ..known import plugins as known
from ..spec import versions
from ..spec.document import get, objects, without
from ..spec.errors import CniError, MissingPluginError
from ..spec.parameters import is_ifname
from ..spec.value import replace
from .lint import Findings, explained
from .loading import Conflist, at


def plugins(conflist: Conflist, delegates: Delegates) -> Findings:
    for plugin in (*conflist.ours, *conflist.members):
        severity = WARNING if plugin.type == OUR_TYPE else ERROR
        for name, key in ((plugin.type, "type"), (plugin.ipam_type, "ipam.type")):
            try:
                if name:
                    delegates.find(name, at(plugin, key))
                if key == "type" and name != OUR_TYPE:
                    yield from _version(conflist, plugin, delegates)
            except MissingPluginError as error:
                yield Finding("plugin-missing", severity, *explained(error))
            except CniError as error:
                remedy = "upgrade the plugin, or use a cniVersion that it speaks"
                yield Finding("plugin-version", severity, error.msg, remedy)
    yield from _ignored_keys(conflist, delegates)


def _version(conflist: Conflist, plugin: Delegate, delegates: Delegates) -> Findings:
    theirs, stated = delegates.supported(plugin.type, plugin.path), get(conflist.document, "cniVersion")
    if plugin in conflist.plugins and plugin.version not in theirs and stated in theirs:
        text = f"cniVersions: newer runtimes will choose {plugin.version}, which {plugin.type} lacks"
        yield Finding("plugin-version", WARNING, text, "upgrade the plugin, or take that version off the list")
    elif not versions.has_verb(version := delegates.negotiate(plugin).version, "CHECK") and conflist.is_checked:
        text = f"{at(plugin, 'type')}: {plugin.type} stops at {version}, so it is never CHECKed"
        yield Finding("plugin-version", WARNING, text, "upgrade it")


def _ignored_keys(conflist: Conflist, delegates: Delegates) -> Findings:
    def lacks(name: str | None, feature: str) -> bool:
        try:
            return known.is_stock(name) and not builds.supports(delegates.find(str(name), ""), feature)
        except MissingPluginError:
            return False

    for plugin, (trait, key, wanted, feature, release, vital) in product(conflist.members, known.NEWER_SETTINGS):
        if plugin.has(trait) and get(plugin.config, key) == wanted and lacks(plugin.type, feature):
            text = f"{at(plugin, key)}: this {plugin.type} is too old for {key if wanted is True else wanted}"
            remedy = f"upgrade to plugins {release}, or remove the key"
            yield Finding("plugin-too-old", ERROR if vital else WARNING, text, remedy)
    for chains in map(conflist.chains_on_add, conflist.ours):
        if any(default_route_conflicts(chains)):
            continue
        members = (delegate for chain in chains for delegate in chain.delegates)
        old = {d for d in members if lacks(d.type, known.ROUTE_OPTIONS) or lacks(d.ipam_type, known.ROUTE_OPTIONS)}
        as_run = [
            replace(chain, delegates=tuple(_without_route_options(d) if d in old else d for d in chain.delegates))
            for chain in chains
        ]
        for error in default_route_conflicts(as_run):
            text = f"{error.fault}, as plugins before 1.6 ignore a route's priority and table"
            yield Finding("plugin-too-old", ERROR, text, error.remedy)


def _without_route_options(plugin: Delegate) -> Delegate:
    if not (routes := objects(plugin.config, "ipam", "routes")):
        return plugin
    plain = [without(route, ("priority", "table")) for route in routes]
    ipam = {**without(get(plugin.config, "ipam"), ["routes"]), "routes": plain}
    return replace(plugin, config={**without(plugin.config, ["ipam"]), "ipam": ipam})


def masters(conflist: Conflist, host: Netns) -> Findings:
    bridges = {member.bridge for member in conflist.members}
    for plugin in conflist.members:
        master = plugin.master
        # The kernel also knows an interface by alternative names, which may be longer than we can ask for.
        if master and is_ifname(master) and master not in bridges and not host.index(master):
            text = f"{at(plugin, 'master')}: this host has no interface {master}"
            yield Finding("master-missing", WARNING, text, "create it, or name one that exists")
