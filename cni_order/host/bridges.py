"""Reading and changing the ports of a Linux bridge, as the `bridge` command does."""

from __future__ import annotations

import struct

from ..known.plugins import LAST_VLAN
from . import rtmessages as rt
from .netlink import HEADER, NLA_F_NESTED, NLM_F_DUMP, attribute, attributes, list_items
from .rtmessages import IFINFOMSG, Link
from .rtnetlink import Rtnetlink

# <linux/if_link.h>. HAIRPIN and ISOLATED are switches of a port.
HAIRPIN = 4
ISOLATED = 33
_IFLA_PROTINFO = 12
_IFLA_AF_SPEC = 26
_IFLA_INFO_SLAVE_DATA = 5
_IFLA_BR_VLAN_FILTERING = 7
_RTEXT_FILTER_BRVLAN = 0x2

# <linux/if_bridge.h>
_IFLA_BRIDGE_VLAN_INFO = 2
_VLAN_INFO = struct.Struct("=HH")  # Flags, and the VLAN's number.
_NATIVE = 0x2 | 0x4  # The VLAN takes the port's untagged frames, and its own leave untagged.
_RANGE_BEGIN = 0x8
_RANGE_END = 0x10


def is_switched_on(port: Link, switch: int) -> bool:
    """Whether a bridge's port has one of its switches, such as HAIRPIN, turned on."""
    settings = attributes(attributes(port.info).get(_IFLA_INFO_SLAVE_DATA, b""))
    return any(settings.get(switch, b""))


def switch_on(netlink: Rtnetlink, port: Link, switch: int) -> None:
    """Turn on one of the switches of a bridge's port."""
    settings = attribute(_IFLA_PROTINFO | NLA_F_NESTED, attribute(switch, b"\1"))
    netlink.socket.request(rt.RTM_SETLINK, 0, _about(port.index) + settings)


def filters_vlans(bridge: Link) -> bool:
    """Whether a bridge heeds its ports' VLANs."""
    settings = attributes(attributes(bridge.info).get(rt.IFLA_INFO_DATA, b""))
    return any(settings.get(_IFLA_BR_VLAN_FILTERING, b""))


def vlans_by_port(netlink: Rtnetlink) -> dict[int, set[int]]:
    """The numbers of the VLANs of every bridge's ports, by the port's index."""
    query = _about(0) + attribute(rt.IFLA_EXT_MASK, _RTEXT_FILTER_BRVLAN)
    vlans: dict[int, set[int]] = {}
    for reply in netlink.socket.request(rt.RTM_GETLINK, NLM_F_DUMP, query):
        index, _, _ = IFINFOMSG.unpack_from(reply, HEADER.size)
        listed = list_items(attributes(reply, HEADER.size + IFINFOMSG.size).get(_IFLA_AF_SPEC, b""))
        vlans.setdefault(index, set()).update(_VLAN_INFO.unpack(item)[1] for item in listed if len(item) == 4)
    return vlans


def leave_all_vlans(netlink: Rtnetlink, port: Link) -> None:
    """Take a port out of every VLAN, the bridge's default one included."""
    everything = _vlan(_RANGE_BEGIN, 1) + _vlan(_RANGE_END, LAST_VLAN)
    netlink.socket.request(rt.RTM_DELLINK, 0, _about(port.index) + attribute(_IFLA_AF_SPEC, everything))


def join_vlans(netlink: Rtnetlink, port: Link, native: int, tagged: tuple[int, ...]) -> None:
    """Put a port's untagged frames in the VLAN `native`, unless that is zero, and let it carry the `tagged` ones."""
    listed = b"".join(_vlan(0, number) for number in tagged)
    if native:
        listed = _vlan(_NATIVE, native) + listed
    netlink.socket.request(rt.RTM_SETLINK, 0, _about(port.index) + attribute(_IFLA_AF_SPEC, listed))


def _vlan(flags: int, number: int) -> bytes:
    """The attribute that names one VLAN."""
    return attribute(_IFLA_BRIDGE_VLAN_INFO, _VLAN_INFO.pack(flags, number))


def _about(index: int) -> bytes:
    """The start of a message about a link as a bridge's port. Only its first byte, the family, says so."""
    return bytes([rt.AF_BRIDGE]) + IFINFOMSG.pack(index, 0, 0)[1:]
