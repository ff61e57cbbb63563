"""The main job: several interfaces, one reported address, and each attachment on its own."""

import pytest

from tests.lab.conflists import (
    BANDWIDTH,
    FIREWALL,
    PORTMAP,
    TUNING,
    bridge,
    chained,
    macvlan,
    ports,
    ptp,
    scripted,
    stock,
    wrapped,
)
from tests.lab.host import sh
from tests.lab.traffic import reaches

AUX = bridge(30, ifname="aux0", name="hostlink")
PAIR = wrapped(macvlan(), AUX)
VERSIONS = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]


def addresses(result):
    return [(result["interfaces"][ip["interface"]]["name"], ip["address"]) for ip in result["ips"]]


def test_the_macvlan_address_is_first_and_alone_and_the_host_is_reachable(lab, servers):
    container = lab.attached(PAIR)
    servers.listen(None, 8500)

    assert addresses(container.result) == [("eth0", "192.168.50.100/24")]
    assert [item["name"] for item in container.result["interfaces"]][:3] == ["eth0", "aux0", "br30"]
    assert reaches(container.netns, "10.30.0.1", 8500) == "10.30.0.2"


def test_report_lists_the_secondary_after_the_primary_and_warns_of_its_name(lab):
    reply = lab.add(wrapped(AUX, macvlan(), secondaryAddresses="report"), lab.container())

    assert addresses(reply.ok()) == [("eth0", "192.168.50.100/24"), ("aux0", "10.30.0.2/16")]
    assert "aux0 sorts before eth0" in reply.stderr


@pytest.mark.parametrize(("ifname", "address"), [("eth0", "192.168.50.100/24"), ("aux0", "10.30.0.2/16")])
def test_check_passes_until_an_address_is_removed(lab, ifname, address):
    container = lab.attached(PAIR)
    lab.check(PAIR, container).ok()

    container.sh(f"ip addr del {address} dev {ifname}")

    assert f"on {ifname}" in lab.check(PAIR, container).error()


def test_check_tells_portmaps_false_alarm_from_a_lost_mapping(lab):
    conflist = wrapped(bridge(dual=True), PORTMAP)
    container = lab.attached(conflist, runtime=ports(8080))
    lab.check(conflist, container).ok()

    sh("ip6tables -t nat -F CNI-HOSTPORT-DNAT")
    lab.attached(conflist, runtime=ports(8080))  # It has the port now, so CHECK can't restore it.

    assert "portmap" in lab.check(conflist, container).error()


def test_del_after_the_netns_is_destroyed_leaves_nothing_twice(lab):
    bystander = lab.attached(PAIR)
    before = lab.state()
    container = lab.attached(PAIR)
    container.destroy()

    for previous in (container.result, None):
        assert lab.delete(PAIR, container, previous=previous).ok() == ""
        assert lab.state() == before
    lab.check(PAIR, bystander).ok()


@pytest.mark.parametrize("version", VERSIONS)
def test_every_spec_version_works_over_plugins_that_stop_at_1_0_0(lab, version):
    conflist = wrapped(macvlan(), AUX, version=version)
    lab.attached(conflist)
    before = lab.state()

    container = lab.attached(conflist)

    result = container.result
    assert result["cniVersion"] == version
    assert (result["ip4"]["ip"] if version < "0.3.0" else result["ips"][0]["address"]) == "192.168.50.101/24"
    if version >= "0.4.0":
        lab.check(conflist, container).ok()
    if version == "1.1.0":
        assert lab.invoke("STATUS", lab.netconf(conflist)).ok() == ""
    lab.delete(conflist, container).ok()
    assert (lab.state(), container.links()) == (before, [])


def test_two_networks_share_a_host_bridge_without_leasing_the_same_address(lab):
    one, other = (lab.attached(wrapped(macvlan(start=start), AUX, name=f"vlan{start}")) for start in (20, 30))

    assert (one.addresses("aux0"), other.addresses("aux0")) == (["10.30.0.2"], ["10.30.0.3"])


def test_an_address_request_goes_to_the_first_chain_alone(lab):
    container = lab.attached(PAIR, CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.177")

    assert (container.addresses(), container.addresses("aux0")) == (["192.168.50.177"], ["10.30.0.2"])


FULL = (bridge(macspoofchk=True), TUNING, PORTMAP, BANDWIDTH)
REFUSED = {
    "its ifname is taken": (wrapped(bridge(70, macspoofchk=True), TUNING, name="other"), "eth0", "eth0"),
    "its second ifname is taken": (wrapped(ptp(70), AUX, name="other"), "eth1", "aux0"),
    "it would share rules": (wrapped(*FULL), "eth1", '"net"'),
}


@pytest.mark.parametrize("first", ["wrapped", "stock"])
@pytest.mark.parametrize("why", REFUSED)
def test_a_refused_add_and_its_del_leave_the_containers_other_attachments_alone(lab, why, first):
    container = lab.container()
    if first == "wrapped":
        lab.add(wrapped(*FULL, AUX), container, runtime=ports(8080)).ok()
    else:
        lab.add(stock(*FULL), container, runtime=ports(8080)).ok()
        lab.add(stock(AUX, name="hostlink"), container, ifname="aux0").ok()
    before = lab.state(), container.sh("ip addr")
    conflist, ifname, culprit = REFUSED[why]

    assert culprit in lab.add(conflist, container, ifname=ifname, runtime=ports(9090)).error(7)
    assert (lab.state(), container.sh("ip addr")) == before
    lab.delete(conflist, container, ifname=ifname, runtime=ports(9090)).ok()
    assert (lab.state(), container.sh("ip addr")) == before


def test_a_second_add_of_a_live_attachment_is_refused(lab):
    container = lab.attached(PAIR)
    before = lab.state()

    assert "already attached" in lab.add(PAIR, container).error(7)
    assert lab.state() == before


FAULTS = {
    "fails": ({"stdout": {"code": 123, "msg": "no luck"}, "stderr": "its stderr", "exit": 1}, 123, "no luck"),
    "hangs": ({"sleep": 60}, 11, "no answer within 3 s"),
    "prints garbage": ({"stdout": "<html>"}, 6, "not valid JSON"),
    "prints nothing": ({"stdout": ""}, 6, "empty"),
    "prints without end": ({"flood": 10_000}, 6, "4 MiB"),
    "crashes": ({"signal": 9}, 999, "signal 9"),
    "gives a wild index": ({"stdout": {"ips": [{"address": "10.0.0.1/8", "interface": 7}]}}, 6, "interface is 7"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_delegate_is_named_and_nothing_is_left(lab, fault):
    action, code, cause = FAULTS[fault]
    good = (bridge(), FIREWALL, PORTMAP, ptp(ifname="aux0"))
    lab.attached(wrapped(*good), runtime=ports(8080))
    before, container = lab.state(), lab.container()
    conflist = wrapped(*good, scripted(ifname="aux0", ADD=action, DEL=action), timeout=3)

    reply = lab.add(conflist, container, runtime=ports(8081))

    assert "delegates[4] (scripted on aux0)" in reply.error(code)
    assert cause in reply.error()
    assert action.get("stderr", "") in reply.json.get("details", "")
    assert (lab.state(), container.links()) == (before, [])


def test_a_config_that_a_real_plugin_rejects_leaves_no_record_to_block_the_corrected_one(lab):
    container, before = lab.container(), lab.state()
    broken = wrapped(macvlan(), ptp(ifname="aux0", ipam={"type": "host-local"}))

    assert "no IP ranges" in lab.add(broken, container).error()
    lab.delete(broken, container).ok()

    assert (lab.state(), container.links()) == (before, [])
    lab.add(PAIR, container).ok()


def test_two_default_routes_are_refused_unless_sbr_moves_one(lab):
    container, before = lab.container(), lab.state()
    second = bridge(default=True, ifname="aux0")

    assert "both set an IPv4 default route" in lab.add(wrapped(macvlan(), second), container).error(7)
    assert lab.state() == before
    lab.add(wrapped(macvlan(), {"type": "sbr"}, second), container).ok()


@pytest.mark.parametrize("after", ["netns destroyed", "interface deleted"])
def test_sbrs_failure_without_its_interface_is_only_a_warning(lab, after):
    conflist, before = wrapped(macvlan(), {"type": "sbr"}), lab.state()
    container = lab.attached(conflist)
    container.destroy() if after == "netns destroyed" else container.sh("ip link del eth0")

    reply = lab.delete(conflist, container)

    assert (reply.status, lab.state()) == (0, before)
    assert "warning" in reply.stderr


def test_the_lease_that_host_device_skips_is_released_through_ipam(lab):
    before = lab.state()
    lab.uplink("spare0")
    conflist = wrapped({"type": "host-device", "device": "spare0", "ipam": macvlan()["ipam"]})
    container = lab.attached(conflist)
    container.destroy(wait=False)

    lab.delete(conflist, container, CNI_NETNS="").ok()

    assert lab.state() == before


@pytest.mark.parametrize(
    "edit", [{"delegates": [ptp()]}, {"delegates": 3, "timeout": "x"}, {"delegates": None}, {"dataDir": "/run/new"}]
)
def test_del_and_check_act_on_the_record_when_the_conflist_has_changed(lab, edit):
    lab.attached(PAIR)
    before = lab.state()
    container = lab.attached(PAIR)
    edited = stock({**PAIR["plugins"][0], **edit})

    lab.check(edited, container).ok()
    lab.delete(edited, container).ok()

    assert (lab.state(), container.links()) == (before, [])


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
def test_a_container_older_than_the_wrapping_checks_and_stops_cleanly(lab, netns):
    plugins = (bridge(macspoofchk=True), TUNING, FIREWALL, BANDWIDTH)
    lab.attached(stock(*plugins))
    before = lab.state()
    container = lab.attached(stock(*plugins))
    conflist = wrapped(*plugins, ptp(ifname="aux0"), hostLink={})

    lab.check(conflist, container).ok()
    if netns == "destroyed":
        container.destroy()
    lab.delete(conflist, container).ok()

    assert lab.state() == before


@pytest.mark.parametrize("mode", [wrapped, chained])
def test_an_add_after_the_netns_was_lost_replaces_the_old_attachment(lab, mode):
    conflist = mode(bridge(), FIREWALL, PORTMAP)
    lab.attached(conflist, runtime=ports(8080))
    before = lab.state()
    old = lab.attached(conflist, runtime=ports(8081))
    old.destroy()
    if mode is chained:  # Or host-local would refuse before we are called.
        sh("rm /var/lib/cni/networks/net/10.88.0.3")
    new = lab.container(old.id, old.name)

    lab.add(conflist, new, runtime=ports(8081)).ok()

    state = "\n".join(lab.state())
    own, other = ("10.88.0.4", "10.88.0.3") if mode is chained else ("10.88.0.3", "10.88.0.4")
    assert other not in state
    assert all(state.count(rule) == 1 for rule in (f"POSTROUTING -s {own}/32", f"CNI-FORWARD -s {own}/32"))
    assert f"{own}:80" in state
    lab.delete(conflist, new).ok()
    assert lab.state() == before


def test_a_restarted_container_may_swap_its_networks_interfaces(lab):
    one, other = wrapped(bridge(70), AUX, name="one"), wrapped(bridge(71), name="other")
    old = lab.attached(one)
    old.destroy()
    new = lab.container(old.id)

    lab.add(other, new).ok()
    lab.add(one, new, ifname="eth1").ok()

    assert sorted(new.links()) == ["aux0", "eth0", "eth1"]
    assert len(lab.records()) == 2


def test_a_wrapper_after_another_plugin_keeps_that_plugins_result_and_lets_its_del_succeed(lab):
    conflist = stock(bridge(), wrapped(TUNING, ptp(ifname="aux0"))["plugins"][0])
    lab.attached(conflist)
    before = lab.state()

    container = lab.attached(conflist)

    assert addresses(container.result) == [("eth0", "10.88.0.3/16")]
    lab.delete(conflist, container).ok()
    assert (lab.state(), container.links()) == (before, [])


def test_a_failed_add_leaves_what_the_plugin_before_us_made(lab):
    container = lab.container()
    previous = lab.add(stock(bridge(), FIREWALL), container).ok()
    before = lab.state()

    lab.add(wrapped(scripted(ADD={"exit": 1})), container, previous=previous).error()

    assert (lab.state(), container.links()) == (before, ["eth0"])


def test_the_stock_plugins_find_iptables_with_no_path_at_all(lab):
    lab.attached(PAIR)
    before = lab.state()
    container = lab.attached(PAIR, PATH=None)

    lab.delete(PAIR, container, PATH=None, CNI_PATH=None).ok()

    assert lab.state() == before
