"""From each earlier release to this one, under running containers."""

import pytest

from tests.lab.conflists import BANDWIDTH, FIREWALL, PORTMAP, TUNING, bridge, chained, macvlan, ports, ptp, wrapped
from tests.lab.product import ROOT, released_source, run_installer

SHAPES = [
    wrapped(bridge(70, dual=True, macspoofchk=True), TUNING, PORTMAP, FIREWALL, BANDWIDTH, name="full"),
    wrapped(ptp(71, dual=True), PORTMAP, name="ptp"),
    wrapped(macvlan(start=10), bridge(72, ifname="aux0", name="shared"), name="pair"),
    wrapped(
        macvlan(dual=True), PORTMAP, FIREWALL, hostLink={"allow": ["53/udp"], "routes": ["10.9.0.0/24"]}, name="link"
    ),
    chained(bridge(73), FIREWALL, PORTMAP, name="chained"),
]


@pytest.mark.parametrize(
    ("version", "backend"),
    [("0.1.0", "nft"), ("0.2.0", "legacy"), ("0.3.0", "nft"), ("0.3.0", "legacy")],
    indirect=["backend"],
)
def test_attachments_of_each_shape_are_checked_and_removed_whole_after_an_upgrade(lab, backend, version, tmp_path):
    def install(source):
        done = run_installer("--bin-dir", tmp_path / "bin", "--lib-dir", tmp_path / "lib", source=source)
        assert done.returncode == 0, done.stderr

    def attach_all(first_port):
        return [(one, lab.attached(one, runtime=ports(first_port + i))) for i, one in enumerate(SHAPES)]

    for conflist, container in attach_all(8000):  # Bridges and the stock plugins' shared chains stay.
        lab.delete(conflist, container).ok()
    lab.cli("cleanup", "--all").ok()
    before = lab.state()
    install(released_source(tmp_path / "source", version))
    lab.executable = tmp_path / "bin/cni-order"
    stopped, destroyed, abandoned = (attach_all(port) for port in (8100, 8200, 8300))
    assert lab.cli("--version").ok() == f"cni-order v{version}\n"

    install(ROOT)

    for conflist, container in stopped:
        lab.invoke("CHECK", lab.netconf(conflist, -1, previous=container.result), container).ok()
    assert lab.cli("cleanup").ok().endswith("0 removed, 0 failed, 15 live\n")
    for _, container in (*destroyed, *abandoned):
        container.destroy()
    reclaiming = lab.attached(SHAPES[1], runtime=ports(8301))
    assert [item for item in lab.state() if abandoned[1][1].id in item] == []
    for conflist, container in (*stopped, *destroyed, abandoned[-1], (SHAPES[1], reclaiming)):
        lab.delete(conflist, container).ok()
    lab.cli("cleanup", "--all").ok()
    assert (lab.state(), [container.links() for _, container in stopped]) == (before, [[]] * len(SHAPES))
