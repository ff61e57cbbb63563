"""The traps: each is a way to take another attachment's object for ours."""

import hashlib
import json
import os
import re
import time
from pathlib import Path

import pytest

from tests.lab.conflists import (
    BANDWIDTH,
    FIREWALL,
    PORTMAP,
    TUNING,
    bridge,
    chained,
    macvlan,
    ports,
    ptp,
    scripted,
    stock,
    wrapped,
)
from tests.lab.host import sh, sysctl
from tests.lab.processes import kill, wait_for_name
from tests.lab.product import ROOT
from tests.lab.traffic import ask, open_socket, reaches

NOMAD = (bridge(), FIREWALL, PORTMAP)
either_netns = pytest.mark.parametrize("netns", ["alive", "destroyed"])


def masquerade_chain(container, network="net"):
    return "CNI-" + hashlib.sha512(f"{network}{container.id}".encode()).hexdigest()[:24]


def stop(lab, conflist, container, netns, **keys):
    if netns == "destroyed":
        container.destroy()
    return lab.delete(conflist, container, **keys)


def beside_a_bystander(lab, conflist):
    lab.attached(conflist, runtime=ports(8080))
    return lab.state(), lab.attached(conflist, runtime=ports(8081))


@either_netns
@pytest.mark.parametrize("other", [wrapped, stock])
def test_colliding_hashes(lab, backend, netns, other):
    ours = wrapped(bridge(71), PORTMAP, {"type": "bandwidth"}, name="net")
    container = lab.attached(ours, "123ab", runtime=ports(8081))
    with_ours = lab.state()
    lab.attached(other(bridge(70), PORTMAP, BANDWIDTH, name="net1"), "23ab", runtime=ports(8080))
    theirs = {item for item in lab.state() if item not in with_ours}

    stop(lab, ours, container, netns).ok()

    assert theirs <= set(lab.state())
    assert [item for item in lab.state() if re.search(r"123ab|10\.71\.|8081", item)] == []


def test_a_colliding_bandwidth_device_refuses_the_add_and_survives_its_del(lab):
    lab.attached(stock(bridge(70), BANDWIDTH, name="net1"), "23ab")
    before, ours, container = lab.state(), wrapped(bridge(70), BANDWIDTH), lab.container("123ab")

    assert "exists already" in lab.add(ours, container).error(7)
    lab.delete(ours, container).ok()

    assert lab.state() == before


@pytest.mark.parametrize("recorded", [True, False])
def test_two_interfaces_that_share_chains_are_told_apart_by_address(lab, backend, recorded):
    plugins = {"eth0": (bridge(70), PORTMAP), "eth1": (bridge(71), PORTMAP)}
    container = lab.container()
    lab.add(stock(*plugins["eth1"]), container, ifname="eth1", runtime=ports(8080)).ok()
    with_eth1 = set(lab.state())
    # ADD refuses this under the wrapper, but it can be older than the wrapping, or come about in chained mode.
    previous = lab.add(stock(*plugins["eth0"]), container, runtime=ports(8081)).ok()
    if recorded:
        lab.add(chained(), container, previous=previous).ok()
    container.sh("ip link del eth0")

    lab.delete(chained() if recorded else wrapped(*plugins["eth0"]), container, runtime=ports(8081)).ok()

    assert with_eth1 <= set(lab.state())
    assert [rule for rule in lab.rules() if re.search(r"10\.70\.0\.2|8081", rule)] == []


def test_shared_chains_outlive_their_last_container(lab, backend):
    container = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    shared = [rule for rule in lab.rules() if not re.search(r"[0-9a-f]{20}|10\.88\.0\.2", rule)]

    stop(lab, wrapped(*NOMAD), container, "destroyed").ok()

    assert lab.rules() == shared
    assert any("CNI-HOSTPORT-DNAT" in rule for rule in shared)


@pytest.mark.parametrize("length", [180, 200, 245, 250])
def test_cut_comments(lab, backend, length):
    conflist = wrapped(*NOMAD, name="n" * length)
    lab.attached(conflist, "a" * 63 + "1", runtime=ports(8080))
    before = lab.state()
    container = lab.attached(conflist, "a" * 63 + "2", runtime=ports(8081))

    stop(lab, conflist, container, "destroyed").ok()

    assert lab.state() == before


@either_netns
def test_duplicates(lab, backend, netns):
    before, container = beside_a_bystander(lab, wrapped(*NOMAD))
    for table in ("nat", "filter"):
        own = [
            line for line in sh(f"iptables-save -t {table}").splitlines() if container.id in line or "10.88.0.3" in line
        ]
        sh("iptables-restore --noflush", stdin="\n".join([f"*{table}", *own, *own, "COMMIT\n"]))

    stop(lab, wrapped(*NOMAD), container, netns).ok()

    assert lab.state() == before


@pytest.mark.parametrize("holder", [wrapped, stock])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_late_del_spares_the_addresss_new_holder(lab, holder, recorded):
    old = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    old.destroy()
    if recorded:  # The lease is lost, as when its folder is wiped.
        Path("/var/lib/cni/networks/net/10.88.0.2").unlink()
    else:
        lab.delete(wrapped(*NOMAD), old).ok()
    new = lab.attached(holder(*NOMAD), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")

    lab.delete(wrapped(*NOMAD), old).ok()

    assert len([rule for rule in lab.rules() if "CNI-FORWARD" in rule and "10.88.0.2" in rule]) == 2
    assert [item for item in lab.state() if old.id in item] == []
    assert any(new.id in rule for rule in lab.rules())


def test_of_two_holders_of_one_address_the_last_takes_the_forwarding_rules(lab):
    lab.uplink("lan1")
    conflists = [wrapped(macvlan(master=master), FIREWALL, name=master) for master in ("lan0", "lan1")]
    containers = [lab.attached(conflist) for conflist in conflists]

    counts = []
    for conflist, container in zip(conflists, containers, strict=True):
        lab.delete(conflist, container).ok()
        counts.append(sum("192.168.50.100" in rule for rule in lab.rules()))

    assert counts == [2, 0]


def test_a_holder_without_the_firewall_plugin_does_not_keep_anothers_forwarding_rules_alive(lab):
    lab.uplink("lan1")
    lab.attached(wrapped(macvlan(master="lan1"), PORTMAP, name="other"), runtime=ports(8080))
    conflist = wrapped(macvlan(), FIREWALL)

    stop(lab, conflist, lab.attached(conflist), "destroyed").ok()

    assert [rule for rule in lab.rules() if "192.168.50.100" in rule and "CNI-FORWARD" in rule] == []


@pytest.mark.parametrize("netns", ["the same", "a new one"])
def test_a_runtimes_check_and_del_serve_the_containers_present_life_when_the_record_is_older(lab, netns):
    plugins = (bridge(), FIREWALL)
    lab.attached(wrapped(*plugins))
    before, container = lab.state(), lab.attached(wrapped(*plugins))
    lab.delete(stock(*plugins), container).ok()
    if netns == "a new one":
        container.destroy()
        container = lab.container(container.id)
    lab.add(stock(*plugins), container).ok()

    if netns == "a new one":
        lab.check(wrapped(*plugins), container).ok()
    lab.delete(wrapped(*plugins), container).ok()

    assert (lab.state(), container.links()) == (before, [])


def test_a_lease_that_was_restored_from_a_backup_is_still_released(lab):
    before, container = beside_a_bystander(lab, wrapped(*NOMAD))
    os.utime("/var/lib/cni/networks/net/10.88.0.3", (0, time.time() + 5))

    stop(lab, wrapped(*NOMAD), container, "destroyed").ok()

    assert lab.state() == before


@pytest.mark.parametrize("successors", [[], ["eth0", "peer0"]])
def test_an_interface_renamed_in_the_container_does_not_keep_its_released_address(lab, successors):
    container = lab.attached(wrapped(macvlan()))
    container.sh("ip -batch -", stdin="link set eth0 down\nlink set eth0 name wan0 up")
    if successors:
        container.sh("ip link add eth0 type veth peer name peer0")

    lab.delete(wrapped(macvlan()), container).ok()

    assert sorted(container.links()) == successors


def test_lo_stays_up_for_the_containers_other_network(lab):
    one, other = (wrapped({"type": "loopback"}, bridge(number), name=f"n{number}") for number in (70, 71))
    container = lab.attached(one)
    lab.add(other, container, ifname="eth1").ok()

    lab.delete(other, container, ifname="eth1").ok()

    assert "UP" in container.sh("ip link show lo")


def test_an_attachment_is_live_when_its_netns_arrives_under_another_path(lab):
    container = lab.attached(wrapped(macvlan()))
    before = lab.state()
    with open(container.netns) as held:
        container.destroy()

        reply = lab.add(
            wrapped(macvlan(), name="other"), container, CNI_NETNS=f"/proc/{os.getpid()}/fd/{held.fileno()}"
        )

    assert "already has eth0" in reply.error(7)
    assert lab.state() == before


@pytest.mark.parametrize("mode", [wrapped, chained])
def test_a_chain_without_the_firewall_plugin_leaves_forwarding_rules_for_its_address(lab, mode):
    lab.uplink("lan1")
    lab.attached(stock(macvlan(master="lan1"), FIREWALL, name="other"))
    before = lab.state()

    stop(lab, mode(macvlan()), lab.attached(mode(macvlan())), "destroyed").ok()

    assert lab.state() == before


@either_netns
def test_a_foreign_rule_that_jumps_to_our_chain_is_left_and_reported(lab, backend, netns):
    before, container = beside_a_bystander(lab, wrapped(*NOMAD))
    chain = masquerade_chain(container)
    sh("iptables -t nat -N THEIRS")
    sh(f"iptables -t nat -A THEIRS -j {chain}")

    assert f"-A THEIRS -j {chain}" in stop(lab, wrapped(*NOMAD), container, netns).error()

    left = [rule.partition("*nat ")[2] for rule in lab.rules() if rule not in before]
    assert left == [f"-A THEIRS -j {chain}", f":{chain} -", ":THEIRS -"]
    assert len(lab.records()) == 2
    sh("iptables -t nat -F THEIRS")
    sh("iptables -t nat -X THEIRS")
    lab.delete(wrapped(*NOMAD), container).ok()
    assert lab.state() == before


def test_a_foreign_rule_that_only_mentions_the_container_stays(lab, backend):
    container = lab.attached(wrapped(*NOMAD))
    comment = f'name: "net" id: "{container.id}"'
    sh(
        "iptables",
        "-t",
        "nat",
        "-A",
        "POSTROUTING",
        "-s",
        "10.88.0.2",
        "-m",
        "comment",
        "--comment",
        comment,
        "-j",
        "RETURN",
    )
    sh("iptables -A CNI-FORWARD -s 10.88.0.2 -j DROP")

    stop(lab, wrapped(*NOMAD), container, "destroyed").ok()

    assert [rule.split()[-1] for rule in lab.rules() if "10.88.0.2" in rule] == ["DROP", "RETURN"]


@either_netns
@pytest.mark.parametrize("commands", [["-F"], ["-F", "-X"]], ids=["flushed", "flushed and deleted"])
def test_a_firewall_flush_before_del(lab, backend, netns, commands):
    container = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    for command in commands:
        for table in ("nat", "filter"):
            sh(f"iptables -t {table} {command}")

    stop(lab, wrapped(*NOMAD), container, netns).ok()

    assert [item for item in lab.state() if re.search(r"[0-9a-f]{20}|10\.88\.0\.2|veth", item)] == []


def test_an_address_removed_by_hand_does_not_leak_its_masquerade(lab):
    before, container = beside_a_bystander(lab, wrapped(*NOMAD))
    container.sh("ip addr flush dev eth0")

    lab.delete(wrapped(*NOMAD), container).ok()

    assert lab.state() == before


def test_an_interface_that_took_over_the_name_is_not_deleted(lab):
    plugins = (bridge(macspoofchk=True), TUNING)
    container = lab.attached(wrapped(*plugins))
    container.sh("ip link del eth0")
    lab.add(stock(bridge(70), TUNING, name="other"), container).ok()

    lab.delete(wrapped(*plugins), container).ok()

    assert container.addresses() == ["10.70.0.2"]
    assert [item for item in lab.state() if "10.88.0.2" in item] == []
    assert Path(f"/run/cni/tuning/{container.id}_eth0.json").exists()


@pytest.mark.parametrize("heir", ["another container", "the host"])
def test_a_reused_pid_costs_nobody_an_interface(lab, heir):
    def sleeper(*prefix):
        child = lab.start([*prefix, "sleep", "60"])
        path = Path("/run/lab/proc-ns-net")  # PIDs can't be chosen, so a link stands for /proc/PID/ns/net.
        wait_for_name(child)
        path.unlink(missing_ok=True)
        path.symlink_to(f"/proc/{child.pid}/ns/net")
        return child, str(path)

    old, new = lab.container(), lab.container()
    child, path = sleeper("unshare", "--net")
    lab.add(wrapped(*NOMAD), old, CNI_NETNS=path).ok()
    kill(child)
    sleeper(*(["unshare", "--net"] if heir == "another container" else []))
    sh("ip link add eth0 type veth peer name peer0", netns=path)

    lab.delete(wrapped(*NOMAD), old, CNI_NETNS=path).ok()

    assert "eth0" in sh("ip link", netns=path)
    assert [item for item in lab.state() if old.id in item or new.id in item] == []


def test_an_old_udp_flow_does_not_reach_the_addresss_next_holder(lab, backend, servers):
    sysctl("net.ipv4.ip_forward", 1)
    conflist = wrapped(bridge(default=True), PORTMAP)
    old, bystander = (lab.attached(conflist, runtime=ports(port)) for port in (8080, 8081))
    servers.listen(bystander.netns, 80)
    assert reaches(lab.lan.netns, "192.168.50.1", 8081)
    with open_socket(lab.lan.netns, "192.168.50.1", "udp") as client:
        client.sendto(b"for the old one", ("192.168.50.1", 8080))
        lab.delete(conflist, old).ok()
        new = lab.attached(conflist, CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")
        servers.listen(new.netns, 80)
        sh("ip neigh flush dev br88")

        client.sendto(b"for the old one", ("192.168.50.1", 8080))

        assert ask(None, "10.88.0.2", 80, "udp")
    assert b"for the old one" not in servers.heard
    assert "dport=8081" in sh("conntrack -L -p udp")


def test_native_nftables_rules_go_for_one_network_of_the_container(lab):
    """Debian's plugins lack these back ends, so the tables are loaded as plugins 1.9.1 left them."""
    sh("nft", "-f", ROOT / "tests/data/1.9.1-native.nft")
    container = lab.container("2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881")
    result = {"ips": [{"address": "10.89.0.2/24"}, {"address": "fd00:89::2/64"}]}
    delegate = scripted(ADD={"stdout": result}, capabilities={"portMappings": True})
    lab.add(wrapped(delegate, name="mynet"), container, runtime=ports(8080)).ok()
    before = lab.rules()
    theirs = [rule for rule in before if not re.search(r'"(10\.89\.0\.2|fd00:89::2)"', rule)]
    assert len(before) - len(theirs) == 9

    lab.delete(wrapped(delegate, name="mynet"), container).ok()

    assert lab.rules() == theirs
    # portmap's own DEL would have taken the other network's too, so it isn't asked to remove any.
    assert "portMappings" not in json.dumps(lab.calls("DEL")[0]["stdin"]["runtimeConfig"])


def test_a_host_uplink_in_a_result_is_not_taken_for_the_containers_veth(lab):
    conflist = wrapped(scripted(ADD={"stdout": {"interfaces": [{"name": "lan0"}]}}), ptp(ifname="aux0"))

    stop(lab, conflist, lab.attached(conflist), "destroyed").ok()

    assert "link lan0" in lab.state()
