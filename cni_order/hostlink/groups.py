"""Which device groups the host ends are in, and so which policies' numbers and rules are in use."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import islice

from ..config.hostlink import PREFIX
from ..context import Context
from ..host.rtmessages import Link
from ..host.rtnetlink import Rtnetlink
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.addresses import Cidr, RoutingRule
from ..spec.parameters import Attachment
from ..spec.value import replace
from . import policy
from .policy import Names, attachment_of


class Groups:
    """The host ends' device groups and routes, read once. To act on that, hold the host links' lock."""

    def __init__(self, context: Context, plans: Mapping[Attachment, LinkPlan] = {}) -> None:
        """`plans` stand in for those that are recorded."""
        self._store = context.store
        self._plans = {Names(attachment).host_end: plan for attachment, plan in plans.items()}
        self._netlink = Rtnetlink(context.host)
        self._owners: dict[int, str | None] = {}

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
        while self._owner(plan.group) not in (None, policy.settings(plan)):
            plan = next(others)
        self._owners[plan.group] = policy.settings(plan)
        return plan

    def _owner(self, number: int) -> str | None:
        """The settings of a group's links: empty if no record here explains them, and None if it has no link."""
        if number not in self._owners:
            members = sorted(self._netlink.links(PREFIX, number), key=lambda link: link.index)
            plans = (plan for plan in map(self._plan_of, members) if plan and _may_have(plan, number))
            self._owners[number] = next(map(policy.settings, plans), "") if members else None
        return self._owners[number]

    def _plan_of(self, link: Link) -> LinkPlan | None:
        if link.name in self._plans:
            return self._plans[link.name]
        found = (attachment := attachment_of(link.alias)) and self._store.load(attachment)
        return found.link if isinstance(found, Record) else None


def _may_have(plan: LinkPlan, number: int) -> bool:
    """Whether a link with this plan can be in that group. A plan that couldn't be saved may have taken a later one."""
    return number == plan.group or number in islice(policy.candidates(plan), 4)
