"""The tuning plugin's backup of an interface's settings, named after container and ifname but no network. Pure."""

from __future__ import annotations

from ..config.chains import Chain
from ..known import plugins as known
from ..spec.document import get

_DEFAULT_FOLDER = "/run/cni/tuning"


def backup_path(container_id: str, chain: Chain) -> str:
    folders = (get(delegate.config, "dataDir") for delegate in chain.delegates if delegate.has(known.TUNES))
    folder = next((one for one in folders if one and isinstance(one, str) and "\0" not in one), _DEFAULT_FOLDER)
    return f"{folder}/{container_id}_{chain.ifname}.json"
