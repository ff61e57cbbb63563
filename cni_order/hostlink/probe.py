"""Whether TCP connections that a link's rules pass really get through. Nothing need listen: a reset is an answer.

A failure may be the doing of the container's own firewall, so the host end is watched to see whose it is.
"""

from __future__ import annotations

import errno
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from ..host.netns import Netns
from ..spec.addresses import Cidr
from ..spec.value import value
from . import policy
from .wire import Wire

_MOST_PORTS, _MOST_PACKETS, _DISCARD_PORT, _PATIENCE = 16, 500, 9, 0.5
_EVERY_PROTOCOL, _SOL_PACKET, _PACKET_STATISTICS = 3, 263, 6
_ANSWERED = (0, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE)


@value
class _Probe:
    wire: Wire
    from_host: bool
    what: str
    client: socket.socket


@value
class _Seen:
    """The ports of the TCP packets that crossed a host end. `left` is None if some may have been missed."""

    arrived: set[int]
    left: set[int] | None


def blocked(host: Netns, wires: list[Wire]) -> dict[Wire, list[str]]:
    found: dict[Wire, list[str]] = {}
    with ExitStack() as stack:
        taps = {wire: stack.enter_context(_tap(wire)) for wire in wires}
        probes = [probe for wire in wires for probe in _probes(stack, host, wire)]
        failed = _failed(probes)
        seen = {wire: _read(tap) for wire, tap in taps.items()}
        for probe in failed:
            port, crossed = probe.client.getsockname()[1], seen[probe.wire]
            arrived, held_back = port in crossed.arrived, crossed.left is not None and port not in crossed.left
            if (arrived or held_back) if probe.from_host else (arrived and held_back):
                found.setdefault(probe.wire, []).append(probe.what)
    return found


def _probes(stack: ExitStack, host: Netns, wire: Wire) -> Iterator[_Probe]:
    def dial(netns: Netns, address: Cidr, port: int, what: str) -> Iterator[_Probe]:
        with netns.entered():
            client = stack.enter_context(socket.socket(address.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        # Hold back the handshake's last ACK and end with a reset, so that a service is seldom bothered.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if client.connect_ex((address.ip, port)) == errno.EINPROGRESS:
            yield _Probe(wire, netns is host, what, client)

    plan, netns = wire.plan, wire.open_netns()
    for fixed in plan.fixed:
        ports = [one.port for one in plan.services if one.protocol == "tcp" and one.target.version == fixed.version]
        ports += [first for first, _ in policy.allowed_ports(plan, "tcp")]
        for port in list(dict.fromkeys(ports))[:_MOST_PORTS]:
            yield from dial(netns, fixed, port, f"{port}/tcp at {fixed.ip}") if netns else ()
        address = policy.of_family(plan.container, fixed.version)[0]
        yield from dial(host, address, _DISCARD_PORT, f"the host's connections to {address.ip}")


def _failed(probes: list[_Probe]) -> list[_Probe]:
    waiting, poller, deadline = {one.client.fileno() for one in probes}, select.poll(), time.monotonic() + _PATIENCE
    for fd in waiting:
        poller.register(fd, select.POLLOUT)
    while waiting and (seconds := deadline - time.monotonic()) > 0:
        for fd, _ in poller.poll(seconds * 1000):
            poller.unregister(fd)
            waiting.remove(fd)
    return [
        one
        for one in probes
        if one.client.fileno() in waiting or one.client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) not in _ANSWERED
    ]


def _tap(wire: Wire) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with suppress(OSError):  # The link has just gone, which `_read` will find.
        tap.bind((wire.outer.name, _EVERY_PROTOCOL))
    return tap


def _read(tap: socket.socket) -> _Seen:
    arrived: set[int] = set()
    left: set[int] = set()
    try:
        for _ in range(_MOST_PACKETS):
            packet, (_, _, direction, *_) = tap.recvfrom(64)
            protocol, start = (packet[6:7], 40) if packet[:1] >= b"\x60" else (packet[9:10], 20)
            if protocol == bytes([socket.IPPROTO_TCP]):
                ports = (int.from_bytes(packet[at : at + 2], "big") for at in (start, start + 2))
                (left if direction == socket.PACKET_OUTGOING else arrived).update(ports)
    except BlockingIOError:
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        return _Seen(arrived, left if tap.getsockname()[0] and not missed else None)
    except OSError:  # The link has gone down.
        return _Seen(set(), None)
    return _Seen(arrived, None)
