"""`why`: whether a container can reach a port of its host, by its policy, the host's listeners and a try."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator, Sequence
from enum import Enum, auto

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
from ...repair.reporting import add_to_report
from ...spec.addresses import LOOPBACKS, Cidr
from ...spec.errors import INVALID_CONFIG, CniError
from ...spec.value import replace, value
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch
from .listeners import LO_INDEX, Listener, listeners
from .mending import mend_links

_PATIENCE = 1.5  # Seconds: TCP sends its first packet again after one.


@value
class Way:
    """What a container dials, and the service that sends it elsewhere, if one does."""

    address: Cidr
    port: int
    protocol: str
    service: Service | None = None

    def __str__(self) -> str:
        """The port, protocol and address, such as `53/udp at 169.254.1.1`."""
        return f"{self.port}/{self.protocol} at {self.address.ip}"


def ways(plan: LinkPlan | None, addresses: Sequence[Cidr], port: int, protocol: str) -> list[Way]:
    """A way for each of the host's addresses at which a container may dial this port. Those by a service come first."""
    service_at: dict[Cidr, Service] = {}
    if plan:
        for service in plan.services:
            if (service.port, service.protocol) == (port, protocol):
                service_at |= {fixed: service for fixed in plan.fixed if fixed.version == service.target.version}
    unsorted = (Way(address, port, protocol, service_at.get(address)) for address in addresses)
    return sorted(unsorted, key=lambda way: not way.service)


def refusal_by_link(plan: LinkPlan, way: Way) -> Finding | None:
    """The finding that says why the link's settings forbid this way, or None if they allow it."""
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


def missing_listener(way: Way, listening: Sequence[Listener]) -> Finding | None:
    """The finding that says why no socket would get what is sent this way, or None if one would."""
    address, port = (way.service.target, way.service.target_port) if way.service else (way.address, way.port)
    on_port = [listener for listener in listening if (listener.port, listener.protocol) == (port, way.protocol)]
    if any(listener.takes(address) and not listener.device for listener in on_port):
        return None
    what = f"{port}/{way.protocol}"
    local = [listener for listener in on_port if listener.is_local]
    if any(listener.device == LO_INDEX and (listener.takes(address) or not way.service) for listener in local):
        remedy = f"Have it listen without binding to a device. {RESOLVED_REMEDY}"
        return Finding("loopback-only", ERROR, f"what listens on {what} is bound to the device lo", remedy)
    if local and not way.service:
        loopback = min(local, key=lambda listener: listener.address.sort_key).address
        if loopback.version == 4:
            remedy = f'Add "{what}": "{loopback.ip}:{port}" to hostLink.services, and run cni-order apply.'
        else:
            remedy = "Linux can't redirect to ::1, so have it listen on 127.0.0.1 too."
        return Finding("loopback-only", ERROR, f"the host listens on {what} at {loopback.ip} alone", remedy)
    message = f"nothing listens on {what} at {address.ip}"
    if on_port:
        places = {listener.address.ip + (" (bound to a device)" if listener.device else "") for listener in on_port}
        message += f", only at {', '.join(sorted(places))}"
    return Finding("no-listener", ERROR, message, "Start its program, or have that listen there.")


def unserved_ports(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """`doctor`'s findings for the services and single ports that links grant, and on which nothing listens."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record.link and (record.link.allow or record.link.services):
            groups.setdefault(policy.settings(record.link), []).append(record)
    if not groups or (listening := listeners()) is None:
        return
    for members in groups.values():
        plan = members[0].link
        assert plan
        ports = [(service.port, service.protocol) for service in plan.services]
        spans = filter(None, map(port_range, plan.allow or ()))
        ports += [(first, protocol) for protocol, first, last in spans if first == last]
        for port, protocol in dict.fromkeys(ports):
            faults = [missing_listener(way, listening) for way in ways(plan, (*plan.fixed, *plan.host), port, protocol)]
            fault = faults[0]
            if fault and all(faults) and not context.store.claimants(f"{protocol}-{port}"):
                whose = first_of([member.attachment for member in members])
                message = f"{whose} may dial {port}/{protocol}, but {fault.message}"
                yield replace(fault, severity=WARNING if fault.id == "loopback-only" else NOTE, message=message)


class ProbeResult(Enum):
    """What came of an attempt to connect."""

    ANSWERED = auto()
    REFUSED = auto()
    SILENT = auto()
    PASSED = auto()  # A datagram got through the host's firewalls, and had no answer.


def _attempt_connection(host: Netns, netns: Netns, way: Way) -> ProbeResult:
    """Connect, or send an empty datagram, from the container's netns, and say what came of it."""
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
            return ProbeResult.ANSWERED
        except ConnectionResetError:  # It was accepted first.
            return ProbeResult.ANSWERED
        except TimeoutError:
            source = Cidr.host(client.getsockname()[0])
        except OSError:
            return ProbeResult.REFUSED
        source_port = client.getsockname()[1]
    # The kernel starts to track a flow only once its first packet has passed every rule.
    if way.protocol == "udp" and _forget_udp_flow(host, source, source_port, way):
        return ProbeResult.PASSED
    return ProbeResult.SILENT


def _forget_udp_flow(host: Netns, source: Cidr, source_port: int, way: Way) -> bool:
    """Delete the host's conntrack entry for a datagram sent this way, and return whether there was one."""
    ends = ("udp", source, source_port, (way.address, way.port))
    forgotten = []

    def select(flow: Flow) -> bool:
        """Whether this is the datagram's flow. It is noted in `forgotten` if so."""
        if (flow.protocol, flow.client, flow.client_port, flow.dialled) != ends:
            return False
        forgotten.append(flow)
        return True

    forget_flows(host, select, lambda entry: source.packed in entry)
    return bool(forgotten)


def why(context: Context, record: Record, address: Cidr | None, port: int, protocol: str) -> Report:
    """Report whether the container reaches this port of the host, and if not, the first thing that stops it.

    Without an `address`, the host's most promising one is tried. Raises CniError if the container isn't running, or the
    address isn't the host's.
    """
    search = NetnsSearch(context)
    if (look := search.look(record)).state != State.LIVE or not look.netns:
        state = "its netns can't be seen from here" if not look.visible else "it isn't running on this network"
        raise CniError(INVALID_CONFIG, f"{record.attachment}: {state}")
    if address and not any(address == assigned for _, assigned in Rtnetlink(context.host).addresses()):
        raise CniError(INVALID_CONFIG, f"{address.ip} is not an address of this host")
    plan = record.link
    listening = listeners()
    candidates = ways(plan, [address] if address else _host_addresses(record), port, protocol)
    if not candidates:
        message = f"{record.attachment} has no host link, and the host isn't its gateway"
        remedy = "Add hostLink to its network and restart it, or name an address of the host to try."
        return Report([Finding("not-allowed", ERROR, message, remedy)])
    way = _most_promising(candidates, plan, listening or ())
    damage = Report()
    with context.locks.without_writing():
        add_to_report(damage, "", mend_links(context, [(record, search.opener(record))], dry_run=True, wait=False))
    lost = [what for _, what in damage.changed] + [
        finding.message for finding in damage.findings if finding.severity == ERROR
    ]
    outcome = (
        ProbeResult.REFUSED if way.address.is_within(LOOPBACKS) else _attempt_connection(context.host, look.netns, way)
    )
    causes = _causes(plan, way, lost, listening)
    return Report(verdict(record, way, outcome, causes, sees_listeners=listening is not None))


def _most_promising(candidates: Sequence[Way], plan: LinkPlan | None, listening: Sequence[Listener]) -> Way:
    """The first way that has a listener and that the link allows, or else the first of all."""
    for way in candidates:
        if not missing_listener(way, listening) and not (plan and refusal_by_link(plan, way)):
            return way
    return candidates[0]


def _causes(
    plan: LinkPlan | None, way: Way, lost: Sequence[str], listening: Sequence[Listener] | None
) -> list[Finding]:
    """All that should stop a connection this way, in the order in which it would meet them.

    `lost` is what the link is missing. `listening` is None if the host's listeners can't be listed.
    """
    causes = []
    if way.address.is_within(LOOPBACKS):
        remedy = "To reach a port on the host's loopback, offer it in hostLink.services."
        causes.append(Finding("not-allowed", ERROR, "that is the container's own loopback", remedy))
    elif plan and (refused := refusal_by_link(plan, way)):
        causes.append(refused)
    if lost:
        causes.append(Finding("repair-needed", ERROR, f"not as recorded: {lost[0]}", "Run cni-order repair."))
    if listening is not None and (no_listener := missing_listener(way, listening)):
        causes.append(no_listener)
    return causes


def _host_addresses(record: Record) -> list[Cidr]:
    """The addresses at which the container should find its host: those of its link, or else its gateways."""
    if record.link:
        return [*record.link.fixed, *record.link.host]
    results = (chain.result for chain in record.chains if chain.result and chain.host_is_gateway)
    return [address.gateway for result in results for address in result.addresses if address.gateway]


def verdict(
    record: Record, way: Way, outcome: ProbeResult, causes: list[Finding], *, sees_listeners: bool
) -> list[Finding]:
    """The findings of `why`, from what came of the attempt and the `causes` that should have stopped it.

    An answer outweighs every cause. Otherwise the first cause is blamed, and with none, another firewall.
    """
    damage = [cause for cause in causes if cause.id == "repair-needed"]
    lacks_listener = any(cause.id in ("no-listener", "loopback-only") for cause in causes)
    if outcome == ProbeResult.ANSWERED:
        return [Finding("path-open", OK, f"{record.attachment} reaches {way}"), *damage]
    if outcome == ProbeResult.PASSED and not lacks_listener:
        proved = "an empty datagram passed the host's firewalls"
        if sees_listeners:
            proved += " to a listener"
        message = f"{record.attachment} can send to {way}: {proved}, but had no answer, so the way back isn't proved"
        return [Finding("path-open", OK, message), *damage]
    start = f"{record.attachment} can't reach {way}: "
    if causes:
        return [replace(causes[0], message=start + causes[0].message)]
    if not record.link and not any(chain.host_is_gateway for chain in record.chains):
        message = "it has no host link, and a macvlan or ipvlan reaches its own host only through a router"
        return [Finding("not-allowed", ERROR, start + message, "Add hostLink to its network, and restart it.")]
    deed = "refuses" if outcome == ProbeResult.REFUSED else "drops"
    listens = " and a program listens" if sees_listeners else ""
    message = f"no policy of ours forbids it{listens}, so another firewall {deed} it"
    if outcome == ProbeResult.REFUSED and not sees_listeners:
        return [Finding("no-listener", ERROR, start + "it is refused, by a firewall or for want of a listener")]
    if way.protocol == "udp" and outcome == ProbeResult.SILENT:
        message += "; or the host doesn't track this port, and then silence proves nothing"
    remedy = BLOCKED_REMEDY if record.link else "Accept it in the host's firewall."
    return [Finding("link-blocked", ERROR, start + message, remedy)]
