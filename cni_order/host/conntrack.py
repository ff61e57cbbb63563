"""Deleting flows from the kernel's connection tracking.

A tracked flow keeps its translation, or its lack of one, for as long as its client keeps sending. So when NAT rules
come or go, the flows that they concern must be forgotten.

A busy host tracks hundreds of thousands of flows, so they are narrowed down in three steps: by a query that the kernel
applies if it can, by a look at each entry's bytes, and last by a test of the decoded `Flow`, which alone decides.
"""

from __future__ import annotations

import errno
from _socket import IPPROTO_TCP, IPPROTO_UDP
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

from ..spec.addresses import Cidr
from ..spec.value import value
from .netlink import (
    HEADER,
    NETLINK_NETFILTER,
    NFGENMSG,
    NLA_F_NESTED,
    NLM_F_DUMP,
    NetlinkSocket,
    attribute,
    attributes,
)
from .netns import Netns
from .rtmessages import FAMILY_OF_VERSION

# <linux/netfilter/nfnetlink_conntrack.h>. A message's type has NFNL_SUBSYS_CTNETLINK in its upper byte.
IPCTNL_MSG_CT_GET = 0x101
IPCTNL_MSG_CT_DELETE = 0x102
CTA_TUPLE_ORIG = 1
CTA_TUPLE_REPLY = 2
CTA_STATUS = 3
CTA_FILTER = 25
CTA_STATUS_MASK = 26
CTA_TUPLE_IP = 1
CTA_TUPLE_PROTO = 2
CTA_IP_V4_SRC = 1
CTA_PROTO_NUM = 1
CTA_PROTO_SRC_PORT = 2
CTA_PROTO_DST_PORT = 3
CTA_FILTER_ORIG_FLAGS = 1
CTA_FILTER_REPLY_FLAGS = 2

# <linux/netfilter/nf_conntrack_common.h>
IPS_SEEN_REPLY = 0x2
IPS_DST_NAT = 0x20

# Which fields a dump's filter compares, from the kernel's net/netfilter/nf_internals.h.
CTA_FILTER_F_CTA_IP_SRC = 0x1
CTA_FILTER_F_CTA_PROTO_NUM = 0x8
CTA_FILTER_F_CTA_PROTO_DST_PORT = 0x20

_PROTOCOL_NAMES = {IPPROTO_TCP: "tcp", IPPROTO_UDP: "udp"}
_ALL_FLOWS = NFGENMSG.pack(0)
_NOT_IN_KERNEL = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


@value
class Flow:
    """A tracked connection. `dialled` is the address and port that its client sent to, and `server` is who answers.

    The two differ only if the destination was translated.
    """

    protocol: str
    client: Cidr
    client_port: int
    dialled: tuple[Cidr, int]
    server: tuple[Cidr, int]
    status: int

    @property
    def answered(self) -> bool:
        """Whether the server has sent a packet back."""
        return bool(self.status & IPS_SEEN_REPLY)


def forget_mapped_udp(host: Netns, ips: Collection[str]) -> None:
    """Delete the UDP flows that a port mapping sent to one of these addresses."""

    def is_mapped(flow: Flow) -> bool:
        return flow.protocol == "udp" and bool(flow.status & IPS_DST_NAT) and flow.server[0].ip in ips

    addresses = [Cidr.host(ip) for ip in ips]
    for version in {address.version for address in addresses}:
        packed = [address.packed for address in addresses if address.version == version]
        # The kernel can filter by one address, but its comparison of IPv6 addresses has been the wrong way round.
        server = packed[0] if version == 4 and len(packed) == 1 else None
        query = _udp_query(version, server=server) + _status_query(IPS_DST_NAT, mask=IPS_DST_NAT)
        forget_flows(host, is_mapped, partial(_contains_any, packed), query)


def forget_udp_to(host: Netns, ports: Collection[int], versions: Iterable[int]) -> None:
    """Delete the UDP flows of these IP versions that dialled one of the ports, at any address."""
    port_attributes = {_destination_port(port) for port in ports}
    attribute_header = _destination_port(0)[:4]

    def dialled_a_port(flow: Flow) -> bool:
        return flow.protocol == "udp" and flow.dialled[1] in ports

    def has_a_port(entry: bytes) -> bool:
        """Whether an entry's bytes have one of the ports as the one dialled, which spares decoding the others."""
        start = entry.find(attribute_header)  # The original direction comes first.
        return entry[start : start + 8] in port_attributes

    only_port = min(ports) if len(ports) == 1 else None
    for version in versions:
        forget_flows(host, dialled_a_port, has_a_port, _udp_query(version, port=only_port))


def forget_unanswered(host: Netns, ips: Collection[str], ports: Collection[int]) -> None:
    """Delete the flows from one of the addresses, or to one of the ports, that have had no reply to lose."""
    forget_flows(host, lambda flow: flow.client.ip in ips or flow.dialled[1] in ports, is_unanswered)


def is_unanswered(entry: bytes) -> bool:
    """Whether an undecoded entry is that of a flow which has had no reply."""
    return not attributes(entry, HEADER.size + NFGENMSG.size)[CTA_STATUS][-1] & IPS_SEEN_REPLY


def forget_flows(
    host: Netns, is_stale: Callable[[Flow], bool], may_be: Callable[[bytes], bool] = bool, query: bytes = _ALL_FLOWS
) -> None:
    """Delete each tracked flow for which `is_stale` is true. On a kernel without tracking, do nothing.

    Decoding is what costs, so `may_be` first rules an entry out by its bytes. `query` has the kernel leave flows out.
    """
    request = query
    if may_be is is_unanswered:  # The kernel can make that test itself.
        request += _status_query(0, mask=IPS_SEEN_REPLY)
    try:
        socket = NetlinkSocket(NETLINK_NETFILTER, host)
        entries = socket.request(IPCTNL_MSG_CT_GET, NLM_F_DUMP, request)
    except OSError as error:
        if error.errno not in _NOT_IN_KERNEL:
            raise
        if len(query) > NFGENMSG.size:  # Some kernels up to Linux 5.15 refuse a filter on the reply.
            forget_flows(host, is_stale, may_be, query[: NFGENMSG.size])
        return
    for entry in entries:
        if may_be(entry) and is_stale(_decode_flow(entry)):
            # An entry's own description, with its ID, deletes it, unless it has just expired.
            with suppress(FileNotFoundError):
                socket.request(IPCTNL_MSG_CT_DELETE, 0, entry[HEADER.size :])


def _contains_any(needles: Iterable[bytes], entry: bytes) -> bool:
    """Whether an undecoded entry has any of these byte strings in it."""
    return any(needle in entry for needle in needles)


def _destination_port(port: int) -> bytes:
    """The packed attribute that holds a destination port."""
    return attribute(CTA_PROTO_DST_PORT, port.to_bytes(2, "big"))


def _status_query(status: int, *, mask: int) -> bytes:
    """The part of a query that asks for flows whose status bits under `mask` are `status`. Linux heeds it from 5.15."""
    return attribute(CTA_STATUS, status.to_bytes(4, "big")) + attribute(CTA_STATUS_MASK, mask.to_bytes(4, "big"))


def _udp_query(version: int, *, port: int | None = None, server: bytes | None = None) -> bytes:
    """The query for the UDP flows of an IP version: all, or those that dialled `port`, or that `server` answers."""
    protocol = attribute(CTA_PROTO_NUM, bytes([IPPROTO_UDP]))
    compared = CTA_FILTER_F_CTA_PROTO_NUM
    if port:
        protocol += _destination_port(port)
        compared |= CTA_FILTER_F_CTA_PROTO_DST_PORT
    tuples = attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, attribute(CTA_TUPLE_PROTO | NLA_F_NESTED, protocol))
    flags = attribute(CTA_FILTER_ORIG_FLAGS, compared)
    if server:
        source = attribute(CTA_TUPLE_IP | NLA_F_NESTED, attribute(CTA_IP_V4_SRC, server))
        tuples += attribute(CTA_TUPLE_REPLY | NLA_F_NESTED, source)
        flags += attribute(CTA_FILTER_REPLY_FLAGS, CTA_FILTER_F_CTA_IP_SRC)
    return NFGENMSG.pack(FAMILY_OF_VERSION[version]) + tuples + attribute(CTA_FILTER | NLA_F_NESTED, flags)


def _decode_flow(entry: bytes) -> Flow:
    """The flow that one of the kernel's messages describes."""
    fields = attributes(entry, HEADER.size + NFGENMSG.size)
    protocol, (client, client_port), dialled = _decode_direction(fields[CTA_TUPLE_ORIG])
    _, server, _ = _decode_direction(fields[CTA_TUPLE_REPLY])
    return Flow(protocol, client, client_port, dialled, server, int.from_bytes(fields[CTA_STATUS], "big"))


def _decode_direction(data: bytes) -> tuple[str, tuple[Cidr, int], tuple[Cidr, int]]:
    """The protocol, source and destination of one direction of a flow. A protocol other than TCP and UDP is ""."""
    fields = attributes(data)
    # In either family, the source's attribute has the lower type.
    source, destination = (Cidr.from_packed(packed) for _, packed in sorted(attributes(fields[CTA_TUPLE_IP]).items()))
    transport = attributes(fields[CTA_TUPLE_PROTO])
    source_port = int.from_bytes(transport.get(CTA_PROTO_SRC_PORT, b""), "big")
    destination_port = int.from_bytes(transport.get(CTA_PROTO_DST_PORT, b""), "big")
    return _PROTOCOL_NAMES.get(transport[CTA_PROTO_NUM][0], ""), (source, source_port), (destination, destination_port)
