"""What can be wrong between the chains of one container: two default routes, or rules of the same name. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ..known import plugins as known
from ..spec.addresses import MAIN_TABLE
from ..spec.document import get
from ..spec.errors import INVALID_CONFIG, CniError, ConfigError
from ..spec.results import Route, read_result
from .chains import Chain, declared_pools


def conflicts(chains: Sequence[Chain]) -> Iterator[CniError]:
    """An error for each conflict between the chains of one config."""
    if len(chains) > 1:
        yield from default_route_conflicts(chains)
    for chain in chains:
        for neighbour in chains:
            if neighbour is not chain and would_share_rules(chain, neighbour):
                yield shared_rules_error(chain, neighbour.ifname)


def would_share_rules(chain: Chain, neighbour: Chain) -> bool:
    """Whether `chain` would give its rules the names that belong to `neighbour`, a chain of the same container."""
    return chain.network == neighbour.network and chain.names_objects_after_network


def shared_rules_error(chain: Chain, ifname: str) -> CniError:
    """The error that refuses `chain` because the container's interface `ifname` already uses its network name."""
    return CniError(
        INVALID_CONFIG,
        f'{chain.delegates[0].path}: this container already uses the network name "{chain.network}" on {ifname}, '
        f"so {chain.ifname} would share its masquerade, port or bandwidth rules; use another name",
    )


def default_route_conflicts(chains: Iterable[Chain]) -> Iterator[ConfigError]:
    """An error for each default route that an earlier chain sets too, in the same table and at the same priority.

    What a plugin before us set doesn't count, since another may have moved it.
    """
    setters: dict[tuple[int, int, int], Chain] = {}
    for chain in chains:
        if chain.may_have(known.MOVES_ROUTES):
            continue
        for route in sorted(_default_routes(chain)):
            first = setters.setdefault(route, chain)
            if first is not chain:
                yield ConfigError(
                    chain.delegates[0].path,
                    f"{first.ifname} and {chain.ifname} both set an IPv{route[0]} default route",
                    f'remove one, or add {{"type": "{known.SOURCE_ROUTER}", "ifname": "{chain.ifname}"}} '
                    "at the end of delegates",
                )


def _default_routes(chain: Chain) -> set[tuple[int, int, int]]:
    """The IP version, table and priority of each default route in the chain's result, or else in its configs."""
    routes: list[Route] = []
    defaults = set()
    if chain.result:
        routes += chain.result.routes
    else:
        for delegate in chain.delegates:
            with suppress(CniError):  # Its IPAM plugin will say what is wrong with them.
                declared = {"routes": get(delegate.config, "ipam", "routes")}
                routes += read_result(declared, delegate.version, "", "", "").routes
            if get(delegate.config, "isDefaultGateway") is True:
                defaults |= {(subnet.version, MAIN_TABLE, 0) for subnet, _, _ in declared_pools(delegate)}
    for route in routes:
        if route.destination.prefix == 0:
            defaults.add((route.destination.version, route.table, route.priority))
    return defaults
