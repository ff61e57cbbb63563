"""Piecing a target together from a config, when there is no usable record."""

from __future__ import annotations

from ..config.chains import Chain
from ..context import Context, Request, new_record
from ..spec.errors import CniError
from ..spec.results import Result
from ..spec.value import replace
from .facts import DAMAGED, Target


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


def usable_previous(context: Context, request: Request) -> Result | None:
    try:
        return request.previous()
    except CniError as error:
        context.log.warning(f"ignoring it: {error.msg}")
        return None


def from_config(context: Context, request: Request, cause: str, source: str, previous: Result | None) -> Target:
    attachment, chains = request.attachment, request.settings.chains
    if problems := request.settings.delegate_problems:
        if source == DAMAGED:
            problems.check()
        # Its ADD was refused for the same reason. A DEL that failed for ever would hold up the runtime.
        context.log.warning(f"calling no delegate: {problems.merged().msg}")
        chains = ()
    chains = tuple(
        replace(chain, result=own_part(previous, chain, request))
        if previous and (previous.interface(chain.ifname) or not previous.interfaces)
        else chain
        for chain in chains or (Chain(attachment.ifname, attachment.network, inherited=True),)
    )
    return Target(attachment, cause, source, new_record(context, request, chains, None), netns=request.parameters.netns)
