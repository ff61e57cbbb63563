"""Keeping packets that arrive on another interface away from the host's 127.0.0.0/8.

portmap turns `route_localnet` on so that the host can dial a host port at 127.0.0.1, and with that containers or the
LAN can dial whatever listens there. XFRM policies stop them. Since those see addresses as they were before NAT, they
also cover a port that is published on 127.0.0.1, and leave alone what is translated *to* the loopback on purpose.
"""

from __future__ import annotations

from _socket import AF_INET
from contextlib import suppress

from ..spec.addresses import IPV4_LOOPBACK, Cidr
from . import xfrm
from .netlink import CREATE_NEW, NETLINK_ROUTE, NetlinkSocket, attribute
from .netns import Netns
from .rtmessages import FIB_RULE_HDR, FR_ACT_NOP, FRA_PRIORITY, RTM_DELRULE, RTM_NEWRULE

_ANYWHERE = Cidr.everything(4)
POLICIES = (
    xfrm.Policy(xfrm.DELIVERED, IPV4_LOOPBACK, IPV4_LOOPBACK, blocks=False),
    xfrm.Policy(xfrm.DELIVERED, _ANYWHERE, IPV4_LOOPBACK, blocks=True, priority=1),
    xfrm.Policy(xfrm.FORWARDED, _ANYWHERE, IPV4_LOOPBACK, blocks=True),
)
_BRIEF_RULE_PRIORITY = 0x636E69  # "cni" in ASCII, which no other rule is likely to have.


def is_shut(host: Netns) -> bool:
    """Whether the host has all the policies that keep outside packets from its loopback. Without XFRM, OSError."""
    return not xfrm.missing(host, POLICIES)


def shut(host: Netns) -> bool:
    """Keep outside packets from the host's loopback, and return whether that is now so. It fails only without XFRM."""
    try:
        if not is_shut(host):
            with suppress(OSError):  # The policies are worth having without that.
                _refuse_forged_sources(host)
            xfrm.add(host, POLICIES)
    except OSError:
        return False
    return True


def _refuse_forged_sources(host: Netns) -> None:
    """Have the kernel drop a packet from outside that claims a source such as 127.0.0.2, which the first policy passes.

    It does so only once the host has had a routing rule of its own, however briefly. Until then it compares a source
    with the interfaces' addresses alone.
    """
    socket = NetlinkSocket(NETLINK_ROUTE, host)
    rule = FIB_RULE_HDR.pack(AF_INET, 0, FR_ACT_NOP, 0) + attribute(FRA_PRIORITY, _BRIEF_RULE_PRIORITY)
    with suppress(FileExistsError):  # Another call is doing the same.
        socket.request(RTM_NEWRULE, CREATE_NEW, rule)
    with suppress(FileNotFoundError):
        socket.request(RTM_DELRULE, 0, rule)
