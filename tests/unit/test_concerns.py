"""Which of the kernel's events make `watch` run a repair."""

import pytest

from cni_order.commands.maintenance.sieve import concerns
from cni_order.host.events import Event
from cni_order.host.netlink import HEADER, attribute
from cni_order.spec.addresses import Cidr, RoutingRule

HOST_END, OUR_TABLE = "cnio-3fa9c1d07e", 0x4ABCDEF0
SUBNETS = [Cidr.parse("10.60.0.0/24"), Cidr.parse("fd00:60::/64")]
TABLE, CHAIN, NEW_RULE, RULE, SET, ELEMENT = 0xA02, 0xA05, 0xA06, 0xA08, 0xA0B, 0xA0E


def nftables(*messages):
    """Each is a kind and the texts in it. All kinds but NEW_RULE are deletions."""
    bodies = [(kind, bytes(4) + b"".join(attribute(1, text) for text in texts)) for kind, *texts in messages]
    return Event(firewall=b"".join(HEADER.pack(HEADER.size + len(body), kind, 0, 0, 0) + body for kind, body in bodies))


OURS = {
    "a host end": Event(HOST_END),
    "a host end's address": Event(HOST_END, Cidr.host("169.254.1.1")),
    "a route in our table": Event(table=OUR_TABLE),
    "our routing rule": Event(rule=RoutingRule(6, 63, OUR_TABLE)),
    "an address lost in a subnet": Event("eth0", Cidr.host("10.60.0.5")),
    "an address gained in a subnet": Event("lo", Cidr.host("fd00:60::5"), gained=True),
    "dropped events": Event(unknown=True),
    "our table": nftables((TABLE, "cni_order")),
    "a new rule in FORWARD": nftables((NEW_RULE, "nat", "OUTPUT"), (NEW_RULE, "filter", "FORWARD")),
    "a new rule in ufw's chain": nftables((NEW_RULE, "filter", "ufw-user-forward")),
    "our set": nftables((SET, "cni_order", "groups")),
    "our element": nftables((ELEMENT, "cni_order", "groups")),
    "a plugin's chain": nftables((CHAIN, "filter", "CNI-FORWARD")),
    "our rule in a built-in chain": nftables((RULE, "filter", "INPUT", "cnio-")),
    "a jump to portmap's chain": nftables((RULE, "nat", "OUTPUT", "CNI-HOSTPORT-DNAT")),
    "a native masquerade": nftables((RULE, "cni_plugins_masquerade", "masq_checks")),
    "macspoofchk's jump": nftables((RULE, "nat", "PREROUTING", "cni-br-iface-web-eth0")),
    "ours behind another's": nftables((RULE, "nat", "DOCKER"), (RULE, "filter", "CNI-FORWARD")),
    "firewalld's reload": nftables((CHAIN, "firewalld", "filter_INPUT_POLICIES")),
    "firewalld's reload through iptables": nftables((CHAIN, "filter", "INPUT_ZONES")),
}
HARMLESS = {
    "a veth": Event("veth1234"),
    "a device that has gone": Event(),
    "a new link's address": Event(HOST_END, Cidr.host("169.254.1.1"), gained=True),
    "a route in main": Event("eth0", table=254),
    "a route in a high table": Event("eth0", table=0xC0000001),
    "a routing rule at our priority": Event(rule=RoutingRule(4, 63, 51820)),
    "an address lost elsewhere": Event("eth0", Cidr.host("10.60.1.5")),
    "an address gained elsewhere": Event("eth0", Cidr.host("fe80::1"), gained=True),
    "kube-proxy's rule": nftables((RULE, "nat", "KUBE-SERVICES", "kube-system/multus-cni cluster IP")),
    "new rules that ban nothing": nftables((NEW_RULE, "filter", "KUBE-SERVICES"), (NEW_RULE, "filter", "INPUT")),
    "a rule for flannel's bridge": nftables((RULE, "filter", "FORWARD", "cni0")),
    "an element of firewalld's": nftables((ELEMENT, "firewalld", "banned")),
    "a new rule of ours beside another's loss": nftables((NEW_RULE, "filter", "CNI-FORWARD"), (RULE, "nat", "DOCKER")),
}


@pytest.mark.parametrize("name", [*OURS, *HARMLESS])
def test_only_what_may_be_ours_concerns_us(name):
    assert concerns((OURS | HARMLESS)[name], lambda: SUBNETS) == (name in OURS)


def test_the_records_are_read_only_for_an_address_on_anothers_device_or_a_possible_ban():
    asked = []

    for name, event in (OURS | HARMLESS).items():
        concerns(event, lambda name=name: asked.append(name) or [])

    assert asked == [name for name in (*OURS, *HARMLESS) if name.startswith(("an address", "a new rule in"))]
