"""`doctor`: check the node, and give each finding its remedy."""

from __future__ import annotations

import os
from argparse import Namespace

from ..context import Context
from ..maintenance.health import Health
from .console import Console, UsageError


def run(args: Namespace, context: Context, console: Console) -> int:
    report = examined(args, context, console).report
    console.report(report, as_json=args.json)
    return report.status()


def examined(args: Namespace, context: Context, console: Console) -> Health:
    for folder in args.conf_dir or ():
        if not os.path.isdir(folder):
            raise UsageError(f"--conf-dir: {folder} is not a folder")
    return Health(context, args.conf_dir, console.progress)
