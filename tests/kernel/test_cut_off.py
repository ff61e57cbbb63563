"""Under `watch`, a linked container's health checks fail while its LAN can't reach it, and nothing else does."""

import pytest

from tests.kernel.mishaps import Scene
from tests.lab.conflists import macvlan, stock, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.processes import kill
from tests.lab.reloads import flush, troubles, watching
from tests.lab.site import V4
from tests.lab.traffic import ask, open_socket

POD = "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web"
# How a master is lost, and how it comes back.
OUTAGES = {
    "no carrier": (Scene.lose_carrier, Scene.regain_carrier),
    "down": (lambda _: sh("ip link set lan0 down"), lambda _: sh("ip link set lan0 up")),
    "gone": (lambda _: sh("ip link del lan0"), Scene.remake_master),
}


def passes_check(address):
    return bool(ask(None, address, 80, timeout=0.5))


def is_refused_at_once(address):
    with open_socket(None, address, "tcp") as client:
        client.settimeout(0.5)
        try:
            client.connect((address, 80))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False


def unplug(lab):
    lab.lan.sh("ip link set wire down")


def serving(lab, servers, conflist, **keys):
    container = lab.attached(conflist, **keys)
    servers.listen(container.netns, 80)
    return container.addresses(keys.get("ifname", "eth0"))[0]


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("network", ["macvlan", "dhcp"])
def test_health_checks_fail_while_the_master_is_lost_and_pass_when_it_is_back(site, network, outage):
    scene = Scene(site, network)
    lose, bring_back = OUTAGES[outage]
    with watching(site.lab):
        lose(scene)
        wait_until(lambda: not any(map(passes_check, scene.container.ip)), 60)

        bring_back(scene)

        wait_until(lambda: all(map(passes_check, scene.container.ip)), 60)


def test_without_a_carrier_host_ports_open_connections_the_way_to_the_host_and_check_go_on(site):
    scene = Scene(site, "macvlan")
    container = scene.container
    with watching(site.lab) as watch, open_socket(None, container.ip[0], "tcp") as established:
        established.settimeout(10)
        established.connect((container.ip[0], 80))
        scene.lose_carrier()
        wait_until(lambda: all(map(is_refused_at_once, container.ip)), 60)

        established.send(b"?")
        assert established.recv(100).decode() == V4.fixed
        through_the_master = ("the LAN to the container", "the container to the outside", "the host to the container")
        wait_until(lambda: all(name.startswith(through_the_master) for name in scene.failing_probes(1)))
        assert not ask(None, container.ip[0], 80, "udp", timeout=0.5)
        site.lab.check(scene.conflist, container).ok()
        assert "its master lan0 has no carrier" in watch.printed and "restored" not in watch.printed

    assert all(map(passes_check, container.ip)) and "withheld" not in sh("nft list tables")


def test_it_outlasts_a_flush_and_covers_a_container_that_starts_meanwhile(lab, servers):
    conflist = wrapped(macvlan(), hostLink={})
    unplug(lab)
    with watching(lab) as watch:
        address = serving(lab, servers, conflist)
        wait_until(lambda: is_refused_at_once(address), 60)

        flush()

        wait_until(lambda: "restored" in watch.printed and is_refused_at_once(address), 60)


def test_a_watch_that_is_killed_leaves_no_container_shut_off(lab, servers):
    address = serving(lab, servers, wrapped(macvlan(), hostLink={}))
    unplug(lab)
    watch = lab.start([lab.executable, "watch"])
    wait_until(lambda: is_refused_at_once(address), 60)

    kill(watch)

    wait_until(lambda: passes_check(address), 60)


def test_a_pods_eth0_and_a_container_on_another_master_are_spared(lab, servers):
    lab.uplink("lan1")
    elsewhere = serving(lab, servers, wrapped(macvlan(master="lan1", start=200), name="other", hostLink={}))
    conflist = wrapped(macvlan(), hostLink={})
    first_of_pod = serving(lab, servers, conflist, CNI_ARGS=POD)
    second_of_pod = serving(lab, servers, conflist, CNI_ARGS=POD, ifname="net1")
    with watching(lab):
        unplug(lab)

        wait_until(lambda: is_refused_at_once(second_of_pod), 60)

        assert passes_check(first_of_pod) and passes_check(elsewhere)


@pytest.mark.parametrize("loss", ["ip link set lan0 down", "ip link del lan0"])
@pytest.mark.parametrize("made", ["with no master named", "before the wrapper"])
def test_a_master_that_no_delegate_names_counts_too(lab, servers, made, loss):
    sh("ip route add default via 192.168.50.254")
    conflist = wrapped(macvlan(master=""), hostLink={})
    if made == "before the wrapper":
        conflist = stock(macvlan(), *wrapped({"type": "portmap"}, hostLink={})["plugins"])
    address = serving(lab, servers, conflist)
    with watching(lab):
        assert passes_check(address)

        sh(loss)

        wait_until(lambda: not passes_check(address), 60)


def test_a_master_whose_name_starts_with_veth_counts_too(lab, servers):
    far = lab.uplink("veth0")
    address = serving(lab, servers, wrapped(macvlan(master="veth0"), hostLink={}))
    with watching(lab):
        far.sh("ip link set wire down")

        wait_until(lambda: is_refused_at_once(address), 15)

        assert troubles(lab.cli("repair", "--json")) == {"interface-down"}
