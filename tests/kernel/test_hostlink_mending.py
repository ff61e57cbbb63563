"""A host link that was damaged: what `repair` and CHECK say, and bring back."""

import json
import re

import pytest

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import sh
from tests.lab.kernels import NO_TC, pretend
from tests.lab.site import BEHIND, BRIDGE, V4, Flow, Site, both
from tests.lab.traffic import open_socket

LINK = {
    "allow": [*both(8500), "icmp"],
    "services": dict.fromkeys(both(53), "127.0.0.1:8600"),
    "routes": BEHIND,
    "from": BRIDGE,
    "clientAddress": "keep",
}
# What they must say, and the command that causes it, on the host unless it starts with `inside`.
WIRING = {
    "on the host is down": "ip link set {end} down",
    "in the container is down": "inside ip link set host0 down",
    "in the container has MTU 1000": "inside ip link set host0 mtu 1000",
    "on the host has MTU 1000": "ip link set {end} mtu 1000",
    "has MAC 02:00:00:00:00:01": "ip link set {end} address 02:00:00:00:00:01",
    "has alias": "ip link set {end} alias other",
    "is in group 0": "ip link set {end} group 0",
    "lacks the address 169.254.1.1": "ip addr flush dev {end}",
    "lacks the address fd00:50::100": "inside ip -6 addr flush dev host0",
    "lacks the route to fd00:50::100/128": "ip -6 route flush table all dev {end}",
    "lacks the route to 10.9.0.0/24": "inside ip route del 10.9.0.0/24",
    "lacks the neighbour 192.168.50.100": "ip neigh del 192.168.50.100 dev {end}",
    "lacks the neighbour fd63:6e69:6f72::1": "inside ip neigh del fd63:6e69:6f72::1 dev host0",
    "lacks accept_ra=0": "sysctl net.ipv6.conf.{end}.accept_ra=1",
    "lacks its guard": "tc filter del dev {end} egress",
    "host lacks its guard": "tc filter del dev {end} ingress pref 2",
    "XFRM policies": "ip xfrm policy flush ptype sub",
    "the host lacks the IPv6 routing rule": "ip -6 rule del priority 63",
    "the container lacks the IPv4 routing rule": "inside ip rule del priority 63",
    "host0 in the container is missing": "ip link del {end}",
}
IN_NFTABLES = "their rules in nftables"
RULES = [
    ("their rules in ip6tables-nft", "ip6tables -F FORWARD"),
    (IN_NFTABLES, "nft flush chain inet cni_order judge_input"),
    (IN_NFTABLES, "nft insert rule inet cni_order to_host_{group:08x} accept"),
    (IN_NFTABLES, "nft flush map inet cni_order through"),
    (IN_NFTABLES, "nft add element inet cni_order tcp_{group:08x} {{ 22 }}"),
    (IN_NFTABLES, "nft flush map inet cni_order linked6"),
    (IN_NFTABLES, "nft add table inet cni_order {{ flags dormant; }}"),
    (IN_NFTABLES, "nft delete table inet cni_order"),
    ("in the container, the link's rules", "inside nft flush ruleset"),
]


def group_of(container):
    return int(json.loads(sh(f"ip -j link show {container.host_end}"))[0]["group"])


@pytest.mark.parametrize("damages", [list(WIRING.items()), RULES], ids=["wiring", "rules"])
def test_repair_and_check_say_what_differs_and_restore_it(lab, servers, damages):
    site = Site(lab, servers)
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    servers.listen(None, 8600, ["127.0.0.1"])
    container = site.start(wrapped(macvlan(dual=True), hostLink=LINK))
    before, proxy, group = lab.state(), site.on_bridge(), group_of(container)

    for complaint, command in damages:
        run = container.sh if command.startswith("inside") else sh
        run(command.removeprefix("inside").format(end=container.host_end, group=group))

        assert complaint in lab.cli("repair").ok()
        run(command.removeprefix("inside").format(end=container.host_end, group=group))
        checked = lab.check(container.conflist, container)
        assert (checked.ok(), complaint in checked.stderr) == ("", True)

    lab.check(container.conflist, container).ok()
    assert set(before) <= set(lab.state())
    site.expect(
        lambda net: {
            Flow(container, net.fixed, 8500): container.ip[net.index],
            Flow(container, net.fixed, 22): None,
            Flow(container, V4.fixed, 53): container.ip[0],
            Flow(container, net.behind, 80): container.ip[net.index],
            Flow(None, container.ip[net.index], 80): net.fixed,
            Flow(proxy, container.ip[net.index], 80): proxy.ip[net.index],
        }
    )
    lab.delete(container.conflist, container).ok()
    assert (lab.routing(), sh("ip -o link").count("cnio-")) == ([], 0)


def test_a_link_that_cannot_be_mended_is_reported_and_the_others_are_mended(lab):
    conflist = wrapped(macvlan(), hostLink={"routes": ["10.9.0.0/24"]})
    renamed, rerouted, plain = (lab.attached(conflist) for _ in range(3))
    renamed.sh("ip -batch -", stdin="link set host0 down\nlink set host0 name other")
    rerouted.sh("ip route replace 10.9.0.0/24 dev eth0")
    plain.sh("ip route flush dev host0")

    reply = lab.cli("repair")

    assert reply.status == 1
    assert "host0 in the container is missing" in reply.stdout and "already has a route to 10.9.0.0/24" in reply.stdout
    lab.check(conflist, plain).ok()


def test_a_link_that_repair_can_only_half_remake_opens_no_port(lab, servers):
    site = Site(lab, servers, strict=False)
    site.listen(None, 22)
    container = site.attach({"allow": [], "routes": BEHIND})
    sh(f"ip link del {container.host_end}")
    container.sh(f"ip route add {BEHIND[1]} dev eth0 metric 1024")

    assert "already has a route" in lab.cli("repair").stdout

    site.expect(lambda _: {Flow(container, V4.host, 22): None})


def test_repair_takes_no_address_from_a_link_that_has_it_now(lab):
    lab.uplink("lan1")
    first = lab.attached(wrapped(macvlan(), hostLink={}))
    sh("ip", "link", "set", first.result["interfaces"][-1]["name"], "down")
    second = lab.attached(wrapped(macvlan(master="lan1"), hostLink={"allow": []}, name="other"))

    assert "already routes 192.168.50.100" in lab.cli("repair").stdout
    assert {route.split()[3] for route in lab.routing() if route.startswith("route")} == {
        second.result["interfaces"][-1]["name"]
    }


def test_a_udp_client_that_began_during_a_reload_reaches_its_service_after_repair(lab, servers):
    site = Site(lab, servers)
    servers.listen(None, 8600, ["127.0.0.1"])
    container = site.attach(LINK)
    sh("nft -f -", stdin="flush ruleset; table ip other { chain c { type nat hook prerouting priority 0; ct id 0; }; }")
    with open_socket(container.netns, V4.fixed, "udp") as client:
        client.settimeout(10)
        client.sendto(b"lost", (V4.fixed, 53))

        lab.cli("repair").ok()

        client.sendto(b"?", (V4.fixed, 53))
        assert client.recv(100).decode() == container.ip[0]


def test_on_a_kernel_without_the_guard_add_goes_on_doctor_says_so_and_loopback_services_are_refused(lab, servers):
    """The kernel is asked for a qdisc that it really lacks."""
    pretend(lab, NO_TC)
    site = Site(lab, servers)
    site.listen(None, 22, 8500)

    def conflist(**link):
        return wrapped(macvlan(dual=True), hostLink=link)

    container = site.start(conflist(allow=both(8500)))
    before = lab.state()

    assert "clsact" not in sh(f"tc qdisc show dev {container.host_end}")
    site.expect(
        lambda net: {Flow(container, net.fixed, 8500): container.ip[net.index], Flow(container, net.fixed, 22): None}
    )
    lab.check(container.conflist, container).ok()
    doctor = lab.cli("doctor")
    assert doctor.status == 1 and "sch_ingress and cls_bpf" in doctor.stdout
    assert "lacks sch_ingress" in lab.add(conflist(services=LINK["services"]), lab.container()).error(7)
    assert lab.state() == before


def count_rules(lab):
    return len([rule for rule in lab.rules() if re.search(r" -A |^nft rule", rule)])


def test_rules_grow_with_allow_plus_routes_and_not_with_the_links(lab, servers):
    site = Site(lab, servers)
    site.listen(None, 1002, 1003, 1510, 1511)
    site.listen(site.behind, 80)
    routes = [f"10.200.{n}.0/24" for n in range(127)] + [f"fd00:200::{n:x}:0/127" for n in range(127)] + BEHIND
    link = {"allow": [f"{1000 + 2 * n}/tcp" for n in range(256)], "routes": routes}
    conflist = wrapped(macvlan(dual=True), PORTMAP, hostLink=link)
    first = site.start(conflist)
    with_one = count_rules(lab), [rule for rule in lab.routing() if rule.startswith("rule")]

    last = [site.start(conflist) for _ in range(3)][-1]

    assert (count_rules(lab), [rule for rule in lab.routing() if rule.startswith("rule")]) == with_one
    assert with_one[0] < 70

    def ports(net):
        flows = {(one, port) for one in (first, last) for port in (1002, 1003, 1510, 1511)}
        return {Flow(c, net.fixed, n, protocols=("tcp",)): None if n % 2 else c.ip[net.index] for c, n in flows}

    site.expect(ports, lambda net: {Flow(last, net.behind, 80): last.ip[net.index]})
    sh(f"ip link set {last.host_end} group 0")  # No rules apply, so the guard decides.
    site.expect(ports)


def test_doctor_blames_the_host_for_its_own_drops_and_not_for_the_containers(lab, servers):
    site = Site(lab, servers)
    container = site.attach({"allow": ["8500/tcp"], "services": {"80/tcp": "127.0.0.1:8600"}}, 8080)

    def found(netns=None, hook="input", rule="accept"):
        chain = f"chain c {{ type filter hook {hook} priority 0; {rule}; }}"
        sh("nft -f -", netns=netns, stdin=f"table inet other {{ {chain}; }}")
        findings, ids = lab.cli("doctor", "--json").json["findings"], ("link-blocked", "link-forwarding-off")
        sh("nft delete table inet other", netns=netns)
        return " ".join(f"{one['id']}: {one['message']}" for one in findings if one["id"] in ids)

    assert found() == found(container.netns, "input", "drop") == found(container.netns, "output", "drop") == ""
    assert "blocks 80/tcp at 169.254.1.1 on its link" in found(rule="tcp dport 8600 drop")
    assert "blocks 8500/tcp at 169.254.1.1, 8500/tcp at fd63" in found(
        rule="tcp dport 8500 reject with icmpx admin-prohibited"
    )
    for hook in ("input", "output"):
        assert "the host's connections to fd00:50::100" in found(hook=hook, rule="meta l4proto tcp drop")
    sh("ip rule add lookup main")
    assert "the host's connections to 192.168.50.100" in found()
    sh("ip rule del priority 62")
    sh("sysctl net.ipv6.conf.all.forwarding=0")
    assert found().startswith("link-forwarding-off: host ports, routes and from of host links need IPv6")
    shown = lab.cli("show", "--verbose", container.id).ok()
    assert "80/tcp to 127.0.0.1:8600" in shown and "elements = { 8500 }" in shown and "ip -6 rule 63:" in shown
