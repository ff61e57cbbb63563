"""The bandwidth plugin's device, and any other that is named after its owner."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..context import Context
from ..host.netlink import delete_links
from ..spec.errors import CniError
from .kind import BANDWIDTH, Kind, Places, Thing
from .owner import Owner
from .sweep import Sweep


class Device(Kind):
    """A kind of device on the host. It goes after the delegates' DEL, which may look for it."""

    has_rules = False

    def name_of(self, owner: Owner) -> str:
        raise NotImplementedError

    def places(self, owner: Owner | None) -> Places:
        return Places(devices=[self.name_of(owner)] if owner else [])

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        if index := sweep.listings.devices.get(self.name_of(owner)):
            sweep.found(owner).things.append(Thing(self.name, index, f"delete link {index} on the host"))

    def remove(self, context: Context, things: Collection[Thing]) -> Mapping[Thing, CniError]:
        delete_links(context.host, [thing.item for thing in things])
        return {}


class Bandwidth(Device):
    name, rank = BANDWIDTH, 6

    def name_of(self, owner: Owner) -> str:
        return owner.ifb


KIND = Bandwidth()
