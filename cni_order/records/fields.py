"""Checked access to the fields of a record's JSON. One that is missing or invalid is a ValueError with its key."""

from __future__ import annotations

from ..spec.document import Json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NULL = type(None)  # Among the types that `take` accepts, this makes a field optional.


def invalid(key: str) -> ValueError:
    """The error for a field that is missing or invalid."""
    return ValueError(f'its "{key}" is missing or invalid')


def require(valid: bool, key: str) -> None:
    """Raise the ValueError that names the field `key`, unless `valid`."""
    if not valid:
        raise invalid(key)


def take(data: object, key: str, *types: type) -> Any:
    """The value of a JSON object's field, which must have exactly one of these types."""
    if not isinstance(data, dict) or type(data.get(key)) not in types:
        raise invalid(key)
    return data.get(key)


def take_strings(data: Json, key: str) -> tuple[str, ...]:
    """The value of a field that must be a list of strings."""
    items = tuple(take(data, key, list))
    require(all(isinstance(item, str) for item in items), key)
    return items
