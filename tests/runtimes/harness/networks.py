"""The networks that the runtimes are given, and what cni-order logs on them."""

import re

from tests.lab.conflists import FIREWALL, PORTMAP, bridge, macvlan, wrapped

from .node import LOGS

LOG = LOGS / "cni-order.log"
LOGGED = {"logFile": str(LOG), "logLevel": "info"}
# When podman asks for an address, it replaces the first plugin's capabilities unless they include `ips`.
MACVLAN = macvlan(capabilities={"ips": True})


def with_aux0(**keys):
    """A conflist with a macvlan on eth0 and a bridge on aux0.

    The second interface's name sorts before eth0, which is what misleads runtimes.
    """
    return wrapped(macvlan(), bridge(ifname="aux0"), **LOGGED | keys)


def with_host_link(**keys):
    """A conflist with a macvlan, portmap and a host link."""
    return wrapped(MACVLAN, PORTMAP, hostLink={}, **LOGGED | keys)


def with_everything(**keys):
    """A conflist with much that can leak: leases, masquerade, forwarding rules, port mappings and a host link."""
    second = (bridge(ifname="aux0"), {**FIREWALL, "ifname": "aux0"})
    return wrapped(MACVLAN, PORTMAP, *second, hostLink={}, **LOGGED | keys)


def succeeded(verb, container_id, log=LOG):
    """How many calls of this verb cni-order has finished for the container, by its log."""
    text = log.read_text() if log.exists() else ""
    return len(re.findall(rf"{verb} \S*{container_id}\S*: done", text))
