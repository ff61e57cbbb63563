"""The fault matrix: chains, and what can have happened by the time of DEL.

A situation does the harm and sends the DEL. It returns the replies that must be successes.
"""

import json
import subprocess
from pathlib import Path

from tests.lab.conflists import (
    BANDWIDTH,
    FIREWALL,
    PORTMAP,
    TUNING,
    bridge,
    macvlan,
    native,
    ports,
    ptp,
    scripted,
    stock,
    wrapped,
)
from tests.lab.host import sh, sysctl
from tests.lab.traffic import ask

CHAINS = {
    "nomad": (bridge(dual=True), PORTMAP, FIREWALL),
    "ptp": (ptp(dual=True),),
    "full": (bridge(dual=True, macspoofchk=True), TUNING, PORTMAP, FIREWALL, BANDWIDTH),
    "macvlan": (macvlan(dual=True), TUNING),
    "hostlink": (macvlan(dual=True), PORTMAP, FIREWALL),
    "hostlink-full": (macvlan(dual=True), PORTMAP),
}
_FULL_LINK = {"services": {"53/udp": "127.0.0.1:8600"}, "from": ["10.88.0.0/16"], "clientAddress": "keep"}
# The host links of the container and of the others. Where they differ, the container's rules are its own.
LINKS = {
    "hostlink": ({"allow": ["53/udp"]}, {"allow": ["53/udp"]}),
    "hostlink-full": (_FULL_LINK, {}),
}
SITUATIONS = {}


def situation(function):
    SITUATIONS[function.__name__] = function
    return function


class Cell:
    """One container beside a bystander. A scripted plugin ends each chain, and does nothing unless told to."""

    def __init__(self, lab, backend, chain, wrap, on_nftables):
        self.lab = lab
        self.backend = backend
        lab.use_backend(backend)
        sysctl("net.netfilter.nf_conntrack_udp_timeout", 600)
        plugins = (*(native(*CHAINS[chain]) if on_nftables else CHAINS[chain]), scripted())
        self.conflist = self.of_others = wrapped(*plugins) if wrap else stock(*plugins)
        if chain in LINKS:
            self.conflist, self.of_others = (wrapped(*plugins, hostLink=link) for link in LINKS[chain])
        self.bystanders = [lab.attached(self.of_others, runtime=ports(8080))]
        self.before = self.view()
        self.container = lab.container()

    def view(self):
        flows = [
            line
            for family in ("ipv4", "ipv6")
            for line in sh(f"conntrack -L -p udp --dport 8081 -f {family}").splitlines()
        ]
        inside = [f"{one.name} {one.links()} {one.links() and one.addresses()}" for one in self.bystanders]
        return sorted(
            self.lab.state() + inside + [f"flow {line.split()[3:7]}" for line in flows if "sport=80 " in line]
        )

    def add(self):
        self.lab.add(self.conflist, self.container, runtime=ports(8081)).ok()
        for address in ("192.168.50.1", "fd00:50::1"):
            ask(self.lab.lan.netns, address, 8081, "udp", timeout=0.05)
        return self.container

    def delete(self, **keys):
        return self.lab.delete(self.conflist, self.container, **keys)

    def admit(self, newcomer, **keys):
        """Another container arrives, and from then on must be unharmed too."""
        earlier = self.view()
        self.lab.add(self.of_others, newcomer, runtime=ports(8082), **keys).ok()
        self.bystanders.append(newcomer)
        arrived = self.view()
        for item in earlier:
            if item in arrived:
                arrived.remove(item)
        self.before = sorted(self.before + arrived)


@situation
def clean(cell):
    cell.add()
    return [cell.delete()]


@situation
def netns_gone(cell):
    cell.add().destroy()
    return [cell.delete(), cell.delete(previous=None)]


@situation
def netns_variable_empty(cell):
    cell.add().destroy()
    return [cell.delete(CNI_NETNS="")]


@situation
def netns_variable_empty_but_netns_alive(cell):
    cell.add()
    reply = cell.delete(CNI_NETNS="")
    assert cell.container.links() == []
    return [reply]


@situation
def empty_file_at_the_path(cell):
    cell.add().destroy()
    Path(cell.container.netns).touch()
    return [cell.delete()]


@situation
def no_prev_result(cell):
    cell.add()
    return [cell.delete(previous=None)]


@situation
def failed_add(cell):
    cell.lab.script(ADD={"exit": 1})
    assert cell.lab.add(cell.conflist, cell.container, runtime=ports(8081)).status == 1
    return [cell.delete(runtime=ports(8081))]


@situation
def no_runtime_config(cell):
    cell.add()
    return [cell.delete(runtime=None)]


@situation
def interface_deleted(cell):
    cell.add().sh("ip link del eth0")
    return [cell.delete()]


@situation
def path_reused(cell):
    cell.add().destroy()
    cell.admit(cell.lab.container(name=cell.container.name))
    return [cell.delete()]


@situation
def one_plugin_fails(cell):
    cell.add()
    cell.lab.script(DEL={"exit": 1, "stdout": {"code": 100, "msg": "not today"}})
    assert cell.delete().json["code"] == 100
    # All else has gone already, and the record is kept for a later DEL.
    assert [item for item in cell.view() if cell.container.id not in item or "/cni-order/" not in item] == cell.before
    cell.lab.script()
    return [cell.delete()]


@situation
def gc_only(cell):
    cell.add().destroy()
    return [cell.lab.gc(cell.conflist, cell.bystanders)]


@situation
def path_gone_but_netns_held_open(cell):
    with open(cell.add().netns) as held:
        cell.container.destroy(wait=False)
        reply = cell.delete()
        cell.after = cell.view()
        links = json.loads(
            subprocess.check_output(
                ["nsenter", f"--net=/proc/self/fd/{held.fileno()}", "ip", "-j", "link"], pass_fds=[held.fileno()]
            )
        )
        assert "host0" not in [link["ifname"] for link in links]
    return [reply]


@situation
def back_end_switched(cell):
    cell.add()
    cell.lab.use_backend({"nft": "legacy", "legacy": "nft"}[cell.backend])
    return [cell.delete()]


@situation
def late_del_after_the_address_was_leased_again(cell):
    address = cell.add().addresses()[0]
    first = cell.delete()
    cell.container.destroy()
    cell.admit(cell.lab.container(), CNI_ARGS=f"IgnoreUnknown=1;IP={address}")
    return [first, cell.delete()]


def run(lab, chain, name, backend="nft", wrap=True, on_nftables=False):
    """The replies, what is there and shouldn't be, and what should be and isn't."""
    cell = Cell(lab, backend, chain, wrap, on_nftables)
    replies = SITUATIONS[name](cell)
    left, lost = list(getattr(cell, "after", None) or cell.view()), []
    for item in cell.before:
        left.remove(item) if item in left else lost.append(item)
    return replies, left, lost
