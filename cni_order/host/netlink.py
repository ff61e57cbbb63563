"""Netlink sockets and attributes, on which `rtnetlink`, `conntrack`, `nf_tables`, `tc` and `xfrm` are built.

A message is a header, then a fixed structure that depends on the message's type, then attributes. An attribute is a
length, a type and a value, and that value may itself consist of attributes. Constants have the names that the
kernel's headers give them; these are from <linux/netlink.h>.

We pack messages ourselves because loading pyroute2 takes longer than a whole ADD, and decoding thousands of messages
with it takes longer still. What only a command needs goes through pyroute2.
"""

from __future__ import annotations

import _socket
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from typing import Protocol

    class Namespace(Protocol):
        """A network namespace in which a socket can be made, such as a `netns.Netns`."""

        def entered(self) -> AbstractContextManager[None]:
            """A context in which this thread is inside the namespace."""


NETLINK_ROUTE = 0
NETLINK_SOCK_DIAG = 4
NETLINK_XFRM = 6
NETLINK_NETFILTER = 12

NLM_F_REQUEST = 0x1
NLM_F_ACK = 0x4
NLM_F_DUMP_INTR = 0x10
NLM_F_REPLACE = 0x100
NLM_F_EXCL = 0x200
NLM_F_DUMP = 0x300
NLM_F_CREATE = 0x400
CREATE_OR_REPLACE = NLM_F_CREATE | NLM_F_REPLACE
CREATE_NEW = NLM_F_CREATE | NLM_F_EXCL

NLMSG_ERROR = 2
NLMSG_DONE = 3

NLA_F_NESTED = 0x8000
NLA_TYPE_MASK = 0x3FFF

SOL_NETLINK = 270
NETLINK_GET_STRICT_CHK = 12

HEADER = struct.Struct("=IHHII")  # struct nlmsghdr: length, type, flags, sequence number and port.
NFGENMSG = struct.Struct("=B3x")  # The fixed part of every netfilter message: its address family.
_NLATTR = struct.Struct("=HH")  # Length and type.

_DUMP_ATTEMPTS = 10
_LONGEST_READ = 120_000  # Bytes. From 128 KiB, the C library would map and unmap memory for each read.


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """Pack one attribute. Text gets a closing NUL, and a number has 32 bits in this machine's byte order."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape") + b"\0"
    elif isinstance(value, int):
        value = struct.pack("=I", value)
    return _NLATTR.pack(_NLATTR.size + len(value), kind) + value + bytes(-len(value) % 4)


def attributes(data: bytes, offset: int = 0, *, until: int | None = None) -> dict[int, bytes]:
    """The values of the attributes that start at `offset`, by their types. It stops after one of the type `until`."""
    by_type = {}
    while offset + _NLATTR.size <= len(data) and until not in by_type:
        length, kind = _NLATTR.unpack_from(data, offset)
        by_type[kind & NLA_TYPE_MASK] = data[offset + _NLATTR.size : offset + length]
        offset += max(_NLATTR.size, (length + 3) & ~3)
    return by_type


def list_items(data: bytes) -> list[bytes]:
    """The values of a list of attributes, in order. They all have one type, so `attributes` would keep only one."""
    items = []
    offset = 0
    while offset + _NLATTR.size <= len(data):
        length, _ = _NLATTR.unpack_from(data, offset)
        items.append(data[offset + _NLATTR.size : offset + length])
        offset += max(_NLATTR.size, (length + 3) & ~3)
    return items


def text(value: bytes | None) -> str:
    """An attribute's value as text, up to its NUL. A missing attribute gives an empty string."""
    return (value or b"").partition(b"\0")[0].decode(errors="surrogateescape")


def number(value: bytes | None) -> int:
    """An attribute's value as a number of 32 bits in this machine's byte order. A missing attribute gives zero."""
    return int(struct.unpack("=I", value)[0]) if value else 0


class NetlinkSocket:
    """A socket of one netlink protocol in one network namespace, for requests that wait for their replies."""

    def __init__(self, protocol: int, netns: Namespace, *, strict: bool = False) -> None:
        """Open the socket. Only on a `strict` one does the kernel heed a dump's filter, such as one routing table."""
        with netns.entered():
            self._socket = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol)
        if strict:
            self._socket.setsockopt(SOL_NETLINK, NETLINK_GET_STRICT_CHK, 1)

    def fileno(self) -> int:
        """The socket's descriptor."""
        return self._socket.fileno()

    def request(self, kind: int, flags: int, payload: bytes, holding: bytes = b"") -> list[bytes]:
        """Send a message of type `kind`, and return the replies with their headers. A refusal raises OSError.

        Replies that don't have the bytes `holding` in them are left out, which spares decoding them.
        """
        if flags != NLM_F_DUMP:
            flags |= NLM_F_ACK
        message = HEADER.pack(HEADER.size + len(payload), kind, flags | NLM_F_REQUEST, 0, 0) + payload
        for _ in range(_DUMP_ATTEMPTS):  # A dump that overlaps a change may miss entries, and says so.
            self._socket.send(message)
            replies, interrupted = self._receive(holding)
            if not interrupted:
                break
        return replies

    def _receive(self, holding: bytes) -> tuple[list[bytes], bool]:
        """Read to the end of an answer. Returns the replies that have `holding`, and whether a change disturbed it."""
        replies: list[bytes] = []
        interrupted = False
        while True:
            data = self._socket.recv(_LONGEST_READ)
            offset = 0
            while offset < len(data):
                length, kind, flags, _, _ = HEADER.unpack_from(data, offset)
                if flags & NLM_F_DUMP_INTR:
                    interrupted = True
                if kind in (NLMSG_ERROR, NLMSG_DONE):
                    if error := -struct.unpack_from("=i", data, offset + HEADER.size)[0]:
                        raise OSError(error, os.strerror(error))
                    return replies, interrupted
                reply = data[offset : offset + length]
                if holding in reply:
                    replies.append(reply)
                offset += (length + 3) & ~3
