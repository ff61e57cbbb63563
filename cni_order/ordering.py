"""Merge the chains' results, choose the primary interface, and sort. This module is pure.

Any permutation of the input gives the same bytes, except that one interface's addresses of one family
keep their order: the kernel and portmap use the first, so it must be the one that is reported.

An interface is known by its key: its name, and True for the container, False for the host, or another sandbox's path.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .config.settings import Primary
from .spec.addresses import Cidr
from .spec.document import Json, encode, without
from .spec.errors import ConfigError
from .spec.results import Address, Interface, InterfaceKey, Result, Route
from .spec.value import replace, value


@value
class Ordered:
    """The merged result with and without the secondaries' addresses, and why the primary is the primary."""

    full: Result
    primary_only: Result
    primary: InterfaceKey | None
    reason: str

    @property
    def primary_name(self) -> str | None:
        """The name of the primary interface, if there is one."""
        return self.primary[0] if self.primary else None

    @property
    def sorting_before_primary(self) -> list[str]:
        """The container's addressed interfaces whose names sort before the primary's, so some runtimes prefer them."""
        if not self.primary:
            return []
        return sorted(name for name in addressed_interfaces(self.full) if name < self.primary[0])


def order(parts: Sequence[Result], wanted: Primary, ifname: str) -> Ordered:
    """Merge results into one, with the primary interface and its preferred address first. `ifname` is CNI_IFNAME."""
    interfaces = _merge_interfaces(interface for part in parts for interface in part.interfaces)
    addresses = _unique_addresses(parts, interfaces)
    primary, reason = _choose_primary(interfaces, addresses, wanted, ifname)

    def interface_rank(key: InterfaceKey) -> tuple[bool, tuple[bool, str], str]:
        """A sort key that puts the primary first, and the other interfaces by where they are and then by name."""
        return key != primary, _place_rank(key), key[0]

    addresses.sort(
        key=lambda address: (
            interface_rank(address.interface),
            _subnet_rank(address, wanted.subnets),
            address.cidr.is_link_local,
            address.cidr.version != wanted.family,
        )
    )
    of_primary = [address for address in addresses if address.interface == primary]
    of_secondaries = [address for address in addresses if address.interface != primary and not address.foreign]
    primary_parts = [part for part in parts if _describes_primary(part, primary, bool(of_primary))]
    full = Result(
        tuple(interfaces[key] for key in sorted(interfaces, key=interface_rank)),
        tuple(addresses),
        _sorted_routes(route for part in parts for route in part.routes),
        _merge_fields(parts, primary_parts),
    )
    routes = (route for part in primary_parts for route in part.routes)
    primary_only = replace(
        full,
        addresses=tuple(address for address in addresses if address.interface == primary or address.foreign),
        routes=_sorted_routes(route for route in routes if not _is_via_secondary(route, of_primary, of_secondaries)),
    )
    return Ordered(full, primary_only, primary, reason)


def addressed_interfaces(result: Result) -> list[str]:
    """The names of the container's interfaces that have an address in a result, in the order of their addresses."""
    keys = dict.fromkeys(address.interface for address in result.addresses)
    return [name for name, place in keys if place is True]


def carried_over(previous: Result, result: Result) -> Result:
    """A prevResult, ready to be merged with the `result` after it. Where both describe a thing, `result` wins."""
    new_interfaces = {interface.key: interface for interface in result.stated.interfaces}
    new_addresses = {(address.interface, address.cidr): address for address in result.addresses}
    return Result(
        tuple(new_interfaces.get(interface.key, interface) for interface in previous.interfaces),
        tuple(new_addresses.get((address.interface, address.cidr), address) for address in previous.addresses),
        previous.routes,
        {key: value for key, value in previous.fields.items() if not result.fields.get(key)},
    )


def with_new_secondaries_last(result: Result, previous: Result | None) -> Result:
    """The result with our new secondary interfaces moved to the end, if `previous` lists a host interface.

    bridge's CHECK looks for each interface on the host until it meets its veth, and fails on one that isn't there.
    """
    if not previous or all(interface.in_sandbox for interface in previous.interfaces):
        return result
    staying = {interface.key for interface in (*result.interfaces[:1], *previous.interfaces)}
    interfaces = sorted(result.interfaces, key=lambda interface: interface.in_sandbox and interface.key not in staying)
    return replace(result, interfaces=tuple(interfaces))


def with_bridge_first(result: Result, bridge: str | None) -> Result:
    """The result with a bridge of the host as its first interface, where `firewall` looks for the one to isolate."""
    interfaces = sorted(result.interfaces, key=lambda interface: interface.key != (bridge, False))
    return replace(result, interfaces=tuple(interfaces))


def _merge_interfaces(interfaces: Iterable[Interface]) -> dict[InterfaceKey, Interface]:
    """The interfaces by key, with the fields of each one's descriptions merged.

    A host interface that has a namesake in the container is left out. Nomad keys interfaces by name, so it would
    overwrite that one.
    """
    merged: dict[InterfaceKey, Interface] = {}
    for interface in sorted(interfaces, key=lambda interface: encode(interface.fields)):
        earlier = merged.get(interface.key, interface)
        fields = _overlay(earlier.fields, interface.fields)
        merged[interface.key] = replace(interface, fields=fields, implied=earlier.implied and interface.implied)
    return {
        (name, place): interface for (name, place), interface in merged.items() if place or (name, True) not in merged
    }


def _unique_addresses(parts: Sequence[Result], interfaces: dict[InterfaceKey, Interface]) -> list[Address]:
    """The parts' addresses on these interfaces, in their order, each as it is first described."""
    unique: dict[tuple[InterfaceKey, Cidr], Address] = {}
    for part in parts:
        for address in part.addresses:
            if address.interface in interfaces:
                unique.setdefault((address.interface, address.cidr), address)
    return list(unique.values())


def _overlay(under: Json, over: Json) -> Json:
    """The keys of both objects. A value of `over` wins, unless it is empty."""
    return {**under, **{key: value for key, value in over.items() if value or key not in under}}


def _place_rank(key: InterfaceKey) -> tuple[bool, str]:
    """A sort key that puts the container's interfaces first, then the host's, then those of each other sandbox."""
    _, place = key
    return place is not True, place if isinstance(place, str) else ""


def _subnet_rank(address: Address, subnets: tuple[Cidr, ...]) -> int:
    """The index of the first subnet that holds an address, or the number of subnets if none does."""
    for index, subnet in enumerate(subnets):
        if address.cidr.is_within([subnet]):
            return index
    return len(subnets)


def _choose_primary(
    interfaces: dict[InterfaceKey, Interface], addresses: list[Address], wanted: Primary, ifname: str
) -> tuple[InterfaceKey | None, str]:
    """The primary interface, and the reason for that choice. It raises if `primary` in the config matches nothing."""

    def address_rank(address: Address) -> tuple[int, bool, tuple[bool, str], bool, str]:
        """A sort key: by `primary.subnets`, then CNI_IFNAME first, then by place, with `lo` last, and by name."""
        key = address.interface
        name = key[0]
        return _subnet_rank(address, wanted.subnets), key != (ifname, True), _place_rank(key), name == "lo", name

    best = min(addresses, key=address_rank, default=None)
    if wanted.subnets and (best is None or _subnet_rank(best, wanted.subnets) == len(wanted.subnets)):
        listed = ", ".join(sorted(str(address.cidr) for address in addresses)) or "none"
        raise ConfigError("primary.subnets", f"matches none of the addresses ({listed})")
    if wanted.ifname:
        for key in ((wanted.ifname, True), (wanted.ifname, False)):
            if key in interfaces:
                return key, "primary.ifname names its interface"
        listed = ", ".join(sorted(name for name, _ in interfaces)) or "none"
        raise ConfigError("primary.ifname", f"{wanted.ifname} is none of the interfaces ({listed})")
    if best is None:
        primary = (ifname, True) if (ifname, True) in interfaces else None
        return primary, "no interface has an address"
    if wanted.subnets:
        return best.interface, f"it is in {wanted.subnets[_subnet_rank(best, wanted.subnets)]}, of primary.subnets"
    if best.interface == (ifname, True):
        return best.interface, "its interface is CNI_IFNAME"
    return best.interface, "its interface is the first by name that has an address"


def _describes_primary(part: Result, primary: InterfaceKey | None, primary_has_address: bool) -> bool:
    """Whether a result has an address of the primary or, if that has none, lists it. With no primary, all do."""
    if primary_has_address:
        return any(address.interface == primary for address in part.addresses)
    return primary is None or any(interface.key == primary for interface in part.interfaces)


def _is_via_secondary(route: Route, of_primary: list[Address], of_secondaries: list[Address]) -> bool:
    """Whether a route's gateway is in a secondary's subnet and in none of the primary's."""
    gateway = route.gateway
    if not gateway or not of_secondaries or any(address.gateway == gateway for address in of_primary):
        return False
    if gateway.version == 6 and gateway.is_link_local:  # Every interface has that subnet.
        return False
    if not gateway.is_within(address.cidr for address in of_secondaries):
        return False
    return not gateway.is_within(address.cidr for address in of_primary)


def _sorted_routes(routes: Iterable[Route]) -> tuple[Route, ...]:
    """The routes without duplicates, by destination, table and priority."""
    unique = {
        (route.destination.sort_key, route.table, route.priority, encode(route.fields)): route for route in routes
    }
    return tuple(unique[key] for key in sorted(unique))


def _merge_fields(parts: Sequence[Result], primary_parts: Sequence[Result]) -> Json:
    """The results' other top-level keys, merged. `dns` is the primary's alone, and of any key the primary's wins."""
    general = sorted((without(part.fields, ["dns"]) for part in parts), key=encode)
    of_primary = sorted((part.fields for part in primary_parts), key=encode)
    merged: Json = {}
    for fields in general + of_primary:
        merged = _overlay(merged, fields)
    return merged
