"""The iptables back end. It writes with the default iptables, and removes from both."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

from ...context import Context
from ...host import nftables
from ...host.iptables import Firewalls, Iptables
from ...host.netns import Netns
from ...records.link import LinkPlan
from ...ruleset import Change, Rule, Table
from ...spec.addresses import Cidr
from ...spec.errors import IO_FAILURE, CniError
from .. import policy
from ..groups import Groups
from ..policy import Policies
from . import comment, unused_policy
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


def sync(context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
    def difference(tool: Iptables, _: bool) -> list[Change]:
        # Others' rules in filter and nat may be many, and iptables-nft starts its listing over whenever one changes.
        listed = (listing(tool, name, rules.chains_to_list(name, policies), name == "mangle") for name in rules.TABLES)
        return [rules.difference(table, policies, tool.version) for table in listed]

    # IPv4 can't be turned off on a link, so it is filtered even where only IPv6 is used.
    versions = sorted({4, *(version for plan in policies.values() for version in policy.versions(plan))})
    tools = [default_tool(context.firewalls, version) for version in versions]
    return [text for tool in tools for text in settle(tool, partial(difference, tool), write)]


def sync_accepts(context: Context, versions: Iterable[int], write: bool) -> list[str]:
    """For links on nftables, which must work where iptables doesn't. Without a filter table nothing drops, so far."""

    def difference(tool: Iptables, _: bool) -> list[Change]:
        listed = tool.read("filter", rules.BUILT_IN["filter"])
        lacking = (rule for rule in rules.ACCEPTS if rule not in listed.rules(rule.chain))
        return [Change("filter", insert=[rule for rule in lacking if not _is_native(tool, listed, rule.chain)])]

    found = []
    for tool in filter(None, map(context.firewalls.default, versions)):
        try:
            found += settle(tool, partial(difference, tool), write) if write or tool.has_table("filter") else []
        except CniError as error:
            say = context.log.warning if tool.has_table("filter") else context.log.info
            say(f"a DROP policy of iptables may stop what the host link grants: {error.msg}")
    return found


def _is_native(tool: Iptables, listed: Table, chain: str) -> bool:
    """iptables lists a chain that nft made with another priority as empty, and refuses to add to it."""
    empty = not listed.rules(chain) and f"-P {chain} DROP" not in listed.text
    disguised = empty and "incompatible base-chains" in listed.text and tool.may_have(listed.name, chain)
    return disguised or chain in listed.unreadable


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


def _tables(tool: Iptables) -> Iterator[Table]:
    return (tool.survey(table, rules.chains_to_list(table, ()), whole=True) for table in rules.TABLES)


def _numbers(tool: Iptables, whole: bool) -> set[int]:
    """The policies that have rules. Each has a way in one shared chain, unless that was flushed."""
    tables = _tables(tool) if whole else [tool.read("mangle", [rules.HOST])]
    names = (
        name
        for table in tables
        for name in (*table.chains, *(rule.target for kind in rules.KINDS[table.name] for rule in table.rules(kind)))
    )
    return set(filter(None, map(rules.number_of, names)))


def has_policy(context: Context, plan: LinkPlan) -> bool:
    policies = {policy.number(plan): plan}
    return not any(
        rules.difference(listing(tool, name, rules.chains_to_list(name, policies), name == "mangle"), policies, version)
        for version in policy.versions(plan)
        for tool in [default_tool(context.firewalls, version)]
        for name in (("mangle", "nat") if plan.services else ("mangle",))
    )


def in_force(context: Context) -> set[int]:
    found: set[int | None] = set()
    for tool in context.firewalls.all:
        listed = tool.survey("mangle", rules.chains_to_list("mangle", ()), whole=True)
        ways = listed.rules(rules.HOST) if listed.jumps_to(rules.HOST) else []
        found.update(rules.number_of(way.target) for way in ways if listed.rules(way.target))
    return set(filter(None, found))


def _removal(tool: Iptables, doomed: Collection[int], last: bool, whole: bool) -> list[Change]:
    changes = []
    for table, kinds in rules.KINDS.items():
        chains = sorted(tool.existing(table, [rules.own_chain(kind, number) for number in doomed for kind in kinds]))
        ways = rules.ways_to(chains)  # As we wrote them.
        if whole and chains:  # Only a refusal makes us look.
            listed = tool.read(table, kinds)
            ways = [found for way in ways for found in listed.rules(way.chain) if found.target == way.target]
        changes.append(Change(table, delete=ways + (_marking(tool) if last and table == "mangle" else []), drop=chains))
    return changes


def _marking(tool: Iptables) -> list[Rule]:
    used = tool.may_have("mangle", rules.HOST)
    return rules.marking_hooks(tool.read("mangle", ("PREROUTING", "OUTPUT"))) if used else []


def prune(context: Context, groups: Groups, suspects: Collection[int] | None, write: bool) -> list[str]:
    """With the last policy goes what marks others' packets."""
    tools = [tool for tool in context.firewalls.all if any(map(tool.has_table, rules.TABLES))]
    numbers = set(suspects or ()).union(*(_numbers(tool, suspects is None) for tool in tools))
    doomed = numbers - groups.used if numbers else set()
    last = doomed == numbers and (bool(doomed) or (suspects is None and any(map(_marking, tools))))
    for tool in tools if write and (doomed or last) else ():
        tool.converge(partial(_removal, tool, doomed, last))
    return list(map(unused_policy, sorted(doomed))) or ["the iptables rules that mark packets for host links"] * last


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
    changes = []
    for listed in _tables(tool):
        accepts = (rule for chain in rules.BUILT_IN["filter"] for rule in listed.rules(chain) if rule in rules.ACCEPTS)
        change = Change(listed.name, delete=accepts, drop=filter(rules.is_our_chain, listed.chains))
        changes.append(rules.set_hooks(change, listed, {}))
    return changes


def shared(context: Context) -> list[str]:
    return [f"our shared chains in {tool.name}" for tool in context.firewalls.all if any(_shared_removal(tool))]


def remove_shared(context: Context) -> None:
    for tool in context.firewalls.all:
        tool.converge(partial(_shared_removal, tool))
