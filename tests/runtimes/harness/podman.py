"""podman with its CNI back end."""

from tests.lab.host import HOME

from .node import CONFLISTS, PLUGINS, Workload, installed

SETTINGS = f"""
[network]
network_backend = "cni"
cni_plugin_dirs = ["{PLUGINS}"]
network_config_dir = "{CONFLISTS}"

[containers]
default_ulimits = []

[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
"""
STORAGE = """
[storage]
driver = "vfs"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
"""


class Podman:
    def __init__(self, node):
        self._node = node
        self._program = installed("podman")
        installed("runc")
        self._env = {
            "HOME": HOME,
            "CONTAINERS_CONF": node.write(HOME / "containers.conf", SETTINGS),
            "CONTAINERS_STORAGE_CONF": node.write(HOME / "storage.conf", STORAGE),
        }

    def run(self, *args):
        """Run a podman command that must succeed, and return its output."""
        return self._node.run(self._program, *args, **self._env)

    def settings(self, container_id):
        """The NetworkSettings that `podman inspect` gives for a container."""
        return self.run("inspect", container_id)[0]["NetworkSettings"]

    def start(self, network, *options):
        """Run a sleeping container on the network, with these further options of `podman run`. Returns its Workload."""
        command = ["--rootfs", self._node.rootfs(), "/bin/busybox", "sleep", "9999"]
        container_id = self.run("run", "--detach", "--network", network, *options, *command).strip()
        settings = self.settings(container_id)
        return Workload(container_id, settings["SandboxKey"], settings["Networks"][network]["IPAddress"])

    def stop(self, workload):
        """Kill and remove the container."""
        self.run("rm", "--force", "--time=0", workload.id)
