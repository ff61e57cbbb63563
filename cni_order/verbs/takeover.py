"""Taking a workload's reserved address or MAC from the container that holds it.

A dead holder gives way. So does a live one that matches the same entry and runs no task: Nomad adds a successor before
it deletes the predecessor, but only once that one's tasks have ended. Any other holder fails the ADD.
"""

from __future__ import annotations

import time

from ..context import Context, Request
from ..host.netns import uptime
from ..known.runtimes import identify, workload_label
from ..records.model import ATTACHED, Record
from ..spec.errors import INVALID_CONFIG, CniError
from ..teardown.execute import tear_down
from ..teardown.facts import Cause, Source, State, Target
from ..teardown.liveness import Liveness, NetnsSearch
from ..teardown.reporting import log_teardowns

_SECONDS_TO_START = 10  # How long a reservation's holder has, from the end of its ADD, to start a task.
_SECONDS_BETWEEN_LOOKS = 0.5  # Each look for a task walks /proc.


def take_reservation(context: Context, request: Request, holder: Record, name: str, is_successor: bool) -> None:
    """Tear down the holder of the reserved address or MAC `name`, or raise an error that says why it keeps that.

    A young holder with no task may be about to start one, or may have stopped already. So this waits until its time to
    start is up, and lets go of its lock meanwhile, for its DEL. `is_successor` says that the holder matches the same
    entry of `workloads` as this container; any other holder has to be dead.
    """
    # The uptime at which its time is up. The key is when its record was created, as it may be added again meanwhile.
    deadlines: dict[float, float] = {}
    while True:
        with context.locks.container(holder.attachment.container_id):  # Its DEL may be under way.
            record = context.store.load(holder.attachment)
            if not isinstance(record, Record):
                return
            search = NetnsSearch(context)
            liveness = search.look(record)
            if reason := _reason_to_keep(record, liveness, search, is_successor):
                raise reservation_held_error(request, record, name, reason)
            deadline = deadlines.setdefault(record.created, uptime() + _seconds_left_to_start(record))
            seconds_left = deadline - uptime()
            if liveness.state == State.DEAD or seconds_left <= 0:
                cause = Cause.ABANDONED if liveness.state == State.DEAD else Cause.REPLACED
                (outcome,) = tear_down(context, [Target(record.attachment, cause, Source.RECORD, record)])
                break
        del liveness, search  # They hold its netns open.
        time.sleep(min(seconds_left, _SECONDS_BETWEEN_LOOKS))
    successor = request.attachment.container_id
    log_teardowns([outcome], "TAKEOVER", {"successor": successor, "for": workload_label(request.parameters.args)})
    if outcome.failures:
        raise reservation_held_error(request, record, name, f"its teardown failed: {outcome.failures[0].msg}")
    if outcome.spared:
        raise reservation_held_error(request, record, name, outcome.spared)
    context.log.warning(f"took {name} from {record.attachment}, which no longer runs a task")


def reservation_held_error(request: Request, holder: Record, name: str, reason: str) -> CniError:
    """The error that says who holds the reserved address or MAC `name`, and why that container keeps it."""
    assert request.settings.workloads
    held_by = str(holder.attachment)
    if workload := str(identify(holder.cni_args) or ""):
        held_by += f" ({workload})"
    path = request.settings.workloads.reservations.paths[name]
    error = CniError(INVALID_CONFIG, f"{path}: {name} is held by {held_by}, and {reason}; stop that first")
    return error.because("reservation-held", holder=holder.attachment.container_id)


def _reason_to_keep(holder: Record, liveness: Liveness, search: NetnsSearch, is_successor: bool) -> str | None:
    """Why a holder keeps its reservation. None if it is dead, or is our predecessor and is seen to run no task."""
    if liveness.state == State.DEAD:
        return None
    if not is_successor:
        return "that doesn't match this entry"
    origin, census = holder.origin, search.census
    if not liveness.netns or not search.shares_host(holder) or not census.has_view(origin.mount_ns, origin.pid_ns):
        return "its tasks can't be seen from here"
    if task := census.task(liveness.netns.inode):
        return f"it runs {task}"
    if census.unread:
        return f"not all processes can be seen: {census.unread[0]}"
    return None


def _seconds_left_to_start(holder: Record) -> float:
    """How much longer a holder has to start a task. It is zero or less once the time is up."""
    if holder.state != ATTACHED:
        return 0
    if holder.finished_uptime is not None:
        age = uptime() - holder.finished_uptime
    else:  # A record of an earlier release has only the time of day, and the clock may have been set back.
        age = time.time() - (holder.finished or 0)
    return _SECONDS_TO_START - max(age, 0)
