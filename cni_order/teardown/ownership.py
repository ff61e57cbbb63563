"""Whether a target may go, and what of it. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..objects import spoofcheck
from ..objects.kinds import named_addresses
from ..spec.errors import CniError
from ..spec.value import replace, value
from . import facts as why
from .facts import Facts, Leak, Node
from .holders import doubt, is_in_use_by
from .kin import in_later_use, inside_elsewhere, is_siblings, leased_elsewhere
from .liveness import DEAD, LIVE, PARTIAL, UNKNOWN
from .scope import chains_of, leak_kinds, leak_owner, leased_ips
from .shares import SUPERSEDED, Share, share_of

LEASE_GRACE = 600


@value
class Job:
    facts: Facts
    shares: tuple[Share, ...] = ()
    unlinks: bool = False  # What its host link leaves is to be removed,
    host_end: int | None = None  # and first this.
    spared: str = ""  # Why nothing of it may be touched.
    failure: CniError | None = None  # The same, where that is for want of a fact.
    notes: tuple[str, ...] = ()


def decide(facts: Facts, node: Node) -> Job:
    target = facts.target
    if target.cause not in why.RUNTIMES_OWN:
        if reason := _reason_to_spare(facts):
            return Job(facts, spared=reason)
        if facts.unknown:
            return Job(facts, failure=facts.unknown[0])
    if target.leak:
        return _leak(facts, target.leak, node)
    job = _of_link(facts)
    for chain in chains_of(facts):
        share, note = share_of(facts, chain, node)
        job = replace(job, notes=(*job.notes, note)) if note else job
        job = _with_share(job, share, node) if share else job
        if job.spared:
            break
    return job


def _reason_to_spare(facts: Facts) -> str:
    target, record = facts.target, facts.target.record
    if target.cause == why.CUT_BY_FORCE:
        return ""
    if target.source != why.RECORD or not record or target.cause == why.CUT:
        return "its host link is up" if facts.host_end and facts.host_end[0] in facts.outside else ""
    if not facts.same_host:
        return "it was added in another network namespace than this one"
    if facts.state in (DEAD, PARTIAL):
        return ""
    if facts.state == LIVE:
        return "its interface is still in a live netns"
    if target.cause != why.UNLISTED:
        return "its netns can't be seen from here" if facts.state == UNKNOWN else "its netns is alive"
    return "its ADD ended after the list was made" if _is_recent(record.finished or 0, target.since) else ""


def _is_recent(moment: float, since: float) -> bool:
    """A time proves nothing, and only ever delays. One far ahead is from before the clock was set back."""
    return since <= moment <= since + 2 * LEASE_GRACE


def _of_link(facts: Facts) -> Job:
    if not facts.host_end:
        return Job(facts)
    name, mac, _ = facts.host_end
    there, record = facts.outside.get(name), facts.target.record
    recorded = record and record.outside.get(name)
    if there and not (facts.same_boot and (there[0] == recorded[0] if recorded else there[1] == mac)):
        return Job(facts, notes=(f"leaving {name} and its rules: it is not the link that the ADD made",))
    return Job(facts, unlinks=True, host_end=there[0] if there else None)


def _with_share(job: Job, share: Share, node: Node) -> Job:
    """Less what the same container has through another ADD."""
    facts, chain, own = job.facts, share.chain, share.owner.ips
    ips = own | named_addresses(share.owner, node.listings)
    in_use = in_later_use(facts, chain, ips, node)
    if reason := _reason_to_wait(facts, share, in_use, node):
        return Job(facts, spared=reason)
    inside, leased = inside_elsewhere(facts, chain), leased_ips(facts, chain)
    kept = in_use | {ip for ip in ips if ip in inside or is_siblings(facts, share, ip, node)}
    if leased & (in_use | inside) or (in_use and not leased):
        note = f"a later ADD of {chain.ifname} has {min(kept)}, and is not this one's to undo"
        share = Share(chain, share.owner, share.kinds - {spoofcheck.NAME}, SUPERSEDED, veths=share.veths)
        job = replace(job, notes=(*job.notes, note))
    if kept and not (chain.result and chain.result.interface(share.owner.ifb, in_sandbox=False)):
        share = replace(share, ifb=None)
    owner = replace(share.owner, ips=own - kept, shared=bool(kept), elsewhere=leased_elsewhere(share, node))
    return replace(job, shares=(*job.shares, replace(share, owner=owner)))


def _reason_to_wait(facts: Facts, share: Share, in_use: frozenset[str], node: Node) -> str:
    """A record is given up for a later ADD only if a lease, and no other, says that the address is that ADD's."""
    target, own = facts.target, share.owner.ips
    if target.cause in why.RUNTIMES_OWN:
        return ""
    for ip in sorted(in_use):
        leases = node.of(ip).leases
        plain = [lease.container_id for lease in leases] == [share.owner.container_id]
        if target.source != why.RECORD or doubt(node.of(ip)) or (ip in own and not plain):
            return f"its address {ip} is in use, and nothing shows that another container has it"
    unused = (lease for lease in facts.leases if lease.ip in own - in_use - share.chain.ips)
    if facts.state != PARTIAL and any(_is_recent(lease.written, target.since) for lease in unused):
        return "it has just been given a lease"
    return ""


def _leak(facts: Facts, leak: Leak, node: Node) -> Job:
    mark, owner, since = leak.mark, leak_owner(leak), facts.target.since
    if any(other.network == mark.network != "" or other.ips & leak.ips for other in facts.siblings):
        return Job(facts, spared="it has a record now")
    for ip in sorted(leak.ips | named_addresses(owner, node.listings)):  # It may have restarted since it was found.
        holders = node.of(ip)
        if not mark.container_id and holders.claimants:
            return Job(facts, spared=f"a record has {ip}")
        if any(mark.names(record.attachment.container_id) for record in holders.claimants):
            return Job(facts, spared="it has a record now")
        if is_in_use_by(facts, node, ip, leak.folders, mark.names, ()):
            return Job(facts, spared="its address is in use")
        if (error := doubt(holders)) and leak.leases:
            return Job(facts, failure=error)
    current = (lease for ip in leak.ips for lease in node.of(ip).leases if lease.folder in leak.folders)
    if any(
        (lease in leak.leases or mark.names(lease.container_id)) and _is_recent(lease.written, since)
        for lease in current
    ):
        return Job(facts, spared="its lease is too recent to judge")
    ifb = facts.outside.get(owner.ifb) if leak.owns_ifb else None
    return Job(facts, (Share(Chain("", mark.network), owner, leak_kinds(leak), ifb=ifb[0] if ifb else None),))
