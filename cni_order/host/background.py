"""Work that is done outside the main thread: to go on while the kernel takes its time, or to have other mounts."""

from __future__ import annotations

import _thread
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .netns import CLONE_NEWNS, MS_PRIVATE, MS_REC, is_in_first, mount, unshare

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")


class Task:
    """Work that a thread does while the caller goes on. Loading `threading` for it would cost most of the gain."""

    def __init__(self, work: Callable[[], object]) -> None:
        """Start the work, and return once it has begun. Otherwise it wouldn't until the caller waits for something."""
        self._error: BaseException | None = None
        self._running = _thread.allocate_lock()
        starting = _thread.allocate_lock()
        starting.acquire()
        _thread.start_new_thread(self._run, (work, starting))
        starting.acquire()

    def _run(self, work: Callable[[], object], starting: _thread.LockType) -> None:
        """In the thread: do the work, keep its error if it has one, and wake whoever waits."""
        self._running.acquire()
        starting.release()
        try:
            work()
        except BaseException as error:
            self._error = error
        self._running.release()

    @property
    def has_ended(self) -> bool:
        """Whether the work is done, or has failed."""
        return not self._running.locked()

    def wait(self) -> None:
        """Return once the work has ended, or raise what it raised."""
        with self._running:
            if self._error:
                raise self._error


def with_hidden(folder: str, work: Callable[[], T]) -> T:
    """Run `work` where a folder under /proc looks empty, to it and to all that it starts, and return its result.

    It runs in a thread with a mount namespace of its own, since there is no way back, and a kill leaves nothing of
    that. Where mounting is forbidden, it sees the real folder.
    """
    answers: list[T] = []

    def hide_and_work() -> None:
        """In the thread: hide the folder, do the work, and keep its result."""
        with suppress(OSError):
            unshare(CLONE_NEWNS)
            mount("none", "/proc", flags=MS_REC | MS_PRIVATE)
            mount("tmpfs", folder, "tmpfs")
        answers.append(work())

    Task(hide_and_work).wait()
    return answers[0]


def start_outliving_us(call: Callable[[], object], fd: int) -> Task:
    """Start a system call that needs no open file but `fd`, so that if possible our exit needn't wait for its end.

    The runtime waits for all of our threads, but not for a child. So what `call` changes in memory may be lost.
    """
    if _orphans_are_reaped():
        with suppress(OSError):  # If the node has no memory for a child, a thread will do.
            call = partial(_wait_for, _start_child(call, fd))
    return Task(call)


def _orphans_are_reaped() -> bool:
    """Whether a child that outlives us is sure to leave no zombie, because we run in no container.

    A container's first process seldom reaps orphans. If it shares the machine's PIDs, as the thick Multus may, they go
    to its monitor, and conmon-rs reaps none. Such a container still has an IPC namespace of its own.
    """
    return is_in_first("pid") and is_in_first("ipc")


def _start_child(call: Callable[[], object], fd: int) -> int:
    """Start a process that makes the call and exits with its errno, or with zero. Returns its PID."""
    if child := os.fork():
        return child
    status = errno.EIO
    try:
        # The runtime reads our output to its end, and the next call waits for our locks.
        for other in set(map(int, os.listdir("/proc/self/fd"))) - {fd}:
            with suppress(OSError):  # The listing's own descriptor is closed already.
                os.close(other)
        call()
        status = 0
    except OSError as error:
        status = error.errno or status
    finally:
        os._exit(status)


def _wait_for(child: int) -> None:
    """Reap a process that `_start_child` began, and raise OSError if its call failed or it was killed."""
    _, wait_status = os.waitpid(child, 0)
    if status := os.waitstatus_to_exitcode(wait_status):
        number = status if status > 0 else errno.EINTR
        raise OSError(number, os.strerror(number))
