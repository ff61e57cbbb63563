"""An ADD that fails on a new bridge leaves it with no port, and so with no MAC, on which the bridge plugin fails."""

from tests.lab.conflists import bridge, wrapped
from tests.lab.host import sh

ONE_ADDRESS = {"type": "host-local", "subnet": "10.88.0.0/30"}


def bridge_mac():
    return sh("ip -br link show br88").split()[2]


def test_an_add_that_reclaims_an_address_starts_again_on_the_bridge_that_it_made(lab):
    conflist = wrapped(bridge(ipam=ONE_ADDRESS))
    lab.attached(conflist).destroy()
    lab.age_records(3600)
    sh("ip link del br88")  # As a reboot does.

    container = lab.attached(conflist)

    assert container.addresses() == ["10.88.0.2"]
    lab.check(conflist, container).ok()


def test_the_add_after_a_failed_one_works_and_the_gateway_keeps_its_mac(lab):
    conflist = wrapped(bridge())
    lab.add(conflist, lab.container(), CNI_ARGS="IgnoreUnknown=1;IP=10.99.0.2").error()

    container = lab.attached(conflist)
    mac = bridge_mac()
    lab.delete(conflist, container).ok()

    assert bridge_mac() == mac
