"""A host link beside the real udev, systemd-networkd and NetworkManager, each set to take over any veth."""

import re
import select

import pytest

from tests.guest.machine import PATIENCE
from tests.guest.network import cli, eventually, macvlan, wrapped
from tests.lab.site import V4
from tests.lab.traffic import reaches

CONFLIST = wrapped(macvlan(), hostLink={})
PROFILE = "/etc/NetworkManager/system-connections/veths.nmconnection"
# They spare the lab's LAN, and each daemon spares the other's bystander.
OPERATORS = {
    "/etc/sysctl.d/99-strict.conf": "net.ipv4.conf.*.rp_filter = 1\n",
    "/etc/systemd/network/00-all.link": "[Match]\nDriver=veth\n[Link]\nMTUBytes=1300\n",
    "/etc/systemd/network/00-all.network": (
        "[Match]\nType=ether\nName=!lan0* by-nm\n[Network]\nAddress=10.6.0.1/24\nLinkLocalAddressing=no\n"
    ),
    "/etc/NetworkManager/conf.d/veths.conf": (
        "[device-veths]\nmatch-device=driver:veth,except:interface-name:lan0,except:interface-name:by-networkd\n"
        "managed=1\n"
    ),
    PROFILE: (
        "[connection]\nid=veths\ntype=ethernet\nmulti-connect=3\n[match]\ndriver=veth\n"
        "[ipv4]\nmethod=manual\naddress1=10.7.0.1/24\n[ipv6]\nmethod=disabled\n"
    ),
}
SHIPPED = (
    "/usr/lib/sysctl.d/zz-cni-order.conf",
    "/usr/lib/systemd/network/0-cni-order.network",
    "/usr/lib/NetworkManager/conf.d/0-cni-order.conf",
)


def rename_shipped(guest, old, new):
    for path in SHIPPED:
        guest.sh("mv", path + old, path + new)


def start_neighbours(guest):
    for path, text in OPERATORS.items():
        guest.write(path, text)
    guest.sh("chmod", "600", PROFILE)
    guest.sh("udevadm control --reload")
    guest.sh("systemctl start systemd-networkd NetworkManager")
    guest.sh("ip link add by-networkd type veth peer name by-nm")
    eventually(lambda: {"10.6.0.1/24", "10.7.0.1/24"} <= set(guest.sh("ip -br addr").split()))
    assert (" mtu 1300 " in guest.sh("ip link show by-nm"), rp_filter(guest, "by-nm")) == (True, "1")


def rp_filter(guest, name):
    return guest.read(f"/proc/sys/net/ipv4/conf/{name}/rp_filter").strip()


def has_printed(child):
    return bool(select.select([child.stdout], [], [], 0)[0])


def changes_by(guest, lab, *command):
    """What the kernel announces while it runs, and until both daemons have answered a question."""
    monitor = lab.start(["ip", "-4", "-oneline", "monitor", "link", "address", "route"])
    guest.sh(*command)
    for question in ("networkctl list", "nmcli device"):
        guest.sh(question)
    guest.sh("ip route add 10.9.9.9 dev lo")  # To show that it listens.
    eventually(lambda: guest.call(has_printed, monitor))
    monitor.terminate()
    return [line.split()[0].removeprefix("[ROUTE]") for line in lab.finish(monitor).stdout.splitlines()]


def attached_before_udev_looks(guest, lab):
    """On a real machine udev comes second."""
    guest.sh("udevadm control --stop-exec-queue")
    container = lab.attached(CONFLIST)
    guest.sh("udevadm control --start-exec-queue")
    guest.sh("udevadm settle")
    return container, container.result["interfaces"][-1]["name"]


def managers(guest, name):
    """Once both have made up their minds."""
    eventually(lambda: not re.search("pending|initialized|configuring", guest.sh("networkctl", "list", name)))
    answers = {"systemd-networkd": guest.sh("networkctl", "list", name), "NetworkManager": guest.sh("nmcli", "device")}
    return {daemon for daemon, text in answers.items() if not re.search(rf"{name} .* unmanaged", text)}


def disturbances(lab):
    found = lab.cli("doctor", "--json", "--timeout", str(PATIENCE)).json["findings"]
    ours = [one for one in found if one["id"] == "link-disturbed"]
    return {re.match(r"[\w-]+", one["message"])[0]: one for one in ours if one["severity"] == "warning"}


def follow(guest, found):
    """Each remedy, with the settings and commands taken from its text."""
    networkd, manager, udev = (found[name]["remedy"] for name in ("systemd-networkd", "NetworkManager", "udev"))
    assert ("before 00-all.network" in networkd, "after 99-strict.conf" in udev) == (True, True)
    for path, remedy in (("systemd/network/0.network", networkd), ("NetworkManager/conf.d/z.conf", manager)):
        sections = re.findall(r"(?:Put|and) (\S+=.*?) under (\[.*?\])", remedy)
        guest.write(f"/etc/{path}", "".join("\n".join([head, *keys.split(" and "), ""]) for keys, head in sections))
        for command in re.findall(r"run (n.*?)\.", remedy):
            guest.sh(command)
    guest.write("/etc/sysctl.d/z.conf", re.match("Put (.*?) in ", udev)[1] + "\n")


@pytest.mark.parametrize("kernel", ["6.1"])
def test_the_packages_files_keep_them_off_and_without_those_doctor_names_each(guest, lab, servers):
    def carries_traffic():
        return guest.call(reaches, None, "192.168.50.100", 80) == V4.fixed

    rename_shipped(guest, "", ".away")
    start_neighbours(guest)
    rename_shipped(guest, ".away", "")
    assert changes_by(guest, lab, "/var/lib/dpkg/info/cni-order.postinst", "configure") == ["10.9.9.9"]
    web, host_end = attached_before_udev_looks(guest, lab)
    servers.listen(web.netns, 80)
    assert (managers(guest, host_end), rp_filter(guest, host_end)) == (set(), "2")
    assert carries_traffic()
    assert cli(lab, "repair", "--json")["changed"] == []
    assert disturbances(lab) == {}

    guest.write("/etc/NetworkManager/conf.d/mine.conf", "[keyfile]\nunmanaged-devices=except:type:ethernet\n")
    assert "\nunmanaged-devices=except:type:ethernet\n" in guest.sh("NetworkManager --print-config")
    rename_shipped(guest, "", ".away")
    for command in ("networkctl reload", "nmcli general reload conf"):
        guest.sh(command)
    guest.sh(f"udevadm trigger --settle --action=add /sys/class/net/{host_end}")
    eventually(lambda: len(managers(guest, host_end)) == 2)
    found = disturbances(lab)
    assert {name for name, one in found.items() if host_end in one["message"]} == {
        "systemd-networkd",
        "NetworkManager",
        "udev",
    }

    follow(guest, found)
    eventually(lambda: not managers(guest, host_end))
    cli(lab, "repair")
    assert carries_traffic()
    guest.sh("ip link add cnio-next type veth peer name next")
    guest.sh("udevadm settle")
    assert (managers(guest, "cnio-next"), rp_filter(guest, "cnio-next")) == (set(), "2")
    guest.sh("ip link del cnio-next")
    assert disturbances(lab) == {}

    guest.sh("systemctl stop NetworkManager")
    lab.check(CONFLIST, web).ok()
    assert carries_traffic()
    index = guest.read(f"/sys/class/net/{host_end}/ifindex").strip()
    guest.write(f"/run/NetworkManager/devices/{index}", "[device]\nmanaged=true\n")  # As it leaves one that it managed.
    assert disturbances(lab) == {}
