"""`repair`: put back what live attachments have lost."""

from __future__ import annotations

from argparse import Namespace

from ..context import Context
from ..maintenance.repair import repair
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    report = repair(context, dry_run=args.dry_run or args.check, progress=console.progress)
    if not args.json and (refusal := next((one for one in report.findings if one.id == "data-folder-exposed"), None)):
        console.complain(f"{refusal.message}. {refusal.remedy}")
        return 1
    console.report(report, as_json=args.json)
    if not (args.json or report.changed or report.status()):
        console.line("nothing to restore", "ok")
    return report.status(check=args.check)
