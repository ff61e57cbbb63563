"""An ADD that meets another attachment's address or host port: a dead holder gives way, and a live one doesn't."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from ..config.chains import Chain
from ..context import Context
from ..known import plugins as known
from ..records.model import Record, port_name
from ..spec.document import Json, get
from ..spec.errors import INVALID_CONFIG, CniError
from ..teardown.collect import collect
from ..teardown.facts import ABANDONED, RECORD, Target
from ..teardown.liveness import DEAD, LIVE
from ..teardown.sight import Sight


def meet(context: Context, record: Record, holders: Sequence[Record], wanted: frozenset[str]) -> None:
    """`holders` have claimed some of the addresses and ports that are `wanted` for `record`."""
    sight = Sight(context.host)
    states = {holder: sight.look(holder).state for holder in holders}
    _tear_down(context, record, [holder for holder in holders if states[holder] == DEAD])
    live = [holder for holder in holders if states[holder] == LIVE]
    for holder in live:
        if ip := duplicate_address(record, holder):
            raise CniError(
                INVALID_CONFIG,
                f"{ip} was leased again while {holder.attachment} still has it, so its lease was lost; "
                "run cni-order repair",
            )
    for holder in live if wanted & record.ports else ():
        if taken := shared_ports(record, holder):
            context.log.warning(
                f"{holder.attachment} maps host port {', '.join(taken[:5])} too; only one gets the traffic"
            )


def free_leases(context: Context, record: Record, network: str, most: int) -> bool:
    """After an IPAM plugin has failed, tear down some of its network's dead. Says whether that has freed anything."""
    sight = Sight(context.host)
    dead = (
        found
        for found in context.store.all()
        if isinstance(found, Record)
        and any(one.network == network and one.delegates for one in found.chains)
        and sight.look(found).state == DEAD
    )
    while batch := list(islice(dead, most)):
        if _tear_down(context, record, batch):
            return True
        most *= 2  # Each batch takes a census.
    return False


def _tear_down(context: Context, record: Record, dead: Sequence[Record]) -> int:
    """Says how many records have gone. Another's trouble is no reason to fail this ADD."""
    targets, removed = [Target(one.attachment, ABANDONED, RECORD, one) for one in dead], 0
    try:
        for outcome in collect(context, targets, held=record.attachment.container_id):
            reason = outcome.failures.merged().msg if outcome.failures else outcome.spared
            context.log.warning(f"{outcome.target} is dead and in the way: {reason or 'it has been torn down'}")
            removed += not context.store.load(outcome.target.attachment)
    except CniError as error:
        context.log.failure(error)
    return removed


def duplicate_address(record: Record, holder: Record) -> str | None:
    """Other IPAM plugins may give out one address twice on purpose."""
    for chain in (chain for chain in record.chains if chain.has(known.LEASES_IN_FILES)):
        for theirs in holder.chains:
            same_wire = _wires(chain) & _wires(theirs) if theirs.delegates else chain.network == theirs.network
            if same_wire and (both := chain.ips & theirs.ips):
                return min(both)
    return None


def _wires(chain: Chain) -> set[tuple[object, ...]]:
    """The bridge or master that it is plugged into, and its VLAN there."""
    return {
        (
            one.bridge,
            str(get(one.config, "master") or ""),
            str(get(one.config, "vlan") or get(one.config, "vlanId") or ""),
        )
        for one in chain.delegates
        if one.bridge or (one.has(known.ON_A_MASTER) and not get(one.config, "linkInContainer"))
    }


def shared_ports(record: Record, holder: Record) -> list[str]:
    theirs: dict[str | None, list[Json]] = {}
    for mapping in holder.port_mappings:
        theirs.setdefault(port_name(mapping), []).append(mapping)
    taken = (
        "/".join(name.split("-")[::-1])
        for mapping in record.port_mappings
        if (name := port_name(mapping)) and any(_overlap(mapping, other) for other in theirs.get(name, ()))
    )
    return list(dict.fromkeys(taken))


def _overlap(*mappings: Json) -> bool:
    """Whether two mappings of one port listen on a common address of the host."""
    one, other = (str(get(mapping, "hostIP") or "") for mapping in mappings)
    if not one or not other or one == other:
        return True
    return (":" in one) == (":" in other) and bool({one, other} & {"0.0.0.0", "::"})
