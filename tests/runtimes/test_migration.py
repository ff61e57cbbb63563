"""The steps in docs/runtimes.md for wrapping a network that is in use, and for rolling back."""

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, stock, wrapped
from tests.lab.product import run_installer
from tests.lab.traffic import reaches
from tests.runtimes.harness.networks import LOGGED, succeeded, with_everything
from tests.runtimes.harness.node import PLUGINS, eventually

BRIDGED = (bridge(default=True), FIREWALL, PORTMAP)
MIGRATIONS = pytest.mark.parametrize(
    ("old", "new"),
    [
        (stock(*BRIDGED), wrapped(*BRIDGED, **LOGGED)),
        (stock(macvlan()), wrapped(macvlan(), bridge(ifname="aux0"), hostLink={}, **LOGGED)),
    ],
    ids=["as it is", "with more interfaces"],
)


@MIGRATIONS
def test_nomad_keeps_allocations_that_are_older_than_the_wrapping_and_stops_them_cleanly(node, nomad, old, new):
    node.configure(old)
    before = node.baseline(new)
    workloads = nomad.start_many("net", 2)
    running = node.lab.state()

    node.cli("validate", node.configure(new)).ok()
    nomad.restart_client()

    eventually(lambda: all(succeeded("CHECK", workload.id) for workload in workloads))
    assert nomad.running(2) == workloads
    assert node.lab.state() == running
    nomad.stop(*workloads)
    for workload in workloads:
        assert (succeeded("ADD", workload.id), succeeded("DEL", workload.id)) == (0, 1)
        assert nomad.task(workload)["Restarts"] == 0
    assert node.lab.state() == before


@MIGRATIONS
def test_podman_runs_containers_from_before_and_after_the_wrapping_side_by_side(node, podman, servers, old, new):
    node.configure(old)
    before = node.baseline(new)
    older = podman.start("net", "--publish=8080:80")

    node.configure(new)
    newer = podman.start("net")

    servers.listen(older.netns, 80)
    assert reaches(newer.netns, older.reported, 80) == newer.reported != older.reported
    assert succeeded("ADD", newer.id) and not succeeded("ADD", older.id)
    podman.stop(older)
    podman.stop(newer)
    assert node.lab.state() == before


def test_a_drained_node_rolls_back_to_the_stock_plugins_with_nothing_of_ours_left(node, nomad):
    folders = ("--bin-dir", PLUGINS, "--lib-dir", PLUGINS.with_name("cni-order"))
    (PLUGINS / "cni-order").unlink()
    assert run_installer(*folders).returncode == 0
    before = node.lab.state()
    node.configure(wrapped(macvlan(), hostLink={"allow": ["8500/tcp"]}))
    old = nomad.start("net")

    nomad.cli("node", "drain", "-self", "-enable", "-yes")
    eventually(lambda: node.cli("list", "--json").ok() == [])
    node.configure(stock(macvlan()))
    assert node.lab.state() != before  # Our shared chains.
    node.cli("cleanup", "--all").ok()
    assert run_installer(*folders, "--uninstall").returncode == 0
    assert node.lab.state() == before and not (PLUGINS / "cni-order").exists()
    nomad.restart_client()
    nomad.cli("node", "drain", "-self", "-disable", "-yes")

    (new,) = nomad.running(1)
    assert new.id != old.id and node.addresses(new) == {"eth0": [new.reported]}


def test_podman_stops_a_container_through_us_even_after_the_conflist_is_restored(node, podman):
    conflist = with_everything()
    node.configure(conflist)
    before = node.baseline(conflist)
    workload = podman.start("net")

    node.configure(stock(macvlan()))
    podman.stop(workload)

    assert succeeded("DEL", workload.id)
    assert node.lab.state() == before
