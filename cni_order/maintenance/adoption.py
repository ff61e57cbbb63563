"""`adopt`: looking after a network that isn't wrapped, from the runtime's cache.

An unwrapped DEL takes no lock of ours, and removes the rules before the interface. In between, its container looks
live and in need of repair. So nothing is restored while one of its plugins runs, and since a DEL may begin right
after that look, a copy of the entry is kept. Once the entry itself is gone, the copy says what to take back.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from ..context import Context
from ..findings import ERROR, NOTE, Finding, Report
from ..host.census import containers_in_calls
from ..host.folders import list_folder, make_private_folder
from ..known.runtimes import CACHE_FOLDER
from ..objects import leases
from ..objects.owner import lease_folder, owner_of, whole_mark
from ..records import cache
from ..records.locks import wait_for
from ..records.model import Record
from ..records.store import RUN_FOLDER, UnusableRecordError
from ..teardown.execute import collect
from ..teardown.facts import Cause, Leak, Source, Target
from ..teardown.liveness import NetnsSearch

_COPIES = f"{RUN_FOLDER}/restored"
_LOOKS, _PAUSE = 3, 0.03  # Between two plugins of one call, none runs.


class Cached:
    """The cache's entries for these networks, or for all, but for those that were wrapped."""

    def __init__(self, context: Context, networks: Collection[str] | None) -> None:
        self.live: list[Record] = []  # Or out of sight.
        self.stale: list[Record] = []
        self.unusable: list[Finding] = []
        search = NetnsSearch(context)
        for found in cache.entries(networks):
            if isinstance(found, UnusableRecordError):
                remedy = "If its container is running, restart it. If not, delete the file."
                self.unusable.append(Finding("cache-unusable", NOTE, found.msg, remedy))
            elif not cache.is_wrapped(found) and not os.path.lexists(context.store.path(found.attachment)):
                placed = search.place(found)
                (self.live if placed else self.stale).append(placed or found)

    @property
    def lease_roots(self) -> list[str]:
        return sorted({os.path.dirname(lease_folder(one.chains[0])) for one in (*self.live, *self.stale)})


def adopted(context: Context) -> Cached:
    return Cached(context, context.store.adopted())


def in_calls(records: Iterable[Record]) -> set[str]:
    """The IDs of those cached attachments that a runtime is calling a plugin for."""
    cached, found = [record for record in records if record.cache], set[str]()
    programs = {one.type for record in cached for one in record.chains[0].delegates}
    for number in range(_LOOKS if cached else 0):
        time.sleep(_PAUSE if number else 0)
        found |= containers_in_calls(programs)
    return found & {record.attachment.container_id for record in cached}


@contextmanager
def restoring(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Write for cached attachments only in here, and only for those that it gives. A copy has the time of that."""
    copies = {}
    for record in records:
        with suppress(FileNotFoundError):  # Its DEL has ended.
            make_private_folder(_COPIES)
            shutil.copy(record.cache, unfinished := f"{_COPIES}.{os.getpid()}")
            os.replace(unfinished, copy := f"{_COPIES}/{cache.name_of(record.attachment)}")
            copies[record] = copy
    yield list(copies)
    for copy in copies.values():
        with suppress(FileNotFoundError):
            os.utime(copy)


def take_back(context: Context, report: Report, restored: Collection[Record], *, dry_run: bool, wait: bool) -> None:
    """Remove what was restored under a DEL. One may still be running for those that have just been `restored`."""
    if restored and not wait_for(lambda: not in_calls(restored), context.timeout * wait):
        report.findings.append(Finding("container-busy", NOTE, "a container is stopping as its rules are restored"))
    search, targets = NetnsSearch(context), {}
    done = set(list_folder(_COPIES))
    done -= set(list_folder(CACHE_FOLDER)) if done else set()
    for name in sorted(done):
        if not isinstance(copy := cache.load(name, _COPIES), Record):
            continue
        if search.place(copy):  # Its netns outlives its DEL, or somebody has emptied the cache.
            done.remove(name)
        else:
            targets[_as_leak(copy)] = name
    outcomes = list(collect(context, list(targets), dry_run=True))
    if any(one.steps for one in outcomes):
        outcomes = outcomes if dry_run else list(collect(context, list(targets)))
        what = "what was restored for containers that have stopped since"
        report.changed.append(("would remove" if dry_run else "removed", what))
    for one in (one for one in outcomes if one.busy or one.failures):
        done.remove(targets[one.target])
        report.findings += (Finding("repair-failed", ERROR, f"{one.target}: {error.msg}") for error in one.failures)
    for name in () if dry_run else done:
        with suppress(FileNotFoundError):
            os.unlink(f"{_COPIES}/{name}")


def _as_leak(copy: Record) -> Target:
    """A leak is spared if its container has started again, and leaves what names an address to its next holder."""
    attachment, (chain,) = copy.attachment, copy.chains
    owner, folder = owner_of(attachment.container_id, chain), lease_folder(chain)
    found = (leases.read(folder, ip) for ip in sorted(chain.ips))
    own = tuple(one for one in found if one and one.container_id == attachment.container_id)
    chains = frozenset((owner.masquerade_chain, owner.dnat_chain))
    leak = Leak(whole_mark(chain.network, attachment.container_id), chains, chain.ips, chain.ips, (folder,), own)
    return Target(attachment, Cause.UNLISTED, Source.MARKS, leak=leak, since=copy.created)
