"""The layout of rtnetlink's messages: their constants, and pure functions that pack and decode them.

`rtnetlink` sends and receives them. What we pack has no netlink header yet, and what we decode still has its own.
"""

from __future__ import annotations

import struct
from _socket import AF_INET, AF_INET6

from ..spec.addresses import Cidr, KernelRoute, RoutingRule, packed_mac
from ..spec.value import value
from .netlink import HEADER, attribute, attributes, number, text

# <linux/rtnetlink.h>
RTM_NEWLINK = 16
RTM_DELLINK = 17
RTM_GETLINK = 18
RTM_SETLINK = 19
RTM_NEWADDR = 20
RTM_GETADDR = 22
RTM_NEWROUTE = 24
RTM_DELROUTE = 25
RTM_GETROUTE = 26
RTM_NEWNEIGH = 28
RTM_GETNEIGH = 30
RTM_NEWRULE = 32
RTM_DELRULE = 33
RTM_GETRULE = 34
RTM_GETNSID = 90
RTA_DST = 1
RTA_OIF = 4
RTA_GATEWAY = 5
RTA_PRIORITY = 6
RTA_PREFSRC = 7
RTA_TABLE = 15
RTPROT_KERNEL = 2
RTPROT_BOOT = 3
RTPROT_STATIC = 4
RTPROT_RA = 9
RT_SCOPE_UNIVERSE = 0
RT_SCOPE_LINK = 253
RT_SCOPE_HOST = 254
RT_SCOPE_NOWHERE = 255
RT_TABLE_UNSPEC = 0  # In a query, every table.
RT_TABLE_LOCAL = 255
RTN_UNICAST = 1
RTN_LOCAL = 2
RTM_F_FIB_MATCH = 0x2000
RTEXT_FILTER_SKIP_STATS = 0x8

# <linux/if.h>, <linux/if_link.h> and <linux/veth.h>
IFF_UP = 0x1
IFF_RUNNING = 0x40
IFLA_ADDRESS = 1
IFLA_IFNAME = 3
IFLA_MTU = 4
IFLA_LINK = 5
IFLA_MASTER = 10
IFLA_LINKINFO = 18
IFLA_IFALIAS = 20
IFLA_GROUP = 27
IFLA_NET_NS_FD = 28
IFLA_EXT_MASK = 29
IFLA_LINK_NETNSID = 37
IFLA_CARRIER_DOWN_COUNT = 48
IFLA_ALT_IFNAME = 53
IFLA_INFO_KIND = 1
IFLA_INFO_DATA = 2
VETH_INFO_PEER = 1
ALTIFNAMSIZ = 128

# <linux/if_addr.h>
IFA_ADDRESS = 1
IFA_LOCAL = 2
IFA_FLAGS = 8
IFA_F_TEMPORARY = 0x1
IFA_F_NODAD = 0x2
IFA_F_DADFAILED = 0x8
IFA_F_DEPRECATED = 0x20
IFA_F_TENTATIVE = 0x40
IFA_F_PERMANENT = 0x80
IFA_F_NOPREFIXROUTE = 0x200

# <linux/neighbour.h>
NDA_DST = 1
NDA_LLADDR = 2
NTF_USE = 0x1
NTF_SELF = 0x2
NUD_PERMANENT = 0x80

# <linux/fib_rules.h>
FRA_SRC = 2
FRA_IIFNAME = 3
FRA_PRIORITY = 6
FRA_FWMARK = 10
FRA_TABLE = 15
FRA_FWMASK = 16
FRA_PROTOCOL = 21
FR_ACT_TO_TBL = 1
FR_ACT_NOP = 3
FIB_RULE_FIND_SADDR = 0x10000

# <linux/net_namespace.h>
NETNSA_NSID = 1
NETNSA_FD = 3

# The fixed part of each message. The fields that we don't use are padding here.
IFINFOMSG = struct.Struct("=4xiII")  # Index, flags, and which of the flags to change.
IFADDRMSG = struct.Struct("=BBBBi")  # Family, prefix length, flags, scope and index.
NDMSG = struct.Struct("=B3xiHBx")  # Family, index, state and flags.
RTMSG = struct.Struct("=BB3xBBBI")  # Family, the destination's prefix length, protocol, scope, type and flags.
FIB_RULE_HDR = struct.Struct("=BxB4xBI")  # Family, the source's prefix length, action and flags.
RTGENMSG = bytes(4)  # An unspecified family.

AF_BRIDGE = 7
FAMILY_OF_VERSION = {4: AF_INET, 6: AF_INET6}
VERSION_OF_FAMILY: dict[int, int] = {AF_INET: 4, AF_INET6: 6}


@value
class Link:
    """A network interface, as the kernel describes it."""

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
    peer: int = 0  # The index of its peer or master, wherever that is.
    info: bytes = b""  # Its settings as a link of its kind and as a port, not yet decoded.
    carrier_losses: int = 0  # How often it has lost its carrier.


def decode_link(reply: bytes) -> Link:
    """The link that one of the kernel's replies describes."""
    index, flags, _ = IFINFOMSG.unpack_from(reply, HEADER.size)
    fields = attributes(reply, HEADER.size + IFINFOMSG.size)
    leads_to = None
    if IFLA_LINK_NETNSID in fields:
        leads_to = number(fields[IFLA_LINK_NETNSID]), number(fields.get(IFLA_LINK))
    return Link(
        index=index,
        name=text(fields[IFLA_IFNAME]),
        kind=text(attributes(fields.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND)),
        mac=fields.get(IFLA_ADDRESS, b"").hex(":"),
        mtu=number(fields[IFLA_MTU]),
        alias=text(fields.get(IFLA_IFALIAS)),
        up=bool(flags & IFF_UP),
        group=number(fields.get(IFLA_GROUP)),
        master=number(fields.get(IFLA_MASTER)),
        leads_to=leads_to,
        peer=number(fields.get(IFLA_LINK)),
        info=fields.get(IFLA_LINKINFO, b""),
        carrier_losses=number(fields.get(IFLA_CARRIER_DOWN_COUNT)),
    )


def decode_link_group(reply: bytes) -> tuple[int, str, int]:
    """The index, name and device group of the link that a reply describes. The kernel puts the name first."""
    index, _, _ = IFINFOMSG.unpack_from(reply, HEADER.size)
    fields = attributes(reply, HEADER.size + IFINFOMSG.size, until=IFLA_GROUP)
    return index, text(fields[IFLA_IFNAME]), number(fields.get(IFLA_GROUP))


def decode_route(reply: bytes, version: int, table: int) -> tuple[int, KernelRoute, int]:
    """The link index, the route and the protocol in a reply that is known to be of this IP version and table."""
    _, prefix, protocol, _, _, _ = RTMSG.unpack_from(reply, HEADER.size)
    fields = attributes(reply, HEADER.size + RTMSG.size)
    destination = Cidr(fields[RTA_DST], prefix) if RTA_DST in fields else Cidr.everything(version)
    source = Cidr.from_packed(fields[RTA_PREFSRC]) if RTA_PREFSRC in fields else None
    gateway = Cidr.from_packed(fields[RTA_GATEWAY]) if RTA_GATEWAY in fields else None
    return number(fields.get(RTA_OIF)), KernelRoute(destination, source, gateway, table), protocol


def decode_routing_rule(reply: bytes) -> RoutingRule | None:
    """The routing rule that a reply describes. None if it is for neither IPv4 nor IPv6."""
    family, prefix, _, flags = FIB_RULE_HDR.unpack_from(reply, HEADER.size)
    if family not in VERSION_OF_FAMILY:
        return None
    fields = attributes(reply, HEADER.size + FIB_RULE_HDR.size)
    return RoutingRule(
        version=VERSION_OF_FAMILY[family],
        priority=number(fields.get(FRA_PRIORITY)),
        table=number(fields.get(FRA_TABLE)),
        source=Cidr(fields[FRA_SRC], prefix) if prefix else None,
        local=text(fields.get(FRA_IIFNAME)) == "lo",
        mark=(number(fields.get(FRA_FWMARK)), number(fields.get(FRA_FWMASK))),
        finds_source=bool(flags & FIB_RULE_FIND_SADDR),
        by_kernel=fields[FRA_PROTOCOL][0] == RTPROT_KERNEL,
    )


def pack_new_link(index: int, name: str, mac: str, mtu: int) -> bytes:
    """The description of a link that is to be made. With index zero, the kernel chooses one."""
    settings = attribute(IFLA_IFNAME, name) + attribute(IFLA_MTU, mtu) + attribute(IFLA_ADDRESS, packed_mac(mac))
    return IFINFOMSG.pack(index, 0, 0) + settings


def pack_address(index: int, address: Cidr, *, with_route: bool = False) -> bytes:
    """The message that gives a link an address which is usable at once. Only `with_route` does it route its subnet."""
    flags = 0 if with_route else IFA_F_NOPREFIXROUTE
    if address.version == 6:
        flags |= IFA_F_NODAD
    message = IFADDRMSG.pack(address.family, address.prefix, 0, RT_SCOPE_UNIVERSE, index)
    message += attribute(IFA_LOCAL, address.packed) + attribute(IFA_ADDRESS, address.packed)
    return message + attribute(IFA_FLAGS, flags)


def pack_neighbour(index: int, address: Cidr, mac: str) -> bytes:
    """The message that gives a link a permanent neighbour."""
    head = NDMSG.pack(address.family, index, NUD_PERMANENT, 0)
    return head + attribute(NDA_DST, address.packed) + attribute(NDA_LLADDR, packed_mac(mac))


def pack_route(index: int, route: KernelRoute, protocol: int = RTPROT_KERNEL) -> bytes:
    """The message that adds a route over a link.

    By default it claims the protocol `kernel`, because systemd-networkd deletes any other route that it didn't make.
    """
    destination = route.destination
    scope = RT_SCOPE_UNIVERSE if route.gateway or destination.version == 6 else RT_SCOPE_LINK
    message = RTMSG.pack(destination.family, destination.prefix, protocol, scope, RTN_UNICAST, 0)
    message += attribute(RTA_DST, destination.packed) + attribute(RTA_OIF, index)
    if route.source:
        message += attribute(RTA_PREFSRC, route.source.packed)
    if route.gateway:
        message += attribute(RTA_GATEWAY, route.gateway.packed)
    if route.metric:
        message += attribute(RTA_PRIORITY, route.metric)
    return message + attribute(RTA_TABLE, route.table)


def pack_local_route(index: int, address: Cidr) -> bytes:
    """The message that adds the route by which the packets for one of a link's own addresses are taken in."""
    message = RTMSG.pack(address.family, address.alone.prefix, RTPROT_KERNEL, RT_SCOPE_HOST, RTN_LOCAL, 0)
    message += attribute(RTA_DST, address.packed) + attribute(RTA_OIF, index)
    if address.version == 4:
        message += attribute(RTA_PREFSRC, address.packed)
    return message + attribute(RTA_TABLE, RT_TABLE_LOCAL)


def pack_routing_rule(rule: RoutingRule) -> bytes:
    """The message that adds a routing rule. Like a route, it claims the protocol `kernel`."""
    prefix = rule.source.prefix if rule.source else 0
    flags = FIB_RULE_FIND_SADDR if rule.finds_source else 0
    message = FIB_RULE_HDR.pack(FAMILY_OF_VERSION[rule.version], prefix, FR_ACT_TO_TBL, flags)
    message += attribute(FRA_PRIORITY, rule.priority) + attribute(FRA_TABLE, rule.table)
    if rule.source:
        message += attribute(FRA_SRC, rule.source.packed)
    if rule.local:
        message += attribute(FRA_IIFNAME, "lo")
    mark, mask = rule.mark
    if mark:
        message += attribute(FRA_FWMARK, mark)
    if mask:
        message += attribute(FRA_FWMASK, mask)
    return message + attribute(FRA_PROTOCOL, bytes([RTPROT_KERNEL]))
