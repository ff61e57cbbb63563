"""Who is alive: the one answer, for every verb and command. Pure."""

from __future__ import annotations

from ..records.model import ATTACHED, Record
from ..spec.value import value

LIVE = "live"  # Its ADD finished, and an interface of its is in a netns that is alive.
DETACHED = "detached"  # Its ADD finished and its netns is alive, but its interfaces are gone.
PARTIAL = "partial"  # Its netns is alive, and its ADD or teardown didn't finish.
DEAD = "dead"  # Nothing holds its netns any more.
UNKNOWN = "unknown"


@value
class Sighting:
    """What a search for a record's netns found."""

    same_boot: bool = True  # As far as can be told.
    indexes: frozenset[int] | None = None  # Of the interfaces in it, if it was found.
    thorough: bool = False  # The search saw all that the ADD did, and nothing that it couldn't rule out.
    trace_on_host: bool = False  # The host has a veth or a MAC that can only be there while its interface is.


def judge(record: Record, seen: Sighting) -> str:
    if seen.indexes is None:
        if seen.thorough or not (seen.same_boot or seen.trace_on_host):
            return DEAD
        return LIVE if seen.trace_on_host and record.state == ATTACHED else UNKNOWN
    if record.state != ATTACHED:
        return PARTIAL
    recorded = {index for name, (index, _) in record.inside.items() if name != "lo"}
    return LIVE if not recorded or recorded & seen.indexes else DETACHED
