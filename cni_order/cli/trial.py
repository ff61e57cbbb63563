"""`try`."""

from __future__ import annotations

from argparse import Namespace

from ..conflist.loading import load
from ..conflist.standins import obstacles
from ..conflist.trial import FAILED, LEFT, trial
from ..context import Context
from ..plugin import serve
from ..spec.errors import CniError
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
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
