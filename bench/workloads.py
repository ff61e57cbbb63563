"""A network with 200 entries in `workloads` and 50 link policies live, against one with no entry and one link."""

from contextlib import ExitStack
from functools import partial

from bench.measure import on_two_hosts, print_ratios
from bench.ratios import add_alone
from bench.stream import LINKED, connections, print_speeds
from tests.lab.conflists import PORTMAP, job, macvlan, wrapped

ENTRIES, POLICIES = 200, 50


def entry(number):
    """The entry of `workloads` for job NUMBER. Every other one reserves an address and a MAC."""
    match, link = (
        {"namespace": "prod", "name": f"job{number}-*"},
        {"allow": ["8500/tcp", f"{9000 + number % POLICIES}/tcp"]},
    )
    reserved = {"ips": [f"192.168.50.{2 + number // 2}"], "mac": f"02:00:5e:10:00:{number:02x}"}
    return {"match": match, "hostLink": link, **(reserved if number % 2 else {})}


CONFLIST = wrapped(macvlan(), PORTMAP, hostLink={"allow": []}, workloads=list(map(entry, range(ENTRIES))))
LAST = job(f"job{ENTRIES - 1}-a", "prod")


def fill(lab):
    """Attach one container for each of the link policies."""
    for number in range(POLICIES):
        lab.attached(CONFLIST, **job(f"job{number}-a", "prod"))


def full(lab):
    """Bring every policy to life, and return the variant that adds the last entry's workload."""
    fill(lab)
    return partial(add_alone, lab, CONFLIST, **LAST)


def plain(lab):
    """Attach one container with a link, and return the variant that adds another."""
    lab.attached(LINKED)
    return partial(add_alone, lab, LINKED)


def run(new_lab, options):
    """Print an ADD's time and a link's speed with many entries and policies, against those with none and one."""
    measured = on_two_hosts(new_lab, full, plain, options.rounds)
    print_ratios([("ADD of the last entry's workload", "a plain ADD", 1.3, *measured)])
    print()
    with ExitStack() as stack:
        fill(lab := stack.enter_context(new_lab()))
        crowded = connections(stack, lab, CONFLIST, **LAST)
        print_speeds("50 policies / one", crowded, connections(stack, stack.enter_context(new_lab())), options.rounds)
