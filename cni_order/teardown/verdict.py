"""Whether a target may go, and what of it. Pure.

The runtime's own call takes its attachment, alive or not. Any other caller takes only what is provably dead. Neither
takes what the same container has through another ADD: a sibling attachment, or a later life under the same names.
"""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..objects.owner import lease_folder
from ..records.model import Record
from ..spec.errors import CniError
from ..spec.value import replace, value
from .facts import (
    RUNTIMES_OWN,
    Cause,
    Facts,
    Leak,
    Node,
    Source,
    State,
    chains_of,
    leak_kinds,
    leak_owner,
    leased_ips,
    named_addresses,
    own_links,
    unnoted_ips,
)
from .holders import lease_in, may_be_in_own_use, why_holder_is_unknown
from .ownership import InterfaceState, Owned, is_as_recorded_on_host, owned_with_record, owned_without_record

LEASE_GRACE = 600  # Seconds for which a new lease may belong to an ADD that is still running.


@value
class Verdict:
    """What may be done to one target."""

    facts: Facts
    chains: tuple[Owned, ...] = ()
    removes_link: bool = False  # Its host link's rules and routing are to be removed.
    host_end: int | None = None  # The index of its host link's end on the host, which must go before those.
    spared: str = ""  # Why nothing of it may be touched.
    failure: CniError | None = None  # Set if nothing of it may be touched because something couldn't be read.
    notes: tuple[str, ...] = ()


def decide(facts: Facts, node: Node) -> Verdict:
    """Whether a target may be torn down and, if so, what its host link and each of its chains may touch."""
    target = facts.target
    if target.cause not in RUNTIMES_OWN:
        if reason := _reason_to_spare(facts):
            return Verdict(facts, spared=reason)
        if facts.unknown:
            return Verdict(facts, failure=facts.unknown[0])
    if target.leak:
        return _verdict_on_leak(facts, target.leak, node)
    verdict = _verdict_on_link(facts)
    for chain in chains_of(facts):
        verdict = _with_chain(verdict, chain, node)
        if verdict.spared:
            break
    return verdict


def _reason_to_spare(facts: Facts) -> str:
    """Why a target that its runtime didn't ask to remove may still be alive. Empty if it may go."""
    target = facts.target
    if target.cause == Cause.CUT_BY_FORCE:
        return ""
    if target.source != Source.RECORD or not target.record or target.cause == Cause.CUT:
        return "its host link is up" if facts.host_end and facts.host_end.name in facts.outside else ""
    if not facts.same_host:
        return "it was added in another network namespace than this one"
    if facts.state in (State.DEAD, State.PARTIAL):
        return ""
    if facts.state == State.LIVE:
        return "its interface is still in a live netns"
    if target.cause != Cause.UNLISTED:
        return "its netns can't be seen from here" if facts.state == State.UNKNOWN else "its netns is alive"
    return "its ADD ended after the list was made" if _ended_after_the_list(facts, target.record) else ""


def _ended_after_the_list(facts: Facts, record: Record) -> bool:
    """Whether the record's ADD finished too late to be on the caller's list of live containers."""
    if facts.same_boot and record.finished_uptime is not None:
        return record.finished_uptime >= facts.target.since_uptime
    return _is_recent(record.finished or 0, facts.target.since)


def _is_recent(moment: float, since: float) -> bool:
    """Whether a time of day is at or shortly after `since`. One far ahead is from before the clock was set back.

    A time proves nothing, and only ever delays a teardown.
    """
    return since <= moment <= since + 2 * LEASE_GRACE


def _verdict_on_leak(facts: Facts, leak: Leak, node: Node) -> Verdict:
    """Whether the rules and leases under a mark that no record explains may go: only if nothing shows a live owner."""
    mark = leak.mark
    owner = leak_owner(leak)
    for sibling in facts.siblings:
        if (mark.network and sibling.network == mark.network) or sibling.ips & leak.ips:
            return Verdict(facts, spared="it has a record now")
    ips = leak.ips
    if not leak.shared:  # It may have restarted, on another address, since it was found.
        ips |= named_addresses(owner, node.listing, node.kinds)
    for ip in sorted(ips):
        holders = node.holders_of(ip)
        if not mark.container_id and holders.claimants:
            return Verdict(facts, spared=f"a record has {ip}")
        if any(mark.names(record.attachment.container_id) for record in holders.claimants):
            return Verdict(facts, spared="it has a record now")
        if may_be_in_own_use(facts, node, ip, leak.folders, mark.names, ignored=()):
            return Verdict(facts, spared="its address is in use")
        error = why_holder_is_unknown(holders)
        if error and leak.leases:
            return Verdict(facts, failure=error)
    if _has_recent_lease(leak, node, facts.target.since):
        return Verdict(facts, spared="its lease is too recent to judge")
    return Verdict(facts, (Owned(Chain("", mark.network), owner, leak_kinds(leak, node.kinds)),))


def _has_recent_lease(leak: Leak, node: Node, since: float) -> bool:
    """Whether a lease of the leak's was written so lately that its ADD may still be running."""
    leases = (lease for ip in leak.ips for lease in node.holders_of(ip).leases if lease.folder in leak.folders)
    own_leases = (lease for lease in leases if lease in leak.leases or leak.mark.names(lease.container_id))
    return any(_is_recent(lease.written, since) for lease in own_leases)


def _verdict_on_link(facts: Facts) -> Verdict:
    """A verdict that covers only the target's host link. That stays if another link has taken its name."""
    if not facts.host_end:
        return Verdict(facts)
    name = facts.host_end.name
    if name not in facts.outside:
        return Verdict(facts, removes_link=True)
    if not is_as_recorded_on_host(facts, name, facts.host_end.mac):
        return Verdict(facts, notes=(f"leaving {name} and its rules: it is not the link that the ADD made",))
    return Verdict(facts, removes_link=True, host_end=facts.outside[name][0])


def _with_chain(verdict: Verdict, chain: Chain, node: Node) -> Verdict:
    """The verdict, extended by what one more chain may touch. That chain may also spare the whole target."""
    facts = verdict.facts
    assert facts.target.record
    if facts.target.source == Source.RECORD:
        return _with_owned(verdict, owned_with_record(facts, facts.target.record, chain, node), node)
    owned, note = owned_without_record(facts, chain, node)
    if note:
        verdict = replace(verdict, notes=(*verdict.notes, note))
    return _with_owned(verdict, owned, node) if owned else verdict


def _with_owned(verdict: Verdict, owned: Owned, node: Node) -> Verdict:
    """The verdict, extended by a chain's objects, except those that the container has through another ADD."""
    facts = verdict.facts
    chain = owned.chain
    ips = owned.owner.ips | named_addresses(owned.owner, node.listing, node.kinds)
    in_later_use = _addresses_in_later_use(facts, chain, ips, node)
    if reason := _reason_to_wait(facts, owned, in_later_use, node):
        return Verdict(facts, spared=reason)
    on_other_interfaces = _addresses_on_other_interfaces(facts, chain)
    kept = in_later_use | {ip for ip in ips if ip in on_other_interfaces or _may_be_a_siblings(facts, owned, ip, node)}
    leased = leased_ips(facts, chain)
    if leased & (in_later_use | on_other_interfaces) or (in_later_use and not leased):
        note = f"a later ADD of {chain.ifname} has {min(kept)}, and is not this one's to undo"
        verdict = replace(verdict, notes=(*verdict.notes, note))
        owned = replace(owned.without_ifname().without_ifb(), interface=InterfaceState.SUPERSEDED, index=None)
    if kept and not (chain.result and chain.result.interface(owned.owner.ifb, in_sandbox=False)):
        owned = owned.without_ifb()
    elsewhere = _addresses_leased_elsewhere(owned, node)
    owner = replace(owned.owner, ips=owned.owner.ips - kept, shared=bool(kept), elsewhere=elsewhere)
    return replace(verdict, chains=(*verdict.chains, replace(owned, owner=owner)))


def _reason_to_wait(facts: Facts, owned: Owned, in_later_use: frozenset[str], node: Node) -> str:
    """Why a chain can't yet be told apart from a later ADD of its container. Empty if it can, or the runtime asks.

    A record is given up for a later ADD only if a lease, and no other, says that the address is that ADD's.
    """
    target = facts.target
    if target.cause in RUNTIMES_OWN:
        return ""
    if owned.has_interface and _may_be_from_later_add(facts, owned.chain):
        return f"nothing shows that its ADD made {owned.chain.ifname}, which has an address"
    for ip in sorted(in_later_use):
        holders = node.holders_of(ip)
        is_sole_lessee = [lease.container_id for lease in holders.leases] == [owned.owner.container_id]
        is_unproved = ip in owned.owner.ips and not is_sole_lessee
        if target.source != Source.RECORD or why_holder_is_unknown(holders) or is_unproved:
            return f"its address {ip} is in use, and nothing shows that another container has it"
    only_leased = owned.owner.ips - in_later_use - owned.chain.ips
    is_newly_leased = any(lease.ip in only_leased and _is_recent(lease.written, target.since) for lease in facts.leases)
    if facts.state != State.PARTIAL and is_newly_leased:
        return "it has just been given a lease"
    return ""


def _may_be_from_later_add(facts: Facts, chain: Chain) -> bool:
    """Whether an interface whose index the record lacks has addresses, and none that the record's ADD got in time.

    An unwrapped ADD of the same names gets the same lease, but seldom while this one's time was running.
    """
    record = facts.target.record
    assert record
    ips = unnoted_ips(facts, chain)
    leased_in_time = {lease.ip for lease in facts.leases if lease.written <= record.created + record.timeout}
    from_this_add = chain.ips | (leased_in_time & leased_ips(facts, chain))
    return bool(ips) and ips.isdisjoint(from_this_add)


def _addresses_in_later_use(facts: Facts, chain: Chain, ips: frozenset[str], node: Node) -> frozenset[str]:
    """The addresses that the census found to be this container's, in a later life or on another interface."""
    record = facts.target.record
    assert record
    folder = lease_folder(chain)
    own_interfaces = {(record.origin.netns, index) for index in own_links(facts).values() if record.origin.netns}
    candidates = ips | {lease.ip for lease in facts.leases if lease.folder == folder and lease.container_id is None}
    if facts.target.source == Source.DAMAGED:
        candidates |= facts.claims

    def is_own_id(container_id: str | None) -> bool:
        """Whether this is the ID of the record's container."""
        return container_id == record.attachment.container_id

    return frozenset(
        ip
        for ip in candidates
        if may_be_in_own_use(facts, node, ip, [folder], is_own_id, ignored=own_interfaces)
        and not _is_given_to_sibling(facts, chain, ip)
    )


def _may_be_a_siblings(facts: Facts, owned: Owned, ip: str, node: Node) -> bool:
    """Whether the container has, or may have, an address through another attachment or the ADD that replaces this."""
    target = facts.target
    chain = owned.chain
    if target.cause == Cause.REPLACED and chain.inherited and target.previous and ip in target.previous.ips:
        return True
    if _is_given_to_sibling(facts, chain, ip):
        return True
    if ip in owned.owner.ips:
        return False
    lease = lease_in(node.holders_of(ip), [lease_folder(chain)])
    if facts.unknown or (lease and lease.container_id is None):
        return True
    return any(sibling.network == chain.network for sibling in facts.siblings)


def _is_given_to_sibling(facts: Facts, chain: Chain, ip: str) -> bool:
    """Whether another record of the container has an address, or its lease names another of its interfaces."""
    if any(ip in sibling.ips for sibling in facts.siblings):
        return True
    wanted = (lease_folder(chain), ip, facts.target.attachment.container_id)
    return any(
        (lease.folder, lease.ip, lease.container_id) == wanted and lease.ifname not in (chain.ifname, "")
        for lease in facts.leases
    )


def _addresses_on_other_interfaces(facts: Facts, chain: Chain) -> frozenset[str]:
    """The addresses that other ADDs gave to the netns's other interfaces.

    A container may move its address, as to a bridge of its own. Only an ADD of the same ifname can have the same lease.
    """
    own_indexes = set(own_links(facts).values())
    leased = leased_ips(facts, chain)
    namesake, _ = (facts.inside or {}).get(chain.ifname, (0, ""))
    return frozenset(
        ip
        for ip, index in facts.addresses_inside
        if index not in own_indexes and (index == namesake or ip not in leased)
    )


def _addresses_leased_elsewhere(owned: Owned, node: Node) -> frozenset[str]:
    """Those of a chain's addresses that the container has leased on another network too."""
    chain = owned.chain
    if not (chain.is_stock or chain.has(known.LEASES_IN_FILES)):
        return frozenset()  # A plugin that we don't know may lease under another network's name.
    return frozenset(
        lease.ip
        for ip in owned.owner.ips
        for lease in node.holders_of(ip).leases
        if lease.folder != lease_folder(chain) and lease.container_id == owned.owner.container_id
    )
