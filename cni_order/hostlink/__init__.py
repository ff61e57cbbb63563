"""The built-in host link: a veth pair with no IPAM, and the routes, guard and rules that go with it.

This is what teardown sees of it, and nothing here may load pyroute2, since DEL does without. `linking` is its part
in ADD, `mending` in CHECK and `repair`, `changing` in `apply`, and `surroundings` in `doctor`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..config.hostlink import NFTABLES
from ..context import Context
from ..host.rtnetlink import Rtnetlink
from ..records.identity import find_netns
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment
from ..spec.value import replace
from . import backends, policy
from .groups import Groups
from .names import PREFIX, Names, attachment_of

__all__ = ["Names", "marked", "remove_remains", "remove_shared", "remove_unused", "rules", "shared", "unused"]

# Held from writing a policy's rules until a link is in its group, and from finding that none is until they are gone.
LOCK = "the host links' shared chains"


def remove_remains(context: Context, links: Mapping[Attachment, LinkPlan | None]) -> dict[Attachment, Failures]:
    """Remove all that links leave once their host ends are deleted. The plan is None where no record has it."""
    failures = {attachment: Failures() for attachment in links}
    if older := {Names(one): failures[one] for one, plan in links.items() if not plan or plan.has_own_chains}:
        from .backends import released

        with charged_to(older.values()):
            for names, error in released.remove(context, list(older)).items():
                older[names].append(error)
    for attachment, plan in links.items():
        if plan and plan.keeps_client:
            with failures[attachment]:
                _clear_container(context, attachment, plan)
    plans = [plan for plan in links.values() if plan and plan.backend]
    suspects = {name: {policy.number(plan) for plan in plans if plan.backend == name} for name in backends.NAMES}
    concerned = {name: numbers for name, numbers in suspects.items() if numbers or len(plans) < len(links)}
    with charged_to(failures.values()):
        # A link on nftables always leaves its address. Most other DELs need not wait for the lock.
        if concerned.get(NFTABLES) or (links and _prune(context, concerned, write=False)):
            with context.locks.node_wide(LOCK):
                _prune(context, concerned, write=True)
    return failures


def _clear_container(context: Context, attachment: Attachment, plan: LinkPlan) -> None:
    """Its netns may live on, as when podman disconnects one network."""
    record = context.store.load(attachment)
    if isinstance(record, Record) and plan.backend and (netns := find_netns(record)):
        backends.named(plan.backend).sync_container(context, netns, replace(plan, keeps_client=False), True)
        netlink = Rtnetlink(netns)
        for rule, description in netlink.routing_rules():
            if policy.is_ours(rule) and rule.table == policy.inner_number(plan):
                netlink.delete_routing_rule(description)


def _prune(context: Context, suspects: Mapping[str, Collection[int] | None], *, write: bool) -> list[str]:
    """What no link uses, in words. `suspects` are back ends, each with numbers to look at, or None to look hard."""
    groups = Groups(context)
    found = [
        text for name, some in suspects.items() for text in backends.named(name).prune(context, groups, some, write)
    ]
    for _, description in groups.idle_rules if write else ():
        Rtnetlink(context.host).delete_routing_rule(description)
    return found or ["our routing rules that lead to no link"] * bool(groups.idle_rules)


def unused(context: Context) -> list[str]:
    """The rules whose last link has gone with no DEL, in words."""
    if not _prune(context, dict.fromkeys(backends.NAMES), write=False):
        return []
    with context.locks.node_wide(LOCK):  # An ADD may have been between its rules and its link.
        return _prune(context, dict.fromkeys(backends.NAMES), write=False)


def remove_unused(context: Context) -> None:
    with context.locks.node_wide(LOCK):
        _prune(context, dict.fromkeys(backends.NAMES), write=True)


def marked(context: Context) -> set[Attachment]:
    """The attachments that have a link, or rules of their own for one, whether or not they have a record."""
    from .backends import released

    links = ((link, attachment_of(link.alias)) for link in Rtnetlink(context.host).links(PREFIX))
    return released.marked(context) | {one for link, one in links if one and Names(one).host_end == link.name}


def shared(context: Context) -> list[str]:
    """What all links share, and outlives them, in words."""
    from .backends import released

    found = [text for name in backends.NAMES for text in backends.named(name).shared(context)]
    routed = any(policy.is_ours(rule) for rule, _ in Rtnetlink(context.host).routing_rules())
    return list(dict.fromkeys((*found, *released.shared(context), *["our routing rules"] * routed)))


def remove_shared(context: Context) -> None:
    """For uninstalling. A link must never be up without its rules, so one that remains stops this."""
    from .backends import released

    with context.locks.node_wide(LOCK):
        links = [link.name for link in Rtnetlink(context.host).links(PREFIX) if link.group]
        if users := sorted(map(str, marked(context))) or links:
            raise CniError(IO_FAILURE, f"the host link of {users[0]} still needs them")
        _prune(context, {}, write=True)
        for name in backends.NAMES:
            backends.named(name).remove_shared(context)
        released.remove_shared(context)


def rules(context: Context, attachment: Attachment) -> Iterator[str]:
    """The rules that one link's packets meet, for showing."""
    from .backends import released

    names, netlink = Names(attachment), Rtnetlink(context.host)
    yield from released.describe(context, names)
    if (link := netlink.link(names.host_end)) and link.group:
        for name in backends.NAMES:
            yield from backends.named(name).describe(context, link.group)
        for rule, _ in netlink.routing_rules():
            if policy.is_ours(rule) and link.index in netlink.routes(rule.version, rule.table):
                yield f"ip -{rule.version} rule {rule.priority}: {rule}"
