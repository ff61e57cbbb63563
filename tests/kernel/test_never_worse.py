"""The same plugins bare and wrapped: what each is asked, what the kernel ends up with, the result and the verdicts.

docs/differences.md lists the differences that remain. `comparable` and `as_on_del` take out those and no others.
The plugins that need kernel modules which a machine may lack are compared in tests/guest.
"""

import json
import re
from contextlib import closing

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, bridge, chained, macvlan, ports, ptp, stock, wrapped
from tests.lab.dhcp import serve_dhcp
from tests.lab.host import HOME, Lab, sh
from tests.lab.namespaces import throwaway_host
from tests.lab.tools import fetched

RELEASES = {
    "oldest": ("containernetworking-plugins-bullseye/usr/lib/cni", "0.4.0"),
    "newest": ("containernetworking-plugins-testing/usr/lib/cni", "1.1.0"),
}
MAC = "02:00:00:00:00:42"
TUNING = {"type": "tuning", "mac": MAC, "mtu": 1400, "sysctl": {"net.ipv4.conf.eth0.arp_notify": "1"}}
STATIC = {
    "type": "static",
    "addresses": [{"address": "192.168.50.7/24", "gateway": "192.168.50.254"}, {"address": "192.168.50.8/24"}],
    "routes": [{"dst": "0.0.0.0/0"}],
    "dns": {"nameservers": ["192.168.50.254"]},
}
CHAINS = {
    "bridge": [bridge(dual=True, default=True), FIREWALL, PORTMAP],
    "isolated": [bridge(), {**FIREWALL, "ingressPolicy": "same-bridge"}],
    "loopback": [{"type": "loopback"}, bridge(ipMasq=False), {"type": "tuning"}],
    "bandwidth": [ptp(ipMasq=False), BANDWIDTH],
    "tuning": [macvlan(), TUNING],
    "sbr": [macvlan(dual=True), {"type": "sbr"}],
    "static": [macvlan(ipam=STATIC), PORTMAP],
    "dhcp": [macvlan(ipam={"type": "dhcp"}), {"type": "tuning", "mtu": 1400}],
    "host-device": [{"type": "host-device", "device": "spare0", "ipam": STATIC}, TUNING],
    "tap": [{"type": "tap", "ipam": STATIC}, {"type": "tuning", "mtu": 1400}],
}
NEWER = ("tap", "isolated")
SPY = """#!/bin/sh
request=$(cat)
printf '{"type": "%s", "verb": "%s", "env": "%s", "stdin": %s}\\n' "${0##*/}" "$CNI_COMMAND" \\
    "$CNI_CONTAINERID $CNI_NETNS $CNI_IFNAME $CNI_ARGS" "$request" >>/run/lab/calls
printf %s "$request" | "REAL/${0##*/}"
"""


def forms(plugins, version, **keys):
    """Every plugin inside the wrapper, before it and after it."""
    first, *rest = plugins

    def wrapper(*delegates):
        return wrapped(*delegates, **keys)["plugins"][0]

    return {
        "inside": stock(wrapper(*plugins), version=version),
        "chained": chained(*plugins, version=version, **keys),
        "before": stock(first, wrapper(*rest), version=version),
        "after": stock(wrapper(first), *rest, version=version),
    }


def kernel(lab, container):
    lines = [line for line in lab.state() if "/cni-order/" not in line]
    for netns in (None, container.netns):
        listings = "link\naddr show scope global\nrule\nroute show table all\n"
        text = sh("ip -4 -o -batch -", netns=netns, stdin=listings) + sh(
            "ip -6 -o -batch -", netns=netns, stdin=listings
        )
        text += sh("tc qdisc", netns=netns) + sh("sysctl -a -r arp_notify|ipv4.ip_forward", netns=netns)
        lines += [f"{netns} {line}" for line in text.splitlines() if not re.search("fe80:|ff00:|anycast", line)]
    # The kernel notices a carrier, and a lease ages, in their own time.
    return sorted(steady(re.sub(r"state \w+|NO-CARRIER,|,LOWER_UP| linkdown|^(\S+) \d+:", r"\1", x)) for x in lines)


def steady(text):
    """Without what is chosen at random."""
    text = re.sub(r"veth[0-9a-f]{8}", "veth", text)
    return re.sub(r"([0-9a-f]{2}:){5}[0-9a-f]{2}", lambda found: MAC if found[0] == MAC else "random", text)


def comparable(result):
    """A result without its order, and without `lo`, which the wrapper keeps where a bare plugin drops it."""
    interfaces = result.get("interfaces", [])
    ips = [{**ip, "interface": interfaces[ip["interface"]]["name"]} for ip in result.get("ips", [])]
    lists = {"interfaces": interfaces, "ips": ips, "routes": result.get("routes", [])}
    texts = {key: (steady(json.dumps(item, sort_keys=True)) for item in items) for key, items in lists.items()}
    return {**result, **{key: sorted(text for text in items if '"lo"' not in text) for key, items in texts.items()}}


def as_on_del(call):
    """DEL leaves out the requests that the sweep has met, and gives a chain the result that it made."""
    stdin = {key: value for key, value in call["stdin"].items() if key not in ("ipMasq", "runtimeConfig", "prevResult")}
    return {**call, "stdin": stdin}


def requests(lab, verb):
    calls = [as_on_del(call) if verb == "DEL" else call for call in lab.calls(verb)]
    for stdin in (call["stdin"] for call in calls if verb == "ADD" and call["stdin"]["type"] in ("macvlan", "ipvlan")):
        stdin.pop("args", None)  # The probe asks for host-local's next addresses. The results must still be the same.
    for stdin in (call["stdin"] for call in calls if "prevResult" in call["stdin"]):
        stdin["prevResult"] = comparable(stdin["prevResult"])
    return calls


def status(lab, conflist):
    for index, plugin in enumerate(conflist["plugins"] if conflist["cniVersion"] == "1.1.0" else ()):
        program = lab.executable if plugin["type"] == "cni-order" else lab.plugins / plugin["type"]
        if lab.finish(lab.start([program], lab.environment("STATUS"), lab.netconf(conflist, index))).status:
            return False
    return True


def life(executable, real, conflist):
    """All that can be seen of one container's ADD, CHECKs and DEL, on a host of its own."""
    with throwaway_host(), closing(Lab(executable, HOME / "spies")) as lab:
        lab.plugins.mkdir()
        (HOME / "spy").write_text(SPY.replace("REAL", str(real)))
        (HOME / "spy").chmod(0o755)
        for plugin in real.iterdir():
            (lab.plugins / plugin.name).symlink_to(HOME / "spy")
        sh("ip link add spare0 type veth peer name spare1")
        if '"dhcp"' in json.dumps(conflist):
            serve_dhcp(lab, real)
        container, args = lab.container(), {"CNI_ARGS": "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"}
        result = lab.add(conflist, container, runtime=ports(8080), **args).ok()
        seen = {"ADD": requests(lab, "ADD"), "result": comparable(result), "kernel": kernel(lab, container)}
        seen |= {"ready": status(lab, conflist), "STATUS": requests(lab, "STATUS")}
        seen |= {"well": lab.check(conflist, container, **args).status == 0, "CHECK": requests(lab, "CHECK")}
        container.sh("ip addr flush dev eth0 scope global")
        seen["damage noticed"] = lab.check(conflist, container, **args).status != 0
        seen |= {"deleted": lab.delete(conflist, container, **args).status == 0, "DEL": requests(lab, "DEL")}
        return seen | {"left": {steady(line) for line in lab.state() + container.links()}}


def assert_never_worse(ours, bare, chain, form):
    """Of two lives."""
    for aspect in ("ADD", "result", "kernel", "ready", "STATUS", "damage noticed"):
        assert ours[aspect] == bare[aspect], (form, aspect)
    # The wrapper goes on past a failure, so it may ask more. A chain is shown no interface but its own.
    for verb in ("DEL",) if (chain, form) == ("loopback", "after") else ("CHECK", "DEL"):
        assert [call for call in bare[verb] if call not in ours[verb]] == [], (form, verb)
    assert ours["well"] >= bare["well"] and ours["deleted"] >= bare["deleted"], form
    assert ours["well"] or form != "inside"
    assert ours["left"] <= bare["left"], form


@pytest.mark.parametrize(
    ("chain", "release"),
    [
        pytest.param(c, r, marks=[pytest.mark.alone] if c == "tap" else [])
        for c in CHAINS
        for r in RELEASES
        if r == "newest" or c not in NEWER
    ],
)
def test_wrapped_is_never_worse_than_bare(executable, turn, chain, release):
    folder, version = RELEASES[release]
    real, plugins = fetched(folder), CHAINS[chain]
    bare = life(executable, real, stock(*plugins, version=version))

    for form, conflist in forms(plugins, version).items():
        assert_never_worse(life(executable, real, conflist), bare, chain, form)
