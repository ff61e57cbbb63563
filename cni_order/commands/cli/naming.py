"""How text for people names a container. JSON and the log keep whole IDs."""

from __future__ import annotations

import re

# A path, which must stay whole, or else the ID of Docker, podman or containerd, or else that of a Nomad allocation.
_PATH_OR_LONG_ID = re.compile(
    r"(?<![\w.-])/\S+"
    r"|(?<!\w)(?P<digest>[0-9a-f]{12})[0-9a-f]{52}(?!\w)"
    r"|(?<!\w)(?P<allocation>[0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?!\w)"
)


def with_short_ids(text: str) -> str:
    """The text with each container ID cut to the length at which its runtime shows it, unless it is part of a path."""
    return _PATH_OR_LONG_ID.sub(lambda match: match["digest"] or match["allocation"] or match[0], text)
