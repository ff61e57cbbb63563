"""Classic BPF programs as traffic-control filters on a link. pyroute2 has no message for them."""

from __future__ import annotations

import errno
import struct

from .nlattr import attribute
from .nlsocket import DUMP, NetlinkSocket

INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3
QDISC = "clsact"
_NEWQDISC, _NEWFILTER, _GETFILTER = 36, 44, 46
_CREATE_OR_REPLACE = 0x500
_KIND, _OPTIONS, _OPS_LEN, _OPS, _FLAGS, _DIRECT_ACTION = 1, 2, 4, 5, 8, 1
_HEAD = struct.Struct("=4xiIII")  # Index, handle, parent, and priority with protocol.
_FIRST_FOR_ALL_PROTOCOLS = 1 << 16 | struct.unpack("=H", b"\0\3")[0]


class UnsupportedError(OSError):
    """This kernel lacks sch_ingress or cls_bpf."""


def attach(socket: NetlinkSocket, index: int, side: int, program: bytes) -> None:
    """The program takes the place of our earlier one at a stroke."""
    qdisc = _HEAD.pack(index, 0xFFFF0000, 0xFFFFFFF1, 0) + attribute(_KIND, QDISC)
    options = attribute(_OPS_LEN, struct.pack("=H", len(program) // 8)) + attribute(_OPS, program)
    described = attribute(_KIND, "bpf") + attribute(_OPTIONS, options + attribute(_FLAGS, _DIRECT_ACTION))
    try:
        socket.request(_NEWQDISC, _CREATE_OR_REPLACE, qdisc)
        socket.request(_NEWFILTER, _CREATE_OR_REPLACE, _HEAD.pack(index, 1, side, _FIRST_FOR_ALL_PROTOCOLS) + described)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EOPNOTSUPP):
            raise UnsupportedError(error.errno, "the kernel lacks sch_ingress or cls_bpf") from None
        raise


def is_attached(socket: NetlinkSocket, index: int, side: int, program: bytes) -> bool:
    wanted = attribute(_OPS, program)
    return any(wanted in data for data in socket.request(_GETFILTER, DUMP, _HEAD.pack(index, 0, side, 0)))
