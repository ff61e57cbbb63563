"""For `doctor`: entries of the runtime's cache that the runtime itself can't read, as a power cut leaves them."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterable, Iterator

from ...findings import WARNING, Finding
from ...host.folders import open_file
from ...records import cache
from ...records.model import Record
from ...records.store import UnusableRecordError
from ...spec.document import MAX_BYTES, decode
from ...spec.errors import CniError

_WRITING_TAKES = 0.2  # Seconds. A runtime empties an entry's file before it writes to it.


def check_cache(records: Iterable[Record]) -> Iterator[Finding]:
    """A warning for each cache entry that is empty or cut short, whether or not its network is wrapped.

    libcni reads the entry before a DEL, and fails without calling any plugin. So containerd can't stop the pod.
    """
    unusable = (entry for entry in cache.entries() if isinstance(entry, UnusableRecordError))
    suspects = [entry.path for entry in unusable if _is_broken(entry.path)]
    if not suspects:
        return
    time.sleep(_WRITING_TAKES)
    recorded = {cache.name_of(record.attachment): record.attachment for record in records}
    for path in filter(_is_broken, suspects):
        message = (
            f"the cache entry {path} is empty or cut short, so the runtime may never be able to stop its container"
        )
        remedy = f"Run rm {shlex.quote(path)}, and stop the container again."
        if attachment := recorded.get(path.rpartition("/")[2]):
            yield Finding("cache-unusable", WARNING, message, remedy).about(attachment)
        else:
            yield Finding("cache-unusable", WARNING, message, f"{remedy} If doctor then finds leaks, clean them up.")


def _is_broken(path: str) -> bool:
    """Whether a file can be read, is of an entry's size, and isn't a JSON object."""
    try:
        with open_file(path) as file:
            data = file.read(MAX_BYTES + 1) or b""
        if len(data) <= MAX_BYTES:
            decode(data, "it")
    except OSError:
        return False
    except CniError:
        return True
    return False
