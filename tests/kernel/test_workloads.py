"""Reservations: who gets one, and how it passes to a successor."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, TUNING, bridge, job, macvlan, ports, ptp, wrapped
from tests.lab.dhcp import serve_dhcp
from tests.lab.host import sysctl, wait_until
from tests.lab.processes import KILLED, killing_at, run_task
from tests.lab.product import STOCK_PLUGINS
from tests.lab.tools import fetched, newest_plugins
from tests.lab.traffic import is_refused, reaches

MAC, DNS = "02:00:5e:10:00:53", job("dns")
ON_THE_LAN = ["192.168.50.53", "fd00:50::53"]
STATIC = {
    "type": "static",
    "addresses": [{"address": "192.168.50.9/24"}, {"address": "fd00:50::9/64", "gateway": "fd00:50::254"}],
}


def network(*delegates, ips=ON_THE_LAN[:1], mac=MAC, **keys):
    entry = {"match": {"namespace": "default", "name": "dns"}, "ips": ips, "mac": mac}
    return wrapped(*(delegates or [macvlan()]), workloads=[entry], **keys)


NETWORKS = {
    "macvlan": network(macvlan(dual=True), PORTMAP, ips=ON_THE_LAN, hostLink={}),
    "macvlan, no MAC": network(macvlan(dual=True), PORTMAP, ips=ON_THE_LAN, mac=None, hostLink={}),
    "static": network(macvlan(ipam=STATIC), ips=ON_THE_LAN, hostLink={}),
    "static with no subnet": network(macvlan(ipam={"type": "static"}), ips=["192.168.50.53/24"], hostLink={}),
    "bridge": network(bridge(dual=True, default=True), FIREWALL, PORTMAP, ips=["10.88.0.53", "fd00:88::53"]),
    "bridge, no MAC": network(
        bridge(dual=True, default=True), FIREWALL, PORTMAP, ips=["10.88.0.53", "fd00:88::53"], mac=None
    ),
    "ptp and tuning": network(ptp(), TUNING, ips=["10.89.0.53"]),
}


def mac_of(container):
    return json.loads(container.sh("ip -j link show eth0"))[0]["address"]


@pytest.mark.parametrize("release", ["1.1", "newest"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_successor_takes_the_reservation_is_reached_at_once_and_loses_nothing_to_the_late_del(
    lab, servers, name, release
):
    lab.plugins, conflist = newest_plugins() if release == "newest" else STOCK_PLUGINS, NETWORKS[name]
    (entry,) = conflist["plugins"][0]["workloads"]
    ips, clients = (
        [ip.partition("/")[0] for ip in entry["ips"]],
        [None, *[lab.lan.netns] * ("macvlan" in str(conflist))],
    )
    sysctl("net.ipv4.ip_forward", 1)
    lab.wait_for_ipv6()
    lab.delete(conflist, lab.attached(conflist, runtime=ports(8080), **DNS)).ok()
    before, first = lab.state(), lab.attached(conflist, runtime=ports(8080), **DNS)
    servers.listen(first.netns, 80)
    assert all(reaches(client, ip, 80) for client in clients for ip in ips)
    lab.age_records()

    second = lab.attached(conflist, runtime=ports(8080), **DNS)
    servers.listen(second.netns, 80)

    assert (second.addresses(), first.links()) == (ips, [])
    assert entry["mac"] in (None, mac_of(second))
    assert all(reaches(client, ip, 80, timeout=1) for client in clients for ip in ips)
    running = lab.state()
    lab.delete(conflist, first).ok()
    assert lab.state() == running
    assert "portmap" not in str(conflist) or reaches(lab.lan.netns, "192.168.50.1", 8080)
    lab.check(conflist, second).ok()
    lab.delete(conflist, second).ok()
    assert lab.state() == before


def test_it_keeps_the_ipams_gateway_and_routes(lab):
    container = lab.attached(network(), **DNS)

    assert container.result["ips"] == [{"address": "192.168.50.53/24", "gateway": "192.168.50.254", "interface": 0}]
    assert "default via 192.168.50.254" in container.sh("ip route")


@pytest.mark.parametrize("reserved", [{"mac": None}, {"ips": None}], ids=["address", "MAC"])
@pytest.mark.parametrize("why", ["it runs sleep, process", "with its path gone"])
def test_a_second_one_is_refused_naming_a_holder_that_runs(lab, reserved, why):
    conflist = network(**reserved)
    first, second = lab.attached(conflist, **DNS), lab.container()
    run_task(lab, first)
    if why == "with its path gone":
        first.destroy(wait=False)
    before = lab.state()

    message = lab.add(conflist, second, **DNS).error(7)

    assert f"is held by net/{first.id}/eth0 (default/dns), and" in message and message.startswith("workloads[0]: ")
    assert why.replace("with its path gone", "it runs sleep") in message
    assert (lab.state(), second.links()) == (before, [])


def test_of_four_that_start_together_one_gets_it(lab):
    conflist, containers = network(macvlan(ipam=STATIC), mac=None), [lab.container() for _ in range(4)]

    def start(container):
        reply = lab.add(conflist, container, **DNS)
        if reply.status == 0:
            run_task(lab, container)
        return reply

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(start, containers))

    assert sorted(reply.status and reply.json["code"] for reply in replies) == [0, 7, 7, 7]


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
def test_whoever_had_the_address_before_it_was_reserved_keeps_it_for_life(lab, netns):
    squatter = lab.attached(wrapped(macvlan(start=53)), **job("web"))
    lab.age_records()
    if netns == "destroyed":
        squatter.destroy()

    reply = lab.add(network(), lab.container(), **DNS)

    if netns == "alive":
        assert "(default/web), and that doesn't match this entry" in reply.error(7)
    else:
        assert (reply.ok()["ips"][0]["address"], len(lab.records())) == ("192.168.50.53/24", 1)


def test_whoever_had_the_mac_on_a_bridge_before_it_was_reserved_keeps_it(lab):
    squatter = lab.attached(wrapped(bridge()), **job("web", more=f"MAC={MAC};"))

    assert f"is held by net/{squatter.id}/eth0" in lab.add(network(bridge(), ips=None), lab.container(), **DNS).error(7)


def test_a_holder_whose_record_is_damaged_keeps_it(lab):
    conflist = network(macvlan(ipam=STATIC), mac=None)
    lab.attached(conflist, **DNS)
    lab.records()[0].write_text("{")

    assert "can't use the record" in lab.add(conflist, lab.container(), **DNS).error(7)


def test_a_task_whose_main_thread_has_ended_still_runs(lab):
    first = lab.attached(network(), **DNS)
    code = "import ctypes, threading as t; t.Thread(target=t.Event().wait).start(); ctypes.CDLL(None).pthread_exit(0)"
    child = lab.start(["nsenter", f"--net={first.netns}", sys.executable, "-c", code])
    wait_until(lambda: "\tZ" in Path(f"/proc/{child.pid}/status").read_text())
    lab.age_records()

    assert f"process {child.pid}" in lab.add(network(), lab.container(), **DNS).error(7)


def test_it_takes_one_of_two_range_sets_in_a_subnet(lab):
    sets = [
        [{"subnet": "192.168.50.0/24", "rangeStart": f"192.168.50.{n}0", "rangeEnd": f"192.168.50.{n}9"}]
        for n in (1, 2)
    ]
    ipam = {"type": "host-local", "ranges": sets}

    for name, ips, given in (("one", [20], [20, 21]), ("two", [53, 54], [53, 54])):
        conflist = network(macvlan(ipam=ipam), ips=[f"192.168.50.{n}" for n in ips], mac=None, name=name)
        assert lab.attached(conflist, **DNS).addresses() == [f"192.168.50.{n}" for n in given]


def test_with_another_primary_status_passes_and_a_request_is_refused_before_any_delegate_runs(lab):
    delegate = macvlan(ipam=STATIC, ifname="eth1", capabilities={"ips": True})
    conflist = network(delegate, primary={"ifname": "eth1"}, logLevel="debug", version="1.1.0")

    reply = lab.add(conflist, lab.container(), runtime={"ips": ["192.168.50.53/24"]}, **job("web"))

    assert "is reserved for another" in reply.error(7) and "macvlan" not in reply.stderr
    lab.invoke("STATUS", lab.netconf(network(primary={"ifname": "eth0"}, version="1.1.0"))).ok()


def test_the_same_address_on_another_wire_is_nobodys_rival(lab):
    lab.uplink("lan1")
    other = lab.attached(network(macvlan(master="lan1"), name="other"), **DNS)

    assert lab.attached(network(), **DNS).addresses() == other.addresses() == ON_THE_LAN[:1]


@pytest.mark.parametrize("call", ["vfork,clone3,clone", "rename,renameat,renameat2"])
def test_after_a_kill_at_any_point_of_a_takeover_the_next_one_starts(lab, call):
    conflist = network(hostLink={})
    lab.delete(conflist, lab.attached(conflist, **DNS)).ok()
    before = lab.state()
    for nth in range(1, 50):
        first, second = lab.attached(conflist, **DNS), lab.container()
        lab.age_records()
        status = lab.add(conflist, second, prefix=killing_at(call, nth), **DNS).status
        assert status in (0, KILLED)
        lab.age_records()

        third = lab.attached(conflist, **DNS)

        for container in (first, second):
            lab.delete(conflist, container).ok()
        assert (third.addresses(), first.links(), second.links()) == (ON_THE_LAN[:1], [], [])
        lab.delete(conflist, third).ok()
        assert lab.state() == before
        if status == 0:
            assert nth > 3
            return
    pytest.fail("it never ran to its end")


def test_inside_the_pool_others_fill_the_rest_and_fail_and_the_workload_still_starts(lab, tmp_path):
    pool = {
        "type": "host-local",
        "subnet": "192.168.50.0/24",
        "rangeStart": "192.168.50.52",
        "rangeEnd": "192.168.50.54",
    }
    conflist = network(macvlan(ipam=pool))
    (tmp_path / "net.conflist").write_text(json.dumps(conflist))

    others = [lab.attached(conflist, **job("web")).addresses() for _ in range(2)]

    assert others == [["192.168.50.52"], ["192.168.50.54"]]
    assert "no IP addresses available" in lab.add(conflist, lab.container(), **job("web")).error()
    assert "every address of" in lab.cli("doctor", "--conf-dir", tmp_path).stdout
    assert lab.attached(conflist, **DNS).addresses() == ["192.168.50.53"]


@pytest.mark.parametrize("ips", [ON_THE_LAN, ["192.168.50.150", "fd00:50::150"]], ids=["outside the pool", "inside"])
def test_the_pool_goes_on_where_it_was_after_a_reservation_and_so_lets_a_freed_address_rest(lab, ips):
    conflist = network(macvlan(dual=True), ips=ips)
    lab.delete(conflist, lab.attached(conflist, **DNS)).ok()
    lab.delete(conflist, lab.attached(conflist, **job("web"))).ok()

    assert lab.attached(conflist, **DNS).addresses() == ips

    assert lab.attached(conflist, **job("web")).addresses() == ["192.168.50.101", "fd00:50::101"]


def test_the_pool_goes_on_where_it_was_after_a_container_gets_its_old_address_back(lab):
    conflist = wrapped(macvlan())
    returning = lab.attached(conflist)
    lab.delete(conflist, lab.attached(conflist)).ok()
    returning.destroy()

    assert lab.attached(conflist, returning.id).addresses() == ["192.168.50.100"]

    assert lab.attached(conflist).addresses() == ["192.168.50.102"]


def test_a_reservation_is_no_full_pool_where_doctor_cannot_see_the_conflist(lab):
    lab.attached(network(), **DNS)

    lab.cli("doctor").ok()


@pytest.mark.parametrize("ipam", [{}, {"ipam": STATIC}], ids=["host-local", "static"])
@pytest.mark.parametrize(
    ("args", "runtime"),
    [
        ("IP=192.168.50.53/24;", {}),
        ("IP=::ffff:192.168.50.53/120;", {}),
        ("", {"ips": ["192.168.50.53/24"]}),
        ("MAC=0200.5E10.0053;", {}),
        ("", {"mac": MAC}),
    ],
)
def test_another_workload_cannot_ask_for_what_is_reserved(lab, ipam, args, runtime):
    conflist, container = network(macvlan(capabilities={"ips": True, "mac": True}, **ipam)), lab.container()
    before = lab.state()

    message = lab.add(conflist, container, runtime=runtime, **job("web", more=args)).error(7)

    assert "is reserved for another workload" in message and lab.state() == before


@pytest.mark.parametrize("ipam", [{}, {"ipam": STATIC}], ids=["host-local", "static"])
def test_the_workload_may_ask_for_its_own_and_for_nothing_else(lab, ipam):
    conflist = network(macvlan(**ipam))
    for more in ("IP=192.168.50.101;", "MAC=02:00:00:00:00:01;"):
        assert "and the runtime asks for" in lab.add(conflist, lab.container(), **job("dns", more=more)).error(7)

    assert mac_of(lab.attached(conflist, **job("dns", more=f"IP=192.168.50.53/24;MAC={MAC.upper()};"))) == MAC


def test_a_plugin_that_ignores_the_mac_fails_the_add(lab):
    lab.plugins, container = fetched("containernetworking-plugins-bullseye/usr/lib/cni"), lab.container()

    reply = lab.add(network(bridge(), ips=None, version="0.4.0"), container, **DNS)

    assert f"the delegates didn't give eth0 {MAC}" in reply.error(7) and container.links() == []


def test_with_dhcp_the_mac_keeps_the_servers_address(lab):
    serve_dhcp(lab, STOCK_PLUGINS, last=70)
    conflist = network(macvlan(ipam={"type": "dhcp"}), ips=None)
    first = lab.attached(conflist, **DNS)
    had = first.addresses()
    lab.age_records()

    second = lab.attached(conflist, **DNS)
    lab.delete(conflist, first).ok()

    assert (second.addresses(), mac_of(second)) == (had, MAC)
    assert lab.attached(conflist, **job("web")).addresses() != had


def test_only_the_entrys_workload_gets_its_ports_whatever_a_job_says_of_itself(lab, servers):
    entry = {"match": {"namespace": "prod", "name": "db*"}, "hostLink": {"allow": ["8200/tcp", "8200/udp"]}}
    conflist = wrapped(macvlan(), hostLink={"allow": []}, workloads=[entry])
    servers.listen(None, 8200)
    lies = ("", "K8S_POD_NAMESPACE=prod;K8S_POD_NAME=db1;")
    guests = [lab.attached(conflist, **job("db1", more=more)) for more in lies]

    assert reaches(lab.attached(conflist, **job("db1", "prod")).netns, "169.254.1.1", 8200)
    assert all(is_refused(servers, guest.netns, "169.254.1.1", 8200) for guest in guests)


def test_a_broken_entry_stops_an_add_and_no_del(lab):
    container, broken = lab.attached(network(), **DNS), network(ips=["10.0.0.1"])

    assert lab.add(broken, lab.container()).error(7).startswith("workloads[0].ips[0]: ")
    lab.check(broken, container).ok()
    lab.delete(broken, container).ok()
    assert lab.records() == []
