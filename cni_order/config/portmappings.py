"""The entries of the capability `portMappings`, and how far each can be trusted.

There are three degrees, each stricter than the last. An entry with a `port_name` is good enough to claim its host
port. A valid one is complete, so its rules can be spelled. A plain one leaves no doubt about what
portmap would make of it, so ADD may write those rules in portmap's place.
"""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import Json, get

PROTOCOLS = ("tcp", "udp", "sctp")
_KEYS = frozenset(("hostport", "containerport", "protocol", "hostip"))
_MAX_PORT = 65535


def port_name(mapping: Json) -> str | None:
    """The mapping's host port as `tcp-8080`, or None if it names none. A missing protocol is taken for TCP."""
    protocol = str(get(mapping, "protocol") or "tcp").lower()
    port = get(mapping, "hostPort")
    if protocol in PROTOCOLS and type(port) is int and port > 0:
        return f"{protocol}-{port}"
    return None


def is_valid_mapping(entry: object) -> bool:
    """Whether the entry has a known protocol, both port numbers, and a `hostIP` that is an address if it is given."""
    if str(get(entry, "protocol")).lower() not in PROTOCOLS:
        return False
    for key in ("hostPort", "containerPort"):
        port = get(entry, key)
        if type(port) is not int or not 0 < port <= _MAX_PORT:
            return False
    if host_ip := get(entry, "hostIP"):
        try:
            Cidr.host(host_ip)
        except ValueError:
            return False
    return True


def is_plain_mapping(entry: object) -> bool:
    """Whether the entry is valid, portmap will read it as we do, and iptables will take it.

    So it has no unknown key, no key in two spellings, and no IPv4 address written as IPv6.
    """
    if not isinstance(entry, dict) or not is_valid_mapping(entry):
        return False
    if len(_KEYS.intersection(map(str.lower, entry))) < len(entry):
        return False
    host_ip = get(entry, "hostIP")
    if host_ip is None or host_ip == "":
        return True
    return isinstance(host_ip, str) and not Cidr.host(host_ip).is_within([Cidr.parse("::ffff:0:0/96")])
