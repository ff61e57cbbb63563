"""What each verb loads. Start-up is most of our cost, so a new import should be a decision."""

import os
import re
import sys

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, stock, wrapped

HEAVY = {"orjson", "netaddr", "pyroute2", "prometheus_client", "asyncio", "argparse", "difflib", "subprocess"}
# The standard library's slow modules. pyroute2 and netaddr bring some of them; we must not.
SLOW = {"typing", "logging", "hashlib", "socket", "ipaddress", "pathlib", "site", "shutil", "tempfile"}
SLOW |= {"json", "uuid", "datetime"}  # orjson would bring these.
VERBOSE = [os.path.realpath(sys.executable), "-ISBv"]
PLAIN = wrapped(macvlan(), bridge(ifname="aux0"), FIREWALL, PORTMAP, version="1.1.0")
LINKED = wrapped(macvlan(), hostLink={})
ONE_PORT = {"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "udp"}]}


def loaded(reply):
    assert reply.status == 0, reply.stdout
    return imports(reply.stderr)


def imports(text):
    return set(re.findall(r"^import '([\w.]+)'", text, re.M))


def heavy(modules):
    return {name.partition(".")[0] for name in modules} & HEAVY


def ours(modules):
    return {name.split(".")[1] for name in modules if name.startswith("cni_order.")}


@pytest.mark.parametrize("verb", ["VERSION", None], ids=["VERSION", "about"])
def test_version_and_the_about_text_load_next_to_nothing(lab, verb):
    modules = loaded(lab.invoke(verb, b"", prefix=VERBOSE))

    assert (ours(modules), heavy(modules), modules & (SLOW | {"re"})) == ({"__main__", "plugin", "spec"}, set(), set())


def test_a_chained_add_loads_nothing_that_runs_or_sweeps(lab):
    container = lab.attached(stock(macvlan()))

    modules = loaded(lab.add(chained(), container, previous=container.result, prefix=VERBOSE))

    assert (heavy(modules), modules & (SLOW | {"dataclasses"})) == ({"orjson"}, set())
    assert ours(modules).isdisjoint({"objects", "delegates", "firewall", "hostlink", "commands"})


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
def test_no_verb_of_a_plain_wrapper_loads_netaddr_or_pyroute2(lab, netns):
    container = lab.container()
    by_verb = {verb: loaded(lab.call(verb, PLAIN, container, prefix=VERBOSE)) for verb in ("ADD", "CHECK")}
    if netns == "destroyed":
        container.destroy()
    by_verb["DEL"] = loaded(lab.delete(PLAIN, container, prefix=VERBOSE))
    for verb in ("STATUS", "GC"):
        by_verb[verb] = loaded(lab.invoke(verb, {**lab.netconf(PLAIN), "cni.dev/attachments": []}, prefix=VERBOSE))

    for verb, modules in by_verb.items():
        assert (verb, heavy(modules), modules & SLOW) == (verb, {"orjson"}, set())
        assert "commands" not in ours(modules)
    assert [verb for verb, modules in by_verb.items() if "objects" not in ours(modules)] == ["STATUS"]


def test_an_add_with_no_rules_loads_nothing_that_spells_them(lab):
    modules = loaded(lab.add(wrapped(macvlan(), PORTMAP, probe=0), lab.container(), prefix=VERBOSE))

    assert ours(modules).isdisjoint({"objects", "firewall"})


def test_only_a_network_on_a_lan_loads_the_probe(lab):
    lab.attached(wrapped(bridge()))
    conflists = (wrapped(bridge()), wrapped(macvlan(), name="off", probe=0), wrapped(macvlan(start=9), name="lan"))

    loads = [loaded(lab.add(conflist, lab.container(), prefix=VERBOSE)) for conflist in conflists]

    assert ["cni_order.verbs.probing" in modules for modules in loads] == [False, False, True]


def test_direct_rules_load_only_the_kinds_that_they_write(lab):
    conflist = wrapped(bridge(), FIREWALL, PORTMAP)
    lab.attached(conflist, runtime=ONE_PORT)

    modules = loaded(lab.add(conflist, lab.container(), runtime={"portMappings": []}, prefix=VERBOSE))

    assert {"cni_order.objects.masquerade", "cni_order.objects.forwarding"} <= modules
    assert modules.isdisjoint({"cni_order.live.leases", "cni_order.objects.spoofcheck", "importlib"})


@pytest.mark.parametrize("first", [bridge(), macvlan()], ids=["bridge", "macvlan"])
def test_what_spells_rules_loads_while_the_first_delegate_runs(lab, first):
    conflist = wrapped(first, FIREWALL, PORTMAP, logLevel="debug")
    lab.attached(conflist, runtime=ONE_PORT)

    reply = lab.add(conflist, lab.container(), runtime=ports(9000), prefix=VERBOSE)

    assert reply.status == 0
    before, _, rest = reply.stderr.partition("ADD delegates[0]")
    during, _, after = rest.partition("cni-order: debug")
    names = ("firewall.ruleset", "verbs.rule_writer", "objects.ports", "config.hostlink")
    late = {f"cni_order.{name}" for name in names}
    assert (late & imports(before), late - imports(during), ours(imports(after))) == (set(), set(), set())


@pytest.mark.parametrize("conflist", [PLAIN, LINKED], ids=["plain", "linked"])
def test_what_mends_loads_while_the_first_delegate_answers_check(lab, conflist):
    talkative = {**conflist, "plugins": [{**conflist["plugins"][0], "logLevel": "debug"}]}

    reply = lab.check(talkative, lab.attached(talkative), prefix=VERBOSE)

    before, first, rest = reply.stderr.partition("CHECK delegates[0]")
    assert (reply.status, first in rest) == (0, False)
    assert ours(imports(before)).isdisjoint({"repair", "objects", "firewall", "hostlink"})
    assert "repair" in ours(imports(rest))


def test_matching_subnets_does_not_load_netaddr(lab):
    conflist = wrapped(macvlan(), primary={"subnets": ["192.168.0.0/16"]})

    assert heavy(loaded(lab.add(conflist, lab.container(), prefix=VERBOSE))) == {"orjson"}


def test_a_host_link_does_not_load_pyroute2(lab):
    container = lab.container()

    modules = loaded(lab.add(LINKED, container, prefix=VERBOSE))

    assert (heavy(modules), modules & (SLOW | {"re"})) == ({"orjson"}, set())
    assert heavy(loaded(lab.delete(LINKED, container, prefix=VERBOSE))) == {"orjson"}


def test_a_del_does_not_load_netaddr_for_what_its_link_has(lab):
    keys = {"routes": ["10.96.0.0/16"], "from": ["10.9.0.0/24"], "services": {"53/udp": "127.0.0.1:8600"}}
    conflist = wrapped(macvlan(), hostLink=keys | {"addresses": ["169.254.7.7"]})

    assert heavy(loaded(lab.delete(conflist, lab.attached(conflist), prefix=VERBOSE))) == {"orjson"}


def test_forgetting_a_udp_mappings_flows_does_not_load_pyroute2(lab):
    container = lab.attached(PLAIN, runtime=ONE_PORT)

    assert heavy(loaded(lab.delete(PLAIN, container, prefix=VERBOSE))) == {"orjson"}


def test_a_plain_add_and_del_load_no_regular_expressions(lab):
    container = lab.container()

    for verb in ("ADD", "DEL"):
        assert "re" not in loaded(lab.call(verb, PLAIN, container, runtime=ONE_PORT, prefix=VERBOSE))
