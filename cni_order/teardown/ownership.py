"""Whether a target may go, and which interfaces, addresses and objects under its names are its own. Pure."""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import Enum, auto

from ..config.chains import Chain
from ..known import plugins as known
from ..objects.kind import BANDWIDTH, SPOOFCHECK, TUNING, kinds, named_addresses
from ..objects.owner import Lease, Owner, lease_folder, owner_of
from ..records.model import ATTACHED, Record
from ..spec.addresses import Use
from ..spec.errors import IO_FAILURE, CniError
from ..spec.value import replace, value
from .facts import (
    RUNTIMES_OWN,
    Cause,
    Facts,
    Holders,
    Leak,
    Node,
    Source,
    State,
    chains_of,
    inherited_folders,
    leak_kinds,
    leak_owner,
    leased_ips,
    own_ips,
    own_links,
    possible_kinds,
    unnoted_links,
)

LEASE_GRACE = 600
_NAMED_AFTER_IFNAME = (SPOOFCHECK, TUNING)  # And so whoever's has that name now.
IsOwnId = Callable[[str | None], bool]


@value
class Verdict:
    facts: Facts
    chains: tuple[Owned, ...] = ()
    unlinks: bool = False  # What its host link leaves is to be removed,
    host_end: int | None = None  # and first this.
    spared: str = ""  # Why nothing of it may be touched.
    failure: CniError | None = None  # The same, where that is for want of a fact.
    notes: tuple[str, ...] = ()


def decide(facts: Facts, node: Node) -> Verdict:
    target = facts.target
    if target.cause not in RUNTIMES_OWN:
        if reason := _reason_to_spare(facts):
            return Verdict(facts, spared=reason)
        if facts.unknown:
            return Verdict(facts, failure=facts.unknown[0])
    if target.leak:
        return _leak(facts, target.leak, node)
    verdict = _of_link(facts)
    for chain in chains_of(facts):
        owned, note = _owned_by(facts, chain, node)
        verdict = replace(verdict, notes=(*verdict.notes, note)) if note else verdict
        verdict = _with_owned(verdict, owned, node) if owned else verdict
        if verdict.spared:
            break
    return verdict


def _reason_to_spare(facts: Facts) -> str:
    target, record = facts.target, facts.target.record
    if target.cause == Cause.CUT_BY_FORCE:
        return ""
    if target.source != Source.RECORD or not record or target.cause == Cause.CUT:
        return "its host link is up" if facts.host_end and facts.host_end.name in facts.outside else ""
    if not facts.same_host:
        return "it was added in another network namespace than this one"
    if facts.state in (State.DEAD, State.PARTIAL):
        return ""
    if facts.state == State.LIVE:
        return "its interface is still in a live netns"
    if target.cause != Cause.UNLISTED:
        return "its netns can't be seen from here" if facts.state == State.UNKNOWN else "its netns is alive"
    return "its ADD ended after the list was made" if _ended_after_the_list(facts, record) else ""


def _ended_after_the_list(facts: Facts, record: Record) -> bool:
    if facts.same_boot and record.finished_uptime is not None:
        return record.finished_uptime >= facts.target.since_uptime
    return _is_recent(record.finished or 0, facts.target.since)


def _is_recent(moment: float, since: float) -> bool:
    """A time proves nothing, and only ever delays. One far ahead is from before the clock was set back."""
    return since <= moment <= since + 2 * LEASE_GRACE


def _of_link(facts: Facts) -> Verdict:
    if not facts.host_end:
        return Verdict(facts)
    name, there = facts.host_end.name, facts.outside.get(facts.host_end.name)
    if there and not _is_as_recorded(facts, facts.target.record, name, facts.host_end.mac):
        return Verdict(facts, notes=(f"leaving {name} and its rules: it is not the link that the ADD made",))
    return Verdict(facts, unlinks=True, host_end=there[0] if there else None)


def _with_owned(verdict: Verdict, owned: Owned, node: Node) -> Verdict:
    """Less what the same container has through another ADD."""
    facts, chain, own = verdict.facts, owned.chain, owned.owner.ips
    ips = own | named_addresses(owned.owner, node.listings)
    in_use = _in_later_use(facts, chain, ips, node)
    if reason := _reason_to_wait(facts, owned, in_use, node):
        return Verdict(facts, spared=reason)
    inside, leased = _inside_elsewhere(facts, chain), leased_ips(facts, chain)
    kept = in_use | {ip for ip in ips if ip in inside or _is_siblings(facts, owned, ip, node)}
    if leased & (in_use | inside) or (in_use and not leased):
        note = f"a later ADD of {chain.ifname} has {min(kept)}, and is not this one's to undo"
        owned = Owned(
            chain,
            owned.owner,
            owned.kinds - {*_NAMED_AFTER_IFNAME, BANDWIDTH},
            InterfaceState.SUPERSEDED,
            veths=owned.veths,
        )
        verdict = replace(verdict, notes=(*verdict.notes, note))
    if kept and not (chain.result and chain.result.interface(owned.owner.ifb, in_sandbox=False)):
        owned = owned.without(BANDWIDTH)
    owner = replace(owned.owner, ips=own - kept, shared=bool(kept), elsewhere=_leased_elsewhere(owned, node))
    return replace(verdict, chains=(*verdict.chains, replace(owned, owner=owner)))


def _reason_to_wait(facts: Facts, owned: Owned, in_use: frozenset[str], node: Node) -> str:
    """A record is given up for a later ADD only if a lease, and no other, says that the address is that ADD's."""
    target, own = facts.target, owned.owner.ips
    if target.cause in RUNTIMES_OWN:
        return ""
    if owned.has_interface and _may_be_from_later_add(facts, owned.chain):
        return f"nothing shows that its ADD made {owned.chain.ifname}, which has an address"
    for ip in sorted(in_use):
        leases = node.of(ip).leases
        plain = [lease.container_id for lease in leases] == [owned.owner.container_id]
        if target.source != Source.RECORD or doubt(node.of(ip)) or (ip in own and not plain):
            return f"its address {ip} is in use, and nothing shows that another container has it"
    unused = (lease for lease in facts.leases if lease.ip in own - in_use - owned.chain.ips)
    if facts.state != State.PARTIAL and any(_is_recent(lease.written, target.since) for lease in unused):
        return "it has just been given a lease"
    return ""


def _unnoted_ips(facts: Facts, chain: Chain) -> set[str]:
    unnoted = unnoted_links(facts).get(chain.ifname)
    return {ip for ip, index in facts.addresses_inside if index == unnoted}


def _is_from_another_network(facts: Facts, chain: Chain) -> bool:
    """The chain would have given its interface an address that is leased to it."""
    ips, leased = _unnoted_ips(facts, chain), chain.ips | {lease.ip for lease in facts.leases}
    return bool(ips) and not ips & leased and chain.is_stock and chain.has(known.LEASES_IN_FILES) and not facts.unknown


def _may_be_from_later_add(facts: Facts, chain: Chain) -> bool:
    """An unwrapped ADD of the same names gets the same lease, but seldom while this one's time was running."""
    record, ips = facts.target.record, _unnoted_ips(facts, chain)
    assert record
    in_time = {lease.ip for lease in facts.leases if lease.written <= record.created + record.timeout}
    return bool(ips) and not ips & (chain.ips | (in_time & leased_ips(facts, chain)))


def _leak(facts: Facts, leak: Leak, node: Node) -> Verdict:
    mark, owner, since = leak.mark, leak_owner(leak), facts.target.since
    if any(other.network == mark.network != "" or other.ips & leak.ips for other in facts.siblings):
        return Verdict(facts, spared="it has a record now")
    named = set() if leak.shared else named_addresses(owner, node.listings)  # It may have restarted since it was found.
    for ip in sorted(leak.ips | named):
        holders = node.of(ip)
        if not mark.container_id and holders.claimants:
            return Verdict(facts, spared=f"a record has {ip}")
        if any(mark.names(record.attachment.container_id) for record in holders.claimants):
            return Verdict(facts, spared="it has a record now")
        if _is_in_use_by(facts, node, ip, leak.folders, mark.names, ()):
            return Verdict(facts, spared="its address is in use")
        if (error := doubt(holders)) and leak.leases:
            return Verdict(facts, failure=error)
    current = (lease for ip in leak.ips for lease in node.of(ip).leases if lease.folder in leak.folders)
    if any(
        (lease in leak.leases or mark.names(lease.container_id)) and _is_recent(lease.written, since)
        for lease in current
    ):
        return Verdict(facts, spared="its lease is too recent to judge")
    return Verdict(facts, (Owned(Chain("", mark.network), owner, leak_kinds(leak)),))


class InterfaceState(Enum):
    """Where a chain's interface is."""

    PRESENT = auto()  # In the netns.
    FOLLOWED = auto()  # In the netns, for a plugin whose DEL comes after ours.
    MISSING = auto()  # Not in the netns.
    GONE = auto()  # Out of reach: the netns is gone, or another interface has the name.
    SUPERSEDED = auto()  # Gone, and its delegates' DEL would undo a later ADD with the same names.


@value
class Owned:
    """What one chain may touch."""

    chain: Chain
    owner: Owner
    kinds: frozenset[str]
    interface: InterfaceState = InterfaceState.GONE
    index: int | None = None  # Of its interface, even if that was renamed, if it is proved to be a stock plugin's.
    veths: tuple[int, ...] = ()

    def without(self, *names: str) -> Owned:
        return replace(self, kinds=self.kinds.difference(names))

    @property
    def has_rules(self) -> bool:
        return any(kinds()[name].has_rules for name in self.kinds)

    @property
    def has_interface(self) -> bool:
        return self.interface in (InterfaceState.PRESENT, InterfaceState.FOLLOWED)

    @property
    def has_netns(self) -> bool:
        return self.has_interface or self.interface == InterfaceState.MISSING


def _owned_by(facts: Facts, chain: Chain, node: Node) -> tuple[Owned | None, str]:
    """With a note on what is left, if anything is."""
    record = facts.target.record
    assert record
    if facts.target.source == Source.RECORD:
        return _recorded(facts, record, chain), ""
    return _unrecorded(facts, record, chain, node)


def _recorded(facts: Facts, record: Record, chain: Chain) -> Owned:
    target, there, recorded = facts.target, (facts.inside or {}).get(chain.ifname), record.inside.get(chain.ifname)
    if there and recorded:
        taken = there[0] != recorded[0]
    else:
        taken = _sibling_has_ifname(facts, chain) or _is_from_another_network(facts, chain)
    # The plugins before us have just run again for this attachment, and what they made is to stay.
    successor = target.previous if target.cause == Cause.REPLACED and chain.inherited else None
    if facts.inside is None or (there and taken) or successor:
        interface = InterfaceState.GONE
    elif there:
        interface = (
            InterfaceState.FOLLOWED
            if chain.inherited and facts.at_given_path and target.cause != Cause.REPLACED
            else InterfaceState.PRESENT
        )
    else:
        interface = InterfaceState.MISSING
    veths = {
        name: facts.outside[name][0]
        for name, mac in chain.veths.items()
        if _is_as_recorded(facts, record, name, mac) and not (successor and successor.interface(name, in_sandbox=False))
    }
    owned = _owned(facts, chain, interface, veths, owns_ifname=not taken and not successor, ran=not successor)
    if owned.owner.ifb in record.outside and not _is_as_recorded(facts, record, owned.owner.ifb, ""):
        owned = owned.without(BANDWIDTH)
    if target.cause == Cause.ROLLBACK and chain.inherited:  # What the plugins before us made is for the runtime's DEL.
        return Owned(
            chain, owned.owner, owned.kinds & {BANDWIDTH} if chain.has(known.SHAPES) else frozenset(), interface
        )
    if chain.inherited or not chain.has(known.MAKES_INTERFACE) or chain.has(known.TAKES_A_DEVICE):
        return owned
    if there and not taken:
        return replace(owned, index=there[0]) if chain.has(known.MAKES_VETH) or chain.has(known.ON_A_MASTER) else owned
    renamed = recorded in (facts.inside or {}).values()  # Its plugin's DEL would take it for gone.
    return replace(owned, index=recorded[0]) if recorded and renamed else owned


def _is_as_recorded(facts: Facts, record: Record | None, name: str, mac: str) -> bool:
    there, recorded = facts.outside.get(name), record and record.outside.get(name)
    return facts.same_boot and there is not None and (there[0] == recorded[0] if recorded else there[1] == mac)


def _unrecorded(facts: Facts, record: Record, chain: Chain, node: Node) -> tuple[Owned | None, str]:
    """The ADD may have been refused, this may be a second DEL, or the container may be older than the wrapping."""
    target, there = facts.target, (facts.inside or {}).get(chain.ifname)
    damaged, first = target.source == Source.DAMAGED, chain.ifname == target.attachment.ifname
    listed = chain.result and chain.result.interface(chain.ifname)
    proved = bool(listed and there and listed.mac == there[1])
    if there and (damaged or (first and not chain.named)):  # Else the lease may be another network's.
        proved |= _has_leased_address(facts, chain, there[0], node)
    if _sibling_has_ifname(facts, chain):
        return None, f"leaving {chain.ifname} alone: it belongs to another attachment"
    if there and not proved and not damaged and (chain.named or not first):
        # Its lease may be in use, under a name that other networks share.
        return None, f"leaving {chain.ifname} alone: nothing shows that it is this attachment's"
    leased = bool(leased_ips(facts, chain))
    ran = damaged or leased or bool(listed) or (first and chain.result is not None)
    chain = replace(chain, added=len(chain.delegates) if ran else 0)
    # In chained mode we touch nothing in the netns, but must know whether the plugins after us will.
    interface = (
        InterfaceState.FOLLOWED
        if there and not chain.delegates
        else InterfaceState.PRESENT
        if proved
        else InterfaceState.GONE
    )
    # A merged result doesn't say which host end is whose, so they go only with the whole netns.
    ends = chain.veths.items() if facts.inside is None else ()
    veths = {name: facts.outside[name][0] for name, mac in ends if _is_as_recorded(facts, record, name, mac)}
    owned = _owned(facts, chain, interface, veths, owns_ifname=proved or not there or damaged or leased, ran=ran)
    stays = there and interface == InterfaceState.GONE and chain.ifname != "lo"
    return owned, f"{chain.ifname} stays in the netns, with its address: no prevResult has its MAC" if stays else ""


def _has_leased_address(facts: Facts, chain: Chain, index: int, node: Node) -> bool:
    """Whether an interface has an address that is leased for this chain, and to nobody else on any network."""
    own = (node.of(ip) for ip in leased_ips(facts, chain) if (ip, index) in facts.addresses_inside)
    return any(len(holders.leases) == 1 and not holders.claimants and not holders.unknown for holders in own)


def _owned(
    facts: Facts, chain: Chain, interface: InterfaceState, veths: dict[str, int], *, owns_ifname: bool, ran: bool
) -> Owned:
    target = facts.target
    sure = interface == InterfaceState.PRESENT or (target.cause in RUNTIMES_OWN and not veths and owns_ifname)
    owner = replace(
        owner_of(target.attachment.container_id, chain),
        ips=own_ips(facts, chain),
        veths=None if sure else frozenset(veths),
    )
    owned = Owned(chain, owner, possible_kinds(chain), interface)
    # Names can collide, so a device is the chain's only if it is in its result, or the ADD may have been cut short.
    listed = chain.result and chain.result.interface(owner.ifb, in_sandbox=False)
    unfinished = chain.added < len(chain.delegates) or target.source != Source.RECORD
    alone = not any(other.network == chain.network for other in facts.siblings)
    owns_ifb = ran and (listed or (chain.has(known.SHAPES) and unfinished and alone))
    if (
        interface == InterfaceState.FOLLOWED
    ):  # A device is left to the plugins that follow, unless one of our delegates made it.
        owns_ifb, owns_ifname, veths = owns_ifb and chain.has(known.SHAPES), False, {}
    unproved = (*(() if owns_ifname else _NAMED_AFTER_IFNAME), *(() if owns_ifb else [BANDWIDTH]))
    return replace(owned.without(*unproved), veths=tuple(veths.values()))


def _sibling_has_ifname(facts: Facts, chain: Chain) -> bool:
    return any(other.ifname == chain.ifname != "lo" for other in facts.siblings)


def _in_later_use(facts: Facts, chain: Chain, ips: frozenset[str], node: Node) -> frozenset[str]:
    """The addresses that the census found to be this container's, in a later life or on another interface."""
    record = facts.target.record
    assert record
    folder, container_id = lease_folder(chain), record.attachment.container_id
    own = {(record.origin.netns, index) for index in own_links(facts).values() if record.origin.netns}
    unread = {lease.ip for lease in facts.leases if lease.folder == folder and lease.container_id is None}
    candidates = ips | unread | (facts.claims if facts.target.source == Source.DAMAGED else frozenset())
    return frozenset(
        ip
        for ip in candidates
        if _is_in_use_by(facts, node, ip, [folder], lambda one: one == container_id, own)
        and not _is_given_to_sibling(facts, chain, ip)
    )


def _is_siblings(facts: Facts, owned: Owned, ip: str, node: Node) -> bool:
    """Whether the container has an address through another attachment."""
    target, chain = facts.target, owned.chain
    if target.cause == Cause.REPLACED and chain.inherited and target.previous and ip in target.previous.ips:
        return True
    if _is_given_to_sibling(facts, chain, ip):
        return True
    lease = lease_in(node.of(ip), [lease_folder(chain)])
    doubtful = facts.unknown or (lease and lease.container_id is None)
    return ip not in owned.owner.ips and bool(doubtful or any(one.network == chain.network for one in facts.siblings))


def _is_given_to_sibling(facts: Facts, chain: Chain, ip: str) -> bool:
    own = (lease_folder(chain), ip, facts.target.attachment.container_id)
    return any(ip in other.ips for other in facts.siblings) or any(
        (one.folder, one.ip, one.container_id) == own and one.ifname not in (chain.ifname, "") for one in facts.leases
    )


def _inside_elsewhere(facts: Facts, chain: Chain) -> frozenset[str]:
    """The addresses that other ADDs gave to the netns's other interfaces.

    A container may move its address, as to a bridge of its own. Only an ADD of the same ifname can have the same lease.
    """
    ours, leased = set(own_links(facts).values()), leased_ips(facts, chain)
    namesake, _ = (facts.inside or {}).get(chain.ifname, (0, ""))
    return frozenset(
        ip for ip, index in facts.addresses_inside if index not in ours and (index == namesake or ip not in leased)
    )


def _leased_elsewhere(owned: Owned, node: Node) -> frozenset[str]:
    """Those of a chain's addresses that the container has leased on another network too."""
    chain, owner = owned.chain, owned.owner
    if not (chain.is_stock or chain.has(known.LEASES_IN_FILES)):
        return frozenset()  # A plugin that we don't know may lease under another network's name.
    leases = (lease for ip in owner.ips for lease in node.of(ip).leases if lease.folder != lease_folder(chain))
    return frozenset(lease.ip for lease in leases if lease.container_id == owner.container_id)


def lease_in(holders: Holders, folders: Collection[str]) -> Lease | None:
    return next((lease for lease in holders.leases if lease.folder in folders), None)


def _is_in_use_by(
    facts: Facts, node: Node, ip: str, folders: Collection[str], is_own_id: IsOwnId, own: Collection[Use]
) -> bool:
    """Whether the census found an address where it may be this container's, but for the interfaces in `own`.

    A record of another container explains one use of it, and so does a lease of the network that names another.
    """
    holders, attachment = node.of(ip), facts.target.attachment
    used = {use[0] for use in holders.uses}
    explained = {
        record.origin.netns
        for record in holders.claimants
        if record.origin.boot_id == node.boot_id
        and record.attachment != attachment
        and not is_own_id(record.attachment.container_id)
    }
    namespaces = {use[0] for use in holders.uses if use[0] not in explained and use not in own}
    lease = lease_in(holders, folders)
    anothers = lease and lease.container_id and not any(is_own_id(one.container_id) for one in holders.leases)
    ids = {record.attachment.container_id for record in holders.claimants if record.origin.netns in used}
    return len(namespaces) > (1 if lease and anothers and lease.container_id not in ids else 0)


def doubt(holders: Holders) -> CniError | None:
    """Why it isn't known who holds an address."""
    unread = (
        CniError(IO_FAILURE, f"can't read the lease {one.path}") for one in holders.leases if one.container_id is None
    )
    return holders.unknown or next(unread, None)


def held_by_another(
    facts: Facts, holders: Holders, is_own_id: IsOwnId, going: Collection[object], trait: known.Trait
) -> bool:
    """Whether objects that name only this address may be another's. `going` are attachments and IDs that go with it.

    A holder whose record shows that it has no plugin with `trait` doesn't count: it would never remove what we leave.
    """
    record = facts.target.record
    others = [one for one in holders.claimants if one.attachment not in going]
    recorded = {one.origin.netns for one in (*holders.claimants, *([record] if record else []))}
    ids = {one.attachment.container_id for one in holders.claimants}
    return (
        bool(doubt(holders))
        or any(chain.may_have(trait) for one in others for chain in one.chains if holders.ip in chain.ips)
        or any(use[0] not in recorded for use in holders.uses)
        or any(
            not is_own_id(one.container_id) and one.container_id not in ids and one.container_id not in going
            for one in holders.leases
            if one.container_id or not record  # A power cut can empty the one that its record's ADD wrote.
        )
    )


def inherited_leases(facts: Facts, owned: Owned, holders: Holders) -> list[Lease]:
    """An address's leases that a plugin before us took for the target, and that no DEL will come to release."""
    record = facts.target.record
    has_ended = facts.state == State.DEAD or (facts.target.cause == Cause.UNLISTED and facts.state != State.PARTIAL)
    if not record or not has_ended or not owned.chain.inherited or owned.interface == InterfaceState.SUPERSEDED:
        return []
    return [
        lease
        for lease in holders.leases
        if lease.folder in inherited_folders(facts)
        and lease.container_id == record.attachment.container_id
        and lease.ifname in (owned.chain.ifname, "")
        # After a DEL has begun, or a reboot has emptied its folder, it may be that of the container's next ADD.
        and ((record.state == ATTACHED and facts.same_boot) or lease.written <= (record.finished or record.created))
    ]


def emptied_leases(facts: Facts, holders: Holders, folder: str, going: Collection[object]) -> list[Lease]:
    """An address's lease that names nobody, if nobody else is known to have that address."""
    own = facts.target.record and facts.target.record.origin.netns
    taken = any(one.attachment not in going for one in holders.claimants) or any(u[0] != own for u in holders.uses)
    return [one for one in holders.leases if (one.folder, one.container_id) == (folder, "") and not taken]
