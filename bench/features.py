"""What CHECK, a host link and some keys of the config cost, and how work grows, each against its baseline."""

from functools import partial

from bench.measure import in_turns, on_two_hosts, print_ratios
from bench.ratios import NOMAD, ONE_PORT, add_alone, add_and_del, ports
from bench.scale import populate
from tests.lab.conflists import job, macvlan, stock, wrapped
from tests.lab.tools import newest_plugins

BARE = "the same plugins, bare"
# Asking the LAN for an address is a wait that the bare plugins don't have, so it is turned off.
MACVLAN = wrapped(macvlan(), probe=0)
RESERVATIONS = 1024


def with_direct_rules(lab):
    """Take the newest plugins, as portmap 1.1.1 fails its own CHECK, and make the first ADD, which runs them."""
    lab.plugins = newest_plugins()
    lab.attached(wrapped(*NOMAD), runtime=ports(1, first=8080))
    return lab


def checking(lab, conflist, runtime):
    """Attach a container, and return the variant that sends it CHECK."""
    container = lab.attached(conflist, runtime=runtime)
    return lambda meter: meter(partial(lab.check, conflist, container))


def check(new_lab, rounds):
    """CHECK of a healthy container."""
    with new_lab() as lab:
        with_direct_rules(lab)
        ours, bare = checking(lab, wrapped(*NOMAD), ONE_PORT), checking(lab, stock(*NOMAD), ports(1, first=8081))
        return "CHECK: bridge, firewall, portmap, on plugins 1.9", BARE, 1.0, *in_turns(lab, [ours, bare], rounds)


def check_ports(new_lab, rounds):
    """CHECK of a container with many host ports, against its ADD."""
    measured = on_two_hosts(
        new_lab,
        lambda lab: checking(with_direct_rules(lab), wrapped(*NOMAD), ports(500)),
        lambda lab: partial(add_alone, with_direct_rules(lab), wrapped(*NOMAD), runtime=ports(500)),
        max(3, rounds // 4),
    )
    return "CHECK with 500 ports", "its own ADD", 3, *measured


def link(new_lab, rounds):
    """ADD of a macvlan with a host link, against one without. Another link stands, as on a node that is in use."""
    linked = wrapped(macvlan(), probe=0, hostLink={})
    with new_lab() as lab:
        lab.attached(linked)
        variants = [partial(add_alone, lab, conflist) for conflist in (linked, MACVLAN)]
        return "ADD of a macvlan with a hostLink", "our ADD of the macvlan alone", 1.6, *in_turns(lab, variants, rounds)


def macvlan_alone(new_lab, rounds):
    """ADD and DEL of a macvlan, which has no rules to save time on."""
    with new_lab() as lab:
        variants = [partial(add_and_del, lab, conflist) for conflist in (MACVLAN, stock(macvlan()))]
        return "ADD + DEL of a macvlan alone", BARE, 1.4, *in_turns(lab, variants, rounds)


def subnets(new_lab, rounds):
    """ADD with the primary address chosen by its subnet."""
    by_subnet = wrapped(macvlan(), probe=0, primary={"subnets": ["192.168.0.0/16"]})
    with new_lab() as lab:
        variants = [partial(add_alone, lab, conflist) for conflist in (by_subnet, MACVLAN)]
        return "ADD with primary.subnets", "without", 1.1, *in_turns(lab, variants, rounds)


def reservations(new_lab, rounds):
    """ADD of a job that has no reservation. Every other address at the pool's start is reserved, the worst case."""
    plugin = macvlan(ipam={"type": "host-local", "subnet": "10.70.0.0/16"})
    entries = [
        {
            "match": {"namespace": "prod", "name": f"job{number}"},
            "ips": [f"10.70.{number // 100}.{number % 100 * 2 + 3}"],
        }
        for number in range(RESERVATIONS)
    ]
    with new_lab() as lab:
        conflists = wrapped(plugin, probe=0, workloads=entries), wrapped(plugin, probe=0)
        variants = [partial(add_alone, lab, conflist, **job("ordinary", "prod")) for conflist in conflists]
        title = f"ADD of an ordinary job beside {RESERVATIONS:,} reservations"
        return title, "with none", 2, *in_turns(lab, variants, rounds)


def many_ports(new_lab, rounds):
    """How ADD grows with the number of host ports."""
    with new_lab() as lab:
        with_direct_rules(lab)
        variants = [partial(add_alone, lab, wrapped(*NOMAD), runtime=ports(count)) for count in (10_000, 1000)]
        return "ADD with 10,000 ports", "with 1,000", 11, *in_turns(lab, variants, max(3, rounds // 10))


def idle_repair(new_lab, rounds):
    """How a `repair` that has nothing to do grows with the number of records."""

    def repairing(count, lab):
        populate(lab, count)
        return lambda meter: meter(partial(lab.cli, "repair", "--check"))

    measured = on_two_hosts(new_lab, partial(repairing, 2500), partial(repairing, 250), max(3, rounds // 8))
    return "An idle repair beside 2,500 records", "beside 250", 10, *measured


ROWS = {
    "check": check,
    "check-ports": check_ports,
    "link": link,
    "macvlan": macvlan_alone,
    "subnets": subnets,
    "reservations": reservations,
    "ports": many_ports,
    "repair": idle_repair,
}


def run(new_lab, options):
    """Measure the rows that the command line names, and print their table."""
    print_ratios(ROWS[name](new_lab, options.rounds) for name in options.rows)
