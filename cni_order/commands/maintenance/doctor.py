"""`doctor`: whether the node is well. A check that can't be made is a finding too, and stops no other."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy

from ...config.chains import Chain
from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Progress, Report
from ...host.installed import absent_daemon
from ...known.runtimes import CONFLIST_FOLDERS, LEASE_FOLDERS, is_podman
from ...objects.owner import lease_folder
from ...records.model import Record
from ...spec.document import Json, get
from ...spec.errors import CniError, Failures
from ...spec.value import replace
from ...teardown.liveness import NetnsSearch
from ..conflist.host_networks import check_host_subnets
from ..conflist.loading import Conflist, files_in, load
from ..conflist.pools import Pool, pools
from ..conflist.validation import validate
from .adoption import Cached
from .cache_damage import check_cache
from .containers import check_delegates, check_live, check_unadopted, check_unfinished
from .installation import check_data_folder, check_iptables, check_plugins, check_python
from .inventory import summaries
from .leaks import leaks
from .services import check_watch

# `validate` only warns of these findings, since it may run on another machine. Here they fail every ADD.
_OF_THIS_HOST = ("master-missing", "plugin-missing", "ipv6-disabled")


class Health:
    """The findings for this node, and the counts behind them. Making one runs every check, and changes nothing."""

    def __init__(self, context: Context, conf_dirs: Sequence[str] | None, progress: Progress) -> None:
        """Run every check, on the conflists in `conf_dirs` or the usual folders. The findings go into `report`."""
        self._context = context
        self._folders = list({os.path.realpath(folder): folder for folder in conf_dirs or CONFLIST_FOLDERS}.values())
        self._progress = progress
        self._records: list[Record] = []
        self._conflists: list[Conflist] = []
        self._adopted: list[str] = []
        self._lease_roots: list[str] = []
        self._plugins: list[str] = []
        self.attachments: list[Json] = []
        self.leaks: Counter[str] = Counter()
        self.pools: list[Pool] = []
        with context.locks.without_writing():
            findings = dict.fromkeys(self._examine())
        self.report = Report(sorted(findings, key=lambda finding: (OK, NOTE, WARNING, ERROR).index(finding.severity)))

    @property
    def in_words(self) -> Report:
        """The report for people: the gravest findings come first, and the plugins that are well share one line.

        If a check couldn't be made, the number of live attachments may be too low, and is left out.
        """
        ranked = sorted(self.report.findings, key=lambda finding: (ERROR, WARNING, NOTE, OK).index(finding.severity))
        if any(finding.id == "check-failed" for finding in ranked):
            ranked = [finding for finding in ranked if finding.id != "attachments"]
        plugins = Finding("plugin", OK, f"plugins: {', '.join(self._plugins)}")
        return Report(dict.fromkeys(plugins if finding.id == plugins.id else finding for finding in ranked))

    @property
    def networks(self) -> set[str]:
        """The names of the networks that have a conflist here or are adopted."""
        return {*(conflist.network for conflist in self._conflists), *self._adopted}

    def _examine(self) -> Iterator[Finding]:
        """Run each check in turn and yield its findings, or an error that says why it couldn't be made."""
        context = self._context
        checks: dict[str, Callable[[], Iterable[Finding]]] = {
            "plugins": lambda: check_plugins(context, self._plugins),
            "installation": check_python,
            "services": lambda: check_watch(context),
            "iptables": lambda: check_iptables(context),
            "data folder": lambda: check_data_folder(context),
            "records": self._read_records,
            "runtime's cache": lambda: check_cache(self._records),
            "conflists": self._read_conflists,
            "attachments": lambda: check_live(context, self._records, self._conflists),
            "unwrapped containers": lambda: check_unadopted(context, self._conflists),
            "delegates": lambda: check_delegates(context, self._records),
            "networks": self._check_networks,
            "leaks": self._count_leaks,
        }
        for done, (topic, check) in enumerate(checks.items()):
            self._progress(done, len(checks), f"checking the {topic}")
            failures = Failures()
            with failures:
                yield from check()
            remedy = "Run doctor as root." if os.geteuid() else "Remove the cause, and run doctor again."
            for error in failures:
                yield Finding("check-failed", ERROR, f"can't check the {topic}: {error.msg}", remedy)

    def _read_conflists(self) -> Iterator[Finding]:
        """Load the conflists for the later checks, and yield what is wrong with them."""
        context = copy(self._context)  # The records show where the runtime keeps its plugins.
        recorded_path = dict.fromkeys(folder for record in self._records for folder in record.cni_path)
        context.path = (*recorded_path, *context.path)
        podman_runs = any(is_podman(record.cni_args) for record in self._records)
        for folder in self._folders:
            yield from _check_conflists(context, folder, podman_runs)
            for file in files_in(folder):
                with suppress(CniError):  # That has just been reported.
                    self._conflists.append(load(file))
        yield from _check_other_data_folders(context, self._conflists)

    def _read_records(self) -> Iterator[Finding]:
        """Load the records and the adopted containers for the later checks, and yield findings for those that aren't
        live.
        """
        entries = list(self._context.store.all())
        search = NetnsSearch(self._context)
        self._adopted = self._context.store.adopted()
        cached = Cached(self._context, self._adopted)
        self._records = [entry for entry in entries if isinstance(entry, Record)] + cached.live
        self._lease_roots = cached.lease_roots
        self.attachments = summaries(entries + cached.live, search)
        yield from cached.unusable
        yield from check_unfinished(self._context, entries, search)

    def _check_networks(self) -> Iterator[Finding]:
        """Work out the pools, and yield findings for full ones, for subnets, dhcp's daemon and log files."""
        configured: list[Chain] = [chain for conflist in self._conflists for chain in conflist.chains]
        named = {chain.network for chain in configured}  # A record may be older than its network's present ranges.
        recorded = [chain for record in self._records for chain in record.chains]
        # A reservation's chain has a range of that address alone.
        unreserved = (chain for record in self._records if not record.reserved for chain in record.chains)
        reserved = _reserved_by_network(self._conflists)
        self.pools = pools([*configured, *(chain for chain in unreserved if chain.network not in named)], reserved)
        yield from _check_full_pools(self.pools)
        yield from _check_subnets_without_conflist(self._context, self._records, self._conflists)
        yield from _check_dhcp([*configured, *recorded])
        configs = [plugin.config for conflist in self._conflists for plugin in conflist.ours]
        configs += [record.config for record in self._records if record.attachment.network not in self.networks]
        yield from _check_log_files(get(config, "logFile") for config in configs)

    def _count_leaks(self) -> Iterator[Finding]:
        """Warn of each network on which dead containers with no record have left rules or leases.

        Their number on each network is kept in `leaks`.
        """
        roots = {os.path.dirname(lease_folder(chain)) for conflist in self._conflists for chain in conflist.chains}
        roots |= set(self._lease_roots)
        leaked = leaks(self._context, [*LEASE_FOLDERS, *sorted(roots - set(LEASE_FOLDERS))])
        self.leaks = Counter(target.attachment.network for target in leaked)
        return _check_leaks(self.leaks)


def _reserved_by_network(conflists: Iterable[Conflist]) -> dict[str, list[str]]:
    """The addresses and MACs that `workloads` reserves, by the network name of the chain that they are for."""
    reserved = {}
    for conflist in conflists:
        for settings in conflist.ours.values():
            if settings.workloads and (chain := settings.workloads.reservations.chain):
                reserved[chain.network] = list(settings.workloads.reservations.paths)
    return reserved


def _check_conflists(context: Context, folder: str, podman_runs: bool) -> Iterator[Finding]:
    """`validate`'s findings for one folder, with its advice made notes, since advice doesn't make a node unwell.

    One folder is one runtime's, so names may repeat in another.
    """
    for finding in validate(context, files_in(folder)):
        if finding.severity == WARNING and finding.id not in _OF_THIS_HOST:
            yield replace(finding, severity=NOTE)
        elif finding.severity != NOTE or (podman_runs and finding.id == "podman-needs-ips"):
            yield finding


def _check_other_data_folders(context: Context, loaded: Iterable[Conflist]) -> Iterator[Finding]:
    """A note for each network whose records are in another data folder than the one being checked."""
    for conflist in loaded:
        for folder in (settings.data_dir for settings in conflist.ours.values()):
            if os.path.realpath(folder) != os.path.realpath(context.store.data_dir):
                message = f"{conflist.network}: its records are in {folder}, so its attachments weren't checked"
                remedy = f"Run doctor, repair and watch with --data-dir {folder} too."
                yield Finding("not-checked", NOTE, message, remedy, conflist.network)


def _check_subnets_without_conflist(
    context: Context, records: Iterable[Record], conflists: Iterable[Conflist]
) -> Iterator[Finding]:
    """A finding for each network whose subnet clashes with the host's, among those known only from their containers."""
    configured = {conflist.network for conflist in conflists}
    for network, record in {record.attachment.network: record for record in records}.items():
        if network not in configured:
            plugins = [delegate for chain in record.chains for delegate in chain.delegates]
            for finding in check_host_subnets(plugins, context.host):
                yield replace(finding, message=f"{network}: {finding.message}", network=network)


def _check_full_pools(pools: Iterable[Pool]) -> Iterator[Finding]:
    """An error for each pool that has no free address."""
    for pool in pools:
        if pool.free:
            continue
        remedy = f"Run cni-order cleanup --network {pool.network} --unrecorded. If all are in use, widen the range."
        message = f"{pool.network}: every address of {pool.name} is leased"
        yield Finding("pool-full", ERROR, message, remedy, pool.network)


def _check_leaks(numbers: Mapping[str, int]) -> Iterator[Finding]:
    """A warning for each network in `numbers`, which counts the dead containers that have left something."""
    for network, number in sorted(numbers.items()):
        message = f"{network or 'unknown network'}: dead containers whose rules or leases remain: {number}"
        remedy = f"Run cni-order cleanup --network {network or 'NAME'} --unrecorded. It spares leases for 10 minutes."
        yield Finding("leaks", WARNING, message, remedy, network)


def _check_dhcp(chains: Sequence[Chain]) -> Iterator[Finding]:
    """An error for each chain that uses dhcp while its daemon isn't running."""
    for chain in chains:
        if absent := absent_daemon([chain]):
            remedy = "Start it (dhcp daemon), and then run cni-order repair and cni-order cleanup."
            yield Finding("dhcp-daemon-down", ERROR, f"{chain.network}: {absent}", remedy, chain.network)


def _check_log_files(paths: Iterable[object]) -> Iterator[Finding]:
    """A warning for each `logFile` that can't be written."""
    for path in sorted({path for path in paths if isinstance(path, str)}):
        if not os.path.isdir(folder := os.path.dirname(path)):
            yield Finding("log-unwritable", WARNING, f"logFile {path}: its folder doesn't exist", f"Make {folder}.")
        elif os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
            yield Finding("log-unwritable", WARNING, f"logFile {path} can't be written", "Choose another file.")
