"""A release: one folder with the package and its locked dependencies, which serves every supported Python."""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import zipfile
from collections.abc import Iterable
from pathlib import Path

from source import INSTALLER, LOCK, PYTHON, SOURCE, InstallError
from wheels import Platform

BY_PACKAGE = "its system package"
SECONDS_FOR_CONFLISTS = 30
CONFLISTS_UNCHECKED = "the conflists could not be checked for this release; run cni-order validate on them"
_AFFECTED = INSTALLER / "affected.py"
_UNUSED = ("netaddr/eui/oui.", "netaddr/eui/iab.")  # The names of hardware vendors: half of all the bytes.
_PROBE = """
import importlib, pkgutil, sys; sys.path.append(sys.argv[1]); import cni_order
for module in pkgutil.walk_packages(cni_order.__path__, 'cni_order.'): importlib.import_module(module.name)
from cni_order.spec.document import on_fallback; print(on_fallback())
"""


def digest(target: Platform, without_orjson: Iterable[str] = ()) -> str:
    """The name of the release that this source gives for a platform: a hash of all that goes into it.

    `without_orjson` are the Python versions that it has no orjson for.
    """
    total = hashlib.sha256(" ".join((*target, *without_orjson)).encode())
    modules = sorted((SOURCE / "cni_order").rglob("*.py"))
    for path in (LOCK, _AFFECTED, INSTALLER / "release.py", *modules):
        total.update(f"\0{path.relative_to(SOURCE)}\0".encode() + path.read_bytes())
    return total.hexdigest()[:16]


def launcher(python: str, current: Path, origin: str) -> bytes:
    """The content of the executable, which starts the release that the link `current` leads to.

    `origin` says in its comment what installed it.
    """
    if any(char.isspace() for char in python) or len(python) > 110:
        raise InstallError(f"{python} can't stand in a #! line; name another Python with --python")
    template = (INSTALLER / "launcher.txt").read_text()
    return template.format(python=python, origin=origin, lib=str(current.parent), current=str(current)).encode()


def copy(name: str, destination: Path) -> None:
    """Copy a file or folder of the source into `destination`, without bytecode. The umask gives the modes."""
    for path in (SOURCE / name, *(SOURCE / name).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            target = destination / path.relative_to((SOURCE / name).parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def assemble(destination: Path, wheels: Iterable[Path]) -> None:
    """Make a release in `destination`, from the package and these wheels.

    orjson's wheels differ only in one compiled file, whose name says which Python it is for.
    """
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(destination, (name for name in archive.namelist() if not name.startswith(_UNUSED)))
    copy("cni_order", destination)
    shutil.copyfile(_AFFECTED, destination / "cni_order_affected.py")
    (destination / "cni_order_compiled.py").write_text('"""See cni_order/bytecode.py."""\n')


def prepare(folder: Path) -> bool:
    """Compile a release for the running Python, and prove that it loads. Returns whether it does so with orjson."""
    for failure, arguments in (
        ("can't be compiled", [str(folder / "cni_order/bytecode.py")]),
        ("does not load", ["-c", _PROBE, str(folder)]),
    ):
        done = subprocess.run([PYTHON, "-ISB", *arguments], capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise InstallError(f"the new release {failure}: {cause}")
    return done.stdout.strip() == "False"


def name_affected_conflists(folder: Path, executable: Path) -> bool:
    """Print which of the node's conflists need a change for the release in `folder`. False if it couldn't tell."""
    script = [PYTHON, "-ISB", str(folder / "cni_order_affected.py"), str(executable)]
    try:  # Unlike subprocess's own limit, `timeout` also ends what the script has started.
        return subprocess.run(["timeout", "-s", "KILL", str(SECONDS_FOR_CONFLISTS), *script]).returncode == 0
    except OSError:
        return False
