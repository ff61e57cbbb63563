"""`list`, with a line for each attachment, and `show`, with one in full."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Sequence

from ..context import Context
from ..findings import count
from ..maintenance.inventory import details, matching, rules, summaries, summary
from ..records.model import Record
from ..spec.document import Json
from ..spec.errors import Failures
from ..teardown.liveness import NetnsSearch
from .console import Console, UsageError


def run_list(args: Namespace, context: Context, console: Console) -> int:
    rows = summaries(context.store.all(), NetnsSearch(context), console.complain)
    if args.json:
        console.json(rows)
    else:
        _print_table(console, rows)
    if hidden := sum(row.get("verified") is False for row in rows):
        console.complain(
            f"can't see the netns of {count(hidden, 'attachment')} from here, so can't tell if they are dead"
        )
    return 0


def _print_table(console: Console, rows: list[Json]) -> None:
    cells = [
        (
            r["network"],
            r["containerID"][:12],
            r["ifname"],
            r["workload"] or "-",
            r["primary"] or "-",
            r["state"],
            _age(r["created"]),
        )
        for r in rows
    ]
    console.table([("NETWORK", "ID", "IFNAME", "WORKLOAD", "PRIMARY", "STATE", "AGE"), *cells])


def _age(created: int | None) -> str:
    if created is None:
        return "-"
    seconds = max(0, int(time.time()) - created)
    size, unit = next((u for u in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= 2 * u[0]), (1, "s"))
    return f"{seconds // size}{unit}"


def run_show(args: Namespace, context: Context, console: Console) -> int:
    if not args.query:
        raise UsageError("the query is empty")
    records = []
    for found in context.store.all():
        if isinstance(found, Record):
            records.append(found)
        elif found.attachment and found.attachment.container_id.startswith(args.query):
            console.complain(found.msg)
    matches, search = matching(records, args.query), NetnsSearch(context)
    if not matches:
        console.complain(f"no attachment matches {args.query}; see cni-order list")
        return 1
    if len(matches) > 1:
        console.complain(f"{args.query} matches {len(matches)} attachments; name one, as in {matches[0].attachment}")
        rows = [summary(record, search) for record in matches]
        console.json(rows) if args.json else _print_table(console, rows)
        return 1
    shown, failures = details(context, matches[0], search), Failures()
    with failures:
        shown["rules"].extend(rules(context, matches[0]))
    console.json(shown) if args.json else _print(console, shown)
    for error in failures:
        console.complain(f"can't list its rules: {error.msg}")
    return 1 if failures else 0


def _print(console: Console, details: Json) -> None:
    console.table(
        [
            ("Attachment", "{network}/{containerID}/{ifname}".format(**details)),
            ("Workload", details["workload"] or "-"),
            ("State", details["state"]),
            ("Age", _age(details["created"])),
            ("Netns", details["netns"] + ("" if details["verified"] else " (can't be seen from here)")),
            ("Primary", f"{details['primary']}, because {details['reason']}" if details["primary"] else "-"),
            ("Record", details["record"]),
        ]
    )
    sections: dict[str, Sequence[Sequence[str]]] = {
        "Addresses": [
            (a["ifname"], a["address"], "reported" if a["reported"] else "omitted") for a in details["addresses"]
        ],
        "Delegates": [
            (d["ifname"], d["type"], f"network {d['network']}, spec {d['cniVersion']}") for d in details["delegates"]
        ],
        "Links": [(link["name"], link["side"], link["mac"]) for link in details["links"]],
        "Host link": _host_link_rows(details["hostLink"]) if details["hostLink"] else [],
        "Rules": [(rule,) for rule in details["rules"]],
    }
    for title, rows in sections.items():
        if rows:
            console.line()
            console.line(title)
            console.table(rows, indent="  ")


def _host_link_rows(link: Json) -> list[tuple[str, str]]:
    allow = "as the host's firewall decides" if link["allow"] is None else " ".join(link["allow"]) or "nothing"
    hosts = " ".join(address.partition("/")[0] for address in link["fixed"] + link["host"])
    rows = [("host at", hosts), ("routes", " ".join(link["routes"]) or "-"), ("allow", allow)]
    rows += [("service", f"{offered} to {target}") for offered, target in link.get("services", {}).items()]
    rows += [("from", " ".join(link["from"]))] if link.get("from") else []
    return rows + [(key, link[key]) for key in ("clientAddress", "backend") if key in link]
