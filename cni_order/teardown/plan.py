"""From facts to an ordered list of steps. Pure: it runs nothing, and changes nothing that it is given.

The record is marked first. Then go the links, so that no address answers once its lease is free and no host link is
up without its rules. Then the rules, in one transaction for each program, and the flows that they mapped. Only then do
the delegates release the leases. The record goes last, unless something failed.

`plan` has that order. Each function that it calls adds to a `TargetDraft`, or returns steps that targets share.
The kinds of object come with the facts, and are known only by what `Kind` says of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..known import plugins as known
from ..objects.owner import Lease, lease_folder
from ..objects.sweep import Sweep, Swept
from ..records.model import ATTACHED, DELETING
from ..spec.value import replace
from .actions import (
    DeleteLinks,
    Forget,
    LookAgain,
    MoveToHost,
    PutNamesBack,
    Remove,
    RemoveHostLinks,
    RemoveLeases,
    RenameReturned,
    Save,
    Withdraw,
)
from .facts import Cause, Facts, IndexAndMac, Node, Source, State, Target, inherited_folders
from .holders import Going, emptied_leases, inherited_leases, why_holder_is_unknown
from .ownership import InterfaceState, Owned
from .plan_calls import plan_calls
from .plan_rules import flow_steps, rule_steps, sweep_chain, with_free_addresses
from .steps import History, Plan, Purpose, Step, TargetDraft
from .verdict import decide


def plan(observed: Sequence[Facts], node: Node, histories: Mapping[Target, History]) -> Plan:
    """The steps that tear down the observed targets, given what earlier rounds have attempted."""
    drafts = [TargetDraft(decide(facts, node), histories.get(facts.target, {})) for facts in observed]
    steps: list[Step] = []

    for draft in drafts:
        if not draft.verdict.spared and not draft.failures:
            _mark_record(draft)
            steps += draft.take_steps()
    acting = [draft for draft in drafts if not draft.verdict.spared and not draft.failures]
    # Who is being torn down: an attachment, or for a leak, which has no ifname, a container's ID.
    going = {draft.target.attachment.container_id if draft.target.leak else draft.target.attachment for draft in acting}

    sweep = Sweep(node.listing)
    for draft in acting:
        draft.chains = [with_free_addresses(draft, owned, node, going) for owned in draft.chains]
        draft.chains = [_return_device(draft, owned) for owned in draft.chains]
        for owned in draft.chains:
            sweep_chain(draft, owned, sweep)
        _delete_inside(draft, sweep, node)
        _delete_host_ends(draft)
        steps += draft.take_steps()

    steps += rule_steps(acting, sweep)
    steps += flow_steps(acting, sweep, node, going)
    for draft in acting:
        _withdraw_claims(draft)
        steps += draft.take_steps()
    steps += _host_link_steps(acting)

    for draft in acting:
        for owned in draft.chains:
            swept = sweep.about(owned.owner)
            plan_calls(draft, owned, swept, node)
            _remove_after_calls(draft, owned, swept)
            _remove_orphaned_leases(draft, owned, node, going)
        _conclude(draft)
        steps += draft.take_steps()
    return Plan(tuple(steps), tuple(draft.finished() for draft in drafts))


def _mark_record(draft: TargetDraft) -> None:
    """Plan to save an attached record as `deleting`, so that a teardown that is killed is never taken for live.

    If that has failed, so does the target. But a DEL or a rollback is seldom repeated, so those go on with a note.
    """
    target = draft.target
    record = target.record
    if not record or target.source != Source.RECORD or target.only_link:
        return
    if record.state != ATTACHED or draft.facts.state == State.DEAD:
        return
    if draft.is_untried(Purpose.SAVE_DELETING):
        draft.add(Purpose.SAVE_DELETING, Save(replace(record, state=DELETING)))
    elif error := draft.last_error(Purpose.SAVE_DELETING):
        if target.cause in (Cause.DEL, Cause.ROLLBACK):
            draft.notes.append(error.msg)
        else:
            draft.failures.append(error)


def _return_device(draft: TargetDraft, owned: Owned) -> Owned:
    """Plan to get a device that the host lent back under its own name. Returns the chain as its DEL will find it."""
    facts = draft.facts
    chain = owned.chain
    identity = draft.target.record.inside.get(chain.ifname) if draft.target.record else None
    if not identity or chain.inherited or not chain.has(known.TAKES_A_DEVICE) or not facts.same_boot:
        return owned
    name = Purpose.RETURN_DEVICE, chain.ifname
    if facts.inside is None:
        if chain.device:
            draft.add_once(name, RenameReturned(chain.device, identity))
        return owned
    if not _holds_device(facts, chain.ifname, identity):
        return owned
    index, _ = identity
    own_name = chain.device.name if chain.device else ""
    if owned.interface not in (InterfaceState.PRESENT, InterfaceState.MISSING):
        draft.add_once(name, MoveToHost(index, own_name))
        return owned
    draft.add_once(name, PutNamesBack(index, chain.ifname, own_name))
    return replace(owned, interface=InterfaceState.PRESENT) if draft.is_untried(name) else owned


def _holds_device(facts: Facts, ifname: str, identity: IndexAndMac) -> bool:
    """Whether the container still has the device on this attachment's behalf. An index alone can pass to another."""
    recorded_index, recorded_mac = identity
    siblings_names = {sibling.ifname for sibling in facts.siblings}
    return any(
        index == recorded_index and (name == ifname or mac == recorded_mac) and name not in siblings_names
        for name, (index, mac) in (facts.inside or {}).items()
    )


def _delete_inside(draft: TargetDraft, sweep: Sweep, node: Node) -> None:
    """Plan to delete, as one group, the target's interfaces in the netns that no delegate needs to find."""
    early = [owned for owned in draft.chains if _can_delete_early(owned, sweep.about(owned.owner), node)]
    indexes = [owned.index for owned in early if owned.index]
    record = draft.target.record
    if draft.verdict.host_end and record and record.link:
        link = record.inside.get(record.link.ifname)
        if link and link in (draft.facts.inside or {}).values():
            indexes.append(link[0])
    if not indexes:
        return
    draft.add_once(Purpose.DELETE_INSIDE, DeleteLinks(inside=True, indexes=tuple(indexes)))
    if draft.is_untried(Purpose.DELETE_INSIDE):
        for position, owned in enumerate(draft.chains):
            if owned in early and owned.interface == InterfaceState.PRESENT:
                draft.chains[position] = replace(owned, interface=InterfaceState.MISSING)


def _can_delete_early(owned: Owned, swept: Swept, node: Node) -> bool:
    """Whether we may delete a chain's interface before its delegates run, and leave them nothing to miss."""
    if not owned.index:
        return False
    if owned.interface != InterfaceState.PRESENT:
        return True
    chain = owned.chain
    if not chain.is_stock or chain.has(known.MOVES_ROUTES) or chain.has(known.NEEDS_DAEMON):
        return False
    return all(kind.name in swept.removed for kind in node.kinds if kind.plugin_needs_interface(chain))


def _delete_host_ends(draft: TargetDraft) -> None:
    """Plan to delete, on the host, the host link's end and the veths whose other end no delegate will find."""
    if draft.verdict.host_end:
        draft.add_once(Purpose.DELETE_HOST_END, DeleteLinks(inside=False, indexes=(draft.verdict.host_end,)))
    for owned in draft.chains:
        # A veth outlives its netns's path for as long as anything holds the namespace.
        if owned.interface != InterfaceState.PRESENT:
            _delete_veths(draft, owned)


def _delete_veths(draft: TargetDraft, owned: Owned) -> None:
    """Plan to delete each of a chain's veths from the host's side."""
    for index in owned.veths:
        draft.add_once((Purpose.DELETE_VETH, index), DeleteLinks(inside=False, indexes=(index,)))


def _withdraw_claims(draft: TargetDraft) -> None:
    """Plan to withdraw the target's claims to addresses and ports, unless rules that name them may stay."""
    if draft.facts.claims and not draft.blocked and not draft.target.only_link:
        draft.add(Purpose.WITHDRAW, Withdraw(draft.facts.claims))


def _host_link_steps(drafts: Sequence[TargetDraft]) -> list[Step]:
    """The one step, if any is due, that removes what the targets' host links leave once their veths are gone."""
    due = []
    for draft in drafts:
        if draft.verdict.removes_link and not draft.last_error(Purpose.DELETE_HOST_END):
            draft.note_failure_of(Purpose.REMOVE_HOST_LINKS)
            if draft.is_untried(Purpose.REMOVE_HOST_LINKS):
                due.append(draft.target)
    if not due:
        return []
    return [Step(Purpose.REMOVE_HOST_LINKS, RemoveHostLinks(tuple(due)), tuple(due))]


def _remove_after_calls(draft: TargetDraft, owned: Owned, swept: Swept) -> None:
    """Plan to remove what a delegate's DEL needs to find and may leave: the chain's veths, devices and files."""
    if draft.unfinished:
        return
    if owned.interface == InterfaceState.PRESENT:
        if draft.blocked:
            return
        _delete_veths(draft, owned)
    for removal in swept.removals:
        draft.add_once((Purpose.REMOVE, removal.step), Remove(removal))


def _remove_orphaned_leases(draft: TargetDraft, owned: Owned, node: Node, going: Going) -> None:
    """Plan to remove the leases that no DEL releases: those that a power cut emptied, and those of earlier plugins."""
    stuck = draft.failures and owned.interface == InterfaceState.PRESENT
    if draft.target.source != Source.RECORD or draft.unfinished or draft.blocked or stuck:
        return
    facts = draft.facts
    addresses = [node.holders_of(ip) for ip in sorted(owned.owner.ips)]
    addresses = [holders for holders in addresses if not why_holder_is_unknown(holders)]
    inherited = [lease for holders in addresses for lease in inherited_leases(facts, owned, holders)]
    for folder in dict.fromkeys((lease_folder(owned.chain), *inherited_folders(facts))):
        leases = [lease for holders in addresses for lease in emptied_leases(facts, holders, folder, going)]
        leases += [lease for lease in inherited if lease.folder == folder]
        if leases:
            _remove_leases(draft, leases)
    # Another IPAM plugin's DEL goes by the container's ID alone, and so could undo an ADD that is running just now.
    if facts.before_us and owned.chain.inherited:
        for plugin in facts.before_us.delegates:
            if plugin.ipam_type and not (plugin.has(known.LEASES_IN_FILES) or plugin.has(known.FIXED_ADDRESSES)):
                draft.notes.append(f"leaving {plugin.ipam_type}'s lease: only a delegate's can be released")


def _remove_leases(draft: TargetDraft, leases: Sequence[Lease]) -> None:
    """Plan one attempt to remove these leases, which are all in one folder."""
    draft.add_once((Purpose.REMOVE_LEASES, leases[0].path), RemoveLeases(tuple(leases)))


def _conclude(draft: TargetDraft) -> None:
    """Plan a target's last steps: to look again, to remove a leak's leases, or to update or remove its record."""
    target = draft.target
    if draft.unfinished:
        draft.add(Purpose.LOOK_AGAIN, LookAgain())
    elif target.leak and target.leak.leases and not draft.blocked:
        for folder in dict.fromkeys(lease.folder for lease in target.leak.leases):
            _remove_leases(draft, [lease for lease in target.leak.leases if lease.folder == folder])
    elif target.record and target.source in (Source.RECORD, Source.DAMAGED):
        if not target.only_link:
            _close_record(draft)
        elif draft.verdict.removes_link and not draft.failures:
            # Without the link in the record, `repair` won't bring it back.
            draft.add_once(Purpose.NOTE_CUT, Save(replace(target.record, link=None)))


def _close_record(draft: TargetDraft) -> None:
    """Plan to remove the record or, if anything has failed, to save the first failure in it.

    A disk that can't be written doesn't fail a teardown: the record will be found dead later.
    """
    record = draft.target.record
    assert record
    name = Purpose.NOTE_FAILURE if draft.failures else Purpose.FORGET
    if error := draft.last_error(name):
        draft.notes.append(error.msg)
    elif not draft.failures:
        draft.add(name, Forget())
    elif draft.target.source == Source.RECORD:
        draft.add(name, Save(replace(record, state=DELETING, failure=draft.failures[0].msg)))
