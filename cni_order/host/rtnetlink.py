"""Reading and changing a namespace's links, addresses, neighbours, routes and routing rules, as `ip` does."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ..spec.addresses import MAIN_TABLE, Cidr, KernelRoute, RoutingRule
from . import rtmessages as rt
from .background import start_outliving_us
from .link_lookup import find_link
from .netlink import (
    CREATE_NEW,
    CREATE_OR_REPLACE,
    HEADER,
    NETLINK_ROUTE,
    NLM_F_DUMP,
    NetlinkSocket,
    attribute,
    attributes,
    number,
)
from .rtmessages import IFADDRMSG, IFINFOMSG, NDMSG, RTMSG, Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .netns import Netns

_MULTICAST_BIT = 0x1  # In a MAC's first byte.
_NOT_LASTING_OR_NOT_READY = rt.IFA_F_TEMPORARY | rt.IFA_F_DADFAILED | rt.IFA_F_DEPRECATED | rt.IFA_F_TENTATIVE
# Links that are to be deleted together join a device group with this first byte, and three random ones.
_THROWAWAY_GROUPS = 0x2300_0000


class Rtnetlink:
    """The links, addresses and routing of one network namespace. The kernel's refusals are OSErrors."""

    def __init__(self, netns: Netns) -> None:
        """Open an rtnetlink socket inside the namespace."""
        self.netns = netns
        self.socket = NetlinkSocket(NETLINK_ROUTE, netns, strict=True)

    def link(self, name: str) -> Link | None:
        """The link that has this name, as its own or as an alternative one. None if there is none."""
        return find_link(self.socket, name)

    def links(self, prefix: str) -> list[Link]:
        """The links whose names start with `prefix`."""
        links = map(rt.decode_link, self._undecoded_links(prefix))
        return [link for link in links if link.name.startswith(prefix)]

    def link_groups(self, prefix: str) -> dict[int, int]:
        """The device group of each link whose name starts with `prefix`, by its index. Far quicker than `links`."""
        links = map(rt.decode_link_group, self._undecoded_links(prefix))
        return {index: group for index, name, group in links if name.startswith(prefix)}

    def _undecoded_links(self, holding: str) -> list[bytes]:
        """The kernel's description of each link that has this text anywhere in it."""
        query = bytes(IFINFOMSG.size) + attribute(rt.IFLA_EXT_MASK, rt.RTEXT_FILTER_SKIP_STATS)
        return self.socket.request(rt.RTM_GETLINK, NLM_F_DUMP, query, holding=holding.encode())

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
        """Make a veth pair, with the end `name` here in the device group `group`, and the end `peer` in `peer_netns`.

        `macs` and `indexes` are those of the two ends, in that order.
        """
        near_end = rt.pack_new_link(indexes[0], name, macs[0], mtu) + attribute(rt.IFLA_GROUP, group)
        far_end = rt.pack_new_link(indexes[1], peer, macs[1], mtu) + attribute(rt.IFLA_NET_NS_FD, peer_netns.fd)
        info = attribute(rt.IFLA_INFO_KIND, "veth")
        info += attribute(rt.IFLA_INFO_DATA, attribute(rt.VETH_INFO_PEER, far_end))
        self.socket.request(rt.RTM_NEWLINK, CREATE_NEW, near_end + attribute(rt.IFLA_LINKINFO, info))

    def set_up(self, name: str) -> None:
        """Bring the link of this name up."""
        message = IFINFOMSG.pack(0, rt.IFF_UP, rt.IFF_UP) + attribute(rt.IFLA_IFNAME, name)
        self.socket.request(rt.RTM_NEWLINK, 0, message)

    def set_down(self, name: str) -> None:
        """Take the link of this name down."""
        self.socket.request(rt.RTM_NEWLINK, 0, IFINFOMSG.pack(0, 0, rt.IFF_UP) + attribute(rt.IFLA_IFNAME, name))

    def set_link(self, index: int, kind: int, setting: bytes | str | int) -> None:
        """Change one attribute of a link. `kind` says which, such as IFLA_MTU."""
        self.socket.request(rt.RTM_NEWLINK, 0, IFINFOMSG.pack(index, 0, 0) + attribute(kind, setting))

    def move_link(self, index: int, netns: Netns, name: str) -> None:
        """Move a link to another netns, where it is down, and has this name and no alias."""
        message = IFINFOMSG.pack(index, 0, 0) + attribute(rt.IFLA_NET_NS_FD, netns.fd)
        message += attribute(rt.IFLA_IFNAME, name) + attribute(rt.IFLA_IFALIAS, b"")
        self.socket.request(rt.RTM_NEWLINK, 0, message)

    def id_of(self, netns: Netns) -> int:
        """The number by which this namespace knows another one, as in `Link.leads_to`."""
        reply = self.socket.request(rt.RTM_GETNSID, 0, rt.RTGENMSG + attribute(rt.NETNSA_FD, netns.fd))[0]
        return number(attributes(reply, HEADER.size + len(rt.RTGENMSG))[rt.NETNSA_NSID])

    def addresses(self, but: tuple[Cidr, ...] = ()) -> list[tuple[int, Cidr]]:
        """Every IP address except those in `but`, as its link's index and a /32 or /128."""
        unwanted = {address.packed for address in but}
        addresses = []
        for reply in self.socket.request(rt.RTM_GETADDR, NLM_F_DUMP, bytes(IFADDRMSG.size)):
            family, _, _, _, index = IFADDRMSG.unpack_from(reply, HEADER.size)
            if family not in rt.VERSION_OF_FAMILY:
                continue
            fields = attributes(reply, HEADER.size + IFADDRMSG.size)
            packed = fields.get(rt.IFA_LOCAL) or fields[rt.IFA_ADDRESS]
            if packed not in unwanted:
                addresses.append((index, Cidr.from_packed(packed)))
        return addresses

    def addresses_of(self, index: int, but: int = 0) -> list[Cidr]:
        """The IP addresses of one link, with their prefix lengths, except those with one of the IFA_F flags `but`."""
        addresses = []
        for reply in self.socket.request(rt.RTM_GETADDR, NLM_F_DUMP, IFADDRMSG.pack(0, 0, 0, 0, index)):
            family, prefix, flags, _, link_index = IFADDRMSG.unpack_from(reply, HEADER.size)
            if link_index == index and family in rt.VERSION_OF_FAMILY and not flags & but:
                fields = attributes(reply, HEADER.size + IFADDRMSG.size)
                addresses.append(Cidr(fields.get(rt.IFA_LOCAL) or fields[rt.IFA_ADDRESS], prefix))
        return addresses

    def autoconfigured(self, index: int) -> list[Cidr]:
        """A link's lasting IPv6 addresses from a router's advertisement that are ready for use, with their prefixes."""
        addresses = []
        query = IFADDRMSG.pack(rt.FAMILY_OF_VERSION[6], 0, 0, 0, 0)
        for reply in self.socket.request(rt.RTM_GETADDR, NLM_F_DUMP, query):
            _, prefix, flags, scope, link_index = IFADDRMSG.unpack_from(reply, HEADER.size)
            from_a_router = scope == rt.RT_SCOPE_UNIVERSE and not flags & rt.IFA_F_PERMANENT
            if link_index == index and from_a_router and not flags & _NOT_LASTING_OR_NOT_READY:
                addresses.append(Cidr(attributes(reply, HEADER.size + IFADDRMSG.size)[rt.IFA_ADDRESS], prefix))
        return addresses

    def add_address(self, index: int, address: Cidr, *, with_route: bool = False) -> None:
        """Give a link an address that is usable at once. Only `with_route` does it bring a route to its subnet."""
        self.socket.request(rt.RTM_NEWADDR, CREATE_NEW, rt.pack_address(index, address, with_route=with_route))

    def neighbours(self) -> set[tuple[int, Cidr, str]]:
        """The permanent entries of the ARP and IPv6 neighbour tables, each as link index, address and MAC."""
        neighbours = set()
        for reply in self.socket.request(rt.RTM_GETNEIGH, NLM_F_DUMP, bytes(NDMSG.size)):
            family, index, state, _ = NDMSG.unpack_from(reply, HEADER.size)
            if state & rt.NUD_PERMANENT and family in rt.VERSION_OF_FAMILY:
                fields = attributes(reply, HEADER.size + NDMSG.size)
                neighbours.add((index, Cidr.from_packed(fields[rt.NDA_DST]), fields.get(rt.NDA_LLADDR, b"").hex(":")))
        return neighbours

    def add_neighbour(self, index: int, address: Cidr, mac: str) -> None:
        """Give a link a permanent neighbour entry, in place of any that it has for the address."""
        self.socket.request(rt.RTM_NEWNEIGH, CREATE_OR_REPLACE, rt.pack_neighbour(index, address, mac))

    def solicit(self, index: int, address: Cidr) -> None:
        """Have the kernel ask on a link who has an address. For the link's own address, that is a gratuitous ARP."""
        message = NDMSG.pack(address.family, index, 0, rt.NTF_USE) + attribute(rt.NDA_DST, address.packed)
        self.socket.request(rt.RTM_NEWNEIGH, CREATE_OR_REPLACE, message)

    def extra_macs(self) -> list[tuple[int, str]]:
        """The unicast MACs that links listen for besides their own, each after its link's index.

        A master has one for each of its macvlans that is up.
        """
        macs = []
        for reply in self.socket.request(rt.RTM_GETNEIGH, NLM_F_DUMP, NDMSG.pack(rt.AF_BRIDGE, 0, 0, 0)):
            _, index, state, flags = NDMSG.unpack_from(reply, HEADER.size)
            mac = attributes(reply, HEADER.size + NDMSG.size).get(rt.NDA_LLADDR)
            if mac and not mac[0] & _MULTICAST_BIT and state & rt.NUD_PERMANENT and flags & rt.NTF_SELF:
                macs.append((index, mac.hex(":")))
        return macs

    def routes(self, version: int, table: int) -> dict[int, dict[KernelRoute, int]]:
        """One table's routes of one IP version, by link index. Each route maps to the protocol that added it."""
        family = rt.FAMILY_OF_VERSION[version]
        query = RTMSG.pack(family, 0, 0, 0, 0, 0) + attribute(rt.RTA_TABLE, table)
        try:
            replies = self.socket.request(rt.RTM_GETROUTE, NLM_F_DUMP, query)
        except FileNotFoundError:  # The table has never had a route.
            return {}
        by_link: dict[int, dict[KernelRoute, int]] = {}
        for reply in replies:
            if reply[HEADER.size] == family:  # A kernel without IPv6 answers with the other families' routes.
                index, route, protocol = rt.decode_route(reply, version, table)
                by_link.setdefault(index, {})[route] = protocol
        return by_link

    def uplinks(self, version: int) -> list[str]:
        """The names of the interfaces that have a default route of this IP version."""
        by_link = self.routes(version, MAIN_TABLE)
        indexes = [index for index, routes in by_link.items() if any(not route.destination.prefix for route in routes)]
        return list(filter(None, map(self.netns.name, indexes)))

    def route_to(self, address: Cidr) -> tuple[int, bool] | None:
        """The index of the link by which this namespace would reach an address, and whether by a /32 or /128 route.

        None if it has no route there, or one that rejects.
        """
        try:
            prefix, _, fields = self._look_up_route(address, rt.RTM_F_FIB_MATCH)
            if rt.RTA_OIF not in fields:  # The route has several next hops, so have the kernel choose one.
                _, _, fields = self._look_up_route(address, 0)
        except OSError:
            return None
        return number(fields.get(rt.RTA_OIF)), prefix == address.alone.prefix

    def _look_up_route(self, address: Cidr, flags: int) -> tuple[int, int, dict[int, bytes]]:
        """Do `ip route get`, and return the prefix length, the type and the attributes of the route in the answer."""
        query = RTMSG.pack(address.family, address.alone.prefix, 0, 0, 0, flags) + attribute(rt.RTA_DST, address.packed)
        reply = self.socket.request(rt.RTM_GETROUTE, 0, query)[0]
        _, prefix, _, _, route_type, _ = RTMSG.unpack_from(reply, HEADER.size)
        return prefix, route_type, attributes(reply, HEADER.size + RTMSG.size)

    def add_route(self, index: int, route: KernelRoute, protocol: int = rt.RTPROT_KERNEL) -> None:
        """Add a route over a link. Raises FileExistsError if its table has one to that destination."""
        self.socket.request(rt.RTM_NEWROUTE, CREATE_NEW, rt.pack_route(index, route, protocol))

    def lacks_local_route(self, index: int, address: Cidr) -> bool:
        """Whether a link's own address takes in no packets, as after `ip route flush table all`.

        IPv6 adds that route a moment after the address, or once it has made sure that nobody else has it.
        """
        for _ in range(10):
            with suppress(OSError):
                _, route_type, _ = self._look_up_route(address, 0)
                if route_type == rt.RTN_LOCAL:
                    return False
            if address.alone not in (ready.alone for ready in self.addresses_of(index, but=rt.IFA_F_TENTATIVE)):
                return False
            time.sleep(0.005)
        return True

    def add_local_route(self, index: int, address: Cidr) -> None:
        """Have the packets for one of a link's own addresses taken in, unless they are."""
        with suppress(FileExistsError):
            self.socket.request(rt.RTM_NEWROUTE, CREATE_NEW, rt.pack_local_route(index, address))

    def delete_route(self, index: int, route: KernelRoute) -> None:
        """Delete a link's route to this destination in this table, whatever its scope. A missing one is no error."""
        destination = route.destination
        message = RTMSG.pack(destination.family, destination.prefix, 0, rt.RT_SCOPE_NOWHERE, 0, 0)
        message += attribute(rt.RTA_DST, destination.packed) + attribute(rt.RTA_OIF, index)
        with suppress(ProcessLookupError):  # That is ESRCH: it has gone already.
            self.socket.request(rt.RTM_DELROUTE, 0, message + attribute(rt.RTA_TABLE, route.table))

    def routing_rules(self) -> list[tuple[RoutingRule, bytes]]:
        """All IPv4 and IPv6 routing rules, each with the description that `delete_routing_rule` takes."""
        rules = []
        for reply in self.socket.request(rt.RTM_GETRULE, NLM_F_DUMP, bytes(rt.FIB_RULE_HDR.size)):
            if rule := rt.decode_routing_rule(reply):
                rules.append((rule, reply[HEADER.size :]))
        return rules

    def add_routing_rule(self, rule: RoutingRule) -> None:
        """Add a routing rule, even if it is there already.

        Asked to refuse a duplicate, some kernels also refuse a rule that is just wider than one that they have.
        """
        self.socket.request(rt.RTM_NEWRULE, CREATE_OR_REPLACE, rt.pack_routing_rule(rule))

    def delete_routing_rule(self, description: bytes) -> None:
        """Delete the rule that `routing_rules` gave this description for. A missing one is no error."""
        with suppress(FileNotFoundError):
            self.socket.request(rt.RTM_DELRULE, 0, description)


def delete_links(netns: Netns, indexes: Sequence[int]) -> None:
    """Delete these links, and return once they and their routes are gone. A missing link is no error.

    After the links are gone, the kernel keeps the caller for tens of milliseconds while it frees their memory. So they
    go as one group, and the request is made in the background.
    """
    socket = NetlinkSocket(NETLINK_ROUTE, netns)
    present = [index for index in indexes if netns.name(index)]
    if not present:
        return
    if len(present) == 1:
        selector = IFINFOMSG.pack(present[0], 0, 0)
    else:
        group = attribute(rt.IFLA_GROUP, _THROWAWAY_GROUPS | int.from_bytes(os.urandom(3), "big"))
        for index in present:
            _request_unless_gone(socket, rt.RTM_SETLINK, IFINFOMSG.pack(index, 0, 0) + group)
        selector = IFINFOMSG.pack(0, 0, 0) + group
    deleting = NetlinkSocket(NETLINK_ROUTE, netns)
    deletion = start_outliving_us(lambda: _request_unless_gone(deleting, rt.RTM_DELLINK, selector), deleting.fileno())
    while not deletion.has_ended and any(map(netns.name, present)):
        time.sleep(0.0003)
    if deletion.has_ended:
        deletion.wait()
    # This waits for the kernel's lock on links, which the deletion holds until their routes are gone too.
    _request_unless_gone(socket, rt.RTM_SETLINK, IFINFOMSG.pack(present[0], 0, 0))


def _request_unless_gone(socket: NetlinkSocket, kind: int, message: bytes) -> None:
    """Send a request about a link, and ignore the answer that there is no such link."""
    try:
        socket.request(kind, 0, message)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
