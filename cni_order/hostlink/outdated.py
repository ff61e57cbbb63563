"""Removing the firewall rules of outdated links: those that an earlier release made in a way that this one doesn't.

Such a link is never mended. `repair` deletes it and makes a new one, and the old rules all go with the last such link.
"""

from __future__ import annotations

from functools import partial

from ..context import Context
from ..firewall.programs import Firewalls, Iptables
from ..firewall.ruleset import Change
from ..host.netns import Netns
from ..records.link import LinkPlan
from . import nftables, policy
from .groups import Groups

_CHAIN_PREFIX, _COMMENT = "CNI-ORDER-", "cni-order"
# By table, the built-in chains in which such links have rules.
_HOOKS = {
    "mangle": ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"),
    "filter": ("INPUT", "FORWARD"),
    "nat": ("PREROUTING", "POSTROUTING"),
}


def _removal(tool: Iptables, owner: str, _refused: bool = False) -> list[Change]:
    """The changes that take away our chains, and the rules of built-in chains whose comment starts with `owner`."""
    changes = []
    for table, hooks in _HOOKS.items():
        listed = tool.read(table, hooks)
        rules = [rule for hook in hooks for rule in listed.rules(hook) if rule.comment.partition(" ")[0] == owner]
        chains = [chain for chain in tool.chains(table) if chain.startswith(_CHAIN_PREFIX)]
        changes.append(Change(table, delete=rules, drop=chains))
    return changes


def _tools_with_remains(context: Context) -> list[Iptables]:
    return [tool for tool in context.firewalls.all if any(_removal(tool, _COMMENT))]


def remains(context: Context) -> list[str]:
    """The iptables rules of outdated links, in words."""
    return [f"the rules of an earlier release's host links in {tool.name}" for tool in _tools_with_remains(context)]


def sweep(context: Context, groups: Groups, write: bool) -> list[str]:
    """Say which rules of outdated links can go, and remove them if told to. None can while a link may need them."""
    if not groups.used <= nftables.numbers_with_rules(context):
        return []
    found = nftables.prune_unknown_chains(context, write) + remains(context)
    if write and found:
        for tool in _tools_with_remains(context):
            tool.converge(partial(_removal, tool, _COMMENT))
    return found


def clear_container(context: Context, netns: Netns, plan: LinkPlan) -> None:
    """Remove the iptables rules by which a container kept its clients' addresses."""
    owner = f"{_COMMENT}-{policy.inner_number(plan):08x}"
    with netns.entered():
        for tool in Firewalls(context.runner, netns).all:
            tool.converge(partial(_removal, tool, owner))
