"""What links need of the rest of the host, for `doctor`: forwarding, the guard, and nothing in their way."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from glob import glob

from pyroute2.protocols import udpmsg

from ..config.hostlink import PREFIX
from ..context import Context
from ..findings import ERROR, NOTE, WARNING, Finding, first_of
from ..host import ebpf
from ..host.lan import forwarding_remedy
from ..host.netns import Netns, forwarding_off, is_sysctl_on
from ..host.rtmessages import Link
from ..records.identity import Live
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.parameters import Attachment
from ..spec.value import value
from . import barrier, mending, nftables, policy
from .policy import Names, attachment_of
from .wire import VethPair, View

BLOCKED_REMEDY = (
    f"Accept {PREFIX}* in the host's firewall: firewall-cmd --zone=trusted --add-interface={PREFIX}+ "
    f"(with --permanent too), or ufw allow in on {PREFIX}+. First give every link a list in allow: "
    'one with "any" would then reach every port of the host.'
)
_MOST_PORTS, _MOST_PACKETS, _DISCARD_PORT, _PATIENCE = 16, 500, 9, 0.5
_EVERY_PROTOCOL, _SOL_PACKET, _PACKET_STATISTICS = 3, 263, 6
_ANSWERED = (0, errno.ECONNREFUSED, errno.ECONNRESET, errno.EPIPE)
_SYSCTL_FOLDERS = ("/lib", "/usr/lib", "/usr/local/lib", "/run", "/etc")  # A later one's file hides its namesake.
_LOOSE = "2"


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """What is wrong around the links, and is not ours to restore."""
    wires = [VethPair(context.host, *each) for each in live if (plan := each[0].link) and not plan.is_outdated]
    host = View(context.host)
    links = {wire: link for wire in wires if (link := host.netlink.link(wire.outer.name))}
    if unguarded := [wire.record.attachment for wire, link in links.items() if link.alias == wire.names.unguarded_mark]:
        message = (
            f"a firewall reload opens every host port to {first_of(unguarded)}: the kernel had no tc filters at ADD"
        )
        remedy = "Load the modules sch_ingress and cls_bpf, and restart those containers."
        yield Finding("link-unguarded", WARNING, message, remedy)
    if restricted := [wire.record.attachment for wire in links if wire.plan.allow is not None]:
        yield from _without_barrier(context.host, restricted)
    yield from _unrecorded(context, host)
    yield from _daemons(list(links.values()))
    for version in (4, 6):
        yield from _forwarding(context, [wire.plan for wire in links if _forwards(wire.plan, version)], version)
    # Links with the same settings meet the same rules, so one speaks for them all, unless it is damaged itself.
    samples = list({wire.outer.group: wire for wire in links}.values())
    current = [(one.record, one.open_netns) for one in samples]
    damaged = {one.record and one.record.attachment for one in mending.differences(context, current)}
    whole = [wire for wire in samples if not damaged & {None, wire.record.attachment}]
    for wire, blocked in _blocked(context.host, whole).items():
        message = f"{wire.record.attachment}: something else on the host blocks {', '.join(blocked)} on its link"
        yield Finding("link-blocked", ERROR, message, BLOCKED_REMEDY)


def _without_barrier(host: Netns, attachments: Sequence[Attachment]) -> Iterator[Finding]:
    """Why this host can't block what the guard leaves for our rules to judge, if it can't."""
    if ebpf.marking_program(policy.UNJUDGED) is None:
        cause, remedy = "eBPF programs can't be loaded", "Let root use the system call bpf, and run cni-order repair."
    elif not barrier.is_possible(host):
        cause, remedy = "the kernel has no XFRM", "Load the module xfrm_user, and run cni-order repair."
    elif exempt := [family for family in ("ipv4", "ipv6") if is_sysctl_on("all", "disable_policy", family)]:
        setting = f"net.{exempt[0]}.conf.all.disable_policy"
        cause, remedy = f"{setting} is on", f"Run sysctl -w {setting}=0."
    else:
        return
    message = f"a firewall reload opens the host's UDP ports to {first_of(attachments)}: {cause}"
    yield Finding("link-unguarded", WARNING, message, remedy)


def _unrecorded(context: Context, host: View) -> Iterator[Finding]:
    """A DEL deletes the link before the record, so one that outlasts the look at its record isn't being torn down."""
    named = ((link, attachment_of(link.alias)) for link in host.netlink.links(PREFIX))
    lost = [
        (link, one)
        for link, one in named
        if one and Names(one).host_end == link.name and not context.store.load(one) and context.host.index(link.name)
    ]
    judged = nftables.numbers_in_force(context) if lost else ()
    for link, attachment in lost:
        remedy = "If its network has another dataDir, run repair with that. Otherwise restart the container."
        message = f"{attachment} has a host link and no record in {context.store.data_dir}"
        if link.group in judged:
            yield Finding("link-unrecorded", NOTE, f"{message}, so repair can't look after it", remedy)
        else:
            yield Finding("link-unrecorded", ERROR, f"{message}; its rules are gone, so only allow still works", remedy)


def _forwards(plan: LinkPlan, version: int) -> bool:
    wanted = plan.maps_ports or policy.of_family(plan.routes + plan.clients, version)
    return bool(wanted) and version in policy.versions(plan)


def _forwarding(context: Context, plans: list[LinkPlan], version: int) -> Iterator[Finding]:
    if not plans:
        return
    if setting := forwarding_off(version):
        message = f"host ports, routes and from of host links need IPv{version} forwarding"
        yield Finding("link-forwarding-off", WARNING, message, forwarding_remedy(context.host, version, setting))
    for tool in context.firewalls.all:  # Our rules that accept are in the default one alone.
        table = tool.read("filter", ["FORWARD"]) if tool.version == version else None
        drops = table and ("-P FORWARD DROP" in table.text or ":FORWARD DROP" in table.text)
        if table and drops and tool is not context.firewalls.default(version) and f" {PREFIX}+ " not in table.text:
            message = f"the FORWARD policy of {tool.name} drops host ports, routes and from of host links"
            yield Finding("link-blocked", ERROR, message, f"Accept -i and -o {PREFIX}+ there.")


@value
class _Probe:
    wire: VethPair
    from_host: bool
    what: str
    client: socket.socket


@value
class _Seen:
    """The ports of the TCP packets that crossed a host end. `left` is None if some may have been missed."""

    arrived: set[int]
    left: set[int] | None


def _blocked(host: Netns, wires: list[VethPair]) -> dict[VethPair, list[str]]:
    found: dict[VethPair, list[str]] = {}
    with ExitStack() as stack:
        taps = {wire: stack.enter_context(_tap(wire)) for wire in wires}
        probes = [probe for wire in wires for probe in _probes(stack, host, wire)]
        failed = _failed(probes)
        seen = {wire: _read_tap(tap) for wire, tap in taps.items()}
        for probe in failed:
            port, crossed = probe.client.getsockname()[1], seen[probe.wire]
            arrived, held_back = port in crossed.arrived, crossed.left is not None and port not in crossed.left
            if (arrived or held_back) if probe.from_host else (arrived and held_back):
                found.setdefault(probe.wire, []).append(probe.what)
    return found


def _probes(stack: ExitStack, host: Netns, wire: VethPair) -> Iterator[_Probe]:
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


def _tap(wire: VethPair) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with suppress(OSError):  # The link has just gone, which `_read` will find.
        tap.bind((wire.outer.name, _EVERY_PROTOCOL))
    return tap


def _read_tap(tap: socket.socket) -> _Seen:
    arrived: set[int] = set()
    left: set[int] = set()
    try:
        for _ in range(_MOST_PACKETS):
            packet, (_, _, direction, *_) = tap.recvfrom(64)
            # pyroute2 can't decode an IPv6 header.
            protocol, start = (packet[6:7], 40) if packet[:1] >= b"\x60" else (packet[9:10], 20)
            if protocol == bytes([socket.IPPROTO_TCP]):
                ports = udpmsg(buf=packet.ljust(64, b"\0"), offset=start).decode()  # TCP's header starts alike.
                (left if direction == socket.PACKET_OUTGOING else arrived).update((ports["sport"], ports["dport"]))
    except BlockingIOError:
        _, missed = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        return _Seen(arrived, left if tap.getsockname()[0] and not missed else None)
    except OSError:  # The link has gone down.
        return _Seen(set(), None)
    return _Seen(arrived, None)


def _daemons(links: Sequence[Link]) -> Iterator[Finding]:
    """`links` are the live host ends."""
    for neighbour in (_networkd, _network_manager, _udev):
        if disturbed := [(link, found) for link in links if (found := neighbour(link))]:
            _, (deed, remedy) = disturbed[0]
            message = f"{deed} {first_of([one.name for one, _ in disturbed])}"
            yield Finding("link-disturbed", WARNING, message, f"{remedy} Then run cni-order repair.")


def _networkd(link: Link) -> tuple[str, str] | None:
    state = _state("systemd-networkd", f"/run/systemd/netif/links/{link.index}")
    if state.get("ADMIN_STATE") == "unmanaged" or not (file := state.get("NETWORK_FILE")):
        return None
    return (
        f"systemd-networkd, by {file}, manages",
        f"Put Name={PREFIX}* under [Match] and Unmanaged=yes under [Link] in a new .network file in "
        f"/etc/systemd/network that sorts before {os.path.basename(file)}, and run networkctl reload.",
    )


def _network_manager(link: Link) -> tuple[str, str] | None:
    """The remedy leaves unmanaged-devices alone: adding to a list that has exceptions may do nothing, or invert it."""
    if _state("NetworkManager", f"/run/NetworkManager/devices/{link.index}").get("managed") != "true":
        return None
    return (
        "NetworkManager manages",
        f"Put match-device=interface-name:{PREFIX}* and managed=0 under [device-cnio] in a new .conf file that "
        "sorts last in /etc/NetworkManager/conf.d, and run nmcli general reload conf. "
        f"For each such link, run nmcli device set {link.name} managed no.",
    )


def _udev(link: Link) -> tuple[str, str] | None:
    """udev has sysctl.d applied to each new interface."""
    if not os.path.exists(f"/run/udev/data/n{link.index}"):
        return None
    key = f"net/ipv4/conf/{link.name}/rp_filter"
    if (now := _read_text(f"/proc/sys/{key}").strip()) == _LOOSE:
        return None
    for file, setting in _in_sysctl_d(key)[-1:]:
        if setting == now:
            return (
                f"udev, by {file}, has set rp_filter={now} on",
                f"Put net.ipv4.conf.{PREFIX}*.rp_filter = {_LOOSE} in a new .conf file in /etc/sysctl.d "
                f"that sorts after {os.path.basename(file)}.",
            )
    return None


def _in_sysctl_d(key: str) -> list[tuple[str, str]]:
    """The file and value of each line that sets it, in the order in which they are applied."""
    files = {os.path.basename(path): path for top in _SYSCTL_FOLDERS for path in glob(f"{top}/sysctl.d/*.conf")}
    return [
        (path, setting)
        for _, path in sorted(files.items())
        for pattern, setting in _settings(path)
        if fnmatchcase(key, pattern.lstrip("-/").replace(".", "/"))
    ]


def _state(service: str, path: str) -> dict[str, str]:
    """NetworkManager leaves its files behind when it stops."""
    return dict(_settings(path)) if os.path.lexists(f"/run/systemd/units/invocation:{service}.service") else {}


def _settings(path: str) -> list[tuple[str, str]]:
    lines = (line.partition("=") for line in _read_text(path).splitlines())
    return [(key.strip(), setting.strip()) for key, equals, setting in lines if equals]


def _read_text(path: str) -> str:
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""
