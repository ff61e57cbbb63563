"""Files and folders that may not have been made yet, or may not be what they should."""

from __future__ import annotations

import errno
import io
import os
import stat
from contextlib import suppress


def list_folder(path: str) -> list[str]:
    """The sorted names in a folder, or none if it is missing. One that can't be read raises OSError."""
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
            raise
        return []


def last_change(folder: str) -> int:
    """The time in nanoseconds at which an entry last came or went in a folder, or 0 if that can't be read.

    It is good only for deciding whether to look again.
    """
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return 0


def open_regular(path: str, flags: int) -> int:
    """Open a regular file, and return its descriptor. Anything else raises OSError, and a FIFO doesn't hang."""
    fd = os.open(path, flags | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "not a regular file", path)
    return fd


def open_file(path: str) -> io.FileIO:
    """Open a regular file for reading, unbuffered. Anything else raises OSError, and a FIFO doesn't hang."""
    return io.FileIO(open_regular(path, os.O_RDONLY))


def make_private_folder(path: str) -> bool:
    """Make a folder that only its owner can enter, unless it exists. Returns whether it was made."""
    if os.path.isdir(path):
        return False
    os.makedirs(path, 0o700, exist_ok=True)
    return True


def sync_folder(path: str) -> None:
    """Wait until a folder's list of entries is on the disk."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
