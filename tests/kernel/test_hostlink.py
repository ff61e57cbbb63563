"""The host link's shape, its CHECK and its refusals."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.conflists import macvlan, ptp, scripted, wrapped
from tests.lab.host import HOME, sh, stand_in, wait_until
from tests.lab.processes import refused_locks
from tests.lab.traffic import reaches

CONFLIST = wrapped(
    macvlan(dual=True), hostLink={"allow": ["53/udp", "icmp", "1-9/tcp"], "routes": ["10.9.0.0/24", "10.8.0.1/32"]}
)


def host_end(container):
    return container.result["interfaces"][-1]["name"]


def host_wide_sysctls():
    return [line for line in sh("sysctl net", check=False).splitlines() if "cnio-" not in line and "_count" not in line]


def test_both_ends_are_listed_and_the_primary_and_default_route_are_unchanged(lab):
    plain = lab.attached(wrapped(macvlan(dual=True, mtu=1400)))
    sysctls = host_wide_sysctls()

    container = lab.attached(wrapped(macvlan(dual=True, mtu=1400), hostLink={}))

    names = [(item["name"], "sandbox" in item) for item in container.result["interfaces"]]
    assert names == [("eth0", True), ("host0", True), (host_end(container), False)]
    assert [ip["address"] for ip in container.result["ips"]] == ["192.168.50.101/24", "fd00:50::101/64"]
    assert container.result["routes"] == plain.result["routes"]
    assert container.sh("ip route show default") == plain.sh("ip route show default")
    assert container.addresses("host0") == container.addresses("eth0")
    assert "192.168.50.101" not in sh("ip route") and "fd00:50::101" not in sh("ip -6 route")
    (link,) = json.loads(sh(f"ip -j link show dev {host_end(container)}"))
    assert re.fullmatch("cnio-[0-9a-f]{10}", link["ifname"])
    assert (link["ifalias"], link["mtu"]) == (f"cni-order net/{container.id}/eth0", 1400)
    assert host_wide_sysctls() == sysctls


def test_an_ifname_is_text_in_a_rule_and_in_a_path(lab, backend):
    ifname, conflist = "e\"\\'$(x)é-j", wrapped(macvlan(), hostLink={"ifname": 'h"-j*'})
    lab.attached(conflist)
    before, container = lab.state(), lab.container("c" * 300)

    lab.add(conflist, container, ifname=ifname).ok()
    short = lab.attached(conflist, ifname=ifname)

    for one in (container, short):
        lab.check(conflist, one, ifname=ifname).ok()
        lab.delete(conflist, one, ifname=ifname).ok()
    assert lab.state() == before


REFUSALS = {
    "already has host0": wrapped(macvlan(start=7), name="other", hostLink={"ifname": "host0"}),
    "already routes 192.168.50.100": wrapped(macvlan(master="lan1"), name="other", hostLink={"ifname": "host1"}),
    "has no IPv4 or IPv6 address": wrapped(macvlan(ipam={}), name="other", hostLink={"ifname": "host1"}),
    "has no IPv6 address": wrapped(
        macvlan(start=7), name="other", hostLink={"ifname": "host1", "addresses": ["fd00::1"]}
    ),
    "take over the default route": wrapped(macvlan(), hostLink={"routes": ["0.0.0.0/1", "128.0.0.0/1"]}),
    "primary's own subnet": wrapped(macvlan(), hostLink={"ifname": "host1", "routes": ["192.168.50.0/24"]}),
    "hostLink.allow[1]": wrapped(macvlan(), hostLink={"allow": ["53/udp", "80/tcp -j ACCEPT"]}),
    "already the gateway of eth0": wrapped(ptp(ipMasq=False), hostLink={"ifname": "host1"}),
    "sbr on eth0": wrapped(macvlan(), {"type": "sbr"}, hostLink={"ifname": "host1"}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(lab, cause):
    lab.uplink("lan1")
    lab.attached(CONFLIST)
    container = lab.container()
    container.sh("ip link add host0 type veth peer name peer0")
    before = lab.state(), sh("ip route"), container.links()

    assert cause in lab.add(REFUSALS[cause], container).error(7)
    assert (lab.state(), sh("ip route"), container.links()) == before
    lab.delete(REFUSALS[cause], container).ok()
    assert (lab.state(), sh("ip route"), container.links()) == before


def test_a_second_link_needs_its_own_ifname_and_addresses(lab, servers):
    servers.listen(None, 8500)
    lab.uplink("lan1")
    second = macvlan(master="lan1", ipam={"type": "host-local", "subnet": "10.61.0.0/24"})
    container = lab.attached(CONFLIST)

    def add(**link):
        return lab.add(wrapped(second, name="other", hostLink=link), container, ifname="eth1")

    assert "already has host0" in add().error(7)
    assert "hostLink.addresses" in add(ifname="host1").error(7)
    add(allow="any", ifname="host1", addresses=["169.254.1.2"]).ok()
    assert reaches(container.netns, "169.254.1.2", 8500) == "10.61.0.2"


def test_the_rules_are_written_in_one_transaction_before_the_link_exists_or_add_fails(lab):
    """A stand-in for nft notes which links there are, and then fails if told to."""
    stand_in(
        "nft", 'ip -o link | grep -c cnio- >>/run/lab/links\n[ -e /run/lab/fail ] && exit 1\nexec /usr/sbin/nft "$@"'
    )
    lab.attached(wrapped(macvlan(), hostLink={"allow": ["22/tcp"]}))
    assert (HOME / "links").read_text() == "0\n"
    before, container = lab.state(), lab.container()
    (HOME / "fail").touch()

    assert "nft" in lab.add(wrapped(macvlan(), hostLink={"allow": []}), container).error()
    (HOME / "fail").unlink()
    assert (lab.state(), container.links()) == (before, [])


@pytest.mark.parametrize("lost", ["some rules", "routing rules", "record"])
def test_del_removes_all_of_a_link_whatever_was_lost(lab, backend, lost):
    lab.attached(wrapped(macvlan(dual=True), hostLink={"allow": "any"}))
    before, link = lab.state(), {"from": ["10.88.0.0/16"], "services": {"53/udp": "127.0.0.1:8600"}}
    conflist = wrapped(macvlan(dual=True), hostLink=link)
    container = lab.attached(conflist)
    group = json.loads(sh(f"ip -j link show {host_end(container)}"))[0]["group"]
    if lost == "record":
        next(path for path in lab.records() if container.id in path.parts).unlink()
    elif lost == "routing rules":
        for _, family, *_, table in (rule.split() for rule in set(lab.routing()) - set(before) if rule[:4] == "rule"):
            sh(f"ip {family} rule flush table {table}")
    else:
        sh(f"nft delete element inet cni_order to_host {{ {group} }}")

    lab.delete(conflist, container).ok()

    assert lab.state() == before


def test_a_groups_last_del_never_takes_the_rules_of_its_next_add(lab):
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}))
    before, conflist = lab.state(), wrapped(macvlan(), hostLink={"allow": []})

    def come_and_go(container):
        for _ in range(6):
            for verb in ("ADD", "CHECK", "DEL"):
                lab.call(verb, conflist, container).ok()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(come_and_go, [lab.container(), lab.container()]))

    assert lab.state() == before


def test_a_del_in_another_data_folder_never_takes_the_rules_of_an_add_under_way(lab):
    """A stand-in for nft holds the ADD where its rules are written and its link isn't made."""
    leaving = wrapped(macvlan(start=7), hostLink={"allow": "any"}, name="other", dataDir="/run/elsewhere")
    conflist, container = wrapped(macvlan(), hostLink={"allow": []}), lab.container()
    other = lab.attached(leaving)
    hold = "for _ in $(seq 1200); do [ -e /run/lab/go ] && break; sleep 0.05; done"
    stand_in("nft", f'/usr/sbin/nft "$@" || exit\nif mkdir /run/lab/held 2>/dev/null; then {hold}; fi')
    adding = lab.start_call("ADD", conflist, container)
    wait_until((HOME / "held").exists)

    refusals = refused_locks()
    deleting = lab.start_call("DEL", leaving, other, prefix=refusals.prefix)
    wait_until(lambda: deleting.poll() is not None or refusals.count() >= 30)
    assert adding.poll() is None
    (HOME / "go").touch()

    lab.finish(deleting).ok()
    lab.finish(adding).ok()
    lab.check(conflist, container).ok()


def test_cleanup_removes_the_rules_of_a_group_whose_last_link_went_with_its_record(lab):
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}))
    sh(f"ip rule add priority 63 fwmark 7 lookup {0x6D6F6C65}")  # Somebody else's, that looks like ours.
    before = lab.rules(), lab.routing()
    container = lab.attached(wrapped(macvlan(), hostLink={"allow": []}))
    container.destroy()
    next(path for path in lab.records() if container.id in path.parts).unlink()

    assert "which has no link" in lab.cli("cleanup").stdout

    assert (lab.rules(), lab.routing()) == before


def test_a_service_can_bind_to_the_fixed_address_on_lo_before_any_link_exists(lab, servers):
    sh("ip address add 169.254.1.1/32 dev lo")
    servers.listen(None, 53, ["169.254.1.1"])
    conflist = wrapped(macvlan(), hostLink={"allow": ["53/tcp", "53/udp"]})

    for address in ("192.168.50.100", "192.168.50.101"):
        container = lab.attached(conflist)
        assert reaches(container.netns, "169.254.1.1", 53) == address
        lab.delete(conflist, container).ok()


def test_a_dead_record_spares_the_link_of_a_later_life_recorded_elsewhere(lab):
    old = lab.attached(wrapped(macvlan(), hostLink={}))
    old.destroy()
    Path("/var/lib/cni/networks/net/192.168.50.100").unlink()
    moved = wrapped(macvlan(), hostLink={}, dataDir="/run/elsewhere")
    new = lab.attached(moved, old.id)

    lab.cli("cleanup").ok()

    lab.check(moved, new).ok()


def test_a_link_needs_a_real_netns(lab):
    conflist = wrapped(scripted(), hostLink={})

    assert "not a container's netns" in lab.add(conflist, lab.container(), CNI_NETNS="/run/nowhere").error(8)
