"""Two Nomad clients on one LAN with the same conflist, and jobs that Nomad derives from another."""

import tempfile
from contextlib import closing
from functools import partial

import pytest

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import sh
from tests.lab.switch import Switch
from tests.runtimes.harness.images import browse, web_server
from tests.runtimes.harness.node import ROOTFS, Node, eventually
from tests.runtimes.harness.nomad import Nomad

SERVER, ADDRESS = "192.168.50.1", "192.168.50.53"
NETWORK = wrapped(macvlan(), PORTMAP, workloads=[{"match": {"namespace": "default", "name": "web*"}, "ips": [ADDRESS]}])


@pytest.fixture
def second(lab):
    """Another node on the lab's LAN, and the function that runs a block there. Ask for it before `node`."""
    with closing(Switch(lab)) as switch, tempfile.TemporaryDirectory(prefix="cni-order-node-") as disk:
        entered = switch.node().entered
        with entered() as other_lab:
            machine = Node(other_lab, disk)
            machine.boot()
        yield machine, entered
        with entered():
            machine.close()


def test_a_job_takes_its_address_along_when_its_node_is_drained_and_a_second_copy_is_refused(second, node):
    (other_node, on_the_other), lan = second, node.lab.lan.netns
    node.configure(NETWORK)
    nomad = Nomad(node, server=SERVER)
    first = nomad.start("net", check="alloc")
    (first_node,) = (item["ID"] for item in nomad.api("nodes"))
    with on_the_other():
        other_node.configure(NETWORK)
        web_server(other_node, ROOTFS)  # The job needs its files here too.
        Nomad(other_node, server=SERVER).start_client(nodes=2)
    eventually(partial(browse, lan, ADDRESS))
    mac = node.run("nsenter", f"--net={first.netns}", "ip", "-j", "link", "show", "eth0")[0]["address"]

    elsewhere = {"LTarget": "${node.unique.id}", "Operand": "!=", "RTarget": first_node}
    nomad.submit("net", 1, name="web-copy", Constraints=[elsewhere])

    (failed,) = eventually(lambda: [alloc for alloc in nomad.api("allocations") if alloc["ClientStatus"] == "failed"])
    assert f"{ADDRESS} is held by {mac}" in str(failed["TaskStates"])
    assert nomad.status(first) == "running" and browse(lan, ADDRESS, timeout=1)

    nomad.api(f"node/{first_node}/drain", "POST", {"DrainSpec": {"Deadline": 10**9}})

    moved = eventually(partial(running_elsewhere, nomad, "web", first_node))
    with on_the_other():
        eventually(partial(sh, "ss -Hlt sport = 80", netns=f"/run/netns/{moved}"))  # Traffic would refresh the LAN.
        assert other_node.cli("show", "web", "--json").ok()["primary"] == ADDRESS
    assert browse(lan, ADDRESS, timeout=1)


def running_elsewhere(nomad, job, node_id):
    """The ID of an allocation of the job that runs on another node than this one, or None."""
    running = (alloc for alloc in nomad.api(f"job/{job}/allocations") if alloc["ClientStatus"] == "running")
    return next((alloc["ID"] for alloc in running if alloc["NodeID"] != node_id), None)


def test_a_dispatched_and_a_periodic_job_match_and_are_found_by_their_parents_name(node, nomad):
    reserved = {"backup": ADDRESS, "nightly": "192.168.50.54"}
    entries = [{"match": {"namespace": "default", "name": name}, "ips": [ip]} for name, ip in reserved.items()]
    node.configure(wrapped(macvlan(), PORTMAP, workloads=entries))
    nomad.start_agents()
    batch = {"network": "net", "count": 1, "Type": "batch"}
    nomad.submit(name="backup", ParameterizedJob={"Payload": "optional"}, **batch)
    nomad.submit(name="nightly", Periodic={"Enabled": True, "SpecType": "cron", "Spec": "0 0 29 2 *"}, **batch)

    nomad.cli("job", "dispatch", "-detach", "backup")
    nomad.cli("job", "periodic", "force", "-detach", "nightly")

    eventually(lambda: [row["state"] for row in node.cli("list", "--json").ok()] == ["live"] * 2)
    shown = {name: node.cli("show", f"default/{name}", "--json").ok() for name in reserved}
    assert {name: details["primary"] for name, details in shown.items()} == reserved
    assert shown["backup"]["workload"].startswith("backup/dispatch-")
    assert shown["nightly"]["workload"].startswith("nightly/periodic-")
