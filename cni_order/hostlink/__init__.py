"""The built-in host link: a veth pair with no IPAM, and the routes, guard and rules that go with it.

Here are its `Kind`, its removal, and the interface of its back ends. None of this may load pyroute2, since DEL does
without. `lifecycle` makes, compares and changes links, and `surroundings` is their part in `doctor`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice

from ..config.hostlink import BACKENDS, IPTABLES, NFTABLES, PREFIX
from ..context import Context
from ..host.netlink import Link, Rtnetlink
from ..objects.kind import HOST_LINK, Difference, Kind, Removal
from ..records.identity import find_netns
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.addresses import Cidr, RoutingRule
from ..spec.errors import IO_FAILURE, CniError, Failures, charged_to
from ..spec.parameters import Attachment, sha512
from ..spec.value import replace
from . import policy
from .policy import Names, attachment_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from ..host.netns import Netns
    from ..objects.state import HostState
    from .policy import Policies

    class Backend(Protocol):
        def sync(self, context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
            """Say how the host's rules differ from those of these policies, and put that right if told to `write`.

            `addresses` are those of their links, each with its policy's number.
            """

        def sync_container(self, context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
            """The same for a container's own rules, of which there are none unless it keeps its clients' addresses."""

        def has_policy(self, context: Context, plan: LinkPlan) -> bool:
            """Whether the rules under its number are those of its settings."""

        def in_force(self, context: Context) -> set[int]:
            """The policies whose rules judge what their links send to the host."""

        def prune(self, context: Context, groups: Groups, suspects: Collection[int] | None, write: bool) -> list[str]:
            """Say what no link uses, and remove it if told to. With None for `suspects`, look even where it is slow."""

        def chains(self, number: int) -> list[str]:
            """The names that a policy's chains can have."""

        def describe(self, context: Context, number: int) -> list[str]: ...

        def shared(self, context: Context) -> list[str]:
            """What outlives all policies, in words."""

        def remove_shared(self, context: Context) -> None: ...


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
        failures = remove_remains(context, dict(removal.item for removal in removals))
        return {removal: own.merged() for removal in removals if (own := failures[removal.item[0]])}


KIND = HostLinks()


def remove_remains(context: Context, links: Mapping[Attachment, LinkPlan | None]) -> dict[Attachment, Failures]:
    """Remove all that links leave once their host ends are deleted. The plan is None where no record has it."""
    failures = {attachment: Failures() for attachment in links}
    if older := {Names(one): failures[one] for one, plan in links.items() if not plan or plan.has_own_chains}:
        from . import release_0_1

        with charged_to(older.values()):
            for names, error in release_0_1.remove(context, list(older)).items():
                older[names].append(error)
    for attachment, plan in links.items():
        if plan and plan.keeps_client:
            with failures[attachment]:
                _clear_container(context, attachment, plan)
    plans = [plan for plan in links.values() if plan and plan.backend]
    suspects = {name: {policy.number(plan) for plan in plans if plan.backend == name} for name in BACKENDS}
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
        backend_named(plan.backend).sync_container(context, netns, replace(plan, keeps_client=False), True)
        netlink = Rtnetlink(netns)
        for rule, description in netlink.routing_rules():
            if policy.is_ours(rule) and rule.table == policy.inner_number(plan):
                netlink.delete_routing_rule(description)


def _prune(context: Context, suspects: Mapping[str, Collection[int] | None], *, write: bool) -> list[str]:
    """What no link uses, in words. `suspects` are back ends, each with numbers to look at, or None to look hard."""
    groups = Groups(context)
    found = [
        text for name, some in suspects.items() for text in backend_named(name).prune(context, groups, some, write)
    ]
    for _, description in groups.idle_rules if write else ():
        Rtnetlink(context.host).delete_routing_rule(description)
    return found or ["our routing rules that lead to no link"] * bool(groups.idle_rules)


def unused(context: Context) -> list[str]:
    """The rules whose last link has gone with no DEL, in words."""
    if not _prune(context, dict.fromkeys(BACKENDS), write=False):
        return []
    with context.locks.node_wide(LOCK):  # An ADD may have been between its rules and its link.
        return _prune(context, dict.fromkeys(BACKENDS), write=False)


def remove_unused(context: Context) -> None:
    with context.locks.node_wide(LOCK):
        _prune(context, dict.fromkeys(BACKENDS), write=True)


def marked(context: Context) -> set[Attachment]:
    """The attachments that have a link, or rules of their own for one, whether or not they have a record."""
    from . import release_0_1

    links = ((link, attachment_of(link.alias)) for link in Rtnetlink(context.host).links(PREFIX))
    return release_0_1.marked(context) | {one for link, one in links if one and Names(one).host_end == link.name}


def shared(context: Context) -> list[str]:
    """What all links share, and outlives them, in words."""
    from . import release_0_1

    found = [text for name in BACKENDS for text in backend_named(name).shared(context)]
    routed = any(policy.is_ours(rule) for rule, _ in Rtnetlink(context.host).routing_rules())
    return list(dict.fromkeys((*found, *release_0_1.shared(context), *["our routing rules"] * routed)))


def remove_shared(context: Context) -> None:
    """For uninstalling. A link must never be up without its rules, so one that remains stops this."""
    from . import release_0_1

    with context.locks.node_wide(LOCK):
        links = [link.name for link in Rtnetlink(context.host).links(PREFIX) if link.group]
        if users := sorted(map(str, marked(context))) or links:
            raise CniError(IO_FAILURE, f"the host link of {users[0]} still needs them")
        _prune(context, {}, write=True)
        for name in BACKENDS:
            backend_named(name).remove_shared(context)
        release_0_1.remove_shared(context)


def chains(record: Record) -> list[str]:
    """The names of the chains that its link's packets meet, and other policies' don't."""
    own = backend_named(link.backend).chains(policy.number(link)) if (link := record.link) and link.backend else []
    return [*own, *Names(record.attachment).chains]


def rules(context: Context, attachment: Attachment) -> Iterator[str]:
    """The rules that one link's packets meet, for showing."""
    from . import release_0_1

    names, netlink = Names(attachment), Rtnetlink(context.host)
    yield from release_0_1.describe(context, names)
    if (link := netlink.link(names.host_end)) and link.group:
        for name in BACKENDS:
            yield from backend_named(name).describe(context, link.group)
        for rule, _ in netlink.routing_rules():
            if policy.is_ours(rule) and link.index in netlink.routes(rule.version, rule.table):
                yield f"ip -{rule.version} rule {rule.priority}: {rule}"


class Groups:
    """The host ends' device groups and routes, read once. To act on that, hold the host links' lock."""

    def __init__(self, context: Context, plans: Mapping[Attachment, LinkPlan] = {}) -> None:
        """`plans` stand in for those that are recorded."""
        self._store = context.store
        self._plans = {Names(attachment).host_end: plan for attachment, plan in plans.items()}
        self._netlink = Rtnetlink(context.host)
        self._owners: dict[int, tuple[str, bool] | None] = {}

    @cached_property
    def _rules(self) -> list[tuple[RoutingRule, bytes]]:
        return [(rule, description) for rule, description in self._netlink.routing_rules() if policy.is_ours(rule)]

    @cached_property
    def _routed(self) -> dict[tuple[int, int], dict[Cidr, int]]:
        """By family and table, each address with its link's index."""
        return {
            table: {route.destination: index for index, some in self._netlink.routes(*table).items() for route in some}
            for table in {(rule.version, rule.table) for rule, _ in self._rules}
        }

    @cached_property
    def _ends(self) -> dict[int, Link]:
        """A list of links that change meanwhile can miss one, so those that have a route are asked for by name."""
        ends = {link.index: link for link in self._netlink.links(PREFIX)}
        missed = {index for routes in self._routed.values() for index in routes.values()} - ends.keys()
        names = filter(None, map(self._netlink.netns.name, missed))
        return ends | {link.index: link for link in map(self._netlink.link, names) if link}

    @cached_property
    def used(self) -> set[int]:
        return {link.group for link in self._ends.values()}

    @cached_property
    def addresses(self) -> dict[Cidr, int]:
        """Those that are routed over a link, each with that link's group."""
        routed = (item for routes in self._routed.values() for item in routes.items())
        return {address: self._ends[index].group for address, index in routed if index in self._ends}

    @property
    def idle_rules(self) -> list[tuple[RoutingRule, bytes]]:
        """Our routing rules that lead to an empty table, each with the description that deletes it."""
        return [(rule, description) for rule, description in self._rules if not self._routed[rule.version, rule.table]]

    def settled(self, plan: LinkPlan) -> LinkPlan:
        """The plan itself, unless links with other settings have its number. Then it takes the next that is free."""
        others = (replace(plan, group=number) for number in policy.candidates(plan))
        while self._owner(policy.number(plan)) not in (None, _identity(plan)):
            plan = next(others)
        self._owners[policy.number(plan)] = _identity(plan)
        return plan

    def _owner(self, number: int) -> tuple[str, bool] | None:
        """None if the group is empty. Links that no record here explains may have any settings."""
        if number not in self._owners:
            members = sorted(self._netlink.links(PREFIX, number), key=lambda link: link.index)
            plans = (plan for plan in map(self._plan_of, members) if plan and _may_have(plan, number))
            self._owners[number] = next(map(_identity, plans), ("", False)) if members else None
        return self._owners[number]

    def _plan_of(self, link: Link) -> LinkPlan | None:
        if link.name in self._plans:
            return self._plans[link.name]
        found = (attachment := attachment_of(link.alias)) and self._store.load(attachment)
        return found.link if isinstance(found, Record) else None


def _identity(plan: LinkPlan) -> tuple[str, bool]:
    return policy.settings(plan), bool(plan.group)


def _may_have(plan: LinkPlan, number: int) -> bool:
    """A plan that couldn't be saved may have had to take a later number."""
    return number == policy.number(plan) or (bool(plan.group) and number in islice(policy.candidates(plan), 4))


def backend_named(name: str) -> Backend:
    if name == IPTABLES:  # A DEL loads only the one that it needs.
        from . import iptables

        return iptables
    assert name == NFTABLES
    from . import nftables

    return nftables


def choose_backend(context: Context, wanted: str | None) -> str:
    """With neither, nftables will say what is missing."""
    if wanted:
        return wanted
    from .nftables import works  # It imports this module.

    return NFTABLES if not context.runner.which("iptables") or works(context) else IPTABLES


def unused_policy(number: int) -> str:
    return f"the rules of host link group {number:#x}, which has no link"


def comment(rule: str, owner: str = "cni-order") -> str:
    """Rules are compared by their comments, as each version of iptables and nft prints a rule in its own way."""
    return f"{owner} {sha512(rule)[:8]}"
