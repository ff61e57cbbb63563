"""The traffic-control filters that hold a link's guard."""

from __future__ import annotations

import errno
import struct

from .netlink import CREATE_OR_REPLACE, NLM_F_DUMP, attribute
from .rtnetlink import Rtnetlink

# <linux/rtnetlink.h>
RTM_NEWQDISC = 36
RTM_NEWTFILTER = 44
RTM_GETTFILTER = 46
TCA_KIND = 1
TCA_OPTIONS = 2
_TCMSG = struct.Struct("=4xiIII")  # Index, handle, parent, and priority with protocol.

# <linux/pkt_cls.h>
TCA_BPF_OPS_LEN = 4
TCA_BPF_OPS = 5
TCA_BPF_FD = 6
TCA_BPF_NAME = 7
TCA_BPF_FLAGS = 8
TCA_BPF_FLAG_ACT_DIRECT = 1

# <linux/pkt_sched.h>. The two sides of a link are the parents that its filters can have.
TC_H_CLSACT = 0xFFFFFFF1
INGRESS = 0xFFFFFFF2
EGRESS = 0xFFFFFFF3
QDISC = "clsact"
_QDISC_HANDLE = 0xFFFF0000

_ALL_PROTOCOLS = struct.unpack("=H", b"\0\3")[0]  # ETH_P_ALL, in network byte order.
_MARKER_NAME = attribute(TCA_BPF_NAME, "cni-order-unjudged")


def attach(netlink: Rtnetlink, index: int, programs: dict[int, bytes]) -> bool:
    """Make each classic BPF program the first filter of its side of a link: INGRESS or EGRESS.

    Returns False if this kernel lacks sch_ingress or cls_bpf.
    """
    try:
        qdisc = _TCMSG.pack(index, _QDISC_HANDLE, TC_H_CLSACT, 0) + attribute(TCA_KIND, QDISC)
        netlink.socket.request(RTM_NEWQDISC, CREATE_OR_REPLACE, qdisc)
        for side, program in programs.items():
            length = attribute(TCA_BPF_OPS_LEN, struct.pack("=H", len(program) // 8))
            _set_filter(netlink, index, side, 1, length + attribute(TCA_BPF_OPS, program))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
            raise
        return False
    return True


def attach_marker(netlink: Rtnetlink, index: int, descriptor: int) -> None:
    """Make the loaded eBPF program that marks packets the second filter of what arrives on a link."""
    _set_filter(netlink, index, INGRESS, 2, attribute(TCA_BPF_FD, descriptor) + _MARKER_NAME)


def has_program(netlink: Rtnetlink, index: int, side: int, program: bytes) -> bool:
    """Whether one side of a link has a filter with exactly this classic BPF program."""
    return _has_filter(netlink, index, side, attribute(TCA_BPF_OPS, program))


def has_marker(netlink: Rtnetlink, index: int) -> bool:
    """Whether a link has the filter that `attach_marker` adds."""
    return _has_filter(netlink, index, INGRESS, _MARKER_NAME)


def _set_filter(netlink: Rtnetlink, index: int, side: int, priority: int, program: bytes) -> None:
    """Put a BPF filter on one side of a link, in one step in place of our earlier one with that priority.

    `program` is the packed attributes that give its code.
    """
    head = _TCMSG.pack(index, 1, side, priority << 16 | _ALL_PROTOCOLS)
    options = attribute(TCA_OPTIONS, program + attribute(TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT))
    netlink.socket.request(RTM_NEWTFILTER, CREATE_OR_REPLACE, head + attribute(TCA_KIND, "bpf") + options)


def _has_filter(netlink: Rtnetlink, index: int, side: int, holding: bytes) -> bool:
    """Whether one side of a link has a filter whose description has these bytes in it."""
    return bool(netlink.socket.request(RTM_GETTFILTER, NLM_F_DUMP, _TCMSG.pack(index, 0, side, 0), holding))
