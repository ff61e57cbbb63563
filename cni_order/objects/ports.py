"""portmap's rules: jumps and a chain in iptables, or native rules that name the container but no network. Pure."""

from __future__ import annotations

from collections.abc import Iterator

from ..ruleset import Rule
from ..spec.document import Json
from ..spec.parameters import is_name
from . import native
from .needs import Made, Need
from .owner import Mark, Owner, iptables_mark, is_marked
from .sweep import Listings, Sweep, Wanted

NAME = "ports"
ENTRY = "CNI-HOSTPORT-DNAT"
NATIVE = [
    (family, "cni_hostport", chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]


def wanted(owner: Owner) -> tuple[list[Wanted], list[native.NativeChain]]:
    return [("nat", owner.dnat_chain, ENTRY, 0)], NATIVE


def addresses(owner: Owner, listings: Listings) -> set[str]:
    """Native rules don't count: they may be those of the container's other network."""
    return {rule.dnat_ip for _, table in listings.each("nat") for rule in table.rules(owner.dnat_chain)}


def remove(owner: Owner, sweep: Sweep) -> None:
    chain, found = owner.dnat_chain, sweep.found(owner)
    for edit in sweep.holding(owner, "nat", chain, ENTRY):
        body = edit.rules(chain)
        marked = [jump for jump in edit.jumps_to(chain) if jump.chain == ENTRY and is_marked(jump.comment)]
        ours = [jump for jump in marked if owner.wrote(jump.comment)]
        if owner.shared or (marked and (owner.goes_by_address or ours != marked)):
            # The rules inside carry no mark, so tell them apart by address, and the rest by port.
            theirs = {rule for rule in body if rule.target == "DNAT" and rule.dnat_ip not in owner.ips}
            # Where another container with this chain has the address now, its jumps say which ports are its own.
            listed = {port for jump in marked if jump not in ours for port in of_jump(jump)} - set(map(_port, theirs))
            theirs |= {rule for rule in body if rule.target == "DNAT" and _port(rule) in listed}
            served = set(map(_port, theirs))
            body = [r for r in body if r.words and r not in theirs and (r.target == "DNAT" or _port(r) not in served)]
            ours = [jump for jump in ours if not owner.goes_by_address or served.isdisjoint(of_jump(jump))]
            found.shared |= {NAME} if theirs or not all(owner.wrote(jump.comment) for jump in marked) else set()
        found.udp_targets |= {rule.dnat_ip for rule in body if rule.target == "DNAT" and _port(rule)[0] == "udp"}
        found.removed |= {NAME} if body else set()
        edit.delete(ours + body)
        if NAME not in found.shared:
            sweep.close(owner, edit, chain, edit.jumps_to(chain))
    rules = native_rules(owner.container_id, sweep.listings)
    doomed = [rule for rule in rules if native_target(rule) in owner.ips - owner.elsewhere]
    sweep.delete_native(owner, NAME, doomed)
    found.udp_targets |= {native_target(rule) for rule in doomed if "udp" in native.operands(rule.get("expr"))}
    if len(doomed) < len(rules):  # portmap's DEL takes the container's mappings on every network.
        found.shared.add(NAME)


def marks(listings: Listings) -> Iterator[tuple[Mark, str, str]]:
    for _, table in listings.each("nat"):
        for comment, chain in dict.fromkeys((jump.comment, jump.target) for jump in table.rules(ENTRY)):
            if mark := iptables_mark(comment, chain):
                yield from ((mark, chain, ip) for ip in {"", *(rule.dnat_ip for rule in table.rules(chain))})
    for rule in (rule for where in NATIVE for rule in listings.native.get(where, ())):
        if (mark := native_mark(rule)) and (ip := native_target(rule)):
            yield mark, rule["table"], ip


def native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    return Mark("", comment, "", cut=len(comment) == native.COMMENT_LIMIT) if is_name(comment) else None


def needs(made: Made) -> Iterator[Need]:
    from . import portmap  # A DEL has no use for it.

    return portmap.needs(made)


def native_rules(container_id: str, listings: Listings) -> list[Json]:
    """A container's, on all of its networks."""
    return [rule for chain in NATIVE for rule in listings.find(chain, _comments, container_id[: native.COMMENT_LIMIT])]


def native_target(rule: Json) -> str:
    """The container's address: where a mapping leads, or what a masquerade rule is for."""
    mapped = (expression["dnat"].get("addr") for expression in rule.get("expr", ()) if "dnat" in expression)
    return str(next(mapped, None) or native.matched(rule, "daddr"))


def _comments(rule: Json) -> list[str]:
    return [native.comment(rule)]


def _port(rule: Rule) -> tuple[str, str]:
    return rule.value("-p"), rule.value("--dport")


def of_jump(jump: Rule) -> list[tuple[str, str]]:
    return [(jump.value("-p"), port) for port in jump.value("--dports").split(",")]
