"""The commands `wrap`, `validate` and `try`: their arguments, their output and their exit statuses."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator

from ...config.services import ANY_PORT
from ...context import Context
from ...findings import ERROR, Report
from ...known.runtimes import LIST_SUFFIX
from ...spec.errors import CniError
from ..conflist.sources import STDIN, load_all, read_source
from ..conflist.wrapping import Wrapped, wrap
from .console import Console, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..conflist.trial import TrialStep


def run_wrap(args: Namespace, context: Context, console: Console) -> int:
    """Print the conflist with cni-order in it, or with --in-place save it. Any advice goes to stderr."""
    if args.allow and not args.host_link:
        raise UsageError("--allow needs --host-link")
    if ANY_PORT in args.allow and set(args.allow) != {ANY_PORT}:
        raise UsageError(f"--allow {ANY_PORT} opens every port, so it can't stand beside another --allow")
    if args.in_place and args.file == STDIN:
        raise UsageError("--in-place needs a file, not standard input")
    try:
        data = read_source(args.file)
        wrapped = wrap(args.file, data, host_link=args.host_link, chained=args.chained, allow=args.allow)
        if args.in_place:
            _save_wrapped(console, args.file, wrapped)
        else:
            _print_wrapped(console, args.file, wrapped)
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    return 0


def _print_wrapped(console: Console, file: str, wrapped: Wrapped) -> None:
    """Print the new text, and the advice for whoever saves it."""
    if wrapped.is_manifest:
        console.yaml_text(wrapped.text)
    else:
        console.json_text(wrapped.text)
    for advice in wrapped.advice:
        console.complain(f"{file}: {advice}")
    if wrapped.is_changed and wrapped.needs_list_suffix:
        advice = f"this is a list: save it under a name that ends in {LIST_SUFFIX}, and remove the old file"
        console.complain(f"{file}: {advice}")


def _save_wrapped(console: Console, file: str, wrapped: Wrapped) -> None:
    """Put the new text in the file's place, and say so. A file that needs no change is left as it is."""
    from ..conflist.rewriting import BARE_SUFFIX, rewrite  # Its tempfile and shutil would slow `validate` down.

    if not wrapped.is_changed:
        console.line(f"{file} has all that already", "ok")
        return
    new_file = os.path.splitext(file)[0] + LIST_SUFFIX if wrapped.needs_list_suffix else file
    rewrite(file, wrapped.text, new_file, keep_bare=wrapped.was_bare)
    kept = f"; the original is now {file}{BARE_SUFFIX}" if wrapped.was_bare else ""
    console.line(f"{new_file} is wrapped{kept}", "changed")
    for advice in wrapped.advice:
        console.complain(f"{new_file}: {advice}")


def run_validate(args: Namespace, context: Context, console: Console) -> int:
    """Print every finding for the conflists. Exits 1 if one is an error."""
    from ..conflist.validation import validate  # Loading it would slow `wrap` down.

    report = Report(validate(context, args.files, lambda file: load_all(file, args.name)))
    if args.json:
        console.report(report, as_json=True)
    else:
        _print_one_line_each(console, report)
    return report.status(failing=(ERROR,))


def _print_one_line_each(console: Console, report: Report) -> None:
    """Print each finding with its remedy on the same line, so that grep finds both."""
    for finding in report.findings:
        text = finding.message
        # An unreadable file's remedy is for `doctor`, which came upon the file. Here the operator has named it.
        if finding.remedy and finding.id != "conflist-unreadable":
            text += f"; {finding.remedy}"
        if finding.id == "byte-order-mark":  # How a file was saved doesn't change the report on what it says.
            console.complain(f"{finding.severity}: {text}")
        else:
            console.line(text, finding.severity)


def run_try(args: Namespace, context: Context, console: Console) -> int:
    """Run the conflist in throwaway namespaces and print each step. Exits 1 if one fails, or something is left."""
    from . import trial_output  # It loads pyroute2, which takes longer than all of `wrap` or `validate`.

    steps = []
    for step in _trial_steps(args, context, console):
        steps.append(step)
        if args.verbose and not args.json:
            trial_output.print_step(console, step)
    if args.json:
        console.json(trial_output.as_json(steps))
    elif not args.verbose:
        trial_output.print_briefly(console, steps)
    return 0 if trial_output.has_passed(steps) else 1


def _trial_steps(args: Namespace, context: Context, console: Console) -> Iterator[TrialStep]:
    """Each step of the file's trial as it happens, or else the reasons why it can't be tried."""
    from ...plugin import serve  # As above, only `try` needs these.
    from ..conflist.sandbox import obstacles
    from ..conflist.trial import FAILED, TrialStep, trial

    try:
        conflists = load_all(args.file, args.name)
    except CniError as error:
        yield TrialStep(FAILED, f"{args.file}: {error.msg}", is_refusal=True)
        return
    for conflist in conflists:
        try:
            conflist.problems.check()
        except CniError as error:
            yield TrialStep(FAILED, f"{conflist.file}: {error.msg}", is_refusal=True)
            continue
        reasons = list(obstacles(conflist, context.delegates()))
        for reason in reasons:
            text = f"{conflist.file} can't be tried in throwaway namespaces: {reason}"
            yield TrialStep(FAILED, text, is_refusal=True)
        if reasons:
            continue
        if conflist.definition:
            yield TrialStep("", f"trying {conflist.definition} as {conflist.ifname}")
        yield from trial(context, conflist, args.timeout, serve, console.log, args.workload)
