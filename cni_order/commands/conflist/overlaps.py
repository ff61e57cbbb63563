"""What clashes between the networks of one node, or the interfaces of one network. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, product

from netaddr import IPNetwork

from ...config.chains import Delegate
from ...findings import ERROR, WARNING, Finding
from ...known import plugins as known
from ...spec.addresses import Cidr
from ...spec.document import get
from ...spec.value import value
from . import pools
from .loading import Conflist, at


@value
class _Member:
    """A plugin or a delegate, and where it stands."""

    conflist: Conflist
    ifname: str
    delegate: Delegate

    @property
    def wire(self) -> tuple[object, ...]:
        """The bridge, master and VLAN of its interface. Two members with the same are on one LAN."""
        return self.delegate.bridge, *(get(self.delegate.config, key) or None for key in ("master", "vlan", "vlanId"))

    @property
    def network(self) -> str:
        return str(self.delegate.config["name"])

    @property
    def lease_store(self) -> tuple[str, object]:
        """The network name and `dataDir`, which together say where host-local keeps its leases."""
        return self.network, get(self.delegate.config, "ipam", "dataDir")

    @property
    def routed_by_host(self) -> bool:
        """Whether the host has routes to its containers, as their gateway or by a host link."""
        linked = any(settings.host_link for settings in self.conflist.ours.values())
        return linked or self.delegate.is_bridge_gateway or self.delegate.has(known.HOST_IS_GATEWAY)

    @property
    def is_wrapped(self) -> bool:
        """Whether it is a delegate of cni-order. Only then does a `name` of its own count."""
        return self.delegate not in self.conflist.plugins

    def subnet_path(self, subnet: IPNetwork) -> str:
        """The path of the key that gives one of its subnets."""
        return pools.subnet_path(self.delegate, Cidr.parse(str(subnet)))

    def seen_from(self, viewer: _Member, path: str) -> str:
        """The path of one of its keys, with its file's name if `viewer` stands in another file."""
        return path if viewer.conflist is self.conflist else f"{path} in {self.conflist.file}"


def overlaps(conflists: Sequence[Conflist]) -> Iterator[tuple[Conflist, Finding]]:
    """Findings for names, subnets, bridges and masters that clash between conflists, or between the interfaces of one.

    Each comes with the later of the two conflists.
    """
    for first, second in combinations(conflists, 2):
        if _names_clash(first, second):
            text = f'name: "{second.network}" is also the name in {first.file}'
            remedy = "rename the one that no container uses: leases go by the name"
            yield second, Finding("name-taken", ERROR, text, remedy)
    members = [
        _Member(conflist, chain.ifname, delegate)
        for conflist in conflists
        for chain in conflist.chains
        for delegate in chain.delegates
        if delegate.ipam_type or delegate.bridge or delegate.has(known.ON_A_MASTER)
    ]
    for earlier, later in combinations(members, 2):
        if earlier.conflist is not later.conflist or earlier.ifname != later.ifname:
            for check in (_check_subnets, _check_shared_bridge, _check_shared_master):
                yield from ((later.conflist, finding) for finding in check(earlier, later))


def _names_clash(first: Conflist, second: Conflist) -> bool:
    """Whether two conflists have one name, which definitions may have if they are in different namespaces."""
    if first.network != second.network:
        return False
    if first.definition and second.definition:
        namespace = first.definition.namespace
        # Without one, kubectl chooses the namespace, and the same for all that a file holds.
        return namespace == second.definition.namespace and (bool(namespace) or first.file == second.file)
    return all(conflist.definition or get(conflist.document, "name") for conflist in (first, second))


def _check_subnets(earlier: _Member, later: _Member) -> Iterator[Finding]:
    """A finding if the two members' subnets overlap in a way that can do harm."""
    overlapping = []
    share_addresses = False
    later_pools = pools.declared(later.delegate)
    for subnet, addresses in pools.declared(earlier.delegate):
        for later_subnet, later_addresses in later_pools:
            if pools.overlap(subnet, later_subnet):
                overlapping.append((subnet, later_subnet))
                share_addresses = share_addresses or bool(addresses & later_addresses)
    if not overlapping:
        return
    subnet, later_subnet = overlapping[0]
    earlier_path = earlier.seen_from(later, earlier.subnet_path(subnet))
    what = f"{later.subnet_path(later_subnet)}: {later_subnet} overlaps {subnet} of {earlier_path}"
    if earlier.conflist is later.conflist:
        yield Finding("subnets-overlap", ERROR, what, "give each interface a subnet of its own")
    elif not share_addresses:
        return
    elif earlier.wire == later.wire:
        if earlier.lease_store != later.lease_store:
            text = f'{what}: as "{later.network}" and "{earlier.network}" both will lease the same addresses'
            remedy = "use separate subnets, or separate ranges of that one"
            if earlier.is_wrapped and later.is_wrapped:
                remedy = 'use separate subnets, or give both delegates one "name": that of the network that is in use'
            yield Finding("subnets-overlap", ERROR, text, remedy)
    elif earlier.routed_by_host and later.routed_by_host:
        yield Finding("subnets-overlap", ERROR, f"{what}, and the host routes both", "use separate subnets")
    else:
        yield Finding("subnets-overlap", WARNING, what, "that works only if they are separate networks")


def _check_shared_bridge(earlier: _Member, later: _Member) -> Iterator[Finding]:
    """Findings if the two members use one bridge, and want different gateways, MTUs or promiscuity on it."""
    bridge = earlier.delegate.bridge
    if not bridge or bridge != later.delegate.bridge:
        return
    remedy = 'give each network a "bridge" of its own'
    if earlier.wire == later.wire and earlier.delegate.is_bridge_gateway and later.delegate.is_bridge_gateway:
        for gateway, later_gateway in product(pools.gateways(earlier.delegate), pools.gateways(later.delegate)):
            if _gateways_clash(gateway, later_gateway):
                text = f"{at(later.delegate, 'bridge')}: {bridge} can't have both {later_gateway} and the {gateway} of "
                text += earlier.seen_from(later, earlier.subnet_path(gateway))
                yield Finding("bridge-conflict", ERROR, text, remedy)
                break
    mtus = [get(member.delegate.config, "mtu") or 1500 for member in (earlier, later)]
    promiscuous = [bool(get(member.delegate.config, "promiscMode")) for member in (earlier, later)]
    for key, values in (("mtu", mtus), ("promiscMode", promiscuous)):
        if values[0] != values[1]:
            earlier_path = earlier.seen_from(later, at(earlier.delegate, key))
            text = f"{at(later.delegate, key)}: differs from {earlier_path}, and both use {bridge}"
            yield Finding("bridge-conflict", WARNING, text, f"make them equal, or {remedy}")


def _check_shared_master(earlier: _Member, later: _Member) -> Iterator[Finding]:
    """A warning if the two members use one master in ways that the kernel can't combine."""
    first, second = earlier.delegate, later.delegate
    if not all(plugin.type in known.MODES and not get(plugin.config, "linkInContainer") for plugin in (first, second)):
        return
    if first.master != second.master:
        return
    master = second.master or "the default route's interface"
    modes = {str(get(plugin.config, "mode") or known.MODES[plugin.type][0]) for plugin in (first, second)}
    rival = earlier.seen_from(later, first.path or first.type)
    if first.type != second.type:
        text = f"{at(second, 'master')}: {master} can't have {second.type}s beside the {first.type}s of {rival}"
        remedy = "use one of the two plugins for both, or give each a master of its own"
    elif "passthru" in modes:
        text = f"{at(second, 'master')}: {rival} uses {master} too, and the mode passthru needs a master to itself"
        remedy = "give each a master of its own"
    elif second.has(known.HAS_MASTERS_MAC) and len(modes) > 1:
        text = f"{at(second, 'mode')}: differs from that of {rival}, and each ADD sets it for all ipvlans on {master}"
        remedy = "make them equal, or give each a master of its own"
    else:
        return
    yield Finding("master-conflict", WARNING, text, remedy)


def _gateways_clash(first: IPNetwork, second: IPNetwork) -> bool:
    """Whether one bridge can't have both gateway addresses.

    The plugin keeps one IPv4 address on a bridge, and one of each IPv6 subnet. It refuses or replaces another.
    """
    if str(first) == str(second) or first.version != second.version:
        return False
    return first.version == 4 or pools.overlap(first, second)
