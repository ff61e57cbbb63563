"""`repair` against what the real plugins write, and against whom it must leave alone."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, ptp, stock, wrapped
from tests.lab.host import HOME, sh, stand_in, wait_until
from tests.lab.product import STOCK_PLUGINS, released_source, run_installer
from tests.lab.reloads import flush, troubles
from tests.lab.tools import fetched
from tests.lab.traffic import ask, open_socket, reaches

HOST, ROUTER = "192.168.50.1", "192.168.50.254"
NOMAD = (bridge(dual=True, default=True, macspoofchk=True), FIREWALL, PORTMAP)
NATIVE_PORTMAP = {**PORTMAP, "backend": "nftables"}
NATIVE = (bridge(dual=True, default=True, ipMasqBackend="nftables"), NATIVE_PORTMAP)
LEASES = Path("/var/lib/cni/networks/net")
RELEASES = {
    "0.9": "containernetworking-plugins-bullseye/usr/lib/cni",
    "1.3": "cni-plugins-1.3.0/lib/cni",
    "1.9": "containernetworking-plugins-testing/usr/lib/cni",
}


def use_release(lab, release):
    lab.plugins = fetched(RELEASES[release]) if release in RELEASES else STOCK_PLUGINS


def mappings(*entries):
    keys = ("HostPort", "ContainerPort", "Protocol", "HostIP")
    return {"portMappings": [dict(zip(keys, entry, strict=False)) for entry in entries]}


def repair(lab, *args):
    return lab.cli("repair", "--json", *args)


def writes(started):
    return [argv[0] for argv in started if argv[0].endswith("-restore") or argv[:3] == ["nft", "-j", "-f"]]


def order_that_matters():
    """Each container's own chains, and the order of the jumps that refuse and grant."""
    lines = sh("iptables-save").splitlines() + sh("ip6tables-save").splitlines()
    own = [line for line in lines if re.match(r"-A (CNI-(DN-)?[0-9a-f]{21}|FORWARD .*CNI-(ISOL|FORW))", line)]
    ends = {line.split()[1]: line for line in lines if line.startswith("-A CNI-ISOLATION")}
    return sorted(own, key=lambda line: line.split()[1]), ends


def with_every_option(lab, release):
    """Older releases ignore the newer keys, and so must we."""
    bound = [(9000, 80, "tcp", HOST), (9001, 81, "udp", "fd00:50::1"), (9002, 82, "sctp", "0.0.0.0"), (9003, 83, "TCP")]
    conditions = {"conditionsV4": ["!", "-d", "192.0.2.9/24"], "conditionsV6": ["-m", "comment", "--comment", 'a "b"']}
    nft_conditions = {"conditionsV4": ["ip", "daddr", "!=", "192.0.2.0/24"]} if release == "1.9" else {}
    policy = "isolated" if release == "1.9" else "same-bridge"
    guarded = {**FIREWALL, "ingressPolicy": policy, "iptablesAdminChainName": "MY-ADMIN"}
    networks = [
        ("net", NOMAD, ports(8080)),
        ("many", (ptp(70), PORTMAP), mappings(*((7000 + n, 80, "tcp") for n in range(17)))),
        ("bound", (bridge(71, dual=True), guarded, {**PORTMAP, **conditions}), mappings(*bound)),
        ("all", (bridge(72), {**FIREWALL, "ingressPolicy": "same-bridge"}, {**PORTMAP, "masqAll": True}), ports(8072)),
        ("bit", (bridge(73, ipMasq=False), {**PORTMAP, "markMasqBit": 5}), ports(8073)),
        ("n" * 200, (bridge(74), {**PORTMAP, "snat": False}), ports(8074)),
        ("lan", (macvlan(ipMasq=True),), None),
        (
            "native",
            (bridge(75, True, ipMasqBackend="nftables"), NATIVE_PORTMAP),
            mappings(*bound[:3], (8075, 80, "tcp")),
        ),
        (
            "m" * 99,
            (ptp(76, ipMasqBackend="nftables"), {**NATIVE_PORTMAP, "masqAll": True, **nft_conditions}),
            ports(76),
        ),
    ]
    for name, plugins, runtime in networks:
        lab.attached(wrapped(*plugins, name=name, version="0.4.0"), runtime=runtime)


@pytest.mark.parametrize(
    ("release", "tables"), [("0.9", "legacy"), ("1.1", "nft"), ("1.3", "legacy"), ("1.9", "nft"), ("1.9", "legacy")]
)
def test_what_is_restored_is_what_that_release_of_the_plugins_wrote(lab, release, tables):
    use_release(lab, release)
    lab.use_backend(tables)
    with_every_option(lab, release)
    before = lab.state(), order_that_matters()
    assert repair(lab, "--check").ok() == {"findings": [], "changed": []}
    flush()
    shutil.rmtree("/var/lib/cni/networks")
    flushed = lab.state()

    checked = repair(lab, "--check")
    assert (checked.status, repair(lab, "--dry-run").status, lab.state()) == (1, 0, flushed)
    reply, started = lab.traced(lambda prefix: lab.cli("repair", "--json", prefix=prefix))

    assert reply.ok()["changed"] == [line.replace("would restore", "restored") for line in checked.json["changed"]]
    assert (lab.state(), order_that_matters()) == before
    assert writes(started) == ["nft"] * (release != "0.9") + [f"{ip}tables-{tables}-restore" for ip in ("ip", "ip6")]
    assert repair(lab).ok()["changed"] == []


def test_any_one_rule_comes_back_alone_and_in_its_place(lab):
    lab.attached(
        wrapped(bridge(), {**FIREWALL, "ingressPolicy": "same-bridge"}, PORTMAP), runtime=mappings((80, 80, "tcp"))
    )
    before, table = (lab.state(), order_that_matters()), ""
    saved = sh("iptables-save")
    assert saved.count("\n-A ") > 12

    for line in saved.splitlines():
        table = line if line.startswith("*") else table
        if line.startswith("-A"):
            sh("iptables-restore --noflush", stdin=f"{table}\n-D{line[2:]}\nCOMMIT\n")
            assert repair(lab).ok()["changed"], line
            assert order_that_matters() == before[1], line

    assert lab.state() == before[0]


def test_any_one_native_chain_comes_back_and_the_plugins_own_check_and_del_find_it(lab):
    use_release(lab, "1.9")
    conflist = wrapped({**NATIVE[0], "macspoofchk": True}, NATIVE_PORTMAP)
    container = lab.attached(conflist, runtime=ports(8080))
    before = lab.state()
    rules = [item["rule"] for item in json.loads(sh("nft -j list ruleset"))["nftables"] if "rule" in item]
    assert {rule["family"] for rule in rules} >= {"bridge", "inet", "ip"}

    for chain in dict.fromkeys((rule["family"], rule["table"], rule["chain"]) for rule in rules):
        sh("nft", "flush", "chain", *chain)
        assert repair(lab).ok()["changed"], chain

    assert lab.state() == before
    lab.check(conflist, container).ok()
    lab.delete(stock(*conflist["plugins"][0]["delegates"]), container)  # It may complain of iptables.
    assert [rule for rule in lab.rules() if container.id in rule] == []


def test_ports_and_outbound_traffic_work_again_after_a_flush(lab, backend, servers):
    bridged = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    linked = lab.attached(wrapped(macvlan(), PORTMAP, name="lan", hostLink={}), runtime=ports(8081))
    for netns in (bridged.netns, linked.netns, lab.lan.netns):
        servers.listen(netns, 80)
    flush()
    sh("iptables -P FORWARD DROP")
    assert not ask(lab.lan.netns, HOST, 8080, timeout=0.2)

    reply = lab.cli("repair", "--json")

    assert "restored: net/" in reply.stdout and troubles(reply) == {"ports-blocked"}  # The bridge has no `openPorts`.
    assert reaches(lab.lan.netns, HOST, 8081) and reaches(None, HOST, 8080) and reaches(None, "127.0.0.1", 8080)
    assert (reaches(bridged.netns, ROUTER, 80), reaches(bridged.netns, "fd00:50::254", 80)) == (HOST, "fd00:50::1")


def test_udp_flows_that_began_while_the_rules_were_gone_are_translated_too(lab, servers):
    container = lab.attached(wrapped(bridge(default=True), PORTMAP), runtime=ports(8080))
    for netns in (container.netns, lab.lan.netns):
        servers.listen(netns, 80)
    flush()
    sh("iptables -t nat -A POSTROUTING -s 192.0.2.0/24 -j MASQUERADE")  # Flows are tracked, as with any firewall.
    with open_socket(lab.lan.netns, HOST, "udp") as inbound, open_socket(container.netns, ROUTER, "udp") as outbound:
        flows = {inbound: (HOST, 8080), outbound: (ROUTER, 80)}
        for client, server in flows.items():
            client.settimeout(10)
            client.sendto(b"lost", server)

        repair(lab).ok()

        for client, server in flows.items():
            client.sendto(b"again", server)
        assert [client.recv(100).decode() for client in flows] == [ROUTER, HOST]


def test_nothing_comes_back_for_the_dead_the_detached_or_the_unwrapped(lab):
    conflist = wrapped(*NOMAD, name="net")
    dead, detached = (lab.attached(conflist, runtime=ports(port)) for port in (8080, 8081))
    lab.attached(stock(*NOMAD), runtime=ports(8082))
    dead.destroy()
    detached.sh("ip link del eth0")
    detached.sh("ip link add eth0 type veth peer name other")
    flush()

    reply = repair(lab)

    assert (reply.status, troubles(reply), reply.json["changed"], lab.rules()) == (1, {"restart-needed"}, [], [])


def test_of_two_interfaces_the_one_that_is_gone_gets_nothing_back_and_is_reported(lab):
    lab.attached(wrapped(bridge(), bridge(70, ifname="aux0"))).sh("ip link del aux0")
    flush()

    reply = repair(lab)

    assert (troubles(reply), "aux0 is gone" in reply.stdout) == ({"restart-needed"}, True)
    assert set(re.findall(r"-s (\S+)/32", " ".join(lab.rules()))) == {"10.88.0.2"}


@pytest.mark.parametrize(
    ("conflist", "program"),
    [
        (wrapped(*NOMAD), "iptables-nft-save"),
        (wrapped(macvlan(), hostLink={}), "iptables-nft"),
    ],
    ids=["plugins", "link"],
)
def test_a_del_that_ends_while_repair_is_looking_is_not_undone(lab, conflist, program):
    container = lab.attached(conflist, runtime=ports(8080))
    flush()
    for words in ("-t nat -N THEIRS", "-t mangle -N THEIRS", "-P INPUT DROP"):  # So that there is something to list.
        sh(f"iptables {words}")
    slow, looking = HOME / "path" / program, HOME / "looking"
    pause = f"touch {looking}; for _ in $(seq 600); do [ -e {looking} ] || break; sleep 0.1; done"
    stand_in(program, f'rm {slow}; {pause}\nexec /usr/sbin/{program} "$@"')
    repairing = lab.start([lab.executable, "repair", "--json", "--timeout", "90"])
    wait_until(looking.exists)

    lab.delete(conflist, container).ok()
    after = lab.state()
    slow.symlink_to("/usr/sbin/xtables-nft-multi")
    looking.unlink()

    assert (lab.finish(repairing).ok()["changed"], lab.state()) == ([], after)


@pytest.mark.parametrize("plugins", [NOMAD, NATIVE], ids=["iptables", "native"])
def test_a_port_or_an_address_that_has_passed_to_another_stays_theirs(lab, plugins):
    use_release(lab, "1.9")
    first = lab.attached(wrapped(*plugins), runtime=mappings((8080, 80, "tcp"), (8081, 80, "tcp")))
    second = lab.attached(wrapped(*plugins), runtime=ports(8082))
    flush()
    (LEASES / "10.88.0.3").unlink()
    (LEASES / "10.88.0.2").write_text("")  # As after a power loss.
    usurper = lab.attached(
        stock(*plugins), runtime=mappings((8080, 80, "tcp")), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.3"
    )
    theirs = [rule for rule in lab.rules() if "10.88.0.3" in rule]

    reply = repair(lab)

    assert (reply.status, troubles(reply)) == (1, {"port-taken", "address-taken"})
    assert [rule for rule in lab.rules() if "10.88.0.3" in rule] == theirs
    mapped = " ".join(rule for rule in lab.rules() if "10.88.0.2" in rule and "dport" in rule)
    assert (re.search(r"\b8080\b", mapped), "8081" in mapped) == (None, True)
    assert [(LEASES / f"10.88.0.{n}").read_bytes().decode() for n in (2, 3)] == [
        f"{c.id}\r\neth0" for c in (first, usurper)
    ]
    assert f"restored: net/{second.id}/eth0: the masquerade rule for fd00:88::3" in reply.json["changed"]


def test_forwarding_never_returns_ahead_of_an_unwrapped_networks_ingress_policy(lab):
    lab.attached(wrapped(bridge(), FIREWALL))
    lab.attached(stock(bridge(70), {**FIREWALL, "ingressPolicy": "same-bridge"}, name="other"))
    before = sh("iptables -S FORWARD")
    sh("iptables -F FORWARD")

    repair(lab).ok()

    assert sh("iptables -S FORWARD") == before


def test_nothing_is_granted_while_what_refuses_cant_be_restored(lab):
    guarded, plain = lab.attached(wrapped(*NOMAD), runtime=ports(8080)), lab.attached(wrapped(bridge(), FIREWALL))
    flush()
    sh("nft add table bridge nat ; add chain bridge nat PREROUTING")
    stand_in("nft", '[ "$2" = -f ] && exit 1\nexec /usr/sbin/nft "$@"')

    reply = repair(lab)

    assert troubles(reply) == {"repair-failed"} and "macspoofchk rules for eth0 must come first" in reply.stdout
    rules = " ".join(lab.rules())
    assert (guarded.id in rules, "10.88.0.2" in rules, plain.id in rules) == (False, False, True)


def test_one_attachments_refused_rules_hold_up_no_others(lab, backend):
    sh("iptables -t nat -N THEIR-MARK")
    external = {**PORTMAP, "externalSetMarkChain": "THEIR-MARK"}
    lab.attached(wrapped(bridge(), external), "external", runtime=ports(8080))
    lab.attached(wrapped(bridge(), {**PORTMAP, "conditionsV4": ["-i", "lan0"]}), "refused", runtime=ports(8081))
    lab.attached(wrapped(bridge(), PORTMAP), "sound", runtime=ports(8082))
    before, record = lab.state(), next(path for path in lab.records() if "refused" in str(path))
    text = record.read_text()
    record.write_text(text.replace('"-i","lan0"', '"-m","uninstalled"'))
    flush()

    reply = repair(lab)

    assert (troubles(reply), "THEIR-MARK doesn't exist" in reply.stdout) == ({"repair-failed"}, True)
    assert set(re.findall(r"--dports (\d+)", " ".join(lab.rules()))) == {"8082"}
    sh("iptables -t nat -N THEIR-MARK")
    record.write_text(text)
    repair(lab).ok()
    assert lab.state() == before


def test_rules_that_stand_in_the_other_back_end_or_beside_a_native_rule_are_not_missing(lab):
    lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    lab.attached(chained(bridge(70), PORTMAP, name="last", capabilities={"portMappings": True}), runtime=ports(8081))
    before = lab.state()
    lab.use_backend("legacy")
    assert repair(lab).ok()["changed"] == []
    lab.use_backend("nft")
    sh("nft add chain ip nat theirs ; add rule ip nat theirs ct state new meta l4proto { tcp, udp } accept")
    assert repair(lab).ok()["changed"] == []

    sh("iptables -t nat -D CNI-HOSTPORT-DNAT 1")
    repair(lab).ok()

    sh("nft flush chain ip nat theirs ; delete chain ip nat theirs")
    assert lab.state() == before


def test_in_chained_mode_the_runtimes_cache_proves_what_the_plugins_wrote(lab):
    conflist = chained(*NOMAD)
    container = lab.attached(conflist, runtime=ports(8080))
    cache = lab.cache(conflist, container, ports(8080))
    before, text = lab.state(), cache.read_text()
    flush()

    for unproven, mode in ((text.replace("88", "77"), 0o600), (text, 0o666), ("{", 0o600)):
        cache.write_text(unproven)
        cache.chmod(mode)
        assert ([one["id"] for one in repair(lab).ok()["findings"]], lab.rules()) == (["not-checked"], [])
    cache.write_text(text)

    assert (repair(lab).ok()["findings"], lab.state()) == ([], before)


def test_a_plugin_after_us_is_named_as_unchecked(lab):
    conflist = stock(*wrapped(bridge(ipMasq=False))["plugins"], PORTMAP)
    lab.cache(conflist, lab.attached(conflist, runtime=ports(8080)), ports(8080))
    flush()

    assert "what the plugin portmap wrote isn't recorded" in lab.cli("repair").ok()
    assert lab.rules() == []


def test_in_chained_mode_without_the_cache_what_remains_is_the_proof_and_the_rest_is_reported(lab):
    plugins = (bridge(), PORTMAP)
    lab.attached(chained(*plugins, capabilities={"portMappings": True}), "told", runtime=ports(8080))
    lab.attached(chained(*plugins), "untold", runtime=ports(8081))
    masquerades = [rule for rule in lab.rules() if re.search(r"CNI-[0-9a-f]{24}", rule)]
    repair(lab, "--check").ok()
    sh("iptables -t nat -F")

    reply = repair(lab)

    assert [rule for rule in lab.rules() if re.search(r"CNI-[0-9a-f]{24}", rule)] == masquerades
    assert (reply.status, troubles(reply)) == (1, {"restart-needed"})
    assert "told/eth0: can't restore the mapping of host port 8080/udp" in reply.stdout
    assert "untold/eth0: can't restore the port mappings" in reply.stdout


def test_the_first_releases_records_are_enough(lab, tmp_path):
    installed = run_installer(
        "--bin-dir", tmp_path / "bin", "--lib-dir", tmp_path / "lib", source=released_source(tmp_path / "source")
    )
    assert installed.returncode == 0, installed.stderr
    current, lab.executable = lab.executable, tmp_path / "bin/cni-order"
    lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    lab.attached(wrapped(macvlan(), PORTMAP, name="lan", hostLink={"allow": ["8500/tcp"]}), runtime=ports(8081))
    lab.executable, before = current, lab.state()
    flush()

    repair(lab).ok()

    of_the_link = re.compile("cni-order |CNI-ORDER|cnio-")  # It has been made anew.
    assert {item for item in before if not of_the_link.search(item)} <= set(lab.state())
    assert "tcp dport @" in sh("nft list table inet cni_order") and repair(lab).ok()["changed"] == []


def test_the_host_end_is_rewired_when_it_loses_its_address_or_route(lab, servers):
    container = lab.attached(wrapped(macvlan(), hostLink={}))
    servers.listen(container.netns, 80)
    (host_end,) = re.findall(r"cnio-\w+", sh("ip -br link"))

    for command in (f"ip addr flush dev {host_end}", f"ip route flush table all dev {host_end} scope link"):
        sh(command)
        assert troubles(lab.cli("doctor", "--json")) == {"repair-needed"}
        repair(lab).ok()
        assert reaches(None, "192.168.50.100", 80)

    lab.cli("doctor").ok()
