"""Namespaces of our own: a throwaway host with no link to the machine's network or CNI state, or a hidden folder."""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from . import syscalls
from .netns import OWN, Netns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

STATE_FOLDERS = ("/run", "/var/lib/cni")


def enter(keep: Iterable[str]) -> None:
    """There is no way back. The folders in `keep` stay visible, even if they are inside a hidden one."""
    kept = {os.path.realpath(path) for path in keep if os.path.isdir(path)}
    syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWNET)
    syscalls.mount("none", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
    for folder in map(os.path.realpath, STATE_FOLDERS):
        while not os.path.isdir(folder):  # Making it to mount on would change the machine.
            folder = os.path.dirname(folder)  # noqa: PLW2901
        inside = {path: os.open(path, os.O_PATH) for path in sorted(kept) if path.startswith(folder + "/")}
        syscalls.mount("tmpfs", folder, "tmpfs")
        for path, fd in inside.items():
            os.makedirs(path, exist_ok=True)
            syscalls.mount(f"/proc/self/fd/{fd}", path, flags=syscalls.MS_BIND | syscalls.MS_REC)
            os.close(fd)


def with_hidden(folder: str, work: Callable[[], T]) -> T:
    """Run `work` where a folder under /proc is empty, for it and all that it starts. A kill leaves nothing of that.

    It takes a thread, as there is no way back. Where mounting is forbidden, it sees the real folder.
    """
    answers: list[T] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()

    def run() -> None:
        try:
            with suppress(OSError):
                syscalls.unshare(syscalls.CLONE_NEWNS)
                syscalls.mount("none", "/proc", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
                syscalls.mount("tmpfs", folder, "tmpfs")
            answers.append(work())
        except BaseException as error:
            errors.append(error)
        running.release()

    running.acquire()
    _thread.start_new_thread(run, ())
    running.acquire()
    if errors:
        raise errors[0]
    return answers[0]


def create_netns(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    home = Netns.own()
    syscalls.unshare(syscalls.CLONE_NEWNET)
    try:
        syscalls.mount(OWN, path, flags=syscalls.MS_BIND)
    finally:
        syscalls.enter_netns(home.fd)


def destroy_netns(path: str) -> None:
    syscalls.unmount(path)
    os.unlink(path)
