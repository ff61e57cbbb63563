"""The command `adopt`: its arguments, its output and its exit status."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from ...context import Context
from ...findings import Report, count
from ...history.repairs import log_and_count_repairs
from ...known.runtimes import BUILT_IN_BRIDGES, CONFLIST_FOLDERS
from ...records import cache
from ...records.model import Record
from ...repair import loopback
from ...spec.errors import CniError
from ..conflist.loading import files_in, load
from ..maintenance.adoption import Cached
from .console import Console, UsageError

_LONGEST_CACHED_NAME = 251  # A file's name has 255 bytes, and an entry's also has an ID and an ifname.


def run_adopt(args: Namespace, context: Context, console: Console) -> int:
    """Adopt the named networks, or forget them, or with no names list those that are adopted."""
    _check_arguments(args)
    if args.networks and os.geteuid() != 0:
        console.complain("adopt needs root; run it with sudo")
        return 1
    dry_run = args.dry_run or args.check
    named = list(dict.fromkeys(args.networks))
    before = set(context.store.adopted())
    adopted = before.difference(named) if args.forget else before.union(named)
    changed = before ^ adopted
    if not dry_run:
        _save(context, changed, forget=args.forget)

    unwrapped = Cached(context, None).live
    live = Counter(record.attachment.network for record in unwrapped)
    protection = Report()
    if named and not args.forget:
        covered = [record for record in unwrapped if record.attachment.network in adopted]
        loopback.mend(context, covered, protection, dry_run=dry_run)
    if changed:
        protection.changed.clear()  # Shutting the loopback is then part of adopting, and no restoration.
    elif not dry_run:
        log_and_count_repairs(protection, [])

    if args.json:
        touched = named if protection.changed else changed
        console.json([_as_json(network, adopted, touched, live) for network in sorted(adopted | changed)])
        for finding in protection.findings:
            console.complain(finding.message)
    elif named:
        for network in named:
            console.line(*_outcome_in_words(network, adopted, changed, live, dry_run=dry_run))
        console.report(protection, as_json=False)
    else:
        console.table([("NETWORK", "LIVE"), *((network, str(live[network])) for network in sorted(adopted))])

    if not args.forget:
        _warn_of_oversights(console, named, adopted, live, args.conf_dir)
    return 1 if args.check and changed else protection.status(check=args.check)


def _check_arguments(args: Namespace) -> None:
    """Raise UsageError for a flag that needs networks and has none, or for a name that no runtime could cache."""
    for flag, is_given in (("--forget", args.forget), ("--check", args.check), ("--dry-run", args.dry_run)):
        if is_given and not args.networks:
            raise UsageError(f"{flag} needs the networks' names")
    for network in args.networks:
        if len(network) > _LONGEST_CACHED_NAME:
            raise UsageError(f"{network[:40]}... is too long a name for a runtime to cache")


def _save(context: Context, networks: Collection[str], *, forget: bool) -> None:
    """Note on disk that these networks are adopted, or with `forget` that they no longer are."""
    for network in networks:
        if forget:
            context.store.forget_adopted(network)
        else:
            context.store.adopt(network)


def _as_json(network: str, adopted: Collection[str], changed: Collection[str], live: Mapping[str, int]) -> object:
    """The object that `--json` prints for one network."""
    return {"network": network, "live": live[network], "adopted": network in adopted, "changed": network in changed}


def _outcome_in_words(
    network: str, adopted: Collection[str], changed: Collection[str], live: Mapping[str, int], *, dry_run: bool
) -> tuple[str, str]:
    """The text and the status of the line that says what became of one network."""
    attachments = count(live[network], "live attachment")
    if network in changed and dry_run:
        text = f"would be adopted, with {attachments}" if network in adopted else "would no longer be adopted"
        return f"{network} {text}", "would change"
    status = "changed" if network in changed else "ok"
    if network in adopted:
        return f"{network} is adopted, with {attachments}", status
    return f"{network} {'is no longer' if network in changed else 'was not'} adopted", status


def _warn_of_oversights(
    console: Console, named: Sequence[str], adopted: set[str], live: Mapping[str, int], conf_dirs: Sequence[str] | None
) -> None:
    """Warn of each name that may be misspelled, and if none has a container, name the networks that have some."""
    for network in _unknown_networks([network for network in named if not live[network]], conf_dirs):
        console.complain(f"warning: no cache entry or conflist names the network {network}; check its spelling")
    unadopted = sorted(live.keys() - adopted)
    if unadopted and not any(live[network] for network in named):
        console.complain(f"there are unwrapped containers on {', '.join(unadopted)}")


def _unknown_networks(networks: Sequence[str], conf_dirs: Sequence[str] | None) -> list[str]:
    """Those of the networks that neither the runtime's cache nor a conflist in these or the usual folders names.

    A runtime's built-in network has no conflist, and is spelled right all the same.
    """
    networks = [network for network in networks if network not in BUILT_IN_BRIDGES]
    if not networks:
        return []
    known = {entry.attachment.network for entry in cache.entries(networks) if isinstance(entry, Record)}
    for folder in conf_dirs or CONFLIST_FOLDERS:
        for file in files_in(folder):
            with suppress(CniError):  # `doctor` reports a file that can't be read.
                known.add(load(file).network)
    return [network for network in networks if network not in known]
