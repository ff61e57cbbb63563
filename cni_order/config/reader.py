"""Typed access to one object of a netconf. Problems are gathered, so that all can be shown at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..spec.addresses import Cidr
from ..spec.document import Json, describe, respell
from ..spec.errors import INVALID_CONFIG, UNSUPPORTED_FIELD, ConfigError, Failures
from ..spec.parameters import IFNAME_RULE, is_ifname

MAX_LIST = 256


def probably_meant(key: str, known: Sequence[str]) -> str | None:
    """The known key that `key` is most likely a misspelling of, or None if none is close."""
    from difflib import get_close_matches  # It loads `re`, and only a config with an unknown key needs it.

    spelling = {name.lower(): name for name in known}
    plain = "".join(char for char in key[:64].lower() if char.isalnum())
    matches = get_close_matches(plain, spelling, n=1, cutoff=0.8)
    return spelling[matches[0]] if matches else None


class Reader:
    """Reads the keys of one JSON object, and adds an error to `problems` for each that is invalid.

    A getter returns None, or an empty value, for a key that is absent, null or invalid.
    """

    def __init__(self, source: Json, path: str, keys: Sequence[str], problems: Failures) -> None:
        """Read `source`, which stands at `path` in its file. As in Go, the known `keys` match in any case."""
        self.path = path
        self.keys = keys
        self.problems = problems
        if all(key in keys and content is not None for key, content in source.items()):
            self.fields = dict(source)  # Most objects need no respelling, and this is quicker.
            return
        self.fields = respell(source, keys)
        for key in keys:
            spellings = [name for name in source if name.lower() == key.lower()]
            if len(spellings) > 1:
                self.invalid(key, f"is given twice, as {' and '.join(spellings)}", "keep one")

    def where(self, key: str) -> str:
        """The key's path from the top of the file, as messages give it."""
        return f"{self.path}.{key}" if self.path else key

    def invalid(self, key: str, why: str, remedy: str = "", *, code: int = INVALID_CONFIG) -> None:
        """Add an error about the key to `problems`."""
        self.problems.append(ConfigError(self.where(key), why, remedy, code))

    def unknown_keys(self) -> list[str]:
        """The object's keys that aren't among the known ones, up to MAX_LIST of them."""
        return [key for key in self.fields if key not in self.keys][:MAX_LIST]

    def refuse_unknown_keys(self) -> None:
        """Report each unknown key, with the known one that was probably meant."""
        for key in self.unknown_keys():
            meant = probably_meant(key, self.keys)
            remedy = f'did you mean "{meant}"?' if meant else f"the keys are {', '.join(self.keys)}"
            self.invalid(key, "unknown key", remedy, code=UNSUPPORTED_FIELD)

    def string(self, key: str, accept: Callable[[str], bool], rule: str) -> str | None:
        """The key's string, if `accept` takes it. Otherwise reports it, with `rule` saying what it must be."""
        value = self.fields.get(key)
        if value is None or (isinstance(value, str) and accept(value)):
            return value
        self.invalid(key, f"{describe(value)} {rule if isinstance(value, str) else 'must be a string'}")
        return None

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        """The key's string, if it is one of the choices. Reports any other value."""
        return self.string(key, choices.__contains__, f"must be one of {', '.join(choices)}")

    def ifname(self, key: str) -> str | None:
        """The key's string, if it is a valid interface name. Reports any other value."""
        return self.string(key, is_ifname, IFNAME_RULE)

    def absolute_path(self, key: str) -> str | None:
        """The key's string, if it is an absolute path. Reports any other value."""
        return self.string(key, lambda text: text[:1] == "/" and "\0" not in text, "must be an absolute path")

    def number(self, key: str, accept: Callable[[float], bool], rule: str) -> float | None:
        """The key's number, if `accept` takes it. Otherwise reports it, with `rule` saying what it must be."""
        value = self.fields.get(key)
        if value is None or (isinstance(value, (int, float)) and not isinstance(value, bool) and accept(value)):
            return value
        self.invalid(key, f"{describe(value)} {rule}")
        return None

    def flag(self, key: str) -> bool | None:
        """The key's boolean. Reports any other value."""
        value = self.fields.get(key)
        if value is None or isinstance(value, bool):
            return value
        self.invalid(key, f"must be true or false, not {describe(value)}")
        return None

    def object(self, key: str) -> Json | None:
        """The key's JSON object. Reports any other value."""
        value = self.fields.get(key)
        if value is None or isinstance(value, dict):
            return value
        self.invalid(key, f"must be an object, not {describe(value)}")
        return None

    def section(self, key: str, keys: Sequence[str]) -> Reader | None:
        """A reader for the object at `key`, or None if there is none. Reports every key in it that
        isn't among `keys`.
        """
        if (source := self.object(key)) is None:
            return None
        reader = Reader(source, self.where(key), keys, self.problems)
        reader.refuse_unknown_keys()
        return reader

    def items(self, key: str, limit: int = MAX_LIST) -> list[tuple[str, Json | str]] | None:
        """The entries of the list at `key`, each after its own key for `invalid`, as `ips[0]`. None if there is no
        list.
        """
        value = self.fields.get(key)
        if isinstance(value, list) and len(value) <= limit:
            return [(f"{key}[{i}]", item) for i, item in enumerate(value)]
        if isinstance(value, list):
            self.invalid(key, f"has {len(value)} entries; the limit is {limit}")
        elif value is not None:
            self.invalid(key, f"must be a list, not {describe(value)}")
        return None

    def cidrs(self, key: str) -> tuple[Cidr, ...]:
        """The valid CIDRs in the list at `key`. Reports the other entries."""
        cidrs = []
        for where, item in self.items(key) or ():
            try:
                cidrs.append(Cidr.parse(item))
            except ValueError:
                self.invalid(where, f'{describe(item)} must be a CIDR, such as "192.0.2.0/24"')
        return tuple(cidrs)
