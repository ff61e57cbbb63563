"""Before a teardown: what each chain may touch, given the container's other attachments and the kernel."""

from __future__ import annotations

import re

from ..config.chains import Chain
from ..context import Context
from ..host.leases import LeaseIndexes, Leases
from ..host.netns import Netns, boot_id
from ..objects import owner as kinds
from ..objects.owner import Owner, ifb_name, rule_digest
from ..records.model import ATTACHED, Record
from ..spec.addresses import Cidr
from ..spec.document import get
from ..spec.errors import Failures
from ..spec.parameters import Attachment
from ..spec.results import Address, Result
from ..spec.value import replace, value

# Stock plugins that write no firewall rule, unless with ipMasq, macspoofchk or port mappings.
_RULELESS = frozenset(
    "bridge ptp macvlan ipvlan vlan host-device loopback dummy tap tuning bandwidth sbr vrf portmap firewall".split()  # noqa: SIM905
)
_STOCK_VETH = re.compile("veth[0-9a-f]{8}")


@value
class Step:
    """One chain to undo."""

    chain: Chain
    owner: Owner
    netns: Netns | None  # What its delegates may be given.
    present: bool  # Its own interface is in there.
    spared: bool  # Its interface stays, for a plugin whose DEL comes after ours.
    veths: tuple[tuple[str, int | None, str], ...]  # Its host ends, each as name, index if known, and MAC.
    superseded: bool = False  # Its delegates' DEL would undo a later ADD with the same ID and ifname.


class Job:
    """One attachment to tear down. One without `recorded` was pieced together from stdin."""

    def __init__(self, record: Record, steps: list[Step], netns: Netns | None, *, recorded: bool = True) -> None:
        self.record = record
        self.steps = steps
        self.netns = netns  # Only if it is the recorded one.
        self.recorded = recorded
        self.failures = Failures()

    @property
    def superseded(self) -> bool:
        return any(step.superseded for step in self.steps)


def other_chains(context: Context, attachment: Attachment) -> list[Chain]:
    """The chains of the container's other attachments, their host links included."""
    chains = []
    for found in context.store.of_container(attachment.container_id, but=attachment):
        if isinstance(found, Record):
            chains += [*found.chains, *([Chain(found.link.ifname, "")] if found.link else [])]
        elif found.attachment:
            chains.append(Chain(found.attachment.ifname, found.attachment.network))
    return chains


def recorded_job(
    context: Context,
    record: Record,
    netns: Netns | None,
    *,
    followed: bool = False,
    successor: Result | None = None,
    indexes: LeaseIndexes | None = None,
) -> Job:
    """`followed`: the runtime will give this netns to the plugins before us in the conflist.

    `successor`: those plugins have just run again for the same attachment, and made this.

    `indexes`: shared by jobs that are planned together, so that each network's leases are read once.
    """
    indexes = {} if indexes is None else indexes
    others = other_chains(context, record.attachment)
    # Reading a network's leases takes a while, and tells a plain DEL nothing that its record doesn't.
    plain = netns and _is_as_added(record, netns)
    # After a power loss, the record may be older than the last progress that was saved.
    chains = record.started_chains if record.origin.boot_id == boot_id() else record.chains
    steps = []
    for chain in chains:
        index, known = netns and netns.index(chain.ifname), record.inside.get(chain.ifname)
        taken = any(other.ifname == chain.ifname != "lo" for other in others)
        if index and known:
            taken = index != known[0]
        leases = {} if plain else Leases.of(chain).index(indexes).get(record.attachment.container_id, {})
        later = _later_life(record, chain, leases)
        renewed = successor if successor and chain.inherited else later
        usable = None if (index and taken) or renewed else netns
        step = make_step(record, chain, others, Evidence(usable, not taken, True, followed, leases, renewed))
        steps.append(replace(step, superseded=bool(later)))
    return Job(record, steps, netns)


def _is_as_added(record: Record, netns: Netns) -> bool:
    """The netns has the interfaces that the ADD made, and no others."""
    unchanged = all(netns.index(name) == index for name, (index, _) in record.inside.items())
    return record.state == ATTACHED and unchanged and set(netns.names()) <= {"lo", *record.ifnames}


def _later_life(record: Record, chain: Chain, leases: dict[str, str]) -> Result | None:
    """What the container has leased under the same names since this ADD ended, as when it restarted unwrapped."""
    own = (ip for ip, ifname in leases.items() if ifname == chain.ifname)
    newer = [ip for ip in own if record.finished and Leases.of(chain).granted(ip) > record.finished]
    return (
        Result(addresses=tuple(Address(Cidr.host(ip), None, (chain.ifname, True), {}) for ip in newer))
        if newer
        else None
    )


@value
class Evidence:
    """What is known about one chain besides its record."""

    netns: Netns | None  # The netns, if whatever has the chain's ifname in there is the chain's.
    owns_ifname: bool  # No other attachment has that name now.
    ran: bool  # Its ADD was really let in.
    followed: bool
    leases: dict[str, str]  # The container's addresses on its network, with their ifnames.
    successor: Result | None = None


def make_step(record: Record, chain: Chain, others: list[Chain], evidence: Evidence) -> Step:
    container_id, successor = record.attachment.container_id, evidence.successor
    digest = rule_digest(chain.network, container_id)
    shared = (
        successor is not None
        or any(other.network == chain.network for other in others)
        or any(ifname not in ("", *record.ifnames) for ifname in evidence.leases.values())
    )
    allowed = _possible_kinds(chain)
    if successor or not evidence.owns_ifname:
        allowed -= kinds.BY_INTERFACE
    if successor or not _owns_ifb(chain, ifb_name(digest), evidence.ran and not shared):
        allowed -= {kinds.IFB}
    ips = chain.ips | {ip for ip, ifname in evidence.leases.items() if ifname == chain.ifname}
    folders = (get(delegate.config, "dataDir") for delegate in chain.delegates if delegate.type == "tuning")
    tuning_dir = next((f for f in folders if f and isinstance(f, str)), kinds.DEFAULT_TUNING_DIR)
    owner = Owner(
        chain.network,
        container_id,
        chain.ifname,
        digest,
        ips - successor.ips if successor else ips,
        allowed,
        shared,
        tuning_dir,
    )
    present = bool(evidence.netns and evidence.netns.index(chain.ifname))
    spared = present and chain.inherited and evidence.followed
    return Step(chain, owner, evidence.netns, present, spared, () if spared else _veths(record, chain, successor))


def _possible_kinds(chain: Chain) -> frozenset[str]:
    if chain.inherited:
        return kinds.EVERYTHING
    # The firewall plugin's rules carry no mark, so without that plugin they are somebody else's.
    possible = kinds.EVERYTHING - (set() if chain.uses("firewall") else {kinds.FORWARD})
    if all(delegate.type in _RULELESS for delegate in chain.delegates):
        possible -= set() if chain.masquerades else {kinds.MASQUERADE}
        possible -= set() if chain.uses("portmap") else {kinds.PORTS}
    return possible


def _owns_ifb(chain: Chain, name: str, alone: bool) -> bool:
    """Names can collide, so a finished chain's device is the one in its result."""
    if chain.result and chain.result.interface(name, in_sandbox=False):
        return True
    return alone and chain.uses("bandwidth") and chain.added < len(chain.delegates)


def _veths(record: Record, chain: Chain, successor: Result | None) -> tuple[tuple[str, int | None, str], ...]:
    """Only a name that a stock plugin drew at random: a result may also list the host's own uplink."""
    if not chain.result or record.origin.boot_id != boot_id():
        return ()
    return tuple(
        (item.name, record.outside.get(item.name, (None,))[0], item.mac)
        for item in chain.result.interfaces
        if not item.in_sandbox
        and _STOCK_VETH.fullmatch(item.name)
        and not (successor and successor.interface(item.name, in_sandbox=False))
    )
