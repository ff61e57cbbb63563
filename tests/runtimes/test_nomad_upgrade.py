"""Upgrading in place from 0.3.0 under a running allocation, and then restarting Nomad's client."""

from contextlib import nullcontext

import pytest

from tests.lab.conflists import PORTMAP, wrapped
from tests.lab.host import sysctl
from tests.lab.kernels import without_nft
from tests.lab.product import install, install_released
from tests.lab.site import V4
from tests.lab.traffic import reaches
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.networks import LOGGED, MACVLAN, succeeded
from tests.runtimes.harness.node import PLUGINS, eventually


@pytest.mark.parametrize(
    ("link_backend", "iptables", "has_nft"),
    [("nftables", "nft", True), ("nftables", "nft", False), ("iptables", "nft", True), ("iptables", "legacy", False)],
)
def test_the_allocation_and_its_link_go_on(node, nomad, servers, tmp_path, link_backend, iptables, has_nft):
    lab = node.lab
    lab.use_backend(iptables)
    lab.executable = install_released(tmp_path, "0.3.0")
    (PLUGINS / "cni-order").unlink()
    (PLUGINS / "cni-order").symlink_to(lab.executable)
    # The new release would refuse this file for its `routes`, and give a new link no port.
    node.configure(wrapped(MACVLAN, PORTMAP, hostLink={"backend": link_backend}, routes=[], **LOGGED))
    sysctl("net.ipv4.ip_forward", 1)
    servers.listen(None, 8500)
    workload = nomad.start("net", check="alloc")
    nomad.wait_for_health(workload)

    if not has_nft:  # The node's programs have a mount namespace of their own.
        node.run("mount", "--bind", "/dev/null", "/usr/sbin/nft")
    with nullcontext() if has_nft else without_nft():
        install(tmp_path)
        nomad.restart_client()

        eventually(lambda: succeeded("CHECK", workload.id))
        nomad.wait_for_health(workload)
        assert (nomad.running(1), nomad.task(workload)["Restarts"], succeeded("ADD", workload.id)) == ([workload], 0, 1)
        assert browse(lab.lan.netns, V4.host, nomad.host_port(workload))
        assert reaches(workload.netns, V4.fixed, 8500) == workload.reported
        assert lab.cli("repair", "--check").status == (0 if has_nft else 1)

    if not has_nft and link_backend == "nftables":  # No release can remove that link's rules without it.
        node.run("umount", "/usr/sbin/nft")
    nomad.stop(workload)
    traces = (workload.id, workload.reported, "link cnio-", "file ", "CNI-ORDER")
    assert [line for line in lab.state() if any(trace in line for trace in traces)] == []
