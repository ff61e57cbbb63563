"""Calls and commands on a node that is full of something, each against its baseline."""

import socket
import sys
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

from bench.measure import in_turns, on_two_hosts, print_ratios
from bench.ratios import NOMAD, add_and_del, del_when_gone, ports
from bench.scale import CONFLIST, populate
from tests.lab.conflists import macvlan, stock, wrapped
from tests.lab.host import sh, sysctl

BLOCKS = 4
BUSY_PROGRAM = """
import os, sys, threading
files = [os.open(sys.executable, os.O_RDONLY) for _ in range(1000)]
for _ in range(100):
    threading.Thread(target=threading.Event().wait).start()
print(flush=True)
"""


def with_and_without(lab, crowd, work, rounds):
    """Measure `work` with and without a crowd that the whole machine has. Returns what `in_turns` does.

    The crowd is slow to come and go, so the turns are blocks of rounds.
    """

    def block():
        time.sleep(1)  # The kernel frees things in its own time.
        return work(lab.peak_megabytes), [work(lab.measure).wall for _ in range(max(1, rounds // BLOCKS))]

    crowded, quiet = [], []
    for _ in range(BLOCKS):
        with crowd(lab):
            crowded.append(block())
        quiet.append(block())
    peaks = [max(peak for peak, _ in blocks) for blocks in (crowded, quiet)]
    return peaks, [median(wall for _, times in blocks for wall in times) for blocks in (crowded, quiet)]


def linking(lab):
    """The variant that adds and deletes a macvlan container with a host link."""
    return partial(add_and_del, lab, wrapped(macvlan(), hostLink={}))


def linking_beside_nat_rules(lab):
    """Give the host 20,000 nat rules, and return the variant that `linking` does.

    The rules have kube-proxy's shape: one long chain that jumps to many short ones.
    """
    lines = ["*nat", "-N SERVICES", "-A PREROUTING -j SERVICES", "-A OUTPUT -j SERVICES"]
    for number in range(5000):
        chain, end = f"SERVICE-{number}", f"{number // 250}.{number % 250 + 1}"
        lines += [f"-N {chain}", f"-A SERVICES -d 10.96.{end}/32 -p tcp --dport 80 -j {chain}"]
        lines += [f"-A {chain} -p tcp --sport {n + 1} -j DNAT --to-destination 10.{240 + n}.{end}:80" for n in range(3)]
    sh("iptables-restore", stdin="\n".join([*lines, "COMMIT\n"]))
    return linking(lab)


@contextmanager
def threads_and_files(lab):
    """During the block, run 20 programs that each have 100 threads and 1,000 open files."""
    children = [lab.start([sys.executable, "-c", BUSY_PROGRAM]) for _ in range(20)]
    assert all(child.stdout.readline() for child in children)
    yield
    for child in children:
        child.kill()
        lab.finish(child)


def beside_flows(lab, rounds):
    """Measure the DEL of a container with a UDP port, wrapped and bare, beside 120,000 tracked flows."""
    lab.attached(CONFLIST, runtime=ports(1, first=8080))  # Its rules turn tracking on.
    sysctl("net.netfilter.nf_conntrack_udp_timeout", 3600)
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        for number in range(120_000):
            client.sendto(b"", (f"127.0.0.{number // 40_000 + 2}", 20_000 + number % 40_000))
    assert int(sh("conntrack -C")) >= 120_000

    def delete(conflist, meter):
        container = lab.attached(conflist, runtime=ports(1, "udp"))
        measured = meter(partial(lab.delete, conflist, container))
        container.destroy()
        return measured

    return in_turns(lab, [partial(delete, form(*NOMAD)) for form in (wrapped, stock)], rounds)


def beside_attachments(lab, rounds):
    """Measure an ADD and a DEL, wrapped and bare, beside 1,000 attachments."""
    populate(lab, 1000)
    return in_turns(lab, [partial(add_and_del, lab, form(*NOMAD)) for form in (wrapped, stock)], rounds)


def rows(new_lab, rounds):
    """Measure each crowded case, and yield its row for `print_ratios`."""
    bare, few = "the same plugins, bare", max(3, rounds // 4)
    with new_lab() as lab:
        yield "ADD + DEL: bridge, firewall, portmap, beside 1,000", bare, 0.4, *beside_attachments(lab, few)
    title = "ADD + DEL: macvlan with hostLink, beside 20,000 nat rules"
    yield title, "an empty node", 1.3, *on_two_hosts(new_lab, linking_beside_nat_rules, linking, rounds)
    with new_lab() as lab:
        work = partial(del_when_gone, lab, wrapped(macvlan()))
        title = "DEL of a macvlan whose netns is gone, beside 2,000 threads and 20,000 open files"
        yield title, "a quiet node", 1.3, *with_and_without(lab, threads_and_files, work, rounds)
    with new_lab() as lab:
        yield "DEL with a UDP port, beside 120,000 conntrack entries", bare, 3, *beside_flows(lab, few)


def run(new_lab, options):
    """Measure the crowded cases, and print their table."""
    print_ratios(rows(new_lab, options.rounds))
