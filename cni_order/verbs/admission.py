"""Everything that can refuse an ADD before it changes anything, and clearing away an earlier one."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain
from ..config.settings import Settings
from ..context import Context, Request
from ..host.leases import Leases
from ..host.netns import Netns
from ..records.identity import find_netns
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.results import Result


def config_conflicts(settings: Settings) -> Iterator[CniError]:
    """What is wrong between the delegates of one config."""
    if len(settings.chains) > 1:
        from ..config.routing import default_route_conflicts

        yield from default_route_conflicts(settings.chains)
    for chain in settings.chains:
        for other in settings.chains:
            if other is not chain and _would_share_rules(chain, other):
                yield _sharing(chain, other.ifname)


def admit(
    context: Context, request: Request, chains: tuple[Chain, ...], netns: Netns | None, previous: Result | None
) -> None:
    """Call it under the container's lock."""
    link = request.settings.host_link
    ifnames = [chain.ifname for chain in chains if not chain.inherited] + ([link.ifname] if link else [])
    stale: list[Record] = []
    damaged = False
    for found in context.store.of_container(request.attachment.container_id):
        if isinstance(found, UnusableRecordError):
            own = found.path == context.store.path(request.attachment)
            if own and found.newer:
                raise found
            damaged |= own
        elif found.attachment == request.attachment:
            _refuse_repeat(request, found)
            stale.append(found)
        elif conflict := _conflict(request, chains, ifnames, found):
            if find_netns(found, request.parameters.netns):
                raise conflict
            stale.append(found)  # It belongs to an earlier life of this container ID.
    if stale:
        from ..teardown.teardown import tear_down_stale

        tear_down_stale(context, stale, request.parameters.netns, previous)
    _refuse_existing(context, request, chains, ifnames, netns)
    if damaged and not previous:
        from ..teardown.recovery import delete_unrecorded

        delete_unrecorded(context, request, netns, damaged=True)


def _refuse_repeat(request: Request, record: Record) -> None:
    netns = find_netns(record, request.parameters.netns)
    if record.state != ATTACHED or not netns or (record.chained and request.settings.chained):
        return
    if not record.inside or any(netns.index(name) == index for name, (index, _) in record.inside.items()):
        raise CniError(INVALID_CONFIG, f"{record.attachment} is already attached, in {netns.path}; DEL it first")


def _would_share_rules(chain: Chain, other: Chain) -> bool:
    return chain.network == other.network and chain.names_objects_after_network


def _sharing(chain: Chain, ifname: str) -> CniError:
    return CniError(
        INVALID_CONFIG,
        f'{chain.delegates[0].path}: this container already uses the network name "{chain.network}" on {ifname}, '
        f"so {chain.ifname} would share its masquerade, port or bandwidth rules; use another name",
    )


def _conflict(request: Request, chains: tuple[Chain, ...], ifnames: list[str], other: Record) -> CniError | None:
    for ifname in ifnames:
        if ifname in other.ifnames and ifname != "lo":
            return CniError(
                INVALID_CONFIG, f"the container already has {ifname}, from {other.attachment}; choose another ifname"
            )
    for chain in chains:
        for theirs in other.chains:
            if _would_share_rules(chain, theirs):
                return _sharing(chain, theirs.ifname)
    link = request.settings.host_link
    if link and other.link and (taken := set(link.addresses) & set(other.link.fixed)):
        return CniError(
            INVALID_CONFIG,
            f"hostLink.addresses: the container already reaches {min(a.ip for a in taken)} over {other.link.ifname}; "
            "a second link needs its own ifname and addresses",
        )
    return None


def _refuse_existing(
    context: Context, request: Request, chains: tuple[Chain, ...], ifnames: list[str], netns: Netns | None
) -> None:
    """Refuse to take over what no record explains: our rollback, or DEL, would remove it."""
    for ifname in ifnames:
        if netns and ifname != "lo" and netns.index(ifname):
            raise CniError(
                INVALID_CONFIG, f"the container already has an interface named {ifname}; choose another ifname"
            )
    container_id = request.attachment.container_id
    for chain in (chain for chain in chains if chain.names_objects_after_network and not chain.inherited):
        others = set(netns.names()) - {"lo"} if netns else set()
        for ifname in Leases.of(chain).held_by(container_id).values() if others else ():
            if ifname in others:
                raise _sharing(chain, ifname)
        if chain.uses("bandwidth"):
            from ..objects.owner import ifb_name, rule_digest

            if context.host.index(ifb := ifb_name(rule_digest(chain.network, container_id))):
                raise CniError(INVALID_CONFIG, f"bandwidth's device {ifb} exists already; if it is a leak, delete it")
