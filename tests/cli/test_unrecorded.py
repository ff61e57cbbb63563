"""`cleanup --unrecorded`: the kernel says who is dead."""

import json
import os
import stat
import time
from pathlib import Path

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, bridge, macvlan, native, ports, stock, wrapped
from tests.lab.host import sh
from tests.lab.namespaces import IN_A_CONTAINER, tmpfs
from tests.lab.processes import wait_for_name
from tests.lab.tools import newest_plugins

NOMAD = (bridge(dual=True, macspoofchk=True), FIREWALL, PORTMAP, BANDWIDTH)
LEASES = Path("/var/lib/cni/networks/net")
UNRECORDED = ("cleanup", "--network", "net", "--unrecorded")


def age(*folders):
    for lease in (path for folder in folders or [LEASES] for path in folder.iterdir()):
        os.utime(lease, (0, time.time() - 601))


@pytest.mark.parametrize("rules", ["nft", "legacy", "native", "native, with comments cut"])
def test_the_dead_lose_their_rules_and_leases_and_all_else_stays(lab, rules):
    plugins, name = NOMAD, "a-long-network-name" if "cut" in rules else "net"
    if rules.startswith("native"):
        lab.plugins, plugins = newest_plugins(), native(*NOMAD)
    else:
        lab.use_backend(rules)
    lab.attached(stock(*plugins, name=name), runtime=ports(8080))
    lab.attached(wrapped(*plugins, name=name), runtime=ports(8081))
    lab.attached(stock(bridge(70), name="other")).destroy()
    before, folder = lab.state(), LEASES.with_name(name)
    lab.attached(stock(*plugins, name=name), runtime=ports(8082)).destroy()
    (folder / "10.88.0.99").touch()
    leaking, args = lab.state(), ("cleanup", "--network", name, "--unrecorded")

    assert ("too recent" in lab.cli(*args).ok(), lab.state()) == (True, leaking)
    age(folder, LEASES.with_name("other"))
    assert (lab.cli(*args, "--check").status, lab.state()) == (1, leaking)
    lab.cli(*args).ok()

    assert lab.state() == before
    assert lab.cli(*args, "--check", "--json").ok()["changed"] == []


@pytest.mark.parametrize("text", ["", "\0" * 70], ids=["empty", "zeroed"])
def test_a_lease_that_names_nobody_stays_with_the_rules_while_its_address_is_in_use(lab, text):
    lab.attached(stock(bridge(), FIREWALL, PORTMAP), runtime=ports(8080))
    (LEASES / "10.88.0.2").write_text(text)
    age()
    before = lab.state()

    lab.cli(*UNRECORDED).ok()

    assert lab.state() == before


def test_what_else_stands_in_a_lease_folder_or_beside_it_is_no_lease(lab):
    """The dhcp daemon's socket is in /run/cni, where Nomad keeps its leases."""
    plugins, root = (bridge(ipam={**bridge()["ipam"], "dataDir": "/run/cni"}), FIREWALL), Path("/run/cni")
    lab.attached(stock(*plugins))
    os.mknod(root / "dhcp.sock", stat.S_IFSOCK)
    (root / "net/10.88.0.2.bac").write_text("gone")
    before = lab.state()

    lab.delete(wrapped(*plugins), lab.attached(wrapped(*plugins))).ok()
    lab.attached(stock(*plugins)).destroy()
    age(root / "net")
    lab.cli(*UNRECORDED).ok()

    assert lab.state() == before


def test_a_dry_run_prints_the_plan_and_makes_no_file(lab):
    lab.attached(stock(bridge(), FIREWALL), "dead").destroy()
    age()
    before = sorted(Path("/var/lib/cni").rglob("*")), lab.rules()

    changed = lab.cli(*UNRECORDED, "--dry-run", "--json").ok()["changed"]

    assert (sorted(Path("/var/lib/cni").rglob("*")), lab.rules()) == before
    assert (changed[0], changed[-1]) == (
        "would remove: the rules and leases of net/dead",
        f"would do: remove {LEASES}/10.88.0.2",
    )
    assert "would do: iptables-nft -t filter -D CNI-FORWARD -s 10.88.0.2/32 -j ACCEPT" in changed


@pytest.mark.parametrize("where", ["/run/cni", "/run/custom", "/run/custom/net"])
def test_leases_are_found_in_a_known_runtimes_folder_or_a_given_one(lab, where):
    root, plugin = Path(where.removesuffix("/net")), bridge()
    lab.attached(stock({**plugin, "ipam": {**plugin["ipam"], "dataDir": str(root)}})).destroy()
    age(root / "net")

    lab.cli(*UNRECORDED, *(["--lease-dir", where] if "custom" in where else [])).ok()

    assert (list(root.glob("net/10.*")), lab.rules()) == ([], [])
    assert lab.cli(*UNRECORDED, "--lease-dir", "/run/lab").status == 2


def on_ipvlan(lab):
    tmpfs("/opt")
    Path("/opt/cni/config").mkdir(parents=True)
    Path("/opt/cni/config/net.conflist").write_text(json.dumps(stock({**macvlan(), "type": "ipvlan"})))


BLIND = {
    "the other end of": (lambda lab: lab.attached(stock(bridge())), IN_A_CONTAINER),
    "lan0 has an interface": (lambda lab: lab.attached(stock(macvlan())), IN_A_CONTAINER),
    "is up and has no address": (lambda lab: lab.attached(stock(bridge())).sh("ip addr flush dev eth0"), []),
    "ipvlan leaves no sign": (on_ipvlan, []),
}


@pytest.mark.parametrize("sign", BLIND)
def test_a_census_that_may_be_blind_says_why_and_needs_force(lab, sign):
    sh("ip link del lan0")  # Its far end would be out of sight too.
    sh("ip link add lan0 up type veth peer name wire")
    arrange, view = BLIND[sign]
    lab.attached(stock(bridge(70)), "dead").destroy()
    arrange(lab)
    age()
    before = lab.state()

    reply = lab.cli(*UNRECORDED, prefix=view)

    assert (reply.status, sign in reply.stdout, lab.state()) == (1, True, before), reply.stdout
    lab.cli(*UNRECORDED, "--force", prefix=view).ok()
    assert [item for item in lab.state() if "10.70.0.2" in item] == []


def test_another_hosts_container_with_the_same_address_protects_nothing_here(lab):
    lab.attached(stock(bridge())).destroy()
    age()
    nested = """set -e; mount -t tmpfs none /run/netns; ip netns add in; ip link add va type veth peer name vb netns in
        ip -n in addr add 10.88.0.2/16 dev vb; exec "$@" """
    child = lab.start(["unshare", "--net", "--mount", "sh", "-c", nested, "sh", "sleep", "600"])
    wait_for_name(child)

    assert "1 removed" in lab.cli(*UNRECORDED).ok()
