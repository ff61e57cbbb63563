"""Unwrapped DELs that are timed near a restore: how many fail, and what is left."""

import random
import select
import socket
import time
from statistics import median

from pyroute2.netlink import NETLINK_NETFILTER, nfnetlink
from pyroute2.netlink.marshal import Marshal
from pyroute2.netlink.nfnetlink.nftsocket import NFT_MSG_NEWRULE

from bench.measure import print_table
from bench.ratios import NOMAD
from tests.lab.conflists import ports, stock
from tests.lab.host import sh

UNWRAPPED = stock(*NOMAD)
NEW_RULE = nfnetlink.NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_NEWRULE
SO_RCVBUFFORCE = 33
# A DEL begins at a random moment from EARLIEST to LATEST seconds after the restore is expected.
EARLIEST, LATEST = -0.06, 0.01
BYSTANDERS = 20  # With no others to compare, a repair is too quick for a DEL to get between its looks and its write.
DELS_FOR_ONE_TIMING = 20  # The machine's speed drifts, so the restore is timed again after so many.


def start(lab, number):
    """Attach an unwrapped container with a host port, write its entry in the runtime's cache, and return it."""
    runtime = ports(20000 + number)
    container = lab.attached(UNWRAPPED, f"{number:064x}", runtime=runtime)
    container.entry = lab.cache(UNWRAPPED, container, runtime)
    return container


def firewall_news():
    """A socket that gets the kernel's news of every change to nftables from now on."""
    news = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
    news.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20)
    news.bind((0, 1 << nfnetlink.NFNLGRP_NFTABLES - 1))
    return news


def tells_of_a_restore(news, container):
    """Whether the news has a new rule that names the container. A repair doesn't report one that the DEL has undone."""
    while select.select([news], [], [], 0)[0]:
        data = news.recv(1 << 17)
        for message in Marshal().parse(data):
            body = data[message.offset : message.offset + message.length]
            if message["header"]["type"] == NEW_RULE and container.id.encode() in body:
                return True
    return False


def seconds_until_the_restore(lab, damage):
    """Run the command `damage` and then a repair, and return how long that took to make its first change.

    It is timed by the kernel's news of the change, with no DEL under way.
    """
    sh(damage)
    with firewall_news() as news:
        repairing = lab.start([lab.executable, "repair"])
        assert select.select([news], [], [], 60)[0]
        seconds = time.perf_counter() - repairing.began
    lab.finish(repairing).ok()
    return seconds


def race(lab, damage, dels):
    """Race that many unwrapped DELs, each against the repair of what the command `damage` does.

    Returns how many DELs the restore came before, how many failed, and how many things were left in the end.
    """
    choose, overtaken, failed = random.Random(1), 0, 0
    for number in range(BYSTANDERS):
        start(lab, number)
    lab.cli("adopt", "net").ok()
    before = set(lab.state())
    for number in range(dels):
        container = start(lab, BYSTANDERS + number)
        if number % DELS_FOR_ONE_TIMING == 0:
            delay = median(seconds_until_the_restore(lab, damage) for _ in range(3))
        sh(damage)
        news = firewall_news()
        repairing = lab.start([lab.executable, "repair"])
        time.sleep(max(0, repairing.began + delay + choose.uniform(EARLIEST, LATEST) - time.perf_counter()))
        if lab.delete(UNWRAPPED, container).status:
            failed += 1
            before.add(f"file {container.entry}")  # The runtime keeps it.
        else:
            container.entry.unlink()
        container.destroy()
        lab.finish(repairing)
        with news:
            overtaken += tells_of_a_restore(news, container)
    lab.cli("repair")
    return overtaken, failed, len(set(lab.state()) - before)


def run(new_lab, options):
    """Race DELs against the repair of two kinds of loss, and print the table."""
    rows = []
    for damage in ("iptables -t nat -F CNI-HOSTPORT-DNAT", "iptables -t nat -F"):
        with new_lab() as lab:
            rows.append((f"`{damage}`", options.dels, *race(lab, damage, options.dels), "0 and 0"))
    print_table(("Loss", "DELs", "The restore came first", "Failed", "Rules and leases left", "Target"), rows)
