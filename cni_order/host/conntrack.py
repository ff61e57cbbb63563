"""Forgetting flows. One keeps its translation, or its lack of one, for as long as its client keeps sending."""

from __future__ import annotations

import errno
import struct
from collections.abc import Callable, Collection
from contextlib import suppress

from ..spec.addresses import Cidr
from .netns import Netns
from .nlsocket import DUMP, HEADER, NETFILTER, NetlinkSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_GET, _DELETE = 0x101, 0x102
_UDP = 17
_STATUS = struct.pack("=HH", 8, 3)  # How CTA_STATUS begins.
_IPS_SEEN_REPLY, _IPS_DST_NAT = 0x2, 0x20
_NOT_IN_KERNEL = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


def forget_mapped_udp(host: Netns, ips: Collection[str]) -> None:
    """The UDP flows that a port mapping sent to one of the addresses."""

    def is_mapped(entry: Any) -> bool:
        source, protocol, _ = _ends(entry, "CTA_TUPLE_REPLY")
        return protocol == _UDP and bool(entry.get_attr("CTA_STATUS") & _IPS_DST_NAT) and source in ips

    packed = [Cidr.host(ip).packed for ip in ips]
    _forget(host, lambda data: any(address in data for address in packed), is_mapped)


def forget_unanswered(host: Netns, ips: Collection[str], ports: Collection[int]) -> None:
    """The flows from one of the addresses, or to one of the ports, that have had no reply and so lose nothing."""

    def may_be_unanswered(data: bytes) -> bool:
        return any(not rest[3] & _IPS_SEEN_REPLY for rest in data.split(_STATUS)[1:] if len(rest) > 3)

    def is_unanswered(entry: Any) -> bool:
        source, _, port = _ends(entry, "CTA_TUPLE_ORIG")
        return not entry.get_attr("CTA_STATUS") & _IPS_SEEN_REPLY and (source in ips or port in ports)

    _forget(host, may_be_unanswered, is_unanswered)


def _ends(entry: Any, direction: str) -> tuple[str, int, int | None]:
    """The source address, protocol and destination port."""
    ends, protocol = (entry.get_attr(direction).get_attr(part) for part in ("CTA_TUPLE_IP", "CTA_TUPLE_PROTO"))
    source = ends.get_attr("CTA_IP_V4_SRC") or ends.get_attr("CTA_IP_V6_SRC")
    return source, protocol.get_attr("CTA_PROTO_NUM"), protocol.get_attr("CTA_PROTO_DST_PORT")


def _forget(host: Netns, may_match: Callable[[bytes], bool], matches: Callable[[Any], bool]) -> None:
    try:
        socket = NetlinkSocket(NETFILTER, host)
        entries = socket.request(_GET, DUMP, bytes(4))
    except OSError as error:
        if error.errno in _NOT_IN_KERNEL:
            return
        raise
    # Decoding is what costs, and loading the decoder too, so pass over entries that can't match.
    for data in filter(may_match, entries):
        from .pyroute import decode, nfct_msg

        if matches(decode(nfct_msg(), data)):
            with suppress(FileNotFoundError):  # It has just expired.
                socket.request(_DELETE, 0, data[HEADER.size :])  # An entry's own description, with its ID, deletes it.
