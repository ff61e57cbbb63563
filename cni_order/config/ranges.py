"""host-local's ranges as numbers: their bounds, the order in which it leases from them, and asking for one. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.value import replace, value
from .chains import Delegate


@value
class LeaseRange:
    """One of host-local's ranges, with its defaults filled in. `first` and `last` are addresses as integers."""

    subnet: Cidr
    first: int
    last: int
    gateway: Cidr

    def contains(self, address: Cidr) -> bool:
        """Whether the address is within the range's bounds."""
        return address.version == self.subnet.version and self.first <= to_number(address) <= self.last


def read_range(item: Json) -> LeaseRange:
    """Read one range of host-local's config. Raises ValueError if its subnet or one of its addresses is invalid."""
    whole = _whole_subnet(str(get(item, "subnet")))
    subnet, first, last, gateway = whole.subnet, whole.first, whole.last, whole.gateway
    if given := get(item, "gateway"):
        gateway = Cidr.host(given)
    if given := get(item, "rangeStart"):
        first = to_number(Cidr.host(given))
    if given := get(item, "rangeEnd"):
        last = to_number(Cidr.host(given))
    return LeaseRange(subnet, first, last, gateway)


@lru_cache(16)  # Reservations may cut one subnet into a thousand ranges.
def _whole_subnet(text: str) -> LeaseRange:
    """The range that host-local makes of a subnet alone. Raises ValueError if the text is no CIDR."""
    subnet = Cidr.parse(text).network
    first, last = usable_bounds(subnet)
    return LeaseRange(subnet, first, last, to_address(first, subnet))


def in_leasing_order(ranges: Sequence[LeaseRange], last_given: Cidr | None) -> Iterator[Cidr]:
    """Each address of one range set, in the order in which host-local tries them.

    It begins after the address that it gave last, if that is in the set, and goes round once. It skips the gateways.
    """
    parts = list(ranges)
    for position, part in enumerate(ranges):
        if last_given and part.contains(last_given):
            split = to_number(last_given)
            rest = (*ranges[position + 1 :], *ranges[:position])
            parts = [replace(part, first=split + 1), *rest, replace(part, last=split)]
            break
    for part in parts:
        for number in range(part.first, part.last + 1):
            address = to_address(number, part.subnet)
            if address != part.gateway:
                yield address


def asking_for(delegate: Delegate, ips: Sequence[str]) -> Delegate:
    """The delegate with these addresses added to `args.cni.ips`, which host-local obeys.

    If its `args` are malformed it is left as it is, and its plugin will say what is wrong.
    """
    args = get(delegate.config, "args") or {}
    cni_args = get(args, "cni") or {}
    listed = get(cni_args, "ips") or []
    if not ips or not isinstance(cni_args, dict) or not isinstance(listed, list):
        return delegate
    args = {**without(args, ["cni"]), "cni": {**without(cni_args, ["ips"]), "ips": [*listed, *ips]}}
    return replace(delegate, config={**without(delegate.config, ["args"]), "args": args})


def to_number(address: Cidr) -> int:
    """The address as an integer. netaddr could do this arithmetic, but takes a third of an ADD to load."""
    return int.from_bytes(address.packed, "big")


def to_address(number: int, like: Cidr) -> Cidr:
    """The integer as a host address of the same family as `like`, wrapping round if it is too large."""
    size = len(like.packed)
    return Cidr.from_packed((number % (1 << size * 8)).to_bytes(size, "big"))


def usable_bounds(subnet: Cidr) -> tuple[int, int]:
    """The first and the last address that host-local would give in the subnet, as integers."""
    network = to_number(subnet)
    last = network + (1 << (len(subnet.packed) * 8 - subnet.prefix)) - 1
    if subnet.version == 4:
        last -= 1  # The broadcast address.
    return network + 1, last
