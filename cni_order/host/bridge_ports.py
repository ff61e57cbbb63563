"""Listing a bridge's ports by the ioctls that `brctl` uses.

Every ADD on a bridge does so. Netlink would describe each port in full, which takes a millisecond for every fifty, and
/sys may show another netns.
"""

from __future__ import annotations

import _socket
import fcntl
import os
import struct
from array import array
from contextlib import closing

# <linux/sockios.h> and <linux/if_bridge.h>. Each command takes the address and the length of an array to fill.
_SIOCGIFBR = 0x8940
_SIOCDEVPRIVATE = 0x89F0
_BRCTL_GET_BRIDGES = 1
_BRCTL_GET_PORT_LIST = 7
_MOST_INDEXES = 1024  # No bridge has more ports.
_IFREQ_SIZE = 40


def port_indexes(name: str, index: int) -> list[int]:
    """The indexes of the ports of the interface with this name and index, in this thread's netns.

    There are none if it isn't a bridge. It may raise OSError.
    """
    with closing(_socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)) as endpoint:
        bridges = array("i", [0]) * _MOST_INDEXES
        fcntl.ioctl(endpoint.fileno(), _SIOCGIFBR, _command(_BRCTL_GET_BRIDGES, bridges))
        if index not in bridges:  # To any other driver, the next ioctl could mean anything.
            return []
        ports = array("i", [0]) * _MOST_INDEXES
        command = _command(_BRCTL_GET_PORT_LIST, ports)
        request = struct.pack("16sP", os.fsencode(name), command.buffer_info()[0])
        fcntl.ioctl(endpoint.fileno(), _SIOCDEVPRIVATE, request.ljust(_IFREQ_SIZE, b"\0"))
    return list(filter(None, ports))


def _command(number: int, indexes: array[int]) -> array[int]:
    """The four arguments of a command that fills the array `indexes`."""
    return array("L", [number, *indexes.buffer_info(), 0])
