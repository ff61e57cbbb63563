"""The lab on the guest's own network stack, where systemd and udev see it, with its LAN on a real VLAN."""

from tests.guest.machine import EXECUTABLE, PATIENCE
from tests.lab import conflists
from tests.lab.host import Lab, wait_until
from tests.lab.site import batch

VLAN = "lan0.60"


def lab_on_a_vlan():
    """Make a Lab whose LAN is on VLAN 60, with the addresses of any lab. Run it in the guest, once in each boot."""
    lab = Lab(EXECUTABLE)
    for netns, trunk, host in ((None, "lan0", 1), (lab.lan.netns, "wire", 254)):
        batch(
            netns,
            f"addr flush dev {trunk} scope global",
            f"link add {trunk}.60 link {trunk} up type vlan id 60",
            f"addr add 192.168.50.{host}/24 dev {trunk}.60",
            f"addr add fd00:50::{host}/64 dev {trunk}.60",
        )
    return lab


def macvlan(**keys):
    """The lab's macvlan config, with the VLAN as its master."""
    return conflists.macvlan(**{"master": VLAN, **keys})


def wrapped(*delegates, **keys):
    """The lab's wrapped conflist, with a timeout that is long enough for an emulated machine."""
    return conflists.wrapped(*delegates, timeout=PATIENCE, **keys)


def cli(lab, *args):
    """Run a command of cni-order that must succeed, with a long timeout, and return its output."""
    return lab.cli(*args, "--timeout", str(PATIENCE)).ok()


def states(lab):
    """The state that `list` gives for each container, by ID."""
    return {row["containerID"]: row["state"] for row in cli(lab, "list", "--json")}


def eventually(condition):
    """Wait until the condition returns something true, and return that.

    It asks seldom, since each question takes the guest's one core from what is waited for.
    """
    return wait_until(condition, PATIENCE, pause=0.5)
