"""`metrics`: what `doctor` finds, for Prometheus. Findings don't fail it: they are what it reports."""

from __future__ import annotations

from argparse import Namespace

from ..context import Context
from ..maintenance.metrics import exposition
from .console import Console
from .doctor import examined


def run(args: Namespace, context: Context, console: Console) -> int:
    for line in exposition(examined(args, context, console)).splitlines():
        console.line(line)
    return 0
