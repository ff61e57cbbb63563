"""Configs that a stock plugin is known to refuse. Nothing is assumed of any other plugin. Pure."""

from __future__ import annotations

from .. import cidr
from ..config.chains import Chain, Delegate
from ..config.routing import lease_ranges
from ..findings import ERROR, WARNING, Finding
from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, describe, get, objects
from ..spec.parameters import IFNAME_RULE, is_ifname
from .lint import Findings
from .loading import Conflist, at

_SPELLINGS = {int: "a number, without quotes", bool: "true or false, without quotes", str: "a string, in quotes"}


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
        subnet = Cidr.parse(get(item, "subnet"))
    except ValueError:
        return f"the subnet {describe(get(item, 'subnet'))} is not a CIDR", 'write it like "192.0.2.0/24"'
    if subnet != cidr.network(subnet):
        return f"the subnet {subnet} has host bits set", f"use {cidr.network(subnet)}"
    if subnet.prefix > subnet.alone.prefix - 2:
        return f"the subnet {subnet} is too small", 'use a wider one, with "rangeStart" and "rangeEnd"'
    for key in ("rangeStart", "rangeEnd"):
        try:
            inside = not get(item, key) or cidr.contains(subnet, Cidr.host(get(item, key)))
        except ValueError:
            inside = False
        if not inside:
            return f"{key} {describe(get(item, key))} is not an address in {subnet}", "correct it, or remove it"
    return None
