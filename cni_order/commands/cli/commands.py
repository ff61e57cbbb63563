"""A function for each command: its arguments and its output. Each imports its own work."""

from __future__ import annotations

import codecs
import os
import signal
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from ...config.chains import who_wrote_rules
from ...context import Context
from ...findings import ERROR, Report, count
from ...known.runtimes import LEASE_FOLDERS
from ...records.model import Record
from ...spec.document import Json
from ...spec.errors import CniError, Failures
from ...spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..maintenance.cleanup import Options
    from ..maintenance.doctor import Health

_LONGEST_CACHED_NAME = 251  # A file's name has 255 bytes, and an entry's also has an ID and an ifname.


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
    from ...plugin import serve
    from ..conflist.loading import load
    from ..conflist.trial import FAILED, LEFT, obstacles, trial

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
    for step in trial(context, conflist, args.timeout, serve, console.log, args.workload):
        console.line(step.text, step.status)
        if step.result:
            console.json(step.result)
        status |= step.status in (FAILED, LEFT)
    return status


def run_adopt(args: Namespace, context: Context, console: Console) -> int:
    from ...repair import loopback
    from ...repair.adoption import Cached

    if args.forget and not args.networks:
        raise UsageError("--forget needs the networks' names")
    if too_long := next((one for one in args.networks if len(one) > _LONGEST_CACHED_NAME), None):
        raise UsageError(f"{too_long[:40]}... is too long a name for a runtime to cache")
    if args.networks and os.geteuid() != 0:
        console.complain("adopt needs root; run it with sudo")
        return 1
    before = context.store.adopted()
    for network in args.networks:
        (context.store.forget_adopted if args.forget else context.store.adopt)(network)
    unwrapped, adopted = Cached(context, None).live, context.store.adopted()
    live = Counter(record.attachment.network for record in unwrapped)
    if args.networks and not args.forget:
        covered = [record for record in unwrapped if record.attachment.network in adopted]
        loopback.mend(context, covered, Report(), dry_run=False)
    if args.json:
        console.json([{"network": network, "live": live[network]} for network in adopted])
    elif not args.networks:
        console.table([("NETWORK", "LIVE"), *((network, str(live[network])) for network in adopted)])
    for network in () if args.json else dict.fromkeys(args.networks):
        if args.forget:
            console.line(f"{network} {'is no longer' if network in before else 'was not'} adopted", "ok")
        else:
            console.line(f"{network} is adopted, with {count(live[network], 'live attachment')}", "ok")
    if not args.forget and not any(map(live.get, args.networks)) and (others := sorted(live.keys() - set(adopted))):
        console.complain(f"there are unwrapped containers on {', '.join(others)}")
    return 0


def run_repair(args: Namespace, context: Context, console: Console) -> int:
    from ...repair.loop import repair

    report = repair(context, dry_run=args.dry_run or args.check, progress=console.progress)
    if not args.json and (refusal := next((one for one in report.findings if one.id == "data-folder-exposed"), None)):
        console.complain(f"{refusal.message}. {refusal.remedy}")
        return 1
    _report(report, context, console, as_json=args.json)
    if not (args.json or report.changed or report.status()):
        console.line("nothing to restore", "ok")
    return report.status(check=args.check)


def run_apply(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.apply import apply

    report = apply(context, args.file, args.name, dry_run=args.dry_run or args.check)
    _report(report, context, console, as_json=args.json)
    return report.status(check=args.check, failing=(ERROR,))


def _report(report: Report, context: Context, console: Console, *, as_json: bool) -> None:
    from ..maintenance.inventory import name_workloads

    name_workloads(context.store, report)
    console.report(report, as_json=as_json)


def run_watch(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.watch import stop, watch

    for network in args.unrecorded:
        if not is_name(network):
            raise UsageError(f"--unrecorded: {network} {NAME_RULE}")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    for report in watch(context, args.interval, args.unrecorded):
        _report(report, context, console, as_json=False)
        sys.stdout.flush()
    return 0


def run_doctor(args: Namespace, context: Context, console: Console) -> int:
    health = _examined(args, context, console)
    _report(health.report if args.json else health.in_words, context, console, as_json=args.json)
    return health.report.status()


def run_why(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.why import why

    if not (record := _the_one(args, context, console)):
        return 1
    report = why(context, record, *args.port)
    _report(report, context, console, as_json=args.json)
    return int(not any(one.id == "path-open" for one in report.findings))


def _examined(args: Namespace, context: Context, console: Console) -> Health:
    from ..maintenance.doctor import Health

    for folder in args.conf_dir or ():
        if not os.path.isdir(folder):
            raise UsageError(f"--conf-dir: {folder} is not a folder")
    return Health(context, args.conf_dir, console.progress)


def run_metrics(args: Namespace, context: Context, console: Console) -> int:
    """Findings don't fail it: they are what it reports."""
    from ..maintenance.doctor import metrics_text

    for line in metrics_text(_examined(args, context, console)).splitlines():
        console.line(line)
    return 0


def run_list(args: Namespace, context: Context, console: Console) -> int:
    from ...teardown.liveness import NetnsSearch
    from ..maintenance.inventory import attachments, summaries

    found = attachments(context) if args.query is None else _matching(args.query, context, console)
    rows = summaries(found, NetnsSearch(context), console.complain)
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


def _matching(query: str, context: Context, console: Console) -> list[Record]:
    from ..maintenance.inventory import attachments, matching

    if not query:
        raise UsageError("the query is empty")
    records = []
    for found in attachments(context):
        if isinstance(found, Record):
            records.append(found)
        elif found.attachment and found.attachment.container_id.startswith(query):
            console.complain(found.msg)
    return matching(records, query)


def _the_one(args: Namespace, context: Context, console: Console) -> Record | None:
    """The attachment that the query names. If there are none or several, it says so."""
    from ...teardown.liveness import NetnsSearch
    from ..maintenance.inventory import summary

    matches, search = _matching(args.query, context, console), NetnsSearch(context)
    if not matches:
        console.complain(f"no attachment matches {args.query}; see cni-order list")
    elif len(matches) > 1:
        console.complain(f"{args.query} matches {len(matches)} attachments; name one, as in {matches[0].attachment}")
        rows = [summary(record, search) for record in matches]
        console.json(rows) if args.json else _print_table(console, rows)
    return matches[0] if len(matches) == 1 else None


def run_show(args: Namespace, context: Context, console: Console) -> int:
    from ...teardown.liveness import NetnsSearch
    from ..maintenance.inventory import details, rules

    if not (record := _the_one(args, context, console)):
        return 1
    shown, failures = details(context, record, NetnsSearch(context)), Failures()
    with failures:
        shown["rules"].extend(rules(context, record))
    console.json(shown) if args.json else _print(console, shown)
    for error in failures:
        console.complain(f"can't list its rules: {error.msg}")
    return 1 if failures else 0


def _print(console: Console, details: Json) -> None:
    console.table(
        [
            ("Attachment", "{network}/{containerID}/{ifname}".format(**details)),
            ("Workload", details["workload"] or "-"),
            *([("Namespace", details["namespace"])] if details["namespace"] else []),
            *([("Reserved", ", ".join(details["reserved"]))] if details["reserved"] else []),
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
        "Host ports": [
            (
                f"{p['hostPort']}/{p['protocol']} at {p['hostIP'] or 'every address'}",
                f"to its port {p['containerPort']}",
            )
            for p in details["ports"]
        ],
        "Delegates": [
            (d["ifname"], d["type"], f"network {d['network']}, spec {d['cniVersion']}") for d in details["delegates"]
        ],
        "Who wrote the rules": [
            (d["ifname"], d["type"], who_wrote_rules(d["direct"], d["reason"]))
            for d in details["delegates"]
            if "reason" in d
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
    allow = "any, as the host's firewall decides" if link["allow"] is None else " ".join(link["allow"]) or "nothing"
    hosts = " ".join(address.partition("/")[0] for address in link["fixed"] + link["host"])
    rows = [("host at", hosts), ("routes", " ".join(link["routes"]) or "-"), ("allow", allow)]
    rows += [("service", f"{offered} to {target}") for offered, target in link.get("services", {}).items()]
    rows += [("from", " ".join(link["from"]))] if link.get("from") else []
    return rows + [(key, link[key]) for key in ("clientAddress", "backend") if key in link]


def run_cleanup(args: Namespace, context: Context, console: Console) -> int:
    from ..maintenance.cleanup import cleanup

    options = _options(args)
    report = cleanup(context, options, console.progress)
    if report.refusal and not args.json:
        console.complain(f"{report.refusal.message}; {report.refusal.remedy}")
        return 1
    _report(report, context, console, as_json=args.json)
    if not args.json:
        removed = "to remove" if options.dry_run else "removed"
        console.line(f"{report.removed} {removed}, {report.failed} failed, {report.live} live")
    return report.status(check=args.check, failing=(ERROR,))


def _options(args: Namespace) -> Options:
    from ..maintenance.cleanup import Options

    if args.network is not None and not is_name(args.network):
        raise UsageError(f"--network: {args.network!r} {NAME_RULE}")
    if args.all and args.network:
        raise UsageError("--all concerns every network; drop --network")
    if args.force and not (args.all or args.unrecorded or args.valid is not None):
        raise UsageError("--force goes with --all, --unrecorded or --valid")
    for flag, given in (
        ("--valid", args.valid is not None),
        ("--unrecorded", args.unrecorded),
        ("--lease-dir", args.lease_dir),
    ):
        if given and not args.network:
            raise UsageError(f"{flag} needs --network, the network that it is for")
    valid = None if args.valid is None else read_ids(args.valid)
    if valid == [] and not args.force:
        raise UsageError(f"--valid: the list is empty; if no container is on {args.network}, add --force")
    roots = (*(_lease_root(folder, args.network) for folder in args.lease_dir or ()), *LEASE_FOLDERS)
    return Options(args.network, valid, args.unrecorded, roots, args.all, args.force, args.dry_run or args.check)


def _lease_root(folder: str, network: str) -> str:
    """Either host-local's `dataDir`, or the network's own folder in it."""
    for root in (os.path.abspath(folder), os.path.dirname(os.path.abspath(folder))):
        own = os.path.join(root, network)
        if os.path.isdir(own) and os.path.abspath(folder) in (root, own):
            return root
    raise UsageError(f"--lease-dir: {folder} has no folder for the network {network}")


_MAX_ID_LIST_BYTES = 16 * 1024 * 1024


def read_ids(path: str) -> list[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_MAX_ID_LIST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--valid: {path}: {error.strerror}") from None
    return parse_ids(data, "stdin" if path == "-" else path)


def parse_ids(data: bytes, source: str) -> list[str]:
    if len(data) > _MAX_ID_LIST_BYTES:
        raise UsageError(f"--valid: {source} is larger than the limit of 16 MiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    ids = []
    for number, raw in enumerate(data.decode(encoding, errors="replace").splitlines(), 1):
        line = raw.replace("\ufeff", "").strip()  # Files that were joined have a BOM in the middle.
        if not line or line.startswith("#"):
            continue
        if not is_name(line):
            raise UsageError(
                f"--valid: {source}, line {number}: {line[:80]!r} is not a container ID; give one bare ID a line"
            )
        ids.append(line)
    return ids
