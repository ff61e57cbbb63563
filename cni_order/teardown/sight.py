"""Searching for a record's netns: at its path, and then wherever a mount or a process may hold it."""

from __future__ import annotations

from functools import cached_property

from ..host.netns import Netns, boot_id, namespace_of
from ..records.identity import find_netns, is_recorded
from ..records.model import ATTACHED, Record
from ..spec.errors import CniError
from ..spec.value import value
from .liveness import DEAD, Sighting, judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.census import Census


@value
class Look:
    """`netns` keeps the namespace alive, so don't hold on to this."""

    state: str  # One of those in `liveness`.
    netns: Netns | None
    visible: bool  # It is dead, or at its path. If not, we may lack the runtime's mounts.

    def word(self, record: Record) -> str:
        """The state as `list` gives it."""
        return "dead" if self.state == DEAD else "live" if record.state == ATTACHED else "partial"


class Sight:
    """One census serves all records. Make a new one to look again."""

    def __init__(self, host: Netns) -> None:
        self._host = host

    def look(self, record: Record, path: str = "", *, search: bool = True) -> Look:
        """`path` is where a runtime says that the netns is. Without `search`, no census is taken."""
        if record.origin.boot_id != boot_id():
            return Look(judge(record, Sighting(same_boot=False)), None, visible=True)
        try:
            netns = find_netns(record, path)
        except CniError:
            if not search:
                raise
            netns = None  # The census says whether a path that can't be opened matters.
        at_path = bool(netns) and self.shares_host(record)
        netns, seen = (netns, _found(netns)) if netns else self._search(record) if search else (None, Sighting())
        state = judge(record, seen)
        return Look(state, netns, at_path or state == DEAD)

    def shares_host(self, record: Record) -> bool:
        """Whether our rules and links are the ones that its ADD saw."""
        here = (self._host.inode, self._host.cookie)
        return record.origin.boot_id != boot_id() or record.origin.host_netns == here

    @cached_property
    def _census(self) -> Census:
        from ..host.census import Census  # Only a netns that isn't at its path needs it.

        return Census(self._host)

    def _search(self, record: Record) -> tuple[Netns | None, Sighting]:
        from ..host.census import sees_all_processes

        origin = record.origin
        if not origin.netns or not self.shares_host(record):
            return None, Sighting()
        census, (inode, cookie) = self._census, origin.netns
        netns = census.open(inode)
        if netns and is_recorded(record, netns):
            return netns, _found(netns)
        # Without a cookie, an interface that was deleted looks just like an inode number that was reused.
        doubt = cookie is None if netns else inode in census.closed
        same_view = origin.mount_ns in census.mount_namespaces and (
            origin.pid_ns == namespace_of("pid") or sees_all_processes()
        )
        if same_view and not doubt and not census.unread:
            return None, Sighting(thorough=True)
        return None, Sighting(trace_on_host=self._has_trace(record))

    def _has_trace(self, record: Record) -> bool:
        from ..hostlink import Names

        ends = {Names(record.attachment).host_end, *(name for chain in record.chains for name in chain.veths)}
        return any(
            self._host.index(name) == index for name, (index, _) in record.outside.items() if name in ends
        ) or any(mac in self._census.interfaces.macs_on_masters for _, mac in record.inside.values())


def _found(netns: Netns) -> Sighting:
    return Sighting(indexes=frozenset(netns.indexes().values()))
