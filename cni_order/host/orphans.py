"""The programs that still hold a lock which they inherited from a call that was killed."""

from __future__ import annotations

import glob
import os
from contextlib import suppress

from .process import DEADLINE


def holding(lock_file: str, offset: int) -> dict[int, float]:
    """The processes that hold a byte of the file, each with when its time is up. None if their caller lives.

    A caller is known by having the file open a second time, where no child inherits it.
    """
    lock, holders, callers = os.stat(lock_file), set(), set()
    for path in glob.glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.path.basename(os.readlink(path)) == "lock" and os.path.samestat(os.stat(path), lock):
                with open(path.replace("/fd/", "/fdinfo/")) as file:
                    info = file.read()
                pid = int(path.split("/")[2])
                if int(info.partition("flags:")[2].split()[0], 8) & os.O_CLOEXEC:
                    callers.add(pid)
                elif f" {offset} {offset}\n" in info:
                    holders.add(pid)
    return {} if holders & callers else {pid: _deadline(pid) for pid in holders}


def _deadline(pid: int) -> float:
    with suppress(OSError, KeyError, ValueError), open(f"/proc/{pid}/environ", "rb") as file:
        return float(dict(item.partition(b"=")[::2] for item in file.read().split(b"\0"))[DEADLINE.encode()])
    return float("inf")
