"""Networks that would hand out the same addresses or fight over a bridge, in one conflist or in several. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, product

from .. import cidr
from ..config.chains import Delegate
from ..config.routing import declared_gateways, declared_pools
from ..findings import ERROR, WARNING, Finding
from ..known import plugins as known
from ..spec.document import get
from ..spec.value import value
from .lint import Findings
from .loading import Conflist, at


@value
class _Member:
    """A plugin or a delegate, and where it stands."""

    conflist: Conflist
    ifname: str
    delegate: Delegate

    @property
    def wire(self) -> tuple[object, ...]:
        return self.delegate.bridge, *(get(self.delegate.config, key) or None for key in ("master", "vlan", "vlanId"))

    @property
    def network(self) -> str:
        return str(self.delegate.config["name"])

    @property
    def lease_store(self) -> tuple[str, object]:
        return self.network, get(self.delegate.config, "ipam", "dataDir")

    @property
    def routed_by_host(self) -> bool:
        linked = any(settings.host_link for settings in self.conflist.ours.values())
        return linked or self.delegate.is_bridge_gateway or self.delegate.has(known.HOST_IS_GATEWAY)

    def seen_from(self, other: _Member, key: str) -> str:
        return at(self.delegate, key) + ("" if other.conflist is self.conflist else f" in {self.conflist.file}")


def overlaps(conflists: Sequence[Conflist]) -> Iterator[tuple[Conflist, Finding]]:
    """Each finding comes with the later of the two files."""
    for first, second in combinations(conflists, 2):
        if first.network == second.network and get(first.document, "name") and get(second.document, "name"):
            text = f'name: "{second.network}" is also the name in {first.file}'
            yield second, Finding("name-taken", ERROR, text, "rename one")
    members = [
        _Member(conflist, chain.ifname, delegate)
        for conflist in conflists
        for chain in conflist.chains
        for delegate in chain.delegates
        if delegate.ipam_type or delegate.bridge
    ]
    for one, other in combinations(members, 2):
        if one.conflist is not other.conflist or one.ifname != other.ifname:
            yield from ((other.conflist, finding) for finding in (*_addresses(one, other), *_bridge(one, other)))


def _addresses(one: _Member, other: _Member) -> Findings:
    pools = product(declared_pools(one.delegate), declared_pools(other.delegate))
    pairs = [(a, b) for a, b in pools if cidr.overlap(a[0], b[0])]
    if not pairs:
        return
    earlier, later = (pool[0] for pool in pairs[0])
    what = f"{at(other.delegate, 'ipam')}: {later} overlaps {earlier} of {one.seen_from(other, 'ipam')}"
    if one.conflist is other.conflist:
        yield Finding("subnets-overlap", ERROR, what, "give each interface a subnet of its own")
    elif not any(cidr.pools_overlap(a, b) for a, b in pairs):
        return
    elif one.wire == other.wire:
        if one.lease_store != other.lease_store:
            text = f'{what}: as "{other.network}" and "{one.network}" both will lease the same addresses'
            yield Finding("subnets-overlap", ERROR, text, 'give both delegates one "name", or use separate subnets')
    elif one.routed_by_host and other.routed_by_host:
        yield Finding("subnets-overlap", ERROR, f"{what}, and the host routes both", "use separate subnets")
    else:
        yield Finding("subnets-overlap", WARNING, what, "that works only if they are separate networks")


def _bridge(one: _Member, other: _Member) -> Findings:
    bridge = one.delegate.bridge
    if not bridge or bridge != other.delegate.bridge:
        return
    remedy = 'give each network a "bridge" of its own'
    if one.wire == other.wire and one.delegate.is_bridge_gateway and other.delegate.is_bridge_gateway:
        # The plugin keeps one IPv4 address on a bridge, and one of each IPv6 subnet. It fails, or takes the other's.
        for a, b in product(declared_gateways(one.delegate), declared_gateways(other.delegate)):
            if a != b and a.version == b.version and (a.version == 4 or cidr.overlap(a, b)):
                text = f"{at(other.delegate, 'bridge')}: {bridge} can't have both {b} and the {a} of "
                yield Finding("bridge-conflict", ERROR, text + one.seen_from(other, "ipam"), remedy)
                break
    mtus = [get(member.delegate.config, "mtu") or 1500 for member in (one, other)]
    promiscuous = [bool(get(member.delegate.config, "promiscMode")) for member in (one, other)]
    for key, values in (("mtu", mtus), ("promiscMode", promiscuous)):
        if values[0] != values[1]:
            text = f"{at(other.delegate, key)}: differs from {one.seen_from(other, key)}, and both use {bridge}"
            yield Finding("bridge-conflict", WARNING, text, f"make them equal, or {remedy}")
