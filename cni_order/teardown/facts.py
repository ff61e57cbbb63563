"""What is to be torn down, and what was observed of it and of the node, as plain values. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from ..config.chains import Chain
from ..known import plugins as known
from ..known.runtimes import LEASE_FOLDERS
from ..objects.kind import BANDWIDTH, FORWARDING, MASQUERADE, PORTS, SPOOFCHECK, kinds
from ..objects.owner import Lease, Mark, Owner, lease_folder
from ..objects.sweep import Listings
from ..records.model import ATTACHED, Record
from ..spec.addresses import Use
from ..spec.errors import CniError
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import value

IndexAndMac = tuple[int, str]  # Index and MAC.


class Cause(Enum):
    """Why a target is to go."""

    DEL = auto()
    ROLLBACK = auto()  # Its ADD has failed.
    REPLACED = auto()  # An ADD takes its place.
    UNLISTED = auto()  # A list of the living lacks it.
    ABANDONED = auto()  # For no more than what can be proved.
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
    LIVE = auto()  # Its ADD finished, and an interface of its is in a netns that is alive.
    DETACHED = auto()  # Its ADD finished and its netns is alive, but its interfaces are gone.
    PARTIAL = auto()  # Its netns is alive, and its ADD or teardown didn't finish.
    DEAD = auto()  # Nothing holds its netns any more.
    UNKNOWN = auto()


@value
class Leak:
    """What was found under one mark that no record explains."""

    mark: Mark
    chains: frozenset[str] = frozenset()
    ips: frozenset[str] = frozenset()
    alone: frozenset[str] = frozenset()  # Those of its addresses that nothing which stays is known to have.
    folders: tuple[str, ...] = ()  # Where its network's leases are.
    leases: tuple[Lease, ...] = ()  # Those that are to go with it.
    owns_ifb: bool = False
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
        return self.cause in (Cause.CUT, Cause.CUT_BY_FORCE)

    def __str__(self) -> str:
        if self.leak:
            mark = self.leak.mark
            what = " and ".join(["rules"] * bool(self.leak.chains) + ["leases"] * bool(self.leak.leases))
            if not mark.container_id:
                return f"the ownerless lease {self.leak.leases[0].path}"
            return f"the {what} of {mark.network or '?'}/{mark.container_id}{'...' if mark.cut else ''}"
        return str(self.attachment) if self.record and not self.only_link else f"the host link of {self.attachment}"


@value
class HostEnd:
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
    unknown: CniError | None = None


@value
class Node:
    """What was observed for all targets together."""

    listings: Listings
    holders: Mapping[str, Holders]
    boot_id: str = ""
    lease_folders: frozenset[str] = frozenset()  # Those that exist.
    firewalld: bool = False

    def of(self, ip: str) -> Holders:
        return self.holders.get(ip) or Holders(ip)


@value
class Evidence:
    """What a search for a record's netns found."""

    same_boot: bool = True  # As far as can be told.
    indexes: frozenset[int] | None = None  # Of the recorded interfaces that are in it, if it was found.
    thorough: bool = False  # The search saw all that the ADD did, and nothing that it couldn't rule out.
    trace_on_host: bool = False  # The host has a veth or a MAC that can only be there while its interface is.


def judge(record: Record, seen: Evidence) -> State:
    """Who is alive: the one answer, for every verb and command."""
    if seen.indexes is None:
        if seen.thorough or not (seen.same_boot or seen.trace_on_host):
            return State.DEAD
        return State.LIVE if seen.trace_on_host and record.state == ATTACHED else State.UNKNOWN
    if record.state != ATTACHED:
        return State.PARTIAL
    recorded = {index for name, (index, _) in record.inside.items() if name != "lo"}
    return State.LIVE if not recorded or recorded & seen.indexes else State.DETACHED


def chains_of(facts: Facts) -> tuple[Chain, ...]:
    """After a power loss, a record may be older than the last progress that was saved."""
    record = facts.target.record
    if not record or facts.target.only_link:
        return ()
    return record.started_chains if facts.same_boot and facts.target.source == Source.RECORD else record.chains


def possible_kinds(chain: Chain) -> frozenset[str]:
    return frozenset(name for name, kind in kinds().items() if chain.inherited or kind.may_have(chain))


def inherited_folders(facts: Facts) -> list[str]:
    """Where the plugins before us may have left a lease: in the folder that their config names, or the usual ones."""
    if not facts.before_us:
        return []
    if facts.before_us.has(known.LEASES_IN_FILES):
        return [lease_folder(facts.before_us)]
    return [f"{root}/{facts.before_us.network}" for root in LEASE_FOLDERS]


def leased_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    own = lease_folder(chain), facts.target.attachment.container_id
    return frozenset(
        one.ip for one in facts.leases if (one.folder, one.container_id) == own and one.ifname in (chain.ifname, "")
    )


def own_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    return chain.ips | leased_ips(facts, chain)


def unnoted_links(facts: Facts) -> dict[str, int]:
    """An ADD can stop before it has noted an index. What has the name then is from that ADD, or from a later one."""
    record = facts.target.record
    if not record or facts.target.source != Source.RECORD or facts.target.cause == Cause.ROLLBACK:
        return {}
    names = {chain.ifname for chain in chains_of(facts)} - {"lo", *record.inside}
    return {name: index for name, (index, _) in (facts.inside or {}).items() if name in names}


def own_links(facts: Facts) -> dict[str, int]:
    """Those interfaces of the netns that may be the target's."""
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
    mark = leak.mark
    return Owner(mark.network, mark.container_id, "", mark.digest, leak.ips, leak.shared, veths=frozenset())


def leak_kinds(leak: Leak) -> frozenset[str]:
    if not leak.mark.network or not leak.mark.container_id:  # A lone native port mapping, or a lone lease.
        return frozenset([PORTS] if leak.chains else [])
    if leak.shared:
        return frozenset([PORTS, FORWARDING, MASQUERADE] if leak.ips else [])
    unproved = {SPOOFCHECK: leak.mark.cut, BANDWIDTH: not leak.owns_ifb}
    return frozenset(name for name in kinds() if not unproved.get(name))
