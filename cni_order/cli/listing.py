"""`list`: the attachments, a line each."""

from __future__ import annotations

import time
from argparse import Namespace

from ..context import Context
from ..known.runtimes import workload
from ..records.model import Record
from ..spec.document import Json
from ..spec.parameters import Attachment
from ..teardown.sight import Sight
from .console import Console, count


def run(args: Namespace, context: Context, console: Console) -> int:
    sight, rows = Sight(context.host), []
    for found in context.store.all():
        if isinstance(found, Record):
            rows.append(summary(found, sight))
            continue
        console.complain(found.msg)
        if found.attachment:
            rows.append(
                {**_identity(found.attachment), **dict.fromkeys(("primary", "workload", "created")), "state": "partial"}
            )
    rows.sort(key=lambda row: (row["network"], row["containerID"], row["ifname"]))
    if args.json:
        console.json(rows)
    else:
        print_table(console, rows)
    if hidden := sum(row.get("verified") is False for row in rows):
        console.complain(
            f"can't see the netns of {count(hidden, 'attachment')} from here, so can't tell if they are dead"
        )
    return 0


def _identity(attachment: Attachment) -> Json:
    return {"network": attachment.network, "containerID": attachment.container_id, "ifname": attachment.ifname}


def summary(record: Record, sight: Sight) -> Json:
    return {
        **_identity(record.attachment),
        "primary": record.primary_ip,
        "state": sight.state(record),
        "verified": sight.look(record).visible,
        "workload": workload(record.cni_args),
        "created": int(record.created),
    }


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
