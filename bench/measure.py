"""Timing the programs that a lab starts, from start to exit, without the lab's own work between them.

A meter is `lab.measure` or `lab.peak_megabytes`. A variant is a function that is given a meter, sets its work up, runs
the work through the meter, and returns the reading.
"""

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
    """The time that some programs took."""

    wall: float = 0  # All in milliseconds.
    own: float = 0  # CPU time of the programs themselves.
    children: float = 0  # CPU time of all that they started.

    @classmethod
    def median(cls, costs):
        """A Cost in which each figure is the median of that figure over `costs`."""
        return cls(*(median(getattr(cost, name) for cost in costs) for name in ("wall", "own", "children")))


class MeasuringLab(Lab):
    """A Lab that can time the programs that it runs."""

    cost = None

    def measure(self, action):
        """Run an action that must succeed, and return the Cost of its programs.

        `action(prefix=...)` runs programs, one at a time, and returns the last one's reply.
        """
        self.cost = cost = Cost()
        action(prefix=[]).ok()
        self.cost = None
        return cost

    def peak_megabytes(self, action):
        """Run an action that must succeed, and return the peak memory of its largest process, children included.

        A child of ours would inherit our own peak, hence `time`.
        """
        report = HOME / "memory"
        report.write_text("")
        action(prefix=["/usr/bin/time", "--append", f"--output={report}", "--format=%M"]).ok()
        return max(map(int, report.read_text().split())) / 1024

    def start(self, *args, **keys):
        """Start a program as a Lab does, and note the time in its process's `began`."""
        began = time.perf_counter()
        child = super().start(*args, **keys)
        child.began = began
        return child

    def finish(self, child, timeout=3600):
        """Wait for a process and return its Reply. During `measure`, add its times to the Cost."""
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
    """Run the variants in turns, and return a list of their peak megabytes and one of their median milliseconds."""
    peaks = [variant(lab.peak_megabytes) for variant in variants]  # This warms them up too.
    times = [[variant(lab.measure).wall for variant in variants] for _ in range(rounds)]
    return peaks, list(map(median, zip(*times, strict=True)))


def on_two_hosts(new_lab, prepare, prepare_baseline, rounds):
    """Measure two variants as `in_turns` does, each on a host of its own.

    `prepare` and `prepare_baseline` are each given their lab, and return their variant.
    """

    def on_its_host(host, lab, variant, meter):
        """Move to a variant's host, and run it with its own lab's meter of the same kind."""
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
    """Print a table that compares work with its baseline.

    A row is the work, its baseline, the target, and what `in_turns` gives.
    """
    print_table(("Work", "Against", "Median ms", "Ratio", "Target", "Peak MB"), (_ratio_cells(*row) for row in rows))


def _ratio_cells(title, against, target, peaks, medians):
    """The texts of one row of `print_ratios`."""
    ours, theirs = medians
    memory = " / ".join(f"{peak:.1f}" for peak in peaks)
    return title, against, f"{ours:,.0f} / {theirs:,.0f}", f"{ours / theirs:.2f}x", f"{target}x", memory


def print_table(header, rows):
    """Print a Markdown table, each row as soon as it comes."""
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
