"""ADD's step "admit": refusing what can't work in this container, and clearing what an earlier ADD left."""

from __future__ import annotations

from ..config.chains import Chain
from ..config.conflicts import shared_rules_error, would_share_rules
from ..context import Context, Request
from ..host.netns import Netns
from ..known import plugins as known
from ..records.identity import find_netns, is_recorded
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec.errors import INVALID_CONFIG, TRY_AGAIN_LATER, CniError, ConfigError, Failures
from ..spec.results import Result


def require_plugins(context: Context, chains: tuple[Chain, ...]) -> None:
    """Raise unless every delegate's plugin is installed, and dhcp's daemon runs if one of them needs it."""
    for chain in chains:
        for delegate in chain.delegates:
            context.delegates().require(delegate)
    if any(chain.has(known.NEEDS_DAEMON) for chain in chains):
        from ..host.installed import absent_daemon  # Few networks use dhcp.

        if absent := absent_daemon(chains):  # Without it the ADD would fail halfway, and couldn't be undone.
            raise CniError(TRY_AGAIN_LATER, f"{absent}; start it with: dhcp daemon").because("dhcp-failed")


def admit(
    context: Context, request: Request, chains: tuple[Chain, ...], netns: Netns | None, previous: Result | None
) -> frozenset[str]:
    """Refuse an ADD that conflicts with what the container has, and tear down what an earlier ADD left in its way.

    Returns the addresses that the attachment had before, if it had any. The caller holds the container's lock.
    """
    _refuse_impossible_link(context, request)
    stale, is_damaged = _find_earlier_records(context, request, chains, netns)
    if stale or is_damaged:
        from . import earlier_add  # Few ADDs meet any, and it loads the teardown.

        earlier_add.refuse_stranding_tasks(context, request, stale, chains if is_damaged else (), netns)
    if stale and netns and not any(is_recorded(record, netns) for record in stale):
        # What is in this netns came later, with no record. Tearing down the stale ones would take its lease and rules.
        _refuse_existing_interfaces(request, chains, netns)
    for record in stale:
        context.log.info(f"tearing down {record.attachment}, which an earlier ADD left")
        earlier_add.tear_down_recorded(context, request, record, previous)
    if netns:
        _refuse_existing_interfaces(request, chains, netns)
    _refuse_existing_bandwidth_device(context, request, chains)
    if is_damaged and not previous:
        earlier_add.tear_down_damaged(context, request)
    old_ips = context.store.former(request.attachment)
    for record in stale:
        if record.attachment == request.attachment:
            old_ips |= record.ips
    return old_ips


def _find_earlier_records(
    context: Context, request: Request, chains: tuple[Chain, ...], netns: Netns | None
) -> tuple[list[Record], bool]:
    """The container's stale records that are in this ADD's way, and whether this attachment's own is damaged.

    It raises if a record that is in the way is still live, or can't be used for another reason than damage.
    """
    stale = []
    is_damaged = False
    for record in context.store.of_container(request.attachment.container_id):
        if isinstance(record, UnusableRecordError):
            is_ours = record.path == context.store.path(request.attachment)
            if (is_ours and not record.damaged) or not record.attachment:
                raise record
            is_damaged |= is_ours
        elif record.attachment == request.attachment:
            from .earlier_add import refuse_repeat  # Few ADDs meet one, and it loads the teardown.

            refuse_repeat(context, request, record)
            stale.append(record)
        elif conflict := _conflict_with(record, request, chains, netns):
            if find_netns(record, request.parameters.netns):
                raise conflict.because("interface-taken")
            stale.append(record)  # It belongs to an earlier life of this container ID.
    return stale, is_damaged


def _new_ifnames(chains: tuple[Chain, ...]) -> list[str]:
    """The names of the interfaces that these chains would make in the container. `lo` is never new."""
    return [chain.ifname for chain in chains if not chain.inherited and chain.ifname != "lo"]


def _refuse_impossible_link(context: Context, request: Request) -> None:
    """Raise if the config has a host link that can't be made: its keys don't allow it, or nft isn't installed."""
    if not request.settings.host_link:
        return
    from ..config.hostlink import NEEDS_NFT, NFT_REMEDY, link_refusals  # Most networks have no link.

    Failures(link_refusals(request.netconf, request.settings.host_link)).check()
    if not context.runner.which("nft"):
        raise ConfigError("hostLink", NEEDS_NFT, NFT_REMEDY).because("link-failed")


def _conflict_with(
    sibling: Record, request: Request, chains: tuple[Chain, ...], netns: Netns | None
) -> CniError | None:
    """The error to raise if this ADD would share an interface name, rules or a link's address with a sibling."""
    for ifname in _new_ifnames(chains):
        if ifname in sibling.ifnames:
            return CniError(
                INVALID_CONFIG, f"the container already has {ifname}, from {sibling.attachment}; choose another ifname"
            )
    for chain in chains:
        for siblings_chain in sibling.chains:
            if would_share_rules(chain, siblings_chain):
                return shared_rules_error(chain, siblings_chain.ifname)
    link = request.settings.host_link
    siblings_addresses = sibling.link.fixed if sibling.link else ()
    if link and netns and (link.ifname in sibling.ifnames or set(link.fixed) & set(siblings_addresses)):
        from ..hostlink.taken import taken_error  # Most networks have no link.

        return taken_error(netns, link, sibling.ifnames, siblings_addresses)
    return None


def _refuse_existing_interfaces(request: Request, chains: tuple[Chain, ...], netns: Netns) -> None:
    """Raise if the container has an interface whose name or rules this ADD would take over.

    No record explains that interface, and our rollback or DEL would remove it or its rules.
    """
    existing = set(netns.names()) - {"lo"}
    if not existing:
        return
    for ifname in _new_ifnames(chains):
        if netns.index(ifname):
            raise CniError(
                INVALID_CONFIG, f"the container already has an interface named {ifname}; choose another ifname"
            ).because("interface-taken")
    if (link := request.settings.host_link) and netns.index(link.ifname):
        from ..hostlink.taken import taken_error  # Most networks have no link.

        raise taken_error(netns, link)
    for chain in chains:
        if chain.inherited or not chain.names_objects_after_network:
            continue
        from ..live import leases  # Most containers have no interface yet.
        from ..objects.owner import lease_folder

        for lease in leases.in_folder(lease_folder(chain)):
            if lease.container_id == request.attachment.container_id and lease.ifname in existing:
                raise shared_rules_error(chain, lease.ifname).because("interface-taken")


def _refuse_existing_bandwidth_device(context: Context, request: Request, chains: tuple[Chain, ...]) -> None:
    """Raise if the host already has the ifb device that a bandwidth delegate would make."""
    for chain in chains:
        if chain.inherited or not chain.has(known.SHAPES):
            continue
        from ..objects.owner import owner_of  # Few chains have that plugin.

        ifb = owner_of(request.attachment.container_id, chain).ifb
        if context.host.index(ifb):
            message = f"bandwidth's device {ifb} exists already; if it is a leak, delete it"
            raise CniError(INVALID_CONFIG, message).because("interface-taken")
