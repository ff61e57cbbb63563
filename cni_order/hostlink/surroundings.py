"""What host links need of the rest of the host: forwarding, a kernel with the guard, and no firewall in the way."""

from __future__ import annotations

import errno
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from ..config.hostlink import NFTABLES
from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding
from ..host.netns import Netns
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.value import value
from . import policy
from .names import PREFIX
from .wire import View, Wire

_FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}
_MOST_PORTS, _DISCARD_PORT, _PATIENCE = 16, 9, 0.5
_EVERY_PROTOCOL = 3
_REMEDY = (
    f"Accept {PREFIX}* in the host's firewall: firewall-cmd --zone=trusted --add-interface={PREFIX}+ "
    f"(with --permanent too), or ufw allow in on {PREFIX}+ and ufw route allow out on {PREFIX}+."
)


def examine(context: Context, wires: Sequence[Wire], has_rules: bool) -> Iterator[Finding]:
    """Unless the host `has_rules` of ours, what is blocked can't be laid at another's door."""
    host = View(context.host)
    links = {wire: link for wire in wires if (link := host.netlink.link(wire.outer.name))}
    if unguarded := [wire for wire, link in links.items() if link.alias == wire.names.unguarded_mark]:
        message = f"a firewall reload opens every host port to {_some(unguarded)}: the kernel had no tc filters at ADD"
        remedy = "Load the modules sch_ingress and cls_bpf, and restart those containers."
        yield Finding("link-unguarded", WARNING, message, remedy)
    if older := [wire for wire in links if not wire.plan.backend]:
        message = f"a firewall reload opens every host port to {_some(older)}: release 0.1 made its link"
        yield Finding("link-unguarded", NOTE, message, "Run cni-order apply with the network's conflist.")
    for version in (4, 6):
        yield from _forwarding(context, [wire.plan for wire in links if _forwards(wire.plan, version)], version)
    # Links with the same settings meet the same rules, so one speaks for them all.
    samples = {wire.outer.group: wire for wire, link in links.items() if link.up and link.group == wire.outer.group}
    for wire, blocked in _blocked(context.host, list(samples.values()) if has_rules else []).items():
        message = f"{wire.record.attachment}: something else on the host blocks {', '.join(blocked)} on its link"
        yield Finding("link-blocked", ERROR, message, _REMEDY)


def _some(wires: Sequence[Wire]) -> str:
    return f"{wires[0].record.attachment}" + f" and {len(wires) - 1} more" * (len(wires) > 1)


def _forwards(plan: LinkPlan, version: int) -> bool:
    wanted = plan.maps_ports or policy.of_family(plan.routes + plan.clients, version)
    return bool(wanted) and version in policy.versions(plan)


def _forwarding(context: Context, plans: list[LinkPlan], version: int) -> Iterator[Finding]:
    if not plans:
        return
    with open("/proc/sys/" + _FORWARDING[version].replace(".", "/")) as file:
        if file.read().strip() == "0":
            message = f"host ports, routes and from of host links need IPv{version} forwarding"
            yield Finding("link-forwarding-off", WARNING, message, f"Set {_FORWARDING[version]}=1.")
    # An accept in our own table doesn't overrule iptables' policy.
    for tool in context.firewalls.all if any(plan.backend == NFTABLES for plan in plans) else ():
        table = tool.save("filter") if tool.version == version else None
        if table and ":FORWARD DROP" in table.text and f" {PREFIX}+ " not in table.text:
            message = f"the FORWARD policy of {tool.name} drops host ports, routes and from of host links"
            yield Finding(
                "link-blocked", ERROR, message, f'Accept -i and -o {PREFIX}+ there, or set "backend": "iptables".'
            )


@value
class _Probe:
    """A TCP connection that our rules pass. Nothing need listen: a refusal is an answer too."""

    wire: Wire
    what: str
    client: socket.socket


def _dial(stack: ExitStack, wire: Wire, netns: Netns, address: Cidr, port: int) -> Iterator[_Probe]:
    with netns.entered():
        client = stack.enter_context(socket.socket(address.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
    # Hold back the handshake's last ACK and end with a reset, so that a service is seldom bothered.
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if client.connect_ex((address.ip, port)) == errno.EINPROGRESS:
        yield _Probe(wire, f"answers from {address.ip}" if netns.is_own else f"{port}/tcp at {address.ip}", client)


def _probes(stack: ExitStack, host: Netns, wire: Wire) -> Iterator[_Probe]:
    plan = wire.plan
    for fixed in plan.fixed:
        ports = [one.port for one in plan.services if one.protocol == "tcp" and one.target.version == fixed.version]
        ports += [first for first, _ in policy.allowed_ports(plan, "tcp")]
        for port in list(dict.fromkeys(ports))[:_MOST_PORTS]:
            yield from _dial(stack, wire, wire.netns, fixed, port) if wire.netns else ()
        yield from _dial(stack, wire, host, policy.of_family(plan.container, fixed.version)[0], _DISCARD_PORT)


def _blocked(host: Netns, wires: list[Wire]) -> dict[Wire, list[str]]:
    """The host is to blame only if the container's packet is seen to arrive, and the connection still fails."""
    found: dict[Wire, list[str]] = {}
    with ExitStack() as stack:
        taps = {wire: stack.enter_context(_tap(wire)) for wire in wires}
        probes = {probe.client.fileno(): probe for wire in wires for probe in _probes(stack, host, wire)}
        waiting, poller, deadline = set(probes), select.poll(), time.monotonic() + _PATIENCE
        for fd in waiting:
            poller.register(fd, select.POLLOUT)
        while waiting and (left := deadline - time.monotonic()) > 0:
            for fd, _ in poller.poll(left * 1000):
                poller.unregister(fd)
                waiting.remove(fd)
        arrived = {wire: _arrived_ports(tap) for wire, tap in taps.items()}
        for fd, probe in probes.items():
            outcome = probe.client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            failed = fd in waiting or outcome not in (0, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE)
            if failed and probe.client.getsockname()[1] in arrived[probe.wire]:
                found.setdefault(probe.wire, []).append(probe.what)
    return found


def _tap(wire: Wire) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with suppress(OSError):  # If the link has just gone, nothing arrives.
        tap.bind((wire.outer.name, _EVERY_PROTOCOL))
    return tap


def _arrived_ports(tap: socket.socket) -> set[int]:
    """Both ports of each TCP packet from the container, of the first few hundred packets."""
    ports: set[int] = set()
    with suppress(OSError):
        for _ in range(500):
            packet, (_, _, direction, *_) = tap.recvfrom(64)
            protocol, start = (packet[6:7], 40) if packet[:1] >= b"\x60" else (packet[9:10], 20)
            if direction == socket.PACKET_HOST and protocol == bytes([socket.IPPROTO_TCP]):
                ports.update(int.from_bytes(packet[at : at + 2], "big") for at in (start, start + 2))
    return ports
