"""Printing a report on this node's containers."""

from __future__ import annotations

from ...context import Context
from ...findings import STEP, Report
from ...spec.value import replace
from ..maintenance.inventory import WorkloadNames
from .console import Console
from .naming import with_short_ids


def print_report(report: Report, context: Context, console: Console, *, as_json: bool) -> None:
    """Print a report, with each attachment that it mentions preceded by its workload's name. Text has short IDs."""
    names = WorkloadNames(context.store, report.former_args)
    named = Report(map(names.in_finding, report.findings))
    if as_json:
        named.changed = report.changed
    else:
        named.findings = [replace(finding, message=with_short_ids(finding.message)) for finding in named.findings]
        for verb, what in report.changed:
            named.changed.append((verb, what if verb == STEP else with_short_ids(names.in_text(what))))
    console.report(named, as_json=as_json)
