"""The manual's questions, answered by its own `journalctl` lines from a real journal."""

import json
import re
import time
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, job, macvlan, ports, stock, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.journal import journal_lines, start_journald
from tests.lab.manual import page
from tests.lab.processes import run_task
from tests.lab.reloads import flush, watching

RESERVED = "192.168.50.53"
LAN = wrapped(macvlan(), workloads=[{"match": {"namespace": "default", "name": "dns"}, "ips": [RESERVED]}])
BRIDGED = wrapped(bridge(), FIREWALL, PORTMAP, name="bridged")


@pytest.fixture(autouse=True)
def _journald(lab):
    start_journald(lab)


def ask(question, *fields, **replacements):
    """Type the manual's command for a question, and return these fields of each line that it prints.

    `replacements` are the `address` and the `time` to ask about in place of the manual's.
    """
    (command,) = re.findall(rf"^# {question}.*\n(journalctl .*)", page("docs/operations.md"), re.M)
    for name, example in (("address", "192.0.2.53"), ("time", "03:00")):
        command = command.replace(example, replacements.get(name, example))
    return [tuple(map(line.get, fields)) for line in journal_lines(command)]


def changes(*fields):
    """These fields of every line so far that isn't a call's own."""
    lines = journal_lines("journalctl -t cni-order")
    return [tuple(map(line.get, fields)) for line in lines if line["verb"] not in ("ADD", "DEL")]


def now():
    """The present moment, as journalctl takes it. All that has been sent to the journal is earlier."""
    sh("journalctl --sync")
    return f"@{time.time():.6f}"


def test_who_had_an_address_is_told_through_a_takeover_a_late_del_and_a_cleanup(lab):
    moments = [now()]
    first = lab.attached(LAN, "first", **job("dns"))
    moments.append(now())
    lab.age_records()
    second = lab.attached(LAN, "second", **job("dns"))
    lab.delete(LAN, first).ok()
    moments.append(now())
    second.destroy()
    lab.cli("cleanup").ok()
    moments.append(now())

    answers = [ask("Who had", "verb", "container", address=RESERVED, time=moment) for moment in moments]

    assert answers == [[], [("ADD", "first")], [("ADD", "second")], [("CLEANUP", "second")]]
    assert ask("Who had", "verb", address=RESERVED[:-1], time=now()) == []


def test_a_secondary_address_is_found_too_with_the_workload_and_its_mac(lab):
    container = lab.attached(wrapped(macvlan(), bridge(dual=True, ifname="aux0")), **job("web", "prod"))
    (link,) = json.loads(container.sh("ip -j link show eth0"))

    for address in container.addresses("aux0"):
        answer = ask("Who had", "workload", "namespace", "mac", address=address, time=now())
        assert answer == [("web/group", "prod", link["address"])]


def test_why_a_job_failed_to_start_is_told_for_that_job_alone(lab):
    small = wrapped(bridge(ipam={"type": "host-local", "subnet": "10.88.0.0/30"}))
    lab.attached(small, **job("web"))
    for conflist in (small, wrapped(macvlan(master="gone0")), wrapped({"type": "absent"}), wrapped(macvlan(mode="x"))):
        lab.add(conflist, lab.container(), **job("web")).error()
    lab.add(small, lab.container(), **job("webmail")).error()

    assert ask("Why did", "cause", "plugin") == [
        ("pool-full", "bridge"),
        ("master-missing", "macvlan"),
        ("plugin-missing", None),
        ("plugin-failed", "macvlan"),
    ]


def test_a_flush_is_told_with_everyone_whom_it_hit_and_nobody_else(lab):
    lab.attached(BRIDGED, runtime=ports(8080), **job("web"))
    lab.attached(wrapped(macvlan(), name="linked", hostLink={}), **job("db"))
    lab.attached(wrapped(bridge(70), name="quiet", syslog=False), **job("quiet"))
    lab.attached(LAN, **job("dns"))
    bare = stock(bridge(71), name="bare")
    lab.cache(bare, lab.attached(bare), args=[["NOMAD_JOB_ID", "old"]])
    lab.cli("adopt", "bare").ok()
    flush()
    lab.cli("doctor"), lab.cli("repair", "--dry-run")
    assert changes("verb") == []
    Path("/var/lib/cni/networks/net", RESERVED).unlink()

    lab.cli("repair").ok(), lab.cli("repair").ok()

    assert sorted(ask("When was", "workload")) == [("db/group",), ("old",), ("web/group",)]
    assert ("dns/group", "lease") in changes("workload", "restored")


def test_a_new_address_of_the_host_is_not_told_as_a_flush(lab):
    lab.attached(wrapped(macvlan(), hostLink={}))
    sh("ip addr add 192.168.50.2/24 dev lan0")

    lab.cli("repair").ok()

    assert (ask("When was", "verb"), changes("restored")) == ([], [("routes",)])


def test_health_checks_that_watch_makes_fail_are_told_with_their_end(lab):
    lab.attached(wrapped(macvlan(), hostLink={}), **job("web"))
    with watching(lab):
        lab.lan.sh("ip link set wire down")
        wait_until(lambda: ("web/group", "health-checks") in changes("workload", "cut"), 60)
        lab.lan.sh("ip link set wire up")
        wait_until(lambda: ("web/group", "health-checks") in changes("workload", "restored"), 60)

    assert len(changes("verb")) == 2


def test_a_check_that_restores_rules_says_so_too(lab):
    container = lab.attached(BRIDGED, runtime=ports(8080), **job("web"))
    flush()

    lab.check(BRIDGED, container).ok()

    assert ask("When was", "workload") == [("web/group",)]


def test_who_took_or_holds_a_reservation_is_told_and_the_late_del_names_its_workload(lab):
    first = lab.attached(LAN, "first", **job("dns", group="old"))
    lab.age_records()
    second = lab.attached(LAN, "second", **job("dns", group="new"))
    run_task(lab, second)
    lab.add(LAN, lab.container("third"), **job("dns")).error(7)
    lab.delete(LAN, first).ok()

    assert ask("Who took", "verb", "container", "successor", "for", "holder") == [
        ("TAKEOVER", "first", "second", "dns/new", None),
        ("ADD", "third", None, None, "second"),
    ]
    (line,) = journal_lines("journalctl -t cni-order --grep verb=DEL")
    assert (line["workload"], line["namespace"], line.get("addresses")) == ("dns/old", "default", None)


def test_closing_a_port_that_a_saved_firewall_brought_back_names_the_dead_container(lab):
    same_address = {"CNI_ARGS": "IgnoreUnknown=1;IP=10.88.0.9"}
    gone = lab.attached(BRIDGED, "gone", runtime=ports(8080), **same_address)
    saved_rules = sh("iptables-save")
    lab.delete(BRIDGED, gone).ok(), gone.destroy()
    lab.attached(BRIDGED, **same_address)
    sh("iptables-restore", stdin=saved_rules)

    lab.cli("repair").ok()

    assert ("CLEANUP", "gone", "ports") in changes("verb", "container", "removed")


def test_each_teardown_that_no_del_asked_for_has_one_line(lab):
    restarted = lab.attached(BRIDGED, "restarted")
    lab.attached(BRIDGED, "in-the-way", runtime=ports(8080)).destroy()
    restarted.destroy()
    live = [lab.attached(BRIDGED, "restarted"), lab.attached(BRIDGED, runtime=ports(8080))]
    lab.attached(BRIDGED, "unlisted").destroy()
    lab.gc(BRIDGED, live).ok()
    lab.attached(stock(bridge(71), name="bare"), "leaked").destroy()
    for flags in (["--dry-run"], [], []):
        lab.cli("cleanup", "--network", "bare", "--valid", "-", "--force", *flags).ok()

    assert changes("verb", "container") == [
        ("CLEANUP", name) for name in ("restarted", "in-the-way", "unlisted", "leaked")
    ]
