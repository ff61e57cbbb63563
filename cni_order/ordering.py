"""Merge the chains' results, choose the primary interface, and sort. Pure.

Any permutation of the input gives the same bytes, except that one interface's addresses of one family
keep their order: the kernel and portmap use the first, so it must be the one that is reported.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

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
    def outranking(self) -> list[str]:
        """Addressed interfaces that a runtime which goes by name would prefer, if they were reported."""
        addressed = {name for name, place in (a.interface for a in self.full.addresses) if place is True}
        return sorted(name for name in addressed if self.primary and name < self.primary[0])


def carried_over(previous: Result, result: Result) -> Result:
    """A prevResult as a part to merge back: where the chain describes an interface anew, the chain wins."""
    newer = {item.key: item for item in result.stated.interfaces}
    updated = {(a.interface, a.cidr): a for a in result.addresses}
    return Result(
        tuple(newer.get(item.key, item) for item in previous.interfaces),
        tuple(updated.get((a.interface, a.cidr), a) for a in previous.addresses),
        previous.routes,
        {key: value for key, value in previous.fields.items() if not result.fields.get(key)},
    )


def order(parts: Sequence[Result], wanted: Primary, ifname: str) -> Ordered:
    interfaces = _merge_interfaces(item for part in parts for item in part.interfaces)
    unique: dict[tuple[InterfaceKey, Cidr], Address] = {}
    for address in (a for part in parts for a in part.addresses if a.interface in interfaces):
        unique.setdefault((address.interface, address.cidr), address)
    addresses = list(unique.values())
    preference = _preference(wanted.subnets)
    primary, reason = _choose(interfaces, addresses, wanted, ifname, preference)

    def place(key: InterfaceKey) -> tuple[bool, tuple[bool, str], str]:
        return key != primary, _nearness(key), key[0]

    addresses.sort(
        key=lambda a: (place(a.interface), preference(a), a.cidr.is_link_local, a.cidr.version != wanted.family)
    )
    own = [address for address in addresses if address.interface == primary]
    reported = [address for address in addresses if address.interface == primary or address.foreign]
    others = [address for address in addresses if address.interface != primary and not address.foreign]
    own_parts = [part for part in parts if _describes(part, primary, bool(own))]
    full = Result(
        tuple(interfaces[key] for key in sorted(interfaces, key=place)),
        tuple(addresses),
        _sorted_routes(route for part in parts for route in part.routes),
        _merge_fields(parts, own_parts),
    )
    routes = (r for part in own_parts for r in part.routes if not _through_secondary(r, own, others))
    return Ordered(full, replace(full, addresses=tuple(reported), routes=_sorted_routes(routes)), primary, reason)


def _nearness(key: InterfaceKey) -> tuple[bool, str]:
    """Sorts the container's interfaces first, then the host's, then those of each other sandbox."""
    _, place = key
    return place is not True, place if isinstance(place, str) else ""


def behind_previous(result: Result, previous: Result | None) -> Result:
    """If a plugin before us has interfaces on the host, the secondary ones that we added to the sandbox go last.

    bridge's CHECK looks for each interface on the host until it meets its veth, and fails on one that isn't there.
    """
    if not previous or all(item.in_sandbox for item in previous.interfaces):
        return result
    stay = {item.key for item in (*result.interfaces[:1], *previous.interfaces)}
    moved = sorted(result.interfaces, key=lambda item: item.in_sandbox and item.key not in stay)
    return replace(result, interfaces=tuple(moved))


def with_bridge_first(result: Result, bridge: str | None) -> Result:
    """The result with a bridge of the host as its first interface, where `firewall` looks for the one to isolate."""
    return replace(result, interfaces=tuple(sorted(result.interfaces, key=lambda item: item.key != (bridge, False))))


def _merge_interfaces(items: Iterable[Interface]) -> dict[InterfaceKey, Interface]:
    merged: dict[InterfaceKey, Interface] = {}
    for item in sorted(items, key=lambda item: encode(item.fields)):
        known = merged.get(item.key, item)
        merged[item.key] = replace(
            item, fields=_overlay(known.fields, item.fields), implied=known.implied and item.implied
        )
    # Nomad keys interfaces by name, so a host interface would overwrite its namesake in the sandbox.
    return {key: item for key, item in merged.items() if key[1] or (key[0], True) not in merged}


def _overlay(under: Json, over: Json) -> Json:
    """Both objects' keys. An empty value doesn't replace another."""
    return {**under, **{key: value for key, value in over.items() if value or key not in under}}


def _preference(subnets: tuple[Cidr, ...]) -> Callable[[Address], int]:
    """The position of the first subnet that holds an address, or one past the last."""
    if not subnets:
        return lambda _: 0
    from .cidr import contains

    return lambda a: next((i for i, subnet in enumerate(subnets) if contains(subnet, a.cidr)), len(subnets))


def _choose(
    interfaces: dict[InterfaceKey, Interface],
    addresses: list[Address],
    wanted: Primary,
    ifname: str,
    preference: Callable[[Address], int],
) -> tuple[InterfaceKey | None, str]:
    def fallback(key: InterfaceKey) -> tuple[bool, tuple[bool, str], bool, str]:
        return key != (ifname, True), _nearness(key), key[0] == "lo", key[0]

    best = min(addresses, key=lambda a: (preference(a), fallback(a.interface)), default=None)
    if wanted.subnets and (best is None or preference(best) == len(wanted.subnets)):
        have = ", ".join(sorted(str(address.cidr) for address in addresses)) or "none"
        raise ConfigError("primary.subnets", f"matches none of the addresses ({have})")
    if wanted.ifname:
        for key in ((wanted.ifname, True), (wanted.ifname, False)):
            if key in interfaces:
                return key, "primary.ifname names its interface"
        have = ", ".join(sorted(name for name, _ in interfaces)) or "none"
        raise ConfigError("primary.ifname", f"{wanted.ifname} is none of the interfaces ({have})")
    if best is None:
        return (ifname, True) if (ifname, True) in interfaces else None, "no interface has an address"
    if wanted.subnets:
        return best.interface, f"it is in {wanted.subnets[preference(best)]}, of primary.subnets"
    if best.interface == (ifname, True):
        return best.interface, "its interface is CNI_IFNAME"
    return best.interface, "its interface is the first by name that has an address"


def _describes(part: Result, primary: InterfaceKey | None, addressed: bool) -> bool:
    if addressed:
        return any(address.interface == primary for address in part.addresses)
    return primary is None or any(item.key == primary for item in part.interfaces)


def _through_secondary(route: Route, own: list[Address], others: list[Address]) -> bool:
    """Whether a route's gateway is in a secondary's subnet and in none of the primary's."""
    gateway = route.gateway
    if not gateway or not others or any(address.gateway == gateway for address in own):
        return False
    if gateway.version == 6 and gateway.is_link_local:  # Every interface has that subnet.
        return False
    from .cidr import contains

    return any(contains(a.cidr, gateway) for a in others) and not any(contains(a.cidr, gateway) for a in own)


def _sorted_routes(routes: Iterable[Route]) -> tuple[Route, ...]:
    unique = {(r.destination.sort_key, r.table, r.priority, encode(r.fields)): r for r in routes}
    return tuple(unique[key] for key in sorted(unique))


def _merge_fields(parts: Sequence[Result], own_parts: Sequence[Result]) -> Json:
    """`dns` is the primary's alone. Of any other key, the primary's value wins."""
    merged: Json = {}
    for group in ([without(part.fields, ["dns"]) for part in parts], [part.fields for part in own_parts]):
        for fields in sorted(group, key=encode):
            merged = _overlay(merged, fields)
    return merged
