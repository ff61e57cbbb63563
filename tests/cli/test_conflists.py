"""validate and try."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ptp, scripted, stock, wrapped
from tests.lab.host import HOME, sh
from tests.lab.product import ROOT

EXAMPLES = sorted((ROOT / "netconf-examples").glob("*.conflist"))
AUX = bridge(30, ifname="aux0")


def files(*conflists):
    paths = [HOME / f"{number}.conflist" for number in range(len(conflists))]
    for path, conflist in zip(paths, conflists, strict=True):
        path.write_text(conflist if isinstance(conflist, str) else json.dumps(conflist))
    return paths


def test_the_examples_are_valid_together_and_nothing_is_changed(lab):
    for master in {name for path in EXAMPLES for name in re.findall(r'"master": "(.*?)"', path.read_text())}:
        sh(f"ip link add {master} type veth")
    before = lab.state()

    report = lab.cli("validate", *EXAMPLES).ok()

    assert {line.partition(":")[0] for line in report.splitlines()} == {"note", "ok"}
    assert lab.state() == before


def test_every_problem_comes_at_once_with_its_path(lab):
    lab.script_old_versions()
    conflist = wrapped(
        macvlan(),
        bridge(default=True, ifname="aux0"),
        ptp(88, ifname="aux1"),
        {"type": "absent"},
        PORTMAP,
        scripted("scripted-0.3.1", cniVersion="1.0.0"),
        scripted(ipam={"type": "nowhere"}),
        capabilities={},
        timeout="soon",
        primary={"ifname": "eth9"},
        host_link={},
    )

    reply = lab.cli("validate", *files(conflist))

    assert reply.status == 1
    assert sorted(line.split(": ")[2] for line in reply.stdout.splitlines()) == [
        "plugins[0].delegates[1]",
        "plugins[0].delegates[2].ipam.ranges[0][0].subnet",
        "plugins[0].delegates[3].type",
        "plugins[0].delegates[4].capabilities.portMappings",
        "plugins[0].delegates[5]",
        "plugins[0].delegates[6].ipam.type",
        "plugins[0].host_link",
        "plugins[0].primary.ifname",
        "plugins[0].timeout",
    ]


@pytest.mark.parametrize(
    ("conflists", "cause"),
    [
        (['{"name": "n",\n "plugins": [],\n}'], "line 2, column 15: a trailing comma"),
        (["{\n  // a network\n}"], "line 2, column 3: a comment"),
        (['{"name": "n", "name": "m", "type": "cni-order"}'], "name: stands twice"),
        ([{"name": "n"}], "plugins: is missing"),
        ([{**wrapped(macvlan()), "hostLink": {}}], "hostLink: is ignored here"),
        ([stock(bridge(), {"type": "cni-order"}, FIREWALL)], "plugins[1].type: without"),
        ([chained()], "nothing to order"),
        ([chained(bridge(), version="1.1.0")], "bridge lacks its cniVersion 1.1.0"),
        ([wrapped(bridge(ipMasqBackend="nftables"))], "too old"),
        ([wrapped(macvlan(), primary={"ifname": "eth9"})], "plugins[0].primary.ifname"),
        ([wrapped(macvlan(), primary={"subnets": ["10.0.0.0/8"]})], "plugins[0].primary.subnets"),
        ([wrapped(bridge(), hostLink={})], "already the gateway"),
        ([wrapped(macvlan(ipam={}), hostLink={})], "gets no IPv4 or IPv6 address"),
        ([wrapped(macvlan()), wrapped(bridge())], "is also the name in"),
        ([wrapped(ptp(1), AUX, name="a"), wrapped(ptp(2), AUX, name="b")], 'as "b.aux0" and "a.aux0" both will lease'),
        (
            [wrapped(macvlan(), hostLink={}, name="a"), wrapped(macvlan(master="lan1"), hostLink={}, name="b")],
            "host routes both",
        ),
    ],
)
def test_a_problem_is_named(lab, conflists, cause):
    reply = lab.cli("validate", *files(*conflists))

    assert reply.status == 1
    assert cause in reply.stdout


def test_a_shared_name_or_separate_ranges_make_one_subnet_safe(lab):
    shared = [wrapped(ptp(number), {**AUX, "name": "link"}, name=f"n{number}") for number in (1, 2)]
    split = [
        wrapped(macvlan(ipam={"type": "host-local", "subnet": "10.5.0.0/24", key: "10.5.0." + end}), name=key)
        for key, end in (("rangeEnd", "99"), ("rangeStart", "100"))
    ]

    assert "overlaps" not in lab.cli("validate", *files(*shared, *split)).ok()


@pytest.mark.parametrize(
    ("keys", "forecast"),
    [
        ({}, "Nomad eth0, podman eth0, containerd eth0, CRI-O eth0"),
        ({"secondaryAddresses": "report"}, "Nomad aux0, podman aux0, containerd eth0, CRI-O eth0"),
        ({"primary": {"subnets": ["10.30.5.0/24"]}}, "Nomad aux0, podman aux0, containerd none, CRI-O aux0"),
    ],
)
def test_it_says_whose_address_each_runtime_will_report(lab, keys, forecast):
    assert forecast in lab.cli("validate", *files(wrapped(macvlan(), AUX, **keys))).ok()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_try_runs_an_example_and_leaves_its_callers_host_as_it_was(lab, example):
    before = lab.state(), sh("sysctl net.ipv4.ip_forward"), Path("/proc/thread-self/mounts").read_text()

    report = lab.cli("try", example).ok()

    assert all(text in report for text in (" on eth0", "ok: CHECK", "ok: nothing is left"))
    assert (lab.state(), sh("sysctl net.ipv4.ip_forward"), Path("/proc/thread-self/mounts").read_text()) == before


def test_try_shows_what_the_stock_plugins_leave(lab):
    reply = lab.cli("try", "--verbose", *files(stock(bridge(macspoofchk=True), {"type": "tuning", "mtu": 1400})))

    left = [line for line in reply.stdout.splitlines() if line.startswith("left: ")]
    assert reply.status == 1
    assert all(any(word in line for line in left) for word in ("MASQUERADE", "macspoofchk", "/run/cni/tuning"))


def test_try_does_not_write_to_a_configs_own_folders(lab, tmp_path):
    delegate = macvlan(master="")
    delegate["ipam"]["dataDir"] = str(tmp_path / "leases")

    lab.cli(
        "try",
        *files(wrapped(delegate, dataDir=str(tmp_path / "data"), logFile=str(tmp_path / "log"), logLevel="debug")),
    ).ok()

    assert list(tmp_path.iterdir()) == []


def test_try_works_where_sysctls_are_read_only_as_in_a_container(lab):
    sh("mount --bind -o ro /proc/sys /proc/sys")

    assert "ok: nothing is left" in lab.cli("try", *files(wrapped(macvlan()))).ok()


def test_try_says_when_a_config_cannot_be_tried(lab):
    reply = lab.cli("try", *files(wrapped({"type": "host-device"})))

    assert (reply.status, reply.stdout) == (1, "")
    assert "can't be tried" in reply.stderr and "host-device" in reply.stderr


def test_try_reports_a_failed_add(lab):
    reply = lab.cli("try", *files(wrapped(macvlan(), scripted(ADD={"exit": 1}))))

    assert reply.status == 1
    assert "failed: ADD: delegates[1]" in reply.stdout
    assert "unknown: whether it fails on a real host too: scripted" in reply.stdout


def test_try_does_not_start_without_its_plugins(lab):
    reply = lab.cli("try", *files(wrapped(macvlan(ipam={"type": "absent"}))))

    assert (reply.status, reply.stdout) == (1, "")
    assert 'ipam.type: no plugin "absent"' in reply.stderr


@pytest.mark.parametrize(
    "conflist",
    [
        wrapped(macvlan(ipam={"type": "static", "routes": [{"dst": "0.0.0.0/0", "gw": "10.1.1.1"}]}), {"type": "sbr"}),
        wrapped(bridge(ipam={"type": "host-local"}, capabilities={"ipRanges": True})),
        wrapped({"type": "host-device", "device": "eth7"}),
        wrapped(bridge(), macvlan(master="br88", ifname="net1")),
        chained(bridge(), PORTMAP),
        {**wrapped(macvlan(), scripted(CHECK={"exit": 1})), "disableCheck": True},
    ],
    ids=["runtime's address", "runtime's ranges", "device", "bridge as master", "old portmap", "disableCheck"],
)
def test_try_raises_no_alarm_on_a_config_that_works(lab, conflist):
    reply = lab.cli("try", *files(conflist))

    own = [line for line in reply.stderr.splitlines() if "(sbr on eth0): " not in line]  # That plugin always chatters.
    assert (reply.status, own) == (0, []), reply
