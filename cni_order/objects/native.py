"""Which rules of the plugins' native nftables tables are an owner's. Pure."""

from __future__ import annotations

from ..spec.digest import sha512
from ..spec.document import Json
from .owner import Owner

# Each as family, table and chain.
MASQUERADE_CHAIN = ("inet", "cni_plugins_masquerade", "masq_checks")
SPOOF_ENTRY = ("bridge", "nat", "PREROUTING")
PORT_CHAINS = [
    (family, "cni_hostport", chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]
COMMENT_LIMIT = 128


def comment(rule: Json) -> str:
    return str(rule.get("comment", ""))


def masquerade_mark(network: str, container_id: str, ifname: str) -> str:
    return f"{sha512(network)[:16]}-{sha512(f'{ifname}:{container_id}')[:16]}"


def spoof_mark(owner: Owner) -> str:
    return f"macspoofchk-{owner.container_id}-{owner.ifname}"[:COMMENT_LIMIT]


def spoof_chains(owner: Owner) -> list[str]:
    """The first jumps to the second."""
    chain = f"cni-br-iface-{owner.container_id}-{owner.ifname}"
    return [chain, f"{chain}-mac"]


def operands(node: object) -> set[str]:
    """Every string in a rule's expressions: addresses, interface names and jump targets among them."""
    if isinstance(node, (dict, list)):
        return {word for item in (node.values() if isinstance(node, dict) else node) for word in operands(item)}
    return {node} if isinstance(node, str) else set()


def matched(rule: Json, field: str) -> str | None:
    """The single value that a rule requires of a field, such as `saddr` or `iifname`."""
    for match in (expression["match"] for expression in rule.get("expr", ()) if "match" in expression):
        if match.get("op") == "==" and field in operands(match.get("left")) and isinstance(match.get("right"), str):
            return str(match["right"])
    return None


def has_container_id(owner: Owner, rule: Json) -> bool:
    """A port mapping's comment is the container ID alone, the same on each of its networks."""
    wanted = owner.container_id[:COMMENT_LIMIT]
    return comment(rule) == wanted or (owner.ifname is None and comment(rule).startswith(wanted))


def owns_port_rule(owner: Owner, rule: Json) -> bool:
    return has_container_id(owner, rule) and bool(operands(rule.get("expr")) & owner.ips)


def delete_rule(rule: Json) -> Json:
    return {"delete": {"rule": {key: rule[key] for key in ("family", "table", "chain", "handle")}}}


def delete_chain(family: str, table: str, name: str) -> list[Json]:
    chain = {"chain": {"family": family, "table": table, "name": name}}
    return [{"flush": chain}, {"delete": chain}]
