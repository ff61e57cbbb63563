"""The README, day one, the recipes and the troubleshooting page, typed as they are written."""

import json
import re
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, job, macvlan, ports, stock, wrapped
from tests.lab.dhcp import SOCKET, start_server
from tests.lab.host import HOME, SYSTEM_PATH, sh, wait_until
from tests.lab.manual import blocks, page, sections, shows, transcript
from tests.lab.namespaces import inside
from tests.lab.product import copy_source, offline_pip
from tests.lab.tools import fetched
from tests.lab.traffic import is_refused
from tests.runtimes.harness.node import CONFLISTS, LOGS, PLUGINS, ROOTFS, eventually, installed
from tests.runtimes.harness.nomad import COMMON, DockerNomad
from tests.runtimes.test_consul import consul, start_consul

FIXED = "169.254.1.1"
LAN = CONFLISTS / "lan.conflist"


def terminal(node, folder, **programs):
    """The command that runs a script in that folder. `programs` are scripts. The node has no network for apt."""
    shims = HOME / "shims"
    for name, script in {"sudo": '[ "$1" = apt ] || exec "$@"', **programs}.items():
        node.write(shims / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = [f"{key}={value}" for key, value in offline_pip().items() if key.startswith("PIP_")]
    return ["env", "-C", folder, f"PATH={shims}:{HOME}/path:/usr/local/bin:{SYSTEM_PATH}", *env, "sh", "-ec"]


def running(program):
    return f'exec "{program}" "$@"'


def fresh_clone(node, folder):
    """Take cni-order off the node, leave the stock plugins only where Debian has them, and return a new clone."""
    clone = copy_source(folder / "clone")
    (clone / ".cache/wheels").unlink()
    for installed_to in (PLUGINS, "/usr/local/bin", "/usr/local/lib"):
        node.run("mount", "-t", "tmpfs", "empty", installed_to)
    return clone


def test_the_readmes_commands_work_on_a_node_that_has_never_had_cni_order(node, tmp_path):
    shell = terminal(node, fresh_clone(node, tmp_path))
    # The last block's scripts are left to .ci/run, which is running this through one of them.
    (_, demonstration), (_, installation), _ = blocks(page("README.md"))

    assert "This node is well." in node.run(*shell, installation)

    bare, with_ours = transcript(demonstration)
    for command, shown in (bare, with_ours):
        reply = node.call(*shell, command)
        assert shows(reply.stdout, shown), (command, reply)


class PackagedNomad(DockerNomad):
    """Its client knows of CNI only what /etc/nomad.d says."""

    def _spawn(self, name, settings):
        config = self._node.write(HOME / f"{name}.hcl", COMMON + re.sub(r" *cni_.*\n", "", settings))
        folder = ["-config", "/etc/nomad.d"] * (name == "client")
        return self._node.spawn(f"nomad-{name}", self._program, "agent", "-config", config, *folder)


class Reader:
    """Follows day one and the recipes on one node. A JSON block that is no whole object has keys for the wrapper."""

    def __init__(self, node, folder):
        self.node, self.folder, self.nomad = node, fresh_clone(node, folder), PackagedNomad(node)
        self.recipes = sections(page("docs/recipes.md"))
        CONFLISTS.rmdir()  # No Debian package that day one names makes it.
        Path("/etc/nomad.d").mkdir(exist_ok=True)
        self.shell = terminal(node, self.folder, nomad=running(fetched("nomad-1.11.3/bin/nomad")))
        (image,) = re.findall(r'image = "(.*)"', page("docs/day-one.md"))
        sh("tar", "-cf", HOME / "busybox.tar", "-C", ROOTFS, ".")
        self.nomad.docker.run("import", HOME / "busybox.tar", image)

    def follow_recipe(self, title):
        return self.follow(self.recipes.pop(title))

    def follow(self, text):
        """Do what the text says, and return the job's allocation once its health check has passed."""
        names = iter(re.findall(r"[Ss]ave this as `(.*?)`", text))
        for language, block in blocks(text):
            if language == "console":
                for command, shown in transcript(block):
                    self._type(command, shown)
            elif language == "sh":
                self.node.spawn("daemon", *self.shell, block)
                eventually(SOCKET.exists)
            elif block.startswith('"'):
                conflist = json.loads(LAN.read_text())
                conflist["plugins"][0] |= json.loads(f"{{{block}}}")
                LAN.write_text(json.dumps(conflist))
            else:
                file = self.folder / next(names)
                assert file.parent.is_dir()
                self.node.write(file, block).chmod(0o600)
        (workload,) = self.nomad.running(1)
        self.nomad.wait_for_health(workload)
        return workload

    def _start_service(self):
        """Run the command of the unit that install.sh wrote. The node has no systemd to do that."""
        unit = self.node.call("cat", "/usr/local/lib/systemd/system/cni-order-watch.service").stdout
        self.node.spawn("watch", *re.search(r"^ExecStart=(.*)", unit, re.M)[1].split())

    def _type(self, command, shown):
        """Type a command. One whose output is shown is typed until the job has got far enough to give that."""
        if command == "sudo systemctl restart nomad":
            self.nomad.start_agents()
            return
        replies = []

        def done():
            replies.append(self.node.call(*self.shell, command))
            return not shown or shows(replies[-1].stdout, shown)

        with suppress(AssertionError):
            wait_until(done, 90, pause=0.3)
        assert shows(replies[-1].ok(), shown or "..."), (command, replies[-1])
        if command == "sudo ./install.sh":
            self._start_service()


def answers(netns, address):
    """Whether the job's server accepts a connection from that netns."""
    with inside(netns), socket.socket() as client:
        client.settimeout(10)
        return client.connect_ex((address, 8080)) == 0


def test_day_one_and_each_recipe_give_a_healthy_job_what_they_promise(node, servers, tmp_path):
    start_consul(node)
    start_server(node.lab, 60, 60)
    servers.listen(None, 22)
    vlan = node.lab.uplink("lan0.60", theirs=["10.60.0.254/24"])
    for program in ("jq", "tcpdump"):
        installed(program)
    reader = Reader(node, tmp_path)

    workload = reader.follow(page("docs/day-one.md"))
    assert node.addresses(workload)["eth0"] == ["192.168.50.100"]
    assert is_refused(servers, workload.netns, FIXED, 22)
    assert [path.stat().st_mode & 0o777 for path in CONFLISTS.iterdir()] == [0o600, 0o600]
    sh("nft delete table inet cni_order")
    eventually(lambda: "restored: host links" in (LOGS / "watch.log").read_text())

    reader.follow_recipe("A shell or tcpdump in a job's network")

    workload = reader.follow_recipe("Consul's DNS")
    with inside(workload.netns):
        assert "consul" in consul("catalog/services", FIXED)

    workload = reader.follow_recipe("Two VLANs")
    assert workload.reported.startswith("192.168.50.") and answers(vlan.netns, "10.60.0.100")

    neighbour = node.lab.container()
    node.lab.lan.sh(f"ip link add eth0 link wire netns {neighbour.name} type macvlan mode bridge")
    neighbour.sh("ip -batch -", stdin="addr add 192.168.50.120/24 dev eth0\nlink set eth0 up")
    workload = reader.follow_recipe("A cluster's addresses")
    assert workload.reported == "192.168.50.121" and answers(node.lab.lan.netns, workload.reported)

    workload = reader.follow_recipe("A fixed address")
    assert node.addresses(workload)["eth0"] == ["192.168.50.53"]

    workload = reader.follow_recipe("DHCP")
    assert "02:00:5e:10:00:53" in sh("ip link show eth0", netns=workload.netns)
    assert node.addresses(workload)["eth0"] == ["192.168.50.60"]

    reader.nomad.stop(workload)
    assert (reader.recipes, node.lab.records()) == ({}, [])
    assert [item for item in node.lab.state() if "192.168.50." in item or "link cnio-" in item] == []


def start(node, conflist, name="web", **keys):
    node.configure(conflist)
    return node.lab.attached(conflist, "3f2a9c1d", **job(name, "prod", "app"), **keys)


def linked(**keys):
    return wrapped(macvlan(), name="lan", hostLink=keys)


def bridged(**keys):
    return wrapped(bridge(**keys), FIREWALL, PORTMAP, name="apps")


def reloaded(node, servers):
    start(node, bridged(), runtime=ports(8080))
    sh("nft flush ruleset")


def with_a_closed_and_an_open_port(node, servers):
    start(node, linked(allow=["8200/tcp"], services={"8500/tcp": "127.0.0.1:8500"}), "db")
    servers.listen(None, 22)
    servers.listen(None, 8500, ["127.0.0.1"])


def behind_another_firewall(node, servers):
    start(node, linked(allow=[]))
    sh("nft -f -", stdin="table inet other { chain input { type filter hook input priority 0; policy drop; }; }")


def beside_docker(node, servers):
    start(node, bridged(), runtime=ports(8080))
    sh("iptables -P FORWARD DROP")


def with_a_full_pool(node, servers):
    start(node, bridged(ipam={"type": "host-local", "subnet": "10.88.0.0/30"}))


def without_dels(node, servers):
    node.lab.attached(stock(bridge(), name="apps")).destroy()
    start(node, bridged()).destroy()


FAULTS = {
    "Ports or outbound traffic fail after a firewall reload": reloaded,
    "A container can't reach a port of the host": with_a_closed_and_an_open_port,
    "Health checks fail": behind_another_firewall,
    "A host port works only from the host": beside_docker,
    "A container doesn't start": with_a_full_pool,
    "Rules and leases pile up": without_dels,
}
SYMPTOMS = {title: text for title, text in sections(page("docs/troubleshooting.md")).items() if blocks(text)}


@pytest.mark.parametrize("title", SYMPTOMS)
def test_the_commands_print_what_the_troubleshooting_page_shows(node, servers, title):
    FAULTS[title](node, servers)
    typed = [pair for _, block in blocks(SYMPTOMS[title]) for pair in transcript(block)]
    assert typed

    for command, shown in typed:
        reply = node.lab.cli(*command.removeprefix("sudo cni-order ").split(), CNI_PATH=None)

        assert shows(reply.stdout, shown), f"{command} printed:\n{reply.stdout}{reply.stderr}"
