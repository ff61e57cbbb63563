"""ARP and neighbour discovery: announcing a container's addresses, asking who else has them, and hearing routers."""

from __future__ import annotations

import _socket
import struct
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from ..spec.addresses import MAIN_TABLE, Cidr
from .netns import Netns
from .rtmessages import IFF_UP, RTPROT_RA, packed_mac
from .rtnetlink import Rtnetlink

_HAS_NO_NEIGHBOURS = 0x8 | 0x10 | 0x80  # Loopback, point-to-point, or no ARP.
_SOLICITATION, _ADVERTISEMENT, _OVERRIDE, _SOURCE_MAC, _TARGET_MAC = 135, 136, 0x20, 1, 2
_ND = struct.Struct("!B3xB3x16sBB6s")  # Type, flags, target, and one option with a MAC.
_ARP, _ARP_TYPE, _OVER_ETHERNET = struct.Struct("!6sH6s4s6s4s"), 0x806, bytes.fromhex("000108000604")


def _mac_on_a_lan(netns: Netns, name: str) -> bytes | None:
    mac, flags = netns.mac(name) or "", netns.flags(name) or 0
    return packed_mac(mac) if mac.strip("0:") and flags & (IFF_UP | _HAS_NO_NEIGHBOURS) == IFF_UP else None


def _icmpv6(netns: Netns, index: int) -> _socket.socket:
    with netns.entered():
        sender = _socket.socket(_socket.AF_INET6, _socket.SOCK_RAW | _socket.SOCK_NONBLOCK, _socket.IPPROTO_ICMPV6)
    options = {_socket.IPV6_MULTICAST_HOPS: 255, _socket.IPV6_MULTICAST_LOOP: 0, _socket.IPV6_MULTICAST_IF: index}
    for option, setting in options.items():
        sender.setsockopt(_socket.IPPROTO_IPV6, option, setting)
    return sender


def _ask_by_arp(netns: Netns, name: str, mac: bytes, sender: bytes, address: Cidr) -> _socket.socket:
    """Returns the socket on which answers arrive."""
    with netns.entered():
        asking = _socket.socket(_socket.AF_PACKET, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
    asking.bind((name, _ARP_TYPE))
    request = _ARP.pack(_OVER_ETHERNET, 1, mac, sender, bytes(6), address.packed)
    asking.sendto(request, (name, _ARP_TYPE, 0, 0, b"\xff" * 6))
    return asking


def announce(netns: Netns, name: str, addresses: Sequence[Cidr]) -> None:
    """Neighbours keep an address's last MAC for up to 50 seconds. This waits for nothing, and may raise OSError."""
    if not (mac := _mac_on_a_lan(netns, name)) or not (index := netns.index(name)):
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
    with suppress(OSError), closing(_icmpv6(netns, index)) as sender:
        sender.bind((address.ip, 0, 0, index))
        sender.sendto(
            _ND.pack(_ADVERTISEMENT, _OVERRIDE, address.packed, _TARGET_MAC, 1, mac), ("ff02::1", 0, 0, index)
        )
        return True
    return False


def routers_at_risk(host: Netns) -> list[str]:
    """The interfaces whose default route is from a router's advertisement, and would go if the host forwarded IPv6."""
    found = []
    for index, routes in Rtnetlink(host).routes(6, MAIN_TABLE).items():
        if any(by == RTPROT_RA and not route.destination.prefix for route, by in routes.items()):
            # With 0, a daemon listens to the routers in the kernel's place.
            with suppress(OSError), open(f"/proc/sys/net/ipv6/conf/{(name := host.name(index))}/accept_ra") as file:
                found += [name] if name and file.read().strip() == "1" else []
    return found


def forwarding_remedy(host: Netns, version: int, setting: str) -> str:
    """`setting` is the sysctl that turns it on."""
    kept = [f"net/ipv6/conf/{name}/accept_ra=2" for name in (routers_at_risk(host) if version == 6 else ())]
    first = f"Set {' and '.join(kept)}, or the host loses its own default route. Then set" if kept else "Set"
    return f"{first} {setting}=1. The host then routes between all of its networks, as far as its firewall lets it."


def wait_for_router(netns: Netns, name: str, seconds: float) -> list[Cidr]:
    """The usable addresses that an interface has made from a router's advertisement. Empty if none comes in time."""
    netlink, deadline = Rtnetlink(netns), time.monotonic() + seconds
    while not (found := netlink.autoconfigured(netns.index(name) or 0)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


class Inquiry:
    """Asks an interface's LAN for one of its own addresses, in a way that changes no neighbour's entry for it."""

    def __init__(self, netns: Netns, name: str, address: Cidr) -> None:
        """Raises OSError where it can't ask."""
        index, mac = netns.index(name), _mac_on_a_lan(netns, name)
        if not index or not mac:
            raise OSError(f"{name} has no neighbours")
        self._address, self._mac = address, mac
        if address.version == 4:
            self._socket = _ask_by_arp(netns, name, mac, bytes(4), address)
            return
        # From its link-local address, or the answer would go to the other holder itself.
        own = [
            one for at, one in Rtnetlink(netns).addresses() if at == index and one.version == 6 and one.is_link_local
        ]
        self._socket, group = _icmpv6(netns, index), Cidr.host("ff02::1:ff00:0").packed[:13] + address.packed[13:]
        self._socket.bind((own[0].ip if own else "fe80::", 0, 0, index))
        solicitation = _ND.pack(_SOLICITATION, 0, address.packed, _SOURCE_MAC, 1, mac)
        self._socket.sendto(solicitation, (Cidr(group, 128).ip, 0, 0, index))

    def other_mac(self) -> str | None:
        """Of a machine that has answered so far."""
        with suppress(OSError):
            for _ in range(1000):
                data = self._socket.recv(64).ljust(64, b"\0")
                if self._address.version == 4:
                    _, _, mac, address, _, _ = _ARP.unpack_from(data)
                else:
                    kind, _, address, _, _, mac = _ND.unpack_from(data)
                    address = address if kind == _ADVERTISEMENT else b""
                if address == self._address.packed and mac != self._mac and any(mac):
                    return str(mac.hex(":"))
        return None

    def close(self) -> None:
        self._socket.close()
