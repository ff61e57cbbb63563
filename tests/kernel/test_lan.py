"""An address works on the LAN from its first second, and goes on working."""

import json
import os
import socket
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, TUNING, bridge, chained, macvlan, ports, stock, wrapped
from tests.lab.dhcp import advertise, start_daemon, start_server, stop
from tests.lab.host import sh, sysctl, wait_until
from tests.lab.namespaces import inside
from tests.lab.processes import KILLED, killing_at
from tests.lab.product import ROOT, STOCK_PLUGINS
from tests.lab.reloads import flush, troubles, watching
from tests.lab.tools import newest_plugins
from tests.lab.traffic import ask, is_refused, reaches

DHCP, HOST = wrapped(macvlan(ipam={"type": "dhcp"})), "192.168.50.1"


@pytest.fixture(params=["1.1", "newest"])
def release(request, lab):
    lab.plugins = newest_plugins() if request.param == "newest" else STOCK_PLUGINS


def forward():
    """Turn on the host's forwarding, without which `repair` says that a link's host ports don't work."""
    for key in ("ipv4.ip_forward", "ipv6.conf.all.forwarding"):
        sysctl(f"net.{key}", 1)


def pool_of_two(*subnets):
    ranges = [
        [{"subnet": f"{one}0/{64 if ':' in one else 24}", "rangeStart": f"{one}10", "rangeEnd": f"{one}11"}]
        for one in subnets
    ]
    return {"type": "host-local", "ranges": ranges}


ON_A_BRIDGE = bridge(ipMasq=False, ipam=pool_of_two("10.88.0.", "fd00:88::"))
TWO_IN_A_SUBNET = {
    "type": "host-local",
    "ranges": [
        [{"subnet": "10.88.0.0/24", "rangeStart": f"10.88.0.{n}0", "rangeEnd": f"10.88.0.{n}1"}] for n in (1, 2)
    ],
}
REPLACED = {
    "bridge": wrapped(ON_A_BRIDGE),
    "hairpin": wrapped({**ON_A_BRIDGE, "hairpinMode": True}),
    "two in a subnet": wrapped({**ON_A_BRIDGE, "isGateway": False, "ipam": TWO_IN_A_SUBNET}),
    "chained": chained(ON_A_BRIDGE),
    "macvlan": wrapped(macvlan(ipam=pool_of_two("192.168.50.", "fd00:50::"))),
}


@pytest.mark.parametrize("name", REPLACED)
def test_the_next_holder_of_an_address_is_reached_at_once(lab, servers, release, name):
    conflist = REPLACED[name]
    lab.wait_for_ipv6()
    neighbour, first = lab.attached(conflist), lab.attached(conflist)
    addresses, clients = first.addresses(), (neighbour.netns, lab.lan.netns if name == "macvlan" else None)
    clients = clients[:1] if name == "two in a subnet" else clients
    servers.listen(first.netns, 80)
    assert addresses and all(reaches(client, address, 80) for client in clients for address in addresses)
    lab.delete(conflist, first).ok()

    second = lab.attached(conflist)
    servers.listen(second.netns, 80)

    assert second.addresses() == addresses
    assert [(one, ip) for one in clients for ip in addresses if not ask(one, ip, 80, timeout=2.5)] == []


def test_an_address_that_is_still_tentative_is_announced_once_it_is_usable(lab, servers):
    conflist = wrapped(macvlan(ipam={"type": "static", "addresses": [{"address": "fd00:50::9/64"}]}))
    lab.wait_for_ipv6()
    sh("ip neigh add fd00:50::9 lladdr 02:00:00:00:00:01 dev wire nud stale", netns=lab.lan.netns)

    lab.add(conflist, container := lab.container(dad=True)).ok()

    mac = json.loads(container.sh("ip -j link show eth0"))[0]["address"]
    wait_until(lambda: mac in lab.lan.sh("ip neigh show fd00:50::9"))


def reboot(lab, container):
    """Destroy a container, wait until the host shows no trace of its macvlan, and date its record to another boot."""
    (link,) = json.loads(container.sh("ip -j link show eth0"))
    container.destroy()
    wait_until(lambda: link["address"] not in sh("bridge fdb show"))
    for path in (path for path in lab.records() if container.id in str(path)):
        record = json.loads(path.read_text())
        path.write_text(json.dumps({**record, "created": 1, "origin": {**record["origin"], "bootID": "earlier"}}))


@pytest.mark.parametrize("cleaned", [False, True], ids=["at once", "after cleanup"])
def test_after_a_reboot_a_container_gets_its_addresses_again(lab, release, cleaned):
    conflist = wrapped(macvlan(dual=True), bridge(ifname="aux0"))
    old = lab.attached(conflist)
    had = old.addresses() + old.addresses("aux0")
    lab.attached(conflist)
    reboot(lab, old)
    if cleaned:
        assert "1 removed" in lab.cli("cleanup").ok()

    new = lab.attached(conflist, old.id)

    assert new.addresses() + new.addresses("aux0") == had
    assert not list(Path("/run/cni-order").glob("former/*"))


def test_an_add_that_fails_after_the_reboot_does_not_lose_them(lab):
    reboot(lab, old := lab.attached(wrapped(macvlan())))
    new = lab.container(old.id)
    assert lab.add(wrapped(macvlan(master="lan9")), new).status

    assert lab.add(wrapped(macvlan()), new).ok()["ips"] == old.result["ips"]


@pytest.mark.parametrize("change", ["taken", "out of the pool", "another is asked for"])
def test_it_starts_with_another_address_if_it_cannot_have_its_old_one(lab, change):
    conflist = wrapped(macvlan())
    reboot(lab, old := lab.attached(conflist))
    lab.cli("cleanup").ok()
    if change == "taken":
        lab.attached(conflist, CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.100")
    conflist = wrapped(macvlan(start=101)) if change == "out of the pool" else conflist

    new = lab.attached(
        conflist, old.id, CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.101" if change == "another is asked for" else None
    )

    assert new.addresses() in (["192.168.50.101"], ["192.168.50.102"])


def test_repair_has_a_restarted_daemon_renew_the_lease_again(lab, release):
    server, daemon = start_server(lab, 60, 70, seconds=8), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    assert troubles(lab.cli("doctor", "--json")) == set()
    stop(lab, daemon)
    start_daemon(lab, lab.plugins)
    assert troubles(lab.cli("doctor", "--json")) == {"repair-needed"}

    assert "the renewal of" in lab.cli("repair").ok()

    assert (troubles(lab.cli("doctor", "--json")), lab.cli("repair", "--check").status) == (set(), 0)
    os.set_blocking(server.stderr.fileno(), False)
    logged = bytearray()

    def has_renewed():
        logged.extend(server.stderr.read() or b"")
        return logged.decode().count(f"ACK to {container.addresses()[0]}") >= 3

    wait_until(has_renewed, seconds=6)


@pytest.mark.parametrize("mender", ["watch", "CHECK"])
def test_watch_and_check_resume_the_renewals_too(lab, mender):
    start_server(lab, 60, 70)
    daemon, container = start_daemon(lab, lab.plugins), lab.attached(DHCP)
    if mender == "CHECK":
        stop(lab, daemon), start_daemon(lab, lab.plugins)
        assert "restored" in lab.check(DHCP, container).stderr
    else:
        with watching(lab) as watch:
            wait_until(watch.is_waiting)
            stop(lab, daemon), start_daemon(lab, lab.plugins)
            wait_until(lambda: "the renewal of" in watch.printed, 60)

    lab.cli("repair", "--check").ok()


def test_a_silent_server_holds_up_repair_for_seconds_only(lab):
    server, daemon = start_server(lab, 60, 60), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    stop(lab, server), stop(lab, daemon), start_daemon(lab, lab.plugins)

    reply = lab.cli("repair", "--json")

    assert troubles(reply) == {"repair-failed"} and "no answer within 8 s" in reply.stdout
    assert container.addresses() == ["192.168.50.60"]


def test_if_the_server_gives_another_address_the_container_needs_a_restart(lab, release):
    server, daemon = start_server(lab, 60, 60), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    stop(lab, server), stop(lab, daemon), start_server(lab, 70, 70), start_daemon(lab, lab.plugins)

    found = [troubles(lab.cli(command, "--json")) for command in ("repair", "doctor")]

    assert (found, container.addresses()) == ([{"restart-needed"}] * 2, ["192.168.50.60"])
    lab.delete(DHCP, container).ok()
    assert lab.records() == []


@pytest.mark.parametrize("ipam", [{}, {"ipam": {}}], ids=["beside IPv4", "alone"])
def test_slaac_reports_the_routers_address_and_the_host_reaches_it(lab, servers, release, ipam):
    advertise(lab)
    forward()
    conflist = wrapped(macvlan(**ipam), *[FIREWALL, PORTMAP] * (not ipam), slaac=True, hostLink={})
    lab.delete(conflist, lab.attached(conflist, runtime=ports(8080))).ok()
    before = lab.state()

    container = lab.attached(conflist, runtime=ports(8080))

    address = container.result["ips"][-1]["address"].removesuffix("/64")
    assert address.startswith("fd00:50::") and address in container.addresses()
    servers.listen(container.netns, 80)
    assert reaches(None, address, 80)
    lab.check(conflist, container).ok(), lab.cli("repair", "--check").ok(), lab.cli("show", address).ok()
    lab.delete(conflist, container).ok()
    assert lab.state() == before


def test_with_no_router_slaac_warns_and_goes_on(lab):
    reply = lab.add(wrapped(macvlan(), slaac=True), lab.container())

    assert (len(reply.ok()["ips"]), "no router gave eth0 an address" in reply.stderr) == (1, True)


OWN, GIVEN = {"nameservers": ["10.0.0.1"], "search": ["old"]}, {"nameservers": ["192.0.2.53"], "options": ["ndots:1"]}
LINK = {"hostLink": {"dns": "127.0.0.1:8600"}}


@pytest.mark.parametrize(
    ("conflist", "expected"),
    [
        (wrapped(macvlan(dns=OWN), dns=GIVEN), GIVEN),
        (wrapped(macvlan(dns=OWN), dns={}), OWN),
        (chained(macvlan(), dns=GIVEN), GIVEN),
        (wrapped(macvlan(dns=OWN), **LINK), {"nameservers": ["169.254.1.1"], "search": ["old"]}),
        (wrapped(macvlan(), dns={"search": ["new"]}, **LINK), {"nameservers": ["169.254.1.1"], "search": ["new"]}),
        (wrapped(macvlan(), dns=GIVEN, **LINK), GIVEN),
    ],
)
def test_the_result_has_the_configs_name_servers_or_else_the_links(lab, conflist, expected):
    reply = lab.add(conflist, lab.container())

    assert (reply.ok()["dns"], reply.stderr) == (expected, "")


def test_a_links_dns_is_port_53_and_apply_moves_it(lab, servers, tmp_path):
    servers.listen(None, 8600, ["127.0.0.1"])
    container, file = (
        lab.attached(wrapped(macvlan(), hostLink={"allow": [], "dns": "127.0.0.1:8600"})),
        tmp_path / "n.conflist",
    )
    assert reaches(container.netns, "169.254.1.1", 53) and is_refused(servers, container.netns, "169.254.1.1", 8600)
    file.write_text(json.dumps(wrapped(macvlan(), hostLink={"allow": []})))

    assert "dns to none" in lab.cli("apply", file).ok()

    assert is_refused(servers, container.netns, "169.254.1.1", 53)


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"dns": {"nameservers": ["192.0.2.53:53"]}}, "dns.nameservers[0]: "),
        ({"dns": {"search": ["a\nnameserver 10.0.0.1"]}}, "dns.search[0]: "),
        ({"dns": []}, "dns: "),
        ({"slaac": "yes"}, "slaac: "),
        ({"openPorts": 1}, "openPorts: "),
        ({"hostLink": {"dns": "127.0.0.1"}}, "hostLink.dns: "),
        ({"hostLink": {"dns": "[::1]:53"}}, "hostLink.dns: "),
        ({"hostLink": {"dns": "127.0.0.1:53", "services": {"53/tcp": "127.0.0.1:53"}}}, "hostLink.dns: "),
        ({"hostLink": {"dns": "[fd00:50::1]:53"}}, "hostLink.dns: "),
    ],
)
def test_a_wrong_value_is_error_7_with_its_path(lab, keys, path):
    before = lab.state()

    assert lab.add(wrapped(macvlan(), **keys), lab.container()).error(7).startswith(path)
    assert [line for line in lab.state() if "file" in line] == [line for line in before if "file" in line]


def inside_of(container):
    links = [(one["ifname"], one["address"], one["mtu"]) for one in json.loads(container.sh("ip -j link"))]
    routes = (
        line for family in "46" for line in container.sh(f"ip -{family} route").splitlines() if "fe80" not in line
    )
    return sorted(links), container.addresses(), sorted(line.replace(" linkdown", "").strip() for line in routes)


def master_again(lab):
    sh("ip netns del far-lan0")
    lab.lan = lab.uplink("lan0", (f"{HOST}/24", "fd00:50::1/64"), ("192.168.50.254/24", "fd00:50::254/64"))
    lab.wait_for_ipv6()


@pytest.mark.parametrize("link", [{}, {"hostLink": {}}], ids=["no link", "link"])
def test_a_container_fails_its_checks_while_its_master_is_gone_and_then_comes_back(lab, servers, release, link):
    forward()
    conflist = wrapped(macvlan(dual=True), TUNING, PORTMAP, **link)
    container = lab.attached(conflist, runtime=ports(8080), CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.177")
    servers.listen(container.netns, 80)
    was = inside_of(container)
    sh("ip link del lan0")

    for _ in range(2):
        assert troubles(lab.cli("repair", "--json")) == {"interface-down"}
        assert not ask(None, "192.168.50.177", 80, timeout=0.3) and lab.check(conflist, container).status
    master_again(lab)
    assert "repair-needed" in troubles(lab.cli("doctor", "--json")) and "eth0" not in container.links()
    lab.cli("repair").ok()

    assert inside_of(container) == was
    assert was[1] and all(reaches(netns, ip, 80) for netns in (lab.lan.netns, *[None] * len(link)) for ip in was[1])
    lab.check(conflist, container).ok(), lab.cli("repair", "--check").ok()
    lab.delete(conflist, container).ok()
    assert (container.links(), [line for line in lab.state() if line.startswith("file")]) == ([], [])


@pytest.mark.parametrize("mender", ["watch", "CHECK"])
def test_watch_and_check_make_it_again_too(lab, servers, mender):
    conflist = wrapped(macvlan(), hostLink={})
    container = lab.attached(conflist)
    servers.listen(container.netns, 80)
    if mender == "CHECK":
        sh("ip link del lan0"), master_again(lab), lab.check(conflist, container).ok()
    else:
        with watching(lab) as watch:
            wait_until(watch.is_waiting)
            sh("ip link del lan0")
            wait_until(lambda: not ask(None, "192.168.50.100", 80, timeout=0.2), 60)
            master_again(lab)
            wait_until(lambda: ask(None, "192.168.50.100", 80, timeout=0.2), 60, pause=0.1)

    assert reaches(lab.lan.netns, "192.168.50.100", 80)


def test_with_dhcp_the_new_interface_has_its_lease_renewed(lab):
    start_server(lab, 60, 60), start_daemon(lab, lab.plugins)
    container = lab.attached(DHCP)
    container.sh("ip link del eth0")

    assert "the renewal of 192.168.50.60" in lab.cli("repair").ok()

    assert container.addresses() == ["192.168.50.60"]
    lab.cli("repair", "--check").ok()


@pytest.mark.parametrize("call", ["vfork,clone3,clone", "wait4", "rename,renameat,renameat2"])
def test_a_repair_that_is_killed_while_it_makes_it_is_finished_by_the_next(lab, call):
    container = lab.attached(conflist := wrapped(macvlan(), TUNING))
    was = inside_of(container)
    for nth in range(1, 30):
        container.sh("ip link del eth0")
        status = lab.cli("repair", prefix=killing_at(call, nth)).status
        assert status in (0, KILLED)

        wait_until(lambda: "another call" not in lab.cli("repair").ok())

        assert inside_of(container) == was and not lab.check(conflist, container).status
        if status == 0:
            assert nth > 1
            return
    pytest.fail("it never ran to its end")


@pytest.mark.parametrize("change", [pytest.param("address moved", marks=pytest.mark.alone), "name taken", "sbr"])
def test_it_is_not_made_again_where_that_could_not_be_as_it_was(lab, change):
    container = lab.attached(wrapped(macvlan(), *[{"type": "sbr"}] * (change == "sbr")))
    container.sh("ip link del eth0")
    container.sh(f"ip link add {'eth0' if change == 'name taken' else 'own'} type bridge")
    if change == "address moved":
        container.sh("ip addr add 192.168.50.100/24 dev own")
    links = container.links()

    assert (troubles(lab.cli("repair", "--json")), container.links()) == ({"restart-needed"}, links)


@pytest.mark.parametrize("ipam", ["static", "host-local"])
def test_it_is_not_made_again_once_another_container_has_its_address(lab, ipam):
    plugin = macvlan(
        **{"ipam": {"type": "static", "addresses": [{"address": "192.168.50.100/24"}]}} if ipam == "static" else {}
    )
    old = lab.attached(wrapped(plugin))
    sh("ip link del lan0"), master_again(lab)
    Path("/var/lib/cni/networks/net/192.168.50.100").unlink(missing_ok=True)
    lab.attached(wrapped(plugin)) if ipam == "static" else lab.attached(
        stock(plugin), CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.100"
    )

    assert (troubles(lab.cli("repair", "--json")), old.links()) == ({"restart-needed"}, [])


def test_it_is_not_made_again_on_whichever_interface_has_the_default_route_now(lab):
    lab.uplink("wan1", ["10.9.0.1/24"])
    sh("ip route add default dev lan0 metric 1"), sh("ip route add default dev wan1 metric 2")
    container = lab.attached(wrapped(macvlan(master="")))
    sh("ip link del lan0")

    assert (troubles(lab.cli("repair", "--json")), container.links()) == ({"restart-needed"}, [])


def test_open_ports_does_not_open_a_port_of_the_hosts_loopback(lab, servers):
    runtime = {"portMappings": [{**one, "hostIP": "127.0.0.1"} for one in ports(8080)["portMappings"]]}
    container = lab.attached(wrapped(bridge(default=True), FIREWALL, PORTMAP, openPorts=True), runtime=runtime)
    servers.listen(container.netns, 80)
    sysctl("net.ipv4.conf.all.route_localnet", 1), sysctl("net.ipv4.conf.all.route_localnet", 1, lab.lan.netns)
    lab.lan.sh("ip addr flush dev lo"), lab.lan.sh(f"ip route add 127.0.0.1 via {HOST}")
    sh("ip xfrm policy flush ptype sub"), sh("nft delete table inet cni_order_loopback")  # The loopback's own guards.
    assert ask(lab.lan.netns, "127.0.0.1", 8080)

    sh("iptables -P FORWARD DROP")

    assert is_refused(servers, lab.lan.netns, "127.0.0.1", 8080) and reaches(None, "127.0.0.1", 8080)


def test_open_ports_lets_mapped_ports_and_no_others_past_a_drop_policy_also_after_repair(lab, servers, backend):
    conflist = wrapped(bridge(dual=True, default=True), FIREWALL, PORTMAP, openPorts=True)
    lab.attached(conflist, runtime=ports(9000))
    before, container = lab.state(), lab.attached(conflist, runtime=ports(8080))
    (own, _), lan = container.addresses(), lab.lan.netns
    servers.listen(container.netns, 80)
    lab.lan.sh(f"ip route add 10.88.0.0/16 via {HOST}")
    theirs = f"PREROUTING -p tcp --dport 8081 -j DNAT --to-destination {own}:80"

    for _ in range(2):
        sh("iptables -P FORWARD DROP"), sh("ip6tables -P FORWARD DROP"), sh(f"iptables -t nat -A {theirs}")
        assert reaches(lan, HOST, 8080) and reaches(lan, "fd00:50::1", 8080)
        assert is_refused(servers, lan, own, 80) and not ask(lan, HOST, 8081, timeout=0.3)
        assert "ports-blocked" not in troubles(lab.cli("doctor", "--json"))
        flush()
        lab.cli("repair").ok()

    sh("iptables -P FORWARD DROP"), sh("iptables -A CNI-ADMIN -s 192.168.50.254 -j DROP")
    assert is_refused(servers, lan, HOST, 8080)
    sh("iptables -F CNI-ADMIN")
    lab.delete(conflist, container).ok()
    assert lab.state() == before


@pytest.mark.parametrize("how", ["DEL", "cleanup"])
def test_its_rules_go_without_a_record_too(lab, how):
    conflist = json.loads((ROOT / "netconf-examples/nomad-bridge.conflist").read_text())
    container = lab.attached(conflist, runtime=ports(8080))
    assert any("CNI-OPEN-" in rule for rule in lab.rules())
    lab.records()[0].unlink(), container.destroy()

    if how == "DEL":
        lab.delete(conflist, container, runtime=None).ok()
    else:
        lab.cli("cleanup", "--network", conflist["name"], "--valid", "-", stdin=b"other").ok()

    assert not any("CNI-OPEN-" in rule for rule in lab.rules())


def test_doctor_asks_the_lan_about_the_containers_addresses_alone_and_add_asks_nothing_else(lab):
    with inside(lab.lan.netns):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with tap:
        tap.bind(("wire", 0x806))
        lab.attached(wrapped(macvlan(), probe=0))
        for command in ("repair", "cleanup", "doctor"):
            lab.cli(command).ok()
        asked = []
        while not asked or asked[-1][0] != "0.0.0.0":
            packet = tap.recv(64)
            asked.append(tuple(socket.inet_ntoa(packet[at : at + 4]) for at in (14, 24)))

    assert set(asked) == {("192.168.50.100", "192.168.50.100"), ("0.0.0.0", "192.168.50.100")}
