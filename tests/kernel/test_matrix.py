"""Every chain in every situation, dual stack, beside a bystander.

The set-ups take turns, so that each meets every chain and every situation. --whole-matrix runs all combinations.
"""

from itertools import combinations

from tests.kernel.situations import CHAINS, SITUATIONS, run
from tests.lab.tools import fetched, newest_plugins

# The chains that run on each.
SETUPS = {
    "iptables-nft": list(CHAINS),
    "iptables-legacy": list(CHAINS),
    "plugins-1.3.0": list(CHAINS),
    "native-nftables": ["nomad", "ptp", "full", "macvlan", "hostlink-full"],
}


def cases(whole):
    for row, chain in enumerate(CHAINS):
        setups = [setup for setup, chains in SETUPS.items() if chain in chains]
        for column, situation in enumerate(SITUATIONS):
            for setup in setups if whole else [setups[(row + column) % len(setups)]]:
                yield chain, situation, setup


def pytest_generate_tests(metafunc):
    if "setup" in metafunc.fixturenames:
        metafunc.parametrize(("chain", "situation", "setup"), list(cases(metafunc.config.getoption("whole_matrix"))))


def test_the_chosen_cases_hold_every_pair_of_the_whole_matrix():
    chosen, whole = ({pair for case in cases(whole) for pair in combinations(case, 2)} for whole in (False, True))

    assert chosen == whole


def test_wrapped_nothing_is_left_and_nobody_is_harmed(lab, chain, situation, setup):
    if setup == "plugins-1.3.0":
        lab.plugins = fetched("cni-plugins-1.3.0/lib/cni")
    elif setup == "native-nftables":
        lab.plugins = newest_plugins()
    backend = "legacy" if setup == "iptables-legacy" else "nft"

    replies, left, lost = run(lab, chain, situation, backend, on_nftables=setup == "native-nftables")

    assert [reply for reply in replies if reply.status] == []
    assert (left, lost) == ([], [])


def test_the_matrix_sees_what_the_bare_plugins_leak(lab):
    _, left, _ = run(lab, "nomad", "netns_gone", wrap=False)

    assert [item for item in left if "-j MASQUERADE" in item]
