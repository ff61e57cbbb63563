"""Closing the host ports of a dead container that lead to a live one.

A firewall that is restored from a saved copy brings back the port mappings of containers that have gone since. If
such a container's address has passed to another, its host port opens a way to that one which nobody asked for. No
record names these rules any more, so the proof that they are dead is that the live container alone has the address.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from ...context import Context
from ...findings import ERROR, NOTE, Finding, Report
from ...firewall.native import COMMENT_LIMIT
from ...firewall.programs import Iptables
from ...firewall.ruleset import Change, Rule
from ...firewall.transaction import TableEdit
from ...host.conntrack import Flow, forget_flows
from ...live.state import HostState
from ...live.translations import remove_translations
from ...live.wants import LOCK
from ...log import send_to_syslog
from ...objects import openports
from ...objects.owner import owner_of
from ...objects.ports_listed import Translation
from ...records.model import Origin, Record
from ...spec.addresses import Cidr
from ...spec.errors import Failures
from ...spec.parameters import Attachment
from ...spec.value import value
from ...teardown.facts import State
from ...teardown.liveness import NetnsSearch


@value
class LiveAttachment:
    """The little that is needed of a live attachment. Ten thousand whole records would take 200 MB."""

    attachment: Attachment
    ips: tuple[str, ...]
    origin: Origin
    owner_names: tuple[str, ...]  # Those that the rules for its host ports may stand under.

    @classmethod
    def of(cls, record: Record) -> LiveAttachment:
        """What is needed of this record."""
        return cls(record.attachment, tuple(record.ips), record.origin, tuple(_owner_names(record)))


@value
class _Opening:
    """A jump of `openPorts`, which lets mapped connections to one address pass, as it stands on the host."""

    tool: Iptables
    jump: Rule


@value
class _Suspect:
    """Rules that lead to an address, and that no live container's record accounts for."""

    description: str
    address: str
    owner_name: str  # The name of their chain, or the comment of a native rule.
    rules: Translation | _Opening
    udp_port: int | None = None


def close_misdirected_ports(
    context: Context, live: Sequence[LiveAttachment], report: Report, *, dry_run: bool, failure: str = "repair-failed"
) -> None:
    """Remove what leads to one of the `live` attachments on a dead container's behalf. `failure` is a finding's id."""
    holders: dict[str, list[LiveAttachment]] = {}
    for holder in live:
        for address in holder.ips:
            holders.setdefault(address, []).append(holder)
    if not holders:
        return
    failures = Failures()
    state = HostState(context, whole=False)
    with failures:
        if suspects := [suspect for suspect in _unaccounted(state, live) if suspect.address in holders]:
            # While its holder is locked, an address can't pass back to the container that the rules name.
            ids = {holder.attachment.container_id for suspect in suspects for holder in holders[suspect.address]}
            with context.locks.idle_containers(ids, strict=False) as idle:
                dead = _proved_dead(state, suspects, holders, idle, report, failure)
                if dead and not dry_run:
                    _remove(state, list(dead))
                    _log_removals(dead)
            verb = "would remove" if dry_run else "removed"
            report.changed += [(verb, subject) for subject in dict.fromkeys(dead.values())]
    for error in failures:
        message = f"can't look for, or close, the host ports of dead containers: {error.msg}"
        report.findings.append(Finding(failure, ERROR, message, "Remove the cause, and run this again."))


def _log_removals(suspects: Iterable[_Suspect]) -> None:
    """Send syslog one line for each dead container whose port mappings are among these, which have been removed."""
    marks = (suspect.rules.mark for suspect in suspects if not isinstance(suspect.rules, _Opening))
    for network, container_id in sorted({(mark.network, mark.container_id) for mark in marks if mark}):
        send_to_syslog({"verb": "CLEANUP", "network": network, "container": container_id, "removed": "ports"})


def _owner_names(record: Record) -> set[str]:
    """All the names that the rules for a record's host ports may stand under."""
    container_id = record.attachment.container_id
    names = {container_id[:COMMENT_LIMIT]}
    for chain in record.chains:
        owner = owner_of(container_id, chain)
        names |= {owner.dnat_chain, openports.chain_of(owner)}
    return names


def _unaccounted(state: HostState, live: Sequence[LiveAttachment]) -> Iterator[_Suspect]:
    """The port mappings and `openPorts` jumps that stand under no live record's name.

    Only their chains are listed, so on a node that is well this reads little.
    """
    known = {name for holder in live for name in holder.owner_names}
    for translation in state.translations.other_than(known):
        if not translation.mark:
            continue
        container_id, port, protocol = translation.mark.container_id, translation.host_port, translation.protocol
        name = translation.rules[-1].chain if translation.rules else container_id
        description = f"the dead container {container_id}'s mapping of host port {port}/{protocol}"
        yield _Suspect(description, translation.target, name, translation, port if protocol == "udp" else None)
    for tool in state.context.firewalls.all:
        for jump in tool.read("filter", [openports.ENTRY]).rules(openports.ENTRY):
            name, address = jump.target, openports.opened_address(jump)
            if name.startswith(openports.CHAIN_PREFIX) and address and name not in known:
                yield _Suspect(f"a dead container's openPorts chain {name}", address, name, _Opening(tool, jump))


def _proved_dead(
    state: HostState,
    suspects: list[_Suspect],
    holders: dict[str, list[LiveAttachment]],
    idle: set[str],
    report: Report,
    failure: str,
) -> dict[_Suspect, str]:
    """The suspects that may go, each as the report names it. Those that can't be judged now are added to `report`."""
    search = NetnsSearch(state.context)
    dead: dict[_Suspect, str] = {}
    for suspect in suspects:
        its_holders = holders[suspect.address]
        attachment = its_holders[0].attachment
        subject = f"{suspect.description}, which leads to {attachment}"
        if any(holder.attachment.container_id not in idle for holder in its_holders):
            message = f"left {subject}: another call is working on that"
            report.findings.append(Finding("container-busy", NOTE, message).about(attachment))
        elif _may_serve_its_owner(state, search, suspect, its_holders):
            continue
        elif blind_spot := _blind_spot(state, its_holders):
            message = f"left {subject}, as not every container can be seen: {blind_spot}"
            report.findings.append(Finding(failure, ERROR, message, "Run this on the host itself.").about(attachment))
        else:
            dead[suspect] = subject
    return dead


def _may_serve_its_owner(
    state: HostState, search: NetnsSearch, suspect: _Suspect, holders: list[LiveAttachment]
) -> bool:
    """Whether the container that the rules were written for may have their address too, as on another bridge."""
    mark = suspect.rules.mark if isinstance(suspect.rules, Translation) else None
    if mark and any(mark.names(holder.attachment.container_id) for holder in holders):
        return True  # They are the holder's own, from a portmap that ran under another network's name.
    for claimant in state.context.store.claimants(suspect.address):
        if not isinstance(claimant, Record):
            return True
        if suspect.owner_name in _owner_names(claimant) and search.look(claimant).state != State.DEAD:
            return True
    users = {netns for netns, _ in state.census.interfaces.uses.get(suspect.address, ())}
    return not users <= {holder.origin.netns for holder in holders}


def _blind_spot(state: HostState, holders: list[LiveAttachment]) -> str:
    """Why another container with the address may be out of sight. Empty if none can be."""
    census = state.census
    if census.interfaces.gaps:
        return census.interfaces.gaps[0]
    if not all(census.has_view(holder.origin.mount_ns, holder.origin.pid_ns) for holder in holders):
        return "the runtime's mounts or processes are hidden"
    return ""


def _closing(tool: Iptables, jumps: set[Rule], _refused: bool) -> list[Change]:
    """List FORWARD afresh, and return the change that deletes these jumps and each chain that they leave unused."""
    edit = TableEdit(tool.read("filter", [openports.ENTRY]))
    edit.delete(rule for rule in edit.rules(openports.ENTRY) if rule in jumps)
    still_used = {rule.target for rule in edit.rules(openports.ENTRY)}
    for chain in sorted({rule.target for rule in edit.deleted} - still_used):
        edit.drop(chain)
    return [edit.change]


def _remove(state: HostState, dead: list[_Suspect]) -> None:
    """Delete these suspects' rules, and have the kernel forget the UDP flows that they translated."""
    context = state.context
    with context.locks.node_wide(LOCK):
        remove_translations(context, [suspect.rules for suspect in dead if isinstance(suspect.rules, Translation)])
        openings = [suspect.rules for suspect in dead if isinstance(suspect.rules, _Opening)]
        for tool in context.firewalls.all:
            if jumps := {opening.jump for opening in openings if opening.tool is tool}:
                tool.converge(partial(_closing, tool, jumps))
    # A UDP flow would go on being translated for as long as its client sends.
    translated = {(suspect.address, suspect.udp_port) for suspect in dead if suspect.udp_port}
    packed = {Cidr.host(address).packed for address, _ in translated}

    def came_by_a_dead_mapping(flow: Flow) -> bool:
        """Whether a flow is UDP that one of the removed mappings has translated."""
        (dialled, port), (server, _) = flow.dialled, flow.server
        return flow.protocol == "udp" and dialled != server and (server.ip, port) in translated

    if translated:
        with suppress(OSError):
            forget_flows(context.host, came_by_a_dead_mapping, lambda entry: any(word in entry for word in packed))
