"""`apply`."""

from __future__ import annotations

from argparse import Namespace

from ..context import Context
from ..findings import ERROR
from ..maintenance.apply import apply
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    report = apply(context, args.file, args.name, dry_run=args.dry_run)
    console.report(report, as_json=args.json)
    return report.status(failing=(ERROR,))
