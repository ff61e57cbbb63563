"""Conflists for the tests of `validate`, in tests/unit and tests/cli.

A case is one conflist, or contents by file name. A file in a folder is a drop-in.
"""

import json

from .conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ptp, scripted, stock, wrapped
from .manual import documented_findings

ISOLATING = {**FIREWALL, "ingressPolicy": "same-bridge"}
AUX = bridge(30, ifname="aux0")
UNNUMBERED = {"type": "macvlan", "master": "lan0"}
LEASED = macvlan(ipam={"type": "dhcp"})
TAKES_MAC = {"capabilities": {"mac": True}}
ONE = {"cniVersion": "1.0.0", "name": "net", **wrapped(macvlan())["plugins"][0]}


def wrapper(*delegates, **keys):
    """cni-order's entry for a list of plugins."""
    return wrapped(*delegates, **keys)["plugins"][0]


def without(conflist, key):
    """A copy of the conflist that lacks the key."""
    return {name: value for name, value in conflist.items() if name != key}


def leasing(**keys):
    """A macvlan whose host-local has these keys."""
    return macvlan(ipam={"type": "host-local", **keys})


def two(first, second):
    """Two files, each with a network that wraps one of these delegates."""
    return {"a.conflist": wrapped(first, name="a"), "b.conflist": wrapped(second, name="b")}


def write_case(case, folder):
    """Write the case's files into the folder, and return the paths of those that are not drop-ins."""
    is_one_conflist = not any("." in key for key in case)
    files = {"net.conflist": case} if is_one_conflist else case
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return [folder / name for name in files if "/" not in name]


def alarms(findings):
    """The errors and warnings, each as "SEVERITY ID". Fails if one lacks its remedy, or the manual lacks an id."""
    assert {finding["id"] for finding in findings} <= documented_findings()
    grave = [finding for finding in findings if finding["severity"] in ("error", "warning")]
    assert all(finding["remedy"] or finding["id"] == "config-invalid" for finding in grave)
    return [f"{finding['severity']} {finding['id']}" for finding in grave]


# Each with its one alarm, which takes no look at the host or its plugins.
FAULTS_IN_THE_TEXT = {
    "a list as .conf": ({"net.conf": wrapped(macvlan())}, "error wrong-suffix"),
    "a list as .json": ({"net.json": wrapped(macvlan())}, "warning wrong-suffix"),
    "one plugin as .conflist": ({"net.conflist": ONE}, "error wrong-suffix"),
    "no cniVersion": (without(wrapped(macvlan()), "cniVersion"), "warning version-missing"),
    "no name": (without(wrapped(macvlan()), "name"), "error config-invalid"),
    "Plugins": ({**without(stock(), "plugins"), "Plugins": [wrapper(macvlan())]}, "error key-case"),
    "a BOM": ({"net.conflist": "\ufeff" + json.dumps(wrapped(macvlan()))}, "warning byte-order-mark"),
    "disableCheck": ({**wrapped(macvlan()), "disableCheck": 1}, "error config-invalid"),
    "a bare plugin's capability": (chained(macvlan(capabilities={"ips": "yes"})), "error config-invalid"),
    "two gateways on one bridge": (two(bridge(1, bridge="br"), bridge(2, bridge="br")), "error bridge-conflict"),
    "two on the default bridge": (two(bridge(1, bridge=None), bridge(2, bridge="cni0")), "error bridge-conflict"),
    "two MTUs on one bridge": (
        two(bridge(1), bridge(2, bridge="br1", isGateway=False, mtu=9000)),
        "warning bridge-conflict",
    ),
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
    "two makers of eth0": (wrapped(macvlan(), bridge()), "error chain-order"),
    "portmap first": (wrapped(PORTMAP, bridge()), "error chain-order"),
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
    "no delegates, and first": (chained(), "error misplaced"),
    "a delegate's capability": (stock(wrapper(bridge(), PORTMAP, capabilities={})), "error capability-undeclared"),
    "the wrapper's capability": (wrapped(bridge(), capabilities={"mac": True}), "warning capability-unused"),
    "ifName": (wrapped(macvlan(interface="net1")), "warning ifname-misspelled"),
    "no such primary": (wrapped(macvlan(), primary={"ifname": "net9"}), "error primary-unmatched"),
    "a primary beside eth0": (wrapped(macvlan(), AUX, primary={"ifname": "aux0"}), "warning primary-unreported"),
    "an entry after one for all": (wrapped(macvlan(), workloads=[{"match": {}}] * 2), "warning workload-hidden"),
    "one subnet on two bridges": (two(bridge(1), bridge(1, bridge="other")), "error subnets-overlap"),
    "macvlan and ipvlan": (two(macvlan(), {**UNNUMBERED, "type": "ipvlan"}), "warning master-conflict"),
    "passthru and another": (two(macvlan(mode="passthru"), UNNUMBERED), "warning master-conflict"),
    "two modes of ipvlan": (
        two({**UNNUMBERED, "type": "ipvlan"}, {**UNNUMBERED, "type": "ipvlan", "mode": "l3"}),
        "warning master-conflict",
    ),
    "a MAC for tuning after dhcp": (wrapped(LEASED, {"type": "tuning", **TAKES_MAC}), "warning mac-after-lease"),
}
SOUND_IN_THE_TEXT = {
    "one plugin as .conf": {"net.conf": ONE},
    "a key of ours on a list without us": {**stock(macvlan()), "logLevel": "debug"},
    "a bridge's isolation after": stock(wrapper(bridge()), ISOLATING),
    "portmap after": stock(wrapper(bridge()), FIREWALL, PORTMAP),
    "a maker before": stock(macvlan(), wrapper(AUX)),
    "ranges from the runtime": wrapped(leasing() | {"capabilities": {"ipRanges": True}}),
    "a link on a vendor's own IPAM": wrapped(scripted(), hostLink={"allow": "any"}),
    "an address that the runtime replaces": wrapped(
        macvlan(ipam={"type": "static", "addresses": [{"address": ""}]}, capabilities={"ips": True})
    ),
    "two modes of macvlan": two(macvlan(mode="private"), UNNUMBERED),
    "macvlan and ipvlan on two masters": two(macvlan(), {"type": "ipvlan", "master": "lan1"}),
    "a MAC for both macvlan and tuning": wrapped(LEASED | TAKES_MAC, {"type": "tuning", **TAKES_MAC}),
    "loopback first": wrapped({"type": "loopback"}, ptp()),
}
