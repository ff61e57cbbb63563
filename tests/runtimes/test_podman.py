"""podman's own ways of using a network."""

import json

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, scripted, wrapped
from tests.lab.host import HOME, sh, sysctl
from tests.lab.traffic import ask, reaches
from tests.runtimes.harness.networks import LOGGED, succeeded, with_everything, with_host_link
from tests.runtimes.harness.node import CONFLISTS, PLUGINS

HOST = "192.168.50.1"
# A reload asks for the name, MAC and addresses of one of the result's sandbox interfaces, picked at random.
RELOADS = 16


def test_a_requested_address_goes_to_the_primary_alone_and_gets_the_published_port(node, podman, servers):
    node.configure(with_everything())

    workload = podman.start("net", "--ip=192.168.50.177", "--publish=8080:80")

    assert workload.reported == "192.168.50.177"
    assert node.addresses(workload) == {"eth0": ["192.168.50.177"], "aux0": ["10.88.0.2"], "host0": ["192.168.50.177"]}
    servers.listen(workload.netns, 80)
    assert ask(None, HOST, 8080)


@pytest.mark.parametrize("keys", [{}, {"capabilities": {"ips": True}}], ids=["undeclared", "declared"])
def test_two_requested_addresses_are_granted_whether_or_not_the_delegate_declares_ips(node, podman, keys):
    """podman sends them as the capability `ips`, which it gives to the first plugin unasked."""
    node.configure(wrapped(macvlan(dual=True, **keys), bridge(ifname="aux0")))

    workload = podman.start("net", "--ip=192.168.50.177", "--ip6=fd00:50::177")

    assert node.addresses(workload) == {"eth0": ["192.168.50.177", "fd00:50::177"], "aux0": ["10.88.0.2"]}


def test_a_published_port_reaches_a_macvlan_container_from_the_lan_and_the_host(node, podman, servers):
    sysctl("net.ipv4.ip_forward", 1)
    conflist = with_host_link()
    node.configure(conflist)
    before = node.baseline(conflist)

    workload = podman.start("net", "--publish=8080:80/tcp", "--publish=8080:80/udp")

    servers.listen(workload.netns, 80)
    assert reaches(node.lab.lan.netns, HOST, 8080) and reaches(None, HOST, 8080)
    podman.stop(workload)
    assert node.lab.state() == before


def test_network_reload_mends_a_flushed_firewall_and_keeps_the_address(node, podman, servers):
    node.configure(with_everything())
    workload = podman.start("net", "--publish=8080:80")
    servers.listen(workload.netns, 80)
    mac = podman.settings(workload.id)["Networks"]["net"]["MacAddress"]
    sh("nft flush ruleset")
    assert not ask(node.lab.lan.netns, HOST, 8080, timeout=0.5)

    for _ in range(RELOADS):
        podman.run("network", "reload", workload.id)

    assert (succeeded("DEL", workload.id), succeeded("ADD", workload.id)) == (RELOADS, RELOADS + 1)
    settings = podman.settings(workload.id)["Networks"]["net"]
    assert (settings["IPAddress"], settings["MacAddress"]) == (workload.reported, mac)
    assert node.addresses(workload)["eth0"] == [workload.reported]
    assert ask(node.lab.lan.netns, HOST, 8080)
    podman.stop(workload)
    assert [line for line in node.lab.state() if workload.id in line or line.startswith("file")] == []


def test_two_networks_on_one_container_come_and_go_separately(node, podman, servers):
    conflists = with_host_link(), wrapped(bridge(), FIREWALL, PORTMAP, name="back", **LOGGED)
    for conflist in conflists:
        node.configure(conflist)
    before = node.baseline(*conflists)

    workload = podman.start("net", "--network=back")

    reported = {name: one["IPAddress"] for name, one in podman.settings(workload.id)["Networks"].items()}
    assert reported == {"net": "192.168.50.101", "back": "10.88.0.3"}
    servers.listen(workload.netns, 80)
    assert reaches(None, reported["net"], 80) == "169.254.1.1"
    assert reaches(None, reported["back"], 80) == "10.88.0.1"
    podman.run("network", "disconnect", "back", workload.id)
    assert sorted(node.addresses(workload).values()) == [[reported["net"]]] * 2  # The link has a copy.
    assert reaches(None, reported["net"], 80) == "169.254.1.1"
    podman.stop(workload)
    assert node.lab.state() == before


def test_cleanup_removes_what_podman_never_will_once_the_netns_is_destroyed(node, podman):
    conflist = with_everything()
    node.configure(conflist)
    before = node.baseline(conflist)
    workload = podman.start("net", "--publish=8080:80")

    node.run("ip", "netns", "del", workload.netns.rpartition("/")[2])
    podman.stop(workload)
    assert not succeeded("DEL", workload.id)
    assert any("CNI-DN-" in line and workload.id in line for line in node.lab.state())

    node.cli("cleanup").ok()

    podmans_own = f"file /var/lib/cni/results/net-{workload.id}-eth0"
    assert [line for line in node.lab.state() if line != podmans_own] == before


@pytest.mark.parametrize("made", [True, False], ids=["the interface exists", "there is none"])
def test_a_container_starts_though_its_delegate_lists_no_interface(node, podman, made):
    (PLUGINS / "scripted").symlink_to(HOME / "plugins/scripted")
    reporting = scripted(ADD={"stdout": {"ips": [{"address": "192.168.50.100/24"}]}})
    node.configure(wrapped(*[macvlan()] * made, reporting))

    workload = podman.start("net")

    assert workload.reported == ("192.168.50.100" if made else "")
    podman.stop(workload)


@pytest.mark.parametrize("options", [[], ["--driver=macvlan", "--opt=parent=lan0", "--subnet=10.89.0.0/24"]], ids=str)
def test_podman_keeps_the_subnet_and_bridge_of_its_own_network_for_it_once_that_is_wrapped(node, podman, options):
    podman.run("network", "create", *options, "first")
    file = CONFLISTS / "first.conflist"
    node.write(file, json.dumps(node.cli("wrap", file).ok()))

    podman.run("network", "create", "second")

    first, second = podman.run("network", "inspect", "first", "second")
    assert first["subnets"] != second["subnets"] and first["network_interface"] != second["network_interface"]
    workload = podman.start("first")
    assert [row["containerID"] for row in node.cli("list", "--json").ok()] == [workload.id]
    assert node.addresses(workload) == {"eth0": [workload.reported]}


def test_a_requested_address_that_would_cost_the_published_port_is_refused_with_the_remedy(node, podman, servers):
    options = ("--ip=10.88.0.77", "--publish=8080:80")
    node.configure(wrapped(bridge(default=True), PORTMAP))
    podman.stop(podman.start("net", "--publish=8080:80"))

    with pytest.raises(AssertionError, match=r"ips\W+ true, \W+portMappings\W+ true"):
        podman.start("net", *options)

    node.configure(wrapped(bridge(default=True), PORTMAP, capabilities={"ips": True, "portMappings": True}))
    workload = podman.start("net", *options)
    servers.listen(workload.netns, 80)
    assert workload.reported == "10.88.0.77" and ask(None, HOST, 8080)
