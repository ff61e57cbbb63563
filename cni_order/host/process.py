"""Running programs: never through a shell, and bounded in time and output.

`subprocess` can't bound a child's output, and waits for any daemon that keeps its pipes open. With the
pipes attended here, what is left of it is `posix_spawn`, which spares every call its import.
"""

from __future__ import annotations

import errno
import os
import select
import time
from collections.abc import Callable, Mapping, Sequence

from ..spec.errors import DECODING_FAILURE, IO_FAILURE, TRY_AGAIN_LATER, CniError, NoAnswerError

# A runtime's PATH may lack these, and the stock plugins need iptables as much as we do.
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# When a child's time is up, on the monotonic clock. If we are killed, that tells the next call when to end it.
DEADLINE = "CNI_ORDER_DEADLINE"
_STDERR_KEPT = 16 * 1024
_SIGKILL = 9
_IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE and SIGXFSZ, which a child would go on ignoring.
_BUSY_RETRIES = 25
Input = bytes | Callable[[], bytes]  # A program's stdin. A function is called while the program starts.


class Finished:
    """The exit status and the output of a program that has run. Of stderr, only the end is kept."""

    def __init__(self) -> None:
        self.status = 0  # Negative for a signal.
        self.stdout = bytearray()
        self.stderr = bytearray()

    @property
    def complaint(self) -> str:
        """What the program wrote to stderr, as text."""
        return self.stderr.decode(errors="replace").strip()


def environment_of(pid: str) -> dict[bytes, bytes]:
    """The environment with which a process was started. Raises OSError if it can't be read."""
    with open(f"/proc/{pid}/environ", "rb") as file:
        assignments = (item.partition(b"=") for item in file.read().split(b"\0"))
    return {name: setting for name, _, setting in assignments}


def find_program(name: str, folders: Sequence[str]) -> str | None:
    """The path of the executable file of this name in the first of the folders that has one, or None."""
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


class Runner:
    """Runs programs with one environment and one timeout, and finds them on a PATH that has the system's folders."""

    def __init__(self, env: Mapping[str, str], timeout: float) -> None:
        """Keep the environment for children, with the system's folders added to its PATH, and their time limit."""
        given = [folder for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
        self._folders = list(dict.fromkeys((*given, *_SYSTEM_PATH)))
        self._env = {**{key: value for key, value in env.items() if key}, "PATH": ":".join(self._folders)}
        self._paths: dict[str, str | None] = {}
        self.timeout = timeout
        # Work for the time that we would spend waiting for the next child.
        self.meanwhile: list[Callable[[], object]] = []

    def with_timeout(self, timeout: float) -> Runner:
        """A runner like this one with another timeout. The two share `meanwhile`."""
        runner = Runner(self._env, timeout)
        runner._paths = self._paths
        runner.meanwhile = self.meanwhile
        return runner

    def which(self, name: str) -> str | None:
        """The path of a program on the runner's PATH, or None if it isn't there. The answer is remembered."""
        if name not in self._paths:
            self._paths[name] = find_program(name, self._folders)
        return self._paths[name]

    def run(
        self,
        argv: Sequence[str],
        stdin: Input = b"",
        *,
        env: Mapping[str, str] | None = None,
        label: str = "",
        limit: int | None = None,
        grace: float = 0,
    ) -> Finished:
        """Run a program to its end, and return its status and output. A status other than zero is no error.

        `env` is added to the runner's environment, and `label` names the program in errors. `grace` extends the
        timeout, for a program that keeps the timeout itself. Raises NoAnswerError if its time is up, and CniError if it
        can't be started or prints more than `limit` bytes. Then it is killed, with all that it has started.
        """
        label = label or os.path.basename(argv[0])
        child = _Child()
        try:
            allowed = self.timeout + grace
            child_env = {**self._env, **(env or {"LC_ALL": "C"}), DEADLINE: f"{time.monotonic() + allowed:.1f}"}
            child.start(argv, child_env, label)
            child.unsent = memoryview(stdin() if callable(stdin) else stdin)
            deadline = time.monotonic() + allowed  # Starting may have waited for an upgrade.
            child.pump(0)
            while self.meanwhile:
                self.meanwhile.pop(0)()
            while True:
                exited = child.reap()
                moved = child.pump(0 if exited else deadline - time.monotonic())
                late = time.monotonic() > deadline
                if limit and len(child.finished.stdout) > limit:
                    raise CniError(
                        DECODING_FAILURE, f"{label}: printed more than the limit of 4 MiB", child.finished.complaint
                    )
                if exited and (late or not moved):  # A daemon that it left may keep the pipes open.
                    return child.finished
                if late and not child.reap():
                    raise NoAnswerError(
                        TRY_AGAIN_LATER, f"{label}: no answer within {self.timeout:g} s", child.finished.complaint
                    )
        finally:
            child.close()


class _Child:
    """A process in a group of its own, so that it can be killed with all that it started."""

    def __init__(self) -> None:
        self.finished = Finished()
        self.unsent = memoryview(b"")
        self._pid: int | None = None  # Until it is reaped, after which the number may be another's.
        self._pidfd: int | None = None
        self._sinks: dict[int, bytearray | None] = {}  # Our end of each pipe that is open. None is for its stdin.
        self._poller = select.poll()

    def start(self, argv: Sequence[str], env: Mapping[str, str], label: str) -> None:
        """Start the program, with pipes for its stdin, stdout and stderr. Raises CniError if it can't be run."""
        theirs = []
        try:
            for sink in (None, self.finished.stdout, self.finished.stderr):
                read_end, write_end = os.pipe()
                near, far = (write_end, read_end) if sink is None else (read_end, write_end)
                theirs.append(far)
                self._sinks[near] = sink
                os.set_blocking(near, False)
                self._poller.register(near, select.POLLOUT if sink is None else select.POLLIN)
            self._pid = _spawn(argv, env, theirs)
        except (OSError, ValueError) as error:
            raise CniError(IO_FAILURE, f"{label}: can't run {argv[0]}: {getattr(error, 'strerror', error)}") from None
        finally:
            for fd in theirs:
                os.close(fd)
        if hasattr(os, "pidfd_open"):  # A Python that was built against an old libc, as conda's is, lacks it.
            self._pidfd = os.pidfd_open(self._pid)
            self._poller.register(self._pidfd, select.POLLIN)

    def reap(self) -> bool:
        """Collect the exit status if the process has ended, without waiting. Returns whether it has ended."""
        if self._pid:
            reaped, status = os.waitpid(self._pid, os.WNOHANG)
            if reaped:
                self._pid = None
                self.finished.status = os.waitstatus_to_exitcode(status)
        return self._pid is None

    def pump(self, seconds: float) -> bool:
        """Write to the process's stdin and read its output, and return whether anything was read.

        It waits up to `seconds` for a pipe to be ready, or for the process to exit.
        """
        patience = 0.005 if self._pidfd is None else 60  # Without a pidfd, an exit must be polled for.
        moved = False
        for fd, _ in self._poller.poll(max(0, min(seconds, patience)) * 1000):
            if fd == self._pidfd:
                continue
            sink = self._sinks[fd]
            if sink is None:
                pipe_is_done = self._feed(fd)
            else:
                data = os.read(fd, 1 << 16)
                sink += data
                moved = moved or bool(data)
                pipe_is_done = not data
            if pipe_is_done:
                self._poller.unregister(fd)
                del self._sinks[fd]
                os.close(fd)
        del self.finished.stderr[:-_STDERR_KEPT]
        return moved

    def _feed(self, fd: int) -> bool:
        """Write as much of the unsent input as the pipe takes. Returns whether that pipe can now be closed."""
        try:
            self.unsent = self.unsent[os.write(fd, self.unsent) :]
        except BrokenPipeError:
            return True
        return not self.unsent

    def close(self) -> None:
        """Kill the process's group unless the process has been reaped, and close our descriptors."""
        if self._pid:
            os.killpg(self._pid, _SIGKILL)
            os.waitpid(self._pid, 0)
        for fd in self._sinks:
            os.close(fd)
        if self._pidfd is not None:
            os.close(self._pidfd)


def _spawn(argv: Sequence[str], env: Mapping[str, str], streams: list[int], retries: int = _BUSY_RETRIES) -> int:
    """Start a program in a new process group, with `streams` as its stdin, stdout and stderr, and return its PID.

    While its file is busy being written, it is tried again, for up to five seconds.
    """
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)]
    try:
        return os.posix_spawn(argv[0], list(argv), env, file_actions=actions, setpgroup=0, setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        if error.errno != errno.ETXTBSY or not retries:
            raise
    time.sleep(0.2)  # It is being upgraded in place.
    return _spawn(argv, env, streams, retries - 1)
