"""Finding a link by any of its names, and a bridge's ports. A call may need these before it loads `rtnetlink`."""

from __future__ import annotations

import errno

from . import rtmessages as rt
from .netlink import HEADER, NLM_F_DUMP, NetlinkSocket, attribute, text
from .rtmessages import ALTIFNAMSIZ, IFINFOMSG, IFLA_ALT_IFNAME, RTM_GETLINK, Link, decode_link

_NAME_OFFSET = HEADER.size + IFINFOMSG.size + 4  # A link's name is the value of its first attribute.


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


def port_names(socket: NetlinkSocket, bridge: int) -> list[str]:
    """Ask an rtnetlink socket for the names of the ports of the bridge with this index."""
    query = bytes(IFINFOMSG.size) + attribute(rt.IFLA_MASTER, bridge)
    query += attribute(rt.IFLA_EXT_MASK, rt.RTEXT_FILTER_SKIP_STATS)
    return [text(reply[_NAME_OFFSET:]) for reply in socket.request(RTM_GETLINK, NLM_F_DUMP, query)]
