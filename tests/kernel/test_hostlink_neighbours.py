"""The link beside other programs' rules and marks: it touches only its own packets, and theirs don't steer it."""

import json
import shutil
import threading

import pytest

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import DATA_DIR, sh, stand_in, sysctl
from tests.lab.reloads import flush, troubles
from tests.lab.site import BEHIND, BRIDGE, FAMILIES, OPEN, V4, Flow, Site, both
from tests.lab.traffic import reaches

TCP = {"protocols": ("tcp",)}
SERVICES = dict.fromkeys(both(53), "127.0.0.1:8600")
FULL = {"allow": both(8500, 8502, "9000-9005", 8080), "services": SERVICES, "routes": BEHIND, "from": BRIDGE}


def foreign(*chains):
    """Each is a hook, a priority and rules."""
    declared = (
        f"chain c{n} {{ type {'route' if hook == 'output' else 'filter'} hook {hook} priority {priority}; {rules}; }};"
        for n, (hook, priority, rules) in enumerate(chains)
    )
    sh("nft -f -", stdin=f"table inet other {{ {' '.join(declared)} }}")


@pytest.fixture
def site(site, servers):
    """The usual site, with a server behind the host and one on the host's loopback too."""
    site.listen(site.behind, 80)
    servers.listen(None, 8600, ["127.0.0.1"])
    return site


def all_that_it_grants(site, container, proxy):
    return lambda net: {
        Flow(container, net.fixed, 8500): container.ip[net.index],
        Flow(container, net.fixed, 22): None,
        Flow(container, V4.fixed, 53): container.ip[0],
        Flow(container, net.behind, 80): container.ip[net.index],
        Flow(site.router, net.mgmt, 8080): net.fixed,
        Flow(container, net.fixed, 8080): net.fixed,
        Flow(None, "127.0.0.1", 8080): V4.fixed,
        Flow(None, container.ip[net.index], 80): net.fixed,
        Flow(proxy, container.ip[net.index], 81): net.fixed,
    }


def test_others_packets_keep_the_marks_that_they_came_with(site):
    proxy = site.on_bridge(8088)
    site.attach(FULL, 8080)
    kept = "meta mark & 0x0f000000 != {0} drop; ct mark & 0x0f000000 != 0 drop"
    hooks = ("input", "forward", "postrouting")

    def others(net):
        return {
            Flow(None, net.host, 22): net.host,
            Flow(site.router, net.host, 22): net.lan,
            Flow(site.router, net.host, 8088): net.lan,
            Flow(None, net.mgmt, 8088): net.mgmt,
            Flow(proxy, net.behind, 80): ("10.9.0.1", "fd00:9::1")[net.index],
        }

    for mark in ("0", "0x0d000000"):
        setting = [(hook, -200, f"meta mark set {mark}") for hook in ("prerouting", "output")]
        foreign(*setting, *((hook, 400, kept.format(mark)) for hook in hooks))
        site.expect(others)
        sh("nft delete table inet other")


def test_after_the_last_del_no_packet_is_marked(lab, servers):
    site = Site(lab, servers)
    site.listen(None, 22)
    container = site.attach({})
    foreign(("input", 0, "meta mark != 0 th dport 22 drop"))

    lab.delete(container.conflist, container).ok()

    site.expect(lambda net: {Flow(None, net.host, 22): net.host, Flow(site.router, net.host, 22): net.lan})


@pytest.mark.parametrize("marks", ["wg-quick's", "ours, on everything"])
def test_others_marks_neither_stop_nor_steer_nor_grant(site, marks):
    sysctl("net.ipv4.conf.all.src_valid_mark", 1)
    proxy, container = site.on_bridge(), site.attach(FULL, 8080, routed=True)
    confined, free = site.attach({"allow": []}, routed=True), site.attach(OPEN, routed=True)
    if marks == "wg-quick's":
        foreign(("prerouting", -150, "meta l4proto udp meta mark set ct mark"))
    else:
        ours = "meta mark set meta mark | 0x0f000000; ct mark set ct mark | 0x0f000000"
        foreign(*((hook, -150, ours) for hook in ("prerouting", "output", "input", "forward")))
    for net in FAMILIES:
        sh(f"{net.iptables} -A INPUT -i cnio-+ -j DROP")

    site.expect(
        all_that_it_grants(site, container, proxy),
        lambda net: {
            Flow(free, net.fixed, 22): None,  # With "any", the host's firewall decides.
            Flow(confined, net.mgmt, 22): confined.ip[net.index],  # These go by the router,
            Flow(None, confined.ip[net.index], 80, net.mgmt): net.mgmt,
            Flow(proxy, confined.ip[net.index], 80): net.mgmt,
            Flow(proxy, confined.ip[net.index], 81): None,  # which refuses this port.
        },
    )


def test_after_a_flush_others_marks_do_not_get_past_the_guard(site):
    container = site.attach({"allow": both(8500)})
    flush()
    foreign(("output", -150, "meta mark set 0x0f000000"))

    site.expect(
        lambda net: {
            Flow(container, net.fixed, 22, **TCP): None,
            Flow(container, net.fixed, 8500): container.ip[net.index],
        }
    )


@pytest.mark.parametrize("iptables", ["nft", "legacy"])
@pytest.mark.parametrize("policy_comes", ["before", "after"])
def test_what_is_granted_passes_an_iptables_policy_of_drop(site, iptables, policy_comes):
    def drop():
        for net in FAMILIES:
            for command in ("-A INPUT -p ipv6-icmp -j ACCEPT", "-P INPUT DROP", "-P FORWARD DROP"):
                sh(f"{net.iptables} {command}")

    site.lab.use_backend(iptables)
    drop() if policy_comes == "before" else None
    proxy, container = site.on_bridge(), site.attach(FULL, 8080)
    drop() if policy_comes == "after" else None

    site.expect(all_that_it_grants(site, container, proxy))
    site.lab.cli("doctor").ok()
    sh("iptables -F FORWARD")
    assert "repair-needed" in troubles(site.lab.cli("doctor", "--json"))
    site.lab.cli("repair").ok()
    site.expect(all_that_it_grants(site, container, proxy))


@pytest.mark.parametrize(("backend", "saver"), [("nft", "nft"), ("nft", "iptables"), ("legacy", "iptables")])
def test_a_saved_firewall_loads_and_is_as_good_as_the_original(lab, servers, backend, saver):
    site = Site(lab, servers, backend)
    site.listen(None, 22, 8500)
    container = site.attach({**FULL, "allow": [*FULL["allow"], "icmp"], "clientAddress": "keep"})
    sh("iptables -P FORWARD DROP")

    for netns in (None, container.netns):
        if saver == "nft":
            sh("nft -f -", netns=netns, stdin="flush ruleset\n" + sh("nft list ruleset", netns=netns))
        for net in FAMILIES if saver == "iptables" else ():
            sh(f"{net.iptables}-restore", netns=netns, stdin=sh(f"{net.iptables}-save", netns=netns))

    lab.cli("repair", "--check").ok()
    assert "-P FORWARD DROP" in sh("iptables -S FORWARD")
    site.expect(
        lambda net: {Flow(container, net.fixed, 8500): container.ip[net.index], Flow(container, net.fixed, 22): None}
    )


def test_links_reach_each_others_ports(site):
    link = {"allow": both(8080, 8081), "routes": ["10.61.0.0/24", "fd00:61::/64"]}
    near = [site.attach(link, port) for port in (8080, 8081)]
    far = [site.attach({"from": ["192.168.50.0/24", "fd00:50::/64"]}, routed=True)]

    site.expect(
        lambda net: {
            **{Flow(one, net.fixed, port): net.fixed for one in near for port in (8080, 8081)},
            **{Flow(one, net.mgmt, port): net.fixed for one in (*far, site.router) for port in (8080, 8081)},
            **{Flow(one, other.ip[net.index], 81): net.fixed for one in near for other in far},
        }
    )


def test_a_connection_that_the_host_translates_takes_the_link_even_to_the_client_itself(site):
    """As kube-proxy does for a Service."""
    link = {**OPEN, "routes": ["10.96.0.0/16", "fd00:96::/64"]}
    server, client = site.attach({**link, "clientAddress": "keep"}, routed=True), site.attach(link)
    closed = site.attach({**link, "allow": ["81/tcp"]})
    services = {1: server, 2: client}
    rules = "; ".join(
        f"ip daddr 10.96.0.{n} dnat ip to {one.ip[0]}; ip6 daddr fd00:96::{n} dnat ip6 to {one.ip[1]}"
        for n, one in services.items()
    )
    sh("nft -f -", stdin=f"table inet proxy {{ chain c {{ type nat hook prerouting priority dstnat; {rules}; }}; }}")

    def flows(net):
        service = ("10.96.0.{}", "fd00:96::{}")[net.index].format
        return {
            **{Flow(one, service(n), 80): net.fixed for one in (server, client) for n in services},
            Flow(closed, service(1), 80): None,
            Flow(closed, service(1), 81, **TCP): net.fixed,
        }

    site.expect(flows)


@pytest.mark.alone
def test_a_link_comes_and_goes_beside_many_nat_rules_that_keep_changing(lab):
    chains = [f"OTHER-{n}" for n in range(1500)]
    rules = [
        f"-A {chain} -d 10.96.0.{n} -p tcp -j DNAT --to-destination 10.97.0.{n}" for chain in chains for n in range(10)
    ]
    sh("iptables-restore -n", stdin="\n".join(["*nat", *(f":{chain} -" for chain in chains), *rules, "COMMIT\n"]))
    conflist, done = (
        wrapped(macvlan(), hostLink={"services": SERVICES}, timeout=30),
        threading.Event(),
    )

    def churn():
        while not done.wait(0.05):
            sh("iptables-restore -n", stdin="\n".join(["*nat", f":{chains[0]} -", *rules[:10], "COMMIT\n"]))

    (thread := threading.Thread(target=churn)).start()
    try:
        container = lab.attached(conflist)
        lab.check(conflist, container).ok()
        lab.delete(conflist, container).ok()
    finally:
        done.set()
        thread.join()

    assert lab.routing() == []


def test_a_link_works_on_a_kernel_without_the_modules_of_iptables(lab, servers):
    for name in ("iptables-nft-restore", "ip6tables-nft-restore"):
        stand_in(name, "echo 'RULE_APPEND failed (No such file or directory)' >&2; exit 4")
    servers.listen(None, 8500)
    conflist = wrapped(macvlan(dual=True), hostLink={"allow": both(8500)})

    container = lab.attached(conflist)

    assert reaches(container.netns, V4.fixed, 8500) == "192.168.50.100"
    lab.check(conflist, container).ok()
    lab.cli("repair", "--check").ok()
    lab.delete(conflist, container).ok()


@pytest.mark.parametrize("verb", ["ADD", "DEL"])
def test_a_flush_that_lands_between_our_look_and_our_change_fails_nothing(lab, verb):
    conflist = wrapped(macvlan(), hostLink={})
    first = lab.attached(conflist)
    stand_in("nft", 'mkdir /run/lab/once 2>/dev/null && /usr/sbin/nft flush ruleset\nexec /usr/sbin/nft "$@"')

    if verb == "DEL":
        lab.delete(conflist, first).ok()
        assert (lab.rules(), lab.routing()) == ([], [])
    else:
        lab.attached(conflist)
        assert "to_host_" in sh("nft list ruleset")


def test_doctor_sees_a_link_that_has_no_record_and_fails_once_its_rules_are_gone(lab):
    container = lab.attached(wrapped(macvlan(), hostLink={"allow": []}))
    shutil.rmtree(DATA_DIR)

    def said():
        findings = lab.cli("doctor", "--json").json["findings"]
        return [(one["severity"], container.id in one["message"]) for one in findings if one["id"] == "link-unrecorded"]

    assert said() == [("note", True)]
    sh("nft flush ruleset")
    assert (said(), lab.cli("doctor").status) == ([("error", True)], 1)


def test_a_refusal_names_the_operators_own_route_to_the_address(lab):
    sh("ip route add 192.168.50.100/32 via 192.168.50.254")
    lab.attached(wrapped(macvlan(start=7), hostLink={}, name="other"))
    before = lab.state()

    message = lab.add(wrapped(macvlan(), hostLink={}), lab.container()).error(7)

    assert ("route to 192.168.50.100/32 by lan0" in message, "another" in message) == (True, False)
    assert lab.state() == before


@pytest.mark.parametrize("name", ["all", "default", "host%d", "hostà"])
def test_a_name_that_the_kernel_reads_specially_is_refused(lab, name):
    before, container = lab.state(), lab.container()

    assert "hostLink.ifname" in lab.add(wrapped(macvlan(), hostLink={"ifname": name}), container).error(7)
    assert (lab.state(), container.links()) == (before, [])


def group_of(container):
    return json.loads(sh(f"ip -j link show {container.result['interfaces'][-1]['name']}"))[0]["group"]


# Found by trying ports until two policies of the lab's LAN had one hash.
COLLIDING = (51442, 59299)


def test_two_policies_with_one_hash_each_keep_their_own_rules(lab, servers):
    conflists = [wrapped(macvlan(), hostLink={"allow": [f"{n}/tcp"]}) for n in COLLIDING]
    numbers, alone = COLLIDING, []
    for conflist, port in zip(conflists, numbers, strict=True):
        servers.listen(None, port)
        alone.append(group_of(container := lab.attached(conflist)))
        lab.delete(conflist, container).ok()
    assert alone[0] == alone[1]
    site = Site(lab, servers)

    first, second, third = (site.start(conflists[n]) for n in (0, 1, 1))
    flush()
    lab.cli("repair").ok()

    assert group_of(first) != group_of(second) == group_of(third)
    site.expect(
        lambda _: {
            Flow(one, V4.fixed, port, **TCP): one.ip[0] if port == own else None
            for one, own in zip((first, second), numbers, strict=True)
            for port in numbers
        }
    )


def test_a_stale_copy_of_our_rules_gives_a_new_link_nothing_of_the_old_ones(site):
    old = site.attach(FULL | {"allow": both(22)})
    saved = sh("nft list table inet cni_order")
    site.lab.delete(old.conflist, old).ok()
    for path in (DATA_DIR.parent / "networks/net").glob("last_reserved_ip*"):
        path.unlink()
    sh("nft -f -", stdin=f"delete table inet cni_order\n{saved}")

    new, proxy = site.attach({"allow": both(8500)}), site.on_bridge()

    assert new.ip == old.ip
    site.expect(
        lambda net: {
            Flow(new, net.fixed, 8500): new.ip[net.index],
            Flow(new, net.fixed, 22): None,
            Flow(new, V4.fixed, 53): None,
            Flow(proxy, new.ip[net.index], 80): None,
        }
    )


def test_a_further_policy_costs_no_routing_rule_but_for_its_own_networks(lab):
    def rules_with(**link):
        lab.attached(wrapped(macvlan(dual=True), PORTMAP, hostLink=link))
        return len([one for one in lab.routing() if one.startswith("rule")])

    first = rules_with(allow=[])

    assert [rules_with(allow=[f"{port}/tcp"], services={"53/udp": f"127.0.0.1:{port}"}) for port in (1, 2)] == [
        first
    ] * 2
    assert rules_with(routes=["10.9.0.0/24"]) <= first + 4


@pytest.mark.parametrize("loss", ["a stale copy of our table", "our table, beside another's marks"])
def test_a_link_whose_rules_are_gone_does_not_pass_an_iptables_policy_of_drop(site, loss):
    sh("iptables -P INPUT DROP")
    site.attach({"allow": both(8500)})
    saved = sh("nft list table inet cni_order")
    container = site.attach({"allow": []})

    sh("nft delete table inet cni_order")
    if "stale" in loss:
        sh("nft -f -", stdin=saved)
    elif "marks" in loss:
        foreign(("prerouting", -150, "meta mark set meta mark | 0x0f000000"))

    site.expect(lambda _: {Flow(container, V4.fixed, 22): None})


def test_anothers_connection_mark_does_not_hide_a_kept_client(site):
    site.attach({"clientAddress": "keep"}, 8080)

    foreign(("prerouting", -150, "ct mark set ct mark | 0x0f000000"))

    site.expect(lambda net: {Flow(site.router, net.host, 8080): net.lan})


@pytest.mark.parametrize(
    "native",
    [
        "add chain ip filter INPUT { type filter hook input priority 10; }",
        "add chain ip filter INPUT { type filter hook input priority 0; };"
        "add rule ip filter INPUT ct state vmap { invalid : drop }",
    ],
    ids=["chain", "rule"],
)
def test_an_input_chain_that_iptables_cannot_use_stops_no_host_port_and_needs_no_repair(lab, site, native):
    sh("iptables -P FORWARD DROP")
    sh("nft -f -", stdin=native)

    site.attach({"allow": []}, 8080)

    site.expect(lambda _: {Flow(site.router, V4.host, 8080): V4.fixed})
    lab.cli("repair", "--check").ok()
