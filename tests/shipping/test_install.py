"""install.sh, the bundle and the wheel. Each is judged by running the main job."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from tests.lab.conflists import macvlan, scripted, wrapped
from tests.lab.host import SYSTEM_PATH, sh, wait_until
from tests.lab.namespaces import tmpfs
from tests.lab.product import ROOT, WHEELS, offline_pip, released_source, run_installer
from tests.lab.tools import missing, pythons
from tests.shipping.checks import (
    CONFLIST,
    NEIGHBOURS,
    WATCH,
    does_the_main_job,
    files_written,
    overlay,
    succeeds,
    tree,
    watch_state,
)


def next_version(source, number):
    (source / "cni_order/__init__.py").write_text(f'__version__ = "9.0.{number}"\n')


def test_it_writes_one_executable_a_compiled_environment_and_nothing_else(lab, tmp_path, source):
    (source / ".cache/wheels").unlink()  # So that it runs pip.
    trace, to = tmp_path / "trace", tmp_path / "to"
    tracing = ["strace", "-f", "--seccomp-bpf", "-qq", "-z", "-y", "-etrace=openat,mkdir,mkdirat", f"-o{trace}"]

    succeeds(
        *tracing, source / "install.sh", "--python", sys.executable, "--bin-dir", to / "bin", "--lib-dir", to / "lib"
    )

    writes = [line for line in trace.read_text().splitlines() if "O_CREAT" in line or "mkdir" in line]
    assert writes and [line for line in writes if str(to) not in line and "/dev/null" not in line] == []
    assert os.listdir(to / "bin") == ["cni-order"]
    assert len(list(to.rglob("*.pyc"))) == len(list(to.rglob("*.py"))) > 100
    locked = {
        line.split()[0].replace("-", "_").replace("==", "-")
        for line in (ROOT / "requirements.lock").read_text().splitlines()
        if "==" in line
    }
    assert {path.stem for path in to.rglob("*.dist-info")} == locked


def test_the_executable_starts_python_directly_and_ignores_its_surroundings(lab, tmp_path):
    for module in ("orjson.py", "cni_order.py", "sitecustomize.py", "os.py"):
        (tmp_path / module).write_text("raise SystemExit('hijacked')")
    hostile = {"PYTHONPATH": str(tmp_path), "PYTHONHOME": "/nowhere", "PYTHONINSPECT": "1", "PATH": None}

    lab.add(wrapped(macvlan()), lab.container(), prefix=["/usr/bin/env", "-C", tmp_path], **hostile).ok()

    interpreter = Path(lab.executable.read_text().split()[0][2:])
    assert interpreter.read_bytes()[:4] == b"\x7fELF"


@pytest.mark.parametrize("how", [shutil.copy, os.symlink])
def test_it_works_when_copied_or_linked_into_another_folder(lab, tmp_path, how):
    how(lab.executable, tmp_path / "cni-order")

    assert does_the_main_job(lab, tmp_path / "cni-order")


def test_running_it_twice_changes_nothing(install):
    assert install().returncode == 0
    before = tree(install.folder)

    assert "up to date" in install().stdout
    assert tree(install.folder) == before


def test_upgrades_fail_no_running_call_and_old_releases_do_not_pile_up(lab, install, source):
    install(source=source)
    lab.executable = install.executable
    # This ADD has yet to import what its rollback needs when its release is replaced, three times over.
    slow = wrapped(macvlan(), scripted(ADD={"wait_for": "/run/lab/go", "exit": 1, "stdout": {"code": 100}}))
    adding = lab.start([lab.executable], lab.environment("ADD", lab.container()), lab.netconf(slow))
    wait_until(lambda: lab.calls("ADD"))
    done, statuses = threading.Event(), []

    def keep_calling():
        while not done.wait(0.05):
            statuses.append(lab.invoke("STATUS", lab.netconf(wrapped(macvlan(), version="1.1.0"))).status)

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        for number in range(3):
            next_version(source, number)
            assert install(source=source).returncode == 0
    finally:
        done.set()
        caller.join()
    Path("/run/lab/go").touch()

    assert "undoing" not in lab.finish(adding).error(100)
    assert (set(statuses), lab.records()) == ({0}, [])
    assert lab.cli("--version").ok() == "cni-order v9.0.2\n"
    next_version(source, 3)
    install(source=source)
    assert len(os.listdir(install.folder / "lib/releases")) == 2


@pytest.mark.parametrize(
    ("file", "text"), [("cni_order/cidr.py", "import nowhere"), ("requirements.lock", "orjson==0.0.1")]
)
def test_a_failed_install_leaves_the_old_version_working(lab, install, source, file, text):
    install(source=source)
    before = set(tree(install.folder))
    (source / file).write_text(text)

    failed = install(source=source)

    assert (failed.returncode, set(tree(install.folder))) == (1, before)
    assert failed.stderr.startswith("install.sh: ")
    assert does_the_main_job(lab, install.executable)


@pytest.fixture
def system(lab):
    """Hides all that a system-wide install writes to. The lab's own /run hides the machine's daemons."""
    overlay("etc", "usr")
    for name in NEIGHBOURS:
        Path("/etc", name).unlink(missing_ok=True)
    for folder in ("/opt", "/usr/local/bin"):
        tmpfs(folder)


def in_etc():
    return {name: Path("/etc", name).read_text() for name in NEIGHBOURS if Path("/etc", name).exists()}


def test_the_default_folders_put_it_on_path_and_uninstall_warns_of_live_attachments(lab, system):
    assert run_installer(python=None).returncode == 0
    assert (in_etc(), len(NEIGHBOURS)) == (NEIGHBOURS, 4)
    lab.executable = Path("/opt/cni/bin/cni-order")
    lab.attached(wrapped(macvlan()))
    Path("/opt/cni/cni-order/neighbours/not-ours").touch()

    assert len(json.loads(succeeds("cni-order", "list", "--json", env={"PATH": "/usr/local/bin"}))) == 1
    assert "1 live attachment" in run_installer("--uninstall").stderr

    left = [str(path) for folder in ("/opt", "/usr/local/bin") for path in Path(folder).rglob("*") if not path.is_dir()]
    assert files_written() == []
    assert (left, len(lab.records())) == (["/opt/cni/cni-order/neighbours/not-ours"], 1)
    assert in_etc() == {}


def test_in_etc_it_upgrades_and_removes_only_what_it_wrote_and_nobody_has_changed(system, source):
    edited, masked, foreign, ours = NEIGHBOURS
    for name in (masked, foreign):
        Path("/etc", name).parent.mkdir(parents=True, exist_ok=True)
    Path("/etc", masked).symlink_to(os.devnull)
    Path("/etc", foreign).write_text(NEIGHBOURS[foreign])
    assert run_installer(source=source).returncode == 0
    Path("/etc", edited).write_text("# Mine.\n")
    theirs = {edited: "# Mine.\n", masked: "", foreign: NEIGHBOURS[foreign]}
    for name in NEIGHBOURS:
        (source / "deploy/neighbours" / name).write_text("# Newer.\n")

    upgrade = run_installer(source=source)

    assert (upgrade.returncode, in_etc()) == (0, theirs | {ours: "# Newer.\n"})
    assert {name for name in NEIGHBOURS if f"/etc/{name} " in upgrade.stderr} == set(theirs)
    assert (run_installer("--uninstall").returncode, in_etc()) == (0, theirs)


def test_it_enables_watch_also_on_an_upgrade_and_leaves_it_off_once_the_operator_has_turned_it_off(system, tmp_path):
    Path("/usr/lib/systemd/system-preset/99-default.preset").write_text("disable *\n")  # As on Fedora and RHEL.
    assert run_installer(source=released_source(tmp_path / "last", "0.3.0")).returncode == 0

    assert (run_installer().stderr, watch_state()) == ("", "enabled")

    for command, state in (("disable", "disabled"), ("mask", "masked")):
        sh("systemctl", command, WATCH)
        assert (run_installer().stderr, watch_state()) == ("", state)


def test_watch_stays_off_after_no_service_a_mask_or_a_preset_of_the_operators(system):
    assert (run_installer("--no-service").stderr, watch_state()) == ("", "")

    sh("systemctl", "mask", WATCH)
    assert (run_installer().stderr, watch_state()) == ("", "masked")
    assert (run_installer("--uninstall").returncode, watch_state()) == (0, "masked")

    sh("systemctl", "unmask", WATCH)
    Path("/etc/systemd/system-preset").mkdir(exist_ok=True)
    Path("/etc/systemd/system-preset/10-mine.preset").write_text(f"disable {WATCH}\n")
    assert (run_installer().stderr, watch_state()) == ("", "disabled")


def test_a_read_only_etc_is_a_warning(lab, system):
    sh("mount -o remount,bind,ro /etc")

    done = run_installer()

    assert (done.returncode, "warning" in done.stderr, "Read-only" in done.stderr) == (0, True, True)
    assert does_the_main_job(lab, Path("/opt/cni/bin/cni-order"))


def test_a_lib_folder_inside_the_plugin_folder_or_a_missing_python_is_refused(install):
    assert "must not be inside" in install("--lib-dir", install.folder / "bin/lib").stderr
    assert "/no/python is missing" in install(python="/no/python").stderr
    assert not install.folder.exists()


@pytest.fixture
def bundle(lab, tmp_path):
    archive = succeeds(ROOT / "scripts/bundle", "--python", sys.executable, "--output", tmp_path)
    with tarfile.open(archive) as tar:
        assert {(member.uid, member.mode & 0o022) for member in tar} == {(0, 0)}
    succeeds("tar", "-xf", archive, "-C", tmp_path)
    return next(tmp_path.glob("cni-order-*/install.sh")).parent


def test_one_bundle_installs_on_every_python_without_pip_or_a_network(lab, install, bundle):
    no_source = {"PATH": SYSTEM_PATH, "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}

    for python in (pythons()[0], pythons()[-1]):
        done = install(source=bundle, python=python, env=no_source)

        assert (done.returncode, done.stderr) == (0, "")
        assert does_the_main_job(lab, install.executable)
    assert len(list(install.folder.rglob("orjson.cpython-31[0-4]-*.so"))) == 5
    assert {name: (bundle / "deploy/neighbours" / name).read_text() for name in NEIGHBOURS} == NEIGHBOURS


def test_a_bundle_that_is_damaged_or_for_another_architecture_is_refused(install, bundle):
    next(bundle.glob("wheels/netaddr-*")).write_bytes(b"cut short")
    assert "unpack it again" in install(source=bundle).stderr
    (bundle / "BUNDLE").write_text((bundle / "BUNDLE").read_text().replace(platform.machine(), "s390x"))

    refusal = install(source=bundle).stderr

    assert "s390x" in refusal and platform.machine() in refusal
    assert not install.executable.exists()


def test_an_index_that_lacks_another_pythons_orjson_is_a_warning_and_a_later_run_adds_it(install, source, tmp_path):
    (source / ".cache/wheels").unlink()
    minor = 13 if sys.version_info.minor == 12 else 12
    shutil.copytree(WHEELS, tmp_path / "index", ignore=shutil.ignore_patterns(f"*-cp3{minor}-*"))
    lacking = {**offline_pip(), "PIP_FIND_LINKS": str(tmp_path / "index")}

    assert f"no orjson was found for Python 3.{minor};" in install(source=source, env=lacking).stderr
    assert install().stderr == ""
    assert len(list(install.folder.glob(f"lib/current-cpython-3/orjson/*-3{minor}-*.so"))) == 1


@pytest.mark.parametrize("form", ["wheel", "git URL"])
def test_pip_installs_it_outside_the_checkout(lab, tmp_path, source, form):
    succeeds(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = tmp_path / "venv/bin/pip"
    if form == "wheel":
        succeeds(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        succeeds(pip, "install", next(tmp_path.glob("*.whl")))
    else:
        for command in (
            "init",
            "add --all -- :!.cache",
            "-c user.name=test -c user.email=test@example.invalid commit -m test",
        ):
            succeeds("git", "-C", source, *command.split())
        succeeds(pip, "install", f"git+file://{source}")
    shutil.rmtree(source)

    assert does_the_main_job(lab, tmp_path / "venv/bin/cni-order")


def test_the_systemd_units_are_valid_and_their_commands_run(lab):
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze", "install systemd")
    tmpfs("/opt")
    Path("/opt/cni").mkdir()
    Path("/opt/cni/bin").symlink_to(lab.executable.parent)
    units = sorted((ROOT / "deploy/systemd").iterdir())
    lab.attached(CONFLIST).destroy()

    verdict = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    for line in units[0].read_text().splitlines():
        if line.startswith("Exec"):
            sh(line.partition("=")[2])

    assert (verdict.returncode, "cni-order" in verdict.stderr, lab.records()) == (0, False, [])
