"""Ending a TCP connection of the host's, as `ss --kill` does."""

from __future__ import annotations

import struct
from _socket import IPPROTO_TCP
from contextlib import suppress

from ..spec.addresses import Cidr
from .netlink import NETLINK_SOCK_DIAG, NetlinkSocket
from .netns import Netns

# <linux/sock_diag.h> and <linux/inet_diag.h>
SOCK_DIAG_BY_FAMILY = 20
SOCK_DESTROY = 21
_TCP_LISTEN = 10
_EVERY_STATE = b"\xff" * 4
_NO_COOKIE = b"\xff" * 8

# Places in the kernel's answer, which is a netlink header and a struct inet_diag_msg.
_STATE = 17
_COOKIE = slice(60, 68)


def end_connection(host: Netns, local: tuple[Cidr, int], peer: tuple[Cidr, int]) -> None:
    """Reset the host's TCP connection between two addresses and ports, if it has it and the kernel can end one."""
    ends = struct.pack("!HH16s16s4x", local[1], peer[1], local[0].packed, peer[0].packed)
    request = struct.pack("=BB2x", local[0].family, IPPROTO_TCP) + _EVERY_STATE + ends
    with suppress(OSError):
        socket = NetlinkSocket(NETLINK_SOCK_DIAG, host)
        (answer,) = socket.request(SOCK_DIAG_BY_FAMILY, 0, request + _NO_COOKIE)
        # The kernel falls back on a socket that listens on the port, and that one must stay.
        if answer[_STATE] != _TCP_LISTEN:
            socket.request(SOCK_DESTROY, 0, request + answer[_COOKIE])
