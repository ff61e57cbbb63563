"""The order in which host-local leases. tests/kernel/test_probe.py compares it with the plugin's."""

import pytest

from cni_order.config.chains import Delegate
from cni_order.config.ranges import asking_for, in_leasing_order, read_range
from cni_order.spec.addresses import Cidr

LOW = {"subnet": "10.0.0.0/29", "rangeEnd": "10.0.0.3"}
HIGH = {"subnet": "10.0.1.0/29", "rangeStart": "10.0.1.4", "gateway": "10.0.1.5"}


@pytest.mark.parametrize(
    ("last_given", "expected"),
    [
        (None, "0.2 0.3 1.4 1.6"),
        ("10.0.0.2", "0.3 1.4 1.6 0.2"),
        ("10.0.1.4", "1.6 0.2 0.3 1.4"),
        ("10.0.1.6", "0.2 0.3 1.4 1.6"),
        ("10.0.0.5", "0.2 0.3 1.4 1.6"),
        ("::a00:2", "0.2 0.3 1.4 1.6"),
    ],
)
def test_it_goes_round_once_from_the_last_address_and_skips_the_gateways(last_given, expected):
    order = in_leasing_order([read_range(LOW), read_range(HIGH)], last_given and Cidr.host(last_given))

    assert [address.ip.removeprefix("10.0.") for address in order] == expected.split()


def test_asking_for_an_address_keeps_the_other_arguments_and_leaves_malformed_ones_alone():
    def args_after(args):
        return asking_for(Delegate("", {"args": args}, "1.0.0"), ["10.0.0.2"]).config["args"]

    assert args_after({"x": 1, "CNI": {"IPs": ["fd00::2"], "mac": "m"}}) == {
        "x": 1,
        "cni": {"ips": ["fd00::2", "10.0.0.2"], "mac": "m"},
    }
    for malformed in ({"cni": "text"}, {"cni": {"ips": "text"}}):
        assert args_after(malformed) == malformed
