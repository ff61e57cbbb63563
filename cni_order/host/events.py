"""Learning that the firewall or a link has lost something: from netlink events, and for legacy iptables by asking."""

from __future__ import annotations

import ctypes
import errno
import socket
import struct
from contextlib import suppress

from .nlsocket import HEADER, NETFILTER, ROUTE

_SOL_NETLINK, _ADD_MEMBERSHIP = 270, 1
# Links, queueing disciplines, and each family's addresses, routes and routing rules.
_ROUTE_GROUPS, _NFTABLES_GROUPS = (1, 4, 5, 7, 8, 9, 11, 19), (7,)
_NEWLINK, _IFF_UP, _NEW_DEVICE = 16, 0x1, 0xFFFFFFFF
_ROUTE_DELETIONS = (17, 21, 25, 33, 37, 45)  # Of a link, address, route, rule, discipline or filter.
_NFTABLES_DELETIONS = (0xA02, 0xA05, 0xA08, 0xA0B, 0xA0E)  # Of a table, chain, rule, set or element.
_GET_INFO, _INFO_SIZE = 64, 84


class Events:
    """One netlink socket, which `select` can wait for."""

    def __init__(self, protocol: int, groups: tuple[int, ...]) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        self._socket.bind((0, 0))
        for group in groups:
            self._socket.setsockopt(_SOL_NETLINK, _ADD_MEMBERSHIP, group)

    def fileno(self) -> int:
        return self._socket.fileno()

    def take_losses(self) -> bool:
        """Read what has arrived, and say whether any of it tells of a loss."""
        lost = False
        for _ in range(1000):  # A stream without end must not keep the caller from acting.
            try:
                data = self._socket.recv(1 << 17)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                lost = True  # Events were dropped, and they may have been any.
            else:
                lost = lost or _tells_of_loss(data)
        return lost


def _tells_of_loss(data: bytes) -> bool:
    offset = 0
    while offset < len(data):
        length, kind, *_ = HEADER.unpack_from(data, offset)
        if kind in _ROUTE_DELETIONS or kind in _NFTABLES_DELETIONS:
            return True
        if kind == _NEWLINK:
            flags, changed = struct.unpack_from("=8xII", data, offset + HEADER.size)
            if changed != _NEW_DEVICE and changed & _IFF_UP and not flags & _IFF_UP:
                return True
        offset += (length + 3) & ~3
    return False


def subscribe() -> list[Events]:
    sources = [Events(ROUTE, _ROUTE_GROUPS)]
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
