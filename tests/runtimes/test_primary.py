"""The address that each runtime reports."""

import re

import pytest

from tests.runtimes.harness.networks import with_aux0, with_host_link
from tests.runtimes.harness.nomad import Nomad


@pytest.mark.parametrize(
    ("conflist", "second"), [(with_aux0(), "aux0"), (with_host_link(), "host0")], ids=["aux0", "hostLink"]
)
def test_a_runtime_reports_the_macvlan_address_and_leaves_nothing(node, runtime, conflist, second):
    node.configure(conflist)
    before = node.baseline(conflist)

    workload = runtime.start("net")

    addresses = node.addresses(workload)
    assert set(addresses) == {"eth0", second}
    assert [workload.reported] == addresses["eth0"] == ["192.168.50.101"]
    runtime.stop(workload)
    assert node.lab.state() == before


@pytest.mark.alone
def test_the_nomad_that_picks_at_random_is_right_20_times_in_20(node):
    node.configure(with_aux0())

    workloads = Nomad(node, "1.3.14").start_many("net", 20)

    assert {workload.reported for workload in workloads} == {f"192.168.50.{n}" for n in range(100, 120)}
    for workload in workloads:
        addresses = node.addresses(workload)
        assert addresses["eth0"] == [workload.reported] and addresses["aux0"]


@pytest.mark.parametrize(
    ("runtime", "label", "ifname"),
    [
        ("nomad", "Nomad", "aux0"),
        ("podman", "podman", "aux0"),
        ("cri", "containerd", "eth0"),
        ("cri-2", "containerd", "eth0"),
    ],
    indirect=["runtime"],
)
def test_validate_predicts_what_is_reported_when_secondary_addresses_are(node, runtime, label, ifname):
    path = node.configure(with_aux0(secondaryAddresses="report"))
    forecast = node.cli("validate", path).ok().partition("the address reported is that of:")[2]

    workload = runtime.start("net")

    assert re.search(rf"{label} (\w+)", forecast)[1] == ifname
    assert [workload.reported] == node.addresses(workload)[ifname]
