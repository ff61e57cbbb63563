"""What the probe adds to an ADD: on a quiet LAN, on a crowded one, and on a network that touches none."""

from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from bench.measure import in_turns, print_ratios, print_table
from bench.ratios import NOMAD, add_alone
from cni_order.config.settings import DEFAULT_PROBE_MS
from tests.lab.conflists import macvlan, wrapped
from tests.lab.switch import Switch

POOL = [f"192.168.50.{number}" for number in range(2, 252)]
TAKEN = {"the first 200": POOL[:200], "200 at random": Random(1).sample(POOL, 200)}
NEIGHBOURS = 50


def added_time(lab, delegates, rounds):
    """The median milliseconds of an ADD with the probe and without it."""
    variants = [partial(add_alone, lab, wrapped(*delegates, **keys)) for keys in ({}, {"probe": 0})]
    return in_turns(lab, variants, rounds)[1]


def quiet_rows(new_lab, rounds):
    """Yield a row for each network on which nobody answers."""
    limit = DEFAULT_PROBE_MS + 3
    for title, delegates, neighbours, target in (
        ("macvlan", [macvlan()], 0, limit),
        ("Dual-stack macvlan", [macvlan(dual=True)], 0, limit),
        ("Bridge with no uplink, firewall and portmap", NOMAD, 1, 0),
        (f"The same beside {NEIGHBOURS} containers", NOMAD, NEIGHBOURS, 0),
    ):
        with new_lab() as lab:
            for _ in range(neighbours):
                lab.attached(wrapped(*delegates))
            probing, silent = added_time(lab, delegates, rounds)
        yield title, f"{probing:.1f} / {silent:.1f}", f"{probing - silent:+.1f}", target


def from_the_start(lab, conflist, meter):
    """Return the meter's reading of an ADD for which host-local begins at its lowest address, as on a new node."""
    Path(f"/var/lib/cni/networks/{conflist['name']}/last_reserved_ip.0").unlink(missing_ok=True)
    return add_alone(lab, conflist, meter)


def crowded_rows(new_lab, rounds):
    """Yield a row for each way in which other machines have 200 of the pool's 250 addresses."""
    for title, taken in TAKEN.items():
        with new_lab() as lab, closing(Switch(lab)) as switch:
            switch.machine(*(f"{ip}/24" for ip in taken))
            crowded = wrapped(macvlan(start=2))
            empty = wrapped(macvlan(ipam={"type": "host-local", "subnet": "10.7.0.0/24"}), name="empty")
            variants = [partial(from_the_start, lab, conflist) for conflist in (crowded, empty)]
            yield (
                f"ADD with {title} of 250 addresses in use elsewhere",
                "with none",
                2,
                *in_turns(lab, variants, rounds),
            )


def run(new_lab, options):
    """Print the milliseconds that the probe adds, and the cost of skipping other machines' addresses."""
    print_table(("ADD", 'Median ms / with "probe": 0', "Added ms", "Target"), quiet_rows(new_lab, options.rounds))
    print()
    print_ratios(crowded_rows(new_lab, options.rounds))
