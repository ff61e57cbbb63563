"""Finding a link by any of its names, which both `netns` and `rtnetlink` need."""

from __future__ import annotations

import errno

from .netlink import NetlinkSocket, attribute
from .rtmessages import ALTIFNAMSIZ, IFINFOMSG, IFLA_ALT_IFNAME, RTM_GETLINK, Link, decode_link


def find_link(socket: NetlinkSocket, name: str) -> Link | None:
    """Ask an rtnetlink socket for the link with this name, as its own or an alternative one. None if there is none."""
    if "\0" in name or len(name.encode(errors="surrogateescape")) >= ALTIFNAMSIZ:
        return None
    query = bytes(IFINFOMSG.size) + attribute(IFLA_ALT_IFNAME, name)
    try:
        return decode_link(socket.request(RTM_GETLINK, 0, query)[0])
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return None
