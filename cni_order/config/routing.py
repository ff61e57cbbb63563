"""The subnets and default routes of chains, from their results or, before ADD, their configs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ..spec.addresses import Cidr
from ..spec.conversion import read_result
from ..spec.document import get, objects
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.results import MAIN_TABLE, Route
from .chains import Chain, Delegate


def declared_subnets(delegate: Delegate) -> list[Cidr]:
    """What host-local or static will take addresses from."""
    ipam = get(delegate.config, "ipam")
    sets = get(ipam, "ranges")
    ranges = [ipam, *(item for one in (sets if isinstance(sets, list) else ()) for item in objects(one))]
    found = []
    for text in [get(item, "subnet") for item in ranges] + [get(a, "address") for a in objects(ipam, "addresses")]:
        with suppress(ValueError):
            found.append(Cidr.parse(text))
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
            found |= {(subnet.version, MAIN_TABLE, 0) for subnet in declared_subnets(delegate)}
    return found | {(r.destination.version, r.table, r.priority) for r in routes if r.destination.prefix == 0}


def default_route_conflicts(chains: Iterable[Chain]) -> Iterator[CniError]:
    setters: dict[tuple[int, int, int], Chain] = {}
    for chain in chains:
        for route in sorted(_default_routes(chain)) if chain.delegates and not chain.moves_routes else ():
            first = setters.setdefault(route, chain)
            if first is not chain:
                yield CniError(
                    INVALID_CONFIG,
                    f"{chain.delegates[0].path}: {first.ifname} and {chain.ifname} both set an IPv{route[0]} "
                    "default route; remove one, give it another priority, or add sbr to its chain",
                )
