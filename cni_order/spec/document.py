"""JSON documents, as bytes and as objects whose keys match in any letter case, and how large they may be.

The only user of orjson.
"""

from __future__ import annotations

from collections.abc import Iterable

from .errors import DECODING_FAILURE, CniError
from .standins import for_orjson

try:
    with for_orjson():
        import orjson
except ImportError:  # The node's Python has moved to a version that this release has no orjson for.
    from . import stdjson as orjson  # type: ignore[no-redef]

TYPE_CHECKING = False  # `typing` takes several milliseconds to import.
if TYPE_CHECKING:
    from typing import Any


Json = dict[str, "Any"]

MAX_BYTES = 4 * 1024 * 1024
BOM = b"\xef\xbb\xbf"
# These limits apply to what others send us, never to a record.
# A record holds such a value a few levels down, and JSON can be written only to a depth of 254.
MAX_DEPTH = 200
# Each address is locked and claimed with a file of its own.
MAX_ENTRIES = {"interfaces": 1024, "ips": 1024, "routes": 10_000}
TOO_DEEP = f"is nested too deeply; the limit is {MAX_DEPTH} levels"


def on_fallback() -> bool:
    """Whether the standard library is doing orjson's work."""
    return orjson.__name__ != "orjson"


def parse(data: bytes) -> Any:
    """Parse JSON of any size and with any kind of value at its top, such as a program's output. Raises ValueError."""
    return orjson.loads(data)


def decode(data: bytes, what: str) -> Json:
    """Parse a JSON object of up to 4 MiB, or raise a CniError that names it `what`.

    `null` counts as an empty object, as it does in Go.
    """
    if len(data) > MAX_BYTES:
        raise CniError(DECODING_FAILURE, f"{what} is larger than the limit of 4 MiB")
    data = data.removeprefix(BOM)
    if not data.strip():
        raise CniError(DECODING_FAILURE, f"{what} is empty")
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise CniError(DECODING_FAILURE, f"{what} is not valid JSON: {_diagnose(data, error)}") from None
    if value is not None and not isinstance(value, dict):
        raise CniError(DECODING_FAILURE, f"{what} must be a JSON object, not {describe(value)}")
    return value or {}


def _diagnose(data: bytes, error: orjson.JSONDecodeError) -> str:
    """Say where and why data isn't valid JSON, with advice for the common mistakes."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in data[:2]:
        return "it is UTF-16 or UTF-32; save it as UTF-8"
    try:
        text = data.decode()
    except UnicodeDecodeError as bad:
        line = data.count(b"\n", 0, bad.start) + 1
        return f"line {line}: a byte that is not UTF-8; save it as UTF-8"
    before = text[: error.pos].rstrip()
    after = text[error.pos :].lstrip()
    if after.startswith(("//", "/*", "#")):
        cause = "a comment, which JSON does not allow; remove it"
    elif _is_at_trailing_comma(before, after):
        cause = "a trailing comma, which JSON does not allow; remove it"
    elif after.startswith(("'", "\u201c", "\u201d")):
        cause = 'a string that is not in plain double quotes; use "'
    else:
        cause = error.msg
    return f"line {error.lineno}, column {error.colno}: {cause}"


def _is_at_trailing_comma(before: str, after: str) -> bool:
    """Whether the place between two parts of a JSON text is just before or after a comma that ends a list or object."""
    if after.startswith(","):
        return after[1:].lstrip().startswith(("]", "}"))
    return before.endswith(",") and after.startswith(("]", "}"))


def encode(value: object, *, indent: bool = False) -> bytes:
    """A value as JSON with sorted keys, so that equal documents are equal bytes. Raises CniError if it can't be."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS | (orjson.OPT_INDENT_2 if indent else 0))
    except orjson.JSONEncodeError as error:
        raise CniError(DECODING_FAILURE, f"a value is nested too deeply or is not UTF-8: {error}") from None


def describe(value: object) -> str:
    """A JSON value as an error message shows it: "an object", "a list", or its text cut to 80 characters."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list"
    text = orjson.dumps(value).decode(errors="replace")
    return text if len(text) <= 80 else text[:77] + "..."


def get(source: object, *path: str) -> Any:
    """The value at a path of keys in a JSON document, or None. Keys match in any letter case, as they do in Go."""
    for key in path:
        if not isinstance(source, dict):
            return None
        fields = source
        wanted = key.lower()
        source = None
        for name in fields:  # As in Go, the last of several spellings wins.
            if name.lower() == wanted:
                source = fields[name]
    return source


def objects(source: object, *path: str) -> list[Json]:
    """The objects in the list at a path of keys. Other items are left out, and it is empty if there is no list."""
    value = get(source, *path)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def without(source: Json, keys: Iterable[str]) -> Json:
    """A copy of an object that lacks the given keys, in any letter case."""
    unwanted = set(map(str.lower, keys))
    return {key: value for key, value in source.items() if key.lower() not in unwanted}


def respell(source: Json, keys: Iterable[str]) -> Json:
    """A copy of an object in which the given keys have the given letter case, and are left out if they are null."""
    spelling = {key.lower(): key for key in keys}
    return {
        spelling.get(key.lower(), key): value
        for key, value in source.items()
        if value is not None or key.lower() not in spelling
    }


def is_too_deep(value: object) -> bool:
    """Whether a value has lists or objects nested more than MAX_DEPTH levels deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


def excess(entries: object, kind: str) -> str | None:
    """A complaint if `entries` is a list that is longer than MAX_ENTRIES allows for its `kind`, and else None."""
    if isinstance(entries, list) and len(entries) > MAX_ENTRIES[kind]:
        return f"has {len(entries)} entries; the limit is {MAX_ENTRIES[kind]}"
    return None
