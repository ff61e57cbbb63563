"""Links that earlier releases made, beside new ones."""

import json
import re
from contextlib import contextmanager
from functools import cache

import pytest

from tests.lab import product
from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import HOME, sh
from tests.lab.reloads import flush, troubles
from tests.lab.site import BEHIND, BRIDGE, V4, Flow, Site, both
from tests.lab.traffic import open_socket

pytestmark = pytest.mark.xdist_group("released")  # One worker installs them.
OLD = {"allow": both(8500), "routes": BEHIND[::-1]}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return cache(lambda version: product.install_released(tmp_path_factory.mktemp(version), version))


@pytest.fixture
def as_release(released, lab):
    @contextmanager
    def use(version):
        current, lab.executable = lab.executable, released(version)
        yield
        lab.executable = current

    return use


def start(lab, servers, as_release, iptables, version, **link):
    """Two links of that release, and a new one. Returns a check of all their traffic too."""
    site = Site(lab, servers, "auto")
    lab.use_backend(iptables)
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    proxy, conflist = site.on_bridge(), wrapped(macvlan(dual=True), PORTMAP, hostLink=OLD | link)
    with as_release(version):
        first, second = site.start(conflist, 8080), site.start(conflist)
    sh("sysctl net.ipv4.conf.lan0.route_localnet=0")
    new = site.attach({"from": BRIDGE, "clientAddress": "keep"}, 8081, routed=True)

    def flows(net):
        return {
            **{Flow(one, net.fixed, 8500): one.ip[net.index] for one in (first, second)},
            **{Flow(one, net.fixed, 22): None for one in (first, second)},
            **{Flow(one, net.behind, 80): one.ip[net.index] for one in (first, second)},
            Flow(None, first.ip[net.index], 80): net.fixed,
            Flow(site.router, net.host, 8080): net.fixed,
            Flow(new, net.fixed, 8080): net.fixed,
            Flow(site.router, net.host, 8081): net.lan,
            Flow(proxy, new.ip[net.index], 81): proxy.ip[net.index],
        }

    site.expect(flows)
    return (first, second, new), lambda: site.expect(flows)


def colliding(engine):
    """Two ports that release 0.2 hashes to one number on the lab's LAN, each as the only one allowed."""
    return {"iptables": (9298, 38050), "nftables": (45251, 52766)}[engine]


def assert_all_goes(lab, containers):
    for container in containers:
        lab.delete(container.conflist, container).ok()
    assert lab.routing() == []
    lab.cli("cleanup", "--all").ok()
    assert [item for item in lab.state() if re.search("cni.order|CNI-ORDER|cnio-", item)] == []


@pytest.mark.parametrize(("iptables", "by"), [("nft", "repair"), ("legacy", "apply"), ("nft", "repair after a flush")])
def test_those_of_0_1_work_are_converted_one_by_one_and_torn_down_whole(lab, servers, as_release, iptables, by):
    (first, second, new), all_works = start(lab, servers, as_release, iptables, "0.1.0")
    assert "release 0.1 made its link" in lab.cli("doctor").ok()

    lab.check(second.conflist, second).ok()
    all_works()
    if "flush" in by:
        flush()
        assert "repair-needed" in troubles(lab.cli("doctor", "--json"))
    (HOME / "net.conflist").write_text(json.dumps(first.conflist))
    assert "release 0.1" in lab.cli(*(("apply", HOME / "net.conflist") if by == "apply" else ["repair"])).ok()

    all_works()
    lab.cli("repair", "--check").ok()
    assert [rule for rule in lab.rules() if re.search("CNI-ORDER-[IF]-", rule)] == []
    assert "cnio-" not in sh("ip route") + sh("ip -6 route") and "clsact" in sh(f"tc qdisc show dev {first.host_end}")
    assert_all_goes(lab, (first, second, new))


def test_one_of_0_1_that_was_never_converted_is_torn_down_whole(lab, servers, as_release):
    assert_all_goes(lab, start(lab, servers, as_release, "nft", "0.1.0")[0])


def test_those_of_0_2_on_iptables_stay_as_they_are(lab, servers, as_release):
    containers, all_works = start(lab, servers, as_release, "nft", "0.2.0")

    lab.cli("repair", "--check").ok()
    flush()
    lab.cli("repair").ok()

    all_works()
    assert_all_goes(lab, containers)


def test_those_of_0_2_on_nftables_are_converted_under_open_connections(lab, servers, as_release):
    (first, second, new), all_works = start(lab, servers, as_release, "nft", "0.2.0", backend="nftables")
    assert "release 0.2 made it" in lab.cli("doctor").ok()
    with open_socket(first.netns, V4.behind, "tcp") as connection:
        connection.settimeout(10)
        connection.connect((V4.behind, 80))

        lab.check(second.conflist, second).ok()
        all_works()
        assert "release 0.2" in lab.cli("repair").ok()

        connection.send(b"?")
        assert connection.recv(100).decode() == first.ip[0]
    all_works()
    lab.cli("repair", "--check").ok()
    assert "chain marks" not in sh("nft list table inet cni_order")
    assert_all_goes(lab, (first, second, new))


@pytest.mark.parametrize("engine", ["iptables", "nftables"])
def test_two_policies_that_0_2_gave_one_number_are_told_apart(lab, servers, as_release, engine):
    site, numbers = Site(lab, servers, "auto"), colliding(engine)
    site.listen(None, *numbers)
    with as_release("0.2.0"):
        both_ = [site.start(wrapped(macvlan(), hostLink={"backend": engine, "allow": [f"{n}/tcp"]})) for n in numbers]

    assert "repair-needed" in troubles(lab.cli("doctor", "--json"))
    lab.cli("repair").ok()

    site.expect(
        lambda _: {
            Flow(one, V4.fixed, port, protocols=("tcp",)): one.ip[0] if port == own else None
            for one, own in zip(both_, numbers, strict=True)
            for port in numbers
        }
    )


@pytest.mark.parametrize("backend", ["iptables", "nftables"])
def test_cleanup_takes_the_marks_that_0_2_left_after_its_last_link(lab, as_release, backend):
    conflist = wrapped(macvlan(), hostLink={"backend": backend})
    with as_release("0.2.0"):
        lab.delete(conflist, lab.attached(conflist)).ok()

    assert "that mark packets" in lab.cli("cleanup").ok()
    assert not re.search('mangle -A (OUTPUT|PREROUTING)|"marks"', " ".join(lab.rules()))


def test_after_a_downgrade_0_2_reads_the_records_and_makes_links_of_its_own(lab, as_release):
    conflist = wrapped(macvlan(), hostLink={"backend": "nftables"})
    newer = lab.attached(conflist)

    with as_release("0.2.0"):
        for container in (lab.attached(conflist), newer):
            lab.delete(conflist, container).ok()
        lab.cli("cleanup", "--all").ok()

    assert (lab.records(), lab.routing(), "cni_order" in sh("nft list tables")) == ([], [], False)


@pytest.mark.parametrize("when", ["before", "after a downgrade"])
def test_a_new_link_does_not_open_the_hosts_firewall_to_one_of_0_2(lab, servers, as_release, when):
    site = Site(lab, servers, "nftables")
    site.listen(None, 22)
    sh("iptables -P INPUT DROP")
    if when != "before":
        site.attach({"allow": []})
    with as_release("0.2.0"):
        old = site.attach({})
    if when == "before":
        site.attach({"allow": []})

    site.expect(lambda _: {Flow(old, V4.fixed, 22): None})
