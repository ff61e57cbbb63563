"""Forgetting flows. One keeps its translation, or its lack of one, for as long as its client keeps sending."""

from __future__ import annotations

import errno
from collections.abc import Callable, Collection
from contextlib import suppress

from ..spec.addresses import Cidr
from ..spec.value import value
from .netns import Netns
from .nlattr import attribute, attributes
from .nlsocket import DUMP, HEADER, NETFILTER, NetlinkSocket

_GET, _DELETE = 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _STATUS_MASK = 1, 2, 3, 26
_SEEN_REPLY, _DST_NAT = 0x2, 0x20
_PROTOCOLS = {b"\x06": "tcp", b"\x11": "udp"}
# Linux heeds this from 5.15 on.
_UNANSWERED = attribute(_STATUS, bytes(4)) + attribute(_STATUS_MASK, _SEEN_REPLY.to_bytes(4, "big"))
_NOT_IN_KERNEL = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


@value
class Flow:
    """`server` is who answers: `dialled`, unless that was translated."""

    protocol: str
    client: Cidr
    dialled: tuple[Cidr, int]
    server: tuple[Cidr, int]
    status: int

    @property
    def answered(self) -> bool:
        return bool(self.status & _SEEN_REPLY)


def forget_mapped_udp(host: Netns, ips: Collection[str]) -> None:
    """The UDP flows that a port mapping sent to one of the addresses."""

    def is_mapped(flow: Flow) -> bool:
        return flow.protocol == "udp" and bool(flow.status & _DST_NAT) and flow.server[0].ip in ips

    packed = [Cidr.host(ip).packed for ip in ips]
    forget(host, is_mapped, lambda data: any(address in data for address in packed))


def forget_unanswered(host: Netns, ips: Collection[str], ports: Collection[int]) -> None:
    """The flows from one of the addresses, or to one of the ports, that have had no reply and so lose nothing."""
    forget(host, lambda flow: flow.client.ip in ips or flow.dialled[1] in ports, is_unanswered)


def is_unanswered(entry: bytes) -> bool:
    return not attributes(entry, HEADER.size + 4)[_STATUS][-1] & _SEEN_REPLY


def forget(host: Netns, is_stale: Callable[[Flow], bool], may_be: Callable[[bytes], bool] = bool) -> None:
    """Decoding is what costs, so `may_be` passes over an entry by its bytes."""
    try:
        socket = NetlinkSocket(NETFILTER, host)
        entries = socket.request(_GET, DUMP, bytes(4) + (_UNANSWERED if may_be is is_unanswered else b""))
    except OSError as error:
        if error.errno in _NOT_IN_KERNEL:
            return
        raise
    for data in entries:
        if may_be(data) and is_stale(_read(data)):
            with suppress(FileNotFoundError):  # It has just expired.
                socket.request(_DELETE, 0, data[HEADER.size :])  # An entry's own description, with its ID, deletes it.


def _read(data: bytes) -> Flow:
    entry, directions = attributes(data, HEADER.size + 4), []
    for direction in (attributes(entry[_ORIGINAL]), attributes(entry[_REPLY])):
        addresses = [Cidr(packed, len(packed) * 8) for _, packed in sorted(attributes(direction[1]).items())]
        protocol = attributes(direction[2])
        ports = [int.from_bytes(protocol.get(kind, b""), "big") for kind in (2, 3)]
        directions.append(list(zip(addresses, ports, strict=True)))
    (client, dialled), (server, _) = directions
    return Flow(_PROTOCOLS.get(protocol[1], ""), client[0], dialled, server, int.from_bytes(entry[_STATUS], "big"))
