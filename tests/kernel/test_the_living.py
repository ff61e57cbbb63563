"""What is alive keeps its rules, its lease and its interface, whatever a list, a path or a file's time says."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, native, ports, scripted, stock, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.namespaces import inside
from tests.lab.processes import KILLED, kill, killing_at, wait_for_name
from tests.lab.tools import newest_plugins

NOMAD = (bridge(), FIREWALL, PORTMAP)
LEASES = Path("/var/lib/cni/networks/net")
SWEEP = ("cleanup", "--network", "net", "--valid", "-")
FIRST = "IgnoreUnknown=1;IP=10.88.0.2"


def static(address, **keys):
    return bridge(ipam={"type": "static", "addresses": [{"address": f"{address}/16", "gateway": "10.88.0.1"}]}, **keys)


def naming(lab, text):
    return [item for item in lab.state() if re.search(text, item)]


@pytest.mark.parametrize("masquerades", [True, False])
@pytest.mark.parametrize("how", ["GC", "cleanup"])
def test_native_rules_of_a_dead_id_go_and_those_of_a_longer_id_with_its_address_stay(lab, how, masquerades):
    lab.plugins = newest_plugins()
    plugins = native(bridge(ipMasq=masquerades), PORTMAP)
    dead = lab.attached(stock(*plugins), "web1", runtime=ports(8080))
    dead.destroy()
    lab.delete(stock(*plugins), dead, runtime=None).ok()
    live = lab.attached(stock(*plugins), "web10", runtime=ports(8081), CNI_ARGS=FIRST)
    theirs = naming(lab, "web10")
    assert len(naming(lab, r"web1\b")) == 4 + masquerades

    (lab.gc(wrapped(*plugins), [live]) if how == "GC" else lab.cli(*SWEEP, stdin=b"web10")).ok()

    assert naming(lab, "web1") == theirs


@pytest.mark.parametrize("lease", ["kept", "released"])
def test_native_port_mappings_alone_are_found_and_another_networks_are_left(lab, lease):
    lab.plugins = newest_plugins()
    ours, other = (stock(*native(bridge(n, ipMasq=False), PORTMAP), name=name) for n, name in ((88, "net"), (70, "b")))
    lab.attached(other, "live-elsewhere", runtime=ports(8080))
    lab.attached(other, "dead-elsewhere", runtime=ports(8081)).destroy()
    before, dead = lab.rules(), lab.attached(ours, "dead", runtime=ports(8082))
    dead.destroy()
    if lease == "released":
        lab.delete(ours, dead, runtime=None).ok()

    assert "1 removed" in lab.cli(*SWEEP, stdin=b"live").ok()
    assert lab.rules() == before


@pytest.mark.parametrize("mode", [wrapped, chained])
def test_native_port_mappings_on_a_second_network_outlive_the_firsts_del_unless_it_is_chained(lab, mode):
    """portmap's own DEL takes the container's mappings on every network, and in chained mode we can't stop it."""
    lab.plugins = newest_plugins()
    one, other = (mode(*native(bridge(number, ipMasq=False), PORTMAP), name=f"n{number}") for number in (70, 71))
    container = lab.attached(one, runtime=ports(8080))
    lab.add(other, container, "eth1", ports(8081)).ok()

    lab.delete(other, container, "eth1").ok()

    assert (len(naming(lab, "8080}")), naming(lab, r"10\.71\.")) == (2 if mode is wrapped else 0, [])


@pytest.mark.parametrize("second", [wrapped, stock])
@pytest.mark.parametrize("rules", ["host-local", "static", "native"])
def test_a_repeated_del_of_eth1_spares_eth0_which_has_its_address_now(lab, rules, second):
    plugins = (static("10.88.0.2"), FIREWALL, PORTMAP) if rules == "static" else NOMAD
    if rules == "native":
        lab.plugins, plugins = newest_plugins(), native(*plugins)
    container, asked = lab.container(), None if rules == "static" else FIRST
    lab.add(wrapped(*plugins), container, "eth1", ports(8080)).ok()
    lab.delete(wrapped(*plugins), container, "eth1").ok()
    lab.add(second(*plugins), container, "eth0", ports(8080), CNI_ARGS=asked).ok()
    before = lab.state()

    lab.delete(wrapped(*plugins), container, "eth1").ok()

    assert (lab.state(), container.addresses()) == (before, ["10.88.0.2"])


@pytest.mark.parametrize("seconds", [5, 3600, -3600])
def test_a_dead_attachment_is_cleaned_whatever_time_its_lease_shows(lab, seconds):
    lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    before = lab.state()
    lab.attached(wrapped(*NOMAD), runtime=ports(8081)).destroy()
    os.utime(LEASES / "10.88.0.3", (0, time.time() + seconds))

    assert "1 removed" in lab.cli("cleanup").ok()
    assert lab.state() == before


@pytest.mark.parametrize("address", ["10.88.0.2", "10.88.0.9"], ids=["same address", "another address"])
@pytest.mark.parametrize("ipam", ["an old lease", "no lease"])
def test_a_later_unwrapped_life_that_left_no_newer_file_is_spared(lab, ipam, address):
    def plugins(ip):
        return (static(ip, macspoofchk=True) if ipam == "no lease" else bridge(macspoofchk=True)), FIREWALL, PORTMAP

    old = lab.attached(wrapped(*plugins("10.88.0.2")), runtime=ports(8080))
    old.destroy()
    (LEASES / "10.88.0.2").unlink(missing_ok=True)
    asked = None if ipam == "no lease" else f"IgnoreUnknown=1;IP={address}"
    new = lab.attached(stock(*plugins(address)), old.id, runtime=ports(8081), CNI_ARGS=asked)
    for lease in LEASES.glob("10.*"):
        os.utime(lease, (0, 1))
    its = f"^(?!file /var/lib/cni/cni-order).*({address}|8081|{new.result['interfaces'][1]['name']}|-mac)"
    theirs = naming(lab, its)

    lab.cli("cleanup").ok()

    assert naming(lab, its) == theirs
    new.destroy()
    lab.cli("cleanup").ok()
    assert lab.records() == []


@contextmanager
def held_by(lab, holder, container):
    """The netns has lost its path, and lives on."""
    if holder == "a thread":
        entered, done = threading.Event(), threading.Event()

        def stay():
            with inside(container.netns):
                entered.set()
                done.wait()

        (thread := threading.Thread(target=stay)).start()
        entered.wait()
        container.destroy(wait=False)
        try:
            yield f"/proc/{os.getpid()}/task/{thread.native_id}/ns/net"
        finally:
            done.set()
            thread.join()
        return
    command, path = {
        "a process": (["nsenter", f"--net={container.netns}"], "ns/net"),
        "an open file": (["sh", "-c", 'exec "$@" 7<"$0"', container.netns], "fd/7"),
        "a mount elsewhere": (
            ["unshare", "-m", "sh", "-c", 'touch /run/kept; mount --bind "$0" /run/kept; exec "$@"', container.netns],
            "root/run/kept",
        ),
    }[holder]
    child = lab.start([*command, "sleep", "600"])
    wait_for_name(child)
    container.destroy(wait=False)
    yield f"/proc/{child.pid}/{path}"
    child.kill()
    lab.finish(child)


@pytest.mark.parametrize("holder", ["a process", "a thread", "an open file", "a mount elsewhere"])
def test_a_netns_without_its_path_is_alive_until_its_last_holder_lets_go(lab, holder):
    empty, container = lab.state(), lab.attached(wrapped(macvlan()))
    before = lab.state()

    with held_by(lab, holder, container):
        assert lab.cli("cleanup").ok().endswith("0 removed, 0 failed, 1 live\n")
        lab.gc(wrapped(macvlan()), []).ok()
        assert (lab.cli("list", "--json").ok()[0]["state"], lab.state()) == ("live", before)

    lab.cli("cleanup").ok()
    assert lab.state() == empty


def test_a_del_reaches_a_macvlan_in_a_netns_that_has_lost_its_path(lab):
    before, container = lab.state(), lab.attached(wrapped(macvlan(), scripted()))

    with held_by(lab, "a process", container) as netns:
        lab.delete(wrapped(macvlan(), scripted()), container).ok()

        assert (lab.state(), "eth0" in sh("ip link", netns=netns)) == (before, False)


@pytest.mark.parametrize("listed", [None, []])
def test_gc_spares_the_living_that_its_list_lacks_and_tells_its_delegates_of_them(lab, listed):
    conflist = wrapped(*NOMAD, scripted())
    living = [lab.attached(conflist, "recorded"), lab.attached(stock(*NOMAD), "unwrapped", runtime=ports(8080))]
    living.append(lab.attached(stock(bridge(ipMasq=False)), "with-no-rules"))
    before = lab.state()
    lab.attached(conflist).destroy()

    reply = lab.invoke("GC", {**lab.netconf(conflist), "cniVersion": "1.1.0", "cni.dev/valid-attachments": listed})

    assert (reply.ok(), lab.state(), [one.links() for one in living]) == ("", before, [["eth0"]] * 3)
    assert "sparing net/recorded/eth0" in reply.stderr
    forwarded = lab.calls("GC")[0]["stdin"]["cni.dev/valid-attachments"]
    assert forwarded == [{"containerID": one.id, "ifname": "eth0"} for one in living]


@pytest.mark.parametrize("plugins", [NOMAD, (static("10.88.0.2"), FIREWALL, PORTMAP)], ids=["host-local", "static"])
def test_a_list_of_the_wrong_kind_of_id_costs_the_living_nothing_and_is_called_that(lab, plugins):
    lab.attached(stock(*plugins), "alloc-1", runtime=ports(8080))
    lab.attached(wrapped(macvlan(), hostLink={}), "alloc-2")
    before = lab.state()

    wrong, right = (lab.cli(*SWEEP, stdin=ids).ok() for ids in (b"node-1\nnode-2", b"alloc-1\nalloc-2\nalloc-3"))

    assert lab.state() == before
    for text in ("0 of the 2 listed IDs", "net/alloc-1: its address is in use", "still in a live netns", "2 live\n"):
        assert text in wrong
    assert ("2 of the 3 listed IDs" in right, "spared" in right, "2 live\n" in right) == (True, False, True)


@pytest.mark.parametrize("plugin", [bridge(), macvlan()], ids=["veth", "macvlan"])
def test_out_of_sight_a_trace_on_the_host_outweighs_a_wrong_list(lab, plugin):
    lab.attached(wrapped(plugin))
    before, hide = lab.state(), ["sh", "-c", 'umount -R /run/netns && exec "$@"', "sh"]

    reply = lab.cli(*SWEEP, stdin=b"node", prefix=["unshare", "--mount", "--pid", "--fork", "--mount-proc", *hide])

    assert ("still in a live netns" in reply.ok(), lab.state()) == (True, before)


def test_a_del_that_is_killed_halfway_is_partial_and_cleanup_finishes_it(lab):
    conflist = wrapped(*NOMAD, scripted())
    lab.attached(conflist, "a", runtime=ports(8080))
    before, container = lab.state(), lab.attached(conflist, "b", runtime=ports(8081))
    lab.script(DEL={"wait_for": "/run/lab/go"})
    victim = lab.start([lab.executable], lab.environment("DEL", container), lab.netconf(conflist))
    wait_until(lambda: lab.calls("DEL"))
    kill(victim)
    Path("/run/lab/go").touch()
    lab.check(conflist, container).error(3)  # It waits for the delegate to end.

    assert [row["state"] for row in lab.cli("list", "--json").ok()] == ["live", "partial"]
    lab.cli("cleanup").ok()
    assert (lab.state(), container.links()) == (before, [])


def test_a_link_that_was_cut_by_force_stays_cut(lab):
    container = lab.attached(wrapped(macvlan(), hostLink={}))

    lab.cli("cleanup", "--all", "--force").ok()
    lab.cli("repair").ok()

    assert (container.links(), lab.rules(), json.loads(lab.records()[0].read_text())["hostLink"]) == (
        ["eth0"],
        [],
        None,
    )


@pytest.mark.parametrize("added", [wrapped, stock])
def test_an_address_that_the_container_moved_to_its_own_bridge_is_not_taken_for_a_later_add(lab, added):
    # A netns with no link to any host counts in every lab's census, so no other test may use this subnet.
    plugins = (bridge(63), FIREWALL, PORTMAP)
    lab.attached(wrapped(*plugins), runtime=ports(8080))
    before, container = lab.state(), lab.attached(added(*plugins), runtime=ports(8081))
    container.sh("ip -batch -", stdin="link add own type bridge\naddr add 10.63.0.3/16 dev own\nlink del eth0")

    lab.delete(wrapped(*plugins), container).ok()

    assert lab.state() == before


@pytest.mark.parametrize("ifname", ["eth0", "eth1"])
def test_an_add_that_is_refused_for_a_later_unwrapped_life_takes_nothing_from_it(lab, ifname):
    old = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    old.destroy()
    (LEASES / "10.88.0.2").unlink()
    new = lab.attached(stock(*NOMAD), old.id, runtime=ports(8081))
    before = lab.state()

    lab.add(wrapped(*NOMAD), new, ifname).error(7)

    assert lab.state() == before


@pytest.mark.parametrize("at_the_path", ["the same container", "another, with that address on another network"])
def test_with_no_record_and_no_prev_result_a_lease_shows_whose_the_interface_is(lab, at_the_path):
    container = there = lab.attached(stock(macvlan()))
    if at_the_path != "the same container":
        lab.uplink("lan1")
        container.destroy()
        there = lab.container(name=container.name)
        lab.add(stock(macvlan(master="lan1"), name="other"), there).ok()

    lab.delete(wrapped(macvlan()), container, previous=None).ok()

    assert (there.links(), list(LEASES.glob("192.*"))) == ([] if there is container else ["eth0"], [])


def cut_short(lab, conflist, container, calls="vfork,clone,clone3", nth=1):
    """By default it is killed as it starts its first delegate. Its record has no interface yet."""
    assert lab.add(conflist, container, prefix=killing_at(calls, nth)).status == KILLED
    lab.check(conflist, container).error(3)  # It waits for a delegate that runs on.
    (record,) = (json.loads(path.read_text()) for path in lab.records())
    assert record["state"] == "adding"
    return record


def has(lab, container):
    return [item for item in lab.state() if "/attachments/" not in item], container.sh("ip -o -4 address")


@pytest.mark.parametrize("how", ["cleanup", "GC", "DEL"])
def test_an_add_that_was_cut_short_does_not_own_the_interface_that_another_network_made_since(lab, how):
    conflist, container = wrapped(bridge(macspoofchk=True)), lab.container()
    cut_short(lab, conflist, container)
    lab.add(stock(bridge(89, macspoofchk=True), name="other"), container).ok()
    before = has(lab, container)

    calls = {"GC": lambda: lab.gc(conflist, []), "DEL": lambda: lab.delete(conflist, container, previous=None)}
    calls.get(how, lambda: lab.cli("cleanup"))().ok()

    assert (has(lab, container), lab.records()) == (before, [])


@pytest.mark.parametrize("plugin", [bridge(), static("10.88.0.2")], ids=["host-local", "static"])
def test_nor_does_cleanup_take_one_that_a_later_unwrapped_add_may_have_made(lab, plugin):
    container = lab.container()
    record = cut_short(lab, wrapped(plugin), container)
    lab.records()[0].write_text(json.dumps({**record, "created": record["created"] - 2 * record["timeout"]}))
    lab.add(stock(plugin), container).ok()
    before = has(lab, container)

    said = lab.cli("cleanup").ok()

    assert has(lab, container) == before and "nothing shows that its ADD made eth0" in said
    container.destroy()
    lab.cli("cleanup").ok()
    assert (lab.records(), naming(lab, r"10\.88\.0\.2\b")) == ([], [])


def test_cleanup_takes_the_interface_of_a_delegate_that_ran_on_after_the_kill(lab):
    container = lab.container()
    cut_short(lab, wrapped(bridge()), container, "wait4,waitid")
    assert container.links() == ["eth0"]

    lab.cli("cleanup").ok()

    assert (container.links(), lab.records(), naming(lab, r"10\.88\.0\.2\b")) == ([], [], [])
