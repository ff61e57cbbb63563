"""Who is alive when the usual signs mislead: another boot ID, dhcp's daemon, or an inode that has passed on."""

import json
import os
import uuid

import pytest

from cni_order.host import census
from cni_order.host.netns import Netns
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, stock, wrapped
from tests.lab.dhcp import serve_dhcp
from tests.lab.host import HOME, sh, wait_until
from tests.lab.tools import newest_plugins

MAC = "02:00:00:00:00:42"
FIXED_MAC = {"CNI_ARGS": f"IgnoreUnknown=1;MAC={MAC}"}


def states(lab, **keys):
    return {row["containerID"]: row["state"] for row in lab.cli("list", "--json", **keys).ok()}


def toolbox():
    """It has the host's network and records, and its own processes, mounts and boot ID."""
    (HOME / "boot_id").write_text(f"{uuid.uuid4()}\n")
    script = f'umount -R /run/netns; mount --bind {HOME}/boot_id /proc/sys/kernel/random/boot_id; exec "$@"'
    return ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script, "sh"]


def edit(lab, container, change):
    (path,) = (path for path in lab.records() if path.parent.name == container.id)
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


SEEN_FROM_THE_HOST = {
    "veth": wrapped(bridge(), FIREWALL, PORTMAP),
    "macvlan": wrapped(macvlan(), PORTMAP),
    "link": wrapped(macvlan(), PORTMAP, hostLink={}),
    "no sign at all": wrapped(macvlan(mode="passthru"), PORTMAP),
    "no sign, chained": chained(macvlan(mode="passthru"), PORTMAP),
    "a MAC that a later plugin sets": stock(*wrapped(macvlan(), PORTMAP)["plugins"], {"type": "tuning", "mac": MAC}),
    "on a vxlan": wrapped(macvlan(master="vx0"), PORTMAP),
}
VXLAN = "ip link add vx0 up type vxlan id 5 dstport 4789 dev lan0"


@pytest.mark.parametrize("kind", SEEN_FROM_THE_HOST)
def test_a_toolbox_with_a_boot_id_of_its_own_spares_the_living(lab, kind):
    sh(VXLAN)
    container = lab.attached(SEEN_FROM_THE_HOST[kind], runtime=ports(8080))
    before = lab.state()

    lab.cli("cleanup", prefix=toolbox()).ok()

    assert (lab.state(), states(lab, prefix=toolbox())) == (before, {container.id: "live"})


def test_an_interface_speaks_only_for_the_last_record_that_names_it(lab):
    conflist = wrapped(macvlan())
    lab.attached(conflist, "earlier", **FIXED_MAC).destroy()
    wait_until(lambda: MAC not in sh("bridge fdb"))
    lab.attached(conflist, "later", **FIXED_MAC)

    assert states(lab, prefix=toolbox()) == {"earlier": "dead", "later": "live"}


def test_after_a_reboot_a_successor_with_the_same_mac_keeps_no_record_alive(lab):
    conflist = wrapped(macvlan())
    old = lab.attached(conflist, "old", **FIXED_MAC)
    old.destroy()
    edit(lab, old, lambda record: record.update(created=2e10, origin=record["origin"] | {"bootID": "earlier"}))
    wait_until(lambda: MAC not in sh("bridge fdb"))
    lab.attached(conflist, "new", **FIXED_MAC)

    assert states(lab) == {"old": "dead", "new": "live"}


@pytest.mark.parametrize("release", ["installed", "newest"])
@pytest.mark.parametrize("taker", ["cleanup", "a successor with its MAC", "itself"])
def test_dhcps_daemon_keeps_no_container_alive(lab, taker, release):
    lab.plugins = newest_plugins() if release == "newest" else lab.plugins
    serve_dhcp(lab, lab.plugins, last=69)
    conflist = wrapped(macvlan(ipam={"type": "dhcp"}))
    lab.attached(conflist, "living")
    lab.attached(conflist, "dead", **FIXED_MAC).destroy()
    assert states(lab) == {"living": "live", "dead": "dead"} and MAC in sh("bridge fdb")

    if taker == "cleanup":
        assert "1 removed" in lab.cli("cleanup").ok()
        assert MAC not in sh("bridge fdb")
    else:
        new = lab.attached(conflist, "dead" if taker == "itself" else "new", **FIXED_MAC)
        assert MAC in new.sh("ip link") and states(lab) == {"living": "live", new.id: "live"}


def test_a_device_that_dhcps_daemon_keeps_from_the_host_goes_to_the_successor(lab):
    serve_dhcp(lab, lab.plugins, last=69)
    conflist = wrapped({"type": "host-device", "device": "lan0", "ipam": {"type": "dhcp"}})
    lab.attached(conflist, "old").destroy(wait=False)

    assert (lab.attached(conflist, "new").links(), states(lab)) == (["eth0"], {"new": "live"})


def test_a_dead_dhcp_container_with_the_same_host_port_and_mac_leaves_the_bridge(lab):
    for command in ("addr flush dev lan0", "link add brl up type bridge", "link set lan0 master brl"):
        sh(f"ip {command}")
    sh("ip addr add 192.168.50.1/24 dev brl")
    serve_dhcp(lab, lab.plugins, last=69)
    conflist = wrapped({"type": "bridge", "bridge": "brl", "ipam": {"type": "dhcp"}}, PORTMAP)
    lab.attached(conflist, "old", runtime=ports(8080), **FIXED_MAC).destroy(wait=False)

    lab.attached(conflist, "new", runtime=ports(8080), **FIXED_MAC)

    assert (sh("ip -o link show master brl").count(": veth"), states(lab)) == (1, {"new": "live"})


def test_a_container_that_runs_a_dhcp_daemon_itself_is_alive(lab):
    container = lab.attached(wrapped(macvlan()))
    lab.start(["nsenter", f"--net={container.netns}", f"{lab.plugins}/dhcp", "daemon"])
    wait_until(lambda: os.path.exists("/run/cni/dhcp.sock"))
    container.destroy(wait=False)

    assert states(lab) == {container.id: "live"}


def without_cookie(inode):
    """As Linux 5.10 would have it. The guest's tests meet the real thing."""
    return lambda record: record["origin"].update(netns={"inode": inode, "cookie": None})


@pytest.mark.parametrize("case", ["recorded", "recorded, with the same MAC", "not recorded"])
def test_an_inode_that_has_passed_to_another_container_keeps_no_record_alive(lab, case):
    conflist, keys = wrapped(bridge(), FIREWALL), FIXED_MAC if "MAC" in case else {}
    dead = lab.attached(conflist, "dead", **keys)
    dead.destroy()
    new = lab.attached(stock(bridge(), FIREWALL) if case == "not recorded" else conflist, "new", **keys)
    for container in (dead,) if case == "not recorded" else (dead, new):
        edit(lab, container, without_cookie(os.stat(new.netns).st_ino))
    theirs = [item for item in lab.state() if "10.88.0.3" in item]

    assert states(lab)["dead"] == "dead" and states(lab).get("new", "live") == "live"
    lab.cli("cleanup").ok()

    assert [item for item in lab.state() if "10.88.0.2" in item or "dead" in item] == []
    assert ([item for item in lab.state() if "10.88.0.3" in item], new.links()) == (theirs, ["eth0"])


def test_a_del_takes_no_census_for_a_macvlan_that_its_master_no_longer_lists(lab):
    container = lab.attached(wrapped(macvlan()), **FIXED_MAC)
    container.destroy()
    wait_until(lambda: MAC not in sh("bridge fdb"))

    lab.delete(wrapped(macvlan()), container, prefix=["strace", "-qq", f"-o{HOME}/trace", "-etrace=file"]).ok()

    assert ("/proc/1/" in (HOME / "trace").read_text(), lab.records()) == (False, [])


@pytest.mark.parametrize("kind", ["a MAC that a later plugin sets", "on a vxlan"])
def test_a_del_finds_a_macvlan_that_its_master_does_not_list_by_its_recorded_mac(lab, kind):
    sh(VXLAN)
    container = lab.attached(SEEN_FROM_THE_HOST[kind])

    with open(container.netns) as held:
        container.destroy(wait=False)
        lab.delete(SEEN_FROM_THE_HOST[kind], container).ok()

        assert "eth0" not in sh("ip link", netns=f"/proc/self/fd/{held.fileno()}")


def test_a_container_that_another_host_connects_during_the_census_is_not_taken_for_ours(lab, monkeypatch):
    container, read_addresses = lab.container(), census.usable_addresses

    def connect_first(netlink):
        lab.lan.sh(f"ip link add eth0 link wire netns {container.name} type macvlan")
        container.sh("ip addr add 192.168.50.100/24 dev eth0")
        return read_addresses(netlink)

    monkeypatch.setattr(census, "usable_addresses", connect_first)
    mounted_here, alive = False, True

    assert census.Interfaces(Netns.own(), [(Netns.open(container.netns), mounted_here, alive)]).uses == {}
