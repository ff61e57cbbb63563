"""Delegates, grouped into one chain per interface, and what their configs say they will do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from ..known import plugins as known
from ..known.runtimes import DEVICE_KEYS
from ..spec import document, versions
from ..spec.addresses import MAIN_TABLE, Cidr
from ..spec.document import Json, describe, get, objects, without
from ..spec.errors import INVALID_CONFIG, CniError, ConfigError
from ..spec.parameters import NAME_RULE, is_name
from ..spec.results import Result, Route, read_result
from ..spec.value import value
from .reader import Reader

MAX_DELEGATES = 64
OUR_TYPE = "cni-order"
_KEYS = ("type", "ifname", "name", "cniVersion", "capabilities", "runtimeConfig", "args")
RANGE_KEYS = ("subnet", "rangeStart", "rangeEnd", "gateway")
_ADDRESS_REQUESTS = ("ip", "ips", "gateway", "mac")


@value
class Delegate:
    """One plugin call. `config` is its stdin, less `cniVersion` and `prevResult`."""

    path: str
    config: Json
    version: str
    pinned: bool = False
    direct: bool = False  # Its ADD wrote its rules for it.
    reason: str = ""  # Why, or why not. Empty if it has no such rules.
    backend: str = ""  # The firewall back end that the plugin used, if it wrote its masquerade or port rules itself.

    @property
    def type(self) -> str:
        return str(self.config["type"])

    @property
    def ipam_type(self) -> str | None:
        name = get(self.config, "ipam", "type")
        return name if isinstance(name, str) and is_plugin_name(name) else None

    def has(self, trait: known.Trait) -> bool:
        """Whether it, or its IPAM plugin, has one of the traits in `known.plugins`."""
        return known.has(self.type, trait) or known.has(self.ipam_type, trait)

    @property
    def is_stock(self) -> bool:
        return known.is_stock(self.type)

    @property
    def bridge(self) -> str | None:
        """The name of the bridge that it plugs into."""
        return str(get(self.config, "bridge") or known.DEFAULT_BRIDGE) if self.has(known.ON_A_BRIDGE) else None

    @property
    def master(self) -> str | None:
        """The host's interface that it builds on, if its config names one."""
        on_host = self.has(known.ON_A_MASTER) and not get(self.config, "linkInContainer")
        return str(name) if on_host and (name := get(self.config, "master")) else None

    @property
    def capabilities(self) -> list[str]:
        declared = get(self.config, "capabilities")
        return [name for name, on in declared.items() if on is True] if isinstance(declared, dict) else []

    @property
    def is_bridge_gateway(self) -> bool:
        return bool(self.bridge and (get(self.config, "isGateway") or get(self.config, "isDefaultGateway")))

    @property
    def masquerades(self) -> bool:
        return get(self.config, "ipMasq") is True

    @property
    def port_mappings(self) -> list[Json]:
        return objects(self.config, "runtimeConfig", "portMappings")

    @cached_property
    def rules(self) -> known.Trait | None:
        """The trait by which it is about to write rules that ADD could write for it."""
        asked = {known.MASQUERADES: self.masquerades, known.FORWARDS: True, known.MAPS_PORTS: self.port_mappings}
        return next((trait for trait, on in asked.items() if on and known.has(self.type, trait)), None)


@value
class LentDevice:
    """A device of the host that a delegate has moved into the container."""

    name: str  # The one that it had on the host.
    physical: bool  # When the netns ends, the kernel returns it to the host. It deletes any other.


@value
class Chain:
    """The delegates that act on one interface, and how far their ADD is known to have come."""

    ifname: str
    network: str
    delegates: tuple[Delegate, ...] = ()
    named: bool = False  # The config gave it its network name, which other networks may share.
    inherited: bool = False  # A plugin before us in the conflist made its interface.
    added: int = 0
    result: Result | None = None
    device: LentDevice | None = None

    @property
    def ips(self) -> frozenset[str]:
        return self.result.ips if self.result else frozenset()

    @property
    def addresses(self) -> list[Cidr]:
        """Those of its interface itself."""
        return self.result.addresses_of(self.ifname) if self.result else []

    @property
    def first_addresses(self) -> list[Cidr]:
        """One of each family."""
        return sorted({one.version: one for one in reversed(self.addresses)}.values(), key=lambda one: one.version)

    @property
    def masquerades(self) -> bool:
        return any(delegate.masquerades for delegate in self.delegates)

    @property
    def port_mappings(self) -> list[Json]:
        return [mapping for delegate in self.delegates for mapping in delegate.port_mappings]

    @property
    def names_objects_after_network(self) -> bool:
        """Whether it makes something whose name comes from network and container alone."""
        return self.masquerades or bool(self.port_mappings) or self.has(known.SHAPES)

    @property
    def is_stock(self) -> bool:
        """Whether we know all that made it."""
        ipams = (known.is_stock(delegate.ipam_type) for delegate in self.delegates if delegate.ipam_type)
        return not self.inherited and all(delegate.is_stock for delegate in self.delegates) and all(ipams)

    @property
    def has_third_party(self) -> bool:
        """Whether one of its delegates isn't a stock plugin, and so may have run any that is."""
        return not all(delegate.is_stock for delegate in self.delegates)

    @property
    def veths(self) -> dict[str, str]:
        """The MACs of its host ends, by name. Only a name that a stock plugin drew: a result may list an uplink too."""
        listed = self.result.interfaces if self.result else ()
        return {item.name: item.mac for item in listed if not item.in_sandbox and known.is_stock_veth(item.name)}

    @property
    def shows_on_master(self) -> bool:
        """Whether a master on the host lists its interface's MAC while that is up."""
        return any(
            one.has(known.SHOWS_ON_MASTER)
            and get(one.config, "mode") != "passthru"
            and not get(one.config, "linkInContainer")
            for one in self.delegates
        )

    @property
    def leaves_no_sign(self) -> bool:
        """Whether its interface is known to be one that the host can't see."""
        return self.has(known.MAKES_INTERFACE) and not (self.has(known.MAKES_VETH) or self.shows_on_master)

    @property
    def moves_routes(self) -> bool:
        return self.has(known.MOVES_ROUTES)

    @property
    def host_is_gateway(self) -> bool:
        return self.has(known.HOST_IS_GATEWAY) or any(delegate.is_bridge_gateway for delegate in self.delegates)

    @property
    def obstacle_to_host_link(self) -> str | None:
        """Why a host link can't serve this chain's addresses."""
        if self.host_is_gateway:
            return f"the host is already the gateway of {self.ifname}, so traffic would pass beside the link"
        mover = next((delegate.type for delegate in self.delegates if delegate.has(known.MOVES_ROUTES)), None)
        return mover and f"{mover} on {self.ifname} would route its replies past the link"

    def has(self, trait: known.Trait) -> bool:
        return any(delegate.has(trait) for delegate in self.delegates)

    def may_have(self, trait: known.Trait) -> bool:
        """We don't know which plugins came before us in the conflist."""
        return self.inherited or self.has(trait)


def way(direct: bool, reason: str) -> str:
    """Who wrote a delegate's rules, in words."""
    return f"{'cni-order' if direct else 'the plugin'} wrote the rules: {reason}"


def would_share_rules(chain: Chain, other: Chain) -> bool:
    """Of one container."""
    return chain.network == other.network and chain.names_objects_after_network


def sharing(chain: Chain, ifname: str) -> CniError:
    return CniError(
        INVALID_CONFIG,
        f'{chain.delegates[0].path}: this container already uses the network name "{chain.network}" on {ifname}, '
        f"so {chain.ifname} would share its masquerade, port or bandwidth rules; use another name",
    )


def conflicts(chains: Sequence[Chain]) -> Iterator[CniError]:
    """What is wrong between the delegates of one config."""
    if len(chains) > 1:
        yield from default_route_conflicts(chains)
    for chain in chains:
        yield from (sharing(chain, one.ifname) for one in chains if one is not chain and would_share_rules(chain, one))


def is_plugin_name(text: str) -> bool:
    return text not in ("", ".", "..") and {"/", "\\", "\0"}.isdisjoint(text)


def read_type(reader: Reader) -> str | None:
    if "type" not in reader.fields:
        reader.invalid("type", "is missing", "name the plugin to run")
    return reader.string("type", is_plugin_name, "must be a plugin's file name, with no path")


def read_capabilities(reader: Reader) -> Json:
    declared = reader.object("capabilities") or {}
    for key, wanted in declared.items():
        if wanted is not None and not isinstance(wanted, bool):
            reader.invalid(f"capabilities.{key}", f"must be true or false, not {describe(wanted)}")
    return declared


def read_chains(top: Reader, network: str, version: str, ifname: str) -> tuple[Chain, ...]:
    """The chains in the order in which they run. There are none in chained mode."""
    items = top.items("delegates", MAX_DELEGATES)
    if items == []:
        top.invalid("delegates", "is empty", "list a plugin, or remove the key for chained mode")
    groups: dict[str, list[Reader]] = {ifname: []}
    for where, item in items or ():
        if isinstance(item, dict):
            reader = Reader(item, top.where(where), _KEYS, top.problems)
            groups.setdefault(reader.ifname("ifname") or ifname, []).append(reader)
        else:
            top.invalid(where, f"must be a plugin's config object, not {describe(item)}")
    runtime, args = top.object("runtimeConfig") or {}, top.object("args") or {}
    device = {key: top.fields[key] for key in DEVICE_KEYS if top.fields.get(key)}
    chains = []
    for own, readers in groups.items():
        if not readers:
            continue
        given = _given_name(readers)
        name = given or (network if own == ifname else f"{network}.{own}")
        if not is_name(name):
            readers[0].invalid("name", f"is needed, since the default {describe(name)} is not a network name")
        offered = args if own == ifname else _without_address_requests(args)
        given_device = device if own == ifname else {}
        delegates = (_delegate(reader, name, version, runtime, offered, given_device) for reader in readers)
        chains.append(
            Chain(own, name, tuple(filter(None, delegates)), named=bool(given) and (given != network or own != ifname))
        )
    return tuple(chains)


def _given_name(readers: list[Reader]) -> str | None:
    first = None
    for reader in readers:
        name = reader.string("name", is_name, NAME_RULE)
        if name and first and name != first:
            reader.invalid("name", f'"{name}" differs from "{first}", given for the same interface', "use one")
        first = first or name
    return first


def _delegate(reader: Reader, network: str, version: str, runtime: Json, args: Json, device: Json) -> Delegate | None:
    plugin = read_type(reader)
    pinned = reader.choice("cniVersion", versions.SUPPORTED)
    declared = read_capabilities(reader)
    if plugin == OUR_TYPE:
        reader.invalid("type", "cni-order can't be nested in itself", "move its delegates up")
    for key, kind in (("addresses", "ips"), ("ranges", "ips"), ("routes", "routes")):
        if too_many := document.excess(get(reader.fields, "ipam", key), kind):
            reader.invalid(f"ipam.{key}", too_many)
    lacking = {key: value for key, value in device.items() if not get(reader.fields, key)}
    config = {**without(reader.fields, ("ifname", "cniVersion", "prevResult", *lacking)), **lacking, "name": network}
    granted = {key: value for key, value in runtime.items() if get(declared, key) is True}
    if merged := {**without(reader.object("runtimeConfig") or {}, granted), **granted}:
        config["runtimeConfig"] = merged
    if merged := _merge_args(args, reader.object("args") or {}):
        config["args"] = merged
    return Delegate(reader.path, config, pinned or version, bool(pinned)) if plugin else None


def _merge_args(ours: Json, its_own: Json) -> Json:
    merged = {**ours, **its_own}
    for key in ours.keys() & its_own.keys():
        if isinstance(ours[key], dict) and isinstance(its_own[key], dict):
            merged[key] = {**ours[key], **its_own[key]}
    return merged


def _without_address_requests(args: Json) -> Json:
    return {
        key: without(value, _ADDRESS_REQUESTS) if key.lower() == "cni" and isinstance(value, dict) else value
        for key, value in args.items()
    }


def secondary_args(cni_args: str) -> str:
    """CNI_ARGS as a chain other than CNI_IFNAME's gets it."""
    pairs = cni_args.split(";")
    return ";".join(pair for pair in pairs if pair.partition("=")[0] not in ("IP", "GATEWAY", "MAC"))


def range_sets(delegate: Delegate) -> list[list[Json]]:
    """host-local's, in either of its two notations. It gives a container one address from each."""
    ipam = get(delegate.config, "ipam")
    sets = get(ipam, "ranges")
    listed = [objects(one) for one in (sets if isinstance(sets, list) else ())]
    own = {key: given for key in RANGE_KEYS if (given := get(ipam, key)) is not None}
    return [[own], *listed] if "subnet" in own else listed


def lease_ranges(delegate: Delegate) -> list[Json]:
    return [item for items in range_sets(delegate) for item in items]


def declared_pools(delegate: Delegate) -> list[tuple[Cidr, Cidr | None, Cidr | None]]:
    """What host-local or static will take addresses from: each subnet, and its first and last address if given."""
    found: list[tuple[Cidr, Cidr | None, Cidr | None]] = []
    for item in lease_ranges(delegate):
        with suppress(ValueError):
            first, last = (Cidr.host(end) if (end := get(item, key)) else None for key in ("rangeStart", "rangeEnd"))
            found.append((Cidr.parse(get(item, "subnet")), first, last))
    for item in objects(delegate.config, "ipam", "addresses"):
        with suppress(ValueError):
            address = Cidr.parse(get(item, "address"))
            found.append((address, address.alone, address.alone))
    return found


def _default_routes(chain: Chain) -> set[tuple[int, int, int]]:
    """Each as its family, table and priority."""
    routes: list[Route] = list(chain.result.routes) if chain.result else []
    found = set()
    for delegate in () if chain.result else chain.delegates:
        with suppress(CniError):  # Its IPAM plugin will say what is wrong with them.
            declared = {"routes": get(delegate.config, "ipam", "routes")}
            routes += read_result(declared, delegate.version, "", "", "").routes
        if get(delegate.config, "isDefaultGateway") is True:
            found |= {(subnet.version, MAIN_TABLE, 0) for subnet, _, _ in declared_pools(delegate)}
    return found | {(r.destination.version, r.table, r.priority) for r in routes if r.destination.prefix == 0}


def default_route_conflicts(chains: Iterable[Chain]) -> Iterator[ConfigError]:
    """What a plugin before us set doesn't count, since another may have moved it."""
    setters: dict[tuple[int, int, int], Chain] = {}
    for chain in chains:
        for route in sorted(_default_routes(chain)) if not chain.may_have(known.MOVES_ROUTES) else ():
            first = setters.setdefault(route, chain)
            if first is not chain:
                yield ConfigError(
                    chain.delegates[0].path,
                    f"{first.ifname} and {chain.ifname} both set an IPv{route[0]} default route",
                    f'remove one, or add {{"type": "{known.SOURCE_ROUTER}", "ifname": "{chain.ifname}"}} '
                    "at the end of delegates",
                )
