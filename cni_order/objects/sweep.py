"""The firewall as it was listed, and the transactions that remove rules from it or add them. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from ..ruleset import Change, Rule, Table
from ..spec.document import Json, encode
from ..spec.errors import IO_FAILURE, CniError
from . import native
from .kind import Rules, Thing
from .native import NativeChain, NativeRules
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
        self.removed: set[str] = set()  # Kinds, and for forwarding rules their addresses.
        self.shared: set[str] = set()  # Kinds of which a plugin's DEL would take another's too.
        self.things: list[Thing] = []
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


_BUILT_IN = frozenset(
    (
        "PREROUTING",
        "INPUT",
        "FORWARD",
        "OUTPUT",
        "POSTROUTING",
        "ACCEPT",
        "DROP",
        "RETURN",
        "MARK",
        "MASQUERADE",
        "DNAT",
    )
)


def chains_named_by(part: Rules) -> list[str]:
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

    def lacks(self, part: NativeRules) -> bool:
        return not all(self._standing(part, expressions) for expressions in part.rules)

    def commented(self, chain: str, comment: str) -> list[Json]:
        return self._by_comment.get((chain, comment), [])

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
