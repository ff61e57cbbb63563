"""Devices of the host that host-device has lent to a container.

That plugin finds its device by the name that it gave it, and keeps the device's own name in its alias. A container can
change both. And when a netns ends, the kernel moves a physical device to the host under the container's name for it.
"""

from __future__ import annotations

import errno
import time

from .netns import Netns
from .rtmessages import IFLA_IFALIAS, IFLA_IFNAME, Link
from .rtnetlink import Rtnetlink

_RETURN_SECONDS = 2  # The kernel dismantles a netns in its own time.
_PAUSE = 0.02


def put_names_back(netns: Netns, index: int, ifname: str, own_name: str) -> None:
    """Give a device in a container the name and the alias that host-device gave it. An empty `own_name` is unknown."""
    netlink = Rtnetlink(netns)
    if (name := netns.name(index)) and name != ifname:
        netlink.set_down(name)  # Before Linux 6.2, a device that is up can't be renamed.
        netlink.set_link(index, IFLA_IFNAME, ifname)
    if own_name:
        netlink.set_link(index, IFLA_IFALIAS, own_name)


def move_to_host(netns: Netns, index: int, host: Netns, own_name: str) -> None:
    """Move a device from a container to the host under its own name, as host-device's DEL does.

    An empty `own_name` is taken from the device's alias. Raises FileExistsError if the host has that name in use.
    """
    netlink = Rtnetlink(netns)
    if not (link := netlink.link(netns.name(index) or "")):
        return
    name = own_name or link.alias or link.name
    if host.index(name):
        raise FileExistsError(errno.EEXIST, f"can't return {link.name}: the host has another interface named {name}")
    netlink.move_link(index, host, name)


def rename_returned(host: Netns, own_name: str, identity: tuple[int, str], *, physical: bool) -> None:
    """Give its own name back to a device that the kernel has returned to the host from a dead netns.

    `identity` is the index and MAC that it had in the container. A `physical` device is waited for. One that is up
    stays as it is, since something on the host is using it under its present name.
    """
    netlink = Rtnetlink(host)
    deadline = time.monotonic() + (_RETURN_SECONDS if physical else 0)
    while not host.index(own_name):
        if link := _find_returned(netlink.links(""), own_name, identity):
            if not link.up:
                netlink.set_link(link.index, IFLA_IFNAME, own_name)
                netlink.set_link(link.index, IFLA_IFALIAS, b"")
            return
        if time.monotonic() >= deadline:
            return
        time.sleep(_PAUSE)


def _find_returned(links: list[Link], own_name: str, identity: tuple[int, str]) -> Link | None:
    """The link that matches a lent device in at least two of its alias, its index and its MAC.

    A container may have changed the alias or the MAC, and the kernel the index.
    """
    index, mac = identity
    for link in links:
        if [link.alias == own_name, link.index == index, link.mac == mac].count(True) >= 2:
            return link
    return None
