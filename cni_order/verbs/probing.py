"""ADD's probe: keeping a container from an address that another machine on its LAN has.

The plugins announce an address as soon as its interface is up, which cuts its other holder off. So the LAN is asked
before they run. We work out which address host-local would give next, go on to the one after while that has a rival,
and then ask host-local for the one that has none.

The first questions are sent before the record is written, and their answers are read after that. Later ones go in
growing batches. The chosen address is locked against other ADDs. A reservation is settled before the record is written.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice

from ..config.chains import Chain, Delegate, range_sets
from ..config.ranges import LeaseRange, read_range
from ..context import Context, Request
from ..known import plugins as known
from ..live import leases
from ..live.rivals import Lan, router_signs
from ..objects.owner import lease_folder
from ..spec.addresses import Cidr
from ..spec.document import get, objects
from ..spec.errors import INVALID_CONFIG, CniError, DelegateError
from ..spec.value import replace, value
from .delegation import AddressShortage

_SECONDS_TO_LEAVE = 2  # How long a reservation's holder on another node is waited for.
_MOST_AT_ONCE = 64  # The longest burst of questions.
_MOST_CANDIDATES = 4096


@value
class _Pool:
    """One of host-local's range sets, from which a container gets one address."""

    lan: Lan
    chain: Chain
    delegate: Delegate
    number: int  # Its place among the delegate's range sets.
    ranges: Sequence[LeaseRange]

    def contains(self, address: Cidr) -> bool:
        return any(part.contains(address) for part in self.ranges)

    def is_leased(self, address: Cidr) -> bool:
        return leases.is_leased(lease_folder(self.chain), address)

    def candidates(self) -> Iterator[Cidr]:
        """The addresses that host-local would give, from its next choice on."""
        return islice(leases.next_free(lease_folder(self.chain), self.number, self.ranges), _MOST_CANDIDATES)


@contextmanager
def probing(
    context: Context, request: Request, chains: Sequence[Chain], interfaces: Mapping[str, str]
) -> Iterator[Probe]:
    """Begin the probe for one attempt of an ADD, and raise if another machine keeps the container's reservation.

    `interfaces` has the host's interface on each delegate's LAN, by the delegate's path.
    """
    with ExitStack() as locks, closing(Probe(context, request, locks)) as probe:
        for chain in chains:
            for delegate in chain.delegates:
                if delegate.path in interfaces:
                    probe.begin(chain, delegate, interfaces[delegate.path])
        probe.require_reservation_free()
        yield probe


class Probe:
    """The questions of one attempt of an ADD. The first ones are all under way at once, so they share one wait."""

    def __init__(self, context: Context, request: Request, locks: ExitStack) -> None:
        """Prepare to probe. Until `locks` is closed, no other ADD chooses an address that this one has."""
        self._context = context
        self._request = request
        self._locks = locks
        self._lans: list[Lan] = []
        self._reserved: list[tuple[Lan, Cidr]] = []
        self._pools: list[_Pool] = []

    def begin(self, chain: Chain, delegate: Delegate, interface: str) -> None:
        """Ask about a delegate's reserved addresses and about the next address of each of its pools, without waiting.

        A pool that has a reserved address, or one that the delegate is asked for, has nothing to choose.
        """
        request = self._request
        try:
            sets = _read_range_sets(delegate)
        except ValueError:  # host-local will say what is wrong with them.
            return
        with_prefixes = _reserved_addresses(request, chain)
        signs = _router_signs(delegate, sets, with_prefixes)
        lan = Lan(self._context, interface, request.settings.probe_seconds, signs)
        self._lans.append(lan)
        reserved = [address.alone for address in with_prefixes]
        self._reserved += [(lan, address) for address in reserved]
        lan.ask(reserved)
        settled = [*reserved, *map(Cidr.host, replace(request, netconf=delegate.config).requested_ips)]
        for number, ranges in enumerate(sets):
            pool = _Pool(lan, chain, delegate, number, ranges)
            if not any(map(pool.contains, settled)):
                self._pools.append(pool)
                lan.ask(list(islice(pool.candidates(), 1)))

    def require_reservation_free(self) -> None:
        """Raise if another machine has one of the container's reserved addresses, and doesn't give it up soon."""
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        for lan, address in self._reserved:
            if mac := lan.lasting_rival(address, deadline):
                assert self._request.settings.workloads
                path = self._request.settings.workloads.reservations.paths[address.ip]
                raise CniError(
                    INVALID_CONFIG,
                    f"{path}: {address.ip} is held by {mac} on the LAN of {lan.interface}; stop that first, "
                    'or set "probe": 0 if it has gone and a switch still answers for it',
                ).because("reservation-held", holder=mac)

    def without_rivals(self, ips: frozenset[str]) -> frozenset[str]:
        """These addresses, less those in a pool that another machine has."""
        addresses = []
        for ip in ips:
            with suppress(ValueError):
                addresses.append(Cidr.host(ip))
        for pool in self._pools:
            for address, rival in pool.lan.rivals(list(filter(pool.contains, addresses))).items():
                self._context.log.warning(f"{rival} has taken {address.ip}, so this container gets another address")
                ips -= {address.ip}
        return ips

    def choose(self) -> dict[str, list[str]]:
        """Choose an address with no rival from each pool that has one, and stop listening.

        Returns the addresses by the path of the delegate that is to ask for them.
        """
        chosen: dict[str, list[str]] = {}
        for pool in self._pools:
            if address := self._choose_from(pool):
                chosen.setdefault(pool.delegate.path, []).append(address.ip)
        self.close()  # The kernel can then free the sockets while the delegates run.
        return chosen

    def close(self) -> None:
        for lan in self._lans:
            lan.close()

    def _choose_from(self, pool: _Pool) -> Cidr | None:
        """The pool's first address that is free, on this node and on the LAN. None leaves the choice to host-local.

        Before it comes to that, dead containers give up their addresses.
        """
        address, rivals = self._first_free(pool)
        if rivals and not address:
            from .reclaim import Reclaimer  # Few pools run out, and it loads the teardown.

            reclaimer = Reclaimer(self._context, self._request)
            shortage = AddressShortage(DelegateError(INVALID_CONFIG, "every address has a rival", "", ""), pool.chain)
            while not address and reclaimer.make_room(shortage):
                address, _ = self._first_free(pool)
        if not rivals:
            return address
        first, rival = next(iter(rivals.items()))
        if address:
            self._context.log.info(f"skipped {first.ip}, which {rival} has, and took {address.ip}")
        else:
            self._context.log.warning(
                f"{pool.delegate.path}: every address that is left in the pool is answered for on "
                f"{pool.lan.interface}, such as {first.ip} by {rival}, so host-local chooses one; widen the pool, "
                'or set "probe": 0 if that is a proxy'
            )
        return address

    def _first_free(self, pool: _Pool) -> tuple[Cidr | None, dict[Cidr, str]]:
        """Lock and return the pool's first candidate with no rival, if there is one. Also returns the rivals met.

        Only silence takes the whole wait. So the candidates are asked for in growing batches, and a batch that is all
        answered is followed by the next at once.
        """
        candidates = pool.candidates()
        rivals: dict[Cidr, str] = {}
        size = 1
        while batch := list(islice(candidates, size)):
            rivals |= pool.lan.rivals(batch)
            for address in batch:
                if address in rivals:
                    continue
                # Another ADD lets go of the lock only once it has its lease, so the lease is looked for afterwards.
                is_ours = self._locks.enter_context(self._context.locks.if_free(f"the choice of {address.ip}"))
                if is_ours and not pool.is_leased(address):
                    return address, rivals
            size = min(size * 2, _MOST_AT_ONCE)
        return None, rivals


def _read_range_sets(delegate: Delegate) -> list[list[LeaseRange]]:
    """All of a delegate's host-local range sets, the runtime's first. Raises ValueError if a range is invalid."""
    if not delegate.has(known.LEASES_IN_FILES):
        return []
    given = get(delegate.config, "runtimeConfig", "ipRanges")
    from_runtime = [objects(items) for items in given] if isinstance(given, list) else []
    return [list(map(read_range, items)) for items in (*from_runtime, *range_sets(delegate))]


def _reserved_addresses(request: Request, chain: Chain) -> list[Cidr]:
    """The addresses that are reserved for the container on this chain's interface, with their prefix lengths."""
    workloads = request.settings.workloads
    primary_chain = workloads.reservations.chain if workloads else None
    if not request.reservation or not primary_chain or primary_chain.ifname != chain.ifname:
        return []
    return list(request.reservation.addresses.values())


def _router_signs(delegate: Delegate, sets: Sequence[Sequence[LeaseRange]], reserved: Sequence[Cidr]) -> list[Cidr]:
    """The `router_signs` of the gateways and subnets in a delegate's config, and of the reserved addresses' subnets."""
    ipam = get(delegate.config, "ipam")
    gateways = [part.gateway for ranges in sets for part in ranges]
    for item in (*objects(ipam, "addresses"), *objects(ipam, "routes")):
        with suppress(ValueError):
            gateways.append(Cidr.host(get(item, "gateway") or get(item, "gw")))
    subnets = [part.subnet for ranges in sets for part in ranges]
    return router_signs(gateways, subnets + [address.network for address in reserved])
