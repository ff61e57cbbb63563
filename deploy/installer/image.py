"""Build the DaemonSet's image, as an OCI archive: the bundle, and links to the node's own programs."""

from __future__ import annotations

import argparse
import sys
import tarfile
import tempfile
from pathlib import Path

import bundle
import wheels
from source import SOURCE, VERSION, InstallError, run

_NAME = f"localhost/cni-order:{VERSION}"
# The manifest mounts the node at /host. Through these its shell and libraries are where they expect to be.
_LINKS = ("bin", "lib", "lib64", "sbin", "usr")
_CONFIG = (
    *("--config.entrypoint=/bin/sh", "--config.entrypoint=/cni-order/kubernetes/start.sh"),
    "--config.env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
)


def main() -> int:
    """Build the image that the command line asks for, print its path, and return the exit status."""
    here = {machine: arch for arch, machine in wheels.MACHINES.items()}.get(wheels.HERE.machine)
    parser = argparse.ArgumentParser("scripts/image", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--arch",
        choices=wheels.MACHINES,
        default=here,
        required=not here,
        help="the nodes' architecture (default: this machine's)",
    )
    parser.add_argument("--output", metavar="DIR", type=Path, default=SOURCE / "dist", help="(default: dist)")
    args = parser.parse_args()
    archive = args.output / f"cni-order-image-{args.arch}.tar"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            layout = _build(Path(scratch), args.arch)
            args.output.mkdir(parents=True, exist_ok=True)
            _pack(layout, archive)
    except (InstallError, OSError) as error:
        print(f"scripts/image: {error}", file=sys.stderr)
        return 1
    print(archive)
    return 0


def _build(scratch: Path, arch: str) -> Path:
    """Build the image for an architecture with umoci, and return the folder of its OCI layout, inside `scratch`."""
    layout, root, layer = scratch / "layout", scratch / "root", scratch / "layer.tar"
    image = f"--image={layout}:{_NAME}"
    run("umoci", "init", f"--layout={layout}")
    run("umoci", "new", image)
    bundle.gather(scratch / "cni-order", wheels.Platform(wheels.MACHINES[arch]))
    root.mkdir()
    (scratch / "cni-order").rename(root / "cni-order")  # Without what pip left beside it.
    for name in _LINKS:
        (root / name).symlink_to(f"host/{name}")
    _pack(root, layer)
    run("umoci", "raw", "add-layer", image, layer)
    run("umoci", "config", image, "--os=linux", f"--architecture={arch}", *_CONFIG)
    run("umoci", "gc", f"--layout={layout}")
    return layout


def _pack(folder: Path, archive: Path) -> None:
    """Write a tar archive of what is in the folder, all owned by root."""
    with tarfile.open(archive, "w") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=bundle.as_root)


if __name__ == "__main__":
    sys.exit(main())
