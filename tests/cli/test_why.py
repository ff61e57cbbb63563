"""`why` on each kind of network: it names the path that it took, and its remedy is one that the network can follow."""

import re

import pytest

from tests.lab.conflists import bridge, chained, job, macvlan, stock, wrapped
from tests.lab.host import HOME, saved, sh
from tests.lab.product import STOCK_PLUGINS

GATEWAY = "10.88.0.1"


def why(lab, query, port):
    reply = lab.cli("why", query, port, "--json")
    return reply.status, reply.json["findings"]


def start(lab, mode, plugin):
    """Attach a container by one plugin, on a network that uses cni-order in this way."""
    if mode == "third party":  # As flannel does, it has the bridge plugin do its work.
        (HOME / "plugins/overlay").symlink_to(f"{STOCK_PLUGINS}/{plugin['type']}")
        plugin = {**plugin, "type": "overlay"}
    conflist = {"adopted": stock, "chained": chained}.get(mode, wrapped)(plugin)
    container = lab.attached(conflist)
    if mode == "adopted":
        lab.cache(conflist, container)
        lab.cli("adopt", "net").ok()
    return container


@pytest.mark.parametrize("mode", ["wrapped", "adopted", "chained", "third party"])
def test_on_a_bridge_the_gateway_is_tried_and_no_link_is_advised(lab, servers, mode):
    container = start(lab, mode, bridge())
    servers.listen(None, 8200, ["127.0.0.1"])

    for port in ("127.0.0.1:8200", "8200"):
        status, (finding,) = why(lab, container.id, port)
        assert (status, GATEWAY in finding["remedy"], "hostLink" in finding["remedy"]) == (1, True, False)
    servers.listen(None, 8200, [GATEWAY])

    status, (finding,) = why(lab, container.id, "8200")
    assert (status, finding["message"].endswith(f"reaches 8200/tcp at {GATEWAY} by eth0")) == (0, True)


@pytest.mark.parametrize(
    ("mishap", "blamed"),
    [("ip link set {veth} nomaster", "repair-needed"), ("ip link set br88 down", "interface-down")],
)
def test_a_broken_path_is_not_taken_for_a_firewall(lab, servers, mishap, blamed):
    container = lab.attached(wrapped(bridge()))
    servers.listen(None, 8200)

    sh(mishap.format(veth=re.search(r"veth\w{8}", sh("ip -br link"))[0]))

    assert [finding["id"] for finding in why(lab, container.id, "8200")[1]] == [blamed]


def test_on_a_bridge_that_is_no_gateway_the_hosts_address_there_is_tried(lab, servers):
    container = lab.attached(chained(bridge(isGateway=False, ipMasq=False)))
    sh("ip addr add 10.88.0.99/16 dev br88")
    servers.listen(None, 8200)

    status, (finding,) = why(lab, container.id, "8200")

    assert (status, "at 10.88.0.99 by eth0" in finding["message"]) == (0, True)


@pytest.mark.parametrize(
    ("mode", "advice"), [("wrapped", "Add hostLink"), ("adopted", "wrap --host-link"), ("chained", '"delegates"')]
)
def test_a_macvlan_is_told_how_its_network_can_get_a_link(lab, servers, mode, advice):
    container = start(lab, mode, macvlan())
    servers.listen(None, 8200)

    for port in ("8200", "192.168.50.1:8200"):
        status, (finding,) = why(lab, container.id, port)
        assert (status, finding["id"], advice in finding["remedy"]) == (1, "not-allowed", True)


def test_a_listener_on_the_loopback_needs_a_service_and_no_entry_in_allow(lab, servers):
    container = lab.attached(wrapped(macvlan(), hostLink={"allow": []}))
    servers.listen(None, 8200, ["127.0.0.1"])
    _, (finding,) = why(lab, container.id, "8200")

    services = dict(re.findall(r'"(\S+)": "(\S+)" to hostLink.services', finding["remedy"]))
    lab.cli("apply", saved(wrapped(macvlan(), hostLink={"allow": [], "services": services}))).ok()

    assert why(lab, container.id, "8200")[0] == 0


def test_a_second_interfaces_gateway_is_not_judged_by_the_link(lab):
    container = lab.attached(wrapped(macvlan(), bridge(ifname="net1"), hostLink={"allow": []}))

    _, (finding,) = why(lab, container.id, f"{GATEWAY}:8200")

    assert (finding["id"], "by net1" in finding["message"]) == ("no-listener", True)


def test_each_container_of_a_workload_needs_one_attachment_that_works(lab, servers):
    servers.listen(None, 8200)
    first = lab.attached(wrapped(macvlan()), **job("db"))
    lab.add(wrapped(bridge(), name="inner"), first, ifname="net1", **job("db")).ok()
    lab.attached(wrapped(macvlan()), **job("db")).destroy()

    status, (finding,) = why(lab, "db", "8200")
    subject = [finding[key] for key in ("network", "containerID", "ifname", "workload")]
    assert (status, subject) == (0, ["inner", first.id, "net1", "db/group"])

    second = lab.attached(wrapped(macvlan()), **job("db"))
    status, findings = why(lab, "db", "8200")
    verdicts = {finding["containerID"]: finding["id"] for finding in findings}
    assert (status, verdicts) == (1, {first.id: "path-open", second.id: "not-allowed"})

    lab.attached(wrapped(macvlan()), **job("db", "prod"))
    assert "name one" in lab.cli("why", "db", "8200").stderr
