"""What is special about Multus's calls: its cache, its mount namespace, and the arguments that it sends."""

import os

import pytest

from tests.lab import multus
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, ports, stock
from tests.lab.host import HOME, sh
from tests.lab.multus import pod, second_network
from tests.lab.processes import kill, wait_for_name
from tests.lab.reloads import flush, troubles
from tests.lab.traffic import reaches

CLUSTER = stock(bridge(default=True), FIREWALL, PORTMAP, name="cbr0")
HOST = "192.168.50.1"


def rows(lab):
    return [(row["network"], row["state"]) for row in lab.cli("list", "--json").ok()]


def test_the_clusters_network_is_adopted_from_multuss_cache(lab, servers):
    web = lab.attached(CLUSTER, runtime=ports(8080))
    multus.cache(lab, CLUSTER, web, ports(8080))
    servers.listen(web.netns, 80)
    flush()
    assert troubles(lab.cli("doctor", "--json")) == {"rules-lost"}

    adopted = lab.cli("adopt", "cbr0")
    lab.cli("repair").ok()

    assert "with 1 live attachment" in adopted.ok() and adopted.stderr == "" and rows(lab) == [("cbr0", "live")]
    assert reaches(lab.lan.netns, HOST, 8080)
    lab.cli("doctor").ok()


def test_a_portmap_after_multus_is_adopted_beside_the_network_that_multus_calls(lab):
    network = stock(bridge(), name="cbr0")
    web = lab.attached(network)
    multus.cache(lab, network, web, ports(8080), after=[PORTMAP])

    lab.cli("adopt", "cbr0", "multus-cni-network").ok()

    assert sorted(rows(lab)) == [("cbr0", "live"), ("multus-cni-network", "live")]


@pytest.mark.parametrize("kept_by", ["nothing", "an open file", "a mount"])
def test_a_dead_pod_is_cleaned_once_the_mount_namespace_of_its_add_has_ended(lab, kept_by):
    conflist = second_network(hostLink={})
    daemon = lab.start(["unshare", "--mount", "--propagation", "unchanged", "sleep", "1000"])
    wait_for_name(daemon)
    mounts = f"/proc/{daemon.pid}/ns/mnt"
    living = lab.attached(conflist, prefix=["nsenter", f"--mount={mounts}"], **pod("living"))
    before = lab.state()
    dead = lab.attached(conflist, prefix=["nsenter", f"--mount={mounts}"], **pod("dead"))
    dead.destroy()
    pin = HOME / "pin"
    pin.touch()
    sh(f"mount --bind --make-private {pin} {pin}")
    if kept_by == "a mount":
        sh(f"mount --bind {mounts} {pin}")
    with open(mounts if kept_by == "an open file" else os.devnull):
        kill(daemon)

        lab.cli("cleanup")

        assert len(lab.records()) == (1 if kept_by == "nothing" else 2)
    sh(f"umount {pin}")
    lab.cli("cleanup").ok()
    assert lab.state() == before
    lab.check(conflist, living, **pod("living")).ok()


def test_a_pod_that_has_a_network_twice_is_in_conflict_only_with_others(lab):
    conflist = second_network()
    web = lab.attached(conflist, **pod("web"))
    lab.add(conflist, web, **pod("web", ifname="net2")).ok()
    assert troubles(lab.cli("doctor", "--json")) == set()

    lab.lan.sh("ip addr add 192.168.50.101/24 dev wire")

    assert troubles(lab.cli("doctor", "--json")) == {"address-conflict"}


def test_a_pod_of_the_thin_multus_gets_its_reservation_and_is_found_by_name(lab):
    entry = {"match": {"namespace": "prod", "name": "db"}, "ips": ["192.168.50.53"]}

    db = lab.attached(second_network(workloads=[entry]), **pod("db", "prod"))

    assert db.addresses("net1") == ["192.168.50.53"] and "192.168.50.53" in lab.cli("show", "prod/db").ok()
