"""`why`: whether a container can reach a port of its host, by its policy, the host's listeners and a try."""

from __future__ import annotations

import socket
import struct
from collections import defaultdict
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
from ...known import plugins as known
from ...records.identity import Live
from ...records.link import LinkPlan
from ...records.model import Record
from ...repair.reporting import add_to_report
from ...spec.addresses import LOOPBACKS, Cidr
from ...spec.errors import INVALID_CONFIG, CniError
from ...spec.value import replace, value
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch
from .inventory import with_workload
from .journeys import gateways_on_host
from .listeners import LO_INDEX, Listener, listeners
from .mending import mend_links, mend_paths
from .wiring import check_wiring

_PATIENCE = 1.5  # Seconds: TCP sends its first packet again after one.
_PATIENCE_IF_FORBIDDEN = 0.25  # Where the link's policy drops the packet, sending it again would show nothing more.
_THEN_APPLY = "in its entry of workloads if that has one, and run cni-order apply."


@value
class Way:
    """What a container dials, and the service that sends it elsewhere, if one does.

    `link` is the host link that should carry it. If there is none, `ifname` is the interface that it leaves by.
    """

    address: Cidr
    port: int
    protocol: str
    service: Service | None = None
    link: LinkPlan | None = None
    ifname: str = ""

    def __str__(self) -> str:
        """The port, protocol and address, such as `53/udp at 169.254.1.1` or `53/udp at 10.88.0.1 by eth0`."""
        text = f"{self.port}/{self.protocol} at {self.address.ip}"
        return f"{text} by {self.ifname}" if self.ifname else text


def ways(plan: LinkPlan, addresses: Sequence[Cidr], port: int, protocol: str) -> list[Way]:
    """A way over a link for each of these addresses of the host. Those by a service come first."""
    service_at: dict[Cidr, Service] = {}
    for service in plan.services:
        if (service.port, service.protocol) == (port, protocol):
            service_at |= {fixed: service for fixed in plan.fixed if fixed.version == service.target.version}
    unsorted = (Way(address, port, protocol, service_at.get(address), plan) for address in addresses)
    return sorted(unsorted, key=lambda way: not way.service)


def refusal_by_link(way: Way) -> Finding | None:
    """The finding that says why its link's settings forbid this way. None if they allow it, or it has no link."""
    if not (plan := way.link):
        return None
    if not _is_over_link(way):
        remedy = f"Dial {plan.fixed[0].ip}, or add the address to hostLink.routes and run cni-order apply."
        return Finding("not-allowed", ERROR, f"its link doesn't lead to {way.address.ip}", remedy)
    spans = policy.allowed_ports(plan, way.protocol)
    if way.service or plan.allow is None or any(first <= way.port <= last for first, last in spans):
        return None
    remedy = f'Add "{way.port}/{way.protocol}" to hostLink.allow, {_THEN_APPLY}'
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
        remedy = "Have it listen without binding to a device"
        remedy += f". {RESOLVED_REMEDY}" if way.link else f", on {address.ip}."
        return Finding("loopback-only", ERROR, f"what listens on {what} is bound to the device lo", remedy)
    if local and not way.service:
        loopback = min(local, key=lambda listener: listener.address.sort_key).address
        if not way.link:
            remedy = f"Have it listen on {address.ip} too."
        elif loopback.version == 4:
            remedy = f'Add "{what}": "{loopback.ip}:{port}" to hostLink.services, {_THEN_APPLY}'
        else:
            remedy = "Linux can't redirect to ::1, so have it listen on 127.0.0.1 too."
        return Finding("loopback-only", ERROR, f"the host listens on {what} at {loopback.ip} alone", remedy)
    message = f"nothing listens on {what} at {address.ip}"
    if on_port:
        places = {listener.address.ip + (" (bound to a device)" if listener.device else "") for listener in on_port}
        message += f", only at {', '.join(sorted(places))}"
    return Finding("no-listener", ERROR, message, "Start the service, or have it listen on that address.")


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
                attachments = [member.attachment for member in members]
                message = f"{first_of(attachments)} may dial {port}/{protocol}, but {fault.message}"
                severity = WARNING if fault.id == "loopback-only" else NOTE
                yield replace(fault, severity=severity, message=message).about(*attachments)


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
        client.settimeout(_PATIENCE_IF_FORBIDDEN if _is_over_link(way) and refusal_by_link(way) else _PATIENCE)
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


def _is_over_link(way: Way) -> bool:
    """Whether the container has a link, and that leads to this way's address."""
    return way.link is not None and way.address.is_within(policy.reachable(way.link, way.address.version))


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


def why(context: Context, records: Sequence[Record], address: Cidr | None, port: int, protocol: str) -> Report:
    """Report whether each container reaches this port of the host, and if not, the first thing that stops it.

    A container with several of these attachments needs only one that works. Without an `address`, the host's most
    promising one is tried. Raises CniError if no container is running, or the address isn't the host's.
    """
    search = NetnsSearch(context)
    running = [record for record in records if (look := search.look(record)).state == State.LIVE and look.netns]
    if not running:
        is_visible = search.look(records[0]).visible
        state = "it isn't running on this network" if is_visible else "its netns can't be seen from here"
        raise CniError(INVALID_CONFIG, f"{with_workload(str(records[0].attachment), records[0].cni_args)}: {state}")
    if address and not any(address == assigned for _, assigned in Rtnetlink(context.host).addresses()):
        raise CniError(INVALID_CONFIG, f"{address.ip} is not an address of this host")
    by_container: dict[str, list[list[Finding]]] = defaultdict(list)
    for record in running:
        findings = _examine(context, search, record, address, port, protocol)
        by_container[record.attachment.container_id].append([item.about(record.attachment) for item in findings])
    report = Report()
    for verdicts in by_container.values():
        successes = [findings for findings in verdicts if findings[0].id == "path-open"]
        report.findings += [finding for findings in successes or verdicts for finding in findings]
    return report


def _examine(
    context: Context, search: NetnsSearch, record: Record, address: Cidr | None, port: int, protocol: str
) -> list[Finding]:
    """The findings of `why` for one live attachment."""
    netns = search.look(record).netns
    assert netns
    nearby = _nearby_addresses(context.host, record)
    plan = record.link
    if plan and address not in nearby:
        candidates = ways(plan, [address] if address else [*plan.fixed, *plan.host], port, protocol)
    else:
        addresses = [address] if address else nearby
        candidates = [Way(target, port, protocol, ifname=_interface_towards(netns, target)) for target in addresses]
    if not candidates:
        message = f"{record.attachment} has no host link, and the host isn't its gateway"
        remedy = f"{_how_to_get_a_link(record)} Or name an address of the host to try."
        return [Finding("not-allowed", ERROR, message, remedy)]
    listening = listeners()
    way = _most_promising(candidates, listening or ())
    if way.address.is_within(LOOPBACKS):
        outcome, causes = ProbeResult.REFUSED, [_own_loopback(record, nearby)]
    else:
        causes = _causes(way, _damage(context, [(record, search.opener(record))], way), listening)
        outcome = _attempt_connection(context.host, netns, way)
    if not way.link and way.address not in nearby and _is_on_a_master(netns, way.ifname):
        message = "it has no host link, and a macvlan or ipvlan reaches its own host only through a router"
        causes.append(Finding("not-allowed", ERROR, message, _how_to_get_a_link(record)))
    return verdict(record, way, outcome, causes, sees_listeners=listening is not None)


def _damage(context: Context, live: Live, way: Way) -> list[Finding]:
    """The errors of `doctor` for what carries this way: the attachment's host link, or else its path on the host."""
    report = Report()
    compare = mend_links if way.link else mend_paths
    with context.locks.without_writing():
        outcomes = compare(context, live, dry_run=True, wait=False)
        add_to_report(report, "", outcomes)
        broken = [] if way.link else list(check_wiring(context, live, outcomes))
    lost = [what for _, what in report.changed]
    lost += [finding.message for finding in report.findings if finding.severity == ERROR]
    errors = [finding for finding in broken if finding.severity == ERROR]
    if lost:
        errors.append(Finding("repair-needed", ERROR, f"its path needs repair: {lost[0]}", "Run cni-order repair."))
    return errors


def _nearby_addresses(host: Netns, record: Record) -> list[Cidr]:
    """The host's addresses that the container reaches without a link: its gateways, and those on its bridges."""
    assigned = Rtnetlink(host).addresses()
    nearby = []
    for chain in record.chains:
        is_linked = record.link and chain.ifname == record.primary
        if is_linked or not chain.result or chain.has(known.ON_A_MASTER):
            continue
        nearby += gateways_on_host(chain, {address for _, address in assigned})
        outside = {host.index(interface.name) for interface in chain.result.interfaces if not interface.in_sandbox}
        nearby += [address for index, address in assigned if index in outside and address.is_within(chain.addresses)]
    return list(dict.fromkeys(nearby))


def _interface_towards(netns: Netns, address: Cidr) -> str:
    """The name of the container's interface that its routes choose for an address. Empty if it has no route there."""
    if not (route := Rtnetlink(netns).route_to(address)):
        return ""
    return netns.name(route[0]) or ""


def _is_on_a_master(netns: Netns, ifname: str) -> bool:
    """Whether an interface of the container is a macvlan or an ipvlan, whichever plugin made it."""
    link = Rtnetlink(netns).link(ifname) if ifname else None
    return link is not None and link.kind in ("macvlan", "ipvlan")


def _how_to_get_a_link(record: Record) -> str:
    """The steps that give a container a host link, which depend on how its network uses cni-order."""
    if record.cache:
        return "Wrap its network with cni-order wrap --host-link, and restart it."
    if record.chained:
        return 'In its network, move the other plugins into "delegates", add hostLink, and restart it.'
    return "Add hostLink to its network, and restart it."


def _own_loopback(record: Record, nearby: Sequence[Cidr]) -> Finding:
    """The error for dialling 127.0.0.1 or ::1, which never leaves the container."""
    if record.link:
        remedy = f"Dial {record.link.fixed[0].ip}, and offer the host's port there in hostLink.services."
    elif nearby:
        remedy = f"Dial {nearby[0].ip}, and have the host's program listen there."
    else:
        remedy = f"{_how_to_get_a_link(record)} The link's services can lead to the host's loopback."
    return Finding("not-allowed", ERROR, "that is the container's own loopback", remedy)


def _most_promising(candidates: Sequence[Way], listening: Sequence[Listener]) -> Way:
    """The first way that has a listener and that its link allows, or else the first of all."""
    for way in candidates:
        if not missing_listener(way, listening) and not refusal_by_link(way):
            return way
    return candidates[0]


def _causes(way: Way, damage: Sequence[Finding], listening: Sequence[Listener] | None) -> list[Finding]:
    """All that should stop a connection this way, in the order in which to put it right.

    `listening` is None if the host's listeners can't be listed.
    """
    causes = []
    no_listener = missing_listener(way, listening) if listening is not None else None
    # No entry of `allow` leads to the loopback, and the service that does needs none.
    needs_service = no_listener and no_listener.id == "loopback-only"
    if not needs_service and (refused := refusal_by_link(way)):
        causes.append(refused)
    causes += damage
    if no_listener:
        causes.append(no_listener)
    return causes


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
    if not way.link and not way.ifname:
        remedy = "Name an address that it has a route to."
        return [Finding("not-allowed", ERROR, start + "it has no route there", remedy)]
    deed = "refuses" if outcome == ProbeResult.REFUSED else "drops"
    listens = " and a program listens" if sees_listeners else ""
    message = f"no policy of ours forbids it{listens}, so another firewall {deed} it"
    if outcome == ProbeResult.REFUSED and not sees_listeners:
        message = "it is refused, by a firewall or for want of a listener"
        return [
            Finding("no-listener", ERROR, start + message, "Start the service, or accept its port in the firewall.")
        ]
    if way.protocol == "udp" and outcome == ProbeResult.SILENT:
        message += "; or the host doesn't track this port, and then silence proves nothing"
    remedy = BLOCKED_REMEDY if way.link else "Accept it in the host's firewall."
    return [Finding("link-blocked", ERROR, start + message, remedy)]
