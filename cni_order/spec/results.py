"""A plugin's result: as a value, and from and to the JSON of each version."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from . import document, versions
from .addresses import MAIN_TABLE, Cidr
from .document import Json, describe, get, respell, without
from .errors import DECODING_FAILURE, INCOMPATIBLE_VERSION, CniError
from .value import replace, value

# An interface's name and place. The place is True for the container and False for the host. For an interface in any
# other sandbox, such as a microVM that runs in the container's netns, it is that sandbox's name.
InterfaceKey = tuple[str, bool | str]
_STRUCTURE = ("cniVersion", "interfaces", "ips", "routes", "ip4", "ip6")
_TOP = {"cniVersion": str, "dns": dict, "interfaces": list, "ips": list, "routes": list, "ip4": dict, "ip6": dict}
_SINCE_1_0 = ("mtu", "socketPath", "pciID")
_KINDS = {str: "a string", int: "an integer", dict: "an object", list: "a list"}


@value
class Interface:
    """One entry of `interfaces`. An `implied` one was not listed, and stands for the addresses that named none."""

    fields: Json
    implied: bool = False
    foreign: bool = False  # Its sandbox is not the container's netns.

    @property
    def name(self) -> str:
        return str(self.fields.get("name", ""))

    @property
    def mac(self) -> str:
        """The MAC in lower case, or an empty string if the entry has none."""
        return str(self.fields.get("mac", "")).lower()

    @property
    def in_sandbox(self) -> bool:
        """Whether the entry names a sandbox, and so isn't an interface of the host."""
        return bool(self.fields.get("sandbox"))

    @property
    def key(self) -> InterfaceKey:
        """The name and place by which an address refers to this interface."""
        if self.foreign:
            return self.name, str(self.fields["sandbox"])
        return self.name, self.in_sandbox


@value
class Address:
    """One entry of `ips`."""

    cidr: Cidr
    gateway: Cidr | None
    interface: InterfaceKey
    fields: Json

    @property
    def foreign(self) -> bool:
        """Whether it is in a sandbox other than the container's netns."""
        return isinstance(self.interface[1], str)


@value
class Route:
    """One entry of `routes`."""

    destination: Cidr
    gateway: Cidr | None
    fields: Json

    @property
    def table(self) -> int:
        """The number of the route's table, which is the main one if it names none."""
        return int(self.fields.get("table") or MAIN_TABLE)

    @property
    def priority(self) -> int:
        return int(self.fields.get("priority", 0))


@value
class Result:
    """What an ADD made. `fields` holds `dns` and any keys that we don't know."""

    interfaces: tuple[Interface, ...] = ()
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    fields: Json = {}  # noqa: RUF012 (never changed)

    @property
    def ips(self) -> frozenset[str]:
        """The result's IP addresses as text, except those on the container's `lo`, which aren't its alone."""
        return frozenset(address.cidr.ip for address in self.addresses if address.interface != ("lo", True))

    @property
    def stated(self) -> Result:
        """The result without its implied interfaces, so that it is written as its plugin wrote it."""
        return replace(self, interfaces=tuple(item for item in self.interfaces if not item.implied))

    def confirmed(self, mac_of: Callable[[str], str | None]) -> Result:
        """The result with each implied interface listed with the MAC that `mac_of` gives for its name.

        One that has no MAC is left out, since podman insists on a MAC.
        """
        interfaces = []
        for interface in self.interfaces:
            if not interface.implied:
                interfaces.append(interface)
            elif mac := mac_of(interface.name):
                interfaces.append(Interface({**interface.fields, "mac": mac}))
        return replace(self, interfaces=tuple(interfaces))

    def addresses_of(self, ifname: str | None) -> list[Cidr]:
        """The addresses of the container's interface of this name."""
        return [address.cidr for address in self.addresses if address.interface == (ifname, True)]

    @property
    def names_on_host(self) -> list[str]:
        """The names of its interfaces that are on the host, in their order."""
        return [interface.name for interface in self.interfaces if not interface.in_sandbox]

    def interface(self, name: str, *, in_sandbox: bool = True) -> Interface | None:
        """The entry for the interface of this name in the container, or else on the host, as asked. None if absent."""
        return next((item for item in self.interfaces if item.key == (name, in_sandbox)), None)


def read_bounded(value: object, version: str, ifname: str, netns: str, source: str) -> Result:
    """Read a result that another program sent, like `read_result`, but first refuse one that is too large or deep."""
    if document.is_too_deep(value):
        raise CniError(DECODING_FAILURE, f"{source} {document.TOO_DEEP}")
    for path in (("interfaces",), ("ips",), ("routes",), ("ip4", "routes"), ("ip6", "routes")):
        if too_many := document.excess(get(value, *path), path[-1]):
            raise CniError(DECODING_FAILURE, f"{source} is too large: {'.'.join(path)} {too_many}")
    return read_result(value, version, ifname, netns, source)


def read_result(value: object, version: str, ifname: str, netns: str, source: str) -> Result:
    """Read a result of any version from its JSON, or raise CniError. `version` applies if it states none.

    An address with no interface belongs to `ifname` in `netns`. `source` names the result in errors.
    """
    try:
        stated = get(value, "cniVersion") or version
        if isinstance(stated, str) and stated not in versions.SUPPORTED:
            raise CniError(INCOMPATIBLE_VERSION, f"{source} has the unknown cniVersion {describe(stated)}")
        document = _typed({} if value is None else value, "", **_TOP)
        return _read_document(document, ifname, netns)
    except ValueError as error:
        raise CniError(DECODING_FAILURE, f"{source} is invalid: {error}") from None


def _typed(value: object, path: str, **kinds: type) -> Json:
    """A copy of a JSON object in which the keys of `kinds` are spelled as given, and left out if they are null.

    Raises ValueError, with `path` in its message, if it isn't an object or one of those keys has another type.
    """
    if not isinstance(value, dict):
        raise ValueError(f"{path or 'it'} must be an object, not {describe(value)}")
    for key in value:  # Commands read thousands of results, and nearly all are spelled as they should be.
        if type(value[key]) is not kinds.get(key):
            break
    else:
        return dict(value)
    fields = respell(value, kinds)
    for key, kind in kinds.items():
        if key in fields and type(fields[key]) is not kind:
            raise ValueError(f"{path}.{key} must be {_KINDS[kind]}, not {describe(fields[key])}".lstrip("."))
    return fields


def _read_document(document: Json, ifname: str, netns: str) -> Result:
    """The result in a JSON object of any version, whose top-level keys are known to have the right types."""
    interfaces = [_read_interface(item, f"interfaces[{i}]") for i, item in enumerate(document.get("interfaces", ()))]
    if foreign := _foreign_sandboxes(interfaces, netns):
        interfaces = [replace(item, foreign=item.fields.get("sandbox") in foreign) for item in interfaces]
    ips = [(f"ips[{i}]", item) for i, item in enumerate(document.get("ips", ()))]
    routes = [(f"routes[{i}]", item) for i, item in enumerate(document.get("routes", ()))]
    for key in ("ip4", "ip6"):
        if key in document:
            old = _typed(document[key], key, ip=str, routes=list)
            ips.append((key, {**without(old, ("ip", "routes")), "address": old.get("ip")}))
            routes += [(f"{key}.routes[{i}]", item) for i, item in enumerate(old.get("routes", ()))]
    default_interface = ifname, bool(netns)
    addresses = [_read_address(item, path, interfaces, default_interface) for path, item in ips]
    is_listed = any(interface.key == default_interface for interface in interfaces)
    if not is_listed and any(address.interface == default_interface for address in addresses):
        interfaces.append(Interface({"name": ifname, "sandbox": netns}, implied=True))
    return Result(
        tuple(interfaces),
        tuple(addresses),
        tuple(_read_route(item, path) for path, item in routes),
        {key: document[key] for key in document if key not in _STRUCTURE},
    )


def _foreign_sandboxes(interfaces: list[Interface], netns: str) -> set[str]:
    """Those of a result's sandboxes that aren't the container's netns.

    A sandbox is a netns's path or a VM's ID. Plugins may spell one path differently, as with /run and /var/run, so only
    its last part is compared. If no path matches, every path counts as the container's; with no path, every ID does.
    """
    sandboxes = {str(item.fields["sandbox"]) for item in interfaces if item.in_sandbox}
    if len(sandboxes) < 2:
        return set()
    paths = {sandbox for sandbox in sandboxes if sandbox.startswith("/")}
    matching = {path for path in paths if path.rpartition("/")[2] == netns.rpartition("/")[2]}
    return sandboxes - (matching or paths or sandboxes)


def _read_interface(value: object, path: str) -> Interface:
    """Read one entry of `interfaces`, or raise ValueError."""
    fields = _typed(value, path, name=str, mac=str, sandbox=str)
    if all(isinstance(field, str) for field in fields.values()):
        return _interface_with(*fields.items())
    return Interface(fields)


@lru_cache(16)  # A command keeps thousands of records. Each has its interfaces twice, and many have the same bridge.
def _interface_with(*fields: tuple[str, str]) -> Interface:
    """The interface with these keys and values."""
    return Interface(dict(fields))


def _read_address(value: object, path: str, interfaces: list[Interface], default_interface: InterfaceKey) -> Address:
    """Read one entry of `ips`, or raise ValueError. If it names no interface, it is on `default_interface`."""
    fields = _typed(value, path, address=str, gateway=str, interface=int)
    index = fields.pop("interface", -1)
    if not -1 <= index < len(interfaces):
        raise ValueError(f"{path}.interface is {index}, but there are {len(interfaces)} interfaces")
    cidr, gateway = _parse_cidr_and_gateway(path, fields.get("address", ""), fields.get("gateway"))
    interface = default_interface if index == -1 else interfaces[index].key
    return Address(cidr, gateway, interface, without(fields, ["version"]))


def _read_route(value: object, path: str) -> Route:
    """Read one entry of `routes`, or raise ValueError."""
    fields = _typed(value, path, dst=str, gw=str, table=int, priority=int)
    return Route(*_parse_cidr_and_gateway(path, fields.get("dst", ""), fields.get("gw")), fields)


@lru_cache(16)  # A record has each of them twice.
def _parse_cidr_and_gateway(path: str, cidr: str, gateway: str | None) -> tuple[Cidr, Cidr | None]:
    """Parse the CIDR and the optional gateway of the entry at `path`, or raise ValueError."""
    try:
        return Cidr.parse(cidr), Cidr.host(gateway) if gateway else None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_previous(netconf: Json, version: str, ifname: str, netns: str) -> Result | None:
    """The `prevResult` in a network's config, or None if it has none. Raises CniError if it is invalid."""
    previous = get(netconf, "prevResult")
    return None if previous is None else read_bounded(previous, version, ifname, netns, "prevResult")


def write_result(result: Result, version: str = versions.LATEST) -> Json:
    """A result as the JSON object that this version of the specification has for it."""
    body = _with_lists(result, version) if versions.at_least(version, "0.3.0") else _one_per_family(result)
    return {**result.fields, **body, "cniVersion": version}


def _with_lists(result: Result, version: str) -> Json:
    """The `interfaces`, `ips` and `routes` of a result, as versions from 0.3.0 have them. An empty one is left out."""
    before_1_0 = not versions.at_least(version, "1.0.0")
    index = {item.key: i for i, item in reversed(list(enumerate(result.interfaces)))}
    lists = {
        "interfaces": [without(item.fields, _SINCE_1_0 if before_1_0 else ()) for item in result.interfaces],
        "ips": [_address_json(address, index.get(address.interface), before_1_0) for address in result.addresses],
        "routes": [route.fields for route in result.routes],
    }
    return {key: items for key, items in lists.items() if items}


def _address_json(address: Address, index: int | None, before_1_0: bool) -> Json:
    """One entry of `ips`, with the index of its interface if that is listed, and before 1.0.0 its IP version."""
    entry = dict(address.fields)
    if index is not None:
        entry["interface"] = index
    if before_1_0:
        entry["version"] = str(address.cidr.version)
    return entry


def _one_per_family(result: Result) -> Json:
    """The `ip4` and `ip6` of a result, as versions before 0.3.0 have them: each family's first address and routes."""
    body: Json = {}
    for address in reversed(result.addresses):
        family = address.cidr.version
        entry = {**without(address.fields, ["address"]), "ip": address.fields["address"]}
        if routes := [route.fields for route in result.routes if route.destination.version == family]:
            entry["routes"] = routes
        body[f"ip{family}"] = entry
    return body
