"""The checkout or bundle that this folder is in, and the Python that runs it."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from pathlib import Path

INSTALLER = Path(__file__).resolve().parent
DEPLOY = INSTALLER.parent
SOURCE = DEPLOY.parent
LOCK = SOURCE / "requirements.lock"
BUNDLE = SOURCE / "BUNDLE"
VERSION: str = runpy.run_path(str(SOURCE / "cni_order/__init__.py"))["__version__"]


class InstallError(Exception):
    """A failure whose message is printed for the user, with no traceback."""


def run(*command: str | Path) -> None:
    """Run a program, and raise InstallError with its stderr if it fails."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise InstallError(f"{command[0]} failed\n{done.stderr}")


def _lasting_python() -> str:
    """The path of the running Python that is most likely to go on working, for the executable's #! line.

    It leads past any shim or virtual environment, but not past `python3`, which outlives the version that it links to.
    """
    if sys.prefix == sys.base_prefix:
        return sys.executable
    real = Path(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
    unversioned = real.with_name("python3")
    return str(unversioned if "." not in Path(sys.executable).name and unversioned.resolve() == real else real)


PYTHON = _lasting_python()
