"""Installing the product as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".cache/wheels"
STOCK_PLUGINS = "/usr/lib/cni"


def offline_pip():
    """The environment in which pip uses the wheels that scripts/test fetched."""
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PIP_CONFIG_FILE": os.devnull}
    return {**os.environ, **(env if WHEELS.is_dir() else {})}


def run_installer(*args, source=ROOT, python=sys.executable, env=None):
    command = [source / "install.sh", *(["--python", python] if python else []), *args]
    return subprocess.run(command, env=env or offline_pip(), capture_output=True, text=True, cwd="/")


def install(folder):
    done = run_installer("--bin-dir", folder / "bin", "--lib-dir", folder / "lib")
    assert done.returncode == 0, done.stderr
    return folder / "bin/cni-order"
