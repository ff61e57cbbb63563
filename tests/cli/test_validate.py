"""validate's findings: none on a config that works, and one with its remedy on a config that won't.

These cases need the command, the host or its plugins. tests/unit/test_validate.py has the rest.
"""

import os
import shutil

import pytest

from tests.lab.conflists import (
    BANDWIDTH,
    FIREWALL,
    PORTMAP,
    bridge,
    chained,
    ipam,
    macvlan,
    ptp,
    scripted,
    stock,
    wrapped,
)
from tests.lab.host import HOME
from tests.lab.tools import fetched, newest_plugins
from tests.lab.validation import AUX, FAULTS_IN_THE_TEXT, ISOLATING, alarms, leasing, two, without, wrapper, write_case


def validated(lab, case, *flags):
    """The findings of `validate --json` for a case, whose exit status must agree with them."""
    reply = lab.cli("validate", "--json", *flags, *write_case(case, HOME))
    assert reply.json["changed"] == [] and reply.stderr == ""
    assert reply.status == any(finding["severity"] == "error" for finding in reply.json["findings"])
    return reply.json["findings"]


def with_priority(number, **keys):
    return bridge(number, ipam={**ipam(number, False), "routes": [{"dst": "0.0.0.0/0", "priority": number}]}, **keys)


FAULTS = {
    "not JSON": ({"net.conflist": "{"}, "error conflist-unreadable"),
    "no such master": (wrapped(macvlan(master="lan9")), "warning master-missing"),
    "no such plugin": (wrapped(macvlan(), {"type": "absent"}), "error plugin-missing"),
    "a drop-in": ({"net.conflist": wrapped(macvlan()), "net/a.conf": {"type": "tuning"}}, "warning drop-in"),
    "a drop-in after chained mode": ({"net.conflist": chained(macvlan()), "net/a.conf": PORTMAP}, "warning drop-in"),
    "a broken drop-in": ({"net.conflist": wrapped(macvlan()), "net/a.conf": "{"}, "warning drop-in"),
    "priority on old plugins": (wrapped(with_priority(1), with_priority(2, ifname="net1")), "error plugin-too-old"),
    "masqAll on old plugins": (wrapped(bridge(), {**PORTMAP, "masqAll": True}), "warning plugin-too-old"),
    "cniVersions too new": ({**chained(macvlan()), "cniVersions": ["1.1.0"]}, "warning plugin-version"),
    # One for each group of checks that the command must call, beside those that the other tests here reach.
    **{
        name: FAULTS_IN_THE_TEXT[name]
        for name in ("a list as .conf", "a plugin's own name", "two gateways on one bridge")
    },
}
WORKING = {
    "not wrapped": stock(bridge(), FIREWALL, PORTMAP),
    "drop-ins turned off": {
        "net.conflist": {**wrapped(macvlan()), "loadOnlyInlinedPlugins": True},
        "net/a.conf": ISOLATING,
    },
    "isolation inside": wrapped(bridge(), ISOLATING),
    "a master that a bridge makes": wrapped(bridge(), macvlan(master="br88", ifname="net1")),
    "VLANs of one bridge": two(bridge(1, bridge="br", vlan=1), bridge(2, bridge="br", vlan=2)),
    "IPv6 subnets on one bridge": two(
        *(bridge(bridge="br", ipam={"type": "host-local", "subnet": f"fd00:{n}::/64"}) for n in (1, 2))
    ),
    "a vendor's own keys": wrapped(
        scripted(
            mtu="9001",
            backend="nftables",
            interface="x",
            master="x",
            ipam={"type": "host-local", "subnet": "usePodCidr"},
        )
    ),
}
REFUSED = {
    "bandwidth first": wrapped(BANDWIDTH, bridge()),
    "ptp with no ipam": wrapped(ptp(ipam={})),
    "another plugin's mode": wrapped(macvlan(mode="l2")),
    "an address with no length": wrapped(macvlan(ipam={"type": "static", "addresses": [{"address": "10.0.0.4"}]})),
    "a route to a word": wrapped(leasing(subnet="10.0.0.0/24", routes=[{"dst": "default"}])),
    "ranges in one list": wrapped(leasing(ranges=[{"subnet": "10.0.0.0/24"}])),
}
RUNNING = {
    "a default route before": stock(macvlan(), wrapper(bridge(default=True, ifname="net1"))),
    "a default route that sbr moved before": stock(
        macvlan(), {"type": "sbr"}, wrapper({"type": "tuning"}, bridge(default=True, ifname="net1"))
    ),
    "firewall after, for the primary": stock(wrapper(macvlan(), AUX, primary={"ifname": "aux0"}), FIREWALL),
}


@pytest.mark.parametrize("case", [*REFUSED, *RUNNING])
def test_it_fails_just_when_add_does(lab, case):
    conflist = {**REFUSED, **RUNNING}[case]

    errors = [alarm for alarm in alarms(validated(lab, conflist)) if alarm.startswith("error")]

    assert [len(errors), lab.add(conflist, lab.container()).status] == [case in REFUSED] * 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_its_one_finding(lab, fault):
    files, expected = FAULTS[fault]

    assert alarms(validated(lab, files)) == [expected]


@pytest.mark.parametrize("case", WORKING)
def test_a_config_that_works_raises_no_alarm(lab, case):
    assert alarms(validated(lab, WORKING[case])) == []


def test_newer_plugins_can_do_what_older_ones_are_refused(lab):
    conflist = wrapped(with_priority(1), ISOLATING, with_priority(2, ifname="net1"), version="0.4.0")
    found = []
    for suite in ("bullseye", "testing"):
        lab.plugins = fetched(f"containernetworking-plugins-{suite}/usr/lib/cni")
        found.append(alarms(validated(lab, conflist)))

    assert found == [["error plugin-too-old"] * 2, []]


@pytest.mark.parametrize(("policy", "text"), [("same-bridge", b"ingressPolicy"), ("isolated", b"same-bridge|isolated")])
def test_a_plugin_that_speaks_the_latest_version_may_still_lack_a_setting(lab, policy, text):
    """As release 1.0 lacks the first, and 1.6 the second."""
    conflist = wrapped(bridge(), {**FIREWALL, "ingressPolicy": policy})
    lab.plugins = shutil.copytree(newest_plugins(), HOME / "copies", copy_function=os.symlink)
    assert alarms(validated(lab, conflist)) == []

    firewall = lab.plugins / "firewall"
    older = firewall.read_bytes().replace(text, b"x" * len(text))
    firewall.unlink()
    firewall.write_bytes(older)
    firewall.chmod(0o755)

    assert alarms(validated(lab, conflist)) == ["error plugin-too-old"]


def test_a_spoof_check_that_would_be_ignored_is_named(lab):
    lab.plugins = fetched("containernetworking-plugins-bullseye/usr/lib/cni")

    assert alarms(validated(lab, wrapped(bridge(macspoofchk=True), version="0.4.0"))) == ["warning plugin-too-old"]


def test_a_script_in_a_plugins_place_is_not_called_old(lab):
    real, lab.plugins = newest_plugins(), HOME / "scripts"
    lab.plugins.mkdir()
    for name in ("bridge", "host-local", "firewall"):
        (lab.plugins / name).write_text(f'#!/bin/sh\n: "$CNI_CONTAINERID"\nexec {real / name}\n')
        (lab.plugins / name).chmod(0o755)

    assert "error plugin-too-old" not in alarms(validated(lab, wrapped(bridge(), ISOLATING)))


def test_what_only_a_drop_in_breaks_is_a_warning(lab):
    files = {"net.conflist": wrapped(macvlan()), "net/a.conf": ptp()}

    assert "warning chain-order" in (found := alarms(validated(lab, files)))
    assert not any(alarm.startswith("error") for alarm in found)


def test_isolation_with_no_bridge_in_a_drop_in_holds_on_no_runtime(lab):
    files = {"net.conflist": wrapped(ptp()), "net/a.conf": ISOLATING}

    assert alarms(validated(lab, files)) == ["error outside-wrapper", "warning drop-in"]


def test_isolation_holds_inside_and_is_lost_where_validate_says_so(lab):
    after = stock(wrapper(macvlan(), bridge(1, ifname="net1")), ISOLATING)
    (finding,) = (one for one in validated(lab, after) if one["severity"] == "error")

    lab.attached(after)
    lab.attached(wrapped(bridge(2), ISOLATING, name="inside"))

    assert "move it inside" in finding["remedy"]
    assert [any(f"-o {name} " in rule and "DROP" in rule for rule in lab.rules()) for name in ("br1", "br2")] == [
        False,
        True,
    ]


def test_a_file_that_multus_will_name_is_given_one(lab):
    assert alarms(validated(lab, without(wrapped(macvlan()), "name"), "--name", "lan")) == []
