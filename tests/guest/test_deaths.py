"""Containers that get no DEL: the machine restarts, or the kernel can't tell their netns from the next one."""

import os
from pathlib import Path

import pytest

from tests.guest.network import cli, eventually, lab_on_a_vlan, macvlan, states, wrapped
from tests.lab.conflists import PORTMAP, ports
from tests.lab.traffic import Servers, reaches

CONFLIST = wrapped(macvlan(), PORTMAP, hostLink={})
LEASES = Path("/var/lib/cni/networks/net")


def files(lab):
    return [item for item in lab.state() if item.startswith("file ")]


def answers_the_host(guest, container):
    servers = guest.call(Servers)
    servers.listen(container.netns, 80)
    seen = guest.call(reaches, None, container.addresses()[0], 80)
    servers.close()
    return seen is not None


@pytest.mark.parametrize("kernel", ["5.10"])
def test_after_a_reboot_or_a_power_cut_the_records_are_dead_and_an_id_can_come_back(guest, lab):
    for name, port in (("back", 8080), ("gone", 8081)):
        lab.attached(CONFLIST, name, runtime=ports(port))

    guest.reboot()

    lab = guest.call(lab_on_a_vlan)
    assert states(lab) == {"back": "dead", "gone": "dead"}
    back = lab.attached(CONFLIST, "back", runtime=ports(8080))
    assert states(lab) == {"back": "live", "gone": "dead"}
    guest.sh("sync", LEASES / back.addresses()[0])  # Only the lease: the record must last unaided.

    guest.cut_power()
    guest.boot()

    lab = guest.call(lab_on_a_vlan)
    assert states(lab) == {"back": "dead", "gone": "dead"}
    back = lab.attached(CONFLIST, "back", runtime=ports(8080))
    cli(lab, "cleanup")
    assert [Path(item.split()[1]).name for item in files(lab) if str(LEASES) in item] == back.addresses()
    lab.check(CONFLIST, back).ok()
    assert answers_the_host(guest, back)
    back.destroy()
    cli(lab, "cleanup")
    assert files(lab) == []
    assert [item for item in lab.state() if "CNI-DN-" in item or item.startswith(("link cnio-", "route "))] == []


@pytest.mark.parametrize("kernel", ["6.1"])
def test_cleanup_frees_a_lease_that_a_power_cut_left_empty(guest, lab):
    address = "192.168.50.100"
    pool = {"type": "host-local", "subnet": "192.168.50.0/24", "rangeStart": address, "rangeEnd": address}
    conflist = wrapped(macvlan(ipam=pool))
    lab.attached(conflist, "old")
    guest.cut_power()
    guest.boot()
    if guest.call(os.path.getsize, LEASES / address):  # host-local doesn't sync, but the kernel got there in time.
        guest.call(os.truncate, LEASES / address, 0)
    lab = guest.call(lab_on_a_vlan)
    assert states(lab) == {"old": "dead"}

    cli(lab, "cleanup")

    assert lab.attached(conflist, "new").addresses() == [address]


@pytest.mark.parametrize("kernel", ["5.10"])
def test_without_netns_cookies_a_dead_container_is_not_taken_for_the_heir_of_its_inode(guest, lab):
    old = lab.attached(CONFLIST, "old", runtime=ports(8080))
    inode = guest.call(os.stat, old.netns).st_ino
    old.destroy()

    def heir():
        """The kernel gives out the lowest free number, and frees one in its own time."""
        container = lab.container("new")
        return container if guest.call(os.stat, container.netns).st_ino == inode else container.destroy()

    new = eventually(heir)
    lab.add(CONFLIST, new, runtime=ports(8081)).ok()

    assert states(lab) == {"old": "dead", "new": "live"}
    cli(lab, "cleanup")
    assert states(lab) == {"new": "live"}
    assert [item for item in lab.state() if "192.168.50.100" in item or "8080" in item] == []
    lab.check(CONFLIST, new).ok()
    assert answers_the_host(guest, new)
