"""Who is alive. A record's netns is looked for at its path, and then wherever a mount or a process may hold it.

The search yields `Evidence`, which `facts.judge` turns into a state. A netns that isn't found is dead only if the
search could see everywhere that it might be. Otherwise a veth or a MAC on the host may still show it alive.
"""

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
from ..spec.errors import CniError
from ..spec.results import Result
from ..spec.value import replace, value
from .facts import Evidence, State, judge

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.census import Census


@value
class Liveness:
    """Whether an attachment is alive, and its netns if that was found.

    `netns` keeps the namespace alive, so don't hold on to this. A dead attachment has one if dhcp's daemon holds it.
    """

    state: State
    netns: Netns | None
    visible: bool  # It is dead, or was found, and not by a mount that we lack.

    def word(self, record: Record) -> str:
        """The state as `cni-order list` prints it: dead, live or partial."""
        if self.state == State.DEAD:
            return "dead"
        return "live" if record.state == ATTACHED else "partial"


def _always(record: Record) -> bool:
    """True for every record: by default, all namespaces are searched for a netns that isn't at its path."""
    return True


class NetnsSearch:
    """Finds the netns of any number of records, with at most one census. Make a new one to look again."""

    def __init__(self, context: Context) -> None:
        self._host = context.host
        self._store = context.store

    def look(self, record: Record, path: str = "", needs_census: Callable[[Record], bool] = _always) -> Liveness:
        """Find a record's netns, and judge whether its attachment is alive.

        `path` is where a runtime says that the netns is. If it is neither there nor at the recorded path,
        `needs_census` says whether to search the whole machine.
        """
        netns = None
        visible = False
        if record.origin.boot_id != boot_id():
            evidence = self._evidence_across_boots(record)
        elif netns := self._open_at_path(record, path, needs_census):
            evidence = _evidence_in(record, netns)
            visible = self.shares_host(record)
        elif needs_census(record):
            netns, evidence = self._search(record)
            if netns:
                visible = record.origin.mount_ns == mount_namespace() or not self.census.is_mounted(netns.inode)
        else:
            evidence = Evidence()
        state = judge(record, evidence)
        return Liveness(state, netns, visible or state == State.DEAD)

    def place(self, entry: Record) -> Record | None:
        """A cache entry, completed with the netns that has its interface. None if the entry is stale.

        It is returned with no netns if the host shows a sign of it, and it can't be seen from here.
        """
        (chain,) = entry.chains
        listed = chain.result.interface(chain.ifname) if chain.result else None
        if not chain.result or not listed or not listed.mac.strip("0:"):
            return None
        mac = listed.mac.lower()
        outside = self._host.identities(chain.result.names_on_host)
        netns = None
        with suppress(CniError):
            netns = Netns.open(entry.origin.path)
        has_veth = any(name in outside for name in chain.veths)  # Its name is drawn at random.
        if chain.veths and not has_veth:
            return None
        if not (netns and _has_interface(netns, chain, mac)):  # A pause container that dies takes the path with it.
            if not has_veth and not (chain.shows_on_master and _has_own_mac(entry) and mac in self._macs_on_masters):
                return None
            interfaces = self.census.interfaces
            users = (self.census.open(inode) for ip in chain.ips for (inode, _), _ in interfaces.uses.get(ip, ()))
            netns = next((user for user in users if user and _has_interface(user, chain, mac)), None)
            if not netns and not (has_veth and interfaces.gaps):
                return None
        origin = replace(self._here, path=entry.origin.path, netns=(netns.inode, netns.cookie) if netns else None)
        return replace(entry, origin=origin, inside=netns.identities([chain.ifname]) if netns else {}, outside=outside)

    @cached_property
    def _here(self) -> Origin:
        """This process's boot and namespaces, as a record's origin with no netns."""
        return origin_of(self._host, "", None)

    def opener(self, record: Record) -> Opener:
        """A function that finds and opens a record's netns each time it is called, or returns None."""
        return lambda: self.look(record).netns

    def shares_host(self, record: Record) -> bool:
        """Whether we are in the host netns in which the record's ADD ran. A record of another boot counts too."""
        return record.origin.boot_id != boot_id() or record.origin.host_netns == (self._host.inode, self._host.cookie)

    def may_be_out_of_reach(self, final: Result | None, record: Record) -> bool:
        """Whether the record may still have an interface that can't be deleted from the host's side.

        `final` is the whole conflist's result, which has any MAC that a later plugin set.
        """
        return any(not chain.veths and not self._has_left_its_master(record, chain, final) for chain in record.chains)

    def _has_left_its_master(self, record: Record, chain: Chain, final: Result | None) -> bool:
        """Whether a chain's macvlan is provably gone: its master lists its macvlans' MACs, and not this one's."""
        from ..host.census import lists_its_macvlans  # A netns that is at its path needs none of this.

        if not chain.shows_on_master or chain.ifname not in record.inside:
            return False
        macs = [record.inside[chain.ifname][1]]
        listed = final.interface(chain.ifname) if final else None
        if listed:
            macs.append(listed.mac)
        masters = (delegate.master for delegate in chain.delegates if delegate.master)
        if not all(lists_its_macvlans(self._host, master) for master in masters):
            return False
        return not any(mac in self._macs_on_masters for mac in macs)

    @cached_property
    def census(self) -> Census:
        """The walk of all network namespaces that this search's questions share."""
        from ..host.census import Census  # Only a netns that isn't at its path needs it.

        return Census(self._host)

    def _open_at_path(self, record: Record, path: str, needs_census: Callable[[Record], bool]) -> Netns | None:
        """The record's netns, if it is at the given path or the recorded one."""
        try:
            netns = find_netns(record, path)
        except CniError:
            if not needs_census(record):
                raise
            return None  # The census says whether a path that can't be opened matters.
        return None if netns and self._is_anothers(record, netns) else netns

    def _search(self, record: Record) -> tuple[Netns | None, Evidence]:
        """Look for a record's netns in the census. Returns it if it was found, and the evidence either way."""
        origin = record.origin
        if not origin.netns or not self.shares_host(record):
            return None, Evidence()
        census = self.census
        inode, cookie = origin.netns
        thorough = census.has_view(origin.mount_ns, origin.pid_ns) and not census.unread
        netns = census.open(inode)
        if not netns:
            in_doubt = inode in census.closed
        elif self._is_anothers(record, netns):
            in_doubt = False
        elif not is_recorded(record, netns):
            # Without a cookie, an interface that was deleted can look just like an inode number that was reused.
            in_doubt = cookie is None
        elif thorough and not census.is_held(inode):  # Only dhcp's daemon has it, and that doesn't count.
            return netns, Evidence(thorough=True)
        else:
            return netns, _evidence_in(record, netns)
        if thorough and not in_doubt:
            return None, Evidence(thorough=True)
        return None, Evidence(trace_on_host=self._has_host_end(record) or bool(self._listed_macs(record)))

    def _is_anothers(self, record: Record, netns: Netns) -> bool:
        """Whether the netns that has the record's inode number is provably another container's.

        This is for kernels whose namespaces have no cookie. With one it is always false.
        """
        if netns.cookie is not None and record.origin.netns and record.origin.netns[1] is not None:
            return False
        ips = addresses_in(netns)
        residents = [
            claimant
            for claimant in self._store.claimants(*ips, but=record.attachment)
            if isinstance(claimant, Record)
            and claimant.attachment.container_id != record.attachment.container_id
            and is_recorded(claimant, netns)
        ]
        if is_recorded(record, netns):  # Two containers can be given one MAC in turn, or share a netns.
            ifnames = record.inside.keys() - {"lo"}
            rivals = (resident for resident in residents if resident.inside.keys() & ifnames)
            return any(rival.seniority > record.seniority or not record.ips & ips for rival in rivals)
        # A veth doesn't outlive its peer, and a netns doesn't give an index out twice.
        veth_names = (chain.ifname for chain in record.chains if chain.veths)
        indexes = (record.inside[name][0] for name in veth_names if name in record.inside)
        return bool(residents) or (any(map(netns.name, indexes)) and not self._has_host_end(record))

    def _evidence_across_boots(self, record: Record) -> Evidence:
        """The evidence for a record whose boot ID isn't ours, which usually means that it is dead.

        But a container, such as a toolbox on the host's network, can have a boot ID of its own.
        """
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
        """Whether one of the record's veths is still on the host, under its recorded name and index."""
        ends = {name for chain in record.chains for name in chain.veths}
        if record.link:
            from ..hostlink.policy import Names  # Most attachments have no host link.

            ends.add(Names(record.attachment).host_end)
        return any(self._host.index(name) == index for name, (index, _) in record.outside.items() if name in ends)

    def _listed_macs(self, record: Record) -> list[str]:
        """Those MACs of the record's interfaces that a master on the host still lists.

        One that is the master's own doesn't count. It may be listed for another reason, as when that is a bridge's
        port.
        """
        shared = {chain.ifname for chain in record.chains if chain.has(known.HAS_MASTERS_MAC)}
        return [mac for name, (_, mac) in record.inside.items() if name not in shared and mac in self._macs_on_masters]

    @cached_property
    def _macs_on_masters(self) -> Collection[str]:
        """The MACs that the host's interfaces list for their macvlans."""
        from ..host.census import macs_on_masters  # A netns that is at its path needs none of this.

        return macs_on_masters(self._host)

    @cached_property
    def _last_users(self) -> dict[str, object]:
        """For each MAC, the attachment that was given it last."""
        records = (record for record in self._store.all() if isinstance(record, Record))
        ordered = sorted(records, key=_order_across_boots)
        return {mac: record.attachment for record in ordered for _, mac in record.inside.values()}


def _order_across_boots(record: Record) -> tuple[bool, tuple[float, float]]:
    """A key that sorts records from the oldest. Only the time of day can compare those of earlier boots."""
    if record.origin.boot_id == boot_id():
        return True, record.seniority
    return False, (0, record.created)


def _has_own_mac(entry: Record) -> bool:
    """Whether a cache entry's MAC was drawn at random. One that was asked for may be a successor's now.

    So may its address.
    """
    return not entry.chains[0].asks_for_a_mac(entry.cni_args)


def _has_interface(netns: Netns, chain: Chain, mac: str) -> bool:
    """Whether a netns has a cached chain's interface: one of its name and MAC, and where need be its address.

    A MAC may be its master's, or be given to one container after another. gVisor leaves no address to go by.
    """
    if netns.is_own or netns.mac(chain.ifname) != mac:
        return False
    if chain.veths or not chain.addresses:
        return True
    ips = addresses_in(netns)
    return bool(ips & chain.ips) or not (ips or chain.has(known.HAS_MASTERS_MAC))


def _evidence_in(record: Record, netns: Netns) -> Evidence:
    """The evidence for a record whose netns was found: which of its interfaces are still there."""
    return Evidence(indexes=frozenset(index for index, _ in record.inside.values() if netns.name(index)))
