"""Tearing down many targets beside running calls, without waiting for any of them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext

from ..context import Context
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec.errors import Failures
from ..spec.value import replace
from .execute import BUSY, Outcome, tear_down
from .facts import DAMAGED, MARKS, RECORD, Target

# A batch's rules are removed together, under all of its locks. The kernel's list of locks gets slow as it grows.
_RECORDS_AT_ONCE, _MARKS_AT_ONCE = 100, 2000


def collect(context: Context, targets: Sequence[Target], *, dry_run: bool = False, held: str = "") -> Iterator[Outcome]:
    """A target that has gone meanwhile has no outcome. `held` is a container whose lock the caller has."""
    recorded, marked = ([t for t in targets if (t.source == MARKS) == by_marks] for by_marks in (False, True))
    for group, size in ((recorded, _RECORDS_AT_ONCE), (marked, _MARKS_AT_ONCE)):
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            with context.locks.without_writing() if dry_run else nullcontext(), ExitStack() as stack:
                locks = _BatchLocks(context, stack, held)
                idle = locks.take(batch)
                current = list(filter(None, (_as_it_is_now(context, one) for one in idle)))
                outcomes = tear_down(context, current, locks.hold, dry_run=dry_run)
            yield from (one for one in outcomes if one.spared != BUSY or _as_it_is_now(context, one.target))
            yield from (Outcome(one, Failures(), BUSY) for one in batch if one not in idle)


class _BatchLocks:
    def __init__(self, context: Context, stack: ExitStack, held: str) -> None:
        self._context = context
        self._stack = stack
        self._held = held
        self._ids: set[str] = set()
        self._began = time.time()
        self._whole = True  # No lock has been given up yet.

    def take(self, targets: Sequence[Target]) -> dict[Target, None]:
        """Give up what is held, lock those of these that are idle, and say which."""
        self._stack.close()
        wanted = {target.attachment.container_id for target in targets} - {self._held}
        self._ids = self._stack.enter_context(self._context.locks.idle_containers(wanted)) | {self._held}
        return dict.fromkeys(target for target in targets if target.attachment.container_id in self._ids)

    def hold(self, targets: Sequence[Target]) -> Sequence[Target]:
        if self._whole and self._ids == {self._held, *(target.attachment.container_id for target in targets)}:
            return targets
        self._whole = False
        return [one for one in self.take(targets) if self._is_unchanged(one)]

    def _is_unchanged(self, target: Target) -> bool:
        """Between two of our turns its container may have been added again, on this network or another."""
        now, own = _as_it_is_now(self._context, target), target.record
        if not now or (now.source == RECORD and now.record and own and now.record.created != own.created):
            return False
        siblings = self._context.store.of_container(target.attachment.container_id, but=target.attachment)
        return not any(isinstance(one, Record) and self._began <= one.created <= time.time() for one in siblings)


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
