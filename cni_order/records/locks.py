"""Locks, as single bytes of one empty file, so that nothing piles up and a full disk doesn't matter.

A container's lock is two bytes. The caller holds the first, which ends with the caller. The second is
inherited by every program that it starts. So if a runtime kills us and a delegate runs on, the next call
waits for that delegate instead of tearing down under its feet.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..config.settings import DEFAULT_DATA_DIR
from ..host.folders import make_private_folder, open_regular
from ..spec.digest import sha512
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError

_BAD_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class Locks:
    def __init__(self, data_dir: str, timeout: float) -> None:
        self._path = os.path.join(data_dir, "lock")
        self._timeout = timeout
        self._creates = True

    @contextmanager
    def without_writing(self) -> Iterator[None]:
        """For a dry run. Where there is no lock file, no call has ever run, and none is made."""
        creates, self._creates = self._creates, False
        try:
            yield
        finally:
            self._creates = creates

    @contextmanager
    def container(self, container_id: str) -> Iterator[None]:
        """One lock covers all of a container's attachments, since they can share rules and interface names."""
        offset = _offset("container", container_id)
        with self._open() as caller, self._open(inherit=True) as children:
            if not self._wait(caller, offset):
                raise self._busy(f"another call for container {container_id}")
            if not self._wait(children, offset + 1):
                self._end_orphans(offset + 1)
                if not self._wait(children, offset + 1):
                    raise self._busy(f"a delegate of an earlier call for container {container_id}")
            yield

    @contextmanager
    def idle_containers(self, container_ids: Iterable[str]) -> Iterator[set[str]]:
        """Lock those of the containers that nobody is working on, without waiting, and say which."""
        with self._open(strict=True) as caller, self._open(inherit=True, strict=True) as children:
            locked = set()
            for container_id in container_ids:
                offset = _offset("container", container_id)
                if _try(caller, offset) and _try(children, offset + 1):
                    locked.add(container_id)
                else:
                    _release(caller, offset, 1)
            yield locked

    @contextmanager
    def named(self, names: Iterable[str]) -> Iterator[None]:
        """Short locks, as on addresses. A delegate runs under one only to act on that address."""
        with self._open(inherit=True) as fd:
            for name in sorted(set(names)):  # One order for all, so no two wait for each other.
                if not self._wait(fd, _offset("name", name)):
                    raise self._busy(f"another call that is working on {name}")
            yield

    @contextmanager
    def node_wide(self, name: str) -> Iterator[None]:
        """On what networks share whatever their dataDir, so in the default folder unless that can't be written."""
        common = Locks(DEFAULT_DATA_DIR, self._timeout)
        common._creates = self._creates
        try:
            with common._open(strict=True):
                pass
        except CniError:
            common = self
        with common.named([name]):
            yield

    @contextmanager
    def _open(self, *, inherit: bool = False, strict: bool = False) -> Iterator[int | None]:
        fd = self._open_file(strict)
        with ExitStack() as stack:
            if fd is not None:
                stack.callback(os.close, fd)
                stack.callback(_release, fd, 0, 0)  # Closing isn't enough: a delegate may have left a daemon.
                os.set_inheritable(fd, inherit)
            yield fd

    def _open_file(self, strict: bool) -> int | None:
        """A runtime seldom repeats a DEL, so unless `strict` a full or read-only disk doesn't stop a call.

        No ADD can begin there. If the file can at least be read, calls that began before are waited for.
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

    def _wait(self, fd: int | None, offset: int) -> bool:
        return wait_for(lambda: _try(fd, offset), self._timeout)

    def _busy(self, holder: str) -> CniError:
        return CniError(TRY_AGAIN_LATER, f"waited {self._timeout:g} s for {holder}")

    def _end_orphans(self, offset: int) -> None:
        """Kill the processes that hold an inherited lock. Their caller is dead and their time is up."""
        import glob

        lock = os.stat(self._path)
        for path in glob.glob("/proc/[0-9]*/fd/*"):
            with suppress(OSError):
                if os.path.basename(os.readlink(path)) == "lock" and os.path.samestat(os.stat(path), lock):
                    with open(path.replace("/fd/", "/fdinfo/"), "rb") as info:
                        holds = f" {offset} {offset}\n".encode() in info.read()
                    if holds:
                        os.kill(int(path.split("/")[2]), 9)


def wait_for(take: Callable[[], bool], timeout: float) -> bool:
    deadline, pause = time.monotonic() + timeout, 0.001
    while not take():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return True


def _offset(kind: str, name: str) -> int:
    return int(sha512(f"{kind} {name}")[:15], 16) * 4


def _set(fd: int, kind: int, offset: int, length: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, length, 0))


def _try(fd: int | None, offset: int) -> bool:
    if fd is None:
        return True
    # On a read-only disk only a shared lock can be had. It still waits for a call that began before.
    writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR
    try:
        _set(fd, fcntl.F_WRLCK if writable else fcntl.F_RDLCK, offset, 1)
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _release(fd: int | None, offset: int, length: int) -> None:
    if fd is not None:
        _set(fd, fcntl.F_UNLCK, offset, length)
