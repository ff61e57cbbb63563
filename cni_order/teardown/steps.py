"""A plan as steps, what came of earlier attempts at them, and the draft in which a target's steps are gathered. Pure.

The planner never sees a step fail. It is called again with the failure in the target's history, and plans around it.
So a step has a name that stays the same from one round to the next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from ..spec.errors import CniError, Failures
from ..spec.value import value
from .actions import Action
from .facts import Target
from .verdict import Verdict


class Purpose(Enum):
    """What a step is for. Where a target has several alike, their names are this and what tells them apart."""

    SAVE_DELETING = auto()
    DELETE_INSIDE = auto()
    DELETE_HOST_END = auto()
    DELETE_VETH = auto()
    DELETE_STUCK = auto()  # Delete an interface that its plugin has failed to delete.
    RETURN_DEVICE = auto()
    RESTORE = auto()
    DROP_CHAINS = auto()
    COMMIT = auto()
    FORGET_FLOWS = auto()
    WITHDRAW = auto()
    CALL = auto()
    CALL_IPAM = auto()
    REMOVE = auto()
    REMOVE_LEASES = auto()
    REMOVE_HOST_LINKS = auto()
    LOOK_AGAIN = auto()
    NOTE_CUT = auto()
    NOTE_FAILURE = auto()
    FORGET = auto()


StepName = Purpose | tuple[Purpose, object]


@value
class Attempt:
    """An action that was performed, and its error if it failed."""

    action: Action
    error: CniError | None


# One target's attempts, by the name of the step. Each failure adds one, so planning again comes to an end.
History = Mapping[StepName, Sequence[Attempt]]


@value
class Step:
    """An action on behalf of some targets. If it fails, their later steps are skipped and they are planned again."""

    name: StepName
    action: Action
    targets: tuple[Target, ...]
    by_address: bool = False  # A call that rests on who holds an address, so it takes the addresses' locks again.


@value
class TargetPlan:
    """A target's outcome, provided that all of its steps succeed and it isn't `unfinished`."""

    target: Target
    spared: str  # Why nothing of it is touched.
    failures: Failures
    notes: tuple[str, ...]  # What is left, or excused, and why.
    unfinished: bool  # The rest depends on what its steps bring about, so it needs another round.


@value
class Plan:
    """The steps for all targets, in the order in which to perform them, and what becomes of each target."""

    steps: tuple[Step, ...]
    target_plans: tuple[TargetPlan, ...]


class TargetDraft:
    """One target's part of a plan, while that is worked out. No draft outlives the call of `plan` that made it."""

    def __init__(self, verdict: Verdict, history: History) -> None:
        """Start one target's plan with no steps, from its verdict and from what earlier rounds have attempted."""
        self.verdict = verdict
        self.facts = verdict.facts
        self.target = verdict.facts.target
        self.history = history
        # Its chains in the order of their DELs, each as the steps that are planned so far will leave it.
        self.chains = list(reversed(verdict.chains))
        self.failures = Failures([verdict.failure] if verdict.failure else [])
        self.notes = list(verdict.notes)
        self.blocked = False  # Rules that name its addresses may stay, so no lease of its may be released.
        self.unfinished = False
        self._steps: list[Step] = []

    def is_untried(self, name: StepName) -> bool:
        """Whether no earlier round has attempted this step."""
        return name not in self.history

    def last_error(self, name: StepName) -> CniError | None:
        """The error of the last attempt at a step. None if that worked, or there was none."""
        attempts = self.history.get(name)
        return attempts[-1].error if attempts else None

    def note_failure_of(self, name: StepName) -> None:
        """If the last attempt at a step failed, count its error among the target's failures."""
        if error := self.last_error(name):
            self.failures.append(error)

    def add(self, name: StepName, action: Action, *, by_address: bool = False) -> None:
        """Add a step for this target alone."""
        self._steps.append(Step(name, action, (self.target,), by_address))

    def add_once(self, name: StepName, action: Action) -> None:
        """Add a step unless it has been attempted. If that attempt failed, the target fails with its error."""
        self.note_failure_of(name)
        if self.is_untried(name):
            self.add(name, action)

    def take_steps(self) -> list[Step]:
        """Remove and return the steps that were added since the last call."""
        steps = self._steps
        self._steps = []
        return steps

    def finished(self) -> TargetPlan:
        """What the draft says of its target, as a value."""
        return TargetPlan(self.target, self.verdict.spared, self.failures, tuple(self.notes), self.unfinished)
