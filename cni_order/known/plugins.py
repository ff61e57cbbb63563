"""The stock plugins, and the traits by which all other code knows them. A plugin that isn't listed has none."""

from __future__ import annotations

# What it makes.
MAKES_VETH = "makes a veth pair"
ON_A_BRIDGE = "plugs into the bridge that its config names"
ON_A_MASTER = "makes its interface on a master"
SHOWS_ON_MASTER = "its interface's MAC is listed by its master"
TAKES_A_DEVICE = "moves a device of the host into the container"
HOST_IS_GATEWAY = "always makes the host the gateway"
MAPS_PORTS = "maps host ports"
FORWARDS = "accepts forwarded traffic, by rules that name only the address"
SHAPES = "makes an ifb device"
TUNES = "changes the interface, and keeps a backup of its settings"
MOVES_ROUTES = "moves the interface's routes to another table"
SETS_LO = "sets lo up, and down on DEL"
# IPAM plugins.
LEASES_IN_FILES = "keeps each lease in a file named after the address"
FIXED_ADDRESSES = "gives the addresses that its config lists"
NEEDS_DAEMON = "needs its daemon, and the interface"
# How its DEL behaves.
RELEASES_WITHOUT_NETNS = "releases its lease even if the netns is gone"
NEEDS_INTERFACE = "can fail once its interface is gone, with nothing left on the host but a lease"

_STOCK = {
    "bridge": {MAKES_VETH, ON_A_BRIDGE, RELEASES_WITHOUT_NETNS},
    "ptp": {MAKES_VETH, HOST_IS_GATEWAY, RELEASES_WITHOUT_NETNS},
    "macvlan": {ON_A_MASTER, SHOWS_ON_MASTER, RELEASES_WITHOUT_NETNS, NEEDS_INTERFACE},
    "ipvlan": {ON_A_MASTER, RELEASES_WITHOUT_NETNS, NEEDS_INTERFACE},
    "vlan": {ON_A_MASTER, RELEASES_WITHOUT_NETNS, NEEDS_INTERFACE},
    "host-device": {TAKES_A_DEVICE, NEEDS_INTERFACE},
    "dummy": set(),
    "tap": set(),
    "loopback": {SETS_LO},
    "portmap": {MAPS_PORTS},
    "firewall": {FORWARDS},
    "bandwidth": {SHAPES},
    "tuning": {TUNES},
    "sbr": {MOVES_ROUTES, NEEDS_INTERFACE},
    "vrf": {MOVES_ROUTES, NEEDS_INTERFACE},
    "host-local": {LEASES_IN_FILES},
    "static": {FIXED_ADDRESSES},
    "dhcp": {NEEDS_DAEMON},
}


def is_stock(plugin: str | None) -> bool:
    return plugin in _STOCK


def has(plugin: str | None, trait: str) -> bool:
    return trait in _STOCK.get(plugin or "", ())
