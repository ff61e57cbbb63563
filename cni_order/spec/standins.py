"""Spare orjson its imports, which would take half of a call's own time.

As it loads, orjson looks up one name in each of five modules, mostly to recognise kinds of values that we never give
it. While it does, it is shown modules that have just that name. Another version may want other names, so this is done
only without `site`: that is how the installed executable starts, and its orjson is the locked one.
"""

from __future__ import annotations

import sys


class _Unused:
    """No value has this type."""


class _DecodeError(ValueError):
    def __init__(self, msg: str, doc: str, pos: int) -> None:
        self.msg, self.pos = msg, pos
        self.lineno, self.colno = doc.count("\n", 0, pos) + 1, pos - doc.rfind("\n", 0, pos)
        super().__init__(f"line {self.lineno}, column {self.colno}: {msg}")


class StandIns:
    def __enter__(self) -> None:
        self._shown: list[str] = []
        if not sys.flags.no_site:
            return
        from _datetime import datetime_CAPI  # type: ignore[import-not-found]

        for module, name, value in (
            ("dataclasses", "_FIELD", _Unused),
            ("datetime", "datetime_CAPI", datetime_CAPI),
            ("enum", "EnumMeta", _Unused),
            ("json", "JSONDecodeError", _DecodeError),
            ("uuid", "UUID", _Unused),
        ):
            if module not in sys.modules:
                sys.modules[module] = type(sys)(module)
                setattr(sys.modules[module], name, value)
                self._shown.append(module)

    def __exit__(self, *_: object) -> None:
        for module in self._shown:
            del sys.modules[module]
