"""The rtnetlink messages that we pack ourselves, against pyroute2's encoders and constants."""

from socket import AF_INET, AF_INET6

import pytest
from pyroute2.netlink.rtnl import rt_proto, rt_scope, rt_type
from pyroute2.netlink.rtnl.fibmsg import FR_ACT_TO_TBL, fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, IFA_F_NOPREFIXROUTE, ifaddrmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from cni_order.host import rtmessages
from cni_order.host.netlink import HEADER
from cni_order.spec.addresses import Cidr, KernelRoute, RoutingRule

INDEX = 70_000
FIB_RULE_FIND_SADDR = 0x10000  # pyroute2 has no name for it.


def encoded(message_class, attrs, **fields):
    """What pyroute2 sends after the netlink header. An attribute that is None is left out."""
    message = message_class()
    message.update(fields)
    message["attrs"] = [[name, value] for name, value in attrs.items() if value is not None]
    message.encode()
    return bytes(message.data[HEADER.size : message["header"]["length"]])


@pytest.mark.parametrize(
    ("ip", "prefix", "family", "flags"),
    [
        ("169.254.7.7", 32, AF_INET, IFA_F_NOPREFIXROUTE),
        ("10.1.2.3", 24, AF_INET, IFA_F_NOPREFIXROUTE),
        ("fd00::7", 128, AF_INET6, IFA_F_NOPREFIXROUTE | IFA_F_NODAD),
    ],
)
def test_an_address_is_packed_as_pyroute2_packs_it(ip, prefix, family, flags):
    attrs = {"IFA_LOCAL": ip, "IFA_ADDRESS": ip, "IFA_FLAGS": flags}

    packed = rtmessages.pack_address(INDEX, Cidr.parse(f"{ip}/{prefix}"))

    assert packed == encoded(ifaddrmsg, attrs, family=family, prefixlen=prefix, index=INDEX)


@pytest.mark.parametrize(("ip", "family"), [("10.1.2.3", AF_INET), ("fd00::7", AF_INET6)])
def test_a_neighbour_is_packed_as_pyroute2_packs_it(ip, family):
    attrs = {"NDA_DST": ip, "NDA_LLADDR": "02:00:5e:10:00:ff"}

    packed = rtmessages.pack_neighbour(INDEX, Cidr.host(ip), "02:00:5e:10:00:ff")

    assert packed == encoded(ndmsg, attrs, family=family, ifindex=INDEX, state=NUD_PERMANENT)


@pytest.mark.parametrize("table", [254, 0x636E6901])
@pytest.mark.parametrize(
    ("destination", "source", "gateway", "scope"),
    [
        ("10.1.2.3/32", None, None, "link"),
        ("10.1.2.3/32", "169.254.7.7", None, "link"),
        ("10.96.0.0/12", "10.1.2.3", "169.254.7.7", "universe"),
        ("0.0.0.0/0", "10.1.2.3", "169.254.7.7", "universe"),
        ("fd00::3/128", "fd00::7", None, "universe"),
        ("::/0", "fd00::3", "fd00::7", "universe"),
    ],
)
def test_a_route_is_packed_as_pyroute2_packs_it_and_decoded_again(destination, source, gateway, scope, table):
    network = Cidr.parse(destination)
    route = KernelRoute(network, source and Cidr.host(source), gateway and Cidr.host(gateway), table)
    attrs = {"RTA_DST": network.ip, "RTA_OIF": INDEX, "RTA_PREFSRC": source, "RTA_GATEWAY": gateway, "RTA_TABLE": table}
    fields = {"proto": rt_proto["kernel"], "type": rt_type["unicast"], "scope": rt_scope[scope]}

    packed = rtmessages.pack_route(INDEX, route)

    assert packed == encoded(rtmsg, attrs, family=network.family, dst_len=network.prefix, **fields)
    decoded = rtmessages.decode_route(bytes(HEADER.size) + packed, network.version, table)
    assert decoded == (INDEX, route, rt_proto["kernel"])


@pytest.mark.parametrize(
    ("rule", "attrs", "fields"),
    [
        (RoutingRule(4, 90, 7000), {}, {"family": AF_INET}),
        (
            RoutingRule(4, 90, 7000, Cidr.parse("10.1.0.0/16"), local=True),
            {"FRA_SRC": "10.1.0.0", "FRA_IIFNAME": "lo"},
            {"family": AF_INET, "src_len": 16},
        ),
        (RoutingRule(4, 90, 7000, mark=(0, 0x8000_0000)), {"FRA_FWMASK": 0x8000_0000}, {"family": AF_INET}),
        (
            RoutingRule(6, 90, 7000, Cidr.host("fd00::7"), mark=(0x10, 0x30), finds_source=True),
            {"FRA_SRC": "fd00::7", "FRA_FWMARK": 0x10, "FRA_FWMASK": 0x30},
            {"family": AF_INET6, "src_len": 128, "flags": FIB_RULE_FIND_SADDR},
        ),
    ],
    ids=str,
)
def test_a_routing_rule_is_packed_as_pyroute2_packs_it_and_decoded_again(rule, attrs, fields):
    attrs = {"FRA_PRIORITY": 90, "FRA_TABLE": 7000, **attrs, "FRA_PROTOCOL": rt_proto["kernel"]}

    packed = rtmessages.pack_routing_rule(rule)

    assert packed == encoded(fibmsg, attrs, action=FR_ACT_TO_TBL, **fields)
    assert rtmessages.decode_routing_rule(bytes(HEADER.size) + packed) == rule
