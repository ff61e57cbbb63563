"""Loading orjson without five standard modules that it barely uses, and that would take much of a call's time.

As it loads, orjson looks up one name in each of them, mostly to recognise kinds of values that we never give it. So
for that moment `sys.modules` holds a stand-in for each, with just that name. This relies on the insides of one version
of orjson, the locked one, and any other loads in the usual way. No stand-in stays in `sys.modules`, so whoever imports
one of those modules later gets the real one.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

ORJSON_VERSION = "3.13.0"


class _Unused:
    """Stands in for a type that orjson compares values with. No value has this type."""


class _DecodeError(ValueError):
    """Stands in for `json.JSONDecodeError`, from which orjson derives its own."""

    def __init__(self, msg: str, doc: str, pos: int) -> None:
        """Make the error for a fault at index `pos` of the JSON text `doc`, with its line and column."""
        self.msg = msg
        self.pos = pos
        self.lineno = doc.count("\n", 0, pos) + 1
        self.colno = pos - doc.rfind("\n", 0, pos)
        super().__init__(f"line {self.lineno}, column {self.colno}: {msg}")


def for_orjson() -> AbstractContextManager[None]:
    """A context in which `import orjson` finds the stand-ins, or an empty context where they would not be safe.

    They aren't safe with `site`, since other code may then share the process, and its orjson.
    """
    if not (sys.flags.no_site and _is_known_orjson()):
        return nullcontext()
    from _datetime import datetime_CAPI  # type: ignore[import-not-found]

    return _standing_in(
        {
            "dataclasses": {"_FIELD": _Unused},
            "datetime": {"datetime_CAPI": datetime_CAPI},
            "enum": {"EnumMeta": _Unused},
            "json": {"JSONDecodeError": _DecodeError},
            "uuid": {"UUID": _Unused},
        }
    )


def _is_known_orjson() -> bool:
    """Whether the orjson that an import would load has the version that the stand-ins are made for."""
    for folder in sys.path:
        if os.path.isdir(os.path.join(folder, "orjson")):
            return os.path.isdir(os.path.join(folder, f"orjson-{ORJSON_VERSION}.dist-info"))
    return False


@contextmanager
def _standing_in(modules: dict[str, dict[str, object]]) -> Iterator[None]:
    """Within this context, each module that isn't loaded yet is one that has just the given names and values."""
    replaced = modules.keys() - sys.modules.keys()
    for name in replaced:
        sys.modules[name] = type(sys)(name)
        vars(sys.modules[name]).update(modules[name])
    try:
        yield
    finally:
        for name in replaced:
            del sys.modules[name]
