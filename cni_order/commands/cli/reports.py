"""Printing a report on this node's containers."""

from __future__ import annotations

from ...context import Context
from ...findings import Report
from ..maintenance.inventory import name_workloads
from .console import Console


def print_report(report: Report, context: Context, console: Console, *, as_json: bool) -> None:
    """Print a report, with each attachment that it mentions preceded by its workload's name."""

    name_workloads(context.store, report)
    console.report(report, as_json=as_json)
