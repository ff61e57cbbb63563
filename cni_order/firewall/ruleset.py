"""iptables listings as data, and changes as iptables-restore input. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from io import BytesIO
from itertools import pairwise

from ..spec.value import comparable

_PLAIN = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.,:/+![]-"
_FEW_SEARCHES, _RULES_KEPT = 16, 8192
# The options whose values are read. Their values are never taken for options.
_FIELDS = frozenset(("-s", "-d", "-i", "-o", "-p", "-j", "-g", "--comment", "--dport", "--dports", "--to-destination"))


@comparable
class Rule:
    """One rule. `words` is empty for a line that couldn't be parsed, which matches nothing."""

    chain: str
    words: tuple[str, ...]

    @cached_property
    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        negated = False
        words = iter(self.words)
        for word in words:
            if word in _FIELDS:
                fields.setdefault("!" + word if negated else word, next(words, ""))
            negated = word == "!"
        return fields

    def value(self, option: str) -> str:
        """An option's value. Empty if the option is absent or negated."""
        return self._fields.get(option, "")

    @property
    def target(self) -> str:
        return self.value("-j") or self.value("-g")

    @property
    def comment(self) -> str:
        return self.value("--comment")

    @property
    def source_ip(self) -> str:
        return self.value("-s").partition("/")[0]

    @property
    def dnat_ip(self) -> str:
        return self.value("--to-destination").rpartition(":")[0].strip("[]")

    def line(self, command: str = "-A") -> str:
        return " ".join((command, *map(_quote, (self.chain, *self.words))))


def _quote(word: str) -> str:
    if "\n" in word or "\0" in word:
        raise ValueError(f"iptables-restore has no way to write {word!r}")
    if word and not word.strip(_PLAIN):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("'", "\\'") + '"'


def parse_rule(line: str) -> Rule | None:
    """A word is bare, or in double quotes with backslash escapes. `re` would take 5 ms of every DEL to load."""
    if "\0" in line or "\n" in line or not line.startswith("-A "):
        return None
    words: list[str] = []
    # No line has a NUL or a newline, so those can stand in for an escaped backslash and an escaped quote.
    parts = line.replace("\\\\", "\0").replace('\\"', "\n").split('"')
    for number, part in enumerate(parts):
        if number % 2:
            words.append(part.replace("\\", "").replace("\0", "\\").replace("\n", '"'))
            continue
        before, after = number and part[:1] != " ", number < len(parts) - 1 and part[-1:] != " "
        if "\t" in part or "\n" in part or (before and part) or after:
            return None
        words += filter(None, part.replace("\0", "\\\\").split(" "))
    return Rule(words[1], tuple(words[2:])) if len(parts) % 2 and len(words) > 1 else None


def _mentioned(line: str) -> set[str]:
    return {word for option, word in pairwise(line.split(" ")) if option in ("-j", "-g", "-s", "-d")}


class Table:
    """Some or all chains of one table, from `iptables-save -t` or `iptables -S`.

    Lines are parsed when they are asked for: most of a large table concerns other containers.
    """

    def __init__(self, name: str, listing: bytes = b"", unreadable: frozenset[str] = frozenset()) -> None:
        self.name = name
        self.text = listing.decode(errors="surrogateescape")
        self._searches = 0
        self._parse = lru_cache(_RULES_KEPT)(parse_rule)  # A plan asks for the same rules several times.
        self.unreadable = unreadable  # Chains that exist but can't be listed. They are not empty chains.

    @cached_property
    def _lines(self) -> dict[str, list[str]]:
        chains: dict[str, list[str]] = {}
        for line in self.text.split("\n"):
            if line.startswith("-A "):
                chains.setdefault(line[3:].partition(" ")[0], []).append(line)
            elif line.startswith((":", "-N ", "-P ")):
                chains.setdefault(line[1 if line[0] == ":" else 3 :].partition(" ")[0], [])
        return chains

    @cached_property
    def _mentions(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for lines in self._lines.values():
            for line in lines:
                for word in _mentioned(line):
                    index.setdefault(word, []).append(line)
        return index

    @property
    def chains(self) -> list[str]:
        return list(self._lines)

    def __contains__(self, chain: str) -> bool:
        return chain in self._lines or chain in self.unreadable

    def length(self, chain: str) -> int:
        return len(self._lines.get(chain, ()))

    def rules(self, chain: str) -> list[Rule]:
        return [self._parse(line) or Rule(chain, ()) for line in self._lines.get(chain, ())]

    def naming(self, word: str) -> list[Rule]:
        """Candidates for rules with this target, source or destination. Compare their fields to be sure."""
        self._searches += 1
        if self._searches > _FEW_SEARCHES:
            return list(filter(None, map(self._parse, self._mentions.get(word, ()))))
        lines, found = [], self.text.find(f" {word}")
        while found >= 0:  # For one attachment, searching the text is far quicker than indexing it.
            end = self.text.find("\n", found) % (len(self.text) + 1)
            lines.append(self.text[self.text.rfind("\n", 0, found) + 1 : end])
            found = self.text.find(f" {word}", end)
        return list(filter(None, (self._parse(line) for line in lines if word in _mentioned(line))))

    def jumps_to(self, chain: str) -> list[Rule]:
        return [rule for rule in self.naming(chain) if rule.target == chain]


class Change:
    """The difference to apply to one table, in one transaction."""

    def __init__(
        self,
        table: str,
        *,
        create: Iterable[str] = (),
        reset: Iterable[str] = (),
        delete: Iterable[Rule] = (),
        insert: Iterable[Rule] = (),
        append: Iterable[Rule] = (),
        drop: Iterable[str] = (),
    ) -> None:
        self.table = table
        self.create = list(create)  # Chains that must not exist yet.
        self.reset = list(reset)  # Chains to create or flush.
        self.delete = list(delete)
        self.insert = list(insert)
        self.append = list(append)
        self.drop = list(drop)  # Chains to flush and delete.
        self.place: list[tuple[Rule, int]] = []  # Rules to insert, each at an index of its chain after the rest.
        # It is refused unless these rules stand, and these chains can be listed.
        self.if_standing: list[Rule] = []
        self.if_readable: list[str] = []

    def __bool__(self) -> bool:
        rules = (self.delete, self.insert, self.append, self.place, self.if_standing)
        return any((self.create, self.reset, self.drop, *rules))

    @property
    def chains(self) -> list[str]:
        """Those that it touches or checks."""
        rules = (*self.if_standing, *self.delete, *self.insert, *self.append, *(rule for rule, _ in self.place))
        return list(dict.fromkeys((*self.create, *self.reset, *(rule.chain for rule in rules), *self.drop)))

    def lines(self) -> Iterator[str]:
        yield from (f"-S {_quote(name)}" for name in self.if_readable)
        yield from (rule.line("-C") for rule in self.if_standing)
        # Declaring a chain creates or flushes it, so its -X succeeds whether or not it is still there.
        yield from (f":{_chain(name)} - [0:0]" for name in (*self.reset, *self.drop))
        yield from (f"-N {_chain(name)}" for name in self.create)
        yield from (rule.line("-D") for rule in self.delete)
        yield from (rule.line("-I") for rule in reversed(self.insert))
        yield from (rule.line("-A") for rule in self.append)
        yield from (Rule(rule.chain, (str(index + 1), *rule.words)).line("-I") for rule, index in self.place)
        yield from (f"-X {_chain(name)}" for name in self.drop)


def _chain(name: str) -> str:
    if not name or name.strip(_PLAIN):
        raise ValueError(f"not a chain name of ours: {name!r}")
    return name


def listing_input(table: str, chains: Iterable[str]) -> bytes:
    """What has iptables-restore print these chains, and change nothing."""
    return _input([(table, (f"-S {_quote(chain)}" for chain in chains))])


def restore_input(changes: list[Change]) -> bytes:
    return _input((change.table, change.lines()) for change in changes if change)


def _input(tables: Iterable[tuple[str, Iterable[str]]]) -> bytes:
    """Line by line, as there may be thousands."""
    data = BytesIO()
    for table, lines in tables:
        for some in ([f"*{table}"], lines, ["COMMIT"]):
            data.writelines(f"{line}\n".encode(errors="surrogateescape") for line in some)
    return data.getvalue()
