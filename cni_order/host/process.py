"""Running programs: never through a shell, and bounded in time and output."""

from __future__ import annotations

import copy
import errno
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from ..spec.errors import DECODING_FAILURE, IO_FAILURE, TRY_AGAIN_LATER, CniError

# A runtime's PATH may lack these, and the stock plugins need iptables as much as we do.
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_STDERR_KEPT = 16 * 1024


class Finished:
    def __init__(self) -> None:
        self.status = 0
        self.stdout = bytearray()
        self.stderr = bytearray()

    @property
    def complaint(self) -> str:
        return self.stderr.decode(errors="replace").strip()


def find_program(name: str, folders: Sequence[str]) -> str | None:
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


class Runner:
    def __init__(self, env: Mapping[str, str], timeout: float, held: list[int]) -> None:
        """Children inherit the descriptors in `held`, so that our locks last as long as they do."""
        given = [folder for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
        self._folders = list(dict.fromkeys((*given, *_SYSTEM_PATH)))
        self._env = {**env, "PATH": ":".join(self._folders)}
        self._held = held
        self.timeout = timeout
        # Work for the time that we would spend waiting for the next child.
        self.meanwhile: list[Callable[[], object]] = []

    def with_timeout(self, timeout: float) -> Runner:
        other = copy.copy(self)
        other.timeout = timeout
        return other

    def which(self, name: str) -> str | None:
        return find_program(name, self._folders)

    def run(
        self,
        argv: Sequence[str],
        stdin: bytes = b"",
        *,
        env: Mapping[str, str] | None = None,
        label: str = "",
        limit: int | None = None,
        grace: float = 0,
    ) -> Finished:
        """Run to the end. `grace` extends the timeout, for a program that keeps the timeout itself."""
        label = label or os.path.basename(argv[0])
        finished = Finished()
        with self._start(argv, {**self._env, **(env or {"LC_ALL": "C"})}, label) as child:
            try:
                self._attend(child, stdin, finished, time.monotonic() + self.timeout + grace, limit)
            except TimeoutError:
                message = f"{label}: no answer within {self.timeout:g} s"
                raise CniError(TRY_AGAIN_LATER, message, finished.complaint) from None
            except OverflowError:
                message = f"{label}: printed more than the limit of 4 MiB"
                raise CniError(DECODING_FAILURE, message, finished.complaint) from None
            finally:
                if child.returncode is None:  # Not reaped, so the group's ID can't have been reused.
                    os.killpg(child.pid, signal.SIGKILL)
        finished.status = child.returncode
        return finished

    def _start(self, argv: Sequence[str], env: Mapping[str, str], label: str) -> subprocess.Popen[bytes]:
        pipe, busy = subprocess.PIPE, 0
        while True:
            try:
                return subprocess.Popen(
                    argv, 0, None, pipe, pipe, pipe, env=env, pass_fds=self._held, start_new_session=True
                )
            except OSError as error:
                if error.errno != errno.ETXTBSY or busy == 25:
                    raise CniError(IO_FAILURE, f"{label}: can't run {argv[0]}: {error.strerror}") from None
                busy += 1  # It is being upgraded in place.
                time.sleep(0.2)

    def _attend(
        self,
        child: subprocess.Popen[bytes],
        stdin: bytes,
        finished: Finished,
        deadline: float,
        limit: int | None,
    ) -> None:
        """Feed and drain the child until it exits. A daemon that it leaves may keep the pipes open."""
        pipes = _Pipes(child, stdin, finished)
        with ExitStack() as stack:
            patience = 0.005
            with suppress(OSError, AttributeError):  # Before Linux 5.3, look every few milliseconds.
                pidfd = os.pidfd_open(child.pid)
                stack.callback(os.close, pidfd)
                pipes.poller.register(pidfd, select.POLLIN)
                patience = 60
            pipes.pump(0)
            while self.meanwhile:
                self.meanwhile.pop(0)()
            while True:
                exited = child.poll() is not None
                moved = pipes.pump(0 if exited else min(patience, max(0, deadline - time.monotonic())))
                if limit and len(finished.stdout) > limit:
                    raise OverflowError
                late = time.monotonic() > deadline
                if exited and (late or not moved):
                    return
                if late and child.poll() is None:
                    raise TimeoutError


class _Pipes:
    def __init__(self, child: subprocess.Popen[bytes], stdin: bytes, finished: Finished) -> None:
        assert child.stdin and child.stdout and child.stderr
        self._stdin, self._unsent, self._stderr = child.stdin, memoryview(stdin), finished.stderr
        self._sinks = {child.stdout.fileno(): finished.stdout, child.stderr.fileno(): finished.stderr}
        self.poller = select.poll()
        os.set_blocking(child.stdin.fileno(), False)
        self.poller.register(child.stdin, select.POLLOUT)
        for fd in self._sinks:
            self.poller.register(fd, select.POLLIN)

    def pump(self, seconds: float) -> bool:
        """Move what can be moved. Says whether anything was read."""
        moved = False
        for fd, _ in self.poller.poll(seconds * 1000):
            if fd in self._sinks:
                data = os.read(fd, 1 << 20)
                self._sinks[fd] += data
                moved |= bool(data)
                if not data:
                    self.poller.unregister(fd)
            elif not self._stdin.closed and fd == self._stdin.fileno():
                self._feed(fd)
        del self._stderr[:-_STDERR_KEPT]
        return moved

    def _feed(self, fd: int) -> None:
        try:
            self._unsent = self._unsent[os.write(fd, self._unsent) :]
        except BrokenPipeError:
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self.poller.unregister(fd)
            self._stdin.close()
