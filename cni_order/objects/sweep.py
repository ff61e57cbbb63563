"""The firewall as a teardown listed it, and the removals that are worked out from that. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ..firewall.native import NativeChain
from ..firewall.ruleset import Change, Rule, Table
from ..spec.document import Json
from ..spec.errors import CniError
from .kind import Removal
from .owner import Owner, is_marked

Keys = Callable[[Json], Iterable[str]]


class Listings:
    """What is missing from here doesn't exist, unless `errors` says that it couldn't be read."""

    def __init__(self) -> None:
        self.tables: dict[tuple[str, str], Table] = {}  # By program, such as iptables-nft, and table.
        self.defaults: set[str] = set()  # The programs that plain iptables and ip6tables are.
        self.native: dict[NativeChain, list[Json]] = {}
        self.links: frozenset[str] = frozenset()  # The host's, if a native rule may name one.
        self.devices: dict[str, int] = {}  # With their indexes.
        self.files: set[str] = set()
        self.errors: dict[str, CniError] = {}  # By program.
        self._indexes: dict[tuple[NativeChain, Keys], dict[str, list[Json]]] = {}

    def each(self, name: str) -> Iterator[tuple[str, Table]]:
        return ((tool, table) for (tool, _), table in self.tables.items() if table.name == name)

    def find(self, chain: NativeChain, keys: Keys, key: str) -> list[Json]:
        """The rules of a native chain among whose `keys` is `key`. A chain is gone through once."""
        if (chain, keys) not in self._indexes:
            index = self._indexes[chain, keys] = {}
            for rule in self.native.get(chain, ()):
                for one in keys(rule):
                    index.setdefault(one, []).append(rule)
        return self._indexes[chain, keys].get(key, [])


class Edit:
    """The removals from one iptables table. Owners can share a chain: the last one out drops it."""

    def __init__(self, tool: str, table: Table) -> None:
        self.tool = tool
        self.table = table
        self.deleted: list[Rule] = []
        self.dropped: dict[str, Owner] = {}
        self._gone: set[Rule] = set()

    def rules(self, chain: str) -> list[Rule]:
        return [rule for rule in self.table.rules(chain) if rule not in self._gone]

    def jumps_to(self, chain: str) -> list[Rule]:
        return [rule for rule in self.table.jumps_to(chain) if rule not in self._gone]

    def delete(self, rules: Iterable[Rule]) -> None:
        doomed = [rule for rule in rules if rule not in self._gone]
        self.deleted += doomed
        self._gone.update(doomed)

    @property
    def change(self) -> Change:
        rules = [rule for rule in self.deleted if rule.chain not in self.dropped]
        return Change(self.table.name, delete=rules, drop=self.dropped)


class Found:
    """What a sweep learned of one owner."""

    def __init__(self) -> None:
        self.removed: set[str] = set()  # Kinds.
        self.unforwarded: set[str] = set()  # The addresses whose forwarding rules go.
        self.shared: set[str] = set()  # Kinds of which a plugin's DEL would take another's too.
        self.removals: list[Removal] = []
        self.udp_targets: set[str] = set()
        self.in_force: list[str] = []  # Why rules of its may stay.
        self.empty: list[str] = []  # Why a chain stays, without its rules.


class Sweep:
    """The removals for any number of owners: one change for each iptables table, and one nft transaction."""

    def __init__(self, listings: Listings) -> None:
        self.listings = listings
        self.edits = [Edit(tool, table) for (tool, _), table in listings.tables.items()]
        self.native_rules: dict[tuple[object, ...], Json] = {}
        self.native_chains: dict[NativeChain, None] = {}
        self._found: dict[Owner, Found] = {}

    def found(self, owner: Owner) -> Found:
        return self._found.setdefault(owner, Found())

    def holding(self, owner: Owner, table: str, chain: str, entry: str) -> Iterator[Edit]:
        """The edits of the tables that have a chain, if it and the one that jumps to it can be read."""
        for edit in self.edits:
            if edit.table.name == table and chain in edit.table:
                if unreadable := edit.table.unreadable & {chain, entry}:
                    why = f"{edit.tool}: left {chain}: a native nft rule makes {min(unreadable)} unreadable"
                    self.found(owner).in_force.append(why)
                else:
                    yield edit

    def close(self, owner: Owner, edit: Edit, chain: str, users: list[Rule]) -> None:
        """Drop a chain that nobody uses. One that another container uses is that container's now."""
        if not users:
            edit.dropped[chain] = owner
        elif not any(is_marked(rule.comment) for rule in users):
            self.found(owner).empty.append(f"{edit.tool}: left {chain}, for a rule that isn't ours: {users[0].line()}")

    def delete_native(self, owner: Owner, kind: str, rules: Iterable[Json]) -> None:
        for rule in rules:
            self.native_rules[rule["family"], rule["table"], rule["handle"]] = rule
            self.found(owner).removed.add(kind)
