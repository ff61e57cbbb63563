"""The one teardown, behind DEL, rollback, a stale ADD, GC and `cleanup`. Callers hold the containers' locks.

First the host link goes, then each chain, last first, and then the record if nothing failed. For a chain:

- if its interface is gone: sweep everything, then send its delegates DEL;
- if it is there: DEL the plugins after the one that leases, sweep what names the address, DEL the rest, sweep.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ..context import Context
from ..host.netns import Netns
from ..host.nlsocket import delete_link
from ..objects.owner import BEFORE_LEASE, EVERYTHING, FORWARD, MASQUERADE
from ..objects.sweeper import ChainLeftError, Sweeper
from ..records.identity import find_netns
from ..records.model import DELETING, Record
from ..spec.document import get, objects
from ..spec.errors import CniError, Failures, charged_to
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import replace
from .holders import held_by_another
from .jobs import Job, Step, recorded_job
from .undo import Undoing, remove_strays

Work = Sequence[tuple[Job, Step]]


def tear_down(context: Context, jobs: Sequence[Job]) -> None:
    """Go on past any failure. Each job ends with its own in `failures`, and its record is kept if it has any."""
    linked = {job.record.attachment: job.record for job in jobs if job.record.link or not job.recorded}
    unlinking = remove_links(context, linked)
    for job in jobs:
        job.failures += unlinking.get(job.record.attachment, ())
    work = [(job, step) for job in jobs for step in reversed(job.steps)]
    unswept = _sweep(context, [(job, step) for job, step in work if not step.present], EVERYTHING)
    again = []
    for job, step in work:
        with job.failures:
            _undo(context, job, step, step in unswept)
            again += [(job, step)] if step.present and not step.spared else []
    _sweep(context, again, EVERYTHING - BEFORE_LEASE)
    for job in jobs:
        _conclude(context, job)


def _undo(context: Context, job: Job, step: Step, unswept: bool) -> None:
    def may_release() -> bool:
        """An address whose rules are still in force must not pass to another container."""
        # A plugin that is yet to run fails if its masquerade chain is gone while the interface is there.
        kinds = BEFORE_LEASE | ({MASQUERADE} if step.spared else set())
        failed = bool(_sweep(context, [(job, step)], kinds)) if step.present else unswept
        return not (failed and step.owner.ips and step.owner.kinds & BEFORE_LEASE)

    if step.superseded and step.chain.delegates:
        context.log.warning(f"{job.record.attachment}: a later ADD of {step.chain.ifname} is not this record's to undo")
    if not step.present:
        remove_strays(context, job, step)
    if step.chain.delegates and not step.superseded:
        if not Undoing(context, job, step).run(may_release) and not step.spared:
            _sweep(context, [(job, step)], BEFORE_LEASE)  # A portmap that failed may have made its chain anew.
    elif step.present:
        may_release()
        remove_strays(context, job, step)


def remove_links(context: Context, links: Mapping[Attachment, Record | None]) -> dict[Attachment, Failures]:
    """Remove host links, and then their rules. A link's names follow from its attachment."""
    failures = {attachment: Failures() for attachment in links}
    if not links:
        return failures
    from ..hostlink import Names, remove_remains

    unlinked = {}
    for attachment, record in links.items():
        names = Names(attachment)
        with failures[attachment]:
            index = context.host.index(names.host_end)
            recorded = record and record.outside.get(names.host_end)
            if index and not (index == recorded[0] if recorded else context.host.mac(names.host_end) == names.host_mac):
                context.log.warning(f"leaving {names.host_end} and its rules: it is not the link that the ADD made")
                continue
            if index:
                delete_link(context.host, index)
            unlinked[attachment] = record.link if record else None
    for attachment, failed in remove_remains(context, unlinked).items():
        failures[attachment] += failed
    return failures


def _sweep(context: Context, work: Work, kinds: frozenset[str]) -> set[Step]:
    """One pass for many chains, so that each back end gets one restore. Says whose rules may still be in force."""
    unswept: set[Step] = set()
    if not work:
        return unswept
    owners = {replace(step.owner, kinds=step.owner.kinds & kinds): (job, step) for job, step in work}
    addressed = work if FORWARD in kinds else ()
    accounts = (job.failures for job, _ in work)
    # An ADD claims its address under the same lock before it writes rules, so the answer holds while we act.
    with charged_to(accounts) as common, context.locks.named(ip for _, step in addressed for ip in step.owner.ips):
        free = _free_addresses(context, addressed)
        outcome = Sweeper(context.firewalls, context.nft, context.host, context.log).sweep(
            list(owners), free, spare_default=any(step.spared for _, step in work)
        )
        for owner, (job, step) in owners.items():
            job.failures += outcome.failures[owner]
            if not all(isinstance(error, ChainLeftError) for error in outcome.failures[owner]):
                unswept.add(step)
        stale = {
            ip
            for job, step in addressed
            for ip in step.owner.ips
            if (ip in outcome.udp_targets or _maps_udp(job, step))
            and not held_by_another(context, job, step, ip, "portmap")
        }
        if stale:
            from ..host.conntrack import forget_mapped_udp

            forget_mapped_udp(context.host, stale)
    return {step for _, step in work} if common else unswept


def _free_addresses(context: Context, work: Work) -> set[str]:
    for job, step in work:  # First, so that of two holders that go at once, one finds itself the last.
        context.store.withdraw(job.record.attachment, step.owner.ips)
    free = set()
    for job, step in work:
        for ip in step.owner.ips:
            if not held_by_another(context, job, step, ip):
                free.add(ip)
            elif FORWARD in step.owner.kinds:
                context.log.warning(f"leaving any forwarding rules for {ip}: another attachment holds it now")
    return free


def _maps_udp(job: Job, step: Step) -> bool:
    offered = objects(job.record.config, "runtimeConfig", "portMappings") if step.chain.inherited else []
    return any(str(get(mapping, "protocol")).lower() == "udp" for mapping in step.chain.port_mappings + offered)


def _conclude(context: Context, job: Job) -> None:
    if not job.recorded:
        return
    if not job.failures:
        forget(context, job.record, job.record.ips)
    elif job.record.state != DELETING:
        with suppress(CniError):
            context.store.save(replace(job.record, state=DELETING))


def forget(context: Context, record: Record, ips: Collection[str]) -> None:
    """A disk that can't be written doesn't fail a teardown: the record will be found dead later."""
    failures = Failures()
    with failures:
        with context.locks.named(ips):
            context.store.withdraw(record.attachment, ips)
        context.store.remove(record.attachment)
    for error in failures:
        context.log.warning(f"can't remove the record: {error.msg}")


def tear_down_stale(context: Context, records: Sequence[Record], path: str, successor: Result | None) -> None:
    """Make way for an ADD into the netns at `path`, whose prevResult is `successor`."""
    for record in records:
        context.log.info(f"tearing down {record.attachment}, which an earlier ADD left")
        job = recorded_job(context, record, find_netns(record, path), successor=successor)
        tear_down(context, [job])
        job.failures.check()


def roll_back(context: Context, record: Record, netns: Netns | None) -> None:
    """Undo a failed ADD. What the plugins before us made is for the runtime's DEL."""
    job = recorded_job(context, record, netns, followed=True)
    job.steps = [
        replace(step, owner=replace(step.owner, kinds=frozenset())) if step.chain.inherited else step
        for step in job.steps
    ]
    tear_down(context, [job])
    job.failures.check()
