"""`adopt`, on the real plugins. tests/runtimes/test_adopted.py has the runtimes' own caches."""

import base64
import json
import os
import re
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, ipam, macvlan, ports, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, wait_until
from tests.lab.processes import wait_for_name
from tests.lab.reloads import flush, troubles, watching
from tests.lab.traffic import reaches

BARE = stock(bridge(dual=True), FIREWALL, PORTMAP)
MAC = "02:00:5e:10:00:53"
JOB = [["NOMAD_NAMESPACE", "prod"], ["NOMAD_JOB_ID", "db1"], ["NOMAD_GROUP_NAME", "group"]]


def start(lab, port=8080, conflist=BARE, container_id=None, args=()):
    container = lab.attached(conflist, container_id, runtime=ports(port))
    container.entry = lab.cache(conflist, container, ports(port), args)
    return container


def begin_del(lab, container, port):
    """All but the last plugin's."""
    lab.delete(stock(FIREWALL, PORTMAP), container, runtime=ports(port), previous=container.result).ok()


def end_del(lab, container, port):
    lab.delete(stock(bridge(dual=True)), container, runtime=ports(port), previous=container.result).ok()
    container.entry.unlink()


def ids(reply):
    return {one["id"] for one in reply.json["findings"]}


def age_leases():
    for lease in Path("/var/lib/cni/networks").glob("*/*"):
        os.utime(lease, (0, 0))


def test_nothing_is_changed_before_adopt_or_after_forget_and_all_comes_back_between(lab, backend):
    start(lab, 8080, args=JOB), start(lab, 8081)
    rules = lab.rules()
    assert "cni-order adopt net" in lab.cli("doctor").ok()
    flush()

    assert (lab.cli("repair", "--json").ok()["changed"], lab.rules(), lab.cli("list", "--json").ok()) == ([], [], [])
    doctor = lab.cli("doctor", "--json")
    assert troubles(doctor) == {"rules-lost"} and "prod/db1" in doctor.stdout and "adopt net" in doctor.stdout
    assert not DATA_DIR.exists()

    assert lab.cli("adopt", "net").ok() == "changed: net is adopted, with 2 live attachments\n"
    assert troubles(lab.cli("doctor", "--json")) == {"repair-needed"}
    lab.cli("repair").ok()
    assert lab.rules() == rules
    assert ids(lab.cli("doctor", "--json")).isdisjoint({"not-adopted", "rules-lost", "repair-needed", "leaks"})

    lab.cli("adopt", "--forget", "net").ok()
    flush()
    lab.cli("repair").ok()
    assert (lab.rules(), lab.cli("adopt", "--json").ok(), lab.records()) == ([], [], [])


def test_the_commands_know_an_adopted_container_by_its_name(lab):
    container, other = start(lab, args=JOB), start(lab, 8081, stock(bridge(70), name="net-2"))
    lab.cli("adopt", "net", "idle").ok()

    (row,) = lab.cli("list", "--json").ok()
    shown = lab.cli("show", "prod/db1", "--json").ok()

    assert [row[key] for key in ("workload", "primary", "state", "adopted")] == ["db1/group", "10.88.0.2", "live", True]
    assert (shown["record"], shown["netns"], len(shown["ports"])) == (str(container.entry), container.netns, 2)
    assert any("10.88.0.2:80" in rule for rule in shown["rules"]) and lab.cli("show", other.id).status == 1
    assert lab.cli("adopt").ok().split() == ["NETWORK", "LIVE", "idle", "0", "net", "1"]
    metrics = lab.cli("metrics").ok()
    assert all(f'attachments{{network="{n}",state="live"}} {c}.0' in metrics for n, c in (("net", 1), ("idle", 0)))


@pytest.mark.parametrize("args", [["../net"], ["--forget"], ["n" * 300], ["net", ""]])
def test_a_wrong_call_adopts_nothing(lab, args):
    assert (lab.cli("adopt", *args).status, DATA_DIR.exists()) == (2, False)


def test_a_mistyped_name_is_told_what_there_is(lab):
    start(lab)

    assert "there are unwrapped containers on net" in lab.cli("adopt", "ent").stderr


def test_a_wrapped_container_is_known_by_its_record_and_one_from_before_the_wrapping_is_noted(lab):
    conflist = wrapped(*BARE["plugins"])
    old, new = start(lab), start(lab, 8081, conflist)
    (HOME / "conf").mkdir(), (HOME / "conf/net.conflist").write_text(json.dumps(conflist))

    findings = lab.cli("doctor", "--json", "--conf-dir", HOME / "conf").ok()["findings"]

    (note,) = (one["message"] for one in findings if one["id"] in ("started-unwrapped", "not-adopted"))
    assert note == f"net/{old.id}/eth0: started before net was wrapped"
    lab.cli("adopt", "net").ok()
    rows = {row["containerID"]: row.get("adopted") for row in lab.cli("list", "--json").ok()}
    assert rows == {old.id: True, new.id: None}


def changed(**keys):
    return lambda entry: json.dumps(entry | keys)


def config(text):
    return changed(config=base64.b64encode(text.encode()).decode())


DAMAGE = [
    lambda entry: "",
    lambda entry: json.dumps(entry)[:-9],
    lambda entry: "[]",
    lambda entry: json.dumps(entry["result"]),  # As the oldest libcni wrote it.
    lambda entry: json.dumps(entry) + " " * (5 << 20),
    changed(kind="cniCacheV2"),
    changed(containerId="another"),
    changed(containerId='x" -j ACCEPT'),
    changed(ifName=None),
    changed(netns="/run/\0"),
    changed(config="é"),
    config("{"),
    config('{"plugins": [{"type": "../sh"}]}'),
    changed(cniArgs=[7]),
    changed(capabilityArgs=[1]),
    changed(capabilityArgs={"portMappings": [{"hostPort": "80 -j ACCEPT", "containerPort": 80, "protocol": "tcp"}]}),
    changed(
        capabilityArgs={"portMappings": [{"hostPort": 80, "containerPort": 80, "protocol": "tcp", "hostIP": "here"}]}
    ),
    changed(capabilityArgs={"portMappings": [{"hostPort": 70000, "containerPort": 80, "protocol": "tcp"}]}),
    changed(capabilityArgs={"portMappings": [{"hostPort": 80, "containerPort": -1, "protocol": "tcp"}]}),
    changed(capabilityArgs={"portMappings": [{"hostPort": 80, "containerPort": 80}]}),
    changed(result={"ips": [{"address": "nonsense"}]}),
]


def test_an_entry_that_is_damaged_or_of_another_kind_is_reported_and_not_acted_on(lab):
    entry = start(lab).entry
    text, _ = entry.read_text(), lab.cli("adopt", "net").ok()
    flush()

    def outcome():
        report = lab.cli("repair", "--json").ok()
        return [one["id"] for one in report["findings"]], report["changed"]

    for number, damage in enumerate(DAMAGE):
        entry.write_text(damage(json.loads(text)))
        assert (number, outcome()) == (number, (["cache-unusable"], []))
    entry.write_text(text), entry.chmod(0o666)
    assert outcome() == (["cache-unusable"], [])
    entry.unlink(), os.mkfifo(entry)
    assert outcome() == (["cache-unusable"], []) and "cache-unusable" in ids(lab.cli("doctor", "--json"))
    assert (lab.rules(), lab.cli("list", "--json").ok()) == ([], [])


@pytest.mark.parametrize("plugin", [bridge(), macvlan()], ids=["bridge", "macvlan"])
@pytest.mark.parametrize("successor", [None, "in its netns", "with its MAC"])
def test_a_stale_entry_is_passed_over(lab, plugin, successor):
    conflist = stock(plugin, {**PORTMAP, "snat": False})
    dead = start(lab, conflist=conflist)
    mac = dead.result["interfaces"][-1]["mac"]
    lab.delete(conflist, dead).ok(), dead.destroy()
    if successor:
        lab.add(conflist, container := lab.container(name=dead.name)).ok()
        container.sh(f"ip link set eth0 address {mac}" if successor == "with its MAC" else "true")
    lab.cli("adopt", "net").ok()
    before = lab.state()

    assert lab.cli("repair", "--json").ok() == {"findings": [], "changed": []}
    assert (lab.state(), lab.cli("list", "--json").ok(), troubles(lab.cli("doctor", "--json"))) == (before, [], set())


@pytest.mark.parametrize("plugin", [bridge(), macvlan()], ids=["bridge", "macvlan"])
def test_a_container_lives_on_without_its_netns_path(lab, plugin):
    container = start(lab, conflist=stock(plugin, PORTMAP))
    task = lab.start(["nsenter", f"--net={container.netns}", "sleep", "999"])
    wait_for_name(task)
    container.destroy(wait=False), lab.cli("adopt", "net").ok(), age_leases()
    before = lab.state()
    flush()

    lab.cli("repair").ok(), lab.cli("cleanup").ok()

    assert lab.state() == before


@pytest.mark.parametrize("path", [None, "c1"], ids=["another path", "the same path"])
def test_a_stale_entry_isnt_taken_for_a_successor_with_its_mac_and_address(lab, path):
    static = {"type": "static", "addresses": [{"address": "192.168.50.153/24"}]}
    conflist = stock(macvlan(mac=MAC, ipam=static), {**PORTMAP, "snat": False})
    start(lab, 8080, conflist).destroy(), flush()
    wait_until(lambda: MAC not in sh("bridge fdb show"))
    new = lab.container(name=path)
    new.result = lab.add(conflist, new, runtime=ports(9090)).ok()
    entry = lab.cache(conflist, new, ports(9090))

    assert troubles(lab.cli("doctor", "--json")) == set()
    lab.cli("adopt", "net").ok()
    assert lab.cli("repair", "--json").ok() == {"findings": [], "changed": []}

    lab.delete(conflist, new).ok(), entry.unlink()
    lab.add(wrapped(macvlan(mac=MAC)), new, CNI_ARGS="IgnoreUnknown=1;IP=192.168.50.153").ok()


def test_nothing_is_restored_while_a_plugin_runs_for_the_container(lab):
    container = start(lab)
    lab.cli("adopt", "net").ok()
    begin_del(lab, container, 8080)
    half_done = lab.state()
    reading, writing = os.pipe()
    # It waits for its config.
    waiting = ["sh", "-c", 'exec "$0" <"$1"', f"{lab.plugins}/bridge", f"/proc/{os.getpid()}/fd/{reading}"]
    plugin = lab.start(waiting, lab.environment("DEL", container))
    wait_until(lambda: Path(f"/proc/{plugin.pid}/comm").read_text() == "bridge\n")

    repair, doctor = lab.cli("repair", "--json"), lab.cli("doctor", "--json")

    assert (ids(repair), troubles(doctor), lab.state()) == ({"container-busy"}, set(), half_done)
    os.close(reading), os.close(writing)


@pytest.mark.parametrize("reused", [False, True], ids=["address free", "address reused"])
def test_what_came_back_under_a_del_goes_again(lab, backend, reused):
    start(lab, 8081), lab.cli("adopt", "net").ok()
    before, container = lab.state(), start(lab)
    begin_del(lab, container, 8080)
    assert lab.cli("repair", "--json").ok()["changed"]  # Between two plugins, nothing shows that a DEL is under way.
    end_del(lab, container, 8080)
    if reused:
        successor = lab.attached(BARE, runtime=ports(8082), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.3")
        lab.cache(BARE, successor, ports(8082))
    assert lab.cli("repair", "--check").status == 1

    assert lab.cli("repair").ok() == "removed: what was restored for containers that have stopped since\n"

    if reused:
        assert lab.cli("repair", "--check").status == 0 and sum("D -s 10.88.0.3/32" in one for one in lab.rules()) == 1
        lab.delete(BARE, successor).ok(), next(Path("/var/lib/cni/results").glob(f"*{successor.id}*")).unlink()
    assert (lab.state(), os.listdir("/run/cni-order/restored")) == (before, [])


@pytest.mark.parametrize("reused", [False, True], ids=["address free", "address reused"])
def test_it_goes_again_though_the_container_has_started_again(lab, reused):
    start(lab, 8081), lab.cli("adopt", "net").ok()
    first = start(lab)
    begin_del(lab, first, 8080), lab.cli("repair").ok(), end_del(lab, first, 8080), first.destroy()
    start(lab, container_id=first.id)
    if reused:
        lab.cache(BARE, lab.attached(BARE, runtime=ports(8082), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.3"), ports(8082))

    lab.cli("repair").ok()

    assert [one for one in lab.rules() if "10.88.0.3" in one and (not reused or "8080" in one)] == []
    assert lab.cli("repair", "--json").ok() == {"findings": [], "changed": []}
    assert sum("10.88.0.4:80" in one for one in lab.rules()) == 2


def test_the_lease_of_an_add_under_way_is_not_taken_back(lab):
    """As in `podman network reload`, long after a repair."""
    container = start(lab, conflist=(conflist := stock(bridge(), FIREWALL, PORTMAP)))
    lab.cli("adopt", "net").ok(), flush(), lab.cli("repair").ok()
    os.utime(next(Path("/run/cni-order/restored").iterdir()), (0, 0))
    lab.delete(conflist, container).ok(), container.entry.unlink()
    env = lab.environment("ADD", container, CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")
    lab.finish(lab.start([f"{lab.plugins}/host-local"], env, lab.netconf(conflist))).ok()

    lab.cli("repair").ok()

    assert Path("/var/lib/cni/networks/net/10.88.0.2").exists()


def test_nothing_is_taken_back_once_the_network_is_forgotten(lab):
    container = start(lab)
    lab.cli("adopt", "net", "other").ok(), flush(), lab.cli("repair").ok(), lab.cli("adopt", "--forget", "net").ok()
    container.destroy(), container.entry.unlink()

    assert lab.cli("repair", "--json").ok()["changed"] == []


@pytest.mark.parametrize("trouble", ["the cache is no folder", "a dataDir is a file"])
def test_trouble_with_the_cache_holds_up_no_recorded_container(lab, trouble):
    lab.cli("adopt", "net").ok()
    if trouble == "the cache is no folder":
        Path("/var/lib/cni/results").touch()
    else:
        lab.cache(stock(bridge(ipam={"type": "host-local", "dataDir": str(lab.executable)})), start(lab))
    lab.attached(wrapped(bridge(70), FIREWALL, PORTMAP, name="own"), runtime=ports(8081))
    flush()

    lab.cli("repair"), lab.cli("cleanup").ok()

    assert any("10.70.0.2:80" in one for one in lab.rules())


def test_watch_doesnt_back_off_because_containers_stop(lab):
    """A DEL with no netns leaves the masquerade rules, which were restored."""
    conflist = stock(bridge())
    going = [start(lab, conflist=conflist) for _ in range(7)]
    lab.cli("adopt", "net").ok(), flush(), lab.cli("repair").ok()
    with watching(lab) as watch:
        for one in going:
            one.destroy(), lab.delete(conflist, one, CNI_NETNS="").ok(), one.entry.unlink()
            wait_until(lambda one=one: not any(one.id in rule for rule in lab.rules()), 60, pause=0.2)

        assert "removed" in watch.printed and "keeps undoing" not in watch.printed


def test_a_live_container_loses_nothing_when_the_cache_is_emptied(lab):
    container = start(lab)
    lab.cli("adopt", "net").ok(), flush(), lab.cli("repair").ok(), age_leases()
    container.entry.unlink()
    before = lab.state()

    lab.cli("repair").ok(), lab.cli("cleanup").ok()

    assert lab.state() == before


def test_watch_follows_an_adoption_and_a_container_whose_add_met_a_flush(lab):
    start(lab, 8081)
    with watching(lab):
        lab.cli("adopt", "net").ok()
        first = lab.rules()
        late = lab.attached(BARE, runtime=ports(8080))
        both = lab.rules()
        flush()
        wait_until(lambda: lab.rules() == first, 60, pause=0.2)

        lab.cache(BARE, late, ports(8080))

        wait_until(lambda: lab.rules() == both, 60, pause=0.2)


def test_cleanup_takes_what_is_dead_and_old_enough_on_adopted_networks_alone(lab):
    own = stock(bridge(ipam=ipam(88, dual=False) | {"dataDir": "/run/cni/own"}), FIREWALL, PORTMAP)
    start(lab, 8081, own), start(lab, 8082, stock(bridge(70), name="other")).destroy()
    lab.cli("adopt", "net").ok()
    before, dead = lab.state(), start(lab, 8080, own)
    dead.destroy()
    leaked = lab.state()

    assert lab.cli("cleanup").ok().endswith("2 live\n") and lab.state() == leaked
    age_leases(), os.utime("/run/cni/own/net/10.88.0.3", (0, 0))
    lab.cli("cleanup").ok()

    assert [line for line in lab.state() if line not in before] == [f"file {dead.entry}"]
    assert set(before) <= set(lab.state())


def test_nomads_own_accept_rule_comes_back_on_its_built_in_bridge_alone(lab):
    firewall = {**FIREWALL, "iptablesAdminChainName": "NOMAD-ADMIN"}
    start(lab, 8080, stock(bridge(dual=True), firewall, name="nomad"))
    start(lab, 8081, stock(bridge(70), firewall, name="copy"))
    lab.cli("adopt", "nomad", "copy").ok(), flush()

    lab.cli("repair").ok()

    accepts = [sh(f"{tool} -S NOMAD-ADMIN").splitlines()[1:] for tool in ("iptables", "ip6tables")]
    assert accepts == [[f"-A NOMAD-ADMIN -d {net} -o br88 -j ACCEPT"] for net in ("10.88.0.0/16", "fd00:88::/64")]


@pytest.mark.parametrize("plugin", [bridge, macvlan])
def test_an_add_is_refused_the_address_of_a_live_cached_container_and_takes_nothing_from_it(lab, plugin):
    elsewhere = plugin()
    elsewhere["ipam"]["dataDir"] = "/run/cni"
    holder = start(lab, conflist=stock(elsewhere, FIREWALL, PORTMAP, name="bare"))
    before, conflist = lab.state(), wrapped(plugin(), FIREWALL, PORTMAP)
    container = lab.container()

    message = lab.add(conflist, container, runtime=ports(8081)).error(7)

    assert re.match(rf"{holder.addresses()[0]} was leased while bare/{holder.id}/eth0", message)
    lab.delete(conflist, container, runtime=ports(8081)).ok()
    assert (lab.state(), container.links()) == (before, [])
    address = holder.addresses()[0]
    holder.destroy()
    wait_until(lambda: holder.result["interfaces"][-1]["mac"] not in sh("bridge fdb show"))
    lab.add(conflist, container, CNI_ARGS=f"IgnoreUnknown=1;IP={address}").ok()


def test_a_former_address_that_a_cached_container_has_now_is_done_without(lab):
    old = lab.attached(conflist := wrapped(bridge()))
    old.destroy()
    (record,) = lab.records()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    record.write_text(record.read_text().replace(boot, "an earlier boot")), lab.cli("cleanup").ok()
    start(lab, conflist=stock(bridge(ipam=ipam(88, dual=False) | {"dataDir": "/run/cni"}), name="bare"))

    assert lab.attached(conflist, old.id).addresses() == ["10.88.0.3"]


def test_the_same_address_on_another_bridge_is_not_refused(lab):
    start(lab, conflist=stock(bridge(bridge="other", isGateway=False), name="bare"))

    assert lab.attached(wrapped(bridge())).addresses() == ["10.88.0.2"]


def test_two_live_containers_with_one_port_on_different_addresses_keep_their_order(lab, servers):
    conflist = stock(bridge(default=True), PORTMAP)
    bound = {"portMappings": [{**mapping, "hostIP": "192.168.50.1"} for mapping in ports(8080)["portMappings"]]}
    for runtime in (bound, ports(8080)):
        container = lab.attached(conflist, runtime=runtime)
        lab.cache(conflist, container, runtime)
        if runtime is bound:
            servers.listen(container.netns, 80)
    lab.cli("adopt", "net").ok()
    sh("iptables -t nat -F")

    lab.cli("repair").ok()

    assert reaches(lab.lan.netns, "192.168.50.1", 8080) == "192.168.50.254"
