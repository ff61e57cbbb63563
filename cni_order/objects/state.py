"""The host as it is now, for live attachments: comparing it with what their kinds want, and writing the difference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial

from ..config.chains import Delegate
from ..context import Context
from ..firewall import native
from ..firewall.native import NativeRules
from ..firewall.programs import Iptables
from ..firewall.ruleset import Change, Rule, Table, parse_rule
from ..host import installed
from ..host.conntrack import forget_unanswered
from ..host.process import find_program
from ..known import plugins as known
from ..records.cache import in_calls, is_unchanged, plugins_around_us
from ..records.identity import Live, Opener, gone_interfaces
from ..records.model import Record
from ..spec.document import Json, encode
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CallUnderWayError, CniError, Failures
from ..spec.value import replace
from . import backends
from .kind import LOCK, Difference, Kind, Obstacle, Rules, kinds
from .owner import Owner, owner_of

TYPE_CHECKING = False
if TYPE_CHECKING:  # CHECK loads this module, and `typing` is slow to load.
    from typing import Any, TypeVar

    from ..host.census import Census

    T = TypeVar("T")

_MOST_REFUSALS, _LONG_CHAIN = 30, 32
# A rule that jumps to anything else needs that chain made.
_BUILT_IN = frozenset(
    ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING", "ACCEPT", "DROP", "REJECT", "RETURN", "LOG", "NFLOG")
) | {"MARK", "CONNMARK", "CT", "NOTRACK", "TCPMSS", "DSCP", "MASQUERADE", "DNAT", "SNAT", "REDIRECT", "TPROXY"}


class HostState:
    """One look at the host for some live attachments. Each thing is read once, and only if it is asked for."""

    def __init__(self, context: Context, live: Live, *, whole: bool = True, only: Collection[Kind] = ()) -> None:
        """Without `whole`, no table is listed where a few chains will do. `only` spares loading the other kinds."""
        self.context = context
        self.live = live
        self.whole = whole
        self._only = only
        self._known: dict[object, Any] = {}
        self._records: dict[Owner, Record] = {}
        self._wanted: dict[Kind, list[Difference]] | None = None
        self._chains: set[tuple[str, str, int]] = set()  # What to list without `whole`: table, chain and family.
        self.unchecked: list[Difference] = []  # What couldn't be compared, so far.
        self._refusals = 0
        self._unwrapped: list[Record] = []  # The cached attachments that the write under way is for.

    # What is wanted.

    @property
    def _kinds(self) -> Collection[Kind]:
        return self._only or kinds().values()

    def wanted(self, kind: Kind) -> list[Difference]:
        """All kinds are asked at once, so that a table is listed once for them all."""
        if self._wanted is None:
            self._wanted = {one: [] for one in self._kinds}
            owners: dict[Record, list[Owner]] = {}
            for record, opener in self.live:
                with self._noting(_all_of(record)):
                    owners[record] = self._owners(record, opener)
            for record, own in owners.items():
                with self._noting(_all_of(record)):
                    found = ((k, one) for owner in own for k in self._wanted for one in k.wanted(owner, self))
                    for its_kind, one in [(k, replace(one, record=record)) for k, one in found]:  # All, or none.
                        self._wanted[its_kind].append(one)
            parts = {p for some in self._wanted.values() for one in some for p in one.parts if isinstance(p, Rules)}
            self._chains |= {(part.table, chain, part.version) for part in parts for chain in _chains_named_by(part)}
            self.forget()  # A table that can't be saved whole was listed without those.
        return self._wanted[kind]

    def rules_wanted(self) -> list[Rules]:
        """Those in iptables, each once. It raises what kept any from being worked out."""
        parts = dict.fromkeys(part for kind in self._kinds for one in self.wanted(kind) for part in one.parts)
        Failures(one.error for one in self.unchecked if one.error).check()
        if not all(isinstance(part, Rules) for part in parts):
            raise CniError(IO_FAILURE, "they aren't all in iptables")
        return [part for part in parts if isinstance(part, Rules)]

    def _owners(self, record: Record, opener: Opener) -> list[Owner]:
        """One for each interface that it still has, with the plugins before us where the runtime's cache names them."""
        owners, gone = [], gone_interfaces(record, opener())
        for number, chain in enumerate(chain for chain in record.chains if chain.ifname not in gone):
            around = None if number or record.cache else plugins_around_us(record.attachment, record.ips)
            before, after = around or ((), ())
            whole = replace(chain, delegates=(*(before if chain.inherited else ()), *chain.delegates))
            owner = replace(
                owner_of(record.attachment.container_id, whole), unseen_plugins=chain.inherited and not around
            )
            # The DEL of a later plugin comes before ours, so what it has removed would look lost.
            unknown = [one.type for one in after if one.has(known.FORWARDS) or one.port_mappings]
            unknown += [one.type for one in whole.delegates if not one.is_stock] + [""] * owner.unseen_plugins
            self.unchecked += [Difference(one, record=record, obstacle=Obstacle.UNKNOWN_PLUGIN) for one in unknown]
            for table, *chains, version in _places_of(owner) if owner.unseen_plugins else ():
                self._chains |= {(table, name, version) for name in chains if name}
            self._records[owner] = record
            owners.append(owner)
        return owners

    def record_of(self, owner: Owner) -> Record:
        return self._records[owner]

    @cached_property
    def holders(self) -> dict[str, str]:
        """The ID of the container that has each address."""
        return {ip: owner.container_id for owner in self._records for ip in owner.ips}

    def supports(self, owner: Owner, delegate: Delegate, feature: str) -> bool:
        """Whether the installed plugin has one of the features in `known.plugins`. Older ones ignore newer keys."""
        path = self._records[owner].cni_path + self.context.path
        program = self.once((delegate.type, path), partial(find_program, delegate.type, path))
        return installed.supports(program, feature)

    def is_native(self, owner: Owner, delegate: Delegate) -> bool:
        """Whether a delegate's masquerade or port rules belong in its own nftables tables."""
        return backends.is_native(owner, delegate, self)

    # What is there.

    def once(self, key: object, read: Callable[[], T]) -> T:
        """A failure is remembered too: asking again for each attachment would only repeat the wait."""
        if key not in self._known:
            try:
                self._known[key] = read()
            except CniError as error:
                self._known[key] = error
        answer: T | CniError = self._known[key]
        if isinstance(answer, CniError):
            raise answer.with_traceback(None)
        return answer

    def forget(self) -> None:
        """The rules, that is: asking firewalld takes long."""
        self._known = {key: answer for key, answer in self._known.items() if key == "zones"}

    def default_tool(self, version: int) -> Iptables:
        if tool := self.context.firewalls.default(version):
            return tool
        raise CniError(IO_FAILURE, f"{'iptables' if version == 4 else 'ip6tables'} isn't installed")

    def table(self, tool: Iptables, name: str) -> Listed:
        def read() -> Listed:
            chains = {chain for table, chain, version in self._chains if table == name and version in (0, tool.version)}
            return Listed(tool.survey(name, chains, self.whole))

        return self.once((tool.name, name), read)

    def list_together(self, tool: Iptables, names: Sequence[str]) -> None:
        """The last table is listed while the first is. Not in legacy, where it would wait for the other's lock."""
        if tool.backend == "nft" and len(names) > 1:
            self.context.runner.meanwhile.append(partial(self.table, tool, names[-1]))
        for name in names:
            self.table(tool, name)

    def default_nat(self, version: int) -> Table:
        tool = self.context.firewalls.default(version)
        return self.table(tool, "nat").table if tool else Table("nat")

    def native(self, table: Json) -> ListedNative:
        key = table["family"], table["name"]
        return self.once(key, lambda: ListedNative(self.context.nft.table(*key)))

    @property
    def zones(self) -> dict[str, str] | None:
        return self.once("zones", self.context.firewalls.zone_sources)

    def firewalld_runs(self) -> bool:
        try:
            return self.zones is not None
        except CniError:  # It is there, then. Only what needs it fails.
            return True

    @cached_property
    def census(self) -> Census:
        """Take it after the listings, since an ADD configures its address before it writes rules."""
        from ..host.census import settled_census  # Few host ports are contested.

        return settled_census(self.context.host)

    # The difference.

    def differences(self, chosen: Iterable[Kind]) -> Iterator[Difference]:
        for kind in chosen:
            yield from kind.find(self)
        yield from self.unchecked

    def compare_each(self, kind: Kind) -> Iterator[Difference]:
        for wanted in self.wanted(kind):
            found = None
            with self._noting(wanted):
                found = kind.compare(wanted, self)
            yield from [found] if found else ()

    def _noting(self, wanted: Difference) -> AbstractContextManager[None]:
        return noting(self.unchecked, wanted)

    def lacking(self, parts: Sequence[object]) -> list[object]:
        """The rules that are missing. None are if all stand in a back end that the host has since switched from."""
        rules = [part for part in parts if isinstance(part, Rules)]
        missing = [part for part in rules if self.table(self.default_tool(part.version), part.table).lacks(part)]
        for tool in self.context.firewalls.all if missing else ():
            if tool.version == missing[0].version and not any(self.table(tool, p.table).lacks(p) for p in rules):
                return []
        return [
            *missing,
            *(part for part in parts if isinstance(part, NativeRules) and self.native(part.table).lacks(part)),
        ]

    # Writing. The caller holds the containers' locks.

    def write(self, chosen: Collection[Kind], differences: list[Difference]) -> list[Difference]:
        """Returns the differences again. Those without an obstacle are gone."""
        differences = withheld(differences)
        for kind in chosen:
            differences = kind.write_first(self, differences)
        differences = self.write_parts(differences, NativeRules, self._write_native)
        for version in (4, 6):
            write = partial(self._write_rules, version)
            for tables in _tables_in_turn(differences):
                differences = self.write_parts(differences, Rules, write, partial(_is_in, version, tables))
        for kind in chosen:
            differences = kind.write(self, differences)
        self._forget_flows([one for one in differences if not one.obstacle])
        return differences

    def write_parts(
        self,
        differences: list[Difference],
        of_type: type[T],
        write: Callable[[list[T]], object],
        only: Callable[[T], bool] = bool,
    ) -> list[Difference]:
        """All at once. If that is refused, halve the list, so that one bad rule holds up no other attachment's.

        An unwrapped container is left out, as busy, if the runtime begins a call for it before the write does.
        """
        parts = {one: [part for part in one.parts if isinstance(part, of_type) and only(part)] for one in differences}
        by_record: dict[Record | None, list[Difference]] = {}
        for one in (one for one in differences if parts[one] and not one.obstacle):
            by_record.setdefault(one.record, []).append(one)
        if not by_record:
            return differences

        busy: set[Difference] = set()

        def attempt(groups: list[list[Difference]]) -> dict[Difference, str]:
            # Those of guards come first, and so stand first where both go to the top of a chain.
            some = sorted((one for group in groups for one in group), key=lambda one: not one.guards)
            failures = Failures()
            records = filter(None, (group[0].record for group in groups))
            self._unwrapped = [record for record in records if record.cache]
            with failures, self.context.locks.node_wide(LOCK):
                self._last_look()
                write([part for one in some for part in parts[one]])
                return {}
            if isinstance(call := failures[0], CallUnderWayError):
                busy.update(d for d in some if d.record and d.record.attachment.container_id in call.container_ids)
                others = [group for group in groups if group[0] not in busy]
                return attempt(others) if others else {}
            self._refusals += 1
            self.forget()
            if len(groups) == 1 or failures[0].code == TRY_AGAIN_LATER or self._refusals > _MOST_REFUSALS:
                return dict.fromkeys(some, failures[0].msg)
            return attempt(groups[: len(groups) // 2]) | attempt(groups[len(groups) // 2 :])

        failed = attempt(list(by_record.values()))
        differences = [replace(d, obstacle=Obstacle.BUSY) if d in busy else d for d in differences]
        return withheld(
            [replace(d, obstacle=Obstacle.FAILED, detail=failed[d]) if d in failed else d for d in differences]
        )

    def _last_look(self) -> None:
        """Raise CallUnderWayError if a DEL has ended, or any call is running, for an unwrapped container of this write.

        The firewall programs have it called once they have started and their input is ready. A plugin that begins
        after that has several programs of its own to run before it changes anything, and so can't get there first.
        """
        if not self._unwrapped:
            return
        ended = {entry.attachment.container_id for entry in self._unwrapped if not is_unchanged(entry)}
        if container_ids := ended | in_calls(self.context.host, self._unwrapped):
            raise CallUnderWayError(container_ids)

    def _write_native(self, parts: list[NativeRules]) -> None:
        tables: dict[tuple[str, str], list[NativeRules]] = {}
        for part in parts:
            tables.setdefault((part.table["family"], part.table["name"]), []).append(part)
        if commands := [one for some in tables.values() for one in self.native(some[0].table).commands(some)]:
            self.context.nft.apply(commands, self._last_look)

    def _write_rules(self, version: int, parts: list[Rules]) -> None:
        tool, tables = self.default_tool(version), sorted({part.table for part in parts})

        def changes(refused: bool) -> list[Change]:
            if refused:
                self.forget()
            return [self.table(tool, name).change(part for part in parts if part.table == name) for name in tables]

        tool.converge(changes, self._last_look)

    def _forget_flows(self, restored: list[Difference]) -> None:
        """A flow that began while the rules were gone would go on untranslated for as long as its client sends."""
        if ips := {one.ip for one in restored if one.ip and not one.guards}:
            with suppress(OSError):
                forget_unanswered(self.context.host, ips, {one.port.number for one in restored if one.port})


@contextmanager
def noting(found: list[Difference], wanted: Difference) -> Iterator[None]:
    """An error in the block is added to `found`, as what keeps `wanted` from being compared or written."""
    failures = Failures()
    with failures:
        yield
    found += [replace(wanted, parts=(), obstacle=Obstacle.FAILED, detail=one.msg, error=one) for one in failures]


def _all_of(record: Record) -> Difference:
    return Difference("the stock plugins' rules", guards=True, record=record)


def _places_of(owner: Owner) -> list[tuple[str, str, str, int]]:
    return [chain for kind in kinds().values() for chain in kind.places(owner).chains]


def _tables_in_turn(differences: Sequence[Difference]) -> list[list[str]]:
    """The iptables tables to write, in groups that each take one run of iptables-restore.

    That program commits one table after another. For an unwrapped container the last look would be old by the second.
    """
    tables = sorted({part.table for difference in differences for part in difference.parts if isinstance(part, Rules)})
    if any(difference.record and difference.record.cache for difference in differences):
        return [[table] for table in tables]
    return [tables]


def _is_in(version: int, tables: Collection[str], part: Rules) -> bool:
    return part.version == version and part.table in tables


def withheld(differences: Sequence[Difference]) -> list[Difference]:
    """The same, where what grants shares the obstacle of a guard that it depends on."""
    stuck = {(one.record, one.ip): one for one in differences if one.guards and one.obstacle}

    def checked(one: Difference) -> Difference:
        guard = stuck.get((one.record, one.ip)) or stuck.get((one.record, ""))
        if not guard or one.obstacle or one.guards:
            return one
        detail = f"{guard.what} must come first" if guard.obstacle == Obstacle.FAILED else guard.detail
        return replace(one, obstacle=guard.obstacle, detail=detail)

    return list(map(checked, differences))


def _chains_named_by(part: Rules) -> list[str]:
    """Those that its rules stand in or jump to, built-in ones included."""
    others = part.foreign_chain, part.behind[0] if part.behind else ""
    return [*(rule.chain for rule in part.rules), *_own_chains(part), *filter(None, others)]


def _own_chains(part: Rules) -> list[str]:
    names = (name for rule in part.rules for name in (rule.chain, rule.words[-1] if rule.words[-2] == "-j" else ""))
    return [name for name in names if name and name not in _BUILT_IN and name != part.foreign_chain]


def _key(part: Rules, rule: Rule) -> tuple[str, object]:
    """Releases of iptables print a rule's matches in different orders."""
    return rule.chain, part.identity(rule) if part.identity else tuple(sorted(rule.words))


def _telling_word(rule: Rule) -> str:
    """The one of its target, source and destination that the fewest other rules have."""
    return (rule.target in _BUILT_IN and (rule.value("-s") or rule.value("-d"))) or rule.target


class Listed:
    """One iptables table. Rules are indexed once, so the work is linear in them."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._indexes: dict[tuple[bool, str, object], dict[object, list[Rule]]] = {}

    def _standing(self, part: Rules, rule: Rule) -> list[Rule]:
        if rule.chain in self.table.unreadable:
            raise CniError(IO_FAILURE, f"a native nft rule makes {self.table.name} {rule.chain} unreadable")
        # Most of a long chain is other containers', and isn't parsed.
        is_long = self.table.length(rule.chain) > _LONG_CHAIN
        where = _telling_word(rule) if is_long else rule.chain
        if (index := self._indexes.get((is_long, where, part.identity))) is None:
            index = self._indexes[is_long, where, part.identity] = {}
            for listed in self.table.naming(where) if is_long else self.table.rules(where):
                index.setdefault(_key(part, listed), []).append(listed)
        return index.get(_key(part, rule), [])

    def lacks(self, part: Rules) -> bool:
        return not all(self._standing(part, rule) for rule in part.rules)

    def departure(self, parts: Sequence[Rules], is_own: Callable[[Rule], bool]) -> Rule | None:
        """A rule that is missing, or else one of the owner's that is out of order or shouldn't be there."""
        if missing := next(filter(self.lacks, parts), None):
            return missing.rules[0]
        part_for = {rule.chain: part for part in parts for rule in part.rules if is_own(rule)}
        fresh = Listed(Table(self.table.name)).change(parts)
        for chain, part in part_for.items():
            own = (filter(is_own, rules) for rules in (self.table.rules(chain), (*fresh.insert, *fresh.append)))
            found, wanted = ([_key(part, rule) for rule in rules if rule.chain == chain] for rules in own)
            if found != wanted:
                return part.rules[0]
        return None

    def gained(self, before: Table, parts: Iterable[Rules]) -> Iterator[Rule]:
        """The rules that are new since an earlier listing, and none of these parts'."""
        wanted = {found for part in parts for rule in part.rules for found in self._standing(part, rule)}
        new = set(self.table.text.split("\n")).difference(before.text.split("\n"))
        return (rule for rule in map(parse_rule, sorted(new)) if rule and rule not in wanted)

    def change(self, parts: Iterable[Rules]) -> Change:
        """What is left of a part goes and comes back with the rest, so that its order is right."""
        change, written = Change(self.table.name), set()
        chains: dict[str, None] = {}
        for wanted in (part for part in parts if part.standing or self.lacks(part)):
            behind = wanted.behind
            before = [behind[1]()] if behind and (behind[0] in self.table or behind[0] in chains) else []
            for part in (*before, wanted):
                chains |= dict.fromkeys(_own_chains(part))
                for rule in part.rules:
                    if (key := _key(part, rule) if part.identity else rule) not in written:
                        written.add(key)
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
