"""Real TCP and UDP between the lab's own namespaces. A netns of None is the host."""

import select
import socket
import threading
from contextlib import suppress

from .host import sh
from .namespaces import inside

_KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
IPSEC_PEER = "192.168.50.66"


def open_socket(netns, address, protocol):
    with inside(netns):
        return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, _KINDS[protocol])


class Servers:
    """Each answers every message with the address that it came from, and notes it in `heard`."""

    def __init__(self):
        self._bell, self._rung = socket.socketpair()  # It wakes the thread. Polling would take much of a guest's core.
        self._sockets = [self._rung]
        self.heard = []
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def listen(self, netns, port, addresses=("0.0.0.0", "::")):
        for address, protocol in ((address, protocol) for address in addresses for protocol in _KINDS):
            one = open_socket(netns, address, protocol)
            if ":" in address:
                one.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if protocol == "udp":  # So that a reply can come from the address that was asked.
                one.setsockopt(*((socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO) if ":" in address else (0, 8)), 1)
            one.bind((address, port))
            if protocol == "tcp":
                one.listen()
            self._sockets.append(one)
        self._bell.send(b"!")

    def close(self):
        self._bell.close()
        self._thread.join()
        for one in self._sockets:
            one.close()

    def _serve(self):
        while True:
            for one in select.select(list(self._sockets), [], [])[0]:
                if one is not self._rung:
                    with suppress(OSError):  # The client has gone, or there is no route back to it.
                        self._answer(one)
                elif not one.recv(100):
                    return

    def _answer(self, one):
        if one.type == socket.SOCK_DGRAM:
            data, info, _, peer = one.recvmsg(100, 100)
            self.heard.append(data)
            any_link = [(l, k, bytes(4) + v[4:] if l == 0 else v[:16] + bytes(4)) for l, k, v in info]  # noqa: E741
            one.sendmsg([peer[0].encode()], any_link, 0, peer)
        elif one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._sockets.append(one.accept()[0])
        elif data := one.recv(100):
            self.heard.append(data)
            one.send(one.getpeername()[0].encode())
        else:
            self._sockets.remove(one)
            one.close()


def ask(netns, address, port, protocol="tcp", source=None, message=b"?", timeout=10):
    """The address that the server saw us come from, or None if there was no answer."""
    with open_socket(netns, address, protocol) as client:
        client.settimeout(timeout)
        if source:
            client.bind((source, 0))
        try:
            client.connect((address, port))
            client.send(message)
            return client.recv(100).decode()
        except OSError:
            return None


def reaches(netns, address, port, **keys):
    """The address that the server sees, which must be the same for TCP and UDP."""
    tcp, udp = (ask(netns, address, port, protocol, **keys) for protocol in _KINDS)
    assert tcp == udp, f"{address} port {port}: TCP gave {tcp}, UDP gave {udp}"
    return tcp


def is_refused(servers, netns, address, port, **keys):
    """Whether neither protocol gets an answer, and not even a one-way datagram arrives."""
    message = f"refused? {len(servers.heard)}".encode()
    answers = [ask(netns, address, port, protocol, message=message, timeout=0.2, **keys) for protocol in _KINDS]
    return answers == [None, None] and message not in servers.heard


def pings(netns, address):
    family, protocol, request = (socket.AF_INET6, 58, 128) if ":" in address else (socket.AF_INET, 1, 8)
    with inside(netns):
        with open("/proc/sys/net/ipv4/ping_group_range", "w") as groups:
            groups.write("0 0")
        client = socket.socket(family, socket.SOCK_DGRAM, protocol)
    with client:
        client.sendto(bytes([request]) + bytes(7), (address, 0))
        return bool(select.select([client], [], [], 1)[0])


def pass_ipsec(priority):
    """Give the host IPsec policies: some that let everything in unencrypted, and one that wants ESP from a peer."""
    commands = [
        f"xfrm policy add src {anywhere} dst {anywhere} dir {direction} action allow priority {priority}"
        for anywhere in ("0.0.0.0/0", "::/0")
        for direction in ("in", "fwd")
    ]
    commands.insert(0, f"xfrm policy add src {IPSEC_PEER} dst 0.0.0.0/0 dir in tmpl proto esp mode transport")
    sh("ip -batch -", stdin="\n".join(commands))
