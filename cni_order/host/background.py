"""Making a system call that does its work at once, and then keeps the caller while the kernel frees memory.

A thread lets us go on meanwhile, but not exit: the runtime waits for all of our threads. It doesn't wait for a child.
"""

from __future__ import annotations

import _thread
import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .netns import is_in_first


class BackgroundCall:
    """A system call that goes on while we do, and if possible after we have exited."""

    def __init__(self, call: Callable[[], object], fd: int) -> None:
        """Start `call`, which needs no open file but `fd`. What it changes in memory may be lost."""
        self.has_returned = False
        self.error: OSError | None = None
        if _orphans_are_reaped():
            with suppress(OSError):  # If the node has no memory for a child, a thread will do.
                call = partial(_wait_for, _start_child(call, fd))
        _thread.start_new_thread(self._run, (call,))

    def _run(self, call: Callable[[], object]) -> None:
        """Make the call, or wait for the child that makes it, and note how it ended."""
        try:
            call()
        except OSError as error:
            self.error = error
        finally:
            self.has_returned = True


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
