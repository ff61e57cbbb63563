"""`wrap`."""

from __future__ import annotations

from argparse import Namespace

from ..conflist.loading import read_file
from ..conflist.wrapping import wrap
from ..context import Context
from ..spec.errors import CniError
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    try:
        wrapped = wrap(args.file, read_file(args.file), host_link=args.host_link, chained=args.chained)
    except CniError as error:
        console.complain(f"{args.file}: {error.msg}")
        return 1
    console.json_text(wrapped.text)
    for advice in wrapped.advice:
        console.complain(f"{args.file}: {advice}")
    return 0
