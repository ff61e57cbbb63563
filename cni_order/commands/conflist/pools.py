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
from .loading import at


@value
class Pool:
    """One of host-local's sets of ranges. An ADD takes an address from each set, so it fails if any is full."""

    network: str
    name: str
    size: int
    free: int


def parse_network(text: object) -> IPNetwork:
    """The CIDR as netaddr's network. Raises ValueError for what the plugins refuse, though netaddr would take it."""
    return IPNetwork(str(Cidr.parse(text)))


def parse_address(text: object) -> IPAddress | None:
    """The text as netaddr's address, or None if it is empty. Raises ValueError if it is no address."""
    return IPAddress(Cidr.host(text).ip) if text else None


def overlap(first: IPNetwork, second: IPNetwork) -> bool:
    """Whether the two networks share an address."""
    return first in second or second in first


def _addresses_between(
    subnet: IPNetwork, first: IPAddress | None, last: IPAddress | None, defaults: tuple[IPAddress, IPAddress]
) -> IPSet:
    """The addresses from `first` to `last`. An end that is missing, or outside the subnet, gives way to its default."""
    start, end = defaults
    if first is not None and first in subnet:
        start = first
    if last is not None and last in subnet:
        end = last
    return IPSet(IPRange(*sorted((start, end))))


def declared(delegate: Delegate) -> list[tuple[IPNetwork, IPSet]]:
    """Each subnet that host-local or static will take addresses from, with the part of it that they may take."""
    ranges = []
    for cidr, first, last in declared_pools(delegate):
        subnet = IPNetwork(str(cidr))
        start = IPAddress(first.ip) if first else None
        end = IPAddress(last.ip) if last else None
        ranges.append((subnet, _addresses_between(subnet, start, end, (subnet[0], subnet[-1]))))
    return ranges


def gateways(delegate: Delegate) -> list[IPNetwork]:
    """The gateway of each subnet in the delegate's IPAM config, with that subnet's prefix length.

    Where none is given, the plugins take the subnet's first address.
    """
    addresses = []
    for item in (*lease_ranges(delegate), *objects(delegate.config, "ipam", "addresses")):
        with suppress(ValueError):
            subnet = parse_network(get(item, "subnet") or get(item, "address"))
            gateway = parse_address(get(item, "gateway"))
            if gateway is None:
                gateway = subnet[min(1, subnet.size - 1)]
            addresses.append(parse_network(f"{gateway}/{subnet.prefixlen}"))
    return addresses


def subnet_path(delegate: Delegate, address: Cidr) -> str:
    """The path of the key in the delegate's IPAM config that gives the subnet of this address."""
    keys = [(f"{where}.subnet", get(item, "subnet")) for where, item in located_ranges(delegate)]
    keys += [(f"{where}.address", get(item, "address")) for where, item in located_objects(delegate, "addresses")]
    for path, given in keys:
        with suppress(ValueError):
            if Cidr.parse(given).network == address.network:
                return path
    return at(delegate, "ipam")


def located_ranges(delegate: Delegate) -> list[tuple[str, Json]]:
    """The delegate's host-local ranges, from both notations, each after its path in the file."""
    ipam, where = get(delegate.config, "ipam"), at(delegate, "ipam")
    located = [(where, ipam)] if get(ipam, "subnet") is not None else []
    for set_path, range_set in _located(f"{where}.ranges", get(ipam, "ranges")):
        located += [(path, item) for path, item in _located(set_path, range_set) if isinstance(item, dict)]
    return located


def located_objects(delegate: Delegate, key: str) -> list[tuple[str, Json]]:
    """The objects in a list of the delegate's IPAM config, such as `routes`, each after its path in the file."""
    items = _located(at(delegate, f"ipam.{key}"), get(delegate.config, "ipam", key))
    return [(path, item) for path, item in items if isinstance(item, dict)]


def _located(path: str, items: object) -> list[tuple[str, object]]:
    """The items of the list at this path, each after its own path. There are none if it is no list."""
    return [(f"{path}[{number}]", item) for number, item in enumerate(items)] if isinstance(items, list) else []


def pools(chains: Iterable[Chain], reserved: Mapping[str, Iterable[str]] = {}) -> list[Pool]:
    """The chains' host-local pools, each with its size and the number of its addresses that have no lease file.

    `reserved` has each network's reserved addresses, which are no part of a pool.
    """
    by_folder_and_name: dict[tuple[str, str], tuple[str, IPSet]] = {}
    for chain in chains:
        for delegate in chain.delegates:
            if not delegate.has(known.LEASES_IN_FILES):
                continue
            for ranges in filter(None, range_sets(delegate)):
                with suppress(ValueError):  # The plugin will say what is wrong with it.
                    leasable = IPSet(cidr for item in ranges for cidr in _leasable(item).iter_cidrs())
                    leasable -= _address_set(reserved.get(chain.network, ()))
                    by_folder_and_name[lease_folder(chain), ",".join(map(_range_name, ranges))] = (
                        chain.network,
                        leasable,
                    )
    return [
        Pool(name, ranges, leasable.size, (leasable - _address_set(list_folder(folder))).size)
        for (folder, ranges), (name, leasable) in sorted(by_folder_and_name.items())
    ]


def _leasable(item: Json) -> IPSet:
    """The addresses that host-local can give from one range, which leaves out the gateway."""
    subnet = parse_network(get(item, "subnet"))
    first, last, gateway = (parse_address(get(item, key)) for key in ("rangeStart", "rangeEnd", "gateway"))
    if subnet.size < 4:  # host-local refuses it.
        return IPSet()
    whole = _addresses_between(subnet, first, last, (subnet[1], subnet[-2 if subnet.version == 4 else -1]))
    return whole - IPSet([subnet[1] if gateway is None else gateway])


def _address_set(names: Iterable[str]) -> IPSet:
    """Those of the names that are IP addresses, as a set."""
    return IPSet(name for name in names if name.isascii() and (valid_ipv4(name) or valid_ipv6(name)))


def _range_name(item: Json) -> str:
    """A host-local range as `10.0.0.0/24`, or as `10.0.0.0/24[10.0.0.5-10.0.0.9]` if it has bounds."""
    subnet = Cidr.parse(get(item, "subnet"))
    start, end = get(item, "rangeStart"), get(item, "rangeEnd")
    if not start and not end:
        return str(subnet)
    first = Cidr.host(start).ip if start else ""
    last = Cidr.host(end).ip if end else ""
    return f"{subnet}[{first}-{last}]"
