"""containerd, through `ctr --cni` and through CRI. Both use the first conflist in the folder."""

import json
import re
from pathlib import Path

from tests.lab.host import HOME
from tests.lab.product import STOCK_PLUGINS
from tests.lab.tools import fetched

from . import images
from .cnitool import first_address
from .node import CONFLISTS, PLUGINS, ROOTFS, Workload, eventually, installed

NEWER = "containerd-testing/usr/bin"
SOCKET = "unix:///run/containerd/containerd.sock"
WITHOUT_CRI = 'disabled_plugins = ["io.containerd.grpc.v1.cri"]'
WITH_CRI = f"""
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.PAUSE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
containerd.snapshotter = "native"

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{PLUGINS}"
conf_dir = "{CONFLISTS}"
"""
WITH_CRI_2 = f"""
[plugins."io.containerd.cri.v1.images"]
snapshotter = "native"
pinned_images.sandbox = "{images.PAUSE}"

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true

[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["{PLUGINS}", "{STOCK_PLUGINS}"]
conf_dir = "{CONFLISTS}"
"""


def _start_daemon(node, major, settings):
    """Start containerd on the node with these TOML settings, and wait until it answers.

    `major` is 1 for the installed containerd. The newer one's programs go ahead of it on the node's PATH.
    """
    for program in ("runc", "containerd", "ctr"):
        installed(program)
    if major == 2:
        for program in fetched(NEWER).iterdir():
            (HOME / "path" / program.name).symlink_to(program)
    assert (int(re.search(r" v?(\d+)\.\d+\.", node.run("containerd", "--version"))[1]) > 1) == (major == 2)
    config = node.write(HOME / "containerd.toml", f"version = {major + 1}\n{settings}")
    node.spawn("containerd", "containerd", "--config", config)
    eventually(lambda: node.call("ctr", "version").status == 0)


class Ctr:
    """containerd, driven by `ctr run --cni`.

    It reports no address, so `reported` is the first of the result that it was given.
    """

    def __init__(self, node, major=1):
        self._node = node
        self._clients = {}
        _start_daemon(node, major, WITHOUT_CRI)

    def start(self, network):
        """Run a container on the network, and return it as a Workload."""
        name = f"task{len(self._clients)}"
        script = f"echo >/tmp/{name}; while [ -e /tmp/{name} ]; do /bin/busybox sleep 0.1; done"
        command = ["--rootfs", self._node.rootfs(), name, "/bin/busybox", "sh", "-c", script]
        self._clients[name] = self._node.spawn(name, "ctr", "run", "--rm", "--cni", "--null-io", *command)
        eventually((ROOTFS / "tmp" / name).exists)
        pid = dict(line.split()[:2] for line in self._node.run("ctr", "task", "ls").splitlines())[name]
        (cache,) = Path("/var/lib/cni/results").glob(f"{network}-*{name}-eth0")
        return Workload(name, f"/proc/{pid}/ns/net", first_address(json.loads(cache.read_text())["result"]))

    def stop(self, workload):
        """Have the container's task exit by itself, and wait until `ctr` has cleaned up after it."""
        (ROOTFS / "tmp" / workload.id).unlink()
        self._node.wait(self._clients[workload.id])


def start_cri(node, major=1):
    """Start containerd with its CRI plugin, and load the tests' images into it."""
    _start_daemon(node, major, WITH_CRI_2 if major == 2 else WITH_CRI)
    ctr = ["ctr", "--namespace", "k8s.io", "image"]
    local = ["--local"] if major == 2 else []  # Its transfer service unpacks only for the default snapshotter.
    node.run(*ctr, "import", *local, "--snapshotter", "native", images.archive(node))
    # Until CRI has noticed both images, and named them by their IDs too, it would try to pull them.
    eventually(lambda: node.run(*ctr, "ls", "--quiet").count("\nsha256:") == 2)


class Cri:
    """containerd, driven through CRI as a kubelet would."""

    def __init__(self, node, major=1):
        self._node = node
        self._grpcurl = fetched("grpcurl-1.9.3/bin/grpcurl")
        start_cri(node, major)

    def _call(self, method, request):
        """Call a method of CRI's RuntimeService, and return the Reply."""
        return self._node.call(
            *(self._grpcurl, "-plaintext", "-import-path", Path(__file__).parent, "-proto", "cri.proto"),
            *("-d", json.dumps(request), SOCKET),
            f"runtime.v1.RuntimeService/{method}",
        )

    def _network_is_ready(self):
        reply = self._call("Status", {})
        return not reply.status and {"type": "NetworkReady", "status": True} in reply.json["status"]["conditions"]

    def start(self, network):
        """Run a pod sandbox with host port 8080 on the first network, and return it as a Workload."""
        eventually(self._network_is_ready)
        config = {
            "metadata": {"name": "web", "uid": "1", "namespace": "shop"},
            "hostname": "web",
            "ports": [{"container_port": 80, "host_port": 8080}],
        }
        before = set(Path("/run/netns").iterdir())
        pod = self._call("RunPodSandbox", {"config": config}).ok()
        (netns,) = set(Path("/run/netns").iterdir()) - before
        return Workload(pod["id"], str(netns), self._call("PodSandboxStatus", pod).ok()["status"]["network"]["ip"])

    def stop(self, workload):
        """Stop and remove the pod's sandbox."""
        for method in ("StopPodSandbox", "RemovePodSandbox"):
            self._call(method, {"id": workload.id}).ok()
