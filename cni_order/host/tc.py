"""The traffic-control filters that hold a link's guard."""

from __future__ import annotations

import errno
import struct

from .netlink import CREATE_OR_REPLACE, NLM_F_DUMP, attribute
from .rtnetlink import Rtnetlink

INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3
QDISC = "clsact"
_NEW_QDISC, _NEW_FILTER, _GET_FILTER = 36, 44, 46
_KIND, _OPTIONS = 1, 2
_LENGTH, _INSTRUCTIONS, _DESCRIPTOR, _NAME, _FLAGS, _DIRECT_ACTION = 4, 5, 6, 7, 8, 1
_HEAD = struct.Struct("=4xiIII")  # Index, handle, parent, and priority with protocol.
_ALL_PROTOCOLS = struct.unpack("=H", b"\0\3")[0]
_MARKER_NAME = attribute(_NAME, "cni-order-unjudged")


def attach(netlink: Rtnetlink, index: int, programs: dict[int, bytes]) -> bool:
    """Make a classic BPF program the first filter of each side. False if this kernel lacks sch_ingress or cls_bpf."""
    try:
        qdisc = _HEAD.pack(index, 0xFFFF0000, 0xFFFFFFF1, 0) + attribute(_KIND, QDISC)
        netlink.socket.request(_NEW_QDISC, CREATE_OR_REPLACE, qdisc)
        for side, program in programs.items():
            length = attribute(_LENGTH, struct.pack("=H", len(program) // 8))
            _set_filter(netlink, index, side, 1, length + attribute(_INSTRUCTIONS, program))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
            raise
        return False
    return True


def attach_marker(netlink: Rtnetlink, index: int, descriptor: int) -> None:
    """Make a loaded eBPF program the second filter for what arrives."""
    _set_filter(netlink, index, INGRESS, 2, attribute(_DESCRIPTOR, descriptor) + _MARKER_NAME)


def has_program(netlink: Rtnetlink, index: int, side: int, program: bytes) -> bool:
    return _has_filter(netlink, index, side, attribute(_INSTRUCTIONS, program))


def has_marker(netlink: Rtnetlink, index: int) -> bool:
    return _has_filter(netlink, index, INGRESS, _MARKER_NAME)


def _set_filter(netlink: Rtnetlink, index: int, side: int, priority: int, program: bytes) -> None:
    """It takes the place of our earlier one at a stroke."""
    head = _HEAD.pack(index, 1, side, priority << 16 | _ALL_PROTOCOLS)
    options = attribute(_OPTIONS, program + attribute(_FLAGS, _DIRECT_ACTION))
    netlink.socket.request(_NEW_FILTER, CREATE_OR_REPLACE, head + attribute(_KIND, "bpf") + options)


def _has_filter(netlink: Rtnetlink, index: int, side: int, holding: bytes) -> bool:
    return bool(netlink.socket.request(_GET_FILTER, NLM_F_DUMP, _HEAD.pack(index, 0, side, 0), holding))
