"""A caller's word on which containers are live. Pure."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class LiveIds:
    """Container IDs whose rules must stay. With `loose`, case is ignored and a short ID keeps all that it starts."""

    def __init__(self, ids: Iterable[str], *, loose: bool = False) -> None:
        self._loose = loose
        self._ids = {one.lower() if loose else one for one in ids}
        self._sorted = sorted(self._ids)
        self._lengths = {len(one) for one in self._ids} if loose else set()

    def keep(self, container_id: str, *, cut: bool = False) -> bool:
        wanted = container_id.lower() if self._loose else container_id
        if wanted in self._ids or any(wanted[:length] in self._ids for length in self._lengths):
            return True
        position = bisect_left(self._sorted, wanted)
        return cut and any(one.startswith(wanted) for one in self._sorted[position : position + 1])
