"""What an installed stock plugin can do. Distributions' builds state no release, so the executable itself is read."""

from __future__ import annotations

import mmap
import os
from functools import cache

from ..known.plugins import IN_EVERY_BUILD


def supports(program: str | None, feature: str) -> bool:
    """`feature` is one of those in `known.plugins`. It is assumed of a script, and of whatever can't be read."""
    try:
        return not program or _supports(program, os.stat(program).st_ctime_ns, feature)
    except (OSError, ValueError):
        return True


@cache
def _supports(program: str, _changed: int, feature: str) -> bool:
    """`_changed` keeps an answer from outliving an upgrade."""
    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data[:4] != b"\x7fELF" or data.find(feature.encode()) >= 0 or data.find(IN_EVERY_BUILD.encode()) < 0
