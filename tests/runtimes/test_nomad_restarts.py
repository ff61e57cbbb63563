"""Allocations that outlive their agent, their conflist or their machine's uptime."""

import pytest

from tests.lab.conflists import ptp, wrapped
from tests.lab.host import sh, sysctl
from tests.lab.traffic import reaches
from tests.runtimes.harness.calls import Calls
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.networks import LOGGED, succeeded, with_everything, with_host_link
from tests.runtimes.harness.node import LOGS, eventually


def test_an_agent_restart_checks_the_allocation_and_keeps_it(node, nomad, servers):
    conflist = with_everything()
    node.configure(conflist)
    before = node.baseline(conflist)
    workload = nomad.start("net")
    servers.listen(workload.netns, 80)
    running = node.lab.state()

    nomad.restart_client()

    eventually(lambda: succeeded("CHECK", workload.id))
    assert nomad.running(1) == [workload]
    assert reaches(None, workload.reported, 80)  # So it is the same netns.
    assert node.lab.state() == running
    nomad.stop(workload)
    assert succeeded("ADD", workload.id) == 1 and nomad.task(workload)["Restarts"] == 0
    assert node.lab.state() == before


@pytest.mark.parametrize("driver", ["nomad", "docker_nomad"])
def test_an_agent_restart_after_a_firewall_flush_keeps_the_task_and_restores_its_port(request, node, driver):
    nomad, calls = request.getfixturevalue(driver), Calls(node)
    node.configure(with_host_link())
    sysctl("net.ipv4.ip_forward", 1)
    workload = nomad.start("net", check="alloc")
    nomad.wait_for_health(workload)
    started, port = nomad.task(workload)["StartedAt"], nomad.host_port(workload)
    sh("nft flush ruleset")
    assert not browse(node.lab.lan.netns, "192.168.50.1", port)

    nomad.restart_client()

    eventually(lambda: calls.replies("CHECK"))[0].ok()
    nomad.wait_for_health(workload)
    assert browse(node.lab.lan.netns, "192.168.50.1", port) and browse(None, "192.168.50.1", port)
    assert nomad.running(1) == [workload]
    assert (nomad.task(workload)["StartedAt"], nomad.task(workload)["Restarts"]) == (started, 0)
    nomad.stop(workload)
    assert len(calls.replies("ADD")) == 1
    traces = (workload.id, workload.reported, "link cnio-", "file ")
    assert [line for line in node.lab.state() if any(trace in line for trace in traces)] == []


def test_after_a_reboot_the_same_allocation_comes_back_with_one_set_of_leases(node, nomad, servers):
    node.configure(with_everything())
    old = nomad.start("net")

    node.reboot()
    assert [row["state"] for row in node.cli("list", "--json").ok()] == ["dead"]
    nomad.start_agents()

    eventually(lambda: succeeded("ADD", old.id) == 2)
    addresses = node.addresses(old)
    eventually(lambda: [(one.id, [one.reported]) for one in nomad.running(1)] == [(old.id, addresses["eth0"])])
    servers.listen(old.netns, 80)
    assert reaches(None, addresses["eth0"][0], 80)
    leases = [line.split()[1].rpartition("/")[2] for line in node.lab.state() if "/networks/" in line]
    assert sorted(leases) == sorted(addresses["eth0"] + addresses["aux0"])
    nomad.stop(old)
    assert [line for line in node.lab.state() if old.id in line or line.startswith("file")] == []


def test_a_conflist_edited_between_start_and_stop_leaks_nothing(node, nomad):
    conflist = with_everything()
    node.configure(conflist)
    before = node.baseline(conflist)
    workload = nomad.start("net")
    new_log = LOGS / "edited.log"

    node.configure(wrapped(ptp(), **LOGGED | {"logFile": str(new_log)}))
    nomad.restart_client()  # Until then, Nomad uses the conflist that the allocation started with.
    eventually(lambda: succeeded("CHECK", workload.id, new_log))
    nomad.stop(workload)

    assert succeeded("DEL", workload.id, new_log) and not succeeded("ADD", workload.id, new_log)
    assert node.lab.state() == before
