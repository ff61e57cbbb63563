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
    """Whether a plugin's binary has a feature, which is one of the texts in `known.plugins`.

    The feature is assumed of a script, of a plugin that isn't a stock build, and of whatever can't be read.
    """
    if not program:
        return True
    try:
        stamp = fingerprint(program)
        return _is_binary_with(program, stamp, feature) or not _is_binary_with(program, stamp, IN_EVERY_BUILD)
    except (OSError, ValueError):
        return True


def is_stock_build(program: str, package: str) -> bool:
    """Whether a program is a compiled build of the stock plugin that has this Go package."""
    try:
        return _is_binary_with(program, fingerprint(program), package)
    except (OSError, ValueError):
        return False


def fingerprint(program: str | None) -> str:
    """A text that changes whenever a file is replaced or written to. It is empty if no path is given."""
    if not program:
        return ""
    status = os.stat(program)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_ctime_ns}"


@cache
def _is_binary_with(program: str, _fingerprint: str, text: str) -> bool:
    """Whether a program is an ELF binary with this text in it.

    `_fingerprint` only keeps a cached answer from outliving an upgrade of the program.
    """
    import mmap  # Every DEL loads this module, and none comes here.

    with open(program, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data[:4] == b"\x7fELF" and data.find(text.encode()) >= 0


def absent_daemon(chains: Iterable[Chain]) -> str | None:
    """A message if one of these chains needs dhcp's daemon and that isn't listening, and else None."""
    delegates = (delegate for chain in chains for delegate in chain.delegates)
    for delegate in delegates:
        if not delegate.has(known.NEEDS_DAEMON):
            continue
        path = str(get(delegate.config, "ipam", "daemonSocketPath") or _DHCP_SOCKET)
        try:
            _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK).connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return f"the dhcp plugin's daemon isn't listening at {path}"
        except (OSError, ValueError):  # It is busy, or the plugin will say what else is wrong.
            continue
    return None


def daemon_stamp() -> str:
    """A text that changes when dhcp's daemon makes its usual socket anew. It is empty if there is no socket."""
    try:
        return fingerprint(_DHCP_SOCKET)
    except OSError:
        return ""
