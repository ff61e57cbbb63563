"""The commands that check and mend a node: their arguments, their output and their exit statuses.

Each imports its own work, since `doctor`'s pyroute2 alone takes a sixth of a second to load.
"""

from __future__ import annotations

import os
import signal
import sys
from argparse import Namespace
from collections import Counter

from ...context import Context
from ...findings import ERROR, Report, count
from ...spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError
from .reports import print_report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..maintenance.doctor import Health

_LONGEST_CACHED_NAME = 251  # A file's name has 255 bytes, and an entry's also has an ID and an ifname.


def run_adopt(args: Namespace, context: Context, console: Console) -> int:
    """Adopt the named networks, or forget them, or with no names list those that are adopted."""
    from ...repair import loopback
    from ..maintenance.adoption import Cached

    _check_adopt_arguments(args)
    if args.networks and os.geteuid() != 0:
        console.complain("adopt needs root; run it with sudo")
        return 1
    before = context.store.adopted()
    for network in args.networks:
        if args.forget:
            context.store.forget_adopted(network)
        else:
            context.store.adopt(network)
    unwrapped = Cached(context, None).live
    adopted = context.store.adopted()
    live = Counter(record.attachment.network for record in unwrapped)
    if args.networks and not args.forget:
        covered = [record for record in unwrapped if record.attachment.network in adopted]
        loopback.mend(context, covered, Report(), dry_run=False)
    if args.json:
        console.json([{"network": network, "live": live[network]} for network in adopted])
    elif not args.networks:
        console.table([("NETWORK", "LIVE"), *((network, str(live[network])) for network in adopted)])
    elif args.forget:
        for network in dict.fromkeys(args.networks):
            console.line(f"{network} {'is no longer' if network in before else 'was not'} adopted", "ok")
    else:
        for network in dict.fromkeys(args.networks):
            console.line(f"{network} is adopted, with {count(live[network], 'live attachment')}", "ok")
    unadopted = sorted(live.keys() - set(adopted))
    if unadopted and not args.forget and not any(live[network] for network in args.networks):
        console.complain(f"there are unwrapped containers on {', '.join(unadopted)}")
    return 0


def _check_adopt_arguments(args: Namespace) -> None:
    """Raise UsageError for --forget with no network, or for a name that no runtime could cache."""
    if args.forget and not args.networks:
        raise UsageError("--forget needs the networks' names")
    for network in args.networks:
        if len(network) > _LONGEST_CACHED_NAME:
            raise UsageError(f"{network[:40]}... is too long a name for a runtime to cache")


def run_repair(args: Namespace, context: Context, console: Console) -> int:
    """Restore what live containers have lost, and print what was done and what couldn't be."""
    from ..maintenance.repair import repair

    report = repair(context, dry_run=args.dry_run or args.check, progress=console.progress)
    refusal = next((finding for finding in report.findings if finding.id == "data-folder-exposed"), None)
    if refusal and not args.json:
        console.complain(f"{refusal.message}. {refusal.remedy}")
        return 1
    print_report(report, context, console, as_json=args.json)
    if not (args.json or report.changed or report.status()):
        console.line("nothing to restore", "ok")
    return report.status(check=args.check)


def run_apply(args: Namespace, context: Context, console: Console) -> int:
    """Give a network's live host links the settings in its conflist, and print what changed."""
    from ..maintenance.apply import apply

    report = apply(context, args.file, args.name, dry_run=args.dry_run or args.check)
    print_report(report, context, console, as_json=args.json)
    return report.status(check=args.check, failing=(ERROR,))


def run_watch(args: Namespace, context: Context, console: Console) -> int:
    """Repair and clean up until a signal comes, printing each change and each new trouble."""
    from ..maintenance.watch import stop, watch

    for network in args.unrecorded:
        if not is_name(network):
            raise UsageError(f"--unrecorded: {network} {NAME_RULE}")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    for report in watch(context, args.interval, args.unrecorded):
        print_report(report, context, console, as_json=False)
        sys.stdout.flush()
    return 0


def run_doctor(args: Namespace, context: Context, console: Console) -> int:
    """Check the node and print the findings. Exits 1 if one is a warning or an error."""
    health = _examine_node(args, context, console)
    print_report(health.report if args.json else health.in_words, context, console, as_json=args.json)
    return health.report.status()


def _examine_node(args: Namespace, context: Context, console: Console) -> Health:
    """Run all of `doctor`'s checks. Raises UsageError if a --conf-dir isn't a folder."""
    from ..maintenance.doctor import Health

    for folder in args.conf_dir or ():
        if not os.path.isdir(folder):
            raise UsageError(f"--conf-dir: {folder} is not a folder")
    return Health(context, args.conf_dir, console.progress)


def run_metrics(args: Namespace, context: Context, console: Console) -> int:
    """Print the node's health for Prometheus. Findings don't fail it, since they are what it reports."""
    from ..maintenance.metrics import metrics_text

    for line in metrics_text(_examine_node(args, context, console)).splitlines():
        console.line(line)
    return 0
