"""The device that the bandwidth plugin makes on the host, and names after its owner."""

from __future__ import annotations

from .kind import Kind, Places
from .owner import Owner
from .sweep import HostDevice, Removal, Sweep


class Bandwidth(Kind):
    """The device goes after the delegates' DEL, which may look for it."""

    name = "bandwidth"
    has_rules = False
    name_may_collide = True

    def places(self, owner: Owner | None) -> Places:
        """Where an owner's device would be. It carries no mark, so with no owner there is nowhere to look."""
        return Places(devices=[owner.ifb]) if owner else Places()

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Have the owner's device deleted, if it exists."""
        if index := sweep.listing.devices.get(owner.ifb):
            removal = Removal(self.name, HostDevice(index), f"delete link {index} on the host")
            sweep.about(owner).removals.append(removal)
