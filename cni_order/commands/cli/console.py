"""The terminal. Everything printed here is made printable first: records and rules hold others' text."""

from __future__ import annotations

import os
import sys
import time
import unicodedata
from collections.abc import Sequence

from ...findings import Report
from ...log import printable
from ...spec.document import encode

_GOOD, _DOUBTFUL, _BAD = "32", "33", "31"
_COLOURS = {
    **dict.fromkeys(("ok", "live", "removed", "restored"), _GOOD),
    **dict.fromkeys(("warning", "partial", "unrecorded", "skipped"), _DOUBTFUL),
    **dict.fromkeys(("error", "dead", "failed", "left", "missing"), _BAD),
}


class UsageError(Exception):
    """A wrong call: exit status 2."""


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


class Console:
    def __init__(self) -> None:
        self._colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._progress_shown = 0.0

    def line(self, text: str = "", status: str = "") -> None:
        self.end_progress()
        print((f"{self._paint(status)}: " if status else "") + printable(text))

    def finding(self, status: str, text: str, remedy: str = "") -> None:
        self.line(text, status)
        if remedy:
            self.line(f"    {remedy}")

    def report(self, report: Report, *, as_json: bool) -> None:
        if as_json:
            self.end_progress()
            self.json(report.to_json())
            return
        for verb, what in report.changed:
            self.line(what, verb)
        for one in report.findings:
            self.finding(one.severity, one.message, one.remedy)

    def complain(self, text: str) -> None:
        self.log(f"cni-order: {printable(text)}\n".encode())

    def log(self, data: bytes) -> None:
        self.end_progress()
        sys.stdout.flush()
        sys.stderr.write(data.decode())

    def table(self, rows: Sequence[Sequence[str]], indent: str = "") -> None:
        for row in zip(*map(self._column, zip(*rows, strict=True)), strict=True):
            print((indent + "  ".join(row)).rstrip())

    def _column(self, cells: Sequence[str]) -> list[str]:
        """Padded to one width. In a long column most cells are alike."""
        shown = {cell: printable(cell) for cell in set(cells)}
        width = max(map(_width, shown.values()))
        padded = {cell: self._paint(text) + " " * (width - _width(text)) for cell, text in shown.items()}
        return [padded[cell] for cell in cells]

    def json(self, value: object) -> None:
        self.json_text(encode(value, indent=True).decode())

    def json_text(self, text: str) -> None:
        unicode = (sys.stdout.encoding or "").lower() in ("utf-8", "utf8")
        for line in text.split("\n"):
            plain = line.isprintable() and (unicode or line.isascii())
            print(line if plain else "".join(map(_json_safe, line)))

    def progress(self, done: int, total: int, what: str) -> None:
        if self._can_redraw and time.monotonic() - self._progress_shown > 0.1:
            sys.stdout.flush()
            print(f"\r\x1b[K{what}: {done} of {total}", end="", file=sys.stderr, flush=True)
            self._progress_shown = time.monotonic()

    def end_progress(self) -> None:
        if self._progress_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._progress_shown = 0.0

    def _paint(self, word: str) -> str:
        return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m" if self._colour and word in _COLOURS else word


def _json_safe(char: str) -> str:
    """JSON lets C1 controls through, and a terminal obeys them. Python's escapes for an ASCII locale aren't JSON."""
    if (char.isascii() and char.isprintable()) or char == "\t":  # A tab can only be indentation.
        return char
    units = char.encode("utf-16-be").hex()
    return "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))
