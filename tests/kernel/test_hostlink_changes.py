"""A link while things change around it: the host's addresses, the container's side, and clients that never pause."""

import json
import threading
from contextlib import contextmanager

import pytest

from tests.lab.conflists import scripted
from tests.lab.host import DATA_DIR, HOME, sh, wait_until
from tests.lab.namespaces import tmpfs
from tests.lab.reloads import troubles
from tests.lab.site import BEHIND, BRIDGE, FAMILIES, V4, Flow, batch, both
from tests.lab.traffic import open_socket

FLOATING = ("192.168.50.9", "fd00:50::9")


def floating(netns, verb, device):
    batch(netns, *(f"addr {verb} {ip}/{bits} dev {device}" for ip, bits in zip(FLOATING, (32, 128), strict=True)))


@pytest.mark.parametrize("mender", ["repair", "CHECK", "repair on a read-only disk"])
def test_a_link_follows_a_floating_address_to_another_machine_and_back(site, mender):
    lab = site.lab
    DATA_DIR.mkdir()
    tmpfs(DATA_DIR)
    site.listen(site.router, 80)
    floating(None, "add", "lan0")
    container = site.attach({"allow": both(8500)})
    before = sorted(lab.routing())
    if "read-only" in mender:
        sh(f"mount -o remount,ro {DATA_DIR}")

    def mend():
        assert "repair-needed" in troubles(lab.cli("doctor", "--json"))
        (lab.check(container.conflist, container) if mender == "CHECK" else lab.cli("repair")).ok()
        lab.cli("repair", "--check").ok()

    floating(None, "del", "lan0")
    floating(site.router.netns, "add", "wire")
    mend()
    site.expect(lambda net: {Flow(container, FLOATING[net.index], 80): container.ip[net.index]})

    floating(site.router.netns, "del", "wire")
    floating(None, "add", "lan0")
    mend()
    site.expect(
        lambda net: {
            Flow(container, FLOATING[net.index], 8500): container.ip[net.index],
            Flow(container, FLOATING[net.index], 22): None,
        }
    )
    assert sorted(lab.routing()) == before


HIDE = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", 'umount -R /run/netns; exec "$@"', "-"]
TROUBLES = {
    "IPv6 is off": "sysctl net.ipv6.conf.all.disable_ipv6=1",
    "a route is in the way": "ip route add 10.9.0.0/24 dev eth0",
    "its end is renamed": "ip link set host0 name other",
    "its netns is out of sight": "true",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_revoked_port_is_shut_whatever_has_happened_in_the_container(site, trouble):
    container = site.attach({"allow": both(22, 8500)})
    container.sh(TROUBLES[trouble])
    (HOME / "net.conflist").write_text(json.dumps(site.conflist({"allow": both(8500), "routes": BEHIND})))

    reply = site.lab.cli("apply", "--json", HOME / "net.conflist", prefix=HIDE if "sight" in trouble else ())

    assert troubles(reply) == {"apply-failed"}
    site.expect(lambda _: {Flow(container, V4.fixed, 22): None, Flow(container, V4.fixed, 8500): container.ip[0]})


@contextmanager
def sending(netns, address, port, source=None):
    """One UDP flow that never pauses. Gives the list of its answers."""
    answers, done = [], threading.Event()

    def send():
        while not done.is_set():
            try:
                client.sendto(b"?", (address, port))
                answers.append(client.recv(100).decode())
            except OSError:
                continue
            done.wait(0.005)

    with open_socket(netns, address, "udp") as client:
        client.settimeout(0.005)
        client.bind((source or ("::" if ":" in address else "0.0.0.0"), 5353))
        (thread := threading.Thread(target=send)).start()
        try:
            yield answers
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("net", FAMILIES, ids=["IPv4", "IPv6"])
def test_udp_clients_that_were_sending_before_the_container_started_get_answers(site, net):
    proxy, conflist = site.on_bridge(), site.conflist({"from": BRIDGE})
    conflist["plugins"][0]["delegates"].append(scripted(ADD={"sleep": 0.1}))  # Time for a packet to go astray.
    address = "192.168.50.100" if net is V4 else "fd00:50::100"
    with sending(site.router.netns, net.mgmt, 8080, net.remote) as mapped, sending(proxy.netns, address, 80) as direct:
        site.start(conflist, 8080)

        assert (wait_until(lambda: mapped)[0], wait_until(lambda: direct)[0]) == (net.fixed, net.fixed)


@pytest.mark.parametrize("comes_up_by", ["repair", "CHECK", "a neighbour's ADD and repair"])
@pytest.mark.parametrize("loss", ["rules", "veth"])
def test_udp_clients_that_began_while_the_link_was_down_get_answers(site, loss, comes_up_by):
    site.servers.listen(None, 8600, ["127.0.0.1"])
    link = {"services": {"53/udp": "127.0.0.1:8600"}}
    site.attach(link)
    container = site.attach(link, 8080)
    if loss == "veth":
        sh(f"ip link del {container.host_end}")
    else:  # portmap's rules stay.
        sh("nft delete table inet cni_order")
    with sending(site.router.netns, V4.mgmt, 8080, V4.remote) as mapped, sending(container.netns, V4.fixed, 53) as dns:
        wait_until(lambda: "dport=8080" in sh("conntrack -L -p udp"))

        if "ADD" in comes_up_by:
            site.attach(link)
        (site.lab.check(container.conflist, container) if comes_up_by == "CHECK" else site.lab.cli("repair")).ok()

        assert (wait_until(lambda: mapped)[0], wait_until(lambda: dns)[0]) == (V4.fixed, container.ip[0])


def test_a_udp_client_that_the_host_was_translating_already_gets_answers(site):
    sh("iptables -t nat -A PREROUTING -p udp --dport 9999 -j DNAT --to-destination 192.168.50.100:80")
    with sending(site.router.netns, V4.mgmt, 9999, V4.remote) as answers:
        wait_until(lambda: "dport=9999" in sh("conntrack -L -p udp"))

        site.attach({})

        wait_until(lambda: V4.fixed in answers)


def test_a_service_that_the_host_answered_itself_comes_back_with_a_neighbours_add(site, servers):
    servers.listen(None, 8601, ["127.0.0.1"])
    site.listen(None, 54)
    link = {"allow": "any", "services": {"54/udp": "127.0.0.1:8601"}}
    container = site.attach(link)
    sh("nft delete table inet cni_order")
    sh("iptables -A OUTPUT -m conntrack --ctstate NEW")  # So that flows are still tracked.
    with sending(container.netns, V4.fixed, 54) as answers:
        wait_until(lambda: answers)
        sh("iptables -t raw -A OUTPUT -p udp --sport 54 -j DROP")  # A late answer would begin a flow the other way.

        site.attach(link)

        wait_until(lambda: "sport=8601" in sh("conntrack -L -p udp"))


def test_check_passes_when_the_host_gains_an_address_that_the_container_has_a_route_to(lab, site):
    container = site.attach({})
    container.sh(f"ip route add {FLOATING[0]} via {V4.lan}")
    sh(f"ip addr add {FLOATING[0]} dev lan0")

    lab.check(container.conflist, container).ok()

    assert f"{FLOATING[0]} via {V4.lan}" in container.sh("ip route")
    lab.cli("repair", "--check").ok()


def test_apply_records_the_hosts_addresses_that_it_has_followed(lab, site):
    container = site.attach({})
    sh(f"ip addr add {FLOATING[0]} dev lan0")
    (HOME / "net.conflist").write_text(json.dumps(container.conflist))

    lab.cli("apply", HOME / "net.conflist").ok()

    assert FLOATING[0] in container.sh("ip route") and FLOATING[0] in lab.records()[0].read_text()
