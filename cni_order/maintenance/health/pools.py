"""host-local's pools, and how full they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ... import cidr
from ...config.chains import Chain
from ...host.folders import list_folder
from ...known import plugins as known
from ...objects.owner import lease_folder
from ...spec.addresses import Cidr
from ...spec.document import Json, get, objects
from ...spec.value import value


@value
class Pool:
    """One set of ranges. An ADD takes an address from each set, so it fails if any is full."""

    network: str
    name: str
    size: int
    free: int


def pools(chains: Iterable[Chain]) -> list[Pool]:
    declared: dict[tuple[str, str], tuple[str, list[cidr.Range]]] = {}
    for chain in chains:
        for delegate in (one for one in chain.delegates if one.has(known.LEASES_IN_FILES)):
            for ranges in _range_sets(get(delegate.config, "ipam")):
                declared[lease_folder(chain), ",".join(map(_name, ranges))] = chain.network, ranges
    found = []
    for (folder, name), (network, ranges) in sorted(declared.items()):
        leased = []
        for file in list_folder(folder):
            with suppress(ValueError):
                leased.append(Cidr.host(file))
        found.append(Pool(network, name, *cidr.pool_use(ranges, leased)))
    return found


def _range_sets(ipam: Json) -> Iterator[list[cidr.Range]]:
    listed = get(ipam, "ranges")
    for one in ([ipam], *(listed if isinstance(listed, list) else ())):
        with suppress(ValueError):  # The plugin will say what is wrong with it.
            if ranges := [_range(item) for item in objects(one)]:
                yield ranges


def _range(item: Json) -> cidr.Range:
    first, last, gateway = (
        Cidr.host(text) if (text := get(item, key)) else None for key in ("rangeStart", "rangeEnd", "gateway")
    )
    return Cidr.parse(get(item, "subnet")), first, last, gateway


def _name(one: cidr.Range) -> str:
    subnet, first, last, _ = one
    return str(subnet) + (f"[{first.ip if first else ''}-{last.ip if last else ''}]" if first or last else "")
