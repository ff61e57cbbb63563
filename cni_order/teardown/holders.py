"""Who holds an address now. Rules that name only an address belong to whoever that is."""

from __future__ import annotations

from ..context import Context
from ..host.leases import Leases
from ..records.model import Record
from .jobs import Job, Step


def held_by_another(context: Context, job: Job, step: Step, ip: str, plugin: str = "firewall") -> bool:
    """A holder whose record shows that it has no such `plugin` doesn't count: it would never remove what we leave."""
    claimants = context.store.claimants(ip, but=job.record.attachment)
    records = [found for found in claimants if isinstance(found, Record)]
    chains = (chain for record in records for chain in record.chains if ip in chain.ips)
    if len(records) < len(claimants) or any(chain.may_use(plugin) for chain in chains):
        return True
    leases, owner = Leases.of(step.chain), step.owner
    if (holder := leases.holder(ip)) and holder[0] == owner.container_id and holder[1] not in (owner.ifname, ""):
        return True
    return bool(leases.holders_anywhere(ip) - {owner.container_id, *(r.attachment.container_id for r in records)})


def safe_to_hand_over(context: Context, job: Job, step: Step, ip: str) -> bool:
    """Whether a delegate may be told of an address. A released one could be leased again while it runs."""
    if ip not in step.chain.ips:  # It is lo's.
        return True
    leases = Leases.of(step.chain)
    leased_here = any(delegate.ipam_type == "host-local" for delegate in step.chain.delegates) and leases.in_use
    if leased_here and not leases.holder(ip) and not step.present:
        return False
    return ip in step.owner.ips and not held_by_another(context, job, step, ip)
