"""A delegate that hangs holds up its own container, and one that needs its very address, and nobody else."""

import fcntl
import json
import os
import re
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, ipam, macvlan, native, ports, scripted, wrapped
from tests.lab.host import HOME, sh, sysctl, wait_until
from tests.lab.processes import is_running, kill
from tests.lab.reloads import flush
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

GO = Path("/run/lab/go")
HANGS = scripted(DEL={"wait_for": str(GO)})
ONE_ADDRESS = bridge(ipam={"type": "host-local", "subnet": "10.88.0.0/30"})


@pytest.mark.parametrize("collector", ["cleanup", "GC"])
def test_a_container_restarts_while_a_collection_waits_for_anothers_delegate(lab, collector):
    plain = wrapped(bridge(70), FIREWALL, PORTMAP, name="net" if collector == "GC" else "other", timeout=5)
    for container_id, conflist, port in (("a", plain, 8080), ("b", wrapped(bridge(), HANGS), 0), ("c", plain, 8081)):
        lab.attached(conflist, container_id, runtime=ports(port)).destroy()
    flush()  # As a reboot does, so that the firewall plugin is asked for its rules.
    gc = {**lab.netconf(plain), "cniVersion": "1.1.0"}
    command = ([lab.executable], lab.environment("GC"), gc) if collector == "GC" else ([lab.executable, "cleanup"],)
    collecting = lab.start(*command)
    wait_until(lambda: lab.calls("DEL"))

    back = [lab.attached(plain, one, runtime=ports(port)) for one, port in (("a", 8080), ("c", 8081))]

    assert collecting.poll() is None
    GO.touch()
    lab.finish(collecting).ok()
    assert [lab.check(plain, one).stderr for one in back] == ["", ""]
    assert [path.parent.name for path in lab.records()] == ["a", "c"]


def test_a_firewall_del_that_was_planned_before_a_hang_spares_the_addresss_next_holder(lab):
    fixed = bridge(ipam={"type": "static", "addresses": [{"address": "10.88.0.7/16", "gateway": "10.88.0.1"}]})
    lab.attached(wrapped(fixed, FIREWALL, HANGS)).destroy()
    flush()
    collecting = lab.start([lab.executable, "cleanup"])
    wait_until(lambda: lab.calls("DEL"))
    lab.attached(wrapped(fixed, FIREWALL, timeout=5))
    rules = lab.rules()

    GO.touch()

    lab.finish(collecting).ok()
    assert (lab.rules(), len(lab.records())) == (rules, 1)


@pytest.mark.parametrize("meanwhile", ["nothing", "its DEL", "cleanup"])
def test_a_dead_strangers_delegate_does_not_hold_up_its_host_port(lab, servers, meanwhile):
    sysctl("net.ipv4.ip_forward", 1)
    theirs = wrapped(bridge(70), FIREWALL, PORTMAP, HANGS, name="other")
    dead = lab.attached(theirs, runtime=ports(8080))
    dead.destroy()
    sh("iptables -F CNI-FORWARD")
    if meanwhile != "nothing":
        lab.start_call("DEL", theirs, dead) if meanwhile == "its DEL" else lab.start([lab.executable, "cleanup"])
        wait_until(lambda: lab.calls("DEL"))

    new = lab.attached(wrapped(bridge(default=True), PORTMAP, timeout=10), runtime=ports(8080))

    servers.listen(new.netns, 80)
    assert reaches(lab.lan.netns, "192.168.50.1", 8080) == "192.168.50.254"
    assert len(lab.calls("DEL")) == (meanwhile != "nothing")
    GO.touch()
    wait_until(lambda: lab.cli("cleanup").ok() and len(lab.records()) == 1)
    assert [item for item in lab.state() if dead.id in item] == []


def test_a_dead_holders_delegates_together_get_no_longer_than_the_add_that_needs_its_address(lab):
    lab.attached(wrapped(ONE_ADDRESS, HANGS, HANGS, HANGS, timeout=600)).destroy()

    reply = lab.add(wrapped(ONE_ADDRESS, timeout=3), lab.container())

    given = [float(seconds) for seconds in re.findall(r"no answer within ([.0-9]+) s", reply.stderr)]
    assert reply.ok()["ips"][0]["address"] == "10.88.0.2/30"
    assert len(given) == 3 and sum(given) < 3.5


def test_a_holder_whose_port_has_given_way_still_gets_its_del_before_its_address_is_used(lab):
    fixed = bridge(ipam={"type": "static", "addresses": [{"address": "10.88.0.7/16", "gateway": "10.88.0.1"}]})
    conflist = wrapped(fixed, PORTMAP, scripted())
    lab.attached(conflist, "old", runtime=ports(8080)).destroy()

    lab.attached(conflist, "new", runtime=ports(8080))

    calls = [(call["verb"], call["env"]["CNI_CONTAINERID"]) for call in lab.calls()]
    assert calls == [("ADD", "old"), ("DEL", "old"), ("ADD", "new")]


def test_a_container_that_restarts_during_a_hang_loses_nothing_to_its_other_networks_teardown(lab):
    lab.plugins = newest_plugins()
    one, two = (wrapped(*native(bridge(number), PORTMAP), name=f"net{number}") for number in (70, 71))
    lab.attached(wrapped(bridge(), HANGS), "a").destroy()
    old = lab.attached(one, "b", runtime=ports(8080))
    lab.add(two, old, ifname="eth1", runtime=ports(8081)).ok()
    old.destroy()
    flush()
    collecting = lab.start([lab.executable, "cleanup"])
    wait_until(lambda: lab.calls("DEL"))
    lab.attached(one, "b", runtime=ports(8080))
    mapped = [rule for rule in lab.rules() if "8080" in rule]

    GO.touch()

    lab.finish(collecting).ok()
    assert mapped and [rule for rule in lab.rules() if "8080" in rule] == mapped


def test_a_lease_goes_though_its_netns_went_while_anothers_delegate_hung(lab):
    sh("ip link add dev0 type veth peer name dev1")
    lab.attached(wrapped(bridge(), HANGS), "a").destroy()
    stopping = lab.attached(wrapped({"type": "host-device", "device": "dev0", "ipam": ipam(77, False)}, name="hd"), "b")
    lab.records()[1].write_text(json.dumps(json.loads(lab.records()[1].read_text()) | {"state": "deleting"}))
    collecting = lab.start([lab.executable, "cleanup"])
    wait_until(lambda: lab.calls("DEL"))
    stopping.destroy(wait=False)

    GO.touch()

    lab.finish(collecting).ok()
    assert [item for item in lab.state() if "10.77" in item] == []


@pytest.mark.parametrize("holder", ["dead", "stopping"])
def test_an_add_waits_for_a_del_that_is_freeing_its_address_but_only_until_its_timeout(lab, holder):
    old = lab.attached(wrapped(ONE_ADDRESS, HANGS))
    if holder == "dead":
        old.destroy()
    deleting = lab.start_call("DEL", wrapped(ONE_ADDRESS, HANGS), old)
    wait_until(lambda: lab.calls("DEL"))
    assert "no IP addresses available" in lab.add(wrapped(ONE_ADDRESS, timeout=3), lab.container()).error()

    log = HOME / "log"
    adding = lab.start_call("ADD", wrapped(ONE_ADDRESS, logFile=str(log)), lab.container())
    wait_until(lambda: adding.poll() is not None or (log.exists() and "waiting" in log.read_text()))
    GO.touch()

    assert lab.finish(adding).ok()["ips"][0]["address"] == "10.88.0.2/30"
    lab.finish(deleting).ok()


def hanging_firewall(lab):
    """Its DEL runs under the lock of the address."""
    lab.plugins = HOME / "own"
    lab.plugins.mkdir()
    for name in ("macvlan", "static"):
        (lab.plugins / name).symlink_to(f"/usr/lib/cni/{name}")
    (lab.plugins / "firewall").symlink_to(HOME / "plugins/scripted")
    fixed = macvlan(ipam={"type": "static", "addresses": [{"address": "192.168.50.7/24"}]})
    return wrapped(fixed, scripted("firewall", DEL={"sleep": 100}), timeout=3)


@pytest.mark.parametrize("comes_next", ["cleanup", "an ADD that needs the address"])
def test_an_orphaned_delegate_is_ended_by_whoever_meets_its_lock_when_its_time_is_up(lab, comes_next):
    conflist = hanging_firewall(lab)
    dead = lab.attached(conflist)
    dead.destroy()
    victim = lab.start_call("DEL", conflist, dead)
    orphan = wait_until(lambda: lab.calls("DEL"))[0]["pid"]
    kill(victim)
    lab.script(DEL={})

    if comes_next == "cleanup":
        wait_until(lambda: lab.cli("cleanup").ok() and not lab.records(), 60)
    else:
        lab.attached({**conflist, "plugins": [{**conflist["plugins"][0], "timeout": 50}]})

    assert not is_running(orphan)


def test_neither_cleanup_nor_doctor_ends_an_orphan_that_still_has_time(lab):
    conflist = wrapped(macvlan(), HANGS)
    dead = lab.attached(conflist)
    victim = lab.start_call("DEL", conflist, dead)
    orphan = wait_until(lambda: lab.calls("DEL"))[0]["pid"]
    kill(victim)

    assert "a call is working on it" in lab.cli("cleanup", "--timeout", "1").ok()
    lab.cli("doctor")

    assert is_running(orphan)
    GO.touch()


def holds(child, inode):
    try:
        return any(os.stat(fd).st_ino == inode for fd in Path(f"/proc/{child.pid}/fd").iterdir())
    except FileNotFoundError:
        return holds(child, inode)


def is_waited_for(lock):
    """Whether some process is blocked on the flock of this open file."""
    status = os.fstat(lock.fileno())
    name = f" {os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino} "
    return any("-> FLOCK" in line and name in line for line in Path("/proc/locks").read_text().splitlines())


@pytest.mark.parametrize("command", ["repair", "apply"])
def test_a_command_that_waits_holds_no_netns(lab, command):
    lab.use_backend("legacy")
    conflist = wrapped(macvlan(), PORTMAP, hostLink={"allow": "any"})
    stopped = lab.attached(conflist, runtime=ports(8080))
    inode = os.stat(stopped.netns).st_ino
    (HOME / "net.conflist").write_text(json.dumps(wrapped(macvlan(), PORTMAP, hostLink={"allow": []})))
    flush()

    with open("/run/xtables.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        child = lab.start([lab.executable, command, *[HOME / "net.conflist"] * (command == "apply")])
        wait_until(lambda: is_waited_for(lock))

        assert not holds(child, inode)
        sh("umount", stopped.netns)


def test_a_netns_that_a_call_has_open_can_be_unmounted(lab):
    conflist = wrapped(macvlan(), scripted(CHECK={"wait_for": str(GO)}))
    container = lab.attached(conflist)
    checking = lab.start_call("CHECK", conflist, container)
    wait_until(lambda: lab.calls("CHECK"))

    sh("umount", container.netns)

    GO.touch()
    lab.finish(checking).ok()


def test_check_restores_the_rules_while_its_first_delegate_would_wait(lab):
    lab.plugins = newest_plugins()
    conflist = wrapped(bridge(), FIREWALL, PORTMAP)
    container = lab.attached(conflist, runtime=ports(8080))
    sh("iptables -t nat -F")

    with open("/var/lib/cni/networks/net/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        checking = lab.start_call("CHECK", conflist, container, runtime=ports(8080))
        wait_until(lambda: "--dport 8080" in sh("iptables -t nat -S"))
        assert checking.poll() is None

    lab.finish(checking).ok()
