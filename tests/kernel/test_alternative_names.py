"""A master may be named by one of its alternative names, which can be longer than an interface's own."""

import pytest

from tests.lab.conflists import macvlan, wrapped
from tests.lab.host import saved, sh, wait_until
from tests.lab.reloads import troubles, watching
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

LONG = "enp175s0f1np1v12"


@pytest.fixture(autouse=True)
def plugins_that_take_long_names(lab):
    lab.plugins = newest_plugins()


@pytest.fixture(params=["enp1s0", LONG, "pci-0000:01"])
def conflist(request, lab):
    sh(f"ip link property add dev lan0 altname {request.param}")
    return wrapped(macvlan(master=request.param))


def test_del_is_clean_when_the_netns_is_gone(lab, conflist):
    before = lab.state()
    container = lab.attached(conflist)
    container.destroy()

    lab.delete(conflist, container).ok()

    assert lab.state() == before


def test_validate_try_and_doctor_find_the_master(lab, conflist):
    file = saved(conflist)
    assert troubles(lab.cli("validate", "--json", file)) == set()
    assert "nothing is left" in lab.cli("try", file).ok()
    lab.attached(conflist)

    sh("ip link set lan0 down")
    assert f"{conflist['plugins'][0]['delegates'][0]['master']} is down" in lab.cli("doctor").stdout

    sh("ip link del lan0")
    assert troubles(lab.cli("validate", "--json", file)) == {"master-missing"}


def test_watch_makes_the_interface_again_once_a_new_master_has_the_name(lab, servers):
    sh(f"ip link property add dev lan0 altname {LONG}")
    container = lab.attached(conflist := wrapped(macvlan(master=LONG)))
    servers.listen(container.netns, 80)

    with watching(lab, "--interval", "3600") as watch:
        sh("ip link del lan0")
        wait_until(lambda: f"its master {LONG} is missing" in watch.printed)
        lan = lab.uplink("lan1", theirs=["192.168.50.254/24"])
        sh(f"ip link property add dev lan1 altname {LONG}")
        wait_until(lambda: "its interface eth0" in watch.printed)

    assert reaches(lan.netns, "192.168.50.100", 80)
    lab.check(conflist, container).ok()
