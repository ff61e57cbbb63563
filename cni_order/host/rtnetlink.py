"""Reading and deleting one namespace's links, addresses, routes and routing rules, without pyroute2.

A DEL can't afford to load it, and `repair` can't afford its decoding of thousands of messages.
"""

from __future__ import annotations

import _socket
import errno
import struct
from contextlib import suppress

from ..spec.addresses import Cidr
from ..spec.routes import Route, RoutingRule
from ..spec.value import replace, value
from .netns import Netns
from .nlattr import attribute, attributes, number, text
from .nlsocket import DUMP, HEADER, ROUTE, NetlinkSocket

PROTOCOL_KERNEL, PROTOCOL_STATIC = 2, 4
FIND_SOURCE = 0x10000
IFF_UP, NUD_PERMANENT = 0x1, 0x80
_GETLINK, _GETADDR, _DELROUTE, _GETROUTE, _GETNEIGH, _DELRULE, _GETRULE = 18, 22, 25, 26, 30, 33, 34
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINKINFO, IFLA_ALIAS, IFLA_GROUP, _IFLA_MASK = 1, 3, 4, 18, 20, 27, 29
IFLA_LINK, IFLA_NETNS, _GETNSID, _NETNSA_ID, _NETNSA_FD, _AF_BRIDGE, _NTF_SELF = 5, 37, 90, 1, 3, 7, 0x2
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC, _RTA_TABLE = 1, 4, 5, 7, 15
_FRA_SRC, _FRA_IIFNAME, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK = 2, 3, 6, 10, 15, 16
_FRA_PROTOCOL, _BY_KERNEL = 21, bytes([PROTOCOL_KERNEL])
_IFLA_MASTER = 10
_NO_STATISTICS = attribute(_IFLA_MASK, 1 << 3)
_FIB_MATCH = 0x2000
_SOL_NETLINK, _STRICT_CHECK = 270, 12
LINK = struct.Struct("=4xiII")  # Index, flags, and which of those to change.
_ADDRESS = struct.Struct("=B3xi")  # Family and index.
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # Family, index and state.
_ROUTE = struct.Struct("=BBB2xB2xI")  # Family, destination and source lengths, protocol and flags. A rule's is alike.
_FAMILIES = {4: _socket.AF_INET, 6: _socket.AF_INET6}


@value
class Link:
    """A link, as the kernel describes it."""

    index: int
    name: str
    kind: str
    mac: str
    mtu: int
    alias: str
    up: bool
    group: int
    master: int  # The index of the bridge that it is a port of, or zero.
    leads_to: tuple[int, int] | None = None  # If its peer or master is in another netns: that one's ID, and its index.


class _FilteringSocket(NetlinkSocket):
    def __init__(self, netns: Netns) -> None:
        super().__init__(ROUTE, netns)
        with suppress(OSError):  # Before Linux 4.20 a dump of one routing table holds them all.
            self._socket.setsockopt(_SOL_NETLINK, _STRICT_CHECK, 1)


class Rtnetlink:
    def __init__(self, netns: Netns) -> None:
        self.netns = netns
        self.socket = _FilteringSocket(netns)

    def link(self, name: str) -> Link | None:
        try:
            return _link(self.socket.request(_GETLINK, 0, bytes(16) + attribute(IFLA_IFNAME, name))[0])
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None

    def links(self, prefix: str, group: int | None = None) -> list[Link]:
        signs = prefix.encode(), b"" if group is None else attribute(IFLA_GROUP, group)  # Decoding is what costs.
        messages = self.socket.request(_GETLINK, DUMP, bytes(16) + _NO_STATISTICS)
        links = (_link(data) for data in messages if signs[0] in data and signs[1] in data)
        return [link for link in links if link.name.startswith(prefix) and group in (None, link.group)]

    def addresses(self, but: tuple[Cidr, ...] = ()) -> list[tuple[int, Cidr]]:
        """Each with its link's index."""
        found, unwanted = [], {one.packed for one in but}
        for data in self.socket.request(_GETADDR, DUMP, bytes(_ADDRESS.size)):
            family, index = _ADDRESS.unpack_from(data, HEADER.size)
            fields = attributes(data, HEADER.size + _ADDRESS.size)
            if family in _FAMILIES.values() and (packed := fields.get(2) or fields[1]) not in unwanted:
                found.append((index, _host(packed)))
        return found

    def neighbours(self) -> set[tuple[int, Cidr, str]]:
        """The permanent ones: link index, address and MAC."""
        found = set()
        for data in self.socket.request(_GETNEIGH, DUMP, bytes(_NEIGHBOUR.size)):
            family, index, state = _NEIGHBOUR.unpack_from(data, HEADER.size)
            if state & NUD_PERMANENT and family in _FAMILIES.values():
                fields = attributes(data, HEADER.size + _NEIGHBOUR.size)
                found.add((index, _host(fields[1]), fields.get(2, b"").hex(":")))
        return found

    def extra_macs(self) -> list[tuple[int, str]]:
        """The unicast MACs that links listen for besides their own, as a master does for each macvlan that is up."""
        found = []
        for data in self.socket.request(_GETNEIGH, DUMP, _NEIGHBOUR.pack(_AF_BRIDGE, 0, 0)):
            _, index, state = _NEIGHBOUR.unpack_from(data, HEADER.size)
            mac = attributes(data, HEADER.size + _NEIGHBOUR.size).get(2)
            if mac and not mac[0] & 1 and state & NUD_PERMANENT and data[HEADER.size + 10] & _NTF_SELF:
                found.append((index, mac.hex(":")))
        return found

    def id_of(self, other: Netns) -> int:
        """The number by which this namespace knows another."""
        reply = self.socket.request(_GETNSID, 0, bytes(4) + attribute(_NETNSA_FD, other.fd))[0]
        return number(attributes(reply, HEADER.size + 4)[_NETNSA_ID])

    def routes(self, version: int, table: int) -> dict[int, dict[Route, int]]:
        """One table's routes by link index, each with its protocol."""
        found: dict[int, dict[Route, int]] = {}
        try:
            replies = self.socket.request(_GETROUTE, DUMP, _route_head(version) + attribute(_RTA_TABLE, table))
        except FileNotFoundError:  # The table has never had a route.
            return found
        for data in replies:
            family, length, _, protocol, _ = _ROUTE.unpack_from(data, HEADER.size)
            fields = attributes(data, HEADER.size + _ROUTE.size)
            if (family, number(fields.get(_RTA_TABLE))) == (_FAMILIES[version], table):
                destination = Cidr(fields.get(_RTA_DST) or bytes(4 if version == 4 else 16), length)
                source, gateway = (_host(fields[k]) if k in fields else None for k in (_RTA_PREFSRC, _RTA_GATEWAY))
                route = Route(destination, source, gateway, table)
                found.setdefault(number(fields.get(_RTA_OIF)), {})[route] = protocol
        return found

    def route_to(self, address: Cidr) -> tuple[int, bool] | None:
        """The index of the link by which this namespace would reach the address, and whether by a route to it alone."""
        query = _route_head(address.version, address.alone.prefix, _FIB_MATCH) + attribute(_RTA_DST, address.packed)
        try:
            reply = self.socket.request(_GETROUTE, 0, query)[0]
            exact = _ROUTE.unpack_from(reply, HEADER.size)[1] == address.alone.prefix
            if _RTA_OIF not in attributes(reply, HEADER.size + _ROUTE.size):  # It has several ways, so ask for one.
                query = _route_head(address.version, address.alone.prefix) + attribute(_RTA_DST, address.packed)
                reply = self.socket.request(_GETROUTE, 0, query)[0]
        except OSError:  # No route, or one that rejects.
            return None
        return number(attributes(reply, HEADER.size + _ROUTE.size).get(_RTA_OIF)), exact

    def delete_route(self, index: int, route: Route) -> None:
        head = bytearray(_route_head(route.destination.version, route.destination.prefix))
        head[6] = 255  # Of any scope.
        fields = ((_RTA_DST, route.destination.packed), (_RTA_OIF, index), (_RTA_TABLE, route.table))
        with suppress(ProcessLookupError):  # That is ESRCH: it has gone already.
            self.socket.request(_DELROUTE, 0, bytes(head) + b"".join(attribute(*field) for field in fields))

    def routing_rules(self) -> list[tuple[RoutingRule, bytes]]:
        """Each with the description that deletes it."""
        found, versions = [], {family: version for version, family in _FAMILIES.items()}
        for data in self.socket.request(_GETRULE, DUMP, bytes(_ROUTE.size)):
            family, _, length, _, flags = _ROUTE.unpack_from(data, HEADER.size)
            if family in versions:
                fields = attributes(data, HEADER.size + _ROUTE.size)
                priority, table, mark, mask = (
                    number(fields.get(kind)) for kind in (_FRA_PRIORITY, _FRA_TABLE, _FRA_FWMARK, _FRA_FWMASK)
                )
                source = Cidr(fields[_FRA_SRC], length) if length else None
                local, finds_source = text(fields.get(_FRA_IIFNAME)) == "lo", bool(flags & FIND_SOURCE)
                rule = RoutingRule(versions[family], priority, table, source, local, (mark, mask), finds_source)
                if fields.get(_FRA_PROTOCOL, _BY_KERNEL) != _BY_KERNEL:  # Before Linux 4.17 a rule has no protocol.
                    rule = replace(rule, by_kernel=False)
                found.append((rule, data[HEADER.size :]))
        return found

    def delete_routing_rule(self, description: bytes) -> None:
        with suppress(FileNotFoundError):
            self.socket.request(_DELRULE, 0, description)


def _host(packed: bytes) -> Cidr:
    return Cidr(packed, len(packed) * 8)


def _route_head(version: int, length: int = 0, flags: int = 0) -> bytes:
    return _ROUTE.pack(_FAMILIES[version], length, 0, 0, flags)


def _link(data: bytes) -> Link:
    index, flags, _ = LINK.unpack_from(data, HEADER.size)
    fields = attributes(data, HEADER.size + LINK.size)
    return Link(
        index=index,
        name=text(fields[IFLA_IFNAME]),
        kind=text(attributes(fields.get(IFLA_LINKINFO, b"")).get(1)),
        mac=fields.get(IFLA_ADDRESS, b"").hex(":"),
        mtu=number(fields[IFLA_MTU]),
        alias=text(fields.get(IFLA_ALIAS)),
        up=bool(flags & IFF_UP),
        group=number(fields.get(IFLA_GROUP)),
        master=number(fields.get(_IFLA_MASTER)),
        leads_to=(number(fields[IFLA_NETNS]), number(fields.get(IFLA_LINK))) if IFLA_NETNS in fields else None,
    )
