"""Telling an unwrapped container that is stopping from one that has lost its rules. Pure.

A DEL runs the plugins backwards, and each removes its own rules. Until the last has deleted the interface, the
container looks live and in need of repair, and between two plugins no process shows that a DEL is under way. To restore
its port mapping then would put a dead mapping ahead of a successor's. But a DEL takes things in a known order, and
never takes what containers share, so most losses can't be from one. For the others `watch` waits, and doesn't count
that repair towards backing off.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ...firewall.native import NativeRules
from ...firewall.ruleset import Rules
from ...known import plugins as known
from ...live.outcome import Outcome
from ...objects.kind import FORWARDING, LEASES, PORTS
from ...objects.owner import owner_of
from ...objects.wanted import Part, PortmapRun, Wanted
from ...records.model import Record
from ...spec.parameters import Attachment
from ...spec.value import value

PATIENCE = 10.0  # Seconds.
# What a DEL removes while the interface still exists, by the trait of the plugin that does it.
_REMOVED_EARLY = ((known.MAPS_PORTS, PORTS), (known.FORWARDS, FORWARDING), (known.LEASES_IN_FILES, LEASES))


@value
class Loss:
    """What one cached attachment lacks."""

    entry: Record
    outcomes: Sequence[Outcome]
    wanted_counts: Mapping[str, int]  # How many things it should have, by the name of their kind.

    @property
    def can_be_restored(self) -> bool:
        """Whether at least one of the lost things has no obstacle."""
        return any(not outcome.obstacle for outcome in self.outcomes)

    def could_be_from_del(self) -> bool:
        """Whether a DEL that has got part of the way would leave the host just like this."""
        (chain,) = self.entry.chains
        order = [kind for plugin in reversed(chain.delegates) for trait, kind in _REMOVED_EARLY if plugin.has(trait)]
        lost_counts = Counter(outcome.wanted.kind for outcome in self.outcomes)
        if not lost_counts.keys() <= set(order):
            return False
        finished = order[: max(map(order.index, lost_counts))]
        if any(lost_counts[kind] < self.wanted_counts.get(kind, 0) for kind in finished):
            return False
        own_words = {owner_of(self.entry.attachment.container_id, chain).dnat_chain}
        own_words.update(str(address.alone) for address in chain.addresses)
        return all(_del_removes(part, own_words) for outcome in self.outcomes for part in outcome.missing)


def losses(outcomes: Iterable[Outcome], all_wanted: Iterable[Wanted]) -> list[Loss]:
    """The loss of each cached attachment that misses something, given a comparison's outcomes and all that it wants."""
    lost: dict[Record, list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.missing and outcome.record and outcome.record.cache:
            lost.setdefault(outcome.record, []).append(outcome)
    counts = {entry: Counter[str]() for entry in lost}
    for wanted in all_wanted:
        if wanted.record and wanted.record in counts:
            counts[wanted.record][wanted.kind] += 1
    return [Loss(entry, lost[entry], counts[entry]) for entry in lost]


def _del_removes(part: Part, own_words: set[str]) -> bool:
    """Whether a DEL can have removed a missing part. `own_words` are the container's DNAT chain and its addresses."""
    if isinstance(part, NativeRules | PortmapRun):
        return bool(part.comment)  # The shared ones have none.
    if not isinstance(part, Rules):
        return True
    if part.standing:  # portmap empties its chain before it removes the jumps to it.
        return False
    return all(own_words & {rule.chain, rule.target, rule.value("-s"), rule.value("-d")} for rule in part.rules)


class Patience:
    """The losses that one repair of `watch` leaves for a later one. Times are on the monotonic clock."""

    def __init__(self, earlier: Patience | None = None) -> None:
        """Start with no loss seen. One that the `earlier` repair saw keeps the time at which its wait began."""
        self._earlier = earlier._since if earlier else {}
        self._since: dict[object, float] = {}  # When each was first seen.
        self.due = float("inf")  # When the first wait ends.
        self.waited_out: set[Attachment] = set()  # Those whose wait has ended.

    def postpone(self, seen: Sequence[Loss], now: float) -> set[Record]:
        """Note the losses, and return the attachments that are to be left as they are for now."""
        suspects = [loss for loss in seen if loss.could_be_from_del()]
        if any(loss.can_be_restored for loss in set(seen).difference(suspects)):  # A reload is evident.
            return set()
        waiting = set()
        for loss in suspects:
            # A DEL that gets further makes another loss of it, and the wait begins again.
            key = loss.entry.attachment, loss.entry.created, frozenset(lost.what for lost in loss.outcomes)
            since = self._earlier.get(key, now)
            if now < since + PATIENCE:
                waiting.add(loss.entry)
                self._since[key] = since
                self.due = min(self.due, since + PATIENCE)
            elif loss.can_be_restored:
                self.waited_out.add(loss.entry.attachment)
            else:  # It stays lost, and is reported from now on with no further wait.
                self._since[key] = since
        return waiting
