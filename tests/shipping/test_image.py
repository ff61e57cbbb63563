"""scripts/image. tests/runtimes/test_daemonset.py runs what it builds."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cni_order import __version__
from tests.lab.product import ROOT
from tests.lab.tools import missing
from tests.shipping.checks import succeeds

(NAME,) = re.findall(r"image: (\S+)", (ROOT / "kubernetes/daemonset.yaml").read_text())


def test_the_manifest_names_the_image_of_this_version():
    assert NAME.rpartition(":")[2] == __version__


@pytest.mark.parametrize(("arch", "machine"), [("amd64", "x86_64"), ("arm64", "aarch64")])
def test_the_image_holds_that_architectures_bundle_and_links_and_no_program(lab, tmp_path, arch, machine):
    if not shutil.which("umoci"):
        missing("umoci", "run scripts/fetch-runtimes")
    archive = succeeds(ROOT / "scripts/image", "--arch", arch, "--output", tmp_path)
    shutil.unpack_archive(archive, tmp_path / "layout")

    succeeds("umoci", "unpack", f"--image={tmp_path}/layout:{NAME}", tmp_path / "unpacked")

    root = tmp_path / "unpacked/rootfs"
    blobs = [json.loads(data) for path in tmp_path.glob("layout/blobs/*/*") if (data := path.read_bytes())[:1] == b"{"]
    assert [(blob["os"], blob["architecture"]) for blob in blobs if "rootfs" in blob] == [("linux", arch)]
    assert (root / "cni-order/BUNDLE").read_text() == f"{machine} glibc\n"
    assert all(path.readlink() == Path("host", path.name) for path in root.iterdir() if path.name != "cni-order")
    assert {(path.stat().st_uid, path.stat().st_mode & 0o022) for path in root.glob("cni-order/**/*")} == {(0, 0)}
    assert [path for path in root.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"] == []


def test_without_umoci_it_says_so_and_writes_nothing(tmp_path):
    for program in ("python3", "dirname", "readlink"):
        (tmp_path / program).symlink_to(f"/usr/bin/{program}")
    command = [ROOT / "scripts/image", "--output", tmp_path / "dist"]

    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (1, "scripts/image: [Errno 2] No such file or directory: 'umoci'\n")
    assert not (tmp_path / "dist").exists()
