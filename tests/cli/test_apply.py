"""`apply`, under running containers and open connections."""

import json
from contextlib import ExitStack

import pytest

from tests.lab.conflists import macvlan, scripted, wrapped
from tests.lab.host import HOME, sh, sysctl, wait_until
from tests.lab.processes import KILLED, killing_at, refused_locks
from tests.lab.site import BACKENDS, BEHIND, BRIDGE, FAMILIES, V4, Flow, Site, both
from tests.lab.traffic import open_socket

FILE = HOME / "net.conflist"


def apply(lab, conflist, *flags, **keys):
    FILE.write_text(json.dumps(conflist))
    return lab.cli("apply", "--json", *flags, FILE, **keys)


def ids(reply):
    return reply.status, [finding["id"] for finding in reply.json["findings"]]


def connect(stack, netns, address, port, protocol):
    connection = stack.enter_context(open_socket(netns, address, protocol))
    connection.connect((address, port))
    return connection


def answers(connections, timeout):
    """Those that still carry a question and its answer."""
    working = set()
    for name, connection in connections.items():
        connection.settimeout(timeout)
        try:
            connection.send(b"?")
            working |= {name} if connection.recv(100) else set()
        except OSError:
            continue
    return working


@pytest.mark.parametrize("backend", BACKENDS)
def test_live_links_get_the_new_settings_and_what_is_no_longer_allowed_is_cut(lab, servers, backend):
    site = Site(lab, servers, backend)
    site.listen(None, 22, 23, 8500)
    site.listen(site.behind, 80)
    for port in (8600, 8601):
        servers.listen(None, port, ["127.0.0.1"])
    proxy, bystander = site.on_bridge(), site.attach({"allow": both(22)}, name="other", routed=True)
    at_first = lab.state()
    services = dict.fromkeys(both(53, 54), "127.0.0.1:8600")
    old = {"allow": both(22, 8500), "services": services, "routes": BEHIND, "from": BRIDGE}
    new = {"allow": both(23, 8500), "services": dict.fromkeys(both(53, 55), "127.0.0.1:8600")}
    one, two = site.attach(old, 8080), site.attach(old)
    before = lab.state()
    with ExitStack() as stack:
        ends = {("kept", one.netns, V4.fixed, 53), ("cut", one.netns, V4.fixed, 54)}
        for net in FAMILIES:
            ends |= {("kept", one.netns, net.fixed, 8500), ("kept", None, one.ip[net.index], 80)}
            ends |= {("kept", site.router.netns, net.host, 8080), ("kept", bystander.netns, net.fixed, 22)}
            ends |= {("cut", one.netns, net.fixed, 22), ("cut", one.netns, net.behind, 80)}
            ends |= {("cut", proxy.netns, one.ip[net.index], 80)}
        connections = {(*end, kind): connect(stack, *end[1:], kind) for end in ends for kind in ("tcp", "udp")}
        assert answers(connections, 10) == set(connections)

        dry = apply(lab, site.conflist(new), "--dry-run").ok()
        assert lab.state() == before and len(dry["changed"]) == 2 * 4
        done = apply(lab, site.conflist(new)).ok()

        assert [text.replace("would change", "changed") for text in dry["changed"]] == done["changed"]
        kept = {name: connection for name, connection in connections.items() if name[0] == "kept"}
        assert answers(kept, 10) == set(kept)
        assert answers({name: connections[name] for name in connections.keys() - kept.keys()}, 0.05) == set()
    site.expect(
        lambda net: {
            **{Flow(each, net.fixed, 23): each.ip[net.index] for each in (one, two)},
            **{Flow(each, net.fixed, 22): None for each in (one, two)},
            Flow(one, V4.fixed, 55): one.ip[0],
            Flow(one, V4.fixed, 54): None,
        }
    )
    assert ids(apply(lab, site.conflist(new))) == (0, ["apply-unchanged"])
    assert lab.cli("show", one.id, "--json").ok()["hostLink"]["allow"] == new["allow"]

    for link, client in (({**old, "clientAddress": "keep"}, "lan"), (old, "fixed")):
        apply(lab, site.conflist(link)).ok()
        site.expect(
            lambda net, client=client: {
                Flow(site.router, net.host, 8080): getattr(net, client),
                Flow(proxy, two.ip[net.index], 80): proxy.ip[net.index] if client == "lan" else net.fixed,
                Flow(two, net.behind, 80): two.ip[net.index],
            }
        )
        lab.check(two.conflist, two).ok()
    assert lab.state() == before
    for each in (one, two):
        lab.delete(each.conflist, each).ok()
    assert [item for item in lab.state() if item not in at_first and "HOSTPORT" not in item] == []


def test_without_allow_a_withdrawn_service_is_cut_and_a_moved_one_follows(lab, servers):
    for port in (8600, 8601):
        servers.listen(None, port, ["127.0.0.1"])
    old = dict.fromkeys(both(53, 54), "127.0.0.1:8600")
    container = lab.attached(wrapped(macvlan(), hostLink={"services": old}))
    with ExitStack() as stack:
        ends = [(53, "udp"), (54, "udp"), (54, "tcp")]
        connections = {end: connect(stack, container.netns, V4.fixed, *end) for end in ends}
        assert answers(connections, 10) == set(ends)

        apply(lab, wrapped(macvlan(), hostLink={"services": {"53/udp": "127.0.0.1:8601"}})).ok()

        assert answers(connections, 10) == {(53, "udp")}
    assert "sport=8601" in sh("conntrack -L -p udp --dport 53")


def test_other_changes_are_said_to_need_a_restart_and_the_live_keys_still_change(lab):
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}))
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"})).destroy()
    link = {"allow": [], "mtu": 1400, "backend": "nftables", "ifname": "host0"}

    reply = apply(lab, wrapped(macvlan(mtu=1400), hostLink=link, logLevel="debug"))

    assert (ids(reply), len(reply.json["changed"])) == ((0, ["apply-needs-restart"] * 2), 1)
    assert [finding["message"].split()[-1] for finding in reply.json["findings"]] == ["delegates", "hostLink.mtu"]
    assert apply(lab, wrapped(macvlan())).ok()["findings"][0]["message"].endswith("other settings for hostLink")
    assert ids(apply(lab, wrapped(macvlan(), hostLink={"allow": "any"}, name="unused"))) == (0, ["apply-no-links"])


def test_a_file_that_is_refused_changes_nothing(lab):
    conflist = wrapped(macvlan(), hostLink={"allow": []}, dataDir="/run/elsewhere")
    container = lab.attached(conflist)
    container.sh("ip route add 10.9.0.0/24 dev eth0")
    before = lab.state()

    def refused(**keys):
        return ids(apply(lab, wrapped(macvlan(), dataDir="/run/elsewhere", **keys)))

    assert refused(hostLink={"allow": ["22"]}) == (1, ["config-invalid"])
    assert refused(hostLink={"allow": "any"}, allow=["22/tcp"]) == (1, ["link-key-misplaced"])
    for link in ({"routes": ["192.168.50.0/24"]}, {"routes": ["10.9.0.0/24"]}, {"services": {"1/tcp": "[fd00::1]:1"}}):
        assert refused(hostLink=link) == (1, ["apply-failed"])
    assert ids(lab.cli("apply", "--json", "/run/none")) == (1, ["conflist-unreadable"])
    assert lab.state() == before
    lab.check(conflist, container).ok()


def test_an_add_under_way_is_waited_for_and_gets_the_new_settings(lab):
    lab.script(ADD={"wait_for": str(HOME / "go")})
    old, container = wrapped(macvlan(), scripted(), hostLink={"allow": "any"}), lab.container()
    adding = lab.start([lab.executable], lab.environment("ADD", container), lab.netconf(old))
    wait_until(lab.calls)

    FILE.write_text(json.dumps(wrapped(macvlan(), scripted(), hostLink={"allow": []})))
    refusals = refused_locks()
    applying = lab.start([*refusals.prefix, lab.executable, "apply", "--json", FILE])
    wait_until(lambda: refusals.count() >= 10)
    (HOME / "go").touch()

    assert len(lab.finish(applying).ok()["changed"]) == 1
    lab.finish(adding).ok()


def test_after_a_kill_at_any_point_del_leaves_nothing(lab):
    sysctl("net.ipv4.ip_forward", 1)
    lab.attached(wrapped(macvlan(), hostLink={"allow": "any"}, name="other"))
    before = lab.state()
    old, new = (
        wrapped(macvlan(start=7), hostLink=link)
        for link in ({"allow": []}, {"routes": ["10.9.0.0/24"], "clientAddress": "keep"})
    )
    for count in range(5, 1000, 17):
        container = lab.attached(old)
        status = apply(lab, new, prefix=killing_at("sendto", count)).status
        assert status in (0, KILLED)
        if count % 2:
            lab.cli("repair").ok()
            lab.check(old, container).ok()

        lab.delete(old, container).ok()

        assert lab.state() == before
        if status == 0:
            break
    assert status == 0 and count > 30
