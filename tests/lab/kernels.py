"""Hosts that lack something. For what a kernel may lack, cni-order is made to ask for what no kernel has."""

import os
import sys
from contextlib import contextmanager

from .host import HOME, sh

NO_TC = "from cni_order.host import tc; tc.QDISC = 'absent'"
NO_XFRM = "from cni_order.host import xfrm; xfrm.PROTOCOL = 31"
NO_SUB_POLICIES = "from cni_order.host import xfrm; xfrm.SUB_POLICY = xfrm.attribute(16, bytes([9] + [0] * 5))"
NO_EBPF = "from cni_order.host import ebpf; ebpf._TC_CLASSIFIER = 9999"
NO_NFT_SOCKET = "from cni_order.hostlink import nftrules; nftrules.WILDCARD_SOCKET = 'socket absent 1'"


@contextmanager
def without_nft():
    """During the block, the lab's host has no working nft."""
    sh("mount --bind /dev/null /usr/sbin/nft")
    yield
    sh("umount /usr/sbin/nft")


def pretend(lab, lack):
    """From now on the lab runs the installed release with that line of Python run first."""
    (release,) = lab.executable.parent.parent.glob("lib/releases/*")
    lab.executable = HOME / "lacking/cni-order"
    lab.executable.parent.mkdir()
    lab.executable.write_text(
        f"#!{os.path.realpath(sys.executable)} -IS\nimport sys\nsys.path.append({str(release)!r})\n"
        f"{lack}\nfrom cni_order.__main__ import main\nsys.exit(main())\n"
    )
    lab.executable.chmod(0o755)
