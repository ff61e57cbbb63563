"""The iptables back end. It writes with the default iptables, and removes from both."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial

from ...context import Context
from ...host import nftables
from ...host.iptables import Firewalls, Iptables
from ...host.netns import Netns
from ...records.link import LinkPlan
from ...ruleset import Change, Table
from ...spec.errors import IO_FAILURE, CniError
from .. import policy
from ..policy import Policies
from . import comment
from . import iptables_rules as rules


def default_tool(firewalls: Firewalls, version: int) -> Iptables:
    if not (tool := firewalls.default(version)):
        raise CniError(IO_FAILURE, f"hostLink: its IPv{version} rules need iptables, which isn't installed")
    return tool


def listing(tool: Iptables, table: str, chains: Collection[str], whole: bool = True) -> Table:
    listed = tool.survey(table, chains, whole)
    if listed.unreadable:
        chain = min(listed.unreadable)
        raise CniError(IO_FAILURE, f"hostLink: {tool.name}: a native nft rule makes {table} {chain} unreadable")
    return listed


def settle(tool: Iptables, difference: Callable[[bool], list[Change]], write: bool) -> list[str]:
    """One restore at most."""
    changes = filter(None, tool.converge(difference) if write else difference(False))
    return [f"{tool.name} rules differ in {change.table} {' '.join(change.chains)}" for change in changes]


def sync(context: Context, policies: Policies, write: bool) -> list[str]:
    def difference(tool: Iptables, _: bool) -> list[Change]:
        listed = (listing(tool, table, rules.chains_to_list(table, policies)) for table in rules.TABLES)
        return [rules.difference(table, policies, tool.version) for table in listed]

    # IPv4 can't be turned off on a link, so it is filtered even where only IPv6 is used.
    versions = sorted({4, *(version for plan in policies.values() for version in policy.versions(plan))})
    tools = [default_tool(context.firewalls, version) for version in versions]
    return [text for tool in tools for text in settle(tool, partial(difference, tool), write)]


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    hooks, owner = rules.in_container(plan)
    wanted = [comment(text, owner).encode() for texts in hooks.values() for text in texts]

    def difference(tool: Iptables, _: bool) -> list[Change]:
        if tool.backend == "nft":  # To start a program in each container would take most of a repair's time.
            present = nftables.undecoded_rules(netns, "ip" if tool.version == 4 else "ip6", "mangle")
            if all(one in present for one in wanted) and present.count(owner.encode()) == len(wanted):
                return []
        return [rules.set_hooks(Change("mangle"), listing(tool, "mangle", rules.BUILT_IN["mangle"]), hooks, owner)]

    firewalls = Firewalls(context.runner, netns)
    tools = [default_tool(firewalls, v) for v in policy.versions(plan)] if plan.keeps_client else firewalls.all
    with netns.entered():
        return [text for tool in tools for text in settle(tool, partial(difference, tool), write)]


def _tables(tool: Iptables, numbers: Collection[int] = ()) -> Iterator[Table]:
    return (tool.survey(table, rules.chains_to_list(table, numbers), whole=True) for table in rules.TABLES)


def numbers(context: Context) -> set[int]:
    found: set[int | None] = set()
    for tool in context.firewalls.all:
        for table in _tables(tool) if _is_used(tool) else ():
            targets = (rule.target for kind in rules.KINDS[table.name] for rule in table.rules(kind))
            found.update(map(rules.number_of, (*table.chains, *targets)))
    return set(filter(None, found))


def _is_used(tool: Iptables) -> bool:
    return any(map(tool.has_table, rules.TABLES))


def _removal(tool: Iptables, doomed: Collection[int], whole: bool) -> list[Change]:
    changes = []
    for table, kinds in rules.KINDS.items():
        chains = sorted(tool.existing(table, [rules.own_chain(kind, number) for number in doomed for kind in kinds]))
        ways = rules.ways_to(chains)  # As we wrote them.
        if whole and chains:  # Only a refusal makes us look.
            listed = tool.survey(table, kinds, whole)
            ways = [found for way in ways for found in listed.rules(way.chain) if found.target == way.target]
        changes.append(Change(table, delete=ways, drop=chains))
    return changes


def remove(context: Context, numbers: Collection[int]) -> None:
    for tool in context.firewalls.all:
        tool.converge(partial(_removal, tool, numbers))


def describe(context: Context, number: int) -> list[str]:
    return [
        f"{tool.name} -t {table} {rule.line()}"
        for tool in context.firewalls.all
        for table, kinds in rules.KINDS.items()
        for chains in [[rules.own_chain(kind, number) for kind in kinds]]
        for listed in [tool.read(table, chains)]
        for chain in chains
        for rule in listed.rules(chain)
    ]


def _shared_removal(tool: Iptables, _: bool = True) -> list[Change]:
    return [
        rules.set_hooks(Change(listed.name, drop=filter(rules.is_our_chain, listed.chains)), listed, {})
        for listed in _tables(tool)
    ]


def shared(context: Context) -> list[str]:
    return [f"our shared chains in {tool.name}" for tool in context.firewalls.all if any(_shared_removal(tool))]


def remove_shared(context: Context) -> None:
    for tool in context.firewalls.all:
        tool.converge(partial(_shared_removal, tool))
