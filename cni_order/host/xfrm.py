"""XFRM policies, the kernel's IPsec filter, as a barrier that no firewall reload touches.

A policy sees a packet's addresses as they were before NAT, just before the packet is delivered or forwarded. Ours have
no transforms: they only pass or block. Where the kernel has sub-policies, ours are those. They are consulted before
any policy of the host's own, whatever its priority, and an IPsec daemon that flushes its policies leaves them alone.
"""

from __future__ import annotations

import errno
import struct
from collections.abc import Iterable

from ..spec.addresses import Cidr
from ..spec.value import comparable
from .netlink import NETLINK_XFRM, NetlinkSocket, attribute
from .netns import Netns

PROTOCOL = NETLINK_XFRM

# <linux/xfrm.h>
DELIVERED = 0  # XFRM_POLICY_IN: the policy judges packets for the host itself.
FORWARDED = 2  # XFRM_POLICY_FWD
XFRM_MSG_DELPOLICY = 0x14
XFRM_MSG_GETPOLICY = 0x15
XFRM_MSG_UPDPOLICY = 0x19
XFRM_MSG_FLUSHPOLICY = 0x1D
XFRMA_POLICY_TYPE = 16
XFRMA_MARK = 21
XFRM_POLICY_TYPE_SUB = 1

SUB_POLICY = attribute(XFRMA_POLICY_TYPE, struct.pack("=B5x", XFRM_POLICY_TYPE_SUB))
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
        """The packed struct xfrm_selector that matches the policy's two networks."""
        source, destination = self.source, self.destination
        return _SELECTOR.pack(destination.packed, source.packed, source.family, destination.prefix, source.prefix)

    @property
    def mark_attribute(self) -> bytes:
        """The packed attribute with the policy's mark, or no bytes if it has none."""
        return attribute(XFRMA_MARK, struct.pack("=II", *self.mark)) if self.mark else b""


def missing(host: Netns, policies: Iterable[Policy]) -> list[Policy]:
    """Those of the policies that the kernel doesn't have. Raises OSError if it has no XFRM, or we may not ask."""
    socket = NetlinkSocket(PROTOCOL, host)
    absent = []
    for policy in policies:
        try:
            _request(socket, XFRM_MSG_GETPOLICY, _identity(policy))
        except FileNotFoundError:
            absent.append(policy)
    return absent


def standing(host: Netns, policies: Iterable[Policy]) -> list[Policy]:
    """Those of the policies that the kernel has, which is none if it can't be asked."""
    try:
        return [policy for policy in policies if not missing(host, [policy])]
    except OSError:
        return []


def add(host: Netns, policies: Iterable[Policy]) -> None:
    """Add the policies to the kernel, each in place of any with the same networks, direction and mark."""
    socket = NetlinkSocket(PROTOCOL, host)
    for policy in policies:
        lifetimes = struct.pack("=4Q64x", *[_NO_LIMIT] * 4)
        verdict = struct.pack("@I4xBB2x0Q", policy.priority, policy.direction, policy.blocks)
        _request(socket, XFRM_MSG_UPDPOLICY, policy.selector + lifetimes + verdict + policy.mark_attribute)


def delete(host: Netns, policies: Iterable[Policy]) -> None:
    """Delete these XFRM policies from the host's netns, passing over any that aren't there."""
    for policy in standing(host, policies):
        _request(NetlinkSocket(PROTOCOL, host), XFRM_MSG_DELPOLICY, _identity(policy))


def _identity(policy: Policy) -> bytes:
    """The message by which the kernel finds a policy: its selector, direction and mark."""
    return policy.selector + struct.pack("=4xB3x", policy.direction) + policy.mark_attribute


def _request(socket: NetlinkSocket, kind: int, message: bytes) -> None:
    """Send a message about a policy as a sub-policy, or as an ordinary one if this kernel has no sub-policies."""
    try:
        socket.request(kind, 0, message + SUB_POLICY)
    except OSError as error:
        if error.errno != errno.EINVAL:  # That is the answer of a kernel without sub-policies.
            raise
        socket.request(kind, 0, message)
