"""The refusal of a link whose name or address is taken in the container, with keys that would work there."""

from __future__ import annotations

from collections.abc import Collection
from itertools import count

from ..config.hostlink import HostLink
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..spec.addresses import Cidr
from ..spec.errors import INVALID_CONFIG, CniError


def is_routed(netns: Netns, address: Cidr) -> bool:
    """Whether the container has a route to just this address, as it has to another link's, or to Calico's gateway."""
    _, is_exact = Rtnetlink(netns).route_to(address) or (0, False)
    return is_exact


def taken_error(
    netns: Netns, wanted: HostLink, ifnames: Collection[str] = (), addresses: Collection[Cidr] = ()
) -> CniError:
    """The error for a link whose `ifname` or `addresses` the container has already. It gives all the keys to change.

    `ifnames` and `addresses` count as taken too, beside those that the kernel shows.
    """

    def is_name_free(name: str) -> bool:
        return name not in ifnames and not netns.index(name)

    def is_address_free(address: Cidr) -> bool:
        return address not in addresses and not is_routed(netns, address)

    causes = {}
    keys = []
    if not is_name_free(wanted.ifname):
        causes["ifname"] = f"has {wanted.ifname}"
        free_name = next(filter(is_name_free, (f"host{number}" for number in count())))
        keys.append(f'"ifname": "{free_name}"')
    if taken := [address.ip for address in wanted.fixed if not is_address_free(address)]:
        causes["addresses"] = f"routes {' and '.join(taken)}"
        free = [next(filter(is_address_free, _from_here_on(address)), address) for address in wanted.fixed]
        keys.append('"addresses": [' + ", ".join(f'"{address.ip}"' for address in free) + "]")
    path = "hostLink" if len(causes) != 1 else f"hostLink.{next(iter(causes))}"
    fault = f"the container already {' and '.join(causes.values())}"
    remedy = f"in this network's hostLink, set {', '.join(keys)}"
    return CniError(INVALID_CONFIG, f"{path}: {fault}; {remedy}").because("interface-taken")


def _from_here_on(address: Cidr) -> list[Cidr]:
    """The address, and then the others that differ from it only in the last byte, starting with the next."""
    last = address.packed[-1]
    last_bytes = (last, *range(last + 1, 255), *range(1, last))
    return [Cidr.from_packed(address.packed[:-1] + bytes([byte])) for byte in last_bytes]
