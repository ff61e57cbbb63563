"""What passes the host link and what doesn't: real TCP and UDP, in both families, beside each iptables back end."""

from pathlib import Path

import pytest

from tests.lab.conflists import PORTMAP, macvlan, wrapped
from tests.lab.host import sh, sysctl
from tests.lab.kernels import NO_NFT_SOCKET, pretend
from tests.lab.reloads import flush
from tests.lab.site import BACKENDS, BEHIND, BRIDGE, FAMILIES, OPEN, V4, V6, Flow, Site, batch, both
from tests.lab.tools import fetched
from tests.lab.traffic import ask, open_socket, pings

TCP, UDP = {"protocols": ("tcp",)}, {"protocols": ("udp",)}
either_filter = pytest.mark.parametrize("strict", [True, False], ids=["strict", "lax"])


@pytest.fixture
def strict():
    return True


@pytest.fixture(params=BACKENDS)
def site(request, lab, servers, strict):
    return Site(lab, servers, request.param, strict)


def redirect(netns, table, rule):
    chain = f"chain pre {{ type nat hook prerouting priority dstnat; {rule}; }}"
    sh("nft -f -", netns=netns, stdin=f"table inet {table} {{ {chain}; }}")


def force_route(container, net, address):
    """As a container with CAP_NET_ADMIN could."""
    container.sh(f"ip route replace {address} via {net.fixed} dev host0 src {container.ip[net.index]}")


@either_filter
def test_the_host_and_its_containers_reach_each_other_as_allow_says(site):
    site.listen(None, 22, 53, 8500, 8600, 8601, 20000, 20002, 20003)
    allow = [*both(8500, "20000-20002", 54, 8601), "53/udp", "icmp"]
    some, far = site.attach({"allow": allow}), site.attach({"allow": allow}, routed=True)
    none, free = site.attach({"allow": []}), site.attach(OPEN)
    redirect(None, "dns", "meta l4proto { tcp, udp } redirect to : th dport map { 54 : 8600, 55 : 8601, 56 : 22 }")
    for net in FAMILIES:  # As an administrator would, ahead of our rules.
        sh(f"{net.iptables} -I INPUT -p tcp --dport 20003 -j ACCEPT")

    site.expect(
        lambda net: {
            **{Flow(None, one.ip[net.index], 80): net.fixed for one in (some, far, none, free)},
            Flow(None, some.ip[net.index], 80, net.host): net.host,
            Flow(site.router, some.ip[net.index], 80): net.lan,
            **{Flow(one, net.fixed, port): one.ip[net.index] for one in (some, far) for port in (8500, 20000, 20002)},
            **{Flow(one, net.fixed, port): None for one in (some, far, none) for port in (22, 20003, 8600, 56)},
            Flow(some, net.host, 8500): some.ip[net.index],
            Flow(some, net.host, 22): None,
            Flow(some, net.fixed, 53, **UDP): some.ip[net.index],
            Flow(some, net.fixed, 53, **TCP): None,
            Flow(some, net.fixed, 54): some.ip[net.index],  # `allow` has the port that was dialled.
            Flow(some, net.fixed, 55): some.ip[net.index],  # `allow` has the port that it is redirected to.
            Flow(none, net.fixed, 8500): None,
            Flow(none, net.host, 8500): None,
            Flow(free, net.fixed, 22): free.ip[net.index],
        }
    )
    assert [pings(some.netns, net.fixed) for net in FAMILIES] + [pings(none.netns, V4.fixed)] == [True, True, False]


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_is_granted_passes_a_drop_policy_and_the_host_decides_the_rest(lab, servers, backend):
    site = Site(lab, servers, backend)
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    some, free = site.attach({"allow": both(8500), "routes": BEHIND}, 8080), site.attach(OPEN)
    for net in FAMILIES:
        for command in ("-A INPUT -p ipv6-icmp -j ACCEPT", "-P INPUT DROP", "-P FORWARD DROP"):
            sh(f"{net.iptables} {command}")

    site.expect(
        lambda net: {
            Flow(some, net.fixed, 8500): some.ip[net.index],
            Flow(some, net.behind, 80): some.ip[net.index],
            Flow(site.router, net.host, 8080): net.fixed,
            Flow(None, free.ip[net.index], 80): net.fixed,
            Flow(free, net.fixed, 8500): None,
        }
    )
    for net in FAMILIES:
        sh(f"{net.iptables} -A INPUT -i cnio-+ -j ACCEPT")
    site.expect(lambda net: {Flow(free, net.fixed, 22): free.ip[net.index], Flow(some, net.fixed, 22): None})


@either_filter
def test_every_flow_that_worked_without_a_link_is_the_same_with_one(site):
    """The router is stateful and refuses port 81, so a flow that strays from it in either direction shows."""
    sysctl("net.ipv4.conf.all.src_valid_mark", 1)  # As wg-quick sets it.
    proxy, neighbour = site.on_bridge(host_port=8088), site.attach({"from": BRIDGE, "routes": BEHIND}, name="other")
    site.listen(None, 80, 81)
    site.listen(site.router, 80)
    site.listen(site.behind, 80)

    def flows(container, net):
        own = container.ip[net.index]
        outward = (net.mgmt, net.remote, neighbour.ip[net.index], proxy.ip[net.index], net.behind)
        clients = ((proxy, None), (neighbour, None), (None, net.mgmt))
        return [
            *(Flow(container, address, port) for address in outward for port in (80, 81)),
            *(Flow(client, own, port, source) for client, source in clients for port in (80, 81)),
            *(Flow(site.router, own, 80, source) for source in (None, net.remote)),
            Flow(container, net.mgmt, 8088),
            Flow(site.behind, own, 80),
        ]

    def observed(link):
        container = site.attach(link, routed=True)
        for path in Path("/var/lib/cni/networks/routed").glob("last_reserved_ip*"):
            path.unlink()  # So that the next container gets the same addresses.
        site.router.sh("ip neigh flush dev lan1")
        everything = [flow for net in FAMILIES for flow in flows(container, net)]
        routed = {flow for flow in everything if flow.port != 81 and flow.client is not site.behind}
        patient = {flow for flow in routed if flow.address not in (*proxy.ip, V4.behind, V6.behind)}
        seen = site.observe(everything, patient)
        assert {flow for (flow, _), client in seen.items() if client not in (None, "one way")} == patient
        site.lab.delete(container.conflist, container).ok()
        return [(*flow[1:4], protocol, client) for (flow, protocol), client in seen.items()]

    without = observed(None)

    for link in ({"allow": []}, {"clientAddress": "keep"}):
        assert observed(link) == without


@either_filter
def test_through_the_host_go_only_routes_mapped_ports_and_from(site):
    site.listen(site.behind, 80)
    proxy = site.on_bridge(host_port=8088)
    routed = site.attach({"allow": both(8081, 8088), "routes": BEHIND, "from": BRIDGE}, 8080)
    confined = site.attach({"allow": [], "routes": ["192.168.0.0/16", "fd00:40::/26"]}, 8081)
    free, far = site.attach(OPEN), site.attach({"from": BRIDGE}, 8082, routed=True)
    for net in FAMILIES:
        force_route(confined, net, net.behind)
        force_route(confined, net, routed.ip[net.index])

    site.expect(
        lambda net: {
            Flow(routed, net.behind, 80): routed.ip[net.index],
            Flow(confined, net.behind, 80): None,
            Flow(confined, routed.ip[net.index], 80): None,
            Flow(site.behind, routed.ip[net.index], 80): None,
            **{
                Flow(one, net.host, port): net.fixed
                for one in (None, site.router, site.behind)
                for port in (8080, 8082)
            },
            Flow(site.router, net.mgmt, 8081, net.remote): net.fixed,
            Flow(proxy, net.host, 8081): net.fixed,
            # Another container's mapped port is a port of the host, and so under `allow`, even inside `routes`.
            Flow(routed, net.host, 8081): net.fixed,
            Flow(routed, net.fixed, 8088): routed.ip[net.index],
            Flow(routed, net.host, 8082): None,
            Flow(confined, net.host, 8080): None,
            Flow(free, net.host, 8080): net.fixed,
            Flow(proxy, routed.ip[net.index], 80): net.fixed,
            Flow(proxy, far.ip[net.index], 81): net.fixed,  # The router would refuse it.
            Flow(proxy, free.ip[net.index], 80): None,
            Flow(None, "127.0.0.1", 8080): V4.fixed,
        }
    )


def test_a_routed_container_reaches_a_neighbours_host_port_at_the_fixed_address_or_by_routes(site):
    site.attach(OPEN, 8080)
    client = site.attach({"allow": both(8080), "routes": [f"{V4.mgmt}/32", f"{V6.mgmt}/128"]}, routed=True)

    site.expect(lambda net: {Flow(client, address, 8080): net.fixed for address in (net.fixed, net.mgmt)})


@either_filter
@pytest.mark.parametrize("filter_uses_marks", [0, 1])
def test_a_routed_container_reaches_its_neighbours_host_ports_through_the_router(site, filter_uses_marks):
    sysctl("net.ipv4.conf.all.src_valid_mark", filter_uses_marks)
    site.attach(OPEN, 8080)
    site.attach({"clientAddress": "keep"}, 8081)
    site.attach({"allow": []}, 8082, routed=True)
    plain, linked = (site.attach(link, routed=True) for link in (None, {"allow": []}))

    site.expect(
        lambda net: {
            **{Flow(one, net.mgmt, 8080): net.fixed for one in (plain, linked)},
            **{Flow(one, net.mgmt, 8081): one.ip[net.index] for one in (plain, linked)},
            Flow(plain, net.mgmt, 8082): net.fixed,
            Flow(linked, net.mgmt, 8082): net.mgmt,  # The host sends this one on through the router.
        }
    )


def test_from_serves_a_strict_container_on_a_vlan_where_the_host_has_a_macvlan(site):
    batch(None, "link add shim link lan1 up type macvlan mode bridge", "addr add 10.61.0.200/24 dev shim")
    proxy, container = site.on_bridge(), site.attach({"from": BRIDGE}, routed=True)

    site.expect(lambda _: {Flow(proxy, container.ip[0], 80): V4.fixed})


@pytest.mark.parametrize("strict", [False])
def test_a_client_that_came_by_another_way_gets_the_replies_that_leave_by_the_link(site):
    """The host is on this VLAN through a macvlan of its own, so it needs no link."""
    batch(None, "link add shim link lan1 up type macvlan mode bridge", "addr add 10.61.0.200/24 dev shim")
    sh("ip addr add fd00:61::200/64 dev shim")
    proxy, container = site.on_bridge(), site.attach({"routes": [f"{V4.remote}/32", f"{V6.remote}/128"]}, routed=True)

    site.expect(
        lambda net: {
            Flow(proxy, container.ip[net.index], 80): ("10.61.0.200", "fd00:61::200")[net.index],
            Flow(site.router, container.ip[net.index], 80, net.remote): net.remote,
        }
    )


@either_filter
def test_with_keep_the_container_sees_its_real_clients(site):
    proxy = site.on_bridge()
    site.attach(OPEN)  # So portmap's hooks come later, and stand ahead of ours.
    link = {"clientAddress": "keep", "from": BRIDGE, "allow": both(8080)}
    near, far = site.attach(link, 8080), site.attach(link, 8081, routed=True)
    far.sh("ip route del default")
    far.sh("ip -6 route del default")

    site.expect(
        lambda net: {
            **{Flow(site.router, net.host, port): net.lan for port in (8080, 8081)},
            **{Flow(site.router, net.mgmt, port, net.remote): net.remote for port in (8080, 8081)},
            Flow(site.behind, net.host, 8080): net.behind,
            Flow(proxy, net.host, 8080): proxy.ip[net.index],
            **{Flow(proxy, one.ip[net.index], 81): proxy.ip[net.index] for one in (near, far)},
            Flow(site.router, near.ip[net.index], 80, net.remote): net.remote,  # Not by the link.
            **{Flow(None, own, 8080): own for own in (net.host, net.mgmt)},
            Flow(near, net.host, 8080): net.fixed,
            Flow(None, "127.0.0.1", 8080): V4.fixed,
            Flow(None, far.ip[net.index], 80): net.fixed,
        }
    )
    site.lab.check(near.conflist, near).ok()
    site.lab.delete(near.conflist, near).ok()
    left = near.sh("nft list ruleset") + near.sh("iptables-save") + near.sh("ip rule") + near.sh("ip -6 rule")
    assert "cni-order" not in left and "63:" not in left


@either_filter
def test_a_service_is_offered_at_the_fixed_address_to_its_own_links_alone(site):
    site.servers.listen(None, 8600, ["127.0.0.1"])
    site.servers.listen(None, 8500, ["127.0.0.1", V6.mgmt])
    site.servers.listen(None, 9000, [V4.mgmt])
    site.listen(None, 22)
    services = {
        **dict.fromkeys(both(53), "127.0.0.1:8600"),
        **dict.fromkeys(both(8500), "127.0.0.1:8500"),
        **dict.fromkeys(both(8506), f"[{V6.mgmt}]:8500"),
        **dict.fromkeys(both(9000), f"{V4.mgmt}:9000"),
    }
    near, far = (site.attach({"services": services, "allow": []}, routed=routed) for routed in (False, True))
    free, other = site.attach({**OPEN, "services": services}), site.attach(OPEN, 8080)
    site.router.sh(f"ip route add {V4.fixed} via {V4.host}")
    for one in (free, other):
        sysctl("net.ipv4.conf.all.route_localnet", 1, one.netns)
        force_route(one, V4, "127.0.0.1")

    site.expect(
        lambda _: {
            **{Flow(one, V4.fixed, port): one.ip[0] for one in (near, far, free) for port in (53, 8500, 9000)},
            **{Flow(one, V6.fixed, 8506): one.ip[1] for one in (near, far, free)},
            **{Flow(one, V4.fixed, port): None for one in (other, site.router) for port in (53, 8500)},
            **{Flow(one, "127.0.0.1", 8500): None for one in (free, other)},
            **{Flow(near, V4.fixed, port): None for port in (22, 8600)},
            Flow(near, V4.host, 8500): None,
            Flow(free, V4.fixed, 22): free.ip[0],
        }
    )


@either_filter
def test_a_reload_opens_nothing_and_listed_ports_and_the_hosts_connections_go_on(site):
    site.listen(None, 22, 8500)
    site.listen(site.behind, 80)
    site.servers.listen(None, 8600, ["127.0.0.1"])
    link = {"allow": both(8500), "services": {"53/tcp": "127.0.0.1:8600"}, "from": BEHIND}
    some, keeping = site.attach(link, 8080), site.attach({**link, "clientAddress": "keep"}, routed=True)
    free = site.attach(OPEN, 8081)
    for net in FAMILIES:
        for one in (some, keeping, free):
            batch(one.netns, f"addr add {net.spoofed} dev host0")
            force_route(one, net, net.behind)
            force_route(one, net, net.mgmt)
    for one in (some, keeping, free):
        sysctl("net.ipv4.conf.all.route_localnet", 1, one.netns)
        force_route(one, V4, "127.0.0.1")
    held = open_socket(some.netns, V4.fixed, "tcp")
    held.connect((V4.fixed, 8500))

    def always(net):
        flows = {Flow(free, net.fixed, 22): free.ip[net.index]}
        for one in (some, keeping):
            flows |= {Flow(one, net.fixed, 8500): one.ip[net.index], Flow(one, net.fixed, 22): None}
        for one in (some, keeping, free):
            flows |= {
                Flow(None, one.ip[net.index], 80, **({} if one is free else TCP)): net.fixed,
                Flow(one, net.fixed, 8500, net.spoofed): None,
                Flow(one, net.behind, 80): None,
                Flow(one, net.mgmt, 22, **TCP): None,
                Flow(one, "127.0.0.1", 8600): None,
            }
        return flows | {Flow(some, net.host, 8500): some.ip[net.index], Flow(some, net.host, 22): None}

    site.expect(always)
    flush()
    site.expect(always)
    with held:
        held.settimeout(10)
        held.send(b"?")
        assert held.recv(100).decode() == some.ip[0]
    sh(f"tc qdisc del dev {some.host_end} clsact")  # It was the guard that held.
    site.expect(lambda net: {Flow(some, net.fixed, 22): some.ip[net.index]})


def test_the_rules_hold_without_the_guard_and_close_the_family_that_the_primary_lacks(site, strict):
    site.listen(None, 22, 8500)
    site.servers.listen(None, 8600, ["127.0.0.1"])
    sysctl("net.ipv4.conf.all.rp_filter", 0)  # Or the kernel would refuse a false source for us.
    sysctl("net.ipv4.conf.default.rp_filter", 0)
    victim, container = site.attach(OPEN), site.attach(OPEN, 8080)
    only6, only4 = (
        site.start(wrapped(plugin, PORTMAP, hostLink=OPEN)) for plugin in (macvlan(dual=True, v4=False), macvlan())
    )
    for one, net in ((only6, V4), (only4, V6)):
        mac = one.result["interfaces"][-1]["mac"]
        batch(one.netns, f"addr add {net.spoofed} dev host0", f"neigh add {net.host} lladdr {mac} dev host0")
        one.sh(f"ip route add {net.host} dev host0")
    for net in FAMILIES:
        batch(container.netns, *(f"addr add {address} dev host0" for address in (net.spoofed, victim.ip[net.index])))
    sysctl("net.ipv4.conf.all.route_localnet", 1, container.netns)
    force_route(container, V4, "127.0.0.1")
    for one in (container, only6, only4):
        sh(f"tc qdisc del dev {one.host_end} clsact")

    site.expect(
        lambda net: {
            Flow(container, net.fixed, 8500, container.ip[net.index]): container.ip[net.index],
            Flow(container, net.fixed, 8500, net.spoofed): None,
            Flow(container, net.fixed, 8500, victim.ip[net.index]): None,
            Flow(container, "127.0.0.1", 8600): None,
            Flow(only6, V4.host, 8500): None,
            Flow(only4, V6.host, 8500): None,
            Flow(only6, V6.fixed, 8500): only6.ip[0],
        }
    )


def test_a_sidecars_redirect_works_and_a_del_interrupts_no_other_container(site):
    site.listen(None, 8500)
    first, second, third = (site.attach({"allow": both(8500, port % 2 + 1)}, port) for port in (8080, 8081, 8083))
    site.listen(second, 15006)
    redirect(second.netns, "sidecar", "meta l4proto { tcp, udp } th dport 90 redirect to 15006")
    ends = [
        (netns, address, port)
        for net in FAMILIES
        for netns, address, port in (
            (second.netns, net.fixed, 8500),
            (None, second.ip[net.index], 90),
            (site.router.netns, net.host, 8081),
        )
    ]
    connections = [open_socket(netns, address, "tcp") for netns, address, _ in ends]
    for connection, (_, address, port) in zip(connections, ends, strict=True):
        connection.settimeout(10)
        connection.connect((address, port))

    for one in (first, third):
        site.lab.delete(one.conflist, one).ok()

    for connection in connections:
        with connection:
            connection.send(b"?")
            assert connection.recv(100)
    site.expect(lambda net: {Flow(None, second.ip[net.index], 90): net.fixed})
    site.lab.check(second.conflist, second).ok()


@pytest.mark.parametrize("has_iptables", [True, False])
def test_host_ports_work_beside_portmaps_nftables_back_end_and_with_no_iptables_at_all(lab, servers, has_iptables):
    lab.plugins = fetched("containernetworking-plugins-testing/usr/lib/cni")
    site = Site(lab, servers)
    for name in () if has_iptables else ("nft", "legacy"):
        sh(f"mount --bind /dev/null /usr/sbin/xtables-{name}-multi")
    site.servers.listen(None, 8500, ["127.0.0.1"])
    link, portmap = {"services": {"80/tcp": "127.0.0.1:8500"}, "allow": []}, {**PORTMAP, "backend": "nftables"}
    hiding = site.attach(link, 8080, portmap=portmap)
    keeping = site.attach({**link, "clientAddress": "keep"}, 8081, portmap=portmap)

    site.expect(
        lambda net: {
            Flow(site.router, net.host, 8080): net.fixed,
            Flow(None, net.host, 8080): net.fixed,
            Flow(site.router, net.host, 8081): net.lan,
            Flow(hiding, V4.fixed, 80, **TCP): hiding.ip[0],
            Flow(keeping, net.host, 8080): None,
        }
    )
    for one in (hiding, keeping):
        lab.delete(one.conflist, one).ok()
    assert lab.routing() == []


@pytest.mark.parametrize("ipam", ["host-local", "static"])
def test_ipv6_works_at_once_where_duplicate_address_detection_is_on(lab, servers, ipam):
    for scope in ("all", "default"):
        sysctl(f"net.ipv6.conf.{scope}.accept_dad", 1)
    servers.listen(None, 8500)
    container, plugin = lab.container(dad=True), macvlan(dual=True)
    if ipam == "static":  # The plugin gives up waiting for so many probes, or doesn't wait at all.
        sysctl("net.ipv6.conf.default.dad_transmits", 100, container.netns)
        lab.lan.sh("ip link set wire down")
        plugin["ipam"] = {"type": "static", "addresses": [{"address": "fd00:50::100/64"}]}

    lab.add(wrapped(plugin, hostLink=OPEN), container).ok()

    assert ("tentative" in container.sh("ip address show dev eth0 scope global")) == (ipam == "static")
    assert ask(container.netns, V6.fixed, 8500, "udp") == "fd00:50::100"


def plain_udp_answer(container, asked, port, bound):
    """Where the answer comes from, if the server leaves its source address to the kernel as most do."""
    with open_socket(None, asked, "udp") as server, open_socket(container.netns, asked, "udp") as client:
        server.bind((bound, port))
        for one in (server, client):
            one.settimeout(10)
        client.sendto(b"?", (asked, port))
        server.sendto(b"!", server.recvfrom(10)[1])
        return client.recvfrom(10)[1][0]


@pytest.mark.parametrize("allow", ["any", ["5000-5001/udp"]], ids=["any", "listed"])
def test_a_udp_server_answers_from_the_address_that_was_asked(lab, servers, allow):
    site = Site(lab, servers)
    container = site.attach({"allow": allow, "routes": [f"{V4.mgmt}/32", f"{V6.mgmt}/128"]})

    for net, anywhere in zip(FAMILIES, ("0.0.0.0", "::"), strict=True):
        for asked in (net.fixed, net.host, net.mgmt):
            assert plain_udp_answer(container, asked, 5000, anywhere) == asked
            assert plain_udp_answer(container, asked, 5001, asked) == asked


def test_a_link_works_on_a_kernel_that_cannot_match_sockets(lab, servers):
    pretend(lab, NO_NFT_SOCKET)
    container = Site(lab, servers).attach(OPEN)

    assert plain_udp_answer(container, V4.fixed, 5000, "0.0.0.0") == V4.fixed
    lab.cli("repair", "--check").ok()
