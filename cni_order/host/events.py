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
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP
from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from ..spec.addresses import Cidr, RoutingRule
from ..spec.value import value
from . import xfrm
from .netlink import HEADER, attribute, text

_RCVBUFFORCE = 33
# A transaction's events come all at once, and kube-proxy's has tens of thousands. Only what waits takes memory.
_BACKLOG = 64 << 20
_ROUTE_GROUPS = (
    rtnl.RTMGRP_LINK | rtnl.RTMGRP_TC | rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR
    | rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE | rtnl.RTMGRP_IPV4_RULE | rtnl.RTMGRP_IPV6_RULE
)  # fmt: skip
_NFTABLES_GROUP = 1 << nfnetlink.NFNLGRP_NFTABLES - 1
_NFTABLES = nfnetlink.NFNL_SUBSYS_NFTABLES << 8
_NFTABLES_DELETIONS = [
    _NFTABLES | getattr(nftsocket, f"NFT_MSG_DEL{what}") for what in ("TABLE", "CHAIN", "RULE", "SET", "SETELEM")
]
_NEW_RULE, _RULE_TABLE = _NFTABLES | nftsocket.NFT_MSG_NEWRULE, attribute(1, "filter")
_XFRM_POLICY_GROUP = 1 << 3
_NEW_DEVICE = 0xFFFFFFFF
_GET_INFO, _INFO_SIZE = 64, 84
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
    """Of any other message it decodes only the header, as a router's new routes can be very many."""
    parser = Marshal()
    parser.msg_map = classes
    return parser


_ROUTE_PARSER = _parser({kind: MarshalRtnl.msg_map[kind] for kind in (*_LOSSES, rtnl.RTM_NEWLINK, rtnl.RTM_NEWADDR)})
_FIREWALL_PARSER = _parser({_NFTABLES | nftsocket.NFT_MSG_NEWCHAIN: nftsocket.nft_chain_msg})


@value
class Event:
    """Something is gone or down, unless it is an address or a device that is `gained`. Other fields are unset."""

    device: str = ""  # Empty too if the device has gone since, which is an event of its own.
    address: Cidr | None = None
    gained: bool = False
    table: int = 0  # Of a route.
    rule: RoutingRule | None = None
    firewall: bytes = b""  # nftables' messages, of any kind. There are too many to decode.
    ipsec: bytes = b""  # XFRM's messages about its policies.
    unknown: bool = False  # The kernel dropped events, and they may have been any.

    def deletes(self, word: bytes) -> bool:
        """Whether nftables lost something with this in its name, in its table's or chain's, or in a rule's text."""
        if word not in self.firewall:
            return False
        gone = (one for one in _FIREWALL_PARSER.parse(self.firewall) if one["header"]["type"] in _NFTABLES_DELETIONS)
        return any(self.firewall.find(word, one.offset, one.offset + one.length) >= 0 for one in gone)

    def deletes_any_of(self, policies: Iterable[xfrm.Policy]) -> bool:
        """Whether XFRM's policies were flushed, or one of these was deleted."""
        kind = HEADER.unpack_from(self.ipsec)[1] if self.ipsec else None
        return kind == xfrm.FLUSH or (kind == xfrm.DELETE and any(one.selector in self.ipsec for one in policies))

    def extended_filter_chains(self) -> Iterator[str]:
        """The chains of a table named filter that have gained a rule. A rule's message starts with those two names."""
        start = self.firewall.find(_RULE_TABLE)
        while start >= 0:
            header = start - HEADER.size - 4
            if header >= 0 and HEADER.unpack_from(self.firewall, header)[1] == _NEW_RULE:
                yield text(self.firewall[(name := start + len(_RULE_TABLE) + 4) : name + 256])
            start = self.firewall.find(_RULE_TABLE, start + 1)

    @property
    def sets_filter_policy(self) -> bool:
        """Whether iptables' INPUT or FORWARD has been made, or given another policy."""
        if b"INPUT\0" not in self.firewall and b"FORWARD\0" not in self.firewall:
            return False
        chains = (one for one in _FIREWALL_PARSER.parse(self.firewall) if isinstance(one, nftsocket.nft_chain_msg))
        return any(one.get("table") == "filter" and one.get("name") in ("INPUT", "FORWARD") for one in chains)


class Events:
    """One netlink socket, which `select` can wait for. pyroute2's own keep a queue that it can't see."""

    def __init__(self, protocol: int, groups: int) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        self._socket.bind((0, groups))
        with suppress(PermissionError):  # In a user namespace.
            self._socket.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, _BACKLOG)

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Iterator[Event]:
        """What has arrived."""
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
        yield Event(firewall=data)


class _PolicyEvents(Events):
    def _read(self, data: bytes) -> Iterator[Event]:
        yield Event(ipsec=data)


class _RouteEvents(Events):
    """It remembers the host's addresses, since the kernel announces one that is refreshed just like a new one."""

    def __init__(self) -> None:
        super().__init__(NETLINK_ROUTE, _ROUTE_GROUPS)
        self._addresses = _all_addresses()

    def take(self) -> Iterator[Event]:
        for event in super().take():
            if event.unknown:
                self._addresses = _all_addresses()
            yield event

    def _read(self, data: bytes) -> Iterator[Event]:
        for message in _ROUTE_PARSER.parse(data):
            if (kind := message["header"]["type"]) not in (rtnl.RTM_NEWADDR, rtnl.RTM_DELADDR):
                yield from filter(None, [_loss(kind, message)])
                yield from _under_alternative_names(kind, message)
                continue
            (index, address), gained = _address(message), kind == rtnl.RTM_NEWADDR
            if not (gained and (index, address) in self._addresses):
                (self._addresses.add if gained else self._addresses.discard)((index, address))
                yield Event(_name(index), address, gained)


def _address(message: Any) -> tuple[int, Cidr]:
    return message["index"], Cidr.host(message.get("local") or message.get("address"))


def _all_addresses() -> set[tuple[int, Cidr]]:
    with IPRoute() as route:
        return {_address(one) for one in route.get_addr() if one["family"] in (socket.AF_INET, socket.AF_INET6)}


def _loss(kind: int, message: Any) -> Event | None:
    match kind:
        case rtnl.RTM_NEWLINK if message["change"] & message["flags"] & IFF_UP:
            return Event(str(message.get("ifname") or ""), gained=True)
        case rtnl.RTM_NEWLINK if message["change"] == _NEW_DEVICE or not message["change"] & IFF_UP:
            return None
        case rtnl.RTM_NEWLINK | rtnl.RTM_DELLINK:
            return Event(str(message.get("ifname") or ""))
        case rtnl.RTM_DELQDISC | rtnl.RTM_DELTFILTER:
            return Event(_name(message["index"]))
        case rtnl.RTM_DELROUTE:
            return Event(_name(message.get_attr("RTA_OIF") or 0), table=message.get_attr("RTA_TABLE") or 0)
        case rtnl.RTM_DELRULE:
            priority, table = (message.get_attr(name) or 0 for name in ("FRA_PRIORITY", "FRA_TABLE"))
            return Event(rule=RoutingRule(4 if message["family"] == socket.AF_INET else 6, priority, table))
    return None


def _under_alternative_names(kind: int, message: Any) -> Iterator[Event]:
    """A config may know a master by such a name. Any change counts, since the name itself may be what is new."""
    if kind in (rtnl.RTM_NEWLINK, rtnl.RTM_DELLINK) and (names := message.get_attr("IFLA_PROP_LIST")):
        for name in names.get_attrs("IFLA_ALT_IFNAME"):
            yield Event(str(name), gained=kind == rtnl.RTM_NEWLINK)


def _name(index: int) -> str:
    with suppress(OSError, OverflowError):
        return socket.if_indextoname(index)
    return ""


def subscribe() -> list[Events]:
    sources: list[Events] = [_RouteEvents()]
    with suppress(OSError):  # A kernel without nf_tables has only legacy rules.
        sources.append(Events(NETLINK_NETFILTER, _NFTABLES_GROUP))
    with suppress(OSError):  # A kernel without XFRM has no policies to lose.
        sources.append(_PolicyEvents(xfrm.PROTOCOL, _XFRM_POLICY_GROUP))
    return sources


def legacy_sizes() -> list[bytes]:
    """The number and size of each legacy table's rules. It takes microseconds, and starts no program."""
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
                    _LIBC.getsockopt(asking.fileno(), level, _GET_INFO, info, ctypes.byref(size))
                sizes.append(info.raw)
    return sizes
