"""`validate`."""

from __future__ import annotations

from argparse import Namespace

from ..conflist.validation import validate
from ..context import Context
from ..findings import ERROR, Report
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    report = Report(validate(context, args.files, args.name))
    if args.json:
        console.report(report, as_json=True)
    for finding in () if args.json else report.findings:
        text = "; ".join(filter(None, (finding.message, finding.remedy)))  # One line each, for grep.
        if finding.id == "byte-order-mark":  # How a file was saved doesn't change the report on what it says.
            console.complain(f"{finding.severity}: {text}")
        else:
            console.line(text, finding.severity)
    return report.status(failing=(ERROR,))
