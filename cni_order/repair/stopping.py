"""Telling an unwrapped container that is stopping from one that has lost its rules. Pure.

A DEL runs the plugins backwards, and each removes its own rules. Until the last has deleted the interface, the
container looks live and in need of repair, and between two plugins no process shows that a DEL is under way. To restore
its port mapping then would put a dead mapping ahead of a successor's. But a DEL takes things in a known order, and
never takes what containers share, so most losses can't be from one. For the others `watch` waits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ..firewall.native import NativeRules
from ..known import plugins as known
from ..objects.kind import FORWARDING, LEASES, PORTS, Difference, Rules
from ..objects.owner import owner_of
from ..objects.ports import PluginRun
from ..records.model import Record
from ..spec.parameters import Attachment
from ..spec.value import value

PATIENCE = 10.0  # Seconds.
# What a DEL removes while the interface still exists, by the trait of the plugin that does it.
_REMOVED_EARLY = ((known.MAPS_PORTS, PORTS), (known.FORWARDS, FORWARDING), (known.LEASES_IN_FILES, LEASES))


@value
class Loss:
    """What one cached attachment lacks. Both mappings are by the name of the kind."""

    entry: Record
    lost: Mapping[str, Sequence[Difference]]
    wanted: Mapping[str, int]  # How many things it should have.

    @property
    def differences(self) -> list[Difference]:
        return [difference for differences in self.lost.values() for difference in differences]

    @property
    def can_be_restored(self) -> bool:
        return any(not difference.obstacle for difference in self.differences)

    def could_be_from_del(self) -> bool:
        """Whether a DEL that has got part of the way would leave the host just like this."""
        (chain,) = self.entry.chains
        order = [kind for plugin in reversed(chain.delegates) for trait, kind in _REMOVED_EARLY if plugin.has(trait)]
        if not self.lost.keys() <= set(order):
            return False
        finished = order[: max(map(order.index, self.lost))]
        if any(len(self.lost.get(kind, ())) < self.wanted.get(kind, 0) for kind in finished):
            return False
        own = {owner_of(self.entry.attachment.container_id, chain).dnat_chain}
        own.update(str(address.alone) for address in chain.addresses)
        return all(_del_removes(part, own) for difference in self.differences for part in difference.parts)


def losses(found: Mapping[str, Sequence[Difference]], wanted: Mapping[str, Sequence[Difference]]) -> list[Loss]:
    """Those of the cached attachments, given what differs and what is wanted, each by the name of the kind."""
    lost: dict[Record, dict[str, list[Difference]]] = {}
    for kind, differences in found.items():
        for difference in filter(_is_missing, differences):
            if difference.record and difference.record.cache:
                lost.setdefault(difference.record, {}).setdefault(kind, []).append(difference)
    counts = {kind: Counter(difference.record for difference in differences) for kind, differences in wanted.items()}
    return [Loss(entry, own, {kind: counts[kind][entry] for kind in counts}) for entry, own in lost.items()]


def _is_missing(difference: Difference) -> bool:
    """Whether something is missing. A port may instead only have a dead container's mapping in its way."""
    if difference.port:
        return any(isinstance(part, Rules | NativeRules | PluginRun) for part in difference.parts)
    return bool(difference.parts)


def _del_removes(part: object, own: set[str]) -> bool:
    """Whether a DEL can have removed it. `own` has the container's chain of mappings and its addresses."""
    if isinstance(part, NativeRules | PluginRun):
        return bool(part.comment)  # The shared ones have none.
    if not isinstance(part, Rules):
        return True
    if part.standing:  # portmap empties its chain before it removes the jumps to it.
        return False
    return all(own & {rule.chain, rule.target, rule.value("-s"), rule.value("-d")} for rule in part.rules)


class Patience:
    """The losses that one repair of `watch` leaves for a later one. Times are on the monotonic clock."""

    def __init__(self, earlier: Patience | None = None) -> None:
        self._earlier = earlier._since if earlier else {}
        self._since: dict[object, float] = {}  # When each was first seen.
        self.due = float("inf")  # When the first wait ends.
        self.waited_out: set[Attachment] = set()  # Those whose wait has ended.

    def postponed(self, seen: Sequence[Loss], now: float) -> set[Record]:
        """Note the losses, and return the attachments that are to be left as they are for now."""
        suspects = [loss for loss in seen if loss.could_be_from_del()]
        if any(loss.can_be_restored for loss in set(seen).difference(suspects)):  # A reload is evident.
            return set()
        waiting = set()
        for loss in suspects:
            # A DEL that gets further makes another loss of it, and the wait begins again.
            key = loss.entry.attachment, loss.entry.created, frozenset(lost.what for lost in loss.differences)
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
