"""`watch`: repair when something of ours is lost, and clean up now and then.

Each job runs in a child, so nothing that it reads or caches outlives it, and neither a slow cleanup nor a slow DHCP
server delays a repair.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from ...context import Context
from ...findings import ERROR, WARNING, Finding, Report
from ...firewall.programs import Firewalls
from ...host import events
from ...host.folders import last_change
from ...host.installed import daemon_stamp
from ...host.process import Runner
from ...known.runtimes import CACHE_FOLDERS
from ...spec.errors import as_cni_error
from ...spec.value import comparable
from .adoption import SignsOfLife
from .cleanup import Options, cleanup
from .cutoff import CutOff, release_all
from .repair import RepairReport, is_unsettled, repair, resume_renewals
from .schedule import Schedule
from .sieve import Sieve
from .stopping import Patience

if TYPE_CHECKING:
    from .metrics_file import MetricsFile

_POLL = 1.0  # Seconds between looks at what sends no events.


class _Worker:
    """Work that runs again and again, one child at a time."""

    def __init__(self, name: str, work: Callable[[], Report]) -> None:
        """Keep `work` to be run in a child later. `name` is what messages call it."""
        self._name = name
        self._work = work
        self._last_troubles: set[Finding] = set()
        self.answer: Connection | None = None  # The pipe from the child, while one runs.

    def start(self) -> None:
        """Fork a child that does the work, and open `answer` for its report."""
        self.answer, sender = multiprocessing.Pipe(duplex=False)
        self._child = multiprocessing.get_context("fork").Process(target=self._run, args=[sender], daemon=True)
        self._child.start()
        sender.close()

    def _run(self, sender: Connection) -> None:
        """In the child: do the work, and send its report, or a report of its failure."""
        try:
            sender.send(self._work())
        except Exception as error:
            sender.send(self._failure(as_cni_error(error).msg))

    def _failure(self, why: str) -> Report:
        """The report of a run that failed for this reason."""
        return Report([Finding("watch-job-failed", ERROR, f"{self._name} failed: {why}")])

    def finish(self) -> Report:
        """Read the child's report and reap it. A child that was killed gives a report of that."""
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

    def take_news(self, report: Report) -> Report:
        """The report's changes, and those of its troubles that the last report lacked. Remembers them for the next
        call.
        """
        troubles = [finding for finding in report.findings if finding.severity in (ERROR, WARNING)]
        news = Report(finding for finding in troubles if finding not in self._last_troubles)
        news.changed = report.changed
        news.former_args = report.former_args
        self._last_troubles = set(troubles)
        return news


class _Repairs:
    """The repairs of one `watch`: when the next is due, and what each passes on to it."""

    def __init__(self, context: Context, now: float, interval: float) -> None:
        """Make the first repair due at `now`, and later ones every `interval` seconds."""
        self.worker = _Worker("repair", lambda: repair(context, wait=False, patience=Patience(self._patience)))
        self.schedule = Schedule(now, interval)
        self.signs_of_life = SignsOfLife()
        self.leaves_renewals = False  # Whether the last one found a DHCP lease that isn't being renewed.
        self.is_unsettled = False
        self._patience = Patience()

    def finish(self, now: float) -> Iterator[Report]:
        """Collect the running repair and schedule the next. Yields its news, and a warning if the pause has grown."""
        report = self.worker.finish()
        pause_before = self.schedule.pause
        written = sum(verb == "restored" for verb, _ in report.changed)
        written += report.undone if isinstance(report, RepairReport) else 0
        # What had waited for a DEL first was at least ten seconds in coming back, and that DEL may yet undo it.
        waited = report.restored_after_waiting if isinstance(report, RepairReport) else 0
        self.is_unsettled = _may_succeed_later(report)
        self.schedule.finished(now, restored=written > waited, unsettled=self.is_unsettled)
        if waited:
            self.schedule.disturbed(now)
        if isinstance(report, RepairReport):
            self._patience = report.patience or Patience()
            self.signs_of_life = report.signs_of_life or SignsOfLife()
            self.leaves_renewals = report.leaves_renewals
            self.schedule.no_later_than(self._patience.due)
        yield self.worker.take_news(report)
        if self.schedule.pause > pause_before:
            yield _backoff_report(self.schedule.pause)


def _may_succeed_later(report: Report) -> bool:
    """Whether a job left work undone for a reason that may pass, so that it should be tried again soon."""
    return is_unsettled(report) or any(finding.id == "watch-job-failed" for finding in report.findings)


def watch(
    context: Context, interval: float, unrecorded: Sequence[str], metrics: MetricsFile | None
) -> Iterator[Report]:
    """Repair and clean up for ever, yielding what was changed and what has newly gone wrong.

    `unrecorded` are the networks whose dead containers are cleaned up even if they have no record. `metrics` is
    the file of figures to keep fresh, if there is one.
    """
    return _Watch(context, interval, unrecorded, metrics).run()


class _Watch:
    """The loop that starts each job when it is due, and waits for the kernel's events and the jobs' answers."""

    def __init__(
        self, context: Context, interval: float, unrecorded: Sequence[str], metrics: MetricsFile | None
    ) -> None:
        """Subscribe to the kernel's events, and make a repair and a cleanup due at once. No job starts yet."""
        self._context = context
        self._interval = interval
        self._sources = events.subscribe()
        self._sieve = Sieve(context)
        self._cut_off = CutOff(context, time.monotonic())
        self._repairs = _Repairs(context, time.monotonic(), interval)
        self._repairing = self._repairs.worker
        self._renewing = _Worker("resuming the DHCP renewals", lambda: resume_renewals(context, wait=False))
        self._cleaning = _Worker("cleanup", lambda: _clean(context, unrecorded))
        self._metrics = metrics
        self._measuring = _Worker("writing the metrics", metrics.write if metrics else Report)
        self._renewals = Schedule(math.inf, math.inf)  # They are due only when a repair says so.
        # Whether a repair may have passed over a container that the running renewal had locked.
        self._met_renewal = False
        self._cleanup_due = time.monotonic()
        self._legacy = _uses_legacy(context)
        self._polled = _poll(context, self._repairs.signs_of_life)
        self._had_daemon = False

    def run(self) -> Iterator[Report]:
        """Loop for ever, yielding each finished job's news."""
        while True:
            now = time.monotonic()
            self._start_due_jobs(now)
            answers = (self._repairing.answer, self._renewing.answer, self._cleaning.answer, self._measuring.answer)
            waiting: list[Any] = [*self._sources, *filter(None, answers)]
            self._had_daemon |= bool(self._polled.dhcp_daemon)  # Its socket is gone while it restarts.
            ready: list[Any] = wait(waiting, self._seconds_to_wait(now))
            now = time.monotonic()
            polled_before = self._polled
            self._polled = _poll(self._context, self._repairs.signs_of_life)
            arrived = (event for source in self._sources if source in ready for event in source.take())
            concerns_repair, concerns_lan = self._sieve.sift(arrived)
            if concerns_repair or self._polled != polled_before:
                self._repairs.schedule.disturbed(now)
            if concerns_repair or concerns_lan:
                self._cut_off.disturbed(now)
            if self._cut_off.due <= now:
                yield self._cut_off.look(now)
            for news in self._finish_jobs(ready, now):
                if self._metrics:
                    self._metrics.note_news(news, now)
                yield news

    def _start_due_jobs(self, now: float) -> None:
        """Start each job that is due and isn't running. No other starts while a repair runs."""
        if not self._repairing.answer and self._repairs.schedule.due <= now:
            self._repairs.schedule.started(now)
            self._repairing.start()
        if self._repairing.answer:
            return
        if not self._renewing.answer and self._renewals.due <= now:
            self._renewals.started(now)
            self._renewing.start()
        if not self._cleaning.answer and self._cleanup_due <= now:
            self._cleaning.start()
        if self._metrics and not self._measuring.answer and self._metrics.due <= now:
            self._measuring.start()

    def _seconds_to_wait(self, now: float) -> float | None:
        """The time until the next job or poll is due. None if only an event or an answer can give it work."""
        moments = [self._cut_off.due] if self._cut_off.due < math.inf else []
        if not self._repairing.answer:
            moments.append(self._repairs.schedule.due)
            if not self._renewing.answer:
                moments.append(self._renewals.due)
            if not self._cleaning.answer:
                moments.append(self._cleanup_due)
            if self._metrics and not self._measuring.answer:
                moments.append(self._metrics.due)
        if self._legacy or self._had_daemon or self._polled.legacy_tables or self._polled.adopted:
            moments.append(now + _POLL)
        return max(0, min(moments) - now) if moments else None

    def _finish_jobs(self, ready: list[Any], now: float) -> Iterator[Report]:
        """Yield the news of each job whose answer is ready, and schedule what follows from it."""
        if self._repairing.answer in ready:
            yield from self._repairs.finish(now)
            if self._renewing.answer and self._repairs.is_unsettled:
                self._met_renewal = True
            if self._repairs.leaves_renewals:
                self._renewals.no_later_than(now)
        if self._renewing.answer in ready:
            report = self._renewing.finish()
            self._renewals.finished(now, restored=False, unsettled=_may_succeed_later(report))
            if self._met_renewal:
                self._repairs.schedule.disturbed(now)
            self._met_renewal = False
            self._cut_off.disturbed(now)  # A lease may have turned out to be expired, or be back.
            yield self._renewing.take_news(report)
        if self._cleaning.answer in ready:
            self._cleanup_due = now + self._interval
            self._legacy = _uses_legacy(self._context)
            yield self._cleaning.take_news(self._cleaning.finish())
        if self._metrics and self._measuring.answer in ready:
            report = self._measuring.finish()
            self._metrics.finished(report, now)
            yield self._measuring.take_news(report)


def stop(context: Context, number: int, frame: object) -> None:
    """The signal handler that kills the running jobs, lets health checks through again, and exits at once.

    A job is as safe to kill as a call is. It can't raise SystemExit, which is lost if it strikes inside a finalizer.
    """
    for child in multiprocessing.active_children():
        child.kill()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals each new process too, and `nft` has to finish.
    release_all(context)
    os._exit(0)


def _clean(context: Context, unrecorded: Sequence[str]) -> Report:
    """Run `cleanup`, and then `cleanup --unrecorded` for each of these networks, as one report."""
    report = cleanup(context, Options())
    for network in unrecorded:
        more = cleanup(context, Options(network=network, unrecorded=True))
        report.findings += more.findings
        report.changed += more.changed
        report.former_args |= more.former_args
    return report


def _backoff_report(pause: float) -> Report:
    """The warning that repairs keep being undone, and that the next waits this many seconds."""
    message = f"something keeps undoing what repair restores; the next repair waits {pause:g} s"
    return Report([Finding("repair-undone", WARNING, message, "Find what flushes the firewall or resets the links.")])


def _uses_legacy(context: Context) -> bool:
    """Whether the default iptables is the legacy one, which sends no events.

    It doesn't ask the context, whose cached answer every child would inherit.
    """
    tool = Firewalls(Runner(context.env, context.timeout), context.host).default(4)
    return bool(tool and tool.backend == "legacy")


@comparable
class _Polled:
    """Stamps of the things that change without an event. Each is None or empty if this host has no such thing."""

    legacy_tables: object
    dhcp_daemon: str
    adopted: object


def _poll(context: Context, signs_of_life: SignsOfLife) -> _Polled:
    """Take a stamp of what changes without an event: legacy iptables, dhcp's daemon, and adopted containers."""
    sizes = events.legacy_sizes()
    adopted = []
    with suppress(OSError):  # `repair` reports it.
        adopted = context.store.adopted()
    adopted_stamp = None
    if adopted:
        adopted_stamp = adopted, list(map(last_change, CACHE_FOLDERS)), signs_of_life.gone(context.host)
    # An ADD and a flush may leave the sizes as they were, so the records count too.
    legacy_stamp = (sizes, context.store.last_change()) if sizes else None
    return _Polled(legacy_stamp, daemon_stamp(), adopted_stamp)
