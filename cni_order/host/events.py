"""Learning what the host has lost: from netlink events, and for legacy iptables by asking."""

from __future__ import annotations

import ctypes
import errno
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink import NETLINK_NETFILTER, NETLINK_ROUTE, nfnetlink, rtnl
from pyroute2.netlink.marshal import Marshal
from pyroute2.netlink.nfnetlink import nftsocket
from pyroute2.netlink.rtnl.ifinfmsg import IFF_RUNNING, IFF_UP
from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from ..spec.addresses import MAIN_TABLE, Cidr, RoutingRule
from ..spec.value import replace, value
from . import xfrm
from .netlink import HEADER, NFGENMSG, attribute, text
from .nf_tables import NFT_NAME_MAXLEN, NFTA_TABLE_NAME

_SO_RCVBUFFORCE = 33
# A transaction's events come all at once, and kube-proxy's has tens of thousands. Only what waits takes memory.
_BACKLOG = 64 << 20
_ROUTE_GROUPS = (
    rtnl.RTMGRP_LINK | rtnl.RTMGRP_TC | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE | rtnl.RTMGRP_IPV4_RULE | rtnl.RTMGRP_IPV6_RULE
)  # fmt: skip
_NFTABLES_GROUP = 1 << (nfnetlink.NFNLGRP_NFTABLES - 1)
_NFTABLES = nfnetlink.NFNL_SUBSYS_NFTABLES << 8
_NFTABLES_DELETIONS = [
    _NFTABLES | getattr(nftsocket, f"NFT_MSG_DEL{what}") for what in ("TABLE", "CHAIN", "RULE", "SET", "SETELEM")
]
_NEW_RULE = _NFTABLES | nftsocket.NFT_MSG_NEWRULE
_IN_FILTER_TABLE = attribute(NFTA_TABLE_NAME, "filter")
_XFRM_POLICY_GROUP = 1 << 3  # XFRMNLGRP_POLICY, as a bit.
_NEW_DEVICE = 0xFFFFFFFF  # A new link's message says that all of its flags have changed.
_IPT_SO_GET_INFO = 64  # <linux/netfilter_ipv4/ip_tables.h>
_INFO_SIZE = 84  # Of struct ipt_getinfo.
_LOSSES = (
    rtnl.RTM_DELLINK,
    rtnl.RTM_DELADDR,
    rtnl.RTM_DELROUTE,
    rtnl.RTM_DELRULE,
    rtnl.RTM_DELQDISC,
    rtnl.RTM_DELTFILTER,
)
_LIBC = ctypes.CDLL(None)


def _parser(classes: dict[int, object]) -> Any:
    """A parser of netlink messages that decodes the types in `classes`, and of any other only the header.

    That saves time, as a router's new routes can be very many.
    """
    parser = Marshal()
    parser.msg_map = classes
    return parser


_ROUTE_PARSER = _parser({kind: MarshalRtnl.msg_map[kind] for kind in (*_LOSSES, rtnl.RTM_NEWLINK, rtnl.RTM_NEWADDR)})
_FIREWALL_PARSER = _parser({_NFTABLES | nftsocket.NFT_MSG_NEWCHAIN: nftsocket.nft_chain_msg})


@value
class Event:
    """A change on the host: something is gone or down, unless it is an address or a device that is `gained`.

    Only the fields that concern that kind of change are set.
    """

    device: str = ""  # Empty too if the device has gone since, which is an event of its own.
    address: Cidr | None = None
    gained: bool = False
    # The device is up, and has lost its bridge, an address or a route. Or it was set down, and is up again.
    lacks_something: bool = False
    carrier: bool = False  # The device has gained or lost its carrier.
    table: int = 0  # Of a route.
    rule: RoutingRule | None = None
    firewall: bytes = b""  # nftables' messages, of any kind. There are too many to decode.
    ipsec: bytes = b""  # XFRM's messages about its policies.
    unknown: bool = False  # The kernel dropped events, and they may have been any.

    def deletes(self, word: bytes, *, but: bytes) -> bool:
        """Whether nftables lost something with `word` in its name, in its table's or chain's, or in a rule's text.

        What has `but` in one of those doesn't count.
        """
        if word not in self.firewall:
            return False
        for message in _FIREWALL_PARSER.parse(self.firewall):
            data = self.firewall[message.offset : message.offset + message.length]
            if message["header"]["type"] in _NFTABLES_DELETIONS and word in data and but not in data:
                return True
        return False

    def deletes_any_of(self, policies: Iterable[xfrm.Policy]) -> bool:
        """Whether this event says that XFRM's policies were flushed, or that one of these was deleted."""
        kind = HEADER.unpack_from(self.ipsec)[1] if self.ipsec else None
        if kind == xfrm.XFRM_MSG_DELPOLICY:
            return any(policy.selector in self.ipsec for policy in policies)
        return kind == xfrm.XFRM_MSG_FLUSHPOLICY

    def extended_filter_chains(self) -> Iterator[str]:
        """The names of the chains, in a table named filter, that this event says have gained a rule.

        They are found without decoding, since a rule's message starts with its table's name and its chain's.
        """
        start = self.firewall.find(_IN_FILTER_TABLE)
        while start >= 0:
            header = start - HEADER.size - NFGENMSG.size
            if header >= 0 and HEADER.unpack_from(self.firewall, header)[1] == _NEW_RULE:
                chain = start + len(_IN_FILTER_TABLE) + 4  # Past the next attribute's length and type.
                yield text(self.firewall[chain : chain + NFT_NAME_MAXLEN])
            start = self.firewall.find(_IN_FILTER_TABLE, start + 1)

    @property
    def sets_filter_policy(self) -> bool:
        """Whether iptables' INPUT or FORWARD has been made, or given another policy."""
        if b"INPUT\0" not in self.firewall and b"FORWARD\0" not in self.firewall:
            return False
        messages = _FIREWALL_PARSER.parse(self.firewall)
        chains = (message for message in messages if isinstance(message, nftsocket.nft_chain_msg))
        return any(chain.get("table") == "filter" and chain.get("name") in ("INPUT", "FORWARD") for chain in chains)


class Events:
    """A subscription to netlink events, which `select` can wait for. This base class is the one for nftables.

    It has a socket of its own, because pyroute2's keep a queue that `select` can't see.
    """

    def __init__(self, protocol: int, groups: int) -> None:
        """Open a netlink socket of this protocol, and subscribe it to the multicast groups in the bit mask `groups`."""
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        self._socket.bind((0, groups))
        with suppress(PermissionError):  # In a user namespace.
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BACKLOG)

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Iterator[Event]:
        """Read the events that have arrived, without waiting for more."""
        for _ in range(1000):  # A stream without end must not keep the caller from acting.
            try:
                data = self._socket.recv(1 << 17)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                yield Event(unknown=True)
            else:
                yield from self._read(data)

    def _read(self, data: bytes) -> Iterator[Event]:
        """The events in one datagram from the kernel."""
        yield Event(firewall=data)


class _PolicyEvents(Events):
    """A subscription to changes of XFRM policies."""

    def _read(self, data: bytes) -> Iterator[Event]:
        yield Event(ipsec=data)


class _RouteEvents(Events):
    """A subscription to changes of links, addresses, routes, routing rules and tc filters.

    It remembers the host's addresses, since the kernel announces one that is refreshed just like a new one. It also
    remembers the links' states: a link that is deleted is first set down, and then loses its bridge and its addresses.
    """

    def __init__(self) -> None:
        """Subscribe, and list the host's present addresses and links."""
        super().__init__(NETLINK_ROUTE, _ROUTE_GROUPS)
        self._list_afresh()

    def _list_afresh(self) -> None:
        """Read the host's addresses, and the states of its links."""
        self._addresses = _all_addresses()
        with IPRoute() as route:
            flags = {message["index"]: message["flags"] for message in route.get_links()}
        self._set_down = {index for index in flags if not flags[index] & IFF_UP}
        self._running = {index for index in flags if flags[index] & IFF_RUNNING}

    def take(self) -> Iterator[Event]:
        for event in super().take():
            if event.unknown:
                self._list_afresh()
            yield event

    def _read(self, data: bytes) -> Iterator[Event]:
        for message in _ROUTE_PARSER.parse(data):
            kind = message["header"]["type"]
            if kind in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR):
                yield from self._note_address(*_address_in(message), gained=kind == rtnl.RTM_NEWADDR)
                continue
            if kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK):
                yield from self._note_link(kind, message)
            if event := _event_for(kind, message):
                yield replace(event, lacks_something=self._is_a_needed_route(kind, message))
            yield from _under_alternative_names(kind, message)

    def _note_link(self, kind: int, message: Any) -> Iterator[Event]:
        """Remember a link's state, and yield an event if it has left its bridge, is up again or its carrier changed."""
        index, flags, name = message["index"], message["flags"], str(message.get("ifname") or "")
        if message["family"] == socket.AF_BRIDGE:
            if kind == rtnl.RTM_DELLINK and index not in self._set_down:
                yield Event(name, lacks_something=True)
            return
        is_running = kind == rtnl.RTM_NEWLINK and bool(flags & IFF_RUNNING)
        if is_running != (index in self._running):
            self._running ^= {index}
            yield Event(name, gained=is_running, carrier=True)
        if kind == rtnl.RTM_DELLINK:
            self._set_down.discard(index)
        elif flags & IFF_UP and index in self._set_down:
            self._set_down.remove(index)
            yield Event(name, gained=True, lacks_something=True)
        elif not flags & IFF_UP and message["change"] != _NEW_DEVICE and message["change"] & IFF_UP:
            self._set_down.add(index)

    def _is_a_needed_route(self, kind: int, message: Any) -> bool:
        """Whether a message says that a link which is up has lost a route to its own neighbours, in the main table."""
        if kind != rtnl.RTM_DELROUTE or message.get_attr("RTA_TABLE") != MAIN_TABLE or message.get_attr("RTA_GATEWAY"):
            return False
        return message.get_attr("RTA_OIF") not in self._set_down

    def _note_address(self, index: int, address: Cidr, *, gained: bool) -> Iterator[Event]:
        """Remember that a link has gained or lost an address, and yield the event unless it was only refreshed."""
        if not gained:
            self._addresses.discard((index, address))
        elif (index, address) in self._addresses:
            return
        else:
            self._addresses.add((index, address))
        yield Event(_name_of(index), address, gained, lacks_something=not gained and index not in self._set_down)


def _address_in(message: Any) -> tuple[int, Cidr]:
    """The link index and the address in a message about an address."""
    return message["index"], Cidr.host(message.get("local") or message.get("address"))


def _all_addresses() -> set[tuple[int, Cidr]]:
    """Every IP address that the host has now, after its link's index."""
    with IPRoute() as route:
        families = (socket.AF_INET, socket.AF_INET6)
        return {_address_in(message) for message in route.get_addr() if message["family"] in families}


def _event_for(kind: int, message: Any) -> Event | None:
    """The event for a message about a link, route, routing rule or tc filter. None if it is of no interest.

    A link is of interest when it comes up, goes down or is deleted, and the others only when they are deleted.
    """
    match kind:
        case rtnl.RTM_NEWLINK if message["change"] & message["flags"] & IFF_UP:
            return Event(str(message.get("ifname") or ""), gained=True)
        case rtnl.RTM_NEWLINK if message["change"] == _NEW_DEVICE or not message["change"] & IFF_UP:
            return None
        case rtnl.RTM_NEWLINK | rtnl.RTM_DELLINK:
            return Event(str(message.get("ifname") or ""))
        case rtnl.RTM_DELQDISC | rtnl.RTM_DELTFILTER:
            return Event(_name_of(message["index"]))
        case rtnl.RTM_DELROUTE:
            return Event(_name_of(message.get_attr("RTA_OIF") or 0), table=message.get_attr("RTA_TABLE") or 0)
        case rtnl.RTM_DELRULE:
            priority, table = (message.get_attr(name) or 0 for name in ("FRA_PRIORITY", "FRA_TABLE"))
            return Event(rule=RoutingRule(4 if message["family"] == socket.AF_INET else 6, priority, table))
    return None


def _under_alternative_names(kind: int, message: Any) -> Iterator[Event]:
    """An event for each alternative name of the link that a message is about.

    A config may know a master by such a name. Any change counts, since the name itself may be what is new.
    """
    if kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK) and (names := message.get_attr("IFLA_PROP_LIST")):
        for name in names.get_attrs("IFLA_ALT_IFNAME"):
            yield Event(str(name), gained=kind == rtnl.RTM_NEWLINK)


def _name_of(index: int) -> str:
    """The name of the host's interface with this index, or an empty string if it has gone."""
    with suppress(OSError, OverflowError):
        return socket.if_indextoname(index)
    return ""


def subscribe() -> list[Events]:
    """Subscribe to the events of routing, and to those of nftables and XFRM if this kernel has them."""
    sources: list[Events] = [_RouteEvents()]
    with suppress(OSError):  # A kernel without nf_tables has only legacy rules.
        sources.append(Events(NETLINK_NETFILTER, _NFTABLES_GROUP))
    with suppress(OSError):  # A kernel without XFRM has no policies to lose.
        sources.append(_PolicyEvents(xfrm.PROTOCOL, _XFRM_POLICY_GROUP))
    return sources


def legacy_sizes() -> list[bytes]:
    """For each table of legacy iptables, bytes that change with the number or the size of its rules.

    It takes microseconds, and starts no program.
    """
    sizes = []
    for name, family, level in (
        ("ip", socket.AF_INET, socket.IPPROTO_IP),
        ("ip6", socket.AF_INET6, socket.IPPROTO_IPV6),
    ):
        # Asking about a table that isn't listed would create it.
        with suppress(FileNotFoundError), open(f"/proc/thread-self/net/{name}_tables_names", "rb") as tables:
            for table in tables.read().split():
                info, size = ctypes.create_string_buffer(table, _INFO_SIZE), ctypes.c_int(_INFO_SIZE)
                with socket.socket(family, socket.SOCK_DGRAM) as asking:
                    _LIBC.getsockopt(asking.fileno(), level, _IPT_SO_GET_INFO, info, ctypes.byref(size))
                sizes.append(info.raw)
    return sizes
