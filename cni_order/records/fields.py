"""Typed fields of a record's JSON. Each raises ValueError for one that is missing or invalid."""

from __future__ import annotations

from ..spec.document import Json
from ..spec.parameters import is_ifname, is_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def require(valid: bool, key: str) -> None:
    if not valid:
        raise ValueError(f'its "{key}" is missing or invalid')


def take(data: object, key: str, *kinds: type) -> Any:
    value = data.get(key) if isinstance(data, dict) else ...
    require(type(value) in kinds, key)
    return value


def strings(data: Json, key: str) -> tuple[str, ...]:
    items = tuple(take(data, key, list))
    require(all(isinstance(item, str) for item in items), key)
    return items


def one_of(data: Json, key: str, choices: tuple[str, ...]) -> str:
    require(take(data, key, str) in choices, key)
    return str(data[key])


def name(data: Json, key: str) -> str:
    require(is_name(take(data, key, str)), key)
    return str(data[key])


def ifname(data: Json) -> str:
    require(is_ifname(take(data, "ifname", str)), "ifname")
    return str(data["ifname"])
