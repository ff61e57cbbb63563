"""Learning what the host has lost: from netlink events, and for legacy iptables by asking."""

from __future__ import annotations

import ctypes
import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from ..spec.addresses import Cidr, RoutingRule
from ..spec.value import value
from .netlink import HEADER, IFF_UP, IFLA_IFNAME, LINK, NETFILTER, ROUTE, Rtnetlink, attributes, number, text
from .netns import Netns

_SOL_NETLINK, _ADD_MEMBERSHIP, _RCVBUFFORCE = 270, 1, 33
# A transaction's events come all at once, and kube-proxy's has tens of thousands. Only what waits takes memory.
_BACKLOG = 64 << 20
# Links, queueing disciplines, and each family's addresses, routes and routing rules.
_ROUTE_GROUPS, _NFTABLES_GROUPS = (1, 4, 5, 7, 8, 9, 11, 19), (7,)
_NEWLINK, _DELLINK, _NEWADDR, _DELADDR, _DELROUTE, _DELRULE, _DELQDISC, _DELFILTER = 16, 17, 20, 21, 25, 33, 37, 45
_NFTABLES_DELETIONS = (0xA02, 0xA05, 0xA08, 0xA0B, 0xA0E)  # Of a table, chain, rule, set or element.
_NEWCHAIN, _CHAIN_NAME = 0xA03, 3
_NEW_DEVICE = 0xFFFFFFFF
_INDEX = struct.Struct("=4xi")  # How a message about an address, a discipline or a filter begins.
_ROUTE_SIZE, _IFA_ADDRESS, _IFA_LOCAL, _RTA_OIF, _FRA_PRIORITY, _TABLE = 12, 1, 2, 4, 6, 15
_GET_INFO, _INFO_SIZE = 64, 84


@value
class Event:
    """Something is gone or down, unless it is an address that is `gained`. Only the fields that apply are set."""

    device: str = ""  # Empty too if the device has gone since, which is an event of its own.
    address: Cidr | None = None
    gained: bool = False
    table: int = 0  # Of a route.
    rule: RoutingRule | None = None
    firewall: bytes = b""  # nftables' messages, of any kind. There are too many to decode.
    unknown: bool = False  # The kernel dropped events, and they may have been any.

    def deletes(self, word: bytes) -> bool:
        """Whether nftables lost something with this in its name, in its table's or chain's, or in a rule's text."""
        if word not in self.firewall:
            return False
        return any(kind in _NFTABLES_DELETIONS and word in body for kind, body in _messages(self.firewall))

    @property
    def sets_filter_policy(self) -> bool:
        """Whether iptables' INPUT or FORWARD has been made, or given another policy."""
        names = (b"INPUT\0", b"FORWARD\0")
        if not any(name in self.firewall for name in names):
            return False
        chains = (body for kind, body in _messages(self.firewall) if kind == _NEWCHAIN and b"filter\0" in body)
        return any(attributes(body, 4).get(_CHAIN_NAME) in names for body in chains)


class Events:
    """One netlink socket, which `select` can wait for."""

    def __init__(self, protocol: int, groups: tuple[int, ...]) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        self._socket.bind((0, 0))
        with suppress(PermissionError):  # In a user namespace.
            self._socket.setsockopt(socket.SOL_SOCKET, _RCVBUFFORCE, _BACKLOG)
        for group in groups:
            self._socket.setsockopt(_SOL_NETLINK, _ADD_MEMBERSHIP, group)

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


class _RouteEvents(Events):
    """It remembers the host's addresses, since the kernel announces one that is refreshed just like a new one."""

    def __init__(self, host: Netns) -> None:
        super().__init__(ROUTE, _ROUTE_GROUPS)
        self._netlink = Rtnetlink(host)
        self._addresses = set(self._netlink.addresses())

    def take(self) -> Iterator[Event]:
        for event in super().take():
            if event.unknown:
                self._addresses = set(self._netlink.addresses())
            yield event

    def _read(self, data: bytes) -> Iterator[Event]:
        for kind, body in _messages(data):
            if kind in (_NEWADDR, _DELADDR):
                yield from self._address(body, gained=kind == _NEWADDR)
            elif event := _loss(kind, body):
                yield event

    def _address(self, body: bytes, *, gained: bool) -> Iterator[Event]:
        (index,), fields = _INDEX.unpack_from(body), attributes(body, _INDEX.size)
        packed = fields.get(_IFA_LOCAL) or fields[_IFA_ADDRESS]
        address = Cidr(packed, len(packed) * 8)
        if not (gained and (index, address) in self._addresses):
            (self._addresses.add if gained else self._addresses.discard)((index, address))
            yield Event(_name(index), address, gained)


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        length, kind, *_ = HEADER.unpack_from(data, offset)
        yield kind, data[offset + HEADER.size : offset + length]
        offset += (length + 3) & ~3


def _loss(kind: int, body: bytes) -> Event | None:
    if kind in (_NEWLINK, _DELLINK):
        _, flags, changed = LINK.unpack_from(body)
        if kind == _DELLINK or (changed != _NEW_DEVICE and changed & IFF_UP and not flags & IFF_UP):
            return Event(text(attributes(body, LINK.size).get(IFLA_IFNAME)))
    if kind in (_DELQDISC, _DELFILTER):
        return Event(_name(*_INDEX.unpack_from(body)))
    if kind in (_DELROUTE, _DELRULE):
        fields = attributes(body, _ROUTE_SIZE)
        table = number(fields.get(_TABLE))
        if kind == _DELROUTE:
            return Event(_name(number(fields.get(_RTA_OIF))), table=table)
        version = 4 if body[0] == socket.AF_INET else 6
        return Event(rule=RoutingRule(version, number(fields.get(_FRA_PRIORITY)), table))
    return None


def _name(index: int) -> str:
    with suppress(OSError, OverflowError):
        return socket.if_indextoname(index)
    return ""


def subscribe(host: Netns) -> list[Events]:
    sources: list[Events] = [_RouteEvents(host)]
    with suppress(OSError):  # A kernel without nf_tables has only legacy rules.
        sources.append(Events(NETFILTER, _NFTABLES_GROUPS))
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


_LIBC = ctypes.CDLL(None)
