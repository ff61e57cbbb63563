"""For `doctor`: what keeps other machines from a live container, or from a port of the host itself."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from glob import glob

from ...config.chains import Chain
from ...context import Context
from ...findings import NOTE, WARNING, Finding
from ...host.lan import Inquiry
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...known.runtimes import PORT_HOLDERS
from ...live.rivals import router_signs, router_signs_in
from ...records.cache import chains_with_earlier_plugins
from ...records.identity import Live, Opener
from ...records.model import Record
from ...spec.addresses import Cidr
from ...spec.value import replace, value
from .blockages import check_firewalls
from .journeys import plain_mappings
from .listeners import Listener, listeners

_AT_ONCE = 128  # So many addresses are asked for together.
_PATIENCE = 0.2  # Seconds to wait for their answers.


@value
class _Question:
    """Who has `address`, to be asked through the interface of a live container's chain."""

    record: Record
    opener: Opener
    chain: Chain
    address: Cidr


def findings(context: Context, live: Live) -> Iterator[Finding]:
    """Findings for what a firewall blocks, for host ports that hide the host's own, and for addresses used twice."""
    records = [record for record, _ in live]
    yield from check_firewalls(context, records)
    yield from _shadowed_ports(records)
    yield from _address_conflicts(context, live)


def _shadowed_ports(records: Sequence[Record]) -> Iterator[Finding]:
    """A warning for each host port of a container that takes traffic meant for a program listening on the host."""
    mapped = [
        (record, mapping)
        for record in records
        for chain in chains_with_earlier_plugins(record)
        for mapping in plain_mappings(record, chain)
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
            if not is_hidden:
                continue
            holders = programs().get(listener.inode, {"the host"})
            if servers := holders.difference(PORT_HOLDERS):
                port = f"{mapping.host_port}/{mapping.protocol}"
                message = f"{record.attachment}: its host port {port} hides that of {min(servers)}"
                remedy = "Give the container another host port."
                yield Finding("port-shadows-host", WARNING, message, remedy).about(record.attachment)


def _programs_by_socket() -> dict[int, set[str]]:
    """The names of the programs that have each socket open, by the socket's inode."""
    programs: dict[int, set[str]] = {}
    for path in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if (target := os.readlink(path)).startswith("socket:["):
                with open(path.partition("/fd/")[0] + "/comm", errors="replace") as file:
                    programs.setdefault(int(target[8:-1]), set()).add(file.read().strip())
    return programs


def _address_conflicts(context: Context, live: Live) -> Iterator[Finding]:
    """Ask the LAN for each container's address, and warn of any that another machine answers for.

    Only interfaces on a LAN are asked. Behind a veth alone, a host may answer for any address.
    """
    questions = [
        _Question(record, opener, chain, address)
        for record, opener in live
        for chain in record.chains
        if chain.has(known.ON_A_MASTER) or chain.has(known.ON_A_BRIDGE) or chain.has(known.TAKES_A_DEVICE)
        for address in chain.addresses
    ]
    answered = dict(_answers(questions))
    if not answered:
        return
    hosts_addresses = {address for _, address in Rtnetlink(context.host).addresses()}
    proxies, routers = _proxies_and_routers([questions[number] for number in answered])
    # Some routers answer for just the addresses that they have seen. One that leaves out any of ours is not of those.
    maybe_proxies: dict[Cidr, set[str]] = {}  # By subnet.
    for number, question in enumerate(questions):
        subnet = question.address.network
        maybe_proxies[subnet] = maybe_proxies.get(subnet, routers) & answered.get(number, set())
    for number, macs in answered.items():
        record, address = questions[number].record, questions[number].address
        rivals = macs
        if address.alone not in hosts_addresses:  # The host's answer for an address that it has is no proxy's.
            rivals = macs - proxies - maybe_proxies[address.network]
        if rivals:
            message = f"{record.attachment}: {min(rivals)} answers for {address.ip} too"
            remedy = f"Give that machine another address, or {_way_to_move(record, address)}, and restart it."
            yield Finding("address-conflict", WARNING, message, remedy).about(record.attachment)
        elif doubtful := macs - proxies:
            message = f"{record.attachment}: the router {min(doubtful)} answers for {address.ip} too, maybe as a proxy"
            remedy = f"If the address is the router's own, {_way_to_move(record, address)}, and restart it."
            yield Finding("address-conflict", NOTE, message, remedy).about(record.attachment)


def _proxies_and_routers(questions: Sequence[_Question]) -> tuple[set[str], set[str]]:
    """Ask these questions' LANs for their routers. Returns the MACs of those that answer for all, and of every one."""
    by_sign = {
        (question.chain.network, question.chain.ifname, sign): replace(question, address=sign)
        for question in questions
        if question.chain.result
        for sign in router_signs_in(question.chain.result)
    }
    for_signs = list(by_sign.values())
    nobodys = {sign for question in questions for sign in router_signs([], [question.address.network])}
    proxies, routers = set[str](), set[str]()
    for number, macs in _answers(for_signs):
        routers |= macs
        if for_signs[number].address in nobodys:
            proxies |= macs
    return proxies, routers


def _answers(questions: Sequence[_Question]) -> Iterator[tuple[int, set[str]]]:
    """Ask these questions, and yield the index of each that other machines have answered, with their MACs."""
    for start in range(0, len(questions), _AT_ONCE):
        asked = {}
        for number, question in enumerate(questions[start : start + _AT_ONCE], start):
            with suppress(OSError):  # Other findings say that it is down or gone.
                if netns := question.opener():
                    asked[number] = Inquiry(netns, question.chain.ifname, question.address)
        if asked:
            time.sleep(_PATIENCE)
        answers = {number: inquiry.other_macs() for number, inquiry in asked.items()}
        with ThreadPoolExecutor(32) as pool:  # Closing each takes a grace period of the kernel's.
            list(pool.map(Inquiry.close, asked.values()))
        yield from ((number, macs) for number, macs in answers.items() if macs)


def _way_to_move(record: Record, address: Cidr) -> str:
    """How a container is kept from getting this address again, which depends on where it got it."""
    chain = next(chain for chain in record.chains if address in chain.addresses)
    if address.ip in record.reserved:
        return "reserve another for the container in workloads"
    if chain.has(known.NEEDS_DAEMON):
        return "have the DHCP server give the container another"
    if chain.has(known.LEASES_IN_FILES):
        return "leave this one out of the container's pool"
    return "configure another for the container"
