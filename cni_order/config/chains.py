"""Delegates, grouped into one chain per interface, and what their configs say they will do.

A delegate is one plugin that cni-order calls. Those with the same `ifname` form a chain, which runs as a conflist of
its own would: each gets the result of the one before. The chain of CNI_IFNAME runs first. A record holds the same
chains, with what their ADD came to.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from ..known import plugins as known
from ..known.runtimes import DEVICE_KEYS
from ..spec import document, versions
from ..spec.addresses import Cidr
from ..spec.document import Json, describe, get, objects, without
from ..spec.parameters import NAME_RULE, is_name, split_args
from ..spec.results import Result
from ..spec.value import replace, value
from .reader import Reader

MAX_DELEGATES = 64
OUR_TYPE = "cni-order"
_KEYS = ("type", "ifname", "name", "cniVersion", "capabilities", "runtimeConfig", "args")
RANGE_KEYS = ("subnet", "rangeStart", "rangeEnd", "gateway")
MOST_RANGES = 32  # In one range set, before host-local gets slow.
_WAYS_TO_SET_A_MAC = (("mac",), ("runtimeConfig", "mac"), ("args", "cni", "mac"))
_ADDRESS_REQUESTS = ("ip", "ips", "gateway", "mac")
# The `reason` of a delegate whose plugin was run so that its rules could be compared with ours, if they were the same.
RULES_MATCHED = "it is the first ADD with this plugin and config, and its rules matched cni-order's"


@value
class Delegate:
    """One plugin call. `config` is its stdin, less `cniVersion` and `prevResult`."""

    path: str  # Where it stands in the config, as `delegates[0]`.
    config: Json
    version: str
    pinned: bool = False  # Its config names its `cniVersion`.
    direct: bool = False  # cni-order wrote its rules, and didn't run its ADD.
    reason: str = ""  # Why its rules were direct, or why not. Empty if it has none that could be.
    backend: str = ""  # The firewall back end that the plugin used, if it wrote its masquerade or port rules itself.

    @property
    def type(self) -> str:
        return str(self.config["type"])

    @cached_property
    def ipam_type(self) -> str | None:
        """The name of its IPAM plugin, if it has a valid one."""
        name = get(self.config, "ipam", "type")
        return name if isinstance(name, str) and is_plugin_name(name) else None

    def has(self, trait: known.Trait) -> bool:
        """Whether it, or its IPAM plugin, has one of the traits in `known.plugins`."""
        return known.has(self.type, trait) or known.has(self.ipam_type, trait)

    @property
    def is_stock(self) -> bool:
        """Whether its type is that of a plugin from containernetworking/plugins."""
        return known.is_stock(self.type)

    @property
    def has_many_ranges(self) -> bool:
        """Whether it is a stock plugin whose host-local has a range set that is long enough to slow that down."""
        if not self.is_stock or not self.has(known.LEASES_IN_FILES):
            return False
        return any(len(ranges) > MOST_RANGES for ranges in range_sets(self))

    @property
    def bridge(self) -> str | None:
        """The name of the bridge that it plugs into, or None if it isn't the bridge plugin."""
        if not self.has(known.ON_A_BRIDGE):
            return None
        return str(get(self.config, "bridge") or known.DEFAULT_BRIDGE)

    @property
    def master(self) -> str | None:
        """The host's interface that it builds on, if its config names one."""
        if not self.has(known.ON_A_MASTER) or get(self.config, "linkInContainer"):
            return None
        name = get(self.config, "master")
        return str(name) if name else None

    @property
    def capabilities(self) -> list[str]:
        """The names of the capabilities that its config turns on."""
        declared = get(self.config, "capabilities")
        return [name for name, on in declared.items() if on is True] if isinstance(declared, dict) else []

    @property
    def is_on_masters_lan(self) -> bool:
        """Whether its interface has the same neighbours as a master that is the host's."""
        if not self.has(known.ON_MASTERS_LAN) or get(self.config, "linkInContainer"):
            return False
        return get(self.config, "mode") not in known.ROUTED_MODES

    @property
    def is_bridge_gateway(self) -> bool:
        """Whether it is the bridge plugin, and gives the bridge the gateway's address."""
        return bool(self.bridge and (get(self.config, "isGateway") or get(self.config, "isDefaultGateway")))

    @property
    def masquerades(self) -> bool:
        """Whether its config sets `ipMasq`."""
        return get(self.config, "ipMasq") is True

    @property
    def port_mappings(self) -> list[Json]:
        """The entries of `portMappings` that it was given."""
        return objects(self.config, "runtimeConfig", "portMappings")

    @cached_property
    def rules(self) -> known.Trait | None:
        """Which sort of firewall rules its ADD writes, of the three that can be direct rules. None if
        it writes none.
        """
        if known.has(self.type, known.MASQUERADES) and self.masquerades:
            return known.MASQUERADES
        if known.has(self.type, known.FORWARDS):
            return known.FORWARDS
        if known.has(self.type, known.MAPS_PORTS) and self.port_mappings:
            return known.MAPS_PORTS
        return None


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
    added: int = 0  # How many of its delegates are known to have done their ADD.
    result: Result | None = None
    device: LentDevice | None = None

    @property
    def ips(self) -> frozenset[str]:
        """Every address in its result, without the prefix length."""
        return self.result.ips if self.result else frozenset()

    @property
    def addresses(self) -> list[Cidr]:
        """The addresses that its result puts on its own interface."""
        return self.result.addresses_of(self.ifname) if self.result else []

    @property
    def first_addresses(self) -> list[Cidr]:
        """Its interface's first address of each family, IPv4 first."""
        by_version: dict[int, Cidr] = {}
        for address in self.addresses:
            by_version.setdefault(address.version, address)
        return [by_version[version] for version in sorted(by_version)]

    @property
    def masquerades(self) -> bool:
        """Whether one of its delegates sets `ipMasq`."""
        return any(delegate.masquerades for delegate in self.delegates)

    @property
    def port_mappings(self) -> list[Json]:
        """The entries of `portMappings` that its delegates were given."""
        return [mapping for delegate in self.delegates for mapping in delegate.port_mappings]

    @property
    def names_objects_after_network(self) -> bool:
        """Whether it makes something whose name comes from network and container alone."""
        return self.masquerades or bool(self.port_mappings) or self.has(known.SHAPES)

    @property
    def is_stock(self) -> bool:
        """Whether stock plugins alone made it, IPAM plugins included, so that we know all that it has on the host."""
        ipams = (known.is_stock(delegate.ipam_type) for delegate in self.delegates if delegate.ipam_type)
        return not self.inherited and all(delegate.is_stock for delegate in self.delegates) and all(ipams)

    @property
    def has_third_party(self) -> bool:
        """Whether one of its delegates isn't a stock plugin, and so may have run any that is."""
        return not all(delegate.is_stock for delegate in self.delegates)

    @property
    def veths(self) -> dict[str, str]:
        """The MACs of its veths' host ends, by name.

        Only names that a stock plugin drew count, since a result may list an uplink too.
        """
        listed = self.result.interfaces if self.result else ()
        return {item.name: item.mac for item in listed if not item.in_sandbox and known.is_stock_veth(item.name)}

    @property
    def shows_on_master(self) -> bool:
        """Whether a master on the host lists its interface's MAC while that is up."""
        return any(
            delegate.has(known.SHOWS_ON_MASTER)
            and get(delegate.config, "mode") != "passthru"
            and not get(delegate.config, "linkInContainer")
            for delegate in self.delegates
        )

    @property
    def is_invisible_to_host(self) -> bool:
        """Whether its interface is known to be one that the host can't see."""
        return self.has(known.MAKES_INTERFACE) and not (self.has(known.MAKES_VETH) or self.shows_on_master)

    @property
    def moves_routes(self) -> bool:
        """Whether a delegate, such as sbr or vrf, moves its routes out of the main table."""
        return self.has(known.MOVES_ROUTES)

    @property
    def host_is_gateway(self) -> bool:
        """Whether the host is its interface's gateway, as with ptp or a bridge with `isGateway`."""
        return self.has(known.HOST_IS_GATEWAY) or any(delegate.is_bridge_gateway for delegate in self.delegates)

    @property
    def obstacle_to_host_link(self) -> str | None:
        """Why a host link can't serve this chain's addresses, or None if it can."""
        if self.host_is_gateway:
            return f"the host is already the gateway of {self.ifname}, so traffic would pass beside the link"
        for delegate in self.delegates:
            if delegate.has(known.MOVES_ROUTES):
                return f"{delegate.type} on {self.ifname} would route its replies past the link"
        return None

    def asks_for_a_mac(self, cni_args: str) -> bool:
        """Whether these CNI_ARGS or a delegate's config name a MAC for its interface, which is else drawn at random."""
        in_configs = (get(delegate.config, *path) for delegate in self.delegates for path in _WAYS_TO_SET_A_MAC)
        return "MAC" in split_args(cni_args) or any(in_configs)

    def has(self, trait: known.Trait) -> bool:
        """Whether one of its delegates has the trait."""
        return any(delegate.has(trait) for delegate in self.delegates)

    def may_have(self, trait: known.Trait) -> bool:
        """Whether a delegate has the trait, or an unknown plugin before us in the conflist might have it."""
        return self.inherited or self.has(trait)


def who_wrote_rules(direct: bool, reason: str) -> str:
    """Who wrote a delegate's rules, in words."""
    return f"{'cni-order' if direct else 'the plugin'} wrote the rules: {reason}"


def is_plugin_name(text: str) -> bool:
    """Whether the text is a bare file name, which can't lead out of the folders in CNI_PATH."""
    return text not in ("", ".", "..") and {"/", "\\", "\0"}.isdisjoint(text)


def read_type(reader: Reader) -> str | None:
    """Read a plugin's `type`. If it is missing or invalid, report that and return None."""
    if "type" not in reader.fields:
        reader.invalid("type", "is missing", "name the plugin to run")
    return reader.string("type", is_plugin_name, "must be a plugin's file name, with no path")


def read_capabilities(reader: Reader) -> Json:
    """Read a plugin's `capabilities`, and report each that isn't a boolean."""
    declared = reader.object("capabilities") or {}
    for key, wanted in declared.items():
        if wanted is not None and not isinstance(wanted, bool):
            reader.invalid(f"capabilities.{key}", f"must be true or false, not {describe(wanted)}")
    return declared


def read_chains(top: Reader, network: str, version: str, ifname: str) -> tuple[Chain, ...]:
    """Read `delegates` into chains, in the order in which they run. There are none in chained mode.

    Only the chain of CNI_IFNAME, which is `ifname`, gets the addresses and the device that the runtime asks for.
    """
    readers_by_ifname = _group_delegates(top, ifname)
    runtime = top.object("runtimeConfig") or {}
    args = top.object("args") or {}
    device = {key: top.fields[key] for key in DEVICE_KEYS if top.fields.get(key)}
    chains = []
    for chain_ifname, readers in readers_by_ifname.items():
        if chain_ifname == ifname:
            default_name, chain_args, chain_device = network, args, device
        else:
            default_name, chain_args, chain_device = f"{network}.{chain_ifname}", _without_address_requests(args), {}
        given_name = _read_network_name(readers)
        name = given_name or default_name
        if not is_name(name):
            readers[0].invalid("name", f"is needed, since the default {describe(name)} is not a network name")
        delegates = [_read_delegate(reader, name, version, runtime, chain_args, chain_device) for reader in readers]
        named = bool(given_name) and (given_name != network or chain_ifname != ifname)
        chains.append(Chain(chain_ifname, name, tuple(filter(None, delegates)), named=named))
    return tuple(chains)


def _group_delegates(top: Reader, ifname: str) -> dict[str, list[Reader]]:
    """A reader for each entry of `delegates`, by the interface that it acts on. CNI_IFNAME's come first."""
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
    return {name: readers for name, readers in groups.items() if readers}


def _read_network_name(readers: list[Reader]) -> str | None:
    """The `name` that one chain's delegates give, if any does. Reports one that differs from the first."""
    first = None
    for reader in readers:
        name = reader.string("name", is_name, NAME_RULE)
        if name and first and name != first:
            reader.invalid("name", f'"{name}" differs from "{first}", given for the same interface', "use one")
        first = first or name
    return first


def _read_delegate(
    reader: Reader, network: str, version: str, runtime: Json, args: Json, device: Json
) -> Delegate | None:
    """Read one entry of `delegates`, and build the config that its plugin will get. None if it has no valid type.

    `runtime`, `args` and `device` are what the runtime gave cni-order. The delegate gets the capabilities that it
    declares.
    """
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
    if not plugin:
        return None
    return Delegate(reader.path, config, pinned or version, bool(pinned))


def _merge_args(wrapper_args: Json, delegate_args: Json) -> Json:
    """The wrapper's `args` with the delegate's on top. Objects that both have are merged, one level deep."""
    merged = {**wrapper_args, **delegate_args}
    for key in wrapper_args.keys() & delegate_args.keys():
        if isinstance(wrapper_args[key], dict) and isinstance(delegate_args[key], dict):
            merged[key] = {**wrapper_args[key], **delegate_args[key]}
    return merged


def _without_address_requests(args: Json) -> Json:
    """A copy of `args` whose `cni` object asks for no address, gateway or MAC."""
    return {
        key: without(value, _ADDRESS_REQUESTS) if key.lower() == "cni" and isinstance(value, dict) else value
        for key, value in args.items()
    }


def secondary_args(cni_args: str) -> str:
    """CNI_ARGS without IP, GATEWAY and MAC, as a chain other than CNI_IFNAME's gets it."""
    pairs = cni_args.split(";")
    return ";".join(pair for pair in pairs if pair.partition("=")[0] not in ("IP", "GATEWAY", "MAC"))


def range_sets(delegate: Delegate) -> list[list[Json]]:
    """The delegate's host-local range sets, from both notations. A container gets one address from each set."""
    ipam = get(delegate.config, "ipam")
    sets = get(ipam, "ranges")
    listed = [objects(range_set) for range_set in sets] if isinstance(sets, list) else []
    top_level_range = {key: get(ipam, key) for key in RANGE_KEYS if get(ipam, key) is not None}
    return [[top_level_range], *listed] if "subnet" in top_level_range else listed


def with_range_sets(delegate: Delegate, sets: list[list[Json]]) -> Delegate:
    """The delegate with these host-local range sets in place of those that it has, in either notation."""
    ipam = {**without(get(delegate.config, "ipam"), (*RANGE_KEYS, "ranges")), "ranges": sets}
    return replace(delegate, config={**without(delegate.config, ["ipam"]), "ipam": ipam})


def lease_ranges(delegate: Delegate) -> list[Json]:
    """The delegate's host-local ranges, from all of its range sets."""
    return [item for items in range_sets(delegate) for item in items]


def declared_pools(delegate: Delegate) -> list[tuple[Cidr, Cidr | None, Cidr | None]]:
    """What host-local or static will take addresses from: each subnet, and its first and last address if given."""
    pools: list[tuple[Cidr, Cidr | None, Cidr | None]] = []
    for item in lease_ranges(delegate):
        with suppress(ValueError):
            start, end = get(item, "rangeStart"), get(item, "rangeEnd")
            first = Cidr.host(start) if start else None
            last = Cidr.host(end) if end else None
            pools.append((Cidr.parse(get(item, "subnet")), first, last))
    for item in objects(delegate.config, "ipam", "addresses"):
        with suppress(ValueError):
            address = Cidr.parse(get(item, "address"))
            pools.append((address, address.alone, address.alone))
    return pools
