"""XFRM policies, the kernel's IPsec filter, as a barrier that no firewall reload touches.

A policy sees a packet's addresses as they were before NAT, just before the packet is delivered or forwarded. Ours have
no transforms: they only pass or block. Where the kernel has sub-policies, ours are those. They are consulted before
any policy of the host's own, whatever its priority, and an IPsec daemon that flushes its policies leaves them alone.
"""

from __future__ import annotations

import errno
import struct
from _socket import AF_INET, AF_INET6
from collections.abc import Iterable

from ..spec.addresses import Cidr
from ..spec.value import comparable
from .netlink import NetlinkSocket, attribute
from .netns import Netns

PROTOCOL = 6
DELIVERED, FORWARDED = 0, 2  # Which packets a policy judges: `ip xfrm` says "dir in" and "dir fwd".
DELETE, FLUSH = 0x14, 0x1D
_GET, _UPDATE = 0x15, 0x19
_TYPE, _MARK = 16, 21
SUB_POLICY = attribute(_TYPE, struct.pack("=B5x", 1))
_SELECTOR = struct.Struct("=16s16s8xHBB12x")  # Destination, source, family, and the two prefix lengths.
_NO_LIMIT = 2**64 - 1


@comparable
class Policy:
    """What becomes of packets between two networks, or only of those with a mark. The lowest `priority` wins."""

    direction: int
    source: Cidr
    destination: Cidr
    blocks: bool
    priority: int = 0
    mark: tuple[int, int] | None = None  # Value and mask.

    @property
    def selector(self) -> bytes:
        source, destination = self.source, self.destination
        family = AF_INET if source.version == 4 else AF_INET6
        return _SELECTOR.pack(destination.packed, source.packed, family, destination.prefix, source.prefix)

    @property
    def mark_attribute(self) -> bytes:
        return attribute(_MARK, struct.pack("=II", *self.mark)) if self.mark else b""


def missing(host: Netns, policies: Iterable[Policy]) -> list[Policy]:
    """Those that the kernel doesn't have. It raises OSError if the kernel has no XFRM, or we may not ask."""
    socket, absent = NetlinkSocket(PROTOCOL, host), []
    for policy in policies:
        try:
            _request(socket, _GET, _identity(policy))
        except FileNotFoundError:
            absent.append(policy)
    return absent


def standing(host: Netns, policies: Iterable[Policy]) -> list[Policy]:
    """Those that the kernel has."""
    try:
        return [policy for policy in policies if not missing(host, [policy])]
    except OSError:
        return []


def add(host: Netns, policies: Iterable[Policy]) -> None:
    socket = NetlinkSocket(PROTOCOL, host)
    for policy in policies:
        lifetimes = struct.pack("=4Q64x", *[_NO_LIMIT] * 4)
        verdict = struct.pack("@I4xBB2x0Q", policy.priority, policy.direction, policy.blocks)
        _request(socket, _UPDATE, policy.selector + lifetimes + verdict + policy.mark_attribute)


def delete(host: Netns, policies: Iterable[Policy]) -> None:
    for policy in standing(host, policies):
        _request(NetlinkSocket(PROTOCOL, host), DELETE, _identity(policy))


def _identity(policy: Policy) -> bytes:
    return policy.selector + struct.pack("=4xB3x", policy.direction) + policy.mark_attribute


def _request(socket: NetlinkSocket, kind: int, message: bytes) -> None:
    try:
        socket.request(kind, 0, message + SUB_POLICY)
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is the answer of a kernel without sub-policies.
            raise
        socket.request(kind, 0, message)
