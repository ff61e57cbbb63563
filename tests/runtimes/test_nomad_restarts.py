"""Allocations that outlive their agent, their conflist or their machine's uptime."""

from tests.lab.conflists import ptp, wrapped
from tests.lab.traffic import reaches
from tests.runtimes.harness.networks import LOGGED, succeeded, with_everything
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
