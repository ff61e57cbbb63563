"""Each piece of work against its baseline."""

import hashlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from bench.measure import print_table
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, macvlan, stock, wrapped
from tests.lab.host import sh

NOMAD = (bridge(default=True), FIREWALL, PORTMAP)
HOST_BRIDGE = bridge(30, ipMasq=False)


def one_port(number):
    return {"portMappings": [{"hostPort": number, "containerPort": 80, "protocol": "tcp"}]}


ONE_PORT = one_port(8080)


def add_and_del(lab, attachments, meter):
    """`attachments` are conflists by ifname."""
    container = lab.container()

    def action(prefix):
        for verb, order in (("ADD", iter), ("DEL", reversed)):
            for ifname, conflist in order(attachments.items()):
                reply = lab.call(verb, conflist, container, ifname, ONE_PORT, prefix=prefix)
                reply.ok()
        return reply

    measured = meter(action)
    container.destroy()
    return measured


def linked(lab, backend, meter):
    """It is the only link, so its rules are written and removed each time."""
    lab.use_backend("legacy" if backend.endswith("legacy") else "nft")
    conflist = wrapped(macvlan(), hostLink={"backend": backend.partition("-")[0]})
    measured = add_and_del(lab, {"eth0": conflist}, meter)
    lab.use_backend("nft")
    return measured


def del_when_gone(lab, conflist, meter):
    container = lab.attached(conflist, runtime=ONE_PORT)
    container.destroy()
    return meter(partial(lab.delete, conflist, container))


def chained_add(lab, meter):
    container = lab.attached(stock(macvlan()))
    measured = meter(partial(lab.add, chained(), container, previous=container.result))
    lab.delete(chained(macvlan()), container).ok()
    container.destroy()
    return measured


def interpreter(lab, meter):
    (release,) = lab.executable.parent.parent.glob("lib/releases/*")
    code = f"import sys; sys.path.append({str(release)!r}); import orjson, subprocess"
    return meter(lambda prefix: lab.finish(lab.start([*prefix, os.path.realpath(sys.executable), "-IS", "-c", code])))


def calls(new_lab, options):
    with new_lab() as lab:
        pair = partial(add_and_del, lab, {"eth0": stock(macvlan()), "host0": stock(HOST_BRIDGE, name="net.host0")})
        work = [
            (
                "ADD in chained mode",
                "importing orjson and subprocess",
                1.35,
                partial(chained_add, lab),
                partial(interpreter, lab),
            ),
            (
                "ADD + DEL: bridge, firewall, portmap",
                "the same plugins, bare",
                0.95,
                partial(add_and_del, lab, {"eth0": wrapped(*NOMAD)}),
                partial(add_and_del, lab, {"eth0": stock(*NOMAD)}),
            ),
            (
                "ADD + DEL: macvlan, and a bridge on host0",
                "the same plugins, bare",
                1.8,
                partial(add_and_del, lab, {"eth0": wrapped(macvlan(), {**HOST_BRIDGE, "ifname": "host0"})}),
                pair,
            ),
            *(
                (
                    f"ADD + DEL: macvlan with hostLink, {name}",
                    "the bare pair above",
                    2.6,
                    partial(linked, lab, name),
                    pair,
                )
                for name in ("iptables-nft", "iptables-legacy", "nftables")
            ),
            (
                "DEL with the netns gone",
                "the stock DEL, which leaks",
                1.35,
                partial(del_when_gone, lab, wrapped(*NOMAD)),
                partial(del_when_gone, lab, stock(*NOMAD)),
            ),
        ]
        rows = []
        for title, against, target, *variants in work:
            peaks = [variant(lab.peak_megabytes) for variant in variants]  # This warms them up too.
            rounds = [[variant(lab.measure).wall for variant in variants] for _ in range(options.rounds)]
            ours, theirs = map(median, zip(*rounds, strict=True))
            times = f"{ours:.0f} / {theirs:.0f}"
            rows.append(
                (title, against, times, f"{ours / theirs:.2f}x", f"{target}x", "{:.1f} / {:.1f}".format(*peaks))
            )
    print_table(("Work", "Against", "Median ms", "Ratio", "Target", "Peak MB"), rows)


def plant_leaks(count):
    """The masquerade rules that bridge leaves. Returns each container's jump, as arguments, and chain."""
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
    def turn(conflist):
        with new_lab() as lab:
            lab.attached(conflist, runtime=ONE_PORT)
            containers = [lab.container() for _ in range(100)]
            began = time.perf_counter()
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda n: lab.add(conflist, containers[n], runtime=one_port(9000 + n)).ok(), range(100)))
            return (time.perf_counter() - began) * 1e3

    ours, theirs = map(median, zip(*([turn(wrapped(*NOMAD)), turn(stock(*NOMAD))] for _ in range(3)), strict=True))
    row = ("100 ADDs, 16 at a time", "the same plugins, bare", f"{ours:,.0f} / {theirs:,.0f}", f"{ours / theirs:.2f}x")
    print_table(("Work", "Against", "Median ms", "Ratio"), [row])
