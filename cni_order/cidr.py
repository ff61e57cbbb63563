"""The matching and set arithmetic that a few keys of a config need.

netaddr takes as long to import as the rest of a call takes to run, so import this module where it is used.
"""

from __future__ import annotations

from collections.abc import Iterable

from netaddr import IPAddress, IPNetwork, IPSet

from .spec.addresses import Cidr

_NOT_INTERNET = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "224.0.0.0/3",
)


def contains(subnet: Cidr, address: Cidr) -> bool:
    """Whether an address lies in a subnet. The address's own prefix length is ignored."""
    return IPAddress(address.ip) in IPNetwork(str(subnet))


def covers_internet(cidrs: Iterable[Cidr]) -> bool:
    """Whether these networks together contain every public IPv4 address, or every public IPv6 address."""
    routed = IPSet(str(cidr) for cidr in cidrs)
    internets = (IPSet(["0.0.0.0/0"]) - IPSet(_NOT_INTERNET), IPSet(["2000::/3"]))
    return any(internet.issubset(routed) for internet in internets)
