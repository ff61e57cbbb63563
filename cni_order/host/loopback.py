"""Keeping packets that arrive on another interface away from the host's 127.0.0.0/8.

portmap turns `route_localnet` on so that the host can dial a host port at 127.0.0.1, and with that containers or the
LAN can dial whatever listens there. XFRM policies stop them. Since those see addresses as they were before NAT, they
also cover a port that is published on 127.0.0.1, and leave alone what is translated *to* the loopback on purpose.
"""

from __future__ import annotations

import struct
from _socket import AF_INET
from contextlib import suppress

from ..spec.addresses import Cidr
from . import xfrm
from .netlink import CREATE_NEW, NETLINK_ROUTE, NetlinkSocket, attribute
from .netns import Netns

LOOPBACK, _ANYWHERE = Cidr.parse("127.0.0.0/8"), Cidr(bytes(4), 0)
POLICIES = (
    xfrm.Policy(xfrm.DELIVERED, LOOPBACK, LOOPBACK, blocks=False),
    xfrm.Policy(xfrm.DELIVERED, _ANYWHERE, LOOPBACK, blocks=True, priority=1),
    xfrm.Policy(xfrm.FORWARDED, _ANYWHERE, LOOPBACK, blocks=True),
)
_NEW_RULE, _DELETE_RULE, _DO_NOTHING, _PRIORITY = 32, 33, 3, 6


def is_shut(host: Netns) -> bool:
    """It raises OSError on a kernel that can't shut it."""
    return not xfrm.missing(host, POLICIES)


def shut(host: Netns) -> bool:
    """Shut it if it is open, and say whether it is shut now. That fails only on a kernel without XFRM."""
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
    rule = struct.pack("=B6xB4x", AF_INET, _DO_NOTHING) + attribute(_PRIORITY, 0x636E69)
    with suppress(FileExistsError):  # Another call is doing the same.
        socket.request(_NEW_RULE, CREATE_NEW, rule)
    with suppress(FileNotFoundError):
        socket.request(_DELETE_RULE, 0, rule)
