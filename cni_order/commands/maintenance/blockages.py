"""For `doctor` and `repair`: which of the host's firewalls stops the live containers' traffic, and what opens it."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...config.hostlink import PREFIX
from ...context import Context
from ...findings import NOTE, WARNING, Finding, first_of
from ...firewall.filtering.reading import read_filters
from ...firewall.filtering.walk import FORWARD, Filter, Packet, Span, Stop, first_stop
from ...firewall.native import family
from ...known import plugins as known
from ...objects.openports import opens_ports
from ...records.model import Record
from ...spec.parameters import Attachment
from ...spec.value import replace
from .journeys import Journey, Journeys, Purpose

_SAMPLE = 50  # Of the attachments that are alike, so many are examined: the work for each grows with the rules.
_STOPPED = {
    Purpose.HOST_PORT: "keeps other machines from the host ports of",
    Purpose.WAY_OUT: "stops the connections to other machines of",
    Purpose.FROM_HOST: "stops the host's connections to",
}
_FIREWALLD_TABLE = "inet firewalld"
_NO_ONES_ADDRESS, _NO_ONES_INTERFACE = Span(1, 1), "?"


def check_firewalls(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """Findings for the traffic of these live attachments that a firewall on the host is certain to stop.

    It reads rules, and sends no packet. What `repair` would cure by restoring a lost rule is left out.
    """
    examined = _sample(records)
    planner = Journeys(context.host)
    journeys = [journey for record in examined for journey in planner.of(record)]
    if not journeys:
        return
    ips = {journey.address.ip for journey in journeys}
    filters = read_filters(context.host, context.firewalls, context.nft, ips)
    stopped: dict[Finding, dict[Attachment, None]] = defaultdict(dict)
    for journey in journeys:
        stop = _stop_of(filters, journey.packets)
        if stop and not _awaits_repair(context, journey, stop):
            stopped[_finding_for(context, filters, planner, journey, stop)][journey.record.attachment] = None
    for finding, attachments in stopped.items():
        whose = list(attachments)
        yield replace(finding, message=f"{finding.message} {first_of(whose)}").about(*whose)


def _sample(records: Sequence[Record]) -> list[Record]:
    """The first few records of each group that meets the firewalls in the same way."""
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        plugins = tuple(delegate.type for chain in record.chains for delegate in chain.delegates)
        policy = record.link.group if record.link else None
        groups[record.attachment.network, plugins, policy, opens_ports(record), bool(record.ports)].append(record)
    return [record for group in groups.values() for record in group[:_SAMPLE]]


def _stop_of(filters: Sequence[Filter], packets: Sequence[Packet]) -> Stop | None:
    """Where the first of these packets, or its reply, is refused. None if one of them may pass both ways."""
    stops = [first_stop(filters, packet) or first_stop(filters, packet.reply()) for packet in packets]
    return stops[0] if all(stops) else None


def _is_forward_policy(context: Context, stop: Stop) -> bool:
    """Whether this is the FORWARD policy of the iptables that the plugins write to."""
    tool = context.firewalls.default(stop.filter.versions[0])
    place = stop.filter.program, stop.filter.table, stop.filter.hook, stop.number
    return tool is not None and place == (tool.name, "filter", FORWARD, None)


def _awaits_repair(context: Context, journey: Journey, stop: Stop) -> bool:
    """Whether the attachment has rules that pass this stop, so that the fault to report is their loss."""
    if journey.by_link:  # `surroundings` reports the other back end's policy.
        return stop.filter.program != "nft" and stop.filter.table == "filter" and stop.number is None
    if not _is_forward_policy(context, stop):
        return False
    if journey.purpose is Purpose.HOST_PORT:
        return opens_ports(journey.record)
    return journey.chain.has(known.FORWARDS)


def _finding_for(
    context: Context, filters: Sequence[Filter], planner: Journeys, journey: Journey, stop: Stop
) -> Finding:
    """The finding for a journey that is stopped. Its message lacks its end, which is whose journey that is."""
    message = f"{_describe(context, stop)} {_STOPPED[journey.purpose]}"
    remedy, network = _remedy(context, journey, stop), journey.record.attachment.network
    if journey.purpose is Purpose.HOST_PORT:
        for packet in planner.other_ways_in(journey):
            if _may_be_all_that_is_needed(filters, journey, packet):
                exception = f"except for {packet.protocol.upper()} from {packet.way_in}"
                return Finding("ports-blocked", NOTE, f"{exception}, {message}", remedy, network)
        return Finding("ports-blocked", WARNING, message, remedy, network)
    # A rule that would let any other container pass is what the operator wants for this one.
    is_meant = stop.number is not None and not _stops_anyone(filters, journey, stop)
    return Finding("traffic-blocked", NOTE if is_meant else WARNING, message, remedy, network)


def _may_be_all_that_is_needed(filters: Sequence[Filter], journey: Journey, packet: Packet) -> bool:
    """Whether a packet passes, so that the operator may have opened the stopped journey's host port just for its like.

    Most ports are for TCP. So UDP in its place counts only if it was opened, and not if other protocols pass too.
    """
    if _stop_of(filters, [packet]):
        return False
    is_udp_for_tcp = (journey.packets[0].protocol, packet.protocol) == ("tcp", "udp")
    return not is_udp_for_tcp or _stop_of(filters, [replace(packet, protocol="sctp")]) is not None


def _stops_anyone(filters: Sequence[Filter], journey: Journey, stop: Stop) -> bool:
    """Whether the stop's filter would refuse the journey from any interface and address, and not just from its own."""
    packet = journey.packets[0]
    if journey.purpose is Purpose.WAY_OUT:
        anyones = replace(packet, way_in=_NO_ONES_INTERFACE, source=_NO_ONES_ADDRESS)
    else:
        anyones = replace(packet, way_out=_NO_ONES_INTERFACE, destination=_NO_ONES_ADDRESS)
    same_table = [base for base in filters if base.chains is stop.filter.chains]
    return _stop_of(same_table, [anyones]) is not None


def _describe(context: Context, stop: Stop) -> str:
    """A stop in words, such as "iptables' FORWARD policy"."""
    base = stop.filter
    if base.program == "nft":
        what = "the policy" if stop.number is None else f"the rule with handle {stop.number}"
        return f"{what} of the nftables chain {base.table} {stop.chain}"
    if _is_forward_policy(context, stop):
        return f"{base.program.partition('-')[0]}' FORWARD policy"
    what = "the policy" if stop.number is None else f"rule {stop.number}"
    return f"{what} of the chain {stop.chain} in the {base.table} table of {base.program}"


def _remedy(context: Context, journey: Journey, stop: Stop) -> str:
    """What lets the journey pass its stop: a change to the conflist where one can, and otherwise the firewall's own."""
    record, network = journey.record, journey.record.attachment.network
    is_delegated = not record.cache and not journey.chain.inherited
    if is_delegated and _is_forward_policy(context, stop):
        if journey.purpose is Purpose.HOST_PORT:
            return f'In {network}, add "openPorts": true beside "delegates", and restart those containers.'
        return f"In {network}, add the firewall plugin to the delegates of {journey.chain.ifname}, and restart them."
    if stop.filter.table == _FIREWALLD_TABLE:
        option = f"--add-interface={PREFIX}+" if journey.by_link else f"--add-source={journey.address.network}"
        return f"Run firewall-cmd --zone=trusted {option}, and again with --permanent."
    commands = _nft_commands(journey, stop) if stop.filter.program == "nft" else _iptables_commands(journey, stop)
    return f"Run {' && '.join(map(shlex.join, commands))}, and add the same to the firewall's saved rules."


def _nft_commands(journey: Journey, stop: Stop) -> list[list[str]]:
    """The commands that accept the journey just ahead of a stop in nftables, so that earlier bans still hold."""
    place = [*stop.filter.table.split(" ", 1), stop.chain]
    start = ["nft", "add", "rule", *place]
    if stop.number is not None:
        start = ["nft", "insert", "rule", *place, "handle", str(stop.number)]
    header, subnet = family(journey.address.version), str(journey.address.network)
    leaving, arriving = [header, "saddr", subnet], [header, "daddr", subnet]
    if journey.by_link:
        leaving, arriving = ["iifname", f'"{PREFIX}*"'], ["oifname", f'"{PREFIX}*"']
    matches = _matches_to_accept(
        journey, stop, leaving, arriving, ["ct", "status", "dnat"], ["ct", "state", "established,related"]
    )
    return [[*start, *match, "accept"] for match in matches]


def _iptables_commands(journey: Journey, stop: Stop) -> list[list[str]]:
    """The commands that accept the journey just ahead of a stop in iptables, so that earlier bans still hold."""
    place = ["-A", stop.chain] if stop.number is None else ["-I", stop.chain, str(stop.number)]
    start = [stop.filter.program, "-t", stop.filter.table, *place]
    subnet = str(journey.address.network)
    leaving, arriving = ["-s", subnet], ["-d", subnet]
    if journey.by_link:
        leaving, arriving = ["-i", f"{PREFIX}+"], ["-o", f"{PREFIX}+"]
    state = ["-m", "conntrack", "--ctstate"]
    matches = _matches_to_accept(journey, stop, leaving, arriving, [*state, "DNAT"], [*state, "ESTABLISHED,RELATED"])
    return [[*start, *match, "-j", "ACCEPT"] for match in matches]


def _matches_to_accept(
    journey: Journey, stop: Stop, leaving: list[str], arriving: list[str], mapped: list[str], answering: list[str]
) -> list[list[str]]:
    """The match of each rule that the stop's chain needs, put together from four matches in its firewall's words.

    Those are for packets from the containers, to them, of a host port's connection, and of any open connection.
    """
    if journey.purpose is Purpose.HOST_PORT:
        return [mapped]
    if journey.purpose is Purpose.WAY_OUT:
        return [leaving, [*arriving, *answering]]
    return [arriving] if stop.filter.hook == journey.packets[0].hook else [[*leaving, *answering]]
