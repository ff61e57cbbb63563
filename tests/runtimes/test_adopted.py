"""Networks with no file to wrap, from each runtime's own cache."""

from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, stock
from tests.lab.host import sh, wait_until
from tests.lab.reloads import troubles
from tests.lab.traffic import ask
from tests.runtimes.harness.containerd import Cri, Ctr
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.node import LOGS, PLUGINS, eventually
from tests.runtimes.harness.podman import Podman

HOST, LAN = "192.168.50.1", "192.168.50.254"


def flush():
    """As a reload does, it leaves Docker's policy of DROP."""
    for table in ("filter", "nat"):
        sh(f"iptables -t {table} -F"), sh(f"iptables -t {table} -X")


def cni_rules(node):
    return [rule for rule in node.lab.rules() if "CNI-" in rule or "NOMAD-" in rule]


def test_nomads_built_in_bridge_under_the_docker_driver(node, docker_nomad, servers):
    nomad, lan = docker_nomad, node.lab.lan.netns
    web = nomad.start(None, check="alloc")
    nomad.wait_for_health(web)
    port, rules = nomad.host_port(web), cni_rules(node)
    servers.listen(lan, 7000)
    flush()
    node.cli("repair").ok()
    doctor = node.cli("doctor", "--json")
    assert (cni_rules(node), "rules-lost" in troubles(doctor), "adopt nomad" in doctor.stdout) == ([], True, True)

    node.cli("adopt", "nomad").ok()
    assert [(row["workload"], row["primary"]) for row in node.cli("list", "--json").ok()] == [
        ("web/group", web.reported)
    ]
    node.spawn("watch", PLUGINS / "cni-order", "watch")
    for _ in range(2):  # As it starts, and then on an event.
        flush()
        wait_until(lambda: cni_rules(node) == rules, 60, pause=0.2)
        assert "-P FORWARD DROP" in sh("iptables -S FORWARD")
        assert (browse(lan, HOST, port), ask(web.netns, LAN, 7000)) == (LAN, HOST)
    node.cli("doctor").ok()

    before = node.lab.state()
    for wave in range(5):
        names = [f"job{wave}-{number}" for number in range(10)]
        for name in names:
            nomad.submit(None, 1, name=name)
        started = [nomad.running(1, name)[0] for name in names]
        if wave % 2:  # So that rules are being restored as the DELs run.
            sh("iptables -t nat -F CNI-HOSTPORT-DNAT")
        for name in names:
            nomad.api(f"job/{name}", "DELETE")
        nomad.wait_for_teardown(*started)
        assert {nomad.status(one) for one in started} == {"complete"}
    with suppress(AssertionError):  # The next line shows what differs.
        wait_until(lambda: node.lab.state() == before, 60, pause=0.2)
    assert node.lab.state() == before
    assert not any(word in (LOGS / "nomad-client.log").read_text() for word in ("cni.Remove", "configure network"))

    nomad.kill_pause(web, by_docker=True)
    nomad.stop(web)
    eventually(lambda: not sh("ip -o link show master nomad"))
    # Its DEL has failed, for want of a netns. `watch` had restored its rules, so it doesn't wait for the lease to age.
    wait_until(lambda: not Path("/run/cni/nomad", web.reported).exists(), 60)
    left = [line for line in node.lab.state() if web.id in line or f"{web.reported}/32" in line]
    assert left == [f"file /var/lib/cni/results/nomad-{web.id}-eth0"]


@pytest.mark.parametrize("runtime_type", [Podman, Cri, Ctr])
def test_podmans_and_containerds_networks(node, servers, runtime_type):
    conflist = stock(bridge(default=True), FIREWALL, PORTMAP)
    node.configure(conflist)
    runtime, before = runtime_type(node), node.baseline(conflist)
    options = ["--name=pihole", "--publish=8080:80"] * (runtime_type is Podman)
    workload = runtime.start("net", *options)
    own = [rule for rule in cni_rules(node) if rule not in before]
    node.cli("adopt", "net").ok()
    (row,) = node.cli("list", "--json").ok()
    assert (row["primary"], row["workload"]) == (
        workload.reported,
        {Podman: "pihole", Cri: "shop/web"}.get(runtime_type),
    )
    flush()

    node.cli("repair").ok()

    assert own and set(own) <= set(cni_rules(node))
    if runtime_type is not Ctr:  # That has no ports, and its netns no path that we can see.
        servers.listen(workload.netns, 80)
        assert ask(node.lab.lan.netns, HOST, 8080)
    runtime.stop(workload)
    eventually(lambda: len(sh("ip -o link show master br88").splitlines()) == 1)
    node.cli("cleanup").ok()
    assert set(own).isdisjoint(cni_rules(node))
