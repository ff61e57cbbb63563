"""The iptables rules that let what a link's own rules have granted pass a DROP policy, such as Docker's or ufw's.

An accept in our nftables table doesn't overrule a drop in another, so our rules mark what they grant, and these accept
that mark. They have no comment and no other match, since only so do they come back from `nft list ruleset` as rules
that iptables can read.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from ..config.hostlink import PREFIX
from ..context import Context
from ..firewall.programs import Iptables
from ..firewall.ruleset import Change, Rule, Table
from ..spec.errors import CniError
from . import bans
from .policy import GRANTED, GRANTED_INBOUND, GRANTED_MASK

_CHAINS = ("INPUT", "FORWARD")


def _accept_rule(chain: str, direction: str, mark: int) -> Rule:
    """The rule that accepts packets with this mark which come from ("-i") or go to ("-o") a host link."""
    return Rule(
        chain, (direction, f"{PREFIX}+", "-m", "mark", "--mark", f"{mark:#x}/{GRANTED_MASK:#x}", "-j", "ACCEPT")
    )


# For what a container has begun, and the replies to that.
AT_TOP = (
    _accept_rule("INPUT", "-i", GRANTED),
    _accept_rule("FORWARD", "-i", GRANTED),
    _accept_rule("FORWARD", "-o", GRANTED),
)
# For connections to a container. `bans` says where it stands.
INBOUND = _accept_rule(bans.ENTRY, "-o", GRANTED_INBOUND)
_DETOUR = (*INBOUND.words[:-1], "RETURN")


def sync(context: Context, versions: Iterable[int], write: bool) -> list[str]:
    """Say how iptables differs from the rules that accept what links grant. With `write`, put that right too.

    An error of iptables is only logged, since a link must work where iptables doesn't.
    """
    differing = []
    for tool in filter(None, map(context.firewalls.default, versions)):
        if not (write or tool.has_table("filter")):  # Without that table nothing drops, so far.
            continue
        try:
            changes = tool.converge(partial(_needed_changes, tool)) if write else _needed_changes(tool)
        except CniError as error:
            say = context.log.warning if tool.has_table("filter") else context.log.info
            say(f"a DROP policy of iptables may stop what the host link grants: {error.msg}")
        else:
            if any(changes):
                differing.append(f"their rules in {tool.name}")
    return differing


def _needed_changes(tool: Iptables, _refused: bool = False) -> list[Change]:
    """The changes to the filter table that add the accepting rules that it lacks, and move a misplaced one."""
    listed = tool.read("filter", _CHAINS)
    lacking = (rule for rule in AT_TOP if rule not in listed.rules(rule.chain))
    change = Change("filter", insert=[rule for rule in lacking if not _is_made_by_nft(tool, listed, rule.chain)])
    if _is_made_by_nft(tool, listed, bans.ENTRY):
        return [change]
    chains = _chains_on_the_way(tool, listed)
    place, detours = bans.better_places(chains, INBOUND)
    wanted = [(detour, _DETOUR) for detour in detours]
    if place:
        change.delete = [rule for rules in chains.values() for rule in rules if rule.words == INBOUND.words]
        wanted.append((place, INBOUND.words))
    for where, words in wanted:  # Each is in a chain of its own, so none shifts another's position.
        staying = [rule for rule in chains[where.chain][: where.index] if rule not in change.delete]
        new_at_top = [rule for rule in change.insert if rule.chain == where.chain]
        change.place.append((Rule(where.chain, words), len(new_at_top) + len(staying)))
    return [change]


def _chains_on_the_way(tool: Iptables, listed: Table) -> dict[str, list[Rule]]:
    """The rules of FORWARD, and of the chains that it may send a connection to a container through, by chain."""
    chains: dict[str, list[Rule]] = {}
    names = {bans.ENTRY}
    while names:
        chains |= {name: listed.rules(name) for name in names}
        names = bans.chains_to_read(rule for name in names for rule in chains[name]) - chains.keys()
        if not all(name in listed for name in names):
            listed = tool.read("filter", names)
    return chains


def _is_made_by_nft(tool: Iptables, listed: Table, chain: str) -> bool:
    """Whether nft made a built-in chain, so that iptables can't add to it.

    iptables can't read such a chain, or, if it has another priority, lists it as empty.
    """
    empty = not listed.rules(chain) and f"-P {chain} DROP" not in listed.text
    disguised = empty and "incompatible base-chains" in listed.text and tool.may_have(listed.name, chain)
    return disguised or chain in listed.unreadable


def _removal(tool: Iptables, _refused: bool = False) -> list[Change]:
    """The change that deletes our accepting rules and their detours from the filter table."""
    listed = tool.survey("filter", _CHAINS, whole=True)
    rules = (rule for chain in listed.chains for rule in listed.rules(chain))
    return [
        Change("filter", delete=[rule for rule in rules if rule in AT_TOP or rule.words in (INBOUND.words, _DETOUR)])
    ]


def shared(context: Context) -> list[str]:
    """Our accepting rules in words, once for each iptables program that has any."""
    return [f"our rules that accept host links in {tool.name}" for tool in context.firewalls.all if any(_removal(tool))]


def remove_shared(context: Context) -> None:
    """Delete our accepting rules in every back end of iptables."""
    for tool in context.firewalls.all:
        tool.converge(partial(_removal, tool))
