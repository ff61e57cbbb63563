"""Being killed, and a host that is in a bad way."""

import fcntl
import json
import os
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import pytest

from tests.lab.conflists import (
    BANDWIDTH,
    FIREWALL,
    PORTMAP,
    TUNING,
    bridge,
    macvlan,
    ports,
    ptp,
    scripted,
    stock,
    wrapped,
)
from tests.lab.host import DATA_DIR, HOME, sh, wait_until
from tests.lab.namespaces import tmpfs
from tests.lab.processes import KILLED, is_running, kill, killing_at, refused_locks

NOMAD = wrapped(bridge(), FIREWALL, PORTMAP)
EVERYTHING = wrapped(
    macvlan(),
    FIREWALL,
    PORTMAP,
    bridge(ifname="aux0", macspoofchk=True),
    {**TUNING, "ifname": "aux0"},
    {**BANDWIDTH, "ifname": "aux0"},
    hostLink={},
)


def start(lab, verb, conflist, container, prefix=()):
    return lab.start_call(verb, conflist, container, ports(8081), prefix)


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
@pytest.mark.parametrize(
    ("verb", "call"),
    [
        *product(["ADD", "DEL"], ["vfork,clone3,clone", "sendto", "fsync", "rename,renameat,renameat2"]),
        ("ADD", "symlink,symlinkat"),
        ("DEL", "unlink,unlinkat"),
    ],
)
def test_sigkill_before_any_step_and_then_del_leaves_nothing(lab, call, verb, netns):
    """strace kills the plugin at the Nth such system call, for every N that it reaches."""
    lab.attached(EVERYTHING, runtime=ports(8080))
    before = lab.state()
    # Most of what DEL sends over netlink is questions, which change nothing.
    for nth in range(1, 200, 7 if call == "sendto" else 1):
        container = lab.container()
        if verb == "DEL":
            lab.add(EVERYTHING, container, runtime=ports(8081)).ok()
        status = lab.call(verb, EVERYTHING, container, runtime=ports(8081), prefix=killing_at(call, nth)).status
        if netns == "destroyed":
            container.destroy()

        lab.delete(EVERYTHING, container, runtime=ports(8081), previous=None).ok()

        assert lab.state() == before, f"killed at call {nth}"
        assert netns == "destroyed" or container.links() == []
        if status == 0:
            assert nth > 1, "it makes no such call"
            return
        assert status == KILLED
    pytest.fail("it never ran to its end")


@pytest.mark.parametrize("verb", ["ADD", "DEL"])
def test_sigkill_at_a_random_moment_with_delegates_running_leaves_nothing(lab, backend, verb):
    """Ten kills must land. One that comes after the call has ended doesn't count, and later ones come sooner."""
    began = time.monotonic()
    lab.attached(EVERYTHING, runtime=ports(8080))
    latest = time.monotonic() - began
    before, moments, landed = lab.state(), random.Random(1), 0
    for _ in range(40):
        container = lab.attached(EVERYTHING, runtime=ports(8081)) if verb == "DEL" else lab.container()
        moment = moments.uniform(0, latest)
        began = time.monotonic()
        victim = start(lab, verb, EVERYTHING, container)
        try:
            victim.wait(moment)
        except subprocess.TimeoutExpired:
            victim.kill()
        reply = lab.finish(victim)
        if reply.status == KILLED:
            landed += 1
        else:
            reply.ok()
            latest = min(moment, time.monotonic() - began)

        lab.delete(EVERYTHING, container, runtime=ports(8081), previous=None).ok()

        assert (lab.state(), container.links()) == (before, [])
        if landed == 10:
            return
    pytest.fail(f"only {landed} kills landed")


def test_del_waits_for_the_delegate_that_outlived_its_caller(lab):
    real = {"exec": f"{lab.plugins}/bridge"}
    conflist = wrapped({**bridge(), **scripted(ADD={**real, "wait_for": "/run/lab/go"}, DEL=real)})
    lab.attached(wrapped(bridge()))
    before, container = lab.state(), lab.container()
    victim = start(lab, "ADD", conflist, container)
    wait_until(lambda: lab.calls("ADD"))
    kill(victim)
    lab.finish(victim, timeout=10)  # A runtime waits for our pipes to close, so the delegate must not hold them.

    refusals = refused_locks()
    deleting = start(lab, "DEL", conflist, container, refusals.prefix)
    wait_until(lambda: refusals.count() >= 30)  # That takes it a second.
    assert lab.calls("DEL") == []
    Path("/run/lab/go").touch()

    lab.finish(deleting).ok()
    assert (lab.state(), container.links()) == (before, [])


def test_a_chain_that_a_killed_add_never_reached_is_left_alone(lab):
    conflist, container = (
        wrapped(scripted(), scripted(ADD={"wait_for": "/run/lab/go"}), ptp(ifname="net1")),
        lab.container(),
    )
    victim = start(lab, "ADD", conflist, container)
    wait_until(lambda: len(lab.calls("ADD")) == 2)
    kill(victim)
    Path("/run/lab/go").touch()
    lab.add(stock(bridge(), name="other"), container, ifname="net1").ok()
    lab.script(DEL={"exit": 1, "stdout": {"code": 11}})

    assert "delegates[0]" in lab.delete(conflist, container).error(11)  # Its ADD is known to have worked.
    lab.script()
    lab.delete(conflist, container).ok()

    assert (container.links(), lab.records()) == (["net1"], [])


def test_a_macvlan_whose_master_is_gone_can_be_torn_down(lab):
    before = lab.state()
    lab.uplink("lan1")
    conflist = wrapped(macvlan(master="lan1"))
    container = lab.attached(conflist)
    sh("ip link del lan1")

    lab.delete(conflist, container).ok()

    assert lab.state() == before


def test_a_longer_timeout_in_the_conflist_rescues_a_slow_del(lab):
    slow = scripted(DEL={"sleep": 3})
    container = lab.attached(wrapped(slow, timeout=2))

    lab.delete(wrapped(slow), container).error(11)
    lab.delete(wrapped(slow, timeout=60), container).ok()


def test_an_orphaned_delegate_that_hangs_is_ended_when_its_time_is_up(lab):
    conflist, before, container = (
        wrapped(macvlan(), scripted(ADD={"sleep": 100}), timeout=3),
        lab.state(),
        lab.container(),
    )
    victim = start(lab, "ADD", conflist, container)
    orphan = wait_until(lambda: lab.calls("ADD"))[0]["pid"]
    kill(victim)

    lab.delete(conflist, container).ok()

    assert lab.state() == before
    assert not is_running(orphan)


def test_a_daemon_that_a_delegate_leaves_holds_up_neither_the_add_nor_the_del(lab):
    conflist = wrapped(macvlan(), scripted(ADD={"daemon": 100}), timeout=10)
    container = lab.attached(conflist)
    daemon = int((HOME / "daemon").read_text())

    lab.delete(conflist, container).ok()

    assert is_running(daemon)
    os.kill(daemon, 9)


def test_only_calls_for_one_container_wait_for_each_other(lab):
    slow, container = wrapped(macvlan(), scripted(ADD={"wait_for": "/run/lab/go"})), lab.container()
    adding = start(lab, "ADD", slow, container)
    wait_until(lambda: lab.calls("ADD"))

    lab.attached(wrapped(macvlan(), timeout=10))
    assert "another call" in lab.delete(wrapped(macvlan(), timeout=0.2), container).error(11)

    Path("/run/lab/go").touch()
    lab.finish(adding).ok()


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_bad_disk_fails_add_before_any_change_and_does_not_stop_del(lab, trouble):
    DATA_DIR.mkdir()
    tmpfs(DATA_DIR, "size=256k")
    lab.attached(NOMAD, runtime=ports(8080))
    before = [item for item in lab.state() if str(DATA_DIR) not in item]
    container, refused = lab.attached(NOMAD, runtime=ports(8081)), lab.container()
    if trouble == "full":
        sh("dd", "if=/dev/zero", f"of={DATA_DIR}/filler", "bs=4k", check=False)
    else:
        sh(f"mount -o remount,ro {DATA_DIR}")
    with_container = lab.state()

    assert "can't write the record" in lab.add(NOMAD, refused).error(5)
    assert (lab.state(), refused.links()) == (with_container, [])
    lab.delete(NOMAD, refused).ok()
    lab.delete(NOMAD, container).ok()
    assert [item for item in lab.state() if str(DATA_DIR) not in item] == before


DAMAGE = {"empty": lambda text: "", "cut": lambda text: text[:300], "another shape": lambda text: '{"format": 1}'}


@pytest.mark.parametrize("netns", ["alive", "destroyed"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_does_not_stop_del_or_check(lab, damage, netns):
    lab.attached(EVERYTHING, runtime=ports(8080))
    before = lab.state()
    container = lab.attached(EVERYTHING, runtime=ports(8081))
    record = next(path for path in lab.records() if container.id in str(path))
    record.write_text(DAMAGE[damage](record.read_text()))

    lab.check(EVERYTHING, container).ok()
    if netns == "destroyed":
        container.destroy()
    reply = lab.delete(EVERYTHING, container)

    assert (reply.status, lab.state()) == (0, before)
    assert "can't use the record" in reply.stderr


def test_a_record_from_a_newer_format_is_never_deleted(lab):
    container = lab.attached(NOMAD)
    (record,) = lab.records()
    newer = json.dumps({**json.loads(record.read_text()), "format": 2})
    record.write_text(newer)

    assert "newer release" in lab.delete(NOMAD, container).stderr
    assert "newer release" in lab.add(NOMAD, container).error()
    lab.gc(NOMAD, []).ok()
    assert lab.cli("cleanup", "--network", "net", "--valid", "-", "--force").status == 1

    assert (record.read_text(), container.links()) == (newer, [])


@pytest.mark.parametrize("previous", [..., None], ids=["with prevResult", "without"])
def test_the_del_of_a_newer_record_leaves_no_claim_against_the_next_holder(lab, previous):
    container = lab.attached(NOMAD, runtime=ports(8080))
    (record,), address = lab.records(), container.addresses()[0]
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 2}))
    lab.delete(NOMAD, container, previous=previous).ok()
    before = lab.state()

    lab.delete(NOMAD, lab.attached(NOMAD, runtime=ports(8080), CNI_ARGS=f"IgnoreUnknown=1;IP={address}")).ok()

    assert (lab.state(), [item for item in before if "/addresses/" in item]) == (before, [])


def test_a_held_xtables_lock_gives_11_and_keeps_the_record(lab):
    lab.use_backend("legacy")
    conflist = wrapped(bridge(), FIREWALL, timeout=2)
    lab.attached(conflist)
    before, container = lab.state(), lab.attached(conflist)
    container.destroy()

    with open("/run/xtables.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "xtables lock" in lab.delete(conflist, container).error(11)

    assert len(lab.records()) == 2
    assert Path("/var/lib/cni/networks/net/10.88.0.3").exists()  # Its rules are still in force.
    lab.delete(conflist, container).ok()
    assert lab.state() == before


NATIVE_RULE = "ip saddr { 192.0.2.1, 192.0.2.7 } ct mark set 3"


def test_an_unreadable_table_is_swept_chain_by_chain(lab):
    lab.attached(NOMAD, runtime=ports(8080))
    before, container = lab.state(), lab.attached(NOMAD, runtime=ports(8081))
    sh("nft -f -", stdin=f"add chain ip nat native\nadd rule ip nat native {NATIVE_RULE}")
    assert "incompatible" in sh("iptables-save -t nat")
    container.destroy()

    lab.delete(NOMAD, container, runtime=None).ok()

    sh("nft -f -", stdin="flush chain ip nat native\ndelete chain ip nat native")
    assert lab.state() == before


@pytest.mark.parametrize(("table", "chain"), [("nat", "POSTROUTING"), ("filter", "CNI-FORWARD")])
def test_an_unreadable_chain_is_not_an_empty_one(lab, table, chain):
    container = lab.attached(NOMAD)
    sh("nft -f -", stdin=f"add rule ip {table} {chain} {NATIVE_RULE}")
    container.destroy()

    assert f"makes {chain} unreadable" in lab.delete(NOMAD, container).error()
    assert len(lab.records()) == 1


def test_a_native_rule_that_jumps_to_our_chain_is_reported(lab):
    container = lab.attached(NOMAD, runtime=ports(8080))
    chain = re.search(r"CNI-[0-9a-f]{24}", sh("iptables-save"))[0]
    sh("nft -f -", stdin=f"add chain ip nat native\nadd rule ip nat native {NATIVE_RULE} jump {chain}")
    container.destroy()

    assert f"left {chain}" in lab.delete(NOMAD, container).error()
    assert "CNI-DN" not in sh("nft list ruleset")


def test_a_sweep_creates_no_table(lab, backend):
    lab.delete(wrapped(scripted()), lab.container()).ok()
    lab.cli("cleanup", "--all").ok()
    lab.cli("doctor")

    assert sh("nft list ruleset") + sh("iptables-legacy-save") + sh("ip6tables-legacy-save") == ""


def test_a_host_without_iptables_or_nft_has_none_of_their_rules(lab):
    before, conflist = lab.state(), wrapped(macvlan(), scripted())
    hidden = [f"/usr/sbin/{name}" for name in ("xtables-nft-multi", "xtables-legacy-multi", "nft")]
    for program in hidden:
        sh(f"mount --bind /dev/null {program}")

    container = lab.attached(conflist)
    container.destroy()
    lab.delete(conflist, container).ok()
    assert "needs the program nft" in lab.add(wrapped(macvlan(), hostLink={}), lab.container()).error()

    sh("umount", *hidden)
    assert lab.state() == before


@pytest.mark.parametrize(
    ("backend", "conflist"),
    [("nft", NOMAD), ("legacy", NOMAD), ("nft", wrapped(macvlan(start=2), FIREWALL, PORTMAP, hostLink={}))],
    ids=["bridge-nft", "bridge-legacy", "host link"],
    indirect=["backend"],
)
@pytest.mark.alone
def test_100_containers_16_at_a_time(lab, backend, conflist):
    lab.attached(conflist, runtime=ports(8080))
    before, containers = lab.state(), [lab.container() for _ in range(100)]

    def live(number):
        container = containers[number]
        lab.add(conflist, container, runtime=ports(9000 + number)).ok()
        if number % 3 == 0:
            container.destroy(wait=False)
        return lab.delete(conflist, container)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(live, range(100)))

    assert [reply for reply in replies if reply.status or reply.stderr] == []
    assert lab.state() == before
    assert sorted(path.name for path in DATA_DIR.iterdir()) == ["addresses", "attachments", "lock"]
