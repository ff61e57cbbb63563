import pytest

from cni_order.spec.errors import CniError
from cni_order.spec.results import read_result, write_result

ETH0 = {"name": "eth0", "sandbox": "/ns"}
MODERN = {
    "cniVersion": "1.1.0",
    "interfaces": [{"name": "br0"}, {**ETH0, "mtu": 1400, "vendor": 1}],
    "ips": [
        {"address": "10.0.0.2/24", "gateway": "10.0.0.1", "interface": 1},
        {"address": "10.0.0.3/24", "interface": 1},
        {"address": "fd00::2/64", "interface": 1},
    ],
    "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0", "gw": "fd00::1"}],
    "dns": {"nameservers": ["10.0.0.1"]},
    "vendor": {"a": None},
}
OLD = {
    "cniVersion": "0.2.0",
    "ip4": {"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [{"dst": "0.0.0.0/0"}]},
    "ip6": {"ip": "fd00::2/64", "routes": [{"dst": "::/0", "gw": "fd00::1"}]},
    "dns": {"nameservers": ["10.0.0.1"]},
    "vendor": {"a": None},
}


def convert(document, version):
    return write_result(read_result(document, "1.0.0", "eth0", "/ns", "it"), version)


def test_a_result_survives_whole_at_its_own_version():
    assert (convert(MODERN, "1.1.0"), convert(OLD, "0.2.0")) == (MODERN, OLD)


@pytest.mark.parametrize("version", ["0.3.0", "0.3.1", "0.4.0"])
def test_before_1_0_addresses_have_a_version_and_interfaces_no_mtu(version):
    converted = convert(MODERN, version)

    assert [ip["version"] for ip in converted["ips"]] == ["4", "4", "6"]
    assert converted["interfaces"][1] == {**ETH0, "vendor": 1}
    assert convert(converted, "1.0.0")["ips"] == MODERN["ips"]


def test_0_2_0_has_the_first_address_of_each_family_and_gains_an_interface_on_the_way_up():
    assert convert(MODERN, "0.2.0") == OLD
    assert convert(OLD, "1.0.0")["interfaces"] == [ETH0]
    assert convert(OLD, "1.0.0")["routes"] == MODERN["routes"]


@pytest.mark.parametrize("index", [{}, {"interface": -1}, {"interface": None}])
def test_no_index_means_the_chains_own_interface(index):
    converted = convert({"interfaces": [{"name": "eth0"}], "IPs": [{"Address": "10.0.0.2/24", **index}]}, "1.0.0")

    assert converted["interfaces"][converted["ips"][0]["interface"]] == ETH0


def test_null_is_an_empty_result():
    assert convert(None, "1.0.0") == convert({"ips": None}, "1.0.0") == {"cniVersion": "1.0.0"}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ([], "must be an object"),
        ({"ips": {}}, "ips must be a list"),
        ({"ips": [{"address": "10.0.0.2"}]}, r"ips\[0\]: not a CIDR"),
        ({"ips": [{"address": "10.0.0.2/33"}]}, "not a CIDR"),
        ({"ips": [{"address": "../../x/8"}]}, "not an IP address"),
        ({"ips": [{"address": "10.0.0.2/8", "interface": 0}]}, "there are 0 interfaces"),
        ({"ips": [{"address": "10.0.0.2/8", "interface": -2}]}, "interface is -2"),
        ({"ips": [{"address": "10.0.0.2/8", "interface": True}]}, "must be an integer"),
        ({"routes": [{"dst": "::/0", "gw": "router"}]}, r"routes\[0\]"),
        ({"cniVersion": "9.0.0"}, "unknown cniVersion"),
    ],
)
def test_a_bad_result_is_refused_with_its_cause(document, cause):
    with pytest.raises(CniError, match=cause):
        convert(document, "1.0.0")
