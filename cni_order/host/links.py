"""Deleting links. The messages are bare headers, so that DEL need not load pyroute2."""

from __future__ import annotations

import _thread
import errno
import os
import struct
import time
from collections.abc import Sequence

from .netns import Netns
from .nlattr import attribute
from .nlsocket import ROUTE, NetlinkSocket

_DELLINK, _SETLINK, _IFLA_GROUP = 17, 19, 27
_THROWAWAY_GROUPS = 0x2300_0000


def delete_links(netns: Netns, indexes: Sequence[int]) -> None:
    """A missing link is no error.

    Once links are gone, the kernel keeps the caller for tens of milliseconds while it frees their memory. So they
    go as one group, and it is a thread that is kept.
    """
    socket = NetlinkSocket(ROUTE, netns)
    if not (there := [index for index in indexes if netns.name(index)]):
        return
    message = _about(there[0])
    if len(there) > 1:
        group = attribute(_IFLA_GROUP, _THROWAWAY_GROUPS | int.from_bytes(os.urandom(3), "big"))
        for index in there:
            _send(socket, _SETLINK, _about(index) + group)
        message = _about(0) + group
    ended: list[OSError | None] = []
    _thread.start_new_thread(_delete, (NetlinkSocket(ROUTE, netns), message, ended))
    while not ended and any(map(netns.name, there)):
        time.sleep(0.0003)
    if ended and ended[0]:
        raise ended[0]
    # This waits for the kernel's lock on links, which the deletion holds until their routes are gone too.
    _send(socket, _SETLINK, _about(there[0]))


def _about(index: int) -> bytes:
    return struct.pack("=4xi8x", index)


def _delete(socket: NetlinkSocket, message: bytes, ended: list[OSError | None]) -> None:
    try:
        _send(socket, _DELLINK, message)
    except OSError as error:
        ended.append(error)
    else:
        ended.append(None)


def _send(socket: NetlinkSocket, kind: int, message: bytes) -> None:
    try:
        socket.request(kind, 0, message)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
