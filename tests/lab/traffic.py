"""Real TCP and UDP between the lab's own namespaces. A netns of None is the host."""

import select
import socket
import threading
from contextlib import suppress

from .host import sh
from .namespaces import inside

_KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}
_IP_PKTINFO = 8
IPSEC_PEER = "192.168.50.66"


def open_socket(netns, address, protocol):
    """A new "tcp" or "udp" socket in a netns, of the IP family that `address` has."""
    with inside(netns):
        return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, _KINDS[protocol])


def _without_interface(level, packet_info):
    """A datagram's in_pktinfo or in6_pktinfo with the interface index zeroed, so that the reply is routed as usual."""
    if level == socket.IPPROTO_IP:
        return bytes(4) + packet_info[4:]
    return packet_info[:16] + bytes(4)


class Servers:
    """TCP and UDP servers that answer every message with the address that it came from, and note it in `heard`."""

    def __init__(self):
        self._bell, self._rung = socket.socketpair()  # It wakes the thread. Polling would take much of a guest's core.
        self._sockets = [self._rung]
        self.heard = []
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def listen(self, netns, port, addresses=("0.0.0.0", "::")):
        """Serve `port` on these addresses of a netns, for TCP and UDP."""
        for address, protocol in ((address, protocol) for address in addresses for protocol in _KINDS):
            endpoint = open_socket(netns, address, protocol)
            if ":" in address:
                endpoint.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            if protocol == "udp":  # So that a reply can come from the address that was asked.
                if ":" in address:
                    endpoint.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
                else:
                    endpoint.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
            endpoint.bind((address, port))
            if protocol == "tcp":
                endpoint.listen()
            self._sockets.append(endpoint)
        self._bell.send(b"!")

    def close(self):
        """Stop serving, and close every socket."""
        self._bell.close()
        self._thread.join()
        for endpoint in self._sockets:
            endpoint.close()

    def _serve(self):
        """Answer on all sockets until `close` is called. This is the thread's body."""
        while True:
            for endpoint in select.select(list(self._sockets), [], [])[0]:
                if endpoint is not self._rung:
                    with suppress(OSError):  # The client has gone, or there is no route back to it.
                        self._answer(endpoint)
                elif not endpoint.recv(100):
                    return

    def _answer(self, endpoint):
        """Handle a socket that is readable: answer its message, accept its client, or close it at its end."""
        if endpoint.type == socket.SOCK_DGRAM:
            data, info, _, peer = endpoint.recvmsg(100, 100)
            self.heard.append(data)
            any_link = [(level, kind, _without_interface(level, value)) for level, kind, value in info]
            endpoint.sendmsg([peer[0].encode()], any_link, 0, peer)
        elif endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._sockets.append(endpoint.accept()[0])
        elif data := endpoint.recv(100):
            self.heard.append(data)
            endpoint.send(endpoint.getpeername()[0].encode())
        else:
            self._sockets.remove(endpoint)
            endpoint.close()


def ask(netns, address, port, protocol="tcp", source=None, message=b"?", timeout=10):
    """Send one message from a netns.

    Returns the address that the server saw it come from, or None without an answer.
    """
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
    """Ask a server by TCP and by UDP, and return the client address that it saw, or None. Both must agree."""
    tcp, udp = (ask(netns, address, port, protocol, **keys) for protocol in _KINDS)
    assert tcp == udp, f"{address} port {port}: TCP gave {tcp}, UDP gave {udp}"
    return tcp


def is_refused(servers, netns, address, port, **keys):
    """Whether neither protocol gets an answer, and not even a one-way datagram arrives."""
    message = f"refused? {len(servers.heard)}".encode()
    answers = [ask(netns, address, port, protocol, message=message, timeout=0.2, **keys) for protocol in _KINDS]
    return answers == [None, None] and message not in servers.heard


def pings(netns, address):
    """Whether a ping from a netns to the address is answered within a second."""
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
