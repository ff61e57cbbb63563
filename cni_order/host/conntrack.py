"""Forgetting the UDP flows that a port mapping sent to an address."""

from __future__ import annotations

import errno
from collections.abc import Collection

from ..spec.addresses import Cidr
from .netns import Netns
from .nlsocket import DUMP, HEADER, NETFILTER, NetlinkSocket

_GET, _DELETE = 0x101, 0x102
_UDP = 17
_IPS_DST_NAT = 0x20
_NOT_IN_KERNEL = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


def forget_mapped_udp(host: Netns, ips: Collection[str]) -> None:
    """A tracked flow keeps its translation for as long as its client keeps sending, rules or no rules."""
    addresses = [Cidr.host(ip) for ip in ips]
    try:
        socket = NetlinkSocket(NETFILTER, host)
        entries = socket.request(_GET, DUMP, bytes(4))
    except OSError as error:
        if error.errno in _NOT_IN_KERNEL:
            return
        raise
    # Decoding is what costs, and loading the decoder too, so pass over entries that can't be ours.
    for data in entries:
        if any(address.packed in data for address in addresses):
            _forget_if_mapped(socket, data, ips)


def _forget_if_mapped(socket: NetlinkSocket, data: bytes, ips: Collection[str]) -> None:
    from .pyroute import decode, nfct_msg

    entry = decode(nfct_msg(), data)
    reply = entry.get_attr("CTA_TUPLE_REPLY")
    ends = reply.get_attr("CTA_TUPLE_IP")
    if (
        reply.get_attr("CTA_TUPLE_PROTO").get_attr("CTA_PROTO_NUM") == _UDP
        and entry.get_attr("CTA_STATUS") & _IPS_DST_NAT
        and (ends.get_attr("CTA_IP_V4_SRC") or ends.get_attr("CTA_IP_V6_SRC")) in ips
    ):
        try:
            socket.request(_DELETE, 0, data[HEADER.size :])  # An entry's own description, with its ID, deletes it.
        except FileNotFoundError:
            return  # It has just expired.
