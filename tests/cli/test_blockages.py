"""Other firewalls on the host. What `doctor` says of each is held against real packets, and so is its remedy."""

import re
import shlex

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, ipam, macvlan, ports, ptp, stock, wrapped
from tests.lab.firewalls import Firewalld, Ufw
from tests.lab.host import sh, sysctl, wait_until
from tests.lab.traffic import ask

HOST, NEIGHBOUR = "192.168.50.1", "192.168.50.254"
PORTS, TRAFFIC = "ports-blocked", "traffic-blocked"
PLUGINS = (bridge(default=True), FIREWALL, PORTMAP)


def nft(rules, policy="drop", hook="forward", table="inet mine", chain="guard", before=""):
    """A script for nft that makes a base chain with these rules."""
    declaration = f"type filter hook {hook} priority 0; policy {policy}"
    return f"table {table} {{\n{before}\nchain {chain} {{\n{declaration}\n{rules}\n}}\n}}\n"


def iptables(*rules, policy="ACCEPT", table="filter"):
    """Input for iptables-restore that sets the policy of FORWARD, and runs these commands."""
    return "\n".join([f"*{table}", f":FORWARD {policy} [0:0]", *rules, "COMMIT\n"])


def load(script, program="iptables"):
    sh("nft -f -" if script.startswith("table") else f"{program}-restore --noflush", stdin=script)


def blockages(lab):
    findings = lab.cli("doctor", "--json").json["findings"]
    assert [finding for finding in findings if finding["id"] == "check-failed"] == []
    return [finding for finding in findings if finding["id"] in (PORTS, TRAFFIC)]


def follow(remedy):
    for command in re.match(r"Run (.*), and (add|again)", remedy)[1].split(" && "):
        sh(*shlex.split(command))


class Web:
    """A container that serves the host port 8080, and a server on the LAN for it to dial."""

    def __init__(self, lab, servers, conflist):
        self.lab = lab
        self.container = lab.attached(conflist, runtime=ports(8080))
        servers.listen(self.container.netns, 80)
        servers.listen(lab.lan.netns, 443)

    def failing(self):
        """The ids of the findings that real packets call for."""
        probes = [
            (PORTS, self.lab.lan.netns, HOST, 8080),
            (TRAFFIC, self.container.netns, NEIGHBOUR, 443),
            (TRAFFIC, None, self.container.addresses()[0], 80),
        ]
        return {finding_id for finding_id, *way in probes if not ask(*way, timeout=0.5)}

    def assert_reported_and_cured(self, expected):
        """`doctor` and real packets agree on what is blocked, and after the remedies on that nothing is."""
        findings = blockages(self.lab)
        assert (self.failing(), {finding["id"] for finding in findings}) == (expected, expected)
        for _ in range(3):
            if findings:
                follow(findings[0]["remedy"])
                findings = blockages(self.lab)
        assert (self.failing(), findings) == (set(), [])


ESTABLISHED = "ct state vmap { established: accept, related: accept, invalid: drop }\n"
WAY_OUT = f"{ESTABLISHED}iif br88 accept\n"
FIREWALLS = {
    "a policy of nftables": (nft(""), {PORTS, TRAFFIC}),
    "in iptables' own table": (nft(ESTABLISHED, table="ip filter", chain="forward"), {PORTS, TRAFFIC}),
    "a last rule, behind a jump": (
        nft(f"{ESTABLISHED}jump last", "accept", before="chain last { counter reject; }"),
        {PORTS, TRAFFIC},
    ),
    "only the way out is open": (nft(f'{ESTABLISHED}iifname "br*" oifname "lan0" accept'), {PORTS}),
    "only host ports are open": (nft("ct status dnat accept"), {TRAFFIC}),
    "no replies": (nft("ct state new accept"), {PORTS, TRAFFIC}),
    "other ports are open": (
        nft(f"{ESTABLISHED}iif lan0 tcp dport {{ 22, 8000-8999 }} accept\niif br88 accept"),
        {PORTS},
    ),
    "both are open, by a set": (
        nft(
            "ip saddr @nets accept\nip daddr @nets accept",
            before="set nets { type ipv4_addr; flags interval; elements = { 10.88.0.0/16 }; }",
        ),
        set(),
    ),
    "a chain without a name": (nft(f"{WAY_OUT}iif lan0 jump {{ th dport 80 accept; }}"), set()),
    "a map with a catch-all": (nft('iifname vmap { "lan0": continue, "br88": accept, *: drop }', "accept"), set()),
    "a status that is never alone": (nft("ct status { snat, dnat } drop", "accept"), set()),
    "a set that packets fill": (
        nft(f"{WAY_OUT}iif lan0 add @met {{ ip saddr }}\nip saddr @met accept", before="set met { type ipv4_addr; }"),
        set(),
    ),
    "a ban": (nft("ip saddr 192.168.50.7 drop\nmeta mark 5 drop", "accept"), set()),
    "IPv6 alone": (nft("", table="ip6 mine"), set()),
    "a dormant table": (nft("", before="flags dormant"), set()),
    "the host's own output": (nft("oif lan0 accept", hook="output"), {TRAFFIC}),
    "a blanket rule of iptables": (iptables("-I FORWARD -j REJECT"), {PORTS, TRAFFIC}),
    "in the admin chain": (iptables("-A CNI-ADMIN -i lan0 -p tcp --syn -j DROP"), {PORTS}),
    "a subnet in the plugin's chain": (iptables("-A CNI-FORWARD -d 10.88.0.0/16 -j ACCEPT", policy="DROP"), set()),
    "in mangle": (iptables(policy="DROP", table="mangle"), {PORTS, TRAFFIC}),
    "an exemption": (iptables(*(f"-A CNI-ADMIN {rule}" for rule in ("-i lan0 -j RETURN", "-o br88 -j DROP"))), set()),
}


@pytest.mark.parametrize("name", FIREWALLS)
def test_doctor_reports_what_a_firewall_stops_and_its_remedy_works(lab, servers, name):
    script, expected = FIREWALLS[name]
    web = Web(lab, servers, wrapped(*PLUGINS))

    load(script)

    web.assert_reported_and_cured(expected)


def test_the_policy_of_the_other_back_end_is_not_cured_by_open_ports(lab, servers):
    web = Web(lab, servers, wrapped(*PLUGINS, openPorts=True))

    load(iptables(policy="DROP"), "iptables-legacy")

    web.assert_reported_and_cured({PORTS, TRAFFIC})


@pytest.mark.parametrize("mode", ["chained", "adopted"])
def test_the_remedy_for_a_policy_needs_no_delegates_where_there_are_none(lab, servers, mode):
    plugins = ptp(ipam=ipam(89, dual=False, default=True)), PORTMAP
    conflist = chained(*plugins, capabilities={"portMappings": True}) if mode == "chained" else stock(*plugins)
    web = Web(lab, servers, conflist)
    if mode == "adopted":
        lab.cache(conflist, web.container, ports(8080))
        lab.cli("adopt", "net").ok()

    load(iptables(policy="DROP"))

    web.assert_reported_and_cured({PORTS, TRAFFIC})


def test_the_firewall_plugin_is_the_remedy_for_a_wrapped_containers_way_out(lab, servers):
    old = wrapped(bridge(default=True), PORTMAP, openPorts=True)
    web = Web(lab, servers, old)
    load(iptables(policy="DROP"))

    (finding,) = blockages(lab)

    assert web.failing() == {finding["id"]} and "add the firewall plugin" in finding["remedy"]
    assert (finding["network"], finding["containerID"], finding["ifname"]) == ("net", web.container.id, "eth0")


def test_a_rule_that_singles_out_a_networks_way_out_is_only_noted(lab, servers):
    web = Web(lab, servers, wrapped(*PLUGINS))

    load(nft("iifname br88 ct state new drop", "accept"))

    assert (web.failing(), [finding["severity"] for finding in blockages(lab)]) == ({TRAFFIC}, ["note"])


def test_nftables_stops_the_host_ports_of_a_link_too(lab, servers):
    sysctl("net.ipv4.ip_forward", 1)
    web = Web(lab, servers, wrapped(macvlan(), PORTMAP, hostLink={"allow": []}))

    load(nft(""))

    web.assert_reported_and_cured({PORTS})


def test_ufw_stops_host_ports(lab, servers):
    Ufw(lab)
    web = Web(lab, servers, chained(*PLUGINS, capabilities={"portMappings": True}))

    web.assert_reported_and_cured({PORTS})


def test_firewalld_stops_the_way_out(lab, servers):
    Firewalld(lab)
    web = Web(lab, servers, wrapped(bridge(default=True), PORTMAP))

    web.assert_reported_and_cured({TRAFFIC})


@pytest.mark.parametrize(
    "routing",
    [
        ["route add default via 10.9.0.2 dev tunnel onlink table 51820", "rule add from 10.88.0.0/16 table 51820"],
        [f"route add {half}/1 via 10.9.0.2 dev tunnel onlink" for half in ("0.0.0.0", "128.0.0.0")],
    ],
    ids=["a table of its own", "two halves"],
)
def test_a_way_out_that_is_open_only_through_a_vpn_is_not_blocked(lab, servers, routing):
    far = lab.uplink("tunnel", ["10.9.0.1/32"], ["10.9.0.2/24", "203.0.113.9/32"])
    servers.listen(far.netns, 443)
    container = lab.attached(wrapped(bridge(default=True)))
    for command in (f"route add default via {NEIGHBOUR}", "route add 10.9.0.2 dev tunnel", *routing):
        sh(f"ip {command}")
    sh("ip rule add to 10.88.0.0/16 table main")

    load(nft(f"{ESTABLISHED}iifname br88 oifname tunnel accept"))

    wait_until(lambda: ask(container.netns, "203.0.113.9", 443))
    assert blockages(lab) == []


TAILSCALE = iptables(
    ":ts-forward - [0:0]",
    "-I FORWARD -j ts-forward",
    "-A ts-forward -i tailscale0 -j MARK --set-xmark 0x40000/0xff0000",
    "-A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT",
    "-A ts-forward -o tailscale0 -j ACCEPT",
    policy="DROP",
)


@pytest.mark.parametrize(
    ("script", "table", "severities"),
    [
        (TAILSCALE, "52", ["note"]),
        (TAILSCALE, "main", []),
        (nft(f"{WAY_OUT}iifname tailscale0 accept"), "52", ["note"]),
        (nft(WAY_OUT), "52", ["warning"]),
    ],
    ids=["Tailscale's rules", "with routes in the main table", "the operator's rule", "no rule"],
)
def test_a_host_port_that_is_open_only_to_a_vpn_fails_no_repair(lab, servers, script, table, severities):
    peer = lab.uplink("tailscale0", ["100.64.0.1/32"], ["100.64.0.2/10"])
    sh(f"ip route add 100.64.0.2 dev tailscale0 table {table}"), sh("ip rule add table 52")
    web = Web(lab, servers, wrapped(*PLUGINS))

    load(script)

    is_open = bool(ask(peer.netns, "100.64.0.1", 8080, timeout=1))
    assert (web.failing(), is_open) == ({PORTS}, "warning" not in severities)
    assert [finding["severity"] for finding in blockages(lab)] == severities
    assert lab.cli("repair").status == (0 if is_open else 1)


def test_a_port_that_is_mapped_for_tcp_and_udp_and_open_for_one_fails_no_repair(lab, servers):
    web = Web(lab, servers, wrapped(*PLUGINS))

    load(nft(f"{WAY_OUT}tcp dport 80 accept"))

    (finding,) = blockages(lab)
    assert (web.failing(), finding["severity"], lab.cli("repair").status) == (set(), "note", 0)
    assert finding["message"].startswith("except for TCP from lan0, the policy")


@pytest.mark.parametrize(
    ("script", "severity"),
    [(nft("tcp dport 80 drop", "accept"), "warning"), (nft(f"{WAY_OUT}udp dport 80 accept"), "note")],
    ids=["left over", "opened"],
)
def test_udp_excuses_a_port_that_is_shut_to_tcp_only_if_it_was_opened(lab, servers, script, severity):
    web = Web(lab, servers, wrapped(*PLUGINS))

    load(script)

    of_ports = [finding["severity"] for finding in blockages(lab) if finding["id"] == "ports-blocked"]
    assert (PORTS in web.failing(), of_ports) == (True, [severity])


def test_a_route_by_another_machine_on_the_bridge_does_not_lead_through_the_host(lab, servers):
    router = lab.attached(wrapped(bridge()))
    router.sh("ip addr add 203.0.113.9 dev lo")
    servers.listen(router.netns, 443)
    routes = [{"dst": "0.0.0.0/0", "gw": router.addresses()[0]}]
    container = lab.attached(wrapped(bridge(ipam=ipam(88, dual=False) | {"routes": routes})))

    load(nft("iif br88 oif br88 accept"))

    assert ask(container.netns, "203.0.113.9", 443) and blockages(lab) == []
