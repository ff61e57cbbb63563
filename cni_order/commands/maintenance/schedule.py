"""When `watch` runs a job next. Pure: every time is given to it, in seconds of a monotonic clock."""

from __future__ import annotations

import math

SETTLE = 0.3  # A reload is many changes. Those within this time are met by one repair.
_REST = 0.5  # The shortest pause between two runs.
_LONGEST_PAUSE = 60.0
# More than _PATIENCE repairs, each undone within _SOON seconds, are taken for a fight with another program.
_PATIENCE = 5
_SOON = 10


class Schedule:
    """When a job is next due: at an interval, soon after a disturbance, and later each time while it is in a fight."""

    def __init__(self, first: float, interval: float) -> None:
        """Make the job due at the monotonic time `first`, and then every `interval` seconds."""
        self.due = first
        self.pause = 0.0  # The seconds that it waits after each run, while it is backing off.
        self._interval = interval
        self._not_before = -math.inf
        self._in_a_row = 0  # Runs that restored something, each soon after the last.
        self._quiet_from = -math.inf  # A loss after this moment doesn't count as soon after the last.
        self._retry_in = 1.0

    def disturbed(self, now: float) -> None:
        """Something may have been lost: run once the changes have had a moment to settle."""
        self.no_later_than(now + SETTLE)

    def started(self, now: float) -> None:
        """A run has begun: the next is due after the interval, since some losses, such as a lease's, make no event."""
        self.due = now + self._interval

    def finished(self, now: float, *, restored: bool, unsettled: bool) -> None:
        """A run has ended: rest, back off if it keeps restoring, and retry ever more slowly while it is unsettled."""
        if restored:
            self._in_a_row = self._in_a_row + 1 if now < self._quiet_from else 1
            excess = min(self._in_a_row - _PATIENCE, 10)
            self.pause = min(2.0**excess, _LONGEST_PAUSE) if excess > 0 else 0
            self._quiet_from = now + self.pause + _SOON
        self._not_before = now + max(_REST, self.pause if restored else 0)
        self.due = max(self.due, self._not_before)
        if restored:  # Polling can't see a loss that leaves the tables as they were before the repair.
            self.no_later_than(now)
            self._retry_in = 1
        if unsettled:
            self.no_later_than(now + self._retry_in)
        self._retry_in = min(self._retry_in * 2, _LONGEST_PAUSE) if unsettled else 1

    def no_later_than(self, moment: float) -> None:
        """Bring the next run forward to this moment, or to the end of the pause after the last one."""
        self.due = min(self.due, max(moment, self._not_before))
