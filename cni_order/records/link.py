"""What is remembered about a host link, and its JSON."""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value
from . import fields
from .fields import require, strings, take


@value
class LinkPlan:
    """One host link, in full. Its name and MACs follow from the attachment."""

    ifname: str
    mtu: int
    container: tuple[Cidr, ...]  # The primary addresses.
    fixed: tuple[Cidr, ...]  # The host's address on the link, one for each family in use.
    host: tuple[Cidr, ...]  # The host's own addresses inside the primary's subnets.
    routes: tuple[Cidr, ...]
    allow: tuple[str, ...] | None
    maps_ports: bool


def link_to_json(link: LinkPlan) -> Json:
    return {
        "ifname": link.ifname,
        "mtu": link.mtu,
        "container": [str(cidr) for cidr in link.container],
        "fixed": [str(cidr) for cidr in link.fixed],
        "host": [str(cidr) for cidr in link.host],
        "routes": [str(cidr) for cidr in link.routes],
        "allow": None if link.allow is None else list(link.allow),
        "mapsPorts": link.maps_ports,
    }


def link_from_json(data: Json) -> LinkPlan:
    from ..config.hostlink import normal_allow_entry

    allow = None if data.get("allow") is None else strings(data, "allow")
    require(all(normal_allow_entry(entry) == entry for entry in allow or ()), "allow")
    container, fixed, host, routes = (
        tuple(map(Cidr.parse, strings(data, key))) for key in ("container", "fixed", "host", "routes")
    )
    mtu, maps_ports = take(data, "mtu", int), take(data, "mapsPorts", bool)
    return LinkPlan(fields.ifname(data), mtu, container, fixed, host, routes, allow, maps_ports)
