"""`doctor`: whether the node is well. A check that can't be made is a finding too, and stops no other."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy

from ...config.chains import Chain
from ...conflist.loading import Conflist, files_in, load
from ...context import Context
from ...findings import ERROR, NOTE, OK, WARNING, Finding, Progress, Report
from ...known.runtimes import CONFLIST_FOLDERS, LEASE_FOLDERS
from ...objects.owner import lease_folder
from ...records.model import Record
from ...spec.document import Json, get
from ...spec.errors import CniError, Failures
from ...teardown.sight import Sight
from .. import cleanup
from ..inventory import summaries
from . import attachments, host, networks
from .pools import Pool, pools


class Health:
    """The findings, and the counts behind them."""

    def __init__(self, context: Context, conf_dirs: Sequence[str] | None, progress: Progress) -> None:
        self._context = context
        self._folders = list({os.path.realpath(folder): folder for folder in conf_dirs or CONFLIST_FOLDERS}.values())
        self._progress = progress
        self._records: list[Record] = []
        self._conflists: list[Conflist] = []
        self.attachments: list[Json] = []
        self.leaks: Counter[str] = Counter()
        self.pools: list[Pool] = []
        with context.locks.without_writing():
            found = dict.fromkeys(self._examine())
        # The gravest come last, where they stay on the screen.
        self.report = Report(sorted(found, key=lambda one: (OK, NOTE, WARNING, ERROR).index(one.severity)))

    @property
    def networks(self) -> set[str]:
        return {one.network for one in self._conflists}

    def _examine(self) -> Iterator[Finding]:
        context = self._context
        checks: dict[str, Callable[[], Iterable[Finding]]] = {
            "plugins": lambda: host.plugins(context),
            "installation": host.python,
            "iptables": lambda: host.iptables(context),
            "loopback": lambda: host.loopback(context),
            "data folder": lambda: host.data_folder(context),
            "records": self._read_records,
            "conflists": self._read_conflists,
            "attachments": lambda: attachments.alive(context, self._records),
            "delegates": lambda: attachments.delegates(context, self._records),
            "networks": self._networks,
            "leaks": self._leaks,
        }
        for done, (topic, check) in enumerate(checks.items()):
            self._progress(done, len(checks), f"checking the {topic}")
            failures = Failures()
            with failures:
                yield from check()
            remedy = "Run doctor as root." if os.geteuid() else "Remove the cause, and run doctor again."
            yield from (Finding("check-failed", ERROR, f"can't check the {topic}: {e.msg}", remedy) for e in failures)

    def _read_conflists(self) -> Iterator[Finding]:
        context = copy(self._context)  # The records show where the runtime keeps its plugins.
        context.path = tuple(dict.fromkeys(folder for one in self._records for folder in one.cni_path)) + context.path
        for folder in self._folders:
            yield from networks.conflists(context, folder)
            for file in files_in(folder):
                with suppress(CniError):  # That has just been reported.
                    self._conflists.append(load(file))
        yield from networks.other_data_folders(context, self._conflists)

    def _read_records(self) -> Iterator[Finding]:
        found, sight = list(self._context.store.all()), Sight(self._context)
        self._records = [one for one in found if isinstance(one, Record)]
        self.attachments = summaries(found, sight)
        return attachments.unfinished(self._context, found, sight)

    def _networks(self) -> Iterator[Finding]:
        configured: list[Chain] = [chain for one in self._conflists for chain in one.chains]
        named = {chain.network for chain in configured}  # A record may be older than its network's present ranges.
        recorded = [chain for record in self._records for chain in record.chains]
        self.pools = pools([*configured, *(chain for chain in recorded if chain.network not in named)])
        yield from networks.full_pools(self.pools)
        yield from networks.dhcp([*configured, *recorded])
        configs = [plugin.config for one in self._conflists for plugin in one.ours]
        configs += [record.config for record in self._records if record.attachment.network not in self.networks]
        yield from networks.log_files(get(config, "logFile") for config in configs)

    def _leaks(self) -> Iterator[Finding]:
        roots = {os.path.dirname(lease_folder(chain)) for one in self._conflists for chain in one.chains}
        leaked = cleanup.leaks(self._context, [*LEASE_FOLDERS, *sorted(roots - set(LEASE_FOLDERS))])
        self.leaks = Counter(target.attachment.network for target in leaked)
        return networks.leaks(self.leaks)
