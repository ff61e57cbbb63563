"""The host's devices under other names. A physical one returns to the first netns, so only a guest may have one."""

import pytest

from tests.guest.machine import NEWEST_PLUGINS
from tests.guest.network import VLAN, macvlan, wrapped
from tests.kernel.test_host_device import RENAME
from tests.lab.conflists import ipam

# The kernel takes any device for physical that `ip link add` can't make, and this driver needs no hardware.
DEVICE = "eql"
CONFLIST = wrapped({"type": "host-device", "device": DEVICE, "ipam": ipam(5, dual=False)})


@pytest.mark.parametrize("kernel", ["6.1"])  # It has no MAC, and before 5.14 nothing else proves whose a netns is.
def test_a_physical_device_is_back_under_its_own_name_after_a_rename_or_a_death(guest, lab):
    guest.sh("modprobe", DEVICE)
    before = lab.state()
    renamed = lab.attached(CONFLIST)
    renamed.sh("ip -batch -", stdin=RENAME)

    lab.delete(CONFLIST, renamed).ok()

    assert lab.state() == before
    dead = lab.attached(CONFLIST)
    assert f"link {DEVICE}" not in lab.state()
    dead.destroy(wait=False)

    lab.delete(CONFLIST, dead).ok()

    assert lab.state() == before
    assert lab.attached(CONFLIST).addresses()


@pytest.mark.parametrize("kernel", ["5.10"])
def test_the_oldest_kernel_finds_a_renamed_device_and_a_master_by_a_long_name(guest, lab):
    lab.plugins = NEWEST_PLUGINS
    guest.sh("ip link add spare0 type veth peer name spare1")
    guest.sh(f"ip link property add dev {VLAN} altname enp175s0f1np1v12")
    before = lab.state()
    renamed = lab.attached(lending := wrapped({"type": "host-device", "device": "spare0"}, name="lent"))
    renamed.sh("ip -batch -", stdin=RENAME)
    dead = lab.attached(on_master := wrapped(macvlan(master="enp175s0f1np1v12")))
    dead.destroy()

    lab.delete(lending, renamed).ok()
    lab.delete(on_master, dead).ok()

    assert lab.state() == before
