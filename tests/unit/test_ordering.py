import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cni_order.config.settings import Primary
from cni_order.ordering import order
from cni_order.spec.addresses import Cidr
from cni_order.spec.document import encode
from cni_order.spec.errors import CniError
from cni_order.spec.results import read_result, write_result

NETNS = "/run/netns/c"


def read(document, ifname="eth0"):
    return read_result(document, "1.1.0", ifname, NETNS, "the result")


def part(name, *addresses, sandbox=True, **keys):
    interface = {"name": name, **({"sandbox": NETNS} if sandbox else {})}
    return read({"interfaces": [interface], "ips": [{"address": a, "interface": 0} for a in addresses], **keys}, name)


def primary(ifname=None, subnets=(), family=4):
    return Primary(ifname, tuple(map(Cidr.parse, subnets)), family)


def listed(result):
    return [str(address.cidr) for address in result.addresses]


PARTS = [part("net1", "10.1.0.2/24"), part("aux0", "10.2.0.2/24"), part("br0", "10.3.0.1/24", sandbox=False)]


@pytest.mark.parametrize(
    ("parts", "wanted", "expected"),
    [
        ([*PARTS, part("eth0", "10.0.0.2/24")], primary("net1", ["10.2.0.0/16"]), "net1"),
        ([*PARTS, part("eth0", "10.0.0.2/24")], primary(subnets=["10.9.0.0/16", "10.1.0.0/16", "10.0.0.0/8"]), "net1"),
        ([*PARTS, part("eth0", "10.0.0.2/24")], primary(subnets=["10.0.0.0/8"]), "eth0"),
        ([*PARTS, part("eth0", "10.0.0.2/24")], primary(), "eth0"),
        ([*PARTS, part("eth0")], primary(), "aux0"),
        ([part("lo", "127.0.0.1/8"), PARTS[0]], primary(), "net1"),
        ([PARTS[2], part("eth0")], primary(), "br0"),
        ([part("eth0"), part("aux0")], primary(), "eth0"),
    ],
)
def test_the_primary_is_the_first_rule_that_applies(parts, wanted, expected):
    assert order(parts, wanted, "eth0").full.interfaces[0].name == expected


@pytest.mark.parametrize(
    ("wanted", "key"), [(primary("eth9"), "primary.ifname"), (primary(subnets=["fd00::/8"]), "primary.subnets")]
)
def test_a_preference_that_matches_nothing_is_an_error(wanted, key):
    with pytest.raises(CniError, match=key):
        order(PARTS, wanted, "eth0")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (primary(), ["10.0.0.9/24", "10.0.0.1/24", "fd00::2/64", "fe80::1/64"]),
        (primary(family=6), ["fd00::2/64", "10.0.0.9/24", "10.0.0.1/24", "fe80::1/64"]),
        (primary(subnets=["10.0.0.0/30"], family=6), ["10.0.0.1/24", "fd00::2/64", "10.0.0.9/24", "fe80::1/64"]),
    ],
)
def test_one_familys_addresses_keep_their_order_unless_subnets_says_otherwise(wanted, expected):
    given_order = part("eth0", "fe80::1/64", "10.0.0.9/24", "fd00::2/64", "10.0.0.1/24")

    assert listed(order([given_order], wanted, "eth0").full) == expected


def test_a_host_interface_with_a_sandbox_ones_name_is_left_out():
    ordered = order([part("eth0", "10.9.0.1/24", sandbox=False), part("eth0", "10.0.0.2/24")], primary(), "eth0")

    assert [item.key for item in ordered.full.interfaces] == [("eth0", True)]
    assert listed(ordered.full) == ["10.0.0.2/24"]


def test_omit_drops_the_routes_known_to_be_a_secondarys_and_dns_is_the_primarys():
    routes = [{"dst": "10.8.0.0/16", "gw": "10.2.0.1"}, {"dst": "::/0"}, {"dst": "0.0.0.0/0", "gw": "10.0.0.1"}]
    parts = [
        part("aux0", "10.2.0.2/24", routes=[{"dst": "9.0.0.0/8"}], dns={"nameservers": ["10.2.0.1"]}),
        part("eth0", "10.0.0.2/24", routes=routes),
    ]

    ordered = order(parts, primary(), "eth0")

    assert [str(r.destination) for r in ordered.primary_only.routes] == ["0.0.0.0/0", "::/0"]
    assert [str(r.destination) for r in ordered.full.routes] == ["0.0.0.0/0", "9.0.0.0/8", "10.8.0.0/16", "::/0"]
    assert "dns" not in ordered.full.fields


@st.composite
def documents(draw):
    """Each address and route carries the name of its interface in a field that the product doesn't know."""
    keys = draw(
        st.lists(
            st.tuples(st.sampled_from(["eth0", "eth1", "aux0", "br0", "é"]), st.booleans()), min_size=1, max_size=6
        )
    )
    interfaces = [
        {"name": name, "mac": draw(st.sampled_from(["", "02:01", "02:02"])), **({"sandbox": NETNS} if inside else {})}
        for name, inside in keys
    ]
    cidrs = st.sampled_from(
        ["10.0.0.2/24", "10.0.0.3/24", "10.1.0.2/16", "169.254.0.9/16", "fd00::2/64", "fd01::2/64", "fe80::2/64"]
    )
    owned = draw(st.lists(st.tuples(st.integers(0, len(keys) - 1), cidrs), max_size=8))
    route = st.fixed_dictionaries(
        {"dst": st.sampled_from(["0.0.0.0/0", "::/0", "10.7.0.0/16"])},
        optional={
            "gw": st.sampled_from(["10.0.0.1", "10.1.0.1", "fd01::1"]),
            "table": st.integers(0, 2),
            "priority": st.integers(0, 2),
        },
    )
    ips = [{"address": cidr, "interface": index, "of": list(keys[index])} for index, cidr in owned]
    return {
        "interfaces": interfaces,
        "ips": ips,
        "routes": draw(st.lists(route, max_size=5)),
        "extra": draw(st.integers(0, 2)),
    }


PREFERENCES = st.sampled_from(
    [primary(), primary(family=6), primary("eth1"), primary(subnets=["fd01::/16", "10.0.0.0/8"])]
)


def outputs(documents, wanted):
    try:
        ordered = order(list(map(read, documents)), wanted, "eth0")
    except CniError as error:
        return error.msg
    return [write_result(result) for result in (ordered.full, ordered.primary_only)]


def shuffled(document, random):
    """Any permutation, except within one interface's addresses of one family."""
    positions = random.sample(range(len(document["interfaces"])), len(document["interfaces"]))

    def group(ip):
        return (*ip["of"], ipaddress.ip_interface(ip["address"]).version)

    queues = {group(ip): [one for one in document["ips"] if group(one) == group(ip)] for ip in document["ips"]}
    ips = [queues[group(ip)].pop(0) for ip in random.sample(document["ips"], len(document["ips"]))]
    return {
        **document,
        "interfaces": [document["interfaces"][i] for i in positions],
        "ips": [{**ip, "interface": positions.index(ip["interface"])} for ip in ips],
        "routes": random.sample(document["routes"], len(document["routes"])),
    }


@given(documents(), PREFERENCES, st.randoms(use_true_random=False))
def test_any_permutation_gives_the_same_bytes(document, wanted, random):
    other = {
        "interfaces": [{"name": "net9", "sandbox": NETNS}],
        "ips": [{"address": "10.9.0.2/24", "interface": 0}],
        "extra": 7,
    }

    assert encode(outputs([other, shuffled(document, random)], wanted)) == encode(outputs([document, other], wanted))


@given(documents(), PREFERENCES)
def test_ordering_an_ordered_result_changes_nothing(document, wanted):
    once = outputs([document], wanted)
    for mode in () if isinstance(once, str) else (0, 1):
        assert outputs([once[mode]], wanted)[mode] == once[mode]


@given(documents())
def test_indexes_follow_their_interfaces_and_no_address_is_lost(document):
    full = outputs([document], primary())[0]

    found = set()
    for ip in full.get("ips", ()):
        interface = full["interfaces"][ip["interface"]]
        assert [interface["name"], "sandbox" in interface] == ip["of"]
        found.add((*ip["of"], ip["address"]))
    inside = {item["name"] for item in document["interfaces"] if "sandbox" in item}
    assert found == {(*ip["of"], ip["address"]) for ip in document["ips"] if ip["of"][1] or ip["of"][0] not in inside}
