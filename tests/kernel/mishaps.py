"""One container on each kind of network, the packets that should get through to it, and what can happen to its host."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.lab import dhcp
from tests.lab.conflists import FIREWALL, PORTMAP, bridge, chained, ipam, macvlan, ports, ptp, stock, wrapped
from tests.lab.host import HOME, saved, sh, wait_until
from tests.lab.processes import KILLED, killing_at, run_task
from tests.lab.reloads import flush
from tests.lab.site import FAMILIES, Flow, batch

_BRIDGED = (bridge(dual=True, default=True, hairpinMode=True), FIREWALL, PORTMAP)
_LINK = {"allow": ["8500/tcp", "8500/udp"]}


class Network(NamedTuple):
    """A conflist, and the parts that its container's path has on the host."""

    conflist: dict
    parts: set


NETWORKS = {
    "bridge": Network(wrapped(*_BRIDGED), {"bridge", "veth", "ipv6"}),
    "ptp": Network(wrapped(ptp(ipam=ipam(89, dual=True, default=True)), FIREWALL, PORTMAP), {"veth", "ipv6"}),
    "macvlan": Network(wrapped(macvlan(dual=True), PORTMAP, hostLink=_LINK), {"master", "link", "ipv6"}),
    "dhcp": Network(wrapped(macvlan(ipam={"type": "dhcp"}), PORTMAP, hostLink=_LINK), {"master", "link", "dhcp"}),
    "chained": Network(chained(*_BRIDGED), {"bridge", "veth", "ipv6"}),
    "adopted": Network(stock(*_BRIDGED), {"bridge", "veth", "ipv6"}),
}


class Scene:
    """A site with one container, which runs a task, serves port 80 and has the host port 8080."""

    def __init__(self, site, network):
        self.site = site
        self.lab = site.lab
        self.conflist, self.parts = NETWORKS[network]
        self._plugins = _own_plugins(self.lab)
        if "dhcp" in self.parts:
            self.dhcp_server, self.dhcp_daemon = dhcp.serve_dhcp(self.lab, self.lab.plugins)
        self.container = site.start(self.conflist, 8080)
        self.lab.cache(self.conflist, self.container, ports(8080))
        run_task(self.lab, self.container)
        if network == "adopted":
            self.lab.cli("adopt", "net").ok()
        site.listen(site.router, 80)
        on_host = [interface["name"] for interface in self.container.result["interfaces"] if "sandbox" not in interface]
        self.veth = on_host[-1]  # A stock plugin's, or the host link's.
        self.gateway = on_host[0]  # The interface by which the host reaches the container.

    def doctor(self):
        """Run `doctor --json` on the scene's conflist, and return its Reply."""
        (HOME / "net.d").mkdir(exist_ok=True)
        saved(self.conflist).replace(HOME / "net.d/net.conflist")
        return self.lab.cli("doctor", "--json", "--conf-dir", HOME / "net.d")

    @property
    def probes(self):
        """The traffic that is to get through, by a name: from the LAN, from the host and from the container."""
        container, router = self.container, self.site.router
        probes = {"the host to its own host port": Flow(None, "127.0.0.1", 8080)}
        for net, address in zip(FAMILIES, container.ip, strict=False):
            of_family = {
                "the LAN to the host port": Flow(router, net.mgmt, 8080),
                "the host to the container": Flow(None, address, 80),
                "the container to the host": Flow(container, net.fixed if "link" in self.parts else net.mgmt, 8500),
                "the container to the outside": Flow(container, net.remote, 80),
            }
            if "master" in self.parts:
                of_family["the LAN to the container"] = Flow(router, address, 80)
            else:
                of_family["the container to its own host port"] = Flow(container, net.mgmt, 8080, protocols=("tcp",))
            probes |= {f"{name}, {address}": flow for name, flow in of_family.items()}
        return probes

    def failing_probes(self, timeout=0.4):
        """The names of the probes that get no answer within `timeout` seconds."""
        probes = self.probes
        observed = self.site.observe(probes.values(), timeout=timeout)
        lost = {flow for (flow, _), seen in observed.items() if seen in (None, "one way")}
        return sorted(name for name, flow in probes.items() if flow in lost)

    def assert_all_probes_work(self):
        """Assert that every probe works. A new interface's neighbours may take a moment to find it."""
        for timeout in (0.4, 1, 2, 4, 8):
            failing = self.failing_probes(timeout)
            if not failing:
                return
        raise AssertionError(f"no answer for {failing}")

    def lose_carrier(self):
        """Unplug the master, and wait until the kernel has noticed."""
        self.site.router.sh("ip link set wire down", check=False)
        wait_until(lambda: "state UP" not in sh("ip link show lan0", check=False))

    def regain_carrier(self):
        """Plug the master in again. The router's end lost its IPv6 address when it went down."""
        batch(self.site.router.netns, "link set wire up", "addr replace fd00:50::254/64 dev wire")

    def remake_master(self):
        """Delete the master, which takes the container's macvlan along, and make it again."""
        sh("ip link del lan0", check=False)
        sh(f"ip link add lan0 up type veth peer name wire netns {self.site.router.name}")
        batch(None, "addr add 192.168.50.1/24 dev lan0", "addr add fd00:50::1/64 dev lan0")
        self.site.router.sh("ip addr add 192.168.50.254/24 dev wire")
        self.regain_carrier()
        self.lab.wait_for_ipv6()
        if "dhcp" in self.parts:  # Its socket was bound to the old interface.
            dhcp.stop(self.lab, self.dhcp_server)
            self.dhcp_server = dhcp.start_server(self.lab, 60, 60)

    def kill_repair_in_ipam(self):
        """Have a `repair` die with the macvlan plugin, just as that has made its interface and asks for addresses."""
        static = self._plugins / "static"
        real = static.resolve()
        static.unlink()
        static.write_text("#!/bin/sh\nread -r _ _ _ repair _ </proc/$PPID/stat\nkill -9 $repair $PPID\n")
        static.chmod(0o755)
        assert self.lab.cli("repair").status == KILLED
        static.unlink()
        static.symlink_to(real)

    def restart_dhcp_daemon(self):
        """Restart dhcp's daemon, which forgets its leases."""
        dhcp.stop(self.lab, self.dhcp_daemon)
        self.dhcp_daemon = dhcp.start_daemon(self.lab, self.lab.plugins)


def _own_plugins(lab):
    """Give the lab a plugin folder that a test may change, with just the plugins in use, and return it."""
    folder = HOME / "stock"
    folder.mkdir()
    for name in ("bridge", "ptp", "macvlan", "firewall", "portmap", "host-local", "static", "dhcp"):
        (folder / name).symlink_to(Path(lab.plugins, name))
    lab.plugins = folder
    return folder


def run(*commands):
    """A mishap that runs these commands, with the scene's interfaces for {veth} and {gateway}, and its {address}.

    One may fail, since an earlier mishap may have taken what it acts on.
    """

    def happen(scene):
        for command in commands:
            sh(command.format(veth=scene.veth, gateway=scene.gateway, address=scene.container.ip[0]), check=False)

    return happen


def setting(key, value):
    """A mishap that sets a sysctl, with the scene's {gateway} for an interface's name."""
    return run(f"sysctl -w net.{key}={value}")


def firewall(hook):
    """A mishap in which the operator loads a table of their own that drops all new connections at this hook."""
    chain = f"type filter hook {hook} priority 0; policy drop; ct state established,related accept; iif lo accept;"
    chain += " meta l4proto ipv6-icmp accept;"
    return lambda _: sh("nft -f -", stdin=f"table inet operator {{ chain {hook}s {{ {chain} }}; }}")


def flush_and_kill_repair(scene):
    """Flush the firewall, and kill a `repair` before it has written it all again."""
    flush()
    for nth in range(2, 40, 2):
        assert scene.lab.cli("repair", prefix=killing_at("wait4", nth)).status == KILLED
        if "CNI-" in sh("nft list ruleset") or "cni_order" in sh("nft list tables"):
            return
    raise AssertionError("no repair came as far as a write")


def remake_master_and_kill_repair(scene):
    """Make the master anew, and kill the `repair` that makes the macvlan again."""
    scene.remake_master()
    scene.kill_repair_in_ipam()


class Mishap(NamedTuple):
    """Something that happens to a host, the part of a path that it needs, and whether `repair` must mend it."""

    happen: Callable
    needs: str = ""
    mendable: bool = True


_NEW_BRIDGE = ("ip link del br88", "ip link add br88 up type bridge")
MISHAPS = {
    "ruleset flushed": Mishap(lambda _: flush()),
    "nat flushed": Mishap(run("iptables -t nat -F")),
    "IPv6 nat deleted": Mishap(run("nft delete table ip6 nat"), "ipv6"),
    "link's table deleted": Mishap(run("nft delete table inet cni_order"), "link"),
    "link's table flushed": Mishap(run("nft flush table inet cni_order"), "link"),
    "Docker starts": Mishap(run("iptables -P FORWARD DROP"), mendable=False),
    "legacy iptables drops": Mishap(run("iptables-legacy -P FORWARD DROP"), mendable=False),
    "nftables drops forward": Mishap(firewall("forward"), mendable=False),
    "nftables drops input": Mishap(firewall("input"), "link", mendable=False),
    "nftables drops output": Mishap(firewall("output"), mendable=False),
    "veth deleted": Mishap(run("ip link del {veth}"), "veth", mendable=False),
    "veth down": Mishap(run("ip link set {veth} down"), "veth", mendable=False),
    "veth down and up": Mishap(run("ip link set {veth} down", "ip link set {veth} up"), "veth"),
    "veth off its bridge": Mishap(run("ip link set {veth} nomaster"), "bridge"),
    "veth put back by hand": Mishap(run("ip link set {veth} nomaster", "ip link set {veth} master br88"), "bridge"),
    "veth on another bridge": Mishap(
        run("ip link add other up type bridge", "ip link set {veth} master other"), "veth", mendable=False
    ),
    "bridge deleted": Mishap(run("ip link del br88"), "bridge", mendable=False),
    "bridge down": Mishap(run("ip link set br88 down"), "bridge", mendable=False),
    "bridge down and up": Mishap(run("ip link set br88 down", "ip link set br88 up"), "bridge"),
    "bridge made anew": Mishap(run(*_NEW_BRIDGE), "bridge"),
    "bridge renumbered": Mishap(run(*_NEW_BRIDGE, "ip addr add 10.77.0.1/24 dev br88"), "bridge", mendable=False),
    "link deleted": Mishap(run("ip link del {veth}"), "link"),
    "link down": Mishap(run("ip link set {veth} down"), "link"),
    "master deleted": Mishap(run("ip link del lan0"), "master", mendable=False),
    "master down": Mishap(run("ip link set lan0 down"), "master", mendable=False),
    "master made anew": Mishap(Scene.remake_master, "master"),
    "carrier lost": Mishap(Scene.lose_carrier, "master", mendable=False),
    "addresses flushed": Mishap(run("ip addr flush dev {gateway} scope global")),
    "routes flushed": Mishap(run("ip route flush dev {gateway} table all scope link", "ip route flush dev {gateway}")),
    "IPv6 routes flushed": Mishap(run("ip -6 route flush dev {gateway}"), "ipv6"),
    "all tables flushed": Mishap(run(*(f"ip -{version} route flush table all dev {{gateway}}" for version in (4, 6)))),
    "routing rules flushed": Mishap(run("ip rule flush priority 63", "ip -6 rule flush priority 63"), "link"),
    "a VPN takes the address": Mishap(
        run("ip route add {address} via 10.9.0.2 table 52", "ip rule add priority 50 table 52"), mendable=False
    ),
    "forwarding off": Mishap(setting("ipv4.ip_forward", 0), mendable=False),
    "IPv6 forwarding off": Mishap(setting("ipv6.conf.all.forwarding", 0), "ipv6", mendable=False),
    "its interface stops forwarding": Mishap(setting("ipv4.conf.{gateway}.forwarding", 0), mendable=False),
    "route_localnet off": Mishap(setting("ipv4.conf.{gateway}.route_localnet", 0)),
    "IPv6 disabled": Mishap(setting("ipv6.conf.{gateway}.disable_ipv6", 1), "ipv6", mendable=False),
    "dhcp's daemon restarted": Mishap(Scene.restart_dhcp_daemon, "dhcp"),
    "repair killed after a flush": Mishap(flush_and_kill_repair),
    "repair killed in a macvlan": Mishap(remake_master_and_kill_repair, "master"),
}


def mishaps_of(network):
    """The names of the mishaps that can happen to a kind of network."""
    return [name for name, mishap in MISHAPS.items() if mishap.needs in ("", *NETWORKS[network].parts)]
