"""Who else has an address, by a record's claim, a lease or the census, and so which leases may go. Pure.

An address passes from one container to the next, and some rules name nothing else. Whatever can't be read counts as
somebody's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..known import plugins as known
from ..objects.owner import Lease
from ..records.model import ATTACHED
from ..spec.addresses import Use
from ..spec.errors import IO_FAILURE, CniError
from .facts import Cause, Facts, Holders, Node, State, inherited_folders
from .ownership import InterfaceState, Owned

IsOwnId = Callable[[str | None], bool]  # Whether a container ID is the target's. A mark may have only its start.
Going = Collection[object]  # All that is torn down together: the targets' attachments, and the leaks' container IDs.


def lease_in(holders: Holders, folders: Collection[str]) -> Lease | None:
    """The address's first lease that is in one of these folders."""
    return next((lease for lease in holders.leases if lease.folder in folders), None)


def why_holder_is_unknown(holders: Holders) -> CniError | None:
    """The error for a claim or a lease of the address that can't be read. None if all can."""
    if holders.unknown:
        return holders.unknown
    for lease in holders.leases:
        if lease.container_id is None:
            return CniError(IO_FAILURE, f"can't read the lease {lease.path}")
    return None


def may_be_in_own_use(
    facts: Facts, node: Node, ip: str, folders: Collection[str], is_own_id: IsOwnId, ignored: Collection[Use]
) -> bool:
    """Whether the census found an address where it may be the target's container's, the `ignored` interfaces aside.

    A record of another container explains one use of it, and so does a lease in `folders` that names another.
    """
    holders = node.holders_of(ip)
    explained = {
        record.origin.netns
        for record in holders.claimants
        if record.origin.boot_id == node.boot_id
        and record.attachment != facts.target.attachment
        and not is_own_id(record.attachment.container_id)
    }
    unexplained = {netns for netns, index in holders.uses if netns not in explained and (netns, index) not in ignored}
    if _lease_explains_a_use(holders, folders, is_own_id):
        return len(unexplained) > 1
    return bool(unexplained)


def _lease_explains_a_use(holders: Holders, folders: Collection[str], is_own_id: IsOwnId) -> bool:
    """Whether the address is leased to another container, whose record doesn't account for a use of it already."""
    lease = lease_in(holders, folders)
    if not lease or not lease.container_id or any(is_own_id(held.container_id) for held in holders.leases):
        return False
    namespaces = {netns for netns, _ in holders.uses}
    counted = {record.attachment.container_id for record in holders.claimants if record.origin.netns in namespaces}
    return lease.container_id not in counted


def unheld_addresses(facts: Facts, owned: Owned, node: Node, going: Going, trait: known.Trait) -> frozenset[str]:
    """Those of a chain's addresses that no other container holds, so that what names only the address may go.

    A holder whose record shows that it has no plugin with `trait` doesn't count: it would never remove what we leave.
    """
    leak = facts.target.leak

    def is_own_id(container_id: str | None) -> bool:
        """Whether this is the ID of the container that is being torn down."""
        return leak.mark.names(container_id) if leak else container_id == owned.owner.container_id

    candidates = (leak.alone if leak else owned.owner.ips) - owned.owner.elsewhere
    return frozenset(
        ip for ip in candidates if not _is_held_by_another(facts, node.holders_of(ip), is_own_id, going, trait)
    )


def _is_held_by_another(facts: Facts, holders: Holders, is_own_id: IsOwnId, going: Going, trait: known.Trait) -> bool:
    """Whether a container that stays, and may have a plugin with `trait`, may hold this address."""
    if why_holder_is_unknown(holders):
        return True
    staying = [claimant for claimant in holders.claimants if claimant.attachment not in going]
    if any(chain.may_have(trait) for claimant in staying for chain in claimant.chains if holders.ip in chain.ips):
        return True

    record = facts.target.record
    recorded_namespaces = {claimant.origin.netns for claimant in holders.claimants}
    if record:
        recorded_namespaces.add(record.origin.netns)
    if any(netns not in recorded_namespaces for netns, _ in holders.uses):
        return True

    recorded_ids = {claimant.attachment.container_id for claimant in holders.claimants}
    lessees = [lease.container_id for lease in holders.leases]
    if record:  # A power cut can empty the lease that its ADD wrote.
        lessees = [lessee for lessee in lessees if lessee]
    return any(not is_own_id(lessee) and lessee not in recorded_ids and lessee not in going for lessee in lessees)


def inherited_leases(facts: Facts, owned: Owned, holders: Holders) -> list[Lease]:
    """An address's leases that a plugin before us took for the target, and that no DEL will come to release."""
    record = facts.target.record
    has_ended = facts.state == State.DEAD or (facts.target.cause == Cause.UNLISTED and facts.state != State.PARTIAL)
    if not record or not has_ended or not owned.chain.inherited or owned.interface == InterfaceState.SUPERSEDED:
        return []
    leases = [
        lease
        for lease in holders.leases
        if lease.folder in inherited_folders(facts)
        and lease.container_id == record.attachment.container_id
        and lease.ifname in (owned.chain.ifname, "")
    ]
    if record.state == ATTACHED and facts.same_boot:
        return leases
    # After a DEL has begun, or a reboot has emptied its folder, a newer lease may be that of the container's next ADD.
    return [lease for lease in leases if lease.written <= (record.finished or record.created)]


def emptied_leases(facts: Facts, holders: Holders, folder: str, going: Going) -> list[Lease]:
    """An address's lease in this folder that names nobody, if nobody else is known to have that address."""
    own_netns = facts.target.record.origin.netns if facts.target.record else None
    if any(claimant.attachment not in going for claimant in holders.claimants):
        return []
    if any(netns != own_netns for netns, _ in holders.uses):
        return []
    return [lease for lease in holders.leases if lease.folder == folder and lease.container_id == ""]
