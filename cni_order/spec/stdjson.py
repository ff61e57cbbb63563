"""As much of orjson as `document` uses, on the standard library, for a Python that no orjson at hand was built for.

It accepts and refuses what orjson does, so that a node's answers don't change with its Python.
"""

from __future__ import annotations

import json
import math
from json import JSONDecodeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

__all__ = ["OPT_INDENT_2", "OPT_SORT_KEYS", "JSONDecodeError", "JSONEncodeError", "dumps", "loads"]

JSONEncodeError = TypeError
OPT_INDENT_2 = 1
OPT_SORT_KEYS = 2
_DEEPEST = 254


def loads(data: bytes) -> Any:
    """Parse JSON. Like orjson, it raises JSONDecodeError for bad UTF-8, NaN, infinity and half a surrogate pair."""
    try:
        text = data.decode()
        value = json.loads(text, parse_int=_integer, parse_float=_finite, parse_constant=_finite)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair fails here.
    except JSONDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise JSONDecodeError(str(error), "", 0) from None
    return value


def _integer(text: str) -> int | float:
    """Parse a JSON integer. Like orjson, it gives a float for one that doesn't fit into 64 bits."""
    return int(text) if len(text) <= 20 and -(2**63) <= int(text) < 2**64 else _finite(text)


def _finite(text: str) -> float:
    """Parse a JSON number as a float. Raises ValueError for NaN and infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a number that JSON allows")
    return number


def dumps(value: object, option: int = 0) -> bytes:
    """A value as JSON in UTF-8, laid out as orjson does. `option` has the bits OPT_INDENT_2 and OPT_SORT_KEYS."""
    _check_depth(value)
    indent = 2 if option & OPT_INDENT_2 else None
    separators = (",", ": " if indent else ":")
    try:
        return json.dumps(
            value, ensure_ascii=False, sort_keys=bool(option & OPT_SORT_KEYS), indent=indent, separators=separators
        ).encode()
    except UnicodeEncodeError as error:
        raise JSONEncodeError(str(error)) from None


def _check_depth(value: object) -> None:
    """Raise JSONEncodeError if a value is nested more deeply than orjson can write.

    We could otherwise write a record that orjson can't write again.
    """
    level = [value]
    for _ in range(_DEEPEST + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [item for items in nested for item in items]
        if not level:
            return
    raise JSONEncodeError("Recursion limit reached")
