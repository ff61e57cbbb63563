"""What passes the host link and what doesn't, shown with real TCP and UDP under strict reverse-path filtering."""

import re
from types import SimpleNamespace

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, macvlan, ports, wrapped
from tests.lab.host import sh, sysctl
from tests.lab.traffic import ask, is_refused, open_socket, pings, reaches

# `behind` is a network that only the host is on. `remote` is a client on the LAN's far side.
FAMILIES = {
    "ipv4": SimpleNamespace(
        index=0,
        bits=32,
        iptables="iptables",
        fixed="169.254.1.1",
        host="192.168.50.1",
        lan="192.168.50.254",
        behind="10.9.0.2",
        remote="172.20.0.9",
        spoofed="192.168.50.77",
    ),
    "ipv6": SimpleNamespace(
        index=1,
        bits=128,
        iptables="ip6tables",
        fixed="fd63:6e69:6f72::1",
        host="fd00:50::1",
        lan="fd00:50::254",
        behind="fd00:9::2",
        remote="fd00:20::9",
        spoofed="fd00:50::77",
    ),
}
BEHIND = ["10.9.0.0/24", "fd00:9::/64"]


@pytest.fixture(params=FAMILIES)
def net(request, lab, backend):
    for key in ("ipv4.ip_forward", "ipv6.conf.all.forwarding", "ipv4.conf.all.rp_filter", "ipv4.conf.all.arp_ignore"):
        sysctl(f"net.{key}", 1)
    lab.behind = lab.uplink("back0", ("10.9.0.1/24", "fd00:9::1/64"), ("10.9.0.2/24", "fd00:9::2/64"))
    for family in FAMILIES.values():
        lab.behind.sh(f"ip route add default via {family.behind[:-1]}1")
        lab.lan.sh(f"ip addr add {family.remote}/{family.bits} dev lo")
        sh(f"ip route add {family.remote} via {family.lan}")
    return FAMILIES[request.param]


def attach(lab, servers, net, host_port=None, **link):
    container = lab.container()
    for key in ("rp_filter", "arp_ignore"):
        sysctl(f"net.ipv4.conf.all.{key}", 1, container.netns)
    container.conflist = wrapped(macvlan(dual=True), FIREWALL, PORTMAP, hostLink=link)
    lab.add(container.conflist, container, runtime=host_port and ports(host_port)).ok()
    container.ip = container.addresses()[net.index]
    servers.listen(container.netns, 80)
    return container


def test_host_and_containers_reach_each_other_at_the_registered_address(lab, servers, net):
    servers.listen(None, 8500)
    for container in [attach(lab, servers, net) for _ in range(3)]:
        assert reaches(container.netns, net.fixed, 8500) == container.ip
        assert reaches(container.netns, net.host, 8500) == container.ip
        assert reaches(None, container.ip, 80) == net.fixed
        assert reaches(None, container.ip, 80, source=net.host) == net.host
        assert reaches(lab.lan.netns, container.ip, 80) == net.lan


@pytest.mark.parametrize("policy", ["ACCEPT", "DROP"])
def test_allow_is_enforced_for_each_container_whatever_the_input_policy(lab, servers, net, policy):
    sh(f"{net.iptables} -P INPUT {policy}")
    for port in (8500, 20000, 20002, 20003, 53):
        servers.listen(None, port)
    allowed = ["8500/tcp", "8500/udp", "20000-20002/tcp", "20000-20002/udp", "53/udp", "icmp"]
    some, none = attach(lab, servers, net, allow=allowed), attach(lab, servers, net, allow=[])
    sh(f"{net.iptables} -I INPUT -p tcp --dport 20003 -j ACCEPT")  # As an administrator would, ahead of our hook.

    for port in (8500, 20000, 20002):
        assert reaches(some.netns, net.fixed, port) == some.ip
    assert reaches(some.netns, net.host, 8500) == some.ip
    assert ask(some.netns, net.fixed, 53, "udp") and not ask(some.netns, net.fixed, 53, "tcp", timeout=0.2)
    assert is_refused(servers, some.netns, net.fixed, 20003)
    assert is_refused(servers, none.netns, net.fixed, 8500)
    assert is_refused(servers, none.netns, net.host, 8500)
    assert (pings(some.netns, net.fixed), pings(none.netns, net.fixed)) == (True, False)
    assert reaches(None, none.ip, 80) == net.fixed  # Replies to the host always pass.


def test_without_allow_the_hosts_own_firewall_decides(lab, servers, net):
    servers.listen(None, 8500)
    container = attach(lab, servers, net)
    sh(f"{net.iptables} -P INPUT DROP")

    assert is_refused(servers, container.netns, net.fixed, 8500)
    assert reaches(None, container.ip, 80) == net.fixed
    sh(f"{net.iptables} -A INPUT -i cnio-+ -j ACCEPT")
    assert reaches(container.netns, net.fixed, 8500) == container.ip


def test_a_container_can_send_only_from_its_primary_address(lab, servers, net):
    sysctl("net.ipv4.conf.all.rp_filter", 0)  # Or the kernel would refuse it for us.
    servers.listen(None, 8500)
    servers.listen(lab.behind.netns, 80)
    container = attach(lab, servers, net, routes=BEHIND)
    container.sh(f"ip addr add {net.spoofed}/{net.bits} dev host0")

    assert is_refused(servers, container.netns, net.fixed, 8500, source=net.spoofed)
    assert is_refused(servers, container.netns, net.behind, 80, source=net.spoofed)
    assert reaches(container.netns, net.fixed, 8500, source=container.ip) == container.ip


@pytest.mark.parametrize("policy", ["ACCEPT", "DROP"])
def test_the_host_routes_only_to_routes(lab, servers, net, policy):
    sh(f"{net.iptables} -P FORWARD {policy}")
    servers.listen(lab.behind.netns, 80)
    routed, confined = attach(lab, servers, net, routes=BEHIND), attach(lab, servers, net)
    for address in (net.behind, routed.ip):
        confined.sh(f"ip route add {address} via {net.fixed} dev host0 src {confined.ip}")

    assert reaches(routed.netns, net.behind, 80) == routed.ip
    assert is_refused(servers, confined.netns, net.behind, 80)
    assert is_refused(servers, confined.netns, routed.ip, 80)


@pytest.mark.parametrize("policy", ["ACCEPT", "DROP"])
def test_through_the_host_only_mapped_ports_are_reachable_and_from_anywhere(lab, servers, net, policy):
    sh(f"{net.iptables} -P FORWARD {policy}")
    for port in (8080, 8081):
        container = attach(lab, servers, net, host_port=port, allow=[], routes=BEHIND)
        lab.lan.sh(f"ip route add {container.ip} via {net.host}")

        for netns, source in (
            (None, None),
            (lab.lan.netns, net.lan),
            (lab.lan.netns, net.remote),
            (lab.behind.netns, None),
        ):
            assert reaches(netns, net.host, port, source=source) == net.fixed
        assert is_refused(servers, lab.lan.netns, container.ip, 80)
        assert is_refused(servers, lab.behind.netns, container.ip, 80)
    assert reaches(None, "127.0.0.1", 8080) == "169.254.1.1"


def test_another_containers_mapped_port_is_a_host_port_under_allow(lab, servers, net):
    attach(lab, servers, net, host_port=8080)
    allowed = attach(lab, servers, net, allow=["8080/tcp", "8080/udp"])
    unlisted = attach(lab, servers, net, allow=["53/udp"], routes=["192.168.0.0/16", "fd00::/16"])

    assert reaches(allowed.netns, net.host, 8080) == net.fixed
    assert reaches(attach(lab, servers, net).netns, net.host, 8080) == net.fixed
    assert is_refused(servers, unlisted.netns, net.host, 8080)


def test_a_del_interrupts_no_other_container(lab, servers, net):
    servers.listen(None, 8500)
    first, second, third = (attach(lab, servers, net, host_port=port) for port in (8080, 8081, 8082))
    ends = [(second.netns, net.fixed, 8500), (None, second.ip, 80), (lab.lan.netns, net.host, 8081)]
    connections = [open_socket(netns, address, "tcp") for netns, address, _ in ends]
    for connection, (_, address, port) in zip(connections, ends, strict=True):
        connection.settimeout(3)
        connection.connect((address, port))

    lab.delete(first.conflist, first).ok()
    lab.delete(third.conflist, third).ok()

    for connection, seen in zip(connections, (second.ip, net.fixed, net.fixed), strict=True):
        with connection:
            connection.send(b"?")
            assert connection.recv(100).decode() == seen
    assert reaches(None, second.ip, 80) == net.fixed
    lab.check(second.conflist, second).ok()


def test_other_traffic_meets_a_constant_number_of_our_rules(lab, servers, net):
    def ours_in_built_in_chains():
        return [rule for rule in lab.rules() if re.search(r"-A [A-Z]+ .*cni-order", rule)]

    attach(lab, servers, net)
    with_one = ours_in_built_in_chains()
    for _ in range(3):
        attach(lab, servers, net)
    servers.listen(lab.behind.netns, 80)
    servers.listen(None, 8500)
    lab.lan.sh(f"ip route add {net.behind} via {net.host}")
    for table in ("mangle", "filter", "nat"):
        sh(f"{net.iptables} -t {table} -Z")

    assert reaches(lab.lan.netns, net.behind, 80) and reaches(lab.lan.netns, net.host, 8500)

    assert ours_in_built_in_chains() == with_one
    assert len(with_one) == 2 * 7
    counted = [
        line for line in sh(f"{net.iptables}-save -c").splitlines() if line.startswith("[") and "cni-order" in line
    ]
    assert {line.split()[0] for line in counted} == {"[0:0]"}


def test_the_hosts_loopback_stays_closed_although_host_ports_need_route_localnet(lab, servers):
    servers.listen(None, 8500, ["127.0.0.1"])
    container = attach(lab, servers, FAMILIES["ipv4"], host_port=8080)
    sysctl("net.ipv4.conf.all.route_localnet", 1, container.netns)
    container.sh(f"ip route add 127.0.0.1 via 169.254.1.1 dev host0 src {container.ip}")

    assert is_refused(servers, container.netns, "127.0.0.1", 8500)
    sh("iptables -t mangle -F")
    assert reaches(container.netns, "127.0.0.1", 8500)


def test_the_family_that_the_primary_lacks_is_closed(lab, servers):
    servers.listen(None, 8500)
    only6, only4 = (
        lab.attached(wrapped(macvlan(dual=True, v4=False), hostLink={})),
        lab.attached(wrapped(macvlan(), hostLink={})),
    )
    for container, net in ((only6, FAMILIES["ipv4"]), (only4, FAMILIES["ipv6"])):
        mac = next(item["mac"] for item in container.result["interfaces"] if item["name"].startswith("cnio-"))
        container.sh(f"ip addr add {net.spoofed}/{net.bits} dev host0")
        container.sh(f"ip route add {net.host} dev host0")
        container.sh(f"ip neigh add {net.host} lladdr {mac} dev host0")

        assert is_refused(servers, container.netns, net.host, 8500)
    assert reaches(only6.netns, "fd63:6e69:6f72::1", 8500) == "fd00:50::100"


def test_ipv6_works_at_once_where_duplicate_address_detection_is_on(lab, servers):
    for scope in ("all", "default"):
        sysctl(f"net.ipv6.conf.{scope}.accept_dad", 1)
    servers.listen(None, 8500)
    container = lab.container(dad=True)

    lab.add(wrapped(macvlan(dual=True), hostLink={}), container).ok()

    assert "tentative" not in "".join(line for line in sh("ip -o addr").splitlines() if "cnio-" in line)
    assert ask(container.netns, "fd63:6e69:6f72::1", 8500, "udp") == "fd00:50::100"
