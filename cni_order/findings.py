"""What a command found and changed, as data."""

from __future__ import annotations

from .spec.value import comparable

ERROR, WARNING, NOTE, OK = "error", "warning", "note", "ok"


@comparable
class Finding:
    """`id` names the kind of finding. It is public: scripts and alerts match on it."""

    id: str
    severity: str
    message: str
    remedy: str = ""
