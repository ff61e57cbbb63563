"""A reservation's young holder is waited for, and no step of the clock changes what is young.

A test can't set the machine's clock. It shifts the times of day in the records instead, which looks the same.
"""

import json
import time
from pathlib import Path

import pytest

from tests.kernel.test_workloads import DNS, ON_THE_LAN, network
from tests.lab.conflists import bridge, wrapped
from tests.lab.host import wait_until
from tests.lab.processes import run_task
from tests.lab.traffic import reaches


def edit_record(lab, change):
    (path,) = lab.records()
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def step_clock(lab, seconds):
    edit_record(lab, lambda record: record.update({key: record[key] - seconds for key in ("created", "finished")}))


def waiting_successor(lab):
    """Start a second ADD, and return its container and its process once that waits for the holder."""
    container = lab.container()
    child = lab.start([lab.executable], lab.environment("ADD", container, **DNS), lab.netconf(network()))
    wait_until(lambda: child.poll() is not None or "nanosleep" in Path(f"/proc/{child.pid}/wchan").read_text())
    assert child.poll() is None, lab.finish(child)
    return container, child


def test_a_successor_waits_until_a_holder_with_no_task_has_had_its_time_and_then_starts(lab, servers):
    first = lab.attached(network(), **DNS)
    lab.age_records(8)
    held_since = json.loads(lab.records()[0].read_text())["uptime"]["finished"]

    second = lab.attached(network(), **DNS)

    assert json.loads(lab.records()[0].read_text())["uptime"]["created"] >= held_since + 10
    servers.listen(second.netns, 80)
    assert first.links() == [] and reaches(lab.lan.netns, ON_THE_LAN[0], 80)


def test_the_holders_del_does_not_wait_for_the_successor(lab):
    first = lab.attached(network(), **DNS)
    second, child = waiting_successor(lab)

    lab.delete(network(), first).ok()

    reply = lab.finish(child)
    assert (reply.status, reply.stderr, second.addresses()) == (0, "", ON_THE_LAN[:1])


@pytest.mark.parametrize(
    ("step", "has_uptime"), [(0, True), (-30, True), (30, True), (-30, False)], ids=["none", "back", "forward", "0.3.0"]
)
def test_a_young_holder_that_starts_its_task_keeps_the_reservation_whatever_the_clock_does(lab, step, has_uptime):
    first = lab.attached(network(), **DNS)
    step_clock(lab, step)
    if not has_uptime:
        edit_record(lab, lambda record: record.pop("uptime"))
    _, child = waiting_successor(lab)

    run_task(lab, first)

    assert "it runs sleep" in lab.finish(child).error(7) and first.addresses() == ON_THE_LAN[:1]


@pytest.mark.parametrize("ended", ["before", "after"])
def test_gc_knows_by_the_uptime_whether_an_add_ended_after_its_list_was_made(lab, ended):
    conflist = wrapped(bridge())
    lab.attached(conflist).sh("ip link del eth0")
    if ended == "after":
        edit_record(lab, lambda record: record["uptime"].update(finished=time.clock_gettime(time.CLOCK_BOOTTIME) + 60))
    else:
        step_clock(lab, -60)

    lab.gc(conflist, []).ok()

    assert len(lab.records()) == (1 if ended == "after" else 0)
