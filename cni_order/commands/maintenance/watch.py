"""`watch`: repair when something of ours is lost, and clean up now and then.

Each job runs in a child, so nothing that it reads or caches outlives it, and neither a slow cleanup nor a slow DHCP
server delays a repair.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from ...config.hostlink import PREFIX
from ...context import Context
from ...findings import ERROR, WARNING, Finding, Report
from ...firewall.programs import Firewalls
from ...host import events, loopback
from ...host.folders import last_change
from ...host.installed import daemon_stamp
from ...host.process import Runner
from ...hostlink import bans, barrier, policy
from ...known import plugins as known
from ...known.runtimes import CACHE_FOLDER, NOMAD_ADMIN_CHAIN
from ...records.model import Record
from ...repair.adoption import SignsOfLife
from ...repair.loop import RepairReport, is_unsettled, repair, resume_renewals
from ...repair.stopping import Patience
from ...spec.addresses import Cidr
from ...spec.errors import as_cni_error
from .cleanup import Options, cleanup

_POLL = 1.0
# What we restore in nftables, by itself or through iptables, has one of these in a name or in a rule.
_WORDS = (
    *(b"CNI-", b"cni_", b"cni-br-iface-", PREFIX.encode(), NOMAD_ADMIN_CHAIN.encode()),
    *(b"INPUT_ZONES", b"INPUT_POLICIES"),  # Where firewalld lists a zone's sources, on either of its back ends.
)
SETTLE = 0.3  # A reload is many changes. Those within this time are met by one repair.
_REST = 0.5
_LONGEST_PAUSE = 60.0
# So many repairs, each undone within so many seconds, are taken for a fight with another program.
_PATIENCE, _SOON = 5, 10


def concerns(
    event: events.Event, subnets: Callable[[], Iterable[Cidr]], masters: Callable[[], Container[object]] = tuple
) -> bool:
    """Whether it may leave `repair` something to do. Pure. `subnets` are the linked containers'. Each is slow."""
    if event.device.startswith(PREFIX):
        return not event.gained
    if event.address:
        return event.address.is_within(subnets())
    if event.device and not event.table and not known.is_stock_veth(event.device):
        return event.device in masters()
    if (event.sets_filter_policy or _may_add_a_ban(event)) and any(True for _ in subnets()):
        return True  # A link's grants must pass the one, and stand behind the other.
    if event.ipsec:
        return event.deletes_any_of((*loopback.POLICIES, *barrier.POLICIES))
    if event.rule:
        return policy.is_ours(event.rule)
    return event.unknown or event.table & policy.NUMBERS_MASK == policy.NUMBERS or any(map(event.deletes, _WORDS))


def _may_add_a_ban(event: events.Event) -> bool:
    chains = set(event.extended_filter_chains()) - {"INPUT", "OUTPUT"}
    return any(map(bans.may_hold_bans, chains))


class _Sieve:
    """Asks `concerns`, and reads the records for it again only after a link has come or gone."""

    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._known: set[Cidr] | None = None
        self._named: tuple[int, set[str | None]] = 0, set()

    def passes(self, arrived: Iterable[events.Event]) -> bool:
        """Whether any does. It takes them all."""
        found = False
        for event in arrived:
            if event.unknown or event.device.startswith(PREFIX):
                self._known = None
            found = found or concerns(event, self._subnets, self._masters)
        return found

    def _masters(self) -> set[str | None]:
        """Read again only after a container has come or gone."""
        if self._named[0] != (stamp := self._store.last_change()):
            with suppress(OSError):
                chains = (chain for one in self._store.all() if isinstance(one, Record) for chain in one.chains)
                self._named = stamp, {delegate.master for chain in chains for delegate in chain.delegates}
        return self._named[1]

    def _subnets(self) -> set[Cidr]:
        if self._known is None:
            with suppress(OSError):  # `repair` reports it.
                records = (one for one in self._store.all() if isinstance(one, Record))
                self._known = {address.network for record in records for address in _linked(record)}
        return self._known or set()


def _linked(record: Record) -> list[Cidr]:
    """From its chains' results too, which unlike its own are recorded before the link is made."""
    results = filter(None, (record.result, *(chain.result for chain in record.chains)))
    addresses = (address.cidr for result in results for address in result.addresses)
    return [address for address in addresses if record.link and address.alone in record.link.container]


class _Worker:
    """Work that runs again and again, one child at a time."""

    def __init__(self, name: str, work: Callable[[], Report]) -> None:
        self._name = name
        self._work = work
        self._known: set[Finding] = set()
        self.answer: Connection | None = None  # While it runs.

    def start(self) -> None:
        self.answer, sender = multiprocessing.Pipe(duplex=False)
        self._child = multiprocessing.get_context("fork").Process(target=self._run, args=[sender], daemon=True)
        self._child.start()
        sender.close()

    def _run(self, sender: Connection) -> None:
        try:
            sender.send(self._work())
        except Exception as error:
            sender.send(self._failure(as_cni_error(error).msg))

    def _failure(self, why: str) -> Report:
        return Report([Finding("watch-job-failed", ERROR, f"{self._name} failed: {why}")])

    def finish(self) -> Report:
        assert self.answer
        with self.answer as answer:
            try:
                report: Report = answer.recv()
            except (EOFError, OSError):
                report = self._failure("its process was killed")
        self._child.join()
        self._child.close()
        self.answer = None
        return report

    def news(self, report: Report) -> Report:
        """The report without the troubles that the last one told of."""
        troubles = [one for one in report.findings if one.severity in (ERROR, WARNING)]
        news = Report(one for one in troubles if one not in self._known)
        news.changed, self._known = report.changed, set(troubles)
        return news


class _Repairs:
    """The repairs of one `watch`: when the next is due, and what each passes on to it."""

    def __init__(self, context: Context, now: float, interval: float) -> None:
        self.worker = _Worker("repair", lambda: repair(context, wait=False, patience=Patience(self._patience)))
        self.schedule = Schedule(now, interval)
        self.signs_of_life = SignsOfLife()
        self.leaves_renewals = False  # Whether the last one found a DHCP lease that isn't being renewed.
        self.is_unsettled = False
        self._patience = Patience()

    def finish(self, now: float) -> Iterator[Report]:
        report, pause = self.worker.finish(), self.schedule.pause
        restored = sum(verb == "restored" for verb, _ in report.changed)
        # What had waited for a DEL first was at least ten seconds in coming back, and that DEL may yet undo it.
        waited = report.restored_after_waiting if isinstance(report, RepairReport) else 0
        self.is_unsettled = _may_succeed_later(report)
        self.schedule.finished(now, restored=restored > waited, unsettled=self.is_unsettled)
        if waited:
            self.schedule.disturbed(now)
        if isinstance(report, RepairReport):
            self._patience, self.signs_of_life = report.patience or Patience(), report.signs_of_life or SignsOfLife()
            self.leaves_renewals = report.leaves_renewals
            self.schedule.no_later_than(self._patience.due)
        yield self.worker.news(report)
        if self.schedule.pause > pause:
            yield _backing_off(self.schedule.pause)


def _may_succeed_later(report: Report) -> bool:
    return is_unsettled(report) or any(finding.id == "watch-job-failed" for finding in report.findings)


def watch(context: Context, interval: float, unrecorded: Sequence[str]) -> Iterator[Report]:
    """Never ends. It yields what was changed, and what has newly gone wrong."""
    sources, sieve = events.subscribe(), _Sieve(context)
    repairs = _Repairs(context, time.monotonic(), interval)
    repairing = repairs.worker
    renewing = _Worker("resuming the DHCP renewals", lambda: resume_renewals(context, wait=False))
    cleaning = _Worker("cleanup", lambda: _clean(context, unrecorded))
    renewals = Schedule(math.inf, math.inf)  # They are due only when a repair says so.
    met_renewal = False  # Whether a repair may have passed over a container that the running renewal had locked.
    cleanup_due = time.monotonic()
    legacy, polled, had_daemon = _uses_legacy(context), _polled(context, repairs.signs_of_life), False
    while True:
        now = time.monotonic()
        if not repairing.answer and repairs.schedule.due <= now:
            repairs.schedule.started(now)
            repairing.start()
        times = []
        if not repairing.answer:  # No other job starts while the rules are being restored.
            if not renewing.answer and renewals.due <= now:
                renewals.started(now)
                renewing.start()
            if not cleaning.answer and cleanup_due <= now:
                cleaning.start()
            jobs = ((repairing, repairs.schedule.due), (renewing, renewals.due), (cleaning, cleanup_due))
            times = [due for worker, due in jobs if not worker.answer]
        had_daemon |= bool(polled[1])  # Its socket is gone while it restarts.
        times += [now + _POLL] if legacy or had_daemon or any(polled) else []
        waiting: list[Any] = [*sources, *filter(None, (repairing.answer, renewing.answer, cleaning.answer))]
        ready: list[Any] = wait(waiting, max(0, min(times) - now) if times else None)
        now, before, polled = time.monotonic(), polled, _polled(context, repairs.signs_of_life)
        if sieve.passes(event for one in sources if one in ready for event in one.take()) or polled != before:
            repairs.schedule.disturbed(now)
        if repairing.answer in ready:
            yield from repairs.finish(now)
            met_renewal |= bool(renewing.answer) and repairs.is_unsettled
            if repairs.leaves_renewals:
                renewals.no_later_than(now)
        if renewing.answer in ready:
            report = renewing.finish()
            renewals.finished(now, restored=False, unsettled=_may_succeed_later(report))
            if met_renewal:
                repairs.schedule.disturbed(now)
            met_renewal = False
            yield renewing.news(report)
        if cleaning.answer in ready:
            cleanup_due, legacy = now + interval, _uses_legacy(context)
            yield cleaning.news(cleaning.finish())


def stop(number: int, frame: object) -> None:
    """A signal handler. It can't raise SystemExit, which is lost if it strikes inside a finalizer.

    A job is as safe to kill as a call is.
    """
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


def _clean(context: Context, unrecorded: Sequence[str]) -> Report:
    report = cleanup(context, Options())
    for network in unrecorded:
        more = cleanup(context, Options(network=network, unrecorded=True))
        report.findings += more.findings
        report.changed += more.changed
    return report


def _backing_off(pause: float) -> Report:
    message = f"something keeps undoing what repair restores; the next repair waits {pause:g} s"
    return Report([Finding("repair-undone", WARNING, message, "Find what flushes the firewall or resets the links.")])


def _uses_legacy(context: Context) -> bool:
    """Not through the context, whose answer every child would inherit."""
    tool = Firewalls(Runner(context.env, context.timeout), context.host).default(4)
    return bool(tool and tool.backend == "legacy")


def _polled(context: Context, signs_of_life: SignsOfLife) -> tuple[object, str, object]:
    """Legacy iptables, dhcp's daemon, and adopted containers, which come and go without a word to us.

    An ADD and a flush may leave the sizes as they were, so records count.
    """
    sizes, adopted = events.legacy_sizes(), []
    with suppress(OSError):  # `repair` reports it.
        adopted = context.store.adopted()
    cached = adopted and (adopted, last_change(CACHE_FOLDER), signs_of_life.gone(context.host))
    return sizes and (sizes, context.store.last_change()), daemon_stamp(), cached


class Schedule:
    def __init__(self, first: float, interval: float) -> None:
        self.due = first
        self.pause = 0.0  # While it is backing off.
        self._interval = interval
        self._not_before = -math.inf
        self._in_a_row = 0
        self._quiet_from = -math.inf
        self._retry_in = 1.0

    def disturbed(self, now: float) -> None:
        self.no_later_than(now + SETTLE)

    def started(self, now: float) -> None:
        """Some losses make no event, such as that of a lease."""
        self.due = now + self._interval

    def finished(self, now: float, *, restored: bool, unsettled: bool) -> None:
        if restored:
            self._in_a_row = self._in_a_row + 1 if now < self._quiet_from else 1
            excess = min(self._in_a_row - _PATIENCE, 10)
            self.pause = min(2.0**excess, _LONGEST_PAUSE) if excess > 0 else 0
            self._quiet_from = now + self.pause + _SOON
        self._not_before = now + max(_REST, self.pause if restored else 0)
        self.due = max(self.due, self._not_before)
        if restored:  # Polling can't see a loss that leaves the tables as they were before the repair.
            self.no_later_than(now)
            self._retry_in = 1
        if unsettled:
            self.no_later_than(now + self._retry_in)
        self._retry_in = min(self._retry_in * 2, _LONGEST_PAUSE) if unsettled else 1

    def no_later_than(self, moment: float) -> None:
        """Bring the next run forward to this moment, or to the end of the pause after the last one."""
        self.due = min(self.due, max(moment, self._not_before))
