"""The pure part of `repair`, and the arithmetic of pools."""

import cProfile
import gc
import pstats
from types import SimpleNamespace

import pytest

from cni_order.commands.conflist.pools import pools
from cni_order.config.chains import Chain, Delegate
from cni_order.firewall.listing import Listing
from cni_order.firewall.native import NativeRules
from cni_order.firewall.ruleset import Table
from cni_order.firewall.transaction import Transaction, change_adding
from cni_order.objects.owner import owner_of
from cni_order.objects.ports_wanted import wanted_mappings
from cni_order.spec.results import read_result


def port_parts(backend, containers, mappings):
    for number in range(containers):
        wanted = [
            {"hostPort": 1 + number * mappings + n, "containerPort": 80, "protocol": "tcp"} for n in range(mappings)
        ]
        config = {"type": "portmap", "backend": backend, "runtimeConfig": {"portMappings": wanted}}
        result = read_result({"ips": [{"address": f"10.0.{number}.2/16"}]}, "1.0.0", "eth0", "/netns", "")
        chain = Chain("eth0", "net", (Delegate("", config, "1.0.0"),), result=result)
        state = SimpleNamespace(is_native=lambda *_: backend == "nftables", supports=lambda *_: True, record_of=id)
        yield from (part for one in wanted_mappings(owner_of(f"c{number}", chain), state) for part in one.parts)


def restore_and_compare(backend, containers, mappings):
    """Returns how many mappings were written."""
    parts = list(port_parts(backend, containers, mappings))
    if backend == "nftables":
        parts = [part for part in parts if isinstance(part, NativeRules)]
        transaction, listing = Transaction(Listing()), Listing()
        transaction.add_native(parts)
        written = [command["add"] for command in transaction.native_commands]
        listing.add_native_table(parts[0].table, written)
        lacks = listing.lacks_native
    else:
        written = list(change_adding(Table("nat"), parts).lines())
        lacks = (Table("nat", "\n".join(line.replace("-I ", "-A ", 1) for line in written).encode())).lacks
    assert not any(map(lacks, parts))
    return sum("to-destination" in str(one) or "'dnat'" in str(one) for one in written)


@pytest.fixture
def no_collection():
    """Before 3.11.3, collecting garbage under a profiler can crash Python."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("backend", ["iptables", "nftables"])
@pytest.mark.parametrize("shape", [lambda n: (n, 1), lambda n: (1, n)], ids=["containers", "mappings"])
def test_the_work_is_linear_in_the_port_mappings(backend, shape, no_collection):
    def calls(size):
        with cProfile.Profile() as profile:
            assert restore_and_compare(backend, *shape(size)) == size
        return pstats.Stats(profile).total_calls

    assert calls(240) < 4.4 * calls(60)


@pytest.mark.parametrize(
    ("ipam", "expected"),
    [
        ({"subnet": "10.0.0.0/29"}, [(5, 3)]),
        ({"subnet": "10.0.0.0/29", "gateway": "192.0.2.1"}, [(6, 4)]),
        ({"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.3", "rangeEnd": "10.0.0.3"}, [(1, 0)]),
        (
            {"ranges": [[{"subnet": "10.0.0.0/30"}, {"subnet": "10.0.1.0/30"}], [{"subnet": "fd00::/126"}]]},
            [(2, 1), (2, 2)],
        ),
        ({"subnet": "fd00::/64"}, [(2**64 - 2, 2**64 - 2)]),
        ({"subnet": "usePodCidr", "ranges": [7, [{"subnet": "10.0.0.0/24", "rangeStart": 3}]]}, []),
    ],
)
def test_a_pool_is_what_host_local_can_lease(tmp_path, ipam, expected):
    (tmp_path / "net").mkdir()
    for name in ("10.0.0.2", "10.0.0.3", "10.9.9.9", "lock", "last_reserved_ip.0"):
        (tmp_path / "net" / name).touch()
    config = {"type": "bridge", "ipam": {"type": "host-local", "dataDir": str(tmp_path), **ipam}}

    found = pools([Chain("eth0", "net", (Delegate("", config, "1.0.0"),))])

    assert [(pool.size, pool.free) for pool in found] == expected
