"""What every way of installing is judged by."""

import re
import subprocess
from pathlib import Path

from tests.lab.conflists import bridge, macvlan, wrapped
from tests.lab.host import sh
from tests.lab.namespaces import tmpfs
from tests.lab.product import ROOT, offline_pip

CONFLIST = wrapped(macvlan(), bridge(ifname="aux0"), hostLink={}, primary={"subnets": ["192.168.50.0/24"]})
LAYERS = Path("/run/layers")
WATCH = "cni-order-watch.service"
_SHIPPED = ROOT / "deploy/neighbours"
# The text of each file for the node's other daemons, by its path under /etc or /usr/lib.
NEIGHBOURS = {path.relative_to(_SHIPPED): path.read_text() for path in _SHIPPED.rglob("*") if path.is_file()}
assert NEIGHBOURS, f"{_SHIPPED} is empty, so the tests that compare its files would compare nothing"


def overlay(*names):
    """Lay an overlay over these top-level folders, so that what is written to them from now on goes to LAYERS/upper."""
    LAYERS.mkdir()
    tmpfs(LAYERS)
    for name in names:
        for part in ("upper", "work"):
            (LAYERS / part / name).mkdir(parents=True)
        options = f"lowerdir=/{name},upperdir={LAYERS}/upper/{name},workdir={LAYERS}/work/{name}"
        succeeds("mount", "-t", "overlay", "overlay", "-o", options, f"/{name}")


def watch_state():
    """What systemd would make of the service at the next boot: enabled, disabled or masked. Empty if it is unknown."""
    return sh("systemctl", "is-enabled", WATCH, check=False).strip().removeprefix("not-found")


def named_conflists(stderr):
    """The files that an installer has said need a change, each with what it last said of it."""
    return dict(re.findall(r"^cni-order: needs a change: (/.*?): (.*)", stderr, re.M))


def files_written():
    """The files that have been written to the folders under `overlay`."""
    return [path for path in (LAYERS / "upper").rglob("*") if not path.is_dir()]


def attach(lab):
    """ADD a new container, assert that its primary address is the one reported, and return it."""
    container = lab.attached(CONFLIST)
    assert [ip["address"] for ip in container.result["ips"]] == [f"{container.addresses()[0]}/24"]
    return container


def leaves_nothing(lab, container):
    """Destroy the container and send its DEL. Returns whether nothing that names it is left."""
    container.destroy()
    lab.delete(CONFLIST, container).ok()
    return not any(container.id in item for item in lab.state())


def does_the_main_job(lab, executable):
    """Have the lab use this executable for an ADD and a DEL. Returns whether they left nothing behind."""
    lab.executable = executable
    return leaves_nothing(lab, attach(lab))


def succeeds(*command, **keys):
    """Run a command that must succeed, with pip offline, and return its output."""
    done = subprocess.run(command, capture_output=True, text=True, **{"env": offline_pip(), "cwd": "/", **keys})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def tree(folder):
    """The inode and modification time of everything under a folder, by path.

    Compare two to see whether it was touched.
    """
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns) for path in folder.rglob("*")}
