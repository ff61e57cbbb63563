"""Specification versions, and the verbs that each has."""

from __future__ import annotations

SUPPORTED = ("0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")
DEFAULT = SUPPORTED[0]
LATEST = SUPPORTED[-1]
INTRODUCED = {"ADD": "0.1.0", "DEL": "0.1.0", "CHECK": "0.4.0", "GC": "1.1.0", "STATUS": "1.1.0"}


def at_least(version: str, floor: str) -> bool:
    """Whether a version is `floor` or a later one. Both must be supported versions."""
    return SUPPORTED.index(version) >= SUPPORTED.index(floor)


def has_verb(version: str, verb: str) -> bool:
    """Whether a version of the specification has this verb."""
    return at_least(version, INTRODUCED[verb])


def highest_common(theirs: list[str]) -> str | None:
    """The latest version that both we and a plugin with these versions support, or None."""
    return next((version for version in reversed(SUPPORTED) if version in theirs), None)
