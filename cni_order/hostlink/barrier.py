"""The XFRM policies that block a link's packets which no rule of ours has judged. There are four for the whole host.

The guard marks each packet that it can't judge by itself, and our nftables rules take that mark off. So while those
rules are gone, the mark stays on, and the packet is neither delivered nor forwarded.
"""

from __future__ import annotations

from contextlib import suppress

from ..host import xfrm
from ..host.netns import Netns
from ..spec.addresses import Cidr
from .policy import UNJUDGED, UNJUDGED_MASK

POLICIES = tuple(
    xfrm.Policy(direction, anywhere, anywhere, blocks=True, mark=(UNJUDGED, UNJUDGED_MASK))
    for anywhere in (Cidr.everything(4), Cidr.everything(6))
    for direction in (xfrm.DELIVERED, xfrm.FORWARDED)
)
_IN_WORDS = "the XFRM policies that keep links shut during a firewall reload"


def sync(host: Netns, write: bool) -> list[str]:
    """Say whether the host lacks any of the barrier's policies. With `write`, add them too.

    A kernel without XFRM has nothing to put right.
    """
    with suppress(OSError):
        if absent := xfrm.missing(host, POLICIES):
            if write:
                xfrm.add(host, absent)
            return [_IN_WORDS]
    return []


def is_possible(host: Netns) -> bool:
    """Whether this kernel has XFRM, and so can have the barrier."""
    try:
        xfrm.missing(host, POLICIES)
    except OSError:
        return False
    return True


def shared(host: Netns) -> list[str]:
    """A list that names the barrier's policies in words if the host has any of them, and is empty if not."""
    return [_IN_WORDS] if xfrm.standing(host, POLICIES) else []


def remove_shared(host: Netns) -> None:
    """Delete those of the barrier's policies that the host has."""
    xfrm.delete(host, POLICIES)
