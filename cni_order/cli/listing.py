"""`list`: the attachments, a line each."""

from __future__ import annotations

import time
from argparse import Namespace

from ..context import Context
from ..findings import count
from ..maintenance.inventory import summaries
from ..spec.document import Json
from ..teardown.sight import Sight
from .console import Console


def run(args: Namespace, context: Context, console: Console) -> int:
    rows = summaries(context.store.all(), Sight(context), console.complain)
    if args.json:
        console.json(rows)
    else:
        print_table(console, rows)
    if hidden := sum(row.get("verified") is False for row in rows):
        console.complain(
            f"can't see the netns of {count(hidden, 'attachment')} from here, so can't tell if they are dead"
        )
    return 0


def print_table(console: Console, rows: list[Json]) -> None:
    cells = [
        (
            r["network"],
            r["containerID"][:12],
            r["ifname"],
            r["workload"] or "-",
            r["primary"] or "-",
            r["state"],
            age(r["created"]),
        )
        for r in rows
    ]
    console.table([("NETWORK", "ID", "IFNAME", "WORKLOAD", "PRIMARY", "STATE", "AGE"), *cells])


def age(created: int | None) -> str:
    if created is None:
        return "-"
    seconds = max(0, int(time.time()) - created)
    size, unit = next((u for u in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= 2 * u[0]), (1, "s"))
    return f"{seconds // size}{unit}"
