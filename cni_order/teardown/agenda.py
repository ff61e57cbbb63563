"""One target's part of a plan, as it is being put together. Pure."""

from __future__ import annotations

from ..spec.errors import CniError, Failures
from ..spec.value import value
from .actions import Action, History
from .facts import Target
from .ownership import Job


@value
class Step:
    """If it fails, its targets' later steps are skipped and they are planned again."""

    name: str
    action: Action
    targets: tuple[Target, ...]
    by_address: bool = False  # It rests on who holds an address, so it needs the addresses' locks.


class Agenda:
    def __init__(self, job: Job, history: History) -> None:
        self.job = job
        self.target = job.facts.target
        self.history = history
        self.steps: list[Step] = []
        self.failures = Failures([job.failure] if job.failure else [])
        self.notes = list(job.notes)  # What is left, or excused, and why.
        self.blocked = False  # Rules that name its addresses may stay, so no lease of its may be released.
        self.unfinished = False  # The rest depends on what these steps bring about.

    def error(self, name: str) -> CniError | None:
        """That of the last attempt."""
        attempts = self.history.get(name)
        return attempts[-1].error if attempts else None

    def is_due(self, name: str) -> bool:
        """For a step that is tried once. If that has failed, so has the target."""
        if error := self.error(name):
            self.failures.append(error)
        return name not in self.history

    def add(self, name: str, action: Action, *, by_address: bool = False) -> None:
        self.steps.append(Step(name, action, (self.target,), by_address))

    def once(self, name: str, action: Action) -> None:
        if self.is_due(name):
            self.add(name, action)

    def take(self) -> list[Step]:
        steps, self.steps = self.steps, []
        return steps
