"""`doctor` exits 0 just when the node is well, and `metrics` says the same to Prometheus."""

import json
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cni_order.records.locks import Locks
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, scripted, stock, wrapped
from tests.lab.dhcp import advertise, start_daemon
from tests.lab.host import DATA_DIR, HOME, sh, sysctl, wait_until
from tests.lab.manual import documented_findings
from tests.lab.product import STOCK_PLUGINS
from tests.lab.reloads import troubles
from tests.lab.tools import fetched, promtool
from tests.lab.traffic import reaches

LINKED = wrapped(macvlan(), PORTMAP, bridge(30, ifname="aux0"), hostLink={})
OLD = stock(bridge(70), FIREWALL, PORTMAP, name="old")
SMALL = stock(bridge(71, ipMasq=False, ipam={"type": "host-local", "subnet": "10.71.0.0/30"}), name="small")
DHCP = wrapped({"type": "macvlan", "master": "lan0", "ipam": {"type": "dhcp"}}, name="dhcp")
CONF, LEASES = HOME / "conf", Path("/var/lib/cni/networks")


def configure(conflist, name=None):
    CONF.mkdir(exist_ok=True)
    text = conflist if isinstance(conflist, str) else json.dumps(conflist)
    (CONF / f"{name or conflist['name']}.conflist").write_text(text)


def doctor(lab, **keys):
    return lab.cli("doctor", "--json", "--conf-dir", CONF, **keys)


def leak(lab, conflist):
    lab.attached(conflist).destroy()
    for lease in (LEASES / conflist["name"]).iterdir():
        os.utime(lease, (0, 0))


@pytest.fixture
def sound(lab):
    """A node with one container, and plugins that a test may remove."""
    lab.plugins = HOME / "stock"
    lab.plugins.mkdir()
    for name in ("bridge", "macvlan", "portmap", "firewall", "host-local", "dhcp"):
        (lab.plugins / name).symlink_to(f"{STOCK_PLUGINS}/{name}")
    shutil.rmtree(HOME / "plugins")
    configure(LINKED)
    return lab.attached(LINKED, runtime=ports(8080))


def test_a_healthy_node_passes_whatever_else_lives_on_it(lab, sound):
    lab.attached(stock(macvlan(start=200), name="lan"))
    for conflist in (OLD, chained(bridge(72), name="last")):
        configure(conflist)
        lab.attached(conflist, runtime=ports(8081))
    (CONF / "net.conflist.old").write_text("{")

    report = lab.cli("doctor", "--conf-dir", CONF).ok()

    assert "/bridge (release not stated), spec 0.1.0 to 1.0.0" in doctor(lab).stdout
    assert "back end nft" in report and "2 live attachments" in report
    assert doctor(lab).ok()["changed"] == []
    assert lab.cli("doctor", "--conf-dir", "/nowhere").status == 2


def test_it_finds_the_plugins_where_the_records_say_and_names_other_data_folders(lab, sound):
    configure(wrapped(bridge(), name="apart", dataDir="/run/apart"))
    (HOME / "few").mkdir()
    (HOME / "few/loopback").symlink_to(f"{STOCK_PLUGINS}/loopback")

    assert "--data-dir /run/apart" in json.dumps(doctor(lab, CNI_PATH=f"{HOME}/few").ok())


def uninstall(plugin):
    return lambda lab, _: [(lab.plugins / plugin).unlink(), (CONF / "net.conflist").unlink()]


# What goes wrong, the findings that it gives, and words of theirs.
AILMENTS = {
    "dead": (lambda lab, one: one.destroy(), {"attachment-dead"}, "Run cni-order cleanup"),
    "leak": (lambda lab, _: leak(lab, OLD), {"leaks"}, "cleanup --network old --unrecorded"),
    "mix": (lambda *_: sh("iptables-legacy -A INPUT -j ACCEPT"), {"iptables-mixed"}, "update-alternatives"),
    "exposed": (lambda *_: DATA_DIR.chmod(0o777), {"data-folder-exposed"}, "others can write"),
    "damaged": (lambda lab, _: lab.records()[0].write_text(""), {"record-unusable"}, "can't use the record"),
    "link rules": (lambda *_: sh("nft flush table inet cni_order"), {"repair-needed"}, "Run cni-order repair"),
    "ports": (lambda *_: sh("iptables -t nat -F CNI-HOSTPORT-DNAT"), {"repair-needed"}, "host port 8080/udp"),
    "lease": (lambda *_: (LEASES / "net/192.168.50.100").unlink(), {"repair-needed"}, "the lease of 192.168.50.100"),
    "stray": (lambda lab, _: (lab.plugins / "stray").symlink_to("/bin/true"), {"not-a-plugin"}, "Move it out"),
    "master down": (lambda *_: sh("ip link set lan0 down"), {"interface-down"}, "ip link set lan0 up"),
    "unplugged": (lambda lab, _: lab.lan.sh("ip link set wire down"), {"interface-down"}, "lan0 has no carrier"),
    "master deleted": (lambda *_: sh("ip link del lan0"), {"interface-down"}, "Bring lan0 back"),
    "bridge deleted": (lambda *_: sh("ip link del br30"), {"interface-down"}, "its bridge br30 is gone"),
    "bridge down": (lambda *_: sh("ip link set br30 down"), {"interface-down"}, "br30 is down"),
    "inner end down": (lambda _, one: one.sh("ip link set aux0 down"), {"interface-down"}, "aux0 is down"),
    "gateway": (lambda *_: sh("ip addr flush dev br30"), {"gateway-missing"}, "10.30.0.1"),
    "forwarding": (lambda *_: sysctl("net.ipv4.ip_forward", 0), {"forwarding-off"}, "ip_forward=1"),
    "delegate": (uninstall("portmap"), {"delegate-missing"}, "portmap is no longer in"),
    "ipam": (uninstall("host-local"), {"delegate-missing"}, "host-local is no longer in"),
    "pool": (lambda lab, _: [configure(SMALL), leak(lab, SMALL)], {"pool-full", "leaks"}, "10.71.0.0/30"),
    "conflist": (lambda *_: configure('{"name": "x",}', "broken"), set(), "trailing comma"),
    "log": (
        lambda *_: configure({**wrapped(bridge(), logFile="/run/no/log"), "name": "l"}),
        {"log-unwritable"},
        "/run/no",
    ),
    "dhcp": (lambda *_: configure(DHCP), {"dhcp-daemon-down"}, "dhcp.sock"),
}


@pytest.mark.parametrize("ailment", AILMENTS)
def test_each_ailment_fails_it_and_comes_with_a_remedy(lab, sound, ailment):
    cause, ids, words = AILMENTS[ailment]
    cause(lab, sound)
    if ailment == "unplugged":
        wait_until(lambda: "NO-CARRIER" in sh("ip link show lan0"))

    reply = doctor(lab)

    assert (reply.status, ids - troubles(reply)) == (1, set()), reply.stdout
    assert {finding["id"] for finding in reply.json["findings"]} <= documented_findings()
    bad = [one for one in reply.json["findings"] if one["severity"] in ("error", "warning")]
    assert all(one["remedy"] for one in bad) and "can't check" not in reply.stdout
    assert words in " ".join(one["message"] + one["remedy"] for one in bad)


def run(command):
    return lambda lab, _: lab.cli(*command.split()).ok()


def restart(lab, container):
    lab.delete(LINKED, container).ok()
    lab.add(LINKED, container, runtime=ports(8080)).ok()


def reinstall(plugin):
    return lambda lab, _: (lab.plugins / plugin).symlink_to(f"{STOCK_PLUGINS}/{plugin}")


def bridge_again(lab, _):
    sh("ip link add br30 up type bridge")
    lab.cli("repair").ok()


def master_again(lab, _):
    sh("ip netns del far-lan0")
    lab.lan = lab.uplink("lan0", ["192.168.50.1/24"], ["192.168.50.254/24"])
    lab.cli("repair").ok()


# What an operator does who follows each remedy, with the words of it that say so.
CURES = {
    "leak": (run("cleanup --network old --unrecorded"), "cleanup --network old --unrecorded"),
    "exposed": (lambda *_: DATA_DIR.chmod(0o755), "chmod go-w"),
    "damaged": (restart, "A DEL"),
    **dict.fromkeys(("link rules", "ports", "lease"), (run("repair"), "Run cni-order repair")),
    "stray": (lambda lab, _: (lab.plugins / "stray").unlink(), "Move it out"),
    "master down": (lambda *_: sh("ip link set lan0 up"), "ip link set lan0 up"),
    "unplugged": (lambda lab, _: lab.lan.sh("ip link set wire up"), "its cable"),
    "master deleted": (master_again, "Bring lan0 back, and run cni-order repair"),
    "bridge deleted": (bridge_again, "Bring br30 back"),
    "bridge down": (lambda *_: sh("ip link set br30 up"), "ip link set br30 up"),
    "inner end down": (lambda _, one: one.sh("ip link set aux0 up"), "Set it, or its master, up"),
    "gateway": (run("repair"), "Run cni-order repair"),
    "forwarding": (lambda *_: sysctl("net.ipv4.ip_forward", 1), "Set net.ipv4.ip_forward=1"),
    "delegate": (reinstall("portmap"), "Install it again"),
    "ipam": (reinstall("host-local"), "Install it again"),
    "pool": (run("cleanup --network small --unrecorded"), "cleanup --network small --unrecorded"),
    "conflist": (lambda *_: (CONF / "broken.conflist").unlink(), "move it away"),
    "log": (lambda *_: os.mkdir("/run/no"), "Make /run/no"),
    "dhcp": (lambda lab, _: [start_daemon(lab, STOCK_PLUGINS), lab.cli("repair").ok()], "Start it (dhcp daemon)"),
}


@pytest.mark.parametrize("ailment", CURES)
def test_following_its_remedy_ends_with_a_well_node_whose_container_serves(lab, sound, servers, ailment):
    (lab.plugins / "static").symlink_to(f"{STOCK_PLUGINS}/static")
    servers.listen(sound.netns, 80)
    AILMENTS[ailment][0](lab, sound)
    cure, words = CURES[ailment]
    wait_until(lambda: any(words in one["remedy"] for one in doctor(lab).json["findings"]))

    cure(lab, sound)

    wait_until(lambda: doctor(lab).status == 0)
    assert all(reaches(netns, sound.addresses()[0], 80) for netns in (None, lab.lan.netns))
    assert reaches(lab.lan.netns, "192.168.50.1", 8080) and reaches(None, sound.addresses("aux0")[0], 80)


def test_the_remedy_for_ipv6_forwarding_keeps_the_hosts_own_route(lab):
    advertise(lab)
    wait_until(lambda: sh("ip -6 route show default"))
    sysctl("net.ipv4.ip_forward", 1)
    lab.attached(wrapped(macvlan(dual=True), PORTMAP, hostLink={}), runtime=ports(8080))
    (remedy,) = (one["remedy"] for one in lab.cli("doctor", "--json").json["findings"] if one["severity"] == "warning")

    for key, setting in re.findall(r"(net\S+)=(\d)", remedy):
        sysctl(key, setting)

    assert sh("ip -6 route show default") and lab.cli("doctor").status == 0


def test_it_asks_for_a_reinstall_on_a_python_without_orjson(lab, sound):
    assert troubles(doctor(lab, prefix=[fetched("python-3.15/bin/python3"), "-ISB"])) == {"json-fallback"}


def test_without_dhcps_daemon_an_add_says_so_and_makes_nothing(lab):
    before, container = lab.state(), lab.container()

    assert "daemon isn't listening at /run/cni/dhcp.sock" in lab.add(DHCP, container).error(11)
    assert (lab.state(), container.links()) == (before, [])
    lab.delete(DHCP, container).ok()


def test_a_dhcp_daemon_that_dies_during_the_add_leaves_nothing_either(lab):
    container = lab.container()
    Path("/run/cni").mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as dying:
        dying.bind("/run/cni/dhcp.sock")
        dying.listen()
        before = lab.state()
        adding = lab.start([lab.executable], lab.environment("ADD", container), lab.netconf(DHCP))
        for _ in ("our question", "the plugin's"):
            dying.accept()[0].close()

    assert "DHCP" in lab.finish(adding).error()
    assert (lab.state(), container.links()) == (before, [])


def test_a_partial_record_comes_with_the_reason_unless_its_call_is_still_running(lab):
    conflist = wrapped(macvlan(), scripted())
    container = lab.attached(conflist)
    lab.script(DEL={"stdout": json.dumps({"code": 100, "msg": "the switch is unreachable"}), "exit": 1})
    lab.delete(conflist, container).error()

    reply = lab.cli("doctor", "--json")

    assert troubles(reply) == {"attachment-partial"} and "the switch is unreachable" in reply.stdout
    with Locks(str(DATA_DIR), 1).container(container.id):
        lab.cli("doctor").ok()


def test_metrics_count_attachments_leaks_free_addresses_and_findings(lab, sound):
    configure(SMALL)
    leak(lab, SMALL)
    lab.attached(OLD)
    lab.attached(LINKED).destroy()

    text = lab.cli("metrics", "--conf-dir", CONF).ok()

    promtool("check", "metrics", stdin=text)
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = {(one.name.removeprefix("cni_order_"), *one.labels.values()): one.value for one in samples}
    expected = {
        **{("attachments", "net", state): n for state, n in (("live", 1), ("dead", 1), ("partial", 0))},
        ("leaks", "small"): 1,
        ("leaks", "net"): 0,
        ("pool_addresses", "small", "10.71.0.0/30"): 1,
        ("pool_free_addresses", "small", "10.71.0.0/30"): 0,
        ("pool_free_addresses", "net.aux0", "10.30.0.0/16"): 2**16 - 5,
        ("pool_free_addresses", "net", "192.168.50.0/24[192.168.50.100-]"): 152,
        ("findings", "error"): 1,
        ("findings", "warning"): 2,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert not found.get(("leaks", "old"))
