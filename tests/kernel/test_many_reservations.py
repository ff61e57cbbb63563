"""A pool that reservations have cut into many ranges: host-local is shown few, and leases as it would from all."""

import json
from pathlib import Path

import pytest

from tests.lab.conflists import bridge, job, macvlan, wrapped
from tests.lab.host import HOME
from tests.lab.product import STOCK_PLUGINS

LEASES = Path("/var/lib/cni/networks/net")
FREE = [f"10.70.0.{number}" for number in range(2, 201, 2)]
IPAM = {"type": "host-local", "subnet": "10.70.0.0/24", "rangeEnd": FREE[-1]}
ENTRIES = [
    {"match": {"namespace": "default", "name": f"job{number}"}, "ips": [f"10.70.0.{number}"]}
    for number in range(3, 200, 2)
]


@pytest.fixture(params=["probed", "not probed", "direct rules"])
def conflist(request):
    plugin = bridge(ipam=IPAM) if request.param == "direct rules" else macvlan(ipam=IPAM)
    return wrapped(plugin, workloads=ENTRIES, probe=5 if request.param == "probed" else 0)


def address_of_next(lab, conflist, **env):
    (address,) = lab.attached(conflist, **(env or job("ordinary"))).addresses()
    return address


def lease_to_others(addresses):
    LEASES.mkdir(parents=True, exist_ok=True)
    for address in addresses:
        (LEASES / address).write_text(f"other-{address}\r\neth0")


def before_host_local(lab, script):
    """Have host-local's input pass through a shell script."""
    lab.plugins = f"{HOME}/first:{STOCK_PLUGINS}"
    program = HOME / "first/host-local"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n({script}) | {STOCK_PLUGINS}/host-local\n")
    program.chmod(0o755)


def test_host_local_sees_few_ranges_for_any_verb(lab, conflist):
    before_host_local(lab, f"tee {HOME}/$CNI_COMMAND.json")
    container = lab.attached(conflist, **job("ordinary"))

    lab.check(conflist, container).ok()
    lab.delete(conflist, container).ok()

    seen = (json.loads((HOME / f"{verb}.json").read_text()) for verb in ("ADD", "CHECK", "DEL"))
    assert [len(config["ipam"]["ranges"][0]) for config in seen] == [32, 1, 1]
    assert not list(LEASES.glob("10.*"))


def test_addresses_are_given_in_turn_and_round_the_end(lab, conflist):
    lease_to_others([])
    (LEASES / "last_reserved_ip.0").write_text(FREE[-3])

    assert [address_of_next(lab, conflist) for _ in range(4)] == [*FREE[-2:], *FREE[:2]]


def test_a_free_address_is_found_behind_many_full_ranges_and_a_full_pool_is_an_error(lab, conflist):
    lease_to_others(FREE[:70] + FREE[71:])

    assert address_of_next(lab, conflist) == FREE[70]

    before = lab.state()
    assert "no IP addresses available" in lab.add(conflist, lab.container(), **job("ordinary")).error()
    assert lab.state() == before


def test_a_requested_or_reserved_address_is_given_wherever_it_is(lab, conflist):
    assert address_of_next(lab, conflist, **job("ordinary", more=f"IP={FREE[80]};")) == FREE[80]
    assert address_of_next(lab, conflist, **job("job151")) == "10.70.0.151"


def test_an_add_whose_ranges_others_fill_meanwhile_starts_again_with_the_whole_pool(lab):
    taking = f"cd {LEASES} && for ip in {' '.join(FREE[:32])}; do echo other >$ip; done"
    before_host_local(lab, f"[ $CNI_COMMAND = ADD ] && {taking}\ncat")
    lease_to_others([])

    assert address_of_next(lab, wrapped(macvlan(ipam=IPAM), workloads=ENTRIES, probe=0)) == FREE[32]
