"""Configs for the real plugins. The LAN is 192.168.50.0/24 and fd00:50::/64, on lan0."""

TCP_AND_UDP = [{"hostPort": 8080, "containerPort": 80, "protocol": protocol} for protocol in ("tcp", "udp")]
LIMITS = {"ingressRate": 10**8, "ingressBurst": 10**6, "egressRate": 10**8, "egressBurst": 10**6}

PORTMAP = {"type": "portmap", "capabilities": {"portMappings": True}}
FIREWALL = {"type": "firewall", "backend": "iptables"}
TUNING = {"type": "tuning", "mtu": 1400}
BANDWIDTH = {"type": "bandwidth", **LIMITS}


def ports(host_port):
    return {"portMappings": [{**mapping, "hostPort": host_port} for mapping in TCP_AND_UDP]}


def ipam(number, dual, default=False, **first):
    ranges = [[{"subnet": f"10.{number}.0.0/16", **first}]] + [[{"subnet": f"fd00:{number}::/64"}]] * dual
    routes = [{"dst": "0.0.0.0/0"}] + [{"dst": "::/0"}] * dual
    return {"type": "host-local", "ranges": ranges, **({"routes": routes} if default else {})}


def bridge(number=88, dual=False, default=False, **keys):
    base = {"type": "bridge", "bridge": f"br{number}", "isGateway": True, "ipMasq": True}
    return {**base, "ipam": ipam(number, dual, default), **keys}


def ptp(number=89, dual=False, **keys):
    return {"type": "ptp", "ipMasq": True, "ipam": ipam(number, dual), **keys}


def macvlan(dual=False, v4=True, start=100, **keys):
    ranges = [[{"subnet": "192.168.50.0/24", "rangeStart": f"192.168.50.{start}", "gateway": "192.168.50.254"}]] * v4
    ranges += [[{"subnet": "fd00:50::/64", "rangeStart": f"fd00:50::{start}", "gateway": "fd00:50::254"}]] * dual
    routes = [{"dst": "0.0.0.0/0"}] * v4 + [{"dst": "::/0"}] * dual
    return {
        "type": "macvlan",
        "master": "lan0",
        "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
        **keys,
    }


def native(*plugins):
    """The same plugins on their own nftables back ends, which need release 1.6."""
    keys = {"bridge": "ipMasqBackend", "ptp": "ipMasqBackend", "portmap": "backend"}
    return tuple({**one, keys[one["type"]]: "nftables"} if one["type"] in keys else one for one in plugins)


def stock(*plugins, name="net", version="1.0.0"):
    return {"cniVersion": version, "name": name, "plugins": list(plugins)}


def wrapped(*delegates, name="net", version="1.0.0", **keys):
    capabilities = {key: True for delegate in delegates for key in delegate.get("capabilities", {})}
    wrapper = {"type": "cni-order", "delegates": list(delegates), "capabilities": capabilities, **keys}
    return stock(wrapper, name=name, version=version)


def chained(*plugins, name="net", version="1.0.0", **keys):
    return stock(*plugins, {"type": "cni-order", **keys}, name=name, version=version)


def scripted(type="scripted", **keys):
    """See scripted.py for what it can be told to do."""
    return {"type": type, **keys}


def job(name, namespace="default", group="group", more=""):
    """The environment in which Nomad adds it."""
    return {
        "CNI_ARGS": f"IgnoreUnknown=1;{more}NOMAD_NAMESPACE={namespace};NOMAD_JOB_ID={name};NOMAD_GROUP_NAME={group}"
    }
