"""Rules of the plugins' own nftables tables, as `nft` lists and takes them in JSON. Pure."""

from __future__ import annotations

from collections.abc import Iterable

from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value

NativeChain = tuple[str, str, str]  # Family, table and name.
COMMENT_LIMIT = 128


def comment(rule: Json) -> str:
    return str(rule.get("comment", ""))


def operands(node: object) -> set[str]:
    """Every string in a rule's expressions: addresses, interface names and jump targets among them."""
    if isinstance(node, (dict, list)):
        return {word for item in (node.values() if isinstance(node, dict) else node) for word in operands(item)}
    return {node} if isinstance(node, str) else set()


def matched(rule: Json, field: str) -> str:
    """The single value that a rule requires of a field, such as `saddr` or `iifname`. Empty if there is none."""
    for match in (expression["match"] for expression in rule.get("expr", ()) if "match" in expression):
        if match.get("op") == "==" and field in operands(match.get("left")) and isinstance(match.get("right"), str):
            return str(match["right"])
    return ""


def removal(rules: Iterable[Json], chains: Iterable[NativeChain]) -> list[Json]:
    handles = ({key: rule[key] for key in ("family", "table", "chain", "handle")} for rule in rules)
    named = [{"chain": {"family": family, "table": table, "name": name}} for family, table, name in chains]
    return [
        *({"delete": {"rule": handle}} for handle in handles),
        *({verb: chain} for verb in ("flush", "delete") for chain in named),
    ]


@value
class NativeRules:
    """nftables rules of one chain, as `nft -j` prints their expressions. If one is missing, all are written anew."""

    table: Json
    chain: Json
    rules: tuple[list[Json], ...]
    comment: str = ""
    # Another release of the plugin keeps them in this chain.
    other_chain: str = ""


def matching(protocol: str, field: str, right: object, op: str = "==") -> Json:
    return {"match": {"op": op, "left": {"payload": {"protocol": protocol, "field": field}}, "right": right}}


def matching_address(field: str, cidr: Cidr, op: str = "==") -> Json:
    right = cidr.ip if cidr == cidr.alone else {"prefix": {"addr": cidr.ip, "len": cidr.prefix}}
    return matching(family(cidr), field, right, op)


def family(cidr: Cidr) -> str:
    return "ip" if cidr.version == 4 else "ip6"


def base_chain(name: str, kind: str, hook: str, priority: int) -> Json:
    return {"name": name, "type": kind, "hook": hook, "prio": priority, "policy": "accept"}
