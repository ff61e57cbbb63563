"""Healthy containers on which a stock plugin's own CHECK fails. Nomad would destroy their network for it."""

import pytest

from tests.lab.conflists import TUNING, bridge, macvlan, stock, wrapped
from tests.lab.host import sh
from tests.lab.tools import newest_plugins

NO_MASTER = {key: value for key, value in macvlan().items() if key != "master"}
CAPITALS = {"CNI_ARGS": "IgnoreUnknown=1;MAC=02:AB:00:00:00:01"}
PORT_RANGE = {"net.ipv4.ip_local_port_range": "2000 60000"}
# Each has the plugins, the environment, and what happens after the ADD, on the host or in the container.
CASES = {
    "a port with a lower MAC joins the bridge": (
        [bridge(isGateway=False, ipMasq=False)],
        {},
        lambda container: sh("ip link add low address 02:00:00:00:00:01 master br88 up type veth peer name far"),
    ),
    "udev gives the host end another MAC": (
        [bridge()],
        {},
        lambda container: sh(f"ip link set {host_end(container)} address 02:00:00:00:00:99"),
    ),
    "a bridge has no IPAM": ([{"type": "bridge", "bridge": "br88"}], {}, None),
    "a MAC is in capitals": ([macvlan(), {"type": "tuning"}], CAPITALS, None),
    "a MAC has dashes": ([macvlan(), {"type": "tuning", "mac": "02-ab-00-00-00-01"}], {}, None),
    "a sysctl has two numbers": ([macvlan(), {"type": "tuning", "sysctl": PORT_RANGE}], {}, None),
    "a second tuning sets the MTU": ([macvlan(), TUNING, {"type": "tuning", "mtu": 1300}], {}, None),
    "the container turns promiscuous": ([macvlan(), TUNING], {}, lambda c: c.sh("ip link set eth0 promisc on")),
    "the host loses the default route that chose the master": ([NO_MASTER], {}, lambda _: sh("ip route del default")),
    "bandwidth has no limits": ([bridge(), {"type": "bandwidth"}], {}, None),
}


def host_end(container):
    return next(item["name"] for item in container.result["interfaces"] if item["name"].startswith("veth"))


def start(lab, form, case):
    plugins, env, change = CASES[case]
    sh("ip route replace default via 192.168.50.254")
    container = lab.attached(conflist := form(*plugins), **env)
    if change:
        change(container)
    return container, lambda: lab.check(conflist, container, **env)


@pytest.mark.parametrize("case", CASES)
def test_the_bare_plugin_fails_it(lab, case):
    _, check = start(lab, stock, case)

    assert check().status != 0


@pytest.mark.parametrize("release", ["packaged", "newest"])
@pytest.mark.parametrize("case", CASES)
def test_check_passes_it_and_still_notices_real_damage(lab, case, release):
    if release == "newest":
        lab.plugins = newest_plugins()
    container, check = start(lab, wrapped, case)

    check().ok()

    container.sh("ip addr flush dev eth0") if container.addresses() else container.sh("ip link del eth0")
    assert check().error()


def test_a_bridge_with_no_ipam_fails_once_the_containers_interface_is_renamed(lab):
    container = lab.attached(conflist := wrapped({"type": "bridge", "bridge": "br88"}))

    container.sh("ip -batch -", stdin="link set eth0 down\nlink set eth0 name other")

    lab.check(conflist, container).error()
