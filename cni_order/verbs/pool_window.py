"""Showing host-local only a part of a pool that reservations have cut into many ranges.

It compares each range with every other before it does anything, which for 1,000 takes a dozen times as long as an ADD.
So it is shown the range of its next choice, and a few after that for the ADDs that run beside this one. Should those
take all of them, this ADD starts again with the whole pool.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice

from ..config.chains import MOST_RANGES, Chain, Delegate, range_sets, with_range_sets
from ..config.ranges import read_range
from ..live import leases
from ..objects.owner import lease_folder
from ..spec.addresses import Cidr
from ..spec.document import Json, get


def with_next_ranges(delegate: Delegate, chain: Chain, requested_ips: Collection[str]) -> Delegate:
    """The delegate with each long range set cut down to the ranges that host-local is about to lease from."""
    from_runtime = get(delegate.config, "runtimeConfig", "ipRanges")  # host-local numbers these sets first.
    numbered = enumerate(range_sets(delegate), len(from_runtime) if isinstance(from_runtime, list) else 0)
    requested = list(map(Cidr.host, requested_ips))
    try:
        sets = [_next_ranges(items, lease_folder(chain), number, requested) for number, items in numbered]
    except ValueError:  # host-local will say what is wrong with them.
        return delegate
    return with_range_sets(delegate, sets)


def _next_ranges(items: list[Json], folder: str, number: int, requested: Collection[Cidr]) -> list[Json]:
    """A few ranges of one set, from that of a requested address on, or else of the next free one. All if it is full."""
    if len(items) <= MOST_RANGES:
        return items
    ranges = list(map(read_range, items))
    for address in (*requested, *islice(leases.next_free(folder, number, ranges), 1)):
        for position, part in enumerate(ranges):
            if part.contains(address):
                return [*items[position:], *items[:position]][:MOST_RANGES]
    return items
