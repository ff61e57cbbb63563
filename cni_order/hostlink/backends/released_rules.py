"""The iptables rules of the links that release 0.1 made, as far as removing them takes. Pure.

Each link has two chains of its own in the mangle table, and two in the filter table.
"""

from __future__ import annotations

from ...ruleset import Rule
from ..names import PREFIX, Names
from .iptables_rules import TO_ANY_LINK, rule

IN, FROM, TO, NAT = "CNI-ORDER-IN", "CNI-ORDER-FROM", "CNI-ORDER-TO", "CNI-ORDER-NAT"
GUARDED_TABLES = ("mangle", "filter")
TABLES = (*GUARDED_TABLES, "nat")
_ANY_LINK = PREFIX + "+"


def _rule(chain: str, match: tuple[str, ...], target: str, mark: str = "cni-order") -> Rule:
    return Rule(chain, (*match, "-m", "comment", "--comment", mark, "-j", target))


def hooks(table: str) -> list[Rule]:
    """All that a packet of no host link passes, however many there are."""
    if table == "nat":
        return [_rule("POSTROUTING", ("-o", _ANY_LINK), NAT)]
    ways = (("INPUT", "-i", IN), ("FORWARD", "-i", FROM), ("FORWARD", "-o", TO))
    return [_rule(chain, (direction, _ANY_LINK), target) for chain, direction, target in ways]


def exemption(table: str) -> Rule:
    """What keeps the shared chains off newer links, whose `from` they would drop and whose clients they would hide."""
    return rule(NAT if table == "nat" else TO, f"{TO_ANY_LINK} -j RETURN")


def dispatch(names: Names) -> list[Rule]:
    chains = ((IN, names.input_chain), (FROM, names.forward_chain))
    return [_rule(chain, ("-i", names.host_end), target, names.mark) for chain, target in chains]


def is_our_chain(chain: str) -> bool:
    return chain in (IN, FROM, TO, NAT) or (chain.startswith(("CNI-ORDER-I-", "CNI-ORDER-F-")) and len(chain) == 28)
