"""Devices and files that are named after their owner: bandwidth's device, and tuning's backup."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..context import Context
from ..host.rtnetlink import delete_links
from ..known import plugins as known
from ..spec.document import get
from ..spec.errors import CniError
from .kind import BANDWIDTH, TUNING, Kind, Places, Removal
from .owner import Owner
from .sweep import Sweep

_TUNING_FOLDER = "/run/cni/tuning"


class Device(Kind):
    """A kind of device on the host. It goes after the delegates' DEL, which may look for it."""

    has_rules = False

    def name_of(self, owner: Owner) -> str:
        raise NotImplementedError

    def places(self, owner: Owner | None) -> Places:
        return Places(devices=[self.name_of(owner)] if owner else [])

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        if index := sweep.listings.devices.get(self.name_of(owner)):
            sweep.found(owner).removals.append(Removal(self.name, index, f"delete link {index} on the host"))

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        delete_links(context.host, [removal.item for removal in removals])
        return {}


class Bandwidth(Device):
    name, rank = BANDWIDTH, 6
    name_may_collide = True

    def name_of(self, owner: Owner) -> str:
        return owner.ifb


class Tuning(Kind):
    name, rank, has_rules = TUNING, 7, False
    named_after_ifname = True

    def places(self, owner: Owner | None) -> Places:
        return Places(files=[_backup(owner)] if owner and owner.ifname else [])

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        if (path := _backup(owner)) in sweep.listings.files:
            sweep.found(owner).removals.append(Removal(self.name, path, f"remove {path}"))

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        for removal in removals:
            with suppress(FileNotFoundError):
                os.unlink(removal.item)
        return {}


def _backup(owner: Owner) -> str:
    folders = (get(delegate.config, "dataDir") for delegate in owner.chain.delegates if delegate.has(known.TUNES))
    folder = next((one for one in folders if one and isinstance(one, str) and "\0" not in one), _TUNING_FOLDER)
    return f"{folder}/{owner.container_id}_{owner.ifname}.json"
