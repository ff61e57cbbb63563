"""Removing owners' rules from the plugins' native nftables tables."""

from __future__ import annotations

from collections.abc import Sequence

from ..host.nftables import Nftables
from ..spec.document import Json
from ..spec.errors import IO_FAILURE, CniError
from . import native
from .owner import MASQUERADE, PORTS, SPOOF_CHECK, Owner


def shares_port_marks(nft: Nftables, owner: Owner) -> bool:
    """Whether the container has port mappings on another network, which portmap's DEL would take too."""
    return any(native.has_container_id(owner, r) and not native.owns_port_rule(owner, r) for r in _port_rules(nft))


def sweep(nft: Nftables, owners: Sequence[Owner], tries: int = 3) -> set[str]:
    """Remove the rules in one transaction. Returns the addresses whose port mappings went."""
    ports = _owned_port_rules(nft, [owner for owner in owners if PORTS in owner.kinds])
    masquerades = _owned_masquerade_rules(nft, [owner for owner in owners if MASQUERADE in owner.kinds])
    checks = _spoof_check_commands(nft, [owner for owner in owners if SPOOF_CHECK in owner.kinds])
    try:
        if commands := [*map(native.delete_rule, ports + masquerades), *checks]:
            nft.apply(commands)
    except CniError as error:
        if tries == 1 or error.code != IO_FAILURE:
            raise
        return sweep(nft, owners, tries - 1)  # Another program may have deleted one of them.
    return {word for rule in ports for word in native.operands(rule.get("expr"))}


def _port_rules(nft: Nftables) -> list[Json]:
    return [rule for chain in native.PORT_CHAINS for rule in nft.rules(*chain)]


def _owned_port_rules(nft: Nftables, owners: list[Owner]) -> list[Json]:
    holders: dict[str, list[Owner]] = {}
    for owner in owners:
        for ip in owner.ips:
            holders.setdefault(ip, []).append(owner)

    def is_owned(rule: Json) -> bool:
        candidates = (owner for word in native.operands(rule.get("expr")) for owner in holders.get(word, ()))
        return any(native.owns_port_rule(owner, rule) for owner in candidates)

    return list(filter(is_owned, _port_rules(nft))) if holders else []


def _owned_masquerade_rules(nft: Nftables, owners: list[Owner]) -> list[Json]:
    if not (rules := nft.rules(*native.MASQUERADE_CHAIN) if owners else []):
        return []
    from .marks import native_mark

    exact = {native.masquerade_mark(o.network, o.container_id, o.ifname) for o in owners if o.ifname}
    any_ifname = {(o.network, o.container_id) for o in owners if not o.ifname}
    return [
        rule
        for rule in rules
        if native.comment(rule).partition(",")[0] in exact
        or ((mark := native_mark(rule)) and (mark.network, mark.container_id) in any_ifname)
    ]


def _spoof_check_commands(nft: Nftables, owners: list[Owner]) -> list[Json]:
    family, table, _ = native.SPOOF_ENTRY
    names = dict.fromkeys(name for owner in owners for name in native.spoof_chains(owner))
    if not (chains := [name for name in names if nft.has(family, table, name)]):
        return []
    marks = {native.spoof_chains(owner)[0]: native.spoof_mark(owner) for owner in owners}
    commands = [
        native.delete_rule(rule)
        for rule in nft.rules(*native.SPOOF_ENTRY)
        if native.comment(rule)[: native.COMMENT_LIMIT] in map(marks.get, native.operands(rule.get("expr")))
    ]
    return commands + [command for name in chains for command in native.delete_chain(family, table, name)]
