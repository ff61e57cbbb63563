"""The sockets that listen on the host, for `why` and `doctor`."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Any

from pyroute2 import NetlinkError
from pyroute2.netlink.diag import SS_CLOSE, SS_LISTEN, DiagSocket

from ...spec.addresses import LOOPBACKS, Cidr
from ...spec.value import value

LO_INDEX = 1


@value
class Listener:
    """A socket of the host that takes connections or datagrams."""

    address: Cidr
    port: int
    protocol: str
    device: int = 0  # The index of the interface that it is bound to.
    both_families: bool = False
    inode: int = 0

    def takes(self, address: Cidr) -> bool:
        """Whether it would take what is sent to this address, leaving aside any device that it is bound to."""
        is_wildcard = not any(self.address.packed) and (self.both_families or self.address.version == address.version)
        return is_wildcard or self.address == address

    @property
    def is_local(self) -> bool:
        """Whether only the host itself can reach it, as it is bound to lo or to a loopback address."""
        return self.device == LO_INDEX or self.address.is_within(LOOPBACKS)


def listeners() -> list[Listener] | None:
    """The host's listening TCP and unconnected UDP sockets. None if the kernel lacks the modules that list them.

    /proc would do without those, but doesn't say to which device a socket is bound.
    """
    kinds = (("tcp", socket.IPPROTO_TCP, SS_LISTEN), ("udp", socket.IPPROTO_UDP, SS_CLOSE))
    with suppress(OSError, NetlinkError), DiagSocket() as diag:
        diag.bind()
        return [
            _read_listener(message, protocol)
            for protocol, number, state in kinds
            for family in (socket.AF_INET, socket.AF_INET6)
            for message in diag.get_sock_stats(family, 1 << state, number)
        ]
    return None


def _read_listener(message: Any, protocol: str) -> Listener:
    """A listener from one sock_diag message. An IPv4 address in IPv6 form counts as IPv4."""
    ip = message["idiag_src"]
    return Listener(
        address=Cidr.host(ip.removeprefix("::ffff:") if "." in ip else ip),
        port=message["idiag_sport"],
        protocol=protocol,
        device=message["idiag_if"],
        both_families=message.get_attr("INET_DIAG_SKV6ONLY") == 0,
        inode=message["idiag_inode"],
    )
