"""Rules of the plugins' own nftables tables, as `nft` lists and takes them in JSON. Pure.

A listed rule is an object with its `family`, `table`, `chain`, `handle`, `comment` and a list of expressions, `expr`.
The first half of this file reads such rules, and the second spells the expressions of those that are wanted.
"""

from __future__ import annotations

from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value

NativeChain = tuple[str, str, str]  # Family, table and name.
COMMENT_LIMIT = 128  # The plugins cut a longer comment to this many characters.


def comment(rule: Json) -> str:
    """A listed rule's comment. Empty if it has none."""
    return str(rule.get("comment", ""))


def operands(node: object) -> set[str]:
    """Every string in a rule's expressions: addresses, interface names and jump targets among them."""
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, list):
        return {word for item in node for word in operands(item)}
    return {node} if isinstance(node, str) else set()


def matched(rule: Json, field: str) -> str:
    """The single value that a rule requires of a field, such as `saddr` or `iifname`. Empty if there is none."""
    for expression in rule.get("expr", ()):
        if "match" not in expression:
            continue
        match = expression["match"]
        if match.get("op") == "==" and field in operands(match.get("left")) and isinstance(match.get("right"), str):
            return str(match["right"])
    return ""


@value
class NativeRules:
    """Wanted nftables rules of one chain. If one is missing, all are written anew, so that their order is right."""

    table: tuple[str, str]  # Its family and name.
    chain: Json  # As `nft -j` takes it: a name, and for a base chain also its hook.
    rules: tuple[list[Json], ...]  # The expressions of each rule, as `nft -j` prints them.
    comment: str = ""
    other_chain: str = ""  # Another release of the plugin keeps them in this chain, and that is as good.


def matching(protocol: str, field: str, right: object, op: str = "==") -> Json:
    """The expression that compares a field of a packet's header with `right`."""
    return {"match": {"op": op, "left": {"payload": {"protocol": protocol, "field": field}}, "right": right}}


def matching_address(field: str, cidr: Cidr, op: str = "==") -> Json:
    """The expression that compares `saddr` or `daddr` with an address or a network."""
    right = cidr.ip if cidr == cidr.alone else {"prefix": {"addr": cidr.ip, "len": cidr.prefix}}
    return matching(family(cidr.version), field, right, op)


def family(version: int) -> str:
    """The name that nftables has for IPv4 or IPv6."""
    return "ip" if version == 4 else "ip6"


def base_chain(name: str, chain_type: str, hook: str, priority: int) -> Json:
    """The declaration of a chain that is attached to a hook, and accepts by default."""
    return {"name": name, "type": chain_type, "hook": hook, "prio": priority, "policy": "accept"}
