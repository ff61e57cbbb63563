"""Nomad's Docker driver, where dockerd owns the netns and the FORWARD policy is DROP."""

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, wrapped
from tests.lab.host import sh
from tests.runtimes.harness.calls import Calls
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.networks import with_everything, with_host_link
from tests.runtimes.harness.node import eventually
from tests.runtimes.harness.nomad import DockerNomad

HOST = "192.168.50.1"


def serves(node, port):
    """Whether that host port answers the LAN and the host."""
    return all(browse(netns, HOST, port) for netns in (node.lab.lan.netns, None))


def start(node, nomad, conflist, check="alloc"):
    """A healthy web server, and the state before it."""
    node.configure(conflist)
    before = node.baseline(conflist)
    workload = nomad.start("net", check)
    nomad.wait_for_health(workload)
    return workload, before


def test_a_linked_task_serves_through_restarts_of_the_client_dockerd_and_its_pause_container(node, versioned_bridge):
    nomad, calls = DockerNomad(node, live_restore=True), Calls(node)
    workload, before = start(node, nomad, with_host_link())
    port, running = nomad.host_port(workload), node.lab.state()
    assert [workload.reported] == node.addresses(workload)["eth0"] == ["192.168.50.101"]
    assert "-P FORWARD DROP" in sh("iptables -S FORWARD") and serves(node, port)
    assert "pause" in node.run("ps", "-eo", "comm").split()

    def serves_on():
        nomad.wait_for_health(workload)
        assert serves(node, port) and node.lab.state() == running

    nomad.restart_client()
    eventually(lambda: calls.replies("CHECK"))[0].ok()
    serves_on()

    nomad.stop_client()  # A client that loses dockerd restarts its tasks, even those that live on.
    nomad.docker.stop()
    nomad.docker.start()
    nomad.start_client()
    eventually(lambda: calls.replies("CHECK")[1:])[0].ok()
    serves_on()

    nomad.kill_pause(workload)
    serves_on()

    nomad.stop(workload)
    assert len(calls.replies("ADD")) == 1 and nomad.task(workload)["Restarts"] == 0
    assert node.lab.state() == before


def test_the_macvlan_is_registered_while_a_second_bridge_carries_the_host_port(node, docker_nomad):
    # Without masqAll, the task would answer the LAN by its macvlan.
    second = [{**plugin, "ifname": "aux0"} for plugin in (bridge(), FIREWALL, {**PORTMAP, "masqAll": True})]
    workload, before = start(node, docker_nomad, wrapped(macvlan(), *second), check="host")
    port = docker_nomad.host_port(workload)

    assert node.addresses(workload) == {"eth0": [workload.reported], "aux0": ["10.88.0.3"]}
    assert browse(node.lab.lan.netns, workload.reported) == "192.168.50.254"
    assert browse(None, HOST, port)
    accept = "DOCKER-USER -m conntrack --ctstate DNAT -j ACCEPT"  # The firewall plugin admits no new connection.
    sh(f"iptables -I {accept}")
    assert serves(node, port)
    sh(f"iptables -D {accept}")
    docker_nomad.stop(workload)
    assert node.lab.state() == before


def test_an_allocation_that_dockerd_takes_down_with_it_leaves_nothing(node, docker_nomad):
    workload, before = start(node, docker_nomad, with_everything())
    assert [workload.reported] == node.addresses(workload)["eth0"] and serves(node, docker_nomad.host_port(workload))

    docker_nomad.docker.stop()
    eventually(lambda: docker_nomad.status(workload) == "failed")
    docker_nomad.docker.start()

    docker_nomad.wait_for_teardown(workload)
    assert node.lab.state() == before


@pytest.mark.parametrize("by_docker", [False, True], ids=["pause restarted", "pause stopped"])
def test_a_new_netns_for_a_task_that_runs_on_in_the_old_one_is_refused(node, docker_nomad, by_docker):
    """If that ADD worked, the allocation would be "running" with no network, and Nomad wouldn't replace it."""
    calls = Calls(node)
    workload, before = start(node, docker_nomad, with_host_link())
    port, running = docker_nomad.host_port(workload), node.lab.state()
    docker_nomad.kill_pause(workload, by_docker)

    with calls.holding("ADD"):
        docker_nomad.restart_client()
        eventually(lambda: calls.replies("ADD")[1:])[0].error(7)
        assert node.lab.state() == running and serves(node, port)

    eventually(lambda: docker_nomad.status(workload) == "failed")
    docker_nomad.wait_for_teardown(workload)
    assert {reply.status for reply in calls.replies("DEL")} == {0}
    assert node.lab.state() == before


def test_without_its_pause_container_an_attachment_lives_as_long_as_its_task(node, docker_nomad):
    workload, before = start(node, docker_nomad, with_host_link())
    port, running = docker_nomad.host_port(workload), node.lab.state()

    def listed():
        (row,) = (row for row in node.cli("list", "--json").ok() if row["containerID"] == workload.id)
        return row["state"], row["verified"]

    docker_nomad.kill_pause(workload)

    assert listed() == ("live", True)
    assert "cleanup-hidden" not in [finding["id"] for finding in node.cli("cleanup", "--json").ok()["findings"]]
    assert node.lab.state() == running and serves(node, port)

    docker_nomad.stop_client()  # Or it would restart the task.
    docker_nomad.kill_task(workload)

    eventually(lambda: listed() == ("dead", True))
    node.cli("cleanup").ok()
    # The runtime's own cache stays until its DEL.
    assert [line for line in node.lab.state() if "/var/lib/cni/results/" not in line] == before
