"""One line to syslog for each ADD, DEL and failure. It holds no config text, and so no error message, which may."""

from __future__ import annotations

import _socket
import errno
import os
import time
from collections.abc import Mapping

from ..known.runtimes import workload
from ..log import printable
from ..spec.document import Json, get
from ..spec.parameters import is_name

_SOCKET = "/dev/log"
_DAEMON_INFO, _DAEMON_ERROR = 30, 27
_LONGEST_FIELD = 256


class SyslogLine:
    """What the call learns on its way goes in `cni_args` and `address`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._began = time.monotonic()
        self.cni_args = env.get("CNI_ARGS", "")
        self.address: str | None = None

    def send(self, netconf: Json, error_code: int = 0) -> None:
        verb, network = self._env["CNI_COMMAND"], get(netconf, "name")
        if get(netconf, "syslog") is False or not (error_code or verb in ("ADD", "DEL")):
            return
        fields = {
            "verb": verb,
            "network": network if isinstance(network, str) and is_name(network) else None,
            "container": self._env.get("CNI_CONTAINERID"),
            "ifname": self._env.get("CNI_IFNAME"),
            "workload": workload(self.cni_args),
            "address": self.address,
            "duration": f"{(time.monotonic() - self._began) * 1000:.0f}ms",
            "outcome": "failed" if error_code else "ok",
            "code": error_code,
        }
        text = " ".join(f"{key}={_word(str(value))}" for key, value in fields.items() if value)
        _deliver(f"<{_DAEMON_ERROR if error_code else _DAEMON_INFO}>cni-order[{os.getpid()}]: {text}\n".encode())


def _word(text: str) -> str:
    """No value can pass for a second field or a second line."""
    return printable(text[:_LONGEST_FIELD]).replace(" ", r"\x20")


def _deliver(line: bytes) -> None:
    """A line that can't be taken at once is dropped. The C library's syslog() would wait."""
    for kind in (_socket.SOCK_DGRAM, _socket.SOCK_STREAM):
        try:
            socket = _socket.socket(_socket.AF_UNIX, kind | _socket.SOCK_NONBLOCK)
            socket.connect(_SOCKET)
            socket.send(line)
        except OSError as error:
            if error.errno == errno.EPROTOTYPE:
                continue
        return
