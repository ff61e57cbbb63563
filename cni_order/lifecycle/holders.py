"""Who holds an address now. Rules that name only an address belong to whoever that is."""

from __future__ import annotations

from ..host.leases import Leases
from .context import Context
from .jobs import Job, Step


def held_by_another(context: Context, job: Job, step: Step, ip: str) -> bool:
    if context.store.claimed_by_another(ip, job.record.attachment):
        return True
    leases, owner = Leases.of(step.chain), step.owner
    if holder := leases.holder(ip):
        return holder not in ((owner.container_id, owner.ifname), (owner.container_id, ""))
    return bool(leases.holders_anywhere(ip) - {owner.container_id})


def safe_to_hand_over(context: Context, job: Job, step: Step, ip: str) -> bool:
    """Whether a delegate may be told of an address. A released one could be leased again while it runs."""
    if ip not in step.chain.ips:  # It is lo's.
        return True
    leases = Leases.of(step.chain)
    leased_here = any(delegate.ipam_type == "host-local" for delegate in step.chain.delegates) and leases.in_use
    if leased_here and not leases.holder(ip) and not step.present:
        return False
    return ip in step.owner.ips and not held_by_another(context, job, step, ip)
