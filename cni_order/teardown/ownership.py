"""What one chain of a target may touch: its interface, its veths, and which kinds of object under its names. Pure.

A name proves nothing, since another ADD may have taken it. With a record, the proof is the index that the ADD noted.
Without one, it is the MAC in the prevResult, or a lease. docs/ownership.md lists the proofs.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from ..config.chains import Chain
from ..known import plugins as known
from ..objects.kind import Kind
from ..objects.owner import Owner, owner_of
from ..records.model import Record
from ..spec.value import replace, value
from .facts import RUNTIMES_OWN, Cause, Facts, Node, Source, leased_ips, own_ips, possible_kinds, unnoted_ips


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
    kinds: tuple[Kind, ...]  # Those whose objects under the owner's names are the chain's.
    interface: InterfaceState = InterfaceState.GONE
    index: int | None = None  # Of its interface, even if that was renamed, if it is proved to be a stock plugin's.
    veths: tuple[int, ...] = ()  # The indexes of its host ends.

    def without_ifb(self) -> Owned:
        """A copy that leaves the device `owner.ifb` alone, since that may be another's."""
        return replace(self, kinds=tuple(kind for kind in self.kinds if not kind.name_may_collide))

    def without_ifname(self) -> Owned:
        """A copy that leaves alone the objects named after its ifname, since another interface may have that now."""
        return replace(self, kinds=tuple(kind for kind in self.kinds if not kind.named_after_ifname))

    @property
    def owns_ifb(self) -> bool:
        """Whether the device `owner.ifb`, if it exists, is the chain's to remove."""
        return any(kind.name_may_collide for kind in self.kinds)

    @property
    def has_rules(self) -> bool:
        """Whether it may have firewall rules to remove."""
        return any(kind.has_rules for kind in self.kinds)

    @property
    def leads_to_address(self) -> bool:
        """Whether it may have rules that let traffic reach its addresses."""
        return any(kind.leads_to_address for kind in self.kinds)

    @property
    def has_interface(self) -> bool:
        """Whether its delegates' DEL will find their interface in the netns."""
        return self.interface in (InterfaceState.PRESENT, InterfaceState.FOLLOWED)

    @property
    def has_netns(self) -> bool:
        """Whether its delegates' DEL may be given the netns."""
        return self.has_interface or self.interface == InterfaceState.MISSING


def is_as_recorded_on_host(facts: Facts, name: str, mac: str) -> bool:
    """Whether the host's interface of this name is the one that the ADD made: by its recorded index, or else by MAC."""
    if not facts.same_boot or name not in facts.outside:
        return False
    index, current_mac = facts.outside[name]
    record = facts.target.record
    if record and name in record.outside:
        return index == record.outside[name][0]
    return current_mac == mac


def _own_veths(facts: Facts, chain: Chain) -> dict[str, int]:
    """The indexes, by name, of those host ends in the chain's result that are still the ones that its ADD made."""
    ends = chain.veths.items()
    return {name: facts.outside[name][0] for name, mac in ends if is_as_recorded_on_host(facts, name, mac)}


def owned_with_record(facts: Facts, record: Record, chain: Chain, node: Node) -> Owned:
    """What a chain of a target that has a record may touch."""
    target = facts.target
    name_is_taken = _is_ifname_taken(facts, record, chain)
    # The plugins before us have just run again for this attachment, and what they made is to stay.
    successor = target.previous if target.cause == Cause.REPLACED and chain.inherited else None
    veths = _own_veths(facts, chain)
    if successor:
        veths = {name: index for name, index in veths.items() if not successor.interface(name, in_sandbox=False)}
        interface = InterfaceState.GONE
    else:
        interface = _recorded_interface_state(facts, chain, name_is_taken=name_is_taken)
    owns_ifname = not name_is_taken and not successor
    owned = _make_owned(facts, chain, node, interface, veths, owns_ifname=owns_ifname, add_ran=not successor)
    if owned.owner.ifb in record.outside and not is_as_recorded_on_host(facts, owned.owner.ifb, ""):
        owned = owned.without_ifb()
    if target.cause == Cause.ROLLBACK and chain.inherited:
        # What the plugins before us made is for the runtime's DEL. Only a device that our delegate made goes.
        kinds = tuple(kind for kind in owned.kinds if kind.name_may_collide and chain.has(known.SHAPES))
        return Owned(chain, owned.owner, kinds, interface)
    return replace(owned, index=_deletable_index(facts, record, chain, name_is_taken=name_is_taken))


def _is_ifname_taken(facts: Facts, record: Record, chain: Chain) -> bool:
    """Whether the chain's ifname belongs to another interface or attachment now."""
    current = (facts.inside or {}).get(chain.ifname)
    recorded = record.inside.get(chain.ifname)
    if current and recorded:
        return current[0] != recorded[0]
    return _sibling_has_ifname(facts, chain) or _is_from_another_network(facts, chain)


def _sibling_has_ifname(facts: Facts, chain: Chain) -> bool:
    """Whether another attachment of the container has the chain's ifname. All of them may share `lo`."""
    return chain.ifname != "lo" and any(sibling.ifname == chain.ifname for sibling in facts.siblings)


def _is_from_another_network(facts: Facts, chain: Chain) -> bool:
    """Whether the interface with the chain's ifname has addresses, and none that this chain can have given it."""
    if not chain.is_stock or not chain.has(known.LEASES_IN_FILES) or facts.unknown:
        return False
    ips = unnoted_ips(facts, chain)
    leased = chain.ips | {lease.ip for lease in facts.leases}
    return bool(ips) and ips.isdisjoint(leased)


def _recorded_interface_state(facts: Facts, chain: Chain, *, name_is_taken: bool) -> InterfaceState:
    """Where the interface of a recorded chain is."""
    if facts.inside is None:
        return InterfaceState.GONE
    if chain.ifname not in facts.inside:
        return InterfaceState.MISSING
    if name_is_taken:
        return InterfaceState.GONE
    if chain.inherited and facts.at_given_path and facts.target.cause != Cause.REPLACED:
        return InterfaceState.FOLLOWED
    return InterfaceState.PRESENT


def _deletable_index(facts: Facts, record: Record, chain: Chain, *, name_is_taken: bool) -> int | None:
    """The index of a recorded chain's interface, if a stock plugin made it and we may delete it ourselves."""
    if chain.inherited or not chain.has(known.MAKES_INTERFACE) or chain.has(known.TAKES_A_DEVICE):
        return None
    inside = facts.inside or {}
    if chain.ifname in inside and not name_is_taken:
        is_virtual = chain.has(known.MAKES_VETH) or chain.has(known.ON_A_MASTER)
        return inside[chain.ifname][0] if is_virtual else None
    recorded = record.inside.get(chain.ifname)
    if recorded and recorded in inside.values():  # It was renamed, so its plugin's DEL would take it for gone.
        return recorded[0]
    return None


def owned_without_record(facts: Facts, chain: Chain, node: Node) -> tuple[Owned | None, str]:
    """What a chain that is known only from a config may touch, if anything, and a note on what is left, if any is.

    The ADD may have been refused, this may be a second DEL, or the container may be older than the wrapping.
    """
    if _sibling_has_ifname(facts, chain):
        return None, f"leaving {chain.ifname} alone: it belongs to another attachment"
    is_there = chain.ifname in (facts.inside or {})
    is_proved = is_there and _is_interface_proved(facts, chain, node)
    is_damaged = facts.target.source == Source.DAMAGED
    is_first = chain.ifname == facts.target.attachment.ifname
    if is_there and not is_proved and not is_damaged and (chain.named or not is_first):
        # Its lease may be in use, under a name that other networks share.
        return None, f"leaving {chain.ifname} alone: nothing shows that it is this attachment's"

    is_leased = bool(leased_ips(facts, chain))
    has_result = chain.result is not None and (is_first or bool(chain.result.interface(chain.ifname)))
    add_ran = is_damaged or is_leased or has_result
    chain = replace(chain, added=len(chain.delegates) if add_ran else 0)
    if is_there and not chain.delegates:
        # In chained mode we touch nothing in the netns, but must know whether the plugins after us will.
        interface = InterfaceState.FOLLOWED
    elif is_proved:
        interface = InterfaceState.PRESENT
    else:
        interface = InterfaceState.GONE
    # A merged result doesn't say which host end is whose, so they go only with the whole netns.
    veths = _own_veths(facts, chain) if facts.inside is None else {}
    owns_ifname = is_proved or not is_there or is_damaged or is_leased
    owned = _make_owned(facts, chain, node, interface, veths, owns_ifname=owns_ifname, add_ran=add_ran)
    if is_there and interface == InterfaceState.GONE and chain.ifname != "lo":
        return owned, f"{chain.ifname} stays in the netns, with its address: no prevResult has its MAC"
    return owned, ""


def _is_interface_proved(facts: Facts, chain: Chain, node: Node) -> bool:
    """Whether the netns's interface of the chain's name is the chain's, by the prevResult's MAC or by a lease."""
    assert facts.inside
    index, mac = facts.inside[chain.ifname]
    listed = chain.result.interface(chain.ifname) if chain.result else None
    if listed and listed.mac == mac:
        return True
    is_first = chain.ifname == facts.target.attachment.ifname
    if facts.target.source == Source.DAMAGED or (is_first and not chain.named):
        return _has_leased_address(facts, chain, index, node)
    return False  # The lease may be another network's.


def _has_leased_address(facts: Facts, chain: Chain, index: int, node: Node) -> bool:
    """Whether an interface has an address that is leased for this chain, and to nobody else on any network."""
    addresses = (node.holders_of(ip) for ip in leased_ips(facts, chain) if (ip, index) in facts.addresses_inside)
    return any(len(holders.leases) == 1 and not holders.claimants and not holders.unknown for holders in addresses)


def _make_owned(
    facts: Facts,
    chain: Chain,
    node: Node,
    interface: InterfaceState,
    veths: Mapping[str, int],
    *,
    owns_ifname: bool,
    add_ran: bool,
) -> Owned:
    """What a chain may touch, given where its interface is: every kind that it may have, but those that lack proof."""
    target = facts.target
    has_ifname_now = interface == InterfaceState.PRESENT or (target.cause in RUNTIMES_OWN and not veths and owns_ifname)
    owner = replace(
        owner_of(target.attachment.container_id, chain),
        ips=own_ips(facts, chain),
        veths=None if has_ifname_now else frozenset(veths),
    )
    owned = Owned(chain, owner, possible_kinds(chain, node.kinds), interface)
    if not add_ran or not _is_ifb_proved(facts, chain, owner.ifb):
        owned = owned.without_ifb()
    if interface == InterfaceState.FOLLOWED:
        # A device is left to the plugins that follow, unless one of our delegates made it.
        owned = owned.without_ifname()
        return owned if chain.has(known.SHAPES) else owned.without_ifb()
    if not owns_ifname:
        owned = owned.without_ifname()
    return replace(owned, veths=tuple(veths.values()))


def _is_ifb_proved(facts: Facts, chain: Chain, ifb: str) -> bool:
    """Whether the shaping device is the chain's: it is in its result, or the ADD may have stopped before listing it.

    Its name is no proof, since names can collide.
    """
    if chain.result and chain.result.interface(ifb, in_sandbox=False):
        return True
    may_be_unfinished = chain.added < len(chain.delegates) or facts.target.source != Source.RECORD
    alone_on_network = not any(sibling.network == chain.network for sibling in facts.siblings)
    return chain.has(known.SHAPES) and may_be_unfinished and alone_on_network
