"""Tearing down many targets beside running calls, without waiting for any of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from ..context import Context
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec.errors import Failures
from ..spec.value import replace
from .execute import Outcome, tear_down
from .facts import DAMAGED, MARKS, RECORD, Target

BUSY = "a call is working on it"
# A batch's locks are held, and its rules removed, together. The kernel's list of locks gets slow as it grows.
_RECORDS_AT_ONCE, _MARKS_AT_ONCE = 100, 2000


def collect(context: Context, targets: Sequence[Target], *, dry_run: bool = False, held: str = "") -> Iterator[Outcome]:
    """A target that has gone meanwhile has no outcome. `held` is a container whose lock the caller has."""
    recorded, marked = ([t for t in targets if (t.source == MARKS) == by_marks] for by_marks in (False, True))
    for group, size in ((recorded, _RECORDS_AT_ONCE), (marked, _MARKS_AT_ONCE)):
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            ids = {target.attachment.container_id for target in batch} - {held}
            with (
                context.locks.without_writing() if dry_run else nullcontext(),
                context.locks.idle_containers(ids) as idle,
            ):
                busy = ids - idle
                current = (_as_it_is_now(context, one) for one in batch if one.attachment.container_id not in busy)
                outcomes = tear_down(context, list(filter(None, current)), dry_run=dry_run)
            yield from outcomes
            yield from (Outcome(one, Failures(), BUSY) for one in batch if one.attachment.container_id in busy)


def _as_it_is_now(context: Context, target: Target) -> Target | None:
    if target.leak:
        return target
    found = context.store.load(target.attachment)
    if target.source == RECORD:
        return replace(target, record=found) if isinstance(found, Record) else None
    if target.source == DAMAGED:
        return target if isinstance(found, UnusableRecordError) and found.damaged else None
    return None if isinstance(found, Record) and found.link else target


def remove_unfinished_writes(context: Context) -> None:
    """What a call leaves if it is killed before its first record is in place."""
    if unfinished := context.store.unfinished():
        with context.locks.idle_containers(unfinished) as locked:
            for container_id in locked:
                context.store.tidy(container_id)
