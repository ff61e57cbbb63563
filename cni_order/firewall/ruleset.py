"""iptables as data. Pure.

A `Table` is what iptables has listed, and is made of `Rule`s. `Rules` are some that ought to stand there, and a table
can say whether it lacks them. A `Change` is the input that has iptables-restore alter one table, all or nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from io import BytesIO
from itertools import pairwise
from sys import intern

from ..spec.errors import IO_FAILURE, CniError
from ..spec.value import comparable, value

_PLAIN = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.,:/+![]-"  # These need no quotes.
_FEW_SEARCHES = 16  # After this many searches of a table's text, it is indexed.
_RULES_KEPT = 4096  # How many parsed rules a table remembers.
_SHORT_INDEXES_KEPT = 256  # How many indexes of a few rules a table remembers. Most are for one container.
_LONG_CHAIN = 32  # A chain with more rules than this is searched, and not parsed whole.
# The options whose values are read. Their values are never taken for options.
_FIELDS = frozenset(("-s", "-d", "-i", "-o", "-p", "-j", "-g", "--comment", "--dport", "--dports", "--to-destination"))
# The kernel's own chains and targets. A rule that names anything else needs that chain made.
_BUILT_IN = frozenset(
    ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING", "ACCEPT", "DROP", "REJECT", "RETURN", "LOG", "NFLOG")
) | {"MARK", "CONNMARK", "CT", "NOTRACK", "TCPMSS", "DSCP", "MASQUERADE", "DNAT", "SNAT", "REDIRECT", "TPROXY"}


@comparable
class Rule:
    """One rule. `words` is empty for a line that couldn't be parsed, which matches nothing."""

    chain: str
    words: tuple[str, ...]

    @cached_property
    def _fields(self) -> dict[str, str]:
        """The first value of each option in `_FIELDS`. A negated option's key starts with `!`."""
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
        """The chain or verdict that it jumps or goes to."""
        return self.value("-j") or self.value("-g")

    @property
    def comment(self) -> str:
        return self.value("--comment")

    @property
    def source_ip(self) -> str:
        """The source address that it matches, without a prefix length. Empty if it matches any."""
        return self.value("-s").partition("/")[0]

    @property
    def dnat_ip(self) -> str:
        """The address that it translates the destination to. Empty unless it is a DNAT rule with a port."""
        return self.value("--to-destination").rpartition(":")[0].strip("[]")

    def line(self, command: str = "-A") -> str:
        """The rule as a line of iptables-restore's input, after a command such as `-A` or `-D`."""
        return " ".join((command, *map(_quote, (self.chain, *self.words))))


def rule_in(chain: str, *words: str) -> Rule:
    """The rule of a chain that has these arguments."""
    return Rule(chain, words)


def commented(text: str) -> tuple[str, ...]:
    """The arguments that give a rule a comment."""
    return "-m", "comment", "--comment", text


def _quote(word: str) -> str:
    """A word as iptables-restore reads it. Raises ValueError if it has a newline or a NUL."""
    if "\n" in word or "\0" in word:
        raise ValueError(f"iptables-restore has no way to write {word!r}")
    if word and not word.strip(_PLAIN):
        return word
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("'", "\\'") + '"'


def parse_rule(line: str) -> Rule | None:
    """The rule in an `-A` line of a listing. None for any other line, or one whose quoting is in doubt.

    A word is bare, or in double quotes with backslash escapes. `re` would take 5 ms of every DEL to load.
    """
    if "\0" in line or "\n" in line or not line.startswith("-A "):
        return None
    words: list[str] = []
    # No line has a NUL or a newline, so those can stand in for an escaped backslash and an escaped quote.
    pieces = line.replace("\\\\", "\0").replace('\\"', "\n").split('"')
    if len(pieces) % 2 == 0:  # A quote isn't closed.
        return None
    for number, piece in enumerate(pieces):
        if number % 2:  # It is between quotes.
            words.append(piece.replace("\\", "").replace("\0", "\\").replace("\n", '"'))
            continue
        touches_quote_before = number > 0 and piece[:1] not in ("", " ")
        touches_quote_after = number < len(pieces) - 1 and piece[-1:] != " "
        if "\t" in piece or "\n" in piece or touches_quote_before or touches_quote_after:
            return None
        words += filter(None, piece.replace("\0", "\\\\").split(" "))
    if len(words) < 2:
        return None
    return Rule(intern(words[1]), tuple(map(intern, words[2:])))  # A large table has the same few words over and over.


@value
class Rules:
    """Wanted rules of one chain, spelled as iptables-save prints them. If one is missing, all are written anew."""

    version: int
    table: str
    rules: tuple[Rule, ...]
    at_top: bool = False
    # What tells a rule from others, where its words may be printed in another way or differ between releases.
    identity: Callable[[Rule], object] | None = None
    # A chain, and the jump to it that has to stand before these if it exists. Spelling that means reading a plugin.
    behind: tuple[str, Callable[[], Rules]] | None = None
    # A chain that they jump to and that only its owner may make.
    foreign_chain: str = ""
    order: int = 0  # Among one owner's rules of that chain, where that isn't the order in which they are wanted.
    # They aren't missing, but are written anew with what is, so that the kernel refuses it all if they have just gone.
    standing: bool = False

    def key(self, rule: Rule) -> tuple[str, object]:
        """What a listed rule must share with one of these to count as the same rule.

        The words are sorted, because releases of iptables print a rule's matches in different orders.
        """
        if self.identity:
            return rule.chain, self.identity(rule)
        return rule.chain, tuple(sorted(rule.words))

    @property
    def chains_to_make(self) -> list[str]:
        """The chains that these rules stand in or jump to, and that we create if they don't exist."""
        names = []
        for rule in self.rules:
            names.append(rule.chain)
            if rule.words[-2] == "-j":
                names.append(rule.words[-1])
        return [name for name in names if name and name not in _BUILT_IN and name != self.foreign_chain]

    @property
    def chains_to_list(self) -> list[str]:
        """The chains that must be listed to compare or write these rules, built-in ones included."""
        names = [*(rule.chain for rule in self.rules), *self.chains_to_make]
        if self.foreign_chain:
            names.append(self.foreign_chain)
        if self.behind:
            names.append(self.behind[0])
        return names


def _mentioned(line: str) -> set[str]:
    """The words of a line that may be its target, source or destination. It doesn't heed quotes."""
    return {word for option, word in pairwise(line.split(" ")) if option in ("-j", "-g", "-s", "-d")}


def _rarest_word(rule: Rule) -> str:
    """Whichever of a rule's target, source and destination the fewest other rules are likely to have."""
    if rule.target in _BUILT_IN:
        return rule.value("-s") or rule.value("-d") or rule.target
    return rule.target


# Which rules are indexed: whether they are those that name a word or those of a chain, that name, and their identity.
_Scope = tuple[bool, str, object]
_Index = dict[object, list[Rule]]  # By `Rules.key`.


class Table:
    """Some or all chains of one table, from `iptables-save -t` or `iptables -S`.

    Lines are parsed when they are asked for: most of a large table concerns other containers.
    """

    def __init__(self, name: str, listing: bytes = b"", unreadable: frozenset[str] = frozenset()) -> None:
        """Keep the text that iptables listed for the table `name`. Rules are parsed only when they are asked for."""
        self.name = name
        self.text = listing.decode(errors="surrogateescape")
        self.unreadable = unreadable  # Chains that exist but can't be listed. They are not empty chains.
        self._searches = 0
        self._parse = lru_cache(_RULES_KEPT)(parse_rule)  # A plan asks for the same rules several times.
        self._long_indexes: dict[_Scope, _Index] = {}
        self._short_indexes: dict[_Scope, _Index] = {}

    @cached_property
    def _lines(self) -> dict[str, list[str]]:
        """The `-A` lines of each chain that was listed, empty chains included."""
        chains: dict[str, list[str]] = {}
        for line in self.text.split("\n"):
            if line.startswith("-A "):
                chains.setdefault(line[3:].partition(" ")[0], []).append(line)
            elif line.startswith(("-N ", "-P ")):
                chains.setdefault(line[3:].partition(" ")[0], [])
            elif line.startswith(":"):
                chains.setdefault(line[1:].partition(" ")[0], [])
        return chains

    @cached_property
    def _lines_by_mention(self) -> dict[str, list[str]]:
        """The lines in which each word may be a target, source or destination."""
        index: dict[str, list[str]] = {}
        for lines in self._lines.values():
            for line in lines:
                for word in _mentioned(line):
                    index.setdefault(word, []).append(line)
        return index

    @property
    def chains(self) -> list[str]:
        """The names of the chains that were listed."""
        return list(self._lines)

    def __contains__(self, chain: str) -> bool:
        """Whether the listing shows that a chain exists, even if it can't be read."""
        return chain in self._lines or chain in self.unreadable

    def length(self, chain: str) -> int:
        """How many rules a chain has."""
        return len(self._lines.get(chain, ()))

    def rules(self, chain: str) -> list[Rule]:
        """A chain's rules, in their order. Empty if it wasn't listed."""
        return [self._parse(line) or Rule(chain, ()) for line in self._lines.get(chain, ())]

    def naming(self, word: str) -> list[Rule]:
        """Candidates for rules with this target, source or destination. Compare their fields to be sure."""
        self._searches += 1
        if self._searches > _FEW_SEARCHES:
            lines = self._lines_by_mention.get(word, [])
        else:  # For one attachment, searching the text is far quicker than indexing it.
            lines = [line for line in self._lines_containing(f" {word}") if word in _mentioned(line)]
        return list(filter(None, map(self._parse, lines)))

    def _lines_containing(self, text: str) -> Iterator[str]:
        position = self.text.find(text)
        while position >= 0:
            start = self.text.rfind("\n", 0, position) + 1
            end = self.text.find("\n", position)
            if end < 0:
                end = len(self.text)
            yield self.text[start:end]
            position = self.text.find(text, end)

    def jumps_to(self, chain: str) -> list[Rule]:
        """The listed rules that jump or go to a chain."""
        return [rule for rule in self.naming(chain) if rule.target == chain]

    def copies(self, wanted: Rules, rule: Rule) -> list[Rule]:
        """The listed rules that count as `rule`, which is one of `wanted`. Raises CniError if its chain is unreadable.

        Long lists of rules are indexed once, so the work for many is linear in them.
        """
        if rule.chain in self.unreadable:
            raise CniError(IO_FAILURE, f"a native nft rule makes {self.name} {rule.chain} unreadable")
        # Most of a long chain is other containers', and isn't parsed.
        is_long = self.length(rule.chain) > _LONG_CHAIN
        name = _rarest_word(rule) if is_long else rule.chain
        scope = is_long, name, wanted.identity
        index = self._long_indexes.get(scope) or self._short_indexes.get(scope)
        if index is None:
            index = {}
            candidates = self.naming(name) if is_long else self.rules(name)
            for candidate in candidates:
                index.setdefault(wanted.key(candidate), []).append(candidate)
            if len(self._short_indexes) == _SHORT_INDEXES_KEPT:
                self._short_indexes.clear()
            kept = self._long_indexes if len(candidates) > _LONG_CHAIN else self._short_indexes
            kept[scope] = index
        return index.get(wanted.key(rule), [])

    def lacks(self, wanted: Rules) -> bool:
        """Whether any of the wanted rules is missing."""
        return not all(self.copies(wanted, rule) for rule in wanted.rules)


class Change:
    """What one run of iptables-restore is to do to one table, all or nothing. It is false if there is nothing to do."""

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
        self.insert = list(insert)  # They end up at the top of their chains, in this order.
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
        """The names of the chains that it alters, or checks for a rule."""
        rules = (*self.if_standing, *self.delete, *self.insert, *self.append, *(rule for rule, _ in self.place))
        return list(dict.fromkeys((*self.create, *self.reset, *(rule.chain for rule in rules), *self.drop)))

    def lines(self) -> Iterator[str]:
        """Its commands for iptables-restore, without the table's first and last line."""
        yield from (f"-S {_quote(name)}" for name in self.if_readable)
        yield from (rule.line("-C") for rule in self.if_standing)
        # Declaring a chain creates or flushes it, so its -X succeeds whether or not it is still there.
        yield from (f":{_checked_chain_name(name)} - [0:0]" for name in (*self.reset, *self.drop))
        yield from (f"-N {_checked_chain_name(name)}" for name in self.create)
        yield from (rule.line("-D") for rule in self.delete)
        yield from (rule.line("-I") for rule in reversed(self.insert))
        yield from (rule.line("-A") for rule in self.append)
        yield from (Rule(rule.chain, (str(index + 1), *rule.words)).line("-I") for rule, index in self.place)
        yield from (f"-X {_checked_chain_name(name)}" for name in self.drop)


def _checked_chain_name(name: str) -> str:
    """The name itself. Raises ValueError if it would need quotes, as none of ours does."""
    if not name or name.strip(_PLAIN):
        raise ValueError(f"not a chain name of ours: {name!r}")
    return name


def listing_input(table: str, chains: Iterable[str]) -> bytes:
    """The input that has iptables-restore print these chains, and change nothing."""
    return _encode_tables([(table, (f"-S {_quote(chain)}" for chain in chains))])


def restore_input(changes: list[Change]) -> bytes:
    """The input that has iptables-restore make these changes."""
    return _encode_tables((change.table, change.lines()) for change in changes if change)


def _encode_tables(tables: Iterable[tuple[str, Iterable[str]]]) -> bytes:
    """iptables-restore's input, given each table's name and commands. There may be thousands, so it keeps no list."""
    data = BytesIO()
    for table, commands in tables:
        data.write(f"*{table}\n".encode())
        data.writelines(f"{command}\n".encode(errors="surrogateescape") for command in commands)
        data.write(b"COMMIT\n")
    return data.getvalue()
