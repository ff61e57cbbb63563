"""ipvlan, vlan, dummy and vrf, whose kernel modules the machine that runs the tests may lack."""

import pytest

from tests.guest.machine import EXECUTABLE, NEWEST_PLUGINS, PATIENCE
from tests.guest.network import VLAN, cli, macvlan, wrapped
from tests.kernel.test_never_worse import TUNING, assert_never_worse, forms, life
from tests.lab import conflists
from tests.lab.host import sh
from tests.lab.site import V4, batch, both
from tests.lab.traffic import is_refused, reaches

MTU = {"type": "tuning", "mtu": 1400}
VRF = {"type": "vrf", "vrfname": "blue"}
CHAINS = {
    "ipvlan": [conflists.macvlan(type="ipvlan"), MTU],
    "vlan": [conflists.macvlan(type="vlan", vlanId=5), TUNING],
    "vrf": [conflists.macvlan(), VRF],
    "dummy": [conflists.macvlan(type="dummy"), MTU],
}
# A life takes seconds here, so each chain is tried inside the wrapper and in one other form.
OTHER_FORM = {"ipvlan": "chained", "vlan": "after", "vrf": "before", "dummy": "chained"}


@pytest.mark.parametrize("kernel", ["6.1"])
def test_wrapped_is_never_worse_than_bare(guest):
    """In one guest, since each new one translates every program anew. A life has a throwaway host in there."""
    for chain, plugins in CHAINS.items():
        bare = guest.call(life, EXECUTABLE, NEWEST_PLUGINS, conflists.stock(*plugins, version="1.1.0"))

        for form in ("inside", OTHER_FORM[chain]):
            conflist = forms(plugins, "1.1.0", timeout=PATIENCE)[form]
            assert_never_worse(guest.call(life, EXECUTABLE, NEWEST_PLUGINS, conflist), bare, chain, form)


@pytest.mark.parametrize("kernel", ["5.10"])
def test_a_link_works_beside_ipvlan_vlan_and_dummy_and_is_refused_with_vrf(guest, lab, servers):
    lab.plugins = NEWEST_PLUGINS
    link = {"allow": both(7000)}
    at_first = lab.state()
    for port in (7000, 7001):
        servers.listen(None, port)

    refusal = lab.add(wrapped(macvlan(), VRF, hostLink=link), container := lab.container())

    assert "vrf" in refusal.error(7)
    assert (lab.state(), container.links()) == (at_first, [])
    for plugin in (macvlan(type="ipvlan"), macvlan(type="vlan", master="lan0", vlanId=5), macvlan(type="dummy")):
        conflist = wrapped(plugin, hostLink=link)
        container = lab.attached(conflist)
        (address,) = container.addresses()
        servers.listen(container.netns, 80)
        assert container.result["ips"][0]["address"] == f"{address}/24", plugin
        assert guest.call(reaches, None, address, 80) == V4.fixed, plugin
        assert guest.call(reaches, container.netns, V4.fixed, 7000) == address, plugin
        assert guest.call(is_refused, servers, container.netns, V4.fixed, 7001), plugin
        if plugin["type"] == "ipvlan":  # The other two have no path to the LAN.
            assert guest.call(reaches, lab.lan.netns, address, 80) == V4.lan
        lab.check(conflist, container).ok()
        lab.delete(conflist, container).ok()
        assert container.links() == [], plugin
    cli(lab, "cleanup", "--all")
    assert lab.state() == at_first


@pytest.mark.parametrize("kernel", ["5.10"])
def test_an_ipvlan_and_a_bridge_on_a_vlan_skip_the_addresses_of_another_machines_ipvlan(guest, lab):
    lab.plugins = NEWEST_PLUGINS
    machine = lab.container()
    guest.call(batch, lab.lan.netns, f"link add uplink link wire.60 netns {machine.name} type macvlan mode bridge")
    commands = ["link set uplink up", "link add eth0 link uplink up type ipvlan mode l2"]
    commands += ["addr add 192.168.50.100/24 dev eth0", "addr add fd00:50::100/64 dev eth0"]
    guest.call(batch, machine.netns, *commands)
    ipvlan = wrapped(macvlan(type="ipvlan", dual=True), probe=200)
    bridged = wrapped(conflists.bridge(isGateway=False, ipMasq=False, ipam=macvlan()["ipam"]), name="other", probe=200)

    container = lab.attached(ipvlan)
    assert container.addresses() == ["192.168.50.101", "fd00:50::101"]
    lab.delete(ipvlan, container).ok()
    guest.call(batch, None, "link add br88 up type bridge", f"link set {VLAN} master br88")
    assert lab.attached(bridged).addresses() == ["192.168.50.101"]


@pytest.mark.parametrize("kernel", ["6.1"])  # Before 5.14 nothing proves whose a netns is, once it has no interface.
def test_an_ipvlan_and_a_vlan_come_back_with_their_master(guest, lab):
    lab.plugins = NEWEST_PLUGINS
    plugins = macvlan(type="ipvlan"), macvlan(type="vlan", vlanId=5, ifname="net1", ipam=conflists.ipam(5, dual=False))
    container = lab.attached(conflist := wrapped(*plugins))

    def seen():
        links = sorted(
            line.split()[0].partition("@")[0] + line.split()[2] for line in container.sh("ip -br link").splitlines()
        )
        return links, container.addresses(), container.addresses("net1"), sorted(container.sh("ip route").splitlines())

    was = seen()
    guest.call(sh, f"ip link del {VLAN}")
    guest.call(sh, f"ip link add {VLAN} link lan0 up type vlan id 60")
    assert container.links() == []

    cli(lab, "repair")

    assert seen() == was
    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()
    assert container.links() == []
