"""The commands that check and mend a node: their arguments, their output and their exit statuses.

Each imports its own work, since `doctor`'s pyroute2 alone takes a sixth of a second to load.
"""

from __future__ import annotations

import os
import signal
import stat
import sys
from argparse import Namespace
from functools import partial

from ...context import Context
from ...findings import ERROR, WARNING, Report, count
from ...spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError
from .reports import print_report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..maintenance.doctor import Health
    from ..maintenance.metrics_file import MetricsFile


def run_repair(args: Namespace, context: Context, console: Console) -> int:
    """Restore what live containers have lost, and print what was done and what couldn't be."""
    from ..maintenance.repair import repair

    report = repair(context, dry_run=args.dry_run or args.check, progress=console.progress)
    refusal = next((finding for finding in report.findings if finding.id == "data-folder-exposed"), None)
    if refusal and not args.json:
        console.complain(f"{refusal.message}. {refusal.remedy}")
        return 1
    print_report(report, context, console, as_json=args.json)
    if not (args.json or report.changed or report.status()):
        console.line("nothing to restore", "ok")
    return report.status(check=args.check)


def run_apply(args: Namespace, context: Context, console: Console) -> int:
    """Give a network's live host links the settings in its conflist, and print what changed."""
    from ..maintenance.apply import apply

    report = apply(context, args.file, args.name, args.namespace, dry_run=args.dry_run or args.check)
    print_report(report, context, console, as_json=args.json)
    return report.status(check=args.check, failing=(ERROR,))


def run_watch(args: Namespace, context: Context, console: Console) -> int:
    """Repair and clean up until a signal comes, printing each change and each new trouble."""
    from ..maintenance.watch import stop, watch

    for network in args.unrecorded:
        if not is_name(network):
            raise UsageError(f"--unrecorded: {network} {NAME_RULE}")
    metrics = None if args.metrics is None else _metrics_file(args, context)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, partial(stop, context))
    for report in watch(context, args.interval, args.unrecorded, metrics):
        print_report(report, context, console, as_json=False)
        sys.stdout.flush()
    return 0


def _metrics_file(args: Namespace, context: Context) -> MetricsFile:
    """The file that `watch --metrics` keeps. Raises UsageError if that would replace a folder, a device or the like.

    A folder that is missing is no reason to refuse: the node would go without repairs.
    """
    from ..maintenance.metrics_file import MetricsFile

    path = os.path.abspath(args.metrics)
    if args.metrics.endswith("/") or (os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode)):
        raise UsageError(f"--metrics: {path} is not a regular file; name one, such as cni-order.prom")
    return MetricsFile(context, path, args.conf_dir, args.interval)


def run_doctor(args: Namespace, context: Context, console: Console) -> int:
    """Check the node and print the findings. Exits 1 if one is a warning or an error."""
    health = _examine_node(args, context, console)
    if not args.json:
        console.line(_verdict(health.in_words))
    print_report(health.report if args.json else health.in_words, context, console, as_json=args.json)
    return health.report.status()


def _verdict(report: Report) -> str:
    """The sentence with which `doctor` begins: that the node is well, or how many errors and warnings it has.

    A check that couldn't be made is no fault of the node, so it is told apart.
    """
    severities = [finding.severity for finding in report.findings if finding.id != "check-failed"]
    is_complete = len(severities) == len(report.findings)
    troubles = [count(severities.count(severity), severity) for severity in (ERROR, WARNING) if severity in severities]
    if not troubles:
        return "This node is well." if is_complete else "This node could not be checked in full."
    return f"This node has {' and '.join(troubles)}{'' if is_complete else ', and could not be checked in full'}."


def _examine_node(args: Namespace, context: Context, console: Console) -> Health:
    """Run all of `doctor`'s checks."""
    from ..maintenance.doctor import Health

    return Health(context, args.conf_dir, console.progress)


def run_metrics(args: Namespace, context: Context, console: Console) -> int:
    """Print the node's health for Prometheus. Findings don't fail it, since they are what it reports."""
    from ..maintenance.metrics import metrics_text

    for line in metrics_text(_examine_node(args, context, console)).splitlines():
        console.line(line)
    return 0
