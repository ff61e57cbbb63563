"""Comparing the host with what live attachments want, and writing the difference.

There are three sorts of `Comparison`, which are mended in this order: one for the host links, here, as their rules
guard the host; one for the stock plugins' rules and leases, in `plugins`; and one for their veths, in `paths`.
Each turns a `Wanted` that the host lacks into an `Outcome`. The commands compare again after a write.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..context import Context
from ..findings import ERROR, Finding
from ..live.outcome import Obstacle, Outcome, withhold_unguarded
from ..objects.wanted import Wanted
from ..records.identity import Live
from ..spec.parameters import Attachment


class Comparison:
    """One look at the host for some live attachments."""

    def __init__(self, context: Context, live: Live) -> None:
        self.context = context
        self.live = live

    @property
    def wanted(self) -> list[Wanted]:
        """All that is compared, where that can be said thing by thing."""
        return []

    def differences(self) -> Iterator[Outcome]:
        """An outcome for each thing in which the host differs, or which couldn't be compared."""
        raise NotImplementedError

    def write(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Put right what `differences` gave, and return what became of each. Hold the containers' locks."""
        raise NotImplementedError


class LinkComparison(Comparison):
    """What a link should have follows from its plan, and links share rules, so they are compared all at once."""

    def differences(self) -> Iterator[Outcome]:
        """An outcome for each thing in which a host link, or what links share, differs from its plan."""
        if any(record.link for record, _ in self.live):
            from ..hostlink import mending  # It is slow to load, and most CHECKs have no link.

            yield from mending.differences(self.context, self.live)

    def write(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Make the host links as their plans say, and return what was put right and what couldn't be."""
        from ..hostlink import mending  # As above.

        return mending.restore(self.context, self.live, outcomes)


def compare_and_write(comparison: Comparison, *, dry_run: bool = False) -> list[Outcome]:
    """Put right all that differs and can be, and return what became of each. Hold the containers' locks."""
    outcomes = in_order_of_writing(known_differences(comparison))
    if dry_run or not outcomes:
        return withhold_unguarded(outcomes)
    return comparison.write(outcomes)


def guarded(live: Live, outcomes: list[Outcome]) -> Live:
    """The attachments that lack nothing which guards them, such as their lease or `macspoofchk`'s rules.

    Only those may be put back on a bridge. One whose rules were passed over, as it was busy, may lack anything.
    """
    stuck = (
        outcome.record
        for outcome in outcomes
        if outcome.obstacle == Obstacle.BUSY or (outcome.obstacle and outcome.wanted.guards)
    )
    unguarded = {record.attachment for record in stuck if record}
    return [(record, opener) for record, opener in live if record.attachment not in unguarded]


def known_differences(comparison: Comparison) -> list[Outcome]:
    """The comparison's outcomes, except those that only say that a plugin is unknown."""
    return [outcome for outcome in comparison.differences() if outcome.obstacle != Obstacle.UNKNOWN_PLUGIN]


def in_order_of_writing(outcomes: list[Outcome]) -> list[Outcome]:
    """The outcomes sorted so that rules come back in their old order, oldest attachment first, with one exception.

    An unwrapped container whose host port a later one has too is probably stopping, and the first mapping wins. So
    such containers come last, the oldest last of all.
    """
    mappings = []
    for outcome in outcomes:
        port = outcome.wanted.port
        if outcome.record and port:
            mappings.append((outcome.record, (port.protocol, port.number, port.host_ip)))
    latest: dict[tuple[str, int, str], float] = {}
    for record, key in mappings:
        latest[key] = max(record.created, latest.get(key, 0))
    superseded = {record for record, key in mappings if record.cache and record.created < latest[key]}

    def sort_key(outcome: Outcome) -> tuple[bool, float]:
        """An outcome's place in the order of writing."""
        created = outcome.record.created if outcome.record else 0
        return (True, -created) if outcome.record in superseded else (False, created)

    return sorted(outcomes, key=sort_key)


def exposure(context: Context, of: Attachment | None = None) -> Finding | None:
    """The refusal to write rules, if others than root can change the records, or the record `of` one attachment."""
    path = context.store.exposure(of)
    if not path:
        return None
    message = f"refusing to write rules from records: others can write {path}"
    return Finding("data-folder-exposed", ERROR, message, "Make it root's alone.")
