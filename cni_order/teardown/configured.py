"""A target made from a call's config and prevResult, for an attachment that has no record which can be used."""

from __future__ import annotations

from ..config.chains import Chain
from ..context import Context, Request, new_record
from ..spec.errors import CniError
from ..spec.results import Result
from ..spec.value import replace
from .facts import Cause, Source, Target


def from_config(context: Context, request: Request, cause: Cause, source: Source, previous: Result | None) -> Target:
    """The target for a request's attachment, with a record pieced together from its config and `previous`."""
    attachment = request.attachment
    chains = request.settings.chains
    if problems := request.settings.delegate_problems:
        if source == Source.DAMAGED:
            problems.check()
        # Its ADD was refused for the same reason. A DEL that failed for ever would hold up the runtime.
        context.log.warning(f"calling no delegate: {problems.merged().msg}")
        chains = ()
    if not chains:
        chains = (Chain(attachment.ifname, attachment.network, inherited=True),)
    chains = tuple(_with_result(chain, previous, request) for chain in chains)
    return Target(attachment, cause, source, new_record(context, request, chains, None), netns=request.parameters.netns)


def _with_result(chain: Chain, previous: Result | None, request: Request) -> Chain:
    """The chain with its part of the prevResult, unless that lists interfaces and the chain's isn't among them."""
    if previous and (previous.interface(chain.ifname) or not previous.interfaces):
        return replace(chain, result=own_part(previous, chain, request))
    return chain


def own_part(previous: Result, chain: Chain, request: Request) -> Result:
    """One chain's part of a merged result: all but the config's other interfaces and their addresses."""
    names = {request.attachment.ifname, *(configured.ifname for configured in request.settings.chains)}
    if request.settings.host_link:
        names.add(request.settings.host_link.ifname)
    foreign = {(name, True) for name in names - {chain.ifname}}  # True stands for "in the sandbox".
    return replace(
        previous,
        interfaces=tuple(interface for interface in previous.interfaces if interface.key not in foreign),
        addresses=tuple(address for address in previous.addresses if address.interface not in foreign),
    )


def usable_previous(context: Context, request: Request) -> Result | None:
    """The request's prevResult, if it has one. An invalid one is ignored, with a warning."""
    try:
        return request.previous()
    except CniError as error:
        context.log.warning(f"ignoring it: {error.msg}")
        return None
