"""Tearing down many recorded attachments beside running calls, for GC and `cleanup`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from ..context import Context, Request
from ..host.leases import LeaseIndexes, Leases
from ..records.identity import find_netns
from ..records.model import ATTACHED, Record
from ..records.store import UnusableRecordError
from ..spec.document import Json
from ..spec.errors import CniError, Failures
from ..spec.parameters import Attachment
from ..teardown.recovery import delete_unrecorded
from .jobs import Job, recorded_job
from .liveness import ALIVE, GONE, Sight
from .teardown import tear_down

_BATCH = 100  # Their locks are held, and their rules removed, together.


def is_abandoned(sight: Sight, record: Record) -> bool:
    """Provably dead, or half done. Under its container's lock, nobody is going to finish it."""
    netns = sight.netns(record)
    return netns == GONE or (netns == ALIVE and record.state != ATTACHED)


def ended_since(record: Record, moment: float) -> bool:
    return moment <= (record.finished or 0) <= time.time()  # One from the future is from before a clock was set back.


def collect(
    context: Context, candidates: Sequence[Attachment], doomed: Callable[[Sight, Record], bool]
) -> Iterator[tuple[Attachment, Failures | None]]:
    """Yields each with its failures, or with None if it is busy or, read again under its lock, not `doomed`."""
    for start in range(0, len(candidates), _BATCH):
        batch = candidates[start : start + _BATCH]
        outcomes: dict[Attachment, Failures] = {}
        indexes: LeaseIndexes = {}
        with context.locks.idle_containers({attachment.container_id for attachment in batch}) as locked:
            sight, jobs = Sight(context.host), []
            for attachment in batch:
                try:
                    record = context.store.load(attachment) if attachment.container_id in locked else None
                    if isinstance(record, Record) and doomed(sight, record):
                        jobs.append(recorded_job(context, record, find_netns(record), indexes=indexes))
                except CniError as error:
                    outcomes[attachment] = Failures([error])
            tear_down(context, jobs)
            for job in (job for job in jobs if job.record.chained):
                _mention_leases(context, job)
        outcomes.update((job.record.attachment, job.failures) for job in jobs)
        yield from ((attachment, outcomes.get(attachment)) for attachment in batch)


def _mention_leases(context: Context, job: Job) -> None:
    for step in job.steps:
        leases, owner = Leases.of(step.chain), step.owner
        for ip in sorted(ip for ip in owner.ips if leases.holder(ip) == (owner.container_id, owner.ifname)):
            context.log.warning(f"{job.record.attachment}: the lease of {ip} stays: chained mode can't release one")


def collect_damaged(context: Context, damaged: UnusableRecordError, netconf: Json, version: str) -> None:
    """For a container that is known to be gone. The netconf stands in for the record."""
    if not (attachment := damaged.attachment):
        raise damaged
    with context.locks.idle_containers([attachment.container_id]) as locked:
        if locked and isinstance(context.store.load(attachment), UnusableRecordError):
            request = Request.on_behalf_of(attachment, netconf, version, context.path)
            delete_unrecorded(context, request, None, damaged=True)


def remove_unfinished_writes(context: Context) -> None:
    """What a call leaves if it is killed before its first record is in place."""
    if unfinished := context.store.unfinished():
        with context.locks.idle_containers(unfinished) as locked:
            for container_id in locked:
                context.store.tidy(container_id)
