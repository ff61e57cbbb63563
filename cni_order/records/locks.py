"""Locks, as single bytes of one empty file, so that nothing piles up and a full disk doesn't matter.

A container's lock is two bytes. The caller holds the first, which ends with the caller. The second is
inherited by every program that it starts. So if a runtime kills us and a delegate runs on, the next call
waits for that delegate instead of tearing down under its feet. Whoever meets such an orphan's lock, of any kind,
ends it when its time is up.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from ..config.portmappings import PROTOCOLS
from ..config.settings import DEFAULT_DATA_DIR
from ..host.folders import make_private_folder, open_regular
from ..host.process import DEADLINE, environment_of
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError
from ..spec.parameters import sha512

_BAD_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
_FLOCK = struct.Struct("hhqqi4x")  # struct flock
_PORT_LOCKS = 512  # For each protocol.
_BRIEFLY = 1.0  # Seconds.


class Locks:
    """The locks in one dataDir's lock file. Waiting longer than `timeout` seconds for one is error 11."""

    def __init__(self, data_dir: str, timeout: float) -> None:
        self._path = os.path.join(data_dir, "lock")
        self._timeout = timeout
        self._creates = True  # False in a dry run.

    @contextmanager
    def without_writing(self) -> Iterator[None]:
        """Within this block, neither create the lock file nor kill an orphan. It is for a dry run.

        Where there is no lock file, no call has ever run.
        """
        creates = self._creates
        self._creates = False
        try:
            yield
        finally:
            self._creates = creates

    @contextmanager
    def container(self, container_id: str) -> Iterator[None]:
        """Hold a container's lock, after waiting for any other call and for the delegates of an earlier one.

        One lock covers all of a container's attachments, since they can share rules and interface names.
        """
        offset = _offset("container", container_id)
        with self._open() as caller, self._open(inherit=True) as children:
            if not wait_for(lambda: _try_lock(caller, offset), self._timeout):
                raise self._busy(f"another call for container {container_id}")
            if not self._take_inherited(children, offset + 1):
                raise self._busy(f"a delegate of an earlier call for container {container_id}")
            yield

    @contextmanager
    def idle_containers(self, container_ids: Iterable[str], *, strict: bool = True) -> Iterator[set[str]]:
        """Lock those of the containers that nobody is working on, without waiting, and say which.

        If `strict`, a disk that can't be written is an error.
        """
        with self._open(strict=strict) as caller, self._open(inherit=True, strict=strict) as children:
            locked = set()
            for container_id in container_ids:
                offset = _offset("container", container_id)
                if _try_lock(caller, offset) and (
                    _try_lock(children, offset + 1) or self._take_if_overdue(children, offset + 1)
                ):
                    locked.add(container_id)
                else:
                    _release(caller, offset, 1)
            yield locked

    def is_busy(self, container_id: str) -> bool:
        """Whether a call, or a delegate of one, is working on a container. Asking takes no lock."""
        with self.without_writing(), self._open() as fd:
            return fd is not None and _is_held(fd, _offset("container", container_id), 2)

    @contextmanager
    def named(self, names: Iterable[str]) -> Iterator[None]:
        """Hold a short lock on each of these names, such as addresses.

        A delegate runs under one only to act on that address.
        """
        with self._open(), self._open(inherit=True) as fd:  # Having it open twice tells us from an orphan.
            by_lock = {_lock_for(name): name for name in names}
            for lock, name in sorted(by_lock.items()):  # One order for all, so no two wait for each other.
                if not self._take_inherited(fd, _offset("name", lock)):
                    raise self._busy(f"another call that is working on {name}")
            yield

    @contextmanager
    def if_free(self, name: str) -> Iterator[bool]:
        """Hold a lock on a name unless another call has it, and say whether we do. It never waits."""
        with self._open() as fd:
            yield _try_lock(fd, _offset("name", name))

    def is_name_held(self, name: str) -> bool:
        """Whether another call holds one of the `named` locks. Asking takes no lock."""
        with self.without_writing(), self._open() as fd:
            return fd is not None and _is_held(fd, _offset("name", name), 1)

    @contextmanager
    def node_wide(self, name: str, patience: float | None = None) -> Iterator[None]:
        """Hold a named lock on something that all networks share, whatever their dataDir.

        It is in the default folder, unless that can't be written. With `patience`, the block runs without the lock
        after that many seconds.
        """
        common = Locks(DEFAULT_DATA_DIR, self._timeout)
        common._creates = self._creates
        try:
            with common._open(strict=True):
                pass
        except CniError:
            common = self
        if patience is None:
            with common.named([name]):
                yield
            return
        with common._open(), common._open(inherit=True) as fd:
            wait_for(partial(_try_lock, fd, _offset("name", name)), min(patience, self._timeout))
            yield

    @contextmanager
    def _open(self, *, inherit: bool = False, strict: bool = False) -> Iterator[int | None]:
        """Open the lock file for the block, and then release all locks taken through it. Yields None if there is none.

        With `inherit`, the programs that we start hold those locks too. `strict` is as for `_open_file`.
        """
        fd = self._open_file(strict)
        with ExitStack() as stack:
            if fd is not None:
                stack.callback(os.close, fd)
                stack.callback(_release, fd, 0, 0)  # Closing isn't enough: a delegate may have left a daemon.
                os.set_inheritable(fd, inherit)
            yield fd

    def _open_file(self, strict: bool) -> int | None:
        """Open the lock file, creating it if need be. Returns None if it doesn't exist and can't or mustn't be made.

        A runtime seldom repeats a DEL, so unless `strict` a full or read-only disk doesn't stop a call. No ADD can
        begin there. If the file can at least be read, calls still take turns.
        """
        if not self._creates and not os.path.lexists(self._path):
            return None
        try:
            try:
                make_private_folder(os.path.dirname(self._path))
                return open_regular(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
            except OSError as error:
                if (strict and self._creates) or error.errno not in _BAD_DISK:
                    raise
            with suppress(FileNotFoundError):
                return open_regular(self._path, os.O_RDONLY | os.O_NOFOLLOW)
            return None
        except OSError as error:
            raise CniError(IO_FAILURE, f"can't take the lock {self._path}: {error.strerror}") from None

    def _take_inherited(self, fd: int | None, offset: int) -> bool:
        """Wait for a byte that delegates inherit, and return whether we got it.

        An orphan that holds it is killed at its own timeout, or at ours if that comes first.
        """
        take = partial(_try_lock, fd, offset)
        latest = time.monotonic() + self._timeout
        if wait_for(take, min(self._timeout, _BRIEFLY)):  # Looking for orphans means walking /proc.
            return True
        due = min((latest, *self._orphans(offset).values()))
        if wait_for(take, due - time.monotonic()):
            return True
        orphans = self._orphans(offset)
        _kill(orphans)
        time_to_die = _BRIEFLY if orphans else 0
        return wait_for(take, max(latest - time.monotonic(), time_to_die))

    def _take_if_overdue(self, fd: int | None, offset: int) -> bool:
        """Kill the orphans that hold a byte if their time is up, and take it. Returns whether we got it."""
        orphans = self._orphans(offset)
        if not orphans or min(orphans.values()) >= time.monotonic():
            return False
        _kill(orphans)
        return wait_for(partial(_try_lock, fd, offset), _BRIEFLY)

    def _orphans(self, offset: int) -> dict[int, float]:
        """The orphaned processes that hold a byte, by PID, each with when its time is up."""
        return _orphans_holding(self._path, offset) if self._creates else {}  # A dry run ends nobody.

    def _busy(self, holder: str) -> CniError:
        """The error for having waited in vain for a lock that `holder` has."""
        return CniError(TRY_AGAIN_LATER, f"waited {self._timeout:g} s for {holder}")


def _kill(pids: Collection[int]) -> None:
    """Send SIGKILL to those of the processes that still exist."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, 9)


def wait_for(take: Callable[[], bool], timeout: float) -> bool:
    """Call `take` until it returns true, for at most `timeout` seconds. Returns whether it did."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not take():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return True


def _lock_for(name: str) -> str:
    """The name of the lock that covers a name. That is the name itself, unless it is a host port's, like `tcp-8080`.

    Ports that are far apart share a lock, since the kernel goes through all of a file's locks to add one.
    """
    protocol, _, port = name.partition("-")
    return f"{protocol}-{int(port) % _PORT_LOCKS}" if protocol in PROTOCOLS and port.isdecimal() else name


def _offset(kind: str, name: str) -> int:
    """The position in the lock file of the lock on a container or a name."""
    return int(sha512(f"{kind} {name}")[:15], 16) * 4


def _lock_call(fd: int, command: int, kind: int, offset: int, length: int) -> int:
    """Make one fcntl call about a range of the file, and return the kind of lock that the kernel answers with."""
    return int(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, offset, length, 0)))[0])


def _is_held(fd: int, offset: int, length: int) -> bool:
    """Whether anybody but this descriptor holds a lock on a range of the file."""
    return _lock_call(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, offset, length) != fcntl.F_UNLCK


def _try_lock(fd: int | None, offset: int) -> bool:
    """Lock one byte without waiting, and return whether that worked. With no lock file it always does."""
    if fd is None:
        return True
    writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
    try:
        _lock_call(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK if writable else fcntl.F_RDLCK, offset, 1)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    if not writable and _is_held(fd, offset, 1):  # On a read-only disk only a shared lock can be had, so give way.
        _release(fd, offset, 1)
        return False
    return True


def _release(fd: int | None, offset: int, length: int) -> None:
    """Unlock a range of the file. A length of 0 means up to its end."""
    if fd is not None:
        _lock_call(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, offset, length)


def _orphans_holding(lock_file: str, offset: int) -> dict[int, float]:
    """The processes that hold a byte of the file, each with when its time is up. Empty if their caller lives.

    A caller is known by having the file open a second time, where no child inherits it.
    """
    from glob import glob  # It loads `re`, and few calls meet an orphan.

    lock = os.stat(lock_file)
    holders = set()
    callers = set()
    for path in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.path.basename(os.readlink(path)) == "lock" and os.path.samestat(os.stat(path), lock):
                with open(path.replace("/fd/", "/fdinfo/")) as file:
                    info = file.read()
                pid = int(path.split("/")[2])
                flags = int(info.partition("flags:")[2].split()[0], 8)
                if flags & os.O_CLOEXEC:
                    callers.add(pid)
                elif f" {offset} {offset}\n" in info:
                    holders.add(pid)
    return {} if holders & callers else {pid: _deadline(pid) for pid in holders}


def _deadline(pid: int) -> float:
    """When a delegate's time is up, as its environment says, on the monotonic clock. Infinity if it doesn't say."""
    with suppress(OSError, KeyError, ValueError):
        return float(environment_of(str(pid))[DEADLINE.encode()])
    return float("inf")
