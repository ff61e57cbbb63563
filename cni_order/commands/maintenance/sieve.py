"""Which of the kernel's events should wake `watch` for a repair."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from ...config.chains import Chain
from ...config.hostlink import PREFIX
from ...context import Context
from ...host import events, loopback
from ...host.folders import last_change
from ...hostlink import bans, barrier, policy, withholding
from ...known import plugins as known
from ...known.runtimes import CACHE_FOLDERS, NOMAD_ADMIN_CHAIN
from ...records import cache
from ...records.model import Record
from ...spec.addresses import Cidr
from ...spec.value import value

# What we restore in nftables, by itself or through iptables, has one of these in a name or in a rule.
_WORDS = (
    *(b"CNI-", b"cni_", b"cni-br-iface-", PREFIX.encode(), NOMAD_ADMIN_CHAIN.encode()),
    *(b"INPUT_ZONES", b"INPUT_POLICIES"),  # Where firewalld lists a zone's sources, on either of its back ends.
)


@value
class Devices:
    """The names of the host's interfaces that containers depend on."""

    masters: Collection[str] = ()
    on_paths: Collection[str] = ()  # Bridges and veths, whose ports, addresses and routes `repair` restores.


def concerns(
    event: events.Event, subnets: Callable[[], Iterable[Cidr]], devices: Callable[[], Devices] = Devices
) -> bool:
    """Whether a kernel event may leave `repair` something to do. Pure.

    `subnets` gives the linked containers' subnets, and `devices` all containers' masters, bridges and veths. Each is
    slow, so it is called only if the event needs it.
    """
    if event.carrier:
        return False
    if event.device.startswith(PREFIX):
        return not event.gained
    if event.lacks_something and event.device in devices().on_paths:
        return True
    if event.address:
        return event.address.is_within(subnets())
    if event.device and not event.table and not known.is_stock_veth(event.device):
        return event.device in devices().masters or event.device in devices().on_paths
    if (event.sets_filter_policy or _may_add_a_ban(event)) and list(subnets()):
        return True  # A link's grants must get past a new policy, and stand behind a new ban.
    if event.ipsec:
        return event.deletes_any_of((*loopback.POLICIES, *barrier.POLICIES))
    if event.rule:
        return policy.is_ours(event.rule)
    if event.unknown or event.table & policy.NUMBERS_MASK == policy.NUMBERS:
        return True
    return any(event.deletes(word, but=withholding.TABLE.encode()) for word in _WORDS)


def may_change_who_is_cut_off(event: events.Event) -> bool:
    """Whether a kernel event may mean that a linked container has lost or regained its LAN, or is new. Pure."""
    return event.carrier and not known.is_stock_veth(event.device)


def _may_add_a_ban(event: events.Event) -> bool:
    """Whether the event adds a rule to a filter chain in which a program such as fail2ban may keep its bans."""
    chains = set(event.extended_filter_chains()) - {"INPUT", "OUTPUT"}
    return any(map(bans.may_hold_bans, chains))


class Sieve:
    """Picks out the events that concern `repair`, and caches what that needs from the records."""

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._cached_subnets: set[Cidr] | None = None
        self._cached_devices = Devices()
        self._devices_stamp: object = None  # The last change of the store and the runtime's cache when they were read.

    def sift(self, arrived: Iterable[events.Event]) -> tuple[bool, bool]:
        """Consume all the events. Returns whether any concerns `repair`, and whether any may change who is cut off."""
        passed = cuts_off = False
        for event in arrived:
            if event.unknown or event.device.startswith(PREFIX):
                self._cached_subnets = None
            passed = passed or concerns(event, self._subnets, self._devices)
            cuts_off = cuts_off or may_change_who_is_cut_off(event)
        return passed, cuts_off

    def _devices(self) -> Devices:
        """The masters, bridges and veths of the recorded and the adopted containers.

        They are read again only after a container has come or gone.
        """
        with suppress(OSError):  # `repair` reports it.
            adopted = self._store.adopted()
            stamp = self._store.last_change(), adopted, list(map(last_change, CACHE_FOLDERS)) if adopted else None
            if stamp != self._devices_stamp:
                entries = (entry for source in (self._store.all(), cache.entries(adopted)) for entry in source)
                chains = (chain for entry in entries if isinstance(entry, Record) for chain in entry.chains)
                self._cached_devices = _devices_of(chains)
                self._devices_stamp = stamp
        return self._cached_devices

    def _subnets(self) -> set[Cidr]:
        """The subnets of the linked containers. They are read again only after a link has come or gone."""
        if self._cached_subnets is None:
            with suppress(OSError):  # `repair` reports it.
                records = (entry for entry in self._store.all() if isinstance(entry, Record))
                self._cached_subnets = {address.network for record in records for address in _linked_addresses(record)}
        return self._cached_subnets or set()


def _devices_of(chains: Iterable[Chain]) -> Devices:
    """The masters that these chains' configs name, and the host's interfaces that their results list."""
    masters: set[str] = set()
    on_paths: set[str] = set()
    for chain in chains:
        masters.update(delegate.master for delegate in chain.delegates if delegate.master)
        if chain.result and chain.veths:
            on_paths.update(chain.result.names_on_host)
    return Devices(masters, on_paths)


def _linked_addresses(record: Record) -> list[Cidr]:
    """The container's addresses that its host link serves, with their prefix lengths.

    They come from its chains' results too, which unlike its own are recorded before the link is made.
    """
    results = filter(None, (record.result, *(chain.result for chain in record.chains)))
    addresses = (address.cidr for result in results for address in result.addresses)
    return [address for address in addresses if record.link and address.alone in record.link.container]
