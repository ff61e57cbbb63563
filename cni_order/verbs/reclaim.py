"""An ADD that meets another attachment: an earlier one of its own, or one with its address, host port or reservation.

A dead one gives way, and one that runs a task doesn't. Few ADDs meet any, so only those load this and the teardown.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from itertools import islice

from ..config.chains import Chain, Delegate, declared_pools
from ..config.portmappings import port_name
from ..context import Context, Request
from ..host.netns import Netns, uptime
from ..known import plugins as known
from ..known.runtimes import identify
from ..objects import leases
from ..objects.owner import lease_folder
from ..records.locks import wait_for
from ..records.model import ATTACHED, DELETING, Record
from ..spec.addresses import Cidr
from ..spec.document import Json, get, without
from ..spec.errors import INVALID_CONFIG, CniError, Failures
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace
from ..teardown.execute import Outcome, collect, tear_down
from ..teardown.facts import Cause, Source, State, Target
from ..teardown.liveness import Liveness, NetnsSearch
from ..teardown.observe import from_config

_TIME_TO_START = 10  # The seconds that a reservation's holder has to start a task.
_BETWEEN_LOOKS = 0.5  # Seconds. Each look for a task walks /proc.


def replace_earlier(context: Context, request: Request, record: Record | None, previous: Result | None) -> None:
    """With no record, a damaged one."""
    if record:
        target = Target(
            record.attachment, Cause.REPLACED, Source.RECORD, record, netns=request.parameters.netns, previous=previous
        )
    else:
        target = from_config(context, request, Cause.REPLACED, Source.DAMAGED, None)
    tear_down(context, [target])[0].failures.check()


def asking_for(chains: Sequence[Chain], former: frozenset[str]) -> tuple[Chain, ...]:
    """The chains, with host-local asked for those of the addresses that are in its subnets and not leased."""

    def asking(chain: Chain, delegate: Delegate) -> Delegate:
        subnets = [pool[0] for pool in declared_pools(delegate)] if delegate.has(known.LEASES_IN_FILES) else []
        free = []
        for ip in sorted(former):
            with suppress(ValueError):
                free += [ip] if Cidr.host(ip).is_within(subnets) and not leases.read(lease_folder(chain), ip) else []
        args = get(delegate.config, "args") or {}
        if not free or not isinstance(own := get(args, "cni") or {}, dict) or get(own, "ips"):
            return delegate
        args = {**without(args, ["cni"]), "cni": {**own, "ips": free}}
        return replace(delegate, config={**without(delegate.config, ["args"]), "args": args})

    return tuple(replace(chain, delegates=tuple(asking(chain, one) for one in chain.delegates)) for chain in chains)


def refuse_repeat(context: Context, request: Request, record: Record) -> None:
    look = NetnsSearch(context).look(record, request.parameters.netns, further=lambda _: False)
    if look.state == State.LIVE and look.netns and not (record.chained and request.settings.chained):
        raise CniError(INVALID_CONFIG, f"{record.attachment} is already attached, in {look.netns.path}; DEL it first")


def refuse_stranding(
    context: Context, request: Request, stale: list[Record], unrecorded: tuple[Chain, ...], netns: Netns | None
) -> None:
    """Nomad leaves an allocation's tasks in the old netns, and moves them only if the ADD fails.

    For the `unrecorded` chains, the container's leases lead to that netns.
    """
    search, own, old = NetnsSearch(context), request.attachment, {}
    for record in stale:
        look = search.look(record, request.parameters.netns)
        if look.netns:
            old[look.netns.inode] = record.attachment
        elif look.state == State.LIVE:
            message = f"{record.attachment} is still attached in a netns that can't be seen from here; DEL it first"
            raise CniError(INVALID_CONFIG, message)
    for lease in (lease for chain in unrecorded for lease in leases.in_folder(lease_folder(chain))):
        if lease.container_id == own.container_id and not context.store.claimants(lease.ip, but=own):
            old |= {inode: own for (inode, _), _ in search.census.interfaces.uses.get(lease.ip, ())}
    for inode, attachment in old.items():
        if not (netns and netns.inode == inode) and (task := search.census.task(inode)):
            message = f"{attachment} is still attached in another netns, where {task}, would lose its network"
            raise CniError(INVALID_CONFIG, f"{message}; stop that, or DEL it first")


def settle_claims(context: Context, record: Record, holders: Sequence[Record], wanted: frozenset[str]) -> None:
    """`holders` have claimed some of the addresses and ports that are `wanted` for `record`."""
    search = NetnsSearch(context)
    states = {holder: search.look(holder).state for holder in holders}
    dead = [
        Target(
            one.attachment,
            Cause.ABANDONED,
            Source.RECORD,
            one,
            only_rules=not one.ips & wanted and _can_be_put_off(one),
        )
        for one in holders
        if states[one] == State.DEAD
    ]
    _tear_down(context, record.attachment, dead, time.monotonic() + context.timeout)
    live = [holder for holder in holders if states[holder] == State.LIVE]
    for holder in live:
        if ip := _duplicate_address(record, holder):
            raise CniError(
                INVALID_CONFIG,
                f"{ip} was leased again while {holder.attachment} still has it, so its lease was lost; "
                "run cni-order repair",
            )
    for holder in live if wanted & record.ports else ():
        if taken := _shared_ports(record, holder):
            context.log.warning(
                f"{holder.attachment} maps host port {', '.join(taken[:5])} too; only one gets the traffic"
            )


def cached_duplicate(context: Context, record: Record, entry: Record) -> CniError | None:
    """The refusal, if a container in the runtime's cache is live on the same wire with an address of `record`."""
    ip = entry.attachment != record.attachment and _duplicate_address(record, entry)
    if not (ip and (placed := NetnsSearch(context).place(entry))) or placed.origin.netns == record.origin.netns:
        return None
    return CniError(
        INVALID_CONFIG,
        f"{ip} was leased while {entry.attachment}, which isn't wrapped, has it on the same bridge or master; "
        f"keep the two pools apart, or if a lease was lost run cni-order adopt {entry.attachment.network} and repair",
    )


def take_reservation(context: Context, request: Request, holder: Record, name: str, is_successor: bool) -> None:
    """Tear down the holder of a reserved address or MAC, or raise why it keeps that.

    A young holder with no task may be about to start one, or may have stopped already. So this waits until its time to
    start is up, and lets go of its lock meanwhile, for its DEL.
    """
    due: dict[float, float] = {}  # When its time is up, by when it was created: it may be added again meanwhile.
    while True:
        with context.locks.container(holder.attachment.container_id):  # Its DEL may be under way.
            if not isinstance(record := context.store.load(holder.attachment), Record):
                return
            search = NetnsSearch(context)
            look = search.look(record)
            if why := _reason_to_keep(record, look, search, is_successor):
                raise refusal_for(request, record, name, why)
            time_left = due.setdefault(record.created, uptime() + _time_left_to_start(record)) - uptime()
            if look.state == State.DEAD or time_left <= 0:
                cause = Cause.ABANDONED if look.state == State.DEAD else Cause.REPLACED
                (outcome,) = tear_down(context, [Target(record.attachment, cause, Source.RECORD, record)])
                break
        del look, search  # They hold its netns open.
        time.sleep(min(time_left, _BETWEEN_LOOKS))
    why = f"its teardown failed: {outcome.failures[0].msg}" if outcome.failures else outcome.spared
    if why:
        raise refusal_for(request, record, name, why)
    context.log.warning(f"took {name} from {record.attachment}, which no longer runs a task")


def refusal_for(request: Request, holder: Record, name: str, why: str) -> CniError:
    assert request.settings.workloads
    whose = f"{holder.attachment} ({named})" if (named := str(identify(holder.cni_args) or "")) else holder.attachment
    path = request.settings.workloads.reservations.paths[name]
    return CniError(INVALID_CONFIG, f"{path}: {name} is held by {whose}, and {why}; stop that first")


def _reason_to_keep(holder: Record, look: Liveness, search: NetnsSearch, is_successor: bool) -> str | None:
    """Nomad adds a successor before it deletes the predecessor, but only once that one's tasks have ended."""
    if look.state == State.DEAD:
        return None
    if not is_successor:
        return "that doesn't match this entry"
    origin, census = holder.origin, search.census
    if not look.netns or not search.shares_host(holder) or not census.has_view(origin.mount_ns, origin.pid_ns):
        return "its tasks can't be seen from here"
    if task := census.task(look.netns.inode):
        return f"it runs {task}"
    return f"not all processes can be seen: {census.unread[0]}" if census.unread else None


def _time_left_to_start(holder: Record) -> float:
    """In seconds, and never more than all of its time. A record of an earlier release has only the time of day."""
    if holder.state != ATTACHED:
        return 0
    if holder.finished_uptime is not None:
        age = uptime() - holder.finished_uptime
    else:
        age = time.time() - (holder.finished or 0)
    return _TIME_TO_START - max(age, 0)


def _can_be_put_off(holder: Record) -> bool:
    """Whether it has a delegate that may take any time, and that isn't needed to free its host ports."""
    others = [one for chain in holder.chains for one in chain.delegates if not one.is_stock or not _has_stock_ipam(one)]
    return bool(others) and not any(one.port_mappings for one in others)


def _has_stock_ipam(delegate: Delegate) -> bool:
    return not delegate.ipam_type or (known.is_stock(delegate.ipam_type) and not delegate.has(known.NEEDS_DAEMON))


class Reclaimer:
    """For one ADD that keeps failing for want of an address, a MAC or a device. It tries each dead holder once."""

    def __init__(self, context: Context, request: Request) -> None:
        self._context = context
        self._request = request
        self._deadline = time.monotonic() + context.timeout
        self._at_once = 1
        self._tried: set[Attachment] = set()
        self._holders: set[Attachment] | None = None  # At the last look.

    def free_one(self, chain: Chain, lacks_address: bool) -> bool:
        """Says whether another try may succeed."""
        context, search = self._context, NetnsSearch(self._context)
        holds = self._may_hold_address if lacks_address else _may_hold_device
        holders = [one for one in context.store.all() if isinstance(one, Record) and holds(one, chain)]
        before, self._holders = self._holders, {one.attachment for one in holders}
        holders.sort(key=lambda one: (bool(one.failure), _can_be_put_off(one)))  # The quickest first.
        looks = ((one, search.look(one)) for one in holders if one.attachment not in self._tried)
        dead = (
            one
            for one, look in looks
            if look.state == State.DEAD and (look.netns or lacks_address or _has_lent_device(one))
        )
        leaving = {one.attachment.container_id for one in holders if one.state == DELETING}
        contested: set[str] = set()
        while self._has_time() and (batch := list(islice(dead, self._at_once))):
            self._at_once *= 2  # Each batch takes a census.
            targets = [Target(one.attachment, Cause.ABANDONED, Source.RECORD, one) for one in batch]
            outcomes = _tear_down(context, self._request.attachment, targets, self._deadline)
            busy = {one.target.attachment for one in outcomes if one.busy}
            contested |= {one.container_id for one in busy}
            self._tried |= {one.attachment for one in batch} - busy
            if sum(bool(one.spared) for one in outcomes) < len(batch):
                return True
        # Another call may have freed one since this try began. host-local is quick to ask again.
        quick = lacks_address and chain.has(known.LEASES_IN_FILES)
        freed = quick if before is None else bool(before - self._holders - self._tried)
        return self._has_time() and (freed or self._wait_for(leaving, contested))

    def _may_hold_address(self, record: Record, chain: Chain) -> bool:
        asked = self._request.requested_ips if chain.ifname == self._request.attachment.ifname else frozenset()
        families = {":" in ip for ip in asked}  # Of the other family, any address will do.
        return any(
            one.network == chain.network
            and one.delegates
            and (not one.ips or any(ip in asked or (":" in ip) not in families for ip in one.ips))
            and (one.ips or not self._context.locks.is_busy(record.attachment.container_id))  # Else it is asking too.
            for one in record.chains
        )

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def _wait_for(self, leaving: set[str], contested: set[str]) -> bool:
        """Only for calls that are under way: the runtime's next may be waiting for this one.

        The `contested` containers are dead, and another call had them. It may let go before it has torn them down.
        """
        locks, container_ids = self._context.locks, (leaving | contested) - {self._request.attachment.container_id}
        busy = [one for one in container_ids if locks.is_busy(one)]
        if container_ids.intersection(contested).difference(busy):
            return True
        if not busy:
            return not all(map(self._context.store.of_container, container_ids))  # One may just have ended.
        self._context.log.warning(f"waiting for the teardown of {min(busy)}, which may free what this ADD needs")
        return wait_for(lambda: not all(map(locks.is_busy, busy)), self._deadline - time.monotonic())


def _may_hold_device(record: Record, chain: Chain) -> bool:
    """Whether a dead container may keep a MAC, a master or a device of the host's from this chain.

    Its netns may outlive it in dhcp's daemon. Or the kernel may have returned its device under another name.
    """
    if chain.has(known.TAKES_A_DEVICE) and _has_lent_device(record):
        return True
    return any(one.has(known.NEEDS_DAEMON) and are_neighbours(chain, one) for one in record.chains)


def _has_lent_device(record: Record) -> bool:
    return any(chain.device for chain in record.chains)


def _tear_down(context: Context, own: Attachment, dead: Sequence[Target], deadline: float) -> list[Outcome]:
    """Another's trouble is no reason to fail this ADD, nor its delegates' timeout one to outlast ours."""
    outcomes, hurried = [], copy(context)
    hurried.deadline = deadline
    try:
        for outcome in collect(hurried, dead, held=own.container_id):
            reason = outcome.failures.merged().msg if outcome.failures else outcome.spared
            context.log.warning(f"{outcome.target} is dead and in the way: {reason or 'it has been torn down'}")
            outcomes.append(outcome)
    except CniError as error:
        context.log.failure(error)
        return [Outcome(target, Failures(), error.msg) for target in dead]
    return outcomes


def _duplicate_address(record: Record, holder: Record) -> str | None:
    """Other IPAM plugins may give out one address twice on purpose."""
    for chain in (chain for chain in record.chains if chain.has(known.LEASES_IN_FILES)):
        for theirs in holder.chains:
            same_wire = _wires(chain) & _wires(theirs) if theirs.delegates else chain.network == theirs.network
            if same_wire and (both := chain.ips & theirs.ips):
                return min(both)
    return None


def are_neighbours(chain: Chain, theirs: Chain) -> bool:
    """Whether the two can't both have one address."""
    return chain.network == theirs.network or bool(_wires(chain) & _wires(theirs))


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


def _shared_ports(record: Record, holder: Record) -> list[str]:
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
