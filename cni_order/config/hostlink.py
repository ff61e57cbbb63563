"""The `hostLink` section. A key is declared once, in `HostLink`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from ..spec.addresses import Cidr
from ..spec.document import Json, describe
from ..spec.errors import UNSUPPORTED_FIELD, ConfigError, Failures
from ..spec.parameters import is_ifname
from ..spec.value import comparable, replace, value
from .reader import MAX_LIST, Reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEFAULT_ADDRESSES = (Cidr.host("169.254.1.1"), Cidr.host("fd63:6e69:6f72::1"))
# A config or a record may name iptables, on which earlier releases made links. A new link is always on nftables.
_BACKENDS = IPTABLES, NFTABLES = "iptables", "nftables"
NEEDS_NFT = "a host link needs the program nft, which isn't installed"
NFT_REMEDY = "install the package nftables"
ANY_PORT = "any"
ALLOW_REMEDY = (
    'list the ports that containers need, as in "allow": ["8500/tcp"]; or write "allow": [] for none, '
    f'or "allow": "{ANY_PORT}" for all that the host\'s firewall leaves open'
)
PREFIX = "cnio-"  # Of the host end's name.
RESOLVED_STUBS = ("127.0.0.53", "127.0.0.54")  # systemd-resolved binds these to the device lo.
RESOLVED_REMEDY = (
    "For systemd-resolved, set DNSStubListenerExtra=127.0.0.1:5300 in resolved.conf, and use that address."
)
_NOT_ROUTABLE = tuple(
    map(Cidr.parse, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/96", "::ffff:0:0/96", "fe80::/10", "ff00::/8"))
)
# Parts of the JSON Schema.
_PORT = "0*([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_PROTOCOL = "([Tt][Cc][Pp]|[Uu][Dd][Pp])"
_IPV4, _IPV6 = "[0-9]{1,3}([.][0-9]{1,3}){3}", "([0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f.]*"
_LIST = {"type": ["array", "null"], "maxItems": MAX_LIST}
_CIDRS = {**_LIST, "items": {"$ref": "#/$defs/cidr"}}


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


def _ifname(reader: Reader, key: str) -> str:
    name = reader.ifname(key) or "host0"
    if name in ("all", "default") or "%" in name or b"\xa0" in name.encode():  # That byte is a space to it.
        reader.invalid(key, f"{describe(name)} means something else to the kernel", "choose another name")
    return name


def _addresses(reader: Reader, key: str) -> tuple[Cidr, ...]:
    items = reader.items(key)
    if items is None:
        return DEFAULT_ADDRESSES
    if not items:
        reader.invalid(key, "is empty", "give the host an address, or remove the key")
    found: dict[int, Cidr] = {}
    for where, item in items:
        try:
            address = Cidr.host(item)
        except ValueError:
            reader.invalid(where, f'{describe(item)} must be an address with no prefix, such as "169.254.1.1"')
            continue
        if address.is_within(_NOT_ROUTABLE):
            reader.invalid(where, f"{address.ip} must be unicast, and neither loopback nor IPv6 link-local")
        elif found.setdefault(address.version, address) is not address:
            reader.invalid(where, f"is a second IPv{address.version} address", "give one of each family")
    return tuple(found.values())


def _networks(reader: Reader, key: str) -> tuple[Cidr, ...]:
    return tuple(dict.fromkeys(one.network for one in reader.cidrs(key)))


def _routes(reader: Reader, key: str) -> tuple[Cidr, ...]:
    routes = _networks(reader, key)
    # The Internet is over half of IPv4 and an eighth of IPv6. Below that, no call need wait for netaddr to load.
    if sum(2.0**-route.prefix * (2 if route.version == 4 else 8) for route in routes) >= 1:
        from .. import cidr

        if cidr.covers_internet(routes):
            reader.invalid(key, "would take over the default route", "list only the networks behind the host")
    return routes


def _allow(reader: Reader, key: str) -> tuple[str, ...] | None:
    given = reader.fields.get(key)
    if given == ANY_PORT:
        return None
    if not isinstance(given, list | None):
        reader.invalid(key, f'must be a list or "{ANY_PORT}", not {describe(given)}')
        return ()
    found = []
    for where, item in reader.items(key) or ():
        if entry := isinstance(item, str) and _normal_allow_entry(item):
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


def _normal_allow_entry(text: str) -> str | None:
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


def _services(reader: Reader, key: str) -> tuple[Service, ...]:
    entries = reader.object(key) or {}
    if len(entries) > MAX_LIST:
        reader.invalid(key, f"has {len(entries)} entries; the limit is {MAX_LIST}")
        return ()
    found: dict[str, Service] = {}
    for offered, destination in entries.items():
        try:
            service = read_service(offered, destination)
        except ValueError as error:
            reader.invalid(key, str(error))
            continue
        if found.setdefault(service.offered, service) is not service:
            reader.invalid(key, f"{service.offered} is given twice", "keep one")
    return tuple(found.values())


def _unusable_target(service: Service, addresses: tuple[Cidr, ...]) -> str | None:
    target = service.target
    if target.ip == "::1":
        return "Linux can't redirect to ::1; use 127.0.0.1 or another address of the host"
    if all(address.version != target.version for address in addresses):
        return f"{target.ip} is IPv{target.version}, and addresses has no such address to offer it at"
    usable = service.on_loopback or not target.is_within(_NOT_ROUTABLE)
    return None if usable else f"{target.ip} must be unicast, and not IPv6 link-local"


def _dns(reader: Reader, key: str) -> str | None:
    try:
        return read_service("53/udp", reader.fields[key]).destination if key in reader.fields else None
    except ValueError as error:
        reader.invalid(key, str(error))
        return None


def _mtu(reader: Reader, key: str) -> int | None:
    mtu = reader.number(key, lambda n: n == int(n) and 68 <= n <= 65535, "must be an integer, 68 to 65535")
    return int(mtu) if mtu else None


def _backend(reader: Reader, key: str) -> str | None:
    backend = reader.choice(key, ("auto", *_BACKENDS))
    return None if backend == "auto" else backend


def _valid(stored: Any, kind: type, accept: Callable[[Any], object] = lambda _: True) -> Any:
    if type(stored) is not kind or not accept(stored):
        raise ValueError(f"not a valid {kind.__name__}")
    return stored


def load_cidrs(stored: object) -> tuple[Cidr, ...]:
    return tuple(map(Cidr.parse, _valid(stored, list)))


def save_cidrs(cidrs: Iterable[Cidr]) -> list[str]:
    return list(map(str, cidrs))


def _load_allow(stored: object) -> tuple[str, ...] | None:
    entries = () if stored is None else _valid(stored, list)
    normal = tuple(_valid(entry, str, lambda text: _normal_allow_entry(text) == text) for entry in entries)
    return None if stored is None else normal


@value
class Key:
    """One key: how a config gives it, what the schema says of it, and how a record holds it."""

    name: str
    read: Callable[[Reader, str], object]  # It reports what is invalid, and then gives the default.
    schema: Json
    live: bool = False  # `apply` can change it under a running container, and a workload can have its own.
    save: Callable[[Any], object] = lambda setting: setting
    load: Callable[[Any], object] = lambda stored: stored  # It raises ValueError.
    stored_as: str = ""  # If that isn't its name.
    since: str = ""  # "0.1" or "0.2", if every record from that release on has it. Any other is optional there.


def _key(name: str, read: Callable[[Reader, str], object], about: str, schema: Json, **more: Any) -> Any:
    return Key(name, read, {"description": about, **schema}, **more)


@value
class HostLink:
    """The reader, the record, the schema (by `scripts/schema`), `validate` and `apply` follow from these."""

    ifname: str = _key(
        "ifname",
        _ifname,
        "The link's name in the container.",
        {"default": "host0", "not": {"type": "string", "pattern": "^(all|default)$|%"}, "$ref": "#/$defs/ifname"},
        load=lambda stored: _valid(stored, str, is_ifname),
        since="0.1",
    )
    fixed: tuple[Cidr, ...] = _key(
        "addresses",
        _addresses,
        "The host's addresses on the link, at most one of each family.",
        {
            **_LIST,
            "maxItems": 2,
            "items": {"type": "string", "pattern": f"^({_IPV4}|{_IPV6})$"},
            "minItems": 1,
            "default": [address.ip for address in DEFAULT_ADDRESSES],
        },
        save=save_cidrs,
        load=load_cidrs,
        stored_as="fixed",
        since="0.1",
    )
    allow: tuple[str, ...] | None = _key(  # In their normal spelling. None is "any".
        "allow",
        _allow,
        "The host's ports that the container may connect to, by default none. With any, the host's firewall decides.",
        {
            **_LIST,
            "type": ["array", "string", "null"],
            "not": {"type": "string", "not": {"const": ANY_PORT}},
            "default": [],
            "items": {
                "type": "string",
                "pattern": f"^([Ii][Cc][Mm][Pp]|{_PORT}(-{_PORT})?/{_PROTOCOL})$",
                "examples": ["8500/tcp", "53/udp", "20000-32000/tcp", "icmp"],
            },
        },
        live=True,
        save=lambda allow: None if allow is None else list(allow),
        load=_load_allow,
        since="0.1",
    )
    mtu: int | None = _key(
        "mtu",
        _mtu,
        "The link's MTU.",
        {"type": ["integer", "null"], "minimum": 68, "maximum": 65535},
        load=lambda stored: _valid(stored, int),
        since="0.1",
    )
    services: tuple[Service, ...] = _key(
        "services",
        _services,
        "Ports to offer at the host's address on the link, each with where the host sends it.",
        {
            "type": ["object", "null"],
            "maxProperties": MAX_LIST,
            "propertyNames": {"pattern": f"^{_PORT}/{_PROTOCOL}$"},
            "additionalProperties": {"type": "string", "pattern": rf"^({_IPV4}|\[{_IPV6}\]):{_PORT}$"},
            "examples": [{"8500/tcp": "127.0.0.1:8500", "53/udp": "127.0.0.1:8600"}],
        },
        live=True,
        save=lambda services: {service.offered: service.destination for service in services},
        load=lambda stored: tuple(read_service(*item) for item in _valid(stored, dict).items()),
        since="0.2",
    )
    clients: tuple[Cidr, ...] = _key(
        "from",
        _networks,
        "Networks whose connections to the container the host forwards over the link.",
        _CIDRS,
        live=True,
        save=save_cidrs,
        load=load_cidrs,
        since="0.2",
    )
    routes: tuple[Cidr, ...] = _key(
        "routes",
        _routes,
        "Networks that the container reaches through the host.",
        _CIDRS,
        live=True,
        save=save_cidrs,
        load=load_cidrs,
        since="0.1",
    )
    keeps_client: bool = _key(
        "clientAddress",
        lambda reader, key: reader.choice(key, ("masquerade", "keep")) == "keep",
        "Whether the container sees the real client of a forwarded connection.",
        {"enum": ["masquerade", "keep", None], "default": "masquerade"},
        live=True,
        save=lambda keeps: "keep" if keeps else "masquerade",
        load=lambda stored: _valid(stored, str, ("masquerade", "keep").__contains__) == "keep",
        since="0.2",
    )
    dns: str | None = _key(
        "dns",
        _dns,
        "A name server to offer as port 53, UDP and TCP, at the host's address on the link, and to name in the result.",
        {"type": ["string", "null"], "pattern": rf"^({_IPV4}|\[{_IPV6}\]):{_PORT}$", "examples": ["127.0.0.1:8600"]},
        live=True,
        load=lambda stored: None if stored is None else read_service("53/udp", stored).destination,
    )
    backend: str | None = _key(  # None is `auto`.
        "backend",
        _backend,
        "The firewall that holds the link's rules, which is always nftables.",
        {"enum": ["auto", NFTABLES, None], "default": "auto"},
        load=lambda stored: _valid(stored, str, _BACKENDS.__contains__),
        since="0.2",
    )
    allow_is_stated: bool = True  # False if the config leaves `allow` to its default.

    @property
    def dns_services(self) -> tuple[Service, ...]:
        """A link's plan has these among its `services`."""
        return tuple(read_service(f"53/{protocol}", self.dns) for protocol in ("udp", "tcp") if self.dns)


KEYS = {field: key for field, key in vars(HostLink).items() if isinstance(key, Key)}
KEY_NAMES = tuple(key.name for key in KEYS.values())
LIVE_KEY_NAMES = tuple(key.name for key in KEYS.values() if key.live)


def read_host_link(reader: Reader) -> HostLink:
    settings: Json = {field: key.read(reader, key.name) for field, key in KEYS.items()}
    return _checked(HostLink(**settings, allow_is_stated="allow" in reader.fields), reader)


def overridden(link: HostLink, reader: Reader) -> HostLink:
    """A workload's own: each key that it has replaces the network's."""
    given = ((field, key) for field, key in KEYS.items() if key.live and key.name in reader.fields)
    settings: Json = {field: key.read(reader, key.name) for field, key in given}
    settings["allow_is_stated"] = link.allow_is_stated or "allow" in settings
    return (
        _checked(replace(link, **settings), reader)
        if settings.keys() & {"services", "dns"}
        else replace(link, **settings)
    )


def _checked(link: HostLink, reader: Reader) -> HostLink:
    for service in link.services:
        if why := _unusable_target(service, link.fixed):
            reader.invalid("services", f"{service.offered}: {why}")
    for service in link.dns_services[:1]:
        if why := _unusable_target(service, link.fixed):
            reader.invalid("dns", why)
        elif any(one.port == service.port for one in link.services):
            reader.invalid("dns", "services offers port 53 too", "keep one")
    return link


@cache
def default_host_link() -> HostLink:
    return read_host_link(Reader({}, "", (), Failures()))


def link_refusals(netconf: Json, link: HostLink | None) -> list[ConfigError]:
    """Why no ADD may make this link. They aren't among a config's problems, since no other verb may fail for them."""
    if not link:
        return []
    beside = {key.lower() for key, content in netconf.items() if content is not None}
    refusals = [
        ConfigError(key, "stands beside hostLink, where it does nothing", "move it into hostLink", UNSUPPORTED_FIELD)
        for key in KEY_NAMES
        if key.lower() in beside and key != "dns"  # The wrapper has a `dns` of its own.
    ]
    if link.backend == IPTABLES:
        remedy = f'remove "backend", and {NFT_REMEDY}'
        refusals.append(ConfigError("hostLink.backend", "a host link can't be on iptables, only on nftables", remedy))
    return refusals
