"""The commands `wrap`, `validate` and `try`: their arguments, their output and their exit statuses."""

from __future__ import annotations

from argparse import Namespace

from ...context import Context
from ...findings import ERROR, Report
from ...spec.errors import CniError
from ..conflist.loading import load, read_file
from ..conflist.wrapping import wrap
from .console import Console


def run_wrap(args: Namespace, context: Context, console: Console) -> int:
    """Print the conflist with cni-order in it, and any advice on stderr."""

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
    """Print every finding for the conflists. Exits 1 if one is an error."""
    from ..conflist.validation import validate  # Loading it would slow `wrap` down.

    report = Report(validate(context, args.files, args.name))
    if args.json:
        console.report(report, as_json=True)
    else:
        _print_one_line_each(console, report)
    return report.status(failing=(ERROR,))


def _print_one_line_each(console: Console, report: Report) -> None:
    """Print each finding with its remedy on the same line, so that grep finds both."""
    for finding in report.findings:
        text = "; ".join(filter(None, (finding.message, finding.remedy)))
        if finding.id == "byte-order-mark":  # How a file was saved doesn't change the report on what it says.
            console.complain(f"{finding.severity}: {text}")
        else:
            console.line(text, finding.severity)


def run_try(args: Namespace, context: Context, console: Console) -> int:
    """Run the conflist in throwaway namespaces and print each step. Exits 1 if one fails, or something is left."""
    # These load pyroute2, which takes longer than all of `wrap` or `validate`.
    from ...plugin import serve
    from ..conflist.sandbox import obstacles
    from ..conflist.trial import FAILED, LEFT, trial

    try:
        conflist = load(args.file, args.name)
        conflist.problems.check()
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    if reasons := list(obstacles(conflist, context.delegates())):
        for obstacle in reasons:
            console.complain(f"{args.file} can't be tried in throwaway namespaces: {obstacle}")
        return 1
    status = 0
    for step in trial(context, conflist, args.timeout, serve, console.log, args.workload):
        console.line(step.text, step.status)
        if step.result:
            console.json(step.result)
        if step.status in (FAILED, LEFT):
            status = 1
    return status
