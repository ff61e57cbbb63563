"""A blocking netlink socket that carries messages as bytes. pyroute2's own sockets need asyncio."""

from __future__ import annotations

import _socket
import os
import struct

from .netns import Netns

ROUTE, NETFILTER = 0, 12
REQUEST, ACK, DUMP, CREATE_NEW = 0x1, 0x4, 0x300, 0x600
HEADER = struct.Struct("=IHHII")
_ERROR, _DONE = 2, 3
_DUMP_INTERRUPTED = 0x10


class NetlinkSocket:
    def __init__(self, protocol: int, netns: Netns) -> None:
        with netns.entered():
            self._socket = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol)

    def request(self, kind: int, flags: int, payload: bytes) -> list[bytes]:
        """The replies, headers included. The kernel's refusal is an OSError."""
        flags |= REQUEST | (0 if flags == DUMP else ACK)
        for _ in range(10):  # A dump that overlaps a change may miss entries, and says so.
            self._socket.send(HEADER.pack(HEADER.size + len(payload), kind, flags, 0, 0) + payload)
            replies, consistent = self._receive()
            if consistent:
                break
        return replies

    def _receive(self) -> tuple[list[bytes], bool]:
        replies: list[bytes] = []
        consistent = True
        while True:
            data, offset = self._socket.recv(1 << 17), 0
            while offset < len(data):
                length, kind, flags, _, _ = HEADER.unpack_from(data, offset)
                consistent &= not flags & _DUMP_INTERRUPTED
                if kind in (_ERROR, _DONE):
                    if number := -struct.unpack_from("=i", data, offset + HEADER.size)[0]:
                        raise OSError(number, os.strerror(number))
                    return replies, consistent
                replies.append(data[offset : offset + length])
                offset += (length + 3) & ~3
