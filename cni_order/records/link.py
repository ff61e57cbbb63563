"""What is remembered about a host link, and its JSON."""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import replace, value
from . import fields
from .fields import require, strings, take

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..config.hostlink import Service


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
    backend: str | None = None  # None for a link of release 0.1, which is wired and filtered in its own way.
    services: tuple[Service, ...] = ()
    clients: tuple[Cidr, ...] = ()  # The key `from`.
    keeps_client: bool = False
    converted: bool = False  # From a link of release 0.1.
    group: int = 0  # Its policy's number. Zero for a link of release 0.2, which is numbered and routed in its own way.

    @property
    def has_own_chains(self) -> bool:
        """Or may have, if its conversion was killed."""
        return self.converted or not self.backend


def link_to_json(link: LinkPlan) -> Json:
    optional = {
        "backend": link.backend,
        "services": {service.offered: service.destination for service in link.services},
        "from": [str(cidr) for cidr in link.clients],
        "clientAddress": "keep" if link.keeps_client else "masquerade",
        **({"converted": True} if link.converted else {}),
        **({"group": link.group} if link.group else {}),
    }
    return {
        "ifname": link.ifname,
        "mtu": link.mtu,
        "container": [str(cidr) for cidr in link.container],
        "fixed": [str(cidr) for cidr in link.fixed],
        "host": [str(cidr) for cidr in link.host],
        "routes": [str(cidr) for cidr in link.routes],
        "allow": None if link.allow is None else list(link.allow),
        "mapsPorts": link.maps_ports,
        **(optional if link.backend else {}),
    }


def link_from_json(data: Json) -> LinkPlan:
    from ..config.hostlink import IPTABLES, NFTABLES, normal_allow_entry, read_service

    allow = None if data.get("allow") is None else strings(data, "allow")
    require(all(normal_allow_entry(entry) == entry for entry in allow or ()), "allow")
    container, fixed, host, routes = (
        tuple(map(Cidr.parse, strings(data, key))) for key in ("container", "fixed", "host", "routes")
    )
    mtu, maps_ports = take(data, "mtu", int), take(data, "mapsPorts", bool)
    plan = LinkPlan(fields.ifname(data), mtu, container, fixed, host, routes, allow, maps_ports)
    if "backend" not in data:
        return plan
    group = take(data, "group", int, type(None)) or 0
    require(not group or group >> 30 == 1, "group")
    return replace(
        plan,
        backend=fields.one_of(data, "backend", (IPTABLES, NFTABLES)),
        services=tuple(read_service(*item) for item in take(data, "services", dict).items()),
        clients=tuple(map(Cidr.parse, strings(data, "from"))),
        keeps_client=fields.one_of(data, "clientAddress", ("masquerade", "keep")) == "keep",
        converted=data.get("converted") is True,
        group=group,
    )
