"""`adopt`: looking after a network that isn't wrapped, from the runtime's cache.

An unwrapped DEL takes no lock of ours, and removes the rules before the interface. In between, its container looks
live and in need of repair. So nothing is restored while one of its plugins runs. A DEL may still be between two
plugins, or overtake a write that is stalled, so a copy of the entry is kept. Once the container has stopped, the copy
says what to take back.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from ...context import Context
from ...findings import ERROR, NOTE, Finding, Report
from ...host.census import settled_census
from ...host.folders import list_folder
from ...host.netns import Netns
from ...live import leases
from ...objects.owner import lease_folder, owner_of, whole_mark
from ...records import cache
from ...records.locks import wait_for
from ...records.model import Record
from ...records.store import RUN_FOLDER, UnusableRecordError, make_run_folder
from ...spec.parameters import sha512
from ...spec.value import value
from ...teardown.batches import collect
from ...teardown.facts import Cause, Leak, Source, Target
from ...teardown.liveness import NetnsSearch

_COPIES = f"{RUN_FOLDER}/restored"
# Between two plugins of one call, none runs. So we look this many times, with this pause in seconds.
_LOOKS = 3
_PAUSE = 0.03


class Cached:
    """The cache's entries for unwrapped containers, as live, stale and unusable ones. `networks` None is all."""

    def __init__(self, context: Context, networks: Collection[str] | None) -> None:
        """Read the cache's entries for these networks, or for all, and look for each container's netns to sort them."""
        self.networks = networks
        self.stale: list[Record] = []  # Their containers are gone.
        self.unusable: list[Finding] = []
        search = NetnsSearch(context)
        newest: dict[object, Record] = {}
        for entry in cache.entries(networks):
            if isinstance(entry, UnusableRecordError):
                remedy = "Restart its container, or if that is gone, delete the entry."
                self.unusable.append(Finding("cache-unusable", NOTE, entry.msg, remedy))
            elif cache.calls_multus(entry) and len(entry.chains[0].delegates) == 1:
                continue
            elif not cache.is_wrapped(entry) and not os.path.lexists(context.store.path(entry.attachment)):
                if not (placed := search.place(entry)):
                    self.stale.append(entry)
                    continue
                # A successor may have been given its netns's path, its MAC and its address.
                where = placed.origin.netns or placed.attachment, placed.attachment.ifname, cache.calls_multus(placed)
                newest[where] = max(placed, newest.get(where, placed), key=lambda record: record.created)
        self.live = list(newest.values())  # Those that are out of sight count as live.

    @property
    def lease_roots(self) -> list[str]:
        """The existing host-local `dataDir`s that the entries' configs name."""
        roots = {os.path.dirname(lease_folder(entry.chains[0])) for entry in (*self.live, *self.stale)}
        return sorted(filter(os.path.isdir, roots))


def adopted(context: Context) -> Cached:
    """The cache's entries for the adopted networks."""
    return Cached(context, context.store.adopted())


def in_calls(context: Context, records: Iterable[Record]) -> set[str]:
    """The IDs of those cached attachments that a runtime is calling a plugin for, or was a moment ago."""
    entries = [record for record in records if record.cache]
    if not entries:
        return set()
    container_ids: set[str] = set()
    for number in range(_LOOKS):
        if number:
            time.sleep(_PAUSE)
        container_ids |= cache.in_calls(context.host, entries)
    return container_ids


def _copy_name(entry: Record) -> str:
    """The file name of an entry's copy. It includes the entry's time, as a restarted container's has the same name."""
    return sha512(f"{entry.attachment} {entry.created}")[:32]


@contextmanager
def restoring(records: Iterable[Record]) -> Iterator[None]:
    """Keep a copy of each cached one's entry, before the block writes for it.

    A copy has the time at which the block ended, so any lease that is later isn't one that was restored.
    """
    copies = [_keep_copy(record) for record in records if record.cache]
    yield
    now = time.time()
    for copy in copies:
        with suppress(OSError):
            os.utime(copy, (now, now))


def _keep_copy(entry: Record) -> str:
    """Copy the entry into /run, and return the copy's path.

    If /run is full there is no copy, and what a DEL then leaves is for `cleanup`.
    """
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
    """Return a note if a plugin is running for one of these containers, as a DEL may have begun as they were restored.

    With `wait`, first wait for such calls to end, up to the timeout.
    """
    if wait_for(lambda: not in_calls(context, restored), context.timeout if wait else 0):
        return []
    return [Finding("container-busy", NOTE, "a container is stopping as its rules are restored")]


def take_back(
    context: Context, cached: Cached, report: Report, *, dry_run: bool, failure: str = "repair-failed"
) -> None:
    """Remove the rules and leases of the containers that were written for, and have stopped since.

    A copy stays until that is done. `failure` is the id of the finding for what can't be removed.
    """
    targets = dict(_stopped(context, cached))
    outcomes = list(collect(context, list(targets), dry_run=True))
    if due := [outcome.target for outcome in outcomes if outcome.steps]:
        if not dry_run:
            outcomes = list(collect(context, list(targets)))
        if any(outcome.target in due and not outcome.spared for outcome in outcomes):
            what = "what was restored for containers that have stopped since"
            report.changed.append(("would remove" if dry_run else "removed", what))
    for outcome in outcomes:
        attachment = outcome.target.attachment
        for error in outcome.failures:
            report.findings.append(Finding(failure, ERROR, f"{outcome.target}: {error.msg}").about(attachment))
        if outcome.busy:
            message = f"{outcome.target}: {outcome.spared}"
            report.findings.append(Finding("container-busy", NOTE, message).about(attachment))
        elif not (dry_run or outcome.spared or outcome.failures):
            with suppress(FileNotFoundError):
                os.unlink(f"{_COPIES}/{targets[outcome.target]}")


def _copy_names(cached: Cached) -> set[str]:
    """The file names of the finished copies. None are returned unless `cached` is for particular networks."""
    if not cached.networks or not os.path.isdir(_COPIES):
        return set()
    return {name for name in list_folder(_COPIES) if not name.endswith(".tmp")}


def _stopped(context: Context, cached: Cached) -> Iterator[tuple[Target, str]]:
    """What to remove for each copy whose container has stopped, with the copy's name."""
    names = _copy_names(cached)
    search = NetnsSearch(context)
    if names:
        names -= {_copy_name(entry) for entry in cached.live if cache.is_unchanged(entry)}
    for name in sorted(names):
        copy = cache.read(f"{_COPIES}/{name}")
        if not isinstance(copy, Record) or copy.attachment.network not in (cached.networks or ()):
            continue
        entry = cache.load(cache.name_of(copy.attachment))
        # Its netns may outlive its DEL, or somebody may have emptied the cache.
        if isinstance(entry, UnusableRecordError) or search.place(copy):
            continue
        if not entry or _copy_name(entry) != name:
            yield _as_leak(copy, later=entry), name
        elif _has_left_the_host(context.host, copy):  # A DEL that fails leaves the entry, and isn't repeated.
            yield _as_leak(copy, later=None), name


def _has_left_the_host(host: Netns, entry: Record) -> bool:
    """Whether the host proves that an interface which we can't find is gone, and not just out of sight."""
    (chain,) = entry.chains
    if chain.veths:
        return not any(map(host.index, chain.veths))
    return chain.shows_on_master and not settled_census(host).interfaces.gaps


def _as_leak(copy: Record, later: Record | None) -> Target:
    """A target for the copy's rules and leases, except those that a `later` ADD of the container now uses."""
    attachment = copy.attachment
    (chain,) = copy.chains
    owner = owner_of(attachment.container_id, chain)
    folder = lease_folder(chain)
    ips = chain.ips - later.ips if later else chain.ips
    present = filter(None, (leases.read(folder, ip) for ip in sorted(ips)))
    its_leases = tuple(
        lease for lease in present if lease.container_id == attachment.container_id and lease.written <= copy.created
    )
    mark = whole_mark(chain.network, attachment.container_id)
    chains = (owner.masquerade_chain, owner.dnat_chain)
    leak = Leak(mark, frozenset(chains), ips, ips, (folder,), its_leases, shared=bool(later))
    return Target(attachment, Cause.UNLISTED, Source.MARKS, leak=leak, since=copy.created)


@value
class SignsOfLife:
    """What goes from the host when a container that was written for dies. After a failed DEL nothing else tells."""

    veths: frozenset[str] = frozenset()
    netns_paths: frozenset[str] = frozenset()  # Of those that have no veth.

    def gone(self, host: Netns) -> set[str]:
        """The veths and netns paths among these that no longer exist."""
        veths = {name for name in self.veths if not host.index(name)}
        return veths | {path for path in self.netns_paths if not os.path.exists(path)}


def signs_of_life(cached: Cached) -> SignsOfLife:
    """The veths, or else the netns paths, of the live containers that something was restored for."""
    names = _copy_names(cached)
    entries = [entry for entry in cached.live if _copy_name(entry) in names]
    return SignsOfLife(
        frozenset(name for entry in entries for name in entry.chains[0].veths),
        frozenset(entry.origin.path for entry in entries if not entry.chains[0].veths),
    )
