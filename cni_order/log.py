"""A log to stderr and a file, and a line to syslog, that never fail a call. `logging` would cost 8 ms on every one."""

from __future__ import annotations

import _socket
import errno
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from .known.runtimes import identify, workload_label
from .spec.document import Json, get
from .spec.errors import CniError
from .spec.parameters import is_name

LEVELS = ("debug", "info", "warning", "error")
_SOCKET = "/dev/log"
# syslog's priorities: the facility `daemon`, with the severities `info` and `err`.
_DAEMON_INFO = 30
_DAEMON_ERROR = 27
_LONGEST_FIELD = 256
_MOST_ITEMS = 32  # Of a field that is a list.
# The order of a line's first fields. The others follow as they are given.
_FIRST_FIELDS = ("verb", "network", "container", "ifname", "workload", "address", "duration", "outcome", "code")

Fields = dict[str, "str | list[str] | None"]  # Those of a line for syslog. An empty one is left out.


def printable(text: str) -> str:
    """Text as one line, with terminal escapes and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Log:
    """Writes each message of at least `level` as one line, through `write` and to `file`, with `subject` in front."""

    def __init__(
        self, write: Callable[[bytes], object], subject: str = "", level: str = "warning", file: str | None = None
    ) -> None:
        self._write = write
        self._subject = f"{subject}: " if subject else ""
        self._threshold = LEVELS.index(level)
        self._file = file

    def debug(self, message: str) -> None:
        self._emit("debug", message)

    def info(self, message: str) -> None:
        self._emit("info", message)

    def warning(self, message: str) -> None:
        self._emit("warning", message)

    def error(self, message: str) -> None:
        self._emit("error", message)

    def failure(self, error: CniError) -> None:
        """Log an error's message, and its traceback if it has one."""
        self.error(error.msg)
        self.trace(error)

    def trace(self, error: CniError) -> None:
        """Log an error's traceback, which only a fault of ours has."""
        for line in error.trace.splitlines():
            self.error(line)

    def shows(self, level: str) -> bool:
        """Whether messages of that level are logged."""
        return LEVELS.index(level) >= self._threshold

    def _emit(self, level: str, message: str) -> None:
        """Write one line to stderr and the file, if its level is logged. Failures to write are ignored."""
        if not self.shows(level):
            return
        line = f"cni-order: {level}: {printable(self._subject + message)}\n".encode()
        with suppress(OSError):
            self._write(line)
        if self._file:
            with suppress(OSError):
                # Non-blocking: a FIFO with no reader must not hang the call.
                fd = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
                try:
                    os.write(fd, time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime()).encode() + line)
                finally:
                    os.close(fd)


class SyslogLine:
    """The line that syslog gets for each ADD, each DEL and each failure.

    It holds no text from the config, and so no error message, which might quote some. What the call learns on its way
    goes in `fields`.
    """

    def __init__(self, env: Mapping[str, str]) -> None:
        """Start timing the call that this environment describes. Nothing is sent yet."""
        self._began = time.monotonic()
        self.fields: Fields = {
            "verb": env["CNI_COMMAND"],
            "container": env.get("CNI_CONTAINERID"),
            "ifname": env.get("CNI_IFNAME"),
            **workload_fields(env.get("CNI_ARGS", "")),
        }

    def send(self, netconf: Json, failure: CniError | None = None) -> None:
        """Send the line if the call was an ADD or a DEL or has failed, unless the config turns `syslog` off."""
        if get(netconf, "syslog") is False or not (failure or self.fields["verb"] in ("ADD", "DEL")):
            return
        duration = f"{(time.monotonic() - self._began) * 1000:.0f}ms"
        fields = {**self.fields, "network": valid_network_name(netconf), "duration": duration}
        send_to_syslog(fields | failure_fields(failure) if failure else fields)


def valid_network_name(netconf: Json) -> str:
    """The config's network name, or an empty string if it has none that is valid."""
    name = get(netconf, "name")
    return name if isinstance(name, str) and is_name(name) else ""


def workload_fields(cni_args: str) -> Fields:
    """The fields that name the workload of these CNI_ARGS."""
    workload = identify(cni_args)
    return {"workload": workload_label(cni_args), "namespace": workload.namespace if workload else None}


def failure_fields(failure: CniError) -> Fields:
    """The fields that say that something has failed, and why."""
    return {"outcome": "failed", "code": str(failure.code), "cause": failure.cause, **failure.clues}


def send_to_syslog(fields: Fields) -> None:
    """Send these fields as one line. Its `outcome` is "ok" unless they say otherwise."""
    fields = {**dict.fromkeys(_FIRST_FIELDS), "outcome": "ok", **fields}
    text = " ".join(f"{key}={_as_field(content)}" for key, content in fields.items() if content)
    priority = _DAEMON_INFO if fields["outcome"] == "ok" else _DAEMON_ERROR
    _deliver(f"<{priority}>cni-order[{os.getpid()}]: {text}\n".encode())


def _as_field(content: str | list[str]) -> str:
    """A field's value, cut to length and escaped, so that it can't pass for a second field or a second line."""
    if isinstance(content, list):
        return ",".join(map(_as_field, content[:_MOST_ITEMS]))
    return printable(content[:_LONGEST_FIELD]).replace(" ", r"\x20")


def _deliver(line: bytes) -> None:
    """Send a line to syslog's socket, or drop it if that can't take it at once. The C library's syslog() would wait."""
    for kind in (_socket.SOCK_DGRAM, _socket.SOCK_STREAM):
        try:
            socket = _socket.socket(_socket.AF_UNIX, kind | _socket.SOCK_NONBLOCK)
            socket.connect(_SOCKET)
            socket.send(line)
        except OSError as error:
            if error.errno == errno.EPROTOTYPE:  # The socket is of the other kind.
                continue
        return
