"""Refusing an ADD that conflicts with what the container has, and clearing away what an earlier one left."""

from __future__ import annotations

from ..config.chains import Chain
from ..config.conflicts import shared_rules_error, would_share_rules
from ..context import Context, Request
from ..host.netns import Netns
from ..known import plugins as known
from ..records.identity import find_netns, is_recorded
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec.errors import INVALID_CONFIG, CniError, ConfigError, Failures
from ..spec.results import Result


def admit(
    context: Context, request: Request, chains: tuple[Chain, ...], netns: Netns | None, previous: Result | None
) -> frozenset[str]:
    """Call it under the container's lock. Returns the addresses that the attachment had before, if it had any."""
    link = request.settings.host_link
    _refuse_impossible_link(context, request)
    ifnames = [chain.ifname for chain in chains if not chain.inherited] + ([link.ifname] if link else [])
    stale: list[Record] = []
    damaged = False
    for found in context.store.of_container(request.attachment.container_id):
        if isinstance(found, UnusableRecordError):
            own = found.path == context.store.path(request.attachment)
            if (own and not found.damaged) or not found.attachment:
                raise found
            damaged |= own
        elif found.attachment == request.attachment:
            from .reclaim import refuse_repeat

            refuse_repeat(context, request, found)
            stale.append(found)
        elif conflict := _conflict(request, chains, ifnames, found):
            if find_netns(found, request.parameters.netns):
                raise conflict
            stale.append(found)  # It belongs to an earlier life of this container ID.
    if stale or damaged:
        from .reclaim import refuse_stranding, replace_earlier

        refuse_stranding(context, request, stale, chains if damaged else (), netns)
    if stale and netns and not any(is_recorded(record, netns) for record in stale):
        # What is in here came later, with no record, and tearing those down would take its lease and rules.
        _refuse_existing(request, chains, ifnames, netns)
    for record in stale:
        context.log.info(f"tearing down {record.attachment}, which an earlier ADD left")
        replace_earlier(context, request, record, previous)
    if netns:
        _refuse_existing(request, chains, ifnames, netns)
    _refuse_existing_device(context, request, chains)
    if damaged and not previous:
        replace_earlier(context, request, None, None)
    had = (record.ips for record in stale if record.attachment == request.attachment)
    return context.store.former(request.attachment).union(*had)


def _refuse_impossible_link(context: Context, request: Request) -> None:
    if not request.settings.host_link:
        return
    from ..config.hostlink import NEEDS_NFT, NFT_REMEDY, link_refusals  # Most networks have no link.

    Failures(link_refusals(request.netconf, request.settings.host_link)).check()
    if not context.runner.which("nft"):
        raise ConfigError("hostLink", NEEDS_NFT, NFT_REMEDY)


def _conflict(request: Request, chains: tuple[Chain, ...], ifnames: list[str], other: Record) -> CniError | None:
    for ifname in ifnames:
        if ifname in other.ifnames and ifname != "lo":
            return CniError(
                INVALID_CONFIG, f"the container already has {ifname}, from {other.attachment}; choose another ifname"
            )
    for chain in chains:
        for theirs in other.chains:
            if would_share_rules(chain, theirs):
                return shared_rules_error(chain, theirs.ifname)
    link = request.settings.host_link
    if link and other.link and (taken := set(link.fixed) & set(other.link.fixed)):
        return CniError(
            INVALID_CONFIG,
            f"hostLink.addresses: the container already reaches {min(a.ip for a in taken)} over {other.link.ifname}; "
            "a second link needs its own ifname and addresses",
        )
    return None


def _refuse_existing(request: Request, chains: tuple[Chain, ...], ifnames: list[str], netns: Netns) -> None:
    """Refuse to take over what no record explains: our rollback, or DEL, would remove it."""
    if not (others := set(netns.names()) - {"lo"}):
        return
    for ifname in ifnames:
        if ifname != "lo" and netns.index(ifname):
            raise CniError(
                INVALID_CONFIG, f"the container already has an interface named {ifname}; choose another ifname"
            )
    for chain in (chain for chain in chains if chain.names_objects_after_network and not chain.inherited):
        from ..objects import leases  # Most containers have no interface yet.
        from ..objects.owner import lease_folder

        for lease in leases.in_folder(lease_folder(chain)):
            if lease.container_id == request.attachment.container_id and lease.ifname in others:
                raise shared_rules_error(chain, lease.ifname)


def _refuse_existing_device(context: Context, request: Request, chains: tuple[Chain, ...]) -> None:
    for chain in (chain for chain in chains if chain.has(known.SHAPES) and not chain.inherited):
        from ..objects.owner import owner_of  # Few chains have that plugin.

        if context.host.index(ifb := owner_of(request.attachment.container_id, chain).ifb):
            raise CniError(INVALID_CONFIG, f"bandwidth's device {ifb} exists already; if it is a leak, delete it")
