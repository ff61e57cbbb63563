"""How the DaemonSet's pod shares its arguments between install.sh and `watch`."""

import shutil
import subprocess
from pathlib import Path

import pytest

START = Path(__file__).parents[2] / "kubernetes/start.sh"
WATCH = ["/opt/cni/bin/cni-order", "watch"]


@pytest.mark.parametrize(
    ("arguments", "for_install", "command"),
    [
        ([], [], WATCH),
        (["--python", "/my python"], ["--python", "/my python"], WATCH),
        (["--", "--metrics", "/my folder/a.prom"], [], [*WATCH, "--metrics", "/my folder/a.prom"]),
        (["--bin-dir", "/b", "--", "--interval=9"], ["--bin-dir", "/b"], ["/b/cni-order", "watch", "--interval=9"]),
        (["--uninstall", "--", "--interval=9"], ["--uninstall"], ["sleep", "infinity"]),
    ],
)
def test_the_arguments_after_two_dashes_are_for_watch(tmp_path, arguments, for_install, command):
    for name in ("mount", "chroot", "nsenter"):  # PATH has only these, and they only note their arguments.
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@" >"$0.arguments"\n')
        (tmp_path / name).chmod(0o755)

    subprocess.run([shutil.which("sh"), START, *arguments], env={"PATH": str(tmp_path)}, check=True)

    assert (tmp_path / "chroot.arguments").read_text().splitlines()[3:] == for_install
    assert (tmp_path / "nsenter.arguments").read_text().splitlines()[4:] == command
