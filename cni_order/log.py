"""A log to stderr and a file that never fails a call. `logging` would cost 8 ms on every one."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

from .spec.errors import CniError

LEVELS = ("debug", "info", "warning", "error")


def printable(text: str) -> str:
    """Text as one line, with terminal escapes and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Log:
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
        self.error(error.msg)
        self.trace(error)

    def trace(self, error: CniError) -> None:
        for line in error.trace.splitlines():
            self.error(line)

    def shows(self, level: str) -> bool:
        return LEVELS.index(level) >= self._threshold

    def _emit(self, level: str, message: str) -> None:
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
