"""Direct rules: deciding which plugins' rules we write ourselves, in a `Transaction`.

Trust is earned. The first ADD for an executable and a config runs the plugin, and compares its rules with those that
their kind wants. The verdict is a file under /run, so a reboot, which may bring another kernel, forgets it.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property

from .. import __version__
from ..config.chains import Chain, Delegate
from ..context import Context
from ..host import installed
from ..host.folders import list_folder, open_file
from ..known import plugins as known
from ..known.runtimes import DEVICE_KEYS
from ..records.model import Record
from ..records.store import RUN_FOLDER, make_run_folder
from ..spec import versions
from ..spec.document import Json, encode, get, parse, without
from ..spec.errors import TRY_AGAIN_LATER, CniError, DirectRulesError, Failures, as_cni_error
from ..spec.parameters import sha512
from ..spec.results import Result, write_result
from ..spec.value import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .transaction import Tables, Transaction

_VERDICTS = f"{RUN_FOLDER}/verdicts"
_DOUBT_LASTS = 600  # Seconds. A firewall reload at the wrong moment can make a good plugin seem to differ.
_MOST_VERDICTS = 1000  # Some runtimes make a config for each container.
_OF_ONE_CALL = ("runtimeConfig", "args", *DEVICE_KEYS)
# A plugin's ADD. It gives the delegate at the version that it accepted, and its result.
Run = Callable[[Delegate], tuple[Delegate, Result]]


class DirectRules:
    """For one ADD. `save` puts its record on the disk, with its addresses claimed, as must be before any rule."""

    def __init__(self, context: Context, record: Record, save: Callable[[], None]) -> None:
        self._context = context
        self._record = record
        self._save = save
        self._waiting: dict[Chain, str] = {}  # Each has one delegate. With it is the path of its verdict.
        context.runner.meanwhile.append(self._prepare)

    def _prepare(self) -> None:
        self._transaction.prepare()

    @cached_property
    def _transaction(self) -> Transaction:
        from .transaction import Transaction  # The plugin that makes the interface needn't wait for it.

        return Transaction(self._context, self._record)

    def add(self, delegate: Delegate, chain: Chain, run: Run) -> tuple[Delegate, Result]:
        """A delegate's ADD, by whichever way is open. If that is the short one, its rules wait for `write`."""
        if any(other.ifname != chain.ifname for other in self._waiting):
            self.write()  # What goes to the top of a chain must stand before what an earlier interface put there.
        program, path = self._context.delegates(self._record).find(delegate.type, delegate.path), ""
        if objection := self._objection(delegate, chain):
            verdict: Json = {"objection": objection}
        elif not (verdict := _recall(path := self._verdict_path(program, delegate, chain))):
            if installed.is_stock_build(program, known.go_package_of(delegate.type)):
                self.write()
                # A plugin that makes the interface has no shared chain, and its IPAM plugin may take any time.
                alone = delegate.has(known.MAKES_INTERFACE)
                with nullcontext() if alone else self._transaction.shared_lock():
                    if not (verdict := _recall(path)):
                        return self._judge(delegate, chain, run, path)
            else:
                _note(path, verdict := {"objection": f"{program} isn't a build of the stock plugin"})
        if verdict["objection"]:
            self.write()
            return run(replace(delegate, reason=verdict["objection"]))
        version, result = verdict["cniVersion"], chain.result
        if delegate.has(known.MAKES_INTERFACE):
            accepted, result = run(replace(delegate, config=without(delegate.config, ["ipMasq"])))
            version = accepted.version
        assert result
        delegate = replace(delegate, version=version, direct=True, reason="the plugin has been seen to write the same")
        self._waiting[replace(chain, delegates=(delegate,), result=result)] = path
        return delegate, result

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
            make_run_folder(_VERDICTS)
        if not os.access(_VERDICTS, os.W_OK):
            return f"{_VERDICTS} can't be written"
        if (backend := get(delegate.config, known.BACKEND_KEYS[delegate.rules])) not in (None, "", "iptables"):
            return f"its back end is {backend}"
        if delegate.has(known.MAKES_INTERFACE):
            return ""
        return self._transaction.kind(delegate).objection(delegate, self._context)

    def _verdict_path(self, program: str, delegate: Delegate, chain: Chain) -> str:
        """It is named after all that the comparison of one ADD says nothing about, were it to change."""
        programs = (program, *map(self._context.runner.which, ("iptables", "ip6tables")))
        before = _result_before(delegate, chain)
        case = [
            [__version__, *map(installed.fingerprint, programs)],
            [without(delegate.config, _OF_ONE_CALL), sorted(get(delegate.config, "runtimeConfig") or ())],
            [delegate.version, delegate.pinned, before and self._transaction.kind(delegate).variant(delegate)],
            before and [sorted(before.fields), [(one.version, one.prefix) for one in chain.addresses]],
        ]
        return f"{_VERDICTS}/{delegate.type}-{sha512(encode(case).decode())[:32]}.json"

    def _judge(self, delegate: Delegate, chain: Chain, run: Run, path: str) -> tuple[Delegate, Result]:
        failures, found, before = Failures(), "", _result_before(delegate, chain)
        listed: Tables = {}
        with failures:
            listed = self._transaction.listed(replace(chain, delegates=(delegate,))) if before else {}
        delegate, result = run(delegate)
        if before and write_result(before) != write_result(result):
            found = "it changes the result"
        with failures:
            done = replace(chain, delegates=(delegate,), result=result)
            found = found or next(self._transaction.differences(done, listed), "")
        objection = f"its rules couldn't be compared with cni-order's: {failures[0].msg}" if failures else found
        _note(path, {"objection": objection, "cniVersion": delegate.version})
        reason = objection or "it is the first ADD with this plugin and config, and its rules matched cni-order's"
        return replace(delegate, reason=reason), result

    def write(self) -> None:
        """Call it before any plugin that may look at the rules, or add to them.

        If it raises DirectRulesError, the next ADD runs the plugins.
        """
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        self._save()
        try:
            self._transaction.write(list(waiting))
        except (CniError, OSError, ValueError) as cause:
            if (error := as_cni_error(cause)).code == TRY_AGAIN_LATER:  # The plugins would only wait as long again.
                raise
            for path in waiting.values():
                _note(path, {"objection": f"cni-order has just failed to write them: {error.msg}"})
            raise DirectRulesError(error.code, error.msg, error.details) from None


def _result_before(delegate: Delegate, chain: Chain) -> Result | None:
    """The one that its rules follow from. Those of a plugin that makes the interface follow from its own."""
    return None if delegate.has(known.MAKES_INTERFACE) else chain.result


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
        if len(list_folder(_VERDICTS)) >= _MOST_VERDICTS:
            _forget_verdicts()
        with open(path, "wb") as file:
            file.write(encode(verdict))


def _forget_verdicts() -> None:
    for name in list_folder(_VERDICTS):
        with suppress(FileNotFoundError):
            os.unlink(f"{_VERDICTS}/{name}")
