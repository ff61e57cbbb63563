"""Several machines on one LAN: no container gets an address that another has, and no proxy keeps one from starting."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from cni_order.host.lan_messages import arp_request
from cni_order.host.prober import Prober
from cni_order.spec.addresses import Cidr
from tests.lab.conflists import bridge, job, macvlan, stock, wrapped
from tests.lab.host import HOME, saved, sh, sysctl, wait_until
from tests.lab.namespaces import inside
from tests.lab.product import STOCK_PLUGINS
from tests.lab.reloads import troubles
from tests.lab.site import batch
from tests.lab.switch import Switch, mac_of
from tests.lab.tools import newest_plugins
from tests.lab.traffic import ask

V4, V6 = "192.168.50.", "fd00:50::"
RESERVED, MAC, DNS = [f"{V4}53", f"{V6}53"], "02:00:5e:10:00:53", job("dns")
GATEWAY_MAC, PROXY_MAC = "02:00:00:00:00:fe", "02:00:00:00:00:fd"
BROADCAST = "ff:ff:ff:ff:ff:ff"
PATIENT = 100  # Milliseconds, for a proxy that is a thread of the test's. The kernel answers at once.


@pytest.fixture
def switch(lab):
    with closing(Switch(lab)) as switch:
        yield switch


def small_pool(last=102):
    """A macvlan whose pool runs from .100 to `last`."""
    plugin = macvlan()
    plugin["ipam"]["ranges"][0][0]["rangeEnd"] = f"{V4}{last}"
    return plugin


def reserving(plugin, ips=RESERVED, mac=None, **keys):
    return wrapped(
        plugin, workloads=[{"match": {"namespace": "default", "name": "dns"}, "ips": ips, "mac": mac}], **keys
    )


def on_a_bridge_with_the_uplink():
    batch(None, "link add br50 up type bridge mcast_snooping 0", "addr flush dev lan0", "link set lan0 master br50")
    return bridge(50, isGateway=False, ipMasq=False, ipam=macvlan(dual=True)["ipam"])


def on_the_default_route():
    sh(f"ip route add default via {V4}254")
    return macvlan(dual=True, master=None)


def on_a_master_with_no_address():
    sysctl("net.ipv6.conf.lan0.disable_ipv6", 1)
    batch(None, "addr flush dev lan0", "link property add dev lan0 altname uplink")
    return macvlan(dual=True, master="uplink")


ON_THE_LAN = {
    "macvlan": lambda: macvlan(dual=True),
    "bridge": on_a_bridge_with_the_uplink,
    "default master": on_the_default_route,
    "master with no address": on_a_master_with_no_address,
}


@pytest.mark.parametrize(("kind", "release"), [*((kind, "1.1") for kind in ON_THE_LAN), ("macvlan", "newest")])
def test_another_nodes_addresses_and_a_machines_are_skipped_and_go_on_working(lab, switch, servers, kind, release):
    lab.plugins = newest_plugins() if release == "newest" else STOCK_PLUGINS
    printer = switch.machine(f"{V4}101/24", f"{V6}101/64", f"{V6}102/64")
    with switch.node().entered() as other_node:
        elsewhere = switch.path_for_all(other_node.attached(wrapped(macvlan(dual=True))).netns)
    holders = {f"{V4}100": elsewhere, f"{V6}100": elsewhere, f"{V4}101": printer.netns, f"{V6}101": printer.netns}
    for netns in (elsewhere, printer.netns):
        servers.listen(netns, 80)
    assert all(ask(switch.netns, address, 80) for address in holders)
    heard = switch.listener()

    container = lab.attached(wrapped(ON_THE_LAN[kind]()))

    assert container.addresses() == [f"{V4}102", f"{V6}103"]
    assert all(ask(switch.netns, address, 80, "udp") for address in holders)
    servers.listen(container.netns, 81)
    assert all(ask(switch.netns, address, 81) for address in container.addresses())
    assert {ip: set(heard.claims[ip]) for ip in holders} == {ip: {mac_of(netns)} for ip, netns in holders.items()}


def test_with_nobody_answering_it_asks_once_and_gives_the_bare_plugins_addresses_in_their_order(lab, switch):
    ranges = [
        {"subnet": f"{V4}0/24", "rangeStart": f"{V4}20", "rangeEnd": f"{V4}22", "gateway": f"{V4}21"},
        {"subnet": "10.7.0.0/30"},
    ]
    plugin = macvlan(ipam={"type": "host-local", "ranges": [ranges]})

    def addresses_given(conflist):
        staying, given = lab.attached(conflist), []
        for _ in range(4):
            container = lab.attached(conflist)
            given += container.addresses()
            lab.delete(conflist, container).ok()
        lab.delete(conflist, staying).ok()
        return given

    bare = addresses_given(stock(plugin, name="bare"))
    heard = switch.listener()

    assert addresses_given(wrapped(plugin)) == bare == [f"{V4}22", "10.7.0.2"] * 2
    assert heard.questions == [f"{V4}20", *bare]


def test_containers_that_start_together_each_get_a_free_address_among_200_that_are_taken(lab, switch):
    taken = [f"{V4}{number}" for number in range(2, 252) if number < 150 or number % 2]
    switch.machine(*(f"{ip}/24" for ip in taken))
    conflist, containers = wrapped(macvlan(start=1)), [lab.container() for _ in range(6)]

    replies = list(map(lab.finish, [lab.start_call("ADD", conflist, container) for container in containers]))

    given = {reply.ok()["ips"][0]["address"].partition("/")[0] for reply in replies}
    assert len(given) == 6 and given.isdisjoint([*taken, f"{V4}1"])
    assert [reply.stderr for reply in replies] == [""] * 6


def test_all_of_a_pool_is_tried_when_reservations_have_cut_it_into_many_ranges(lab, switch):
    switch.machine(*(f"{V4}{number}/24" for number in range(2, 240, 2)))
    entries = [{"match": {"name": f"job{number}"}, "ips": [f"{V4}{number}"]} for number in range(3, 240, 2)]

    assert lab.attached(wrapped(macvlan(start=2), workloads=entries)).addresses() == [f"{V4}240"]


def test_the_ranges_that_the_runtime_gives_are_probed_too(lab, switch):
    switch.machine(f"{V4}100/24", f"{V6}100/64")
    plugin = macvlan(capabilities={"ipRanges": True})
    runtime = {"ipRanges": [[{"subnet": f"{V6}/64", "rangeStart": f"{V6}100"}]]}

    assert lab.attached(wrapped(plugin), runtime=runtime).addresses() == [f"{V4}101", f"{V6}101"]


def test_an_answer_is_heard_behind_a_thousand_that_were_for_other_adds(lab, switch):
    switch.machine(f"{V4}100/24", f"{V4}101/24")
    busy, wanted = Cidr.host(f"{V4}100"), Cidr.host(f"{V4}101")
    ours, others = (Prober("lan0", mac_of(None, "lan0")) for _ in range(2))

    with closing(ours), closing(others):
        ours.ask(busy)
        for _ in range(1000):
            others.ask(busy)
        ours.ask(wanted)

        assert wait_until(lambda: wanted in [answer.address for answer in ours.receive(0)], seconds=5)


def test_what_is_said_on_another_vlan_or_by_the_host_itself_is_no_answer(lab):
    def announce(netns, ifname, number, tag):
        address = Cidr.host(f"{V4}{number}")
        with inside(netns), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            header = bytes.fromhex(f"ffffffffffff 020000000001 {tag} 0806")
            sender.sendto(header + arp_request(header[6:12], address.packed, address), (ifname, 0))

    with closing(Prober("lan0", mac_of(None, "lan0"))) as prober:
        prober.ask(Cidr.host(f"{V4}99"))
        announce(None, "lan0", 100, "")
        announce(lab.lan.netns, "wire", 101, "8100 003c")
        announce(lab.lan.netns, "wire", 102, "8100 a000")  # This tag has only a priority.

        assert [answer.address.ip for answer in wait_until(lambda: prober.receive(0))] == [f"{V4}102"]


def test_an_address_that_an_unwrapped_plugin_leases_after_the_probe_costs_only_another_attempt(lab, switch):
    switch.machine(f"{V4}101/24")
    lab.plugins = shutil.copytree(STOCK_PLUGINS, HOME / "stock", ignore=lambda _, names: set(names) - {"host-local"})
    lease = Path(f"/var/lib/cni/networks/net/{V4}100")
    lease.parent.mkdir(parents=True)
    (lab.plugins / "macvlan").write_text(
        f"#!/bin/sh\nprintf 'other\\r\\neth0' >{lease}\nexec {STOCK_PLUGINS}/macvlan\n"
    )
    (lab.plugins / "macvlan").chmod(0o755)

    assert lab.attached(wrapped(macvlan())).addresses() == [f"{V4}102"]


def test_an_address_that_is_asked_for_is_given_as_it_is_bare_and_the_other_family_is_still_probed(lab, switch):
    switch.machine(f"{V4}100/24", f"{V6}100/64")
    fixed = macvlan(ipam={"type": "static", "addresses": [{"address": f"{V4}100/24"}]})
    cases = [
        (wrapped(macvlan(dual=True)), f"IgnoreUnknown=1;IP={V4}100", [f"{V4}100", f"{V6}101"]),
        (wrapped(fixed), "", [f"{V4}100"]),
        (wrapped(macvlan(), name="off", probe=0), "", [f"{V4}100"]),
    ]

    for conflist, args, expected in cases:
        container = lab.attached(conflist, CNI_ARGS=args)
        assert container.addresses() == expected
        lab.delete(conflist, container).ok()


def test_a_container_that_is_added_again_leaves_its_old_address_to_whoever_has_taken_it(lab, switch):
    conflist = wrapped(macvlan(dual=True))
    before = lab.attached(conflist)
    before.destroy()
    switch.machine(f"{V4}100/24", f"{V4}101/24")

    assert lab.attached(conflist, before.id).addresses() == [f"{V4}102", f"{V6}100"]


def test_a_dead_container_gives_way_before_another_machines_address_is_taken_with_a_warning(lab, switch):
    conflist = wrapped(small_pool(101))
    lab.attached(conflist).destroy()
    machine = switch.machine(f"{V4}101/24")
    assert lab.attached(conflist).addresses() == [f"{V4}100"]

    reply = lab.add(conflist, lab.container())

    assert reply.ok()["ips"][0]["address"] == f"{V4}101/24"
    assert f"such as {V4}101 by {mac_of(machine.netns)}, so host-local chooses one" in reply.stderr
    assert "no IP addresses available" in lab.add(conflist, lab.container()).error()


@pytest.mark.parametrize(("ips", "mac"), [(RESERVED, MAC), (RESERVED[1:], None)], ids=["both and a MAC", "IPv6"])
def test_a_reservation_moves_between_nodes_and_is_refused_while_its_holder_runs(lab, switch, servers, ips, mac):
    conflist, second = reserving(macvlan(dual=True), ips, mac), switch.node()
    holder = lab.attached(conflist, **DNS)
    servers.listen(holder.netns, 80)
    assert all(ask(switch.netns, ip, 80) for ip in ips)
    heard = switch.listener()

    def start_on_the_second():
        with second.entered() as other_node:
            return switch.path_for_all(other_node.attached(conflist, **DNS).netns)

    with ThreadPoolExecutor() as pool:
        moving = pool.submit(start_on_the_second)
        wait_until(lambda: heard.questions.count(ips[0]) > 4)
        lab.delete(conflist, holder).ok()
    successor = moving.result()
    servers.listen(successor, 81)
    assert all(ask(switch.netns, ip, 81, "udp") for ip in ips)

    before = lab.state()
    message = lab.add(conflist, lab.container(), **DNS).error(7)

    assert f"workloads[0]: {ips[0]} is held by {mac_of(successor)} on the LAN of lan0" in message
    assert lab.state() == before and all(ask(switch.netns, ip, 81, "udp") for ip in ips)


def test_a_reservation_from_static_is_refused_if_a_machine_or_the_master_has_it(lab, switch):
    machine = switch.machine(f"{V4}53/24")

    for ip, mac in ((f"{V4}53", mac_of(machine.netns)), (f"{V4}1", mac_of(None, "lan0"))):
        conflist = reserving(macvlan(ipam={"type": "static"}), [f"{ip}/24"])
        assert f"{ip} is held by {mac}" in lab.add(conflist, lab.container(), **DNS).error(7)


def last_seen(heard, address):
    """The MAC that last claimed an address, if any has."""
    return heard.claims.get(address, [None])[-1]


# Each is given the listener, the address that is asked for, and the MAC that the question was sent to.
PROXIES = {
    "the gateway, for all": lambda heard, ip, to: (GATEWAY_MAC, GATEWAY_MAC),
    "another router, for all": lambda heard, ip, to: (PROXY_MAC, PROXY_MAC),
    "the gateway, for those seen": lambda heard, ip, to: last_seen(heard, ip) and (GATEWAY_MAC, GATEWAY_MAC),
    "a cache": lambda heard, ip, to: last_seen(heard, ip) and (last_seen(heard, ip),) * 2,
    "a cloud, with the master's MAC": lambda heard, ip, to: (heard.master, PROXY_MAC),
}


@pytest.mark.parametrize("proxy", PROXIES)
def test_behind_a_proxy_containers_start_as_they_do_bare(lab, switch, proxy):
    heard = switch.listener()
    heard.master = mac_of(None, "lan0")
    heard.answer = lambda ip, to: PROXIES[proxy](heard, ip, to)
    plain, with_mac = (reserving(small_pool(101), RESERVED[:1], mac, probe=PATIENT) for mac in (None, MAC))
    given = []

    for conflist, name in [(plain, "web")] * 3 + [(plain, "dns")] * 2 + [(with_mac, "dns")] * 2:
        container = lab.container()
        reply = lab.add(conflist, container, **job(name))
        given.append((reply.ok()["ips"][0]["address"], reply.stderr))
        lab.delete(conflist, container).ok()

    assert given == [(f"{V4}{number}/24", "") for number in (100, 101, 100, 53, 53, 53, 53)]


def test_a_machine_is_heard_beside_a_gateway_that_answers_for_all(lab, switch):
    switch.machine(f"{V4}100/24")
    switch.listener().answer = lambda ip, to: (GATEWAY_MAC, GATEWAY_MAC)

    assert lab.attached(wrapped(macvlan(), probe=PATIENT)).addresses() == [f"{V4}101"]


def test_a_router_that_answers_for_all_keeps_no_reservation_from_static(lab, switch):
    switch.listener().answer = lambda ip, to: (PROXY_MAC, PROXY_MAC)
    conflist = reserving(macvlan(ipam={"type": "static"}), [f"{V4}53/24"], probe=PATIENT)

    assert lab.attached(conflist, **DNS).addresses() == [f"{V4}53"]


@pytest.mark.parametrize(("ips", "mac"), [(RESERVED, MAC), (RESERVED[1:], None)], ids=["both and a MAC", "IPv6"])
def test_repair_leaves_a_lost_interfaces_address_to_the_node_that_has_taken_it(lab, switch, servers, ips, mac):
    conflist, second = reserving(macvlan(dual=True), ips, mac), switch.node()
    container = lab.attached(conflist, **DNS)
    addresses = container.addresses()
    container.sh("ip link del eth0")
    with second.entered() as other_node:
        successor = other_node.attached(conflist, **DNS)
        elsewhere = switch.path_for_all(successor.netns)
    servers.listen(elsewhere, 80)

    reply = lab.cli("repair", "--json")

    assert troubles(reply) == {"address-taken"} and f"{mac_of(elsewhere)} has " in reply.stdout
    lab.check(conflist, container)
    assert "eth0" not in container.links() and all(ask(switch.netns, ip, 80) for ip in ips)

    with second.entered() as other_node:
        other_node.delete(conflist, successor).ok()
    lab.cli("repair").ok()
    assert container.addresses() == addresses


@pytest.mark.parametrize("proxy", PROXIES)
def test_behind_a_proxy_doctor_sees_no_conflict_and_repair_makes_a_lost_interface(lab, switch, proxy):
    heard = switch.listener()
    heard.master = mac_of(None, "lan0")
    container = lab.attached(wrapped(macvlan(), probe=PATIENT))
    wait_until(lambda: last_seen(heard, f"{V4}100"))
    heard.answer = lambda ip, to: PROXIES[proxy](heard, ip, to)

    assert troubles(lab.cli("doctor", "--json")) == set()

    container.sh("ip link del eth0")
    lab.cli("repair").ok()
    assert container.addresses() == [f"{V4}100"]


def test_doctor_only_notes_a_gateway_that_may_be_a_proxy(lab):
    lab.attached(wrapped(macvlan()))
    lab.lan.sh(f"ip addr add {V4}100/24 dev wire")

    findings = lab.cli("doctor", "--json").json["findings"]

    assert [finding["severity"] for finding in findings if finding["id"] == "address-conflict"] == ["note"]


def test_doctor_hears_a_machine_beside_a_gateway_that_answers_for_all(lab, switch):
    lab.attached(wrapped(macvlan()))
    machine = switch.machine(f"{V4}100/24")
    switch.listener().answer = lambda ip, to: (GATEWAY_MAC, GATEWAY_MAC)

    reply = lab.cli("doctor", "--json")

    assert troubles(reply) == {"address-conflict"} and f"{mac_of(machine.netns)} answers for" in reply.stdout


def test_doctor_reports_the_host_for_having_a_containers_address_though_it_is_the_gateway(lab):
    container = lab.attached(wrapped(bridge()))
    sh(f"ip addr add {container.addresses()[0]}/32 dev lan0")

    assert "address-conflict" in troubles(lab.cli("doctor", "--json"))


def test_a_cache_that_remembers_another_nodes_holder_keeps_no_reservation(lab, switch):
    switch.listener().answer = lambda ip, to: (ip, to) == (f"{V4}53", BROADCAST) and (PROXY_MAC, PROXY_MAC)

    assert lab.attached(reserving(macvlan(), RESERVED[:1], probe=PATIENT), **DNS).addresses() == [f"{V4}53"]


def test_a_lan_that_cant_be_asked_fails_no_add(lab, switch):
    switch.machine(f"{V4}100/24", f"{V4}53/24")
    conflist = reserving(macvlan(), RESERVED[:1], logLevel="info")

    for name, number in (("web", 100), ("dns", 53)):
        reply = lab.add(conflist, lab.container(), prefix=["setpriv", "--bounding-set=-net_raw"], **job(name))

        assert reply.ok()["ips"][0]["address"] == f"{V4}{number}/24"
        assert f"can't ask the LAN of lan0 who has {V4}{number}" in reply.stderr


@pytest.mark.parametrize("change", ["link set lan0 down", "link set lan0 arp off", "link del lan0"])
def test_an_add_on_a_master_in_trouble_ends_as_it_does_bare(lab, change):
    sh(f"ip {change}")
    plugin = macvlan()

    bare, ours = (lab.add(conflist, lab.container()) for conflist in (stock(plugin, name="bare"), wrapped(plugin)))

    assert ours.status == bare.status and ours.json.get("msg", "").endswith(bare.json.get("msg", ""))


def test_a_wrong_probe_is_refused_by_name_on_add_alone_and_a_new_one_needs_no_restart(lab):
    container, wrong = lab.attached(wrapped(macvlan())), wrapped(macvlan(), probe="5ms")

    assert 'probe: "5ms" must be a number of milliseconds' in lab.add(wrong, lab.container()).error(7)
    for command in ("validate", "apply"):
        reply = lab.cli(command, saved(wrong))
        assert reply.status and "plugins[0].probe" in reply.stdout + reply.stderr
    assert "restart" not in lab.cli("apply", saved(wrapped(macvlan(), probe=20))).ok().lower()
    lab.check(wrong, container).ok()
    lab.delete(wrong, container).ok()
    assert lab.records() == []
