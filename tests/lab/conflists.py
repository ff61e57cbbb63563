"""Configs for the real plugins. The LAN is 192.168.50.0/24 and fd00:50::/64, on lan0."""

TCP_AND_UDP = [{"hostPort": 8080, "containerPort": 80, "protocol": protocol} for protocol in ("tcp", "udp")]
LIMITS = {"ingressRate": 10**8, "ingressBurst": 10**6, "egressRate": 10**8, "egressBurst": 10**6}

PORTMAP = {"type": "portmap", "capabilities": {"portMappings": True}}
FIREWALL = {"type": "firewall", "backend": "iptables"}
TUNING = {"type": "tuning", "mtu": 1400}
BANDWIDTH = {"type": "bandwidth", **LIMITS}


def ports(host_port):
    """Capability arguments that map `host_port` to the container's port 80, for TCP and UDP."""
    return {"portMappings": [{**mapping, "hostPort": host_port} for mapping in TCP_AND_UDP]}


def ipam(number, dual, default=False, **first):
    """A host-local config for 10.NUMBER.0.0/16, and with `dual` for fd00:NUMBER::/64 too.

    `default` adds default routes. `first` are further keys of the IPv4 range.
    """
    ranges = [[{"subnet": f"10.{number}.0.0/16", **first}]]
    routes = [{"dst": "0.0.0.0/0"}]
    if dual:
        ranges.append([{"subnet": f"fd00:{number}::/64"}])
        routes.append({"dst": "::/0"})
    return {"type": "host-local", "ranges": ranges, **({"routes": routes} if default else {})}


def bridge(number=88, dual=False, default=False, **keys):
    """A config of the bridge plugin for brNUMBER, which is the gateway and masquerades. See `ipam` for the rest."""
    base = {"type": "bridge", "bridge": f"br{number}", "isGateway": True, "ipMasq": True}
    return {**base, "ipam": ipam(number, dual, default), **keys}


def ptp(number=89, dual=False, **keys):
    """A config of the ptp plugin that masquerades. See `ipam` for `number` and `dual`."""
    return {"type": "ptp", "ipMasq": True, "ipam": ipam(number, dual), **keys}


def macvlan(dual=False, v4=True, start=100, **keys):
    """A config of the macvlan plugin on the LAN, with default routes. Its leases begin at host number `start`.

    `v4` gives it an IPv4 address, and `dual` an IPv6 one.
    """
    ranges, routes = [], []
    if v4:
        ranges.append([{"subnet": "192.168.50.0/24", "rangeStart": f"192.168.50.{start}", "gateway": "192.168.50.254"}])
        routes.append({"dst": "0.0.0.0/0"})
    if dual:
        ranges.append([{"subnet": "fd00:50::/64", "rangeStart": f"fd00:50::{start}", "gateway": "fd00:50::254"}])
        routes.append({"dst": "::/0"})
    return {
        "type": "macvlan",
        "master": "lan0",
        "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
        **keys,
    }


def native(*plugins):
    """The same plugins on their own nftables back ends, which need release 1.6."""
    keys = {"bridge": "ipMasqBackend", "ptp": "ipMasqBackend", "portmap": "backend"}
    return tuple(
        {**plugin, keys[plugin["type"]]: "nftables"} if plugin["type"] in keys else plugin for plugin in plugins
    )


def stock(*plugins, name="net", version="1.0.0"):
    """A conflist of these plugins, as they are."""
    return {"cniVersion": version, "name": name, "plugins": list(plugins)}


def wrapped(*delegates, name="net", version="1.0.0", **keys):
    """A conflist whose only plugin is cni-order, with these delegates and their capabilities. `keys` are its own."""
    capabilities = {key: True for delegate in delegates for key in delegate.get("capabilities", {})}
    wrapper = {"type": "cni-order", "delegates": list(delegates), "capabilities": capabilities, **keys}
    return stock(wrapper, name=name, version=version)


def chained(*plugins, name="net", version="1.0.0", **keys):
    """A conflist of these plugins, followed by cni-order with no delegates. `keys` are cni-order's own."""
    return stock(*plugins, {"type": "cni-order", **keys}, name=name, version=version)


def scripted(type="scripted", **keys):
    """A config of the scripted delegate. See scripted.py for what it can be told to do."""
    return {"type": type, **keys}


def job(name, namespace="default", group="group", more=""):
    """The CNI_ARGS variable with which Nomad adds a job of this name.

    `more` are further arguments, each ending in ";".
    """
    return {
        "CNI_ARGS": f"IgnoreUnknown=1;{more}NOMAD_NAMESPACE={namespace};NOMAD_JOB_ID={name};NOMAD_GROUP_NAME={group}"
    }
