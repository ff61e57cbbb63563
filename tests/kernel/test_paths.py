"""A veth's path on the host is put back as it was made, and only where that harms nobody."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from tests.kernel.mishaps import MISHAPS, Scene
from tests.lab.conflists import PORTMAP, bridge, chained, ipam, ports, ptp, wrapped
from tests.lab.host import HOME, sh, stand_in, wait_until
from tests.lab.reloads import flush, troubles, watching
from tests.lab.tools import newest_plugins
from tests.lab.traffic import ask, pings
from tests.shipping.checks import overlay

BRIDGES_PLUGINS = {"bridge", "host-local"}


def veth_of(container):
    return next(item["name"] for item in container.result["interfaces"] if item["name"].startswith("veth"))


def master_of(name):
    return json.loads(sh(f"ip -j link show {name}"))[0].get("master")


@pytest.mark.parametrize(
    ("network", "mishap"),
    [
        ("bridge", "veth off its bridge"),
        ("bridge", "addresses flushed"),
        ("bridge", "routes flushed"),
        ("adopted", "bridge made anew"),
        ("chained", "bridge down and up"),
        ("ptp", "veth down and up"),
        ("ptp", "routes flushed"),
    ],
)
def test_watch_notices_by_itself(site, network, mishap):
    scene = Scene(site, network)
    with watching(site.lab) as watch:
        MISHAPS[mishap].happen(scene)

        wait_until(lambda: "restored" in watch.printed, 60)
        scene.assert_all_probes_work()


@pytest.mark.parametrize(("network", "mishap"), [("bridge", "bridge made anew"), ("ptp", "addresses flushed")])
def test_check_mends_it_and_passes(site, network, mishap):
    scene = Scene(site, network)
    MISHAPS[mishap].happen(scene)

    site.lab.check(scene.conflist, scene.container).ok()

    scene.assert_all_probes_work()


def test_the_next_containers_start_brings_a_deleted_bridge_back_for_all(lab):
    conflist = wrapped(bridge())
    old = lab.attached(conflist)
    sh("ip link del br88")
    assert (troubles(lab.cli("repair", "--json")), "br88" in sh("ip link")) == ({"interface-down"}, False)
    new = lab.attached(conflist)

    assert f"the place of {veth_of(old)} on the bridge br88" in lab.cli("repair").ok()

    assert pings(old.netns, new.addresses()[0]) and pings(old.netns, "10.88.0.1")


@pytest.mark.parametrize(
    "change",
    [
        ["ip link del br88", "ip link add br88 up type bridge", "ip addr add 10.77.0.1/24 dev br88"],
        ["ip addr flush dev br88", "ip link add br2 up type bridge", "ip addr add 10.88.0.1/16 dev br2"],
    ],
    ids=["another subnet", "the gateway moved"],
)
def test_a_bridge_that_was_renumbered_on_purpose_is_left_alone(lab, change):
    lab.attached(wrapped(bridge()))
    for command in change:
        sh(command)
    before = sh("ip -4 -o addr"), sh("ip -o link show master br88")

    reply = lab.cli("repair", "--json")

    assert "restart-needed" in troubles(reply) and (sh("ip -4 -o addr"), sh("ip -o link show master br88")) == before


def test_of_two_gateways_that_a_bridge_has_had_only_the_newer_comes_back(lab):
    old = lab.attached(wrapped(bridge()))
    new = lab.attached(wrapped(bridge(ipam=ipam(77, dual=False), forceAddress=True)))
    sh("ip addr flush dev br88")

    reply = lab.cli("repair", "--json")

    assert [finding["containerID"] for finding in reply.json["findings"] if finding["id"] == "restart-needed"] == [
        old.id
    ]
    assert pings(new.netns, "10.77.0.1") and "10.88.0.1" not in sh("ip addr")


@pytest.mark.parametrize("change", ["down", "master other"])
def test_a_veth_that_was_set_down_or_moved_is_only_reported(lab, change):
    veth = veth_of(lab.attached(wrapped(bridge())))
    sh("ip link add other up type bridge"), sh(f"ip link set {veth} {change}")
    before = master_of(veth), "UP" in sh(f"ip -br link show {veth}")

    reply = lab.cli("repair", "--json")

    assert (troubles(reply), reply.json["changed"]) == ({"interface-down"}, []) and veth in reply.stdout
    assert (master_of(veth), "UP" in sh(f"ip -br link show {veth}")) == before


@pytest.mark.parametrize("release", ["1.1", "newest"])
def test_a_port_comes_back_isolated_if_its_plugin_had_isolated_it(lab, release):
    if release == "newest":
        lab.plugins = newest_plugins()
    conflist = wrapped(bridge(portIsolation=True))
    first, second = lab.attached(conflist), lab.attached(conflist)
    assert lab.cli("repair", "--check").status == 0
    sh(f"ip link set {veth_of(first)} nomaster")

    lab.cli("repair").ok()

    assert pings(first.netns, "10.88.0.1") and pings(first.netns, second.addresses()[0]) == (release == "1.1")


def test_an_upgrade_of_the_plugins_isolates_no_running_container(lab):
    lab.plugins = shutil.copytree(lab.plugins, HOME / "upgraded", ignore=lambda _, names: set(names) - BRIDGES_PLUGINS)
    conflist = wrapped(bridge(portIsolation=True))
    first, second = lab.attached(conflist), lab.attached(conflist)
    shutil.copy(newest_plugins() / "bridge", lab.plugins)

    assert lab.cli("repair", "--json").ok()["changed"] == []

    assert pings(first.netns, second.addresses()[0])


@pytest.mark.parametrize("loss", ["its lease has passed on", "nothing records its config"])
def test_a_veth_stays_off_its_bridge_where_it_could_do_harm_there(lab, loss):
    container = lab.attached(chained(bridge()) if loss == "nothing records its config" else wrapped(bridge()))
    sh(f"ip link set {veth_of(container)} nomaster")
    if loss == "its lease has passed on":
        Path("/var/lib/cni/networks/net/10.88.0.2").write_text("another\r\neth0")

    assert (lab.cli("repair").status, master_of(veth_of(container))) == (1, None)


def test_what_a_container_changes_in_its_own_netns_stays(lab):
    container = lab.attached(wrapped(ptp(ipam=ipam(89, dual=False, default=True))))
    container.sh("ip route del default")

    assert lab.cli("repair", "--json").ok() == {"findings": [], "changed": []}
    assert "default" not in container.sh("ip route")


def undo_each_write_of_a_host_port():
    undo = "/usr/sbin/xtables-nft-multi iptables -t nat -F CNI-HOSTPORT-DNAT 2>/dev/null"
    real = "/usr/sbin/xtables-nft-multi iptables-restore"
    for name in ("iptables-restore", "iptables-nft-restore"):
        stand_in(name, f'{real} "$@"; status=$?; {undo}; exit $status')


def test_what_is_gone_again_after_the_write_is_not_called_restored(lab, servers):
    container = lab.attached(wrapped(bridge(), PORTMAP), runtime=ports(8080))
    servers.listen(container.netns, 80)
    flush()
    undo_each_write_of_a_host_port()

    reply = lab.cli("repair", "--json")

    assert not ask(lab.lan.netns, "192.168.50.1", 8080, timeout=0.3)
    assert (reply.status, troubles(reply)) == (1, {"repair-undone"})
    assert reply.json["changed"] and not any("host port" in change for change in reply.json["changed"])


def test_watch_leaves_a_bridge_to_the_add_that_is_making_it_with_another_subnet(lab):
    old = lab.attached(wrapped(bridge()))
    sh("ip link del br88")
    go_on = HOME / "go-on"
    (HOME / "plugins/slow-ipam").write_text(
        f"#!/bin/sh\nuntil [ -e {go_on} ]; do sleep 0.05; done\nexec {lab.plugins}/host-local\n"
    )
    (HOME / "plugins/slow-ipam").chmod(0o755)
    renumbered = wrapped(bridge(ipam=ipam(77, dual=False) | {"type": "slow-ipam"}))
    new = lab.container()
    with watching(lab) as watch:
        with watch.reacting():
            add = lab.start_call("ADD", renumbered, new)
            wait_until(lambda: "br88" in sh("ip link"))
        lab.cli("repair")
        go_on.touch()

        lab.finish(add).ok()

        wait_until(lambda: "in place of its gateway" in watch.printed, 60)
    assert pings(new.netns, "10.77.0.1") and master_of(veth_of(old)) is None


def install(conflist):
    """Put a conflist where runtimes look for it, in the lab's own view of /etc."""
    overlay("etc")
    Path("/etc/cni/net.d").mkdir(parents=True, exist_ok=True)
    Path("/etc/cni/net.d/net.conflist").write_text(json.dumps(conflist))


@pytest.mark.parametrize("mender", ["repair", "CHECK"])
@pytest.mark.parametrize("emptied_by", ["a failed ADD", "a flush"])
def test_an_empty_bridge_is_left_to_the_subnet_that_its_conflist_has_now(lab, emptied_by, mender):
    old = lab.attached(wrapped(bridge()))
    renumbered = wrapped(bridge(ipam=ipam(77, dual=False)))
    install(renumbered)
    if emptied_by == "a flush":
        sh("ip addr flush dev br88")
    else:
        sh("ip link del br88")
        lab.add(renumbered, lab.container(), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.9").error()
        assert "br88" in sh("ip link")

    if mender == "CHECK":
        lab.check(renumbered, old)
    else:
        reply = lab.cli("repair", "--json")

    assert pings(lab.attached(renumbered).netns, "10.77.0.1")
    assert mender == "CHECK" or troubles(reply) == {"restart-needed"}


@pytest.mark.parametrize(
    "edited",
    [bridge(mtu=1400), bridge(77), bridge(ipam=ipam(77, dual=False), forceAddress=True)],
    ids=["the same subnet", "another bridge", "forceAddress"],
)
def test_a_gateway_comes_back_if_it_is_not_in_the_way_of_the_edited_conflist(lab, edited):
    old = lab.attached(wrapped(bridge()))
    install(wrapped(edited))
    sh("ip addr flush dev br88")

    lab.cli("repair").ok()

    assert pings(old.netns, "10.88.0.1") and lab.attached(wrapped(edited))


def test_each_ipv6_network_on_one_bridge_gets_its_gateway_back(lab):
    containers = {}
    for number in (77, 78):
        pool = {"type": "host-local", "subnet": f"fd00:{number}::/64"}
        containers[f"fd00:{number}::1"] = lab.attached(wrapped(bridge(ipam=pool), name=f"net{number}"))
    sh("ip link set br88 down"), sh("ip link set br88 up")

    lab.cli("repair").ok()

    for gateway, container in containers.items():
        wait_until(partial(pings, container.netns, gateway))


@pytest.mark.parametrize("beside", ["fd00:51::7/64 valid_lft 600 preferred_lft 600", "fd00:77::1/64"])
def test_an_ipv6_address_of_another_subnet_is_no_renumbering(lab, beside):
    container = lab.attached(wrapped(bridge(dual=True)))
    sh("ip addr del fd00:88::1/64 dev br88"), sh(f"ip addr add {beside} dev br88")
    sh(f"ip link set {veth_of(container)} nomaster")

    lab.cli("repair").ok()

    wait_until(lambda: pings(container.netns, "10.88.0.1") and pings(container.netns, "fd00:88::1"))


def test_a_veth_stays_off_a_bridge_that_came_back_with_only_another_ipv6_subnet(lab):
    container = lab.attached(wrapped(bridge(ipam={"type": "host-local", "subnet": "fd00:88::/64"})))
    sh("ip link del br88"), sh("ip link add br88 up type bridge"), sh("ip addr add fd00:77::1/64 dev br88")

    assert (troubles(lab.cli("repair", "--json")), master_of(veth_of(container))) == ({"restart-needed"}, None)


def test_watch_backs_off_from_what_is_undone_at_once(lab):
    lab.attached(wrapped(bridge(), PORTMAP), runtime=ports(8080))
    undo_each_write_of_a_host_port()
    sh("iptables -t nat -F CNI-HOSTPORT-DNAT")

    with watching(lab) as watch:
        wait_until(lambda: "keeps undoing" in watch.printed, 120)

        assert "restored" not in watch.printed
