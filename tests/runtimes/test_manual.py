"""The README, the recipes and the troubleshooting page, typed as they are written."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, job, macvlan, ports, stock, wrapped
from tests.lab.dhcp import SOCKET, start_server
from tests.lab.host import HOME, SYSTEM_PATH, sh, wait_until
from tests.lab.manual import blocks, page, sections, shows, transcript
from tests.lab.namespaces import inside
from tests.lab.product import ROOT, copy_source, offline_pip
from tests.lab.reloads import Watch
from tests.lab.tools import fetched
from tests.lab.traffic import is_refused
from tests.runtimes.harness.node import CONFLISTS, PLUGINS, ROOTFS, eventually
from tests.runtimes.harness.nomad import COMMON, DockerNomad
from tests.runtimes.test_consul import consul, start_consul

FIXED = "169.254.1.1"


def terminal(node, folder, **programs):
    """The command that runs a script in that folder. `programs` are scripts. The node has no network for apt."""
    shims = HOME / "shims"
    for name, script in {"sudo": '[ "$1" = apt ] || exec "$@"', **programs}.items():
        node.write(shims / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = [f"{key}={value}" for key, value in offline_pip().items() if key.startswith("PIP_")]
    return ["env", "-C", folder, f"PATH={shims}:{HOME}/path:/usr/local/bin:{SYSTEM_PATH}", *env, "sh", "-ec"]


def running(program):
    return f'exec "{program}" "$@"'


def test_the_readmes_commands_work_on_a_node_that_has_never_had_cni_order(node, tmp_path):
    clone = copy_source(tmp_path / "clone")
    (clone / ".cache/wheels").unlink()
    for folder in (PLUGINS, "/usr/local/bin", "/usr/local/lib"):
        node.run("mount", "-t", "tmpfs", "empty", folder)
    shell = terminal(node, clone)
    # The scripts are left to .ci/run, which is running this through one of them.
    found = blocks(page("README.md"))
    first, last = (text for language, text in found if language == "sh" and not text.startswith("scripts/"))

    reply = node.call(*shell, first)

    assert reply.ok().endswith("ok: nothing is left\n") and "no port of the host" in reply.stderr
    assert "0 live attachments" in node.run(*shell, last)


class PackagedNomad(DockerNomad):
    """Its client knows of CNI only what /etc/nomad.d says."""

    def _spawn(self, name, settings):
        config = self._node.write(HOME / f"{name}.hcl", COMMON + re.sub(r" *cni_.*\n", "", settings))
        folder = ["-config", "/etc/nomad.d"] * (name == "client")
        return self._node.spawn(f"nomad-{name}", self._program, "agent", "-config", config, *folder)


class Reader:
    """Follows the recipes on one node. A JSON block that is no whole object has keys for the wrapper."""

    def __init__(self, node, folder):
        self.node, self.folder, self.nomad = node, folder, PackagedNomad(node)
        self.recipes = sections(page("docs/recipes.md"))
        for plugin in PLUGINS.iterdir():  # As on Debian, the stock plugins are only in /usr/lib/cni.
            if plugin.name != "cni-order":
                plugin.unlink()
        Path("/etc/nomad.d").mkdir(exist_ok=True)
        shutil.copytree(ROOT / "netconf-examples", folder / "netconf-examples")
        programs = {"nomad": fetched("nomad-1.11.3/bin/nomad"), "cni-order": PLUGINS / "cni-order"}
        self.shell = terminal(node, folder, **{name: running(path) for name, path in programs.items()})
        (image,) = re.findall(r'image = "(.*)"', page("docs/recipes.md"))
        sh("tar", "-cf", HOME / "busybox.tar", "-C", ROOTFS, ".")
        self.nomad.docker.run("import", HOME / "busybox.tar", image)

    def follow(self, title):
        """Returns the job's allocation, once its health check has passed."""
        text = self.recipes.pop(title)
        names = iter(re.findall(r"Save .* as `(.*?)`", text))
        for language, block in blocks(text):
            if language == "console":
                for command, shown in transcript(block):
                    self._type(command, shown)
            elif language == "sh":
                self.node.spawn("daemon", *self.shell, block)
                eventually(SOCKET.exists)
            elif block.startswith('"'):
                conflist = json.loads((CONFLISTS / "lan.conflist").read_text())
                conflist["plugins"][0] |= json.loads(f"{{{block}}}")
                self.node.configure(conflist)
            else:
                self.node.write(self.folder / next(names), block)
        (workload,) = self.nomad.running(1)
        self.nomad.wait_for_health(workload)
        return workload

    def _type(self, command, shown):
        """One whose output is shown changes nothing, so it is typed until the job has got that far."""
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


def test_each_recipe_gives_a_healthy_job_what_it_promises_with_no_signal_to_nomad(node, servers, tmp_path):
    start_consul(node)
    start_server(node.lab, 60, 60)
    servers.listen(None, 22)
    reader = Reader(node, tmp_path)

    workload = reader.follow("Nomad with Docker")
    assert node.addresses(workload)["eth0"] == ["192.168.50.100"]
    assert is_refused(servers, workload.netns, FIXED, 22)

    workload = reader.follow("Consul's DNS")
    with inside(workload.netns):
        assert "consul" in consul("catalog/services", FIXED)

    workload = reader.follow("A fixed address")
    assert node.addresses(workload)["eth0"] == ["192.168.50.53"]

    workload = reader.follow("DHCP")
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


def well(node, servers):
    start(node, linked(allow=[]))
    wait_until(Watch(node.lab.start([node.lab.executable, "watch"])).is_waiting, 60)


def reloaded(node, servers):
    start(node, bridged(), runtime=ports(8080))
    sh("nft flush ruleset")


def with_three_ports(node, servers):
    start(node, linked(allow=["8200/tcp"], services={"8500/tcp": "127.0.0.1:8500"}), "db")
    servers.listen(None, 22)
    for port in (8200, 8500):
        servers.listen(None, port, ["127.0.0.1"])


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
    "A well node": well,
    "Ports or outbound traffic fail after a firewall reload": reloaded,
    "A container can't reach a port of the host": with_three_ports,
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
