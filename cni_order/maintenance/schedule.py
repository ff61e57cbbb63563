"""When `watch` runs its next repair. Pure: the time is given, in seconds."""

from __future__ import annotations

SETTLE = 0.3  # A reload is many changes. Those within this time are met by one repair.
_REST = 0.5
_LONGEST_PAUSE = 60.0
# So many repairs, each undone within so many seconds, are taken for a fight with another program.
_PATIENCE, _SOON = 5, 10


class Schedule:
    def __init__(self, now: float, interval: float) -> None:
        self.due = now
        self.pause = 0.0  # While it is backing off.
        self._interval = interval
        self._not_before = now
        self._in_a_row = 0
        self._quiet_from = now
        self._retry_in = 1.0

    def disturbed(self, now: float) -> None:
        self._soon(now + SETTLE)

    def started(self, now: float) -> None:
        """Some losses make no event, such as that of a lease."""
        self.due = now + self._interval

    def finished(self, now: float, *, restored: bool, unsettled: bool) -> None:
        if restored:
            self._in_a_row = self._in_a_row + 1 if now < self._quiet_from else 1
            excess = min(self._in_a_row - _PATIENCE, 10)
            self.pause = min(2.0**excess, _LONGEST_PAUSE) if excess > 0 else 0
            self._quiet_from = now + self.pause + _SOON
        self._not_before = now + max(_REST, self.pause if restored else 0)
        self.due = max(self.due, self._not_before)
        if restored:  # Polling can't see a loss that leaves the tables as they were before the repair.
            self._soon(now)
            self._retry_in = 1
        if unsettled:
            self._soon(now + self._retry_in)
        self._retry_in = min(self._retry_in * 2, _LONGEST_PAUSE) if unsettled else 1

    def _soon(self, moment: float) -> None:
        self.due = min(self.due, max(moment, self._not_before))
