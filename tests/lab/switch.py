"""A LAN of several machines: the lab's router becomes a switch, to which other nodes and plain machines connect."""

import itertools
import json
import os
import select
import socket
import threading
from contextlib import ExitStack, contextmanager

from .host import Container, Lab, sh, wait_until
from .namespaces import go_to, inside, this_host, throwaway_host
from .site import batch

_ETH_P_ALL = 3
_ARP, _IPV6 = b"\x08\x06", b"\x86\xdd"


def mac_of(netns, ifname="eth0"):
    """The MAC of an interface in a netns. None is the host."""
    return json.loads(sh(f"ip -j link show {ifname}", netns=netns))[0]["address"]


class Switch:
    """Puts a bridge in the netns at the far end of the lab's lan0, with the gateway's addresses. Close it afterwards.

    `netns` is a path to that netns which holds on every node.
    """

    def __init__(self, lab):
        self._stack = ExitStack()
        self._numbers = itertools.count(2)
        self.netns = self.path_for_all(lab.lan.netns)
        self.first = Node(lab, self._stack)
        batch(
            self.netns,
            "link add name switch address 02:00:00:00:00:fe up type bridge mcast_snooping 0",
            "addr flush dev wire scope global",
            "link set wire master switch",
            "addr add 192.168.50.254/24 dev switch",
            "addr add fd00:50::254/64 dev switch",
        )
        self._wait_for_port("wire", None, "lan0")

    def close(self):
        self._stack.close()

    def path_for_all(self, netns):
        """A path to a netns of the present node which holds on the other nodes too."""
        return f"/proc/{os.getpid()}/fd/{self._stack.enter_context(open(netns)).fileno()}"

    def machine(self, *addresses):
        """Connect a new netns with these addresses on its eth0, and return it as a Container of the present node."""
        number = next(self._numbers)
        machine = Container("", f"machine{number}")
        self._connect(machine.netns, "eth0", number, addresses)
        return machine

    def node(self):
        """Connect a new node by its lan0, and return it. Its addresses end in .2, .3 and so on."""
        number = next(self._numbers)
        with self.first.entered():
            self._stack.enter_context(throwaway_host())
            lab = type(self.first.lab)(self.first.lab.executable)
            self._stack.callback(lab.close)
            sh("ip link del lan0")
            lab.lan.netns = self.netns
            self._connect(None, "lan0", number, (f"192.168.50.{number}/24", f"fd00:50::{number}/64"))
            return Node(lab, self._stack)

    def _connect(self, netns, ifname, number, addresses):
        """Give a netns an interface with these addresses, whose far end is a port of the switch."""
        port = f"port{number}"
        sh(f"ip link add name {ifname} up type veth peer name {port} netns {self.netns}", netns=netns)
        batch(netns, *(f"addr add {address} dev {ifname}" for address in addresses))
        sh(f"ip link set {port} master switch up", netns=self.netns)
        self._wait_for_port(port, netns, ifname)

    def _wait_for_port(self, port, netns, ifname):
        """Wait until the switch forwards on a port, and IPv6 works on the interface at its other end."""
        wait_until(lambda: "forwarding" in sh(f"bridge link show dev {port}", netns=self.netns))
        wait_until(lambda: "fe80" in sh(f"ip -6 addr show {ifname} -tentative", netns=netns))

    def listener(self, netns=None, ifname="switch"):
        """Start a Listener on an interface, by default the switch's own, and return it."""
        return self._stack.enter_context(Listener(netns or self.netns, ifname))


class Node:
    """A lab, and the namespaces in which it is the host."""

    def __init__(self, lab: Lab, stack):
        self.lab = lab
        self.host = this_host()
        for fd in self.host:
            stack.callback(os.close, fd)

    @contextmanager
    def entered(self):
        """Run the block on this node, and give it the node's lab."""
        before = this_host()
        go_to(self.host)
        try:
            yield self.lab
        finally:
            go_to(before)
            for fd in before:
                os.close(fd)


class Listener:
    """Hears all ARP and neighbour discovery on an interface, and answers ARP in others' place if it is told to.

    `questions` has each address that was asked for, and `claims` each MAC that was given for an address, by address.
    `answer(address, destination)` may return the MAC to give for an address and the MAC to send that from.
    """

    def __init__(self, netns, ifname):
        self.questions, self.claims = [], {}
        self.answer = lambda address, destination: None
        sh(f"ip link set {ifname} promisc on", netns=netns)
        with inside(netns):
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._socket.bind((ifname, _ETH_P_ALL))
        self._bell, self._rung = socket.socketpair()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._bell.close()
        self._thread.join()
        self._rung.close()
        self._socket.close()

    def _serve(self):
        """Handle each frame until the bell is closed. This is the thread's body."""
        while self._socket in select.select([self._socket, self._rung], [], [])[0]:
            frame = self._socket.recv(200)
            if frame[12:14] == _ARP:
                self._hear_arp(frame)
            elif frame[12:14] == _IPV6 and frame[20] == socket.IPPROTO_ICMPV6:
                source, target = frame[22:38], frame[62:78]
                if frame[54] == 135:
                    self.questions.append(socket.inet_ntop(socket.AF_INET6, target))
                if frame[54] in (135, 136):
                    claimed = socket.inet_ntop(socket.AF_INET6, source if frame[54] == 135 else target)
                    self.claims.setdefault(claimed, []).append(frame[6:12].hex(":"))

    def _hear_arp(self, frame):
        """Note an ARP message, and answer it if it is a question that `answer` has an answer to."""
        sender, target = frame[22:32], frame[38:42]
        self.claims.setdefault(socket.inet_ntoa(sender[6:]), []).append(sender[:6].hex(":"))
        if frame[21] != 1 or sender[6:] == target:
            return
        self.questions.append(socket.inet_ntoa(target))
        if macs := self.answer(socket.inet_ntoa(target), frame[:6].hex(":")):
            given, source = (bytes.fromhex(mac.replace(":", "")) for mac in macs)
            self._socket.send(sender[:6] + source + frame[12:21] + b"\x02" + given + target + sender)
