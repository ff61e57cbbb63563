"""A function for each command that prints what another layer reports. Each imports its own work."""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace

from ..context import Context
from ..findings import ERROR, Report
from ..spec.errors import CniError
from ..spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..maintenance.doctor import Health


def run_wrap(args: Namespace, context: Context, console: Console) -> int:
    from ..conflist.loading import read_file
    from ..conflist.wrapping import wrap

    try:
        wrapped = wrap(args.file, read_file(args.file), host_link=args.host_link, chained=args.chained)
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    console.json_text(wrapped.text)
    for advice in wrapped.advice:
        console.complain(f"{args.file}: {advice}")
    return 0


def run_validate(args: Namespace, context: Context, console: Console) -> int:
    from ..conflist.validation import validate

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


def run_try(args: Namespace, context: Context, console: Console) -> int:
    from ..conflist.loading import load
    from ..conflist.trial import FAILED, LEFT, obstacles, trial
    from ..plugin import serve

    try:
        conflist = load(args.file, args.name)
        conflist.problems.check()
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    if found := list(obstacles(conflist, context.delegates())):
        for obstacle in found:
            console.complain(f"{args.file} can't be tried in throwaway namespaces: {obstacle}")
        return 1
    status = 0
    for step in trial(context, conflist, args.timeout, serve, console.log):
        console.line(step.text, step.status)
        if step.result:
            console.json(step.result)
        status |= step.status in (FAILED, LEFT)
    return status


def run_repair(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.repair import repair

    report = repair(context, dry_run=args.dry_run or args.check, progress=console.progress)
    if not args.json and (refusal := next((one for one in report.findings if one.id == "data-folder-exposed"), None)):
        console.complain(f"{refusal.message}. {refusal.remedy}")
        return 1
    console.report(report, as_json=args.json)
    if not (args.json or report.changed or report.status()):
        console.line("nothing to restore", "ok")
    return report.status(check=args.check)


def run_apply(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.apply import apply

    report = apply(context, args.file, args.name, dry_run=args.dry_run)
    console.report(report, as_json=args.json)
    return report.status(failing=(ERROR,))


def run_watch(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.watch import stop, watch

    for network in args.unrecorded:
        if not is_name(network):
            raise UsageError(f"--unrecorded: {network} {NAME_RULE}")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    for report in watch(context, args.interval, args.unrecorded):
        console.report(report, as_json=False)
        sys.stdout.flush()
    return 0


def run_doctor(args: Namespace, context: Context, console: Console) -> int:
    report = _examined(args, context, console).report
    console.report(report, as_json=args.json)
    return report.status()


def _examined(args: Namespace, context: Context, console: Console) -> Health:
    from ..maintenance.doctor import Health

    for folder in args.conf_dir or ():
        if not os.path.isdir(folder):
            raise UsageError(f"--conf-dir: {folder} is not a folder")
    return Health(context, args.conf_dir, console.progress)


def run_metrics(args: Namespace, context: Context, console: Console) -> int:
    """Findings don't fail it: they are what it reports."""
    from ..maintenance.metrics import exposition

    for line in exposition(_examined(args, context, console)).splitlines():
        console.line(line)
    return 0
