"""What the stock plugins refuse in their configs, or accept to no effect. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ...config.chains import Chain, Delegate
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
        yield from _check_order(chain, is_wrapped=bool(conflist.ours))
        for delegate in chain.delegates:
            yield from _check_key_types(delegate)
        for delegate in chain.delegates:
            if delegate.has(known.MAKES_INTERFACE):
                yield from _check_interface_keys(delegate)
                yield from _check_ipam(delegate)
                if delegate.has(known.LEASES_IN_FILES):
                    yield from _check_ranges(delegate)


def _check_order(chain: Chain, *, is_wrapped: bool) -> Iterator[Finding]:
    """Errors for a chain that starts with a plugin that needs an interface, or in which two plugins make one."""
    first = chain.delegates[0]
    if first.has(known.NEEDS_PREVIOUS):
        text = f"{first.path}: {first.type} needs a plugin before it that makes {chain.ifname}"
        remedy = (
            'put it after that one, with the same "ifname" if it has one' if is_wrapped else "put it after that one"
        )
        yield Finding("chain-order", ERROR, text, remedy)
    makers = [delegate for delegate in chain.delegates if delegate.has(known.MAKES_INTERFACE)]
    for delegate in makers[1:]:
        text = f"{delegate.path}: {delegate.type} can't make {chain.ifname}, which {makers[0].type} has made"
        yield Finding("chain-order", ERROR, text, 'make it a delegate of cni-order, with an "ifname" of its own')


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
        for path, item in pools.located_objects(delegate, name):
            if not (given := get(item, key)):
                continue
            try:
                Cidr.parse(given)
            except ValueError:
                text = f"{path}.{key}: {describe(given)} is not a CIDR"
                yield Finding("plugin-config", ERROR, text, 'write an address and a prefix length, like "192.0.2.0/24"')


def _check_ranges(delegate: Delegate) -> Iterator[Finding]:
    """Findings for host-local ranges that are missing, wrongly nested or invalid."""
    ranges = pools.located_ranges(delegate)
    where = at(delegate, "ipam")
    if objects(delegate.config, "ipam", "ranges"):
        yield Finding("plugin-config", ERROR, f"{where}.ranges: must be a list of lists", 'write [[{"subnet": ...}]]')
    elif not ranges and "ipRanges" not in delegate.capabilities:
        text = f"{where}: has no subnet, so ADD fails unless another program writes one in"
        yield Finding("plugin-config", WARNING, text, 'add "subnet" or "ranges"')
    for path, item in ranges:
        if refusal := _range_fault(item):
            fault, remedy = refusal
            yield Finding("plugin-config", ERROR, f"{path}.{fault}", remedy)


def _range_fault(item: Json) -> tuple[str, str] | None:
    """What host-local would refuse in one range, starting with the key at fault, and the remedy. None if nothing."""
    try:
        subnet = pools.parse_network(get(item, "subnet"))
    except ValueError:
        return f"subnet: {describe(get(item, 'subnet'))} is not a CIDR", 'write it like "192.0.2.0/24"'
    if subnet.ip != subnet.network:
        return f"subnet: {subnet} has host bits set", f"use {subnet.cidr}"
    if subnet.size < 4:
        return f"subnet: {subnet} is too small", 'use a wider one, with "rangeStart" and "rangeEnd"'
    for key in ("rangeStart", "rangeEnd"):
        try:
            inside = not get(item, key) or pools.parse_address(get(item, key)) in subnet
        except ValueError:
            inside = False
        if not inside:
            return f"{key}: {describe(get(item, key))} is not an address in {subnet}", "correct it, or remove it"
    return None


def pitfalls(conflist: Conflist) -> Iterator[Finding]:
    """Warnings for settings that the stock plugins accept, but that don't have the effect that was meant."""
    wrapper_has_dns = any(
        settings.dns or (settings.host_link and settings.host_link.dns) for settings in conflist.ours.values()
    )
    for chain in conflist.chains:
        for number, delegate in enumerate(chain.delegates):
            for earlier in chain.delegates[:number]:
                if delegate.has(known.TUNES) and earlier.has(known.NEEDS_DAEMON):
                    yield from _check_mac_after_lease(earlier, delegate)
            if _drops_name_servers(delegate) and not wrapper_has_dns and not get(delegate.config, "dns", "nameservers"):
                key = "ipam.dns" if get(delegate.config, "ipam", "dns", "nameservers") else "ipam.resolvConf"
                text = f"{at(delegate, key)}: its name servers never reach the result"
                yield Finding("dns-dropped", WARNING, text, f"list them in {at(delegate, 'dns.nameservers')}")


def _check_mac_after_lease(maker: Delegate, tuning: Delegate) -> Iterator[Finding]:
    """A warning for each way in which `tuning` may replace the MAC with which `maker` has got its DHCP lease."""
    remedies = {}  # By the key that gives tuning a MAC.
    for key in ("mac", "args.cni.mac"):
        if get(tuning.config, *key.split(".")):  # bridge has no key `mac` of its own.
            remedies[key] = f"move it to {at(maker, 'args.cni.mac' if maker.bridge else 'mac')}"
    if "mac" in tuning.capabilities and not ("mac" in maker.capabilities and maker.has(known.SETS_MAC)):
        remedies["capabilities.mac"] = f"move it to {at(maker, 'capabilities')}"
    if not maker.has(known.SETS_MAC):
        remedies = dict.fromkeys(remedies, f"remove it, as {maker.type} can't be given a MAC before dhcp runs")
    for key, remedy in remedies.items():
        text = f"{at(tuning, key)}: the MAC is set after dhcp has used another, so the server's lease is for that one"
        yield Finding("mac-after-lease", WARNING, text, remedy)


def _drops_name_servers(delegate: Delegate) -> bool:
    """Whether its IPAM config gives name servers that the plugin, or its IPAM plugin, leaves out of the result."""
    listed = get(delegate.config, "ipam", "dns", "nameservers")
    if listed and delegate.has(known.LEASES_IN_FILES):
        return True
    return bool(listed or get(delegate.config, "ipam", "resolvConf")) and delegate.has(known.ON_A_MASTER)
