"""Nomad: its fingerprint of us, and the example job."""

import json

from tests.lab.conflists import macvlan, wrapped
from tests.lab.dhcp import advertise
from tests.lab.product import ROOT
from tests.runtimes.harness.node import eventually

EXAMPLES = ROOT / "netconf-examples"


def host_link_example(node):
    node.lab.uplink("eth0.50", ["10.50.0.2/24"], ["10.50.0.1/24"])
    return json.loads((EXAMPLES / "host-link.conflist").read_text())


def test_nomad_fingerprints_our_version(node, nomad):
    version = node.cli("--version").ok().split()[1]

    nomad.start_agents()

    assert nomad.attributes()["plugins.cni.version.cni-order"] == version


def test_the_example_job_passes_its_health_check_over_the_host_link(node, nomad):
    node.configure(host_link_example(node))

    (workload,) = nomad.run_file(EXAMPLES / "web.nomad.hcl")

    assert [workload.reported] == node.addresses(workload)["eth0"] == ["10.50.0.100"]
    assert eventually(lambda: [check for check in nomad.checks(workload) if check["Status"] == "success"])
    assert [row["workload"] for row in node.cli("list", "--json").ok()] == ["web/web"]


def test_without_a_host_link_the_host_cannot_check_the_example_job(node, nomad):
    conflist = host_link_example(node)
    del conflist["plugins"][0]["hostLink"]
    node.configure(conflist)

    (workload,) = nomad.run_file(EXAMPLES / "web.nomad.hcl")

    url = f"http://{workload.reported}:8080/"
    eventually(lambda: node.call("nsenter", "--net=/run/netns/far-eth0.50", "busybox", "wget", "-qO-", url).stdout)
    (first,) = eventually(lambda: nomad.checks(workload))
    later = eventually(lambda: [c for c in nomad.checks(workload) if c["Timestamp"] > first["Timestamp"]])
    assert later[0]["Status"] == "failure" and url in later[0]["Output"]


def test_nomad_registers_the_routers_address_and_the_host_reaches_it(node, nomad):
    advertise(node.lab)
    node.configure(wrapped(macvlan(ipam={}), slaac=True, hostLink={}))

    workload = nomad.start("net", check="alloc")

    assert workload.reported.startswith("fd00:50::") and workload.reported in node.addresses(workload)["eth0"]
    nomad.wait_for_health(workload)
