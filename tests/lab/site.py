"""A site for host links: a stateful router, two VLANs, a management network and a network behind the host.

    host lan0  192.168.50.1 ─┐
    host lan1  (no address) ─┼─ router, .254 on each; it also holds `remote`, and refuses to forward port 81
    host mgmt0 10.1.0.1 ─────┘  the host's default route
    host back0 10.9.0.1 ─────── behind, .2

IPv6 is laid out alike. Every address is in one of the test's own namespaces.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

from .conflists import PORTMAP, bridge, macvlan, ports, stock, wrapped
from .host import sh, sysctl
from .traffic import ask

BACKENDS = ("nft", "legacy")  # Of iptables, which the stock plugins and the host's own firewall use.
OPEN = {"allow": "any"}
V4 = SimpleNamespace(
    index=0,
    iptables="iptables",
    fixed="169.254.1.1",
    host="192.168.50.1",
    lan="192.168.50.254",
    mgmt="10.1.0.1",
    gateway="10.1.0.254",
    behind="10.9.0.2",
    remote="172.20.0.9",
    spoofed="192.168.50.77",
)
V6 = SimpleNamespace(
    index=1,
    iptables="ip6tables",
    fixed="fd63:6e69:6f72::1",
    host="fd00:50::1",
    lan="fd00:50::254",
    mgmt="fd00:1::1",
    gateway="fd00:1::254",
    behind="fd00:9::2",
    remote="fd00:20::9",
    spoofed="fd00:50::77",
)
FAMILIES = (V4, V6)
BEHIND = ["10.9.0.0/24", "fd00:9::/64"]
BRIDGE = ["10.88.0.0/16", "fd00:88::/64"]
_ROUTER = """table inet router { chain forward { type filter hook forward priority 0;
ct state invalid drop; ct state new meta l4proto tcp tcp flags != syn drop; th dport 81 drop; }; }"""


def both(*numbers):
    """Each of these ports for both protocols, in the form "80/tcp" and "80/udp"."""
    return [f"{number}/{protocol}" for number in numbers for protocol in ("tcp", "udp")]


def batch(netns, *commands):
    """Run several `ip` commands, given without the word `ip`, in a netns. None is the host."""
    sh("ip -batch -", netns=netns, stdin="\n".join(commands))


def routed_macvlan():
    """A dual-stack macvlan config for lan1, the VLAN where the host has no address."""
    ranges = [
        [{"subnet": "10.61.0.0/24", "gateway": "10.61.0.254"}],
        [{"subnet": "fd00:61::/64", "gateway": "fd00:61::254"}],
    ]
    plugin = macvlan(dual=True, master="lan1")
    return {**plugin, "ipam": {**plugin["ipam"], "ranges": ranges}}


class Flow(NamedTuple):
    """Traffic to try, from a container, or from the host if `client` is None."""

    client: object
    address: str
    port: int
    source: str | None = None
    protocols: tuple = ("tcp", "udp")


class Site:
    """The networks that this file's comment draws, built around a lab. `strict` turns reverse path filtering on."""

    def __init__(self, lab, servers, backend="nft", strict=True):
        self.lab, self.servers, self.router, self.strict = lab, servers, lab.lan, strict
        self._messages = itertools.count()
        lab.use_backend(backend)
        self.behind = lab.uplink("back0", ("10.9.0.1/24", "fd00:9::1/64"), ("10.9.0.2/24", "fd00:9::2/64"))
        batch(self.behind.netns, "route add default via 10.9.0.1", "route add default via fd00:9::1")
        batch(
            None,
            *(f"link add {name} up type veth peer name {name} netns {self.router.name}" for name in ("lan1", "mgmt0")),
            *(f"addr add {address} dev mgmt0" for address in ("10.1.0.1/24", "fd00:1::1/64")),
            *(f"route add default via {net.gateway}" for net in FAMILIES),
        )
        batch(
            self.router.netns,
            *(f"link set {name} up" for name in ("lan1", "mgmt0")),
            *(f"addr add {address} dev mgmt0" for address in ("10.1.0.254/24", "fd00:1::254/64")),
            *(f"addr add {address} dev lan1" for address in ("10.61.0.254/24", "fd00:61::254/64")),
            *(f"addr add {net.remote} dev lo" for net in FAMILIES),
        )
        self.router.sh("nft -f -", stdin=_ROUTER)
        for netns in (None, self.router.netns):
            for key in ("ipv4.ip_forward", "ipv6.conf.all.forwarding", "ipv4.conf.all.arp_ignore"):
                sysctl(f"net.{key}", 1, netns)
        self._filter_reverse_paths(None)

    def _filter_reverse_paths(self, netns):
        """Turn strict reverse path filtering on in a netns if the site is strict, and off if not."""
        for scope in ("all", "default"):
            sysctl(f"net.ipv4.conf.{scope}.rp_filter", int(self.strict), netns)

    def conflist(self, link, routed=False, portmap=PORTMAP, name=None):
        """A wrapped macvlan and portmap with `link` as its hostLink, or with none. `routed` puts it on lan1."""
        keys = {} if link is None else {"hostLink": link}
        plugin = routed_macvlan() if routed else macvlan(dual=True)
        return wrapped(plugin, portmap, name=name or ("routed" if routed else "net"), **keys)

    def attach(self, link, host_port=None, **keys):
        """Start a macvlan container that serves ports 80 and 81, with `link` as its hostLink unless that is None."""
        return self.start(self.conflist(link, **keys), host_port)

    def on_bridge(self, host_port=None):
        """Start a container on an unwrapped bridge network. It serves ports 80 and 81."""
        return self.start(stock(bridge(dual=True, default=True), PORTMAP, name="bridge"), host_port)

    def start(self, conflist, host_port=None):
        """ADD a new container that serves ports 80 and 81, and return it. `host_port` is mapped to its port 80."""
        container = self.lab.container()
        self._filter_reverse_paths(container.netns)
        sysctl("net.ipv4.conf.all.arp_ignore", 1, container.netns)
        container.conflist = conflist
        container.result = self.lab.add(conflist, container, runtime=host_port and ports(host_port)).ok()
        container.ip = [entry["address"].partition("/")[0] for entry in container.result["ips"]]
        container.host_end = container.result["interfaces"][-1]["name"]
        self.listen(container, 80, 81)
        return container

    def listen(self, container, *numbers):
        """Serve these ports, for TCP and UDP, in the container, or on the host if that is None."""
        for port in numbers:
            self.servers.listen(container and container.netns, port)

    def observe(self, flows, patient=(), timeout=0.4):
        """Try all the flows at once, and return what became of each, by flow and protocol.

        That is the client address that the server saw, "one way" if only the answer was lost, or None. The flows in
        `patient` get 10 seconds instead of `timeout`.
        """

        def dial(flow, protocol, message):
            seconds = 10 if flow in patient else timeout
            netns = flow.client and flow.client.netns
            return ask(netns, flow.address, flow.port, protocol, flow.source, message, seconds)

        calls = [(flow, protocol, b"%d" % next(self._messages)) for flow in flows for protocol in flow.protocols]
        with ThreadPoolExecutor(len(calls)) as pool:
            answers = list(pool.map(dial, *zip(*calls, strict=True)))
        return {
            (flow, protocol): answer or ("one way" if message in self.servers.heard else None)
            for (flow, protocol, message), answer in zip(calls, answers, strict=True)
        }

    def expect(self, *makers):
        """Try flows in both IP families, and assert that each gets through or is refused as expected.

        Each maker is given V4 or V6. It returns flows, each with the client that the server must see, or None if
        refused.
        """
        wanted = {flow: seen for net in FAMILIES for maker in makers for flow, seen in maker(net).items()}
        observed = self.observe(wanted, patient={flow for flow, seen in wanted.items() if seen})
        wrong = [
            f"{getattr(flow.client, 'name', 'host')} to {flow[1:4]} {protocol}: {seen}, not {wanted[flow]}"
            for (flow, protocol), seen in observed.items()
            if seen != wanted[flow]
        ]
        assert not wrong, "\n".join(wrong)
