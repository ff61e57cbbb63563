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
    """The relative paths of the files in a folder of drop-ins. Each belongs at that path under /etc or /usr/lib."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _is_plain_copy(path: Path, original: Path) -> bool:
    """Whether `path` is a file, not a link, with the same content as `original`."""
    return (
        not path.is_symlink() and path.is_file() and original.is_file() and path.read_bytes() == original.read_bytes()
    )


def install(lib: Path) -> list[Path]:
    """Write or update the drop-ins in /etc, and have the daemons reload if any has changed.

    Returns the files that are the operator's, and so stay as they are.
    """
    copies = lib / SHIPPED.name
    theirs = []
    changed = False
    for name in names():
        path = _ETC / name
        if _is_plain_copy(path, SHIPPED / name):
            continue
        if (path.exists() or path.is_symlink()) and not _is_plain_copy(path, copies / name):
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
    """Delete the drop-ins in /etc that the operator hasn't changed, and our copies of all of them.

    No daemon is told, since it might take over the links that are still up.
    """
    copies = lib / SHIPPED.name
    for name in names(copies):
        if "cni-order" not in name.name:
            continue
        if _is_plain_copy(_ETC / name, copies / name):
            (_ETC / name).unlink()
        (copies / name).unlink()
        for folder in name.parents:
            with suppress(OSError):  # It has other files.
                (copies / folder).rmdir()
