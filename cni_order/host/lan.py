"""ARP and neighbour discovery: announcing a container's addresses, asking who else has them, and hearing routers."""

from __future__ import annotations

import _socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from ..spec.addresses import MAIN_TABLE, Cidr, packed_mac
from .lan_messages import (
    BROADCAST_MAC,
    ETHER_TYPES,
    advertisement,
    arp_request,
    solicitation,
    solicited_node_group,
    stated_holder,
)
from .netns import Netns
from .rtmessages import IFF_UP, RTPROT_RA
from .rtnetlink import Rtnetlink

_HAS_NO_NEIGHBOURS = 0x8 | 0x10 | 0x80  # IFF_LOOPBACK, IFF_POINTOPOINT and IFF_NOARP.


def _mac_on_a_lan(netns: Netns, name: str) -> bytes | None:
    """An interface's packed MAC, if it is up and of a kind that has neighbours. Else None."""
    mac = netns.mac(name) or ""
    flags = netns.flags(name) or 0
    if mac.strip("0:") and flags & IFF_UP and not flags & _HAS_NO_NEIGHBOURS:
        return packed_mac(mac)
    return None


def _open_icmpv6_socket(netns: Netns, index: int) -> _socket.socket:
    """A raw ICMPv6 socket for neighbour discovery on one interface. It doesn't block."""
    with netns.entered():
        sender = _socket.socket(_socket.AF_INET6, _socket.SOCK_RAW | _socket.SOCK_NONBLOCK, _socket.IPPROTO_ICMPV6)
    options = {_socket.IPV6_MULTICAST_HOPS: 255, _socket.IPV6_MULTICAST_LOOP: 0, _socket.IPV6_MULTICAST_IF: index}
    for option, setting in options.items():
        sender.setsockopt(_socket.IPPROTO_IPV6, option, setting)
    return sender


def _ask_by_arp(netns: Netns, name: str, mac: bytes, sender: bytes, address: Cidr) -> _socket.socket:
    """Broadcast an ARP request for `address`, as from the IP `sender`, and return the socket for its answers."""
    with netns.entered():
        asking = _socket.socket(_socket.AF_PACKET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
    asking.bind((name, ETHER_TYPES[4]))
    asking.sendto(arp_request(mac, sender, address), (name, ETHER_TYPES[4], 0, 0, BROADCAST_MAC))
    return asking


def announce(netns: Netns, name: str, addresses: Sequence[Cidr]) -> None:
    """Tell an interface's LAN that these addresses now have its MAC, by gratuitous ARP or a neighbour advertisement.

    Neighbours would otherwise keep an address's last MAC for up to 50 seconds. This waits for nothing, and may raise
    OSError.
    """
    mac = _mac_on_a_lan(netns, name)
    index = netns.index(name)
    if not mac or not index:
        return
    for number, address in enumerate(addresses):
        if address.version == 4 and not address.is_within(addresses[:number]):
            Rtnetlink(netns).solicit(index, address)  # Closing a packet socket takes a grace period.
        elif address.version == 4:  # The kernel would speak from the subnet's first.
            _ask_by_arp(netns, name, mac, address.packed, address).close()
        elif not _advertise(netns, index, address, mac):  # It is tentative, so the kernel must do it later.
            with netns.entered(), open(f"/proc/sys/net/ipv6/conf/{name}/ndisc_notify", "r+b", buffering=0) as file:
                file.write(b"1")
            _advertise(netns, index, address, mac)


def _advertise(netns: Netns, index: int, address: Cidr, mac: bytes) -> bool:
    """Send all nodes a neighbour advertisement for an IPv6 address, and return whether it could be sent."""
    with suppress(OSError), closing(_open_icmpv6_socket(netns, index)) as sender:
        sender.bind((address.ip, 0, 0, index))
        sender.sendto(advertisement(mac, address), ("ff02::1", 0, 0, index))
        return True
    return False


def routers_at_risk(host: Netns) -> list[str]:
    """The interfaces whose default route is from a router's advertisement, and would go if the host forwarded IPv6."""
    names = []
    for index, routes in Rtnetlink(host).routes(6, MAIN_TABLE).items():
        from_a_router = any(
            protocol == RTPROT_RA and not route.destination.prefix for route, protocol in routes.items()
        )
        if not from_a_router:
            continue
        with suppress(OSError):
            name = host.name(index)
            with open(f"/proc/sys/net/ipv6/conf/{name}/accept_ra") as file:
                if (
                    name and file.read().strip() == "1"
                ):  # With 0, a daemon listens to the routers in the kernel's place.
                    names.append(name)
    return names


def forwarding_remedy(host: Netns, version: int, setting: str) -> str:
    """The advice on turning on forwarding of an IP version, for which `setting` is the sysctl."""
    first = "Set"
    if version == 6 and (at_risk := routers_at_risk(host)):
        sysctls = " and ".join(f"net/ipv6/conf/{name}/accept_ra=2" for name in at_risk)
        first = f"Set {sysctls}, or the host loses its own default route. Then set"
    return f"{first} {setting}=1. The host then routes between all of its networks, as far as its firewall lets it."


def wait_for_router(netns: Netns, name: str, seconds: float) -> list[Cidr]:
    """Wait for an interface to make usable addresses from a router's advertisement, and return them.

    The list is empty if none comes in time.
    """
    netlink = Rtnetlink(netns)
    deadline = time.monotonic() + seconds
    while True:
        addresses = netlink.autoconfigured(netns.index(name) or 0)
        if addresses or time.monotonic() >= deadline:
            return addresses
        time.sleep(0.02)


class Inquiry:
    """A question to an interface's LAN: who else has this address? It changes no neighbour's entry for it."""

    def __init__(self, netns: Netns, name: str, address: Cidr) -> None:
        """Send the question, by ARP or as a neighbour solicitation. Raises OSError if it can't be sent."""
        index = netns.index(name)
        mac = _mac_on_a_lan(netns, name)
        if not index or not mac:
            raise OSError(f"{name} has no neighbours")
        self._address = address
        # Linux answers for an address on each of its interfaces, and a container may have two on one LAN.
        self._own_macs = {netns.mac(ifname) for ifname in netns.names()}
        if address.version == 4:
            self._socket = _ask_by_arp(netns, name, mac, bytes(4), address)
            return
        # From its link-local address, or the answer would go to the other holder itself.
        on_interface = [cidr for link_index, cidr in Rtnetlink(netns).addresses() if link_index == index]
        link_local = [cidr.ip for cidr in on_interface if cidr.version == 6 and cidr.is_link_local]
        self._socket = _open_icmpv6_socket(netns, index)
        self._socket.bind((link_local[0] if link_local else "fe80::", 0, 0, index))
        self._socket.sendto(solicitation(mac, address), (solicited_node_group(address).ip, 0, 0, index))

    def other_macs(self) -> set[str]:
        """The MACs of the other machines that have answered for the address so far. It doesn't wait."""
        macs = set()
        with suppress(OSError):
            for _ in range(1000):
                address, mac = stated_holder(self._address.version, self._socket.recv(64)) or (None, "")
                if address == self._address.alone and mac and mac not in self._own_macs:
                    macs.add(mac)
        return macs

    def close(self) -> None:
        self._socket.close()
