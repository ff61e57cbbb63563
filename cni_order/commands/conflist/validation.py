"""`validate`: every problem of some conflists at once: each alone, on this host, and against the others."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

from ...config.chains import OUR_TYPE, Delegate
from ...config.conflicts import default_route_conflicts
from ...context import Context
from ...delegates import Delegates
from ...findings import ERROR, NOTE, OK, WARNING, Finding
from ...host import installed
from ...host.lan import routers_at_risk
from ...host.netns import Netns, forwarding_off
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...spec import versions
from ...spec.addresses import MAIN_TABLE
from ...spec.document import get, objects, without
from ...spec.errors import CniError, MissingPluginError
from ...spec.value import replace, value
from . import lint, pools
from .links import link_findings
from .lint import Findings, explained, forecast, placement, refusals
from .loading import Conflist, at, load


def validate(context: Context, files: Iterable[str], name: str | None = None) -> list[Finding]:
    """File by file, the gravest first. Each message starts with its file. `name` serves a file that has none."""
    found: dict[str, list[Finding]] = {}
    conflists, delegates = [], context.delegates()
    for file in {os.path.realpath(file): file for file in files}.values():
        try:
            conflist = load(file, name)
        except CniError as error:
            found[file] = [Finding("conflist-unreadable", ERROR, error.msg, "correct the file, or move it away")]
            continue
        conflists.append(conflist)
        found[file] = _judged(conflist, delegates, context)
        if conflist.drop_ins and (inline := conflist.without_drop_ins).plugins:
            anywhere = _judged(inline, delegates, context)
            found[file] = [one if one in anywhere else _of_a_drop_in(one) for one in found[file]]
    for conflist, finding in overlaps(conflists):
        found[conflist.file].append(finding)
    return [finding for file, findings in found.items() for finding in _verdict(file, findings)]


def _judged(conflist: Conflist, delegates: Delegates, context: Context) -> list[Finding]:
    return [
        *lint.form(conflist),
        *lint.our_entry(conflist),
        *link_findings(conflist, has_nft=bool(context.runner.which("nft"))),
        # With an entry unusable, what is left would be judged in the wrong places.
        *((*placement(conflist), *refusals(conflist), *forecast(conflist)) if conflist.is_whole else ()),
        *_installed_plugins(conflist, delegates),
        *lint.pitfalls(conflist),
        *_masters(conflist, context.host),
        *_gateways(conflist, context.host),
    ]


def _of_a_drop_in(finding: Finding) -> Finding:
    """Older runtimes can run what only a drop-in breaks. But one that can't do its job after us does it nowhere."""
    harmless = finding.severity == ERROR and finding.id != "outside-wrapper"
    return replace(finding, severity=WARNING) if harmless else finding


def _verdict(file: str, findings: list[Finding]) -> list[Finding]:
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: (ERROR, WARNING, NOTE).index(finding.severity))
    named = [replace(finding, message=f"{file}: {finding.message}") for finding in ranked]
    return named if ranked and ranked[0].severity == ERROR else [*named, Finding("conflist-valid", OK, file)]


def _installed_plugins(conflist: Conflist, delegates: Delegates) -> Findings:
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
            return known.is_stock(name) and not installed.supports(delegates.find(str(name), ""), feature)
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


def _masters(conflist: Conflist, host: Netns) -> Findings:
    bridges = {member.bridge for member in conflist.members}
    for plugin in conflist.members:
        master = plugin.master
        if master and master not in bridges and not host.index(master):
            text = f"{at(plugin, 'master')}: this host has no interface {master}"
            yield Finding("master-missing", WARNING, text, "create it, or name one that exists")


def _gateways(conflist: Conflist, host: Netns) -> Findings:
    """Of the plugins that make the host their containers' router."""
    for plugin in (one for one in conflist.members if one.is_bridge_gateway or one.has(known.HOST_IS_GATEWAY)):
        gateways, netlink = pools.gateways(plugin), Rtnetlink(host)
        families = {one.version for one in gateways}
        for name in routers_at_risk(host) if 6 in families and forwarding_off(6) else ():
            text = f"{plugin.path}: it will turn on IPv6 forwarding, and {name} will lose its router's default route"
            remedy = f"first set net/ipv6/conf/{name}/accept_ra = 2, with sysctl and in /etc/sysctl.d"
            yield Finding("ipv6-router-lost", WARNING, text, remedy)
        uplinks = (name for version in families for name in _uplinks(host, netlink, version))
        mtus = {host.mtu(name) or 0: name for name in uplinks if name not in ("lo", plugin.bridge)}
        own = get(plugin.config, "mtu") or host.mtu(plugin.bridge or "") or 1500
        if mtus and isinstance(own, int | float) and own > (most := max(mtus)):
            text = f"{at(plugin, 'mtu')}: {own} is above the {most} of {mtus[most]}, so large packets may be lost"
            yield Finding("mtu-too-large", WARNING, text, f'set "mtu": {most}')
        index, wanted = host.index(plugin.bridge or ""), {str(one.ip) for one in gateways if one.version == 4}
        if index and wanted and not any(get(plugin.config, key) for key in ("forceAddress", "vlan")):
            present = {one.ip for at_index, one in netlink.addresses() if at_index == index and one.version == 4}
            if present and present.isdisjoint(wanted):
                text = f"{at(plugin, 'bridge')}: {plugin.bridge} on this host still has {min(present)}, so ADD fails"
                yield Finding("bridge-conflict", WARNING, text, 'give this network a "bridge" of another name')


def _uplinks(host: Netns, netlink: Rtnetlink, version: int) -> Iterator[str]:
    """The interfaces with a default route."""
    for index, routes in netlink.routes(version, MAIN_TABLE).items():
        if any(not route.destination.prefix for route in routes) and (name := host.name(index)):
            yield name


@value
class _Member:
    """A plugin or a delegate, and where it stands."""

    conflist: Conflist
    ifname: str
    delegate: Delegate

    @property
    def wire(self) -> tuple[object, ...]:
        return self.delegate.bridge, *(get(self.delegate.config, key) or None for key in ("master", "vlan", "vlanId"))

    @property
    def network(self) -> str:
        return str(self.delegate.config["name"])

    @property
    def lease_store(self) -> tuple[str, object]:
        return self.network, get(self.delegate.config, "ipam", "dataDir")

    @property
    def routed_by_host(self) -> bool:
        linked = any(settings.host_link for settings in self.conflist.ours.values())
        return linked or self.delegate.is_bridge_gateway or self.delegate.has(known.HOST_IS_GATEWAY)

    def seen_from(self, other: _Member, key: str) -> str:
        return at(self.delegate, key) + ("" if other.conflist is self.conflist else f" in {self.conflist.file}")


def overlaps(conflists: Sequence[Conflist]) -> Iterator[tuple[Conflist, Finding]]:
    """Each finding comes with the later of the two files."""
    for first, second in combinations(conflists, 2):
        if first.network == second.network and get(first.document, "name") and get(second.document, "name"):
            text = f'name: "{second.network}" is also the name in {first.file}'
            yield (
                second,
                Finding("name-taken", ERROR, text, "rename the one that no container uses: leases go by the name"),
            )
    members = [
        _Member(conflist, chain.ifname, delegate)
        for conflist in conflists
        for chain in conflist.chains
        for delegate in chain.delegates
        if delegate.ipam_type or delegate.bridge
    ]
    for one, other in combinations(members, 2):
        if one.conflist is not other.conflist or one.ifname != other.ifname:
            yield from ((other.conflist, finding) for finding in (*_addresses(one, other), *_bridge(one, other)))


def _addresses(one: _Member, other: _Member) -> Findings:
    declared = product(pools.declared(one.delegate), pools.declared(other.delegate))
    pairs = [(a, b) for a, b in declared if pools.overlap(a[0], b[0])]
    if not pairs:
        return
    earlier, later = (pool[0] for pool in pairs[0])
    what = f"{at(other.delegate, 'ipam')}: {later} overlaps {earlier} of {one.seen_from(other, 'ipam')}"
    if one.conflist is other.conflist:
        yield Finding("subnets-overlap", ERROR, what, "give each interface a subnet of its own")
    elif not any(a & b for (_, a), (_, b) in pairs):
        return
    elif one.wire == other.wire:
        if one.lease_store != other.lease_store:
            text = f'{what}: as "{other.network}" and "{one.network}" both will lease the same addresses'
            yield Finding(
                "subnets-overlap",
                ERROR,
                text,
                'use separate subnets, or give both delegates one "name": that of the network that is in use',
            )
    elif one.routed_by_host and other.routed_by_host:
        yield Finding("subnets-overlap", ERROR, f"{what}, and the host routes both", "use separate subnets")
    else:
        yield Finding("subnets-overlap", WARNING, what, "that works only if they are separate networks")


def _bridge(one: _Member, other: _Member) -> Findings:
    bridge = one.delegate.bridge
    if not bridge or bridge != other.delegate.bridge:
        return
    remedy = 'give each network a "bridge" of its own'
    if one.wire == other.wire and one.delegate.is_bridge_gateway and other.delegate.is_bridge_gateway:
        # The plugin keeps one IPv4 address on a bridge, and one of each IPv6 subnet. It fails, or takes the other's.
        for a, b in product(pools.gateways(one.delegate), pools.gateways(other.delegate)):
            if str(a) != str(b) and a.version == b.version and (a.version == 4 or pools.overlap(a, b)):
                text = f"{at(other.delegate, 'bridge')}: {bridge} can't have both {b} and the {a} of "
                yield Finding("bridge-conflict", ERROR, text + one.seen_from(other, "ipam"), remedy)
                break
    mtus = [get(member.delegate.config, "mtu") or 1500 for member in (one, other)]
    promiscuous = [bool(get(member.delegate.config, "promiscMode")) for member in (one, other)]
    for key, values in (("mtu", mtus), ("promiscMode", promiscuous)):
        if values[0] != values[1]:
            text = f"{at(other.delegate, key)}: differs from {one.seen_from(other, key)}, and both use {bridge}"
            yield Finding("bridge-conflict", WARNING, text, f"make them equal, or {remedy}")
