"""What is to be torn down, and what was observed of it and of the node, as plain values. Pure.

`observe` gives the plan one `Facts` for each `Target`, and one `Node`. The functions here derive what both of them
need from those. *Inside* is the container's netns, and *outside* is the host's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from ..config.chains import Chain
from ..known import plugins as known
from ..known.runtimes import LEASE_FOLDERS
from ..objects.kind import Kind
from ..objects.owner import Lease, Mark, Owner, lease_folder
from ..objects.sweep import HostListing
from ..records.model import ATTACHED, Record
from ..spec.addresses import Use
from ..spec.errors import CniError
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import value

IndexAndMac = tuple[int, str]


class Cause(Enum):
    """Why a target is to go."""

    DEL = auto()  # The runtime has asked.
    ROLLBACK = auto()  # Its ADD has failed.
    REPLACED = auto()  # An ADD takes its place.
    UNLISTED = auto()  # A list of the living lacks it.
    ABANDONED = auto()  # Nobody has asked, so it goes only if it is provably dead or half made.
    CUT = auto()  # Uninstalling, which takes its host link alone.
    CUT_BY_FORCE = auto()  # The same, even if the link is up.


# The runtime's own call for this attachment. Only these take a live one.
RUNTIMES_OWN = (Cause.DEL, Cause.ROLLBACK, Cause.REPLACED)


class Source(Enum):
    """What a target is known from."""

    RECORD = auto()
    STDIN = auto()  # A config, as it has no record that may be touched.
    DAMAGED = auto()  # A config, as its record is damaged.
    MARKS = auto()  # The marks on its rules and leases.


class State(Enum):
    """Whether an attachment is alive."""

    LIVE = auto()  # Its ADD finished, and an interface of its is in a netns that is alive.
    DETACHED = auto()  # Its ADD finished and its netns is alive, but its interfaces are gone.
    PARTIAL = auto()  # Its netns is alive, and its ADD or teardown didn't finish.
    DEAD = auto()  # Nothing holds its netns any more.
    UNKNOWN = auto()  # Its netns can't be seen from here, and may be alive.


@value
class Leak:
    """What was found under one mark that no record explains."""

    mark: Mark
    chains: frozenset[str] = frozenset()
    ips: frozenset[str] = frozenset()
    alone: frozenset[str] = frozenset()  # Those of its addresses that nothing which stays is known to have.
    folders: tuple[str, ...] = ()  # Where its network's leases are.
    leases: tuple[Lease, ...] = ()  # Those that are to go with it.
    owns_ifb: bool = False  # No mark that stays would give its shaping device the same name.
    passed_on: bool = False  # Its addresses are leased to others, who are known to be live.
    shared: bool = False  # Its container has started again, so only the rules that name its addresses are its own.


@value
class Target:
    """One thing to tear down. Unless `source` is RECORD, `record` was pieced together, and is never saved."""

    attachment: Attachment
    cause: Cause
    source: Source
    record: Record | None = None
    leak: Leak | None = None  # With neither, it is a host link that is known by its mark.
    netns: str = ""  # The path that the runtime gave.
    previous: Result | None = None  # Its prevResult.
    since: float = float("inf")  # What began after this moment can't have been on the caller's list.
    since_uptime: float = float("inf")  # The same moment as the host's uptime. Records have that, and files don't.
    only_rules: bool = False  # Its host ports are wanted, and nobody can wait for its delegates. The record stays.

    @property
    def only_link(self) -> bool:
        """Whether only its host link is to go, and all else is to stay."""
        return self.cause in (Cause.CUT, Cause.CUT_BY_FORCE)

    def __str__(self) -> str:
        """What messages call the target: its attachment, that one's host link, or what a leak's rules name."""
        if not self.leak:
            return str(self.attachment) if self.record and not self.only_link else f"the host link of {self.attachment}"
        mark = self.leak.mark
        if not mark.container_id:
            return f"the ownerless lease {self.leak.leases[0].path}"
        parts = []
        if self.leak.chains:
            parts.append("rules")
        if self.leak.leases:
            parts.append("leases")
        return f"the {' and '.join(parts)} of {mark.network or '?'}/{mark.container_id}{'...' if mark.cut else ''}"


@value
class HostEnd:
    """The name and MAC that a target's host link has on the host, and the MAC of its end in the container."""

    name: str
    mac: str
    peer_mac: str


@value
class Facts:
    """What was observed of one target."""

    target: Target
    state: State
    # The interfaces, by name, of its recorded netns, or without a record of the given one. None if that is gone.
    inside: Mapping[str, IndexAndMac] | None = None
    at_given_path: bool = False  # The runtime will hand that netns to the other plugins of the conflist.
    addresses_inside: tuple[tuple[str, int], ...] = ()  # Each with its interface's index. Read only if they may matter.
    outside: Mapping[str, IndexAndMac] = {}  # Those of the host's links that it may have made.
    host_end: HostEnd | None = None  # If it may have a host link.
    same_boot: bool = True
    same_host: bool = True
    siblings: tuple[Chain, ...] = ()  # The chains of the container's other attachments, host links included.
    leases: tuple[Lease, ...] = ()  # The container's on its networks, and any that can't be read.
    # The plugins before us, as far as the runtime's cache names them. None if there are none, or a DEL will reach them.
    before_us: Chain | None = None
    claims: frozenset[str] = frozenset()  # The addresses and ports that are claimed for it.
    unknown: tuple[CniError, ...] = ()  # Why `siblings` or `leases` may be incomplete.


@value
class Holders:
    """Who has an address."""

    ip: str
    claimants: tuple[Record, ...] = ()
    leases: tuple[Lease, ...] = ()  # On any network.
    uses: frozenset[Use] = frozenset()  # Empty if no census was taken.
    unknown: CniError | None = None  # Why `claimants` or `leases` may be incomplete.


@value
class Node:
    """What was observed for all targets together."""

    listing: HostListing
    holders: Mapping[str, Holders]  # By address.
    kinds: tuple[Kind, ...]  # All the kinds of object that the stock plugins make.
    boot_id: str = ""
    lease_folders: frozenset[str] = frozenset()  # Those that exist.
    firewalld: bool = False  # It may be running.

    def holders_of(self, ip: str) -> Holders:
        """Who has an address. Nobody, if it wasn't observed."""
        return self.holders.get(ip) or Holders(ip)


@value
class Evidence:
    """What a search for a record's netns found."""

    same_boot: bool = True  # As far as can be told.
    indexes: frozenset[int] | None = None  # Of the recorded interfaces that are in it, if it was found.
    thorough: bool = False  # The search saw all that the ADD did, and nothing that it couldn't rule out.
    trace_on_host: bool = False  # The host has a veth or a MAC that can only be there while its interface is.


def judge(record: Record, seen: Evidence) -> State:
    """Whether a record's attachment is alive, given what the search for its netns found.

    This is the one answer, for every verb and command.
    """
    if seen.indexes is None:
        if seen.thorough or not (seen.same_boot or seen.trace_on_host):
            return State.DEAD
        return State.LIVE if seen.trace_on_host and record.state == ATTACHED else State.UNKNOWN
    if record.state != ATTACHED:
        return State.PARTIAL
    recorded = {index for name, (index, _) in record.inside.items() if name != "lo"}
    return State.LIVE if not recorded or recorded & seen.indexes else State.DETACHED


def chains_of(facts: Facts) -> tuple[Chain, ...]:
    """The chains to tear down for a target: those that its ADD may have started.

    After a power loss a record may be older than the last progress that was saved, so then all of them count.
    """
    record = facts.target.record
    if not record or facts.target.only_link:
        return ()
    return record.started_chains if facts.same_boot and facts.target.source == Source.RECORD else record.chains


def possible_kinds(chain: Chain, kinds: Sequence[Kind]) -> tuple[Kind, ...]:
    """Those of the kinds that a chain may have made. For an inherited interface, whose plugins aren't known, all."""
    return tuple(kind for kind in kinds if chain.inherited or kind.may_have(chain))


def named_addresses(owner: Owner, listing: HostListing, kinds: Sequence[Kind]) -> set[str]:
    """The addresses in those listed rules whose comments name an owner's network and container."""
    return {ip for kind in kinds for ip in kind.addresses(owner, listing)} - {""}


def inherited_folders(facts: Facts) -> list[str]:
    """Where the plugins before us may have left a lease: in the folder that their config names, or the usual ones."""
    if not facts.before_us:
        return []
    if facts.before_us.has(known.LEASES_IN_FILES):
        return [lease_folder(facts.before_us)]
    return [f"{root}/{facts.before_us.network}" for root in LEASE_FOLDERS]


def leased_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    """The addresses that host-local has leased to the target's container for this chain's network and ifname."""
    folder = lease_folder(chain)
    return frozenset(
        lease.ip
        for lease in facts.leases
        if lease.folder == folder
        and lease.container_id == facts.target.attachment.container_id
        and lease.ifname in (chain.ifname, "")
    )


def own_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    """A chain's addresses: those in its result, and those that are leased for it."""
    return chain.ips | leased_ips(facts, chain)


def unnoted_links(facts: Facts) -> dict[str, int]:
    """The indexes, by name, of the netns's interfaces that have a chain's ifname and no index in the record.

    An ADD can stop before it has noted an index. What has the name then is from that ADD, or from a later one.
    """
    record = facts.target.record
    if not record or facts.target.source != Source.RECORD or facts.target.cause == Cause.ROLLBACK:
        return {}
    names = {chain.ifname for chain in chains_of(facts)} - {"lo", *record.inside}
    return {name: index for name, (index, _) in (facts.inside or {}).items() if name in names}


def unnoted_ips(facts: Facts, chain: Chain) -> set[str]:
    """The addresses on the interface that has the chain's ifname, if the record has no index for that. Else empty."""
    unnoted = unnoted_links(facts).get(chain.ifname)
    return {ip for ip, index in facts.addresses_inside if index == unnoted}


def own_links(facts: Facts) -> dict[str, int]:
    """The indexes, by name, of those interfaces in the netns that may be the target's."""
    record = facts.target.record
    assert record
    recorded = {index for index, _ in record.inside.values()}
    return {
        name: index
        for name, (index, mac) in (facts.inside or {}).items()
        if index in recorded
        or (name in record.ifnames and name not in record.inside)
        or (facts.host_end and mac == facts.host_end.peer_mac)
    }


def leak_owner(leak: Leak) -> Owner:
    """The owner by which the kinds find a leak's objects."""
    mark = leak.mark
    return Owner(mark.network, mark.container_id, "", mark.digest, leak.ips, leak.shared, veths=frozenset())


def leak_kinds(leak: Leak, kinds: Sequence[Kind]) -> tuple[Kind, ...]:
    """Those of the kinds whose objects under a leak's mark are provably the leak's."""
    return tuple(kind for kind in kinds if _is_proved_by_mark(kind, leak))


def _is_proved_by_mark(kind: Kind, leak: Leak) -> bool:
    """Whether a leak's mark says enough to tell its objects of this kind from another container's."""
    if not leak.mark.network or not leak.mark.container_id:  # A lone native port mapping, or a lone lease.
        return kind.mark_may_lack_network and bool(leak.chains)
    if leak.shared:
        return kind.names_address and bool(leak.ips)
    if kind.needs_whole_id and leak.mark.cut:
        return False
    return leak.owns_ifb or not kind.name_may_collide
