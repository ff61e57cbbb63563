"""Additions to the firewall and removals from it, gathered so that each program runs once. Pure.

A `Transaction` starts from a `Listing`. It has a `TableEdit` for each iptables table there, and one list of commands
for `nft`. Nothing happens until a caller hands its `changes` or `native_commands` to a program.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..spec.document import Json, encode
from .listing import Listing
from .native import NativeChain, NativeRules
from .ruleset import Change, Rule, Rules, Table


class TableEdit:
    """The additions to one iptables table, and the removals from it."""

    def __init__(self, table: Table, tool: str = "") -> None:
        """Start with no change to a table that the program `tool` has listed."""
        self.table = table
        self.tool = tool  # The program that listed it, such as iptables-nft.
        self.deleted: list[Rule] = []  # A rule that stands twice is here twice.
        self.dropped: dict[str, None] = {}  # The names of chains, as an ordered set.
        self._gone: set[Rule] = set()
        self._needed_chains: dict[str, None] = {}
        self._added_keys: set[object] = set()
        self._inserted: list[Rule] = []
        self._appended: list[Rule] = []

    def rules(self, chain: str) -> list[Rule]:
        """The listed rules of a chain, except those that this edit deletes."""
        return [rule for rule in self.table.rules(chain) if rule not in self._gone]

    def jumps_to(self, chain: str) -> list[Rule]:
        """The listed rules that jump to a chain, except those that this edit deletes."""
        return [rule for rule in self.table.jumps_to(chain) if rule not in self._gone]

    def delete(self, rules: Iterable[Rule]) -> None:
        """Have these listed rules deleted, except any that an earlier call has named."""
        doomed = [rule for rule in rules if rule not in self._gone]
        self.deleted += doomed
        self._gone.update(doomed)

    def drop(self, chain: str) -> None:
        """Have a chain flushed and deleted."""
        self.dropped[chain] = None

    def add(self, parts: Iterable[Rules]) -> None:
        """Have those of the wanted rules written that the table lacks, with any chains that they need."""
        for part in parts:
            if not part.standing and not self.table.lacks(part):
                continue
            if part.behind:
                chain, spell_jump = part.behind
                if chain in self.table or chain in self._needed_chains:
                    self._write_anew(spell_jump())
            self._write_anew(part)

    def _write_anew(self, part: Rules) -> None:
        """Have all rules of a part written. What is left of it goes first, so that its order is right."""
        self._needed_chains |= dict.fromkeys(part.chains_to_make)
        for rule in part.rules:
            key = part.key(rule) if part.identity else rule
            if key in self._added_keys:
                continue
            self._added_keys.add(key)
            if copies := self.table.copies(part, rule):
                self.delete(copies)
            if part.at_top:
                self._inserted.append(rule)
            else:
                self._appended.append(rule)

    @property
    def change(self) -> Change:
        """All that has been gathered, for iptables-restore."""
        return Change(
            self.table.name,
            create=[name for name in self._needed_chains if name not in self.table],
            delete=[rule for rule in self.deleted if rule.chain not in self.dropped],
            insert=self._inserted,
            append=self._appended,
            drop=self.dropped,
        )


def change_adding(table: Table, parts: Iterable[Rules]) -> Change:
    """The change that gives one table those of the wanted rules that it lacks."""
    edit = TableEdit(table)
    edit.add(parts)
    return edit.change


class Transaction:
    """Edits to all that one listing shows: a change for each iptables table, and one list of commands for `nft`."""

    def __init__(self, listing: Listing) -> None:
        """Start an empty edit for each table in the listing."""
        self.edits = [TableEdit(table, tool) for (tool, _), table in listing.tables.items()]
        self.native_deleted: dict[tuple[object, ...], Json] = {}  # By family, table and handle.
        self._listing = listing
        self._native_dropped: dict[NativeChain, None] = {}
        self._native_additions: list[Json] = []
        self._native_added: set[object] = set()  # The tables, chains and encoded rules among those additions.

    def changes(self, tool: str) -> list[Change]:
        """What one iptables program has to do. Empty if it has nothing."""
        changes = (edit.change for edit in self.edits if edit.tool == tool)
        return [change for change in changes if change]

    def delete_native(self, rules: Iterable[Json]) -> None:
        """Have these listed nftables rules deleted."""
        for rule in rules:
            self.native_deleted[rule["family"], rule["table"], rule["handle"]] = rule

    def drop_native(self, chain: NativeChain) -> None:
        """Have an nftables chain flushed and deleted."""
        self._native_dropped[chain] = None

    def add_native(self, parts: Iterable[NativeRules]) -> None:
        """Have those of the wanted nftables rules written that are missing, with any table or chain that they need."""
        for part in filter(self._listing.lacks_native, parts):
            family, table = part.table
            if part.table not in self._listing.native_tables:
                self._add_once(part.table, {"table": {"family": family, "name": table}})
            place = {"family": family, "table": table}
            chain = family, table, part.chain["name"]
            if chain not in self._listing.native:
                self._add_once(chain, {"chain": place | part.chain})
            for expressions in part.rules:
                rule = place | {"chain": part.chain["name"], "expr": expressions}
                if part.comment:
                    rule["comment"] = part.comment
                # What is left of the part goes and comes back with the rest, so that its order is right.
                self.delete_native(self._listing.native_copies(part, expressions))
                self._add_once(encode(rule), {"rule": rule})

    def _add_once(self, key: object, item: Json) -> None:
        """Have an nftables table, chain or rule added, unless one with this key is being added already."""
        if key not in self._native_added:
            self._native_added.add(key)
            self._native_additions.append({"add": item})

    @property
    def native_commands(self) -> list[Json]:
        """What `nft` has to do, as its JSON commands. Empty if it has nothing."""
        commands: list[Json] = []
        for rule in self.native_deleted.values():
            commands.append({"delete": {"rule": {key: rule[key] for key in ("family", "table", "chain", "handle")}}})
        for verb in ("flush", "delete"):  # One of the chains may jump to another, so all are emptied first.
            for family, table, name in self._native_dropped:
                commands.append({verb: {"chain": {"family": family, "table": table, "name": name}}})
        return commands + self._native_additions
