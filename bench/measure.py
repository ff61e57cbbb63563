"""Timing the programs that a lab starts, from start to exit, without the lab's own work between them."""

import os
import resource
import select
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from tests.lab.host import HOME, Lab
from tests.lab.namespaces import go_to, this_host


@dataclass
class Cost:
    wall: float = 0  # All in milliseconds.
    own: float = 0  # CPU time of the programs themselves.
    children: float = 0  # CPU time of all that they started.

    @classmethod
    def median(cls, costs):
        return cls(*(median(getattr(cost, name) for cost in costs) for name in ("wall", "own", "children")))


class MeasuringLab(Lab):
    cost = None

    def measure(self, action):
        """`action(prefix=...)` runs programs, one at a time, and returns the last one's reply."""
        self.cost = cost = Cost()
        action(prefix=[]).ok()
        self.cost = None
        return cost

    def peak_megabytes(self, action):
        """Of the largest process, children included. A child of ours would inherit our own peak, hence `time`."""
        report = HOME / "memory"
        report.write_text("")
        action(prefix=["/usr/bin/time", "--append", f"--output={report}", "--format=%M"]).ok()
        return max(map(int, report.read_text().split())) / 1024

    def start(self, *args, **keys):
        began = time.perf_counter()
        child = super().start(*args, **keys)
        child.began = began
        return child

    def finish(self, child, timeout=3600):
        if not self.cost:
            return super().finish(child, timeout)
        output = {pipe: bytearray() for pipe in (child.stdout, child.stderr)}
        pipes = list(output)
        while pipes:
            for pipe in select.select(pipes, [], [])[0]:
                data = os.read(pipe.fileno(), 1 << 20)
                output[pipe] += data
                if not data:
                    pipes.remove(pipe)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        self.cost.wall += (time.perf_counter() - child.began) * 1e3
        own = int(Path(f"/proc/{child.pid}/schedstat").read_text().split()[0]) / 1e6
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        reply = super().finish(child, timeout)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.cost.own += own
        self.cost.children += max(0, (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3 - own)
        reply.stdout, reply.stderr = (data.decode() for data in output.values())
        return reply


def in_turns(lab, variants, rounds):
    """Each variant's peak megabytes and median milliseconds. A variant is given the meter, and returns its reading."""
    peaks = [variant(lab.peak_megabytes) for variant in variants]  # This warms them up too.
    times = [[variant(lab.measure).wall for variant in variants] for _ in range(rounds)]
    return peaks, list(map(median, zip(*times, strict=True)))


def on_two_hosts(new_lab, prepare, prepare_baseline, rounds):
    """Like `in_turns`, with a host for each variant. Each function is given its lab, and returns its variant."""

    def on_its_host(host, lab, variant, meter):
        go_to(host)
        return variant(getattr(lab, meter.__name__))

    with ExitStack() as stack:
        variants = []
        for make in (prepare, prepare_baseline):
            lab, host = stack.enter_context(new_lab()), this_host()
            for fd in host:
                stack.callback(os.close, fd)
            variants.append(partial(on_its_host, host, lab, make(lab)))
        return in_turns(lab, variants, rounds)


def print_ratios(rows):
    """A row is the work, its baseline, the target, and what `in_turns` gives."""
    print_table(
        ("Work", "Against", "Median ms", "Ratio", "Target", "Peak MB"),
        (
            (title, against, f"{ours:,.0f} / {theirs:,.0f}", f"{ours / theirs:.2f}x", f"{target}x", peak)
            for title, against, target, peaks, (ours, theirs) in rows
            for peak in [" / ".join(f"{one:.1f}" for one in peaks)]
        ),
    )


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
