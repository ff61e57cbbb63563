"""docs/multus.md, typed as it is written, under the real kubelet. A stand-in makes Multus's calls.

A cluster is slow to start, so one test goes through the whole page, in steps.
"""

import json
import os
import re
import sys

from tests.lab.conflists import PORTMAP, ipam, stock
from tests.lab.manual import blocks, page
from tests.lab.multus import CACHE
from tests.lab.product import ROOT
from tests.lab.reloads import flush, troubles
from tests.lab.traffic import is_refused, reaches
from tests.runtimes.harness import images
from tests.runtimes.harness.images import browse
from tests.runtimes.harness.kubernetes import ADDRESS, API_PORT, TOKEN
from tests.runtimes.harness.node import PLUGINS, eventually
from tests.runtimes.test_daemonset import Operator

FIXED = "169.254.1.2"
EXAMPLE = "netconf-examples/multus-lan.yaml"
CLUSTER = stock({"type": "routed", "ipam": ipam(244, dual=False)}, PORTMAP, name="pods")
DEFINITIONS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "network-attachment-definitions.k8s.cni.cncf.io"},
    "spec": {
        "group": "k8s.cni.cncf.io",
        "scope": "Namespaced",
        "names": {"plural": "network-attachment-definitions", "kind": "NetworkAttachmentDefinition"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}
# It has the names of the thick Multus's, and runs on no node.
DAEMON_SET = {
    "metadata": {"name": "kube-multus-ds"},
    "spec": {
        "selector": {"matchLabels": {"app": "multus"}},
        "template": {
            "metadata": {"labels": {"app": "multus"}},
            "spec": {"nodeSelector": {"no": "node"}, "containers": [{"name": "kube-multus", "image": "none"}]},
        },
    },
}


def install_multus(node, cluster):
    source = (ROOT / "tests/runtimes/harness/multus_stand_in.py").read_text()
    for name in ("multus", "routed"):
        node.write(PLUGINS / name, f"#!{os.path.realpath(sys.executable)} -IS\n{source}").chmod(0o755)
    config = {"type": "multus", "server": f"https://{ADDRESS}:{API_PORT}", "token": TOKEN, "delegates": [CLUSTER]}
    node.configure(stock({**config, "capabilities": {"portMappings": True}}, name="multus-cni-network"))
    cluster.api("apis/apiextensions.k8s.io/v1/customresourcedefinitions", "POST", DEFINITIONS)
    cluster.api("apis/apps/v1/namespaces/kube-system/daemonsets", "POST", DAEMON_SET)


def netns_of(namespace):
    """The netns of the one pod in a Kubernetes namespace."""
    entries = (json.loads(path.read_text()) for path in CACHE.glob("*-net1"))
    (entry,) = (entry for entry in entries if ["K8S_POD_NAMESPACE", namespace] in entry["cniArgs"])
    return entry["netns"]


def test_the_recipe_gives_a_pod_a_second_network_whose_ports_apply_opens_for_its_namespace(node, kubernetes, servers):
    build, load, install, *_ = (text for language, text in blocks(page("docs/kubernetes.md")) if language == "sh")
    limit, add, change = (text for language, text in blocks(page("docs/multus.md")) if language == "sh")
    add = re.sub(r"image: .*\n.*command: .*", f"image: {images.WEB}\n      imagePullPolicy: Never", add)
    add = add.replace("  containers:", "  nodeName: node\n  containers:")  # No controller lifts the new node's taint.
    cluster = kubernetes(daemon_sets=True)
    install_multus(node, cluster)
    operator = Operator(node, cluster)
    example = operator.clone / EXAMPLE

    operator.types(build + load + install + limit + add)

    in_default = example.read_text()
    reservation = '"workloads": [{"match": {"namespace": "prod", "name": "web"}, "ips": ["192.168.50.53"]}],'
    example.write_text(in_default.replace(": default", ": prod").replace('"hostLink"', f'{reservation} "hostLink"'))
    with_port = add.replace("Never", "Never\n      ports: [{containerPort: 80, hostPort: 8080}]")
    operator.types("kubectl create namespace prod\n" + with_port.replace("kubectl", "kubectl -n prod"))
    assert all(browse(netns, ip) for netns in (None, node.lab.lan.netns) for ip in ("192.168.50.100", "192.168.50.53"))
    assert browse(None, ADDRESS, 8080) and "192.168.50.53" in node.cli("show", "prod/web").ok()
    node.cli("doctor").ok()

    servers.listen(None, 8200)
    example.write_text(example.read_text().replace('"allow": []', '"allow": ["8200/tcp", "8200/udp"]'))
    operator.types(change)
    assert reaches(netns_of("prod"), FIXED, 8200) == "192.168.50.53"
    assert is_refused(servers, netns_of("default"), FIXED, 8200)

    flush()
    eventually(lambda: troubles(node.cli("doctor", "--json")) == {"rules-lost"})
    assert "with 2 live attachments" in node.cli("adopt", "pods").ok()
    eventually(lambda: browse(None, ADDRESS, 8080))  # The DaemonSet's `watch` restores it.

    operator.types("kubectl delete pods -A --field-selector metadata.name=web --grace-period=1")
    assert node.lab.records() == []
    assert [item for item in node.lab.state() if re.search(r"192\.168\.50\.(53|100)|link cnio-|8080", item)] == []
