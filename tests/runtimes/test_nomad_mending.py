"""A Nomad node that mends itself: after firewall reloads, and on the built-in network that can't be wrapped."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab.conflists import PORTMAP, bridge, macvlan, wrapped
from tests.lab.firewalls import Firewalld
from tests.lab.host import HOME, sh
from tests.lab.reloads import flush
from tests.lab.traffic import ask, open_socket
from tests.runtimes.harness.node import LOGS, PLUGINS, eventually

HOST, ROUTER = "192.168.50.1", "192.168.50.254"
PORTS = {"lan": 8081, "bridged": 8082}
GROUP = """
  group "NETWORK" {
    network {
      mode = "cni/NETWORK"
      port "http" {
        static = PORT
        to     = 80
      }
    }
    service {
      name         = "web"
      provider     = "nomad"
      port         = "http"
      address_mode = "alloc"
      dynamic "check" {
        for_each = ["alloc", "host"]
        content {
          name         = check.value
          address_mode = check.value
          type         = "http"
          path         = "/index.html"
          interval     = "1s"
          timeout      = "1s"
        }
      }
    }
    task "httpd" {
      driver = "raw_exec"
      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "80", "-h", "ROOT"]
      }
      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
"""


@pytest.fixture
def firewalld(lab):
    return Firewalld(lab)


def serves(netns, port):
    with open_socket(netns, HOST, "tcp") as client, suppress(OSError):
        client.settimeout(0.5)
        client.connect((HOST, port))
        client.send(b"GET /index.html HTTP/1.0\r\n\r\n")
        return b"200 OK" in client.recv(100)
    return False


def test_with_watch_on_every_port_and_check_outlives_a_reload_and_a_flush(firewalld, node, nomad, servers):
    node.configure(wrapped(macvlan(), PORTMAP, name="lan", hostLink={}))
    node.configure(wrapped(bridge(default=True), {"type": "firewall"}, PORTMAP, name="bridged"))
    groups = (GROUP.replace("NETWORK", name).replace("PORT", str(port)) for name, port in PORTS.items())
    job = f'job "web" {{\n{"".join(groups)}}}\n'.replace("ROOT", str(node.rootfs() / "tmp"))
    workloads = nomad.run_file(node.write(HOME / "web.hcl", job), 2)
    (bridged,) = (one for one in workloads if one.reported.startswith("10.88."))
    servers.listen(node.lab.lan.netns, 80)

    def traffic_flows():
        inbound = all(serves(node.lab.lan.netns, port) for port in PORTS.values())
        return inbound and ask(bridged.netns, ROUTER, 80, timeout=0.5) == HOST

    def all_is_well():
        eventually(traffic_flows)
        since = time.time()
        checks = lambda: [check for one in workloads for check in nomad.checks(one)]  # noqa: E731
        eventually(lambda: [c["Status"] == "success" and c["Timestamp"] > since for c in checks()] == [True] * 4)

    all_is_well()
    started, before = [nomad.task(one)["StartedAt"] for one in workloads], node.lab.state()
    firewalld.reload()
    assert not traffic_flows() and "10.88.0.2" not in sh("firewall-cmd --zone=trusted --list-sources")
    assert node.cli("doctor").status == 1

    node.spawn("watch", PLUGINS / "cni-order", "watch")
    all_is_well()
    for name, take_away in (("flush", flush), ("reload", firewalld.reload)):
        take_away()
        began = time.monotonic()
        eventually(traffic_flows)
        print(f"after a {name}, traffic was back in {time.monotonic() - began:.1f} s")
        all_is_well()
        sh("nft add table inet firewalld")  # Its reload fails unless there is a table to delete.

    assert node.lab.state() == before and "10.88.0.2/32" in sh("firewall-cmd --zone=trusted --list-sources")
    assert [(nomad.task(one)["StartedAt"], nomad.task(one)["Restarts"]) for one in workloads] == [
        (at, 0) for at in started
    ]
    node.cli("doctor").ok()
    nomad.stop(*workloads)
    assert [line for line in node.lab.state() if "10.88.0.2" in line or "192.168.50.100" in line] == []
    assert sh("firewall-cmd --zone=trusted --list-sources").split() == []


def test_cleanup_unrecorded_keeps_the_built_in_bridge_network_clean(node, nomad, servers):
    first, second, survivor = nomad.start_many(None, 3)
    servers.listen(survivor.netns, 80)
    port = nomad.host_port(survivor)
    leases = Path("/run/cni/nomad")

    def remains(workload):
        return [line for line in node.lab.state() if workload.id in line or f"{workload.reported}/32" in line]

    def lose_the_netns_of(workload):
        """The plugins' DEL then succeeds, and leaves its masquerade rules."""
        node.run("ip", "netns", "del", workload.id)
        nomad.api(f"allocation/{workload.id}/stop", "POST")
        nomad.wait_for_teardown(workload)
        nomad.running(3)

    kept = remains(survivor)
    node.cli("doctor").ok()
    lose_the_netns_of(first)
    (leases / "172.26.79.9").write_text("")  # As a power loss leaves it.
    for lease in leases.iterdir():
        os.utime(lease, (0, 0))
    assert remains(first) and "--network nomad --unrecorded" in node.cli("doctor").stdout

    node.cli("cleanup", "--network", "nomad", "--unrecorded").ok()

    assert (remains(first), (leases / "172.26.79.9").exists()) == ([], False)
    node.cli("doctor").ok()
    node.spawn("watch", PLUGINS / "cni-order", "watch", "--unrecorded", "nomad", "--interval", "2")
    lose_the_netns_of(second)
    eventually(lambda: f"of nomad/{second.id[:8]}" in (LOGS / "watch.log").read_text())
    assert (remains(second), remains(survivor), len(list(leases.glob("172.*")))) == ([], kept, 3)
    assert ask(node.lab.lan.netns, HOST, port)
