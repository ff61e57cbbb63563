"""The layout of ARP and neighbour discovery messages: pure functions that pack and decode them."""

from __future__ import annotations

import struct

from ..spec.addresses import Cidr

ETHER_TYPES = {4: 0x0806, 6: 0x86DD}  # Of the frames that ask for an address of each IP version.
BROADCAST_MAC = b"\xff" * 6

# ARP, RFC 826.
_ARP = struct.Struct("!6sH6s4s6s4s")  # Types and sizes, operation, and the MAC and IP of the sender and of the target.
_OVER_ETHERNET = bytes.fromhex("000108000604")
_ARP_REQUEST = 1

# Neighbour discovery, RFC 4861.
_ND = struct.Struct("!B3xB3x16sBB6s")  # Type, flags, target, and one option: its type, its length and a MAC.
_SOLICITATION = 135
ADVERTISEMENT = 136
_OVERRIDE = 0x20
_SOURCE_MAC = 1
_TARGET_MAC = 2

# IPv6, RFC 8200.
IPV6_HEADER = struct.Struct("!B3xHBB16s16s")  # Version, payload's length, next header, hop limit, source, destination.
ICMPV6 = 58


def arp_request(mac: bytes, sender: bytes, address: Cidr) -> bytes:
    """An ARP request for `address`, from this MAC and the packed IP `sender`."""
    return _ARP.pack(_OVER_ETHERNET, _ARP_REQUEST, mac, sender, bytes(6), address.packed)


def solicitation(mac: bytes, address: Cidr) -> bytes:
    """A neighbour solicitation for `address`, from this MAC. It has no checksum yet."""
    return _ND.pack(_SOLICITATION, 0, address.packed, _SOURCE_MAC, 1, mac)


def advertisement(mac: bytes, address: Cidr) -> bytes:
    """A neighbour advertisement that `address` now has this MAC. It has no checksum yet."""
    return _ND.pack(ADVERTISEMENT, _OVERRIDE, address.packed, _TARGET_MAC, 1, mac)


def solicited_node_group(address: Cidr) -> Cidr:
    """The multicast group on which the holder of an IPv6 address listens for solicitations."""
    return Cidr.from_packed(Cidr.host("ff02::1:ff00:0").packed[:13] + address.packed[13:])


def probe(mac: bytes, address: Cidr, to: bytes | None) -> tuple[bytes, bytes]:
    """The destination and the payload of a frame that asks who has `address`. With `to`, it asks only that MAC.

    No neighbour can learn a MAC for the address from it. In IPv4 it has no sender's address, as in RFC 5227. In IPv6
    that would be duplicate address detection, which takes the address from a machine that is just bringing it up. So
    it comes from the link-local address that `mac` implies, whether or not the interface has that.
    """
    if address.version == 4:
        return to or BROADCAST_MAC, arp_request(mac, bytes(4), address)
    source = b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 0x02]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    destination = address.packed if to else solicited_node_group(address).packed
    message = solicitation(mac, address)
    pseudo_header = source + destination + struct.pack("!II", len(message), ICMPV6)
    checksum = -int.from_bytes(pseudo_header + message, "big") % 0xFFFF  # The same as RFC 1071's sum of 16-bit words.
    header = IPV6_HEADER.pack(6 << 4, len(message), ICMPV6, 255, source, destination)
    return to or b"\x33\x33" + destination[-4:], header + message[:2] + checksum.to_bytes(2, "big") + message[4:]


def stated_holder(version: int, message: bytes) -> tuple[Cidr, str] | None:
    """The address that an ARP or ICMPv6 message says is in use, and the MAC that it gives for it, which may be empty.

    None for an ICMPv6 message other than a neighbour advertisement.
    """
    message = message.ljust(_ND.size, b"\0")
    if version == 4:
        _, _, mac, packed, _, _ = _ARP.unpack_from(message)
    else:
        kind, _, packed, option, _, mac = _ND.unpack_from(message)
        if kind != ADVERTISEMENT:
            return None
        if option != _TARGET_MAC:
            mac = b""
    return Cidr.from_packed(packed), mac.hex(":") if any(mac) else ""
