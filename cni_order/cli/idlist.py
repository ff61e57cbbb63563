"""Reading the list of live container IDs. A misread line would cost a live container its rules."""

from __future__ import annotations

import codecs
import sys

from ..spec.parameters import is_name
from .console import UsageError

MAX_BYTES = 16 * 1024 * 1024


def read_ids(path: str) -> list[str]:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"--valid: {path}: {error.strerror}") from None
    return parse_ids(data, "stdin" if path == "-" else path)


def parse_ids(data: bytes, source: str) -> list[str]:
    if len(data) > MAX_BYTES:
        raise UsageError(f"--valid: {source} is larger than the limit of 16 MiB")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    ids = []
    for number, raw in enumerate(data.decode(encoding, errors="replace").splitlines(), 1):
        line = raw.replace("\ufeff", "").strip()  # Files that were joined have a BOM in the middle.
        if not line or line.startswith("#"):
            continue
        if not is_name(line):
            raise UsageError(
                f"--valid: {source}, line {number}: {line[:80]!r} is not a container ID; give one bare ID a line"
            )
        ids.append(line)
    return ids
