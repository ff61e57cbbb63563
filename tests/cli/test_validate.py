"""validate's findings: none on a config that works, and one with its remedy on a config that won't."""

import json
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

ISOLATING = {**FIREWALL, "ingressPolicy": "same-bridge"}
AUX = bridge(30, ifname="aux0")
ONE = {"cniVersion": "1.0.0", "name": "net", **wrapped(macvlan())["plugins"][0]}


def wrapper(*delegates, **keys):
    return wrapped(*delegates, **keys)["plugins"][0]


def without(conflist, key):
    return {name: value for name, value in conflist.items() if name != key}


def leasing(**keys):
    return macvlan(ipam={"type": "host-local", **keys})


def validated(lab, files, *flags):
    """`files` is one conflist, or contents by file name. Those in a folder are drop-ins."""
    files = {"net.conflist": files} if not any("." in name for name in files) else files
    for name, content in files.items():
        (HOME / name).parent.mkdir(exist_ok=True)
        (HOME / name).write_text(content if isinstance(content, str) else json.dumps(content))
    reply = lab.cli("validate", "--json", *flags, *(HOME / name for name in files if "/" not in name))
    assert reply.json["changed"] == [] and reply.stderr == ""
    assert reply.status == any(finding["severity"] == "error" for finding in reply.json["findings"])
    return reply.json["findings"]


def alarms(findings):
    found = [finding for finding in findings if finding["severity"] in ("error", "warning")]
    assert all(finding["remedy"] or finding["id"] == "config-invalid" for finding in found)
    return [f"{finding['severity']} {finding['id']}" for finding in found]


def two(first, second):
    return {"a.conflist": wrapped(first, name="a"), "b.conflist": wrapped(second, name="b")}


def with_priority(number, **keys):
    return bridge(number, ipam={**ipam(number, False), "routes": [{"dst": "0.0.0.0/0", "priority": number}]}, **keys)


FAULTS = {
    "a list as .conf": ({"net.conf": wrapped(macvlan())}, "error wrong-suffix"),
    "a list as .json": ({"net.json": wrapped(macvlan())}, "warning wrong-suffix"),
    "one plugin as .conflist": ({"net.conflist": ONE}, "error wrong-suffix"),
    "no cniVersion": (without(wrapped(macvlan()), "cniVersion"), "warning version-missing"),
    "no name": (without(wrapped(macvlan()), "name"), "error config-invalid"),
    "Plugins": ({**without(stock(), "plugins"), "Plugins": [wrapper(macvlan())]}, "error key-case"),
    "a BOM": ({"net.conflist": "\ufeff" + json.dumps(wrapped(macvlan()))}, "warning byte-order-mark"),
    "not JSON": ({"net.conflist": "{"}, "error conflist-unreadable"),
    "disableCheck": ({**wrapped(macvlan()), "disableCheck": 1}, "error config-invalid"),
    "a bare plugin's capability": (chained(macvlan(capabilities={"ips": "yes"})), "error config-invalid"),
    "no such master": (wrapped(macvlan(master="lan9")), "warning master-missing"),
    "two gateways on one bridge": (two(bridge(1, bridge="br"), bridge(2, bridge="br")), "error bridge-conflict"),
    "two on the default bridge": (two(bridge(1, bridge=None), bridge(2, bridge="cni0")), "error bridge-conflict"),
    "two MTUs on one bridge": (
        two(bridge(1), bridge(2, bridge="br1", isGateway=False, mtu=9000)),
        "warning bridge-conflict",
    ),
    "a drop-in": ({"net.conflist": wrapped(macvlan()), "net/a.conf": {"type": "tuning"}}, "warning drop-in"),
    "a drop-in after chained mode": ({"net.conflist": chained(macvlan()), "net/a.conf": PORTMAP}, "warning drop-in"),
    "a broken drop-in": ({"net.conflist": wrapped(macvlan()), "net/a.conf": "{"}, "warning drop-in"),
    "isolation after": (stock(wrapper(ptp()), ISOLATING), "error outside-wrapper"),
    "sbr after a link": (
        stock(wrapper(macvlan(), hostLink={"allow": "any"}), {"type": "sbr"}),
        "error outside-wrapper",
    ),
    "portmap after a link": (stock(wrapper(macvlan(), hostLink={"allow": "any"}), PORTMAP), "warning outside-wrapper"),
    "a gateway before a link": (
        stock(bridge(), wrapper(PORTMAP, hostLink={"allow": "any"})),
        "warning link-impossible",
    ),
    "sbr before a link": (
        stock(macvlan(), {"type": "sbr"}, wrapper(PORTMAP, hostLink={"allow": "any"})),
        "error link-impossible",
    ),
    "a maker before, with report": (
        stock(macvlan(), wrapper(bridge(ifname="net1"), secondaryAddresses="report")),
        "warning outside-wrapper",
    ),
    "default routes before and inside": (
        stock(macvlan(), wrapper(bridge(default=True, ifname="net1"))),
        "warning chains-conflict",
    ),
    "default routes inside, after loopback": (
        stock({"type": "loopback"}, wrapper(macvlan(), bridge(default=True, ifname="net1"))),
        "error chains-conflict",
    ),
    "priority on old plugins": (wrapped(with_priority(1), with_priority(2, ifname="net1")), "error plugin-too-old"),
    "two makers of eth0": (wrapped(macvlan(), bridge()), "error chain-order"),
    "portmap first": (wrapped(PORTMAP, bridge()), "error chain-order"),
    "masqAll on old plugins": (wrapped(bridge(), {**PORTMAP, "masqAll": True}), "warning plugin-too-old"),
    "an ipam with no type": (wrapped(macvlan(ipam={"subnet": "10.0.0.0/24"})), "warning plugin-config"),
    "a number as text": (wrapped(macvlan(mtu="1400")), "error plugin-config"),
    "a switch as text": (wrapped(bridge(ipMasq="true")), "error plugin-config"),
    "host bits": (wrapped(leasing(subnet="10.0.0.1/24")), "error plugin-config"),
    "a /31": (wrapped(leasing(subnet="10.0.0.0/31")), "error plugin-config"),
    "a range outside": (wrapped(leasing(subnet="10.0.0.0/24", rangeEnd="10.0.1.9")), "error plugin-config"),
    "no CIDR": (wrapped(leasing(ranges=[[{"subnet": "10.0.0.0"}]])), "error plugin-config"),
    "no subnet": (wrapped(leasing()), "warning plugin-config"),
    "a long bridge name": (wrapped(bridge(bridge="b" * 16)), "error plugin-config"),
    "a plugin's own name": (wrapped(bridge(name="kubernetes")), "warning leases-renamed"),
    "cniVersions too new": ({**chained(macvlan()), "cniVersions": ["1.1.0"]}, "warning plugin-version"),
}
WORKING = {
    "not wrapped": stock(bridge(), FIREWALL, PORTMAP),
    "one plugin as .conf": {"net.conf": ONE},
    "a key of ours on a list without us": {**stock(macvlan()), "logLevel": "debug"},
    "drop-ins turned off": {
        "net.conflist": {**wrapped(macvlan()), "loadOnlyInlinedPlugins": True},
        "net/a.conf": ISOLATING,
    },
    "isolation inside": wrapped(bridge(), ISOLATING),
    "a bridge's isolation after": stock(wrapper(bridge()), ISOLATING),
    "portmap after": stock(wrapper(bridge()), FIREWALL, PORTMAP),
    "a maker before": stock(macvlan(), wrapper(AUX)),
    "a master that a bridge makes": wrapped(bridge(), macvlan(master="br88", ifname="net1")),
    "VLANs of one bridge": two(bridge(1, bridge="br", vlan=1), bridge(2, bridge="br", vlan=2)),
    "IPv6 subnets on one bridge": two(
        *(bridge(bridge="br", ipam={"type": "host-local", "subnet": f"fd00:{n}::/64"}) for n in (1, 2))
    ),
    "ranges from the runtime": wrapped(leasing() | {"capabilities": {"ipRanges": True}}),
    "a vendor's own keys": wrapped(
        scripted(
            mtu="9001",
            backend="nftables",
            interface="x",
            master="x",
            ipam={"type": "host-local", "subnet": "usePodCidr"},
        )
    ),
    "a link on a vendor's own IPAM": wrapped(scripted(), hostLink={"allow": "any"}),
    "an address that the runtime replaces": wrapped(
        macvlan(ipam={"type": "static", "addresses": [{"address": ""}]}, capabilities={"ips": True})
    ),
    "loopback first": wrapped({"type": "loopback"}, ptp()),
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


def test_a_plugin_after_the_wrapper_must_be_told_its_interfaces_address(lab):
    conflist = stock(wrapper(macvlan(), AUX, primary={"ifname": "aux0"}), PORTMAP)

    assert "error outside-wrapper" in alarms(validated(lab, conflist))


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
def test_an_address_that_cannot_be_foreseen_is_unknown(lab, conflist, forecast):
    (finding,) = (one for one in validated(lab, conflist) if one["id"] == "reported-address")

    assert finding["message"].endswith(forecast)


def test_a_file_that_multus_will_name_is_given_one(lab):
    assert alarms(validated(lab, without(wrapped(macvlan()), "name"), "--name", "lan")) == []
