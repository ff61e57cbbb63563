"""Asking the kinds what some live attachments should have on the host."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..config.chains import Chain
from ..firewall.listing import ChainPlace
from ..firewall.ruleset import Rules
from ..known import plugins as known
from ..objects.kind import Kind
from ..objects.owner import Owner, owner_of
from ..objects.wanted import Wanted
from ..records.cache import plugins_around_us
from ..records.identity import Live, gone_interfaces
from ..records.model import Record
from ..spec.errors import IO_FAILURE, CniError, Failures
from ..spec.value import replace
from .state import HostState

# Held while rules are written to the chains that all containers share.
LOCK = "the stock plugins' shared chains"


class Wants:
    """All that some live attachments want of some kinds.

    The kinds are asked at once, and `state` is told which chains they name, so that a table is listed once for all.
    """

    def __init__(self, state: HostState, kinds: Collection[Kind]) -> None:
        """Start with nothing wanted. `of_live` and `of_chains` fill it in."""
        self.by_kind: dict[str, list[Wanted]] = {kind.name: [] for kind in kinds}
        self.failures: dict[Record, Failures] = {}  # What kept each attachment's wants from being worked out, if any.
        # The types of the plugins whose objects nothing describes. An empty type stands for unseen ones.
        self.unknown_plugins: list[tuple[Record, str]] = []
        self._state = state
        self._kinds = kinds

    @classmethod
    def of_live(cls, state: HostState, live: Live, kinds: Collection[Kind]) -> Wants:
        """What live attachments want, for each interface that they still have."""
        wants = cls(state, kinds)
        owners: dict[Record, list[Owner]] = {}
        for record, opener in live:
            with wants.failures.setdefault(record, Failures()):
                gone = gone_interfaces(record, opener())
                chains = [chain for chain in record.chains if chain.ifname not in gone]
                owners[record] = wants._register_interfaces(record, chains, record.ips)
        for record, interfaces in owners.items():
            with wants.failures.setdefault(record, Failures()):
                wants._ask_kinds(record, interfaces)
        wants._announce_what_to_list()
        return wants

    @classmethod
    def of_chains(cls, state: HostState, record: Record, chains: Sequence[Chain], kinds: Collection[Kind]) -> Wants:
        """What these chains want, whatever the record's own are. The record gives only the call's config and paths."""
        wants = cls(state, kinds)
        ips = frozenset(ip for chain in chains for ip in chain.ips)
        with wants.failures.setdefault(record, Failures()):
            wants._ask_kinds(record, wants._register_interfaces(record, chains, ips))
        wants._announce_what_to_list()
        return wants

    @property
    def all(self) -> list[Wanted]:
        """Every wanted thing, kind by kind."""
        return [wanted for of_kind in self.by_kind.values() for wanted in of_kind]

    def iptables_rules(self) -> list[Rules]:
        """All wanted parts, each once. Raises CniError if any couldn't be worked out, or isn't in iptables."""
        Failures(error for errors in self.failures.values() for error in errors).check()
        parts = dict.fromkeys(part for wanted in self.all for part in wanted.parts)
        if not all(isinstance(part, Rules) for part in parts):
            raise CniError(IO_FAILURE, "they aren't all in iptables")
        return [part for part in parts if isinstance(part, Rules)]

    def _register_interfaces(self, record: Record, chains: Sequence[Chain], ips: frozenset[str]) -> list[Owner]:
        """Make an owner for each of an attachment's chains, note it in the state, and return them all.

        The first also gets the plugins before us, where the runtime's cache has an entry with these `ips`.
        """
        owners = []
        for number, chain in enumerate(chains):
            around = None
            if number == 0 and not record.cache:
                around = plugins_around_us(record.attachment, ips)
            before, after = around or ((), ())
            delegates = (*before, *chain.delegates) if chain.inherited else chain.delegates
            owner = owner_of(record.attachment.container_id, replace(chain, delegates=delegates))
            owner = replace(owner, unseen_plugins=chain.inherited and not around)
            # The DEL of a later plugin comes before ours, so what it has removed would look lost.
            unknown_types = [plugin.type for plugin in after if plugin.has(known.FORWARDS) or plugin.port_mappings]
            unknown_types += [plugin.type for plugin in delegates if not plugin.is_stock]
            if owner.unseen_plugins:
                unknown_types.append("")
                self._state.firewall.expect(place for kind in self._kinds for place in kind.places(owner).chains)
            self.unknown_plugins += [(record, name) for name in unknown_types]
            self._state.records[owner] = record
            owners.append(owner)
        return owners

    def _ask_kinds(self, record: Record, owners: list[Owner]) -> None:
        """Add what every kind wants for one attachment's interfaces. If one of them fails, nothing is added."""
        answers = []
        for owner in owners:
            for kind in self._kinds:
                answers += [
                    replace(wanted, record=record, kind=kind.name) for wanted in kind.wanted(owner, self._state)
                ]
        for wanted in answers:
            self.by_kind[wanted.kind].append(wanted)

    def _announce_what_to_list(self) -> None:
        """Tell the state which chains and host ports are wanted, and have it forget what it listed without those."""
        everything = self.all
        rules = {part for wanted in everything for part in wanted.parts if isinstance(part, Rules)}
        chains = {(part.table, chain, part.version) for part in rules for chain in part.chains_to_list}
        self._state.firewall.expect(ChainPlace(table, chain, version=version) for table, chain, version in chains)
        ports = (wanted.port for wanted in everything if wanted.port)
        self._state.wanted_ports.update((port.protocol, str(port.number)) for port in ports)
        self._state.forget()
