"""What `repair` and `watch` do with a bridge's VLANs and with ipvlan, which the tests' own kernel may lack."""

import pytest

from tests.guest.machine import NEWEST_PLUGINS, PATIENCE
from tests.guest.network import VLAN, cli, eventually, macvlan, wrapped
from tests.lab.conflists import PORTMAP, bridge, ports
from tests.lab.reloads import troubles
from tests.lab.traffic import ask, pings


def vlans_of(guest, name):
    return guest.sh(f"bridge vlan show dev {name}")


@pytest.mark.parametrize("kernel", ["6.1"])
def test_a_port_comes_back_in_its_vlans_and_never_on_a_bridge_that_ignores_them(guest, lab):
    lab.plugins = NEWEST_PLUGINS
    access = lab.attached(wrapped(bridge(vlan=7, ipMasq=False, preserveDefaultVlan=False)))
    trunk = {"type": "bridge", "bridge": "br88", "vlanTrunk": [{"id": 9}, {"minID": 20, "maxID": 22}], "ipam": {}}
    lab.attached(wrapped(trunk, name="trunk"))
    ports = [line.split()[0].partition("@")[0] for line in guest.sh("ip -br link show master br88").splitlines()]
    made = [vlans_of(guest, name) for name in ports]
    assert len(ports) == 3
    cli(lab, "repair", "--check")
    guest.sh("ip link del br88"), guest.sh("ip link add br88 up type bridge")

    assert "vlan_filtering off" in lab.cli("repair", "--timeout", str(PATIENCE)).stdout
    assert not guest.sh("ip link show master br88")
    guest.sh("ip link set br88 type bridge vlan_filtering 1")
    cli(lab, "repair")

    assert [vlans_of(guest, name) for name in ports] == made
    eventually(lambda: guest.call(pings, access.netns, "10.88.0.1"))


@pytest.mark.parametrize("kernel", ["5.10"])
def test_watch_fails_the_checks_of_an_ipvlan_whose_master_has_no_carrier(guest, lab, servers):
    container = lab.attached(wrapped(macvlan(type="ipvlan"), hostLink={}))
    servers.listen(container.netns, 80)
    address = container.addresses()[0]
    guest.sh("systemctl start cni-order-watch.service")
    assert guest.call(ask, None, address, 80)

    lab.lan.sh("ip link set wire down")
    eventually(lambda: guest.call(ask, None, address, 80) is None)

    assert address in guest.sh("nft list table inet cni_order_withheld")
    guest.sh("systemctl stop cni-order-watch.service")
    assert guest.call(ask, None, address, 80)


@pytest.mark.parametrize("kernel", ["6.1"])
def test_a_bridge_in_a_vrf_gets_no_route_outside_it(guest, lab):
    lab.plugins = NEWEST_PLUGINS
    guest.sh("ip link add name blue up type vrf table 10"), guest.sh("ip link add br88 up master blue type bridge")
    container = lab.attached(wrapped(bridge(ipMasq=False), PORTMAP), runtime=ports(8080))
    assert guest.call(pings, container.netns, "10.88.0.1")

    reply = lab.cli("repair", "--json", "--timeout", str(PATIENCE))

    assert reply.json["changed"] == [] and "10.88.0.1" not in guest.sh("ip route show table local")


@pytest.mark.parametrize("kernel", ["6.1"])
def test_a_vlan_that_lost_its_routes_with_its_master_is_reported_and_left_alone(guest, lab):
    def findings():
        reply = lab.cli("repair", "--json", "--timeout", str(PATIENCE))
        assert reply.json["changed"] == []
        return troubles(reply)

    beyond = "203.0.113.9"
    lab.lan.sh(f"ip addr add {beyond} dev lo")
    guest.sh(f"ip link del {VLAN}")
    container = lab.attached(wrapped(macvlan(type="vlan", master="lan0", vlanId=60, dual=True)))
    assert guest.call(pings, container.netns, beyond)
    container.sh("ip route del default"), container.sh("ip -6 route del default")
    container.sh("ip -6 addr flush dev eth0 scope global")
    assert findings() == set()
    container.sh("ip route add default via 192.168.50.254")

    guest.sh("ip link set lan0 down"), guest.sh("ip link set lan0 up")

    eventually(lambda: "state UP" in container.sh("ip link show eth0") and "state UP" in guest.sh("ip link show lan0"))
    assert guest.call(pings, container.netns, "192.168.50.254")
    assert (findings(), container.sh("ip route show default")) == ({"restart-needed"}, "")
    container.sh(f"ip route add {beyond} via 192.168.50.254")  # As a VPN keeps the way to its server alone.
    assert guest.call(pings, container.netns, beyond) and findings() == set()
