"""Taking rules away as a firewall reload does, and a `watch` to put them back."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

from .host import sh, wait_until


def flush():
    """Delete every firewall rule and chain of the host, in both back ends."""
    sh("nft flush ruleset")
    for tool, family in (("iptables", "ip"), ("ip6tables", "ip6")):
        listed = Path(f"/proc/thread-self/net/{family}_tables_names")
        tables = listed.read_text().split() if listed.exists() else []
        sh(f"{tool}-legacy-restore", stdin="".join(f"*{table}\nCOMMIT\n" for table in tables))


def troubles(reply):
    """The ids of the errors and warnings of a command that was given --json."""
    return {
        finding["id"] for finding in json.loads(reply.stdout)["findings"] if finding["severity"] in ("error", "warning")
    }


class Watch:
    """A running `cni-order watch`, as seen from outside."""

    def __init__(self, child):
        self.pid = child.pid
        self._child = child
        self._printed = ""
        os.set_blocking(child.stdout.fileno(), False)

    @property
    def printed(self):
        """All that it has written to stdout so far."""
        self._printed += (self._child.stdout.read() or b"").decode()
        return self._printed

    def status(self, key):
        """A number from its /proc/PID/status, such as VmRSS."""
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(f"\n{key}:")[2].split()[0])

    def is_waiting(self):
        """Whether it has run a job, and runs none now."""
        return self._reaped_faults() > 0 and not Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text()

    def _reaped_faults(self):
        """The page faults of its children that have ended: a count that grows whenever a job has ended."""
        return int(Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[8])

    @contextmanager
    def reacting(self):
        """After the block, wait until it has run another job."""
        before = self._reaped_faults()
        yield
        wait_until(lambda: self._reaped_faults() > before and self.is_waiting(), 60)


@contextmanager
def watching(lab, *args):
    """Run `cni-order watch` during the block, which gets a Watch once the first job is done. It must end cleanly."""
    child = lab.start([lab.executable, "watch", *args])
    watch = Watch(child)
    wait_until(watch.is_waiting, 60)
    yield watch
    child.send_signal(signal.SIGTERM)
    os.set_blocking(child.stdout.fileno(), True)
    reply = lab.finish(child)
    assert (reply.status, "Traceback" in reply.stderr) == (0, False), reply
