"""`guest` is a running machine of the test's own, with the .deb installed. Each kernel boots once in a run."""

import fcntl
import os
import shutil
from contextlib import contextmanager

import pytest

from tests.guest.machine import NEWEST_PLUGINS, PACKAGE, Guest
from tests.guest.network import lab_on_a_vlan
from tests.lab.host import SYSTEM_PATH, sh
from tests.lab.namespaces import throwaway_host
from tests.lab.product import ROOT
from tests.lab.tools import TOOLS, missing, newest_plugins
from tests.lab.traffic import Servers
from tests.shipping.checks import WATCH, succeeds

BUILT = TOOLS / "guest"
SUITES = {"5.10": "bullseye", "6.1": "bookworm"}


@contextmanager
def made_once(path):
    """Have one worker make the file `path`, while the others wait.

    The block gets the place to make it in, or None if it is there already.
    """
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = None if path.exists() else path.with_suffix(".draft")
        yield draft
        if draft:
            draft.rename(path)


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that the workers of this run share."""
    if os.geteuid() != 0:
        missing("root", "run scripts/test")
    tools = ("qemu-system-x86_64", "qemu-img", "mke2fs")
    if not (BUILT / "stamp").exists() or not all(shutil.which(tool, path=SYSTEM_PATH) for tool in tools):
        missing("the guest", "run scripts/build-guest")
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def second_disk(common, tmp_path_factory):
    """The path of a disk image for the guests, with the tests, the .deb and the newest plugins."""
    with made_once(common / "second-disk") as draft:
        if draft:
            files, packages = tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("packages")
            shutil.copytree(newest_plugins(), files / NEWEST_PLUGINS.name)
            shutil.copytree(ROOT / "tests", files / "tests")
            succeeds("/usr/bin/python3", "-m", "compileall", "-q", files / "tests")  # Or each boot would do it, slowly.
            succeeds(ROOT / "scripts/package", "--output", packages)
            next(packages.glob("*.deb")).rename(files / PACKAGE.name)
            sh("mke2fs", "-q", "-t", "ext4", "-d", files, draft, "512M")
            shutil.rmtree(files)
    return common / "second-disk"


@pytest.fixture(params=SUITES)
def kernel(request):
    """Run the test on each version of Linux. For one alone: `@pytest.mark.parametrize("kernel", ["6.1"])`."""
    return request.param


@contextmanager
def machine(kernel, disk, second_disk):
    """Give the block a Guest that is not started yet, and cut its power afterwards. qemu runs in a throwaway host."""
    guest = Guest(BUILT / SUITES[kernel], disk, second_disk)
    with throwaway_host():
        try:
            yield guest
        finally:
            guest.cut_power()


@pytest.fixture
def suspended(kernel, common, second_disk, turn):
    """The disk of a guest that has booted and installed the package, and turned `watch` off.

    Most tests look at what is lost or dead, which `watch` would mend under their eyes.
    """
    path = common / f"{SUITES[kernel]}.qcow2"
    with made_once(path) as draft:
        if draft:
            sh("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", BUILT / "disk", draft)
            with machine(kernel, draft, second_disk) as guest:
                guest.boot()
                assert guest.sh("uname -r").startswith(f"{kernel}.")
                guest.sh("dpkg", "--install", PACKAGE)
                guest.sh("systemctl", "disable", "--now", WATCH)
                guest.sh("sync")
                guest.suspend()
    return path


@pytest.fixture
def guest(kernel, suspended, second_disk, tmp_path):
    """A running Guest of the test's own, with the package installed and `watch` off."""
    disk = shutil.copyfile(suspended, tmp_path / "disk.qcow2")
    with machine(kernel, disk, second_disk) as guest:
        guest.resume()
        yield guest
    disk.unlink()


@pytest.fixture
def lab(guest):
    """A Lab in the guest, which takes the place of the usual one for the tests in this folder."""
    return guest.call(lab_on_a_vlan)


@pytest.fixture
def servers(guest):
    """Servers that run in the guest."""
    return guest.call(Servers)
