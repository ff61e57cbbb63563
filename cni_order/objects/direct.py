"""ADD's short way: writing the stock plugins' rules ourselves, in one transaction for each family.

Trust is earned. The first ADD for an executable and a config runs the plugin, and compares its rules with those that
their kind wants. The verdict is a file under /run, so a reboot, which may bring another kernel, forgets it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial

from .. import __version__
from ..config.chains import Chain, Delegate
from ..context import Context
from ..host import installed
from ..host.folders import list_folder, make_private_folder, open_file
from ..known import plugins as known
from ..known.runtimes import DEVICE_KEYS
from ..records.model import Record
from ..records.store import RUN_FOLDER
from ..ruleset import Change, Rule, Table, restore_input
from ..spec import versions
from ..spec.addresses import Cidr
from ..spec.document import Json, encode, get, parse, without
from ..spec.errors import IO_FAILURE, TRY_AGAIN_LATER, CniError, DirectRulesError, Failures, RefusedError, as_cni_error
from ..spec.parameters import sha512
from ..spec.results import Result, write_result
from ..spec.value import replace
from .kind import LOCK, Kind, Rules, kinds_in
from .owner import Owner, is_marked, owner_of

TYPE_CHECKING = False
if TYPE_CHECKING:  # These load while the first delegate runs.
    from ..host.firewalls import Iptables
    from .state import HostState

    ByTool = dict[Iptables, dict[str, list[Rules]]]  # And then by table.

_PATIENCE = 5.0  # The longest wait, in seconds, for another call to make the shared chains.
_DOUBT_LASTS = 600  # Seconds. A firewall reload at the wrong moment can make a good plugin seem to differ.
_MOST_VERDICTS = 1000  # Some runtimes make a config for each container.
_FILES = {known.MASQUERADES: "masquerade", known.FORWARDS: "forwarding", known.MAPS_PORTS: "ports"}  # Of the kinds.
_OF_ONE_CALL = ("runtimeConfig", "args", *DEVICE_KEYS)
# A plugin's ADD. It gives the delegate at the version that it accepted, and its result.
Run = Callable[[Delegate], tuple[Delegate, Result]]


class ShortWay:
    """For one ADD. `save` puts its record on the disk, with its addresses claimed, as must be before any rule."""

    def __init__(self, context: Context, record: Record, save: Callable[[], None]) -> None:
        self._context = context
        self._record = record
        self._save = save
        self._waiting: dict[Chain, str] = {}  # Each has one delegate. With it is the path of its verdict.
        later = [partial(_kind, delegate) for chain in record.chains for delegate in chain.delegates if delegate.rules]
        context.runner.meanwhile += [*later, partial(__import__, "cni_order.objects.state")]

    def add(self, delegate: Delegate, chain: Chain, run: Run) -> tuple[Delegate, Result]:
        """A delegate's ADD, by whichever way is open. If that is the short one, its rules wait for `write`."""
        if any(other.ifname != chain.ifname for other in self._waiting):
            self.write()  # What goes to the top of a chain must stand before what an earlier interface put there.
        program, path = self._context.delegates(self._record).find(delegate.type, delegate.path), ""
        if objection := self._objection(delegate, chain):
            verdict: Json = {"objection": objection}
        elif not (verdict := _recall(path := self._verdict_path(program, delegate, chain))):
            if installed.is_stock_build(program, known.source_of(delegate.type)):
                self.write()
                # A plugin that makes the interface has no shared chain, and its IPAM plugin may take any time.
                alone = delegate.has(known.MAKES_INTERFACE)
                with nullcontext() if alone else self._context.locks.node_wide(LOCK, _PATIENCE):
                    if not (verdict := _recall(path)):
                        return self._judge(delegate, chain, run, path)
            else:
                _note(path, verdict := {"objection": f"{program} isn't a build of the stock plugin"})
        if verdict["objection"]:
            self.write()
            return run(replace(delegate, reason=verdict["objection"]))
        version, result = verdict["cniVersion"], chain.result
        if rest := _kind(delegate).rest(delegate):
            self._context.runner.meanwhile.append(self._find_iptables)
            accepted, result = run(rest)
            version = accepted.version
        assert result
        delegate = replace(delegate, version=version, direct=True, reason="the plugin has been seen to write the same")
        self._waiting[replace(chain, delegates=(delegate,), result=result)] = path
        return delegate, result

    def _find_iptables(self) -> None:
        with suppress(CniError):  # `write` meets it again.
            self._context.firewalls.default(4)

    def _objection(self, delegate: Delegate, chain: Chain) -> str:
        assert delegate.rules
        if unknown := without(delegate.config, (*known.COMMON_KEYS, *DEVICE_KEYS, *known.KEYS[delegate.rules])):
            return f'cni-order doesn\'t know its key "{min(unknown)}"'
        if not all(versions.at_least(one.version, "0.3.0") for one in chain.delegates):
            return "a result before version 0.3.0 can't list every address"
        if sum(one.rules is delegate.rules for one in chain.delegates) > 1:
            return f"{chain.ifname} has two such plugins"
        if not delegate.has(known.MAKES_INTERFACE) and not (
            chain.result and 0 < len(chain.result.addresses) == len(chain.addresses)
        ):
            return f"the result before it doesn't have addresses on {chain.ifname} alone"
        if not self._context.runner.which("iptables"):
            return "iptables isn't installed"
        with suppress(OSError):
            make_private_folder(RUN_FOLDER)
        if not os.access(RUN_FOLDER, os.W_OK):
            return f"{RUN_FOLDER} can't be written"
        return _kind(delegate).objection(delegate, self._context)

    def _verdict_path(self, program: str, delegate: Delegate, chain: Chain) -> str:
        """It is named after all that the comparison of one ADD says nothing about, were it to change."""
        programs = (program, *map(self._context.runner.which, ("iptables", "ip6tables")))
        before = None if delegate.has(known.MAKES_INTERFACE) else chain.result
        case = [
            [__version__, *map(installed.fingerprint, programs)],
            [without(delegate.config, _OF_ONE_CALL), sorted(get(delegate.config, "runtimeConfig") or ())],
            [delegate.version, delegate.pinned, _kind(delegate).variant(delegate)],
            before and [sorted(before.fields), [(one.version, one.prefix) for one in chain.addresses]],
        ]
        return f"{RUN_FOLDER}/{delegate.type}-{sha512(encode(case).decode())[:32]}.json"

    def _judge(self, delegate: Delegate, chain: Chain, run: Run, path: str) -> tuple[Delegate, Result]:
        failures, found, listed = Failures(), "", {}
        with failures:
            if not delegate.has(known.MAKES_INTERFACE):
                state, wanted = self._wanted([replace(chain, delegates=(delegate,))])
                listed = {(tool, name): state.table(tool, name).table for tool in wanted for name in wanted[tool]}
        delegate, result = run(delegate)
        with failures:
            done = replace(chain, delegates=(delegate,), result=result)
            found = next(self._differences(done, chain.result, listed), "")
        objection = f"its rules couldn't be compared with cni-order's: {failures[0].msg}" if failures else found
        _note(path, {"objection": objection, "cniVersion": delegate.version})
        reason = objection or "it is the first ADD with this plugin and config, and its rules matched cni-order's"
        return replace(delegate, reason=reason), result

    def _differences(
        self, chain: Chain, before: Result | None, listed: Mapping[tuple[Iptables, str], Table]
    ) -> Iterator[str]:
        """Between what its one delegate has just done, and what the short way would have. `listed` is from before."""
        from .state import Listed

        (delegate,), owner = chain.delegates, owner_of(self._record.attachment.container_id, chain)
        assert chain.result
        if not _kind(delegate).rest(delegate) and not (before and write_result(before) == write_result(chain.result)):
            yield "it changes the result"
        state, wanted = self._wanted([chain])
        for tool, tables in wanted.items():
            for name, parts in tables.items():
                restore_input([Listed(Table(name)).change(parts)])  # Some words can't be written there.
                found = state.table(tool, name).departure(parts, lambda rule: _is_own(rule, owner))
                if not found and (earlier := listed.get((tool, name))):
                    found = next(filter(_is_shared, state.table(tool, name).gained(earlier, parts)), None)
                # A listing doesn't spell these as they were written, so only iptables can compare them.
                loose = (rule for part in parts if part.identity for rule in part.rules)
                if found := found or next((rule for rule in loose if not tool.has_rule(name, rule)), None):
                    yield f"its rules differ from cni-order's in {name} {found.chain}"

    def _wanted(self, chains: Sequence[Chain]) -> tuple[HostState, ByTool]:
        """In the order in which the plugins write them."""
        from .state import HostState

        record = replace(self._record, chains=tuple(replace(chain, inherited=False) for chain in chains))
        chosen = dict.fromkeys(_kind(chain.delegates[0]) for chain in chains)
        state = HostState(self._context, [(record, lambda: None)], whole=False, only=chosen)
        wanted: ByTool = {}
        for part in sorted(state.rules_wanted(), key=lambda part: (part.version, part.order)):
            wanted.setdefault(state.default_tool(part.version), {}).setdefault(part.table, []).append(part)
        return state, wanted

    def write(self) -> None:
        """Call it before any plugin that may look at the rules, or add to them.

        If it raises DirectRulesError, the next ADD runs the plugins.
        """
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        self._save()
        try:
            state, wanted = self._wanted(list(waiting))
            owners = [owner_of(self._record.attachment.container_id, chain) for chain in waiting]
            for tool, tables in wanted.items():
                self._write(state, tool, tables, owners)
            for chain in waiting:
                _kind(chain.delegates[0]).finish(self._context, self._record, chain)
        except (CniError, OSError, ValueError) as cause:
            if (error := as_cni_error(cause)).code == TRY_AGAIN_LATER:  # The plugins would only wait as long again.
                raise
            for path in waiting.values():
                _note(path, {"objection": f"cni-order has just failed to write them: {error.msg}"})
            raise DirectRulesError(error.code, error.msg, error.details) from None

    def _write(self, state: HostState, tool: Iptables, tables: dict[str, list[Rules]], owners: list[Owner]) -> None:
        """Only an ADD that lacks a shared rule takes the lock, and looks again under it."""

        def changes(again: bool) -> list[Change]:
            if again:
                state.forget()
            state.list_together(tool, list(tables))
            return [state.table(tool, name).change(parts) for name, parts in tables.items()]

        if tool.backend == "nft" and _write_unlisted(tool, tables, owners):
            return
        first = changes(False)
        if _are_own((rule for change in first for rule in (*change.insert, *change.append)), owners):
            tool.converge(lambda refused: changes(True) if refused else first)
            return
        with self._context.locks.node_wide(LOCK, _PATIENCE):
            tool.converge(lambda _: changes(True))


def _write_unlisted(tool: Iptables, tables: dict[str, list[Rules]], owners: list[Owner]) -> bool:
    """Nearly always all the shared rules stand, and none of the owners'. Then one run of iptables is enough.

    Otherwise this returns False, perhaps with the rules of one table written.
    """
    with suppress(RefusedError):
        tool.restore(lambda: restore_input([_unlisted_change(tool, *item, owners) for item in tables.items()]))
        return True
    return False


def _unlisted_change(tool: Iptables, table: str, parts: list[Rules], owners: list[Owner]) -> Change:
    from .state import Listed

    own_chains = {name for owner in owners for name in (owner.masquerade_chain, owner.dnat_chain)}
    shared = [part for part in parts if not _are_own(part.rules, owners)]
    change = Listed(Table(table)).change(part for part in parts if part not in shared)
    change.if_standing = list(dict.fromkeys(rule for part in shared for rule in part.rules))
    change.if_readable = [name for name in change.chains if name not in own_chains]  # For CHECK and DEL.
    change.create = [name for name in change.create if name in own_chains]
    # If a chain is new, so are its rules and the jumps to it. The others may be an earlier holder's leak.
    unmarked = (rule for rule in change.append if rule.chain not in own_chains and rule.target not in own_chains)
    for chain, address in {(rule.chain, Cidr.parse(rule.value("-s") or rule.value("-d"))) for rule in unmarked}:
        if tool.may_name(table, chain, address):
            raise RefusedError(IO_FAILURE, f"a rule in {table} {chain} may name {address.ip} already")
    return change


def _kind(delegate: Delegate) -> Kind:
    assert delegate.rules
    return kinds_in(_FILES[delegate.rules])[0]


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


def _recall(path: str) -> Json:
    """Empty if there is no verdict, or it is time for another."""
    with suppress(OSError, ValueError), open_file(path) as file:
        match verdict := parse(file.readall()):
            case {"objection": "", "cniVersion": version} if version in versions.SUPPORTED:
                return dict(verdict)
            case {"objection": str(why)} if why and abs(time.time() - os.fstat(file.fileno()).st_mtime) < _DOUBT_LASTS:
                return dict(verdict)
    return {}


def _note(path: str, verdict: Json) -> None:
    """One that is lost, or half written, only has the next ADD compare again."""
    with suppress(OSError):
        if len(list_folder(RUN_FOLDER)) >= _MOST_VERDICTS:
            forget_verdicts()
        with open(path, "wb") as file:
            file.write(encode(verdict))


def forget_verdicts() -> None:
    for name in list_folder(RUN_FOLDER):
        with suppress(FileNotFoundError):
            os.unlink(f"{RUN_FOLDER}/{name}")
