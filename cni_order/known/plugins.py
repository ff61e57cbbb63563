"""The stock plugins, and the traits by which all other code knows them. A plugin that isn't listed has none."""

from __future__ import annotations

# Features that older releases lack. Each is text that only executables with the feature hold.
IN_EVERY_BUILD = "CNI_CONTAINERID"
SPOOF_CHECK, INGRESS_POLICY = "macspoofchk", "ingressPolicy"  # From 1.1.
MASQ_ALL = "masqAll"  # From 1.2.
VLAN_TRUNK = "vlanTrunk"  # From 1.3.
NATIVE_MASQUERADE, NATIVE_PORTS = "cni_plugins_masquerade", "cni_hostport"  # From 1.6.
ROUTE_OPTIONS = 'json:"priority'  # From 1.6: a route's `priority` and `table`.
ISOLATED = "same-bridge|isolated"  # From 1.7.
PORT_ISOLATION = "portIsolation"  # From 1.7.
ONE_PORT_CHAIN = "hostports_all"  # From 1.9.
DEFAULT_BRIDGE = "cni0"
LAST_VLAN = 4094
SOURCE_ROUTER, STATIC_IPAM = "sbr", "static"
MODES = {"macvlan": ("bridge", "private", "vepa", "passthru"), "ipvlan": ("l2", "l3", "l3s")}
ROUTED_MODES = ("l3", "l3s")  # In these, ipvlan has no neighbours.
# What a delegate's error can mean, each as the phrases that say so, in lower case.
# It looked for one family's port mappings in the other's tables too, as portmap 1.1.1 always does.
PORTS_UNCHECKED = ("could not check ipv4 dnat", "could not check ipv6 dnat")
# It didn't find a route in the main table, which is the only one that it looks in.
ROUTE_NOT_IN_MAIN = ("failed to find gateway", "not found in routing table")
# The interface is promiscuous, as under tcpdump, and its config doesn't ask for that.
PROMISCUOUS = ("configured promisc is false",)
# Its config names no master, and the host has no default route to find one by.
NO_DEFAULT_MASTER = ("no default route interface found",)
# It tried to run an IPAM plugin, though its config has none.
NO_IPAM_NAMED = ("no plugin name provided",)
# It can't do without the netns, which is gone.
NO_NETNS = (
    "failed to open netns",
    "failed to get netns",
    "failed to statfs",
    "unknown fs magic",
    "[cni_netns] missing",
)
# It found the pool full, or the address that was asked for taken.
NO_ADDRESS = ("no ip addresses available", "is not available in range", "dhcp.allocate")
# host-local wouldn't give an address that it was asked for.
REQUEST_REFUSED = ("requested ip",)
# The kernel refused an address, as it does where IPv6 is turned off, or absent.
ADDRESS_REFUSED = ("permission denied", "not supported")
# It couldn't make its interface, and so never asked for an address.
NO_INTERFACE = ("failed to lookup master", "failed to create", "failed to find host device", "failed to open netns")


class Trait:
    """Something that a stock plugin does or needs. A trait equals only itself."""

    def __init__(self, meaning: str) -> None:
        self.meaning = meaning


# What it makes.
MAKES_VETH = Trait("makes a veth pair")
ON_A_BRIDGE = Trait("plugs into the bridge that its config names")
ON_A_MASTER = Trait("makes its interface on a master")
ON_MASTERS_LAN = Trait("its interface is on the same LAN as its master")
SHOWS_ON_MASTER = Trait("its interface's MAC is listed by its master")
HAS_MASTERS_MAC = Trait("its interface has its master's MAC")
TAKES_A_DEVICE = Trait("moves a device of the host into the container")
HOST_IS_GATEWAY = Trait("always makes the host the gateway")
MASQUERADES = Trait("obeys ipMasq")
MAPS_PORTS = Trait("maps host ports")
FORWARDS = Trait("accepts forwarded traffic, by rules that name only the address")
SHAPES = Trait("makes an ifb device")
TUNES = Trait("changes the interface, and keeps a backup of its settings")
MOVES_ROUTES = Trait("moves the interface's routes to another table")
SETS_MAC = Trait("gives the interface the MAC in its runtimeConfig")
SETS_LO = Trait("sets lo up, and down on DEL")
# IPAM plugins.
LEASES_IN_FILES = Trait("keeps each lease in a file named after the address")
FIXED_ADDRESSES = Trait("gives the addresses that its config lists")
NEEDS_DAEMON = Trait("needs its daemon, and the interface")
# How its DEL behaves.
RELEASES_WITHOUT_NETNS = Trait("releases its lease even if the netns is gone")
NEEDS_INTERFACE = Trait("can fail once its interface is gone, with nothing left on the host but a lease")
# What it asks of the plugins around it.
MAKES_INTERFACE = Trait("makes the interface that CNI_IFNAME names")
NEEDS_PREVIOUS = Trait("fails unless a plugin has run before it")
NEEDS_IPAM = Trait("fails without an IPAM plugin")
NEEDS_MASTER_NAMED = Trait("doesn't fall back on the default route's interface as its master")
CHECKS_MTU = Trait("fails CHECK unless the interface has the MTU of its config")
LOSES_ROUTES = Trait("may drop the routes that it should move")


# Settings that older plugins ignore or refuse: the trait of those that read it, the key, its value, the feature, the
# release that brought it, and whether the network is of no use without it.
NEWER_SETTINGS = (
    (FORWARDS, "ingressPolicy", "same-bridge", INGRESS_POLICY, "1.1", True),
    (FORWARDS, "ingressPolicy", "isolated", ISOLATED, "1.7", True),
    (MASQUERADES, "ipMasqBackend", "nftables", NATIVE_MASQUERADE, "1.6", True),
    (MAPS_PORTS, "backend", "nftables", NATIVE_PORTS, "1.6", True),
    (ON_A_BRIDGE, "macspoofchk", True, SPOOF_CHECK, "1.1", False),
    (MAPS_PORTS, "masqAll", True, MASQ_ALL, "1.2", False),
)
# The commonest keys, by the trait of the plugins that read them. Go refuses a value of another type.
KEY_TYPES: dict[Trait, dict[str, type]] = {
    MAKES_VETH: {"mtu": int, "ipMasq": bool},
    ON_A_BRIDGE: {"bridge": str, "vlan": int, "isGateway": bool, "isDefaultGateway": bool, "hairpinMode": bool},
    ON_A_MASTER: {"mtu": int, "master": str, "mode": str},
    TUNES: {"mtu": int, "mac": str, "promisc": bool},
    MAPS_PORTS: {"snat": bool},
}
# All the keys of the plugins whose rules ADD can write for them, by their trait. Any other key may change those rules.
COMMON_KEYS = ("type", "name", "capabilities", "runtimeConfig", "args", "ipam", "dns")
KEYS = {
    MASQUERADES: (
        *("ipMasq", "ipMasqBackend", "mtu", "bridge", "isGateway", "isDefaultGateway", "forceAddress", "hairpinMode"),
        *("promiscMode", "vlan", "vlanTrunk", "preserveDefaultVlan", "macspoofchk", "enabledad", "portIsolation"),
        "disableContainerInterface",
    ),
    FORWARDS: ("backend", "iptablesAdminChainName", "firewalldZone", "ingressPolicy"),
    MAPS_PORTS: ("backend", "snat", "masqAll", "markMasqBit", "externalSetMarkChain", "conditionsV4", "conditionsV6"),
}
IPTABLES, NFTABLES = "iptables", "nftables"
BACKEND_KEYS = {MASQUERADES: "ipMasqBackend", FORWARDS: "backend", MAPS_PORTS: "backend"}

_STOCK = {
    "bridge": {MAKES_INTERFACE, MAKES_VETH, ON_A_BRIDGE, MASQUERADES, SETS_MAC, RELEASES_WITHOUT_NETNS},
    "ptp": {MAKES_INTERFACE, MAKES_VETH, HOST_IS_GATEWAY, NEEDS_IPAM, MASQUERADES, RELEASES_WITHOUT_NETNS},
    "macvlan": {
        MAKES_INTERFACE,
        ON_A_MASTER,
        ON_MASTERS_LAN,
        SHOWS_ON_MASTER,
        SETS_MAC,
        RELEASES_WITHOUT_NETNS,
        NEEDS_INTERFACE,
    },
    "ipvlan": {MAKES_INTERFACE, ON_A_MASTER, ON_MASTERS_LAN, HAS_MASTERS_MAC, RELEASES_WITHOUT_NETNS, NEEDS_INTERFACE},
    "vlan": {
        CHECKS_MTU,
        MAKES_INTERFACE,
        NEEDS_MASTER_NAMED,
        ON_A_MASTER,
        HAS_MASTERS_MAC,
        RELEASES_WITHOUT_NETNS,
        NEEDS_INTERFACE,
    },
    "host-device": {MAKES_INTERFACE, TAKES_A_DEVICE, NEEDS_INTERFACE},
    "dummy": {MAKES_INTERFACE, NEEDS_IPAM},
    "tap": {MAKES_INTERFACE},
    "loopback": {SETS_LO},
    "portmap": {MAPS_PORTS, NEEDS_PREVIOUS},
    "firewall": {FORWARDS, NEEDS_PREVIOUS},
    "bandwidth": {SHAPES, NEEDS_PREVIOUS},
    "tuning": {TUNES, CHECKS_MTU, SETS_MAC, NEEDS_PREVIOUS},
    "sbr": {MOVES_ROUTES, NEEDS_PREVIOUS, NEEDS_INTERFACE},
    "vrf": {MOVES_ROUTES, LOSES_ROUTES, NEEDS_PREVIOUS, NEEDS_INTERFACE},
    "host-local": {LEASES_IN_FILES},
    "static": {FIXED_ADDRESSES},
    "dhcp": {NEEDS_DAEMON},
}


def error_says(said: str, phrases: tuple[str, ...]) -> bool:
    """Whether a delegate's error text contains one of the phrases, in any case."""
    return any(phrase in said.lower() for phrase in phrases)


def is_stock(plugin: str | None) -> bool:
    """Whether this is the name of a plugin from containernetworking/plugins."""
    return plugin in _STOCK


def stock_names() -> list[str]:
    """The names of all the stock plugins."""
    return list(_STOCK)


def go_package_of(plugin: str) -> str:
    """The import path of a stock plugin's Go package, which every build of it contains."""
    folder = "main" if has(plugin, MAKES_INTERFACE) else "meta"
    return f"github.com/containernetworking/plugins/plugins/{folder}/{plugin}"


def has(plugin: str | None, trait: Trait) -> bool:
    """Whether `plugin` is the name of a stock plugin with this trait."""
    return trait in _STOCK.get(plugin or "", ())


def is_dhcp_daemon(argv: list[str]) -> bool:
    """Whether a process is the dhcp plugin's daemon, which keeps each container's netns open until its DEL."""
    return argv[0].endswith("dhcp") and "daemon" in argv[1:2]


def is_stock_veth(name: str) -> bool:
    """Whether the name is like those that the stock plugins draw for a host end: `veth` and eight hex digits."""
    return len(name) == 12 and name.startswith("veth") and not name[4:].strip("0123456789abcdef")
