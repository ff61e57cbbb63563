"""CHECK allows for what later plugins rightly changed, and still notices damage."""

import pytest

from tests.lab.conflists import bridge, macvlan, ptp, scripted, stock, wrapped
from tests.lab.host import HOME
from tests.lab.product import STOCK_PLUGINS
from tests.lab.tools import fetched

SBR = {"type": "sbr"}
NEW_MAC = {"type": "tuning", "mac": "02:00:00:00:00:42"}


def wrapper(*delegates, **keys):
    return wrapped(*delegates, **keys)["plugins"][0]


@pytest.fixture(params=["bullseye", None, "testing"], ids=["oldest", "installed", "newest"])
def release(request, lab):
    suite = request.param
    lab.plugins = fetched(f"containernetworking-plugins-{suite}/usr/lib/cni") if suite else STOCK_PLUGINS


@pytest.mark.parametrize("second", [bridge, ptp])
def test_the_remedy_for_two_default_routes_works_and_passes_check(lab, release, second):
    delegates = [macvlan(), second(ifname="aux0", ipMasq=False, ipam=bridge(default=True)["ipam"])]
    remedy = '{"type": "sbr", "ifname": "aux0"}'
    message = lab.add(wrapped(*delegates, version="0.4.0"), lab.container()).error(7)
    assert remedy in message and "priority" not in message
    conflist = wrapped(*delegates, {**SBR, "ifname": "aux0"}, version="0.4.0")

    container = lab.attached(conflist)

    lab.check(conflist, container).ok()
    assert "dev eth0" in container.sh("ip route get 198.51.100.1")
    assert "dev aux0" in container.sh("ip route get 198.51.100.1 from 10.88.0.2")


@pytest.mark.parametrize(
    "damage",
    ["route del default table 100", "rule del table 100", "addr flush dev eth0", "link set eth0 address 02:0:0:0:0:9"],
)
@pytest.mark.parametrize(
    "conflist", [wrapped(macvlan(), SBR), stock(wrapper(macvlan()), SBR)], ids=["sbr inside", "sbr after"]
)
def test_moved_routes_hide_no_damage(lab, conflist, damage):
    container = lab.attached(conflist)
    lab.check(conflist, container).ok()

    container.sh(f"ip {damage}")

    lab.check(conflist, container).error()


@pytest.mark.parametrize(
    "conflist",
    [
        stock(wrapper(macvlan(), bridge(ifname="aux0")), NEW_MAC),
        stock(wrapper(macvlan(), hostLink={}), NEW_MAC),
        stock(bridge(), wrapper(NEW_MAC, macvlan(ifname="aux0"))),
        stock(macvlan(), wrapper({"type": "portmap"}, hostLink={}), NEW_MAC),
    ],
    ids=["after", "after a host link", "inside, for a plugin before", "after, for a plugin before"],
)
def test_a_mac_that_tuning_set_passes_and_any_other_does_not(lab, conflist):
    container = lab.attached(conflist)

    lab.check(conflist, container).ok()

    container.sh("ip link set eth0 address 02:00:00:00:00:09")
    assert "02:00:00:00:00:09" in lab.check(conflist, container).error()


def test_routes_that_a_later_plugin_took_or_added_are_expected_as_its_result_says(lab):
    conflist = wrapped(macvlan(), bridge(ifname="aux0"), secondaryAddresses="report")
    container = lab.attached(conflist)
    final = {**container.result, "routes": [{"dst": "10.9.0.0/16"}]}
    container.sh("ip route del default")

    assert "10.9.0.0" in lab.check(conflist, container, previous=final).error()
    container.sh("ip route add 10.9.0.0/16 dev eth0")
    lab.check(conflist, container, previous=final).ok()


def test_a_delegate_that_checks_its_mtu_is_told_the_one_that_tuning_set(lab):
    lab.plugins = HOME / "own"
    lab.plugins.mkdir()
    for name in ("vlan", "tuning"):  # This kernel may have no VLANs.
        (lab.plugins / name).symlink_to(HOME / "plugins/scripted")
    conflist = wrapped(scripted("vlan", mtu=1500), scripted("tuning", mtu=1400))

    lab.check(conflist, lab.attached(conflist)).ok()

    assert [[call["stdin"]["mtu"] for call in lab.calls(verb)] for verb in ("ADD", "CHECK")] == [
        [1500, 1400],
        [1400, 1400],
    ]


@pytest.mark.parametrize("said", ["could not check ipv4 dnat: no chain", "policy route not found in routing table"])
def test_another_plugins_failure_is_not_excused_for_sounding_like_a_stock_one(lab, said):
    conflist = wrapped(macvlan(), scripted(CHECK={"stdout": {"code": 999, "msg": said}, "exit": 1}))

    assert said in lab.check(conflist, lab.attached(conflist)).error(999)
