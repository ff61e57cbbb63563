"""Dialling the host's 127.0.0.1 from where it shouldn't be possible."""

from .host import sh, sysctl
from .traffic import open_socket


def aim_at_the_hosts_loopback(netns, gateway):
    """Route 127.0.0.0/8 in `netns` to the host, which it knows as `gateway`.

    Any machine on the LAN can do that, and so can a container with CAP_NET_ADMIN.
    """
    sysctl("net.ipv4.conf.all.route_localnet", 1, netns)
    sh("ip addr flush dev lo", netns=netns)
    sh(f"ip route replace 127.0.0.0/8 via {gateway}", netns=netns)


def forged_datagram_arrives(netns, port):
    """Send a datagram from `netns` that claims to come from 127.0.0.2, to the host's 127.0.0.1.

    Returns whether it arrived.
    """
    sysctl("net.ipv4.ip_nonlocal_bind", 1, netns)
    with open_socket(None, "127.0.0.1", "udp") as server, open_socket(netns, "127.0.0.1", "udp") as client:
        server.bind(("127.0.0.1", port))
        server.settimeout(0.5)
        client.setsockopt(0, 19, 1)  # IP_TRANSPARENT
        client.bind(("127.0.0.2", 0))
        client.sendto(b"?", ("127.0.0.1", port))
        try:
            return bool(server.recv(10))
        except TimeoutError:
            return False
