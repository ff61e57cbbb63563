"""An ADD that wants an address or a host port which another attachment holds.

A dead holder is torn down. A live one fails the ADD if it has the same address on the same wire, and gets a warning if
it has the same host port. Few ADDs meet a holder, so only those load this module and the teardown.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from copy import copy

from ..config.chains import Chain, Delegate
from ..config.portmappings import port_name
from ..context import Context
from ..known import plugins as known
from ..records.model import Record
from ..spec.document import Json, get
from ..spec.errors import INVALID_CONFIG, CniError, Failures
from ..spec.parameters import Attachment
from ..teardown.batches import collect
from ..teardown.execute import TargetOutcome
from ..teardown.facts import Cause, Source, State, Target
from ..teardown.liveness import NetnsSearch


def settle_with_holders(context: Context, record: Record, holders: Sequence[Record], wanted: frozenset[str]) -> None:
    """Tear down the dead `holders`, raise if a live one has an address of `record`, and warn if it has a host port.

    Each holder has claimed some of the addresses and ports that are `wanted` for `record`.
    """
    search = NetnsSearch(context)
    states = {holder: search.look(holder).state for holder in holders}
    dead = []
    for holder in holders:
        if states[holder] == State.DEAD:
            only_rules = not holder.ips & wanted and has_slow_delegates_without_ports(holder)
            dead.append(Target(holder.attachment, Cause.ABANDONED, Source.RECORD, holder, only_rules=only_rules))
    tear_down_dead(context, record.attachment, dead, time.monotonic() + context.timeout)

    live = [holder for holder in holders if states[holder] == State.LIVE]
    for holder in live:
        if ip := _duplicate_address(record, holder):
            raise CniError(
                INVALID_CONFIG,
                f"{ip} was leased again while {holder.attachment} still has it, so its lease was lost; "
                "run cni-order repair",
            ).because("address-taken", holder=holder.attachment.container_id)
    if not wanted & record.ports:
        return
    for holder in live:
        if ports := _shared_ports(record, holder):
            context.log.warning(
                f"{holder.attachment} maps host port {', '.join(ports[:5])} too; only one gets the traffic"
            )


def address_shared_with_unwrapped(context: Context, record: Record, entry: Record) -> str | None:
    """An address of `record` that a live container in the runtime's cache has on the same wire, in another netns."""
    if entry.attachment == record.attachment:
        return None
    ip = _duplicate_address(record, entry)
    if not ip:
        return None
    placed = NetnsSearch(context).place(entry)
    if not placed or placed.origin.netns == record.origin.netns:
        return None
    return ip


def tear_down_dead(
    context: Context, adding: Attachment, dead: Sequence[Target], deadline: float
) -> list[TargetOutcome]:
    """Tear down the dead attachments that are in the way of the one that is being added, and log each outcome.

    Their failures don't fail this ADD, and their delegates get no longer than until `deadline`, on the monotonic clock.
    """
    hurried = copy(context)
    hurried.deadline = deadline
    outcomes = []
    try:
        for outcome in collect(hurried, dead, held=adding.container_id):
            reason = outcome.failures.merged().msg if outcome.failures else outcome.spared
            context.log.warning(f"{outcome.target} is dead and in the way: {reason or 'it has been torn down'}")
            outcomes.append(outcome)
    except CniError as error:
        context.log.failure(error)
        return [TargetOutcome(target, Failures(), error.msg) for target in dead]
    return outcomes


def has_slow_delegates_without_ports(holder: Record) -> bool:
    """Whether it has delegates whose DEL may take any time, and none of those is needed to free its host ports."""
    slow = [delegate for chain in holder.chains for delegate in chain.delegates if _may_be_slow(delegate)]
    return bool(slow) and not any(delegate.port_mappings for delegate in slow)


def _may_be_slow(delegate: Delegate) -> bool:
    """Whether a delegate's DEL may take any time: it or its IPAM plugin is a third party's, or that asks a daemon."""
    if not delegate.is_stock:
        return True
    if not delegate.ipam_type:
        return False
    return not known.is_stock(delegate.ipam_type) or delegate.has(known.NEEDS_DAEMON)


def _duplicate_address(record: Record, holder: Record) -> str | None:
    """An address that host-local gave `record` and that `holder` has on the same wire, or None.

    Other IPAM plugins may give out one address twice on purpose.
    """
    for chain in record.chains:
        if not chain.has(known.LEASES_IN_FILES):
            continue
        for holders_chain in holder.chains:
            if holders_chain.delegates:
                same_wire = bool(_wires(chain) & _wires(holders_chain))
            else:
                same_wire = chain.network == holders_chain.network
            if same_wire and (shared := chain.ips & holders_chain.ips):
                return min(shared)
    return None


def are_neighbours(first: Chain, second: Chain) -> bool:
    """Whether two chains are on the same network or the same wire, and so can't both have one address."""
    return first.network == second.network or bool(_wires(first) & _wires(second))


def _wires(chain: Chain) -> set[tuple[str | None, str, str]]:
    """The bridge, master and VLAN of each delegate that plugs the chain's interface into something of the host's."""
    wires = set()
    for delegate in chain.delegates:
        config = delegate.config
        if delegate.bridge or (delegate.has(known.ON_A_MASTER) and not get(config, "linkInContainer")):
            vlan = get(config, "vlan") or get(config, "vlanId") or ""
            wires.add((delegate.bridge, str(get(config, "master") or ""), str(vlan)))
    return wires


def _shared_ports(record: Record, holder: Record) -> list[str]:
    """The host ports that both records map on a common address of the host, each as `8080/tcp`."""
    held: dict[str | None, list[Json]] = {}
    for mapping in holder.port_mappings:
        held.setdefault(port_name(mapping), []).append(mapping)
    shared = []
    for mapping in record.port_mappings:
        name = port_name(mapping)
        if name and any(_share_a_host_ip(mapping, held_mapping) for held_mapping in held.get(name, ())):
            protocol, _, number = name.partition("-")
            shared.append(f"{number}/{protocol}")
    return list(dict.fromkeys(shared))


def _share_a_host_ip(first: Json, second: Json) -> bool:
    """Whether two mappings of one port listen on a common address of the host."""
    first_ip = str(get(first, "hostIP") or "")
    second_ip = str(get(second, "hostIP") or "")
    if not first_ip or not second_ip or first_ip == second_ip:
        return True
    same_family = (":" in first_ip) == (":" in second_ip)
    return same_family and bool({first_ip, second_ip} & {"0.0.0.0", "::"})
