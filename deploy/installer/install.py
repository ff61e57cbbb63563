"""Install, upgrade or remove cni-order.

BIN/cni-order          a few lines that start the current release
LIB/current-cpython-3  a link to the current release, replaced atomically; copies of the executable rely on its name
LIB/releases/DIGEST/   the package and its dependencies; once in place, it only gains bytecode
LIB/neighbours/        copies of what a system-wide install wrote to /etc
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

import dropins
import release
import units
import wheels
from source import PYTHON, InstallError

DEFAULT_BIN = Path("/opt/cni/bin")
ON_PATH = Path("/usr/local/bin/cni-order")


def main() -> int:
    """Install or uninstall as the command line says, and return the exit status."""
    parser = argparse.ArgumentParser(
        "install.sh", description="Install, upgrade or remove cni-order.", allow_abbrev=False
    )
    parser.add_argument("--bin-dir", metavar="DIR", type=Path, help=f"the plugin folder (default: {DEFAULT_BIN})")
    parser.add_argument(
        "--lib-dir", metavar="DIR", type=Path, help="its private files (default: cni-order, beside that)"
    )
    parser.add_argument("--python", metavar="EXE", help="the Python to run it with, 3.10 or later")
    parser.add_argument("--no-service", action="store_true", help="don't install or enable the systemd units")
    parser.add_argument("--uninstall", action="store_true", help="remove it; records and rules stay")
    args = parser.parse_args()
    bin_dir = Path(os.path.abspath(args.bin_dir or DEFAULT_BIN))
    lib = Path(os.path.abspath(args.lib_dir or bin_dir.parent / "cni-order"))
    if lib.resolve().is_relative_to(bin_dir.resolve()):
        parser.error("--lib-dir must not be inside the plugin folder, where runtimes run whatever they find")
    os.umask(0o022)
    executable = bin_dir / "cni-order"
    system_wide = not args.bin_dir and not args.lib_dir
    try:
        if args.uninstall:
            uninstall(executable, lib, system_wide=system_wide)
        else:
            install(executable, lib, system_wide=system_wide, with_service=system_wide and not args.no_service)
    except (InstallError, OSError) as error:
        hint = "; run it as root" if isinstance(error, PermissionError) else ""
        print(f"install.sh: {error}{hint}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    """Hold an exclusive flock on a folder during the block. With LOCK_NB in `flags`, raise instead of waiting."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(fd)


def install(executable: Path, lib: Path, *, system_wide: bool, with_service: bool) -> None:
    """Install this source's release in `lib` and switch the executable to it, atomically.

    A system-wide install also links it onto the PATH and writes the other daemons' drop-ins. `with_service` adds the
    systemd units. Last, it names the conflists that need a change.
    """
    if _is_packaged(executable):
        raise InstallError(f"{executable} belongs to the cni-order package; upgrade that, or remove it first")
    current = lib / "current-cpython-3"
    launcher = release.launcher(PYTHON, current, "its install.sh")
    (lib / "releases").mkdir(parents=True, exist_ok=True)
    with _locked(lib):
        final = _provide_release(lib / "releases")
        previous = current.resolve()
        outdated = previous != final.resolve()
        executable.parent.mkdir(parents=True, exist_ok=True)
        stale = not (os.access(executable, os.X_OK) and executable.read_bytes() == launcher)
        with _replacing(executable, launcher if stale else None):
            if outdated:
                _replace_link(current, final.relative_to(lib))
                _prune_releases(lib, {final.resolve(), previous})
    if system_wide and not os.path.lexists(ON_PATH):
        ON_PATH.symlink_to(executable)
    if system_wide:
        _configure_neighbours(lib)
    # The plugin works without watch, so trouble with systemd doesn't fail the install.
    try:
        was_watching = _is_in_default_folder(executable) and units.is_watching()
        if with_service:
            units.install()
        if was_watching and (stale or outdated):
            units.restart_watch()
    except (InstallError, OSError) as error:
        _warn(f"check {units.WATCH}, which could not be set up: {str(error).strip()}")
    print(f"{executable} is {'installed' if stale or outdated else 'up to date'}, on {PYTHON}", flush=True)
    if not release.name_affected_conflists(final, executable):
        _warn(release.CONFLISTS_UNCHECKED)


def _configure_neighbours(lib: Path) -> None:
    """Install the drop-ins for udev, systemd-networkd and NetworkManager, and warn of any trouble.

    The plugin works without these files on most nodes, so nothing here fails the install.
    """
    try:
        for path in dropins.install(lib):
            _warn(f"{path} is yours, and stays; compare it with the one in {dropins.SHIPPED}")
    except OSError as error:
        _warn(f"the files in {dropins.SHIPPED} are not all in /etc: {error}")


def _is_in_default_folder(executable: Path) -> bool:
    return executable.parent.resolve() == DEFAULT_BIN.resolve()


def _is_packaged(executable: Path) -> bool:
    """Whether the .deb or the .rpm installed this executable.

    A copy of the package's executable in another folder is not the package's.
    """
    in_place = _is_in_default_folder(executable) and executable.is_file()
    return in_place and release.BY_PACKAGE.encode() in executable.read_bytes()


def _provide_release(releases: Path) -> Path:
    """Return the folder of this source's release, which is built if it isn't there and compiled for this Python."""
    final, staging = releases / release.digest(wheels.HERE), releases / ".staging"
    lacking: list[str] = []
    shutil.rmtree(staging, ignore_errors=True)
    try:
        if not final.is_dir():
            staging.mkdir()
            wheel_files = wheels.gather(staging)
            lacking = wheels.pythons_without_orjson(wheel_files)
            final = releases / release.digest(wheels.HERE, lacking)
        if final.is_dir():
            has_orjson = release.prepare(final)
        else:
            release.assemble(staging / "release", wheel_files)
            has_orjson = release.prepare(staging / "release")
            (staging / "release").rename(final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if not has_orjson:
        lacking.append("{}.{}".format(*sys.version_info))
    if lacking:
        _warn(f"no orjson was found for Python {', '.join(lacking)}; there the standard library will do its work")
    return final


def _warn(text: str) -> None:
    print(f"install.sh: warning: {text}", file=sys.stderr)


@contextmanager
def _replacing(executable: Path, content: bytes | None) -> Iterator[None]:
    """Replace the executable with `content` once the block has succeeded. With None, leave it alone.

    The draft is written before the block, so that a folder that can't be written fails before anything has changed.
    """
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


def _replace_link(link: Path, target: Path) -> None:
    """Make the symbolic link lead to `target`, atomically."""
    draft = link.with_name(".current.new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def _releases(lib: Path) -> list[Path]:
    """The folders of all the releases that are installed in `lib`."""
    return list(lib.glob("releases/" + "[0-9a-f]" * 16))


def _prune_releases(lib: Path, needed: set[Path]) -> None:
    """Delete each release that is neither `needed` nor locked by a running call.

    The caller counts the previous release as needed, for a call that has read the link and not yet taken its lock.
    """
    for old in _releases(lib):
        if old.resolve() not in needed:
            with suppress(BlockingIOError), _locked(old, fcntl.LOCK_NB):
                # Renamed first: half a release must never be taken for a whole one.
                shutil.rmtree(old.rename(old.with_name(".staging")))


def uninstall(executable: Path, lib: Path, *, system_wide: bool) -> None:
    """Remove what `install` makes, and nothing else that the folders hold. A package's executable stays."""
    packaged = _is_packaged(executable)
    if not packaged and (live := _live_attachments(executable)):
        _warn(f"{live} live attachment(s) will get no DEL until cni-order is installed again")
    if system_wide and ON_PATH.is_symlink() and ON_PATH.readlink() == executable:
        ON_PATH.unlink()
    if system_wide:
        units.uninstall(packaged=packaged)
    dropins.uninstall(lib)
    if not packaged:
        executable.unlink(missing_ok=True)
    for link in list(lib.glob("current-cpython-*")):
        link.unlink(missing_ok=True)
    for old in (*_releases(lib), *lib.glob("releases/.staging")):
        shutil.rmtree(old)
    for folder in (lib / "releases", lib):
        with suppress(OSError):
            folder.rmdir()
    print(f"{executable} stays: it belongs to the cni-order package" if packaged else f"{executable} is removed")


def _live_attachments(executable: Path) -> int:
    """How many live attachments the installed executable lists. 0 if it can't tell."""
    with suppress(OSError, ValueError, TypeError):
        listed = subprocess.run([executable, "list", "--json"], env={}, capture_output=True)
        return sum(row["state"] == "live" for row in json.loads(listed.stdout))
    return 0


if __name__ == "__main__":
    sys.exit(main())
