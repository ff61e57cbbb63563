"""What can be wrong with one conflist: its form, our entry and where that stands, and its stock plugins. Pure."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...config.chains import Chain, Delegate, declared_pools, lease_ranges
from ...config.conflicts import conflicts
from ...config.reader import probably_meant
from ...config.services import RESOLVED_REMEDY, RESOLVED_STUBS
from ...config.settings import Settings
from ...config.workloads import NAMESPACE_REMEDY
from ...findings import ERROR, NOTE, WARNING, Finding
from ...known import plugins as known
from ...known.runtimes import (
    DEFAULT_NAMESPACE,
    DROP_IN_SUFFIX,
    FIRST_IFNAME,
    LIST_SUFFIX,
    PLUGIN_SUFFIXES,
    reported_interfaces,
)
from ...ordering import Ordered, order
from ...spec import versions
from ...spec.addresses import Cidr
from ...spec.document import BOM, Json, describe, get, objects
from ...spec.errors import CniError, ConfigError
from ...spec.parameters import IFNAME_RULE, is_ifname
from ...spec.results import Address, Interface, Result
from ...spec.value import replace
from . import pools
from .loading import LIST_KEYS, Conflist, at

Findings = Iterator[Finding]
_MOVE = "move it inside, into the delegates of cni-order"
_UNKNOWN = Cidr.parse("0.0.0.0/0")  # Stands for whatever dhcp, or a plugin that we don't know, will give.
_SPELLINGS = {int: "a number, without quotes", bool: "true or false, without quotes", str: "a string, in quotes"}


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
        yield from _resolved_targets(plugin, settings)
        yield from _workloads(settings)


def _workloads(settings: Settings) -> Findings:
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
        text = f"{where}: podman drops these on --ip and network reload, so ADD may be refused"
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


def _resolved_targets(wrapper: Delegate, settings: Settings) -> Findings:
    links = {
        entry.host_link: entry.path + ".hostLink"
        for entry in (settings.workloads.entries if settings.workloads else ())
    }
    for link, where in (links | {settings.host_link: at(wrapper, "hostLink")}).items():
        for key, services in (("services", link.services), ("dns", link.dns_services)) if link else ():
            if stub := next((one.target.ip for one in services if one.target.ip in RESOLVED_STUBS), None):
                text = f"{where}.{key}: systemd-resolved answers at {stub} only what comes by the device lo"
                yield Finding("loopback-only", WARNING, text, RESOLVED_REMEDY)


def pitfalls(conflist: Conflist) -> Findings:
    """What the stock plugins accept, and then don't do."""
    has_dns = any(one.dns or (one.host_link and one.host_link.dns) for one in conflist.ours.values())
    for chain in conflist.chains:
        for number, one in enumerate(chain.delegates):
            leased = any(earlier.has(known.NEEDS_DAEMON) for earlier in chain.delegates[:number])
            if one.has(known.TUNES) and get(one.config, "mac") and leased:
                text = f"{at(one, 'mac')}: is set after dhcp has used another, so the server's lease is for that one"
                yield Finding("mac-after-lease", WARNING, text, 'move "mac" to macvlan, or reserve it in workloads')
            ipam = get(one.config, "ipam")
            listed, in_file = get(ipam, "dns", "nameservers"), get(ipam, "resolvConf")
            lost = (listed and one.has(known.LEASES_IN_FILES)) or ((listed or in_file) and one.has(known.ON_A_MASTER))
            if lost and not has_dns and not get(one.config, "dns", "nameservers"):
                text = f"{at(one, 'ipam')}: its name servers never reach the result"
                yield Finding("dns-dropped", WARNING, text, 'list them under "dns", beside "type"')


def placement(conflist: Conflist) -> Findings:
    if not conflist.ours:
        text = "plugins: none of them is cni-order"
        yield from [Finding("not-wrapped", NOTE, text, "cni-order wrap prints it wrapped")] if conflist.plugins else []
        return
    (wrapper, settings), *others = conflist.ours.items()
    for other, _ in others:
        text = f"{at(other, 'type')}: cni-order stands twice, and both would use one record"
        yield Finding("misplaced", ERROR, text, "keep one")
    index = conflist.plugins.index(wrapper)
    before, after = conflist.plugins[:index], conflist.plugins[index + 1 :]
    if settings.chained and not before:
        text = f"{at(wrapper, 'type')}: there is nothing to order"
        yield Finding("misplaced", ERROR, text, 'add "delegates", or put other plugins before it')
    elif settings.chained and set(after) - set(conflist.drop_ins):
        text = f'{at(wrapper, "type")}: without "delegates", cni-order must be the last plugin'
        yield Finding("misplaced", ERROR, text, "move it there")
    reported = _reported_ifnames(conflist)
    for plugin in after:
        yield from _after(plugin, settings, reported, _lists_bridge_first(conflist, settings))
    for plugin in before:
        if plugin.has(known.MAKES_INTERFACE) and conflist.is_checked and reported - {FIRST_IFNAME}:
            text = f"{plugin.path}: {plugin.type} will fail CHECK, as the result has other interfaces' addresses"
            yield Finding("outside-wrapper", WARNING, text, _MOVE)


def _lists_bridge_first(conflist: Conflist, settings: Settings) -> bool:
    """Whether the primary interface may be on a bridge. A plugin that we don't know may use one, as flannel does."""
    try:
        primary = _ordered(conflist, settings, hopeful=True).primary
    except ConfigError:
        return False
    own = (chain for chain in conflist.chains if (chain.ifname, True) == primary)
    return any(chain.has(known.ON_A_BRIDGE) or not chain.has(known.MAKES_INTERFACE) for chain in own)


def _after(plugin: Delegate, settings: Settings, reported: set[str], bridge_is_first: bool) -> Findings:
    what = f"{plugin.path}: {plugin.type} after cni-order"
    uses_addresses = any(map(plugin.has, (known.MAPS_PORTS, known.FORWARDS, known.MOVES_ROUTES)))
    isolates = plugin.has(known.FORWARDS) and get(plugin.config, "ingressPolicy") not in (None, "", "open")
    if isolates and not bridge_is_first:
        text = f"{at(plugin, 'ingressPolicy')}: isolates nothing there, as the primary interface is on no bridge"
        remedy = "move it before cni-order" if settings.chained else _MOVE
        yield Finding("outside-wrapper", ERROR, text, remedy)
    elif plugin.has(known.MOVES_ROUTES) and settings.host_link:
        text = f"{what} would route replies past the host link"
        yield Finding("outside-wrapper", ERROR, text, "remove it, or hostLink")
    elif uses_addresses and reported and FIRST_IFNAME not in reported:
        severity = WARNING if plugin.has(known.FORWARDS) else ERROR  # It serves any address that it is told.
        yield Finding("outside-wrapper", severity, f"{what} isn't told the address of {FIRST_IFNAME}", _MOVE)
    elif plugin.has(known.MAPS_PORTS) and settings.host_link:
        yield Finding("outside-wrapper", WARNING, f"{what} maps ports that the host link doesn't know of", _MOVE)
    elif plugin.has(known.MAKES_INTERFACE):
        yield Finding("outside-wrapper", WARNING, f"{what} replaces the ordered result with its own", _MOVE)
    elif plugin.has(known.MAPS_PORTS) or plugin.has(known.FORWARDS):
        yield Finding("outside-wrapper", NOTE, f"{what} writes rules that are in no record", _MOVE)


def forecast(conflist: Conflist) -> Findings:
    if not conflist.ours or not conflist.chains:
        return
    plugin, settings = next(iter(conflist.ours.items()))
    try:
        ordered = _ordered(conflist, settings, hopeful=True)
    except ConfigError as error:
        yield _unmatched(conflist, plugin, error)
        return
    yield from _hazards(plugin, settings, ordered)
    yield from _host_link(conflist, plugin, ordered) if settings.host_link else ()
    if not conflist.problems:
        most, least = (reported_interfaces(_reported(conflist, hopeful=one)) for one in (True, False))
        names = {runtime: (name or "none") if name == least[runtime] else "unknown" for runtime, name in most.items()}
        choices = map(" ".join, names.items())
        yield Finding("reported-address", NOTE, "the address reported is that of: " + ", ".join(choices))


def _reported_ifnames(conflist: Conflist) -> set[str]:
    """The interfaces whose addresses cni-order's result is expected to have."""
    return {name for name, _ in _reported(conflist, hopeful=True)}


def _reported(conflist: Conflist, *, hopeful: bool) -> list[tuple[str, int]]:
    settings = next(iter(conflist.ours.values()))
    try:
        ordered = _ordered(conflist, settings, hopeful=hopeful)
    except ConfigError:
        return []
    result = ordered.full if settings.report_secondaries else ordered.primary_only
    return [(address.interface[0], address.cidr.version) for address in result.addresses]


def _ordered(conflist: Conflist, settings: Settings, *, hopeful: bool) -> Ordered:
    parts = [_imagined(chain, hopeful) for chain in conflist.chains]
    # An imagined address stands for its whole subnet, so a narrower preference matches it too.
    subnets = [address.cidr for part in parts for address in part.addresses if address.cidr != _UNKNOWN]
    widened = (
        next((s for s in subnets if s.is_within([wanted]) or wanted.is_within([s])), wanted)
        for wanted in settings.primary.subnets
    )
    return order(parts, replace(settings.primary, subnets=tuple(widened)), FIRST_IFNAME)


def _imagined(chain: Chain, hopeful: bool) -> Result:
    """A plugin that we don't know may bring its own IPAM, as flannel does. `hopeful` takes it that it does."""
    leasing = [delegate for delegate in chain.delegates if delegate.ipam_type]
    subnets = [subnet for d in leasing for subnet in [pool[0] for pool in declared_pools(d)] or [_UNKNOWN]]
    if hopeful and not all(delegate.is_stock or delegate.ipam_type for delegate in chain.delegates):
        subnets.append(_UNKNOWN)
    own = Interface({"name": chain.ifname, "sandbox": "/"})
    others = [Interface({"name": delegate.bridge}) for delegate in chain.delegates if delegate.bridge]
    others += [Interface({"name": "lo", "sandbox": "/"})] if chain.has(known.SETS_LO) else []
    return Result((own, *others), tuple(Address(subnet, None, own.key, {}) for subnet in subnets))


def _unmatched(conflist: Conflist, plugin: Delegate, error: ConfigError) -> Finding:
    text = at(plugin, error.fault)
    strangers = [member.type for member in conflist.members if not member.is_stock]
    addresses = (address for chain in conflist.chains for address in _imagined(chain, True).addresses)
    if error.path == "primary.subnets" and (strangers or any(address.cidr == _UNKNOWN for address in addresses)):
        return Finding("reported-address", NOTE, "the address reported is unknown: it depends on what ADD leases")
    if strangers:
        return Finding("primary-unmatched", WARNING, text, f"correct it, unless {strangers[0]} makes that one")
    return Finding("primary-unmatched", ERROR, text, "correct it, or remove it")


def _hazards(plugin: Delegate, settings: Settings, ordered: Ordered) -> Findings:
    for name in ordered.sorting_before_primary if settings.report_secondaries else ():
        text = f"{at(plugin, 'secondaryAddresses')}: {name} sorts first, so Nomad and podman report it"
        yield Finding("primary-unreported", WARNING, text, 'rename it, or use "omit"')
    addresses = (ordered.full if settings.report_secondaries else ordered.primary_only).addresses
    if addresses and all(address.interface[0] != FIRST_IFNAME for address in addresses):
        text = f"{at(plugin, 'primary')}: containerd fails without an address on {FIRST_IFNAME}"
        yield Finding("primary-unreported", WARNING, text, 'use "secondaryAddresses": "report" there')


def _host_link(conflist: Conflist, plugin: Delegate, ordered: Ordered) -> Findings:
    where = at(plugin, "hostLink")
    if not ordered.primary_only.addresses:
        text = f"{where}: the primary interface gets no IPv4 or IPv6 address"
        yield Finding("link-impossible", ERROR, text, "give it an ipam")
    refused = {chain.ifname for chain in conflist.ours[plugin].chains if chain.obstacle_to_host_link}
    for chain in conflist.chains_up_to(plugin):
        if (chain.ifname, True) == ordered.primary and chain.obstacle_to_host_link:
            # A gateway before the wrapper leaves a link that works, though it isn't the only way to the host.
            severity = ERROR if chain.ifname in refused or chain.moves_routes else WARNING
            yield Finding("link-impossible", severity, f"{where}: {chain.obstacle_to_host_link}", "remove hostLink")


def refusals(conflist: Conflist) -> Findings:
    for chain in conflist.chains:
        yield from _order(chain)
        yield from (finding for delegate in chain.delegates for finding in _types(delegate))
        for delegate in (delegate for delegate in chain.delegates if delegate.has(known.MAKES_INTERFACE)):
            yield from _wire(delegate)
            yield from _ipam(delegate)
            yield from _pool(delegate) if delegate.has(known.LEASES_IN_FILES) else ()


def _order(chain: Chain) -> Findings:
    first = chain.delegates[0]
    if first.has(known.NEEDS_PREVIOUS):
        text = f"{first.path}: {first.type} needs a plugin before it that makes {chain.ifname}"
        yield Finding("chain-order", ERROR, text, 'put it after that one, with the same "ifname" if it has one')
    makers = [delegate for delegate in chain.delegates if delegate.has(known.MAKES_INTERFACE)]
    for delegate in makers[1:]:
        text = f"{delegate.path}: {delegate.type} can't make {chain.ifname}, which {makers[0].type} has made"
        yield Finding("chain-order", ERROR, text, 'make it a delegate with an "ifname" of its own')


def _types(delegate: Delegate) -> Findings:
    for key, kind in (
        item for trait, kinds in known.KEY_TYPES.items() if delegate.has(trait) for item in kinds.items()
    ):
        given = get(delegate.config, key)
        # libcni writes 1500.0 as 1500.
        if given is not None and type(given) is not kind and not (kind is int and type(given) is float):
            text = f"{at(delegate, key)}: {describe(given)} has the wrong type"
            yield Finding("plugin-config", ERROR, text, f"write {_SPELLINGS[kind]}")


def _wire(delegate: Delegate) -> Findings:
    if delegate.bridge and not is_ifname(delegate.bridge):
        text = f"{at(delegate, 'bridge')}: {describe(delegate.bridge)} {IFNAME_RULE}"
        yield Finding("plugin-config", ERROR, text, "choose another name")
    if delegate.has(known.NEEDS_MASTER_NAMED) and not get(delegate.config, "master"):
        text = f"{at(delegate, 'master')}: is missing"
        yield Finding("plugin-config", ERROR, text, "name one of the host's interfaces")
    mode, modes = get(delegate.config, "mode"), known.MODES.get(delegate.type)
    if modes and isinstance(mode, str) and mode not in ("", *modes):
        text = f"{at(delegate, 'mode')}: {delegate.type} has no mode {describe(mode)}"
        yield Finding("plugin-config", ERROR, text, f"use one of {', '.join(modes)}")


def _ipam(delegate: Delegate) -> Findings:
    ipam, where = get(delegate.config, "ipam"), at(delegate, "ipam")
    if not get(ipam, "type") and (ipam or delegate.has(known.NEEDS_IPAM)):
        severity, outcome = (ERROR, "fails") if delegate.has(known.NEEDS_IPAM) else (WARNING, "gives no address")
        text = f"{where}.type: is missing, so {delegate.type} {outcome}"
        yield Finding("plugin-config", severity, text, "name an IPAM plugin")
    lists = {"routes": "dst"} if delegate.has(known.LEASES_IN_FILES) or delegate.has(known.FIXED_ADDRESSES) else {}
    if delegate.has(known.FIXED_ADDRESSES) and "ips" not in delegate.capabilities:  # The runtime's replace them unread.
        lists["addresses"] = "address"
    for name, key in lists.items():
        for given in filter(None, (get(item, key) for item in objects(ipam, name))):
            try:
                Cidr.parse(given)
            except ValueError:
                text = f"{where}.{name}: {describe(given)} is not a CIDR"
                yield Finding("plugin-config", ERROR, text, 'write an address and a prefix length, like "192.0.2.0/24"')


def _pool(delegate: Delegate) -> Findings:
    ranges, where = lease_ranges(delegate), at(delegate, "ipam")
    if objects(delegate.config, "ipam", "ranges"):
        yield Finding("plugin-config", ERROR, f"{where}.ranges: must be a list of lists", 'write [[{"subnet": ...}]]')
    elif not ranges and "ipRanges" not in delegate.capabilities:
        text = f"{where}: has no subnet, so ADD fails unless another program writes one in"
        yield Finding("plugin-config", WARNING, text, 'add "subnet" or "ranges"')
    for fault, remedy in filter(None, map(_range_fault, ranges)):
        yield Finding("plugin-config", ERROR, f"{where}: {fault}", remedy)


def _range_fault(item: Json) -> tuple[str, str] | None:
    try:
        subnet = pools.network(get(item, "subnet"))
    except ValueError:
        return f"the subnet {describe(get(item, 'subnet'))} is not a CIDR", 'write it like "192.0.2.0/24"'
    if subnet.ip != subnet.network:
        return f"the subnet {subnet} has host bits set", f"use {subnet.cidr}"
    if subnet.size < 4:
        return f"the subnet {subnet} is too small", 'use a wider one, with "rangeStart" and "rangeEnd"'
    for key in ("rangeStart", "rangeEnd"):
        try:
            inside = not get(item, key) or pools.address(get(item, key)) in subnet
        except ValueError:
            inside = False
        if not inside:
            return f"{key} {describe(get(item, key))} is not an address in {subnet}", "correct it, or remove it"
    return None
