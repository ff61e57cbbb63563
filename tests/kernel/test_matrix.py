"""Every chain in every situation, dual stack, beside a bystander."""

import pytest

from tests.kernel.situations import CHAINS, LINKS, SITUATIONS, run
from tests.lab.tools import fetched, newest_plugins

STOCK_CHAINS = [chain for chain in CHAINS if chain not in LINKS]
# The cells in which the stock plugins do right: they have nothing there to forget.
STOCK_IS_CLEAN = {
    "clean": ("ptp", "macvlan"),
    "no_prev_result": ("ptp", "macvlan"),
    "failed_add": ("ptp", "macvlan"),
    "no_runtime_config": ("ptp", "macvlan"),
    "back_end_switched": ("macvlan",),
    "late_del_after_the_address_was_leased_again": ("ptp", "macvlan"),
}


def assert_nothing_left_and_nobody_harmed(lab, backend, chain, situation, on_nftables=False):
    replies, left, lost = run(lab, backend, chain, situation, True, on_nftables)

    assert [reply for reply in replies if reply.status] == []
    assert (left, lost) == ([], [])


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("chain", CHAINS)
def test_wrapped_nothing_is_left_and_nobody_is_harmed(lab, backend, chain, situation):
    assert_nothing_left_and_nobody_harmed(lab, backend, chain, situation)


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("chain", CHAINS)
def test_the_same_holds_on_plugins_1_3_0(lab, chain, situation):
    lab.plugins = fetched("cni-plugins-1.3.0/lib/cni")
    assert_nothing_left_and_nobody_harmed(lab, "nft", chain, situation)


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("chain", ["nomad", "ptp", "full", "macvlan", "hostlink-nftables"])
def test_the_same_holds_on_the_newest_plugins_native_nftables_back_ends(lab, chain, situation):
    lab.plugins = newest_plugins()
    assert_nothing_left_and_nobody_harmed(lab, "nft", chain, situation, on_nftables=True)


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("chain", STOCK_CHAINS)
def test_unwrapped_the_same_cells_leak_or_harm(lab, backend, chain, situation):
    _, left, lost = run(lab, backend, chain, situation, wrap=False)

    assert bool(left or lost) == (chain not in STOCK_IS_CLEAN.get(situation, ())), (left, lost)
