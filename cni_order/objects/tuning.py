"""The file in which the tuning plugin keeps an interface's earlier settings."""

from __future__ import annotations

from ..known import plugins as known
from ..spec.document import get
from .kind import Kind, Places
from .owner import Owner
from .sweep import HostFile, Removal, Sweep

_DEFAULT_FOLDER = "/run/cni/tuning"


class Tuning(Kind):
    name = "tuning"
    has_rules = False
    named_after_ifname = True

    def places(self, owner: Owner | None) -> Places:
        """Where an owner's backup file would be. Without an ifname it can't be named."""
        return Places(files=[_backup_path(owner)]) if owner and owner.ifname else Places()

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have the owner's backup file deleted, if it exists."""
        path = _backup_path(owner)
        if path in sweep.listing.files:
            sweep.about(owner).removals.append(Removal(self.name, HostFile(path), f"remove {path}"))


def _backup_path(owner: Owner) -> str:
    """The path of tuning's file for an interface, in the first usable `dataDir` of its chain or else the default."""
    name = f"{owner.container_id}_{owner.ifname}.json"
    for delegate in owner.chain.delegates:
        folder = get(delegate.config, "dataDir")
        if delegate.has(known.TUNES) and folder and isinstance(folder, str) and "\0" not in folder:
            return f"{folder}/{name}"
    return f"{_DEFAULT_FOLDER}/{name}"
