"""What a wrapper can't mend on a LAN. Each finding is raised, and its remedy followed until the node is well."""

import re
import socket
import struct
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, ptp, wrapped
from tests.lab.dhcp import advertise
from tests.lab.host import HOME, saved, sh, sysctl, wait_until
from tests.lab.reloads import troubles
from tests.lab.tools import fetched
from tests.lab.traffic import ask, open_socket, reaches

NOMAD, HOST, MAC = (bridge(default=True), FIREWALL, PORTMAP), "192.168.50.1", "02:00:5e:10:00:53"


def doctor(lab):
    return troubles(lab.cli("doctor", "--json"))


def warnings(lab, conflist):
    """Their remedies, by id."""
    found = lab.cli("validate", "--json", saved(conflist)).ok()["findings"]
    return {one["id"]: one["remedy"] for one in found if one["severity"] == "warning"}


def restarted(lab, container, old, new, **keys):
    lab.delete(old, container).ok()
    return lab.attached(new, **keys)


def test_ports_blocked(lab, servers, backend):
    container = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    servers.listen(container.netns, 80)
    assert doctor(lab) == set()
    docker = ("-i docker0 ! -o docker0", "-o docker0", "-d 172.17.0.2 -o docker0 -p tcp --dport 80", "-p icmp")
    for rule in (*docker, "-m conntrack --ctstate RELATED,ESTABLISHED"):
        sh(f"iptables -A FORWARD {rule} -j ACCEPT")
    sh("iptables -P FORWARD DROP")
    assert (doctor(lab), ask(lab.lan.netns, HOST, 8080, timeout=0.3)) == ({"ports-blocked"}, None)

    container = restarted(lab, container, wrapped(*NOMAD), wrapped(*NOMAD, openPorts=True), runtime=ports(8080))

    servers.listen(container.netns, 80)
    assert doctor(lab) == set() and reaches(lab.lan.netns, HOST, 8080)


def test_ports_blocked_in_chained_mode(lab):
    lab.attached(chained(*NOMAD, capabilities={"portMappings": True}), runtime=ports(8080))
    sh("iptables -P FORWARD DROP")

    assert doctor(lab) == {"ports-blocked"}


@pytest.mark.parametrize(
    "rule",
    [
        "-o br88",
        "-d 10.88.0.0/16",
        "-m conntrack --ctstate DNAT",
        "-p tcp --dport 80",
        "",
        "-i lan0",
        "-s 192.168.50.0/24",
    ],
)
def test_no_port_is_blocked_where_the_operator_accepts_it(lab, servers, rule):
    tcp_alone = {"portMappings": ports(8080)["portMappings"][:1]}
    servers.listen(lab.attached(wrapped(*NOMAD), runtime=tcp_alone).netns, 80)
    sh("iptables -P FORWARD DROP"), sh(f"iptables -A CNI-ADMIN {rule} -j ACCEPT")

    assert doctor(lab) == set() and ask(lab.lan.netns, HOST, 8080)


def test_port_shadows_host(lab, servers):
    servers.listen(None, 8080, ["0.0.0.0"])
    servers.listen(None, 8081, ["127.0.0.1"])
    container = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    assert doctor(lab) == {"port-shadows-host"}

    elsewhere = {"portMappings": [{**one, "hostIP": HOST} for one in ports(8081)["portMappings"]]}
    restarted(lab, container, wrapped(*NOMAD), wrapped(*NOMAD), runtime=elsewhere)

    assert doctor(lab) == set() and reaches(lab.lan.netns, HOST, 8080)


@pytest.mark.parametrize("address", ["192.168.50.100/24", "fd00:50::100/64"])
def test_address_conflict(lab, servers, address):
    lab.wait_for_ipv6()
    conflist = wrapped(macvlan(dual=True), bridge(dual=True, ifname="aux0", hairpinMode=True), hostLink={})
    container = lab.attached(conflist)
    lab.attached(conflist)  # The gateway doesn't answer for this one, which shows that it is no proxy.
    servers.listen(container.netns, 80)
    assert doctor(lab) == set()
    lab.lan.sh(f"ip addr add {address} dev wire")
    wait_until(lambda: not lab.lan.sh("ip -6 addr show tentative") + container.sh("ip -6 addr show tentative"))
    assert doctor(lab) == {"address-conflict"}

    lab.lan.sh(f"ip addr del {address} dev wire")

    assert doctor(lab) == set() and reaches(lab.lan.netns, address.partition("/")[0], 80)


def test_ipv6_router_lost(lab):
    conflist = wrapped(bridge(dual=True))
    assert warnings(lab, conflist) == {}
    advertise(lab)
    wait_until(lambda: sh("ip -6 route show default"))
    assert warnings(lab, wrapped(bridge())) == warnings(lab, wrapped(macvlan(dual=True))) == {}

    ((key, setting),) = re.findall(r"set (\S+) = (\d)", warnings(lab, conflist)["ipv6-router-lost"])
    sysctl(key, setting)

    assert warnings(lab, conflist) == {} and lab.attached(conflist) and sh("ip -6 route show default")


@pytest.mark.parametrize("plugin", [bridge, ptp])
def test_mtu_too_large(lab, plugin):
    sh("ip route add default via 192.168.50.254")
    assert warnings(lab, wrapped(plugin())) == {} and "mtu-too-large" in warnings(lab, wrapped(plugin(mtu=9000)))
    sh("ip link set lan0 mtu 1450")

    assert warnings(lab, wrapped(plugin())) == {"mtu-too-large": 'set "mtu": 1450'}
    assert warnings(lab, wrapped(plugin(mtu=1450))) == {}


def test_mac_after_lease(lab):
    leasing, tuning = macvlan(ipam={"type": "dhcp"}), {"type": "tuning", "mac": MAC}

    assert set(warnings(lab, wrapped(leasing, tuning))) == {"mac-after-lease"}
    assert warnings(lab, wrapped({**leasing, "mac": MAC})) == warnings(lab, wrapped(macvlan(), tuning)) == {}


@pytest.mark.parametrize(
    ("plugin", "kind"), [(macvlan, "resolvConf"), (macvlan, "static"), (bridge, "dns"), (ptp, "resolvConf")]
)
def test_dns_dropped(lab, plugin, kind):
    (HOME / "resolv.conf").write_text("nameserver 192.0.2.53\n")
    dns, ipam = {"nameservers": ["192.0.2.53"]}, plugin()["ipam"]
    static = {"type": "static", "addresses": [{"address": "192.168.50.9/24"}], "dns": dns}
    ipam = {"resolvConf": ipam | {"resolvConf": f"{HOME}/resolv.conf"}, "dns": ipam | {"dns": dns}, "static": static}[
        kind
    ]
    container = lab.attached(conflist := wrapped(plugin(ipam=ipam)))

    assert set(warnings(lab, conflist)) == (set() if container.result.get("dns") == dns else {"dns-dropped"})

    mended = wrapped(plugin(ipam=ipam), dns=dns)
    assert warnings(lab, mended) == {} and restarted(lab, container, conflist, mended).result["dns"] == dns


def test_bridge_conflict_with_the_bridge_on_this_host(lab, servers):
    old = lab.attached(wrapped(bridge(70, bridge="shared"), name="old"))
    assert warnings(lab, wrapped(bridge(70, bridge="shared"))) == {}
    conflist = wrapped(bridge(bridge="shared"))
    assert set(warnings(lab, conflist)) == {"bridge-conflict"} and lab.add(conflist, lab.container()).status

    assert warnings(lab, wrapped(bridge())) == {} and lab.attached(wrapped(bridge()))

    servers.listen(old.netns, 80)
    assert reaches(None, old.addresses()[0], 80)


def start_resolved(lab, settings):
    users = HOME / "passwd"
    users.write_text(Path("/etc/passwd").read_text() + "systemd-resolve:x:996:996::/:/usr/sbin/nologin\n")
    sh(f"mount --bind {users} /etc/passwd")
    Path("/run/systemd/resolved.conf.d").mkdir(parents=True, exist_ok=True)
    Path("/run/systemd/resolved.conf.d/lab.conf").write_text(
        f"[Resolve]\nLLMNR=no\nMulticastDNS=no\nFallbackDNS=\n{settings}\n"
    )
    lab.start([fetched("systemd-resolved-bookworm/lib/systemd/systemd-resolved")])
    wait_until(lambda: ":5300" in sh("ss -uln"))


def resolves(container):
    """systemd-resolved knows `localhost` by itself."""
    with open_socket(container.netns, "169.254.1.1", "udp") as client:
        client.settimeout(2)
        client.sendto(struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + b"\x09localhost\0\0\1\0\1", ("169.254.1.1", 53))
        try:
            return socket.inet_aton("127.0.0.1") in client.recv(512)
        except OSError:
            return False


def test_the_remedy_for_systemd_resolveds_stub_works(lab):
    conflist = wrapped(macvlan(), hostLink={"allow": [], "dns": "127.0.0.53:53"})
    ((setting, address),) = re.findall(r"(DNSStubListenerExtra=(\S+))", warnings(lab, conflist)["loopback-only"])
    start_resolved(lab, setting)
    container = lab.attached(conflist)
    assert (doctor(lab), resolves(container)) == ({"loopback-only"}, False)

    mended = wrapped(macvlan(), hostLink={"allow": [], "dns": address})
    lab.cli("apply", saved(mended)).ok()

    assert (warnings(lab, mended), doctor(lab), resolves(container)) == ({}, set(), True)


def test_try_stands_an_address_in_for_dhcps(lab):
    second = macvlan(ipam={"type": "dhcp"}, ifname="net1")

    printed = lab.cli("try", saved(wrapped(macvlan(ipam={"type": "dhcp"}), PORTMAP, second, hostLink={}))).ok()

    assert printed.count("stands in for what dhcp would give") == 2 and "nothing is left" in printed
