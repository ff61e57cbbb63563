"""Finding and removing the rules of the links that release 0.1 made.

Each has two chains of its own in the mangle table, and two in the filter table.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ..config.hostlink import PREFIX
from ..context import Context
from ..host.firewalls import Iptables
from ..ruleset import Change, Rule
from ..spec.errors import IO_FAILURE, CniError
from ..spec.parameters import Attachment
from .iptables import TO_ANY_LINK, commented_rule, settle
from .policy import Names, attachment_of

IN, FROM, TO, NAT = "CNI-ORDER-IN", "CNI-ORDER-FROM", "CNI-ORDER-TO", "CNI-ORDER-NAT"
GUARDED_TABLES = ("mangle", "filter")
TABLES = (*GUARDED_TABLES, "nat")
_ANY_LINK = PREFIX + "+"


def _rule(chain: str, match: tuple[str, ...], target: str, mark: str = "cni-order") -> Rule:
    return Rule(chain, (*match, "-m", "comment", "--comment", mark, "-j", target))


def _hooks(table: str) -> list[Rule]:
    """All that a packet of no host link passes, however many there are."""
    if table == "nat":
        return [_rule("POSTROUTING", ("-o", _ANY_LINK), NAT)]
    ways = (("INPUT", "-i", IN), ("FORWARD", "-i", FROM), ("FORWARD", "-o", TO))
    return [_rule(chain, (direction, _ANY_LINK), target) for chain, direction, target in ways]


def _exemption(table: str) -> Rule:
    """What keeps the shared chains off newer links, whose `from` they would drop and whose clients they would hide."""
    return commented_rule(NAT if table == "nat" else TO, f"{TO_ANY_LINK} -j RETURN")


def _dispatch(names: Names) -> list[Rule]:
    chains = ((IN, names.input_chain), (FROM, names.forward_chain))
    return [_rule(chain, ("-i", names.host_end), target, names.mark) for chain, target in chains]


def _is_our_chain(chain: str) -> bool:
    return chain in (IN, FROM, TO, NAT) or (chain.startswith(("CNI-ORDER-I-", "CNI-ORDER-F-")) and len(chain) == 28)


def exempt_newer_links(context: Context, write: bool) -> list[str]:
    def difference(tool: Iptables, _: bool) -> list[Change]:
        changes = []
        for table in ("mangle", "nat"):
            wanted = _exemption(table)
            listed = tool.read(table, [wanted.chain])
            if wanted.chain in listed and all(one.comment != wanted.comment for one in listed.rules(wanted.chain)):
                changes.append(Change(table, insert=[wanted]))
        return changes

    return [text for tool in context.firewalls.all for text in settle(tool, partial(difference, tool), write)]


def _removal(tool: Iptables, links: Sequence[Names], whole: bool) -> list[Change]:
    jumps = {jump.target: jump for names in links for jump in _dispatch(names)}
    changes = []
    for table in GUARDED_TABLES:
        chains = sorted(tool.existing(table, jumps))
        change = Change(table, delete=[jumps[chain] for chain in chains], drop=chains)  # As we wrote them.
        if whole and chains:  # Only a refusal makes us look.
            listed = tool.survey(table, [IN, FROM], whole)
            found = [jump for chain in chains for jump in listed.jumps_to(chain)]
            held = {jump.target for jump in found if jump != jumps[jump.target]}
            change.delete = [jump for jump in found if jump == jumps[jump.target]]
            change.drop = [chain for chain in chains if chain not in held]
        changes.append(change)
    return changes


def remove(context: Context, links: Sequence[Names]) -> dict[Names, CniError]:
    """Remove from both back ends. Says whose chains had to be left."""
    owners = {chain: names for names in links for chain in names.chains}
    left = {}
    for tool in context.firewalls.all:
        tool.converge(partial(_removal, tool, links))
        for table in GUARDED_TABLES:
            for chain in tool.existing(table, owners):
                message = f"{tool.name}: left {table} {chain}: a rule that isn't ours jumps to it"
                left[owners[chain]] = CniError(IO_FAILURE, message)
    return left


def marked(context: Context) -> set[Attachment]:
    """The attachments that have such rules, as far as their marks and chain names agree."""
    return {
        attachment
        for tool in context.firewalls.all
        for table in GUARDED_TABLES
        for jump in tool.read(table, [IN]).rules(IN)
        if (attachment := attachment_of(jump.comment)) and Names(attachment).input_chain == jump.target
    }


def describe(context: Context, names: Names) -> Iterator[str]:
    for tool in context.firewalls.all:
        for name in GUARDED_TABLES:
            table = tool.read(name, (IN, FROM, *names.chains))
            for rule in (rule for chain in names.chains for rule in table.jumps_to(chain) + table.rules(chain)):
                yield f"{tool.name} -t {name} {rule.line()}"


def _shared_removal(tool: Iptables, _: bool = True) -> list[Change]:
    changes = []
    for table in TABLES:
        hooks = _hooks(table)
        listed = tool.survey(table, sorted({name for hook in hooks for name in (hook.chain, hook.target)}), whole=True)
        change = Change(table, drop=[chain for chain in listed.chains if _is_our_chain(chain)])
        change.delete = [jump for hook in hooks for jump in listed.jumps_to(hook.target) if jump == hook]
        changes.append(change)
    return changes


def shared(context: Context) -> list[str]:
    return [f"our shared chains in {tool.name}" for tool in context.firewalls.all if any(_shared_removal(tool))]


def remove_shared(context: Context) -> None:
    for tool in context.firewalls.all:
        tool.converge(partial(_shared_removal, tool))
