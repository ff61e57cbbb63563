"""What Multus sends and keeps, and the definitions that it is given."""

import json
import textwrap
from pathlib import Path

from .conflists import macvlan, stock, wrapped
from .host import sh, sysctl
from .site import batch

CACHE = Path("/var/lib/cni/multus/results")
ROUTED = ("10.244.0.7", "fd00:244::7")
ROUTER = "192.168.50.254"


def definition(conflist, name="lan", namespace="default"):
    """A NetworkAttachmentDefinition in YAML, whose config is the conflist without its name."""
    config = json.dumps({key: value for key, value in conflist.items() if key != "name"}, indent=2)
    metadata = f"  name: {name}\n" + (f"  namespace: {namespace}\n" if namespace else "")
    head = f"apiVersion: k8s.cni.cncf.io/v1\nkind: NetworkAttachmentDefinition\nmetadata:\n{metadata}"
    return f"{head}spec:\n  config: |\n{textwrap.indent(config, '    ')}\n"


def pod(name, namespace="default", ifname="net1"):
    """The keys of `Lab.add` with which the thin Multus adds a pod's further network. It sends each name twice."""
    names = f"IgnoreUnknown=true;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}"
    return {"CNI_ARGS": f"{names};{names}", "ifname": ifname}


def second_network(*plugins, dual=False, name="lan", start=100, **keys):
    """A wrapped macvlan on the node's LAN that sets no default route, as a pod has one. `keys` are cni-order's."""
    interface = macvlan(dual=dual, start=start)
    del interface["ipam"]["routes"]
    return wrapped(interface, *plugins, name=name, **keys)


def note_definitions(container, *names, ifname=None):
    """Write Multus's list of a pod's networks: the cluster's, and then these definitions, each as `namespace/name`.

    `ifname` is the interface that the pod has asked for with the last.
    """
    networks = [{"Name": name} for name in ("cbr0", *names)]
    if ifname:
        networks[-1]["ifnameRequest"] = ifname
    CACHE.mkdir(parents=True, exist_ok=True)
    path = CACHE.parent / container.id
    path.write_text(json.dumps(networks))
    path.chmod(0o600)
    return path


def route_like_calico(container, host_end="cali0"):
    """Give the container an eth0 as Calico does, with the addresses in ROUTED.

    Its host end has no address, and answers for the gateway, 169.254.1.1, by proxy ARP.
    """
    sh(f"ip link add {host_end} up type veth peer name eth0 netns {container.name}")
    sh(f"ip route replace default via {ROUTER}")
    for key in ("net.ipv4.ip_forward", f"net.ipv4.conf.{host_end}.proxy_arp"):
        sysctl(key, 1)
    sysctl(f"net.ipv4.neigh.{host_end}.proxy_delay", 0)
    batch(
        container.netns,
        "link set eth0 up",
        *(f"addr add {address} dev eth0" for address in ROUTED),
        "route add 169.254.1.1 dev eth0",
        "route add default via 169.254.1.1",
        "route add ::/0 via fe80::ee dev eth0",
    )
    batch(None, f"addr add fe80::ee/64 dev {host_end}", *(f"route add {ip} dev {host_end}" for ip in ROUTED))


def cache(lab, conflist, container, runtime=None, after=()):
    """Write what the caches have of a pod's eth0: Multus's entry for the conflist, and the runtime's for Multus.

    `after` are plugins that the runtime calls after Multus. Returns the path of Multus's entry.
    """
    entry = lab.cache(conflist, container, runtime)
    CACHE.mkdir(parents=True, exist_ok=True)
    lab.cache(stock({"type": "multus"}, *after, name="multus-cni-network"), container, runtime)
    return entry.rename(CACHE / entry.name)
