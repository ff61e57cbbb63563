import fcntl
import os
import shutil
import tempfile
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.kernel.walk", "tests.kernel.walk_mending", "tests.kernel.mishaps", "tests.lab")

from tests.lab import product  # noqa: E402
from tests.lab.host import SYSTEM_PATH, Lab  # noqa: E402
from tests.lab.namespaces import throwaway_host  # noqa: E402
from tests.lab.site import Site  # noqa: E402
from tests.lab.tools import missing  # noqa: E402
from tests.lab.traffic import Servers  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=20)
settings.load_profile("seeded")

QUICK_SAMPLE = 2


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the unit tests, and a sample of each file on the kernel")
    parser.addoption("--whole-matrix", action="store_true", help="every case of the fault matrix, not every pair")
    parser.addoption("--walk-steps", type=int, default=150, help="the length of each random walk")
    parser.addoption(
        "--direct-cases", type=int, default=10, help="configs for each release, direct rules against plugins"
    )
    parser.addoption("--walk-seed", default="1", help="which random walk, and which pairs of mishaps")
    parser.addoption("--mishap-pairs", type=int, default=3, help="pairs of mishaps for each kind of network")


def pytest_configure(config):
    """With --quick, have hypothesis draw few examples."""
    if config.getoption("quick"):
        settings.load_profile("few")


def pytest_collection_modifyitems(config, items):
    """Take --quick's sample, and order the tests so that the workers end together.

    scripts/test has xdist deal the tests out one by one, in this order.
    """
    if config.getoption("quick"):
        chosen = [item for _, group in groupby(items, lambda item: item.path) for item in sample(list(group))]
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen
    # Before each `alone` test all workers stand idle until the slowest is done. Behind the unit tests, none is slow.
    items.sort(key=lambda item: (bool(item.get_closest_marker("alone")), item.path.parent.name == "unit"))
    spread(items, "guest", 0, 0.45)
    spread(items, "shipping", 0, 0.5)
    spread(items, "runtimes", 0, 0.6)


def spread(items, folder, start, end):
    """Space a folder's tests out over a share of the run.

    A guest takes a whole core and a runtime mostly waits, so they mix well. Both are too slow to come last.
    """
    slow = [item for item in items if item.path.parent.name == folder and not item.get_closest_marker("alone")]
    total, items[:] = len(items), [item for item in items if item not in slow]
    for number, item in enumerate(slow):
        items.insert(int(total * (start + (end - start) * number / len(slow))), item)


def sample(items):
    """What --quick takes of one file's tests: a few, evenly spread, that need no more than scripts/test installs."""
    folder = items[0].path.parent.name
    if folder == "unit":
        return items
    if folder in ("guest", "runtimes", "shipping"):
        return []
    light = [item for item in items if not item.get_closest_marker("alone")]
    step = len(light) // QUICK_SAMPLE + 1
    return light[step // 2 :: step]  # Not from the first, which tends to be the file's longest story.


@pytest.fixture(scope="session")
def executable():
    """The path of cni-order, installed once for each worker, where a user without root can run it too."""
    if os.geteuid() != 0:
        missing("root", "run scripts/test")
    needed = (f"{product.STOCK_PLUGINS}/bridge", "ip", "iptables-legacy", "nft", "conntrack", "strace")
    for tool in needed:
        if not shutil.which(tool, path=SYSTEM_PATH):
            missing(tool, "run scripts/test, which installs it")
    with tempfile.TemporaryDirectory(prefix="cni-order-") as folder:
        os.chmod(folder, 0o755)
        yield product.install(Path(folder))


@pytest.fixture
def turn(request, tmp_path_factory):
    """Wait for the test's turn on the machine, and hold it.

    A test marked `alone` has the machine to itself. That is for one whose load could run out another's `timeout`, and
    for one that gives a common address to a netns with no link to any host, such as a tap's: every lab's census takes
    such a netns for one of its own containers.
    """
    shared = tmp_path_factory.getbasetemp().parent
    with open(shared / "gate", "w") as gate, open(shared / "machine", "w") as machine:
        fcntl.flock(gate, fcntl.LOCK_EX)
        fcntl.flock(machine, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        yield


@pytest.fixture
def lab(executable, turn):
    """A Lab in network and mount namespaces of the test's own."""
    with throwaway_host():
        host = Lab(executable)
        yield host
        host.close()


@pytest.fixture(params=["nft", "legacy"])
def backend(request, lab):
    """Run the test once with each iptables back end, "nft" and "legacy", and give its name."""
    lab.use_backend(request.param)
    return request.param


@pytest.fixture
def servers(lab):
    """Servers that the test can have listen anywhere in the lab."""
    running = Servers()
    yield running
    running.close()


@pytest.fixture
def site(lab, servers):
    """A Site whose host serves ports 22 and 8500."""
    site = Site(lab, servers)
    site.listen(None, 22, 8500)
    return site
