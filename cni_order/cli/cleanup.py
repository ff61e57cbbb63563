"""`cleanup`: tear down what is dead, without a runtime."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from functools import partial

from .. import hostlink
from ..context import Context
from ..host.leases import Leases
from ..hostlink import Names
from ..records.model import Record
from ..records.store import UnusableRecordError
from ..spec import versions
from ..spec.errors import IO_FAILURE, CniError, Failures
from ..spec.parameters import NAME_RULE, Attachment, is_name
from ..teardown.collect import collect, collect_damaged, ended_since, is_abandoned, remove_unfinished_writes
from ..teardown.leaks import Leak, Survey
from ..teardown.liveids import LiveIds
from ..teardown.liveness import HIDDEN, Sight
from ..teardown.teardown import remove_links
from .console import Console, UsageError, count
from .idlist import read_ids

_LEAKS_SHOWN = 20


def run(args: Namespace, context: Context, console: Console) -> int:
    started, valid = time.time(), _read_arguments(args)
    if exposed := context.store.exposure():
        console.complain(f"refusing to run plugins named in records: others can write {exposed}; make it root's alone")
        return 1
    cleanup = _Cleanup(context, console, args.dry_run)
    cleanup.look(args.network, valid, started)
    if args.all and not args.force and (in_use := cleanup.in_use()):
        console.complain(
            f"--all: {count(len(in_use), 'attachment')} may be live, such as {min(in_use)}; stop them, or add --force"
        )
        return 1
    cleanup.records(valid, started)
    cleanup.leaks(args.network, valid, started)
    if args.all:
        cleanup.shared_chains(args.force)
    return cleanup.conclude()


def _is_doomed(valid: LiveIds | None, started: float, sight: Sight, record: Record) -> bool:
    """A list of live IDs also settles what can't be seen, as long as this is the host that the ADD saw."""
    if is_abandoned(sight, record):
        return True
    if not valid or valid.keep(record.attachment.container_id) or ended_since(record, started):
        return False
    return sight.netns(record) == HIDDEN and sight.shares_host(record)


def _read_arguments(args: Namespace) -> LiveIds | None:
    if args.network is not None and not is_name(args.network):
        raise UsageError(f"--network: {args.network!r} {NAME_RULE}")
    if args.all and args.network:
        raise UsageError("--all concerns every network; drop --network")
    if args.valid is None:
        if args.force and not args.all:
            raise UsageError("--force goes with --all or --valid")
        return None
    if not args.network:
        raise UsageError("--valid needs --network, the network that the list is for")
    if not (ids := read_ids(args.valid)) and not args.force:
        raise UsageError(f"--valid: the list is empty; if no container is on {args.network}, add --force")
    return LiveIds(ids, loose=True)


def _require_no_lease(attachment: Attachment) -> None:
    """Without its record or its config, we can neither call its delegates nor know its other chains' names."""
    if networks := Leases(attachment.network).networks_of(attachment.container_id):
        where = ", ".join(networks)
        raise CniError(
            IO_FAILURE, f"its damaged record is removed, but its leases, and perhaps rules, stay under {where}"
        )


class _Cleanup:
    def __init__(self, context: Context, console: Console, dry_run: bool) -> None:
        self._context = context
        self._console = console
        self._dry_run = dry_run
        self._tally: Counter[str] = Counter()
        self._dead: list[Attachment] = []
        self._unusable: list[UnusableRecordError] = []
        self.live: dict[Attachment, Record | None] = {}  # With its record if it has a host link.

    def look(self, network: str | None, valid: LiveIds | None, started: float) -> None:
        sight, hidden = Sight(self._context.host), 0
        for found in self._context.store.all(network):
            if not isinstance(found, Record):
                self._unusable.append(found)
            elif _is_doomed(valid, started, sight, found):
                self._dead.append(found.attachment)
            else:
                self.live[found.attachment] = found if found.link else None
                hidden += sight.netns(found) == HIDDEN
        if hidden:
            remedy = "Run cleanup with the runtime's mounts, or say who is live with --network NAME --valid FILE."
            self._console.finding(
                "skipped", f"{count(hidden, 'attachment')} whose netns can't be seen from here", remedy
            )

    def _busy(self) -> set[Attachment]:
        """An ADD under way looks half done."""
        if not self._dead:
            return set()
        with self._context.locks.idle_containers({one.container_id for one in self._dead}) as idle:
            return {one for one in self._dead if one.container_id not in idle}

    def in_use(self) -> list[str]:
        """A link that is up counts even without a record, which may be damaged or in another data folder."""
        marked = hostlink.marked(self._context) - set(self._dead)
        linked = {attachment for attachment in marked if self._context.host.index(Names(attachment).host_end)}
        unusable = {damaged.attachment or damaged.path for damaged in self._unusable}
        return list(map(str, {*self.live, *self._busy(), *linked, *unusable}))

    def records(self, valid: LiveIds | None, started: float) -> None:
        if self._dry_run:
            busy = self._busy()
            self._report((attachment, None if attachment in busy else Failures()) for attachment in self._dead)
        else:
            self._report(collect(self._context, self._dead, partial(_is_doomed, valid, started)), len(self._dead))
            remove_unfinished_writes(self._context)
        for damaged in self._unusable:
            failures = Failures()
            if damaged.newer:
                failures.append(damaged)
            elif not valid or not damaged.attachment or valid.keep(damaged.attachment.container_id):
                remedy = "a DEL, or cleanup --network NAME --valid FILE, removes it"
                failures.append(CniError(damaged.code, f"{damaged.msg}; {remedy}"))
            elif not self._dry_run:
                with failures:
                    collect_damaged(self._context, damaged, {}, versions.LATEST)
                    _require_no_lease(damaged.attachment)
            self._report([(damaged.attachment or damaged.path, failures)])

    def leaks(self, network: str | None, valid: LiveIds | None, started: float) -> None:
        survey = Survey(self._context)
        self._report([("the search for unrecorded rules", survey.failures)] if survey.failures else [])
        if not network or not valid:
            self._mention(survey.leaks(network))
            return
        leases = Leases(network)
        leaks = survey.dead_leaks(network, valid, leases, started)
        outcomes = [(leak, Failures()) for leak in leaks] if self._dry_run else survey.sweep(leaks, leases)
        self._report(((f"the rules of {leak}", outcome) for leak, outcome in outcomes), len(leaks))

    def _mention(self, leaks: list[Leak]) -> None:
        for leak in leaks[:_LEAKS_SHOWN]:
            self._console.line(f"{leak} ({' '.join(sorted(leak.found.chains))})", "unrecorded")
        for network, number in sorted(Counter(leak.mark.network for leak in leaks).items()):
            self._console.line(
                f"Left the rules of {count(number, 'container')} that may be live. To sweep those that aren't: "
                f"cni-order cleanup --network {network} --valid FILE"
            )

    def shared_chains(self, force: bool) -> None:
        """A link must never be up without its rules, so the links go first, and one that stays stops us."""
        context = self._context
        links = dict.fromkeys(hostlink.marked(context)) | {a: r for a, r in self.live.items() if r}
        outcomes = {one: Failures() for one in links}
        if not self._dry_run:
            with context.locks.idle_containers({one.container_id for one in links}) as idle:
                up = set() if force else {one for one in links if context.host.index(Names(one).host_end)}
                outcomes = remove_links(
                    context, {a: r for a, r in links.items() if a.container_id in idle and a not in up}
                )
        self._report((f"the host link of {attachment}", outcomes.get(attachment)) for attachment in links)
        if shared := hostlink.shared(context):
            failures = Failures()
            with failures:
                if not self._dry_run:
                    hostlink.remove_shared(context)
            self._report((what, failures) for what in shared)

    def _report(self, outcomes: Iterable[tuple[object, Failures | None]], total: int = 0) -> None:
        if total:
            self._console.progress(0, total, "cleaning up")
        for done, (subject, failures) in enumerate(outcomes, 1):
            if failures is None:
                self._console.line(f"{subject}: a call is working on it", "skipped")
            elif failures:
                self._tally["failed"] += 1
                for message in dict.fromkeys(error.msg for error in failures):
                    self._console.line(f"{subject}: {message}", "failed")
            else:
                self._tally["removed"] += 1
                self._console.line(str(subject), "would remove" if self._dry_run else "removed")
            if done < total:
                self._console.progress(done, total, "cleaning up")

    def conclude(self) -> int:
        removed = "to remove" if self._dry_run else "removed"
        self._console.line(f"{self._tally['removed']} {removed}, {self._tally['failed']} failed, {len(self.live)} live")
        return 1 if self._tally["failed"] else 0
