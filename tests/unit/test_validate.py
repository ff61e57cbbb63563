"""What `validate` finds in the text of conflists. tests/cli/test_validate.py has what takes a host and its plugins."""

import json

import pytest

from cni_order.commands.conflist import lint
from cni_order.commands.conflist.forecast import forecast
from cni_order.commands.conflist.links import link_findings
from cni_order.commands.conflist.loading import load
from cni_order.commands.conflist.overlaps import overlaps
from cni_order.commands.conflist.placement import placement
from cni_order.commands.conflist.stock import pitfalls, refusals
from tests.lab.conflists import PORTMAP, bridge, macvlan, scripted, stock, wrapped
from tests.lab.validation import AUX, FAULTS_IN_THE_TEXT, SOUND_IN_THE_TEXT, alarms, leasing, two, wrapper, write_case


def validated(folder, case):
    """The findings of all the checks that read only the files, each once, as `--json` has them."""
    conflists = [load(str(path)) for path in write_case(case, folder)]
    findings = [finding for _, finding in overlaps(conflists)]
    for conflist in conflists:
        findings += [*lint.form(conflist), *lint.our_entry(conflist), *pitfalls(conflist)]
        findings += link_findings(conflist, has_nft=True)
        if conflist.is_whole:
            findings += [*placement(conflist), *refusals(conflist), *forecast(conflist)]
    keys = ("id", "severity", "message", "remedy")
    return [{key: getattr(finding, key) for key in keys} for finding in dict.fromkeys(findings)]


@pytest.mark.parametrize("fault", FAULTS_IN_THE_TEXT)
def test_a_fault_gives_its_one_finding(tmp_path, fault):
    case, expected = FAULTS_IN_THE_TEXT[fault]

    assert alarms(validated(tmp_path, case)) == [expected]


@pytest.mark.parametrize("case", SOUND_IN_THE_TEXT)
def test_a_config_that_works_raises_no_alarm(tmp_path, case):
    assert alarms(validated(tmp_path, SOUND_IN_THE_TEXT[case])) == []


def test_a_plugin_after_the_wrapper_must_be_told_its_interfaces_address(tmp_path):
    conflist = stock(wrapper(macvlan(), AUX, primary={"ifname": "aux0"}), PORTMAP)

    assert "error outside-wrapper" in alarms(validated(tmp_path, conflist))


@pytest.mark.parametrize(
    ("conflist", "forecast"),
    [
        (wrapped(scripted(), PORTMAP), "Nomad unknown, podman unknown, containerd unknown, CRI-O unknown"),
        (wrapped(macvlan(ipam={"type": "dhcp"})), "Nomad eth0, podman eth0, containerd eth0, CRI-O eth0"),
        (wrapped(macvlan(), scripted()), "Nomad eth0, podman eth0, containerd eth0, CRI-O eth0"),
        (wrapped(macvlan(ipam={})), "Nomad none, podman none, containerd none, CRI-O none"),
        (wrapped(scripted(), primary={"subnets": ["10.0.0.0/8"]}), "is unknown: it depends on what ADD leases"),
    ],
)
def test_an_address_that_cannot_be_foreseen_is_unknown(tmp_path, conflist, forecast):
    (finding,) = (finding for finding in validated(tmp_path, conflist) if finding["id"] == "reported-address")

    assert finding["message"].endswith(forecast)


GOOD_RANGE = {"subnet": "10.0.0.0/24"}
# Each with the key at fault, which is in plugins[0].delegates[0].
KEYS_AT_FAULT = [
    (wrapped(leasing(subnet="10.0.0.1/24")), "ipam.subnet"),
    (wrapped(leasing(ranges=[[GOOD_RANGE], [{"subnet": "fd00::/64", "rangeEnd": "x"}]])), "ipam.ranges[1][0].rangeEnd"),
    (wrapped(leasing(**GOOD_RANGE, routes=[{"dst": "0.0.0.0/0"}, {"dst": "default"}])), "ipam.routes[1].dst"),
    (wrapped(leasing(**GOOD_RANGE, resolvConf="/etc/resolv.conf")), "ipam.resolvConf"),
    (two(bridge(1), bridge(1, bridge="other")), "ipam.ranges[0][0].subnet"),
    ({"net.conflist": json.dumps(wrapped(macvlan())).replace('"master"', '"master": "x", "master"')}, "master"),
]


@pytest.mark.parametrize(("case", "key"), KEYS_AT_FAULT)
def test_a_message_starts_with_the_path_of_the_key_at_fault(tmp_path, case, key):
    (message,) = (finding["message"] for finding in validated(tmp_path, case) if finding["severity"] != "note")

    assert message.startswith(f"plugins[0].delegates[0].{key}: ")


def test_no_remedy_speaks_of_delegates_where_there_are_none(tmp_path):
    chained_too_early = stock(macvlan(), {"type": "cni-order"}, PORTMAP)
    one_pool_twice = {f"{name}.conflist": stock(macvlan(), name=name) for name in "ab"}

    remedies = [
        finding["remedy"] for case in (chained_too_early, one_pool_twice) for finding in validated(tmp_path, case)
    ]

    assert "move it before cni-order" in remedies and any("separate subnets" in remedy for remedy in remedies)
    assert [remedy for remedy in remedies if "delegates" in remedy] == []


@pytest.mark.parametrize(
    ("conflist", "note"), [(stock(macvlan()), "not-wrapped"), (wrapped(bridge(), PORTMAP), "podman-needs-ips")]
)
def test_advice_is_a_note(tmp_path, conflist, note):
    assert (note, "note") in [(finding["id"], finding["severity"]) for finding in validated(tmp_path, conflist)]
