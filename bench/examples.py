"""Every verb and command on each example network, at a node's usual size and at ten times that.

The containers are real, and the runtime's cache has an entry for each.
"""

import json
from functools import partial
from statistics import median

from bench.measure import print_table
from tests.lab.conflists import job, ports
from tests.lab.host import HOME, Reply, sysctl
from tests.lab.product import ROOT

EXAMPLES = {path.stem: path for path in sorted((ROOT / "netconf-examples").glob("*.conflist"))}
UNWRAPPED = ROOT / "netconf-examples/unwrapped/vlan60.conflist"
ROUNDS = 3


class Node:
    """A lab that runs one example network, as Nomad would."""

    def __init__(self, lab, path):
        self.lab = lab
        self.conflist = json.loads(path.read_text(), object_hook=with_whole_pool)
        self.file = HOME / "net.d" / path.name
        self.file.parent.mkdir()
        self.file.write_text(json.dumps(self.conflist))
        self.containers = []
        sysctl("net.ipv4.ip_forward", 1)  # A link's host ports need it.
        for delegate in self.conflist["plugins"][0].get("delegates", ()):
            if "master" in delegate:
                lab.uplink(delegate["master"])

    def add(self, container, prefix=()):
        """ADD a container as the next job, with a TCP and a UDP port, and write its entry in the runtime's cache."""
        number = len(self.containers)
        runtime, env = ports(20000 + number), job(f"job{number}")
        reply = self.lab.add(self.conflist, container, runtime=runtime, prefix=prefix, **env)
        container.result = reply.ok()
        args = [pair.split("=") for pair in env["CNI_ARGS"].split(";")]
        container.cache_entry = self.lab.cache(self.conflist, container, runtime, args)
        self.containers.append(container)
        return reply

    def delete_last(self, prefix):
        """DEL the newest container, and remove its entry from the runtime's cache."""
        container = self.containers.pop()
        reply = self.lab.delete(self.conflist, container, prefix=prefix)
        container.cache_entry.unlink()
        return reply

    def grow_to(self, count):
        """Add containers until there are `count`."""
        while len(self.containers) < count:
            self.add(self.lab.container())

    def judge(self, *args, prefix):
        """Run a command that exits 1 if it has findings, which is no failure here."""
        reply = self.lab.cli(*args, prefix=prefix)
        assert reply.status in (0, 1) and reply.stdout and "internal error" not in reply.stderr, reply
        return Reply(0, "", "")

    def actions(self):
        """Yield each verb's and command's name with its action. Once all have run, the node is as it was."""
        lab, container = self.lab, self.lab.container()
        ours = next(index for index, plugin in enumerate(self.conflist["plugins"]) if plugin["type"] == "cni-order")
        netconf = {**lab.netconf(self.conflist, ours), "cniVersion": "1.1.0"}
        valid = [{"containerID": live.id, "ifname": "eth0"} for live in self.containers]
        folder = "--conf-dir", self.file.parent
        yield "ADD", partial(self.add, container)
        yield "CHECK", partial(lab.check, self.conflist, container)
        yield "DEL", self.delete_last
        container.destroy()
        yield "GC", partial(lab.invoke, "GC", {**netconf, "cni.dev/valid-attachments": valid})
        yield "STATUS", partial(lab.invoke, "STATUS", netconf)
        yield "VERSION", partial(lab.invoke, "VERSION", netconf)
        yield "list", partial(lab.cli, "list")
        yield "show", partial(lab.cli, "show", "default/job1")
        yield "why", partial(self.judge, "why", "default/job1", "8500/tcp")
        yield "adopt", partial(lab.cli, "adopt")
        yield "repair", partial(lab.cli, "repair")
        yield "cleanup", partial(lab.cli, "cleanup")
        yield "apply", partial(lab.cli, "apply", self.file)
        yield "doctor", partial(self.judge, "doctor", *folder)
        yield "metrics", partial(lab.cli, "metrics", *folder)
        yield "validate", partial(self.judge, "validate", self.file)
        yield "try", partial(lab.cli, "try", self.file)
        yield "wrap", partial(lab.cli, "wrap", UNWRAPPED)

    def medians(self):
        """The median milliseconds of each verb and command, by its name."""
        times = {}
        for _ in range(ROUNDS):
            for name, action in self.actions():
                times.setdefault(name, []).append(self.lab.measure(action).wall)
        return {name: median(walls) for name, walls in times.items()}


def with_whole_pool(fields):
    """An object of a conflist without the keys that narrow an address pool, so that a /24 holds 250 containers."""
    return {key: content for key, content in fields.items() if key not in ("rangeStart", "rangeEnd")}


def run(new_lab, options):
    """Time everything on the examples that the command line names, and print a table with a column for each."""
    sizes = options.usual, options.usual * 10
    cells = {}
    for example in options.examples:
        with new_lab() as lab:
            node, by_size = Node(lab, EXAMPLES[example]), []
            for size in sizes:
                node.grow_to(size)
                by_size.append(node.medians())
        usual, large = by_size
        for name in usual:
            cells.setdefault(name, []).append(f"{usual[name]:,.0f} / {large[name]:,.0f}")
    header = (f"Wall ms beside {sizes[0]} / {sizes[1]}", *options.examples)
    print_table(header, [(name, *row) for name, row in cells.items()])
