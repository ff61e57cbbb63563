"""Networks that would hand out the same addresses, within a conflist or between several. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, product

from .. import cidr
from ..config.chains import Chain, Delegate
from ..config.routing import declared_pools
from ..spec.document import get
from ..spec.value import value
from .conflist import Conflist
from .lint import ERROR, WARNING, at


@value
class _Lessor:
    """A delegate that leases addresses, and where it stands."""

    conflist: Conflist
    chain: Chain
    delegate: Delegate

    @property
    def wire(self) -> tuple[object, object]:
        config = self.delegate.config
        return self.delegate.type == "bridge" and (get(config, "bridge") or "cni0"), get(config, "master")

    @property
    def lease_store(self) -> tuple[str, object]:
        return self.chain.network, get(self.delegate.config, "ipam", "dataDir")

    @property
    def routed_by_host(self) -> bool:
        return self.delegate.type in ("bridge", "ptp") or any(s.host_link for s in self.conflist.ours.values())


def overlaps(conflists: Sequence[Conflist]) -> Iterator[tuple[Conflist, tuple[str, str]]]:
    """Each finding comes with the later of the two files."""
    for first, second in combinations(conflists, 2):
        if first.network == second.network:
            yield second, (ERROR, f'name: "{second.network}" is also the name in {first.file}; rename one')
    lessors = [_Lessor(one, c, d) for one in conflists for c in one.chains for d in c.delegates if d.ipam_type]
    for one, other in combinations(lessors, 2):
        if finding := _overlap(one, other):
            yield other.conflist, finding


def _overlap(one: _Lessor, other: _Lessor) -> tuple[str, str] | None:
    pools = product(declared_pools(one.delegate), declared_pools(other.delegate))
    pairs = [(a, b) for a, b in pools if cidr.overlap(a[0], b[0])]
    same_file = one.conflist is other.conflist
    if not pairs or (same_file and one.chain.ifname == other.chain.ifname):
        return None
    earlier, later = (pool[0] for pool in pairs[0])
    what = f"{at(other.delegate, 'ipam')}: {later} overlaps {earlier} of {at(one.delegate, 'ipam')}"
    if same_file:
        return ERROR, f"{what}; give each interface a subnet of its own"
    what += f" in {one.conflist.file}"
    if not any(cidr.pools_overlap(a, b) for a, b in pairs):
        return None
    if one.wire == other.wire:
        if one.lease_store == other.lease_store:
            return None
        names = f'as "{other.chain.network}" and "{one.chain.network}" both will lease the same addresses'
        return ERROR, f'{what}: {names}; give both delegates one "name", or use separate subnets'
    if one.routed_by_host and other.routed_by_host:
        return ERROR, f"{what}, and the host routes both; use separate subnets"
    return WARNING, f"{what}; that works only if they are separate networks"
