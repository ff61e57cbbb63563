"""CHECK doesn't have firewall and portmap look again at rules that it has just compared, and misses nothing by that."""

from functools import partial

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, ports, wrapped
from tests.lab.host import sh, stand_in
from tests.lab.tools import newest_plugins
from tests.lab.traffic import ask

NOMAD = wrapped(bridge(default=True), FIREWALL, PORTMAP)
JUMPS = "CNI-HOSTPORT-DNAT"


@pytest.fixture(autouse=True)
def newest(lab):
    """Use the newest plugins, since portmap 1.1.1 fails its own CHECK."""
    lab.plugins = newest_plugins()


def plugins_asked(lab, conflist, container):
    """Send a CHECK that must succeed, and return the names of the delegates that it ran."""
    reply, programs = lab.traced(partial(lab.check, conflist, container))
    reply.ok()
    return [argv[0] for argv in programs if "tables" not in argv[0]]


def restore(table, *commands, program="iptables"):
    sh(f"{program}-restore --noflush", stdin="\n".join([f"*{table}", *commands, "COMMIT\n"]))


def test_only_the_plugin_that_made_the_interface_is_asked(lab):
    compared, direct = (lab.attached(NOMAD, runtime=ports(port)) for port in (8080, 8081))

    assert plugins_asked(lab, NOMAD, compared) == plugins_asked(lab, NOMAD, direct) == ["bridge"]


@pytest.mark.parametrize(
    ("conflist", "asked"),
    [
        (wrapped(bridge(), FIREWALL, PORTMAP, directRules=False), ["bridge", "firewall", "portmap"]),
        (wrapped(bridge(), {**FIREWALL, "newKey": 1}, PORTMAP), ["bridge", "firewall"]),
        (wrapped(bridge(), FIREWALL, {**PORTMAP, "conditionsV4": ["-s", "10.0.0.0/8"]}), ["bridge", "portmap"]),
    ],
    ids=["no direct rules", "an unknown key", "conditions"],
)
def test_a_plugin_is_asked_if_its_rules_may_differ_from_those_that_we_compare(lab, conflist, asked):
    lab.attached(conflist, runtime=ports(8080))

    assert plugins_asked(lab, conflist, lab.attached(conflist, runtime=ports(8081))) == asked


@pytest.mark.parametrize("program", ["iptables", "ip6tables"])
def test_each_single_rule_that_is_lost_comes_back(lab, program):
    conflist = wrapped(bridge(dual=True), FIREWALL, PORTMAP)
    container = lab.attached(conflist, runtime=ports(8080))

    def rules(table):
        return sorted(line for line in sh(f"{program}-save -t {table}").splitlines() if line.startswith("-A"))

    for table, least in (("filter", 4), ("nat", 14)):
        before = rules(table)
        assert len(before) >= least
        for rule in before:
            restore(table, rule.replace("-A", "-D", 1), program=program)

            lab.check(conflist, container).ok()

            assert rules(table) == before, rule


def test_a_jump_that_has_been_narrowed_is_written_again(lab, servers):
    container = lab.attached(NOMAD, runtime=ports(8080))
    servers.listen(container.netns, 80)
    jumps = [line for line in sh(f"iptables -t nat -S {JUMPS}").splitlines() if line.startswith("-A")]
    restore("nat", f"-F {JUMPS}", *(jump.replace(JUMPS, f"{JUMPS} -s 198.51.100.1") for jump in jumps))
    assert not ask(lab.lan.netns, "192.168.50.1", 8080, timeout=1)

    lab.check(NOMAD, container).ok()

    assert ask(lab.lan.netns, "192.168.50.1", 8080) == "192.168.50.254"


def test_the_plugins_judge_rules_that_we_could_not_list(lab):
    container = lab.attached(NOMAD, runtime=ports(8080))
    stand_in("iptables-nft-restore", "exit 1")
    stand_in("iptables-nft", "exit 1")

    assert plugins_asked(lab, NOMAD, container) == ["bridge", "firewall", "portmap"]
    sh(f"iptables -t nat -F {JUMPS}")
    lab.check(NOMAD, container).error()
