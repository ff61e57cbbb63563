"""Counts of failed calls and of repairs, which all processes share. They last until the next boot.

Each count is a file in /run that is named after its labels, and counting appends one byte to it. That is atomic, so no
call waits for a lock, and a full or read-only disk is no obstacle. If /run can't be written, the count is lost.
"""

from __future__ import annotations

import os
from contextlib import suppress

from ..host.folders import list_folder, open_regular
from ..records.store import RUN_FOLDER, make_run_folder

FAILURES = "failures"  # Its labels are the network, the verb and the cause.
REPAIRS = "repairs"  # Its label is the network.
_FOLDER = f"{RUN_FOLDER}/counters"
_SEPARATOR = "@"  # No network's name has one.
_LONGEST_LABEL = 200  # A file's name has 255 bytes.


def increment(counter: str, *labels: str) -> None:
    """Add one to a counter's count for these labels, each a valid network name, a fixed word or empty."""
    name = _SEPARATOR.join((counter, *(label[:_LONGEST_LABEL] for label in labels)))
    with suppress(OSError):
        make_run_folder(_FOLDER)
        fd = open_regular(f"{_FOLDER}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            os.write(fd, b".")
        finally:
            os.close(fd)


def read(counter: str) -> dict[tuple[str, ...], int]:
    """A counter's counts, by their labels. Those that can't be read are left out."""
    counts = {}
    with suppress(OSError):
        for name in list_folder(_FOLDER):
            of_counter, *labels = name.split(_SEPARATOR)
            if of_counter == counter:
                counts[tuple(labels)] = os.stat(f"{_FOLDER}/{name}").st_size
    return counts
