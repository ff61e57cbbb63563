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
from ...objects.localnet import leads_off_the_node
from ...objects.openports import opens_ports
from ...objects.ports import PortMapping
from ...records.identity import Live
from ...records.model import Record
from ...spec.addresses import MAIN_TABLE, Cidr
from ...spec.parameters import Attachment
from .why import LOOPBACK, Listener, listeners

_AT_ONCE, _PATIENCE = 128, 0.2


def findings(context: Context, live: Live) -> Iterator[Finding]:
    records = [record for record, _ in live]
    yield from _blocked_ports(context, records)
    yield from _shadowed_ports(records)
    yield from _conflicts(live)


def _mappings(record: Record, chain: Chain) -> list[PortMapping]:
    """The plugins before us were offered what we were."""
    entries = chain.port_mappings or (record.port_mappings if chain.inherited else ())
    return [PortMapping.read(entry) for entry in entries if is_plain_mapping(entry)]


def _blocked_ports(context: Context, records: Sequence[Record]) -> Iterator[Finding]:
    @cache
    def accepts(version: int) -> list[Rule] | None:
        """None unless the policy is DROP."""
        tool = context.firewalls.default(version)
        table = tool.save("filter") if tool else None
        return list(_accepts(table, "FORWARD", set())) if table and ":FORWARD DROP" in table.text else None

    netlink = Rtnetlink(context.host)
    routes = (index for version in (4, 6) for index in netlink.routes(version, MAIN_TABLE))
    links = (netlink.link(name) for name in map(context.host.name, set(routes)) if name)
    uplinks = [link.name for link in links if link and link.name != "lo" and leads_off_the_node(netlink, link)]
    blocked: dict[str, dict[Attachment, None]] = {}
    for record in (record for record in records if not opens_ports(record)):
        for chain in (chain for chain in record.chains if not (record.link and chain.ifname == record.primary)):
            mappings = [one for one in _mappings(record, chain) if not (one.bound and one.bound.is_within(LOOPBACK))]
            for address in (one for one in chain.first_addresses if any(m.serves(one) for m in mappings)):
                device = (route := netlink.route_to(address)) and context.host.name(route[0])
                rules = accepts(address.version)
                if rules is not None and not any(may_open(rule, address, device or "", uplinks) for rule in rules):
                    blocked.setdefault(record.attachment.network, {})[record.attachment] = None
    for network, attachments in blocked.items():
        message = f"iptables' FORWARD policy keeps other machines from the host ports of {first_of(list(attachments))}"
        remedy = f'In {network}, have portmap among the delegates, add "openPorts": true, and restart those containers.'
        yield Finding("ports-blocked", WARNING, message, remedy)


def _accepts(table: Table, chain: str, seen: set[str]) -> Iterator[Rule]:
    """Those that a forwarded packet can meet, but for the two that the firewall plugin has for each address."""
    seen.add(chain)
    for rule in table.rules(chain):
        if rule.target == "ACCEPT" and not rule.value("-s").endswith(("/32", "/128")) and _takes_new(rule):
            yield rule
        elif rule.target in table and rule.target not in seen and not rule.target.startswith("CNI-OPEN-"):
            yield from _accepts(table, rule.target, seen)


def _takes_new(rule: Rule) -> bool:
    options = dict(pairwise(rule.words))
    states = options.get("--ctstate") or options.get("--state") or "NEW"
    return not {"NEW", "DNAT"}.isdisjoint(states.split(","))


def may_open(rule: Rule, address: Cidr, device: str, uplinks: Sequence[str]) -> bool:
    """Whether an ACCEPT for new connections may be meant for those from elsewhere to this container. Pure.

    One that names only a way in, and no uplink, is taken for another program's, such as Docker's for its bridge.
    """
    out, into, to = rule.value("-o"), rule.value("-i"), rule.value("-d")
    if (out and not _is_named(device, out)) or (into and _is_named(device, into)) or "icmp" in rule.value("-p"):
        return False
    with suppress(ValueError):
        if to and not address.is_within([Cidr.parse(to)]):
            return False
    ports = rule.value("--dport") or rule.value("--dports")
    from_outside = any(_is_named(one, into) for one in uplinks) if into else rule.value("-s")
    return bool(
        out
        or to
        or ports
        or from_outside
        or "DNAT" in ",".join(rule.words).split(",")
        or rule.words == ("-j", "ACCEPT")
    )


def _is_named(device: str, pattern: str) -> bool:
    return device.startswith(pattern[:-1]) if pattern.endswith("+") else device == pattern


def _shadowed_ports(records: Sequence[Record]) -> Iterator[Finding]:
    mapped = [(record, one) for record in records for chain in record.chains for one in _mappings(record, chain)]
    on_port: dict[tuple[str, int], list[Listener]] = {}
    for listener in (listeners() if mapped else None) or ():
        on_port.setdefault((listener.protocol, listener.port), []).append(listener)
    programs = cache(_programs_by_socket)
    for record, mapping in mapped:
        versions = {one.version for chain in record.chains for one in chain.addresses if mapping.serves(one)}
        for listener in on_port.get((mapping.protocol, mapping.host_port), ()):
            hit = (
                listener.takes(mapping.bound)
                if mapping.bound
                else listener.both_families or listener.address.version in versions
            )
            if hit and (program := programs().get(listener.inode, "")) not in PORT_HOLDERS:
                port = f"{mapping.host_port}/{mapping.protocol}"
                message = f"{record.attachment}: its host port {port} hides that of {program or 'the host'}"
                yield Finding("port-shadows-host", WARNING, message, "Give the container another host port.")


def _programs_by_socket() -> dict[int, str]:
    found = {}
    for path in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if (target := os.readlink(path)).startswith("socket:["):
                with open(path.partition("/fd/")[0] + "/comm", errors="replace") as file:
                    found[int(target[8:-1])] = file.read().strip()
    return found


def _conflicts(live: Live) -> Iterator[Finding]:
    """Only where there is a LAN to ask. Behind a veth alone, a host may answer for any address."""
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
                asked += [(record, address, Inquiry(netns, name, address))] if (netns := opener()) else []
        time.sleep(_PATIENCE if asked else 0)
        answers = [(record, address, inquiry.other_mac()) for record, address, inquiry in asked]
        with ThreadPoolExecutor(32) as pool:  # Closing each takes a grace period of the kernel's.
            list(pool.map(Inquiry.close, (inquiry for *_, inquiry in asked)))
        for record, address, mac in (answer for answer in answers if answer[2]):
            remedy = "Give that machine another address, or leave this one out of the pool and restart the container."
            yield Finding(
                "address-conflict", WARNING, f"{record.attachment}: {mac} answers for {address.ip} too", remedy
            )
