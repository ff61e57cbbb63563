"""The lab on the guest's own network stack, where systemd and udev see it, with its LAN on a real VLAN."""

from tests.guest.machine import EXECUTABLE, PATIENCE
from tests.lab import conflists
from tests.lab.host import Lab, wait_until
from tests.lab.site import batch

VLAN = "lan0.60"


def lab_on_a_vlan():
    """Run it in the guest, once in each boot. The addresses are those of any lab."""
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
    return conflists.macvlan(**{"master": VLAN, **keys})


def wrapped(*delegates, **keys):
    return conflists.wrapped(*delegates, timeout=PATIENCE, **keys)


def cli(lab, *args):
    """The output of a command that must succeed."""
    return lab.cli(*args, "--timeout", str(PATIENCE)).ok()


def states(lab):
    return {row["containerID"]: row["state"] for row in cli(lab, "list", "--json")}


def eventually(condition):
    """Asks seldom, since each question takes the guest's one core from what is waited for."""
    return wait_until(condition, PATIENCE, pause=0.5)
