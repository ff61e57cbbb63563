"""Starting processes in the lab, killing them at a chosen point, and seeing what they wait for."""

import signal
from pathlib import Path

from .host import HOME, wait_until

KILLED = -signal.SIGKILL  # The status of a process that a kill has hit.


def is_running(pid):
    """Whether the process exists and is no zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for_name(child, name="sleep"):
    """Wait until the child has become the program of that name, and so has entered its namespaces."""
    wait_until(lambda: Path(f"/proc/{child.pid}/comm").read_text() == f"{name}\n")


def run_task(lab, container):
    """Start a process that sleeps in the container's netns, and return it once it is in there."""
    child = lab.start(["nsenter", f"--net={container.netns}", "sleep", "600"])
    wait_for_name(child)
    return child


def kill(child):
    """Send the child SIGKILL and wait for its end. Fails if it had ended by itself."""
    child.kill()
    assert child.wait() == KILLED, f"it ended with status {child.returncode} before the kill"


def killing_at(calls, nth):
    """A command prefix that kills the program as it makes the nth of these comma-separated system calls."""
    return ["strace", "-o/dev/null", f"-etrace={calls}", f"-einject={calls}:signal=KILL:when={nth}"]


class Failures:
    """Counts how often a system call fails with one error, which shows that a program is trying again and again.

    Start the program behind `prefix`.
    """

    def __init__(self, call, error):
        self._trace = HOME / f"failures-of-{call}"
        self._trace.write_text("")
        self._error = error
        self.prefix = ["strace", "-f", "--failed-only", f"-etrace={call}", f"-o{self._trace}"]

    def count(self):
        """How often the call has failed with the error so far."""
        return self._trace.read_text().count(f"= -1 {self._error} ")


def refused_locks():
    """A count of the times that cni-order asks for one of its locks while another call holds it."""
    return Failures("fcntl", "EAGAIN")
