"""What the host says of its plugins: what a build can do, and whether dhcp's daemon listens."""

from __future__ import annotations

import _socket
import os
from collections.abc import Iterable
from functools import cache

from ..config.chains import Chain
from ..known import plugins as known
from ..known.plugins import IN_EVERY_BUILD
from ..spec.document import get

_DHCP_SOCKET = "/run/cni/dhcp.sock"


def supports(program: str | None, feature: str) -> bool:
    """`feature` is one of those in `known.plugins`. It is assumed of a script, and of whatever can't be read."""
    try:
        stamp = fingerprint(program)
        return not program or _holds(program, stamp, feature) or not _holds(program, stamp, IN_EVERY_BUILD)
    except (OSError, ValueError):
        return True


def is_stock_build(program: str, package: str) -> bool:
    """`package` is the stock plugin's Go package."""
    try:
        return _holds(program, fingerprint(program), package)
    except (OSError, ValueError):
        return False


def fingerprint(program: str | None) -> str:
    """It changes when the file is replaced or written to."""
    if not program:
        return ""
    status = os.stat(program)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


@cache
def _holds(program: str, _fingerprint: str, text: str) -> bool:
    """Whether it is compiled, and has that text in it. `_fingerprint` keeps an answer from outliving an upgrade."""
    import mmap  # Every DEL loads this module, and none comes here.

    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data[:4] == b"\x7fELF" and data.find(text.encode()) >= 0


def absent_daemon(chains: Iterable[Chain]) -> str | None:
    """What is wrong, if one of these chains needs the daemon and it isn't listening."""
    for delegate in (one for chain in chains for one in chain.delegates if one.has(known.NEEDS_DAEMON)):
        path = str(get(delegate.config, "ipam", "daemonSocketPath") or _DHCP_SOCKET)
        try:
            _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK).connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return f"the dhcp plugin's daemon isn't listening at {path}"
        except (OSError, ValueError):  # It is busy, or the plugin will say what else is wrong.
            continue
    return None


def daemon_stamp() -> str:
    """It changes when dhcp's daemon makes its usual socket anew. Empty if there is none."""
    try:
        return fingerprint(_DHCP_SOCKET)
    except OSError:
        return ""
