"""Namespaces of our own: a throwaway host with no link to the machine's network or CNI state, or a hidden folder."""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from . import netns
from .netns import OWN, Netns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")

STATE_FOLDERS = ("/run", "/var/lib/cni")


def enter(keep: Iterable[str]) -> None:
    """There is no way back. The folders in `keep` stay visible, even if they are inside a hidden one."""
    kept = {os.path.realpath(path) for path in keep if os.path.isdir(path)}
    netns.unshare(netns.CLONE_NEWNS | netns.CLONE_NEWNET)
    netns.mount("none", "/", flags=netns.MS_REC | netns.MS_PRIVATE)
    for folder in map(os.path.realpath, STATE_FOLDERS):
        while not os.path.isdir(folder):  # Making it to mount on would change the machine.
            folder = os.path.dirname(folder)  # noqa: PLW2901
        inside = {path: os.open(path, os.O_PATH) for path in sorted(kept) if path.startswith(folder + "/")}
        netns.mount("tmpfs", folder, "tmpfs")
        for path, fd in inside.items():
            os.makedirs(path, exist_ok=True)
            netns.mount(f"/proc/self/fd/{fd}", path, flags=netns.MS_BIND | netns.MS_REC)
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
                netns.unshare(netns.CLONE_NEWNS)
                netns.mount("none", "/proc", flags=netns.MS_REC | netns.MS_PRIVATE)
                netns.mount("tmpfs", folder, "tmpfs")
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
    netns.unshare(netns.CLONE_NEWNET)
    try:
        netns.mount(OWN, path, flags=netns.MS_BIND)
    finally:
        netns.enter_netns(home.fd)


def destroy_netns(path: str) -> None:
    netns.unmount(path)
    os.unlink(path)
