"""The `hostLink` section."""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import Json, describe
from ..spec.value import comparable, value
from .reader import MAX_LIST, Reader

KEYS = ("ifname", "addresses", "routes", "allow", "mtu", "services", "from", "clientAddress", "backend")
DEFAULT_ADDRESSES = (Cidr.host("169.254.1.1"), Cidr.host("fd63:6e69:6f72::1"))
IPTABLES, NFTABLES = "iptables", "nftables"


@comparable
class Service:
    """A port at the link's fixed address, and where the host sends it."""

    port: int
    protocol: str
    target: Cidr
    target_port: int

    @property
    def offered(self) -> str:
        return f"{self.port}/{self.protocol}"

    @property
    def destination(self) -> str:
        return f"{self.target.ip if self.target.version == 4 else f'[{self.target.ip}]'}:{self.target_port}"

    @property
    def on_loopback(self) -> bool:
        return self.target.version == 4 and self.target.packed[0] == 127


@value
class HostLink:
    """`allow` holds entries in their normal spelling, or is None to leave the decision to the host."""

    ifname: str
    addresses: tuple[Cidr, ...]
    routes: tuple[Cidr, ...]
    allow: tuple[str, ...] | None
    mtu: int | None
    services: tuple[Service, ...]
    clients: tuple[Cidr, ...]  # The key `from`.
    keeps_client: bool
    backend: str | None  # None is `auto`.


def read_host_link(reader: Reader) -> HostLink:
    mtu = reader.number("mtu", lambda n: n == int(n) and 68 <= n <= 65535, "must be an integer, 68 to 65535")
    backend = reader.choice("backend", ("auto", IPTABLES, NFTABLES))
    addresses = _addresses(reader)
    return HostLink(
        ifname=_ifname(reader),
        addresses=addresses,
        routes=_routes(reader),
        allow=_allow(reader),
        mtu=int(mtu) if mtu else None,
        services=_services(reader, addresses),
        clients=_networks(reader, "from"),
        keeps_client=reader.choice("clientAddress", ("masquerade", "keep")) == "keep",
        backend=None if backend == "auto" else backend,
    )


def misplaced_keys(netconf: Json) -> dict[str, str]:
    """The keys of `hostLink` that stand beside it, each with what is wrong with that."""
    given = {key.lower() for key, content in netconf.items() if content is not None}
    faults = {"allow": "is ignored here, so it closes no port"}
    return {key: faults.get(key, "is ignored here") for key in KEYS if {"hostlink", key.lower()} <= given}


def _ifname(reader: Reader) -> str:
    name = reader.ifname("ifname") or "host0"
    if name in ("all", "default") or "%" in name or b"\xa0" in name.encode():  # That byte is a space to it.
        reader.invalid("ifname", f"{describe(name)} means something else to the kernel", "choose another name")
    return name


def _addresses(reader: Reader) -> tuple[Cidr, ...]:
    items = reader.items("addresses")
    if items is None:
        return DEFAULT_ADDRESSES
    from .. import cidr

    if not items:
        reader.invalid("addresses", "is empty", "give the host an address, or remove the key")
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
            reader.invalid(where, f"is a second IPv{address.version} address", "give one of each family")
    return tuple(found.values())


def _networks(reader: Reader, key: str) -> tuple[Cidr, ...]:
    if not (cidrs := reader.cidrs(key)):
        return ()
    from .. import cidr

    return tuple(dict.fromkeys(map(cidr.network, cidrs)))


def _routes(reader: Reader) -> tuple[Cidr, ...]:
    if routes := _networks(reader, "routes"):
        from .. import cidr

        if cidr.covers_internet(routes):
            reader.invalid("routes", "would take over the default route", "list only the networks behind the host")
    return routes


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


def _port(text: str) -> int:
    """Zero for anything but a port."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 5 and int(text) <= 65535 else 0


def port_range(entry: str) -> tuple[str, int, int] | None:
    """The protocol and the first and last port of `80/tcp` or `80-90/tcp`."""
    ports, _, protocol = entry.lower().partition("/")
    low, dash, high = ports.partition("-")
    first, last = _port(low), _port(high if dash else low)
    return (protocol, first, last) if protocol in ("tcp", "udp") and 1 <= first <= last else None


def normal_allow_entry(text: str) -> str | None:
    if text.lower() == "icmp":
        return "icmp"
    if not (found := port_range(text)):
        return None
    protocol, first, last = found
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"


def read_service(offered: str, destination: object) -> Service:
    """Raises ValueError, with the reason."""
    if not (found := port_range(offered)) or "-" in offered:
        raise ValueError(f'the key {describe(offered)} must be one port, like "8500/tcp" or "53/udp"')
    address, _, port = destination.rpartition(":") if isinstance(destination, str) else ("", "", "")
    bracketed = address.startswith("[") and address.endswith("]")
    try:
        target = Cidr.host(address[1:-1] if bracketed else address)
    except ValueError:
        target = None
    if not target or not _port(port) or bracketed != (target.version == 6):
        raise ValueError(f'{describe(destination)} must be like "127.0.0.1:8500" or "[fd00::1]:8500"')
    return Service(found[1], found[0], target, _port(port))


def _services(reader: Reader, addresses: tuple[Cidr, ...]) -> tuple[Service, ...]:
    entries = reader.object("services") or {}
    if len(entries) > MAX_LIST:
        reader.invalid("services", f"has {len(entries)} entries; the limit is {MAX_LIST}")
        return ()
    found: dict[str, Service] = {}
    for offered, destination in entries.items():
        try:
            service = read_service(offered, destination)
        except ValueError as error:
            reader.invalid("services", str(error))
            continue
        if found.setdefault(service.offered, service) is not service:
            reader.invalid("services", f"{service.offered} is given twice", "keep one")
        elif why := _unusable_target(service, addresses):
            reader.invalid("services", f"{service.offered}: {why}")
    return tuple(found.values())


def _unusable_target(service: Service, addresses: tuple[Cidr, ...]) -> str | None:
    target = service.target
    if target.ip == "::1":
        return "Linux can't redirect to ::1; use 127.0.0.1 or another address of the host"
    if all(address.version != target.version for address in addresses):
        return f"{target.ip} is IPv{target.version}, and addresses has no such address to offer it at"
    if service.on_loopback:
        return None
    from .. import cidr

    return None if cidr.is_routable_unicast(target) else f"{target.ip} must be unicast, and not IPv6 link-local"
