"""A device that host-device took comes back under its own name. tests/guest has one that the kernel itself returns."""

import json
import threading

import pytest

from tests.lab.conflists import TUNING, macvlan, wrapped
from tests.lab.host import sh
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

CONFLIST = wrapped({"type": "host-device", "device": "spare0", "ipam": macvlan()["ipam"]}, TUNING)
RENAME = "link set eth0 down\nlink set eth0 name data\nlink set data up"


@pytest.fixture
def wire(lab):
    """The far end of spare0."""
    return lab.uplink("spare0", theirs=["192.168.50.254/24"])


def on_host(name):
    """Its MAC and MTU."""
    (link,) = json.loads(sh(f"ip -j link show {name}"))
    return link["address"], link["mtu"]


def serves_the_next_container(lab, servers, wire):
    container = lab.attached(CONFLIST)
    servers.listen(container.netns, 80)
    return reaches(wire.netns, container.addresses()[0], 80)


def die_as_with_a_physical_device(container, name):
    """The kernel deletes a veth with its netns. A physical device it moves to the host, with its alias."""
    sh(f"ip netns attach host {threading.get_native_id()}")
    container.sh(f"ip link set eth0 netns host name {name}")
    container.destroy(wait=False)


@pytest.mark.parametrize("release", ["packaged", "newest"])
@pytest.mark.parametrize("change", [RENAME, "link set eth0 alias uplink"], ids=["name", "alias"])
def test_del_returns_it_as_it_was_whatever_the_container_has_called_it(lab, servers, wire, change, release):
    if release == "newest":
        lab.plugins = newest_plugins()
    before = lab.state(), on_host("spare0")
    container = lab.attached(CONFLIST)
    container.sh("ip -batch -", stdin=change)

    lab.delete(CONFLIST, container).ok()

    assert (lab.state(), on_host("spare0")) == before
    assert serves_the_next_container(lab, servers, wire)


def test_del_returns_it_and_spares_another_interface_that_has_taken_its_name(lab, servers, wire):
    mac, _ = on_host("spare0")
    container = lab.attached(CONFLIST)
    container.sh("ip -batch -", stdin=f"{RENAME}\nlink add eth0 type bridge")

    lab.delete(CONFLIST, container).ok()

    assert (lab.records(), container.links(), on_host("spare0")[0]) == ([], ["eth0"], mac)
    assert serves_the_next_container(lab, servers, wire)


@pytest.mark.parametrize("mender", ["DEL", "cleanup", "the next ADD"])
def test_after_a_death_it_gets_its_own_name_again(lab, servers, wire, mender):
    container = lab.attached(CONFLIST)
    die_as_with_a_physical_device(container, "dev7")

    if mender == "DEL":
        lab.delete(CONFLIST, container).ok()
    elif mender == "cleanup":
        lab.cli("cleanup").ok()

    assert serves_the_next_container(lab, servers, wire)
    assert [item for item in lab.state() if container.id in item] == []


def test_one_that_the_host_has_put_to_use_under_the_other_name_keeps_that(lab, wire):
    container = lab.attached(CONFLIST)
    die_as_with_a_physical_device(container, "dev7")
    sh("ip link set dev7 up")

    lab.delete(CONFLIST, container).ok()

    assert "dev7" in sh("ip -br link show up")


@pytest.mark.alone
def test_a_renamed_tap_does_not_keep_its_released_address(lab):
    lab.plugins = newest_plugins()
    container = lab.attached(conflist := wrapped({"type": "tap", "ipam": macvlan()["ipam"]}))
    container.sh("ip -batch -", stdin=RENAME)

    lab.delete(conflist, container).ok()

    assert container.links() == []


def test_an_interface_that_has_got_an_unplugged_devices_index_stays(lab, wire):
    container = lab.attached(CONFLIST)
    index = json.loads(container.sh("ip -j link show eth0"))[0]["ifindex"]
    container.sh("ip link del eth0")
    container.sh(f"ip link add own index {index} type bridge")

    lab.delete(CONFLIST, container)

    assert container.links() == ["own"]


def test_a_device_that_another_attachment_has_been_lent_since_stays(lab, wire):
    container = lab.attached(CONFLIST)
    sh(f"ip netns attach host {threading.get_native_id()}")
    container.sh("ip link set eth0 netns host name spare0")
    lab.add(wrapped({"type": "host-device", "device": "spare0"}, name="other"), container, ifname="net1").ok()

    lab.delete(CONFLIST, container)

    assert "net1" in container.links()
