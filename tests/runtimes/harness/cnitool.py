"""cnitool, which is libcni and nothing else."""

from tests.lab.tools import fetched

from .node import CONFLISTS, PLUGINS, Workload


def first_address(result):
    """The first IP address of a CNI result, without its prefix length."""
    return result["ips"][0]["address"].partition("/")[0]


class Cnitool:
    def __init__(self, node):
        self._node = node
        self._program = fetched("cni-1.0.1/bin/cnitool")

    def run(self, verb, network, netns):
        """Run a verb of cnitool, which must succeed, and return its output."""
        return self._node.run(self._program, verb, network, netns, CNI_PATH=PLUGINS, NETCONFPATH=CONFLISTS)

    def start(self, network):
        """Add a new netns to the network, and return it as a Workload."""
        netns = self._node.lab.container().netns
        return Workload(network, netns, first_address(self.run("add", network, netns)))

    def stop(self, workload):
        """Send the workload's DEL."""
        self.run("del", workload.id, workload.netns)
