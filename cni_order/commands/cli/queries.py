"""The commands `list`, `show` and `why`: their arguments, their output and their exit statuses."""

from __future__ import annotations

import time
from argparse import Namespace
from collections.abc import Sequence

from ...config.chains import who_wrote_rules
from ...context import Context
from ...findings import count
from ...known.runtimes import identify
from ...records.model import Record
from ...spec.document import Json
from ...spec.errors import Failures
from ...teardown.liveness import NetnsSearch
from ..maintenance.inventory import attachments, details, matching, names_for_people, rules, summaries
from .console import Console, UsageError
from .naming import with_short_ids
from .reports import print_report


def run_list(args: Namespace, context: Context, console: Console) -> int:
    """Print every attachment, or those that the query matches, one a line."""

    records = attachments(context) if args.query is None else _matching_records(args.query, context, console)
    rows = summaries(records, NetnsSearch(context), console.complain, for_people=not args.json)
    if args.json:
        console.json(rows)
    else:
        _print_attachments(console, rows)
    if hidden := sum(row.get("verified") is False for row in rows):
        console.complain(
            f"can't see the netns of {count(hidden, 'attachment')} from here, so can't tell if they are dead"
        )
    return 0


def _print_attachments(console: Console, rows: list[Json]) -> None:
    """Print attachments' summaries as the table of `list`."""
    cells = [
        (
            row["network"],
            with_short_ids(row["containerID"]),
            row["ifname"],
            row.get("name") or "-",
            row["primary"] or "-",
            row["state"],
            _format_age(row["created"]),
            row.get("group", ""),
        )
        for row in rows
    ]
    group = "GROUP" if any(row.get("group") for row in rows) else ""
    console.table([("NETWORK", "ID", "IFNAME", "WORKLOAD", "PRIMARY", "STATE", "AGE", group), *cells])


def _format_age(created: int | None) -> str:
    """The time since `created`, as `90s`, `5m`, `3h` or `2d`. A dash if it isn't known."""
    if created is None:
        return "-"
    seconds = max(0, int(time.time()) - created)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def _matching_records(query: str, context: Context, console: Console) -> list[Record]:
    """The records that the query matches. Complains of each unusable record whose container ID starts with it."""

    if not query:
        raise UsageError("the query is empty")
    records = []
    for entry in attachments(context):
        if isinstance(entry, Record):
            records.append(entry)
        elif entry.attachment and entry.attachment.container_id.startswith(query):
            console.complain(entry.msg)
    return matching(records, query)


def _single_match(args: Namespace, context: Context, console: Console) -> Record | None:
    """The one record that the query matches. If there are none or several, says so and returns None."""
    matches = _matching_records(args.query, context, console)
    if len(matches) != 1:
        _complain_of_matches(matches, args, context, console)
        return None
    return matches[0]


def _complain_of_matches(matches: Sequence[Record], args: Namespace, context: Context, console: Console) -> None:
    """Say that the query matches nothing, or list the several attachments that it matches."""
    if not matches:
        console.complain(f"no attachment matches {args.query}; see cni-order list")
        return
    example = with_short_ids(str(matches[0].attachment))
    console.complain(f"{args.query} matches {len(matches)} attachments; name one, as in {example}")
    rows = summaries(matches, NetnsSearch(context), for_people=not args.json)
    if args.json:
        console.json(rows)
    else:
        _print_attachments(console, rows)


def run_show(args: Namespace, context: Context, console: Console) -> int:
    """Print one attachment's addresses, ports and delegates, and with --verbose its rules."""

    if not (record := _single_match(args, context, console)):
        return 1
    shown = details(context, record, NetnsSearch(context))
    failures = Failures()
    with failures:
        shown["rules"].extend(rules(context, record))
    if args.json:
        console.json(shown)
    else:
        _print_details(console, shown | names_for_people(record), verbose=args.verbose)
    for error in failures:
        console.complain(f"can't list its rules: {error.msg}")
    return 1 if failures else 0


def _print_details(console: Console, details: Json, *, verbose: bool) -> None:
    """Print one attachment as `show` does: a summary, and then each section that has rows."""
    console.table(_summary_rows(details, verbose=verbose))
    sections = _sections(details)
    if verbose:
        sections |= _rule_sections(details)
    for title, rows in sections.items():
        if rows:
            console.line()
            console.line(title)
            console.table(rows, indent="  ")


def _summary_rows(details: Json, *, verbose: bool) -> list[tuple[str, str]]:
    """The labelled lines at the top of `show`. One that has nothing to say is left out."""
    attachment = "{network}/{containerID}/{ifname}".format(**details)
    rows = [
        ("Workload", details["name"]),
        ("Group", details["group"]),
        ("Attachment", attachment if verbose else with_short_ids(attachment)),
        ("State", details["state"]),
        ("Primary", f"{details['primary']}, because {details['reason']}" if details["primary"] else "-"),
        ("Reserved", ", ".join(details["reserved"])),
        ("Age", _format_age(details["created"])),
        ("Netns", details["netns"] + ("" if details["verified"] else " (can't be seen from here)")),
    ]
    if verbose:
        rows.append(("Record", details["record"]))
    elif details["rules"]:
        rows.append(("Rules", f"{count(len(details['rules']), 'line')}, which --verbose lists"))
    return [(label, text) for label, text in rows if text]


def _sections(details: Json) -> dict[str, Sequence[Sequence[str]]]:
    """The tables below the summary in `show`, by title."""
    return {
        "Addresses": [
            (address["ifname"], address["address"], "reported" if address["reported"] else "omitted")
            for address in details["addresses"]
        ],
        "Host ports": [
            (
                f"{port['hostPort']}/{port['protocol']} at {port['hostIP'] or 'every address'}",
                f"to its port {port['containerPort']}",
            )
            for port in details["ports"]
        ],
        "Delegates": [
            (delegate["ifname"], delegate["type"], f"network {delegate['network']}, spec {delegate['cniVersion']}")
            for delegate in details["delegates"]
        ],
        "Links": [(link["name"], link["side"], link["mac"]) for link in details["links"]],
        "Host link": _host_link_rows(details["hostLink"]) if details["hostLink"] else [],
    }


def _rule_sections(details: Json) -> dict[str, Sequence[Sequence[str]]]:
    """The tables that `show --verbose` adds, by title."""
    return {
        "Who wrote the rules": [
            (delegate["ifname"], delegate["type"], who_wrote_rules(delegate["direct"], delegate["reason"]))
            for delegate in details["delegates"]
            if "reason" in delegate
        ],
        "Rules": [(rule,) for rule in details["rules"]],
    }


def _host_link_rows(link: Json) -> list[tuple[str, str]]:
    """The labelled lines of `show` for a host link, from its JSON."""
    if link["allow"] is None:
        allow = "any, as the host's firewall decides"
    elif link["allow"]:
        allow = " ".join(link["allow"])
    else:
        allow = "nothing"
    hosts = " ".join(address.partition("/")[0] for address in link["fixed"] + link["host"])
    rows = [("host at", hosts), ("routes", " ".join(link["routes"]) or "-"), ("allow", allow)]
    rows += [("service", f"{offered} to {target}") for offered, target in link.get("services", {}).items()]
    if link.get("from"):
        rows.append(("from", " ".join(link["from"])))
    return rows + [(key, link[key]) for key in ("clientAddress", "backend") if key in link]


def run_why(args: Namespace, context: Context, console: Console) -> int:
    """Say whether a container, or each of a workload's, can reach a port of the host. Exits 0 only if all can."""
    from ..maintenance.why import why  # It loads pyroute2, which takes longer than all of `list`.

    matches = _matching_records(args.query, context, console)
    containers = {record.attachment.container_id for record in matches}
    workloads = {str(identify(record.cni_args) or "") for record in matches}
    if len(containers) != 1 and (len(workloads) != 1 or "" in workloads):
        _complain_of_matches(matches, args, context, console)
        return 1
    report = why(context, matches, *args.port)
    print_report(report, context, console, as_json=args.json)
    tried = {finding.container_id for finding in report.findings}
    reaching = {finding.container_id for finding in report.findings if finding.id == "path-open"}
    return 0 if reaching == tried else 1
