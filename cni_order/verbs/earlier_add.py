"""An ADD that meets what an earlier ADD of the same container left: refusing, tearing it down, reusing its addresses.

Few ADDs meet any, so only those load this module and the teardown.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..config.chains import Chain, Delegate, declared_pools
from ..config.ranges import asking_for
from ..context import Context, Request
from ..host.netns import Netns
from ..known import plugins as known
from ..live import leases
from ..objects.owner import lease_folder
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.document import get
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace
from ..teardown.configured import from_config
from ..teardown.execute import tear_down
from ..teardown.facts import Cause, Source, State, Target
from ..teardown.liveness import NetnsSearch
from ..teardown.reporting import log_teardowns


def refuse_repeat(context: Context, request: Request, record: Record) -> None:
    """Raise if this very attachment is still live. Only an ADD in chained mode may be repeated."""
    liveness = NetnsSearch(context).look(record, request.parameters.netns, needs_census=lambda _: False)
    if liveness.state == State.LIVE and liveness.netns and not (record.chained and request.settings.chained):
        message = f"{record.attachment} is already attached, in {liveness.netns.path}; DEL it first"
        raise CniError(INVALID_CONFIG, message).because("already-attached")


def refuse_stranding_tasks(
    context: Context, request: Request, stale: list[Record], unrecorded: tuple[Chain, ...], netns: Netns | None
) -> None:
    """Raise if tearing down the `stale` records would cut off a task that runs in another netns than this ADD's.

    Nomad leaves an allocation's tasks in the old netns, and moves them only if the ADD fails. For the `unrecorded`
    chains, whose record is damaged, the container's leases lead to that netns.
    """
    search = NetnsSearch(context)
    attachment = request.attachment
    attached_by_inode: dict[int, Attachment] = {}
    for record in stale:
        liveness = search.look(record, request.parameters.netns)
        if liveness.netns:
            attached_by_inode[liveness.netns.inode] = record.attachment
        elif liveness.state == State.LIVE:
            message = f"{record.attachment} is still attached in a netns that can't be seen from here; DEL it first"
            raise CniError(INVALID_CONFIG, message).because("already-attached")
    for chain in unrecorded:
        for lease in leases.in_folder(lease_folder(chain)):
            if lease.container_id != attachment.container_id or context.store.claimants(lease.ip, but=attachment):
                continue
            for (inode, _), _ in search.census.interfaces.uses.get(lease.ip, ()):
                attached_by_inode[inode] = attachment
    for inode, attached in attached_by_inode.items():
        if netns and netns.inode == inode:
            continue
        if task := search.census.task(inode):
            message = f"{attached} is still attached in another netns, where {task}, would lose its network"
            raise CniError(INVALID_CONFIG, f"{message}; stop that, or DEL it first").because("already-attached")


def tear_down_recorded(context: Context, request: Request, record: Record, previous: Result | None) -> None:
    """Tear down the attachment of an earlier ADD by its record, and raise if that fails."""
    target = Target(
        record.attachment, Cause.REPLACED, Source.RECORD, record, netns=request.parameters.netns, previous=previous
    )
    _tear_down_and_log(context, target)


def tear_down_damaged(context: Context, request: Request) -> None:
    """Tear down an earlier ADD whose record is damaged, going by this call's config, and raise if that fails."""
    target = from_config(context, request, Cause.REPLACED, Source.DAMAGED, None)
    _tear_down_and_log(context, target)


def _tear_down_and_log(context: Context, target: Target) -> None:
    """Tear down what an earlier ADD left, tell syslog, and raise if the teardown fails."""
    (outcome,) = tear_down(context, [target])
    log_teardowns([outcome])
    outcome.failures.check()


def asking_for_old_ips(chains: Sequence[Chain], old_ips: frozenset[str]) -> tuple[Chain, ...]:
    """The chains, with host-local asked for those of `old_ips` that are in its subnets and not leased."""
    return tuple(
        replace(chain, delegates=tuple(_asking_for(old_ips, delegate, chain) for delegate in chain.delegates))
        for chain in chains
    )


def _asking_for(ips: frozenset[str], delegate: Delegate, chain: Chain) -> Delegate:
    """The delegate with those of `ips` that its host-local can lease in `args.cni.ips`, unless it asks for some."""
    if not delegate.has(known.LEASES_IN_FILES) or get(delegate.config, "args", "cni", "ips"):
        return delegate
    subnets = [pool[0] for pool in declared_pools(delegate)]
    free = []
    for ip in sorted(ips):
        with suppress(ValueError):
            if Cidr.host(ip).is_within(subnets) and not leases.read(lease_folder(chain), ip):
                free.append(ip)
    return asking_for(delegate, free)
