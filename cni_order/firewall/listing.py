"""The firewall as it was listed: iptables' tables and nftables' chains. Pure.

A `Reader` fills a `Listing`, and a `Transaction` works out from it what to add and remove.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ..spec.document import Json, encode
from ..spec.errors import CniError
from ..spec.value import comparable
from . import native
from .native import NativeChain, NativeRules
from .ruleset import Table

KeysOf = Callable[[Json], Iterable[object]]  # The keys under which a native rule can be found.


@comparable
class ChainPlace:
    """An iptables chain that is to be listed."""

    table: str
    chain: str
    entry: str = ""  # The chain that jumps to it, which is listed too.
    version: int = 0  # 4 or 6, or 0 for both.


class Listing:
    """What was asked for and is missing from here doesn't exist, unless `errors` says that it couldn't be read."""

    def __init__(self) -> None:
        self.tables: dict[tuple[str, str], Table] = {}  # By program, such as iptables-nft, and table.
        self.defaults: set[str] = set()  # The programs that plain iptables and ip6tables are.
        self.native: dict[NativeChain, list[Json]] = {}  # The rules of each chain that exists.
        self.native_tables: set[tuple[str, str]] = set()  # The family and name of each that was listed whole.
        self.errors: dict[str, CniError] = {}  # By program.
        self._indexes: dict[tuple[NativeChain, KeysOf], dict[object, list[Json]]] = {}

    def tables_named(self, name: str) -> Iterator[Table]:
        """The iptables table of this name, such as `nat`, in each family and back end."""
        return (table for table in self.tables.values() if table.name == name)

    def add_native_table(self, table: tuple[str, str], items: list[Json]) -> None:
        """Take in the items that `nft -j list table` has printed. There are none if the table doesn't exist."""
        if items:
            self.native_tables.add(table)
        for item in items:
            if "chain" in item:
                self.native.setdefault((*table, item["chain"]["name"]), [])
            elif "rule" in item:
                self.native.setdefault((*table, item["rule"]["chain"]), []).append(item["rule"])

    def native_rules_in(self, table: tuple[str, str]) -> list[Json]:
        """The rules of all listed chains of an nftables table."""
        return [rule for chain, rules in self.native.items() if chain[:2] == table for rule in rules]

    def find(self, chain: NativeChain, keys_of: KeysOf, key: object) -> list[Json]:
        """The rules of a native chain for which `keys_of` gives `key`. A chain is gone through only once."""
        if (chain, keys_of) not in self._indexes:
            index = self._indexes[chain, keys_of] = {}
            for rule in self.native.get(chain, ()):
                for rule_key in keys_of(rule):
                    index.setdefault(rule_key, []).append(rule)
        return self._indexes[chain, keys_of].get(key, [])

    def with_comment(self, chain: NativeChain, comment: str) -> list[Json]:
        """The rules of a native chain that have exactly this comment."""
        return self.find(chain, _comment_as_keys, comment)

    def native_copies(self, wanted: NativeRules, expressions: list[Json]) -> list[Json]:
        """The listed rules that count as that one of `wanted` which has these expressions."""
        key = wanted.comment, encode(expressions)
        chains = wanted.chain["name"], wanted.other_chain
        return [rule for chain in chains for rule in self.find((*wanted.table, chain), _content_as_keys, key)]

    def lacks_native(self, wanted: NativeRules) -> bool:
        """Whether any of the wanted nftables rules is missing."""
        return not all(self.native_copies(wanted, expressions) for expressions in wanted.rules)


def _comment_as_keys(rule: Json) -> list[str]:
    """For `Listing.find`: a rule's one key is its comment."""
    return [native.comment(rule)]


def _content_as_keys(rule: Json) -> list[tuple[str, bytes]]:
    """For `Listing.find`: a rule's one key is its comment together with its expressions."""
    return [(native.comment(rule), encode(rule.get("expr")))]
