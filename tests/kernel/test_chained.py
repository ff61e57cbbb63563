"""Chained mode: our DEL comes first, and must neither miss what the others will nor make them fail."""

import fcntl

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, TUNING, bridge, chained, ports
from tests.lab.host import sh

CONFLIST = chained(bridge(dual=True, macspoofchk=True), TUNING, PORTMAP, FIREWALL, BANDWIDTH)
SITUATIONS = {
    "clean": (lambda container: None, {}),
    "netns gone": (lambda container: container.destroy(), {}),
    "netns variable empty": (lambda container: None, {"CNI_NETNS": ""}),
    "no prevResult": (lambda container: None, {"previous": None}),
    "no runtimeConfig": (lambda container: None, {"runtime": None}),
    "interface deleted": (lambda container: container.sh("ip link del eth0"), {}),
    "record lost": (
        lambda container: sh("find", "/var/lib/cni/cni-order", "-path", f"*{container.id}/*", "-delete"),
        {},
    ),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_nothing_is_left_and_the_other_plugins_del_succeeds(lab, backend, situation):
    harm, keys = SITUATIONS[situation]
    lab.attached(CONFLIST, runtime=ports(8080))
    before = lab.state()
    container = lab.attached(CONFLIST, runtime=ports(8081))
    harm(container)

    lab.delete(CONFLIST, container, **keys).ok()

    assert lab.state() == before


def test_masquerade_rules_go_from_the_back_end_that_the_plugin_no_longer_uses(lab):
    container = lab.attached(CONFLIST)
    lab.use_backend("legacy")

    lab.invoke("DEL", lab.netconf(CONFLIST, -1), container).ok()

    assert [rule for rule in lab.rules() if container.id in rule and "tables-nft" in rule] == []


def test_our_failure_is_logged_and_keeps_the_record_but_exits_0(lab):
    lab.use_backend("legacy")
    conflist = chained(bridge(), timeout=1)
    container = lab.attached(conflist)
    container.destroy()

    with open("/run/xtables.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        reply = lab.delete(conflist, container)

    assert (reply.status, len(lab.records())) == (0, 1)
    assert "xtables lock" in reply.stderr
    lab.cli("cleanup").ok()
    assert [item for item in lab.state() if container.id in item] == []
