"""While a link's rules are missing, nothing passes that its policy refuses."""

import select
import socket
from contextlib import suppress

import pytest

from tests.lab.host import saved, sh
from tests.lab.kernels import NO_EBPF, NO_SUB_POLICIES, NO_XFRM, pretend
from tests.lab.namespaces import inside
from tests.lab.reloads import flush, troubles
from tests.lab.site import BEHIND, FAMILIES, OPEN, V4, Flow, both
from tests.lab.traffic import ask, open_socket, pass_ipsec, pings, reaches

TCP = {"protocols": ("tcp",)}
EXPERIMENTAL = 253  # An IP protocol that nothing else uses.


def arrives(container, address, protocol):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_RAW, protocol) as receiver:
        with inside(container.netns), socket.socket(family, socket.SOCK_RAW, protocol) as sender:
            sender.sendto(b"anything at all", (address, 0))
        return bool(select.select([receiver], [], [], 0.3)[0])


def as_allow_says(container):
    return lambda net: {
        **{Flow(container, address, 22): None for address in (net.fixed, net.host)},
        **{Flow(container, address, 8500): container.ip[net.index] for address in (net.fixed, net.host)},
        Flow(None, container.ip[net.index], 80, **TCP): net.fixed,
    }


@pytest.mark.parametrize("loss", ["flush ruleset", "flush table inet cni_order", "delete table inet cni_order"])
def test_no_protocol_gets_past_allow(site, loss):
    strict, pinging, free = (site.attach(link) for link in ({"allow": both(8500)}, {"allow": ["icmp"]}, OPEN))

    sh(f"nft {loss}")

    site.expect(as_allow_says(strict), lambda net: {Flow(free, net.fixed, 22): free.ip[net.index]})
    for net in FAMILIES:
        assert [pings(one.netns, net.fixed) for one in (strict, pinging)] == [False, True]
        assert [arrives(one, net.fixed, EXPERIMENTAL) for one in (strict, free)] == [False, True]
        assert pings(None, strict.ip[net.index])


def test_a_saved_firewall_from_before_the_link_opens_nothing(site):
    site.attach(OPEN)
    ruleset = sh("nft list ruleset")
    container = site.attach({"allow": both(8500)})

    sh("nft -f -", stdin=f"flush ruleset\n{ruleset}")

    site.expect(lambda net: {Flow(container, net.fixed, 22): None})


def test_a_connection_that_apply_has_cut_stays_cut(site):
    container = site.attach({"allow": both(22, 8500)})
    connections = {
        (net.fixed, port): open_socket(container.netns, net.fixed, "tcp") for net in FAMILIES for port in (22, 8500)
    }
    for server, connection in connections.items():
        connection.settimeout(10)
        connection.connect(server)
    site.lab.cli("apply", saved(site.conflist({"allow": both(8500)}))).ok()

    flush()

    def answers(connection):
        with connection, suppress(ConnectionError):
            connection.send(b"?")
            return bool(connection.recv(100))
        return False

    assert list(map(answers, connections.values())) == [False, True] * 2
    assert reaches(site.router.netns, V4.host, 22)


def test_a_datagram_in_fragments_goes_by_its_port(site):
    container = site.attach({"allow": both(8500)})

    for _ in ("with the rules", "without"):
        for net in FAMILIES:
            large = {"protocol": "udp", "message": bytes(4000)}
            assert ask(container.netns, net.fixed, 8500, **large) == container.ip[net.index]
            assert ask(container.netns, net.fixed, 22, timeout=0.3, **large) is None
        flush()


def test_nothing_is_forwarded_that_the_policy_refuses(site):
    site.listen(site.behind, 80)
    container = site.attach({"clientAddress": "keep"})
    for net in FAMILIES:
        container.sh(f"ip route add {net.behind} via {net.fixed} dev host0 src {container.ip[net.index]}")

    flush()

    site.expect(lambda net: {Flow(container, net.behind, 80): None})


def test_a_port_that_the_host_still_forwards_gets_no_syn(site):
    container = site.attach({"routes": BEHIND})
    site.listen(site.behind, 80)
    sh(f"iptables-legacy -t nat -A PREROUTING -p tcp --dport 90 -j DNAT --to-destination {V4.behind}:80")
    site.behind.sh("iptables -A INPUT -p tcp --dport 80")
    sh("nft flush ruleset")

    site.expect(lambda _: {Flow(container, V4.fixed, 90, **TCP): None})

    assert "-c 0 0" in site.behind.sh("iptables -v -S INPUT").splitlines()[-1]


def test_the_containers_address_is_not_blocked_on_its_way_through_the_router(site):
    container = site.attach({}, routed=True)

    flush()

    site.expect(lambda net: {Flow(container, net.mgmt, 22): container.ip[net.index]})


@pytest.mark.parametrize("kernel", ["with sub-policies", "without"])
def test_it_holds_beside_the_hosts_own_ipsec_policies(site, kernel):
    if kernel == "without":
        pretend(site.lab, NO_SUB_POLICIES)
    pass_ipsec(priority=100 if kernel == "without" else 0)
    theirs = sh("ip xfrm policy")
    container = site.attach({"allow": both(8500)})

    flush()

    site.expect(as_allow_says(container))
    assert ("ptype sub" in sh("ip xfrm policy")) == (kernel != "without")
    site.lab.delete(container.conflist, container).ok()
    site.lab.cli("cleanup", "--all").ok()
    assert sh("ip xfrm policy") == theirs


@pytest.mark.parametrize(("lack", "cause"), [(NO_EBPF, "eBPF"), (NO_XFRM, "XFRM")], ids=["eBPF", "XFRM"])
def test_a_kernel_without_the_barrier_fails_no_call_and_still_guards_tcp(site, lack, cause):
    pretend(site.lab, lack)
    container = site.attach({"allow": both(8500)})

    site.expect(as_allow_says(container))
    site.lab.check(container.conflist, container).ok()
    site.lab.cli("repair", "--check").ok()
    doctor = site.lab.cli("doctor", "--json")
    assert (troubles(doctor), cause in doctor.stdout) == ({"link-unguarded"}, True)
    flush()
    site.expect(lambda net: {Flow(container, net.fixed, 22, **TCP): None})
    site.lab.delete(container.conflist, container).ok()
    site.lab.cli("cleanup", "--all").ok()


def test_another_program_never_sees_the_guards_mark(site):
    container = site.attach({"services": {"53/udp": f"{V4.host}:8500"}})
    sh("iptables -t raw -A PREROUTING -m mark ! --mark 0 -j DROP")

    with open_socket(container.netns, V4.fixed, "udp") as client:
        client.settimeout(10)
        client.sendto(b"?", (V4.fixed, 53))
        assert client.recv(100).decode() == container.ip[0]
