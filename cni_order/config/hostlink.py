"""The `hostLink` section of a netconf.

Each key is declared once, as a field of `HostLink`: how it is read, what the schema says of it, and how a record holds
it. The `_read_` functions report what is invalid to their reader, and go on with what is left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from ..spec.addresses import Cidr
from ..spec.document import Json, describe
from ..spec.errors import UNSUPPORTED_FIELD, ConfigError, Failures
from ..spec.parameters import is_ifname
from ..spec.value import replace, value
from .reader import MAX_LIST, Reader
from .services import ALLOW_FORMS, ANY_PORT, Service, normal_allow_entry, read_service

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DEFAULT_ADDRESSES = (Cidr.host("169.254.1.1"), Cidr.host("fd63:6e69:6f72::1"))
# A config or a record may name iptables, on which earlier releases made links. A new link is always on nftables.
IPTABLES, NFTABLES = "iptables", "nftables"
_BACKENDS = (IPTABLES, NFTABLES)
NEEDS_NFT = "a host link needs the program nft, which isn't installed"
NFT_REMEDY = "install the package nftables"
ALLOW_REMEDY = (
    'list the ports that containers need, as in "allow": ["8500/tcp"]; or write "allow": [] for none, '
    f'or "allow": "{ANY_PORT}" for all that the host\'s firewall leaves open'
)
PREFIX = "cnio-"  # The name of every link's host end starts with this.
_NOT_ROUTABLE = tuple(
    map(Cidr.parse, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/96", "::ffff:0:0/96", "fe80::/10", "ff00::/8"))
)
# Parts of the JSON Schema.
_PORT = "0*([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_PROTOCOL = "([Tt][Cc][Pp]|[Uu][Dd][Pp])"
_IPV4, _IPV6 = "[0-9]{1,3}([.][0-9]{1,3}){3}", "([0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f.]*"
_LIST = {"type": ["array", "null"], "maxItems": MAX_LIST}
_CIDRS = {**_LIST, "items": {"$ref": "#/$defs/cidr"}}


def _read_ifname(reader: Reader, key: str) -> str:
    """Read the link's name in the container, by default host0, and report one that the kernel would misread."""
    name = reader.ifname(key) or "host0"
    if name in ("all", "default") or "%" in name or b"\xa0" in name.encode():  # The kernel takes 0xa0 for a space.
        reader.invalid(key, f"{describe(name)} means something else to the kernel", "choose another name")
    return name


def _read_addresses(reader: Reader, key: str) -> tuple[Cidr, ...]:
    """Read the host's addresses on the link, at most one of each family."""
    items = reader.items(key)
    if items is None:
        return DEFAULT_ADDRESSES
    if not items:
        reader.invalid(key, "is empty", "give the host an address, or remove the key")
    by_version: dict[int, Cidr] = {}
    for where, item in items:
        try:
            address = Cidr.host(item)
        except ValueError:
            reader.invalid(where, f'{describe(item)} must be an address with no prefix, such as "169.254.1.1"')
            continue
        if address.is_within(_NOT_ROUTABLE):
            reader.invalid(where, f"{address.ip} must be unicast, and neither loopback nor IPv6 link-local")
        elif address.version in by_version:
            reader.invalid(where, f"is a second IPv{address.version} address", "give one of each family")
        else:
            by_version[address.version] = address
    return tuple(by_version.values())


def _read_networks(reader: Reader, key: str) -> tuple[Cidr, ...]:
    """Read a list of CIDRs, clearing their host bits and dropping repeats."""
    return tuple(dict.fromkeys(given.network for given in reader.cidrs(key)))


def _read_routes(reader: Reader, key: str) -> tuple[Cidr, ...]:
    """Read the networks to route over the link, and report a list that amounts to a default route."""
    routes = _read_networks(reader, key)
    # The Internet is over half of IPv4 and an eighth of IPv6. Below that, no call need wait for netaddr to load.
    if sum(2.0**-route.prefix * (2 if route.version == 4 else 8) for route in routes) >= 1:
        from .. import cidr

        if cidr.covers_internet(routes):
            reader.invalid(key, "would take over the default route", "list only the networks behind the host")
    return routes


def _read_allow(reader: Reader, key: str) -> tuple[str, ...] | None:
    """Read the allowed ports, in their normal spelling and without repeats. Returns None for "any"."""
    given = reader.fields.get(key)
    if given == ANY_PORT:
        return None
    if not isinstance(given, list | None):
        reader.invalid(key, f'must be a list or "{ANY_PORT}", not {describe(given)}')
        return ()
    entries = []
    for where, item in reader.items(key) or ():
        if isinstance(item, str) and (entry := normal_allow_entry(item)):
            entries.append(entry)
        else:
            reader.invalid(where, f"{describe(item)} must be like {ALLOW_FORMS}")
    return tuple(dict.fromkeys(entries))


def _read_services(reader: Reader, key: str) -> tuple[Service, ...]:
    """Read the ports to offer on the link, each with its destination."""
    entries = reader.object(key) or {}
    if len(entries) > MAX_LIST:
        reader.invalid(key, f"has {len(entries)} entries; the limit is {MAX_LIST}")
        return ()
    services: dict[str, Service] = {}
    for offered, destination in entries.items():
        try:
            service = read_service(offered, destination)
        except ValueError as error:
            reader.invalid(key, str(error))
            continue
        if service.offered in services:
            reader.invalid(key, f"{service.offered} is given twice", "keep one")
        else:
            services[service.offered] = service
    return tuple(services.values())


def _reason_target_is_unusable(service: Service, addresses: tuple[Cidr, ...]) -> str | None:
    """Why a link with these host addresses can't send a service to its destination, or None if it can."""
    target = service.target
    if target.ip == "::1":
        return "Linux can't redirect to ::1; use 127.0.0.1 or another address of the host"
    if all(address.version != target.version for address in addresses):
        return f"{target.ip} is IPv{target.version}, and addresses has no such address to offer it at"
    if target.is_within(_NOT_ROUTABLE) and not service.on_loopback:
        return f"{target.ip} must be unicast, and not IPv6 link-local"
    return None


def _read_dns(reader: Reader, key: str) -> str | None:
    """Read the name server's address and port, in their normal spelling. None if the key is absent or invalid."""
    if key not in reader.fields:
        return None
    try:
        return read_service("53/udp", reader.fields[key]).destination
    except ValueError as error:
        reader.invalid(key, str(error))
        return None


def _read_mtu(reader: Reader, key: str) -> int | None:
    """Read the link's MTU. None if the key is absent or invalid."""
    mtu = reader.number(key, lambda n: n == int(n) and 68 <= n <= 65535, "must be an integer, 68 to 65535")
    return int(mtu) if mtu else None


def _read_backend(reader: Reader, key: str) -> str | None:
    """Read the name of the firewall back end. Returns None for "auto", which is the default."""
    backend = reader.choice(key, ("auto", *_BACKENDS))
    return None if backend == "auto" else backend


def _require(stored: Any, kind: type, accept: Callable[[Any], object] = lambda _: True) -> Any:
    """Return a value from a record if it has exactly this type and `accept` takes it. Otherwise raise ValueError."""
    if type(stored) is not kind or not accept(stored):
        raise ValueError(f"not a valid {kind.__name__}")
    return stored


def load_cidrs(stored: object) -> tuple[Cidr, ...]:
    """Parse a record's list of CIDRs, or raise ValueError."""
    return tuple(map(Cidr.parse, _require(stored, list)))


def save_cidrs(cidrs: Iterable[Cidr]) -> list[str]:
    """The CIDRs as a record holds them."""
    return list(map(str, cidrs))


def _load_allow(stored: object) -> tuple[str, ...] | None:
    """Parse a record's `allow`, in which null means any port. Raises ValueError unless each entry is in normal form."""
    if stored is None:
        return None
    entries = _require(stored, list)
    return tuple(_require(entry, str, lambda text: normal_allow_entry(text) == text) for entry in entries)


@value
class Key:
    """One key: how a config gives it, what the schema says of it, and how a record holds it."""

    name: str
    read: Callable[[Reader, str], object]  # It reports what is invalid, and then gives the default.
    schema: Json
    live: bool = False  # `apply` can change it under a running container, and a workload can have its own.
    save: Callable[[Any], object] = lambda setting: setting
    load: Callable[[Any], object] = lambda stored: stored  # It raises ValueError.
    stored_as: str = ""  # Its name in a record, if that differs from `name`.
    since: str = ""  # "0.1" or "0.2", if every record from that release on has it. Any other is optional there.


def _key(name: str, read: Callable[[Reader, str], object], about: str, schema: Json, **more: Any) -> Any:
    """Declare a field of `HostLink`. `about` is its description in the schema, and `more` are other fields of `Key`."""
    return Key(name, read, {"description": about, **schema}, **more)


@value
class HostLink:
    """The settings of a host link.

    The reader, the record, the schema (by `scripts/schema`), `validate` and `apply` all follow from these fields.
    """

    ifname: str = _key(
        "ifname",
        _read_ifname,
        "The link's name in the container.",
        {"default": "host0", "not": {"type": "string", "pattern": "^(all|default)$|%"}, "$ref": "#/$defs/ifname"},
        load=lambda stored: _require(stored, str, is_ifname),
        since="0.1",
    )
    fixed: tuple[Cidr, ...] = _key(
        "addresses",
        _read_addresses,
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
        _read_allow,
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
        _read_mtu,
        "The link's MTU.",
        {"type": ["integer", "null"], "minimum": 68, "maximum": 65535},
        load=lambda stored: _require(stored, int),
        since="0.1",
    )
    services: tuple[Service, ...] = _key(
        "services",
        _read_services,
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
        load=lambda stored: tuple(read_service(*item) for item in _require(stored, dict).items()),
        since="0.2",
    )
    clients: tuple[Cidr, ...] = _key(
        "from",
        _read_networks,
        "Networks whose connections to the container the host forwards over the link.",
        _CIDRS,
        live=True,
        save=save_cidrs,
        load=load_cidrs,
        since="0.2",
    )
    routes: tuple[Cidr, ...] = _key(
        "routes",
        _read_routes,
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
        load=lambda stored: _require(stored, str, ("masquerade", "keep").__contains__) == "keep",
        since="0.2",
    )
    dns: str | None = _key(
        "dns",
        _read_dns,
        "A name server to offer as port 53, UDP and TCP, at the host's address on the link, and to name in the result.",
        {"type": ["string", "null"], "pattern": rf"^({_IPV4}|\[{_IPV6}\]):{_PORT}$", "examples": ["127.0.0.1:8600"]},
        live=True,
        load=lambda stored: None if stored is None else read_service("53/udp", stored).destination,
    )
    backend: str | None = _key(  # None is `auto`.
        "backend",
        _read_backend,
        "The firewall that holds the link's rules, which is always nftables.",
        {"enum": ["auto", NFTABLES, None], "default": "auto"},
        load=lambda stored: _require(stored, str, _BACKENDS.__contains__),
        since="0.2",
    )
    allow_is_stated: bool = True  # False if the config leaves `allow` to its default.

    @property
    def dns_services(self) -> tuple[Service, ...]:
        """Port 53 for UDP and TCP, if `dns` is set. A link's plan has these among its `services`."""
        if not self.dns:
            return ()
        return read_service("53/udp", self.dns), read_service("53/tcp", self.dns)


KEYS = {field: key for field, key in vars(HostLink).items() if isinstance(key, Key)}
KEY_NAMES = tuple(key.name for key in KEYS.values())
LIVE_KEY_NAMES = tuple(key.name for key in KEYS.values() if key.live)


def read_host_link(reader: Reader) -> HostLink:
    """Read a network's `hostLink` object, reporting what is invalid to the reader."""
    settings: Json = {field: key.read(reader, key.name) for field, key in KEYS.items()}
    link = HostLink(**settings, allow_is_stated="allow" in reader.fields)
    _check_services(link, reader)
    return link


def with_workload_keys(link: HostLink, reader: Reader) -> HostLink:
    """The network's link settings, with each key that a workload's own `hostLink` gives in place of the network's."""
    changes: Json = {}
    for field, key in KEYS.items():
        if key.live and key.name in reader.fields:
            changes[field] = key.read(reader, key.name)
    workload_link = replace(link, **changes, allow_is_stated=link.allow_is_stated or "allow" in changes)
    if "services" in changes or "dns" in changes:
        _check_services(workload_link, reader)
    return workload_link


def _check_services(link: HostLink, reader: Reader) -> None:
    """Report each destination in `services` or `dns` that can't work, and a port 53 that both offer."""
    for service in link.services:
        if why := _reason_target_is_unusable(service, link.fixed):
            reader.invalid("services", f"{service.offered}: {why}")
    if link.dns:
        name_server = link.dns_services[0]
        if why := _reason_target_is_unusable(name_server, link.fixed):
            reader.invalid("dns", why)
        elif any(service.port == name_server.port for service in link.services):
            reader.invalid("dns", "services offers port 53 too", "keep one")


@cache
def default_host_link() -> HostLink:
    """The settings that `"hostLink": {}` gives."""
    return read_host_link(Reader({}, "", (), Failures()))


def link_refusals(netconf: Json, link: HostLink | None) -> list[ConfigError]:
    """The errors for which ADD refuses this link: one of its keys stands outside it, or it asks for iptables.

    They aren't among a config's problems, since no other verb may fail for them.
    """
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
