"""For a longer walk, or another: scripts/test tests/kernel/test_walk.py --walk-steps 2000 --walk-seed 7"""

import pytest

from tests.kernel import walk_mending  # noqa: F401 (it adds its steps)
from tests.kernel.walk import Walk
from tests.lab.tools import newest_plugins


@pytest.mark.parametrize("rules", ["nft", "legacy", "native"])
def test_no_step_costs_a_live_container_anything_and_nothing_is_left(lab, request, rules):
    if rules == "native":
        lab.plugins = newest_plugins()
    else:
        lab.use_backend(rules)

    seed = f"{request.config.getoption('walk_seed')} {rules}"
    Walk(lab, seed, on_nftables=rules == "native").run(request.config.getoption("walk_steps"))
