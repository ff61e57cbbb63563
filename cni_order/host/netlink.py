"""Making links, addresses, routes, routing rules and neighbours in one namespace."""

from __future__ import annotations

from _socket import AF_INET, AF_INET6

from ..spec.addresses import Cidr
from ..spec.results import MAIN_TABLE
from ..spec.routes import RoutingRule
from .netns import Netns
from .nlattr import attribute
from .nlsocket import CREATE_NEW
from .pyroute import encode, fibmsg, ifaddrmsg, ndmsg, rtmsg
from .rtnetlink import (
    FIND_SOURCE,
    IFF_UP,
    IFLA_ADDRESS,
    IFLA_GROUP,
    IFLA_IFNAME,
    IFLA_LINKINFO,
    IFLA_MTU,
    LINK,
    NUD_PERMANENT,
    PROTOCOL_KERNEL,
    Rtnetlink,
)

_NEWLINK, _NEWADDR, _NEWROUTE, _NEWNEIGH, _NEWRULE = 16, 20, 24, 28, 32
_CREATE_OR_REPLACE = 0x500
_IFLA_NET_NS_FD, _INFO_KIND, _INFO_DATA, _VETH_PEER = 28, 1, 2, 1
_IFA_F_NODAD, _IFA_F_NOPREFIXROUTE = 0x2, 0x200
_RTN_UNICAST, _SCOPE_LINK, _TO_TABLE = 1, 253, 1


def packed_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


class Netlink(Rtnetlink):
    """Routes and rules get the protocol `kernel`: systemd-networkd deletes any other that it didn't make.

    Links are described without pyroute2, whose class for them takes as long to load as the rest of it that we use.
    """

    def add_veth(
        self,
        name: str,
        peer: str,
        peer_netns: Netns,
        macs: tuple[str, str] | None = None,
        mtu: int | None = None,
        indexes: tuple[int, int] = (0, 0),
        group: int = 0,
    ) -> None:
        """`group` is that of the end that stays here."""

        def end(side: int, name: str) -> bytes:
            fields = attribute(IFLA_IFNAME, name) + (attribute(IFLA_MTU, mtu) if mtu else b"")
            return (
                LINK.pack(indexes[side], 0, 0)
                + fields
                + (attribute(IFLA_ADDRESS, packed_mac(macs[side])) if macs else b"")
            )

        far = attribute(_VETH_PEER, end(1, peer) + attribute(_IFLA_NET_NS_FD, peer_netns.fd))
        info = attribute(IFLA_LINKINFO, attribute(_INFO_KIND, "veth") + attribute(_INFO_DATA, far))
        self.socket.request(_NEWLINK, CREATE_NEW, end(0, name) + attribute(IFLA_GROUP, group) + info)

    def set_up(self, name: str) -> None:
        self.socket.request(_NEWLINK, 0, LINK.pack(0, IFF_UP, IFF_UP) + attribute(IFLA_IFNAME, name))

    def set_link(self, index: int, kind: int, setting: bytes | int) -> None:
        self.socket.request(_NEWLINK, 0, LINK.pack(index, 0, 0) + attribute(kind, setting))

    def add_address(self, index: int, address: Cidr) -> None:
        """Usable at once, and with no route of its own."""
        flags = _IFA_F_NOPREFIXROUTE | (_IFA_F_NODAD if address.version == 6 else 0)
        attrs: dict[str, object] = {"IFA_LOCAL": address.ip, "IFA_ADDRESS": address.ip, "IFA_FLAGS": flags}
        message = encode(ifaddrmsg, attrs, family=address.family, prefixlen=address.prefix, index=index)
        self.socket.request(_NEWADDR, CREATE_NEW, message)

    def add_route(
        self, index: int, destination: Cidr, source: Cidr | None, gateway: Cidr | None, table: int = MAIN_TABLE
    ) -> None:
        message = encode(
            rtmsg,
            {
                "RTA_DST": destination.ip,
                "RTA_OIF": index,
                "RTA_PREFSRC": source and source.ip,
                "RTA_GATEWAY": gateway and gateway.ip,
                "RTA_TABLE": table,
            },
            family=destination.family,
            dst_len=destination.prefix,
            proto=PROTOCOL_KERNEL,
            type=_RTN_UNICAST,
            scope=0 if gateway or destination.version == 6 else _SCOPE_LINK,
        )
        self.socket.request(_NEWROUTE, CREATE_NEW, message)

    def add_neighbour(self, index: int, address: Cidr, mac: str) -> None:
        attrs: dict[str, object] = {"NDA_DST": address.ip, "NDA_LLADDR": mac}
        message = encode(ndmsg, attrs, family=address.family, ifindex=index, state=NUD_PERMANENT)
        self.socket.request(_NEWNEIGH, _CREATE_OR_REPLACE, message)

    def add_routing_rule(self, rule: RoutingRule) -> None:
        """Even if it is there: asked to refuse a duplicate, some kernels also refuse a rule that is just wider."""
        message = encode(
            fibmsg,
            {
                "FRA_PRIORITY": rule.priority,
                "FRA_TABLE": rule.table,
                "FRA_SRC": rule.source and rule.source.ip,
                "FRA_IIFNAME": "lo" if rule.local else None,
                "FRA_FWMARK": rule.mark[0] or None,
                "FRA_FWMASK": rule.mark[1] or None,
                "FRA_PROTOCOL": PROTOCOL_KERNEL,
            },
            family=AF_INET if rule.version == 4 else AF_INET6,
            src_len=rule.source.prefix if rule.source else 0,
            action=_TO_TABLE,
            flags=FIND_SOURCE * rule.finds_source,
        )
        self.socket.request(_NEWRULE, _CREATE_OR_REPLACE, message)
