"""What the commands print for people: the verdict first, one name for a workload, short IDs and no raw rules."""

import re

import pytest

from cni_order.commands.cli.naming import with_short_ids
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, job, macvlan, ports, stock, wrapped
from tests.lab.host import saved, sh, sysctl

DIGEST = "96a296d224f2" + "0123456789abc" * 4
ALLOCATION = "3f2a9c1d-1111-2222-3333-444455556666"
INTERNALS = re.compile(rf"CNI-|to_host|{DIGEST}|{ALLOCATION}")


@pytest.mark.parametrize(
    ("text", "short"),
    [
        (f"lan/{DIGEST}/eth0 and {ALLOCATION}'s", "lan/96a296d224f2/eth0 and 3f2a9c1d's"),
        (f"default-{DIGEST}", "default-96a296d224f2"),
        (f"can't read /var/lib/cni/{DIGEST}/lan.json", None),
        (f'open "/run/netns/{ALLOCATION}"', None),
        (f"{DIGEST}0 {DIGEST[:-1]} my-own-id", None),
    ],
)
def test_only_a_runtimes_id_outside_a_path_is_shortened(text, short):
    assert with_short_ids(text) == (short or text)


def test_every_command_calls_a_workload_the_same_and_prints_no_long_id_or_chain(lab):
    sysctl("net.ipv4.ip_forward", 1)
    lan = wrapped(macvlan(), PORTMAP, name="lan", hostLink={"allow": []})
    web = lab.attached(lan, ALLOCATION, runtime=ports(8080), **job("web", "prod", "app"))
    lab.attached(wrapped(bridge(), FIREWALL, PORTMAP, name="apps"), DIGEST, runtime=ports(8081))
    lan["plugins"][0]["hostLink"]["allow"] = ["icmp"]

    tables = [lab.cli(*args).ok() for args in (["list"], ["show", "lan/3f2a9c1d/eth0"])]
    reports = [lab.cli("why", "web", "22").stdout, lab.cli("apply", saved(lan)).ok()]
    sh("nft flush ruleset")
    doctor = lab.cli("doctor").stdout
    as_json = lab.cli("repair", "--dry-run", "--json").ok()
    reports += [doctor, lab.cli("repair").ok()]
    web.destroy()
    steps = lab.cli("cleanup", "--dry-run", "--verbose").ok()
    reports += [lab.cli("cleanup", "--dry-run").ok(), lab.cli("cleanup").ok()]

    assert [text for text in tables if "prod/web " not in text.replace("\n", " ")] == []
    assert [text for text in reports if "prod/web (lan/3f2a9c1d/eth0)" not in text] == []
    refusal = lab.cli("cleanup", "--all").stderr
    assert [text for text in (*tables, *reports, refusal) if INTERNALS.search(text)] == []
    assert re.match(r"This node has \d+ errors", doctor) and doctor.count("Run cni-order repair.") == 1
    assert f"would restore: apps/{DIGEST}/eth0: the masquerade rule for 10.88.0.2" in as_json["changed"]
    assert ALLOCATION in steps and "-X CNI-DN-" in steps


def test_a_refusal_names_the_workload_and_shortens_its_id(lab):
    web = lab.attached(wrapped(bridge()), ALLOCATION, **job("web", "prod"))

    in_use = lab.cli("cleanup", "--all")
    web.destroy()
    not_running = lab.cli("why", "web", "22")

    for reply in (in_use, not_running):
        assert reply.status == 1 and "prod/web (net/3f2a9c1d/eth0)" in reply.stderr


def test_why_says_that_a_lost_rule_needs_repair(lab, servers):
    servers.listen(None, 8500, ["127.0.0.1"])
    lab.attached(wrapped(macvlan(), hostLink={"allow": [], "services": {"8500/tcp": "127.0.0.1:8500"}}), **job("web"))
    sh("nft flush ruleset")

    assert "can't reach 8500/tcp at 169.254.1.1: its path needs repair: " in lab.cli("why", "web", "8500").stdout
    lab.cli("repair").ok()
    lab.cli("why", "web", "8500").ok()


def test_validate_gives_no_second_remedy_for_a_file_that_it_cant_read(lab):
    missing = lab.cli("validate", "/nowhere.conflist")
    malformed = lab.cli("validate", "-", stdin=b'{"name": "lan",}')

    assert (missing.status, missing.stdout) == (1, "error: /nowhere.conflist: No such file or directory\n")
    assert malformed.stdout.endswith("a trailing comma, which JSON does not allow; remove it\n")


@pytest.mark.parametrize("version", ["0.2.0", "1.0.0"])
def test_try_leads_with_its_verdict_and_keeps_the_result_and_the_rules_for_verbose(lab, version):
    works, leaks = (lab.cli("try", saved(form(bridge(), version=version))) for form in (wrapped, stock))
    in_full = lab.cli("try", "--verbose", saved(stock(bridge(), version=version)))

    assert works.ok().startswith("A container starts and stops, and leaves nothing behind.\nok: ADD reports 10.88.0.2/")
    assert leaks.stdout.startswith("A container starts and stops, but leaves things behind.\n")
    assert leaks.stdout.endswith("left: 4 firewall lines, which --verbose lists\n")
    assert (leaks.status, in_full.status, in_full.stdout.count("left: iptables")) == (1, 1, 4)
    assert "cniVersion" in in_full.stdout and "cniVersion" not in works.stdout
