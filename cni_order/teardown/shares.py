"""Which of the interfaces, devices and files under a chain's names are its own. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..objects import spoofcheck
from ..objects.owner import Owner, owner_of
from ..objects.tuning import backup_path
from ..records.model import Record
from ..spec.value import replace, value
from . import facts as why
from .facts import Facts, Node
from .scope import leased_ips, own_ips, possible_kinds

# Where a chain's interface is.
PRESENT = "in the netns"
FOLLOWED = "in the netns, for a plugin whose DEL comes after ours"
MISSING = "not in the netns"
GONE = "out of reach: the netns is gone, or another interface has the name"
SUPERSEDED = "gone, and its delegates' DEL would undo a later ADD with the same names"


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

    @property
    def has_interface(self) -> bool:
        return self.interface in (PRESENT, FOLLOWED)

    @property
    def has_netns(self) -> bool:
        return self.has_interface or self.interface == MISSING


def share_of(facts: Facts, chain: Chain, node: Node) -> tuple[Share | None, str]:
    """With a note on what is left, if anything is."""
    record = facts.target.record
    assert record
    if facts.target.source == why.RECORD:
        return _recorded(facts, record, chain), ""
    return _unrecorded(facts, record, chain, node)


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


def _unrecorded(facts: Facts, record: Record, chain: Chain, node: Node) -> tuple[Share | None, str]:
    """The ADD may have been refused, this may be a second DEL, or the container may be older than the wrapping."""
    target, there = facts.target, (facts.inside or {}).get(chain.ifname)
    damaged, first = target.source == why.DAMAGED, chain.ifname == target.attachment.ifname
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
    interface = FOLLOWED if there and not chain.delegates else PRESENT if proved else GONE
    # A merged result doesn't say which host end is whose, so they go only with the whole netns.
    ends = chain.veths.items() if facts.inside is None else ()
    veths = {name: facts.outside[name][0] for name, mac in ends if _is_as_recorded(facts, record, name, mac)}
    share = _share(facts, chain, interface, veths, owns_ifname=proved or not there or damaged or leased, ran=ran)
    stays = there and interface == GONE and chain.ifname != "lo"
    return share, f"{chain.ifname} stays in the netns, with its address: no prevResult has its MAC" if stays else ""


def _has_leased_address(facts: Facts, chain: Chain, index: int, node: Node) -> bool:
    """Whether an interface has an address that is leased for this chain, and to nobody else on any network."""
    own = (node.of(ip) for ip in leased_ips(facts, chain) if (ip, index) in facts.addresses_inside)
    return any(len(holders.leases) == 1 and not holders.claimants and not holders.unknown for holders in own)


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
