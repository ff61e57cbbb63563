"""The tuning plugin's backup of an interface's settings, named after container and ifname but no network."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..context import Context
from ..known import plugins as known
from ..spec.document import get
from ..spec.errors import CniError
from .kind import TUNING, Kind, Places, Thing
from .owner import Owner
from .sweep import Sweep

_DEFAULT_FOLDER = "/run/cni/tuning"


class Tuning(Kind):
    name, rank, has_rules = TUNING, 7, False

    def places(self, owner: Owner | None) -> Places:
        return Places(files=[_backup(owner)] if owner and owner.ifname else [])

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        if (path := _backup(owner)) in sweep.listings.files:
            sweep.found(owner).things.append(Thing(self.name, path, f"remove {path}"))

    def remove(self, context: Context, things: Collection[Thing]) -> Mapping[Thing, CniError]:
        for thing in things:
            with suppress(FileNotFoundError):
                os.unlink(thing.item)
        return {}


KIND = Tuning()


def _backup(owner: Owner) -> str:
    folders = (get(delegate.config, "dataDir") for delegate in owner.chain.delegates if delegate.has(known.TUNES))
    folder = next((one for one in folders if one and isinstance(one, str) and "\0" not in one), _DEFAULT_FOLDER)
    return f"{folder}/{owner.container_id}_{owner.ifname}.json"
