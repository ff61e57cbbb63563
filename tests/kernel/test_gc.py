from pathlib import Path

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, bridge, macvlan, ports, scripted, stock, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.product import ROOT

NOMAD = (bridge(dual=True, macspoofchk=True), FIREWALL, PORTMAP, BANDWIDTH)
AUX = bridge(30, ifname="aux0", name="hostlink")


def gc(lab, conflist, **keys):
    return lab.invoke("GC", {**lab.netconf(conflist), "cniVersion": "1.1.0", **keys})


def test_gc_of_one_network_spares_another_that_shares_its_host_bridge(lab):
    one, other = (wrapped(macvlan(start=start), AUX, name=f"vlan{start}") for start in (20, 30))
    kept = lab.attached(one)
    lab.attached(other).destroy()
    lab.attached(stock(AUX, name="hostlink"))
    before = lab.state()
    lab.attached(one).destroy()

    lab.gc(one, [kept]).ok()

    assert lab.state() == before


@pytest.mark.parametrize("name", ["net", "n" * 200], ids=["whole comments", "cut comments"])
def test_marked_rules_with_no_record_go_unless_their_container_is_listed(lab, backend, name):
    live = lab.attached(stock(*NOMAD, name=name), runtime=ports(8080))
    lab.attached(stock(bridge(70), name="elsewhere")).destroy()
    before = lab.rules()
    leaked = lab.attached(stock(*NOMAD, name=name), runtime=ports(8081))
    leaked.destroy()

    lab.gc(wrapped(*NOMAD, name=name), [live]).ok()

    # A cut comment doesn't give the whole ID, which is all that ties macspoofchk's rules to the network.
    assert [
        rule for rule in lab.rules() if name == "net" or not (rule.startswith("nft") and leaked.id in rule)
    ] == before
    assert sum("link bwp" in item for item in lab.state()) == 1


def test_an_id_that_starts_with_a_listed_one_is_another_container(lab):
    live, dead = (lab.attached(stock(bridge()), container_id) for container_id in ("web", "web2"))
    dead.destroy()

    lab.gc(wrapped(bridge()), [live]).ok()

    assert {rule.split('\\"')[3] for rule in lab.rules() if "id:" in rule} == {"web"}


def test_forwarding_rules_stay_for_a_listed_container_that_has_a_leaks_address(lab):
    plugins = (bridge(), FIREWALL)
    old = lab.attached(stock(*plugins))
    old.destroy()
    lab.delete(stock(*plugins), old).ok()
    new = lab.attached(stock(*plugins), CNI_ARGS="IgnoreUnknown=1;IP=10.88.0.2")

    lab.gc(wrapped(*plugins), [new]).ok()

    assert sum("CNI-FORWARD" in rule and "10.88.0.2" in rule for rule in lab.rules()) == 2
    assert not any(old.id in rule for rule in lab.rules())


def test_native_rules_with_no_record_go_by_their_mark_and_address(lab):
    sh("nft", "-f", ROOT / "tests/data/1.9.1-native.nft")
    theirs = [rule for rule in lab.rules() if '"10.89.0.2"' not in rule and '"fd00:89::2"' not in rule]

    lab.gc(wrapped(scripted(), name="mynet"), []).ok()

    assert lab.rules() == theirs


@pytest.mark.parametrize("keys", [{"cni.dev/valid-attachments": None}, {"cni.dev/attachments": []}])
def test_either_key_gives_the_list_and_null_is_empty(lab, keys):
    lab.attached(wrapped(macvlan())).sh("ip link del eth0")  # With no list, a live netns would keep it.

    gc(lab, wrapped(macvlan()), **keys).ok()

    assert lab.records() == []


def test_with_no_list_only_what_is_provably_dead_goes(lab):
    conflist = wrapped(bridge(), scripted())
    lab.attached(conflist)
    lab.attached(stock(bridge()))
    before = lab.state()
    lab.attached(conflist).destroy()

    gc(lab, conflist).ok()

    assert (lab.state(), lab.calls("GC")) == (before, [])


@pytest.mark.parametrize("listed", ["all", [{"containerID": "a"}], ["a"]])
def test_a_malformed_list_collects_nothing(lab, listed):
    lab.attached(wrapped(macvlan()))

    assert "cni.dev/valid-attachments" in gc(lab, wrapped(macvlan()), **{"cni.dev/valid-attachments": listed}).error(7)
    assert len(lab.records()) == 1


def test_gc_is_forwarded_with_each_chains_own_ifname_and_never_under_a_shared_name(lab):
    lab.script_old_versions()
    conflist = wrapped(
        scripted(),
        scripted("scripted-1.0.0"),
        scripted(ifname="aux0"),
        scripted(ifname="aux1", name="shared"),
        scripted(ifname="aux2", name="net"),
    )
    container = lab.container("c1")

    lab.gc(conflist, [container]).ok()

    assert [
        (call["type"], call["stdin"]["name"], call["stdin"]["cni.dev/valid-attachments"]) for call in lab.calls("GC")
    ] == [
        ("scripted", "net", [{"containerID": "c1", "ifname": "eth0"}]),
        ("scripted", "net.aux0", [{"containerID": "c1", "ifname": "aux0"}]),
    ]


def test_gc_goes_on_past_errors_and_reports_them_together(lab):
    failing = wrapped(macvlan(), scripted(DEL={"exit": 1}))
    stuck = [lab.attached(failing) for _ in range(2)]
    for container in (*stuck, lab.attached(wrapped(macvlan()))):
        container.destroy()

    message = lab.gc(wrapped(scripted(GC={"exit": 1, "stdout": {"code": 100, "msg": "no GC today"}})), []).error()

    assert all(text in message for text in (stuck[0].id, stuck[1].id, "no GC today"))
    assert len(lab.records()) == 2


def test_an_add_in_progress_is_never_collected(lab):
    conflist = wrapped(bridge(), scripted(ADD={"wait_for": "/run/lab/go"}))
    container = lab.container()
    adding = lab.start([lab.executable], lab.environment("ADD", container), lab.netconf(conflist))
    wait_until(lambda: lab.calls("ADD"))
    before = lab.state()

    lab.gc(conflist, []).ok()
    lab.cli("cleanup", "--network", "net", "--valid", "-", "--force").ok()

    assert lab.state() == before
    assert lab.calls("GC")[0]["stdin"]["cni.dev/valid-attachments"] == [{"containerID": container.id, "ifname": "eth0"}]
    Path("/run/lab/go").touch()
    lab.finish(adding).ok()


def test_a_damaged_record_is_collected_from_the_given_config(lab):
    conflist = wrapped(bridge(), FIREWALL, AUX)
    kept = lab.attached(conflist)
    before = lab.state()
    container = lab.attached(conflist)
    container.destroy()
    next(path for path in lab.records() if container.id in str(path)).write_text("")

    lab.gc(conflist, [kept]).ok()

    assert lab.state() == before
