"""Install, upgrade or remove cni-order.

BIN/cni-order            a few lines that start the current release
LIB/current-TAG          a link to the current release for one Python version, replaced atomically
LIB/releases/DIGEST/     the package and its dependencies, never changed once in place
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import release
from release import PYTHON, InstallError

DEFAULT_BIN = Path("/opt/cni/bin")
ON_PATH = Path("/usr/local/bin/cni-order")


def main() -> int:
    parser = argparse.ArgumentParser(
        "install.sh", description="Install, upgrade or remove cni-order.", allow_abbrev=False
    )
    parser.add_argument("--bin-dir", metavar="DIR", type=Path, help=f"the plugin folder (default: {DEFAULT_BIN})")
    parser.add_argument(
        "--lib-dir", metavar="DIR", type=Path, help="its private files (default: cni-order, beside that)"
    )
    parser.add_argument("--python", metavar="EXE", help="the Python to run it with, 3.10 or later")
    parser.add_argument("--uninstall", action="store_true", help="remove it; records and rules stay")
    args = parser.parse_args()
    bin_dir = Path(os.path.abspath(args.bin_dir or DEFAULT_BIN))
    lib = Path(os.path.abspath(args.lib_dir or bin_dir.parent / "cni-order"))
    if lib.resolve().is_relative_to(bin_dir.resolve()):
        parser.error("--lib-dir must not be inside the plugin folder, where runtimes run whatever they find")
    os.umask(0o022)
    try:
        act = uninstall if args.uninstall else install
        act(bin_dir / "cni-order", lib, on_path=not args.bin_dir and not args.lib_dir)
    except (InstallError, OSError) as error:
        hint = "; run it as root" if isinstance(error, PermissionError) else ""
        print(f"install.sh: {error}{hint}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(fd)


def install(executable: Path, lib: Path, *, on_path: bool) -> None:
    if any(char.isspace() for char in PYTHON) or len(PYTHON) > 110:
        raise InstallError(f"{PYTHON} can't stand in a #! line; name another Python with --python")
    current = lib / f"current-{sys.implementation.cache_tag}{sys.abiflags}"
    final = lib / "releases" / release.digest()
    template = (release.SOURCE / "installer/launcher.txt").read_text()
    launcher = template.format(python=PYTHON, lib=str(lib), current=str(current)).encode()
    final.parent.mkdir(parents=True, exist_ok=True)
    with _locked(lib):
        previous = current.resolve()
        if not final.is_dir():
            _build(final)
        executable.parent.mkdir(parents=True, exist_ok=True)
        stale = not (os.access(executable, os.X_OK) and executable.read_bytes() == launcher)
        with _replacing(executable, launcher if stale else None):
            if previous != final.resolve():
                _point(current, final.relative_to(lib))
                _prune(lib, previous)
    if on_path and not os.path.lexists(ON_PATH):
        ON_PATH.symlink_to(executable)
    print(f"{executable} is {'installed' if stale or previous != final.resolve() else 'up to date'}, on {PYTHON}")


def _build(final: Path) -> None:
    staging = final.with_name(".staging")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        release.build(staging, final)
        subprocess.run(["sync", "-f", staging])
        staging.rename(final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _replacing(executable: Path, content: bytes | None) -> Iterator[None]:
    """Write first and rename last, so that a folder that can't be written fails before anything has changed."""
    draft = executable.with_name(".cni-order.new")
    try:
        if content:
            with draft.open("wb") as file:  # Not executable until the end: Nomad runs all that it finds here.
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        yield
        if content:
            draft.chmod(0o755)
            draft.replace(executable)
    finally:
        if content:
            draft.unlink(missing_ok=True)


def _point(link: Path, target: Path) -> None:
    draft = link.with_name(".current.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def _releases(lib: Path) -> list[Path]:
    return list(lib.glob("releases/" + "[0-9a-f]" * 16))


def _prune(lib: Path, previous: Path) -> None:
    """The previous release stays, for a call that has read the link and not yet taken its lock."""
    needed = {previous, *(link.resolve() for link in lib.glob("current-cpython-*"))}
    for old in _releases(lib):
        if old.resolve() not in needed:
            with suppress(BlockingIOError), _locked(old, fcntl.LOCK_NB):
                # Renamed first: half a release must never be taken for a whole one.
                shutil.rmtree(old.rename(old.with_name(".staging")))


def uninstall(executable: Path, lib: Path, *, on_path: bool) -> None:
    """Removes only what `install` makes, whatever else the folders hold."""
    if live := _live_attachments(executable):
        print(
            f"install.sh: warning: {live} live attachment(s) will get no DEL until cni-order is installed again",
            file=sys.stderr,
        )
    if on_path and ON_PATH.is_symlink() and ON_PATH.readlink() == executable:
        ON_PATH.unlink()
    for path in (executable, *lib.glob("current-cpython-*")):
        path.unlink(missing_ok=True)
    for old in (*_releases(lib), *lib.glob("releases/.staging")):
        shutil.rmtree(old)
    for folder in (lib / "releases", lib):
        with suppress(OSError):
            folder.rmdir()
    print(f"{executable} is removed")


def _live_attachments(executable: Path) -> int:
    with suppress(OSError, ValueError, TypeError):
        listed = subprocess.run([executable, "list", "--json"], env={}, capture_output=True)
        return sum(row["state"] == "live" for row in json.loads(listed.stdout))
    return 0


if __name__ == "__main__":
    sys.exit(main())
