"""The rules that ADD writes directly: comparing them with a plugin's, and writing them for each family at once.

This loads while the first delegate runs. Each chain here has one delegate, and that one's result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress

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

_PATIENCE = 5.0  # The longest wait, in seconds, for another call to make the shared chains.
ByTool = dict[Iptables, dict[str, list[Rules]]]  # And then by table.
Tables = Mapping[tuple[Iptables, str], Table]


class Transaction:
    def __init__(self, context: Context, record: Record) -> None:
        self._context = context
        self._record = record

    def prepare(self) -> None:
        """Do now what `write` would otherwise begin with. It starts no program, as the plugins may yet have to run."""
        for delegate in (one for chain in self._record.chains for one in chain.delegates if one.rules):
            self.kind(delegate)
        self._context.firewalls.prepare()

    @staticmethod
    def kind(delegate: Delegate) -> Kind:
        """The kind of the rules that a delegate writes. Each is imported only here, so that an ADD loads no others."""
        if delegate.rules is known.MASQUERADES:
            from ..objects.masquerade import Masquerade

            return Masquerade()
        if delegate.rules is known.FORWARDS:
            from ..objects.forwarding import Forwarding

            return Forwarding()
        assert delegate.rules is known.MAPS_PORTS
        from ..live import localnet  # noqa: F401  # `write` will need it, and now is the time to load it.
        from ..objects.ports import Ports

        return Ports()

    def shared_lock(self) -> AbstractContextManager[None]:
        return self._context.locks.node_wide(LOCK, _PATIENCE)

    def list_tables(self, chain: Chain) -> Tables:
        """What stands now where its rules would go."""
        state, wanted = self._wanted([chain])
        return {(tool, name): state.firewall.table(tool, name) for tool in wanted for name in wanted[tool]}

    def first_difference(self, chain: Chain, listed: Tables) -> str | None:
        """Between the rules that its delegate has just written, and ours. `listed` is from before."""
        owner = owner_of(self._record.attachment.container_id, chain)
        state, wanted = self._wanted([chain])
        for tool, tables in wanted.items():
            for name, parts in tables.items():
                restore_input([change_adding(Table(name), parts)])  # Some words can't be written there.
                found = _first_departure(state.firewall.table(tool, name), parts, owner)
                if not found and (earlier := listed.get((tool, name))):
                    found = next(filter(_is_shared, _gained(earlier, state.firewall.table(tool, name), parts)), None)
                # A listing doesn't spell these as they were written, so only iptables can compare them.
                loose = (rule for part in parts if part.identity for rule in part.rules)
                if found := found or next((rule for rule in loose if not tool.has_rule(name, rule)), None):
                    return f"its rules differ from cni-order's in {name} {found.chain}"
        return None

    def write(self, chains: Sequence[Chain]) -> None:
        state, wanted = self._wanted(chains)
        owners = [owner_of(self._record.attachment.container_id, chain) for chain in chains]
        for tool, tables in wanted.items():
            self._write(state, tool, tables, owners)
        for chain in chains:
            if chain.delegates[0].rules is known.MAPS_PORTS:
                from ..live.localnet import finish_for_portmap  # Many containers have no host port.

                finish_for_portmap(self._context, self._record, chain)

    def _wanted(self, chains: Sequence[Chain]) -> tuple[HostState, ByTool]:
        """In the order in which the plugins write them."""
        record = replace(self._record, chains=tuple(replace(chain, inherited=False) for chain in chains))
        kinds = {kind.name: kind for kind in (self.kind(chain.delegates[0]) for chain in chains)}
        state = HostState(self._context, whole=False)
        wants = Wants(state, [(record, lambda: None)], kinds.values())
        wanted: ByTool = {}
        for part in sorted(wants.iptables_rules(), key=lambda part: (part.version, part.order)):
            wanted.setdefault(state.default_tool(part.version), {}).setdefault(part.table, []).append(part)
        return state, wanted

    def _write(self, state: HostState, tool: Iptables, tables: dict[str, list[Rules]], owners: list[Owner]) -> None:
        """Only an ADD that lacks a shared rule takes the lock, and looks again under it."""

        def changes(again: bool) -> list[Change]:
            if again:
                state.forget()
            state.list_together(tool, list(tables))
            return [change_adding(state.firewall.table(tool, name), parts) for name, parts in tables.items()]

        if tool.backend == "nft" and _write_unlisted(tool, tables, owners):
            return
        first = changes(False)
        if _are_own((rule for change in first for rule in (*change.insert, *change.append)), owners):
            tool.converge(lambda refused: changes(True) if refused else first)
            return
        with self.shared_lock():
            tool.converge(lambda _: changes(True))


def _first_departure(table: Table, parts: Sequence[Rules], owner: Owner) -> Rule | None:
    """A wanted rule that is missing, or whose chain has the owner's rules in another order or with one too many."""
    if missing := next(filter(table.lacks, parts), None):
        return missing.rules[0]
    part_for = {rule.chain: part for part in parts for rule in part.rules if _is_own(rule, owner)}
    fresh = change_adding(Table(table.name), parts)
    for chain, part in part_for.items():
        listed = [part.key(rule) for rule in table.rules(chain) if _is_own(rule, owner)]
        ours = (rule for rule in (*fresh.insert, *fresh.append) if rule.chain == chain and _is_own(rule, owner))
        if listed != [part.key(rule) for rule in ours]:
            return part.rules[0]
    return None


def _gained(before: Table, after: Table, parts: Sequence[Rules]) -> list[Rule]:
    """The rules that are new in the later of two listings of a table, except those that these parts want."""
    wanted = {copy for part in parts for rule in part.rules for copy in after.copies(part, rule)}
    new_lines = set(after.text.split("\n")).difference(before.text.split("\n"))
    return [rule for rule in map(parse_rule, sorted(new_lines)) if rule and rule not in wanted]


def _write_unlisted(tool: Iptables, tables: dict[str, list[Rules]], owners: list[Owner]) -> bool:
    """Nearly always all the shared rules stand, and none of the owners'. Then one run of iptables is enough.

    Otherwise this returns False, perhaps with the rules of one table written.
    """
    with suppress(RefusedError):
        tool.restore(lambda: restore_input([_unlisted_change(tool, *item, owners) for item in tables.items()]))
        return True
    return False


def _unlisted_change(tool: Iptables, table: str, parts: list[Rules], owners: list[Owner]) -> Change:
    own_chains = {name for owner in owners for name in (owner.masquerade_chain, owner.dnat_chain)}
    shared = [part for part in parts if not _are_own(part.rules, owners)]
    change = change_adding(Table(table), (part for part in parts if part not in shared))
    change.if_standing = list(dict.fromkeys(rule for part in shared for rule in part.rules))
    change.if_readable = [name for name in change.chains if name not in own_chains]  # For CHECK and DEL.
    change.create = [name for name in change.create if name in own_chains]
    # If a chain is new, so are its rules and the jumps to it. The others may be an earlier holder's leak.
    unmarked = (rule for rule in change.append if rule.chain not in own_chains and rule.target not in own_chains)
    for chain, address in {(rule.chain, Cidr.parse(rule.value("-s") or rule.value("-d"))) for rule in unmarked}:
        if tool.may_name(table, chain, address):
            raise RefusedError(IO_FAILURE, f"a rule in {table} {chain} may name {address.ip} already")
    return change


def _is_own(rule: Rule, owner: Owner) -> bool:
    """Whether it is in one of an owner's chains, leads there, or names its address and no other container."""
    chains = owner.masquerade_chain, owner.dnat_chain
    if rule.chain in chains or rule.target in chains:
        return True
    return not is_marked(rule.comment) and any(rule.value(end).partition("/")[0] in owner.ips for end in ("-s", "-d"))


def _are_own(rules: Iterable[Rule], owners: list[Owner]) -> bool:
    return all(any(_is_own(rule, owner) for owner in owners) for rule in rules)


def _is_shared(rule: Rule) -> bool:
    """Whether it is a plugin's, and no container's. Other ADDs, and other programs, may be writing too."""
    if not (rule.chain.startswith("CNI-") or rule.target.startswith("CNI-")) or is_marked(rule.comment):
        return False
    own_chain = not rule.chain.removeprefix("CNI-").removeprefix("DN-").strip("0123456789abcdef")
    return not own_chain and not any(rule.value(end).endswith(("/32", "/128")) for end in ("-s", "-d"))
