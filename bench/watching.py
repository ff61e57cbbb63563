"""What `watch` costs beside many host links, while other programs change what is theirs."""

import os
import time
from pathlib import Path

from bench.measure import print_table
from tests.lab.conflists import macvlan, wrapped
from tests.lab.host import sh, wait_until
from tests.lab.reloads import watching

LINKS, NAT_RULES, SECONDS = 300, 2000, 20
LINKED = wrapped(macvlan(ipam={"type": "host-local", "subnet": "10.70.0.0/16"}), hostLink={"allow": ["8500/tcp"]})


def delete_a_route():
    """Add a route that is not cni-order's, and delete it again."""
    sh("ip -batch -", stdin="route add 10.99.0.0/24 dev lan0\nroute del 10.99.0.0/24\n")


def delete_an_address():
    """Add an address that is not cni-order's, and delete it again."""
    sh("ip -batch -", stdin="addr add 10.99.0.1/32 dev lan0\naddr del 10.99.0.1/32 dev lan0\n")


def rewrite_nat_rules():
    """Replace a chain of 2,000 nat rules in one restore, as kube-proxy does. Naming a chain flushes it."""
    rules = (
        f"-A KUBE-SERVICES -d 10.96.{number // 250}.{number % 250} -p tcp --dport 80"
        f' -m comment --comment "default/service-{number} cluster IP" -j RETURN'
        for number in range(NAT_RULES)
    )
    sh("iptables-restore --noflush", stdin="\n".join(["*nat", ":KUBE-SERVICES - [0:0]", *rules, "COMMIT\n"]))


def cpu_seconds(watch):
    """Wait until `watch` is idle, and return the CPU time that it, its ended jobs and their children have used."""
    wait_until(watch.is_waiting, 600)
    fields = Path(f"/proc/{watch.pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def share(watch, change):
    """Make the change once a second for a while, and return the share of a core that `watch` used meanwhile."""
    before, began = cpu_seconds(watch), time.monotonic()
    for second in range(1, SECONDS + 1):
        change()
        time.sleep(max(0, began + second - time.monotonic()))
    return (cpu_seconds(watch) - before) / (time.monotonic() - began)


def run(new_lab, options):
    """Print what each kind of change costs a `watch` beside many host links."""
    changes = {
        "A route is deleted": delete_a_route,
        "An address comes and goes": delete_an_address,
        f"{NAT_RULES:,} nat rules are written anew": rewrite_nat_rules,
    }
    with new_lab() as lab:
        for number in range(LINKS):
            lab.attached(LINKED, f"{number:064x}")
        with watching(lab, "--interval", "3600") as watch:
            time.sleep(5)  # For the repair and the cleanup that it starts with.
            rows = [(name, f"{share(watch, change):.1%}", "2%") for name, change in changes.items()]
    print_table((f"Each second, beside {LINKS} links", "watch's share of a core", "Target"), rows)
