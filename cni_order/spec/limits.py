"""How large a config or a result may be. They apply to what others send us, never to a record."""

from __future__ import annotations

# A record holds such a value a few levels down, and JSON can be written only to a depth of 254.
MAX_DEPTH = 200
# Each address is locked and claimed with a file of its own.
MAX_ENTRIES = {"interfaces": 1024, "ips": 1024, "routes": 10_000}
TOO_DEEP = f"is nested too deeply; the limit is {MAX_DEPTH} levels"


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [item for items in nested for item in items]
    return True


def excess(entries: object, kind: str) -> str | None:
    """What is wrong with the length of a list, if it is one. `kind` is a key of MAX_ENTRIES."""
    if isinstance(entries, list) and len(entries) > MAX_ENTRIES[kind]:
        return f"has {len(entries)} entries; the limit is {MAX_ENTRIES[kind]}"
    return None
