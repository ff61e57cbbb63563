"""`cleanup`: its arguments, its list of live IDs, and its output."""

from __future__ import annotations

import codecs
import os
import sys
from argparse import Namespace

from ..context import Context
from ..findings import ERROR
from ..known.runtimes import LEASE_FOLDERS
from ..maintenance.cleanup import Options, cleanup
from ..spec.parameters import NAME_RULE, is_name
from .console import Console, UsageError


def run_cleanup(args: Namespace, context: Context, console: Console) -> int:
    options = _options(args)
    report = cleanup(context, options, console.progress)
    if report.refusal and not args.json:
        console.complain(f"{report.refusal.message}; {report.refusal.remedy}")
        return 1
    console.report(report, as_json=args.json)
    if not args.json:
        removed = "to remove" if options.dry_run else "removed"
        console.line(f"{report.removed} {removed}, {report.failed} failed, {report.live} live")
    return report.status(check=args.check, failing=(ERROR,))


def _options(args: Namespace) -> Options:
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


MAX_BYTES = 16 * 1024 * 1024


def read_ids(path: str) -> list[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--valid: {path}: {error.strerror}") from None
    return parse_ids(data, "stdin" if path == "-" else path)


def parse_ids(data: bytes, source: str) -> list[str]:
    if len(data) > MAX_BYTES:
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
