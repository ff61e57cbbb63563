"""Removing what host links leave behind: a policy's rules with its last link, and what all share when uninstalling.

The veth pairs themselves are deleted by the teardown, with the attachment's other interfaces.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from ..config.hostlink import PREFIX
from ..context import Context
from ..host.rtnetlink import Rtnetlink
from ..records.identity import find_netns
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment
from ..spec.value import replace
from . import accepts, barrier, detours, nftables, outdated, policy, withholding
from .groups import LOCK, Groups


def remove_remains(context: Context, links: Mapping[Attachment, LinkPlan | None]) -> dict[Attachment, Failures]:
    """Remove all that links leave once their host ends are deleted, and return what failed for each attachment.

    A link's plan is None if no record has it.
    """
    failures = {attachment: Failures() for attachment in links}
    for attachment, plan in links.items():
        if plan and plan.keeps_client:
            with failures[attachment]:
                _clear_container(context, attachment, plan)
        elif plan:
            with suppress(CniError, OSError):  # It has at most detours, which do no harm if they stay.
                _clear_container(context, attachment, plan)
    plans = [plan for plan in links.values() if plan]
    with charged_to(failures.values()):
        # A link always leaves its address in our table. Most DELs with no record had none, and need not take the lock.
        if plans or prune(context, sweep=False, write=False):
            with context.locks.node_wide(LOCK):
                prune(context, sweep=any(plan.is_outdated for plan in plans), write=True)
    return failures


def _clear_container(context: Context, attachment: Attachment, plan: LinkPlan) -> None:
    """Remove the link's rules from the container, whose netns may live on, as when podman disconnects one network."""
    record = context.store.load(attachment)
    if not (isinstance(record, Record) and (netns := find_netns(record))):
        return
    if plan.keeps_client:
        nftables.sync_container(context, netns, replace(plan, keeps_client=False), write=True)
        if plan.is_outdated:
            outdated.clear_container(context, netns, plan)
    netlink = Rtnetlink(netns)
    for rule, description in netlink.routing_rules():
        if policy.is_ours(rule) and rule.table & policy.INNER_MASK == policy.inner_number(plan):
            detours.remove_routes(netlink, rule)
            netlink.delete_routing_rule(description)


def prune(context: Context, *, sweep: bool, write: bool) -> list[str]:
    """Say which of our firewall and routing rules no link uses. With `write`, under LOCK, remove them too.

    With `sweep` that includes the rules of outdated links, which are slow to look for.
    """
    groups = Groups(context)
    unused_rules = nftables.prune(context, groups, write)
    if sweep:
        unused_rules += outdated.sweep(context, groups, write)
    if write:
        for _, description in groups.idle_rules:
            Rtnetlink(context.host).delete_routing_rule(description)
    if groups.idle_rules and not unused_rules:
        return ["our routing rules that lead to no link"]
    return unused_rules


def unused(context: Context) -> list[str]:
    """The rules whose last link has gone with no DEL, in words."""
    if not prune(context, sweep=True, write=False):
        return []
    with context.locks.node_wide(LOCK):  # An ADD may have been between its rules and its link.
        return prune(context, sweep=True, write=False)


def remove_unused(context: Context) -> None:
    """Remove the rules whose last link has gone with no DEL."""
    with context.locks.node_wide(LOCK):
        prune(context, sweep=True, write=True)


def linked_attachments(context: Context) -> set[Attachment]:
    """The attachments that have a host link, as the host ends' aliases say, whether or not they have a record."""
    attachments = set()
    for link in Rtnetlink(context.host).links(PREFIX):
        if attachment := policy.attachment_of_link(link.name, link.alias):
            attachments.add(attachment)
    return attachments


def shared(context: Context) -> list[str]:
    """What the host has of the rules and policies that all links share, and that outlive them, in words."""
    standing = nftables.shared(context) + accepts.shared(context) + outdated.remains(context)
    standing += barrier.shared(context.host)
    if withholding.exists(context.nft):
        standing.append(f"the table inet {withholding.TABLE}")
    if any(policy.is_ours(rule) for rule, _ in Rtnetlink(context.host).routing_rules()):
        standing.append("our routing rules")
    return standing


def remove_shared(context: Context) -> None:
    """Remove all that links share, for uninstalling. Raises CniError while one remains, as it needs its rules."""
    with context.locks.node_wide(LOCK):
        host_ends = [link.name for link in Rtnetlink(context.host).links(PREFIX) if link.group]
        users = sorted(map(str, linked_attachments(context))) or host_ends
        if users:
            raise CniError(IO_FAILURE, f"the host link of {users[0]} still needs them")
        nftables.remove_shared(context)
        prune(context, sweep=True, write=True)
        accepts.remove_shared(context)
        barrier.remove_shared(context.host)
        withholding.remove(context.nft)
