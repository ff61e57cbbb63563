"""Comparing the host with what the stock plugins made for live attachments. `writing` puts the difference right."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from ..context import Context
from ..firewall import native
from ..firewall.native import NativeRules
from ..firewall.ruleset import Rules
from ..host.netns import boot_id
from ..live import leases
from ..live.outcome import Obstacle, Outcome, noting_failure, outcome_for
from ..live.state import HostState
from ..live.wants import Wants
from ..objects.kind import PORTS
from ..objects.kinds import kinds
from ..objects.owner import Lease, Mark, rule_digest
from ..objects.ports_listed import Translation
from ..objects.wanted import Part, PortmapRun, Renewal, Wanted, ZoneSource
from ..records.identity import Live
from ..records.model import Record
from ..spec.value import replace
from .comparison import Comparison
from .renewals import RenewalCheck
from .writing import Writer


class PluginComparison(Comparison):
    """The comparison for the kinds named in `only`, or for all. Without `whole`, only the needed chains are listed."""

    def __init__(self, context: Context, live: Live, *, only: Collection[str] = (), whole: bool = True) -> None:
        """Prepare to compare the kinds named in `only`, or all. Without `whole`, only the needed chains are listed."""
        super().__init__(context, live)
        self._kind_names = only or list(kinds())
        self._state = HostState(context, whole=whole)
        self._renewals = RenewalCheck(context)

    @cached_property
    def _wants(self) -> Wants:
        """What the attachments want of all kinds, and not only of those that are compared."""
        return Wants.of_live(self._state, self.live, kinds().values())

    @property
    def wanted(self) -> list[Wanted]:
        """All that the attachments want of the kinds that are compared. What couldn't be worked out is left out."""
        return [wanted for name in self._kind_names for wanted in self._wants.by_kind[name]]

    def differences(self) -> Iterator[Outcome]:
        """An outcome for each wanted thing that the host lacks, and last for each that couldn't be compared."""
        unchecked = _not_worked_out(self._wants)
        for wanted in self.wanted:
            outcome = None
            with noting_failure(unchecked, wanted):
                outcome = self._compare(wanted)
            if outcome:
                yield outcome
        yield from unchecked

    def write(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Write the missing leases, rules and renewals, and return what became of each outcome."""
        return Writer(self._state, self.live).write(outcomes)

    def _compare(self, wanted: Wanted) -> Outcome | None:
        """How the host differs from one wanted thing. None if it doesn't."""
        if wanted.kind == PORTS:
            return self._compare_mapping(wanted)
        match wanted.parts:
            case [Lease() as lease]:
                return _compare_lease(wanted, lease)
            case [Renewal() as renewal]:
                return self._renewals.compare(wanted, renewal)
            case [ZoneSource() as source]:
                zones = self._state.zones()
                # Any zone will do, as an operator may have put the address in another.
                return Outcome(wanted, [source]) if zones is not None and source.source not in zones else None
        missing = missing_rules(self._state, wanted)
        return Outcome(wanted, missing) if missing else None

    def _compare_mapping(self, wanted: Wanted) -> Outcome | None:
        """How the host differs from a wanted port mapping, counting others' of that port. None if it doesn't."""
        if not wanted.parts:
            return Outcome(wanted, obstacle=Obstacle.UNRECORDED)
        missing = missing_rules(self._state, wanted)
        translations = self._state.translations.of_port(wanted)
        stale = [translation for translation in translations if self._is_stale(translation, wanted)]
        targets = {translation.target for translation in translations if translation not in stale}
        if missing and targets and wanted.ip not in targets:
            return Outcome(wanted, missing, obstacle=Obstacle.PORT_TAKEN, detail=min(targets))
        # An earlier life's rules may include our own masquerade marks, which then have to come back.
        going = {rule for translation in stale for rule in translation.rules}
        missing += [part for part in wanted.parts if isinstance(part, Rules) and not going.isdisjoint(part.rules)]
        missing += _kept_with_jump(wanted, missing)
        if not missing and not stale:
            return None
        outcome = Outcome(wanted, list(dict.fromkeys(missing)), stale)
        for part in missing:
            if not (isinstance(part, Rules) and part.foreign_chain):
                continue
            if part.foreign_chain not in self._state.default_nat(part.version):
                return outcome.stopped_by(
                    Obstacle.FAILED, f"its externalSetMarkChain {part.foreign_chain} doesn't exist"
                )
        return outcome

    def _is_stale(self, translation: Translation, wanted: Wanted) -> bool:
        """Whether a translation provably serves no container. If its address has passed on, it serves that amiss."""
        record, mark, address = wanted.record, translation.mark, translation.target
        if not record or not mark or mark.names(self._state.holders.get(address)):
            return False
        claimants = self.context.store.claimants(address)
        holders = [claim for claim in claimants if isinstance(claim, Record) and claim.origin.boot_id == boot_id()]
        if address == wanted.ip:
            holders.append(record)
        census = self._state.census
        users = {netns for netns, _ in census.interfaces.uses.get(address, ())}
        users -= {holder.origin.netns for holder in holders if not _may_be_marked_for(holder, mark)}
        return (
            not users and not census.interfaces.gaps and census.has_view(record.origin.mount_ns, record.origin.pid_ns)
        )


def missing_rules(state: HostState, wanted: Wanted) -> list[Part]:
    """Those parts of a wanted thing that are rules, in iptables or nftables, and don't stand."""
    firewall = state.firewall
    missing: list[Part] = [part for part in wanted.parts if isinstance(part, PortmapRun) and not _has_run(state, part)]
    missing += _missing_in_iptables(state, [part for part in wanted.parts if isinstance(part, Rules)])
    for part in wanted.parts:
        if isinstance(part, NativeRules) and firewall.with_native_table(part.table).lacks_native(part):
            missing.append(part)
    return missing


def _missing_in_iptables(state: HostState, parts: list[Rules]) -> list[Rules]:
    """The parts that plain iptables lacks. Empty if all stand in a back end that the host has switched from."""
    table = state.firewall.table
    missing = [part for part in parts if table(state.default_tool(part.version), part.table).lacks(part)]
    if not missing:
        return []
    for tool in state.context.firewalls.all:
        if tool.version == missing[0].version and not any(table(tool, part.table).lacks(part) for part in parts):
            return []
    return missing


def _has_run(state: HostState, run: PortmapRun) -> bool:
    """Whether the rules stand that this run of portmap would write."""
    listing = state.firewall.with_native_table(run.table)
    for chain in run.chains:
        rules = listing.with_comment((*run.table, chain), run.comment)
        if not any(not run.ip or run.ip in native.operands(rule) for rule in rules):
            return False
    return True


def _not_worked_out(wants: Wants) -> list[Outcome]:
    """An outcome for each plugin, and each attachment, of which it couldn't be said what it wants."""
    outcomes = [outcome_for(name, record, Obstacle.UNKNOWN_PLUGIN) for record, name in wants.unknown_plugins]
    for record, errors in wants.failures.items():
        # It counts as a guard, so that nothing is granted to this attachment.
        everything = Wanted("the stock plugins' rules", guards=True, record=record)
        outcomes += [Outcome(everything, obstacle=Obstacle.FAILED, detail=error.msg, error=error) for error in errors]
    return outcomes


def _compare_lease(wanted: Wanted, lease: Lease) -> Outcome | None:
    """How the lease on disk differs from the wanted one: it is missing, or another's. None if it doesn't."""
    current = leases.read(lease.folder, lease.ip)
    if leases.has_same_holder(current, lease):
        return None
    outcome = Outcome(wanted, [lease])
    if current and current.container_id:
        return outcome.stopped_by(Obstacle.ADDRESS_TAKEN, f"{current.container_id} {current.ifname}".strip())
    return outcome


def _kept_with_jump(wanted: Wanted, missing: Sequence[Part]) -> list[Rules]:
    """The translation of an unwrapped container that lacks only the jump to it, marked to be written anew.

    portmap's DEL empties its chain, removes the jumps that it lists, and fails if there is another when it deletes the
    chain. So the kernel must refuse our jump once the chain has been emptied, however late our write comes.
    """
    rules = [part for part in wanted.parts if isinstance(part, Rules)]
    if not (wanted.record and wanted.record.cache and wanted.port and rules):
        return []
    *_, jump, translation = rules
    return [replace(translation, standing=True)] if jump in missing and translation not in missing else []


def _may_be_marked_for(record: Record, mark: Mark) -> bool:
    """Whether rules with this mark may be a record's. Two containers' chains can have one name, and either's mark."""
    container_id = record.attachment.container_id
    if mark.names(container_id):
        return True
    digests = (rule_digest(chain.network, container_id) for chain in record.chains)
    return bool(mark.digest) and any(digest.startswith(mark.digest) for digest in digests)
