"""Whether a target may go, and what on the node is its own. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..objects import forwarding, masquerade, ports, spoofcheck
from ..objects.kinds import KINDS, named_addresses
from ..objects.owner import Owner, lease_folder, owner_of
from ..objects.tuning import backup_path
from ..records.model import Record
from ..spec.errors import CniError
from ..spec.value import replace, value
from . import facts as why
from .facts import Facts, Leak, Node
from .holders import doubt, is_in_use_by, lease_in
from .liveness import DEAD, LIVE, PARTIAL, UNKNOWN

# Where a chain's interface is.
PRESENT = "in the netns"
FOLLOWED = "in the netns, for a plugin whose DEL comes after ours"
MISSING = "not in the netns"
GONE = "out of reach: the netns is gone, or another interface has the name"
SUPERSEDED = "gone, and its delegates' DEL would undo a later ADD with the same names"

LEASE_GRACE = 600
ALL_KINDS = frozenset(kind.NAME for kind in KINDS)


@value
class Share:
    """What one chain may touch."""

    chain: Chain
    owner: Owner
    kinds: frozenset[str]  # Of rules.
    interface: str = GONE
    index: int | None = None  # Of its interface, even if that was renamed, if it is proved to be a stock plugin's.
    veths: tuple[int, ...] = ()
    ifb: int | None = None
    backup: str | None = None


@value
class Job:
    facts: Facts
    shares: tuple[Share, ...] = ()
    unlinks: bool = False  # What its host link leaves is to be removed,
    host_end: int | None = None  # and first this.
    spared: str = ""  # Why nothing of it may be touched.
    failure: CniError | None = None  # The same, where that is for want of a fact.
    notes: tuple[str, ...] = ()


def possible_kinds(chain: Chain) -> frozenset[str]:
    if chain.inherited:
        return ALL_KINDS
    # The firewall plugin's rules carry no mark, so without that plugin they are somebody else's.
    absent = {forwarding.NAME: not chain.has(known.FORWARDS)}
    if all(delegate.is_stock for delegate in chain.delegates):
        absent[masquerade.NAME] = not chain.masquerades
        absent[ports.NAME] = not chain.has(known.MAPS_PORTS)
        absent[spoofcheck.NAME] = not chain.has(known.ON_A_BRIDGE)
    return ALL_KINDS - {kind for kind, lacking in absent.items() if lacking}


def leak_owner(leak: Leak) -> Owner:
    return Owner(leak.mark.network, leak.mark.container_id, "", leak.mark.digest, leak.ips, veths=frozenset())


def leak_kinds(leak: Leak) -> frozenset[str]:
    if not leak.mark.network or not leak.mark.container_id:  # A lone native port mapping, or a lone lease.
        return frozenset([ports.NAME] if leak.chains else [])
    return ALL_KINDS - ({spoofcheck.NAME} if leak.mark.cut else set())


def chains_of(facts: Facts) -> tuple[Chain, ...]:
    """After a power loss, a record may be older than the last progress that was saved."""
    record = facts.target.record
    if not record or facts.target.cause in (why.CUT, why.CUT_BY_FORCE):
        return ()
    return record.started_chains if facts.same_boot and facts.target.source == why.RECORD else record.chains


def own_ips(facts: Facts, chain: Chain) -> frozenset[str]:
    folder, container_id = lease_folder(chain), facts.target.attachment.container_id
    return chain.ips | {
        lease.ip
        for lease in facts.leases
        if (lease.folder, lease.container_id) == (folder, container_id) and lease.ifname in (chain.ifname, "")
    }


def own_links(facts: Facts) -> dict[str, int]:
    """Those interfaces of the netns that may be the target's. An ADD can stop before it has noted an index."""
    record = facts.target.record
    assert record
    recorded = {index for index, _ in record.inside.values()}
    return {
        name: index
        for name, (index, mac) in (facts.inside or {}).items()
        if index in recorded
        or (name in record.ifnames and name not in record.inside)
        or (facts.host_end and mac == facts.host_end[2])
    }


def decide(facts: Facts, node: Node) -> Job:
    target = facts.target
    if target.cause not in why.RUNTIMES_OWN:
        if reason := _reason_to_spare(facts):
            return Job(facts, spared=reason)
        if facts.unknown:
            return Job(facts, failure=facts.unknown[0])
    if target.leak:
        return _leak(facts, target.leak, node)
    job = _with_link(Job(facts))
    for chain in chains_of(facts):
        assert target.record
        job = _with_chain(job, target.record, chain, node)
        if job.spared:
            break
    return job


def _reason_to_spare(facts: Facts) -> str:
    target, record = facts.target, facts.target.record
    if target.cause == why.CUT_BY_FORCE:
        return ""
    if target.source != why.RECORD or not record or target.cause == why.CUT:
        return "its host link is up" if facts.host_end and facts.host_end[0] in facts.outside else ""
    if not facts.same_host:
        return "it was added in another network namespace than this one"
    if facts.state in (DEAD, PARTIAL):
        return ""
    if facts.state == LIVE:
        return "its interface is still in a live netns"
    if target.cause != why.UNLISTED:
        return "its netns can't be seen from here" if facts.state == UNKNOWN else "its netns is alive"
    return "its ADD ended after the list was made" if _is_recent(record.finished or 0, target.since) else ""


def _is_recent(moment: float, since: float) -> bool:
    """A time proves nothing, and only ever delays. One far ahead is from before the clock was set back."""
    return since <= moment <= since + 2 * LEASE_GRACE


def _with_link(job: Job) -> Job:
    facts = job.facts
    if not facts.host_end:
        return job
    name, mac, _ = facts.host_end
    there, record = facts.outside.get(name), facts.target.record
    recorded = record and record.outside.get(name)
    if there and not (facts.same_boot and (there[0] == recorded[0] if recorded else there[1] == mac)):
        return replace(job, notes=(f"leaving {name} and its rules: it is not the link that the ADD made",))
    return replace(job, unlinks=True, host_end=there[0] if there else None)


def _with_chain(job: Job, record: Record, chain: Chain, node: Node) -> Job:
    facts, target = job.facts, job.facts.target
    if target.source == why.RECORD:
        share, note = _recorded(facts, record, chain), ""
    else:
        unproved, note = _from_stdin(facts, chain)
        job = replace(job, notes=(*job.notes, note)) if note else job
        if not unproved:
            return job
        share = unproved
    chain, own = share.chain, share.owner.ips
    named = named_addresses(share.owner, node.listings)
    in_use = _in_use(facts, record, chain, own | named, node)
    if reason := _reason_to_wait(facts, share, in_use, node):
        return Job(facts, spared=reason)
    kept = in_use | {ip for ip in own | named if _is_siblings(facts, share, ip, node)}
    leased = own_ips(facts, replace(chain, result=None))
    if leased & (in_use | _inside_elsewhere(facts, chain)) or (in_use and not leased):
        note = f"a later ADD of {chain.ifname} has {min(kept)}, and is not this one's to undo"
        share = Share(chain, share.owner, share.kinds - {spoofcheck.NAME}, SUPERSEDED, veths=share.veths)
        job = replace(job, notes=(*job.notes, note))
    shared = bool(kept) or share.owner.shared
    if shared and not (chain.result and chain.result.interface(share.owner.ifb, in_sandbox=False)):
        share = replace(share, ifb=None)
    # A plugin that we don't know may lease under another network's name.
    sure = chain.is_stock or chain.has(known.LEASES_IN_FILES)
    elsewhere = _leased_elsewhere(share.owner, lease_folder(chain), node) if sure else frozenset()
    share = replace(share, owner=replace(share.owner, ips=own - kept, shared=shared, elsewhere=elsewhere))
    return replace(job, shares=(*job.shares, share))


def _leased_elsewhere(owner: Owner, folder: str, node: Node) -> frozenset[str]:
    leases = (lease for ip in owner.ips for lease in node.of(ip).leases if lease.folder != folder)
    return frozenset(lease.ip for lease in leases if lease.container_id == owner.container_id)


def _recorded(facts: Facts, record: Record, chain: Chain) -> Share:
    target, there, recorded = facts.target, (facts.inside or {}).get(chain.ifname), record.inside.get(chain.ifname)
    taken = there[0] != recorded[0] if there and recorded else _sibling_has_ifname(facts, chain)
    # The plugins before us have just run again for this attachment, and what they made is to stay.
    successor = target.previous if target.cause == why.REPLACED and chain.inherited else None
    if facts.inside is None or (there and taken) or successor:
        interface = GONE
    elif there:
        interface = FOLLOWED if chain.inherited and facts.at_given_path and target.cause != why.REPLACED else PRESENT
    else:
        interface = MISSING
    veths = {
        name: facts.outside[name][0]
        for name, mac in chain.veths.items()
        if _is_as_recorded(facts, record, name, mac) and not (successor and successor.interface(name, in_sandbox=False))
    }
    share = _share(facts, chain, interface, veths, owns_ifname=not taken and not successor, ran=not successor)
    if share.ifb and share.owner.ifb in record.outside and not _is_as_recorded(facts, record, share.owner.ifb, ""):
        share = replace(share, ifb=None)
    if target.cause == why.ROLLBACK and chain.inherited:  # What the plugins before us made is for the runtime's DEL.
        return Share(chain, share.owner, frozenset(), interface, ifb=share.ifb if chain.has(known.SHAPES) else None)
    if not chain.inherited and (chain.has(known.MAKES_VETH) or chain.has(known.ON_A_MASTER)):
        renamed = recorded in (facts.inside or {}).values()
        return replace(share, index=there[0] if there and not taken else recorded[0] if recorded and renamed else None)
    return share


def _is_as_recorded(facts: Facts, record: Record, name: str, mac: str) -> bool:
    there, recorded = facts.outside.get(name), record.outside.get(name)
    return facts.same_boot and there is not None and (there[0] == recorded[0] if recorded else there[1] == mac)


def _from_stdin(facts: Facts, chain: Chain) -> tuple[Share | None, str]:
    """The ADD may have been refused, this may be a second DEL, or the container may be older than the wrapping."""
    target, there = facts.target, (facts.inside or {}).get(chain.ifname)
    assert target.record
    damaged, first = target.source == why.DAMAGED, chain.ifname == target.attachment.ifname
    listed = chain.result and chain.result.interface(chain.ifname)
    proved = bool(listed and there and listed.mac == there[1])
    if _sibling_has_ifname(facts, chain):
        return None, f"leaving {chain.ifname} alone: it belongs to another attachment"
    if there and not proved and not damaged and (chain.named or not first):
        # Its lease may be in use, under a name that other networks share.
        return None, f"leaving {chain.ifname} alone: nothing shows that it is this attachment's"
    leased = bool(own_ips(facts, replace(chain, result=None)))
    ran = damaged or leased or bool(listed) or (first and chain.result is not None)
    chain = replace(chain, added=len(chain.delegates) if ran else 0)
    # In chained mode we touch nothing in the netns, but must know whether the plugins after us will.
    interface = FOLLOWED if there and not chain.delegates else PRESENT if proved else GONE
    # A merged result doesn't say which host end is whose, so they go only with the whole netns.
    ends = chain.veths.items() if facts.inside is None else ()
    veths = {name: facts.outside[name][0] for name, mac in ends if _is_as_recorded(facts, target.record, name, mac)}
    share = _share(facts, chain, interface, veths, owns_ifname=proved or not there or damaged or leased, ran=ran)
    stays = there and interface == GONE and chain.ifname != "lo"
    return share, f"{chain.ifname} stays in the netns, with its address: no prevResult has its MAC" if stays else ""


def _share(facts: Facts, chain: Chain, interface: str, veths: dict[str, int], *, owns_ifname: bool, ran: bool) -> Share:
    target = facts.target
    sure = interface == PRESENT or (target.cause in why.RUNTIMES_OWN and not veths and owns_ifname)
    owner = replace(
        owner_of(target.attachment.container_id, chain),
        ips=own_ips(facts, chain),
        veths=None if sure else frozenset(veths),
    )
    kinds = possible_kinds(chain) - (set() if owns_ifname else {spoofcheck.NAME})
    # Names can collide, so a device is the chain's only if it is in its result, or the ADD may have been cut short.
    listed = chain.result and chain.result.interface(owner.ifb, in_sandbox=False)
    unfinished = chain.added < len(chain.delegates) or target.source != why.RECORD
    alone = not any(other.network == chain.network for other in facts.siblings)
    ifb = (
        facts.outside.get(owner.ifb) if ran and (listed or (chain.has(known.SHAPES) and unfinished and alone)) else None
    )
    if interface == FOLLOWED:  # A device is left to the plugins that follow, unless one of our delegates made it.
        own_ifb = ifb[0] if ifb and chain.has(known.SHAPES) else None
        return Share(chain, owner, kinds - {spoofcheck.NAME}, interface, ifb=own_ifb)
    backup = backup_path(owner.container_id, chain)
    return Share(
        chain,
        owner,
        kinds,
        interface,
        veths=tuple(veths.values()),
        ifb=ifb[0] if ifb else None,
        backup=backup if owns_ifname and backup in facts.files else None,
    )


def _sibling_has_ifname(facts: Facts, chain: Chain) -> bool:
    return any(other.ifname == chain.ifname != "lo" for other in facts.siblings)


def _in_use(facts: Facts, record: Record, chain: Chain, ips: frozenset[str], node: Node) -> frozenset[str]:
    """The addresses that the census found to be this container's, in a later life or on another interface."""
    folder, container_id = lease_folder(chain), record.attachment.container_id
    own = {(record.origin.netns, index) for index in own_links(facts).values() if record.origin.netns}
    unread = {lease.ip for lease in facts.leases if lease.folder == folder and lease.container_id is None}
    candidates = ips | unread | (facts.claims if facts.target.source == why.DAMAGED else frozenset())
    return frozenset(
        ip
        for ip in candidates
        if is_in_use_by(facts, node, ip, [folder], lambda one: one == container_id, own)
        and not _is_leased_to_sibling(facts, chain, ip)
        and not any(ip in other.ips for other in facts.siblings)
    )


def _reason_to_wait(facts: Facts, share: Share, in_use: frozenset[str], node: Node) -> str:
    """A record is given up for a later ADD only if a lease, and no other, says that the address is that ADD's."""
    target, own = facts.target, share.owner.ips
    if target.cause in why.RUNTIMES_OWN:
        return ""
    for ip in sorted(in_use):
        leases = node.of(ip).leases
        plain = [lease.container_id for lease in leases] == [share.owner.container_id]
        if target.source != why.RECORD or doubt(node.of(ip)) or (ip in own and not plain):
            return f"its address {ip} is in use, and nothing shows that another container has it"
    unused = (lease for lease in facts.leases if lease.ip in own - in_use - share.chain.ips)
    if facts.state != PARTIAL and any(_is_recent(lease.written, target.since) for lease in unused):
        return "it has just been given a lease"
    return ""


def _is_siblings(facts: Facts, share: Share, ip: str, node: Node) -> bool:
    """Whether the container has an address through another attachment, whose rules may have the same marks."""
    target, chain = facts.target, share.chain
    if target.cause == why.REPLACED and chain.inherited and target.previous and ip in target.previous.ips:
        return True
    if any(ip in other.ips for other in facts.siblings) or _is_leased_to_sibling(facts, chain, ip):
        return True
    if ip in _inside_elsewhere(facts, chain):
        return True
    lease = lease_in(node.of(ip), [lease_folder(chain)])
    doubtful = facts.unknown or (lease and lease.container_id is None)
    return ip not in share.owner.ips and bool(doubtful or any(one.network == chain.network for one in facts.siblings))


def _is_leased_to_sibling(facts: Facts, chain: Chain, ip: str) -> bool:
    own = (lease_folder(chain), ip, facts.target.attachment.container_id)
    return any(
        (one.folder, one.ip, one.container_id) == own and one.ifname not in (chain.ifname, "") for one in facts.leases
    )


def _inside_elsewhere(facts: Facts, chain: Chain) -> frozenset[str]:
    """The addresses that other ADDs gave to the netns's other interfaces.

    A container may move its address, as to a bridge of its own. Only an ADD of the same ifname can have the same lease.
    """
    ours, leased = set(own_links(facts).values()), own_ips(facts, replace(chain, result=None))
    namesake, _ = (facts.inside or {}).get(chain.ifname, (0, ""))
    return frozenset(
        ip for ip, index in facts.addresses_inside if index not in ours and (index == namesake or ip not in leased)
    )


def _leak(facts: Facts, leak: Leak, node: Node) -> Job:
    mark, owner, since = leak.mark, leak_owner(leak), facts.target.since
    if any(other.network == mark.network != "" or other.ips & leak.ips for other in facts.siblings):
        return Job(facts, spared="it has a record now")
    for ip in sorted(leak.ips | named_addresses(owner, node.listings)):  # It may have restarted since it was found.
        holders = node.of(ip)
        if not mark.container_id and holders.claimants:
            return Job(facts, spared=f"a record has {ip}")
        if any(mark.names(record.attachment.container_id) for record in holders.claimants):
            return Job(facts, spared="it has a record now")
        if is_in_use_by(facts, node, ip, leak.folders, mark.names, ()):
            return Job(facts, spared="its address is in use")
        if (error := doubt(holders)) and leak.leases:
            return Job(facts, failure=error)
    current = (lease for ip in leak.ips for lease in node.of(ip).leases if lease.folder in leak.folders)
    if any(
        (lease in leak.leases or mark.names(lease.container_id)) and _is_recent(lease.written, since)
        for lease in current
    ):
        return Job(facts, spared="its lease is too recent to judge")
    ifb = facts.outside.get(owner.ifb) if leak.owns_ifb else None
    return Job(facts, (Share(Chain("", mark.network), owner, leak_kinds(leak), ifb=ifb[0] if ifb else None),))
