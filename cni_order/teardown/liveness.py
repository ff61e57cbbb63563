"""Whether an attachment's netns is gone, judged without a runtime's word for it.

A path that we can't find proves nothing unless we see what the runtime saw: from a container, or a unit
with private mounts, every path is missing.
"""

from __future__ import annotations

from functools import cached_property

from ..host.netns import Netns, boot_id, mount_namespace, namespace_of, processes, resolve_under, started_before
from ..records.identity import is_recorded
from ..records.model import ATTACHED, Record
from ..spec.errors import CniError

ALIVE, GONE, HIDDEN = "alive", "gone", "hidden"


class Sight:
    """What this process can see. Make a new one to look again."""

    def __init__(self, host: Netns) -> None:
        self._host = host
        self._last: tuple[Record, str] | None = None
        self._mount_ns, self._pid_ns = mount_namespace(), namespace_of("pid")

    def netns(self, record: Record) -> str:
        if not self._last or self._last[0] is not record:  # Callers ask about one record several times.
            self._last = record, self._look(record)
        return self._last[1]

    def _look(self, record: Record) -> str:
        origin = record.origin
        if origin.boot_id != boot_id():
            return GONE
        if not origin.netns or not self.shares_host(record):
            return HIDDEN
        if self._holds(record, origin.path):
            return ALIVE
        same_pids = origin.pid_ns == self._pid_ns
        same_mounts = origin.mount_ns == self._mount_ns and (origin.mount_ns[1] or self._witness(record))
        if same_mounts and (same_pids or not origin.path.startswith("/proc/")):
            # Without a cookie, an interface that was deleted looks just like a path that was reused.
            there = Netns.open(origin.path)
            return HIDDEN if origin.netns[1] is None and there and there.inode == origin.netns[0] else GONE
        return self._look_through_others(record, origin.netns[0]) if same_pids else HIDDEN

    def shares_host(self, record: Record) -> bool:
        """Whether our rules and links are the ones that its ADD saw."""
        here = (self._host.inode, self._host.cookie)
        return record.origin.boot_id != boot_id() or record.origin.host_netns == here

    def state(self, record: Record) -> str:
        return "dead" if self.netns(record) == GONE else "live" if record.state == ATTACHED else "partial"

    def _look_through_others(self, record: Record, inode: int) -> str:
        """Gone only if a process with the runtime's mounts can't find it either, and nothing runs in it."""
        witness = self._witness(record)
        inhabitant = self._by_namespace.get(("net", inode))
        if not witness or (inhabitant and self._holds(record, f"/proc/{inhabitant}/ns/net")):
            return HIDDEN
        path = resolve_under(f"/proc/{witness}/root", record.origin.path)
        seen = self._holds(record, path) or mount_namespace(witness) != record.origin.mount_ns
        return HIDDEN if seen else GONE

    def _witness(self, record: Record) -> str | None:
        """A process with the ADD's mounts. Without a cookie, only one older than the ADD shows the inode not reused."""
        inode, cookie = record.origin.mount_ns
        pid = self._by_namespace.get(("mnt", inode))
        if not pid or mount_namespace(pid) != record.origin.mount_ns:
            return None
        return pid if cookie or pid == "1" or started_before(pid, record.created) else None

    @cached_property
    def _by_namespace(self) -> dict[tuple[str, int | None], str]:
        pids = sorted(processes(), key=int, reverse=True)  # The lowest wins, as it is likely the oldest.
        return {(kind, inode): pid for pid in pids for kind in ("mnt", "net") if (inode := namespace_of(kind, pid))}

    def _holds(self, record: Record, path: str) -> bool:
        try:
            netns = Netns.open(path)
            return bool(netns and is_recorded(record, netns))
        except CniError:
            return True  # We may not look, so we may not call it gone.
