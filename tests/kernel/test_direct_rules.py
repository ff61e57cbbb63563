"""Direct rules: when ADD writes them, and that they leave what the plugins would have."""

import json
import os
import random
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from cni_order.host import conntrack, netlink
from cni_order.host.netns import Netns
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, native, ports, ptp, stock, wrapped
from tests.lab.firewalls import Firewalld
from tests.lab.host import DATA_DIR, HOME, Lab, sh, stand_in, wait_until
from tests.lab.namespaces import inside, throwaway_host
from tests.lab.processes import KILLED, killing_at
from tests.lab.product import STOCK_PLUGINS
from tests.lab.tools import fetched, newest_plugins

PLUGINS = (bridge(), FIREWALL, PORTMAP)
NOMAD = wrapped(*PLUGINS)
VERDICTS = Path("/run/cni-order/verdicts")
RELEASES = {
    "0.9": lambda: fetched("containernetworking-plugins-bullseye/usr/lib/cni"),
    "1.1": lambda: STOCK_PLUGINS,
    "1.3": lambda: fetched("cni-plugins-1.3.0/lib/cni"),
    "newest": newest_plugins,
}
CASES_WITH_CHECK_AND_DEL = 2
# In 1.8.9, -C ignores a rule's ports, so portmap leaves mappings out. This one tries -D on a copy of the rules.
TRUTHFUL_IP6TABLES = """
[[ " $* " == *" -C "* ]] || exec ip6tables-legacy "$@"
ip6tables-legacy-save | unshare --net sh -c 'ip6tables-legacy-restore && ip6tables-legacy "$@"' - "${@/#-C/-D}"
"""


def writers(lab, container):
    """Of each delegate that has rules: whether cni-order wrote them, and why."""
    delegates = lab.cli("show", container.id, "--json").ok()["delegates"]
    return {one["type"]: (one["direct"], one["reason"]) for one in delegates if "direct" in one}


def replaced(lab, container):
    """The plugins whose rules cni-order wrote itself for this container."""
    return {plugin for plugin, (direct, _) in writers(lab, container).items() if direct}


def second_container(lab, conflist, runtime=None):
    """Attach two containers and return the second, which is the first that can get direct rules."""
    lab.attached(conflist, runtime=ports(8080))
    return lab.attached(conflist, runtime=runtime or ports(8081))


def rules_in_order():
    """Every iptables rule in its place, and where the host's loopback is open."""
    saved = (sh(f"{tool}-save -t {table}") for tool in ("iptables", "ip6tables") for table in ("nat", "filter"))
    lines = [line.partition(" [")[0] for text in saved for line in text.splitlines() if line.startswith(("-A", ":"))]
    settings = Path("/proc/sys/net/ipv4/conf").glob("*/route_localnet")
    opened = sorted(path.parent.name.rstrip("0123456789abcdef") for path in settings if path.read_text() == "1\n")
    return [line for line in lines if line[0] == "-" or line.endswith(" -")] + opened


def edited_copy(lab, plugin, old=b"", new=b""):
    """The lab's plugin folder becomes one in which that plugin is a copy, with some text replaced."""
    folder, original = HOME / "copies", Path(STOCK_PLUGINS, plugin).read_bytes()
    assert old in original and len(old) == len(new)
    folder.mkdir(exist_ok=True)
    (folder / "new").write_bytes(original.replace(old, new))
    (folder / "new").chmod(0o755)
    lab.plugins = f"{folder}:{STOCK_PLUGINS}"
    return (folder / "new").rename(folder / plugin)


def draw(rng, release):
    """A network's name, its plugins, and lists of port mappings that name the host's addresses alike."""

    def some(**choices):
        return {key: value for key, values in choices.items() if (value := rng.choice([None, *values])) is not None}

    ranges = rng.choice(
        [
            ["10.88.0.0/16"],
            ["fd00:88::/64"],
            ["fd00:88::/80", "10.88.9.0/28"],
            ["10.88.9.0/24", "fd00:88::/112", "fd00:89::/64"],
        ]
    )
    ipam = {"type": "host-local", "ranges": [[{"subnet": subnet}] for subnet in ranges]}
    maker = rng.choice([bridge, bridge, ptp])(ipam=ipam, ipMasq=rng.random() < 0.8)
    policies = ["open", "same-bridge", *["isolated"] * (release == "newest")]
    firewall = {"type": "firewall"} | some(backend=["iptables"], iptablesAdminChainName=["NOMAD-ADMIN"])
    firewall |= some(ingressPolicy=policies) if maker["type"] == "bridge" else {}
    portmap = PORTMAP | some(
        snat=[True, False],
        masqAll=[True, False],
        conditionsV4=[["!", "-d", "192.0.2.0/24"], ["-m", "comment", "--comment", "a \"b\" 'c' \\ ; $(d)"]],
        conditionsV6=[["-s", "fd00:50::/64", "!", "-i", "lan+"]],
    )
    portmap |= rng.choice([{}, {}, {"markMasqBit": rng.randrange(32)}, {"externalSetMarkChain": "KUBE-MARK-MASQ"}])
    hosts = rng.sample(["", "0.0.0.0", "::", "192.168.50.1", "fd00:50::1", "127.0.0.1"], rng.randint(1, 3))

    def mappings(count):
        spell = rng.choice([str, lambda key: key[0].upper() + key[1:]])
        protocols = rng.choice([["tcp"], ["udp"], ["udp", "tcp", "sctp"], ["tcp", "TCP", "udp"]])
        entries = (
            {"hostPort": rng.choice([1, 53, 80, 65535]) if count > 15 else rng.randint(1, 65535), "hostIP": host}
            | {"containerPort": rng.randint(80, 81), "protocol": rng.choice(protocols)}
            for host in (hosts * count)[: max(count, len(hosts))]
        )
        return {"portMappings": [{spell(key): value for key, value in entry.items()} for entry in entries]}

    name = rng.choice(["net", "a.b_c-D", "n" * 170, "n" * 245])
    return (
        name,
        [maker, *rng.sample([firewall, portmap], 2)],
        [mappings(count) for count in (1, 4, rng.choice([2, 17]))],
    )


def recorded_as_direct(container):
    """The plugins whose rules cni-order wrote, by the record. Asking `show` costs as much as an ADD."""
    (path,) = (DATA_DIR / "attachments" / container.id).glob("*.json")
    (chain,) = json.loads(path.read_text())["chains"]
    return {delegate["config"]["type"] for delegate in chain["delegates"] if delegate.get("direct")}


def story(executable, folder, backend, conflist, runtimes, case):
    """On a new host, make an ADD, a second, and after a flush a third.

    Returns all that was seen on the way, and for each ADD the plugins whose rules cni-order wrote. In the first cases
    the bare plugins then CHECK and DEL the last container. Equal rules get equal answers, so later ones save the time.
    """
    name, plugins = conflist["name"], conflist["plugins"][0]["delegates"]
    with throwaway_host():
        lab, seen, direct = Lab(executable, folder), [], []
        lab.use_backend(backend)
        if backend == "legacy":
            stand_in("ip6tables", TRUTHFUL_IP6TABLES, shell="/bin/bash")
        for number, runtime in enumerate(runtimes):
            if number != 1:
                for tool in ("iptables", "ip6tables"):
                    sh(f"{tool}-restore", stdin="*nat\n:KUBE-MARK-MASQ - [0:0]\nCOMMIT\n*filter\nCOMMIT\n")
            container = lab.attached(conflist, f"{case}-{number}" + "x" * 40 * number, runtime=runtime)
            seen += [*rules_in_order(), container.result.keys(), container.result["ips"]]
            direct.append(recorded_as_direct(container))
        if case >= CASES_WITH_CHECK_AND_DEL:
            return seen, direct
        bare = stock(*plugins, name=name, version=conflist["cniVersion"])
        for verb in ("CHECK", "DEL"):
            reply = lab.call(verb, bare, container, runtime=runtime, previous=container.result)
            seen += [(verb, reply.status, reply.stdout), *rules_in_order()]
        if len(container.result["ips"]) < 3:  # The stock DEL trips over a second address of one family.
            assert reply.status == 0 and not any(container.id[:8] in line for line in rules_in_order())
        return seen, direct


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("backend", ["nft", "legacy"])
def test_direct_rules_leave_the_host_as_the_plugins_do(executable, turn, request, release, backend):
    for case in range(request.config.getoption("direct_cases")):
        seed = f"{release}-{backend}-{case}"
        name, plugins, runtimes = draw(random.Random(seed), release)
        tell = partial(story, executable, RELEASES[release](), backend, runtimes=runtimes, case=case)

        (ours, direct), (theirs, never) = (
            tell(wrapped(*plugins, name=name, version="0.4.0", directRules=on)) for on in (True, False)
        )

        assert ours == theirs, (seed, plugins)
        expected = {plugin["type"] for plugin in plugins if plugin.get("ipMasq") is not False}
        assert (direct, never) == ([set(), expected, expected], [set()] * 3), (seed, plugins)


def test_a_later_add_starts_neither_firewall_nor_portmap_and_changes_each_family_once(lab, backend):
    conflist = wrapped(bridge(dual=True), FIREWALL, PORTMAP)
    lab.attached(conflist, runtime=ports(8080))
    container, trace = lab.container(), HOME / "written"

    _, programs = lab.traced(partial(lab.add, conflist, container, runtime=ports(8081)))
    everything = (HOME / "trace").read_text()
    lab.add(conflist, lab.container(), runtime=ports(8082), prefix=["strace", "-s99999", "-ewrite", f"-o{trace}"]).ok()

    assert [argv[0] for argv in programs if "tables" not in argv[0]] == ["bridge"]
    assert everything.count("execve(") == len(programs) + 2  # With cni-order itself, and host-local.
    assert len(programs) == {"nft": 3, "legacy": 7}[backend]
    assert sum("-A CNI-" in line for line in trace.read_text().splitlines()) == 2
    assert backend == "legacy" or not any("save" in argv[0] for argv in programs)


def test_its_del_leaves_nothing_and_asks_only_the_plugin_that_ran(lab, backend):
    lab.attached(NOMAD, runtime=ports(8080))
    before, container = lab.state(), lab.attached(NOMAD, runtime=ports(8081))
    lab.check(NOMAD, container).ok()

    reply, programs = lab.traced(partial(lab.delete, NOMAD, container))

    assert (reply.status, [argv[0] for argv in programs if "tables" not in argv[0]]) == (0, ["bridge"])
    assert lab.state() == before


def test_show_and_the_debug_log_say_which_way_was_taken_and_why(lab):
    conflist = wrapped(bridge(), {**FIREWALL, "color": "red"}, PORTMAP, logLevel="debug")
    containers = [lab.container(), lab.container()]

    logs = [lab.add(conflist, one, runtime=ports(8080 + n)).stderr for n, one in enumerate(containers)]
    shown = [lab.cli("show", "--verbose", one.id).ok() for one in containers]

    for texts in (logs, shown):
        assert "the plugin wrote the rules: it is the first ADD with this plugin and config" in texts[0]
        assert "cni-order wrote the rules: the plugin has been seen to write the same" in texts[1]
        assert all('the plugin wrote the rules: cni-order doesn\'t know its key "color"' in text for text in texts)


def test_a_plugin_that_is_replaced_earns_trust_anew(lab):
    edited_copy(lab, "portmap")
    assert replaced(lab, second_container(lab, NOMAD)) == {"bridge", "firewall", "portmap"}

    edited_copy(lab, "portmap")

    assert [replaced(lab, lab.attached(NOMAD, runtime=ports(port))) for port in (1, 2)] == [
        {"bridge", "firewall"},
        {"bridge", "firewall", "portmap"},
    ]


@pytest.mark.parametrize("change", ["config", "back end", "host address", "reboot"])
def test_what_the_first_add_did_not_show_earns_trust_too(lab, change):
    conflist, runtime = NOMAD, ports(8082)
    assert "portmap" in replaced(lab, second_container(lab, NOMAD))
    if change == "config":
        conflist = wrapped(bridge(), FIREWALL, {**PORTMAP, "snat": False})
    elif change == "back end":
        lab.use_backend("legacy")
    elif change == "host address":
        runtime["portMappings"][0]["hostIP"] = "0.0.0.0"
    else:
        shutil.rmtree(VERDICTS)

    assert ["portmap" in replaced(lab, lab.attached(conflist, runtime=runtime)) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("plugin", "old", "new", "reason"),
    [
        ("portmap", b"portfwd masquerade mark", b"PORTFWD masquerade mark", "differ from cni-order's in nat CNI-HOSTP"),
        ("portmap", b"127.0.0.1", b"127.0.0.2", "differ from cni-order's in nat CNI-DN-"),
        ("firewall", b"RELATED,ESTABLISHED", b"INVALID,ESTABLISHED", "differ from cni-order's in filter CNI-FORWARD"),
        ("bridge", b"224.0.0.0/4", b"224.0.0.0/3", "differ from cni-order's in nat CNI-"),
        ("portmap", b"containernetworking/plugins/plugins", b"containernetworking/plugins/forked_", "isn't a build of"),
    ],
)
def test_a_build_that_writes_other_rules_or_is_not_the_stock_one_always_runs(lab, plugin, old, new, reason):
    edited_copy(lab, plugin, old, new)

    container = second_container(lab, NOMAD)

    assert replaced(lab, container) == {"bridge", "firewall", "portmap"} - {plugin}
    assert reason in writers(lab, container)[plugin][1]


def test_a_build_that_adds_a_shared_rule_beside_its_predecessors_always_runs(lab):
    second_container(lab, NOMAD)
    edited_copy(lab, "portmap", b"portfwd masquerade mark", b"PORTFWD masquerade mark")

    assert (
        "differ from cni-order's in nat CNI-HOSTPORT-SETMARK"
        in writers(lab, second_container(lab, NOMAD))["portmap"][1]
    )


def test_two_interfaces_shared_rules_stand_in_the_plugins_order(lab):
    policed = {**FIREWALL, "ingressPolicy": "same-bridge", "iptablesAdminChainName": "OTHER", "ifname": "eth1"}
    plugins, seen = (bridge(80), FIREWALL, bridge(81, ifname="eth1"), policed), []
    lab.attached(wrapped(*plugins))
    for on in (True, False):
        sh("iptables-restore", stdin="*filter\nCOMMIT\n")
        container = lab.attached(wrapped(*plugins, directRules=on))
        assert ("firewall" in replaced(lab, container)) == on
        seen.append([line for line in sh("iptables -S").splitlines() if "/32" not in line])

    assert seen[0] == seen[1]


def test_a_script_in_a_stock_plugins_place_always_runs(lab):
    edited_copy(lab, "portmap").write_text(
        f"#!/bin/sh\n# github.com/containernetworking/plugins/plugins/meta/portmap\n"
        f"echo $CNI_COMMAND >>{HOME}/ran\nexec {STOCK_PLUGINS}/portmap\n"
    )

    lab.delete(NOMAD, second_container(lab, NOMAD)).ok()

    assert (HOME / "ran").read_text().split() == ["ADD", "ADD", "DEL"]


def test_a_doubt_is_looked_at_again_later_and_a_damaged_verdict_at_once(lab):
    lab.attached(NOMAD, runtime=ports(8080))
    for plugin, text in (("portmap", '{"objection": "a reload"}'), ("firewall", '{"objection": ""'), ("bridge", "[]")):
        next(VERDICTS.glob(f"{plugin}-*")).write_text(text)
    assert writers(lab, second_container(lab, NOMAD)).pop("portmap") == (False, "a reload")

    os.utime(next(VERDICTS.glob("portmap-*")), (time.time() - 601,) * 2)

    assert replaced(lab, second_container(lab, NOMAD)) == {"bridge", "firewall", "portmap"}


def test_without_a_place_for_verdicts_the_plugins_run(lab):
    VERDICTS.mkdir(parents=True)
    sh(f"mount -t tmpfs -o ro tmpfs {VERDICTS}")

    assert set(writers(lab, second_container(lab, NOMAD)).values()) == {(False, f"{VERDICTS} can't be written")}


def test_the_plugins_own_nftables_rules_are_left_to_them(lab):
    lab.plugins = newest_plugins()

    assert replaced(lab, second_container(lab, wrapped(*native(*PLUGINS)))) == {"firewall"}


def test_a_firewalld_that_starts_later_gets_its_zone_entry(lab):
    conflist = wrapped(bridge(), {"type": "firewall"})
    assert "firewall" in replaced(lab, second_container(lab, conflist))
    Firewalld(lab)

    container = lab.attached(conflist)

    assert container.addresses()[0] in sh("firewall-cmd --zone=trusted --list-sources")


@pytest.mark.parametrize(
    "odd",
    [
        {"hostPort": 0},
        {"hostPort": 65536},
        {"hostPort": "81"},
        {"containerPort": 80.5},
        {"protocol": ""},
        {"protocol": "tcp\n-F"},
        {"protocol": "6"},
        {"hostIP": "::ffff:192.168.50.1"},
        {"hostIP": "192.168.50.0/24"},
        {"hostIP": 0},
        {"range": 5},
        {"HOSTPORT": 81},
    ],
    ids=str,
)
def test_an_odd_port_mapping_gets_portmaps_own_answer(lab, odd):
    runtime = {"portMappings": [{"hostPort": 81, "containerPort": 80, "protocol": "tcp", **odd}]}
    assert "portmap" in replaced(lab, second_container(lab, NOMAD))
    before, outcomes = lab.state(), []

    for conflist in (NOMAD, wrapped(*PLUGINS, directRules=False)):
        Path("/var/lib/cni/networks/net/last_reserved_ip.0").write_text("10.88.0.9")
        reply = lab.add(conflist, container := lab.container("odd"), runtime=runtime)
        outcomes.append((reply.status and reply.stdout, lab.rules()))
        assert reply.status or "portmap" not in replaced(lab, container)
        lab.delete(conflist, container, runtime=runtime).ok()

    assert outcomes[0] == outcomes[1]
    assert lab.state() == before


def test_when_the_kernel_refuses_our_rules_the_plugins_have_the_last_word(lab):
    conflist = wrapped(bridge(), FIREWALL, {**PORTMAP, "externalSetMarkChain": "MARKS"})
    sh("iptables -t nat -N MARKS")
    lab.delete(conflist, lab.attached(conflist, runtime=ports(8080))).ok()
    sh("iptables -t nat -X MARKS")
    before, container = lab.state(), lab.container()

    reply = lab.add(conflist, container, runtime=ports(8081))

    assert "leaving the rules to the plugins" in reply.stderr and "(portmap on eth0)" in reply.error()
    assert (lab.state(), container.links()) == (before, [])


@pytest.mark.parametrize("between", [FIREWALL, {**FIREWALL, "color": "red"}], ids=["one write", "two writes"])
def test_an_add_succeeds_where_only_iptables_restore_is_broken(lab, between):
    conflist = wrapped(bridge(), between, PORTMAP)
    lab.attached(conflist, runtime=ports(8080))
    (HOME / "path/iptables-nft-restore").symlink_to("/bin/false")

    container = lab.attached(conflist, runtime=ports(8081))

    assert replaced(lab, container) == set()
    assert any("--dport 8081" in rule for rule in lab.rules())


def test_a_third_party_delegate_finds_the_rules_of_those_before_it(lab):
    program = HOME / "plugins/looker"
    program.write_text(f"#!/bin/sh\niptables-save >{HOME}/saw\nexec {STOCK_PLUGINS}/tuning\n")
    program.chmod(0o755)

    container = second_container(lab, wrapped(*PLUGINS, {"type": "looker"}))

    assert replaced(lab, container) == {"bridge", "firewall", "portmap"}
    assert all(text in (HOME / "saw").read_text() for text in ("--dport 8081", f"-s {container.addresses()[0]}/32 -j"))


@pytest.mark.parametrize(("tool", "address"), [("iptables", "10.88.0.3"), ("ip6tables", "fd00:88::3")])
def test_forwarding_rules_that_an_earlier_holder_leaked_are_not_doubled(lab, tool, address):
    lab.attached(conflist := wrapped(bridge(dual=True), FIREWALL))
    sh(f"{tool} -A CNI-FORWARD -d {address} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT")
    sh(f"{tool} -A CNI-FORWARD -s {address} -j ACCEPT")

    container = lab.attached(conflist)

    assert replaced(lab, container) == {"bridge", "firewall"} and address in container.addresses()
    assert sh(f"{tool} -S CNI-FORWARD").count(f" {address}/") == 2


def test_whichever_shared_rule_is_lost_the_next_add_brings_it_back_and_doubles_none(lab):
    conflist = wrapped(bridge(), {**FIREWALL, "ingressPolicy": "same-bridge"}, PORTMAP)
    lab.delete(conflist, lab.attached(conflist, runtime=ports(8080))).ok()
    shared = [(table, line) for table in ("nat", "filter") for line in sh(f"iptables -t {table} -S").splitlines()]
    shared, before = [(table, line) for table, line in shared if line.startswith("-A")], lab.rules()
    assert len(shared) == 12
    for table, line in shared:
        sh("iptables-restore --noflush", stdin=f"*{table}\n-D{line[2:]}\nCOMMIT\n")

        container = lab.attached(conflist, runtime=ports(8081))

        assert sorted(set(rules := lab.rules())) == rules and set(before) < set(rules), line
        assert replaced(lab, container) == {"bridge", "firewall", "portmap"}
        lab.delete(conflist, container).ok()


def test_rules_that_an_earlier_life_of_its_id_left_are_not_doubled(lab):
    lab.attached(NOMAD, runtime=ports(8080))
    container = lab.attached(NOMAD, runtime=ports(8081))
    saved, before = sh("iptables-save -t nat"), lab.rules()
    lab.delete(NOMAD, container).ok()
    sh("iptables-restore", stdin=saved)
    Path("/var/lib/cni/networks/net/last_reserved_ip.0").write_text("10.88.0.2")

    lab.add(NOMAD, container, runtime=ports(8081)).ok()

    assert (lab.rules(), replaced(lab, container)) == (before, {"bridge", "firewall", "portmap"})


@pytest.mark.parametrize("chain", ["nat POSTROUTING", "nat PREROUTING", "filter FORWARD", "filter CNI-FORWARD"])
def test_an_add_fails_as_the_plugins_do_if_a_chain_that_it_needs_is_unreadable(lab, chain):
    lab.attached(NOMAD, runtime=ports(8080))
    sh("nft -f -", stdin=f"add rule ip {chain} ip saddr {{ 192.0.2.1, 192.0.2.7 }} ct mark set 3")
    before = sh(f"nft --stateless list chain ip {chain}")

    reply = lab.add(NOMAD, lab.container(), runtime=ports(8081))

    assert f"a native nft rule makes {chain} unreadable" in reply.error() + reply.stderr
    assert sh(f"nft --stateless list chain ip {chain}") == before


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("host", ["192.168.50.1", "fd00:50::1"])
def test_it_forgets_the_udp_flows_to_its_host_ports_and_no_others(lab, host, count):
    conflist, family = wrapped(bridge(dual=True), PORTMAP), socket.AF_INET6 if ":" in host else socket.AF_INET
    lab.attached(conflist, runtime=ports(8080))
    with inside(lab.lan.netns), socket.socket(family, socket.SOCK_DGRAM) as client:
        for port in (8080, *range(9000, 9004)):
            client.sendto(b"?", (host, port))

    def tracked():
        listing = sh(f"conntrack -L -p udp -f ipv{6 if ':' in host else 4}")
        return [port for port in (8080, *range(9000, 9004)) if f"dport={port} " in listing]

    wait_until(lambda: len(tracked()) == 5)
    mappings = [one for port in range(9000, 9000 + count) for one in ports(port)["portMappings"]]
    container = lab.attached(conflist, runtime={"portMappings": mappings})

    assert "portmap" in replaced(lab, container)
    assert tracked() == [8080, *range(9000 + count, 9004)]


def test_flows_are_forgotten_where_the_kernel_refuses_the_filter(lab):
    lab.attached(NOMAD, runtime=ports(8080))
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.sendto(b"?", ("192.168.50.254", 9000))
    lacking_its_tuple = bytes([socket.AF_INET, 0, 0, 0]) + netlink.attribute(25 | 0x8000, netlink.attribute(2, 1))
    assert "dport=9000" in sh("conntrack -L -p udp")

    conntrack.forget_flows(Netns.own(), lambda flow: flow.dialled[1] == 9000, query=lacking_its_tuple)

    assert "dport=9000" not in sh("conntrack -L -p udp")


def test_it_opens_the_hosts_loopback_on_a_containers_veth_and_not_on_an_uplink(lab):
    routed, on_the_lan = (
        second_container(lab, wrapped(ptp(), PORTMAP)),
        second_container(lab, wrapped(macvlan(), PORTMAP, name="lan")),
    )
    (veth,) = (one["name"] for one in routed.result["interfaces"] if "sandbox" not in one)

    assert all("portmap" in replaced(lab, container) for container in (routed, on_the_lan))
    settings = [Path(f"/proc/sys/net/ipv4/conf/{name}/route_localnet").read_text() for name in (veth, "lan0")]
    assert settings == ["1\n", "0\n"]


@pytest.mark.parametrize("networks", [1, 6])
@pytest.mark.parametrize("node", ["fresh", "flushed"])
def test_six_adds_together_all_succeed_and_double_no_shared_rule(lab, backend, networks, node):
    policed = {**FIREWALL, "ingressPolicy": "same-bridge"}
    conflists = [wrapped(bridge(80 + n, dual=True), policed, PORTMAP, name=f"net{n}") for n in range(networks)]
    for conflist in conflists if node == "flushed" else ():
        lab.delete(conflist, lab.attached(conflist, runtime=ports(8080))).ok()
    for tool in ("iptables", "ip6tables") if node == "flushed" else ():
        sh(f"{tool}-restore", stdin="*nat\nCOMMIT\n*filter\nCOMMIT\n")
    containers = [lab.container() for _ in range(6)]

    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(lambda n: lab.add(conflists[n % networks], containers[n], runtime=ports(9000 + n)).ok(), range(6))
        )

    rules = lab.rules()
    assert sorted(set(rules)) == rules
    assert lab.cli("repair", "--check").status == 0


def test_a_first_add_that_hangs_holds_up_another_for_a_moment_only(lab):
    stand_in(
        "iptables",
        f'if [ "$CNI_CONTAINERID" = stuck ]; then touch {HOME}/stuck; '
        f'until [ -e {HOME}/go ]; do sleep 0.1; done; fi\nexec iptables-nft "$@"',
    )
    conflist = wrapped(bridge(ipMasq=False), FIREWALL)
    stuck = lab.start([lab.executable], lab.environment("ADD", lab.container("stuck")), lab.netconf(conflist))
    wait_until((HOME / "stuck").exists)

    lab.attached(conflist)

    assert stuck.poll() is None
    (HOME / "go").touch()
    lab.finish(stuck).ok()


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
@pytest.mark.parametrize("call", ["vfork,clone3,clone", "wait4", "rename,renameat,renameat2"])
def test_a_kill_at_any_point_of_direct_rules_leaves_nothing_after_del(lab, call, netns):
    conflist = wrapped(bridge(dual=True), FIREWALL, PORTMAP)
    lab.attached(conflist, runtime=ports(8080))
    before = lab.state()
    for nth in range(1, 100):
        container = lab.container()
        status = lab.add(conflist, container, runtime=ports(8081), prefix=killing_at(call, nth)).status
        assert status == KILLED or (nth > 3 and replaced(lab, container) == {"bridge", "firewall", "portmap"})
        if netns == "destroyed":
            container.destroy()

        lab.delete(conflist, container, runtime=None, previous=None).ok()

        assert lab.state() == before, f"killed at call {nth}"
        if status == 0:
            return
    pytest.fail("it never ran to its end")


def test_uninstalling_forgets_the_verdicts(lab):
    lab.delete(NOMAD, lab.attached(NOMAD)).ok()
    assert list(VERDICTS.iterdir())

    lab.cli("cleanup", "--all").ok()

    assert not VERDICTS.exists()
