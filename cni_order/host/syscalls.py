"""The system calls that `os` lacks in some of the Python versions that we run on."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000


@cache
def _function(name: str) -> Callable[..., int]:
    import ctypes

    function: Callable[..., int] = getattr(ctypes.CDLL(None, use_errno=True), name)
    return function


def _libc(name: str, *args: object) -> None:
    if _function(name)(*args) != 0:
        from ctypes import get_errno

        raise OSError(get_errno(), f"{name}: {os.strerror(get_errno())}")


def prepare_to_enter() -> None:
    """Loading ctypes takes milliseconds."""
    if not hasattr(os, "setns"):
        _function("setns")


def enter_netns(fd: int) -> None:
    if setns := getattr(os, "setns", None):
        setns(fd, CLONE_NEWNET)
    else:
        _libc("setns", fd, CLONE_NEWNET)


def unshare(flags: int) -> None:
    _libc("unshare", flags)


def mount(source: str, target: str, kind: str = "none", flags: int = 0) -> None:
    from ctypes import c_ulong

    _libc("mount", os.fsencode(source), os.fsencode(target), kind.encode(), c_ulong(flags), None)


def unmount(target: str) -> None:
    _libc("umount2", os.fsencode(target), 2)  # MNT_DETACH
