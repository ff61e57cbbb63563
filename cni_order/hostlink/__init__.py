"""The built-in host link: a veth pair with no IPAM, and the routes, guard and rules that go with it.

Here are its `Kind` and its removal. None of this may load pyroute2, since DEL does without. `lifecycle` makes, compares
and changes links, and `surroundings` is their part in `doctor`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ..config.hostlink import PREFIX
from ..context import Context
from ..host.rtnetlink import Rtnetlink
from ..objects.kind import HOST_LINK, Difference, Kind, Removal
from ..records.identity import find_netns
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment
from ..spec.value import replace
from . import accepts, barrier, nftables, outdated, policy
from .groups import Groups
from .policy import Names, attachment_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..objects.state import HostState

# Held from writing a policy's rules until a link is in its group, and from finding that none is until they are gone.
LOCK = "the host links' shared chains"


class HostLinks(Kind):
    """What a link should have follows from its plan, and links share rules, so they are compared all at once."""

    name = HOST_LINK

    def find(self, state: HostState) -> Iterator[Difference]:
        if any(record.link for record, _ in state.live):
            from . import lifecycle  # It loads pyroute2.

            yield from lifecycle.differences(state.context, state.live)

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        from . import lifecycle

        return lifecycle.restore(state.context, state.live, differences)

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        """Each item is an attachment and its plan."""
        failures = _remove_remains(context, dict(removal.item for removal in removals))
        return {removal: own.merged() for removal in removals if (own := failures[removal.item[0]])}


KIND = HostLinks()


def _remove_remains(context: Context, links: Mapping[Attachment, LinkPlan | None]) -> dict[Attachment, Failures]:
    """Remove all that links leave once their host ends are deleted. The plan is None where no record has it."""
    failures = {attachment: Failures() for attachment in links}
    for attachment, plan in links.items():
        if plan and plan.keeps_client:
            with failures[attachment]:
                _clear_container(context, attachment, plan)
    plans = list(filter(None, links.values()))
    with charged_to(failures.values()):
        # A link always leaves its address in our table. Most DELs with no record had none, and need not take the lock.
        if plans or prune(context, sweep=False, write=False):
            with context.locks.node_wide(LOCK):
                prune(context, sweep=any(plan.is_outdated for plan in plans), write=True)
    return failures


def _clear_container(context: Context, attachment: Attachment, plan: LinkPlan) -> None:
    """Remove the link's rules from the container, whose netns may live on, as when podman disconnects one network."""
    record = context.store.load(attachment)
    if isinstance(record, Record) and (netns := find_netns(record)):
        nftables.sync_container(context, netns, replace(plan, keeps_client=False), True)
        if plan.is_outdated:
            outdated.clear_container(context, netns, plan)
        netlink = Rtnetlink(netns)
        for rule, description in netlink.routing_rules():
            if policy.is_ours(rule) and rule.table == policy.inner_number(plan):
                netlink.delete_routing_rule(description)


def prune(context: Context, *, sweep: bool, write: bool) -> list[str]:
    """Say what no link uses, and remove it if told to `write`, which takes LOCK.

    With `sweep` that includes the rules of outdated links, which are slow to look for.
    """
    groups = Groups(context)
    found = nftables.prune(context, groups, write)
    if sweep:
        found += outdated.sweep(context, groups, write)
    if write:
        for _, description in groups.idle_rules:
            Rtnetlink(context.host).delete_routing_rule(description)
    if groups.idle_rules and not found:
        return ["our routing rules that lead to no link"]
    return found


def unused(context: Context) -> list[str]:
    """The rules whose last link has gone with no DEL, in words."""
    if not prune(context, sweep=True, write=False):
        return []
    with context.locks.node_wide(LOCK):  # An ADD may have been between its rules and its link.
        return prune(context, sweep=True, write=False)


def remove_unused(context: Context) -> None:
    with context.locks.node_wide(LOCK):
        prune(context, sweep=True, write=True)


def marked(context: Context) -> set[Attachment]:
    """The attachments that have a link, whether or not they have a record."""
    links = ((link, attachment_of(link.alias)) for link in Rtnetlink(context.host).links(PREFIX))
    return {attachment for link, attachment in links if attachment and Names(attachment).host_end == link.name}


def shared(context: Context) -> list[str]:
    """What all links share, and outlives them, in words."""
    found = nftables.shared(context) + accepts.shared(context) + outdated.remains(context)
    found += barrier.shared(context.host)
    if any(policy.is_ours(rule) for rule, _ in Rtnetlink(context.host).routing_rules()):
        found.append("our routing rules")
    return found


def remove_shared(context: Context) -> None:
    """For uninstalling. A link must never be up without its rules, so one that remains stops this."""
    with context.locks.node_wide(LOCK):
        links = [link.name for link in Rtnetlink(context.host).links(PREFIX) if link.group]
        if users := sorted(map(str, marked(context))) or links:
            raise CniError(IO_FAILURE, f"the host link of {users[0]} still needs them")
        nftables.remove_shared(context)
        prune(context, sweep=True, write=True)
        accepts.remove_shared(context)
        barrier.remove_shared(context.host)


def chains(record: Record) -> list[str]:
    """The names of the chains that its link's packets meet, and other policies' don't."""
    return nftables.chains(record.link.group) if record.link else []


def rules(context: Context, attachment: Attachment) -> Iterator[str]:
    """The rules that one link's packets meet, for showing."""
    netlink = Rtnetlink(context.host)
    if (link := netlink.link(Names(attachment).host_end)) and link.group:
        yield from nftables.describe(context, link.group)
        for rule, _ in netlink.routing_rules():
            if policy.is_ours(rule) and link.index in netlink.routes(rule.version, rule.table):
                yield f"ip -{rule.version} rule {rule.priority}: {rule}"
