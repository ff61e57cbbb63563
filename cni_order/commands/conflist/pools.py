"""The addresses that IPAM configs hand out, as netaddr's sets: where they overlap, and how many are free."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress

from netaddr import IPAddress, IPNetwork, IPRange, IPSet, valid_ipv4, valid_ipv6

from ...config.chains import Chain, Delegate, declared_pools, lease_ranges, range_sets
from ...host.folders import list_folder
from ...known import plugins as known
from ...objects.owner import lease_folder
from ...spec.addresses import Cidr
from ...spec.document import Json, get, objects
from ...spec.value import value


@value
class Pool:
    """One of host-local's sets of ranges. An ADD takes an address from each set, so it fails if any is full."""

    network: str
    name: str
    size: int
    free: int


def network(text: object) -> IPNetwork:
    """Raises ValueError for what the plugins refuse. netaddr alone would take more, such as a netmask."""
    return IPNetwork(str(Cidr.parse(text)))


def address(text: object) -> IPAddress | None:
    """None if it isn't given. Raises ValueError."""
    return IPAddress(Cidr.host(text).ip) if text else None


def overlap(one: IPNetwork, other: IPNetwork) -> bool:
    return one in other or other in one


def _between(subnet: IPNetwork, ends: Iterable[IPAddress | None], defaults: Iterable[IPAddress]) -> IPSet:
    inside = (end if end is not None and end in subnet else other for end, other in zip(ends, defaults, strict=True))
    return IPSet(IPRange(*sorted(inside)))


def declared(delegate: Delegate) -> list[tuple[IPNetwork, IPSet]]:
    """Each subnet that host-local or static will take addresses from, with the part of it that they may take."""
    return [
        (subnet, _between(subnet, (address(end and end.ip) for end in ends), (subnet[0], subnet[-1])))
        for whole, *ends in declared_pools(delegate)
        for subnet in [IPNetwork(str(whole))]
    ]


def gateways(delegate: Delegate) -> list[IPNetwork]:
    """Each with its subnet's prefix length. Where none is given, the plugins take the subnet's first address."""
    found = []
    for item in (*lease_ranges(delegate), *objects(delegate.config, "ipam", "addresses")):
        with suppress(ValueError):
            subnet, given = network(get(item, "subnet") or get(item, "address")), address(get(item, "gateway"))
            found.append(network(f"{subnet[min(1, subnet.size - 1)] if given is None else given}/{subnet.prefixlen}"))
    return found


def pools(chains: Iterable[Chain], reserved: Mapping[str, Iterable[str]] = {}) -> list[Pool]:
    """What is `reserved`, by network, is no part of a pool."""
    found: dict[tuple[str, str], tuple[str, IPSet]] = {}
    for chain in chains:
        for delegate in (one for one in chain.delegates if one.has(known.LEASES_IN_FILES)):
            for ranges in filter(None, range_sets(delegate)):
                with suppress(ValueError):  # The plugin will say what is wrong with it.
                    leasable = IPSet(cidr for item in ranges for cidr in _leasable(item).iter_cidrs())
                    leasable -= _as_set(reserved.get(chain.network, ()))
                    found[lease_folder(chain), ",".join(map(_name, ranges))] = chain.network, leasable
    return [
        Pool(name, ranges, leasable.size, (leasable - _as_set(list_folder(folder))).size)
        for (folder, ranges), (name, leasable) in sorted(found.items())
    ]


def _leasable(item: Json) -> IPSet:
    subnet = network(get(item, "subnet"))
    first, last, gateway = (address(get(item, key)) for key in ("rangeStart", "rangeEnd", "gateway"))
    if subnet.size < 4:  # host-local refuses it.
        return IPSet()
    whole = _between(subnet, (first, last), (subnet[1], subnet[-2 if subnet.version == 4 else -1]))
    return whole - IPSet([subnet[1] if gateway is None else gateway])


def _as_set(names: Iterable[str]) -> IPSet:
    return IPSet(name for name in names if name.isascii() and (valid_ipv4(name) or valid_ipv6(name)))


def _name(item: Json) -> str:
    first, last = (Cidr.host(text).ip if (text := get(item, key)) else "" for key in ("rangeStart", "rangeEnd"))
    return str(Cidr.parse(get(item, "subnet"))) + (f"[{first}-{last}]" if first or last else "")
