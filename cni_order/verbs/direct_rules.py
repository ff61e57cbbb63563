"""Direct rules: deciding whether ADD may write a stock plugin's firewall rules itself, instead of running the plugin.

Trust is earned. The first ADD for an executable and a config runs the plugin, and compares its rules with those that
we would write. The verdict is a file under /run, so a reboot, which may bring another kernel, forgets it.

`delegation` asks for the verdict and runs the plugins. `rule_writer` spells, compares and writes the rules.

Under iptables-nft the transaction itself checks that the shared rules stand. Only if it is refused, or the address is
in a forwarding rule already, are the chains listed and what they lack written. As portmap would, ADD then sets
`route_localnet` and forgets the ports' UDP flows.
"""

from __future__ import annotations

import os
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property

from .. import __version__
from ..config.chains import RULES_MATCHED, Chain, Delegate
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
from ..spec.value import replace, value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .rule_writer import RuleWriter, Tables

_VERDICTS = f"{RUN_FOLDER}/verdicts"
_DISTRUST_SECONDS = 600  # It ends, since a firewall reload at the wrong moment can make a good plugin seem to differ.
_MOST_VERDICTS = 1000  # Some runtimes make a config for each container.
_KEYS_OF_ONE_CALL = ("runtimeConfig", "args", *DEVICE_KEYS)


@value
class RulesVerdict:
    """Whether a plugin has to run. If there is no reason why, ADD writes its rules."""

    reason_to_run_plugin: str
    version: str = ""  # The cniVersion that the plugin accepted, if it has been compared.


@value
class Case:
    """One plugin with one config, and what is known about it."""

    verdict: RulesVerdict | None  # None if its rules have yet to be compared with ours.
    path: str = ""  # The verdict's file. There is none if the config or the host rules out a comparison.

    def reread_verdict(self) -> RulesVerdict | None:
        """The verdict that is in the case's file now."""
        return _read_verdict(self.path)


@value
class Baseline:
    """The iptables tables as they were before a plugin ran, or the failures that kept them from being listed."""

    tables: Tables
    failures: Failures


class DirectRules:
    """The verdicts on one ADD's delegates, and the queue of the rules that it is to write for them."""

    def __init__(self, context: Context, record: Record) -> None:
        """Start with no rules queued, and have the code that writes them load while the first delegate runs."""
        self._context = context
        self._record = record
        # Each of these chains has one delegate, and that one's result. With it is the path of its verdict.
        self.queued: dict[Chain, str] = {}
        context.runner.meanwhile.append(self._prepare_writer)

    def _prepare_writer(self) -> None:
        """Load what spells and writes the rules. This is called while the first delegate runs."""
        self._writer.prepare()

    @cached_property
    def _writer(self) -> RuleWriter:
        """What compares and writes this ADD's rules. It is loaded when it is first used."""
        from .rule_writer import RuleWriter  # The plugin that makes the interface needn't wait for it.

        return RuleWriter(self._context, self._record)

    def look_up(self, delegate: Delegate, chain: Chain) -> Case:
        """Find the verdict on a delegate, if there is one. A program that isn't a stock build gets its verdict now."""
        program = self._context.delegates(self._record).find(delegate.type, delegate.path)
        if reason := _reason_in_chain(delegate, chain) or self._reason_on_host(delegate):
            return Case(RulesVerdict(reason))
        path = self._verdict_path(program, delegate, chain)
        verdict = _read_verdict(path)
        if not verdict and not installed.is_stock_build(program, known.go_package_of(delegate.type)):
            verdict = RulesVerdict(f"{program} isn't a build of the stock plugin")
            _save_verdict(path, verdict)
        return Case(verdict, path)

    def _reason_on_host(self, delegate: Delegate) -> str | None:
        """Why the plugin has to run on this host or with its back end, or None.

        To find out whether a verdict could be saved, it tries to make their folder.
        """
        assert delegate.rules
        if not self._context.runner.which("iptables"):
            return "iptables isn't installed"
        with suppress(OSError):
            make_run_folder(_VERDICTS)
        if not os.access(_VERDICTS, os.W_OK):
            return f"{_VERDICTS} can't be written"
        backend = get(delegate.config, known.BACKEND_KEYS[delegate.rules])
        if backend not in (None, "", "iptables"):
            return f"its back end is {backend}"
        if delegate.has(known.MAKES_INTERFACE):
            return None
        may_have_firewalld = self._context.firewalls.may_have_firewalld
        kind = self._writer.kind_of(delegate)
        return kind.reason_to_run_plugin(delegate, may_have_firewalld=may_have_firewalld) or None

    def _verdict_path(self, program: str, delegate: Delegate, chain: Chain) -> str:
        """The path of a delegate's verdict. Its name is a hash of all whose change calls for a new comparison."""
        programs = (program, self._context.runner.which("iptables"), self._context.runner.which("ip6tables"))
        variant, result_shape = None, None
        if previous := _input_result(delegate, chain):
            variant = self._writer.kind_of(delegate).variant(delegate)
            result_shape = [sorted(previous.fields), [(cidr.version, cidr.prefix) for cidr in chain.addresses]]
        facts = [
            [__version__, *map(installed.fingerprint, programs)],
            [without(delegate.config, _KEYS_OF_ONE_CALL), sorted(get(delegate.config, "runtimeConfig") or ())],
            [delegate.version, delegate.pinned, variant],
            result_shape,
        ]
        return f"{_VERDICTS}/{delegate.type}-{sha512(encode(facts).decode())[:32]}.json"

    def comparison_lock(self, delegate: Delegate) -> AbstractContextManager[None]:
        """The lock that keeps other ADDs from the shared firewall chains while a plugin is run and compared.

        A plugin that makes the interface needs none. It has no shared chain, and its IPAM plugin may take any time.
        """
        if delegate.has(known.MAKES_INTERFACE):
            return nullcontext()
        return self._writer.shared_lock()

    def list_baseline(self, delegate: Delegate, chain: Chain) -> Baseline:
        """List the tables that a plugin is about to write to, if the result before it tells which they are."""
        tables: Tables = {}
        failures = Failures()
        with failures:
            if _input_result(delegate, chain):
                tables = self._writer.list_tables(replace(chain, delegates=(delegate,)))
        return Baseline(tables, failures)

    def compare(self, case: Case, delegate: Delegate, chain: Chain, result: Result, baseline: Baseline) -> str:
        """Compare the rules that a plugin has just written with ours, and save the verdict.

        Returns the reason that the record gives for having run the plugin.
        """
        previous = _input_result(delegate, chain)
        failures = Failures(baseline.failures)
        reason = ""
        if previous and write_result(previous) != write_result(result):
            reason = "it changes the result"
        else:
            with failures:
                added = replace(chain, delegates=(delegate,), result=result)
                reason = self._writer.first_difference(added, baseline.tables) or ""
        if failures:
            reason = f"its rules couldn't be compared with cni-order's: {failures[0].msg}"
        _save_verdict(case.path, RulesVerdict(reason, delegate.version))
        return reason or RULES_MATCHED

    def queue(self, case: Case, delegate: Delegate, chain: Chain, result: Result) -> None:
        """Note that `write_queued` is to write this delegate's rules, for the addresses in `result`."""
        self.queued[replace(chain, delegates=(delegate,), result=result)] = case.path

    def write_queued(self) -> None:
        """Write the queued rules, and empty the queue. The record must be on the disk, with its addresses claimed.

        If that fails with DirectRulesError, their verdicts have been changed, so that the next ADD runs the plugins.
        """
        queued = self.queued
        self.queued = {}
        try:
            self._writer.write(list(queued))
        except (CniError, OSError, ValueError) as cause:
            error = as_cni_error(cause)
            if error.code == TRY_AGAIN_LATER:  # The plugins would only wait as long again.
                raise
            for path in queued.values():
                _save_verdict(path, RulesVerdict(f"cni-order has just failed to write them: {error.msg}"))
            raise DirectRulesError(error.code, error.msg, error.details) from None


def _reason_in_chain(delegate: Delegate, chain: Chain) -> str | None:
    """Why the plugin has to run, given its config, its chain and the result before it, or None."""
    assert delegate.rules
    if unknown := without(delegate.config, (*known.COMMON_KEYS, *DEVICE_KEYS, *known.KEYS[delegate.rules])):
        return f'cni-order doesn\'t know its key "{min(unknown)}"'
    if not all(versions.at_least(member.version, "0.3.0") for member in chain.delegates):
        return "a result before version 0.3.0 can't list every address"
    if sum(member.rules is delegate.rules for member in chain.delegates) > 1:
        return f"{chain.ifname} has two such plugins"
    if delegate.has(known.MAKES_INTERFACE):
        return None
    if not chain.result or not chain.addresses or len(chain.addresses) != len(chain.result.addresses):
        return f"the result before it doesn't have addresses on {chain.ifname} alone"
    return None


def _input_result(delegate: Delegate, chain: Chain) -> Result | None:
    """The prevResult that a delegate's rules follow from. None if it makes the interface: then they follow its own."""
    return None if delegate.has(known.MAKES_INTERFACE) else chain.result


def _read_verdict(path: str) -> RulesVerdict | None:
    """The verdict in a file. None if it is missing or unusable, or is against the plugin and has expired."""
    with suppress(OSError, ValueError), open_file(path) as file:
        match parse(file.readall()):
            case {"objection": "", "cniVersion": version} if version in versions.SUPPORTED:
                return RulesVerdict("", version)
            case {"objection": str(reason)} if reason:
                age = abs(time.time() - os.fstat(file.fileno()).st_mtime)
                if age < _DISTRUST_SECONDS:
                    return RulesVerdict(reason)
    return None


def _save_verdict(path: str, verdict: RulesVerdict) -> None:
    """Write a verdict's file, if possible. One that is lost or half written only has the next ADD compare again."""
    fields: Json = {"objection": verdict.reason_to_run_plugin}
    if verdict.version:
        fields["cniVersion"] = verdict.version
    with suppress(OSError):
        if len(list_folder(_VERDICTS)) >= _MOST_VERDICTS:
            _forget_verdicts()
        with open(path, "wb") as file:
            file.write(encode(fields))


def _forget_verdicts() -> None:
    """Delete the files of all verdicts."""
    for name in list_folder(_VERDICTS):
        with suppress(FileNotFoundError):
            os.unlink(f"{_VERDICTS}/{name}")
