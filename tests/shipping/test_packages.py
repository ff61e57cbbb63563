"""The .deb and the .rpm, installed by dpkg and rpm over throwaway layers of /usr, /opt and /etc."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cni_order import __version__
from cni_order.commands.cli.main import build_parser
from tests.lab.conflists import macvlan, scripted, wrapped
from tests.lab.host import SYSTEM_PATH, sh, wait_until
from tests.lab.namespaces import tmpfs
from tests.lab.product import ROOT, copy_source, released_source, run_installer
from tests.lab.tools import missing
from tests.shipping.checks import (
    LAYERS,
    NEIGHBOURS,
    WATCH,
    attach,
    does_the_main_job,
    files_written,
    leaves_nothing,
    named_conflists,
    overlay,
    succeeds,
    watch_state,
)

pytestmark = pytest.mark.xdist_group("packages")  # One worker builds them.
EXECUTABLE = Path("/opt/cni/bin/cni-order")
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Folders with this version's packages, with a later one's, and with the last release's."""
    for tool in ("rpmbuild", "lintian", "zsh", "man", "shellcheck"):
        if not shutil.which(tool):
            missing(tool, "run scripts/fetch-runtimes")
    now, later = tmp_path_factory.mktemp("now"), tmp_path_factory.mktemp("later")
    succeeds(ROOT / "scripts/package", "--arch", ARCH, "--output", now)
    source = copy_source(later / "source")
    (source / "cni_order/__init__.py").write_text('__version__ = "99.0.0"\n')
    succeeds(sys.executable, source / "deploy/installer/package.py", "--arch", ARCH, "--output", later)
    last = tmp_path_factory.mktemp("last")
    source = released_source(last / "source", "0.3.0")
    succeeds(sys.executable, source / "installer/package.py", "--arch", ARCH, "--output", last)
    return now, later, last


@pytest.fixture(scope="module")
def dependencies():
    """dpkg's entries for what the .deb depends on. The lab may hide the machine's database."""
    fields = ("Package", "Status", "Version", "Architecture", "Maintainer")
    entry = "".join(f"{field}: ${{{field}}}\n" for field in fields) + "Description: -\n\n"
    return succeeds("dpkg-query", "-Wf", entry, "python3", "nftables", f"libc6:{ARCH}") + "\n"


@pytest.fixture(params=["deb", "rpm"])
def manager(request, built, dependencies, lab):
    """The commands that install this version, upgrade to the later one, and remove it. Each may be repeated."""
    overlay("usr", "opt", "etc", *(() if os.path.islink("/lib") else ("lib",)))
    os.makedirs("/var/lib/systemd", exist_ok=True)
    tmpfs("/var/lib/systemd")  # Debian's helper keeps its state there.
    lab.executable, database = EXECUTABLE, LAYERS / "database"
    now, later, last = (next(folder.glob(f"cni-order*.{request.param}")) for folder in built)
    if request.param == "rpm":
        rpm = ["rpm", "--dbpath", database, "--nodeps"]  # Python is not in its database.
        install, remove, default_preset = [*rpm, "-U", "--replacepkgs"], [*rpm, "-e"], "disable *\n"
    else:
        for folder in ("info", "updates"):
            (database / folder).mkdir(parents=True)
        (database / "status").write_text(dependencies)
        dpkg = ["dpkg", f"--admindir={database}", "--log=/dev/null", "--path-include=*"]
        install, remove, default_preset = [*dpkg, "--install"], [*dpkg, "--purge"], "enable *\n"
    return SimpleNamespace(
        install=[*install, now],
        upgrade=[*install, later],
        install_last_release=[*install, last],
        remove=[*remove, "cni-order"],
        default_preset=default_preset,
    )


def test_it_installs_upgrades_and_goes_without_touching_containers_or_running_calls(lab, manager):
    install, upgrade, remove = manager.install, manager.upgrade, manager.remove
    succeeds(*install)
    succeeds(*install)  # The same version again.
    assert succeeds("cni-order", "--version", env={"PATH": SYSTEM_PATH}) == f"cni-order v{__version__}"
    written = files_written()
    in_etc = [path.name for path in written if path.is_relative_to(LAYERS / "upper/etc")]
    assert (in_etc, watch_state()) == ([WATCH], "enabled")
    assert {path.name for path in (ROOT / "deploy/systemd").iterdir()} < {path.name for path in written}
    assert {name: Path("/usr/lib", name).read_text() for name in NEIGHBOURS} == NEIGHBOURS
    for folder in ("prometheus", "deploy/prometheus"):
        assert Path("/usr/share/doc/cni-order", folder, "cni-order.rules.yml").is_file()
    assert sum(path.suffix == ".pyc" for path in written) == sum(path.suffix == ".py" for path in written)
    assert does_the_main_job(lab, EXECUTABLE)
    live = attach(lab)
    before = lab.state()
    # This ADD has yet to import what its rollback needs when its release is replaced.
    slow = wrapped(scripted(ADD={"wait_for": "/run/lab/go", "exit": 1, "stdout": {"code": 100}}), name="slow")
    adding = lab.start([EXECUTABLE], lab.environment("ADD", lab.container()), lab.netconf(slow))
    wait_until(lambda: lab.calls("ADD"))

    upgrading = lab.start(upgrade)
    wait_until(lambda: lab.cli("--version").ok() == "cni-order v99.0.0\n", seconds=60, pause=0.1)
    wait_until(lambda: "-> FLOCK" in Path("/proc/locks").read_text() or upgrading.poll() is not None, seconds=60)
    Path("/run/lab/go").touch()

    assert "undoing" not in lab.finish(adding).error(100)
    lab.finish(upgrading).ok()
    assert len(os.listdir("/usr/lib/cni-order/package")) == 2  # One release, and the link to it.
    assert lab.state() == before
    succeeds(*remove)
    assert (files_written(), lab.state()) == ([], before)
    succeeds(*install)
    assert leaves_nothing(lab, live)


def test_an_upgrade_from_the_last_release_enables_watch_and_later_ones_leave_it_off(manager):
    Path("/usr/lib/systemd/system-preset/99-default.preset").write_text(manager.default_preset)
    succeeds(*manager.install_last_release)
    assert watch_state() == "disabled"

    succeeds(*manager.upgrade)

    assert watch_state() == "enabled"
    sh("systemctl", "disable", WATCH)
    succeeds(*manager.upgrade)
    assert watch_state() == "disabled"


def test_it_names_a_conflist_that_needs_a_change_and_installs_all_the_same(lab, manager):
    conflist = Path("/opt/cni/config/net.conflist")
    conflist.parent.mkdir(parents=True, exist_ok=True)
    conflist.write_text(json.dumps(wrapped(macvlan(), hostLink={"alow": []})))

    told = lab.finish(lab.start(manager.install))

    assert (told.status, list(named_conflists(told.stderr))) == (0, [str(conflist)])


@pytest.mark.parametrize("state", ["masked", "disabled"])
def test_a_mask_or_a_preset_of_the_operators_keeps_watch_off(manager, state):
    if state == "masked":
        sh("systemctl", "mask", WATCH)
    else:
        Path("/etc/systemd/system-preset").mkdir(exist_ok=True)
        Path("/etc/systemd/system-preset/10-mine.preset").write_text(f"disable {WATCH}\n")

    succeeds(*manager.install)

    assert watch_state() == state


@pytest.mark.parametrize(("command", "state"), [("enable", "enabled"), ("disable", "disabled")])
def test_it_takes_over_from_install_sh_which_then_leaves_it_alone(lab, manager, command, state):
    assert run_installer().returncode == 0
    sh("systemctl", command, WATCH)
    live = lab.attached(wrapped(macvlan()))

    told = lab.finish(lab.start(manager.install))

    assert (told.status, "/opt/cni/cni-order is from install.sh" in told.stderr) == (0, True)
    assert "belongs to the cni-order package" in run_installer().stderr
    assert "stays" in run_installer("--uninstall").stdout
    assert (os.listdir("/opt/cni"), os.path.lexists("/usr/local/bin/cni-order")) == (["bin"], False)
    assert [name for name in NEIGHBOURS if Path("/etc", name).exists()] == []  # They would hide the package's.
    assert (list(Path("/usr/local/lib/systemd").rglob("*cni-order*")), watch_state()) == ([], state)
    lab.delete(wrapped(macvlan()), live).ok()
    assert lab.records() == []


def test_the_deb_passes_lintian_and_its_manual_and_completion_know_every_option(built, tmp_path):
    deb = next(built[0].glob("*.deb"))
    succeeds("lintian", "--fail-on", "error", deb)
    succeeds("dpkg-deb", "-R", deb, tmp_path / "root")
    share = tmp_path / "root/usr/share"
    (tmp_path / "page").write_bytes(gzip.decompress((share / "man/man8/cni-order.8.gz").read_bytes()))
    page = succeeds("man", "-l", tmp_path / "page", env={"PATH": SYSTEM_PATH, "MANWIDTH": "300"})
    bash, zsh = share / "bash-completion/completions/cni-order", share / "zsh/vendor-completions/_cni-order"
    (commands,) = (action.choices for action in build_parser()._actions if action.dest == "command")

    def completed(*words):
        call = '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); $(complete -p cni-order | grep -o "_shtab[a-z_]*")'
        script = call + '; echo "${COMPREPLY[@]}"'
        return set(succeeds("bash", "-c", script, bash, "cni-order", *words, cwd=tmp_path).split())

    assert (completed(""), completed("validate", "pa")) == (set(commands), {"page"})
    for name, command in commands.items():
        options = {option for option in command._option_string_actions if option.startswith("--")}
        assert completed(name, "--") == options
        assert f"cni-order {name}" in page
        assert [option for option in options - {"--help"} if option not in page or option not in zsh.read_text()] == []
    succeeds("zsh", "-n", zsh)
    assert json.loads((share / "cni-order/cni-order.schema.json").read_text())["$defs"]
    succeeds("shellcheck", "--exclude=SC2317", *(tmp_path / "root/DEBIAN").glob("p*"))


def test_packages_for_the_other_architecture_and_a_named_python_hold_just_those(built, tmp_path):
    arch, machine = ("arm64", "aarch64") if ARCH == "amd64" else ("amd64", "x86_64")
    build = [ROOT / "scripts/package", "--arch", arch, "--output", tmp_path, "--python"]

    deb, rpm = succeeds(*build, "/usr/bin/python3.12").split()

    query = ["rpm", "--dbpath", tmp_path / "database", "-qp", rpm]
    assert succeeds("dpkg-deb", "--show", "--showformat=${Architecture} ${Depends}", deb).startswith(
        f"{arch} python3.12,"
    )
    assert "nftables" in succeeds("dpkg-deb", "--field", deb, "Depends").split(", ")
    assert succeeds(*query, "--qf=%{ARCH}") == machine
    assert {"/usr/bin/python3.12", "nftables"} <= set(succeeds(*query, "--requires").split())
    for listing in (succeeds("dpkg-deb", "-c", deb), succeeds(*query, "--list")):
        compiled = [line for line in listing.splitlines() if line.endswith(".so")]
        assert len(compiled) == 5 and all(machine in line for line in compiled)
    assert subprocess.run([*build, "/bin/sh\nx"], capture_output=True).returncode == 2
