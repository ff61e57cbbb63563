"""The addresses and MACs that `workloads` reserves, and the delegates' configs that give them to nobody else. Pure.

No IPAM plugin knows of reservations, so each ADD rewrites the plugin's config. For the workload with a reservation,
host-local's range shrinks to that one address. For every other container, the reserved addresses are cut out of it.

An IPAM config has places, each of which gives a container one address: host-local's range sets, or static's
`addresses`. A reserved address takes one of them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from ..known import plugins as known
from ..spec.addresses import Cidr
from ..spec.document import Json, describe, get, objects, without
from ..spec.errors import INVALID_CONFIG, CniError
from ..spec.value import replace, value
from .chains import Chain, Delegate, declared_pools, range_sets, with_range_sets
from .ranges import read_range, to_address, to_number, usable_bounds
from .reader import Reader

_BOUNDS = ("rangeStart", "rangeEnd")


@value
class Reservation:
    """What one entry reserves. Each address has its subnet's prefix length, and stands under its place."""

    addresses: Mapping[object, Cidr] = {}
    mac: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """Its addresses and its MAC, as text."""
        ips = tuple(address.ip for address in self.addresses.values())
        return (*ips, self.mac) if self.mac else ips


NO_RESERVATION = Reservation()


def normal_mac(text: object) -> str:
    """The MAC in lower case with colons, or an empty string if it is in none of the spellings that Go reads."""
    digits = str(text).lower().replace(":", "").replace("-", "").replace(".", "")
    if len(digits) != 12 or digits.strip("0123456789abcdef"):
        return ""
    return bytes.fromhex(digits).hex(":")


def primary_chain(chains: Sequence[Chain], ifname: str | None, subnets: Sequence[Cidr]) -> Chain | None:
    """The chain that will have the primary address, by `primary.ifname` and `.subnets`, as far as configs can tell."""
    if ifname:
        return next((chain for chain in chains if chain.ifname == ifname), None)
    leasing = [chain for chain in chains if _ipam_delegate(chain)]
    for wanted in subnets:
        for chain in leasing:
            pools = (pool[0] for delegate in chain.delegates for pool in declared_pools(delegate))
            if any(pool.is_within([wanted]) or wanted.is_within([pool]) for pool in pools):
                return chain
    first = chains[0] if chains else None
    if first in leasing or not leasing:
        return first
    return min(leasing, key=lambda chain: chain.ifname)


def _ipam_delegate(chain: Chain) -> Delegate | None:
    """The chain's first delegate that has an IPAM plugin."""
    return next((delegate for delegate in chain.delegates if delegate.ipam_type), None)


def _takes_mac(delegate: Delegate) -> bool:
    """Whether the delegate gives its interface the MAC in its `runtimeConfig`."""
    return delegate.has(known.SETS_MAC) or "mac" in delegate.capabilities


@value
class _Subnet:
    """A subnet in an IPAM plugin's config."""

    cidr: Cidr
    gateway: Cidr | None
    place: int  # Its range set, or its entry in `addresses`. Each gives a container one address.


class Reservations:
    """All that one network's entries reserve. Reservations are for the primary interface, which is that of `chain`."""

    def __init__(self, chain: Chain | None) -> None:
        """Start with no address or MAC reserved. `chain` is the primary interface's delegates, if that is known."""
        self.chain = chain
        self.paths: dict[str, str] = {}  # The entry that reserves each address and MAC.
        self._addresses: list[Cidr] = []
        self._leaser = _ipam_delegate(chain) if chain else None

    # Reading.

    def read(self, entry: Reader) -> Reservation:
        """Read one entry's `ips` and `mac`, note them as reserved, and report those that can't be."""
        if "ips" not in entry.fields and "mac" not in entry.fields:
            return NO_RESERVATION
        placed: dict[object, Cidr] = {}
        for where, item in entry.items("ips") or ():
            try:
                place, address = self._find_place(item, placed)
                if place in placed:
                    both = f"{address.ip} and {placed[place].ip}"
                    raise ValueError(f"the IPAM plugin can give a container only one of {both}; keep one")
                self._reserve(address.ip, entry)
                placed[place] = address
            except ValueError as error:
                entry.invalid(where, str(error))
        self._addresses += placed.values()
        return Reservation(placed, self._read_mac(entry))

    def _reserve(self, name: str, entry: Reader) -> None:
        """Note that the entry reserves this address or MAC. Raises ValueError if another does."""
        if name in self.paths:
            raise ValueError(f"{name} is reserved twice, here and in {self.paths[name]}")
        self.paths[name] = entry.path

    def _read_mac(self, entry: Reader) -> str:
        """Read and reserve the entry's `mac`, reporting one that can't be used. Empty if it has none that parses."""
        if "mac" not in entry.fields:
            return ""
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

    def _find_place(self, item: object, taken: Collection[object]) -> tuple[object, Cidr]:
        """The place that an item of `ips` takes in the IPAM config, and its address with the subnet's prefix length.

        A place that isn't `taken` is preferred. Raises ValueError, with the reason, if the plugin couldn't give the
        address.
        """
        leaser = self._leaser
        has_prefix = "/" in str(item)
        try:
            address = Cidr.parse(item) if has_prefix else Cidr.host(item)
        except ValueError:
            raise ValueError(f'{describe(item)} must be an address, such as "192.0.2.53"') from None
        if not leaser or not (leaser.has(known.LEASES_IN_FILES) or leaser.has(known.FIXED_ADDRESSES)):
            advice = "; reserve the mac alone" if leaser and leaser.has(known.NEEDS_DAEMON) else ""
            raise ValueError(f"the primary interface's IPAM plugin is neither host-local nor static{advice}")
        containing = [candidate for candidate in self._subnets if address.is_within([candidate.cidr])]
        subnet = min(containing, key=lambda candidate: candidate.place in taken, default=None)
        if not subnet and leaser.has(known.FIXED_ADDRESSES) and not self._subnets:
            if not has_prefix:
                raise ValueError(f"static has no subnet, so write {address.ip} with its prefix length")
            return address.network, address
        if not subnet or (has_prefix and address.prefix != subnet.cidr.prefix):
            listed = ", ".join(dict.fromkeys(str(candidate.cidr) for candidate in self._subnets)) or "none"
            raise ValueError(f"{item} is outside the primary interface's subnets: {listed}")
        first, last = usable_bounds(subnet.cidr)
        if first < last and not first <= to_number(address) <= last:
            raise ValueError(f"{address.ip} is the network or broadcast address of {subnet.cidr}")
        if any(each.gateway and each.gateway.packed == address.packed for each in self._subnets):
            raise ValueError(f"{address.ip} is the gateway's address")
        return subnet.place, Cidr(address.packed, subnet.cidr.prefix)

    @cached_property
    def _subnets(self) -> list[_Subnet]:
        """The subnets that the primary interface's IPAM plugin gives addresses in, leaving out any that is invalid."""
        assert self._leaser
        is_host_local = self._leaser.has(known.LEASES_IN_FILES)
        places = range_sets(self._leaser) if is_host_local else [[item] for item in _static_addresses(self._leaser)]
        subnets = []
        for place, items in enumerate(places):
            for item in items:
                with suppress(ValueError):  # Its IPAM plugin will say what is wrong with it.
                    cidr = Cidr.parse(get(item, "subnet" if is_host_local else "address")).network
                    gateway = None
                    if given := get(item, "gateway"):
                        gateway = Cidr.host(given)
                    elif is_host_local:
                        gateway = to_address(usable_bounds(cidr)[0], cidr)
                    subnets.append(_Subnet(cidr, gateway, place))
        return subnets

    # For one ADD.

    def refuse_others(self, reservation: Reservation, wanted: Iterable[str]) -> None:
        """Raise CniError if a container asks for, or was given, an address or MAC that is reserved for another
        workload.

        `reservation` is the container's own.
        """
        for name in wanted:
            if name in self.paths and name not in reservation.names:
                message = f"{self.paths[name]}: {name} is reserved for another workload"
                raise CniError(INVALID_CONFIG, message).because("workload-refused")

    def refuse_rivals(self, reservation: Reservation, ips: Collection[str], macs: Collection[str]) -> None:
        """Raise CniError if the runtime asks for another address or MAC in the place of one that the workload reserves.

        The operator's file decides, and not the runtime.
        """
        families = {address.version for address in reservation.addresses.values()}
        requested = [ip for ip in ips if Cidr.host(ip).version in families]
        if reservation.mac:
            requested += macs
        if rival := next((name for name in requested if name not in reservation.names), None):
            message = f"reserves {', '.join(reservation.names)} for this workload, and the runtime asks for {rival}"
            raise CniError(INVALID_CONFIG, f"{self.paths[reservation.names[0]]}: {message}").because("workload-refused")

    def applied(self, chains: Iterable[Chain], reservation: Reservation) -> tuple[Chain, ...]:
        """The chains, with configs that give the container this reservation and no other reserved address."""
        rewritten = []
        for chain in chains:
            if self.chain and chain.ifname == self.chain.ifname:
                delegates = tuple(self._with_reservation(delegate, reservation) for delegate in chain.delegates)
                rewritten.append(replace(chain, delegates=delegates))
            else:
                rewritten.append(chain)
        return tuple(rewritten)

    def _with_reservation(self, delegate: Delegate, reservation: Reservation) -> Delegate:
        """The delegate, with a config that gives this reservation's addresses and MAC, and no other
        reserved address.
        """
        if reservation.mac and _takes_mac(delegate):
            runtime_config = _with_key(get(delegate.config, "runtimeConfig") or {}, "mac", reservation.mac)
            delegate = replace(delegate, config=_with_key(delegate.config, "runtimeConfig", runtime_config))
        if not (self._addresses and self._leaser and delegate.path == self._leaser.path):
            return delegate
        if delegate.has(known.LEASES_IN_FILES):
            sets = [
                self._narrowed_range_set(ranges, reservation.addresses.get(place))
                for place, ranges in enumerate(range_sets(delegate))
            ]
            return with_range_sets(delegate, sets)
        addresses = self._substituted_addresses(_static_addresses(delegate), reservation)
        ipam = _with_key(get(delegate.config, "ipam"), "addresses", addresses)
        return replace(delegate, config=_with_key(delegate.config, "ipam", ipam))

    def _narrowed_range_set(self, ranges: list[Json], address: Cidr | None) -> list[Json]:
        """One of host-local's range sets, narrowed to `address` if that is in it, or else to all that
        isn't reserved.
        """
        try:
            for item in ranges:
                if address and address.network == Cidr.parse(get(item, "subnet")).network:
                    return [without(item, _BOUNDS) | _bounds(address, address)]
            free = [part for item in ranges for part in self._unreserved_parts(item)]
        except ValueError:  # host-local will say what is wrong with it.
            return ranges
        if ranges and not free:
            message = f"workloads: all of the pool in {get(ranges[0], 'subnet')} is reserved"
            raise CniError(INVALID_CONFIG, message).because("pool-full")
        return free

    def _unreserved_parts(self, item: Json) -> Iterator[Json]:
        """The ranges that are left of one host-local range when the reserved addresses are cut out."""
        whole = read_range(item)
        subnet, start, last = whole.subnet, whole.first, whole.last
        numbers = (to_number(address) for address in self._addresses if address.version == subnet.version)
        if not (taken := sorted(number for number in numbers if start <= number <= last)):
            yield item
            return
        unbounded = without(item, _BOUNDS)
        for stop in (*taken, last + 1):
            if start < stop:
                yield unbounded | _bounds(to_address(start, subnet), to_address(stop - 1, subnet))
            start = stop + 1

    def _substituted_addresses(self, listed: list[Json], reservation: Reservation) -> list[Json]:
        """static's `addresses`, with the reservation's in their places. Raises CniError if one left is another's."""
        unplaced = dict(reservation.addresses)
        entries = []
        for place, item in enumerate(listed):
            entries.append(item)
            with suppress(ValueError):  # static will say what is wrong with it.
                address = unplaced.pop(place, Cidr.parse(get(item, "address")))
                self.refuse_others(reservation, [address.ip])
                entries[-1] = _with_key(item, "address", str(address))
        return entries + [{"address": str(address)} for address in unplaced.values()]


def _static_addresses(delegate: Delegate) -> list[Json]:
    """The entries of `addresses` in the config of the delegate's static IPAM plugin."""
    return objects(delegate.config, "ipam", "addresses")


def _with_key(source: Json, key: str, content: object) -> Json:
    """A copy of the object with the key set, and without its other spellings."""
    return {**without(source, [key]), key: content}


def _bounds(first: Cidr, last: Cidr) -> Json:
    """The keys that make a host-local range run from `first` to `last`."""
    return {"rangeStart": first.ip, "rangeEnd": last.ip}
