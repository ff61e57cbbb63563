"""Typed access to one object of a netconf. Problems are gathered, so that all can be shown at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..spec.addresses import Cidr
from ..spec.document import Json, describe, respell
from ..spec.errors import INVALID_CONFIG, UNSUPPORTED_FIELD, ConfigError, Failures
from ..spec.parameters import IFNAME_RULE, is_ifname

MAX_LIST = 256


def probably_meant(key: str, known: Sequence[str]) -> str | None:
    from difflib import get_close_matches

    spelling = {name.lower(): name for name in known}
    plain = "".join(char for char in key[:64].lower() if char.isalnum())
    return next((spelling[name] for name in get_close_matches(plain, spelling, 1, 0.8)), None)


class Reader:
    """A getter returns None, or its default, for a value that is absent, null or reported as invalid."""

    def __init__(self, source: Json, path: str, keys: Sequence[str], problems: Failures) -> None:
        plain = all(
            key in keys and content is not None for key, content in source.items()
        )  # Most are, and it is quick.
        self.fields = dict(source) if plain else respell(source, keys)
        self.path = path
        self.keys = keys
        self.problems = problems
        for key in () if plain else keys:
            spellings = [name for name in source if name.lower() == key.lower()]
            if len(spellings) > 1:
                self.invalid(key, f"is given twice, as {' and '.join(spellings)}", "keep one")

    def where(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def invalid(self, key: str, why: str, remedy: str = "", *, code: int = INVALID_CONFIG) -> None:
        self.problems.append(ConfigError(self.where(key), why, remedy, code))

    def unknown_keys(self) -> list[str]:
        return [key for key in self.fields if key not in self.keys][:MAX_LIST]

    def refuse_unknown_keys(self) -> None:
        for key in self.unknown_keys():
            meant = probably_meant(key, self.keys)
            remedy = f'did you mean "{meant}"?' if meant else f"the keys are {', '.join(self.keys)}"
            self.invalid(key, "unknown key", remedy, code=UNSUPPORTED_FIELD)

    def string(self, key: str, accept: Callable[[str], bool], rule: str) -> str | None:
        value = self.fields.get(key)
        if value is None or (isinstance(value, str) and accept(value)):
            return value
        self.invalid(key, f"{describe(value)} {rule if isinstance(value, str) else 'must be a string'}")
        return None

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        return self.string(key, choices.__contains__, f"must be one of {', '.join(choices)}")

    def ifname(self, key: str) -> str | None:
        return self.string(key, is_ifname, IFNAME_RULE)

    def absolute_path(self, key: str) -> str | None:
        return self.string(key, lambda text: text[:1] == "/" and "\0" not in text, "must be an absolute path")

    def number(self, key: str, accept: Callable[[float], bool], rule: str) -> float | None:
        value = self.fields.get(key)
        if value is None or (isinstance(value, (int, float)) and not isinstance(value, bool) and accept(value)):
            return value
        self.invalid(key, f"{describe(value)} {rule}")
        return None

    def flag(self, key: str) -> bool | None:
        value = self.fields.get(key)
        if value is None or isinstance(value, bool):
            return value
        self.invalid(key, f"must be true or false, not {describe(value)}")
        return None

    def object(self, key: str) -> Json | None:
        value = self.fields.get(key)
        if value is None or isinstance(value, dict):
            return value
        self.invalid(key, f"must be an object, not {describe(value)}")
        return None

    def section(self, key: str, keys: Sequence[str]) -> Reader | None:
        """An object of ours, in which every key must be known."""
        if (source := self.object(key)) is None:
            return None
        reader = Reader(source, self.where(key), keys, self.problems)
        reader.refuse_unknown_keys()
        return reader

    def items(self, key: str, limit: int = MAX_LIST) -> list[tuple[str, Json | str]] | None:
        """A list's entries, each with its key for `invalid`."""
        value = self.fields.get(key)
        if isinstance(value, list) and len(value) <= limit:
            return [(f"{key}[{i}]", item) for i, item in enumerate(value)]
        if isinstance(value, list):
            self.invalid(key, f"has {len(value)} entries; the limit is {limit}")
        elif value is not None:
            self.invalid(key, f"must be a list, not {describe(value)}")
        return None

    def cidrs(self, key: str) -> tuple[Cidr, ...]:
        found = []
        for where, item in self.items(key) or ():
            try:
                found.append(Cidr.parse(item))
            except ValueError:
                self.invalid(where, f'{describe(item)} must be a CIDR, such as "192.0.2.0/24"')
        return tuple(found)
