"""The traffic-control filters that hold a link's guard."""

from __future__ import annotations

import errno

from .netlink import Rtnetlink

INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3
QDISC = "clsact"


def attach(netlink: Rtnetlink, index: int, programs: dict[int, bytes]) -> bool:
    """One for each side. False if this kernel lacks sch_ingress or cls_bpf."""
    try:
        netlink.add_qdisc(index, QDISC)
        for side, program in programs.items():
            netlink.set_filter(index, side, program)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP):
            raise
        return False
    return True
