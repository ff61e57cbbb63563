"""Writing, comparing and removing the host links' rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..host.iptables import Firewalls, Iptables
from ..records.link import LinkPlan
from ..ruleset import Change
from ..spec.errors import IO_FAILURE, CniError
from ..spec.parameters import Attachment, is_ifname, is_name
from . import policy
from .plan import MARK, Names

LOCK = "the host links' shared chains"
Links = Sequence[tuple[Names, LinkPlan]]
Changes = list[tuple[Iptables, Change]]


def _by_tool(firewalls: Firewalls, links: Links) -> list[tuple[Iptables, Links]]:
    found: list[tuple[Iptables, Links]] = []
    for version in (4, 6):
        if not (users := [link for link in links if version in policy.versions(link[1])]):
            continue
        if not (tool := firewalls.default(version)):
            raise CniError(IO_FAILURE, f"hostLink: its IPv{version} rules need iptables, which isn't installed")
        found.append((tool, users))
    return found


def _difference(tool: Iptables, links: Links, whole: bool = False) -> list[Change]:
    own = [chain for names, _ in links for chain in names.chains]
    changes = []
    for table in policy.TABLES:
        existing = tool.existing(table, [policy.IN, policy.FROM, *own]) if table in policy.GUARDED_TABLES else set()
        chains = {*(hook.chain for hook in policy.hooks(table)), *policy.shared_chains(table)}
        if existing.intersection(own):  # Otherwise nothing can jump to them, so the long chains needn't be listed.
            chains |= existing
        listed = tool.survey(table, sorted(chains), whole)
        if listed.unreadable:
            chain = min(listed.unreadable)
            raise CniError(IO_FAILURE, f"hostLink: {tool.name}: a native nft rule makes {table} {chain} unreadable")
        changes.append(policy.difference(listed, existing, list(links), tool.version))
    return changes


def differences(firewalls: Firewalls, links: Links) -> Changes:
    found = ((tool, change) for tool, users in _by_tool(firewalls, links) for change in _difference(tool, users))
    return [(tool, change) for tool, change in found if change]


def ensure(firewalls: Firewalls, links: Links) -> Changes:
    """One restore for each family, of the difference, which is returned. Call it under LOCK."""
    return [
        (tool, change)
        for tool, users in _by_tool(firewalls, links)
        for change in tool.converge(partial(_difference, tool, users))
        if change
    ]


def _removal(tool: Iptables, links: Sequence[Names], whole: bool) -> list[Change]:
    jumps = {jump.target: jump for names in links for jump in policy.dispatch(names)}
    changes = []
    for table in policy.GUARDED_TABLES:
        chains = sorted(tool.existing(table, jumps))
        change = Change(table, delete=[jumps[chain] for chain in chains], drop=chains)  # As we wrote them.
        if whole and chains:  # Only a refusal makes us look.
            listed = tool.survey(table, [policy.IN, policy.FROM], whole)
            found = [jump for chain in chains for jump in listed.jumps_to(chain)]
            held = {jump.target for jump in found if jump != jumps[jump.target]}
            change.delete = [jump for jump in found if jump == jumps[jump.target]]
            change.drop = [chain for chain in chains if chain not in held]
        changes.append(change)
    return changes


def remove(firewalls: Firewalls, links: Sequence[Names]) -> dict[Names, CniError]:
    """Remove from both back ends. Says whose chains had to be left."""
    owners = {chain: names for names in links for chain in names.chains}
    left = {}
    for tool in firewalls.all:
        tool.converge(partial(_removal, tool, links))
        for table in policy.GUARDED_TABLES:
            for chain in tool.existing(table, owners):
                message = f"{tool.name}: left {table} {chain}: a rule that isn't ours jumps to it"
                left[owners[chain]] = CniError(IO_FAILURE, message)
    return left


def marked(firewalls: Firewalls) -> set[Attachment]:
    """The attachments that have link rules, as far as their marks and chain names agree."""
    found = set()
    for tool in firewalls.all:
        for table in policy.GUARDED_TABLES:
            for jump in tool.read(table, [policy.IN]).rules(policy.IN):
                network, container_id, ifname, *_ = [*jump.comment.removeprefix(MARK).split("/"), "", ""]
                attachment = Attachment(network, container_id, ifname)
                valid = is_name(network) and is_name(container_id) and is_ifname(ifname)
                if valid and Names(attachment).input_chain == jump.target:
                    found.add(attachment)
    return found


def shared_removal(tool: Iptables) -> list[Change]:
    """The change that removes our hooks and every chain of ours, for uninstalling."""
    changes = []
    for table in policy.TABLES:
        hooks = policy.hooks(table)
        listed = tool.survey(table, sorted({name for hook in hooks for name in (hook.chain, hook.target)}), whole=True)
        change = Change(table, drop=[chain for chain in listed.chains if policy.is_our_chain(chain)])
        change.delete = [jump for hook in hooks for jump in listed.jumps_to(hook.target) if jump == hook]
        changes.append(change)
    return changes
