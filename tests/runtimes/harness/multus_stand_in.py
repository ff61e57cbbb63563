"""Two CNI plugins, chosen by the name that this file is run under. It needs only the standard library.

`multus` makes the calls that the thin Multus 4.3 makes: the cluster's network for eth0, and then each definition in
the pod's annotation for net1, net2 and so on. In Multus's folder it keeps that list, and libcni's cache.

`routed` gives a pod an eth0 as Calico does: a veth with no address on the host, and 169.254.1.1 as the gateway.
"""

import base64
import json
import os
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.request import HTTPSHandler, Request, build_opener

CACHE = Path("/var/lib/cni/multus/results")
VERB, CONTAINER_ID, NETNS = (os.environ.get(f"CNI_{key}", "") for key in ("COMMAND", "CONTAINERID", "NETNS"))


def call(netconf, **env):
    """Call the plugin that a netconf names, and return its result. If it fails, exit with its error."""
    program = Path(sys.argv[0]).with_name(netconf["type"])
    done = subprocess.run([program], input=json.dumps(netconf), env=os.environ | env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stdout)
        sys.exit(1)
    return json.loads(done.stdout or "null")


def call_list(entry):
    """Call each plugin of a cache entry's conflist as libcni does, and return the last result."""
    conflist = json.loads(base64.b64decode(entry["config"]))
    plugins = conflist.get("plugins", [conflist])
    offered, result = entry["capabilityArgs"], entry.get("result")
    for plugin in plugins if VERB == "ADD" else reversed(plugins):
        granted = {key: offered[key] for key in plugin.get("capabilities", ()) if key in offered}
        netconf = {**plugin, "name": conflist["name"], "cniVersion": conflist["cniVersion"], "runtimeConfig": granted}
        if result:
            netconf["prevResult"] = result
        args = ";".join(map("=".join, entry["cniArgs"]))
        result = call(netconf, CNI_IFNAME=entry["ifName"], CNI_ARGS=args) or result
    return result


def from_api(config, path):
    """An object of the test's API server, which signs its own certificate."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    request = Request(f"{config['server']}/{path}", headers={"Authorization": f"Bearer {config['token']}"})
    return json.load(build_opener(HTTPSHandler(context=tls)).open(request))


def networks(config, namespace, name):
    """Multus's name, the ifname and the conflist of each of a pod's networks. A conflist's name has no namespace."""
    yield config["delegates"][0]["name"], "eth0", config["delegates"][0]
    annotations = from_api(config, f"api/v1/namespaces/{namespace}/pods/{name}")["metadata"].get("annotations", {})
    wanted = annotations.get("k8s.v1.cni.cncf.io/networks", "").replace(",", " ").split()
    for number, network in enumerate(wanted, start=1):
        path = f"apis/k8s.cni.cncf.io/v1/namespaces/{namespace}/network-attachment-definitions/{network}"
        conflist = {"name": network, **json.loads(from_api(config, path)["spec"]["config"])}
        yield f"{namespace}/{network}", f"net{number}", conflist


def multus(config):
    """Add or delete all of a pod's networks, and return the result of the first."""
    if VERB == "DEL":
        for path in sorted(CACHE.glob(f"*-{CONTAINER_ID}-*"), key=lambda path: path.name.rpartition("-")[2])[::-1]:
            call_list(json.loads(path.read_text()))
            path.unlink()
        (CACHE.parent / CONTAINER_ID).unlink(missing_ok=True)
        return None
    given = dict(pair.split("=") for pair in os.environ["CNI_ARGS"].split(";"))
    keys = ("K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_INFRA_CONTAINER_ID", "K8S_POD_UID")
    args = [("IgnoreUnknown", "true"), *((key, given[key]) for key in keys), *given.items()]
    CACHE.mkdir(parents=True, exist_ok=True)
    results = []
    wanted = list(networks(config, given["K8S_POD_NAMESPACE"], given["K8S_POD_NAME"]))
    (CACHE.parent / CONTAINER_ID).touch(0o600)
    (CACHE.parent / CONTAINER_ID).write_text(json.dumps([{"Name": name} for name, _, _ in wanted]))
    for _, ifname, conflist in wanted:
        entry = {
            "kind": "cniCacheV1",
            "containerId": CONTAINER_ID,
            "config": base64.b64encode(json.dumps(conflist).encode()).decode(),
            "ifName": ifname,
            "networkName": conflist["name"],
            "netns": NETNS,
            "cniArgs": args,
            "capabilityArgs": config.get("runtimeConfig", {}),
        }
        results.append(call_list(entry))
        path = CACHE / f"{conflist['name']}-{CONTAINER_ID}-{ifname}"
        path.write_text(json.dumps({**entry, "result": results[-1]}))
        path.chmod(0o600)
    return results[0]


def routed(config):
    """Lease or release an address, and on ADD make eth0 and return the result. The veth goes with its netns."""
    lease = call({**config, "type": config["ipam"]["type"]})
    if VERB == "DEL":
        return None
    address = lease["ips"][0]["address"].partition("/")[0]
    host_end, mac = f"cali{CONTAINER_ID[:8]}", "02:" + bytes.fromhex(CONTAINER_ID[:10]).hex(":")
    on_host = [f"link add {host_end} up type veth peer name eth0 address {mac} netns {NETNS}"]
    on_host += [f"route add {address} dev {host_end}"]
    in_pod = ["link set eth0 up", f"addr add {address} dev eth0"]
    in_pod += ["route add 169.254.1.1 dev eth0", "route add default via 169.254.1.1"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(on_host), text=True, check=True)
    subprocess.run(["nsenter", f"--net={NETNS}", "ip", "-batch", "-"], input="\n".join(in_pod), text=True, check=True)
    Path(f"/proc/sys/net/ipv4/conf/{host_end}/proxy_arp").write_text("1")
    Path(f"/proc/sys/net/ipv4/neigh/{host_end}/proxy_delay").write_text("0")
    return {
        "cniVersion": config["cniVersion"],
        "interfaces": [{"name": host_end}, {"name": "eth0", "mac": mac, "sandbox": NETNS}],
        "ips": [{"address": f"{address}/32", "interface": 1}],
    }


if __name__ == "__main__":
    if VERB not in ("ADD", "DEL"):
        print(json.dumps({"cniVersion": "1.0.0", "supportedVersions": ["1.0.0"]}))
    elif answer := {"multus": multus, "routed": routed}[Path(sys.argv[0]).name](json.load(sys.stdin)):
        print(json.dumps(answer))
