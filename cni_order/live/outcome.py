"""What became of something that was wanted, once the host was found to differ from it. Pure.

A comparison gives an `Outcome` for each such thing, and a write gives them back. One that has no obstacle can be put
right, and after a write it has been.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from ..objects.wanted import Part, Wanted
from ..records.model import Record
from ..spec.errors import CniError, Failures
from ..spec.value import replace, value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..objects.ports_listed import Translation


class Obstacle(Enum):
    """Why something stays as it is, and not as it is wanted."""

    FAILED = auto()
    BUSY = auto()  # Another call is working on its container.
    ADDRESS_TAKEN = auto()  # Its lease is another container's.
    RIVAL = auto()  # Another machine on the LAN has its address.
    PORT_TAKEN = auto()
    UNRECORDED = auto()  # Nothing says how its plugin was configured.
    RESTART = auto()  # Only an ADD can make it.
    NO_MASTER = auto()  # Its interface can be made again once that is back.
    UNDONE = auto()  # It was written, and was missing again at the next look.
    UNKNOWN_PLUGIN = auto()  # What that wrote can't even be compared.


@value
class Outcome:
    """How the host differs from one wanted thing, and what keeps that from being put right, if anything does."""

    wanted: Wanted
    missing: Sequence[Part] = ()  # The parts that have to be written.
    in_the_way: Sequence[Translation] = ()  # Dead containers' mappings of its host port, which have to go first.
    obstacle: Obstacle | None = None
    detail: str = ""  # Of the obstacle.
    error: CniError | None = None  # If it couldn't even be compared.

    @property
    def what(self) -> str:
        """The wanted thing, in words."""
        return self.wanted.what

    @property
    def record(self) -> Record | None:
        """The attachment that it concerns. None for what attachments share."""
        return self.wanted.record

    def stopped_by(self, obstacle: Obstacle | None, detail: str = "") -> Outcome:
        """A copy of this outcome with an obstacle."""
        return replace(self, obstacle=obstacle, detail=detail)


def outcome_for(what: str, record: Record | None = None, obstacle: Obstacle | None = None, detail: str = "") -> Outcome:
    """The outcome for something that is known only in words, and has no parts."""
    return Outcome(Wanted(what, record=record), obstacle=obstacle, detail=detail)


@contextmanager
def noting_failure(outcomes: list[Outcome], wanted: Wanted) -> Iterator[None]:
    """Catch an error in the block, and add it to `outcomes` as what kept `wanted` from being compared or written."""
    failures = Failures()
    with failures:
        yield
    for error in failures:
        outcomes.append(Outcome(wanted, obstacle=Obstacle.FAILED, detail=error.msg, error=error))


def withhold_unguarded(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcomes, where each that grants something now shares the obstacle of any guard that it depends on."""
    stuck_guards = {
        (outcome.record, outcome.wanted.ip): outcome
        for outcome in outcomes
        if outcome.wanted.guards and outcome.obstacle
    }
    checked = []
    for outcome in outcomes:
        guard = stuck_guards.get((outcome.record, outcome.wanted.ip)) or stuck_guards.get((outcome.record, ""))
        if not guard or outcome.obstacle or outcome.wanted.guards:
            checked.append(outcome)
        elif guard.obstacle == Obstacle.FAILED:
            checked.append(outcome.stopped_by(guard.obstacle, f"{guard.what} must come first"))
        else:
            checked.append(outcome.stopped_by(guard.obstacle, guard.detail))
    return checked
