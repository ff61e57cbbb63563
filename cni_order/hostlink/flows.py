"""Forgetting the tracked connections that a link's present settings would send elsewhere.

A connection keeps its translation and its marks for as long as packets keep coming, whatever the rules say by then.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ..host.netns import Netns
from ..host.nlattr import attributes
from ..host.nlsocket import DUMP, HEADER, NETFILTER, NetlinkSocket
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.value import value
from .plan import is_within

_GET, _DELETE = 0x101, 0x102
_PROTOCOLS = {b"\x06": "tcp", b"\x11": "udp"}


@value
class Flow:
    """`server` is who answers: `dialled`, unless that was translated."""

    protocol: str
    client: Cidr
    dialled: tuple[Cidr, int]
    server: tuple[Cidr, int]


def is_stale(flow: Flow, old: LinkPlan, new: LinkPlan) -> bool:
    address, port = flow.dialled
    if flow.client not in new.container:
        return address in new.container and is_within(flow.client, old.clients) > is_within(flow.client, new.clients)
    if address not in new.fixed:
        return is_within(address, old.routes) > is_within(address, new.routes + new.host)
    was, now = (
        {(one.target, one.target_port) for one in plan.services if (one.port, one.protocol) == (port, flow.protocol)}
        for plan in (old, new)
    )
    # A UDP client that began while the rule was missing would never get through.
    return flow.server not in now and bool(flow.server in was or (now and flow.protocol == "udp"))


def forget_stale(host: Netns, changes: Iterable[tuple[LinkPlan, LinkPlan]]) -> None:
    """`changes` holds each link's old and new plan, which may be the same."""
    by_address = {address: plans for plans in changes for address in plans[1].container}
    if not by_address:
        return
    socket = NetlinkSocket(NETFILTER, host)
    for data in socket.request(_GET, DUMP, bytes(4)):
        flow = _read(data)
        ends = (by_address[address] for address in (flow.client, flow.dialled[0]) if address in by_address)
        if any(is_stale(flow, *plans) for plans in ends):
            with suppress(FileNotFoundError):  # It has just expired.
                socket.request(_DELETE, 0, data[HEADER.size :])


def _read(data: bytes) -> Flow:
    entry, directions = attributes(data, HEADER.size + 4), []
    for direction in (attributes(entry[1]), attributes(entry[2])):
        addresses = [Cidr(packed, len(packed) * 8) for _, packed in sorted(attributes(direction[1]).items())]
        protocol = attributes(direction[2])
        ports = [int.from_bytes(protocol.get(kind, b""), "big") for kind in (2, 3)]
        directions.append(list(zip(addresses, ports, strict=True)))
    (client, dialled), (server, _) = directions
    return Flow(_PROTOCOLS.get(protocol[1], ""), client[0], dialled, server)
