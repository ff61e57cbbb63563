"""Rules as listed, compared with those that are needed, and the one transaction that makes up the difference. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...ruleset import Change, Rule, Table
from ...spec.document import Json, encode
from ...spec.errors import IO_FAILURE, CniError
from .. import native
from ..needs import NativeRules, PluginRun, Rules

_BUILT_IN = frozenset(
    ("PREROUTING", "FORWARD", "OUTPUT", "POSTROUTING", "ACCEPT", "DROP", "RETURN", "MARK", "MASQUERADE", "DNAT")
)


def chains_of(part: Rules) -> list[str]:
    """Those that its rules stand in or jump to, built-in ones included."""
    return [*(rule.chain for rule in part.rules), *_own_chains(part), *filter(None, [part.foreign_chain])]


def _own_chains(part: Rules) -> list[str]:
    names = (name for rule in part.rules for name in (rule.chain, rule.words[-1] if rule.words[-2] == "-j" else ""))
    return [name for name in names if name and name not in _BUILT_IN and name != part.foreign_chain]


def _key(part: Rules, rule: Rule) -> tuple[str, object]:
    """Releases of iptables print a rule's matches in different orders."""
    return rule.chain, part.identity(rule) if part.identity else tuple(sorted(rule.words))


class Listed:
    """One iptables table. A chain is indexed once, so the work is linear in the rules."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._indexes: dict[tuple[str, object], dict[object, list[Rule]]] = {}

    def _standing(self, part: Rules, rule: Rule) -> list[Rule]:
        if rule.chain in self.table.unreadable:
            raise CniError(IO_FAILURE, f"a native nft rule makes {self.table.name} {rule.chain} unreadable")
        if (index := self._indexes.get((rule.chain, part.identity))) is None:
            index = self._indexes[rule.chain, part.identity] = {}
            for listed in self.table.rules(rule.chain):
                index.setdefault(_key(part, listed), []).append(listed)
        return index.get(_key(part, rule), [])

    def lacks(self, part: Rules) -> bool:
        return not all(self._standing(part, rule) for rule in part.rules)

    def change(self, parts: Iterable[Rules]) -> Change:
        """What is left of a part goes and comes back with the rest, so that its order is right."""
        change, written = Change(self.table.name), set()
        chains: dict[str, None] = {}
        for wanted in filter(self.lacks, parts):
            before = wanted.behind
            exists = before and any(name in self.table or name in chains for name in _own_chains(before))
            for part in (before, wanted) if before and exists else (wanted,):
                chains |= dict.fromkeys(_own_chains(part))
                for rule in part.rules:
                    if _key(part, rule) not in written:
                        written.add(_key(part, rule))
                        change.delete += self._standing(part, rule)
                        (change.insert if part.at_top else change.append).append(rule)
        change.create = [name for name in chains if name not in self.table]
        return change


class ListedNative:
    """One nftables table, from `nft -j list table`."""

    def __init__(self, items: list[Json]) -> None:
        self.exists = bool(items)
        self.chains = {item["chain"]["name"] for item in items if "chain" in item}
        self.rules = [item["rule"] for item in items if "rule" in item]
        self._by_comment: dict[tuple[str, str], list[Json]] = {}
        self._by_content: dict[tuple[str, str, bytes], list[Json]] = {}
        for rule in self.rules:
            where = rule["chain"], native.comment(rule)
            self._by_comment.setdefault(where, []).append(rule)
            self._by_content.setdefault((*where, encode(rule.get("expr"))), []).append(rule)

    def _standing(self, part: NativeRules, expressions: list[Json]) -> list[Json]:
        keys = ((chain, part.comment, encode(expressions)) for chain in (part.chain["name"], part.other_chain))
        return [rule for key in keys for rule in self._by_content.get(key, ())]

    def lacks(self, part: NativeRules | PluginRun) -> bool:
        if isinstance(part, NativeRules):
            return not all(self._standing(part, expressions) for expressions in part.rules)
        found = (self._by_comment.get((chain, part.comment), ()) for chain in part.chains)
        return not all(any(not part.ip or part.ip in native.operands(rule) for rule in rules) for rules in found)

    def commands(self, parts: Iterable[NativeRules]) -> Iterator[Json]:
        exists, chains, written = self.exists, set(self.chains), set()
        for part in filter(self.lacks, parts):
            place = {"family": part.table["family"], "table": part.table["name"]}
            if not exists:
                exists = True
                yield {"add": {"table": part.table}}
            if part.chain["name"] not in chains:
                chains.add(part.chain["name"])
                yield {"add": {"chain": place | part.chain}}
            for expressions in part.rules:
                rule = place | {"chain": part.chain["name"], "expr": expressions}
                rule |= {"comment": part.comment} if part.comment else {}
                if (key := encode(rule)) not in written:
                    written.add(key)
                    yield from native.removal(self._standing(part, expressions), ())
                    yield {"add": {"rule": rule}}
