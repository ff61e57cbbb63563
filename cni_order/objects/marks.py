"""Reading owners out of the rules themselves, for rules that have no record. Pure."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..ruleset import Table
from ..spec.digest import sha512
from ..spec.document import Json
from ..spec.value import comparable
from . import native
from .owner import DNAT_PREFIX, MASQUERADE_PREFIX, rule_digest
from .tables import DNAT_ENTRY, MASQUERADE_ENTRY

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_CHAIN = re.compile(rf"{MASQUERADE_PREFIX}([0-9a-f]{{24}})|{DNAT_PREFIX}([0-9a-f]{{21}})")
_WHOLE = re.compile(rf'(?:dnat )?name: "({_NAME})" id: "({_NAME})"')
_CUT = re.compile(rf'(?:dnat )?name: "({_NAME})" id: "({_NAME})')
_NATIVE = re.compile(rf"([0-9a-f]{{16}})-[0-9a-f]{{16}}, net: ({_NAME}), if: (\S+), id: ({_NAME})")


@comparable
class Mark:
    """Whom a rule names. If `cut`, `container_id` is only the start of the ID."""

    network: str
    container_id: str
    digest: str
    cut: bool


@dataclass
class Marked:
    """What was found under one mark."""

    chains: set[str] = field(default_factory=set)
    masqueraded: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)

    @property
    def ips(self) -> frozenset[str]:
        return frozenset(self.masqueraded | self.mapped) - {""}


def iptables_mark(comment: str, chain: str) -> Mark | None:
    """Neither a comment nor a chain's name is proof alone, so the two must agree."""
    if not (named := _CHAIN.fullmatch(chain)):
        return None
    digest = named[1] or named[2]
    if whole := _WHOLE.fullmatch(comment):
        full = rule_digest(whole[1], whole[2])
        return Mark(whole[1], whole[2], full, cut=False) if full.startswith(digest) else None
    if len(comment) == 255 and (cut := _CUT.fullmatch(comment[:253] if named[2] else comment)):
        return Mark(cut[1], cut[2], digest, cut=True)
    return None


def native_mark(rule: Json) -> Mark | None:
    comment = native.comment(rule)
    if not (found := _NATIVE.fullmatch(comment)) or found[1] != sha512(found[2])[:16]:
        return None
    network, ifname, container_id = found.group(2, 3, 4)
    if comment.startswith(native.masquerade_mark(network, container_id, ifname)):
        return Mark(network, container_id, rule_digest(network, container_id), cut=False)
    return Mark(network, container_id, "", cut=True) if len(comment) == native.COMMENT_LIMIT else None


def collect(table: Table, into: dict[Mark, Marked]) -> None:
    """Add the marks of one nat table."""
    for jump in table.rules(MASQUERADE_ENTRY) + table.rules(DNAT_ENTRY):
        if mark := iptables_mark(jump.comment, jump.target):
            found = into.setdefault(mark, Marked())
            if jump.chain == MASQUERADE_ENTRY:
                found.masqueraded.add(jump.source_ip)
            else:
                found.mapped |= {rule.dnat_ip for rule in table.rules(jump.target)}
            found.chains.add(jump.target)
    for chain in table.chains:  # A firewall flush can take a jump and leave its chain.
        if _CHAIN.fullmatch(chain) and not chain.startswith(DNAT_PREFIX):
            for rule in table.rules(chain):
                if mark := iptables_mark(rule.comment, chain):
                    into.setdefault(mark, Marked()).chains.add(chain)


def collect_native(rules: list[Json], into: dict[Mark, Marked]) -> None:
    for rule in rules:
        if mark := native_mark(rule):
            found = into.setdefault(mark, Marked())
            found.chains.add(native.MASQUERADE_CHAIN[2])
            found.masqueraded.add(native.matched(rule, "saddr") or "")
