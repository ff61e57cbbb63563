"""The terminal. Everything printed here is made printable first: records and rules hold others' text."""

from __future__ import annotations

import os
import sys
import time
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from ...findings import Report
from ...log import printable
from ...spec.document import encode

_GOOD, _DOUBTFUL, _BAD = "32", "33", "31"  # Green, yellow and red.
_COLOURS = {
    **dict.fromkeys(("ok", "live", "removed", "restored"), _GOOD),
    **dict.fromkeys(("warning", "partial", "unrecorded", "skipped"), _DOUBTFUL),
    **dict.fromkeys(("error", "dead", "failed", "left", "missing"), _BAD),
}


class UsageError(Exception):
    """A wrong call: exit status 2."""


def _width(text: str) -> int:
    """The number of terminal columns that the text takes."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


class Console:
    """Output goes to stdout. Complaints, the log and progress go to stderr."""

    def __init__(self) -> None:
        """Decide from the terminal and the environment whether to use colour, and whether to show progress."""
        self._colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._progress_shown = 0.0

    def line(self, text: str = "", status: str = "") -> None:
        """Print one line, after a coloured `status: ` if one is given."""
        self.end_progress()
        print((f"{self._paint(status)}: " if status else "") + printable(text))

    def report(self, report: Report, *, as_json: bool) -> None:
        """Print a report's changes and then its findings, or all of it as JSON.

        A remedy stands indented below its finding, or once below several in a row that share it.
        """
        if as_json:
            self.end_progress()
            self.json(report.to_json())
            return
        for verb, what in report.changed:
            self.line(what, verb)
        for remedy, findings in groupby(report.findings, lambda finding: finding.remedy):
            for finding in findings:
                self.line(finding.message, finding.severity)
            if remedy:
                self.line(f"    {remedy}")

    def complain(self, text: str) -> None:
        """Print one line on stderr, after the program's name."""
        self.log(f"cni-order: {printable(text)}\n".encode())

    def log(self, data: bytes) -> None:
        """Write bytes to stderr as they are, after all that has been printed so far."""
        self.end_progress()
        sys.stdout.flush()
        sys.stderr.write(data.decode())

    def table(self, rows: Sequence[Sequence[str]], indent: str = "") -> None:
        """Print the rows in aligned columns."""
        columns = [self._padded_column(cells) for cells in zip(*rows, strict=True)]
        for row in zip(*columns, strict=True):
            print((indent + "  ".join(row)).rstrip())

    def _padded_column(self, cells: Sequence[str]) -> list[str]:
        """One column's cells, made printable, coloured and padded to one width.

        In a long column most cells are alike, so each distinct one is worked out once.
        """
        shown = {cell: printable(cell) for cell in set(cells)}
        width = max(map(_width, shown.values()))
        padded = {cell: self._paint(text) + " " * (width - _width(text)) for cell, text in shown.items()}
        return [padded[cell] for cell in cells]

    def json(self, value: object) -> None:
        """Print a value as indented JSON."""
        self.json_text(encode(value, indent=True).decode())

    def json_text(self, text: str) -> None:
        """Print JSON text, escaping whatever the terminal or its encoding can't safely show."""
        unicode = (sys.stdout.encoding or "").lower() in ("utf-8", "utf8")
        for line in text.split("\n"):
            plain = line.isprintable() and (unicode or line.isascii())
            print(line if plain else "".join(map(_json_safe, line)))

    def yaml_text(self, text: str) -> None:
        """Print YAML text: for a terminal with JSON's escapes, and for a file or a pipe as it is, in UTF-8.

        Outside double quotes, an escape would change a value. Valid YAML has no ESC or CSI to mislead a pipe's reader.
        """
        if sys.stdout.isatty():
            self.json_text(text)
        else:
            sys.stdout.flush()
            sys.stdout.buffer.write(f"{text}\n".encode())

    def progress(self, done: int, total: int, what: str) -> None:
        """Show `what: done of total` in place on a terminal, at most ten times a second."""
        if self._can_redraw and time.monotonic() - self._progress_shown > 0.1:
            sys.stdout.flush()
            print(f"\r\x1b[K{what}: {done} of {total}", end="", file=sys.stderr, flush=True)
            self._progress_shown = time.monotonic()

    def end_progress(self) -> None:
        """Erase the line of progress, if one is shown."""
        if self._progress_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._progress_shown = 0.0

    def _paint(self, word: str) -> str:
        """The word in its colour, if it is a status and the terminal has colours."""
        return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m" if self._colour and word in _COLOURS else word


def _json_safe(char: str) -> str:
    """The character itself if it is printable ASCII, and otherwise its JSON escape.

    JSON lets C1 controls through, and a terminal obeys them. Python's escapes for an ASCII locale aren't JSON.
    """
    if (char.isascii() and char.isprintable()) or char == "\t":  # A tab can only be indentation.
        return char
    units = char.encode("utf-16-be").hex()
    return "".join(f"\\u{units[i : i + 4]}" for i in range(0, len(units), 4))
