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
    """Register a function as a situation of the matrix, under its name."""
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
        self.after = None  # The view to judge, if the situation must take it before it ends.
        self.container = lab.container()

    def view(self):
        """The host's state, the bystanders' interfaces, and the UDP flows to the container's host port, as lines."""
        flows = [
            line
            for family in ("ipv4", "ipv6")
            for line in sh(f"conntrack -L -p udp --dport 8081 -f {family}").splitlines()
        ]
        inside = [f"{peer.name} {peer.links()} {peer.links() and peer.addresses()}" for peer in self.bystanders]
        return sorted(
            self.lab.state() + inside + [f"flow {line.split()[3:7]}" for line in flows if "sport=80 " in line]
        )

    def add(self):
        """ADD the container, start UDP flows to its host port, and return it."""
        self.lab.add(self.conflist, self.container, runtime=ports(8081)).ok()
        for address in ("192.168.50.1", "fd00:50::1"):
            ask(self.lab.lan.netns, address, 8081, "udp", timeout=0.05)
        return self.container

    def delete(self, **keys):
        """Send the container's DEL, and return the Reply."""
        return self.lab.delete(self.conflist, self.container, **keys)

    def admit(self, newcomer, **keys):
        """ADD another container, which from then on is a bystander and must be unharmed too."""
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
    """An ordinary DEL, of a container that nothing has happened to."""
    cell.add()
    return [cell.delete()]


@situation
def netns_gone(cell):
    """Two DELs after the netns was destroyed, the second without a prevResult."""
    cell.add().destroy()
    return [cell.delete(), cell.delete(previous=None)]


@situation
def netns_variable_empty(cell):
    """A DEL with an empty CNI_NETNS, after the netns was destroyed."""
    cell.add().destroy()
    return [cell.delete(CNI_NETNS="")]


@situation
def netns_variable_empty_but_netns_alive(cell):
    """A DEL with an empty CNI_NETNS, which must still delete the container's interfaces."""
    cell.add()
    reply = cell.delete(CNI_NETNS="")
    assert cell.container.links() == []
    return [reply]


@situation
def empty_file_at_the_path(cell):
    """A DEL after the netns was destroyed, with a plain file left at its path."""
    cell.add().destroy()
    Path(cell.container.netns).touch()
    return [cell.delete()]


@situation
def no_prev_result(cell):
    """A DEL without a prevResult."""
    cell.add()
    return [cell.delete(previous=None)]


@situation
def failed_add(cell):
    """A DEL after an ADD whose last plugin failed."""
    cell.lab.script(ADD={"exit": 1})
    assert cell.lab.add(cell.conflist, cell.container, runtime=ports(8081)).status == 1
    return [cell.delete(runtime=ports(8081))]


@situation
def no_runtime_config(cell):
    """A DEL without the port mappings that the ADD had."""
    cell.add()
    return [cell.delete(runtime=None)]


@situation
def interface_deleted(cell):
    """A DEL after something else has deleted the container's eth0."""
    cell.add().sh("ip link del eth0")
    return [cell.delete()]


@situation
def path_reused(cell):
    """A DEL after the netns was destroyed and another container's has taken its path."""
    cell.add().destroy()
    cell.admit(cell.lab.container(name=cell.container.name))
    return [cell.delete()]


@situation
def one_plugin_fails(cell):
    """A DEL in which one plugin fails, and then a DEL that works."""
    cell.add()
    cell.lab.script(DEL={"exit": 1, "stdout": {"code": 100, "msg": "not today"}})
    assert cell.delete().json["code"] == 100
    # All else has gone already, and the record is kept for a later DEL.
    assert [item for item in cell.view() if cell.container.id not in item or "/cni-order/" not in item] == cell.before
    cell.lab.script()
    return [cell.delete()]


@situation
def gc_only(cell):
    """A GC instead of a DEL, after the netns was destroyed."""
    cell.add().destroy()
    return [cell.lab.gc(cell.conflist, cell.bystanders)]


@situation
def path_gone_but_netns_held_open(cell):
    """A DEL after the netns has lost its path, while an open file keeps it alive."""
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
    """A DEL after `iptables` has come to mean the other back end."""
    cell.add()
    cell.lab.use_backend({"nft": "legacy", "legacy": "nft"}[cell.backend])
    return [cell.delete()]


@situation
def late_del_after_the_address_was_leased_again(cell):
    """A DEL, and a second one after another container has got the same address."""
    address = cell.add().addresses()[0]
    first = cell.delete()
    cell.container.destroy()
    cell.admit(cell.lab.container(), CNI_ARGS=f"IgnoreUnknown=1;IP={address}")
    return [first, cell.delete()]


def run(lab, chain, name, backend="nft", wrap=True, on_nftables=False):
    """Play the situation `name` on one chain of plugins.

    Returns the replies, what is there and shouldn't be, and what should be there and isn't.
    """
    cell = Cell(lab, backend, chain, wrap, on_nftables)
    replies = SITUATIONS[name](cell)
    left = list(cell.after or cell.view())
    lost = []
    for item in cell.before:
        if item in left:
            left.remove(item)
        else:
            lost.append(item)
    return replies, left, lost
