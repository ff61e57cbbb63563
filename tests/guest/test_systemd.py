"""The units and the package's hooks, under a real systemd."""

import sys
from pathlib import Path

import pytest

from tests.guest.machine import EXECUTABLE, PACKAGE, PATIENCE
from tests.guest.network import eventually, macvlan, wrapped
from tests.lab.conflists import PORTMAP, ports
from tests.lab.product import ROOT, copy_source, released_source
from tests.lab.site import V4
from tests.lab.traffic import reaches
from tests.shipping.checks import WATCH, succeeds

CONFLIST = wrapped(macvlan(), PORTMAP, hostLink={})
TIMER, MAINTENANCE = "cni-order-maintenance.timer", "cni-order-maintenance.service"
POLICY = "/usr/sbin/policy-rc.d"


def show(guest, unit, *properties):
    lines = guest.sh("systemctl", "show", unit).splitlines()
    values = dict(line.partition("=")[::2] for line in lines)
    return [values.get(name) for name in properties]


def set_timer(guest, after_boot):
    """Or whether it is due would depend on how fast the guest has run."""
    guest.write(f"/run/systemd/system/{TIMER}.d/due.conf", f"[Timer]\nOnBootSec=\nOnBootSec={after_boot}\n")


def files_left(guest):
    return guest.sh("find /etc/systemd /opt /usr/bin /usr/lib /usr/local -maxdepth 4 -name *cni-order*", check=False)


def flush_and_wait_for_repair(guest, lab):
    before = lab.rules()
    guest.sh("nft flush ruleset")
    eventually(lambda: lab.rules() == before)


@pytest.fixture
def later_package(tmp_path):
    source = copy_source(tmp_path / "source")
    (source / "cni_order/__init__.py").write_text('__version__ = "99.0.0"\n')
    succeeds(sys.executable, source / "deploy/installer/package.py", "--output", tmp_path)
    return next(tmp_path.glob("*.deb")).read_bytes()


@pytest.mark.parametrize("kernel", ["5.10"])
def test_the_timer_cleans_up_and_repairs_and_a_new_installation_repairs_a_flush_unasked(guest, lab, servers):
    guest.sh("sysctl -w net.ipv4.ip_forward=1")  # Or `repair` fails, since the LAN can't reach the host port.
    web = lab.attached(CONFLIST, runtime=ports(8080))
    servers.listen(web.netns, 80)
    well = lab.state()
    lab.attached(CONFLIST, runtime=ports(8081)).destroy()
    guest.sh("nft flush ruleset")
    set_timer(guest, "1s")

    guest.sh("systemctl", "enable", "--now", TIMER)

    eventually(lambda: show(guest, MAINTENANCE, "InactiveEnterTimestampMonotonic") != ["0"])
    assert (show(guest, MAINTENANCE, "Result"), lab.state()) == (["success"], well)
    assert "watch-off" not in lab.cli("doctor", "--json", "--timeout", str(PATIENCE)).stdout

    guest.sh("dpkg --purge cni-order")  # That forgets that watch was turned off.
    guest.sh("dpkg", "--install", PACKAGE)

    assert show(guest, TIMER, "ActiveState") == ["inactive"]
    for _ in range(2):  # The first may be found by the run that watch starts with.
        flush_and_wait_for_repair(guest, lab)
    assert guest.call(reaches, None, V4.host, 8080) == V4.fixed
    assert show(guest, WATCH, "ActiveState", "NRestarts") == ["active", "0"]
    assert "verb=ADD network=net" in guest.sh("journalctl --identifier cni-order")
    guest.sh("systemctl", "stop", WATCH)
    assert show(guest, WATCH, "ActiveState", "Result") == ["inactive", "success"]
    assert "watch-off" in lab.cli("doctor", "--json", "--timeout", str(PATIENCE)).stdout


@pytest.mark.parametrize("kernel", ["6.1"])
def test_the_package_obeys_the_operator_restarts_watch_on_upgrade_and_stops_all_on_removal(guest, lab, later_package):
    guest.sh("dpkg", "--install", PACKAGE)
    for unit in (WATCH, TIMER):
        assert show(guest, unit, "UnitFileState", "ActiveState") == ["disabled", "inactive"]
    web = lab.attached(CONFLIST, runtime=ports(8080))
    well = lab.state()
    set_timer(guest, "1d")
    guest.sh("systemctl", "enable", WATCH)
    guest.write(POLICY, "#!/bin/sh\nexit 101\n")
    guest.sh("chmod", "+x", POLICY)
    guest.sh("dpkg", "--install", PACKAGE)
    assert show(guest, WATCH, "UnitFileState", "ActiveState") == ["enabled", "inactive"]
    guest.sh("rm", POLICY)
    guest.sh("systemctl", "enable", "--now", WATCH, TIMER)
    first = show(guest, WATCH, "MainPID")

    guest.sh("dpkg", "--install", PACKAGE)
    assert show(guest, WATCH, "MainPID") == first

    guest.write("/tmp/later.deb", later_package)
    guest.sh("dpkg --install /tmp/later.deb")
    assert guest.sh(EXECUTABLE, "--version") == "cni-order v99.0.0\n"
    assert show(guest, WATCH, "MainPID") != first
    for unit in (WATCH, TIMER):
        assert show(guest, unit, "UnitFileState", "ActiveState", "NeedDaemonReload") == ["enabled", "active", "no"]
    flush_and_wait_for_repair(guest, lab)
    lab.check(CONFLIST, web).ok()

    guest.sh("dpkg --remove cni-order")
    for unit in (WATCH, TIMER):
        assert show(guest, unit, "LoadState", "ActiveState") == ["not-found", "inactive"]
    guest.sh("dpkg --purge cni-order")
    assert (files_left(guest), lab.state()) == ("", well)


@pytest.mark.parametrize("kernel", ["6.1"])
def test_an_upgrade_from_the_last_releases_package_starts_watch(guest, later_package, tmp_path):
    source = released_source(tmp_path / "last", "0.3.0")
    succeeds(sys.executable, source / "installer/package.py", "--output", source)
    guest.write("/tmp/last.deb", next(source.glob("*.deb")).read_bytes())
    guest.write("/tmp/later.deb", later_package)
    guest.sh("dpkg --purge cni-order")
    guest.sh("dpkg --install /tmp/last.deb")
    assert show(guest, WATCH, "UnitFileState", "ActiveState") == ["disabled", "inactive"]

    guest.sh("dpkg --install /tmp/later.deb")

    assert show(guest, WATCH, "UnitFileState", "ActiveState") == ["enabled", "active"]


@pytest.mark.parametrize("kernel", ["6.1"])
def test_install_sh_starts_watch_restarts_it_on_upgrade_and_stops_it_on_removal(guest, lab, tmp_path):
    bundle = succeeds(ROOT / "scripts/bundle", "--python", sys.executable, "--output", tmp_path)
    guest.write("/tmp/bundle.tar.gz", Path(bundle).read_bytes())
    guest.sh("tar -xf /tmp/bundle.tar.gz -C /tmp --strip-components=1 --no-overwrite-dir")
    guest.sh("dpkg --purge cni-order")

    guest.sh("/tmp/install.sh")

    lab.attached(CONFLIST, runtime=ports(8080))
    flush_and_wait_for_repair(guest, lab)
    assert show(guest, WATCH, "UnitFileState", "ActiveState") == ["enabled", "active"]
    first = show(guest, WATCH, "MainPID")
    guest.sh("chmod", "-x", EXECUTABLE)  # It is then replaced as in an upgrade, with no release to compile.
    guest.sh("/tmp/install.sh")
    eventually(lambda: show(guest, WATCH, "MainPID") not in (first, ["0"]))

    guest.sh("/tmp/install.sh --uninstall")
    assert (show(guest, WATCH, "LoadState", "ActiveState"), files_left(guest)) == (["not-found", "inactive"], "")
