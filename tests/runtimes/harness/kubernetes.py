"""A Kubernetes cluster of one node, on containerd. Nothing in it talks to anything outside the node."""

import json
import os
import ssl
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path

from tests.lab.host import HOME, sh, sysctl
from tests.lab.tools import fetched

from . import images
from .containerd import SOCKET, start_cri
from .node import PATIENCE, PLUGINS, Workload, eventually, installed

ADDRESS, ROUTER, API_PORT = "192.168.50.1", "192.168.50.254", 6443
CLUSTER_IPS = "10.96.0.0/16"
FOLDER = HOME / "kubernetes"
TOKEN = "test"
USR = FOLDER / "usr"  # What has been written to the node's.
ETCD = "http://127.0.0.1:2379"
PODS, SERVICES = "api/v1/namespaces/default/pods", "api/v1/namespaces/default/services"
SLICES = "apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [
        {"name": "test", "cluster": {"server": f"https://{ADDRESS}:{API_PORT}", "insecure-skip-tls-verify": True}}
    ],
    "users": [{"name": "test", "user": {"token": TOKEN}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": SOCKET,
    "enableServer": False,
    "healthzPort": 0,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # It takes the machine as it finds it,
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failCgroupV1": False,
    "failSwapOn": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    # and leaves it so.
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}
# For `kubectl logs` and `exec`. The API server has no certificate to show.
SERVING = {"enableServer": True, "authentication": {"webhook": {"enabled": False}, "anonymous": {"enabled": True}}}
# The kubelet won't start with other values. They are the whole machine's, so it is shown files in their place.
KERNEL_DEFAULTS = {
    "kernel/keys/root_maxbytes": 25_000_000,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}


@dataclass
class Pod(Workload):
    """A running pod, whose `id` is its sandbox's."""

    name: str


@dataclass
class Service:
    cluster_ip: str
    node_port: int  # For port 80.


def _pod(name, host_port):
    """The manifest of a pod that runs the web server, with a readiness probe. A `host_port` of 0 is none."""
    container = {
        "name": "web",
        "image": images.WEB,
        "imagePullPolicy": "Never",
        "ports": [{"containerPort": 80, "hostPort": host_port}],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 10},
    }
    spec = {"nodeName": "node", "dnsPolicy": "Default", "terminationGracePeriodSeconds": 1, "containers": [container]}
    return {"metadata": {"name": name, "labels": {"app": name}}, "spec": spec}


def _shield_the_machine(node):
    """Keep the node's writes off this machine's files, and take cni-order off the node.

    A privileged pod may then write wherever it likes. The node has its own process 1, /etc, /opt and /var/lib already.
    """
    upper, work, local = (USR / name for name in ("upper", "work", "local"))
    for folder in (upper, work, local):
        folder.mkdir(parents=True)
    node.run("mount", "-t", "overlay", "-o", f"lowerdir=/usr,upperdir={upper},workdir={work}", "overlay", "/usr")
    node.run("mount", "--bind", local, "/usr/local/bin")
    node.run("mount", "-o", "remount,bind,ro", "/")
    node.run("mount", "--make-rshared", "/")  # As systemd has it. The machine's mounts are no peers of these.
    assert node.run("readlink", "/proc/1/ns/mnt") == node.run("readlink", "/proc/self/ns/mnt")
    assert node.run("stat", "-c%d", "/proc/1/root/usr/.") != f"{os.stat('/usr').st_dev}\n"
    assert node.call("test", "-w", "/proc/1/root/var").status
    (PLUGINS / "cni-order").unlink()


class Kubernetes:
    """A running cluster of one node.

    Pods join the first conflist in the folder. They name their node, so only DaemonSets need a scheduler.

    `proxy_mode` is `iptables` or `nftables`, and `proxy_flags` are further flags of kube-proxy. With `daemon_sets` the
    node starts without cni-order, and its pods may be privileged.
    """

    def __init__(self, node, proxy_mode="iptables", proxy_flags=(), daemon_sets=False):
        self._node = node
        self._daemon_sets = daemon_sets
        if daemon_sets:
            _shield_the_machine(node)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The API server signs its own certificate.
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        sh(f"ip route replace default via {ROUTER}")  # The host needs some route to a ClusterIP.
        sysctl("net.ipv4.ip_forward", 1)
        self._start_api_server()
        start_cri(node)
        eventually(lambda: self._poll("readyz"))
        kubeconfig = f"--kubeconfig={node.write(FOLDER / 'kubeconfig', json.dumps(KUBECONFIG))}"
        self._start_kubelet(kubeconfig)
        alone = kubeconfig, "--leader-elect=false", "--secure-port=0"
        self._spawn(
            *("server", "kube-controller-manager", *alone, f"--flex-volume-plugin-dir={KUBELET['volumePluginDir']}"),
            "--controllers=endpointslice,garbagecollector" + (",daemonset" if daemon_sets else ""),
        )
        if daemon_sets:
            self._spawn("server", "kube-scheduler", *alone)
        eventually(lambda: self._poll("api/v1/nodes/node"))  # kube-proxy would back off until it is there.
        self._spawn(
            *("node", "kube-proxy", kubeconfig, f"--proxy-mode={proxy_mode}", *proxy_flags),
            *("--conntrack-max-per-core=0", "--oom-score-adj=0"),  # The size of that table is the whole machine's.
        )

    def _spawn(self, package, program, *flags):
        """Start a program of the fetched package kubernetes-PACKAGE on the node, in the background."""
        self._node.spawn(program, fetched(f"kubernetes-{package}-1.34/bin/{program}"), *flags)

    def _start_api_server(self):
        """Start etcd and the API server, without waiting for them."""
        self._node.spawn(
            *("etcd", fetched("etcd-server-trixie/usr/bin/etcd"), "--data-dir=/var/lib/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"),
        )
        tokens, key = self._node.write(FOLDER / "tokens", f"{TOKEN},test,test,system:masters\n"), FOLDER / "key"
        sh(installed("openssl"), "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
        self._spawn(
            *("server", "kube-apiserver", f"--etcd-servers={ETCD}", f"--cert-dir={FOLDER}"),
            *(f"--advertise-address={ADDRESS}", f"--secure-port={API_PORT}", f"--token-auth-file={tokens}"),
            *(f"--service-cluster-ip-range={CLUSTER_IPS}", "--disable-admission-plugins=ServiceAccount"),
            *(f"--service-account-{flag}-file={key}" for flag in ("key", "signing-key")),
            *("--service-account-issuer=test", f"--allow-privileged={self._daemon_sets}"),
        )

    def _start_kubelet(self, kubeconfig):
        """Start the kubelet, and show it the kernel settings that it demands. `kubeconfig` is that flag."""
        for key, value in KERNEL_DEFAULTS.items():
            self._node.run("mount", "--bind", self._node.write(FOLDER / key, f"{value}\n"), f"/proc/sys/{key}")
        config = self._node.write(FOLDER / "kubelet.json", json.dumps(KUBELET | (SERVING if self._daemon_sets else {})))
        self._spawn("node", "kubelet", kubeconfig, f"--config={config}", f"--node-ip={ADDRESS}")

    def api(self, path, method="GET", body=None):
        """Send the API server a request, and return its answer. Raises ConnectionError if it is refused."""
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with closing(HTTPSConnection(ADDRESS, API_PORT, timeout=PATIENCE, context=self._tls)) as connection:
            connection.request(method, f"/{path}", body and json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read()
        if reply.status >= 300:
            raise ConnectionError(f"{method} {path}: {reply.status} {text}")
        return json.loads(text) if reply.getheader("Content-Type") == "application/json" else text

    def _poll(self, path):
        """GET a path of the API. None while the server can't answer, or has no such object."""
        with suppress(OSError):
            return self.api(path)
        return None

    def is_ready(self):
        """Whether the node is Ready, which takes a conflist."""
        return _is_ready(self.api("api/v1/nodes/node"))

    def start_many(self, *names, host_ports=None):
        """Start pods that run the web server, and return them once the kubelet's HTTP probe of each has passed."""
        eventually(self.is_ready)
        for name in names:
            self.api(PODS, "POST", _pod(name, (host_ports or {}).get(name, 0)))
        return [self._ready(name) for name in names]

    def _ready(self, name):
        """Wait until the pod of this name is Ready, and return it as a Pod."""
        eventually(lambda: _is_ready(self.api(f"{PODS}/{name}")))
        cached = (json.loads(path.read_text()) for path in Path("/var/lib/cni/results").glob("*-eth0"))
        (call,) = (entry for entry in cached if ["K8S_POD_NAME", name] in entry["cniArgs"])
        (netns,) = {interface["sandbox"] for interface in call["result"]["interfaces"] if interface.get("sandbox")}
        return Pod(call["containerId"], netns, self.api(f"{PODS}/{name}")["status"]["podIP"], name)

    def expose(self, pod):
        """Create a NodePort Service for the pod, and return it once kube-proxy has its endpoint.

        It leads to the web server, and to a test's own server on port 81.
        """
        ports = [(80, "TCP"), (81, "TCP"), (81, "UDP")]
        spec = {
            "type": "NodePort",
            "selector": {"app": pod.name},
            "ports": [{"name": f"{kind.lower()}{port}", "port": port, "protocol": kind} for port, kind in ports],
        }
        spec = self.api(SERVICES, "POST", {"metadata": {"name": pod.name}, "spec": spec})["spec"]
        eventually(lambda: self.proxies(pod))
        return Service(spec["clusterIP"], spec["ports"][0]["nodePort"])

    def expose_elsewhere(self, address):
        """Create a Service for port 80 of an address that is not on this node, and return its ClusterIP."""
        ports = [{"port": 80}]
        service = self.api(SERVICES, "POST", {"metadata": {"name": "elsewhere"}, "spec": {"ports": ports}})
        metadata = {"name": "elsewhere", "labels": {"kubernetes.io/service-name": "elsewhere"}}
        endpoints = {"addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [address]}]}
        self.api(SLICES, "POST", {"metadata": metadata, **endpoints})
        eventually(lambda: self._leads_to(address))
        return service["spec"]["clusterIP"]

    def proxies(self, pod):
        """Whether a rule of kube-proxy's leads to the pod."""
        return self._leads_to(pod.reported)

    def _leads_to(self, address):
        """Whether a rule of kube-proxy's leads to port 80 of the address."""
        rules = sh("iptables-save -t nat") + sh("nft list table ip kube-proxy", check=False)
        return any(f"{address}:80" in rule for rule in rules.splitlines() if "CNI-" not in rule)

    def stop(self, *pods):
        """Delete the pods and their Services, and wait until the pods are gone.

        The kubelet lets a pod go only once its sandbox has been stopped.
        """
        for pod in pods:
            self.api(f"{PODS}/{pod.name}", "DELETE")
            if self._poll(f"{SERVICES}/{pod.name}"):
                self.api(f"{SERVICES}/{pod.name}", "DELETE")
        names = {pod.name for pod in pods}
        eventually(lambda: names.isdisjoint(listed["metadata"]["name"] for listed in self.api(PODS)["items"]))


def _is_ready(resource):
    """Whether a node's or a pod's Ready condition is true."""
    return any(
        (condition["type"], condition["status"]) == ("Ready", "True")
        for condition in resource["status"].get("conditions", ())
    )
