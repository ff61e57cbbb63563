"""The subnets and default routes of chains, from their results or, before ADD, their configs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.conversion import read_result
from ..spec.document import Json, get, objects
from ..spec.errors import CniError, ConfigError
from ..spec.results import MAIN_TABLE, Route
from .chains import Chain, Delegate


def lease_ranges(delegate: Delegate) -> list[Json]:
    """host-local's ranges, in either of its two notations."""
    ipam = get(delegate.config, "ipam")
    sets = get(ipam, "ranges")
    listed = [item for one in (sets if isinstance(sets, list) else ()) for item in objects(one)]
    return [ipam, *listed] if get(ipam, "subnet") is not None else listed


def declared_gateways(delegate: Delegate) -> list[Cidr]:
    """Each with its subnet's prefix length. Where none is given, the plugins take the subnet's first address."""
    from ..cidr import first_host

    found = []
    for item in (*lease_ranges(delegate), *objects(delegate.config, "ipam", "addresses")):
        with suppress(ValueError):
            subnet, given = Cidr.parse(get(item, "subnet") or get(item, "address")), get(item, "gateway")
            found.append(Cidr((Cidr.host(given) if given else first_host(subnet)).packed, subnet.prefix))
    return found


def declared_pools(delegate: Delegate) -> list[tuple[Cidr, Cidr | None, Cidr | None]]:
    """What host-local or static will take addresses from: each subnet, and its first and last address if given."""
    found: list[tuple[Cidr, Cidr | None, Cidr | None]] = []
    for item in lease_ranges(delegate):
        with suppress(ValueError):
            first, last = (Cidr.host(end) if (end := get(item, key)) else None for key in ("rangeStart", "rangeEnd"))
            found.append((Cidr.parse(get(item, "subnet")), first, last))
    for item in objects(delegate.config, "ipam", "addresses"):
        with suppress(ValueError):
            address = Cidr.parse(get(item, "address"))
            found.append((address, address.alone, address.alone))
    return found


def _default_routes(chain: Chain) -> set[tuple[int, int, int]]:
    """Each as its family, table and priority."""
    routes: list[Route] = list(chain.result.routes) if chain.result else []
    found = set()
    for delegate in () if chain.result else chain.delegates:
        with suppress(CniError):  # Its IPAM plugin will say what is wrong with them.
            declared = {"routes": get(delegate.config, "ipam", "routes")}
            routes += read_result(declared, delegate.version, "", "", "").routes
        if get(delegate.config, "isDefaultGateway") is True:
            found |= {(subnet.version, MAIN_TABLE, 0) for subnet, _, _ in declared_pools(delegate)}
    return found | {(r.destination.version, r.table, r.priority) for r in routes if r.destination.prefix == 0}


def default_route_conflicts(chains: Iterable[Chain]) -> Iterator[ConfigError]:
    """What a plugin before us set doesn't count, since another may have moved it."""
    setters: dict[tuple[int, int, int], Chain] = {}
    for chain in chains:
        for route in sorted(_default_routes(chain)) if not chain.may_have(known.MOVES_ROUTES) else ():
            first = setters.setdefault(route, chain)
            if first is not chain:
                yield ConfigError(
                    chain.delegates[0].path,
                    f"{first.ifname} and {chain.ifname} both set an IPv{route[0]} default route",
                    f'remove one, or add {{"type": "{known.SOURCE_ROUTER}", "ifname": "{chain.ifname}"}} '
                    "at the end of delegates",
                )
