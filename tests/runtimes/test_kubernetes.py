"""A Kubernetes node: the kubelet's probes, host ports, and kube-proxy's Services."""

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, wrapped
from tests.lab.traffic import reaches
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.kubernetes import ADDRESS, CLUSTER_IPS
from tests.runtimes.harness.networks import with_host_link
from tests.runtimes.harness.node import eventually


def without_kubernetes(state):
    return [line for line in state if "KUBE-" not in line]


@pytest.mark.parametrize("proxy_mode", ["iptables", "nftables"])
@pytest.mark.parametrize(
    ("conflist", "subnet"),
    [(with_host_link(), "192.168.50."), (wrapped(bridge(default=True), FIREWALL, PORTMAP), "10.88.")],
    ids=["hostLink", "bridge"],
)
def test_a_pod_passes_its_probe_is_reached_every_way_and_leaves_nothing(
    node, kubernetes, servers, conflist, subnet, proxy_mode
):
    node.configure(conflist)
    before = node.baseline(conflist)
    cluster = kubernetes(proxy_mode)

    web, client = cluster.start_many("web", "client", host_ports={"web": 8080})
    service = cluster.expose(web)

    assert [web.reported] == node.addresses(web)["eth0"] and web.reported.startswith(subnet)
    assert {row["workload"] for row in node.cli("list", "--json").ok()} == {"default/web", "default/client", None}
    assert browse(client.netns, web.reported) == client.reported
    for netns in (None, node.lab.lan.netns):
        assert browse(netns, ADDRESS, 8080) and browse(netns, ADDRESS, service.node_port)
    servers.listen(web.netns, 81)
    assert browse(None, service.cluster_ip) and reaches(None, service.cluster_ip, 81)
    node.cli("doctor").ok()

    cluster.stop(web, client)

    assert without_kubernetes(node.lab.state()) == before
    eventually(lambda: not cluster.proxies(web))


@pytest.mark.parametrize("proxy_mode", ["iptables", "nftables"])
def test_a_linked_pod_reaches_the_service_of_another_on_its_node_and_its_own(node, kubernetes, servers, proxy_mode):
    node.configure(wrapped(macvlan(), PORTMAP, hostLink={"allow": "any", "routes": [CLUSTER_IPS]}))
    cluster = kubernetes(proxy_mode)
    web, client = cluster.start_many("web", "client")
    service = cluster.expose(web)
    servers.listen(web.netns, 81)

    for pod in (client, web):
        assert browse(pod.netns, service.cluster_ip) == "169.254.1.1"
        assert reaches(pod.netns, service.cluster_ip, 81) == "169.254.1.1"
    node.cli("doctor").ok()
