"""Nomad and a stock Consul agent, with the example network and job. Neither talks to anything outside the node."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from tests.lab.namespaces import inside
from tests.lab.product import ROOT
from tests.lab.tools import fetched
from tests.runtimes.harness import nomad as harness
from tests.runtimes.harness.node import eventually

EXAMPLES = ROOT / "netconf-examples"


def consul(path, address="127.0.0.1"):
    """None while the agent can't answer."""
    with suppress(OSError, ValueError), closing(HTTPConnection(address, 8500, timeout=10)) as connection:
        connection.request("GET", f"/v1/{path}")
        return json.load(connection.getresponse())
    return None


def start_consul(node):
    agent = fetched("consul-bullseye/usr/bin/consul")
    node.spawn("consul", agent, "agent", "-dev", "-hcl", "disable_update_check = true", "-log-level", "info")


def test_consul_checks_the_macvlan_address_and_the_job_finds_the_service_by_dns(node, nomad, monkeypatch):
    node.lab.uplink("eth0.60", theirs=["10.60.0.1/24"])
    node.configure(json.loads((EXAMPLES / "host-link-consul.conflist").read_text()))
    start_consul(node)
    eventually(lambda: consul("status/leader"))
    monkeypatch.setattr(harness, "CLIENT", harness.CLIENT.replace(",consul,", ","))  # The fingerprint of that agent.
    nomad.start_agents()

    nomad.cli("job", "run", "-detach", EXAMPLES / "consul.nomad.hcl")

    (healthy,) = eventually(lambda: consul("health/service/web?passing"))
    assert (healthy["Service"]["Address"], healthy["Service"]["Port"]) == ("10.60.0.100", 8080)
    assert [check["Type"] for check in healthy["Checks"] if check["ServiceName"] == "web"] == ["http"]
    (allocation,) = nomad.api("job/web/allocations")
    log = Path(f"/var/lib/nomad/client/alloc/{allocation['ID']}/alloc/logs/lookup.stdout.0")
    eventually(lambda: log.exists() and "web.service.consul\nAddress: 10.60.0.100" in log.read_text())
    with inside(f"/run/netns/{allocation['ID']}"):
        assert "web" in consul("catalog/services", "169.254.1.1")
