"""What stands on the host: listing it for a teardown, and comparing and writing it for the living."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from ..config.chains import Delegate
from ..context import Context
from ..host import installed
from ..host.firewalls import Iptables
from ..host.netlink import forget_unanswered
from ..host.process import find_program
from ..known import plugins as known
from ..records.identity import Live, Opener, gone_interfaces
from ..records.model import Record
from ..ruleset import Change, Table
from ..spec.document import Json
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError, Failures, as_cni_error
from ..spec.value import replace
from .kind import Difference, Kind, Obstacle, Places, Rules, kinds
from .native import NativeChain, NativeRules
from .owner import Owner, owner_of
from .sweep import Listed, ListedNative, Listings, chains_named_by

TYPE_CHECKING = False
if TYPE_CHECKING:  # Every DEL loads this module, and `typing` is slow to load.
    from typing import Any, TypeVar

    from ..host.census import Census

    T = TypeVar("T")

_WORTH_ASKING = 50  # With more chains than this, the whole table is about to be listed anyway.
_LOCK = "the stock plugins' shared chains"
_MOST_REFUSALS = 30


def list_places(
    context: Context, places: Sequence[Places], *, whole: bool = False, broken: Mapping[str, CniError] = {}
) -> Listings:
    """As little as will do. `whole` also shows who else jumps to those chains.

    A program in `broken` has failed, and isn't asked again.
    """
    listings, wanted = Listings(), {chain for one in places for chain in one.chains}
    listings.errors.update(broken)
    for tool in context.firewalls.all if wanted else ():
        try:
            for name in () if tool.name in broken else sorted({table for table, *_ in wanted}):
                entries = {c: entry for table, c, entry, v in wanted if table == name and v in (0, tool.version)}
                _add(context, listings, tool, _read(tool, name, entries, whole))
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, sorted({chain for one in places for chain in one.native}))
    listings.devices = {name: index for one in places for name in one.devices if (index := context.host.index(name))}
    listings.files = {path for one in places for path in one.files if os.path.lexists(path)}
    return listings


def list_marks(context: Context) -> Listings:
    """All of the firewall that may have marks."""
    listings, places = Listings(), [kind.places(None) for kind in kinds().values()]
    wanted = [(table, chain) for one in places for table, chain, *_ in one.chains]
    for tool in context.firewalls.all:
        try:
            for name in dict(wanted):
                table = tool.survey(name, [chain for one, chain in wanted if one == name], whole=True)
                _add(context, listings, tool, table)
                if table.unreadable:
                    why = f"{tool.name}: a native nft rule makes {name} {min(table.unreadable)} unreadable"
                    raise CniError(IO_FAILURE, why)
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, [chain for one in places for chain in one.native])
    return listings


def _read(tool: Iptables, table: str, entries: dict[str, str], whole: bool) -> Table:
    """Where the kernel can say that a chain doesn't exist, the long chain that would jump to it isn't listed."""
    chains = [chain for chain in entries if len(entries) > _WORTH_ASKING or tool.may_have(table, chain)]
    return tool.survey(table, sorted({*chains, *map(entries.__getitem__, chains)} - {""}), whole and bool(chains))


def _add(context: Context, listings: Listings, tool: Iptables, table: Table) -> None:
    if table.text or table.unreadable:
        listings.tables[tool.name, table.name] = table
        if tool is context.firewalls.default(tool.version):
            listings.defaults.add(tool.name)


def _add_native(context: Context, listings: Listings, chains: list[NativeChain]) -> None:
    try:
        for chain in chains:
            if context.nft.has(*chain):
                # Of a container's own chains it is enough to know that they exist.
                listings.native[chain] = [] if "-" in chain[2] else context.nft.rules(*chain)
        listings.links = frozenset(context.host.names() if listings.native else ())
    except (CniError, OSError) as error:
        listings.errors["nft"] = as_cni_error(error)


class Present:
    """One look at the host for some live attachments. Each thing is read once, and only if it is asked for."""

    def __init__(self, context: Context, live: Live, *, whole: bool = True) -> None:
        """Without `whole`, no table is listed where a few chains will do."""
        self.context = context
        self.live = live
        self.whole = whole
        self._known: dict[object, Any] = {}
        self._records: dict[Owner, Record] = {}
        self._wanted: dict[Kind, list[Difference]] | None = None
        self._chains: set[tuple[str, str, int]] = set()  # What to list without `whole`: table, chain and family.
        self._unchecked: list[Difference] = []
        self._refusals = 0

    # What is wanted.

    def wanted(self, kind: Kind) -> list[Difference]:
        """All kinds are asked at once, so that a table is listed once for them all."""
        if self._wanted is None:
            self._wanted = {one: [] for one in kinds().values()}
            owners = {record: self._owners(record, opener) for record, opener in self.live}
            for record, own in owners.items():
                with self._noting(Difference("the stock plugins' rules", guards=True, record=record)):
                    found = [(k, one) for owner in own for k in self._wanted for one in k.wanted(owner, self)]
                    for its_kind, one in found:
                        self._wanted[its_kind].append(replace(one, record=record))
            parts = [p for some in self._wanted.values() for one in some for p in one.parts if isinstance(p, Rules)]
            parts += [part.behind for part in parts if part.behind]
            self._chains |= {(part.table, chain, part.version) for part in parts for chain in chains_named_by(part)}
            self.forget()  # A table that can't be saved whole was listed without those.
        return self._wanted[kind]

    def _owners(self, record: Record, opener: Opener) -> list[Owner]:
        """One for each interface that it still has, with the plugins before us where the runtime's cache names them."""
        owners, gone = [], gone_interfaces(record, opener())
        for number, chain in enumerate(chain for chain in record.chains if chain.ifname not in gone):
            around = None if number else installed.plugins_around_us(record.attachment, record.ips)
            before, after = around or ((), ())
            whole = replace(chain, delegates=(*(before if chain.inherited else ()), *chain.delegates))
            owner = replace(
                owner_of(record.attachment.container_id, whole), unseen_plugins=chain.inherited and not around
            )
            # The DEL of a later plugin comes before ours, so what it has removed would look lost.
            unknown = [one.type for one in after if one.has(known.FORWARDS) or one.port_mappings]
            unknown += [one.type for one in whole.delegates if not one.is_stock] + [""] * owner.unseen_plugins
            self._unchecked += [Difference(one, record=record, obstacle=Obstacle.UNKNOWN_PLUGIN) for one in unknown]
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

    def is_native(self, owner: Owner, delegate: Delegate, backend: object, feature: str) -> bool:
        asked = backend == "nftables" or (backend is None and not self.context.firewalls.default(4))
        return asked and self.supports(owner, delegate, feature)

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

    def _default_tool(self, version: int) -> Iptables:
        if tool := self.context.firewalls.default(version):
            return tool
        raise CniError(IO_FAILURE, f"{'iptables' if version == 4 else 'ip6tables'} isn't installed")

    def table(self, tool: Iptables, name: str) -> Listed:
        def read() -> Listed:
            chains = {chain for table, chain, version in self._chains if table == name and version in (0, tool.version)}
            return Listed(tool.survey(name, chains, self.whole))

        return self.once((tool.name, name), read)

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
        yield from self._unchecked

    def compare_each(self, kind: Kind) -> Iterator[Difference]:
        for wanted in self.wanted(kind):
            found = None
            with self._noting(wanted):
                found = kind.compare(wanted, self)
            yield from [found] if found else ()

    @contextmanager
    def _noting(self, wanted: Difference) -> Iterator[None]:
        failures = Failures()
        with failures:
            yield
        self._unchecked += [replace(wanted, parts=(), obstacle=Obstacle.FAILED, detail=one.msg) for one in failures]

    def lacking(self, parts: Sequence[object]) -> list[object]:
        """The rules that are missing. None are if all stand in a back end that the host has since switched from."""
        rules = [part for part in parts if isinstance(part, Rules)]
        missing = [part for part in rules if self.table(self._default_tool(part.version), part.table).lacks(part)]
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
        for kind in (kind for kind in chosen if not kind.writes_last):
            differences = kind.write(self, differences)
        differences = self.write_parts(differences, NativeRules, self._write_native)
        for version in (4, 6):
            write = partial(self._write_rules, version)
            differences = self.write_parts(differences, Rules, write, partial(_is_of_family, version))
        for kind in (kind for kind in chosen if kind.writes_last):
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
        """All at once. If that is refused, halve the list, so that one bad rule holds up no other attachment's."""
        parts = {one: [part for part in one.parts if isinstance(part, of_type) and only(part)] for one in differences}
        by_record: dict[Record | None, list[Difference]] = {}
        for one in (one for one in differences if parts[one] and not one.obstacle):
            by_record.setdefault(one.record, []).append(one)
        if not by_record:
            return differences

        def attempt(groups: list[list[Difference]]) -> dict[Difference, str]:
            # Those of guards come first, and so stand first where both go to the top of a chain.
            failures, some = (
                Failures(),
                sorted((one for group in groups for one in group), key=lambda one: not one.guards),
            )
            with failures:
                write([part for one in some for part in parts[one]])
                return {}
            self._refusals += 1
            self.forget()
            if len(groups) == 1 or failures[0].code == TRY_AGAIN_LATER or self._refusals > _MOST_REFUSALS:
                return dict.fromkeys(some, failures[0].msg)
            return attempt(groups[: len(groups) // 2]) | attempt(groups[len(groups) // 2 :])

        with self.context.locks.node_wide(_LOCK):
            failed = attempt(list(by_record.values()))
        return withheld(
            [replace(d, obstacle=Obstacle.FAILED, detail=failed[d]) if d in failed else d for d in differences]
        )

    def _write_native(self, parts: list[NativeRules]) -> None:
        tables: dict[tuple[str, str], list[NativeRules]] = {}
        for part in parts:
            tables.setdefault((part.table["family"], part.table["name"]), []).append(part)
        if commands := [one for some in tables.values() for one in self.native(some[0].table).commands(some)]:
            self.context.nft.apply(commands)

    def _write_rules(self, version: int, parts: list[Rules]) -> None:
        tool, tables = self._default_tool(version), sorted({part.table for part in parts})

        def changes(refused: bool) -> list[Change]:
            if refused:
                self.forget()
            return [self.table(tool, name).change(part for part in parts if part.table == name) for name in tables]

        tool.converge(changes)

    def _forget_flows(self, restored: list[Difference]) -> None:
        """A flow that began while the rules were gone would go on untranslated for as long as its client sends."""
        if ips := {one.ip for one in restored if one.ip and not one.guards}:
            with suppress(OSError):
                forget_unanswered(self.context.host, ips, {one.port.number for one in restored if one.port})


def _places_of(owner: Owner) -> list[tuple[str, str, str, int]]:
    return [chain for kind in kinds().values() for chain in kind.places(owner).chains]


def _is_of_family(version: int, part: Rules) -> bool:
    return part.version == version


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
