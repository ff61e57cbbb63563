"""Following a remedy ends with a well node that has lost nothing. test_doctor.py and test_lan_findings.py have more."""

import json
import os
from pathlib import Path

import pytest

from tests.cli.test_validate import FAULTS, validated
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, ports, ptp, scripted, stock, wrapped
from tests.lab.host import DATA_DIR, HOME, sh, sysctl
from tests.lab.reloads import flush, troubles
from tests.lab.tools import newest_plugins
from tests.lab.traffic import is_refused, reaches
from tests.lab.validation import AUX, FAULTS_IN_THE_TEXT, ISOLATING, ONE, alarms, leasing, two, wrapper

PLAIN, NOMAD, HOST = wrapped(macvlan()), (bridge(default=True), FIREWALL, PORTMAP), "192.168.50.1"
WIDE, NARROW = ({"match": {"namespace": "*", "name": name}} for name in ("db*", "db1"))
SBR, ROUTED = {"type": "sbr", "ifname": "net1"}, bridge(default=True, ifname="net1")
MORE_FAULTS = {
    "undeclared": stock({**wrapper(bridge(), PORTMAP), "capabilities": {}}),
    "unused": stock({**wrapper(macvlan()), "capabilities": {"portMappings": True}}),
    "ifname": wrapped(bridge(), ptp(interface="net1") | {"ifname": "net1"}),
    "twice": stock(wrapper(macvlan()), {"type": "cni-order"}),
    "not last": stock(macvlan(), {"type": "cni-order"}, {"type": "tuning"}),
    "unmatched": wrapped(macvlan(), primary={"ifname": "eth9"}),
    "outranked": wrapped(macvlan(), AUX, secondaryAddresses="report"),
    "allow beside": wrapped(macvlan(), hostLink={"allow": "any"}, allow=[]),
    "one name": {"a.conflist": wrapped(bridge(1)), "b.conflist": wrapped(bridge(2))},
    "one subnet": two(macvlan(), macvlan()),
    "hidden": wrapped(macvlan(), workloads=[WIDE, NARROW]),
    "no namespace": wrapped(macvlan(), workloads=[{"match": {"name": "db*"}}]),
    "no such plugin": wrapped(macvlan(), {"type": "tunning"}),
}
# For each of validate's findings: the words of its remedy, and the files of an operator who has followed them.
MENDED = {
    "a list as .conf": ("rename it to end in .conflist", PLAIN),
    "one plugin as .conflist": ("rename it to end in .conf", {"net.conf": ONE}),
    "no cniVersion": ('add "cniVersion": "1.0.0"', PLAIN),
    "Plugins": ('spell it "plugins"', PLAIN),
    "a BOM": ("save it without one", PLAIN),
    "not JSON": ("correct the file", PLAIN),
    "no such master": ("name one that exists", PLAIN),
    "two gateways on one bridge": ('a "bridge" of its own', two(bridge(1), bridge(2))),
    "two MTUs on one bridge": ("make them equal", two(bridge(1), bridge(2, bridge="br1", isGateway=False))),
    "a drop-in": ("move them into the list", stock(wrapper(macvlan()), {"type": "tuning"})),
    "isolation after": ("move it inside", wrapped(ptp(), ISOLATING)),
    "sbr after a link": ("remove it, or hostLink", wrapped(macvlan(), hostLink={"allow": "any"})),
    "portmap after a link": ("move it inside", wrapped(macvlan(), PORTMAP, hostLink={"allow": "any"})),
    "a gateway before a link": ("remove hostLink", stock(bridge(), wrapper(PORTMAP))),
    "default routes inside, after loopback": ('add {"type": "sbr", "ifname": "net1"}', wrapped(macvlan(), ROUTED, SBR)),
    "two makers of eth0": ('an "ifname" of its own', wrapped(macvlan(), bridge(ifname="net1"))),
    "portmap first": ("put it after that one", wrapped(bridge(), PORTMAP)),
    "masqAll on old plugins": ("or remove the key", wrapped(bridge(), PORTMAP)),
    "an ipam with no type": ("name an IPAM plugin", wrapped(leasing(subnet="10.0.0.0/24"))),
    "a number as text": ("a number, without quotes", wrapped(macvlan(mtu=1400))),
    "host bits": ("use 10.0.0.0/24", wrapped(leasing(subnet="10.0.0.0/24"))),
    "a /31": ("use a wider one", wrapped(leasing(subnet="10.0.0.0/29", rangeStart="10.0.0.2", rangeEnd="10.0.0.3"))),
    "a long bridge name": ("choose another name", wrapped(bridge())),
    "a plugin's own name": ("remove it", wrapped(bridge())),
    "cniVersions too new": ("take that version off the list", chained(macvlan())),
    "undeclared": ('add "portMappings": true', wrapped(bridge(), PORTMAP)),
    "unused": ("declare it on the one that needs it", wrapped(macvlan(), PORTMAP)),
    "ifname": ('did you mean "ifname"?', wrapped(bridge(), ptp(ifname="net1"))),
    "twice": ("keep one", PLAIN),
    "not last": ("move it there", chained(macvlan(), {"type": "tuning"})),
    "unmatched": ("or remove it", PLAIN),
    "outranked": ('or use "omit"', wrapped(macvlan(), AUX)),
    "allow beside": ("move it into hostLink", wrapped(macvlan(), hostLink={"allow": []})),
    "one name": ("rename the one that no container uses", two(bridge(1), bridge(2))),
    "one subnet": ('one "name"', two(macvlan(name="a"), macvlan(name="a"))),
    "hidden": ("put the narrower entry first", wrapped(macvlan(), workloads=[NARROW, WIDE])),
    "no namespace": ('"namespace": "*"', wrapped(macvlan(), workloads=[WIDE])),
    "no such plugin": ("install it", wrapped(macvlan(), {"type": "tuning"})),
}


@pytest.mark.parametrize("fault", MENDED)
def test_a_conflist_that_is_mended_as_validate_says_runs(lab, fault):
    words, files = MENDED[fault]
    assert any(
        words in one["remedy"]
        for one in validated(lab, MORE_FAULTS.get(fault) or (FAULTS | FAULTS_IN_THE_TEXT)[fault][0])
    )
    (HOME / "net/a.conf").unlink(missing_ok=True)

    assert set(alarms(validated(lab, files))) <= ({"warning leases-renamed"} if fault == "one subnet" else set())
    conflists = [files] if "plugins" in files else [one if "plugins" in one else stock(one) for one in files.values()]
    containers = [lab.attached(one) for one in conflists]
    assert len({one.addresses()[0] for one in containers}) == len(containers)
    lab.cli("doctor").ok()


def test_newer_plugins_cure_plugin_too_old(lab):
    conflist = FAULTS["priority on old plugins"][0]
    assert alarms(validated(lab, conflist)) == ["error plugin-too-old"]

    lab.plugins = newest_plugins()

    assert alarms(validated(lab, conflist)) == [] and lab.attached(conflist)


@pytest.fixture
def serving(lab, servers):
    """A container that must lose nothing, and a check of that and of the node."""
    container = lab.attached(wrapped(*NOMAD), runtime=ports(8080))
    servers.listen(container.netns, 80)

    def is_well():
        return troubles(lab.cli("doctor", "--json")) == set() and reaches(lab.lan.netns, HOST, 8080)

    assert is_well()
    return is_well


def remedy(lab, name, *command):
    (text,) = {
        one["remedy"] for one in lab.cli(*(command or ["doctor"]), "--json").json["findings"] if one["id"] == name
    }
    return text


def test_dead_and_partial_attachments(lab, serving):
    lab.attached(wrapped(*NOMAD), runtime=ports(8081)).destroy()
    stuck = lab.attached(conflist := wrapped(bridge(70), scripted(), name="other"))
    lab.script(DEL={"exit": 1})
    assert lab.delete(conflist, stuck).status
    lab.script()
    assert remedy(lab, "attachment-dead") == remedy(lab, "attachment-partial") == "Run cni-order cleanup."

    lab.cli("cleanup").ok()

    assert serving()


def test_a_port_and_an_address_that_another_has_taken(lab, serving):
    conflist = wrapped(bridge(70), FIREWALL, PORTMAP, name="other")
    first = lab.attached(conflist, runtime=ports(8081))
    flush(), Path("/var/lib/cni/networks/other/10.70.0.2").unlink()
    usurper = stock(bridge(70), FIREWALL, PORTMAP, name="other")
    theirs = lab.attached(usurper, runtime=ports(8081), CNI_ARGS="IgnoreUnknown=1;IP=10.70.0.2")
    assert "Restart one of the two containers, and run cni-order repair" in remedy(lab, "address-taken", "repair")

    lab.delete(usurper, theirs).ok(), lab.add(usurper, theirs, runtime=ports(8082)).ok(), lab.cli("repair").ok()

    assert serving() and first.addresses() != theirs.addresses()


def test_a_mix_of_back_ends(lab, serving):
    sh("iptables-legacy -A INPUT -j ACCEPT")
    assert "Choose one with update-alternatives, and reboot" in remedy(lab, "iptables-mixed")

    flush(), lab.cli("repair").ok()

    assert serving()


def test_a_native_rule_in_iptables_table(lab, serving):
    rule = "ct label set 1"
    sh(f"nft add rule ip filter FORWARD {rule}")
    assert "into a table of their own" in remedy(lab, "iptables-unreadable")

    handle = next(line for line in sh("nft -a list chain ip filter FORWARD").splitlines() if "label" in line).split()[
        -1
    ]
    own = f"table ip own {{ chain c {{ type filter hook forward priority 0; {rule}; }}; }}\n"
    sh("nft -f -", stdin=f"delete rule ip filter FORWARD handle {handle}\n{own}")

    assert serving()


def test_a_file_in_the_data_folders_place(lab):
    DATA_DIR.write_text("somebody's")
    assert "Move it away" in remedy(lab, "data-folder-unusable")

    DATA_DIR.rename(DATA_DIR.with_name("kept"))

    assert lab.attached(PLAIN) and lab.cli("doctor").ok()


def test_no_plugins(lab):
    (HOME / "empty").mkdir()
    assert "give --cni-path" in remedy(lab, "no-plugins", "doctor", "--cni-path", HOME / "empty")

    lab.cli("doctor", "--cni-path", lab.plugins).ok()


def test_rules_that_cleanup_leaves_for_want_of_a_record(lab, serving, servers):
    old = stock(bridge(70, default=True), FIREWALL, PORTMAP, name="old")
    lab.attached(old, runtime=ports(8082)).destroy()
    servers.listen(lab.attached(old, runtime=ports(8081)).netns, 80)
    for lease in Path("/var/lib/cni/networks/old").iterdir():
        os.utime(lease, (0, 0))

    lab.cli(*remedy(lab, "cleanup-unrecorded", "cleanup").partition("cni-order ")[2].split()).ok()

    assert serving() and reaches(lab.lan.netns, HOST, 8081) and not any("8082" in rule for rule in lab.rules())


def test_a_link_that_takes_a_restart(lab, serving, servers):
    trouble = "link-unrecorded"
    servers.listen(None, 53)
    conflist = wrapped(macvlan(), name="lan", hostLink={"allow": []})
    container = lab.attached(conflist)
    next(path for path in lab.records() if container.id in str(path)).unlink()
    assert "restart th" in remedy(lab, trouble)

    lab.delete(conflist, container).ok()
    lab.add(wrapped(macvlan(), name="lan", hostLink={"allow": []}), container).ok()

    assert serving() and trouble not in lab.cli("doctor", "--json").stdout
    assert is_refused(servers, container.netns, "169.254.1.1", 53)


def test_another_back_ends_forward_policy(lab, servers):
    sysctl("net.ipv4.ip_forward", 1)
    container = lab.attached(wrapped(macvlan(), PORTMAP, hostLink={"allow": []}), runtime=ports(8080))
    servers.listen(container.netns, 80), servers.listen(container.netns, 81), sh("iptables-legacy -P FORWARD DROP")
    assert "Accept -i and -o cnio-+ there" in remedy(lab, "link-blocked")

    for way in "io":
        sh(f"iptables-legacy -A FORWARD -{way} cnio-+ -j ACCEPT")

    assert "link-blocked" not in troubles(lab.cli("doctor", "--json")) and reaches(lab.lan.netns, HOST, 8080)


@pytest.mark.parametrize("trouble", ["not-allowed", "loopback-only"])
def test_what_why_advises_opens_that_port_alone(lab, servers, trouble):
    container = lab.attached(wrapped(macvlan(), hostLink={"allow": [] if trouble == "not-allowed" else ["8200/tcp"]}))
    servers.listen(None, 8200, ["0.0.0.0" if trouble == "not-allowed" else "127.0.0.1"]), servers.listen(None, 8201)
    entry, _, key = (
        remedy(lab, trouble, "why", container.id, "8200/tcp").removeprefix("Add ").partition(" to hostLink.")
    )
    link = (
        {"allow": [json.loads(entry)]}
        if key.startswith("allow")
        else {"allow": [], "services": json.loads(f"{{{entry}}}")}
    )
    (HOME / "net.conflist").write_text(json.dumps(wrapped(macvlan(), hostLink=link)))

    lab.cli("apply", HOME / "net.conflist").ok()

    lab.cli("why", container.id, "8200/tcp").ok(), lab.cli("doctor").ok()
    assert is_refused(servers, container.netns, "169.254.1.1", 8201)
