"""`repair` against the time that the ADDs took, and how `doctor` and `cleanup --unrecorded` grow."""

import os
import time
from functools import partial
from pathlib import Path

from bench.measure import Cost, print_table
from bench.ratios import NOMAD
from cni_order.host.netns import Netns
from cni_order.host.nf_tables import nft_exists
from tests.lab.conflists import PORTMAP, bridge, macvlan, ports, stock, wrapped
from tests.lab.host import sh, wait_until

BRIDGED = wrapped(*NOMAD)
LINKED = wrapped(macvlan(start=2), PORTMAP, name="lan", hostLink={"allow": ["8500/tcp"]})
UNWRAPPED = stock(bridge(70), name="bare")
ROUNDS = 3


def populate(lab, count):
    """Attach `count` containers, and return the milliseconds that their ADDs took.

    Every other one has a host link, and all have a TCP and a UDP port.
    """
    adds = (
        partial(lab.add, (BRIDGED, LINKED)[number % 2], lab.container(f"{number:064x}"), runtime=ports(20000 + number))
        for number in range(count)
    )
    return sum(lab.measure(add).wall for add in adds)


def after_a_flush(lab):
    """Flush the firewall and run `repair`.

    Returns the milliseconds until the links' rules are back, and until it ends.
    """
    before, host = lab.state(), Netns.own()
    sh("nft flush ruleset")
    child = lab.start([lab.executable, "repair"])
    wait_until(lambda: nft_exists(host, "inet", "cni_order"), 600, pause=0.005, longest_pause=0.005)
    first = time.perf_counter() - child.began
    lab.finish(child).ok()
    everything = time.perf_counter() - child.began
    assert lab.state() == before
    return first * 1e3, everything * 1e3


def adopted(new_lab, options):
    """Print how long an idle `repair` takes for the same attachments by their records and by the runtime's cache."""
    count = 1000
    with new_lab() as lab:
        for number in range(count):
            container = lab.attached(BRIDGED, f"{number:064x}", runtime=(runtime := ports(20000 + number)))
            lab.cache(stock(*NOMAD), container, runtime)
        elsewhere = "--data-dir", "/var/lib/cni/adopting"
        assert [row["live"] for row in lab.cli("adopt", "net", "--json", *elsewhere).ok()] == [count]
        runs = [
            [lab.measure(partial(lab.cli, "repair", "--check", *flags)) for flags in ((), elsewhere)] for _ in range(9)
        ]
    recorded, cached = (Cost.median(costs).wall for costs in zip(*runs, strict=True))
    print_table(
        (f"repair with nothing to do, {count} attachments", "Cached, ms", "Recorded, ms", "Ratio", "Target"),
        [("On an adopted network", f"{cached:,.0f}", f"{recorded:,.0f}", f"{cached / recorded:.2f}", "1")],
    )


def with_a_leak(lab):
    """Let an unwrapped container die, and return the Costs of `doctor` and of `cleanup --unrecorded`.

    The leak is there so that both commands have to take a census.
    """
    lab.attached(UNWRAPPED, os.urandom(32).hex()).destroy()
    for lease in Path("/var/lib/cni/networks/bare").iterdir():
        os.utime(lease, (0, 0))
    sweeping = lab.measure(partial(lab.cli, "cleanup", "--network", "bare", "--unrecorded"))
    return lab.measure(partial(lab.cli, "doctor")), sweeping


def run(new_lab, options):
    """Print the tables for `repair`, and for how `doctor` and `cleanup --unrecorded` grow."""
    growth = []
    for count in (max(2, options.attachments // 10), options.attachments):
        with new_lab() as lab:
            adding = populate(lab, count)
            lab.attached(UNWRAPPED)
            growth.append((count, *map(Cost.median, zip(*(with_a_leak(lab) for _ in range(ROUNDS)), strict=True))))
            if count == options.attachments:
                sh("nft flush ruleset")  # The unwrapped container's rules won't come back.
                lab.cli("repair").ok()
                idle = Cost.median([lab.measure(partial(lab.cli, "repair")) for _ in range(ROUNDS)]).wall
                first, everything = (
                    sorted(times)[ROUNDS // 2]
                    for times in zip(*(after_a_flush(lab) for _ in range(ROUNDS)), strict=True)
                )
    rows = (
        ("After a flush, the host links' rules are back", first, "0.05"),
        ("After a flush, everything is back", everything, "1"),
        ("Nothing to do", idle, "0.05"),
    )
    print_table(
        (f"repair, {options.attachments} attachments", "Wall ms", "Their ADDs, ms", "Ratio", "Target"),
        [(name, f"{wall:,.0f}", f"{adding:,.0f}", f"{wall / adding:.3f}", target) for name, wall, target in rows],
    )
    print()
    rows = []
    for column, name in enumerate(("doctor", "cleanup --unrecorded")):
        for count, *costs in growth:
            wall = costs[column].wall
            cpu = costs[column].own + costs[column].children
            rows.append((name, count, f"{wall:,.0f}", f"{cpu:,.0f}", f"{wall / count:.1f}"))
    print_table(("Work", "Namespaces", "Wall ms", "CPU ms", "Wall ms for each"), rows)
