"""Tearing down many targets for a caller that doesn't hold their containers' locks: GC, `cleanup`, a reclaiming ADD.

It waits for no container. One that a call is working on is reported as busy. A batch's rules are removed under all of
its locks, and then each target's delegates are called under that target's lock alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext

from ..context import Context
from ..host.netns import boot_id, uptime
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec.value import replace
from .execute import TargetOutcome, busy_outcome, tear_down
from .facts import Source, Target
from .reporting import log_teardowns

# The sizes of a batch. The kernel's list of locks gets slow as it grows.
_RECORDS_AT_ONCE = 100
_MARKS_AT_ONCE = 2000


def collect(
    context: Context, targets: Sequence[Target], *, dry_run: bool = False, held: str = ""
) -> Iterator[TargetOutcome]:
    """Lock and tear down the targets, a batch at a time, and yield the outcome of each that hasn't gone meanwhile.

    `held` is the ID of a container whose lock the caller has.
    """
    recorded = [target for target in targets if target.source != Source.MARKS]
    marked = [target for target in targets if target.source == Source.MARKS]
    for group, size in ((recorded, _RECORDS_AT_ONCE), (marked, _MARKS_AT_ONCE)):
        for start in range(0, len(group), size):
            yield from _collect_batch(context, group[start : start + size], dry_run=dry_run, held=held)


def _collect_batch(context: Context, batch: Sequence[Target], *, dry_run: bool, held: str) -> Iterator[TargetOutcome]:
    """Tear down those targets of one batch that are idle, and yield the outcomes once the locks are released."""
    with context.locks.without_writing() if dry_run else nullcontext(), ExitStack() as stack:
        locks = _BatchLocks(context, stack, held)
        idle = locks.take(_without_bare_calls(context, batch))
        reloaded = (_as_it_is_now(context, target) for target in idle)
        outcomes = tear_down(context, [target for target in reloaded if target], locks.hold, dry_run=dry_run)
    if not dry_run:
        log_teardowns(outcomes)
    for outcome in outcomes:
        if not outcome.busy or _as_it_is_now(context, outcome.target):
            yield outcome
    attempted = set(idle)
    for target in batch:
        if target not in attempted:
            yield busy_outcome(target)


def _without_bare_calls(context: Context, targets: Sequence[Target]) -> Sequence[Target]:
    """The targets, except those for which an unwrapped plugin is running. Such a plugin takes no lock of ours."""
    if not any(target.leak for target in targets):
        return targets
    from .bare_calls import with_calls  # It loads the census, and only a leak needs it.

    called = with_calls(context, targets)
    return [target for target in targets if target not in called]


class _BatchLocks:
    """The locks on the containers of one batch, which narrow to one target's while its delegates run."""

    def __init__(self, context: Context, stack: ExitStack, held: str) -> None:
        """Take no lock yet. Locks will go on `stack`, but for that of the container `held`, which the caller has."""
        self._context = context
        self._stack = stack
        self._held_by_caller = held
        self._locked_ids: set[str] = set()
        self._began = uptime()
        self._has_let_go = False  # Some lock was given up, so its container may have changed.

    def take(self, targets: Sequence[Target]) -> list[Target]:
        """Give up all locks, lock the containers of those targets that are idle, and return those targets."""
        self._stack.close()
        wanted = {target.attachment.container_id for target in targets} - {self._held_by_caller}
        locked = self._stack.enter_context(self._context.locks.idle_containers(wanted))
        self._locked_ids = locked | {self._held_by_caller}
        return [target for target in dict.fromkeys(targets) if target.attachment.container_id in self._locked_ids]

    def hold(self, targets: Sequence[Target]) -> Sequence[Target]:
        """Hold the locks of these targets and no others. Returns those that could be locked and haven't changed."""
        wanted = {self._held_by_caller, *(target.attachment.container_id for target in targets)}
        if not self._has_let_go and self._locked_ids == wanted:
            return targets
        self._has_let_go = True
        return [target for target in self.take(targets) if self._is_unchanged(target)]

    def _is_unchanged(self, target: Target) -> bool:
        """Whether a target still exists, and its container hasn't been added on any network since the batch began."""
        now = _as_it_is_now(self._context, target)
        if not now:
            return False
        if now.source == Source.RECORD and now.record and target.record and now.record.created != target.record.created:
            return False
        siblings = self._context.store.of_container(target.attachment.container_id, but=target.attachment)
        return all(
            (sibling.created_uptime or 0) < self._began
            for sibling in siblings
            if isinstance(sibling, Record) and sibling.origin.boot_id == boot_id()
        )


def _as_it_is_now(context: Context, target: Target) -> Target | None:
    """The target with its record read again. None if what the store has now makes it no target any more."""
    if target.leak:
        return target
    stored = context.store.load(target.attachment)
    if target.source == Source.RECORD:
        return replace(target, record=stored) if isinstance(stored, Record) else None
    if target.source == Source.DAMAGED:
        return target if isinstance(stored, UnusableRecordError) and stored.damaged else None
    return None if isinstance(stored, Record) and stored.link else target


def remove_unfinished_writes(context: Context) -> None:
    """Remove the empty folders and temporary files of calls that were killed while they wrote a record."""
    if unfinished := context.store.unfinished():
        with context.locks.idle_containers(unfinished) as locked:
            for container_id in locked:
                context.store.tidy(container_id)
