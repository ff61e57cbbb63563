"""`validate`: every problem of some conflists at once: each alone, on this host, and against the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from ...context import Context
from ...delegates import Delegates
from ...findings import ERROR, NOTE, OK, WARNING, Finding
from ...spec.errors import CniError
from ...spec.value import replace
from . import lint
from .forecast import forecast
from .host_networks import check_host_subnets
from .links import link_findings
from .loading import Conflist, load
from .onhost import check_gateways, check_installed_plugins, check_masters
from .overlaps import overlaps
from .placement import placement
from .stock import pitfalls, refusals


def _load_as_a_runtime(file: str) -> list[Conflist]:
    """The one conflist in a file, as a runtime would find it in its folder."""
    return [load(file)]


def validate(
    context: Context, files: Iterable[str], load_file: Callable[[str], list[Conflist]] = _load_as_a_runtime
) -> list[Finding]:
    """Every finding for these conflist files, file by file and the gravest first. Each message starts with its file.

    `load_file` gives the conflists in one file.
    """
    by_file: dict[str, list[Finding]] = {}
    conflists = []
    delegates = context.delegates()
    for file in {os.path.realpath(file): file for file in files}.values():
        try:
            in_file = load_file(file)
        except CniError as error:
            by_file[file] = [Finding("conflist-unreadable", ERROR, error.msg, "correct the file, or move it away")]
            continue
        conflists += in_file
        for conflist in in_file:
            by_file.setdefault(conflist.file, []).extend(_check_with_drop_ins(conflist, delegates, context))
    for conflist, finding in overlaps(conflists):
        by_file[conflist.file].append(finding)
    networks = {conflist.file: conflist.network for conflist in conflists if conflist.has_name}
    return [
        replace(finding, network=networks.get(file, ""))
        for file, findings in by_file.items()
        for finding in _ranked_for_file(file, findings)
    ]


def _check_with_drop_ins(conflist: Conflist, delegates: Delegates, context: Context) -> list[Finding]:
    """Every finding for one conflist, with those that only its drop-ins cause made milder."""
    findings = _check_conflist(conflist, delegates, context)
    if not (conflist.drop_ins and (inline := conflist.without_drop_ins).plugins):
        return findings
    anywhere = _check_conflist(inline, delegates, context)
    return [finding if finding in anywhere else _downgraded_for_drop_in(finding) for finding in findings]


def _check_conflist(conflist: Conflist, delegates: Delegates, context: Context) -> list[Finding]:
    """Every finding for one conflist: as it is written, and against this host."""
    findings = [*lint.form(conflist), *lint.our_entry(conflist)]
    findings += link_findings(conflist, has_nft=bool(context.runner.which("nft")))
    if conflist.is_whole:  # With an entry unusable, what is left would be judged in the wrong places.
        findings += placement(conflist)
        findings += refusals(conflist)
        findings += forecast(conflist)
    findings += check_installed_plugins(conflist, delegates)
    findings += pitfalls(conflist)
    findings += check_masters(conflist, context.host)
    findings += check_gateways(conflist, context.host)
    findings += check_host_subnets(conflist.members, context.host)
    return findings


def _downgraded_for_drop_in(finding: Finding) -> Finding:
    """A finding that only a drop-in causes, with an error made a warning, since not all runtimes run drop-ins.

    A drop-in that can't do its job after cni-order does it under no runtime, so that stays an error.
    """
    harmless = finding.severity == ERROR and finding.id != "outside-wrapper"
    return replace(finding, severity=WARNING) if harmless else finding


def _ranked_for_file(file: str, findings: list[Finding]) -> list[Finding]:
    """One file's findings, the gravest first and with its name in front, and a last OK if none is an error."""
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: (ERROR, WARNING, NOTE).index(finding.severity))
    named = [replace(finding, message=f"{file}: {finding.message}") for finding in ranked]
    if ranked and ranked[0].severity == ERROR:
        return named
    return [*named, Finding("conflist-valid", OK, file)]
