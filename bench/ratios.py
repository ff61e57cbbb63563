"""Each piece of work against its baseline."""

import hashlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from bench.measure import in_turns, print_ratios, print_table
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, stock, wrapped
from tests.lab.host import sh

NOMAD = (bridge(default=True), FIREWALL, PORTMAP)
HOST_BRIDGE = bridge(30, ipMasq=False)


def ports(count, protocol="tcp", first=9000):
    """Capability arguments that map `count` host ports, from `first` on, to the container's port 80."""
    return {"portMappings": [{"hostPort": first + n, "containerPort": 80, "protocol": protocol} for n in range(count)]}


ONE_PORT = ports(1)


def add_alone(lab, conflist, meter, runtime=ONE_PORT, **env):
    """Return the meter's reading of one ADD of a new container, which is then deleted."""
    container = lab.container()
    measured = meter(partial(lab.add, conflist, container, runtime=runtime, **env))
    lab.delete(conflist, container).ok()
    container.destroy()
    return measured


def add_and_del(lab, conflist, meter, runtime=ONE_PORT):
    """Return the meter's reading of one ADD and DEL of a new container."""
    return add_and_del_several(lab, {"eth0": conflist}, meter, runtime)


def add_and_del_several(lab, attachments, meter, runtime=ONE_PORT):
    """Return the meter's reading of the ADDs and DELs of one container. `attachments` are conflists by ifname."""
    container = lab.container()

    def action(prefix):
        for verb, order in (("ADD", iter), ("DEL", reversed)):
            for ifname, conflist in order(attachments.items()):
                reply = lab.call(verb, conflist, container, ifname, runtime, prefix=prefix)
                reply.ok()
        return reply

    measured = meter(action)
    container.destroy()
    return measured


def del_when_gone(lab, conflist, meter):
    """Return the meter's reading of a DEL that comes after the container's netns was destroyed."""
    container = lab.attached(conflist, runtime=ONE_PORT)
    container.destroy()
    return meter(partial(lab.delete, conflist, container))


def chained_add(lab, meter):
    """Return the meter's reading of cni-order's own part of an ADD in chained mode."""
    container = lab.attached(stock(macvlan()))
    measured = meter(partial(lab.add, chained(), container, previous=container.result))
    lab.delete(chained(macvlan()), container).ok()
    container.destroy()
    return measured


def interpreter(lab, meter):
    """Return the meter's reading of a Python that only imports orjson and subprocess."""
    (release,) = lab.executable.parent.parent.glob("lib/releases/*")
    code = f"import sys; sys.path.append({str(release)!r}); import orjson, subprocess"
    return meter(lambda prefix: lab.finish(lab.start([*prefix, os.path.realpath(sys.executable), "-IS", "-c", code])))


def calls(new_lab, options):
    """Measure single ADDs and DELs against their baselines, and print the table."""
    with new_lab() as lab:

        def row(title, against, target, *variants, rounds=options.rounds):
            return title, against, target, *in_turns(lab, variants, rounds)

        def both(work, *args, **keys):
            """Two variants of the same work on Nomad's plugins: wrapped, and bare."""
            return (partial(work, lab, form(*NOMAD), *args, **keys) for form in (wrapped, stock))

        pair = partial(
            add_and_del_several, lab, {"eth0": stock(macvlan()), "host0": stock(HOST_BRIDGE, name="net.host0")}
        )
        bridged = partial(add_and_del, lab, wrapped(macvlan(), {**HOST_BRIDGE, "ifname": "host0"}))
        linked = partial(add_and_del, lab, wrapped(macvlan(), hostLink={}))
        thousand, one = (partial(add_alone, lab, wrapped(*NOMAD), runtime=ports(n)) for n in (1000, 1))
        bare, few = "the same plugins, bare", max(3, options.rounds // 8)
        print_ratios(
            [
                row("ADD + DEL: bridge, firewall, portmap", bare, 0.55, *both(add_and_del)),
                row("Its ADD alone", bare, 0.7, *both(add_alone)),
                row(
                    "ADD + DEL with 100 UDP ports", bare, 0.1, *both(add_and_del, runtime=ports(100, "udp")), rounds=few
                ),
                row("ADD with 1,000 ports", "our ADD with one", 8, thousand, one),
                row("DEL with the netns gone", "the stock DEL, which leaks", 1.35, *both(del_when_gone)),
                row("ADD + DEL: macvlan, and a bridge on host0", bare, 1.5, bridged, pair),
                row("ADD + DEL: macvlan with the default hostLink", "the bare pair above", 1.7, linked, pair),
                row(
                    "ADD in chained mode",
                    "importing orjson and subprocess",
                    1.35,
                    partial(chained_add, lab),
                    partial(interpreter, lab),
                ),
            ]
        )


def plant_leaks(count):
    """Write the masquerade rules that bridge leaves, for `count` containers.

    Returns each container's jump, as iptables' arguments, and its chain.
    """
    lines, leaks = [], []
    for number in range(count):
        container_id = hashlib.sha256(f"leak {number}".encode()).hexdigest()
        chain = "CNI-" + hashlib.sha512(f"net{container_id}".encode()).hexdigest()[:24]
        source, comment = (f"10.88.{number // 250 + 1}.{number % 250 + 1}/32", f'name: "net" id: "{container_id}"')
        mark = '-m comment --comment "{}"'.format(comment.replace('"', '\\"'))
        lines += [
            f"-N {chain}",
            f"-A POSTROUTING -s {source} {mark} -j {chain}",
            f"-A {chain} -d 10.88.0.0/16 {mark} -j ACCEPT",
            f"-A {chain} ! -d 224.0.0.0/4 {mark} -j MASQUERADE",
        ]
        leaks.append((["-s", source, "-m", "comment", "--comment", comment, "-j", chain], chain))
    sh("iptables-restore --noflush", stdin="\n".join(["*nat", *lines, "COMMIT\n"]))
    return leaks


def leaks(new_lab, options):
    """Print how much faster `cleanup` removes unrecorded leaks than four iptables calls for each."""
    with new_lab() as lab:
        cleanup = partial(lab.cli, "cleanup", "--network", "net", "--valid", "-", stdin=b"live")

        def one_by_one(planted, prefix):
            for jump, chain in planted:
                for words in (["-S", "POSTROUTING"], ["-D", "POSTROUTING", *jump], ["-F", chain], ["-X", chain]):
                    reply = lab.finish(lab.start([*prefix, "iptables", "-t", "nat", *words]))
            return reply

        def turn(meter, action=None):
            planted = plant_leaks(options.leaks)
            measured = meter(action or partial(one_by_one, planted))
            assert lab.rules() == []
            return measured

        peak = turn(lab.peak_megabytes, cleanup)
        ours = [turn(lab.measure, cleanup).wall for _ in range(3)]
        theirs = turn(lab.measure).wall  # Once: it takes minutes.
        ours = median(ours + [turn(lab.measure, cleanup).wall for _ in range(2)])
    row = (f"cleanup of {options.leaks:,} unrecorded leaks", "four iptables calls each", f"{ours:,.0f} / {theirs:,.0f}")
    print_table(
        ("Work", "Against", "Median ms", "Faster by", "Target", "Peak MB"),
        [(*row, f"{theirs / ours:.0f}x", "50x", f"{peak:.1f}")],
    )


def burst(new_lab, options):
    """Print how long 100 ADDs take, 16 at a time, wrapped and bare."""

    def turn(conflist):
        with new_lab() as lab:
            lab.attached(conflist, runtime=ports(1, first=8080))
            starts = [partial(lab.add, conflist, lab.container(), runtime=ports(1, first=9000 + n)) for n in range(100)]
            began = time.perf_counter()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda start: start().ok(), starts))
            return (time.perf_counter() - began) * 1e3

    ours, theirs = map(median, zip(*([turn(wrapped(*NOMAD)), turn(stock(*NOMAD))] for _ in range(3)), strict=True))
    row = ("100 ADDs, 16 at a time", "the same plugins, bare", f"{ours:,.0f} / {theirs:,.0f}", f"{ours / theirs:.2f}x")
    print_table(("Work", "Against", "Median ms", "Ratio", "Target"), [(*row, "0.5x")])
