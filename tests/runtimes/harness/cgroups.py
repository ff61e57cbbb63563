"""Control groups of a node's own, so that those its runtimes make are private and can be removed."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from tests.lab.host import wait_until

TOP = Path("/sys/fs/cgroup")


def _hierarchies():
    """For each cgroup hierarchy: its mount point, `mount`'s arguments for it, and the group under which ours goes."""
    if (TOP / "cgroup.controllers").exists():
        # Version 2 alone. A group with processes in it, like the test's, can't hand controllers down.
        yield TOP, "-t cgroup2", TOP
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, our_group = line.split(":", 2)
        point = TOP / (controllers.removeprefix("name=") or "unified")
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        # In a container, the mount point may be our own group already.
        parent = next((path for path in (point / our_group.lstrip("/"), point) if path.is_dir()), None)
        if parent:
            yield point, f"-t cgroup -o {options}" if controllers else "-t cgroup2", parent


def _make(group):
    """Create a control group that can take processes."""
    group.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):  # Version 1 starts them empty, and then admits no process.
        if (group / name).exists() and not (group / "cgroup.controllers").exists():
            (group / name).write_text((group.parent / name).read_text())


def _remove(group):
    """Try to delete a control group and all below it. Returns whether it is gone."""
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):  # Busy until its last process has quite gone.
            os.rmdir(folder)
    return not group.exists()


class Cgroups:
    """A node's control groups, which exist during a `with` block.

    `roots` are what the node sees as the top. Its processes go in `leaves`, as version 2 demands.
    """

    def __init__(self):
        name = f"cni-order-test-{uuid.uuid4().hex[:8]}"
        self._hierarchies = list(_hierarchies())
        self.roots = [parent / name for _, _, parent in self._hierarchies]
        self.leaves = [root / "init" for root in self.roots]

    def __enter__(self):
        try:
            for group in self.roots + self.leaves:
                _make(group)
        except OSError:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        wait_until(lambda: all(map(_remove, self.roots)), 60)

    def mount_commands(self):
        """The shell commands that mount every hierarchy, to be run in the node's cgroup namespace."""
        return [f"mount -t tmpfs tmpfs {TOP}"] + [
            f"mkdir -p {point}; mount {arguments} cgroup {point}" for point, arguments, _ in self._hierarchies
        ]


def joining(groups):
    """A prefix that runs a command in these groups."""
    script = 'until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
    return ["sh", "-ec", script, "sh", *groups, "--"]
