"""The `hostLink` section."""

from __future__ import annotations

import re

from ..spec.addresses import Cidr
from ..spec.document import describe
from ..spec.value import value
from .reader import Reader

KEYS = ("ifname", "addresses", "routes", "allow", "mtu")
DEFAULT_ADDRESSES = (Cidr.host("169.254.1.1"), Cidr.host("fd63:6e69:6f72::1"))
_PORTS = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?/(tcp|udp)")


@value
class HostLink:
    """`allow` holds entries in their normal spelling, or is None to leave the decision to the host."""

    ifname: str
    addresses: tuple[Cidr, ...]
    routes: tuple[Cidr, ...]
    allow: tuple[str, ...] | None
    mtu: int | None


def read_host_link(reader: Reader) -> HostLink:
    mtu = reader.number("mtu", lambda n: n == int(n) and 68 <= n <= 65535, "must be an integer, 68 to 65535")
    return HostLink(
        ifname=reader.ifname("ifname") or "host0",
        addresses=_addresses(reader),
        routes=_routes(reader),
        allow=_allow(reader),
        mtu=int(mtu) if mtu else None,
    )


def _addresses(reader: Reader) -> tuple[Cidr, ...]:
    items = reader.items("addresses")
    if items is None:
        return DEFAULT_ADDRESSES
    from .. import cidr

    if not items:
        reader.invalid("addresses", "is empty; give the host an address, or remove the key")
    found: dict[int, Cidr] = {}
    for where, item in items:
        try:
            address = Cidr.host(item)
        except ValueError:
            reader.invalid(where, f'{describe(item)} must be an address with no prefix, such as "169.254.1.1"')
            continue
        if not cidr.is_routable_unicast(address):
            reader.invalid(where, f"{address.ip} must be unicast, and neither loopback nor IPv6 link-local")
        elif found.setdefault(address.version, address) is not address:
            reader.invalid(where, f"is a second IPv{address.version} address; give one of each family")
    return tuple(found.values())


def _routes(reader: Reader) -> tuple[Cidr, ...]:
    if not (routes := reader.cidrs("routes")):
        return ()
    from .. import cidr

    if cidr.covers_internet(routes):
        reader.invalid("routes", "would take over the default route; list only the networks behind the host")
    return tuple(dict.fromkeys(map(cidr.network, routes)))


def _allow(reader: Reader) -> tuple[str, ...] | None:
    if (items := reader.items("allow")) is None:
        return None
    found = []
    for where, item in items:
        if entry := isinstance(item, str) and normal_allow_entry(item):
            found.append(entry)
        else:
            forms = '"8500/tcp", "53/udp", "20000-32000/tcp" or "icmp", with ports from 1 to 65535'
            reader.invalid(where, f"{describe(item)} must be like {forms}")
    return tuple(dict.fromkeys(found))


def normal_allow_entry(text: str) -> str | None:
    if text.lower() == "icmp":
        return "icmp"
    if not (match := _PORTS.fullmatch(text.lower())):
        return None
    first, last = int(match[1]), int(match[2] or match[1])
    if not 1 <= first <= last <= 65535:
        return None
    return f"{first}/{match[3]}" if first == last else f"{first}-{last}/{match[3]}"
