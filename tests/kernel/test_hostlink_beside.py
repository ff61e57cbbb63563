"""A host link beside a container's other interfaces, as in a pod under Multus."""

import json

import pytest

from tests.lab.conflists import PORTMAP, bridge, ports, stock, wrapped
from tests.lab.host import saved, sh, sysctl
from tests.lab.multus import ROUTED, pod, route_like_calico, second_network
from tests.lab.reloads import troubles
from tests.lab.traffic import is_refused, reaches

HOST = ("192.168.50.1", "fd00:50::1")
NET1 = ("192.168.50.100", "fd00:50::100")
NET2 = ("192.168.50.150", "fd00:50::150")
ALLOW = ["8200/tcp", "8200/udp"]
SERVICES = "10.96.0.0/16"


def linked(dual=True, name="lan", start=100, **link):
    return second_network(dual=dual, name=name, start=start, hostLink={"allow": ALLOW, **link})


def routing(container):
    return [container.sh(f"ip {family} {what}") for family in ("-4", "-6") for what in ("rule", "route show table all")]


def remedy(reply):
    """The keys that a refusal gives."""
    return json.loads("{" + reply.error(7).partition(", set ")[2] + "}")


@pytest.fixture
def calico_pod(lab, servers):
    container = lab.container()
    route_like_calico(container)
    servers.listen(container.netns, 80)
    servers.listen(None, 8200)
    servers.listen(None, 22)
    lab.wait_for_ipv6()
    return container


def answers_the_host(*addresses):
    return all(reaches(None, address, 80, source=HOST[":" in address], timeout=5) for address in addresses)


@pytest.mark.parametrize("strict", [0, 1])
def test_under_calico_the_refusal_gives_keys_with_which_both_addresses_answer(lab, servers, calico_pod, strict):
    sysctl("net.ipv4.conf.all.rp_filter", strict, calico_pod.netns)
    refused = lab.add(linked(), calico_pod, **pod("web"))
    assert remedy(refused) == {"addresses": ["169.254.1.2", "fd63:6e69:6f72::1"]} and calico_pod.links() == ["eth0"]
    conflist = linked(**remedy(refused))

    lab.add(conflist, calico_pod, **pod("web")).ok()

    net1 = calico_pod.addresses("net1")
    assert answers_the_host(*ROUTED, *net1)
    assert [reaches(calico_pod.netns, address, 8200) for address in HOST] == net1
    assert is_refused(servers, calico_pod.netns, HOST[0], 22)
    assert lab.cli("repair", "--json").ok() == {"changed": [], "findings": []}
    lab.delete(conflist, calico_pod, **pod("web")).ok()
    assert answers_the_host(*ROUTED)
    assert not any("table 1" in text or "lookup 1" in text for text in routing(calico_pod))


@pytest.mark.parametrize("verb", ["repair", "CHECK"])
def test_the_other_interfaces_way_comes_back_and_follows_the_links_destinations(lab, calico_pod, verb):
    conflist = linked(dual=False, addresses=["169.254.1.2"])
    lab.add(conflist, calico_pod, **pod("web")).ok()
    calico_pod.sh(f"ip rule del from {ROUTED[0]}")
    assert troubles(lab.cli("doctor", "--json")) == {"repair-needed"}
    sh("ip addr add 192.168.50.2/24 dev lan0")

    (lab.cli("repair") if verb == "repair" else lab.check(conflist, calico_pod, **pod("web"))).ok()

    assert answers_the_host(ROUTED[0]) and reaches(None, ROUTED[0], 80, source="192.168.50.2")
    routed = linked(dual=False, addresses=["169.254.1.2"], routes=[SERVICES])
    lab.cli("apply", "--namespace", "default", saved(routed)).ok()
    sh("ip addr add 10.96.0.1/32 dev lo")
    assert reaches(None, ROUTED[0], 80, source="10.96.0.1") == "10.96.0.1"
    assert reaches(calico_pod.netns, "10.96.0.1", 8200) == NET1[0]


@pytest.mark.parametrize("order", ["before the link", "after the link", "in the same ADD"])
def test_the_host_port_of_a_bridge_beside_a_link_answers_the_host(lab, servers, order):
    plugins = bridge(default=True, ifname="eth0"), {**PORTMAP, "ifname": "eth0"}
    container = lab.container()
    servers.listen(container.netns, 80)
    calls = {
        "before the link": [(stock(*plugins), "eth0"), (linked(dual=False), "net1")],
        "after the link": [(linked(dual=False), "net1"), (wrapped(*plugins), "eth0")],
        "in the same ADD": [(second_network(*plugins, hostLink={}), "net1")],
    }

    for conflist, ifname in calls[order]:
        lab.add(conflist, container, runtime=ports(8080), **pod("web", ifname=ifname)).ok()

    assert reaches(None, HOST[0], 8080, timeout=5) == HOST[0] and answers_the_host(NET1[0])


def test_a_second_link_on_the_same_lan_works_with_the_keys_that_its_refusal_gives(lab, calico_pod):
    first = linked(addresses=["169.254.1.2", "fd63:6e69:6f72::1"], routes=[SERVICES])
    lab.add(first, calico_pod, **pod("web")).ok()
    keys = remedy(lab.add(linked(name="other", start=150), calico_pod, **pod("web", ifname="net2")))
    assert keys == {"ifname": "host1", "addresses": ["169.254.1.3", "fd63:6e69:6f72::2"]}

    second = linked(name="other", start=150, routes=[SERVICES], **keys)
    lab.add(second, calico_pod, **pod("web", ifname="net2")).ok()

    assert answers_the_host(*ROUTED, *NET1, *NET2) and all(reaches(None, address, 80) for address in NET1 + NET2)
    assert [reaches(calico_pod.netns, address, 8200) for address in keys["addresses"]] == list(NET2)
    assert [reaches(calico_pod.netns, address, 8200) for address in HOST] == list(NET1)
    assert lab.cli("repair", "--json").ok() == {"changed": [], "findings": []}
    lab.delete(first, calico_pod, **pod("web")).ok()
    assert [reaches(calico_pod.netns, address, 8200) for address in HOST] == list(NET2)
    assert answers_the_host(*ROUTED, *NET2)


@pytest.mark.parametrize("verb", ["repair", "CHECK"])
def test_an_interface_that_came_later_without_cni_order_is_kept_off_the_link(lab, servers, verb):
    conflist = linked(dual=False, addresses=["169.254.1.2"])
    container = lab.attached(conflist, **pod("web"))
    route_like_calico(container)
    servers.listen(container.netns, 80)

    (lab.cli("repair") if verb == "repair" else lab.check(conflist, container, **pod("web"))).ok()

    assert answers_the_host(ROUTED[0], NET1[0])
    lab.delete(conflist, container, **pod("web")).ok()
    assert not any("table 1" in text or "lookup 1" in text for text in routing(container))


def test_two_links_both_answer_an_address_that_the_host_gains(lab, calico_pod):
    lab.add(linked(dual=False, addresses=["169.254.1.2"]), calico_pod, **pod("web")).ok()
    second = linked(dual=False, name="other", start=150, ifname="host1", addresses=["169.254.1.3"])
    lab.add(second, calico_pod, **pod("web", ifname="net2")).ok()
    sh("ip addr add 192.168.50.2/24 dev lan0")

    lab.cli("repair").ok()

    for address in (ROUTED[0], NET1[0], NET2[0]):
        assert reaches(None, address, 80, source="192.168.50.2", timeout=5), address
    assert lab.cli("repair", "--json").ok() == {"changed": [], "findings": []}


def test_a_pod_whose_default_route_multus_has_moved_still_answers_on_eth0(lab, calico_pod):
    conflist = linked(dual=False, addresses=["169.254.1.2"])
    lab.add(conflist, calico_pod, **pod("web")).ok()
    calico_pod.sh("ip route replace default via 192.168.50.254 dev net1")

    assert lab.cli("repair", "--json").ok() == {"changed": [], "findings": []}
    assert answers_the_host(ROUTED[0], NET1[0])


def test_a_containers_own_vpn_is_nothing_to_repair(lab):
    container = lab.attached(linked(dual=False), **pod("web"))
    container.sh("ip tuntap add tun0 mode tun")
    container.sh("ip addr add 10.8.0.2/24 dev tun0")
    container.sh("ip link set tun0 up")
    container.sh("ip route add 10.9.0.0/16 via 10.8.0.1")

    assert lab.cli("repair", "--json").ok() == {"changed": [], "findings": []}


def test_check_passes_when_the_kernel_refuses_another_interfaces_route(lab):
    conflist = linked(addresses=["169.254.1.2", "fd63:6e69:6f72::1"])
    container = lab.attached(conflist, **pod("web"))
    route_like_calico(container)
    container.sh("ip route replace ::/0 via fd00:9::1 dev eth0 onlink")
    container.sh("ip addr add fd00:9::1/128 dev eth0 nodad")  # No new route may have that gateway now.

    lab.check(conflist, container, **pod("web")).ok()

    assert troubles(lab.cli("repair", "--json")) == {"repair-failed"}
