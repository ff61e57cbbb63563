"""Links that an earlier release left running."""

import json
import re
from contextlib import contextmanager
from functools import cache

import pytest

from tests.lab import product
from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import DATA_DIR, HOME, saved, sh, stand_in
from tests.lab.kernels import without_nft
from tests.lab.multus import ROUTED, pod, route_like_calico, second_network
from tests.lab.namespaces import tmpfs
from tests.lab.processes import KILLED, killing_at
from tests.lab.reloads import flush, troubles
from tests.lab.site import BEHIND, BRIDGE, V4, Flow, Site, both
from tests.lab.traffic import open_socket, reaches

pytestmark = pytest.mark.xdist_group("released")  # One worker installs them.
OLD = {"allow": both(8500), "routes": BEHIND[::-1]}
ON_IPTABLES = {"backend": "iptables", "clientAddress": "keep"}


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
    """Two links of that release. Returns them, their site, and a check of their traffic."""
    site = Site(lab, servers, iptables)
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    conflist = wrapped(macvlan(dual=True), PORTMAP, hostLink=OLD | link)
    with as_release(version):
        first, second = site.start(conflist, 8080), site.start(conflist)

    def flows(net):
        return {
            **{Flow(one, net.fixed, 8500): one.ip[net.index] for one in (first, second)},
            **{Flow(one, net.fixed, 22): None for one in (first, second)},
            **{Flow(one, net.behind, 80): one.ip[net.index] for one in (first, second)},
            Flow(None, first.ip[net.index], 80): net.fixed,
            Flow(site.router, net.host, 8080): net.lan if "clientAddress" in link else net.fixed,
        }

    return (first, second), site, lambda: site.expect(flows)


def old_rules(lab):
    return [rule for rule in lab.rules() if re.search(r'^ip.*(CNI-ORDER|cni-order)|"name": "marks"', rule)]


def assert_all_goes(lab, containers):
    for container in containers:
        lab.delete(container.conflist, container).ok()
        assert "cni-order" not in container.sh("nft list ruleset") + container.sh("iptables-save")
    assert (lab.routing(), old_rules(lab)) == ([], [])
    lab.cli("cleanup", "--all").ok()
    assert [item for item in lab.state() if re.search("cni.order|CNI-ORDER|cnio-", item)] == []


OUTDATED = {
    "0.1.0": ("nft", "0.1.0", {}),
    "0.2.0 on nftables": ("nft", "0.2.0", {"backend": "nftables"}),
    "0.2.0 on iptables": ("legacy", "0.2.0", {}),
    "0.3.0 on iptables-nft": ("nft", "0.3.0", ON_IPTABLES),
    "0.3.0 on iptables-legacy": ("legacy", "0.3.0", ON_IPTABLES),
}


@pytest.mark.parametrize("case", OUTDATED)
def test_an_outdated_link_works_until_made_anew_and_the_old_rules_go_with_the_last(lab, servers, as_release, case):
    iptables, version, link = OUTDATED[case]
    (first, second), site, all_works = start(lab, servers, as_release, iptables, version, **link)
    proxy, new = site.on_bridge(), site.attach({"from": BRIDGE}, routed=True)
    all_works()
    assert "must be made anew" in lab.cli("doctor").stdout

    lab.check(second.conflist, second).ok()
    all_works()
    assert old_rules(lab)
    assert lab.cli("repair").ok().count("must be made anew") == 1

    all_works()
    site.expect(lambda net: {Flow(proxy, new.ip[net.index], 81): net.fixed})
    lab.cli("repair", "--check").ok()
    assert (old_rules(lab), "cnio-" in sh("ip route") + sh("ip -6 route")) == ([], False)
    assert_all_goes(lab, (first, second, new))


@pytest.mark.parametrize("case", ["0.1.0", "0.2.0 on nftables", "0.3.0 on iptables-nft"])
def test_one_that_was_never_made_anew_is_torn_down_whole(lab, servers, as_release, case):
    iptables, version, link = OUTDATED[case]

    assert_all_goes(lab, start(lab, servers, as_release, iptables, version, **link)[0])


def test_after_a_flush_check_brings_an_outdated_link_back(lab, servers, as_release):
    containers, _, all_works = start(lab, servers, as_release, "nft", "0.3.0", **ON_IPTABLES)
    flush()

    for container in containers:
        lab.check(container.conflist, container).ok()

    all_works()


def test_apply_makes_an_outdated_link_anew_with_its_new_settings(lab, servers, as_release):
    (first, _), site, _ = start(lab, servers, as_release, "nft", "0.1.0")
    file = saved(site.conflist({"allow": both(22), "clientAddress": "keep"}))

    lab.cli("apply", file).ok()

    site.expect(
        lambda net: {
            Flow(first, net.fixed, 22): first.ip[net.index],
            Flow(first, net.fixed, 8500): None,
            Flow(site.router, net.host, 8080): net.lan,
        }
    )
    assert old_rules(lab) == []


@contextmanager
def read_only_disk():
    sh(f"mount -o remount,ro {DATA_DIR}")
    yield
    sh(f"mount -o remount,rw {DATA_DIR}")


@contextmanager
def without_nf_tables():
    stand_in("nft", "echo 'Error: Could not process rule: Operation not supported' >&2; exit 1")
    yield
    (HOME / "path/nft").unlink()


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [(without_nft, "nft, which isn't installed"), (without_nf_tables, "not supported"), (read_only_disk, "Read-only")],
)
def test_a_link_that_cannot_be_made_anew_is_left_working_and_passes_check(lab, servers, as_release, obstacle, cause):
    DATA_DIR.mkdir()
    tmpfs(DATA_DIR)
    containers, _, all_works = start(lab, servers, as_release, "nft", "0.3.0", **ON_IPTABLES)

    with obstacle():
        reply = lab.cli("repair")
        lab.cli("cleanup")
        for container in containers:
            lab.check(container.conflist, container).ok()

        assert (reply.status, cause in reply.stdout) == (1, True), reply
        all_works()

    lab.cli("repair").ok()
    all_works()


def test_without_nft_del_removes_all_of_a_link_on_iptables(lab, servers, as_release):
    containers, _, _ = start(lab, servers, as_release, "legacy", "0.3.0", **ON_IPTABLES)

    with without_nft():
        for container in containers:
            lab.delete(container.conflist, container).ok()

    assert (lab.routing(), old_rules(lab), lab.records()) == ([], [], [])


@pytest.mark.parametrize("iptables", ["nft", "legacy"])
def test_a_link_on_nftables_keeps_its_open_connections_and_gains_the_guard(lab, servers, as_release, iptables):
    (first, second), site, all_works = start(lab, servers, as_release, iptables, "0.3.0")
    with open_socket(first.netns, V4.behind, "tcp") as connection:
        connection.settimeout(10)
        connection.connect((V4.behind, 80))
        with without_nft():
            lab.check(second.conflist, second).ok()
        all_works()

        new = site.start(first.conflist)
        all_works()
        assert "anew" not in lab.cli("repair").ok()

        connection.send(b"?")
        assert connection.recv(100).decode() == first.ip[0]
    all_works()
    lab.cli("repair", "--check").ok()
    flush()
    site.expect(lambda net: {Flow(first, net.fixed, 22): None, Flow(first, net.fixed, 8500): first.ip[net.index]})
    assert_all_goes(lab, (first, second, new))


def test_a_running_open_link_stays_open_until_its_file_states_allow(lab, servers, as_release):
    site, file = Site(lab, servers), HOME / "conf/net.conflist"
    site.listen(None, 22)
    with as_release("0.3.0"):
        old = site.attach({})
    file.parent.mkdir()
    file.write_text(json.dumps(old.conflist))

    def doctor():
        return troubles(lab.cli("doctor", "--json", "--conf-dir", file.parent))

    flush()
    lab.cli("repair").ok()
    refused, new = lab.cli("apply", file), site.attach({})

    assert (refused.status, '"allow": "any"' in refused.stdout, doctor()) == (1, True, {"link-allow-missing"})
    site.expect(lambda net: {Flow(old, net.fixed, 22): old.ip[net.index], Flow(new, net.fixed, 22): None})
    file.write_text(json.dumps(site.conflist({"allow": []})))
    lab.cli("apply", file).ok()
    site.expect(lambda net: {Flow(old, net.fixed, 22): None})
    assert doctor() == set()


def test_a_kill_at_any_point_of_making_a_link_anew_is_finished_by_the_next_repair(lab, servers, as_release):
    site, killed = Site(lab, servers), 0
    site.listen(None, 22, 8500)
    for count in range(10, 1000, 23):
        with as_release("0.3.0"):
            container = site.attach({**OLD, "backend": "iptables"})
        status = lab.cli("repair", prefix=killing_at("sendto", count)).status
        if status == 0:
            break
        assert status == KILLED
        killed += 1

        lab.cli("repair").ok()
        lab.cli("cleanup").ok()

        own = container.ip[0]
        site.expect(lambda _, c=container, own=own: {Flow(c, V4.fixed, 8500): own, Flow(c, V4.fixed, 22): None})
        assert old_rules(lab) == []
        lab.delete(container.conflist, container).ok()
    assert status == 0 and killed > 5


@pytest.mark.parametrize("verb", ["repair", "CHECK"])
def test_a_running_pods_eth0_is_taken_off_its_link_with_no_restart(lab, servers, as_release, verb):
    conflist = second_network(hostLink={"addresses": ["169.254.1.2"], "allow": []})
    web = lab.container()
    route_like_calico(web)
    servers.listen(web.netns, 80)
    with as_release("0.3.0"):
        lab.add(conflist, web, **pod("web")).ok()
    link = web.sh("ip -o link show host0")
    assert not reaches(None, ROUTED[0], 80)

    (lab.cli("repair") if verb == "repair" else lab.check(conflist, web, **pod("web"))).ok()

    assert all(reaches(None, address, 80, timeout=5) for address in (ROUTED[0], *web.addresses("net1")))
    assert web.sh("ip -o link show host0") == link
