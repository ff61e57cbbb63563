"""`watch`: repair and clean up until stopped, printing what was done."""

from __future__ import annotations

import signal
import sys
from argparse import Namespace

from ..context import Context
from ..maintenance.watch import stop, watch
from ..spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError


def run(args: Namespace, context: Context, console: Console) -> int:
    for network in args.unrecorded:
        if not is_name(network):
            raise UsageError(f"--unrecorded: {network} {NAME_RULE}")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    for report in watch(context, args.interval, args.unrecorded):
        console.report(report, as_json=False)
        sys.stdout.flush()
    return 0
