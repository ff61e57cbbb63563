"""Checks of what the next ADD needs: conflists, free addresses, dhcp's daemon and the log's folder."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...config.chains import Chain
from ...conflist.loading import Conflist, files_in
from ...conflist.validation import validate
from ...context import Context
from ...findings import ERROR, NOTE, WARNING, Finding
from ...host.dhcp import absent_daemon
from ...spec.value import replace
from .pools import Pool

# `validate` only warns of these, since it may run on another machine. Here they fail every ADD.
_OF_THIS_HOST = ("master-missing", "plugin-missing")


def conflists(context: Context, folder: str) -> Iterator[Finding]:
    """One folder is one runtime's, so names may repeat in another. Advice doesn't make a node unwell."""
    for finding in validate(context, files_in(folder)):
        if finding.severity == WARNING and finding.id not in _OF_THIS_HOST:
            yield replace(finding, severity=NOTE)
        elif finding.severity != NOTE:
            yield finding


def other_data_folders(context: Context, loaded: Iterable[Conflist]) -> Iterator[Finding]:
    for conflist in loaded:
        for folder in (settings.data_dir for settings in conflist.ours.values()):
            if os.path.realpath(folder) != os.path.realpath(context.store.data_dir):
                message = f"{conflist.network}: its records are in {folder}, so its attachments weren't checked"
                yield Finding(
                    "not-checked", NOTE, message, f"Run doctor, repair and watch with --data-dir {folder} too."
                )


def full_pools(pools: Iterable[Pool]) -> Iterator[Finding]:
    for pool in (pool for pool in pools if not pool.free):
        remedy = f"Run cni-order cleanup --network {pool.network} --unrecorded. If all are in use, widen the range."
        yield Finding("pool-full", ERROR, f"{pool.network}: every address of {pool.name} is leased", remedy)


def leaks(numbers: Mapping[str, int]) -> Iterator[Finding]:
    for network, number in sorted(numbers.items()):
        message = f"{network or 'unknown network'}: dead containers whose rules or leases remain: {number}"
        remedy = f"Run cni-order cleanup --network {network or 'NAME'} --unrecorded. It spares leases for 10 minutes."
        yield Finding("leaks", WARNING, message, remedy)


def dhcp(chains: Sequence[Chain]) -> Iterator[Finding]:
    for chain in chains:
        if absent := absent_daemon([chain]):
            remedy = "Start it (dhcp daemon), and then run cni-order cleanup."
            yield Finding("dhcp-daemon-down", ERROR, f"{chain.network}: {absent}", remedy)


def log_files(paths: Iterable[object]) -> Iterator[Finding]:
    for path in sorted({path for path in paths if isinstance(path, str)}):
        if not os.path.isdir(folder := os.path.dirname(path)):
            yield Finding("log-unwritable", WARNING, f"logFile {path}: its folder doesn't exist", f"Make {folder}.")
        elif os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
            yield Finding("log-unwritable", WARNING, f"logFile {path} can't be written", "Choose another file.")
