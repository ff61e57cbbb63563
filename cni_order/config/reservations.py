"""The addresses and MACs that `workloads` reserves, and the delegates' configs that give them to nobody else. Pure."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, describe, get, objects, without
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.value import replace, value
from .chains import RANGE_KEYS, Chain, Delegate, declared_pools, range_sets
from .reader import Reader


@value
class Reservation:
    """Each address has its subnet's prefix length, and stands under its place in the IPAM's config."""

    addresses: Mapping[object, Cidr] = {}
    mac: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (*(one.ip for one in self.addresses.values()), self.mac)))


NOTHING = Reservation()


def normal_mac(text: object) -> str:
    """Empty if it is in none of the spellings that Go reads."""
    digits = str(text).lower().replace(":", "").replace("-", "").replace(".", "")
    return bytes.fromhex(digits).hex(":") if len(digits) == 12 and not digits.strip("0123456789abcdef") else ""


def primary_chain(chains: Sequence[Chain], ifname: str | None, subnets: Sequence[Cidr]) -> Chain | None:
    """The one that will have the primary address, by `primary.ifname` and `.subnets`, as far as configs can tell."""
    if ifname:
        return next((chain for chain in chains if chain.ifname == ifname), None)
    leasing = [chain for chain in chains if _leaser(chain)]
    for wanted in subnets:
        for chain in leasing:
            pools = (pool[0] for delegate in chain.delegates for pool in declared_pools(delegate))
            if any(pool.is_within([wanted]) or wanted.is_within([pool]) for pool in pools):
                return chain
    first = chains[0] if chains else None
    return first if first in leasing or not leasing else min(leasing, key=lambda chain: chain.ifname)


def _leaser(chain: Chain) -> Delegate | None:
    return next((delegate for delegate in chain.delegates if delegate.ipam_type), None)


def _takes_mac(delegate: Delegate) -> bool:
    return delegate.has(known.SETS_MAC) or "mac" in delegate.capabilities


@value
class _Subnet:
    cidr: Cidr
    gateway: Cidr | None
    place: int  # Its range set, or its entry in `addresses`. Each gives a container one address.


class Reservations:
    """All of one network's. They are for the primary interface, which is that of `chain`."""

    def __init__(self, chain: Chain | None) -> None:
        self.chain = chain
        self.paths: dict[str, str] = {}  # The entry that reserves each address and MAC.
        self._addresses: list[Cidr] = []
        self._leaser = chain and _leaser(chain)

    # Reading.

    def read(self, entry: Reader) -> Reservation:
        if "ips" not in entry.fields and "mac" not in entry.fields:
            return NOTHING
        placed: dict[object, Cidr] = {}
        for where, item in entry.items("ips") or ():
            try:
                place, address = self._placed(item, placed)
                if place in placed:
                    raise ValueError(f"{address.ip} and {placed[place].ip} are alternatives, so only one can be had")
                self._reserve(address.ip, entry)
                placed[place] = address
            except ValueError as error:
                entry.invalid(where, str(error))
        self._addresses += placed.values()
        return Reservation(placed, self._read_mac(entry))

    def _reserve(self, name: str, entry: Reader) -> None:
        if name in self.paths:
            raise ValueError(f"{name} is reserved twice, here and in {self.paths[name]}")
        self.paths[name] = entry.path

    def _read_mac(self, entry: Reader) -> str:
        rule = 'must be a MAC, like "02:00:5e:10:00:53"'
        if not (mac := normal_mac(entry.string("mac", lambda text: bool(normal_mac(text)), rule))):
            return ""
        try:
            if int(mac[:2], 16) & 1 or not mac.strip("0:"):
                raise ValueError(f"{mac} is multicast or zero; start it with 02")
            if not self.chain or not any(map(_takes_mac, self.chain.delegates)):
                raise ValueError("no delegate of the primary interface can set a MAC; add tuning")
            self._reserve(mac, entry)
        except ValueError as error:
            entry.invalid("mac", str(error))
        return mac

    def _placed(self, item: object, taken: Collection[object]) -> tuple[object, Cidr]:
        """Raises ValueError, with the reason."""
        leaser, stated = self._leaser, "/" in str(item)
        try:
            address = Cidr.parse(item) if stated else Cidr.host(item)
        except ValueError:
            raise ValueError(f'{describe(item)} must be an address, such as "192.0.2.53"') from None
        if not leaser or not (leaser.has(known.LEASES_IN_FILES) or leaser.has(known.FIXED_ADDRESSES)):
            advice = "; reserve the mac alone" if leaser and leaser.has(known.NEEDS_DAEMON) else ""
            raise ValueError(f"the primary interface's IPAM plugin is neither host-local nor static{advice}")
        around = (one for one in self._subnets if address.is_within([one.cidr]))
        subnet = min(around, key=lambda one: one.place in taken, default=None)
        if not subnet and leaser.has(known.FIXED_ADDRESSES) and not self._subnets:
            if not stated:
                raise ValueError(f"static has no subnet, so write {address.ip} with its prefix length")
            return address.network, address
        if not subnet or (stated and address.prefix != subnet.cidr.prefix):
            listed = ", ".join(dict.fromkeys(str(one.cidr) for one in self._subnets)) or "none"
            raise ValueError(f"{item} is outside the primary interface's subnets: {listed}")
        first, last = _usable(subnet.cidr)
        if first < last and not first <= _number(address) <= last:
            raise ValueError(f"{address.ip} is the network or broadcast address of {subnet.cidr}")
        if any(one.gateway and one.gateway.packed == address.packed for one in self._subnets):
            raise ValueError(f"{address.ip} is the gateway's address")
        return subnet.place, Cidr(address.packed, subnet.cidr.prefix)

    @cached_property
    def _subnets(self) -> list[_Subnet]:
        assert self._leaser
        leases, found = self._leaser.has(known.LEASES_IN_FILES), []
        sets = range_sets(self._leaser) if leases else [[one] for one in _static(self._leaser)]
        for place, item in ((place, item) for place, items in enumerate(sets) for item in items):
            with suppress(ValueError):  # Its IPAM plugin will say what is wrong with it.
                cidr = Cidr.parse(get(item, "subnet" if leases else "address")).network
                usual = _address(_usable(cidr)[0], cidr) if leases else None
                found.append(_Subnet(cidr, Cidr.host(given) if (given := get(item, "gateway")) else usual, place))
        return found

    # For one ADD.

    def refuse_others(self, own: Reservation, wanted: Iterable[str]) -> None:
        """`wanted` are the addresses and MACs that a container asks for, or has been given."""
        for name in wanted:
            if name in self.paths and name not in own.names:
                raise CniError(INVALID_CONFIG, f"{self.paths[name]}: {name} is reserved for another workload")

    def refuse_rivals(self, own: Reservation, ips: Collection[str], macs: Collection[str]) -> None:
        """The operator's file decides, so a runtime may ask for nothing else in a reservation's place."""
        families = {address.version for address in own.addresses.values()}
        rivals = [ip for ip in ips if Cidr.host(ip).version in families] + list(macs if own.mac else ())
        if other := next((name for name in rivals if name not in own.names), None):
            message = f"reserves {', '.join(own.names)} for this workload, and the runtime asks for {other}"
            raise CniError(INVALID_CONFIG, f"{self.paths[own.names[0]]}: {message}")

    def applied(self, chains: Iterable[Chain], own: Reservation) -> tuple[Chain, ...]:
        """The chains, with configs that give `own` and no other reserved address."""
        return tuple(
            replace(chain, delegates=tuple(self._applied(one, own) for one in chain.delegates))
            if self.chain and chain.ifname == self.chain.ifname
            else chain
            for chain in chains
        )

    def _applied(self, delegate: Delegate, own: Reservation) -> Delegate:
        config = delegate.config
        if own.mac and _takes_mac(delegate):
            config = _with(config, "runtimeConfig", _with(get(config, "runtimeConfig") or {}, "mac", own.mac))
        if self._addresses and self._leaser and delegate.path == self._leaser.path:
            ipam = get(config, "ipam")
            if delegate.has(known.LEASES_IN_FILES):
                sets = [self._narrowed(one, own.addresses.get(n)) for n, one in enumerate(range_sets(delegate))]
                config = _with(config, "ipam", _with(without(ipam, RANGE_KEYS), "ranges", sets))
            else:
                config = _with(config, "ipam", _with(ipam, "addresses", self._substituted(_static(delegate), own)))
        return replace(delegate, config=config)

    def _narrowed(self, ranges: list[Json], address: Cidr | None) -> list[Json]:
        """One of host-local's range sets, as the workload's address alone, or else as all that isn't reserved."""
        try:
            for item in ranges:
                if address and address.network == Cidr.parse(get(item, "subnet")).network:
                    return [_range(item, address, address)]
            free = [part for item in ranges for part in self._unreserved(item)]
        except ValueError:  # host-local will say what is wrong with it.
            return ranges
        if ranges and not free:
            raise CniError(INVALID_CONFIG, f"workloads: all of the pool in {get(ranges[0], 'subnet')} is reserved")
        return free

    def _unreserved(self, item: Json) -> Iterator[Json]:
        subnet = Cidr.parse(get(item, "subnet")).network
        given = (get(item, "rangeStart"), get(item, "rangeEnd"))
        start, last = (_number(Cidr.host(end)) if end else n for end, n in zip(given, _usable(subnet), strict=True))
        numbers = (_number(one) for one in self._addresses if one.version == subnet.version)
        if not (taken := sorted(number for number in numbers if start <= number <= last)):
            yield item
            return
        for stop in (*taken, last + 1):
            if start < stop:
                yield _range(item, _address(start, subnet), _address(stop - 1, subnet))
            start = stop + 1

    def _substituted(self, listed: list[Json], own: Reservation) -> list[Json]:
        """static's `addresses`."""
        unplaced, found = dict(own.addresses), []
        for place, item in enumerate(listed):
            found.append(item)
            with suppress(ValueError):  # static will say what is wrong with it.
                address = unplaced.pop(place, Cidr.parse(get(item, "address")))
                self.refuse_others(own, [address.ip])
                found[-1] = _with(item, "address", str(address))
        return found + [{"address": str(address)} for address in unplaced.values()]


def _static(delegate: Delegate) -> list[Json]:
    return objects(delegate.config, "ipam", "addresses")


def _with(source: Json, key: str, content: object) -> Json:
    return {**without(source, [key]), key: content}


def _range(item: Json, first: Cidr, last: Cidr) -> Json:
    return _with(_with(item, "rangeStart", first.ip), "rangeEnd", last.ip)


def _number(address: Cidr) -> int:
    """netaddr would take a third of an ADD to load."""
    return int.from_bytes(address.packed, "big")


def _address(number: int, like: Cidr) -> Cidr:
    return Cidr((number % (1 << like.alone.prefix)).to_bytes(len(like.packed), "big"), like.alone.prefix)


def _usable(subnet: Cidr) -> tuple[int, int]:
    """The first and the last that host-local would give."""
    return _number(subnet) + 1, _number(subnet) + (1 << len(subnet.packed) * 8 - subnet.prefix) - 1 - (
        subnet.version == 4
    )
