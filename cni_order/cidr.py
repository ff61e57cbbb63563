"""The set arithmetic that a host link's widest `routes` need.

netaddr takes as long to import as the rest of a call takes to run, so import this module where it is used.
"""

from __future__ import annotations

from collections.abc import Iterable

from netaddr import IPSet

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


def covers_internet(cidrs: Iterable[Cidr]) -> bool:
    """Whether these networks together contain every public IPv4 address, or every public IPv6 address."""
    routed = IPSet(str(cidr) for cidr in cidrs)
    internets = (IPSet(["0.0.0.0/0"]) - IPSet(_NOT_INTERNET), IPSet(["2000::/3"]))
    return any(internet.issubset(routed) for internet in internets)
