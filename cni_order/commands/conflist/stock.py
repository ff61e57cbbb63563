"""What the stock plugins refuse in their configs, or accept to no effect. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ...config.chains import Chain, Delegate, lease_ranges
from ...findings import ERROR, WARNING, Finding
from ...known import plugins as known
from ...spec.addresses import Cidr
from ...spec.document import Json, describe, get, objects
from ...spec.parameters import IFNAME_RULE, is_ifname
from . import pools
from .loading import Conflist, at

_SPELLINGS = {int: "a number, without quotes", bool: "true or false, without quotes", str: "a string, in quotes"}


def refusals(conflist: Conflist) -> Iterator[Finding]:
    """Findings for configs that the stock plugins themselves will refuse on ADD."""
    for chain in conflist.chains:
        yield from _check_order(chain)
        for delegate in chain.delegates:
            yield from _check_key_types(delegate)
        for delegate in chain.delegates:
            if delegate.has(known.MAKES_INTERFACE):
                yield from _check_interface_keys(delegate)
                yield from _check_ipam(delegate)
                if delegate.has(known.LEASES_IN_FILES):
                    yield from _check_ranges(delegate)


def _check_order(chain: Chain) -> Iterator[Finding]:
    """Errors for a chain that starts with a plugin that needs an interface, or in which two plugins make one."""
    first = chain.delegates[0]
    if first.has(known.NEEDS_PREVIOUS):
        text = f"{first.path}: {first.type} needs a plugin before it that makes {chain.ifname}"
        yield Finding("chain-order", ERROR, text, 'put it after that one, with the same "ifname" if it has one')
    makers = [delegate for delegate in chain.delegates if delegate.has(known.MAKES_INTERFACE)]
    for delegate in makers[1:]:
        text = f"{delegate.path}: {delegate.type} can't make {chain.ifname}, which {makers[0].type} has made"
        yield Finding("chain-order", ERROR, text, 'make it a delegate with an "ifname" of its own')


def _check_key_types(delegate: Delegate) -> Iterator[Finding]:
    """An error for each well-known key of a stock plugin whose value has the wrong JSON type."""
    expected = []
    for trait, key_types in known.KEY_TYPES.items():
        if delegate.has(trait):
            expected += list(key_types.items())
    for key, kind in expected:
        given = get(delegate.config, key)
        # libcni writes 1500.0 as 1500.
        if given is not None and type(given) is not kind and not (kind is int and type(given) is float):
            text = f"{at(delegate, key)}: {describe(given)} has the wrong type"
            yield Finding("plugin-config", ERROR, text, f"write {_SPELLINGS[kind]}")


def _check_interface_keys(delegate: Delegate) -> Iterator[Finding]:
    """Errors for an invalid bridge name, a missing master, or a mode that the plugin doesn't have."""
    if delegate.bridge and not is_ifname(delegate.bridge):
        text = f"{at(delegate, 'bridge')}: {describe(delegate.bridge)} {IFNAME_RULE}"
        yield Finding("plugin-config", ERROR, text, "choose another name")
    if delegate.has(known.NEEDS_MASTER_NAMED) and not get(delegate.config, "master"):
        text = f"{at(delegate, 'master')}: is missing"
        yield Finding("plugin-config", ERROR, text, "name one of the host's interfaces")
    mode = get(delegate.config, "mode")
    modes = known.MODES.get(delegate.type)
    if modes and isinstance(mode, str) and mode not in ("", *modes):
        text = f"{at(delegate, 'mode')}: {delegate.type} has no mode {describe(mode)}"
        yield Finding("plugin-config", ERROR, text, f"use one of {', '.join(modes)}")


def _check_ipam(delegate: Delegate) -> Iterator[Finding]:
    """Findings for a missing IPAM type, and for routes or static addresses that aren't CIDRs."""
    ipam = get(delegate.config, "ipam")
    where = at(delegate, "ipam")
    if not get(ipam, "type") and (ipam or delegate.has(known.NEEDS_IPAM)):
        severity, outcome = (ERROR, "fails") if delegate.has(known.NEEDS_IPAM) else (WARNING, "gives no address")
        text = f"{where}.type: is missing, so {delegate.type} {outcome}"
        yield Finding("plugin-config", severity, text, "name an IPAM plugin")
    lists = {}  # The name of each list that holds CIDRs, and the key of its entries that does.
    if delegate.has(known.LEASES_IN_FILES) or delegate.has(known.FIXED_ADDRESSES):
        lists["routes"] = "dst"
    if delegate.has(known.FIXED_ADDRESSES) and "ips" not in delegate.capabilities:  # The runtime's replace them unread.
        lists["addresses"] = "address"
    for name, key in lists.items():
        for given in filter(None, (get(item, key) for item in objects(ipam, name))):
            try:
                Cidr.parse(given)
            except ValueError:
                text = f"{where}.{name}: {describe(given)} is not a CIDR"
                yield Finding("plugin-config", ERROR, text, 'write an address and a prefix length, like "192.0.2.0/24"')


def _check_ranges(delegate: Delegate) -> Iterator[Finding]:
    """Findings for host-local ranges that are missing, wrongly nested or invalid."""
    ranges = lease_ranges(delegate)
    where = at(delegate, "ipam")
    if objects(delegate.config, "ipam", "ranges"):
        yield Finding("plugin-config", ERROR, f"{where}.ranges: must be a list of lists", 'write [[{"subnet": ...}]]')
    elif not ranges and "ipRanges" not in delegate.capabilities:
        text = f"{where}: has no subnet, so ADD fails unless another program writes one in"
        yield Finding("plugin-config", WARNING, text, 'add "subnet" or "ranges"')
    for fault, remedy in filter(None, map(_range_fault, ranges)):
        yield Finding("plugin-config", ERROR, f"{where}: {fault}", remedy)


def _range_fault(item: Json) -> tuple[str, str] | None:
    """What host-local would refuse in one range, and the remedy. None if the range is valid."""
    try:
        subnet = pools.parse_network(get(item, "subnet"))
    except ValueError:
        return f"the subnet {describe(get(item, 'subnet'))} is not a CIDR", 'write it like "192.0.2.0/24"'
    if subnet.ip != subnet.network:
        return f"the subnet {subnet} has host bits set", f"use {subnet.cidr}"
    if subnet.size < 4:
        return f"the subnet {subnet} is too small", 'use a wider one, with "rangeStart" and "rangeEnd"'
    for key in ("rangeStart", "rangeEnd"):
        try:
            inside = not get(item, key) or pools.parse_address(get(item, key)) in subnet
        except ValueError:
            inside = False
        if not inside:
            return f"{key} {describe(get(item, key))} is not an address in {subnet}", "correct it, or remove it"
    return None


def pitfalls(conflist: Conflist) -> Iterator[Finding]:
    """Warnings for settings that the stock plugins accept, but that don't have the effect that was meant."""
    wrapper_has_dns = any(
        settings.dns or (settings.host_link and settings.host_link.dns) for settings in conflist.ours.values()
    )
    for chain in conflist.chains:
        for number, delegate in enumerate(chain.delegates):
            leased = any(earlier.has(known.NEEDS_DAEMON) for earlier in chain.delegates[:number])
            if delegate.has(known.TUNES) and get(delegate.config, "mac") and leased:
                where = at(delegate, "mac")
                text = f"{where}: is set after dhcp has used another, so the server's lease is for that one"
                yield Finding("mac-after-lease", WARNING, text, 'move "mac" to macvlan, or reserve it in workloads')
            if _drops_name_servers(delegate) and not wrapper_has_dns and not get(delegate.config, "dns", "nameservers"):
                text = f"{at(delegate, 'ipam')}: its name servers never reach the result"
                yield Finding("dns-dropped", WARNING, text, 'list them under "dns", beside "type"')


def _drops_name_servers(delegate: Delegate) -> bool:
    """Whether its IPAM config gives name servers that the plugin, or its IPAM plugin, leaves out of the result."""
    listed = get(delegate.config, "ipam", "dns", "nameservers")
    if listed and delegate.has(known.LEASES_IN_FILES):
        return True
    return bool(listed or get(delegate.config, "ipam", "resolvConf")) and delegate.has(known.ON_A_MASTER)
