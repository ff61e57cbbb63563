"""`watch --metrics`: keeping the figures in a file, for node_exporter's textfile collector.

The counters are cheap to read, so the file is written often. `doctor`'s checks aren't, so their figures are carried
over from one writing to the next until they are old, or another job has changed something.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ...context import Context
from ...findings import Report
from .doctor import Health
from .metrics import counters_text, health_text, heartbeat_text

_SECONDS_BETWEEN_WRITINGS = 15
_MOST_SECONDS_BETWEEN_CHECKS = 300


class _Checked(Report):
    """The figures from one run of `doctor`'s checks, as the job passes them to `watch`. It reports nothing."""

    def __init__(self, text: str = "", networks: Sequence[str] = (), began: float = -math.inf) -> None:
        super().__init__()
        self.text = text
        self.networks = networks
        self.began = began  # On the monotonic clock.


class MetricsFile:
    """One file of figures, and when it is `due` to be written next."""

    def __init__(self, context: Context, path: str, conf_dirs: Sequence[str] | None, interval: float) -> None:
        """Make the file due at once. `interval` is that of `watch`, which shortens both pauses if it is shorter."""
        self._context = context
        self._path = path
        self._conf_dirs = conf_dirs
        self._interval = interval
        self._checked = _Checked()
        self._last_change = -math.inf
        self.due = time.monotonic()

    def note_news(self, news: Report, now: float) -> None:
        """Have the next writing check the node again, if another job has changed something or met new trouble."""
        if news.changed or news.findings:
            self._last_change = now

    def write(self) -> Report:
        """Write the file, and return what `finished` needs. This is the job, which runs in a child."""
        checked = self._checked
        now = time.monotonic()
        if checked.began <= max(self._last_change, now - min(self._interval, _MOST_SECONDS_BETWEEN_CHECKS)):
            os.stat(os.path.dirname(self._path))  # Without its folder, the checks would be repeated for nothing.
            health = Health(self._context, self._conf_dirs, lambda *_: None)
            checked = _Checked(health_text(health), sorted(health.networks), now)
        _replace_file(self._path, checked.text + counters_text(checked.networks) + heartbeat_text())
        return checked

    def finished(self, report: Report, now: float) -> None:
        """Keep the figures of the job that has just ended, and schedule the next."""
        if isinstance(report, _Checked):
            self._checked = report
        self.due = now + min(self._interval, _SECONDS_BETWEEN_WRITINGS)


def _replace_file(path: str, text: str) -> None:
    """Replace a file in one step with one that anybody may read.

    The folder may be node_exporter's own, so a link that is found there is never followed.
    """
    unfinished = f"{path}.tmp"
    with suppress(FileNotFoundError):
        os.unlink(unfinished)
    with open(unfinished, "x", encoding="utf-8") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
    os.replace(unfinished, path)
