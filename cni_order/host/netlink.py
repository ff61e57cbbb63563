"""Netlink, packed by hand: links, addresses, routes, tracked flows, and questions to nf_tables.

All of it serves ADD, DEL or CHECK, and the commands reuse it where they ask the same. Loading pyroute2 takes longer
than a whole call, and decoding thousands of messages with it longer still. What only a command needs goes through that.
"""

from __future__ import annotations

import _socket
import _thread
import errno
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial

from ..spec.addresses import Cidr, KernelRoute, RoutingRule
from ..spec.errors import IO_FAILURE, CniError
from ..spec.value import value
from .netns import Netns

# Attributes and sockets.

_HEAD = struct.Struct("=HH")
_KIND = 0x3FFF  # The two bits above say how the value is laid out.


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """Text ends with NUL, and a number has 32 bits in this machine's order."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape") + b"\0"
    elif isinstance(value, int):
        value = struct.pack("=I", value)
    return _HEAD.pack(_HEAD.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found = {}
    while offset + _HEAD.size <= len(data):
        length, kind = _HEAD.unpack_from(data, offset)
        found[kind & _KIND] = data[offset + _HEAD.size : offset + length]
        offset += max(_HEAD.size, (length + 3) & ~3)
    return found


def values(data: bytes) -> list[bytes]:
    """Those of a list, whose attributes are all of one kind."""
    found, offset = [], 0
    while offset + _HEAD.size <= len(data):
        length, _ = _HEAD.unpack_from(data, offset)
        found.append(data[offset + _HEAD.size : offset + length])
        offset += max(_HEAD.size, (length + 3) & ~3)
    return found


def text(value: bytes | None) -> str:
    return (value or b"").partition(b"\0")[0].decode(errors="surrogateescape")


def number(value: bytes | None) -> int:
    return int(struct.unpack("=I", value)[0]) if value else 0


ROUTE, NETFILTER = 0, 12
REQUEST, ACK, DUMP, CREATE_OR_REPLACE, CREATE_NEW = 0x1, 0x4, 0x300, 0x500, 0x600
HEADER = struct.Struct("=IHHII")
_ERROR, _DONE = 2, 3
_DUMP_INTERRUPTED = 0x10


class NetlinkSocket:
    def __init__(self, protocol: int, netns: Netns) -> None:
        with netns.entered():
            self._socket = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol)

    def request(self, kind: int, flags: int, payload: bytes, holding: bytes = b"") -> list[bytes]:
        """The replies that have the bytes `holding` in them, headers included. The kernel's refusal is an OSError."""
        flags |= REQUEST | (0 if flags == DUMP else ACK)
        for _ in range(10):  # A dump that overlaps a change may miss entries, and says so.
            self._socket.send(HEADER.pack(HEADER.size + len(payload), kind, flags, 0, 0) + payload)
            replies, consistent = self._receive(holding)
            if consistent:
                break
        return replies

    def _receive(self, holding: bytes) -> tuple[list[bytes], bool]:
        replies: list[bytes] = []
        consistent = True
        while True:
            data, offset = self._socket.recv(1 << 17), 0
            while offset < len(data):
                length, kind, flags, _, _ = HEADER.unpack_from(data, offset)
                consistent &= not flags & _DUMP_INTERRUPTED
                if kind in (_ERROR, _DONE):
                    if number := -struct.unpack_from("=i", data, offset + HEADER.size)[0]:
                        raise OSError(number, os.strerror(number))
                    return replies, consistent
                if holding in (reply := data[offset : offset + length]):
                    replies.append(reply)
                offset += (length + 3) & ~3


# Links, addresses and routes.

PROTOCOL_KERNEL, PROTOCOL_STATIC, PROTOCOL_ROUTER = 2, 4, 9
FIND_SOURCE = 0x10000
IFF_UP, NUD_PERMANENT = 0x1, 0x80
_GETLINK, _GETADDR, _DELROUTE, _GETROUTE, _GETNEIGH, _DELRULE, _GETRULE = 18, 22, 25, 26, 30, 33, 34
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINKINFO, IFLA_ALIAS, IFLA_GROUP, _IFLA_MASK = 1, 3, 4, 18, 20, 27, 29
IFLA_LINK, IFLA_NETNS, _GETNSID, _NETNSA_ID, _NETNSA_FD, _AF_BRIDGE, _NTF_SELF = 5, 37, 90, 1, 3, 7, 0x2
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC, _RTA_TABLE = 1, 4, 5, 7, 15
_FRA_SRC, _FRA_IIFNAME, _FRA_PRIORITY, _FRA_FWMARK, _FRA_TABLE, _FRA_FWMASK = 2, 3, 6, 10, 15, 16
_FRA_PROTOCOL, _BY_KERNEL = 21, bytes([PROTOCOL_KERNEL])
_NEWLINK, _DELLINK, _SETLINK = 16, 17, 19
_IFLA_MASTER, _IFLA_NET_NS_FD, _INFO_KIND, _INFO_DATA, _VETH_PEER = 10, 28, 1, 2, 1
_IFLA_ALT_IFNAME, _LONGEST_ALTERNATIVE_NAME = 53, 127
_THROWAWAY_GROUPS = 0x2300_0000
_NO_STATISTICS = attribute(_IFLA_MASK, 1 << 3)
_FIB_MATCH, _NEWNEIGH, _NTF_USE = 0x2000, 28, 0x1
_NOT_FROM_A_ROUTER = 0x01 | 0x08 | 0x20 | 0x40 | 0x80  # Temporary, a duplicate, deprecated, tentative or permanent.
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
    """A socket on which the kernel heeds a dump's filter, such as one routing table."""

    def __init__(self, netns: Netns) -> None:
        super().__init__(ROUTE, netns)
        self._socket.setsockopt(_SOL_NETLINK, _STRICT_CHECK, 1)


class Rtnetlink:
    def __init__(self, netns: Netns) -> None:
        self.netns = netns
        self.socket = _FilteringSocket(netns)

    def link(self, name: str) -> Link | None:
        """The link that has this name, as its own or as an alternative one."""
        if "\0" in name or len(name.encode(errors="surrogateescape")) > _LONGEST_ALTERNATIVE_NAME:
            return None
        try:
            return _link(self.socket.request(_GETLINK, 0, bytes(16) + attribute(_IFLA_ALT_IFNAME, name))[0])
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return None

    def links(self, prefix: str, group: int | None = None) -> list[Link]:
        in_group = b"" if group is None else attribute(IFLA_GROUP, group)  # Decoding is what costs.
        messages = self.socket.request(_GETLINK, DUMP, bytes(16) + _NO_STATISTICS, prefix.encode())
        links = (_link(data) for data in messages if in_group in data)
        return [link for link in links if link.name.startswith(prefix) and group in (None, link.group)]

    def add_veth(
        self,
        name: str,
        peer: str,
        peer_netns: Netns,
        macs: tuple[str, str],
        mtu: int,
        indexes: tuple[int, int],
        group: int,
    ) -> None:
        """`group` is that of the end that stays here."""

        def end(side: int, name: str) -> bytes:
            fields = (IFLA_IFNAME, name), (IFLA_MTU, mtu), (IFLA_ADDRESS, packed_mac(macs[side]))
            return LINK.pack(indexes[side], 0, 0) + b"".join(attribute(*field) for field in fields)

        far = attribute(_VETH_PEER, end(1, peer) + attribute(_IFLA_NET_NS_FD, peer_netns.fd))
        info = attribute(IFLA_LINKINFO, attribute(_INFO_KIND, "veth") + attribute(_INFO_DATA, far))
        self.socket.request(_NEWLINK, CREATE_NEW, end(0, name) + attribute(IFLA_GROUP, group) + info)

    def set_up(self, name: str) -> None:
        self.socket.request(_NEWLINK, 0, LINK.pack(0, IFF_UP, IFF_UP) + attribute(IFLA_IFNAME, name))

    def set_down(self, name: str) -> None:
        self.socket.request(_NEWLINK, 0, LINK.pack(0, 0, IFF_UP) + attribute(IFLA_IFNAME, name))

    def set_link(self, index: int, kind: int, setting: bytes | str | int) -> None:
        self.socket.request(_NEWLINK, 0, LINK.pack(index, 0, 0) + attribute(kind, setting))

    def move_link(self, index: int, netns: Netns, name: str) -> None:
        """Move a link to another netns, where it is down, and has this name and no alias."""
        settings = attribute(_IFLA_NET_NS_FD, netns.fd) + attribute(IFLA_IFNAME, name) + attribute(IFLA_ALIAS, b"")
        self.socket.request(_NEWLINK, 0, LINK.pack(index, 0, 0) + settings)

    def addresses(self, but: tuple[Cidr, ...] = ()) -> list[tuple[int, Cidr]]:
        """Each with its link's index."""
        found, unwanted = [], {one.packed for one in but}
        for data in self.socket.request(_GETADDR, DUMP, bytes(_ADDRESS.size)):
            family, index = _ADDRESS.unpack_from(data, HEADER.size)
            fields = attributes(data, HEADER.size + _ADDRESS.size)
            if family in _FAMILIES.values() and (packed := fields.get(2) or fields[1]) not in unwanted:
                found.append((index, _host(packed)))
        return found

    def autoconfigured(self, index: int) -> list[Cidr]:
        """A link's lasting IPv6 addresses from a router's advertisement that are ready for use, with their prefixes."""
        found = []
        for data in self.socket.request(_GETADDR, DUMP, _ADDRESS.pack(_socket.AF_INET6, 0)):
            _, prefix, flags, scope, at = struct.unpack_from("=BBBBi", data, HEADER.size)
            if at == index and not scope and not flags & _NOT_FROM_A_ROUTER:
                found.append(Cidr(attributes(data, HEADER.size + _ADDRESS.size)[1], prefix))
        return found

    def solicit(self, index: int, address: Cidr) -> None:
        """Have the kernel ask a link for an address. For the link's own, that is a gratuitous ARP."""
        head = struct.pack("=B3xiHBx", address.family, index, 0, _NTF_USE)
        self.socket.request(_NEWNEIGH, CREATE_OR_REPLACE, head + attribute(1, address.packed))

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

    def routes(self, version: int, table: int) -> dict[int, dict[KernelRoute, int]]:
        """One table's routes by link index, each with its protocol."""
        found: dict[int, dict[KernelRoute, int]] = {}
        try:
            replies = self.socket.request(_GETROUTE, DUMP, _route_head(version) + attribute(_RTA_TABLE, table))
        except FileNotFoundError:  # The table has never had a route.
            return found
        for data in replies:
            family, length, _, protocol, _ = _ROUTE.unpack_from(data, HEADER.size)
            fields = attributes(data, HEADER.size + _ROUTE.size)
            if family == _FAMILIES[version]:  # A kernel without IPv6 answers with the other families' routes.
                destination = Cidr(fields.get(_RTA_DST) or bytes(4 if version == 4 else 16), length)
                source, gateway = (_host(fields[k]) if k in fields else None for k in (_RTA_PREFSRC, _RTA_GATEWAY))
                route = KernelRoute(destination, source, gateway, table)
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

    def delete_route(self, index: int, route: KernelRoute) -> None:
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
                by_kernel = fields[_FRA_PROTOCOL] == _BY_KERNEL
                rule = RoutingRule(
                    versions[family], priority, table, source, local, (mark, mask), finds_source, by_kernel
                )
                found.append((rule, data[HEADER.size :]))
        return found

    def delete_routing_rule(self, description: bytes) -> None:
        with suppress(FileNotFoundError):
            self.socket.request(_DELRULE, 0, description)


def packed_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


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


def delete_links(netns: Netns, indexes: Sequence[int]) -> None:
    """A missing link is no error.

    Once links are gone, the kernel keeps the caller for tens of milliseconds while it frees their memory. So they
    go as one group, and it is a thread that is kept.
    """
    socket = NetlinkSocket(ROUTE, netns)
    if not (there := [index for index in indexes if netns.name(index)]):
        return
    message = LINK.pack(there[0], 0, 0)
    if len(there) > 1:
        group = attribute(IFLA_GROUP, _THROWAWAY_GROUPS | int.from_bytes(os.urandom(3), "big"))
        for index in there:
            _send(socket, _SETLINK, LINK.pack(index, 0, 0) + group)
        message = LINK.pack(0, 0, 0) + group
    ended: list[OSError | None] = []
    _thread.start_new_thread(_delete, (NetlinkSocket(ROUTE, netns), message, ended))
    while not ended and any(map(netns.name, there)):
        time.sleep(0.0003)
    if ended and ended[0]:
        raise ended[0]
    # This waits for the kernel's lock on links, which the deletion holds until their routes are gone too.
    _send(socket, _SETLINK, LINK.pack(there[0], 0, 0))


def _delete(socket: NetlinkSocket, message: bytes, ended: list[OSError | None]) -> None:
    try:
        _send(socket, _DELLINK, message)
    except OSError as error:
        ended.append(error)
    else:
        ended.append(None)


def _send(socket: NetlinkSocket, kind: int, message: bytes) -> None:
    try:
        socket.request(kind, 0, message)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


# Tracked flows. One keeps its translation, or its lack of one, for as long as its client keeps sending.

_GET_FLOWS, _DELETE_FLOW = 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _STATUS_MASK = 1, 2, 3, 26
_SEEN_REPLY, _DST_NAT = 0x2, 0x20
_PROTOCOLS = {b"\x06": "tcp", b"\x11": "udp"}
# Linux heeds this from 5.15 on.
_UNANSWERED = attribute(_STATUS, bytes(4)) + attribute(_STATUS_MASK, _SEEN_REPLY.to_bytes(4, "big"))
_TRANSLATED = attribute(_STATUS, _DST_NAT.to_bytes(4, "big")) + attribute(_STATUS_MASK, _DST_NAT.to_bytes(4, "big"))
# A dump's filter has flags that say which fields of each direction to compare.
_FILTER, _NESTED, _BY_SOURCE, _BY_PROTOCOL, _BY_PORT = 25, 0x8000, 0x1, 0x8, 0x20
_NOT_IN_KERNEL = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


@value
class Flow:
    """`server` is who answers: `dialled`, unless that was translated."""

    protocol: str
    client: Cidr
    client_port: int
    dialled: tuple[Cidr, int]
    server: tuple[Cidr, int]
    status: int

    @property
    def answered(self) -> bool:
        return bool(self.status & _SEEN_REPLY)


def forget_mapped_udp(host: Netns, ips: Collection[str]) -> None:
    """The UDP flows that a port mapping sent to one of the addresses."""

    def is_mapped(flow: Flow) -> bool:
        return flow.protocol == "udp" and bool(flow.status & _DST_NAT) and flow.server[0].ip in ips

    for version in {address.version for address in map(Cidr.host, ips)}:
        packed = [address.packed for address in map(Cidr.host, ips) if address.version == version]
        # The kernel's comparison of IPv6 addresses has been the wrong way round.
        query = _udp_query(version, server=packed[0] if version == 4 and len(packed) == 1 else None) + _TRANSLATED
        forget_flows(host, is_mapped, partial(_holds_any, packed), query)


def forget_udp_to(host: Netns, ports: Collection[int], versions: Iterable[int]) -> None:
    """The UDP flows to one of the ports, at any address."""
    dialled = {_dialled_port(port) for port in ports}
    for version in versions:
        forget_flows(
            host,
            lambda flow: flow.protocol == "udp" and flow.dialled[1] in ports,
            lambda data: data[(start := data.find(_dialled_port(0)[:4])) : start + 8] in dialled,
            _udp_query(version, port=min(ports) if len(ports) == 1 else None),
        )


def _holds_any(words: Iterable[bytes], data: bytes) -> bool:
    return any(word in data for word in words)


def _dialled_port(port: int) -> bytes:
    return attribute(3, port.to_bytes(2, "big"))


def _udp_query(version: int, *, port: int | None = None, server: bytes | None = None) -> bytes:
    """It has the kernel pass over other flows. A busy host tracks hundreds of thousands."""
    protocol = attribute(2 | _NESTED, attribute(1, b"\x11") + (_dialled_port(port) if port else b""))
    query, flags = attribute(_ORIGINAL | _NESTED, protocol), attribute(1, _BY_PROTOCOL | (_BY_PORT if port else 0))
    if server:
        query += attribute(_REPLY | _NESTED, attribute(1 | _NESTED, attribute(1, server)))
        flags += attribute(2, _BY_SOURCE)
    return struct.pack("=B3x", _FAMILIES[version]) + query + attribute(_FILTER | _NESTED, flags)


def forget_unanswered(host: Netns, ips: Collection[str], ports: Collection[int]) -> None:
    """The flows from one of the addresses, or to one of the ports, that have had no reply and so lose nothing."""
    forget_flows(host, lambda flow: flow.client.ip in ips or flow.dialled[1] in ports, is_unanswered)


def is_unanswered(entry: bytes) -> bool:
    return not attributes(entry, HEADER.size + 4)[_STATUS][-1] & _SEEN_REPLY


def forget_flows(
    host: Netns, is_stale: Callable[[Flow], bool], may_be: Callable[[bytes], bool] = bool, query: bytes = bytes(4)
) -> None:
    """Decoding is what costs, so `may_be` passes over an entry by its bytes."""
    try:
        socket = NetlinkSocket(NETFILTER, host)
        entries = socket.request(_GET_FLOWS, DUMP, query + (_UNANSWERED if may_be is is_unanswered else b""))
    except OSError as error:
        if error.errno not in _NOT_IN_KERNEL:
            raise
        if query[4:]:  # Some kernels up to Linux 5.15 refuse a filter on the reply.
            forget_flows(host, is_stale, may_be, query[:4])
        return
    for data in entries:
        if may_be(data) and is_stale(_flow(data)):
            # An entry's own description, with its ID, deletes it, unless it has just expired.
            with suppress(FileNotFoundError):
                socket.request(_DELETE_FLOW, 0, data[HEADER.size :])


def _flow(data: bytes) -> Flow:
    entry, directions = attributes(data, HEADER.size + 4), []
    for direction in (attributes(entry[_ORIGINAL]), attributes(entry[_REPLY])):
        addresses = [Cidr(packed, len(packed) * 8) for _, packed in sorted(attributes(direction[1]).items())]
        protocol = attributes(direction[2])
        ports = [int.from_bytes(protocol.get(kind, b""), "big") for kind in (2, 3)]
        directions.append(list(zip(addresses, ports, strict=True)))
    (client, dialled), (server, _) = directions
    return Flow(_PROTOCOLS.get(protocol[1], ""), *client, dialled, server, int.from_bytes(entry[_STATUS], "big"))


# Questions to nf_tables.

_NFT_FAMILIES = {"inet": 1, "ip": 2, "bridge": 7, "ip6": 10}
_GETTABLE, _GETCHAIN, _GET_NFT_RULE, _GETSET, _GETELEMENT = 0xA01, 0xA04, 0xA07, 0xA0A, 0xA0D
_TABLE_NAME, _TABLE_FLAGS, _CHAIN_NAME, _RULE_CHAIN, _RULE_NOTES, _SET_NAME = 1, 2, 3, 2, 7, 2
_ELEMENTS, _KEY, _DATA, _FLAGS, _VERDICT, _CHAIN = 3, 1, 2, 3, 2, 2
_DORMANT = 1
_ABSENT = (errno.ENOENT, errno.ERANGE, errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


def nft_exists(host: Netns, family: str, table: str, chain: str | None = None) -> bool:
    """Ask the kernel directly, which takes the same few microseconds whatever the ruleset's size.

    iptables-nft 1.8.9 can't be asked: it calls a missing chain "incompatible", just like one that it can't read.
    """
    if chain:
        return bool(_ask_nft(host, _GETCHAIN, 0, family, table, attribute(_CHAIN_NAME, chain[:256])))
    return bool(_ask_nft(host, _GETTABLE, 0, family, table))


def nft_is_dormant(host: Netns, family: str, table: str) -> bool:
    return any(found[_TABLE_FLAGS][-1] & _DORMANT for found in _ask_nft(host, _GETTABLE, 0, family, table))


def nft_chains(host: Netns, family: str, table: str) -> list[str]:
    chains = _ask_nft(host, _GETCHAIN, DUMP, family, table) if nft_exists(host, family, table) else ()
    return [text(found[_CHAIN_NAME]) for found in chains if text(found[_TABLE_NAME]) == table]


def nft_comments(host: Netns, family: str, table: str, chain: str) -> list[str] | None:
    """Those of a chain's rules. None if there is no such chain."""
    rules = _ask_nft(host, _GET_NFT_RULE, DUMP, family, table, attribute(_RULE_CHAIN, chain))
    comments = [text(rule.get(_RULE_NOTES, b"")[2:]) for rule in rules if text(rule[_RULE_CHAIN]) == chain]
    return comments if comments or nft_exists(host, family, table, chain) else None


def nft_undecoded_rules(host: Netns, family: str, table: str, chain: str = "", holding: bytes = b"") -> list[bytes]:
    """Their comments and packed addresses are in there, in whichever way iptables-nft stored them."""
    where = attribute(_RULE_CHAIN, chain) if chain else b""
    return _nft_replies(host, _GET_NFT_RULE, DUMP, family, table, where, holding)


def nft_elements(host: Netns, family: str, table: str, name: str) -> list[tuple[bytes, bool, str]]:
    """Those of a set or map: each key, whether it is the first past a range, and the chain that it leads to."""
    found = []
    for reply in _ask_nft(host, _GETELEMENT, DUMP, family, table, attribute(_SET_NAME, name)):
        for fields in map(attributes, values(reply.get(_ELEMENTS, b""))):
            verdict = attributes(attributes(fields.get(_DATA, b"")).get(_VERDICT, b""))
            past_range = bool(fields.get(_FLAGS, b"\0")[-1] & 1)
            found.append((attributes(fields.get(_KEY, b"")).get(1, b""), past_range, text(verdict.get(_CHAIN))))
    return found


def nft_sets(host: Netns, family: str, table: str) -> set[str]:
    return {text(found[_SET_NAME]) for found in _ask_nft(host, _GETSET, DUMP, family, table)}


def _ask_nft(host: Netns, verb: int, flags: int, family: str, table: str, more: bytes = b"") -> list[dict[int, bytes]]:
    return [attributes(data, HEADER.size + 4) for data in _nft_replies(host, verb, flags, family, table, more)]


def _nft_replies(
    host: Netns, verb: int, flags: int, family: str, table: str, more: bytes, holding: bytes = b""
) -> list[bytes]:
    payload = struct.pack("=B3x", _NFT_FAMILIES[family]) + attribute(_TABLE_NAME, table) + more
    try:
        return NetlinkSocket(NETFILTER, host).request(verb, flags, payload, holding)
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise CniError(IO_FAILURE, f"can't read the nftables ruleset: {error.strerror}") from None
