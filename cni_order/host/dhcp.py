"""The daemon without which the dhcp plugin can neither ADD nor DEL."""

from __future__ import annotations

import _socket
from collections.abc import Iterable

from ..config.chains import Chain
from ..known import plugins as known
from ..spec.document import get

_DEFAULT_SOCKET = "/run/cni/dhcp.sock"


def absent_daemon(chains: Iterable[Chain]) -> str | None:
    """What is wrong, if one of these chains needs the daemon and it isn't listening."""
    for delegate in (one for chain in chains for one in chain.delegates if one.has(known.NEEDS_DAEMON)):
        path = str(get(delegate.config, "ipam", "daemonSocketPath") or _DEFAULT_SOCKET)
        try:
            _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK).connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return f"the dhcp plugin's daemon isn't listening at {path}"
        except (OSError, ValueError):  # It is busy, or the plugin will say what else is wrong.
            continue
    return None
