"""A release: one folder with the package and its locked dependencies, for the running Python."""

from __future__ import annotations

import compileall
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode

SOURCE = Path(__file__).resolve().parent.parent
LOCK = SOURCE / "requirements.lock"
# Past any shim or virtual environment.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))


class InstallError(Exception):
    pass


def target() -> str:
    """What orjson's compiled code depends on, as in `CPython 3.11 x86_64 glibc`."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    libc = "musl" if "musl" in str(sysconfig.get_config_var("SOABI")) else "glibc"
    return f"{platform.python_implementation()} {version} {platform.machine()} {libc}"


def digest() -> str:
    """Equal digests make equal releases."""
    total = hashlib.sha256(target().encode())
    for path in (LOCK, *sorted((SOURCE / "cni_order").rglob("*.py"))):
        total.update(f"\0{path.relative_to(SOURCE)}\0".encode() + path.read_bytes())
    return total.hexdigest()[:16]


def copy_package(destination: Path) -> None:
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(SOURCE / "cni_order", destination / "cni_order", ignore=ignore, copy_function=shutil.copyfile)


def fetch_dependencies(destination: Path) -> None:
    """From the bundle if this is one, else with pip. Nothing is written outside the destination's parent."""
    if (SOURCE / "BUNDLE").exists():
        built_for = (SOURCE / "BUNDLE").read_text().strip()
        if built_for != target():
            raise InstallError(f"this bundle is for {built_for}, but {PYTHON} is {target()}; build one that matches")
        shutil.copytree(SOURCE / "vendor", destination, copy_function=shutil.copyfile)
        return
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        env |= {"TMPDIR": scratch, "PYTHONDONTWRITEBYTECODE": "1", "PIP_ROOT_USER_ACTION": "ignore"}
        options = ["--quiet", "--no-cache-dir", "--no-compile", "--no-deps", "--disable-pip-version-check"]
        locked = ["--require-hashes", "--only-binary", ":all:", "--requirement", str(LOCK)]
        command = [*_pip(Path(scratch), env), "install", *options, *locked, "--target", str(destination)]
        pip = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)
    if pip.returncode:
        raise InstallError(f"pip can't install the dependencies; without a network, use scripts/bundle\n{pip.stderr}")
    shutil.rmtree(destination / "bin", ignore_errors=True)


def _pip(scratch: Path, env: dict[str, str]) -> list[str]:
    def works(*command: str) -> bool:
        return subprocess.run(command, env=env, cwd=scratch, capture_output=True).returncode == 0

    if works(PYTHON, "-m", "pip", "--version"):
        return [PYTHON, "-m", "pip"]
    if works(PYTHON, "-m", "venv", str(scratch / "venv")):
        return [str(scratch / "venv/bin/python"), "-m", "pip"]
    if (other := shutil.which("pip3")) and works(other, "--python", PYTHON, "--version"):
        return [other, "--python", PYTHON]
    raise InstallError(f"{PYTHON} has neither pip nor venv; install python3-venv, or use scripts/bundle")


def build(destination: Path, final: Path) -> None:
    """Build in `destination` what will be renamed to `final`, and prove that it loads."""
    fetch_dependencies(destination)
    copy_package(destination)
    for folder, _, _ in os.walk(destination):
        os.chmod(folder, 0o755)
    # A release never changes, so its bytecode need not be compared with its source on every start.
    mode = PycInvalidationMode.UNCHECKED_HASH
    if not compileall.compile_dir(destination, ddir=str(final), quiet=1, optimize=0, invalidation_mode=mode):
        raise InstallError("the new release does not compile")
    probe = (
        "import importlib, pkgutil, sys; sys.path.append(sys.argv[1]); import cni_order\n"
        "for module in pkgutil.walk_packages(cni_order.__path__, 'cni_order.'): importlib.import_module(module.name)"
    )
    loaded = subprocess.run([PYTHON, "-ISBc", probe, str(destination)], capture_output=True, text=True)
    if loaded.returncode:
        raise InstallError(f"the new release does not load: {loaded.stderr.strip().splitlines()[-1]}")
