"""`why`: whether a container can reach a port of its host, by its policy, the host's listeners and a try."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto

from pyroute2 import NetlinkError
from pyroute2.netlink.diag import SS_CLOSE, SS_LISTEN, DiagSocket

from ...config.services import RESOLVED_REMEDY, Service, port_range
from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Report, first_of
from ...host.conntrack import Flow, forget_flows
from ...host.netns import Netns
from ...host.rtnetlink import Rtnetlink
from ...hostlink import policy
from ...hostlink.surroundings import BLOCKED_REMEDY
from ...records.link import LinkPlan
from ...records.model import Record
from ...repair.loop import add_to_report, mend_links
from ...spec.addresses import Cidr
from ...spec.errors import INVALID_CONFIG, CniError
from ...spec.value import replace, value
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch

_PATIENCE, _LO = 1.5, 1  # Seconds: TCP sends its first packet again after one.
LOOPBACK = (policy.LOOPBACK, Cidr.host("::1"))


@value
class Listener:
    address: Cidr
    port: int
    protocol: str
    device: int = 0  # The index of the interface that it is bound to.
    both_families: bool = False
    inode: int = 0

    def takes(self, address: Cidr) -> bool:
        """Whether it would, but for its device."""
        anywhere = not any(self.address.packed) and (self.both_families or self.address.version == address.version)
        return anywhere or self.address == address

    @property
    def is_local(self) -> bool:
        return self.device == _LO or self.address.is_within(LOOPBACK)


def listeners() -> list[Listener] | None:
    """None if the kernel lacks the modules that list them. /proc doesn't say to which device one is bound."""
    kinds = (("tcp", socket.IPPROTO_TCP, SS_LISTEN), ("udp", socket.IPPROTO_UDP, SS_CLOSE))
    with suppress(OSError, NetlinkError), DiagSocket() as diag:
        diag.bind()
        return [
            Listener(
                Cidr.host(one["idiag_src"].removeprefix("::ffff:") if "." in one["idiag_src"] else one["idiag_src"]),
                one["idiag_sport"],
                protocol,
                one["idiag_if"],
                one.get_attr("INET_DIAG_SKV6ONLY") == 0,
                one["idiag_inode"],
            )
            for protocol, number, state in kinds
            for family in (socket.AF_INET, socket.AF_INET6)
            for one in diag.get_sock_stats(family, 1 << state, number)
        ]
    return None


@value
class Way:
    """What a container dials, and the service that sends it elsewhere, if one does."""

    address: Cidr
    port: int
    protocol: str
    service: Service | None = None

    def __str__(self) -> str:
        return f"{self.port}/{self.protocol} at {self.address.ip}"


def ways(plan: LinkPlan | None, addresses: Sequence[Cidr], port: int, protocol: str) -> list[Way]:
    """Those by a service come first."""
    offered = [one for one in plan.services if (one.port, one.protocol) == (port, protocol)] if plan else []
    services = {fixed: one for one in offered if plan for fixed in policy.of_family(plan.fixed, one.target.version)}
    return sorted((Way(one, port, protocol, services.get(one)) for one in addresses), key=lambda way: not way.service)


def refusal(plan: LinkPlan, way: Way) -> Finding | None:
    if not way.address.is_within(policy.reachable(plan, way.address.version)):
        remedy = f"Dial {plan.fixed[0].ip}, or add the address to hostLink.routes and run cni-order apply."
        return Finding("not-allowed", ERROR, f"its link doesn't lead to {way.address.ip}", remedy)
    spans = policy.allowed_ports(plan, way.protocol)
    if way.service or plan.allow is None or any(first <= way.port <= last for first, last in spans):
        return None
    remedy = (
        f'Add "{way.port}/{way.protocol}" to hostLink.allow, in its entry of workloads if that has one, '
        "and run cni-order apply."
    )
    return Finding("not-allowed", ERROR, f"its link allows {', '.join(plan.allow) or 'no port'}", remedy)


def unserved(way: Way, listening: Sequence[Listener]) -> Finding | None:
    """Why no socket would get what is sent that way."""
    address, port = (way.service.target, way.service.target_port) if way.service else (way.address, way.port)
    on_port = [one for one in listening if (one.port, one.protocol) == (port, way.protocol)]
    if any(one.takes(address) and not one.device for one in on_port):
        return None
    local, what = [one for one in on_port if one.is_local], f"{port}/{way.protocol}"
    if any(one.device == _LO and (one.takes(address) or not way.service) for one in local):
        remedy = f"Have it listen without binding to a device. {RESOLVED_REMEDY}"
        return Finding("loopback-only", ERROR, f"what listens on {what} is bound to the device lo", remedy)
    if local and not way.service:
        own = min((one.address for one in local), key=lambda one: one.sort_key)
        remedy = f'Add "{what}": "{own.ip}:{port}" to hostLink.services, and run cni-order apply.'
        remedy = remedy if own.version == 4 else "Linux can't redirect to ::1, so have it listen on 127.0.0.1 too."
        return Finding("loopback-only", ERROR, f"the host listens on {what} at {own.ip} alone", remedy)
    others = ", ".join(sorted({one.address.ip + " (bound to a device)" * bool(one.device) for one in on_port}))
    message = f"nothing listens on {what} at {address.ip}" + f", only at {others}" * bool(others)
    return Finding("no-listener", ERROR, message, "Start its program, or have that listen there.")


def unserved_ports(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """For `doctor`: the services and single ports that links grant, and that lead nowhere."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record.link and (record.link.allow or record.link.services):
            groups.setdefault(policy.settings(record.link), []).append(record)
    if not groups or (listening := listeners()) is None:
        return
    for members in groups.values():
        plan = members[0].link
        assert plan
        ports = [(one.port, one.protocol) for one in plan.services]
        spans = filter(None, map(port_range, plan.allow or ()))
        ports += [(first, protocol) for protocol, first, last in spans if first == last]
        for port, protocol in dict.fromkeys(ports):
            faults = [unserved(way, listening) for way in ways(plan, (*plan.fixed, *plan.host), port, protocol)]
            if (fault := faults[0]) and all(faults) and not context.store.claimants(f"{protocol}-{port}"):
                whose = first_of([one.attachment for one in members])
                message = f"{whose} may dial {port}/{protocol}, but {fault.message}"
                yield replace(fault, severity=WARNING if fault.id == "loopback-only" else NOTE, message=message)


class Try(Enum):
    """What came of one."""

    ANSWERED = auto()
    REFUSED = auto()
    SILENT = auto()
    PASSED = auto()  # A datagram got through the host's firewalls, and had no answer.


def _try(host: Netns, netns: Netns, way: Way) -> Try:
    """The kernel starts to track a flow only once its first packet has passed every rule."""
    with netns.entered():
        client = socket.socket(way.address.family, socket.SOCK_STREAM if way.protocol == "tcp" else socket.SOCK_DGRAM)
    with client:
        client.settimeout(_PATIENCE)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        try:
            client.connect((way.address.ip, way.port))
            if way.protocol == "udp":
                client.send(b"")
                client.recv(1)
            return Try.ANSWERED
        except ConnectionResetError:  # It was accepted first.
            return Try.ANSWERED
        except TimeoutError:
            own, tracked = Cidr.host(client.getsockname()[0]), []
        except OSError:
            return Try.REFUSED
        ends = "udp", own, client.getsockname()[1], (way.address, way.port)

    def is_ours(flow: Flow) -> bool:
        tracked.append((flow.protocol, flow.client, flow.client_port, flow.dialled) == ends)
        return tracked[-1]

    if way.protocol == "udp":
        forget_flows(host, is_ours, lambda entry: own.packed in entry)
    return Try.PASSED if any(tracked) else Try.SILENT


def why(context: Context, record: Record, address: Cidr | None, port: int, protocol: str) -> Report:
    search = NetnsSearch(context)
    if (look := search.look(record)).state != State.LIVE or not look.netns:
        state = "its netns can't be seen from here" if not look.visible else "it isn't running on this network"
        raise CniError(INVALID_CONFIG, f"{record.attachment}: {state}")
    if address and not any(address == own for _, own in Rtnetlink(context.host).addresses()):
        raise CniError(INVALID_CONFIG, f"{address.ip} is not an address of this host")
    plan, listening, damage = record.link, listeners(), Report()
    if not (found := ways(plan, [address] if address else _addresses(record), port, protocol)):
        message = f"{record.attachment} has no host link, and the host isn't its gateway"
        remedy = "Add hostLink to its network and restart it, or name an address of the host to try."
        return Report([Finding("not-allowed", ERROR, message, remedy)])
    way = next(
        (one for one in found if not unserved(one, listening or ()) and not (plan and refusal(plan, one))), found[0]
    )
    with context.locks.without_writing():
        add_to_report(damage, "", mend_links(context, [(record, search.opener(record))], dry_run=True, wait=False))
    lost = [what for _, what in damage.changed] + [one.message for one in damage.findings if one.severity == ERROR]
    causes = [
        _own_loopback(way) or (refusal(plan, way) if plan else None),
        Finding("repair-needed", ERROR, f"not as recorded: {lost[0]}", "Run cni-order repair.") if lost else None,
        None if listening is None else unserved(way, listening),
    ]
    outcome = Try.REFUSED if _own_loopback(way) else _try(context.host, look.netns, way)
    return Report(verdict(record, way, outcome, list(filter(None, causes)), sees_listeners=listening is not None))


def _addresses(record: Record) -> list[Cidr]:
    if record.link:
        return [*record.link.fixed, *record.link.host]
    results = (chain.result for chain in record.chains if chain.result and chain.host_is_gateway)
    return [one.gateway for result in results for one in result.addresses if one.gateway]


def _own_loopback(way: Way) -> Finding | None:
    message, remedy = "that is the container's own loopback", "Offer the host's through hostLink.services."
    return Finding("not-allowed", ERROR, message, remedy) if way.address.is_within(LOOPBACK) else None


def verdict(record: Record, way: Way, outcome: Try, causes: list[Finding], *, sees_listeners: bool) -> list[Finding]:
    """`causes` are what should stop it, the first in its way first. An answer outweighs them all."""
    damage = [one for one in causes if one.id == "repair-needed"]
    others = [one for one in causes if one.id in ("no-listener", "loopback-only")]
    if outcome == Try.ANSWERED:
        return [Finding("path-open", OK, f"{record.attachment} reaches {way}"), *damage]
    if outcome == Try.PASSED and not others:
        proved = "an empty datagram passed the host's firewalls" + " to a listener" * sees_listeners
        message = f"{record.attachment} can send to {way}: {proved}, but had no answer, so the way back isn't proved"
        return [Finding("path-open", OK, message), *damage]
    start = f"{record.attachment} can't reach {way}: "
    if causes:
        return [replace(causes[0], message=start + causes[0].message)]
    if not record.link and not any(chain.host_is_gateway for chain in record.chains):
        message = "it has no host link, and a master can't reach what is on it, unless through a router"
        return [Finding("not-allowed", ERROR, start + message, "Add hostLink to its network, and restart it.")]
    deed = "refuses" if outcome == Try.REFUSED else "drops"
    message = f"no policy of ours forbids it{' and a program listens' * sees_listeners}, so another firewall {deed} it"
    if outcome == Try.REFUSED and not sees_listeners:
        return [Finding("no-listener", ERROR, start + "it is refused, by a firewall or for want of a listener")]
    if way.protocol == "udp" and outcome == Try.SILENT:
        message += "; or the host doesn't track this port, and then silence proves nothing"
    remedy = BLOCKED_REMEDY if record.link else "Accept it in the host's firewall."
    return [Finding("link-blocked", ERROR, start + message, remedy)]
