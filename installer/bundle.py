"""Build one archive that installs with nothing but a matching python3."""

from __future__ import annotations

import argparse
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import release
from release import SOURCE, InstallError

_FILES = ("install.sh", "requirements.lock", "LICENSE", "README.md")
_FOLDERS = ("installer", "systemd", "docs", "netconf-examples")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bundle", description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", metavar="EXE", help="the Python that the nodes have (default: python3)")
    parser.add_argument("--output", metavar="DIR", type=Path, default=SOURCE / "dist", help="(default: dist)")
    output = parser.parse_args().output
    version = runpy.run_path(str(SOURCE / "cni_order/__init__.py"))["__version__"]
    archive = output / f"cni-order-{version}-{release.target().lower().replace(' ', '-')}.tar.gz"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, f"cni-order-{version}")
            _gather(root)
            output.mkdir(parents=True, exist_ok=True)
            with tarfile.open(archive, "w:gz") as tar:
                tar.add(root, root.name, filter=_as_root)
    except (InstallError, OSError) as error:
        print(f"scripts/bundle: {error}", file=sys.stderr)
        return 1
    print(archive)
    return 0


def _gather(root: Path) -> None:
    root.mkdir()
    release.fetch_dependencies(root / "vendor")
    release.copy_package(root)
    for name in _FILES:
        shutil.copy(SOURCE / name, root)
    for name in _FOLDERS:
        shutil.copytree(SOURCE / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    (root / "BUNDLE").write_text(release.target() + "\n")


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whoever has the builder's user ID on a node must not be able to change what root is about to install."""
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


if __name__ == "__main__":
    sys.exit(main())
