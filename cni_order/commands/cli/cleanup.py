"""The command `cleanup`: its arguments, its output and its exit status."""

from __future__ import annotations

import codecs
import os
import sys
from argparse import Namespace

from ...context import Context
from ...findings import ERROR, STEP
from ...known.runtimes import LEASE_FOLDERS
from ...spec.parameters import NAME_RULE, is_name
from ..maintenance.cleanup import Options, cleanup
from ..maintenance.inventory import WorkloadNames
from .console import Console, UsageError
from .naming import with_short_ids
from .reports import print_report

_MAX_ID_LIST_BYTES = 16 * 1024 * 1024


def run_cleanup(args: Namespace, context: Context, console: Console) -> int:
    """Remove what dead containers have left, and print what was removed."""

    options = _read_options(args)
    report = cleanup(context, options, console.progress)
    status = report.status(check=args.check, failing=(ERROR,))
    if report.refusal and not args.json:
        message = WorkloadNames(context.store, report.former_args).in_text(report.refusal.message)
        console.complain(f"{with_short_ids(message)}; {report.refusal.remedy}")
        return 1
    if not (args.json or args.verbose):
        report.changed = [(verb, what) for verb, what in report.changed if verb != STEP]
    print_report(report, context, console, as_json=args.json)
    if not args.json:
        removed = "to remove" if options.dry_run else "removed"
        console.line(f"{report.removed} {removed}, {report.failed} failed, {report.live} live")
    return status


def _read_options(args: Namespace) -> Options:
    """The arguments of `cleanup` as its options. Raises UsageError for flags that don't go together."""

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
    """host-local's `dataDir`, from a --lease-dir that names either that or the network's own folder in it."""
    given = os.path.abspath(folder)
    for root in (given, os.path.dirname(given)):
        network_folder = os.path.join(root, network)
        if os.path.isdir(network_folder) and given in (root, network_folder):
            return root
    raise UsageError(f"--lease-dir: {folder} has no folder for the network {network}")


def read_ids(path: str) -> list[str]:
    """The container IDs in the file of --valid, or on stdin if the path is `-`."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_MAX_ID_LIST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--valid: {path}: {error.strerror}") from None
    return parse_ids(data, "stdin" if path == "-" else path)


def parse_ids(data: bytes, source: str) -> list[str]:
    """The container IDs in a file's content, one a line, skipping blanks and comments. Raises UsageError for any other
    line.

    The content may be UTF-8, or UTF-16 with a byte order mark. `source` names it in the messages.
    """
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
