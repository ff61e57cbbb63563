"""The rules that ADD writes directly: comparing them with a plugin's, and writing them for each family at once.

A rule is either a container's own, or shared by all containers, as are the hooks into portmap's chain. Each `Chain`
here has one delegate, and that one's result. This module loads while the first delegate runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from ..config.chains import Chain, Delegate
from ..context import Context
from ..firewall.programs import Iptables
from ..firewall.ruleset import Change, Rule, Rules, Table, parse_rule, restore_input
from ..firewall.transaction import change_adding
from ..known import plugins as known
from ..live.state import HostState
from ..live.wants import LOCK, Wants
from ..objects.kind import Kind
from ..objects.owner import Owner, is_marked, owner_of
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.errors import IO_FAILURE, RefusedError
from ..spec.value import replace

_LOCK_SECONDS = 5.0  # The longest wait for another call to make the shared chains.
RulesByTable = dict[str, list[Rules]]
Tables = Mapping[tuple[Iptables, str], Table]  # By program and name.


class RuleWriter:
    """Compares and writes the stock plugins' rules for one attachment."""

    def __init__(self, context: Context, record: Record) -> None:
        self._context = context
        self._record = record

    def prepare(self) -> None:
        """Load the kinds and find the programs for `write`. It starts none, as the plugins may yet have to run."""
        for chain in self._record.chains:
            for delegate in chain.delegates:
                if delegate.rules:
                    self.kind_of(delegate)
        self._context.firewalls.prepare()

    @staticmethod
    def kind_of(delegate: Delegate) -> Kind:
        """The kind of the rules that a delegate writes. Each is imported only here, so that an ADD loads no others."""
        if delegate.rules is known.MASQUERADES:
            from ..objects.masquerade import Masquerade

            return Masquerade()
        if delegate.rules is known.FORWARDS:
            from ..objects.forwarding import Forwarding

            return Forwarding()
        assert delegate.rules is known.MAPS_PORTS
        from ..live import localnet  # noqa: F401  # Writing the rules will need it, and now is the time to load it.
        from ..objects.ports import Ports

        return Ports()

    def shared_lock(self) -> AbstractContextManager[None]:
        """The node-wide lock on the chains that all containers share, with a short limit on the wait for it."""
        return self._context.locks.node_wide(LOCK, _LOCK_SECONDS)

    def list_tables(self, chain: Chain) -> Tables:
        """List what stands now in the iptables tables where a chain's rules would go."""
        state = HostState(self._context, whole=False)
        wanted = self._wanted_rules(state, [chain])
        return {(tool, name): state.firewall.table(tool, name) for tool in wanted for name in wanted[tool]}

    def first_difference(self, chain: Chain, before: Tables) -> str | None:
        """Where the rules that a chain's plugin has just written differ from ours, in words. None if they agree.

        `before` is what `list_tables` gave before the plugin ran. It shows shared rules that we wouldn't have written.
        """
        owner = owner_of(self._record.attachment.container_id, chain)
        state = HostState(self._context, whole=False)
        for tool, tables in self._wanted_rules(state, [chain]).items():
            for name, parts in tables.items():
                restore_input([change_adding(Table(name), parts)])  # This raises for a word that can't be written.
                table = state.firewall.table(tool, name)
                rule = (
                    _first_missing_or_misplaced(table, parts, owner)
                    or _first_extra_shared(before.get((tool, name)), table, parts)
                    or _first_unconfirmed(tool, name, parts)
                )
                if rule:
                    return f"its rules differ from cni-order's in {name} {rule.chain}"
        return None

    def write(self, chains: Sequence[Chain]) -> None:
        """Write the rules of these chains' delegates, and then do what portmap does besides writing rules."""
        state = HostState(self._context, whole=False)
        owners = [owner_of(self._record.attachment.container_id, chain) for chain in chains]
        for tool, tables in self._wanted_rules(state, chains).items():
            self._write_family(state, tool, tables, owners)
        for chain in chains:
            if chain.delegates[0].rules is known.MAPS_PORTS:
                from ..live.localnet import finish_for_portmap  # Many containers have no host port.

                finish_for_portmap(self._context, self._record, chain)

    def _wanted_rules(self, state: HostState, chains: Sequence[Chain]) -> dict[Iptables, RulesByTable]:
        """The rules that these chains' delegates would write, by program and table, in the plugins' order."""
        kinds = {kind.name: kind for kind in (self.kind_of(chain.delegates[0]) for chain in chains)}
        # With `inherited`, the rules of the plugins before cni-order would be wanted too.
        without_earlier_plugins = [replace(chain, inherited=False) for chain in chains]
        wants = Wants.of_chains(state, self._record, without_earlier_plugins, kinds.values())
        wanted: dict[Iptables, RulesByTable] = {}
        for part in sorted(wants.iptables_rules(), key=lambda part: (part.version, part.order)):
            tables = wanted.setdefault(state.default_tool(part.version), {})
            tables.setdefault(part.table, []).append(part)
        return wanted

    def _write_family(self, state: HostState, tool: Iptables, tables: RulesByTable, owners: list[Owner]) -> None:
        """Write those of one family's rules that the host lacks.

        Only an ADD that lacks a shared rule takes the shared lock, and it lists the tables again under that.
        """

        def fresh_changes() -> list[Change]:
            """List the tables anew, and return the changes that they need."""
            state.forget()
            return _needed_changes(state, tool, tables)

        if tool.backend == "nft" and _try_without_listing(tool, tables, owners):
            return
        changes = _needed_changes(state, tool, tables)
        if _are_all_owned((rule for change in changes for rule in (*change.insert, *change.append)), owners):
            tool.converge(lambda refused: fresh_changes() if refused else changes)
            return
        with self.shared_lock():
            tool.converge(lambda _: fresh_changes())


def _needed_changes(state: HostState, tool: Iptables, tables: RulesByTable) -> list[Change]:
    """For each table, the change that adds the wanted rules that it lacks. It is listed unless `state` has it."""
    state.list_together(tool, list(tables))
    return [change_adding(state.firewall.table(tool, name), parts) for name, parts in tables.items()]


def _try_without_listing(tool: Iptables, tables: RulesByTable, owners: list[Owner]) -> bool:
    """Write the owners' rules in one run of iptables, without listing first, and return whether that worked.

    It works if all the shared rules stand and none of the owners', which is nearly always. If it doesn't, the rules of
    one table may have been written.
    """

    def make_input() -> bytes:
        """The input for iptables-restore."""
        return restore_input([_conditional_change(tool, name, parts, owners) for name, parts in tables.items()])

    try:
        tool.restore(make_input)
    except RefusedError:
        return False
    return True


def _conditional_change(tool: Iptables, table: str, parts: list[Rules], owners: list[Owner]) -> Change:
    """The change that adds the owners' rules to a table, and that the kernel refuses unless the shared rules stand.

    It raises RefusedError itself if a rule for one of their addresses may stand already.
    """
    owners_chains = {name for owner in owners for name in (owner.masquerade_chain, owner.dnat_chain)}
    shared = [part for part in parts if not _are_all_owned(part.rules, owners)]
    change = change_adding(Table(table), (part for part in parts if part not in shared))
    change.if_standing = list(dict.fromkeys(rule for part in shared for rule in part.rules))
    # CHECK and DEL will have to list these.
    change.if_readable = [name for name in change.chains if name not in owners_chains]
    change.create = [name for name in change.create if name in owners_chains]
    # If a chain is new, so are its rules and the jumps to it. The others may be an earlier holder's leak.
    unmarked = (rule for rule in change.append if rule.chain not in owners_chains and rule.target not in owners_chains)
    for chain, address in {(rule.chain, Cidr.parse(rule.value("-s") or rule.value("-d"))) for rule in unmarked}:
        if tool.may_name(table, chain, address):
            raise RefusedError(IO_FAILURE, f"a rule in {table} {chain} may name {address.ip} already")
    return change


def _first_missing_or_misplaced(table: Table, parts: Sequence[Rules], owner: Owner) -> Rule | None:
    """A wanted rule that is missing, or whose chain has the owner's rules in another order or with one too many."""
    if missing := next(filter(table.lacks, parts), None):
        return missing.rules[0]
    part_by_chain = {rule.chain: part for part in parts for rule in part.rules if _is_owned(rule, owner)}
    fresh = change_adding(Table(table.name), parts)
    for chain, part in part_by_chain.items():
        listed = [part.key(rule) for rule in table.rules(chain) if _is_owned(rule, owner)]
        ours = (rule for rule in (*fresh.insert, *fresh.append) if rule.chain == chain and _is_owned(rule, owner))
        if listed != [part.key(rule) for rule in ours]:
            return part.rules[0]
    return None


def _first_extra_shared(before: Table | None, after: Table, parts: Sequence[Rules]) -> Rule | None:
    """A rule for all containers that a plugin has added to a table, and that direct rules wouldn't have written.

    `before` and `after` are listings around the plugin's ADD, and `parts` are the direct rules. None if there is none.
    """
    if not before:
        return None
    wanted = {copy for part in parts for rule in part.rules for copy in after.copies(part, rule)}
    new_lines = set(after.text.split("\n")).difference(before.text.split("\n"))
    for line in sorted(new_lines):
        rule = parse_rule(line)
        if rule and rule not in wanted and _is_shared(rule):
            return rule
    return None


def _first_unconfirmed(tool: Iptables, table: str, parts: Sequence[Rules]) -> Rule | None:
    """A wanted rule that iptables says it lacks, among those that a listing doesn't spell as they were written."""
    respelled = (rule for part in parts if part.identity for rule in part.rules)
    return next((rule for rule in respelled if not tool.has_rule(table, rule)), None)


def _is_owned(rule: Rule, owner: Owner) -> bool:
    """Whether a rule is in one of an owner's chains, leads there, or names its address and no other container."""
    chains = owner.masquerade_chain, owner.dnat_chain
    if rule.chain in chains or rule.target in chains:
        return True
    return not is_marked(rule.comment) and any(rule.value(end).partition("/")[0] in owner.ips for end in ("-s", "-d"))


def _are_all_owned(rules: Iterable[Rule], owners: list[Owner]) -> bool:
    """Whether each of the rules belongs to one of the owners, so that none is shared."""
    return all(any(_is_owned(rule, owner) for owner in owners) for rule in rules)


def _is_shared(rule: Rule) -> bool:
    """Whether a rule is a stock plugin's, and no container's. Other ADDs, and other programs, may be writing too."""
    if not (rule.chain.startswith("CNI-") or rule.target.startswith("CNI-")) or is_marked(rule.comment):
        return False
    is_in_a_containers_chain = not rule.chain.removeprefix("CNI-").removeprefix("DN-").strip("0123456789abcdef")
    names_one_address = any(rule.value(end).endswith(("/32", "/128")) for end in ("-s", "-d"))
    return not is_in_a_containers_chain and not names_one_address
