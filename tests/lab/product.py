"""Installing the product as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".cache/wheels"
RELEASED = {"0.1.0": "de29c3d", "0.2.0": "1874ee2", "0.3.0": "cd57e56"}
STOCK_PLUGINS = "/usr/lib/cni"


def offline_pip():
    """The environment in which pip uses the wheels that scripts/test fetched."""
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}
    return {**os.environ, **(env if WHEELS.is_dir() else {})}


def run_installer(*args, source=ROOT, python=sys.executable, env=None):
    """Run the install.sh of `source` with these arguments, and return the finished process."""
    command = [source / "install.sh", *(["--python", python] if python else []), *args]
    return subprocess.run(command, env=env or offline_pip(), capture_output=True, text=True, cwd="/")


def install(folder, source=ROOT):
    """Install cni-order under `folder`, and return the path of its executable."""
    done = run_installer("--bin-dir", folder / "bin", "--lib-dir", folder / "lib", source=source)
    assert done.returncode == 0, done.stderr
    return folder / "bin/cni-order"


def install_released(folder, version):
    """Install an earlier release under `folder`, and return the path of its executable."""
    return install(folder, released_source(folder / "source", version))


def copy_source(folder):
    """Copy the checkout to `folder`, without its tests, so that a test can edit or commit it. Returns `folder`."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "tests"))
    (folder / ".cache").mkdir()
    (folder / ".cache/wheels").symlink_to(WHEELS)
    return folder


def released_source(folder, version="0.1.0"):
    """Unpack an earlier release's source from git's history into `folder`, and return that."""
    folder.mkdir()
    git = ["git", "-c", "safe.directory=*", "-C", ROOT, "archive", RELEASED[version]]
    subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(git), check=True)
    return folder
