"""portmap sets route_localnet on the interface that routes the container. On an uplink that opens 127.0.0.1."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.conflists import PORTMAP, bridge, chained, macvlan, native, ports, stock, wrapped
from tests.lab.host import sh, sysctl
from tests.lab.product import ROOT
from tests.lab.reloads import flush
from tests.lab.site import BACKENDS, V4, Flow, Site
from tests.lab.tools import newest_plugins
from tests.lab.traffic import is_refused, reaches


def opened():
    files = Path("/proc/sys/net/ipv4/conf").glob("*/route_localnet")
    return sorted(one.parent.name for one in files if one.read_text() == "1\n" and "cnio-" not in one.parent.name)


def aim_at_the_hosts_loopback(lan, host):
    sysctl("net.ipv4.conf.all.route_localnet", 1, lan.netns)
    lan.sh("ip -batch -", stdin=f"addr del 127.0.0.1/8 dev lo\nroute add 127.0.0.1 via {host}")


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
    aim_at_the_hosts_loopback(lan, "10.60.0.5")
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


def test_a_bridge_of_containers_is_opened_as_it_is_bare_and_is_no_finding(lab, servers):
    servers.listen(lab.attached(wrapped(bridge(), PORTMAP), runtime=ports(8080)).netns, 80)
    sysctl("net.ipv4.conf.all.route_localnet", 1)  # As kube-proxy sets it, with a firewall rule of its own.

    assert (reaches(None, "127.0.0.1", 8080), "br88" in opened(), exposures(lab)) == ("10.88.0.1", True, [])


def test_a_bridge_with_an_uplink_keeps_its_host_ports_on_the_loopback_and_is_warned_of(lab, servers):
    sh("ip -batch -", stdin="link add br88 up type bridge\nlink set lan0 master br88")
    container = lab.container()

    reply = lab.add(wrapped(bridge(), PORTMAP), container, runtime=ports(8080))

    servers.listen(container.netns, 80)
    assert ("route_localnet on br88" in reply.stderr, reaches(None, "127.0.0.1", 8080)) == (True, "10.88.0.1")
    assert ["br88" in one["message"] for one in exposures(lab)] == [True]


def test_doctor_reports_an_uplink_that_was_opened_and_its_remedy_shuts_it(lab, servers):
    lan = lab.uplink("eth0.60", ["10.60.0.5/24"], ["10.60.0.1/24"])
    plugin = macvlan(master="eth0.60", ipam={"type": "host-local", "subnet": "10.60.0.0/24", "rangeStart": "10.60.0.9"})
    lab.attached(chained(plugin, PORTMAP), runtime=ports(8080))
    servers.listen(None, 8500, ["127.0.0.1"])
    aim_at_the_hosts_loopback(lan, "10.60.0.5")
    assert reaches(lan.netns, "127.0.0.1", 8500) == "10.60.0.1"

    (finding,) = exposures(lab)
    sh(re.search(r"sysctl .*=0", finding["remedy"])[0])

    assert (finding["severity"], exposures(lab)) == ("warning", [])
    assert is_refused(servers, lan.netns, "127.0.0.1", 8500)
