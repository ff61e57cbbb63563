"""Piecing an attachment together from stdin, when there is no usable record.

The record may be damaged, the ADD may have been refused, this may be a second DEL, or the container may be
older than the wrapping. So nothing is taken to be ours without evidence.
"""

from __future__ import annotations

from ..config.chains import Chain
from ..context import Context, Request, new_record
from ..host.leases import Leases
from ..host.netns import Netns
from ..spec.errors import CniError
from ..spec.results import Result
from ..spec.value import replace
from .jobs import Evidence, Job, make_step, other_chains
from .teardown import forget, tear_down


def require_chains(request: Request) -> None:
    """Refuse a config whose delegates can't be told. A mistake in any other key doesn't matter here."""
    request.settings.delegate_problems.check()


def own_part(previous: Result, chain: Chain, request: Request) -> Result:
    """A merged result without what belongs to the config's other interfaces."""
    link = request.settings.host_link
    names = {request.attachment.ifname, *(c.ifname for c in request.settings.chains), *([link.ifname] if link else [])}
    theirs = {(name, True) for name in names - {chain.ifname}}
    return replace(
        previous,
        interfaces=tuple(item for item in previous.interfaces if item.key not in theirs),
        addresses=tuple(address for address in previous.addresses if address.interface not in theirs),
    )


def recovered_job(context: Context, request: Request, netns: Netns | None, *, damaged: bool) -> Job:
    attachment = request.attachment
    try:
        previous = request.previous()
    except CniError as error:
        context.log.warning(f"ignoring it: {error.msg}")
        previous = None
    others = other_chains(context, attachment)
    found = []
    for chain in _chains(context, request, damaged):
        if any(other.ifname == chain.ifname != "lo" for other in others):
            context.log.warning(f"leaving {chain.ifname} alone: it belongs to another attachment")
        elif piece := _piece_together(request, chain, previous, netns, damaged):
            found.append(piece)
        else:
            context.log.warning(f"leaving {chain.ifname} alone: nothing shows that it is this attachment's")
    record = new_record(context, request, tuple(chain for chain, _ in found), None)
    for chain, evidence in found:
        if netns and not evidence.netns and netns.index(chain.ifname):
            context.log.warning(f"{chain.ifname} stays in the netns, with its address: no prevResult has its MAC")
    steps = [make_step(record, chain, others, evidence) for chain, evidence in found]
    if netns:  # A merged result doesn't say which host end is whose, and an unproven one must stay up.
        steps = [replace(step, veths=()) for step in steps]
    return Job(record, steps, None, recorded=False)


def _chains(context: Context, request: Request, damaged: bool) -> tuple[Chain, ...]:
    unknown = (Chain(request.attachment.ifname, request.attachment.network, inherited=True),)
    try:
        require_chains(request)
    except CniError as error:
        if damaged:
            raise
        # Its ADD was refused for the same reason. A DEL that failed for ever would hold up the runtime.
        context.log.warning(f"calling no delegate: {error.msg}")
        return unknown
    return request.settings.chains or unknown


def _piece_together(
    request: Request, chain: Chain, previous: Result | None, netns: Netns | None, damaged: bool
) -> tuple[Chain, Evidence] | None:
    listed = previous and previous.interface(chain.ifname)
    mac = netns and netns.mac(chain.ifname)
    proven = bool(listed and mac and listed.mac == mac)
    leases = Leases.of(chain).held_by(request.attachment.container_id)
    if mac and not proven and not damaged and (chain.ifname != request.attachment.ifname or chain.named):
        return None  # Its lease may be in use, under a name that other networks share.
    ran = damaged or bool(listed) or chain.ifname in leases.values()
    result = own_part(previous, chain, request) if previous and (listed or not previous.interfaces) else None
    chain = replace(chain, result=result, added=len(chain.delegates) if proven else 0)
    # In chained mode we touch nothing in the netns, but must know whether the plugins after us will.
    usable = netns if proven or not chain.delegates else None
    owns_ifname = proven or not mac or damaged or chain.ifname in leases.values()
    return chain, Evidence(usable, owns_ifname, ran, True, leases)


def delete_unrecorded(
    context: Context, request: Request, netns: Netns | None, *, damaged: bool, keep: bool = False
) -> None:
    job = recovered_job(context, request, netns, damaged=damaged)
    tear_down(context, [job])
    job.failures.check()
    if not keep:
        forget(context, job.record, context.store.claims_of(request.attachment) if damaged else ())
