"""Links, addresses, routes and neighbours of one namespace."""

from __future__ import annotations

import struct
import sys
from typing import Any

from ..spec.addresses import Cidr
from ..spec.value import value
from .netns import Netns
from .nlsocket import CREATE_NEW, DUMP, ROUTE, NetlinkSocket
from .pyroute import decode, encode, ifaddrmsg, ifinfmsg, ndmsg, rtmsg

_NEWLINK, _GETLINK, _NEWADDR, _GETADDR, _NEWROUTE, _GETROUTE, _NEWNEIGH, _GETNEIGH = (16, 18, 20, 22, 24, 26, 28, 30)
_IFF_UP = 0x1
_IFA_ADDRESS, _IFA_F_NODAD, _IFA_F_NOPREFIXROUTE = 1, 0x2, 0x200
_NUD_PERMANENT = 0x80
_MAIN_TABLE, _RTPROT_STATIC, _RTN_UNICAST, _SCOPE_LINK = 254, 4, 1, 253
_RTM_F_FIB_MATCH = 0x2000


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


class Netlink:
    def __init__(self, netns: Netns) -> None:
        self.netns = netns
        self._socket = NetlinkSocket(ROUTE, netns)

    def add_veth(
        self, name: str, peer: str, peer_netns: Netns, macs: tuple[str, str] | None = None, mtu: int | None = None
    ) -> None:
        ours, theirs = macs or (None, None)
        far = {"IFLA_IFNAME": peer, "IFLA_ADDRESS": theirs, "IFLA_MTU": mtu, "IFLA_NET_NS_FD": peer_netns.fd}
        data = {"attrs": [["VETH_INFO_PEER", {"attrs": [[k, v] for k, v in far.items() if v is not None]}]]}
        info = {"attrs": [["IFLA_INFO_KIND", "veth"], ["IFLA_INFO_DATA", data]]}
        attrs: dict[str, object] = {"IFLA_IFNAME": name, "IFLA_ADDRESS": ours, "IFLA_MTU": mtu, "IFLA_LINKINFO": info}
        self._socket.request(_NEWLINK, CREATE_NEW, encode(ifinfmsg, attrs))

    def set_up(self, name: str, alias: str | None = None) -> None:
        attrs: dict[str, object] = {"IFLA_IFNAME": name, "IFLA_IFALIAS": alias}
        self._socket.request(_NEWLINK, 0, encode(ifinfmsg, attrs, flags=_IFF_UP, change=_IFF_UP))

    def add_address(self, index: int, address: Cidr) -> None:
        """Usable at once, and with no route of its own."""
        flags = _IFA_F_NOPREFIXROUTE | (_IFA_F_NODAD if address.version == 6 else 0)
        attrs: dict[str, object] = {"IFA_LOCAL": address.ip, "IFA_ADDRESS": address.ip, "IFA_FLAGS": flags}
        message = encode(ifaddrmsg, attrs, family=address.family, prefixlen=address.prefix, index=index)
        self._socket.request(_NEWADDR, CREATE_NEW, message)

    def add_route(self, index: int, destination: Cidr, source: Cidr, gateway: Cidr | None) -> None:
        message = encode(
            rtmsg,
            {
                "RTA_DST": destination.ip,
                "RTA_OIF": index,
                "RTA_PREFSRC": source.ip,
                "RTA_GATEWAY": gateway and gateway.ip,
            },
            family=destination.family,
            dst_len=destination.prefix,
            table=_MAIN_TABLE,
            proto=_RTPROT_STATIC,
            type=_RTN_UNICAST,
            scope=0 if gateway or destination.version == 6 else _SCOPE_LINK,
        )
        self._socket.request(_NEWROUTE, CREATE_NEW, message)

    def add_neighbour(self, index: int, address: Cidr, mac: str) -> None:
        attrs: dict[str, object] = {"NDA_DST": address.ip, "NDA_LLADDR": mac}
        message = encode(ndmsg, attrs, family=address.family, ifindex=index, state=_NUD_PERMANENT)
        self._socket.request(_NEWNEIGH, CREATE_NEW, message)

    def link(self, name: str) -> Link | None:
        if (index := self.netns.index(name)) is None:
            return None
        link = decode(ifinfmsg, self._socket.request(_GETLINK, 0, encode(ifinfmsg, {}, index=index))[0])
        return Link(
            index=index,
            name=name,
            kind=link.get(("linkinfo", "kind")) or "",
            mac=link.get_attr("IFLA_ADDRESS") or "",
            mtu=link.get_attr("IFLA_MTU"),
            alias=link.get_attr("IFLA_IFALIAS") or "",
            up=bool(link["flags"] & _IFF_UP),
        )

    def addresses(self, family: int, *, index: int | None = None, but: Cidr | None = None) -> list[Cidr]:
        """Those of one link, or of all. Copies of `but`, one for each host link, are skipped undecoded."""
        skip = struct.pack("=HH", 4 + len(but.packed), _IFA_ADDRESS) + but.packed if but else None
        found = self._dump(_GETADDR, ifaddrmsg, family, index, skip)
        return [
            Cidr.host(item.get_attr("IFA_LOCAL") or item.get_attr("IFA_ADDRESS"))
            for item in found
            if index in (None, item["index"])
        ]

    def routes(self, family: int, index: int) -> set[tuple[Cidr, str | None, str | None]]:
        """A link's routes in the main table, each as destination, source and gateway."""
        return {
            (Cidr.parse(f"{dst}/{item['dst_len']}"), item.get_attr("RTA_PREFSRC"), item.get_attr("RTA_GATEWAY"))
            for item in self._dump(_GETROUTE, rtmsg, family, index)
            if (dst := item.get_attr("RTA_DST")) and (item.get_attr("RTA_OIF"), item["table"]) == (index, _MAIN_TABLE)
        }

    def neighbours(self, family: int, index: int) -> dict[str, str]:
        """A link's permanent neighbours, as MAC by address."""
        return {
            item.get_attr("NDA_DST"): item.get_attr("NDA_LLADDR")
            for item in self._dump(_GETNEIGH, ndmsg, family, index)
            if item["ifindex"] == index and item["state"] & _NUD_PERMANENT
        }

    def host_route(self, address: Cidr) -> int | None:
        """The index of the link that has a route to this very address, if one has."""
        query = encode(
            rtmsg, {"RTA_DST": address.ip}, family=address.family, dst_len=address.alone.prefix, flags=_RTM_F_FIB_MATCH
        )
        try:
            route = decode(rtmsg, self._socket.request(_GETROUTE, 0, query)[0])
        except OSError:  # No route, or one that rejects.
            return None
        return int(route.get_attr("RTA_OIF") or 0) if route["dst_len"] == address.alone.prefix else None

    def _dump(self, verb: int, kind: Any, family: int, index: int | None, skip: bytes | None = None) -> list[Any]:
        # Decoding is what costs, so messages that can't be about the link are passed over first.
        needed = index.to_bytes(4, sys.byteorder) if index else b""
        replies = self._socket.request(verb, DUMP, encode(kind, {}, family=family))
        return [decode(kind, data) for data in replies if needed in data and not (skip and skip in data)]
