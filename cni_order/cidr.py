"""CIDR matching and set arithmetic.

netaddr takes as long to import as the rest of a call takes to run, so import this module where it is used.
"""

from __future__ import annotations

from collections.abc import Iterable

from netaddr import IPAddress, IPNetwork, IPRange, IPSet

from .spec.addresses import Cidr

_NOT_INTERNET = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8"),
    *("169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/3"),
)
# One of host-local's: a subnet, and its first address, last address and gateway where they are given.
Range = tuple[Cidr, Cidr | None, Cidr | None, Cidr | None]


def contains(subnet: Cidr, address: Cidr) -> bool:
    return IPAddress(address.ip) in IPNetwork(str(subnet))


def overlap(one: Cidr, other: Cidr) -> bool:
    return bool(IPSet([str(one)]) & IPSet([str(other)]))


def pools_overlap(*pools: tuple[Cidr, Cidr | None, Cidr | None]) -> bool:
    """Whether two subnets, each cut down to a first and a last address where given, share an address."""
    sets = []
    for subnet, first, last in pools:
        whole = IPNetwork(str(subnet))
        ends = [IPAddress(end.ip) if end and contains(subnet, end) else whole[i] for i, end in ((0, first), (-1, last))]
        sets.append(IPSet(IPRange(min(ends), max(ends))))
    return bool(sets[0] & sets[1])


def pool_use(ranges: Iterable[Range], leased: Iterable[Cidr]) -> tuple[int, int]:
    """How many addresses host-local can lease from these ranges, and how many of those are free."""
    pool = IPSet()
    for subnet, *given in ranges:
        whole = IPNetwork(str(subnet))
        if whole.size >= 4:  # It refuses a smaller one.
            defaults = (whole[1], whole[-2 if subnet.version == 4 else -1], whole[1])
            first, last, gateway = (
                IPAddress(one.ip) if one and contains(subnet, one) else default
                for one, default in zip(given, defaults, strict=True)
            )
            elsewhere = given[2] and not contains(subnet, given[2])
            pool |= IPSet(IPRange(*sorted((first, last)))) - IPSet([] if elsewhere else [gateway])
    return pool.size, pool.size - sum(IPAddress(address.ip) in pool for address in leased)


def network(cidr: Cidr) -> Cidr:
    """The same prefix with its host bits cleared."""
    return Cidr.parse(str(IPNetwork(str(cidr)).cidr))


def first_host(subnet: Cidr) -> Cidr:
    whole = IPNetwork(str(subnet))
    return Cidr.host(str(whole[min(1, whole.size - 1)]))


def covers_internet(cidrs: Iterable[Cidr]) -> bool:
    """Whether these routes together leave a default route, of either family, nothing public to carry."""
    routed = IPSet(str(cidr) for cidr in cidrs)
    internets = (IPSet(["0.0.0.0/0"]) - IPSet(_NOT_INTERNET), IPSet(["2000::/3"]))
    return any(internet.issubset(routed) for internet in internets)


def is_routable_unicast(address: Cidr) -> bool:
    ip = IPAddress(address.ip)
    unusable = ("0.0.0.0/8", "240.0.0.0/4", "::/96", "::ffff:0:0/96", "fe80::/10")
    return not (ip.is_multicast() or ip.is_loopback() or ip in IPSet(unusable))
