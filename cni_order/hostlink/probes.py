"""Finding out, for `doctor`, whether something else on the host blocks what a link's own rules grant.

A probe is a TCP connection that is begun over the link, and reset. One that fails may also have met the container's
own firewall, so a tap on the host end notes which packets crossed it, and only a loss on the host's side counts.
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
from .wire import VethPair

_MOST_PORTS = 16
_MOST_PACKETS = 500
_PATIENCE_SECONDS = 0.5
_DISCARD_PORT = 9
_ANSWERED = (0, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE)

# <linux/if_ether.h>, <linux/socket.h> and <linux/if_packet.h>
_ETH_P_ALL = 3
_SOL_PACKET = 263
_PACKET_STATISTICS = 6


@value
class _Probe:
    """A TCP connection that is being made over a link, from the host or from the container. `what` names it."""

    wire: VethPair
    from_host: bool
    what: str
    client: socket.socket


@value
class _Seen:
    """The ports of the TCP packets that arrived at a host end, and of those that left by it.

    `left` is None if some packets may have been missed.
    """

    arrived: set[int]
    left: set[int] | None


def blocked_connections(host: Netns, wires: list[VethPair]) -> dict[VethPair, list[str]]:
    """Probe these links, and return in words the connections that the host blocks on each, if any."""
    blocked: dict[VethPair, list[str]] = {}
    with ExitStack() as stack:
        taps = {wire: stack.enter_context(_open_tap(wire)) for wire in wires}
        probes = [probe for wire in wires for probe in _start_probes(stack, host, wire)]
        failed = _wait_for_failures(probes)
        seen = {wire: _read_tap(tap) for wire, tap in taps.items()}
        for probe in failed:
            if _was_lost_on_the_host(probe, seen[probe.wire]):
                blocked.setdefault(probe.wire, []).append(probe.what)
    return blocked


def _was_lost_on_the_host(probe: _Probe, seen: _Seen) -> bool:
    """Whether the packets that crossed the host end show that it is the host which made a probe fail."""
    port = probe.client.getsockname()[1]
    arrived = port in seen.arrived
    held_back = seen.left is not None and port not in seen.left
    if probe.from_host:  # The container's answer was dropped, or the SYN never left.
        return arrived or held_back
    return arrived and held_back


def _start_probes(stack: ExitStack, host: Netns, wire: VethPair) -> Iterator[_Probe]:
    """Begin connections from the container to the link's TCP ports, and one from the host to the container.

    The sockets are closed with `stack`.
    """

    def dial(netns: Netns, address: Cidr, port: int, what: str) -> Iterator[_Probe]:
        """Begin a connection from a netns, and yield its probe unless it has failed or succeeded at once."""
        with netns.entered():
            client = stack.enter_context(socket.socket(address.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        # Hold back the handshake's last ACK and end with a reset, so that a service is seldom bothered.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if client.connect_ex((address.ip, port)) == errno.EINPROGRESS:
            yield _Probe(wire, netns is host, what, client)

    plan = wire.plan
    netns = wire.open_netns()
    for fixed in plan.fixed:
        if netns:
            services = [service for service in plan.services if service.target.version == fixed.version]
            ports = [service.port for service in services if service.protocol == "tcp"]
            ports += [first for first, _ in policy.allowed_ports(plan, "tcp")]
            for port in list(dict.fromkeys(ports))[:_MOST_PORTS]:
                yield from dial(netns, fixed, port, f"{port}/tcp at {fixed.ip}")
        address = policy.of_family(plan.container, fixed.version)[0]
        yield from dial(host, address, _DISCARD_PORT, f"the host's connections to {address.ip}")


def _wait_for_failures(probes: list[_Probe]) -> list[_Probe]:
    """Wait up to half a second for the probes, and return those that were neither accepted nor refused."""
    waiting = {probe.client.fileno() for probe in probes}
    poller = select.poll()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for fd in waiting:
        poller.register(fd, select.POLLOUT)
    while waiting and (seconds := deadline - time.monotonic()) > 0:
        for fd, _ in poller.poll(seconds * 1000):
            poller.unregister(fd)
            waiting.remove(fd)
    return [
        probe
        for probe in probes
        if probe.client.fileno() in waiting
        or probe.client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) not in _ANSWERED
    ]


def _open_tap(wire: VethPair) -> socket.socket:
    """A packet socket that gets a copy of all that crosses a link's host end."""
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with suppress(OSError):  # The link has just gone, which `_read_tap` will find.
        tap.bind((wire.outer.name, _ETH_P_ALL))
    return tap


def _read_tap(tap: socket.socket) -> _Seen:
    """Read the packets that a tap has gathered, and return their TCP ports."""
    arrived: set[int] = set()
    left: set[int] = set()
    try:
        for _ in range(_MOST_PACKETS):
            packet, (_, _, direction, *_) = tap.recvfrom(64)
            if direction == socket.PACKET_OUTGOING:
                left.update(_tcp_ports(packet))
            else:
                arrived.update(_tcp_ports(packet))
    except BlockingIOError:
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        is_bound = bool(tap.getsockname()[0])
        return _Seen(arrived, left if is_bound and not missed else None)
    except OSError:  # The link has gone down.
        return _Seen(set(), None)
    return _Seen(arrived, None)


def _tcp_ports(packet: bytes) -> tuple[int, ...]:
    """The source and destination port of an IP packet, or nothing if it isn't TCP."""
    if packet[:1] >= b"\x60":  # Its first four bits are its IP version.
        protocol, header_length = packet[6:7], 40
    else:
        protocol, header_length = packet[9:10], 20
    if protocol != bytes([socket.IPPROTO_TCP]):
        return ()
    return struct.unpack_from("!HH", packet.ljust(64, b"\0"), header_length)
