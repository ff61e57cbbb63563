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
from ..host.folders import list_folder
from ..objects import leases
from ..objects.kind import Difference, Obstacle
from ..objects.owner import lease_folder, owner_of, whole_mark
from ..records import cache
from ..records.locks import wait_for
from ..records.model import Record
from ..records.store import RUN_FOLDER, UnusableRecordError, make_run_folder
from ..spec.parameters import sha512
from ..teardown.execute import collect
from ..teardown.facts import Cause, Leak, Source, Target
from ..teardown.liveness import NetnsSearch

_COPIES = f"{RUN_FOLDER}/restored"
_LOOKS, _PAUSE = 3, 0.03  # Between two plugins of one call, none runs.


class Cached:
    """The cache's entries for these networks, or for all, but for those that were wrapped."""

    def __init__(self, context: Context, networks: Collection[str] | None) -> None:
        self.networks = networks
        self.stale: list[Record] = []
        self.unusable: list[Finding] = []
        search, newest = NetnsSearch(context), dict[object, Record]()
        for found in cache.entries(networks):
            if isinstance(found, UnusableRecordError):
                remedy = "Restart its container, or if that is gone, delete the entry."
                self.unusable.append(Finding("cache-unusable", NOTE, found.msg, remedy))
            elif not cache.is_wrapped(found) and not os.path.lexists(context.store.path(found.attachment)):
                if not (placed := search.place(found)):
                    self.stale.append(found)
                    continue
                # A successor may have been given its netns's path, its MAC and its address.
                where = placed.origin.netns or placed.attachment, placed.attachment.ifname
                newest[where] = max(placed, newest.get(where, placed), key=lambda one: one.created)
        self.live = list(newest.values())  # Or out of sight.

    @property
    def lease_roots(self) -> list[str]:
        roots = {os.path.dirname(lease_folder(one.chains[0])) for one in (*self.live, *self.stale)}
        return sorted(filter(os.path.isdir, roots))


def adopted(context: Context) -> Cached:
    return Cached(context, context.store.adopted())


def _in_calls(context: Context, records: Iterable[Record]) -> set[str]:
    """The IDs of those cached attachments that a runtime is calling a plugin for."""
    cached, found = [record for record in records if record.cache], set[str]()
    programs = {one.type for record in cached for one in record.chains[0].delegates}
    for number in range(_LOOKS if cached else 0):
        time.sleep(_PAUSE if number else 0)
        found |= containers_in_calls(context.host, programs)
    return found & {record.attachment.container_id for record in cached}


def _copy_name(entry: Record) -> str:
    """A container that starts again has another entry of the same name."""
    return sha512(f"{entry.attachment} {entry.created}")[:32]


@contextmanager
def restoring(
    context: Context, records: Collection[Record], *, dry_run: bool
) -> Iterator[tuple[list[Record], list[Difference]]]:
    """Gives those that may be written for in here, and why not the others. A copy has the time of that."""
    busy, ready, copies = _in_calls(context, records), [], []
    passed_over: list[Difference] = []
    for record in sorted(records, key=lambda one: bool(one.cache)):
        if record.attachment.container_id in busy:
            passed_over.append(Difference("", record=record, obstacle=Obstacle.BUSY))
            continue
        if record.cache and not dry_run:
            copies.append(_keep_copy(record))
        ready.append(record)
    yield ready, passed_over
    for copy in copies:
        with suppress(OSError):
            os.utime(copy)


def _keep_copy(entry: Record) -> str:
    """Return the copy's path. If /run is full there is no copy, and what a DEL then leaves is for `cleanup`."""
    copy = f"{_COPIES}/{_copy_name(entry)}"
    unfinished = f"{copy}.tmp"
    try:
        make_run_folder(_COPIES)
        shutil.copy(entry.cache, unfinished)
        os.replace(unfinished, copy)
    except OSError:
        with suppress(OSError):
            os.unlink(unfinished)
    return copy


def await_calls(context: Context, restored: Collection[Record], *, wait: bool) -> list[Finding]:
    """A DEL may have begun as their rules were written."""
    if wait_for(lambda: not _in_calls(context, restored), context.timeout * wait):
        return []
    return [Finding("container-busy", NOTE, "a container is stopping as its rules are restored")]


def take_back(
    context: Context, cached: Cached, report: Report, *, dry_run: bool, failure: str = "repair-failed"
) -> None:
    """Remove what was restored under a DEL. A copy stays until that is done. `failure` is a finding's id."""
    copies, search = dict(_ended(cached)), NetnsSearch(context)
    busy = _in_calls(context, copies.values())
    # Its netns may outlive its DEL, or somebody may have emptied the cache.
    dead = {n: one for n, one in copies.items() if one.attachment.container_id not in busy and not search.place(one)}
    targets = {_as_leak(copy): name for name, copy in dead.items()}
    outcomes = list(collect(context, list(targets), dry_run=True))
    if any(one.steps for one in outcomes):
        outcomes = outcomes if dry_run else list(collect(context, list(targets)))
        what = "what was restored for containers that have stopped since"
        report.changed.append(("would remove" if dry_run else "removed", what))
    for one in outcomes:
        report.findings += (Finding(failure, ERROR, f"{one.target}: {error.msg}") for error in one.failures)
        if not (dry_run or one.spared or one.failures):
            with suppress(FileNotFoundError):
                os.unlink(f"{_COPIES}/{targets[one.target]}")


def _ended(cached: Cached) -> Iterator[tuple[str, Record]]:
    """The copies whose entry is gone, or is that of a later ADD."""
    listed = list_folder(_COPIES) if cached.networks and os.path.isdir(_COPIES) else []
    names = {name for name in listed if not name.endswith(".tmp")}
    names.difference_update(_copy_name(one) for one in (cached.live if names else ()) if cache.is_unchanged(one))
    for name in sorted(names):
        copy = cache.read(f"{_COPIES}/{name}")
        if isinstance(copy, Record) and copy.attachment.network in (cached.networks or ()):
            now = cache.load(cache.name_of(copy.attachment))
            if not now or (isinstance(now, Record) and _copy_name(now) != name):
                yield name, copy


def _as_leak(copy: Record) -> Target:
    """Less what a later ADD of the same container has."""
    attachment, (chain,) = copy.attachment, copy.chains
    owner, folder = owner_of(attachment.container_id, chain), lease_folder(chain)
    later = cache.load(cache.name_of(attachment))
    ips = chain.ips - later.ips if isinstance(later, Record) else chain.ips
    found = filter(None, (leases.read(folder, ip) for ip in sorted(ips)))
    own = tuple(one for one in found if one.container_id == attachment.container_id and one.written <= copy.created)
    mark, chains = whole_mark(chain.network, attachment.container_id), (owner.masquerade_chain, owner.dnat_chain)
    leak = Leak(mark, frozenset(chains), ips, ips, (folder,), own, shared=bool(later))
    return Target(attachment, Cause.UNLISTED, Source.MARKS, leak=leak, since=copy.created)
