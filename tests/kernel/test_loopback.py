"""portmap sets route_localnet on the interface that routes the container. Only the host may reach its 127.0.0.1."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, native, ports, stock, wrapped
from tests.lab.host import sh, sysctl, wait_until
from tests.lab.kernels import NO_SUB_POLICIES, NO_XFRM, pretend
from tests.lab.loopback import aim_at_the_hosts_loopback, forged_datagram_arrives
from tests.lab.product import ROOT
from tests.lab.reloads import flush, watching
from tests.lab.site import BACKENDS, V4, Flow, Site
from tests.lab.tools import newest_plugins
from tests.lab.traffic import IPSEC_PEER, is_refused, pass_ipsec, reaches


def opened():
    files = Path("/proc/sys/net/ipv4/conf").glob("*/route_localnet")
    return sorted(one.parent.name for one in files if one.read_text() == "1\n" and "cnio-" not in one.parent.name)


def exposures(lab):
    return [one for one in lab.cli("doctor", "--json").json["findings"] if one["id"] == "loopback-exposed"]


def test_the_consul_example_keeps_the_loopback_shut_and_serves_its_host_port(lab, servers):
    lan = lab.uplink("eth0.60", ["10.60.0.5/24"], ["10.60.0.1/24"])
    sysctl("net.ipv4.ip_forward", 1)
    servers.listen(None, 8500, ["127.0.0.1"])
    conflist = json.loads((ROOT / "netconf-examples/host-link-consul.conflist").read_text())

    container = lab.attached(conflist, runtime=ports(8080))

    servers.listen(container.netns, 80)
    for netns, address in ((lan.netns, "10.60.0.5"), (None, "10.60.0.5"), (None, "127.0.0.1")):
        assert reaches(netns, address, 8080) == V4.fixed
    aim_at_the_hosts_loopback(lan.netns, "10.60.0.5")
    assert (opened(), exposures(lab), is_refused(servers, lan.netns, "127.0.0.1", 8500)) == ([], [], True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nor_is_the_default_routes_interface_opened_for_a_vlan_where_the_host_has_no_address(lab, servers, backend):
    site = Site(lab, servers, backend)

    site.attach({}, 8080, routed=True)

    assert opened() == []
    site.expect(lambda _: {Flow(None, "127.0.0.1", 8080): V4.fixed})


@pytest.mark.parametrize("form", ["inside", "after its macvlan", "native, and repaired"])
def test_nor_a_macvlans_master_without_a_link(lab, form):
    lab.plugins = newest_plugins() if "native" in form else lab.plugins
    conflist = {
        "inside": wrapped(macvlan(), PORTMAP),
        "after its macvlan": stock(macvlan(), *wrapped(PORTMAP)["plugins"]),
        "native, and repaired": wrapped(macvlan(), *native({**PORTMAP, "masqAll": True})),
    }[form]

    lab.attached(conflist, runtime=ports(8080))
    flush()
    lab.cli("repair").ok()

    assert (opened(), "8080" in " ".join(lab.rules())) == ([], True)


NOMAD, GATEWAY, API = (bridge(default=True), FIREWALL, PORTMAP), "10.88.0.1", 8500
ON_LOOPBACK = {"portMappings": [{**mapping, "hostIP": "127.0.0.1"} for mapping in ports(8080)["portMappings"]]}


@pytest.fixture(params=[1, 0], ids=["br_netfilter", "no br_netfilter"])
def br_netfilter(request, lab):
    for family in ("iptables", "ip6tables"):
        sysctl(f"net.bridge.bridge-nf-call-{family}", request.param)


def start(lab, servers, form="wrapped", plugins=NOMAD, runtime=None):
    """A container that serves host port 8080, beside a listener on the host's 127.0.0.1."""
    runtime = runtime or ports(8080)
    conflist = {
        "wrapped": wrapped(*plugins),
        "left to the plugins": wrapped(*plugins, directRules=False),
        "chained": chained(*plugins, capabilities={"portMappings": True}),
        "portmap after us": stock(*wrapped(*plugins[:-1])["plugins"], plugins[-1]),
        "adopted": stock(*plugins),
    }[form]
    container = lab.attached(conflist, runtime=runtime)
    container.conflist = conflist
    lab.cache(conflist, container, runtime)
    if form == "adopted":
        lab.cli("adopt", "net").ok()
    servers.listen(container.netns, 80)
    servers.listen(None, API, ["127.0.0.1"])
    return container


def is_shut_to(servers, machine):
    return is_refused(servers, machine.netns, "127.0.0.1", API) and not forged_datagram_arrives(machine.netns, 9)


def test_the_bare_plugins_let_a_container_in_and_doctor_blames_only_an_uplink(lab, servers):
    container = lab.attached(stock(*NOMAD), runtime=ports(8080))
    servers.listen(None, API, ["127.0.0.1"])

    aim_at_the_hosts_loopback(container.netns, GATEWAY)

    assert reaches(container.netns, "127.0.0.1", API) and forged_datagram_arrives(container.netns, 9)
    assert (lab.cli("repair", "--json").ok()["changed"], exposures(lab)) == ([], [])
    sh("ip link set lan0 master br88")
    (finding,) = exposures(lab)
    sh(re.search(r"sysctl .*=0", finding["remedy"])[0])
    assert (exposures(lab), is_refused(servers, container.netns, "127.0.0.1", API)) == ([], True)


@pytest.mark.parametrize("form", ["wrapped", "left to the plugins", "chained", "portmap after us", "adopted"])
def test_a_container_cannot_reach_the_hosts_loopback_even_after_a_flush(lab, servers, br_netfilter, form):
    container = start(lab, servers, form)

    aim_at_the_hosts_loopback(container.netns, GATEWAY)

    assert is_shut_to(servers, container)
    assert (reaches(None, "127.0.0.1", 8080), exposures(lab), lab.routing()) == (GATEWAY, [], [])
    flush()
    assert is_shut_to(servers, container)
    for source in ("127.0.0.1", "127.0.0.53", V4.host):
        assert reaches(None, "127.0.0.1", API, source=source) == source


@pytest.mark.parametrize("network", ["a bridge with a physical port", "a chained macvlan"])
def test_nor_can_the_lan(lab, servers, br_netfilter, network):
    if "bridge" in network:
        sh("ip -batch -", stdin="link add br88 up type bridge\nlink set lan0 master br88")
        lab.lan.sh("ip addr add 10.88.0.254/16 dev wire")
        start(lab, servers)
        assert reaches(None, "127.0.0.1", 8080) and reaches(lab.lan.netns, GATEWAY, 8080)
    else:
        start(lab, servers, "chained", (macvlan(), PORTMAP))

    aim_at_the_hosts_loopback(lab.lan.netns, GATEWAY if "bridge" in network else V4.host)

    assert (bool(opened()), is_shut_to(servers, lab.lan), exposures(lab)) == (True, True, [])
    flush()
    assert is_shut_to(servers, lab.lan)


@pytest.mark.parametrize("form", ["wrapped", "chained", "adopted", "portmap after us"])
def test_a_port_that_is_published_on_the_loopback_is_the_hosts_alone(lab, servers, br_netfilter, form):
    start(lab, servers, form, runtime=ON_LOOPBACK)
    if form == "portmap after us":  # Only the runtime's cache tells of that port.
        lab.cli("repair").ok()
    neighbour = lab.attached(stock(*NOMAD))
    aim_at_the_hosts_loopback(lab.lan.netns, V4.host)
    aim_at_the_hosts_loopback(neighbour.netns, GATEWAY)

    for _ in ("as it was made", "as it was restored"):
        assert [is_refused(servers, one.netns, "127.0.0.1", 8080) for one in (lab.lan, neighbour)] == [True, True]
        assert (reaches(None, "127.0.0.1", 8080), exposures(lab)) == (GATEWAY, [])
        sh("nft delete table inet cni_order_loopback")
        lab.cli("repair").ok()


def test_so_is_one_over_a_host_link(lab, servers):
    sysctl("net.ipv4.ip_forward", 1)
    servers.listen(lab.attached(wrapped(macvlan(), PORTMAP, hostLink={}), runtime=ON_LOOPBACK).netns, 80)

    aim_at_the_hosts_loopback(lab.lan.netns, V4.host)

    assert (is_refused(servers, lab.lan.netns, "127.0.0.1", 8080), reaches(None, "127.0.0.1", 8080)) == (True, V4.fixed)


def test_the_operators_own_translation_to_the_loopback_works(lab, servers):
    container = start(lab, servers)

    for protocol in ("tcp", "udp"):
        sh(f"iptables -t nat -A PREROUTING -p {protocol} --dport 53 -j DNAT --to-destination 127.0.0.1:{API}")

    assert reaches(container.netns, GATEWAY, 53) == "10.88.0.2"


@pytest.mark.parametrize("kernel", ["with sub-policies", "without"])
def test_it_holds_beside_the_hosts_ipsec_which_still_refuses_plain_packets(lab, servers, kernel):
    if kernel == "without":
        pretend(lab, NO_SUB_POLICIES)
    pass_ipsec(priority=100 if kernel == "without" else 0)
    lab.lan.sh(f"ip addr add {IPSEC_PEER}/24 dev wire")
    servers.listen(None, 22)
    container = start(lab, servers)

    aim_at_the_hosts_loopback(container.netns, GATEWAY)

    assert (is_shut_to(servers, container), reaches(None, "127.0.0.1", 8080)) == (True, GATEWAY)
    assert reaches(lab.lan.netns, V4.host, 22) and is_refused(servers, lab.lan.netns, V4.host, 22, source=IPSEC_PEER)


@pytest.mark.parametrize("mender", ["repair", "CHECK", "watch", "repair once the containers are gone"])
def test_lost_policies_are_reported_and_restored(lab, servers, mender):
    container, intruder = start(lab, servers), lab.attached(stock(*NOMAD))
    aim_at_the_hosts_loopback(intruder.netns, GATEWAY)
    if "gone" in mender:
        lab.delete(container.conflist, container).ok()

    if mender == "watch":
        with watching(lab):
            sh("ip xfrm policy flush ptype sub")
            wait_until(lambda: "block" in sh("ip xfrm policy"))
    else:
        sh("ip xfrm policy flush ptype sub")
        assert reaches(intruder.netns, "127.0.0.1", API)
        assert [one["remedy"] for one in exposures(lab)] == ["Run cni-order repair."]
        (lab.check(container.conflist, container) if mender == "CHECK" else lab.cli("repair")).ok()

    assert (is_shut_to(servers, intruder), exposures(lab)) == (True, [])


@pytest.mark.parametrize("setting", ["br88.disable_policy", "all.accept_local"])
def test_doctor_reports_a_setting_that_leads_past_the_policies(lab, servers, setting):
    container = start(lab, servers)
    aim_at_the_hosts_loopback(container.netns, GATEWAY)
    sysctl(f"net.ipv4.conf.{setting}", 1)
    assert not is_shut_to(servers, container)

    (finding,) = exposures(lab)
    sh(re.search(r"sysctl .*=0", finding["remedy"])[0])

    assert (exposures(lab), is_shut_to(servers, container)) == ([], True)


def test_a_kernel_without_xfrm_fails_no_call_and_doctor_says_what_is_open(lab, servers):
    pretend(lab, NO_XFRM)

    container = start(lab, servers)

    assert reaches(None, "127.0.0.1", 8080) == GATEWAY
    assert ["xfrm_user" in one["remedy"] for one in exposures(lab)] == [True]
    lab.cli("repair", "--check").ok()
    lab.delete(container.conflist, container).ok()
    lab.cli("cleanup", "--all").ok()


def test_uninstalling_keeps_it_while_an_interface_has_route_localnet(lab, servers):
    container, intruder = start(lab, servers, runtime=ON_LOOPBACK), lab.attached(stock(*NOMAD))
    aim_at_the_hosts_loopback(intruder.netns, GATEWAY)
    lab.delete(container.conflist, container).ok()

    said = lab.cli("cleanup", "--all").ok()

    assert "kept the protection" in said and is_shut_to(servers, intruder)
    sh(re.search(r"sysctl .*=0", said)[0])
    lab.cli("cleanup", "--all").ok()
    assert (sh("ip xfrm policy"), "cni_order" in sh("nft list tables")) == ("", False)
