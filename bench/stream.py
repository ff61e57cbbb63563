"""One TCP stream in each direction over a host link, for comparing two hosts."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from bench.measure import print_table
from tests.lab.conflists import PORTMAP, macvlan, ports, wrapped
from tests.lab.host import sysctl
from tests.lab.traffic import open_socket

LINKED = wrapped(macvlan(), PORTMAP, hostLink={"allow": ["8500/tcp"]})
CHUNK, CHUNKS = 1 << 16, 1 << 13


def connect(stack, client_netns, dialled, server_netns, port):
    """Open a TCP connection between two namespaces, and return the client's socket and the server's.

    The client dials the address and port `dialled`, and the server listens on `port`. `stack` closes both.
    """
    with open_socket(server_netns, dialled[0], "tcp") as listener:
        listener.bind(("0.0.0.0", port))
        listener.listen()
        client = stack.enter_context(open_socket(client_netns, dialled[0], "tcp"))
        client.connect(dialled)
        return client, stack.enter_context(listener.accept()[0])


def connections(stack, lab, conflist=LINKED, **env):
    """Attach a container with a host link, and return a connection for each way over it, by title."""
    sysctl("net.ipv4.ip_forward", 1)
    container = lab.attached(conflist, runtime=ports(8080), **env)
    return {
        "Container to host": connect(stack, container.netns, ("169.254.1.1", 8500), None, 8500),
        "Host to container": connect(stack, None, (container.addresses()[0], 81), container.netns, 81),
        "LAN to a host port": connect(stack, lab.lan.netns, ("192.168.50.1", 8080), container.netns, 80),
    }


def gigabits(client, server):
    """Send 512 MiB over a connection, and return the speed in Gbit/s."""
    chunk, buffer = bytes(CHUNK), bytearray(CHUNK * 16)
    with ThreadPoolExecutor(1) as pool:
        began = time.perf_counter()
        receiving = pool.submit(lambda: [server.recv_into(buffer, 0, socket.MSG_WAITALL) for _ in range(CHUNKS // 16)])
        for _ in range(CHUNKS):
            client.sendall(chunk)
        return sum(receiving.result()) * 8e-9 / (time.perf_counter() - began)


def print_speeds(title, ours, theirs, count):
    """Print the speeds of two hosts' connections, measured in `count` turns, and their ratios."""
    rows = []
    for way in ours:
        rounds = []
        for number in range(count):  # Each goes first as often as the other.
            if number % 2 == 0:
                our_speed = gigabits(*ours[way])
                their_speed = gigabits(*theirs[way])
            else:
                their_speed = gigabits(*theirs[way])
                our_speed = gigabits(*ours[way])
            rounds.append((our_speed, their_speed))
        speeds = "{:.1f} / {:.1f}".format(*map(median, zip(*rounds, strict=True)))
        rows.append((way, speeds, f"{median(new / old for new, old in rounds):.2f}x"))
    print_table(("One TCP stream", f"Gbit/s, {title}", "Ratio"), rows)
