"""Who is alive. A record's netns is looked for at its path, and then wherever a mount or a process may hold it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property

from ..config.chains import Chain
from ..context import Context, origin_of
from ..host.netns import Netns, boot_id, mount_namespace, namespace_of, uptime
from ..known import plugins as known
from ..records.identity import Opener, addresses_in, find_netns, is_recorded
from ..records.model import ATTACHED, Origin, Record
from ..spec.document import get
from ..spec.errors import CniError
from ..spec.parameters import split_args
from ..spec.results import Result
from ..spec.value import replace, value
from .facts import Evidence, State, judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.census import Census


@value
class Liveness:
    """`netns` keeps the namespace alive, so don't hold on to this. A dead one has it if dhcp's daemon does."""

    state: State
    netns: Netns | None
    visible: bool  # It is dead, or was found, and not by a mount that we lack.

    def word(self, record: Record) -> str:
        """The state as `list` gives it."""
        return "dead" if self.state == State.DEAD else "live" if record.state == ATTACHED else "partial"


class NetnsSearch:
    """One census serves all records. Make a new one to look again."""

    def __init__(self, context: Context) -> None:
        self._host = context.host
        self._store = context.store

    def look(self, record: Record, path: str = "", further: Callable[[Record], bool] = bool) -> Liveness:
        """`path` is where a runtime says that the netns is. If it isn't, `further` says whether to take a census."""
        if record.origin.boot_id != boot_id():
            netns, seen, visible = None, self._across_boots(record), False
        elif netns := self._at_path(record, path, further):
            seen, visible = _found(record, netns), self.shares_host(record)
        else:
            netns, seen = self._search(record) if further(record) else (None, Evidence())
            same_mounts = record.origin.mount_ns == mount_namespace()
            visible = netns is not None and (same_mounts or not self.census.is_mounted(netns.inode))
        state = judge(record, seen)
        return Liveness(state, netns, visible or state == State.DEAD)

    def place(self, entry: Record) -> Record | None:
        """A cached attachment, with the netns that has its interface. None if it is stale.

        It has no netns if the host shows a sign of it, and it can't be seen from here.
        """
        (chain,) = entry.chains
        own = chain.result and chain.result.interface(chain.ifname)
        if not (chain.result and own and (mac := own.mac.lower()).strip("0:")):
            return None
        outside = self._host.identities(item.name for item in chain.result.interfaces if not item.in_sandbox)
        netns = None
        with suppress(CniError):
            netns = Netns.open(entry.origin.path)
        has_veth = any(name in outside for name in chain.veths)  # Its name is drawn at random.
        if chain.veths and not has_veth:
            return None
        if not (netns and _has_interface(netns, chain, mac)):  # A pause container that dies takes the path with it.
            if not has_veth and not (chain.shows_on_master and _has_own_mac(entry) and mac in self._macs_on_masters):
                return None
            seen = self.census.interfaces
            users = (self.census.open(use[0][0]) for ip in chain.ips for use in seen.uses.get(ip, ()))
            netns = next((one for one in users if one and _has_interface(one, chain, mac)), None)
            if not netns and not (has_veth and seen.gaps):
                return None
        origin = replace(self._here, path=entry.origin.path, netns=(netns.inode, netns.cookie) if netns else None)
        return replace(entry, origin=origin, inside=netns.identities([chain.ifname]) if netns else {}, outside=outside)

    @cached_property
    def _here(self) -> Origin:
        return origin_of(self._host, "", None)

    def opener(self, record: Record) -> Opener:
        return lambda: self.look(record).netns

    def shares_host(self, record: Record) -> bool:
        """Whether our rules and links are the ones that its ADD saw."""
        return record.origin.boot_id != boot_id() or record.origin.host_netns == (self._host.inode, self._host.cookie)

    def may_be_out_of_reach(self, final: Result | None, record: Record) -> bool:
        """Whether an interface of its may be left that can't be deleted from the host's side.

        `final` is the whole conflist's result, which has any MAC that a later plugin set.
        """
        return any(not chain.veths and not self._has_left_its_master(record, chain, final) for chain in record.chains)

    def _has_left_its_master(self, record: Record, chain: Chain, final: Result | None) -> bool:
        from ..host.census import lists_its_macvlans

        if not chain.shows_on_master or chain.ifname not in record.inside:
            return False
        macs = record.inside[chain.ifname][1], (listed := final and final.interface(chain.ifname)) and listed.mac
        masters = (lists_its_macvlans(self._host, one.master) for one in chain.delegates if one.master)
        return all(masters) and not any(mac in self._macs_on_masters for mac in macs)

    @cached_property
    def census(self) -> Census:
        from ..host.census import Census  # Only a netns that isn't at its path needs it.

        return Census(self._host)

    def _at_path(self, record: Record, path: str, further: Callable[[Record], bool]) -> Netns | None:
        try:
            netns = find_netns(record, path)
        except CniError:
            if not further(record):
                raise
            return None  # The census says whether a path that can't be opened matters.
        return None if netns and self._is_anothers(record, netns) else netns

    def _search(self, record: Record) -> tuple[Netns | None, Evidence]:
        origin = record.origin
        if not origin.netns or not self.shares_host(record):
            return None, Evidence()
        census, (inode, cookie) = self.census, origin.netns
        thorough = census.has_view(origin.mount_ns, origin.pid_ns) and not census.unread
        netns = census.open(inode)
        anothers = netns and self._is_anothers(record, netns)
        if netns and not anothers and is_recorded(record, netns):
            return netns, Evidence(thorough=True) if thorough and not census.is_held(inode) else _found(record, netns)
        # Without a cookie, an interface that was deleted can look just like an inode number that was reused.
        doubt = cookie is None and not anothers if netns else inode in census.closed
        if thorough and not doubt:
            return None, Evidence(thorough=True)
        return None, Evidence(trace_on_host=self._has_host_end(record) or bool(self._listed_macs(record)))

    def _is_anothers(self, record: Record, netns: Netns) -> bool:
        """Without a cookie: whether the netns that has the record's inode number is provably another container's."""
        if netns.cookie is not None and record.origin.netns and record.origin.netns[1] is not None:
            return False
        ips = addresses_in(netns)
        others = [
            one
            for one in self._store.claimants(*ips, but=record.attachment)
            if isinstance(one, Record)
            and one.attachment.container_id != record.attachment.container_id
            and is_recorded(one, netns)
        ]
        if is_recorded(record, netns):  # Two containers can be given one MAC in turn, or share a netns.
            rivals = (one for one in others if one.inside.keys() & record.inside.keys() - {"lo"})
            return any(one.seniority > record.seniority or not record.ips & ips for one in rivals)
        # A veth doesn't outlive its peer, and a netns doesn't give an index out twice.
        indexes = (record.inside[one.ifname][0] for one in record.chains if one.veths and one.ifname in record.inside)
        return bool(others) or (any(map(netns.name, indexes)) and not self._has_host_end(record))

    def _across_boots(self, record: Record) -> Evidence:
        """A container, such as a toolbox on the host's network, can have a boot ID of its own."""
        users = [self._last_users.get(mac, record.attachment) for mac in self._listed_macs(record)]
        traced = self._has_host_end(record) or record.attachment in users
        # Only a stock veth is a sure sign. For want of one, the clock may make us wait.
        elsewhere = record.origin.pid_ns != namespace_of("pid") and not users
        undecided = (
            any(chain.is_invisible_to_host or (elsewhere and not chain.veths) for chain in record.chains)
            and record.origin.host_netns == (self._host.inode, self._host.cookie)
            and 0 <= time.time() - record.created < uptime()
        )
        return Evidence(same_boot=undecided, trace_on_host=traced)

    def _has_host_end(self, record: Record) -> bool:
        ends = {name for chain in record.chains for name in chain.veths}
        if record.link:
            from ..hostlink.policy import Names  # Most attachments have no host link.

            ends.add(Names(record.attachment).host_end)
        return any(self._host.index(name) == index for name, (index, _) in record.outside.items() if name in ends)

    def _listed_macs(self, record: Record) -> list[str]:
        """A master's own MAC may be listed for another reason, as when it is a bridge's port."""
        shared = {chain.ifname for chain in record.chains if chain.has(known.HAS_MASTERS_MAC)}
        return [mac for name, (_, mac) in record.inside.items() if name not in shared and mac in self._macs_on_masters]

    @cached_property
    def _macs_on_masters(self) -> Collection[str]:
        from ..host.census import macs_on_masters  # A netns that is at its path needs none of this.

        return macs_on_masters(self._host)

    @cached_property
    def _last_users(self) -> dict[str, object]:
        """For each MAC, the attachment that was given it last."""
        records = (one for one in self._store.all() if isinstance(one, Record))
        ordered = sorted(records, key=_order_across_boots)
        return {mac: one.attachment for one in ordered for _, mac in one.inside.values()}


def _order_across_boots(record: Record) -> tuple[bool, tuple[float, float]]:
    """Sorts records from the oldest. Only the time of day can compare those of earlier boots."""
    if record.origin.boot_id == boot_id():
        return True, record.seniority
    return False, (0, record.created)


def _has_own_mac(entry: Record) -> bool:
    """Whether it was drawn at random. One that was asked for may be a successor's now, and its address too."""
    places = (("mac",), ("runtimeConfig", "mac"), ("args", "cni", "mac"))
    asked = any(get(one.config, *path) for one in entry.chains[0].delegates for path in places)
    return not asked and "MAC" not in split_args(entry.cni_args)


def _has_interface(netns: Netns, chain: Chain, mac: str) -> bool:
    """A MAC may be its master's, or be given to one container after another. gVisor leaves no address to go by."""
    if netns.is_own or netns.mac(chain.ifname) != mac:
        return False
    if chain.veths or not chain.addresses:
        return True
    ips = addresses_in(netns)
    return bool(ips & chain.ips) or not (ips or chain.has(known.HAS_MASTERS_MAC))


def _found(record: Record, netns: Netns) -> Evidence:
    return Evidence(indexes=frozenset(index for index, _ in record.inside.values() if netns.name(index)))
