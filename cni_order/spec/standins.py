"""Sparing a call the imports of two libraries that would take most of its time.

Each stand-in relies on the insides of one version, which is the locked one, and any other loads in the usual way.
None stays in `sys.modules`, so whoever imports the real thing later gets it.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace

MADE_FOR = {"orjson": "3.13.0", "pyroute2": "0.9.8"}


class _Unused:
    """No value has this type."""


class _AnyType:
    def __getitem__(self, _: object) -> _AnyType:
        return self

    def __call__(self, *_: object, **__: object) -> _AnyType:
        return self


class _DecodeError(ValueError):
    def __init__(self, msg: str, doc: str, pos: int) -> None:
        self.msg, self.pos = msg, pos
        self.lineno, self.colno = doc.count("\n", 0, pos) + 1, pos - doc.rfind("\n", 0, pos)
        super().__init__(f"line {self.lineno}, column {self.colno}: {msg}")


def _folder_of(package: str) -> str | None:
    """The one that an import would load, if it has the version that we know."""
    parent = next((path or "." for path in sys.path if os.path.isdir(os.path.join(path, package))), None)
    known = parent and os.path.isdir(f"{parent}/{package}-{MADE_FOR[package]}.dist-info")
    return f"{parent}/{package}" if known else None


@contextmanager
def _showing(modules: dict[str, dict[str, object]]) -> Iterator[None]:
    """Each has just these names, unless the real one is loaded already. They leave with all that was loaded in them."""
    shown = modules.keys() - sys.modules.keys()
    for name in shown:
        sys.modules[name] = type(sys)(name)
        vars(sys.modules[name]).update(modules[name])
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in shown]:
            del sys.modules[name]


def for_orjson() -> AbstractContextManager[None]:
    """As it loads, it looks up one name in each of five modules, mostly for kinds of values that we never give it.

    With `site`, other code may share the process, and its orjson.
    """
    if not (sys.flags.no_site and _folder_of("orjson")):
        return _showing({})
    from _datetime import datetime_CAPI  # type: ignore[import-not-found]

    return _showing(
        {
            "dataclasses": {"_FIELD": _Unused},
            "datetime": {"datetime_CAPI": datetime_CAPI},
            "enum": {"EnumMeta": _Unused},
            "json": {"JSONDecodeError": _DecodeError},
            "uuid": {"UUID": _Unused},
        }
    )


def for_pyroute2() -> AbstractContextManager[None]:
    """Its `__init__` loads every netlink family, sqlite and asyncio: four times as long as a few message classes.

    Those use `logging` and `traceback` only to report an error that they also raise, and `typing` only to annotate.
    Of `socket` and `threading` they need no more than the built-in modules beneath have.
    """
    if not (folder := _folder_of("pyroute2")):
        return _showing({})
    import _socket

    return _showing(
        {
            "pyroute2": {"__path__": [folder]},
            "logging": {"getLogger": lambda _: SimpleNamespace(error=str, warning=str)},
            "traceback": {"format_exc": str, "format_stack": list},
            "typing": dict.fromkeys(("Any", "Callable", "Dict", "Literal", "Optional", "TypeVar", "Union"), _AnyType()),
            "socket": {**vars(_socket), "AddressFamily": int},
            "threading": {"Lock": _thread.allocate_lock, "RLock": _thread.RLock, "local": _thread._local},
        }
    )
