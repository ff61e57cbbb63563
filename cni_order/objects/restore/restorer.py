"""Filling gaps: leases first, then what is in the way, one transaction for nftables and for each family's iptables,
and then firewalld.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from ...context import Context
from ...host import conntrack, firewalld
from ...host.iptables import Iptables
from ...records.model import Record
from ...ruleset import Change, Rule
from ...spec.errors import TRY_AGAIN_LATER, Failures
from ...spec.value import replace
from .. import leases, native
from ..localnet import add_portmap
from ..needs import Mapped, NativeRules, Part, PluginRun, Rules, ZoneSource
from ..owner import Lease
from .gaps import FAILED, Gap
from .present import Present

_LOCK = "the stock plugins' shared chains"
_MOST_REFUSALS = 30


def withheld(gaps: Sequence[Gap]) -> list[Gap]:
    """The same gaps, where what grants shares the obstacle of a guard that it depends on."""
    stuck = {(gap.record, gap.need.ip): gap for gap in gaps if gap.need.guards and gap.obstacle}

    def checked(gap: Gap) -> Gap:
        guard = stuck.get((gap.record, gap.need.ip)) or stuck.get((gap.record, ""))
        if not guard or gap.obstacle or gap.need.guards:
            return gap
        detail = f"{guard.need.what} must come first" if guard.obstacle == FAILED else guard.detail
        return replace(gap, obstacle=guard.obstacle, detail=detail)

    return list(map(checked, gaps))


class Restorer:
    """The caller holds the locks of the gaps' containers."""

    def __init__(self, context: Context, present: Present) -> None:
        self._context = context
        self._present = present
        self._failed: dict[Gap, str] = {}
        self._refusals = 0

    def restore(self, gaps: Sequence[Gap]) -> list[Gap]:
        """Returns the gaps again. Those without an obstacle have been filled."""
        steps: list[tuple[Callable[[Part], bool], Callable[[list[Gap]], None]]] = [
            (lambda part: isinstance(part, Lease), self._leases),
            (lambda part: isinstance(part, Mapped), self._stale_mappings),
            (lambda part: isinstance(part, NativeRules), self._native_rules),
            (lambda part: isinstance(part, PluginRun), self._plugin_runs),
            (lambda part: isinstance(part, Rules) and part.version == 4, partial(self._iptables, 4)),
            (lambda part: isinstance(part, Rules) and part.version == 6, partial(self._iptables, 6)),
            (lambda part: isinstance(part, ZoneSource), self._zone_sources),
        ]
        gaps = withheld(gaps)
        with self._context.locks.node_wide(_LOCK):
            for concerns, write in steps:
                by_record: dict[Record, list[Gap]] = {}
                for gap in (gap for gap in gaps if not gap.obstacle and any(map(concerns, gap.parts))):
                    by_record.setdefault(gap.record, []).append(gap)
                self._write(write, list(by_record.values()))
                failed = self._failed
                gaps = withheld([replace(g, obstacle=FAILED, detail=failed[g]) if g in failed else g for g in gaps])
        self._forget_flows([gap for gap in gaps if not gap.obstacle])
        return gaps

    def _write(self, write: Callable[[list[Gap]], None], groups: list[list[Gap]]) -> None:
        """All at once. If that is refused, halve the list, so that one bad rule holds up no other attachment's."""
        failures, gaps = Failures(), [gap for group in groups for gap in group]
        with failures:
            if gaps:
                write(gaps)
        for error in failures:
            self._refusals += 1
            self._present.forget()
            if len(groups) == 1 or error.code == TRY_AGAIN_LATER or self._refusals > _MOST_REFUSALS:
                self._failed |= dict.fromkeys(gaps, error.msg)
            else:
                self._write(write, groups[: len(groups) // 2])
                self._write(write, groups[len(groups) // 2 :])

    def _leases(self, gaps: list[Gap]) -> None:
        for lease in (part for part in _parts(gaps) if isinstance(part, Lease)):
            leases.restore(lease, self._context.timeout)

    def _stale_mappings(self, gaps: list[Gap]) -> None:
        stale = list(dict.fromkeys(part for part in _parts(gaps) if isinstance(part, Mapped)))
        for name in {one.tool for one in stale} - {""}:
            tool = self._context.firewalls.named(name)
            tool.converge(partial(_removal, tool, [rule for one in stale if one.tool == name for rule in one.rules]))
        if commands := native.removal(filter(None, (one.native for one in stale)), ()):
            self._context.nft.apply(commands)
        self._present.forget()
        with suppress(OSError):
            conntrack.forget_mapped_udp(self._context.host, {one.target for one in stale} - {g.need.ip for g in gaps})

    def _native_rules(self, gaps: list[Gap]) -> None:
        tables: dict[tuple[str, str], list[NativeRules]] = {}
        for part in (part for part in _parts(gaps) if isinstance(part, NativeRules)):
            tables.setdefault((part.table["family"], part.table["name"]), []).append(part)
        if commands := [c for parts in tables.values() for c in self._present.native(parts[0].table).commands(parts)]:
            self._context.nft.apply(commands)

    def _plugin_runs(self, gaps: list[Gap]) -> None:
        """Of runs that write the same shared chains, the newest attachment's stands, as it did."""
        runs = {
            (part.table["family"], part.comment, part.ip): (gap.record, part)
            for gap in gaps
            for part in gap.parts
            if isinstance(part, PluginRun)
        }
        for record, run in runs.values():
            add_portmap(self._context, record, run.delegate, run.chain, record.origin.path)

    def _iptables(self, version: int, gaps: list[Gap]) -> None:
        tool = self._present.default_tool(version)
        parts = [part for part in _parts(gaps) if isinstance(part, Rules) and part.version == version]
        tables = {name: [part for part in parts if part.table == name] for name in ("filter", "nat")}

        def difference(refused: bool) -> list[Change]:
            if refused:
                self._present.forget()
            return [self._present.table(tool, name).change(some) for name, some in tables.items() if some]

        tool.converge(difference)

    def _zone_sources(self, gaps: list[Gap]) -> None:
        zones: dict[str, list[str]] = {}
        for part in (part for part in _parts(gaps) if isinstance(part, ZoneSource)):
            zones.setdefault(part.zone, []).append(part.source)
        for zone, sources in zones.items():
            firewalld.add_sources(self._context.runner, zone, dict.fromkeys(sources))

    def _forget_flows(self, gaps: list[Gap]) -> None:
        """A flow that began while the rules were gone would go on untranslated for as long as its client sends."""
        ports = {gap.need.port.number for gap in gaps if gap.need.port}
        if ips := {gap.need.ip for gap in gaps if gap.need.ip and not gap.need.guards}:
            with suppress(OSError):
                conntrack.forget_unanswered(self._context.host, ips, ports)


def _removal(tool: Iptables, rules: list[Rule], _refused: bool) -> list[Change]:
    listed = tool.read("nat", {rule.chain for rule in rules})
    return [Change("nat", delete=[rule for rule in dict.fromkeys(rules) if rule in listed.rules(rule.chain)])]


def _parts(gaps: Iterable[Gap]) -> list[Part]:
    """Those of guards come first, and so stand first where both go to the top of a chain."""
    return [part for gap in sorted(gaps, key=lambda gap: not gap.need.guards) for part in gap.parts]
