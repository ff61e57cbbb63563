"""Whose an address is now. Pure."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..objects.owner import Lease
from ..spec.errors import IO_FAILURE, CniError
from .facts import Facts, Holders, Node, Use

Names = Callable[[str | None], bool]


def lease_in(holders: Holders, folders: Collection[str]) -> Lease | None:
    return next((lease for lease in holders.leases if lease.folder in folders), None)


def is_in_use_by(
    facts: Facts, node: Node, ip: str, folders: Collection[str], names: Names, own: Collection[Use]
) -> bool:
    """Whether the census found an address where it may be this container's, but for the interfaces in `own`.

    A record of another container explains one use of it, and so does a lease of the network that names another.
    """
    holders, attachment = node.of(ip), facts.target.attachment
    used = {use[0] for use in holders.uses}
    explained = {
        record.origin.netns
        for record in holders.claimants
        if record.origin.boot_id == node.boot_id
        and record.attachment != attachment
        and not names(record.attachment.container_id)
    }
    namespaces = {use[0] for use in holders.uses if use[0] not in explained and use not in own}
    lease = lease_in(holders, folders)
    anothers = lease and lease.container_id and not any(names(one.container_id) for one in holders.leases)
    ids = {record.attachment.container_id for record in holders.claimants if record.origin.netns in used}
    return len(namespaces) > (1 if lease and anothers and lease.container_id not in ids else 0)


def doubt(holders: Holders) -> CniError | None:
    """Why it isn't known who holds an address."""
    unread = (
        CniError(IO_FAILURE, f"can't read the lease {one.path}") for one in holders.leases if one.container_id is None
    )
    return holders.unknown or next(unread, None)


def held_by_another(facts: Facts, holders: Holders, names: Names, going: Collection[object], trait: str) -> bool:
    """Whether objects that name only this address may be another's. `going` are attachments and IDs that go with it.

    A holder whose record shows that it has no plugin with `trait` doesn't count: it would never remove what we leave.
    """
    record = facts.target.record
    others = [one for one in holders.claimants if one.attachment not in going]
    recorded = {one.origin.netns for one in (*holders.claimants, *([record] if record else []))}
    ids = {one.attachment.container_id for one in holders.claimants}
    return (
        bool(doubt(holders))
        or any(chain.may_have(trait) for one in others for chain in one.chains if holders.ip in chain.ips)
        or any(use[0] not in recorded for use in holders.uses)
        or any(
            not names(one.container_id) and one.container_id not in ids and one.container_id not in going
            for one in holders.leases
            if one.container_id or not record  # A power cut can empty the one that its record's ADD wrote.
        )
    )


def emptied_leases(facts: Facts, holders: Holders, folder: str, going: Collection[object]) -> list[Lease]:
    """An address's lease that names nobody, if nobody else is known to have that address."""
    own = facts.target.record and facts.target.record.origin.netns
    taken = any(one.attachment not in going for one in holders.claimants) or any(u[0] != own for u in holders.uses)
    return [one for one in holders.leases if (one.folder, one.container_id) == (folder, "") and not taken]
