"""dockerd, for Nomad's Docker driver. It starts a containerd of its own."""

import json

from tests.lab.host import HOME
from tests.lab.tools import fetched

from . import images
from .node import eventually, installed

PROGRAMS = {
    "docker": "docker.io-bookworm/usr/bin/docker",
    "dockerd": "docker.io-bookworm/usr/sbin/dockerd",
    "docker-proxy": "docker.io-bookworm/usr/sbin/docker-proxy",
    "docker-init": "tini-bookworm/usr/bin/tini-static",
}


class Docker:
    """A running dockerd with the tests' images.

    As on any node, it turns forwarding on and sets the FORWARD policy to DROP.
    """

    def __init__(self, node, live_restore=False):
        self._node = node
        for program in ("runc", "containerd"):
            installed(program)
        for name, path in PROGRAMS.items():
            (HOME / "path" / name).symlink_to(fetched(path))
        settings = {
            "storage-driver": "vfs",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "live-restore": live_restore,
        }
        node.write("/etc/docker/daemon.json", json.dumps(settings))
        self.start()
        self.run("load", "--input", images.archive(node))

    def start(self):
        """Start dockerd, and wait until it answers."""
        self._daemon = self._node.spawn("dockerd", "dockerd")
        eventually(lambda: self._call("version").status == 0)

    def stop(self):
        """Terminate dockerd, and wait for its end."""
        self._node.terminate(self._daemon)

    def _call(self, *args):
        """Run the docker client, and return its Reply."""
        return self._node.call("docker", *args, DOCKER_CONFIG=HOME / "docker")

    def run(self, *args):
        """Run a docker command that must succeed, and return its output."""
        return self._call(*args).ok()

    def inspect(self, container):
        """What `docker container inspect` says of one container."""
        return self.run("container", "inspect", container)[0]
