"""From release 1.6, with no back end named, the plugins take nftables whenever iptables fails."""

import json

import pytest

from tests.lab.conflists import PORTMAP, bridge, chained, ports, stock, wrapped
from tests.lab.host import sh, stand_in
from tests.lab.site import V4
from tests.lab.tools import newest_plugins
from tests.lab.traffic import reaches

PLUGINS = (bridge(default=True), PORTMAP)
FORMS = {"wrapped": wrapped(*PLUGINS), "chained": chained(*PLUGINS), "adopted": stock(*PLUGINS)}
# It tells its version, as one does whose kernel modules are missing.
FAILING = '[ "$1" != --version ] || exec /usr/sbin/iptables-legacy --version; echo "Table does not exist" >&2; exit 3'


def break_iptables(script=FAILING):
    for name in ("iptables", "ip6tables"):
        stand_in(name, script)


def start(lab, servers, conflist):
    lab.plugins = newest_plugins()
    container = lab.attached(conflist, runtime=ports(8080))
    for netns in (container.netns, lab.lan.netns):
        servers.listen(netns, 80)
    return container


def traffic_flows(lab, container):
    """From the LAN to its host port, and masqueraded from it to the LAN."""
    return (reaches(lab.lan.netns, V4.host, 8080), reaches(container.netns, V4.lan, 80)) == (V4.lan, V4.host)


def noted_backends(lab):
    (path,) = lab.records()
    return [delegate.get("backend") for delegate in json.loads(path.read_text())["chains"][0]["delegates"]]


@pytest.mark.parametrize("script", [FAILING, "exit 1"], ids=["no modules", "no program"])
@pytest.mark.parametrize("form", FORMS)
def test_check_passes_and_repair_restores_the_rules_where_the_plugins_put_them(lab, servers, form, script):
    break_iptables(script)
    container = start(lab, servers, conflist := FORMS[form])
    lab.cache(conflist, container, ports(8080))
    if form == "adopted":
        lab.cli("adopt", "net").ok()
    rules = lab.rules()

    lab.check(conflist, container).ok()
    assert (lab.cli("repair", "--json").ok()["changed"], lab.rules()) == ([], rules)
    sh("nft flush ruleset")
    lab.cli("repair").ok()

    assert lab.rules() == rules and traffic_flows(lab, container)
    lab.delete(conflist, container).ok()
    assert [rule for rule in lab.rules() if container.id in rule] == []


def test_the_record_still_decides_once_iptables_works_again(lab, servers):
    break_iptables()
    container = start(lab, servers, conflist := FORMS["wrapped"])
    rules = lab.rules()
    assert noted_backends(lab) == ["nftables"] * 2
    lab.use_backend("nft")
    sh("nft flush ruleset")

    lab.check(conflist, container).ok()

    assert [rule for rule in lab.rules() if rule.startswith("nft ")] == rules and traffic_flows(lab, container)
    assert "CNI-" not in "".join(lab.rules())
    lab.delete(conflist, container).ok()
    assert [rule for rule in lab.rules() if container.id in rule] == []


def test_rules_that_were_made_in_iptables_are_not_doubled_in_nftables_while_it_fails(lab, servers):
    container = start(lab, servers, FORMS["wrapped"])
    rules = lab.rules()
    assert noted_backends(lab) == ["iptables"] * 2
    break_iptables()

    lab.cli("repair")

    assert lab.rules() == rules and traffic_flows(lab, container)
