"""For `doctor`: what keeps other machines from a live container, or from a port of the host itself."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from glob import glob
from itertools import pairwise

from ...config.chains import Chain
from ...config.portmappings import is_plain_mapping
from ...context import Context
from ...findings import WARNING, Finding, first_of
from ...firewall.ruleset import Rule, Table
from ...host.lan import Inquiry
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...known.runtimes import PORT_HOLDERS
from ...live.localnet import leads_off_the_node
from ...objects.openports import opens_ports
from ...objects.ports_wanted import PortMapping
from ...records.identity import Live
from ...records.model import Record
from ...spec.addresses import LOOPBACKS, MAIN_TABLE, Cidr
from ...spec.parameters import Attachment
from .listeners import Listener, listeners

_AT_ONCE = 128  # So many addresses are asked for together.
_PATIENCE = 0.2  # Seconds to wait for their answers.


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """Findings for host ports that a firewall blocks or that hide the host's own, and for addresses used twice."""
    records = [record for record, _ in live]
    yield from _blocked_ports(context, records)
    yield from _shadowed_ports(records)
    yield from _address_conflicts(live)


def _plain_mappings(record: Record, chain: Chain) -> list[PortMapping]:
    """The chain's port mappings that we can read with certainty.

    If plugins before us made its interface, they are those that the runtime offered us, as it offered them the same.
    """
    entries = chain.port_mappings
    if not entries and chain.inherited:
        entries = record.port_mappings
    return [PortMapping.read(entry) for entry in entries if is_plain_mapping(entry)]


def _blocked_ports(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    """A warning for each network whose host ports iptables' FORWARD policy closes to other machines."""

    @cache
    def accepts(version: int) -> list[Rule] | None:
        """The rules that may accept a forwarded connection of this IP version. None unless FORWARD's policy is DROP."""
        tool = context.firewalls.default(version)
        table = tool.save("filter") if tool else None
        if not table or ":FORWARD DROP" not in table.text:
            return None
        return list(_accept_rules(table, "FORWARD", set()))

    netlink = Rtnetlink(context.host)
    routes = (index for version in (4, 6) for index in netlink.routes(version, MAIN_TABLE))
    links = (netlink.link(name) for name in map(context.host.name, set(routes)) if name)
    uplinks = [link.name for link in links if link and link.name != "lo" and leads_off_the_node(netlink, link)]
    blocked: dict[str, dict[Attachment, None]] = {}
    for record in records:
        for address in _addresses_behind_forward_chain(record):
            route = netlink.route_to(address)
            device = context.host.name(route[0]) if route else None
            rules = accepts(address.version)
            if rules is not None and not any(may_open(rule, address, device or "", uplinks) for rule in rules):
                blocked.setdefault(record.attachment.network, {})[record.attachment] = None
    for network, attachments in blocked.items():
        message = f"iptables' FORWARD policy keeps other machines from the host ports of {first_of(list(attachments))}"
        remedy = f'In {network}, have portmap among the delegates, add "openPorts": true, and restart those containers.'
        yield Finding("ports-blocked", WARNING, message, remedy)


def _addresses_behind_forward_chain(record: Record) -> Iterator[Cidr]:
    """The container's addresses that have host ports for other machines, unless `openPorts` or its link opens those."""
    if opens_ports(record):
        return
    for chain in record.chains:
        if record.link and chain.ifname == record.primary:
            continue
        public = [
            mapping
            for mapping in _plain_mappings(record, chain)
            if not (mapping.bound and mapping.bound.is_within(LOOPBACKS))
        ]
        for address in chain.first_addresses:
            if any(mapping.serves(address) for mapping in public):
                yield address


def _accept_rules(table: Table, chain: str, seen: set[str]) -> Iterator[Rule]:
    """The ACCEPT rules for new connections in this chain and in those that it jumps to, skipping chains in `seen`.

    It leaves out the two that the firewall plugin has for each address, and those of `openPorts`.
    """
    seen.add(chain)
    for rule in table.rules(chain):
        if (
            rule.target == "ACCEPT"
            and not rule.value("-s").endswith(("/32", "/128"))
            and _matches_new_connections(rule)
        ):
            yield rule
        elif rule.target in table and rule.target not in seen and not rule.target.startswith("CNI-OPEN-"):
            yield from _accept_rules(table, rule.target, seen)


def _matches_new_connections(rule: Rule) -> bool:
    """Whether the rule's conntrack states, if it names any, include NEW or DNAT."""
    options = dict(pairwise(rule.words))
    states = options.get("--ctstate") or options.get("--state") or "NEW"
    return not {"NEW", "DNAT"}.isdisjoint(states.split(","))


def may_open(rule: Rule, address: Cidr, device: str, uplinks: Sequence[str]) -> bool:
    """Whether an ACCEPT for new connections may be meant for those from elsewhere to this container. Pure.

    One that names only a way in, and no uplink, is taken for another program's, such as Docker's for its bridge.
    """
    out, into, to = (rule.value(option) for option in ("-o", "-i", "-d"))
    if (
        (out and not _matches_interface(device, out))
        or (into and _matches_interface(device, into))
        or "icmp" in rule.value("-p")
    ):
        return False
    with suppress(ValueError):
        if to and not address.is_within([Cidr.parse(to)]):
            return False
    ports = rule.value("--dport") or rule.value("--dports")
    from_outside = any(_matches_interface(uplink, into) for uplink in uplinks) if into else rule.value("-s")
    takes_mapped = "DNAT" in ",".join(rule.words).split(",")
    takes_all = rule.words == ("-j", "ACCEPT")
    return bool(out or to or ports or from_outside or takes_mapped or takes_all)


def _matches_interface(device: str, pattern: str) -> bool:
    """Whether iptables' interface pattern, in which a final `+` is a wildcard, matches the device."""
    return device.startswith(pattern[:-1]) if pattern.endswith("+") else device == pattern


def _shadowed_ports(records: Sequence[Record]) -> Iterator[Finding]:
    """A warning for each host port of a container that takes traffic meant for a program listening on the host."""
    mapped = [
        (record, mapping) for record in records for chain in record.chains for mapping in _plain_mappings(record, chain)
    ]
    if not mapped:
        return
    on_port: dict[tuple[str, int], list[Listener]] = {}
    for listener in listeners() or ():
        on_port.setdefault((listener.protocol, listener.port), []).append(listener)
    programs = cache(_programs_by_socket)
    for record, mapping in mapped:
        versions = {
            address.version for chain in record.chains for address in chain.addresses if mapping.serves(address)
        }
        for listener in on_port.get((mapping.protocol, mapping.host_port), ()):
            if mapping.bound:
                is_hidden = listener.takes(mapping.bound)
            else:
                is_hidden = listener.both_families or listener.address.version in versions
            if is_hidden and (program := programs().get(listener.inode, "")) not in PORT_HOLDERS:
                port = f"{mapping.host_port}/{mapping.protocol}"
                message = f"{record.attachment}: its host port {port} hides that of {program or 'the host'}"
                yield Finding("port-shadows-host", WARNING, message, "Give the container another host port.")


def _programs_by_socket() -> dict[int, str]:
    """The name of a program that has each socket open, by the socket's inode."""
    programs = {}
    for path in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if (target := os.readlink(path)).startswith("socket:["):
                with open(path.partition("/fd/")[0] + "/comm", errors="replace") as file:
                    programs[int(target[8:-1])] = file.read().strip()
    return programs


def _address_conflicts(live: Live) -> Iterator[Finding]:
    """Ask the LAN for each container's address, and warn of any that another machine answers for.

    Only interfaces on a LAN are asked. Behind a veth alone, a host may answer for any address.
    """
    wanted = [
        (record, opener, chain.ifname, address)
        for record, opener in live
        for chain in record.chains
        if chain.has(known.ON_A_MASTER) or chain.has(known.ON_A_BRIDGE) or chain.has(known.TAKES_A_DEVICE)
        for address in chain.addresses
    ]
    for start in range(0, len(wanted), _AT_ONCE):
        asked = []
        for record, opener, name, address in wanted[start : start + _AT_ONCE]:
            with suppress(OSError):  # Other findings say that it is down or gone.
                if netns := opener():
                    asked.append((record, address, Inquiry(netns, name, address)))
        if asked:
            time.sleep(_PATIENCE)
        answers = [(record, address, inquiry.other_mac()) for record, address, inquiry in asked]
        with ThreadPoolExecutor(32) as pool:  # Closing each takes a grace period of the kernel's.
            list(pool.map(Inquiry.close, (inquiry for *_, inquiry in asked)))
        remedy = "Give that machine another address, or leave this one out of the pool and restart the container."
        for record, address, mac in answers:
            if mac:
                message = f"{record.attachment}: {mac} answers for {address.ip} too"
                yield Finding("address-conflict", WARNING, message, remedy)
