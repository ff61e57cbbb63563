"""Files and folders that may not have been made yet, or may not be what they should."""

from __future__ import annotations

import errno
import io
import os
import stat
from contextlib import suppress


def list_folder(path: str) -> list[str]:
    """A missing folder is an empty one. One that can't be read, or isn't a folder, is not."""
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENAMETOOLONG):
            raise
        return []


def last_change(folder: str) -> int:
    """When an entry last came or went. It says only whether to look again."""
    with suppress(OSError):
        return os.stat(folder).st_mtime_ns
    return 0


def open_regular(path: str, flags: int) -> int:
    """Anything but a regular file is an OSError. Opening a FIFO must not hang."""
    fd = os.open(path, flags | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "not a regular file", path)
    return fd


def open_file(path: str) -> io.FileIO:
    return io.FileIO(open_regular(path, os.O_RDONLY))


def make_private_folder(path: str) -> bool:
    """Says whether it is new."""
    if os.path.isdir(path):
        return False
    os.makedirs(path, 0o700, exist_ok=True)
    return True


def sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
