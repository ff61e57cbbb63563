"""Writing what a comparison found missing of the stock plugins' objects. The caller holds the containers' locks.

Each step writes one type of part for all attachments at once. If that is refused, the attachments are halved and tried
again, so that one bad rule holds up no other's. What fails keeps later steps from granting what it should have guarded.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ..firewall.native import NativeRules
from ..firewall.ruleset import Change, Rules
from ..firewall.transaction import Transaction, change_adding
from ..host.conntrack import forget_mapped_udp, forget_unanswered
from ..live import leases
from ..live.localnet import add_portmap
from ..live.outcome import Obstacle, Outcome, withhold_unguarded
from ..live.state import HostState
from ..live.translations import remove_translations
from ..live.wants import LOCK
from ..objects.owner import Lease
from ..objects.ports_listed import Translation
from ..objects.wanted import PortmapRun, ZoneSource
from ..records.cache import in_calls, is_unchanged
from ..records.identity import Live
from ..records.model import Record
from ..spec.errors import TRY_AGAIN_LATER, CallUnderWayError, CniError, Failures
from . import renewals

TYPE_CHECKING = False
if TYPE_CHECKING:  # CHECK loads this module, and `typing` is slow to load.
    from typing import TypeVar

    T = TypeVar("T")

_MOST_REFUSALS = 30  # After this many, a refused write is no longer halved.


class Writer:
    """One pass of writing, from the listings that `state` has made."""

    def __init__(self, state: HostState, live: Live) -> None:
        self._state = state
        self._context = state.context
        self._live = live
        self._outcomes: list[Outcome] = []
        self._refusals = 0
        self._unwrapped: list[Record] = []  # The cached attachments that the write under way is for.

    def write(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Write all that is missing, and return the outcomes again. Those without an obstacle have been put right."""
        self._outcomes = withhold_unguarded(outcomes)
        self._step(partial(_missing, Lease), self._restore_leases)
        served = {outcome.wanted.ip for outcome in self._outcomes if outcome.in_the_way and not outcome.obstacle}
        self._step(lambda outcome: outcome.in_the_way, partial(self._remove_stale, served))
        self._step(partial(_missing, NativeRules), self._write_native)
        for version in (4, 6):
            for tables in _tables_in_turn(self._outcomes):
                self._step(partial(_missing_rules_in, version, tables), partial(self._write_iptables, version))
        self._step(partial(_missing, PortmapRun), self._run_portmap)
        self._step(partial(_missing, ZoneSource), self._add_to_zones)
        self._outcomes = renewals.resume_each(self._context, self._live, self._outcomes)
        self._forget_untranslated_flows()
        return self._outcomes

    def _step(self, select: Callable[[Outcome], Sequence[T]], write: Callable[[list[T]], None]) -> None:
        """Have `write` take what `select` picks from each outcome that has no obstacle, and note any new obstacles."""
        work = {outcome: select(outcome) for outcome in self._outcomes if not outcome.obstacle}
        by_record: dict[Record | None, list[Outcome]] = {}
        for outcome, items in work.items():
            if items:
                by_record.setdefault(outcome.record, []).append(outcome)
        if by_record:
            stopped = self._write_halving(list(by_record.values()), work, write)
            self._outcomes = withhold_unguarded([stopped.get(outcome, outcome) for outcome in self._outcomes])

    def _write_halving(
        self, groups: list[list[Outcome]], work: Mapping[Outcome, Sequence[T]], write: Callable[[list[T]], None]
    ) -> dict[Outcome, Outcome]:
        """Write for these attachments' outcomes, in halves if refused. Maps each that fails to itself with an obstacle.

        An unwrapped container is left out, as busy, if the runtime begins a call for it before the write does.
        """
        # Those of guards come first, and so stand first where both go to the top of a chain.
        outcomes = sorted((outcome for group in groups for outcome in group), key=_is_no_guard)
        records = filter(None, (group[0].record for group in groups))
        self._unwrapped = [record for record in records if record.cache]
        error = self._try_under_lock(partial(write, [item for outcome in outcomes for item in work[outcome]]))
        if not error:
            return {}
        if isinstance(error, CallUnderWayError):
            stopped = {
                outcome: outcome.stopped_by(Obstacle.BUSY)
                for outcome in outcomes
                if outcome.record and outcome.record.attachment.container_id in error.container_ids
            }
            if idle_groups := [group for group in groups if group[0] not in stopped]:
                stopped |= self._write_halving(idle_groups, work, write)
            return stopped
        self._refusals += 1
        self._state.forget()
        if len(groups) == 1 or error.code == TRY_AGAIN_LATER or self._refusals > _MOST_REFUSALS:
            return {outcome: outcome.stopped_by(Obstacle.FAILED, error.msg) for outcome in outcomes}
        half = len(groups) // 2
        return self._write_halving(groups[:half], work, write) | self._write_halving(groups[half:], work, write)

    def _try_under_lock(self, write: Callable[[], None]) -> CniError | None:
        """Call `write` under the lock of the shared chains, after a last look. Returns its error, if there is one."""
        failures = Failures()
        with failures, self._context.locks.node_wide(LOCK):
            self._last_look()
            write()
            return None
        return failures[0]

    def _last_look(self) -> None:
        """Raise CallUnderWayError if a DEL has ended, or any call is running, for an unwrapped container of this write.

        The firewall programs have it called once they have started and their input is ready. A plugin that begins
        after that has several programs of its own to run before it changes anything, and so can't get there first.
        """
        if not self._unwrapped:
            return
        ended = {entry.attachment.container_id for entry in self._unwrapped if not is_unchanged(entry)}
        if container_ids := ended | in_calls(self._context.host, self._unwrapped):
            raise CallUnderWayError(container_ids)

    def _restore_leases(self, missing: list[Lease]) -> None:
        """Write each lease's file."""
        for lease in missing:
            leases.restore(lease, self._context.timeout)

    def _remove_stale(self, served: set[str], stale: list[Translation]) -> None:
        """Remove dead containers' translations, and their UDP flows except those to addresses about to be `served`."""
        remove_translations(self._context, stale)
        self._state.forget()
        with suppress(OSError):
            forget_mapped_udp(self._context.host, {translation.target for translation in stale} - served)

    def _write_native(self, parts: list[NativeRules]) -> None:
        """Write those of the nftables rules that are missing, in one run of `nft`."""
        firewall = self._state.firewall
        for part in parts:
            firewall.with_native_table(part.table)
        transaction = Transaction(firewall.listing)
        transaction.add_native(parts)
        if commands := transaction.native_commands:
            self._context.nft.apply(commands, self._last_look)

    def _write_iptables(self, version: int, parts: list[Rules]) -> None:
        """Write those of one family's iptables rules that are missing, in one run unless the rules change meanwhile."""
        tool, names = self._state.default_tool(version), sorted({part.table for part in parts})

        def changes(refused: bool) -> list[Change]:
            """What to write to each table. After a refusal the tables are listed afresh."""
            if refused:
                self._state.forget()
            tables = (self._state.firewall.table(tool, name) for name in names)
            return [change_adding(table, (part for part in parts if part.table == table.name)) for table in tables]

        tool.converge(changes, self._last_look)

    def _run_portmap(self, runs: list[PortmapRun]) -> None:
        """Run portmap for the rules that only it can spell. Of runs for the same chains, the newest's is made."""
        for run in {(run.table, run.comment, run.ip): run for run in runs}.values():
            add_portmap(self._context, run.record, run.delegate, run.chain)
        self._state.forget()

    def _add_to_zones(self, parts: list[ZoneSource]) -> None:
        """Put addresses in firewalld's zones, with one command for each zone."""
        for zone in dict.fromkeys(part.zone for part in parts):
            self._context.firewalls.add_sources(zone, dict.fromkeys(part.source for part in parts if part.zone == zone))

    def _forget_untranslated_flows(self) -> None:
        """Have the kernel forget the unanswered flows of the addresses and ports whose rules have come back.

        A flow that began while the rules were gone would go on untranslated for as long as its client sends.
        """
        restored = [outcome.wanted for outcome in self._outcomes if not outcome.obstacle]
        if ips := {wanted.ip for wanted in restored if wanted.ip and not wanted.guards}:
            with suppress(OSError):
                forget_unanswered(self._context.host, ips, {wanted.port.number for wanted in restored if wanted.port})


def _is_no_guard(outcome: Outcome) -> bool:
    """Whether an outcome is for something that grants, and doesn't refuse or reserve."""
    return not outcome.wanted.guards


def _missing(part_type: type[T], outcome: Outcome) -> list[T]:
    """An outcome's missing parts of one type."""
    return [part for part in outcome.missing if isinstance(part, part_type)]


def _missing_rules_in(version: int, tables: list[str], outcome: Outcome) -> list[Rules]:
    """An outcome's missing iptables rules in these tables of one family."""
    return [part for part in _missing(Rules, outcome) if part.version == version and part.table in tables]


def _tables_in_turn(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """The iptables tables to write, in groups that each take one run of iptables-restore.

    That program commits one table after another. For an unwrapped container the last look would be old by the second.
    """
    tables = sorted({part.table for outcome in outcomes for part in _missing(Rules, outcome)})
    if any(outcome.record and outcome.record.cache for outcome in outcomes):
        return [[table] for table in tables]
    return [tables]
