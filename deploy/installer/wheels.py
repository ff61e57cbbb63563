"""The locked dependencies, as wheels: orjson for each supported CPython, and the others, which suit any."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from source import BUNDLE, LOCK, PYTHON, SOURCE, InstallError

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
# By Debian's name, the architectures that can be built for from any other.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_CACHE = SOURCE / ".cache/wheels"


class Platform(NamedTuple):
    """What compiled wheels must be built for: a processor and a C library."""

    machine: str
    libc: str = "glibc"

    def __str__(self) -> str:
        return f"{self.machine} {self.libc}"

    @property
    def tag(self) -> str:
        """The platform tag that pip and the wheels' file names use for it."""
        return f"{'musllinux_1_2' if self.libc == 'musl' else 'manylinux2014'}_{self.machine}"


HERE = Platform(platform.machine(), "musl" if "musl" in str(sysconfig.get_config_var("MULTIARCH")) else "glibc")


def gather(scratch: Path, target: Platform | None = None) -> list[Path]:
    """Return the paths of all the wheels that a release for `target`, or for this machine, is made of.

    They come from the bundle if this is one, else from what scripts/test fetched, else from pip. It writes only in
    `scratch`. For this machine, orjson may be missing for other Pythons than the running one. For a `target` it may
    not.
    """
    if BUNDLE.exists():
        if (built_for := BUNDLE.read_text().strip()) != str(HERE):
            raise InstallError(f"this bundle is for {built_for}, but this machine is {HERE}; build one that matches")
        if bundled := _whole_set(SOURCE / "wheels", HERE):
            return bundled
        raise InstallError("this bundle's wheels are not those of its requirements.lock; unpack it again")
    return _whole_set(_CACHE, target or HERE) or _download(scratch / "wheels", scratch, target)


def pythons_without_orjson(wheels: list[Path]) -> list[str]:
    """The supported Python versions for which none of these wheels is a build of orjson."""
    return [version for version in PYTHONS if not any(f"-{_abi(version)}-" in wheel.name for wheel in wheels)]


def _abi(version: str) -> str:
    """The ABI tag of a CPython version: cp311 for "3.11"."""
    return "cp" + version.replace(".", "")


def _whole_set(folder: Path, target: Platform) -> list[Path]:
    """The wheels in a folder that suit the target and match the lock file, or none at all if any is missing."""
    lock = LOCK.read_text()
    suitable = (*folder.glob("*-none-any.whl"), *folder.glob(f"*{target.tag}*.whl"))
    locked = [path for path in suitable if hashlib.sha256(path.read_bytes()).hexdigest() in lock]
    wanted = {name.replace("-", "_") for name in re.findall(r"^([\w-]+)==", lock, re.M)}
    whole = wanted == {path.name.partition("-")[0] for path in locked} and not pythons_without_orjson(locked)
    return sorted(locked) if whole else []


def _download(folder: Path, scratch: Path, target: Platform | None) -> list[Path]:
    """Have pip download the locked wheels for every supported Python into `folder`, and return their paths."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    env |= {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [*_pip_command(scratch, env), "download", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
    command += ["--no-deps", "--require-hashes", "--only-binary", ":all:", "--requirement", str(LOCK)]
    command += ["--dest", str(folder), *(["--platform", target.tag] if target else [])]

    def download(version: str, needed: bool = target is not None) -> None:
        """Download the wheels for one Python version. A failure is an error only if they are `needed`."""
        options = ["--python-version", version, "--implementation", "cp", "--abi", _abi(version)]
        pip = subprocess.run([*command, *options], env=env, cwd=scratch, capture_output=True, text=True)
        if pip.returncode and needed:
            raise InstallError(f"pip can't fetch the dependencies; without a network, use a bundle\n{pip.stderr}")

    # The first run brings what all share, and shows whether there is a network.
    first, *others = sorted(PYTHONS, key=lambda version: version != "{}.{}".format(*sys.version_info))
    download(first, needed=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(download, others))
    return sorted(folder.glob("*.whl"))


def _pip_command(scratch: Path, env: dict[str, str]) -> list[str]:
    """The command that runs a working pip. If this Python has none, a virtual environment is made in `scratch`."""

    def works(*command: str) -> bool:
        return subprocess.run(command, env=env, cwd=scratch, capture_output=True).returncode == 0

    if works(PYTHON, "-m", "pip", "--version"):
        return [PYTHON, "-m", "pip"]
    if works(PYTHON, "-m", "venv", str(scratch / "venv")):
        return [str(scratch / "venv/bin/python"), "-m", "pip"]
    if system_pip := shutil.which("pip3"):
        return [system_pip]
    raise InstallError(f"{PYTHON} has neither pip nor venv; install python3-venv, or use a bundle")


if __name__ == "__main__":  # scripts/prepare.sh fills the cache, for tests that have no network.
    with tempfile.TemporaryDirectory() as temporary:
        for wanted_platform in {HERE, *map(Platform, MACHINES.values())}:
            if not _whole_set(_CACHE, wanted_platform):
                _download(_CACHE, Path(temporary), wanted_platform)
