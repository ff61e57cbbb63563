"""The files that keep udev, systemd-networkd and NetworkManager off the host links, as install.sh puts them in /etc.

LIB/neighbours has a copy of each as it was written. A file is ours for as long as it equals its copy.
"""

from __future__ import annotations

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from source import DEPLOY, INSTALLER

SHIPPED = DEPLOY / "neighbours"
RELOAD = INSTALLER / "reload.sh"
_ETC = Path("/etc")


def names(folder: Path = SHIPPED) -> list[Path]:
    """Each belongs at that path under /etc or /usr/lib."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _same(path: Path, other: Path) -> bool:
    return not path.is_symlink() and path.is_file() and other.is_file() and path.read_bytes() == other.read_bytes()


def install(lib: Path) -> list[Path]:
    """Returns the files that are the operator's, and so stay as they are."""
    copies, theirs, changed = lib / SHIPPED.name, [], False
    for name in names():
        path = _ETC / name
        if _same(path, SHIPPED / name):
            continue
        if (path.exists() or path.is_symlink()) and not _same(path, copies / name):
            theirs.append(path)
            continue
        for target in (path, copies / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(SHIPPED / name, target)
        changed = True
    if changed:
        subprocess.run(["/bin/sh", RELOAD])
    return theirs


def uninstall(lib: Path) -> None:
    """No daemon is told, since it might take over the links that are still up."""
    copies = lib / SHIPPED.name
    for name in (name for name in names(copies) if "cni-order" in name.name):
        if _same(_ETC / name, copies / name):
            (_ETC / name).unlink()
        (copies / name).unlink()
        for folder in name.parents:
            with suppress(OSError):  # It has other files.
                (copies / folder).rmdir()
