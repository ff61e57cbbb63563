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

_CHAIN_PREFIX = "CNI-ORDER-"
_COMMENT = "cni-order"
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
    """Those of the host's iptables programs that list rules or chains of outdated links."""
    return [tool for tool in context.firewalls.all if any(_removal(tool, _COMMENT))]


def remains(context: Context) -> list[str]:
    """A description of each iptables back end that still has rules of an earlier release's host links."""
    return list(map(_describe_remains, _tools_with_remains(context)))


def _describe_remains(tool: Iptables) -> str:
    return f"the rules of an earlier release's host links in {tool.name}"


def sweep(context: Context, groups: Groups, write: bool) -> list[str]:
    """Say which rules of outdated links can go. With `write`, remove them too.

    None can go while there is a link whose policy lacks its nftables chains, since that link may need them.
    """
    if not groups.used <= nftables.numbers_with_rules(context):
        return []
    unused = nftables.prune_unknown_chains(context, write)
    for tool in _tools_with_remains(context):
        unused.append(_describe_remains(tool))
        if write:
            tool.converge(partial(_removal, tool, _COMMENT))
    return unused


def clear_container(context: Context, netns: Netns, plan: LinkPlan) -> None:
    """Remove, inside a container, the iptables rules by which its outdated link kept its clients' addresses."""
    owner = f"{_COMMENT}-{policy.inner_number(plan):08x}"
    with netns.entered():
        for tool in Firewalls(context.runner, netns).all:
            tool.converge(partial(_removal, tool, owner))
