"""The odd DELs that containerd sends."""

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, stock, wrapped
from tests.lab.traffic import ask
from tests.runtimes.harness.containerd import Cri, Ctr
from tests.runtimes.harness.networks import succeeded, with_everything
from tests.runtimes.harness.node import PLUGINS

BRIDGED = (bridge(), FIREWALL, PORTMAP)
pytestmark = pytest.mark.parametrize("major", [1, 2], ids=["containerd 1", "containerd 2"])


def test_a_normal_ctr_exit_leaks_with_the_stock_plugins_and_not_once_they_are_wrapped(node, major):
    ctr = Ctr(node, major)
    node.configure(stock(*BRIDGED))
    leaky = ctr.start("net")
    ctr.stop(leaky)
    assert any(leaky.id in rule for rule in node.lab.rules())
    node.configure(wrapped(*BRIDGED))
    before = node.lab.state()

    ctr.stop(ctr.start("net"))

    assert [line for line in node.lab.state() if line not in before] == []


def test_both_of_cris_dels_succeed_and_leave_nothing(node, servers, major):
    conflist = with_everything(version="1.1.0" if major == 2 else "1.0.0")
    node.configure(conflist)
    before = node.baseline(conflist)
    for plugin in PLUGINS.iterdir() if major == 2 else ():  # Its bin_dirs has the stock plugins' own folder too.
        if plugin.name != "cni-order":
            plugin.unlink()
    cri = Cri(node, major)
    pod = cri.start("net")
    servers.listen(pod.netns, 80)
    assert ask(node.lab.lan.netns, "192.168.50.1", 8080)
    assert "shop/web" in [row["workload"] for row in node.cli("list", "--json").ok()]

    cri.stop(pod)

    assert succeeded("DEL", pod.id) == 2
    assert node.lab.state() == before
