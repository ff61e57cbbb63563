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

# Held from writing a policy's rules until a link is in its group, and from finding that none is until they are gone.
LOCK = "the host links' shared chains"
_UNKNOWN_SETTINGS = ""  # Those of a group whose links no record here explains. No plan has them.


class Groups:
    """The host ends' device groups and routes, read once. To act on what it says, hold LOCK."""

    def __init__(self, context: Context, plans: Mapping[Attachment, LinkPlan] = {}) -> None:
        """For the attachments in `plans`, those plans count in place of the recorded ones."""
        self._store = context.store
        self._plans = {Names(attachment).host_end: plan for attachment, plan in plans.items()}
        self._netlink = Rtnetlink(context.host)
        self._settings: dict[int, str | None] = {}

    @cached_property
    def _routing_rules(self) -> list[tuple[RoutingRule, bytes]]:
        """Our routing rules on the host, each with the description that deletes it."""
        return [(rule, description) for rule, description in self._netlink.routing_rules() if policy.is_ours(rule)]

    @cached_property
    def _tables(self) -> dict[tuple[int, int], dict[Cidr, int]]:
        """Our routing tables, by IP version and number. Each maps a container's address to its link's index."""
        tables = {}
        for version, table in {(rule.version, rule.table) for rule, _ in self._routing_rules}:
            by_link = self._netlink.routes(version, table)
            tables[version, table] = {route.destination: index for index, routes in by_link.items() for route in routes}
        return tables

    @cached_property
    def _listed_groups(self) -> dict[int, int]:
        """The group of each host end that the kernel lists, by its index."""
        return self._netlink.link_groups(PREFIX)

    @cached_property
    def _groups(self) -> dict[int, int]:
        """The group of every link's host end, by its index.

        A listing can miss a link while others change, so one that has a route and isn't listed is asked for by name.
        """
        groups = dict(self._listed_groups)
        routed = {index for table in self._tables.values() for index in table.values()}
        for link in filter(None, map(self._link_at, routed - groups.keys())):
            groups[link.index] = link.group
        return groups

    def _link_at(self, index: int) -> Link | None:
        """The host's interface with this index, or None if it has gone."""
        name = self._netlink.netns.name(index)
        return self._netlink.link(name) if name else None

    @cached_property
    def used(self) -> set[int]:
        """The device groups that a host end is in."""
        return set(self._groups.values())

    @cached_property
    def addresses(self) -> dict[Cidr, int]:
        """The container addresses that are routed over a link, each with that link's group."""
        return {
            address: self._groups[index]
            for table in self._tables.values()
            for address, index in table.items()
            if index in self._groups
        }

    @property
    def idle_rules(self) -> list[tuple[RoutingRule, bytes]]:
        """Our routing rules that lead to an empty table, each with the description that deletes it."""
        return [
            (rule, description)
            for rule, description in self._routing_rules
            if not self._tables[rule.version, rule.table]
        ]

    def claim_number(self, plan: LinkPlan) -> LinkPlan:
        """Return the plan with a number that no links with other settings have, and count that number as taken.

        That is the very same plan, unless its number is another policy's. Then it takes the next that is free.
        """
        settings = policy.settings(plan)
        numbers = policy.candidates(plan)
        while self._settings_of(plan.group) not in (None, settings):
            plan = replace(plan, group=next(numbers))
        self._settings[plan.group] = settings
        return plan

    def _settings_of(self, number: int) -> str | None:
        """What `_read_settings` says of a group, or the settings that have claimed its number since."""
        if number not in self._settings:
            self._settings[number] = self._read_settings(number)
        return self._settings[number]

    def _read_settings(self, number: int) -> str | None:
        """The settings of the links in a group, by the oldest whose plan is known. None if the group has no link."""
        members = sorted(index for index, group in self._listed_groups.items() if group == number)
        for link in filter(None, map(self._link_at, members)):
            plan = self._plan_of(link)
            if plan and _may_be_in_group(plan, number):
                return policy.settings(plan)
        return _UNKNOWN_SETTINGS if members else None

    def _plan_of(self, link: Link) -> LinkPlan | None:
        """The plan of a host end's link: the one that was given, or else that of the record which its alias names."""
        if link.name in self._plans:
            return self._plans[link.name]
        attachment = attachment_of(link.alias)
        record = self._store.load(attachment) if attachment else None
        return record.link if isinstance(record, Record) else None


def _may_be_in_group(plan: LinkPlan, number: int) -> bool:
    """Whether a link with this plan can be in that group. A plan that couldn't be saved may have taken a later one."""
    return number == plan.group or number in islice(policy.candidates(plan), 4)
