"""Build one archive that installs with nothing but python3."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import release
import wheels
from source import SOURCE, VERSION, InstallError

_FILES = ("install.sh", "requirements.lock", "LICENSE", "README.md", "CHANGELOG.md", "SECURITY.md")
_FOLDERS = ("cni_order", "deploy", "kubernetes", "schema", "docs", "netconf-examples")


def main() -> int:
    """Build the bundle that the command line asks for, print its path, and return the exit status."""
    parser = argparse.ArgumentParser("scripts/bundle", description=__doc__, allow_abbrev=False)
    parser.add_argument("--arch", choices=wheels.MACHINES, help="the nodes' architecture (default: this machine's)")
    parser.add_argument("--output", metavar="DIR", type=Path, default=SOURCE / "dist", help="(default: dist)")
    parser.add_argument("--python", metavar="EXE", help="the Python to build it with; it serves the others too")
    args = parser.parse_args()
    target = wheels.Platform(wheels.MACHINES[args.arch]) if args.arch else wheels.HERE
    archive = args.output / f"cni-order-{VERSION}-{target.machine}-{target.libc}.tar.gz"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch, f"cni-order-{VERSION}")
            gather(root, target)
            args.output.mkdir(parents=True, exist_ok=True)
            with tarfile.open(archive, "w:gz") as tar:
                tar.add(root, root.name, filter=as_root)
    except (InstallError, OSError) as error:
        print(f"scripts/bundle: {error}", file=sys.stderr)
        return 1
    print(archive)
    return 0


def gather(root: Path, target: wheels.Platform) -> None:
    """Fill the folder `root` with all that a bundle for the target holds: the source, the manual and the wheels."""
    (root / "wheels").mkdir(parents=True)
    for wheel in wheels.gather(root.parent, target):
        shutil.copyfile(wheel, root / "wheels" / wheel.name)
    for name in _FILES + _FOLDERS:
        release.copy(name, root)
    os.chmod(root / "install.sh", 0o755)
    (root / "BUNDLE").write_text(f"{target}\n")


def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make an archive's member root's, and writable by nobody else.

    Whoever has the builder's user ID on a node must not be able to change what root is about to install.
    """
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


if __name__ == "__main__":
    sys.exit(main())
