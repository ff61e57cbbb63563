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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from source import BUNDLE, LOCK, PYTHON, SOURCE, InstallError

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
# By Debian's name, the architectures that can be built for from any other.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_CACHE = SOURCE / ".cache/wheels"


class Platform(NamedTuple):
    machine: str
    libc: str = "glibc"

    def __str__(self) -> str:
        return f"{self.machine} {self.libc}"

    @property
    def tag(self) -> str:
        return f"{'musllinux_1_2' if self.libc == 'musl' else 'manylinux2014'}_{self.machine}"


HERE = Platform(platform.machine(), "musl" if "musl" in str(sysconfig.get_config_var("MULTIARCH")) else "glibc")


def gather(scratch: Path, target: Platform | None = None) -> list[Path]:
    """From the bundle if this is one, else from what scripts/test fetched, else with pip. Writes only in `scratch`.

    For this machine, orjson may be missing for other Pythons than the running one. For a `target` it may not.
    """
    if BUNDLE.exists():
        if (built_for := BUNDLE.read_text().strip()) != str(HERE):
            raise InstallError(f"this bundle is for {built_for}, but this machine is {HERE}; build one that matches")
        if found := _whole_set(SOURCE / "wheels", HERE):
            return found
        raise InstallError("this bundle's wheels are not those of its requirements.lock; unpack it again")
    return _whole_set(_CACHE, target or HERE) or _download(scratch / "wheels", scratch, target)


def pythons_without_orjson(wheels: list[Path]) -> list[str]:
    return [version for version in PYTHONS if not any(f"-{_abi(version)}-" in wheel.name for wheel in wheels)]


def _abi(version: str) -> str:
    return "cp" + version.replace(".", "")


def _whole_set(folder: Path, target: Platform) -> list[Path]:
    lock = LOCK.read_text()
    suitable = (*folder.glob("*-none-any.whl"), *folder.glob(f"*{target.tag}*.whl"))
    found = [path for path in suitable if hashlib.sha256(path.read_bytes()).hexdigest() in lock]
    wanted = {name.replace("-", "_") for name in re.findall(r"^([\w-]+)==", lock, re.M)}
    whole = wanted == {path.name.partition("-")[0] for path in found} and not pythons_without_orjson(found)
    return sorted(found) if whole else []


def _download(folder: Path, scratch: Path, target: Platform | None) -> list[Path]:
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    env |= {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [*_pip(scratch, env), "download", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
    command += ["--no-deps", "--require-hashes", "--only-binary", ":all:", "--requirement", str(LOCK)]
    command += ["--dest", str(folder), *(["--platform", target.tag] if target else [])]

    def download(version: str, needed: bool = target is not None) -> None:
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


def _pip(scratch: Path, env: dict[str, str]) -> list[str]:
    def works(*command: str) -> bool:
        return subprocess.run(command, env=env, cwd=scratch, capture_output=True).returncode == 0

    if works(PYTHON, "-m", "pip", "--version"):
        return [PYTHON, "-m", "pip"]
    if works(PYTHON, "-m", "venv", str(scratch / "venv")):
        return [str(scratch / "venv/bin/python"), "-m", "pip"]
    if other := shutil.which("pip3"):
        return [other]
    raise InstallError(f"{PYTHON} has neither pip nor venv; install python3-venv, or use a bundle")


if __name__ == "__main__":  # scripts/prepare.sh fills the cache, for tests that have no network.
    import tempfile

    with tempfile.TemporaryDirectory() as temporary:
        for one in {HERE, *map(Platform, MACHINES.values())}:
            if not _whole_set(_CACHE, one):
                _download(_CACHE, Path(temporary), one)
