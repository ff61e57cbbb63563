"""docs/kubernetes.md, typed as it is written, on a node that has never had cni-order.

A cluster is slow to start, so one test goes through the DaemonSet's whole life, in steps.
"""

import json
import re
import ssl
import time
from pathlib import Path

from cni_order import __version__
from tests.lab.host import HOME, SYSTEM_PATH, sh
from tests.lab.manual import blocks, page
from tests.lab.product import copy_source
from tests.lab.reloads import flush
from tests.lab.site import batch
from tests.lab.tools import fetched
from tests.lab.traffic import ask, open_socket
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.kubernetes import ADDRESS, FOLDER, TOKEN, USR
from tests.runtimes.harness.node import LOGS, PLUGINS, eventually, installed
from tests.shipping.checks import NEIGHBOURS, tree

API_SERVER = "10.96.0.1"
ELSEWHERE = "10.80.2.1"  # As a pod of another node.
WRITABLE = (HOME / "upper", USR, Path("/opt/cni"), Path("/etc/cni"), Path("/var/lib/cni"))
PAGE = page("docs/kubernetes.md")


class Operator:
    """At a shell on the node, in a copy of the checkout. The node has no network for apt."""

    def __init__(self, node, cluster):
        installed("umoci")
        self.node, self.cluster, self.clone = node, cluster, copy_source(HOME / "clone")
        node.write(HOME / "path/sudo", '#!/bin/sh\n[ "$1" = apt ] || exec "$@"\n').chmod(0o755)
        (HOME / "path/kubectl").symlink_to(fetched("kubernetes-client-1.34/bin/kubectl"))

    def types(self, script):
        env = {"HOME": str(HOME), "KUBECONFIG": str(FOLDER / "kubeconfig"), "CONTAINERD_SNAPSHOTTER": "native"}
        path = f"{HOME}/path:/usr/local/bin:{SYSTEM_PATH}"
        return self.node.run("env", "-C", self.clone, "sh", "-ec", script, PATH=path, **env)

    def pods(self):
        return self.cluster.api("api/v1/namespaces/kube-system/pods")["items"]

    def log(self):
        (pod,) = self.pods()
        return self.cluster.api(f"api/v1/namespaces/kube-system/pods/{pod['metadata']['name']}/log").decode()

    def deletes_it(self):
        self.types("kubectl delete -f kubernetes/daemonset.yaml")
        eventually(lambda: not self.pods())

    def watches(self):
        """The ID and command line of each such process on the node."""
        return self.node.call("pgrep", "-af", "cni-order watch$").stdout.splitlines()


def test_the_recipe_installs_repairs_upgrades_and_removes_it_and_its_pods_reach_everything(node, kubernetes, servers):
    build, load, apply, configure, check, remove = (text for language, text in blocks(PAGE) if language == "sh")
    cluster = kubernetes("iptables", re.findall(r"`(--masquerade-all)`", PAGE), daemon_sets=True)
    operator = Operator(node, cluster)
    add_the_vlan(node)
    operator.types(build + load)

    operator.types("mkdir /usr/away; mv /usr/bin/python3* /usr/away")
    it_fails_and_changes_nothing_without_a_recent_python(operator, apply)
    its_arguments_name_another_python_and_folder(operator, apply)
    operator.types("mv /usr/away/* /usr/bin")

    operator.types(apply)
    assert not cluster.is_ready() and node.cli("--version").ok() == f"cni-order v{__version__}\n"
    assert all(Path("/etc", name).read_text() == text for name, text in NEIGHBOURS.items())
    assert operator.types("find /etc/systemd /usr/local -name 'cni-order-*'") == ""  # The pod is the node's watch.
    (pod,) = operator.pods()
    assert (pod["spec"]["automountServiceAccountToken"], pod["spec"]["priority"] > 2 * 10**9) == (False, True)
    operator.types(configure)
    web, client = cluster.start_many("web", "client", host_ports={"web": 8080})
    pods_reach_services_and_the_api_server(operator, servers, web, client)
    assert "is installed" in (printed := operator.types(check)) and "2 live attachments" in printed

    watch_repairs_a_flush_alone_and_beside_the_service(operator)
    an_upgrade_cuts_no_connection(operator, servers, web, build + load + apply)

    it_ends_on_sigterm_and_pods_still_stop_cleanly(operator, web, client)
    operator.types(apply + "rm /etc/cni/net.d/*; cni-order cleanup --all\n" + remove)
    assert [path for path in Path("/opt/cni").rglob("*") if "cni-order" in str(path)] == []
    assert [name for name in NEIGHBOURS if Path("/etc", name).exists()] == []


def add_the_vlan(node):
    """A veth, since not every kernel has VLANs. The LAN's router is its gateway, and the node has no address on it."""
    router = node.lab.lan
    sh(f"ip link add eth0.80 up type veth peer name vlan80 netns {router.name}")
    batch(router.netns, "link set vlan80 up", *(f"addr add {one}/16 dev vlan80" for one in ("10.80.0.1", ELSEWHERE)))


def it_fails_and_changes_nothing_without_a_recent_python(operator, apply):
    def failure():
        statuses = (one for pod in operator.pods() for one in pod["status"].get("containerStatuses", ()))
        return next(filter(None, (one[key].get("terminated") for one in statuses for key in ("state", "lastState"))), 0)

    def state():
        return [tree(folder) for folder in WRITABLE], ours(operator.node), operator.node.call("findmnt", "/tmp")

    for python in (None, fetched("python-3.9/bin/python3")):
        if python:
            operator.node.run("ln", "-s", python, "/usr/bin/python3")
            assert operator.types("python3 -V").startswith("Python 3.9")
        before = state()

        operator.types(apply.splitlines()[0])
        ended = eventually(failure)

        assert ended["exitCode"] == 1 and "python3 is missing or older than Python 3.10" in ended["message"]
        assert operator.log() == ended["message"]
        assert state() == before
        operator.deletes_it()


def its_arguments_name_another_python_and_folder(operator, apply):
    manifest = operator.clone / "kubernetes/daemonset.yaml"
    shipped, arguments = manifest.read_text(), ["--python", "/usr/away/python3", "--bin-dir", "/opt/a b;c/bin"]
    manifest.write_text(shipped.replace("args: []", f"args: {json.dumps(arguments)}"))

    operator.types(apply)

    assert eventually(operator.watches)[0].endswith(" /usr/away/python3 -ISBXutf8 /opt/a b;c/bin/cni-order watch")
    assert not (PLUGINS / "cni-order").exists()
    operator.deletes_it()
    manifest.write_text(shipped)


def pods_reach_services_and_the_api_server(operator, servers, web, client):
    service, elsewhere = operator.cluster.expose(web), operator.cluster.expose_elsewhere(ELSEWHERE)
    servers.listen(operator.node.lab.lan.netns, 80, [ELSEWHERE])

    assert operator.node.addresses(web)["eth0"] == [web.reported] and web.reported.startswith("10.80.1.")
    assert browse(client.netns, service.cluster_ip) and browse(web.netns, service.cluster_ip)
    assert ask(client.netns, elsewhere, 80) == ADDRESS
    tls = ssl.create_default_context(cafile=FOLDER / "apiserver.crt")
    with tls.wrap_socket(open_socket(client.netns, API_SERVER, "tcp"), server_hostname=API_SERVER) as api:
        api.settimeout(10)
        api.connect((API_SERVER, 443))
        api.sendall(f"GET /version HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
        assert api.recv(100).startswith(b"HTTP/1.0 200")


def watch_repairs_a_flush_alone_and_beside_the_service(operator):
    """The pods' namespaces were mounted after `watch` had started."""
    node = operator.node
    before = ours(node)

    flush()
    eventually(lambda: "the mapping of host port 8080/tcp" in operator.log())
    eventually(lambda: ours(node) == before)
    assert browse(None, ADDRESS, 8080)

    service = node.spawn("watch", PLUGINS / "cni-order", "watch")
    flush()
    eventually(lambda: ours(node) == before)
    time.sleep(1.5)  # For the slower of the two to do any harm.
    node.terminate(service)
    assert ours(node) == before and "error" not in operator.log() + (LOGS / "watch.log").read_text()


def an_upgrade_cuts_no_connection(operator, servers, web, recipe):
    for name in ("cni_order/__init__.py", "kubernetes/daemonset.yaml"):
        path = operator.clone / name
        path.write_text(path.read_text().replace(__version__, "99.0.0"))
    servers.listen(web.netns, 81)
    before, old = ours(operator.node), set(operator.watches())
    with open_socket(None, web.reported, "tcp") as connection:
        connection.settimeout(10)
        connection.connect((web.reported, 81))

        operator.types(recipe)

        connection.send(b"?")
        assert connection.recv(100) == b"169.254.1.1"
    assert operator.node.cli("--version").ok() == "cni-order v99.0.0\n"
    assert old and old.isdisjoint(eventually(operator.watches))
    assert ours(operator.node) == before


def it_ends_on_sigterm_and_pods_still_stop_cleanly(operator, web, client):
    # With this much grace, a pod that waited for SIGKILL would outlast the test's patience.
    operator.types("kubectl delete -f kubernetes/daemonset.yaml --cascade=orphan")
    operator.types("kubectl -n kube-system delete pods --all --grace-period=3600")
    assert operator.watches() == [] and browse(client.netns, web.reported) and browse(None, ADDRESS, 8080)

    operator.cluster.stop(web, client)

    assert operator.node.lab.records() == []
    assert [item for item in ours(operator.node) if "10.80.1." in item or "link cnio-" in item] == []


def ours(node):
    return [line for line in node.lab.state() if "KUBE-" not in line]
