"""Folders that may not have been made yet."""

from __future__ import annotations

import os


def list_folder(path: str) -> list[str]:
    """A missing folder is an empty one. One that can't be read is not."""
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        if isinstance(error, PermissionError) or (not isinstance(error, FileNotFoundError) and os.path.isdir(path)):
            raise
        return []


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
