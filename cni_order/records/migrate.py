"""How the records of earlier releases differ from this release's.

Only `hostLink` has ever changed its shape. All else that was added is an optional key, whose absence is its default.

- Release 0.1 wrote no `backend`, none of the keys that came with that, and no `group`. Such a link is written back in
  the same shape, so that it is still known for what it is.
- Release 0.2 wrote every key whose `since` is "0.2". A key of any later release is optional.
"""

from __future__ import annotations

from ..config.hostlink import KEYS, Key
from ..spec.document import Json


def _is_from_first_release(link: Json) -> bool:
    """Whether a record's `hostLink` has the shape that release 0.1 wrote."""
    return "backend" not in link


def _keys_of_first_release() -> dict[str, Key]:
    """The keys of `hostLink` that release 0.1 had, by their field of `HostLink`."""
    return {field: key for field, key in KEYS.items() if key.since == "0.1"}


def keys_to_read(link: Json) -> dict[str, Key]:
    """The keys that a record's `hostLink` must have or does have, by their field. The others keep their defaults."""
    if _is_from_first_release(link):
        return _keys_of_first_release()
    return {field: key for field, key in KEYS.items() if key.since or (key.stored_as or key.name) in link}


def keys_to_write(backend: str | None) -> dict[str, Key]:
    """The keys to store for a link with this back end, by their field. A link of release 0.1 has no back end."""
    return KEYS if backend else _keys_of_first_release()


def may_have_group(link: Json) -> bool:
    """Whether a record's `hostLink` is recent enough for its `group` to be read or written."""
    return not _is_from_first_release(link)
