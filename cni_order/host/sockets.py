"""Ending a TCP connection of the host's, as `ss --kill` does."""

from __future__ import annotations

import struct
from _socket import IPPROTO_TCP
from contextlib import suppress

from ..spec.addresses import Cidr
from .netlink import NetlinkSocket
from .netns import Netns

_SOCKET_DIAGNOSIS, _FIND, _DESTROY = 4, 20, 21
_STATE, _COOKIE, _LISTENING = 17, slice(60, 68), 10  # The first two are places in the kernel's answer.
_EVERY_STATE = _NO_COOKIE = b"\xff" * 4


def end_connection(host: Netns, own: tuple[Cidr, int], peer: tuple[Cidr, int]) -> None:
    """Reset the connection between two addresses and ports, if the host has it and the kernel can end one."""
    ends = struct.pack("!HH16s16s4x", own[1], peer[1], own[0].packed, peer[0].packed)
    request = struct.pack("=BB2x", own[0].family, IPPROTO_TCP) + _EVERY_STATE + ends
    with suppress(OSError):
        socket = NetlinkSocket(_SOCKET_DIAGNOSIS, host)
        (found,) = socket.request(_FIND, 0, request + _NO_COOKIE * 2)
        # The kernel falls back on a socket that listens on the port, and that one must stay.
        if found[_STATE] != _LISTENING:
            socket.request(_DESTROY, 0, request + found[_COOKIE])
