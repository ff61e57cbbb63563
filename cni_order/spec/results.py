"""A result, independent of its version.

Addresses name their interface by key, not by index, so no reordering can part them. Each item keeps its
JSON object in `fields`, which is how fields that we don't know survive.
"""

from __future__ import annotations

from collections.abc import Callable

from .addresses import Cidr
from .document import Json
from .value import replace, value

# An interface's name, and whether it is in the sandbox.
InterfaceKey = tuple[str, bool]
MAIN_TABLE = 254


@value
class Interface:
    """One entry of `interfaces`. An `implied` one was not listed, and stands for the addresses that named none."""

    fields: Json
    implied: bool = False

    @property
    def name(self) -> str:
        return str(self.fields.get("name", ""))

    @property
    def mac(self) -> str:
        return str(self.fields.get("mac", "")).lower()

    @property
    def in_sandbox(self) -> bool:
        return bool(self.fields.get("sandbox"))

    @property
    def key(self) -> InterfaceKey:
        return self.name, self.in_sandbox


@value
class Address:
    """One entry of `ips`."""

    cidr: Cidr
    gateway: Cidr | None
    interface: InterfaceKey
    fields: Json


@value
class Route:
    """One entry of `routes`."""

    destination: Cidr
    gateway: Cidr | None
    fields: Json

    @property
    def table(self) -> int:
        return int(self.fields.get("table") or MAIN_TABLE)

    @property
    def priority(self) -> int:
        return int(self.fields.get("priority", 0))


@value
class Result:
    """What an ADD made. `fields` holds `dns` and any keys that we don't know."""

    interfaces: tuple[Interface, ...] = ()
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    fields: Json = {}  # noqa: RUF012 (never changed)

    @property
    def ips(self) -> frozenset[str]:
        """The addresses that can be this container's alone, which those of `lo` can't."""
        return frozenset(a.cidr.ip for a in self.addresses if a.interface != ("lo", True))

    @property
    def stated(self) -> Result:
        """Without implied interfaces, so that it is written as its plugin wrote it."""
        return replace(self, interfaces=tuple(item for item in self.interfaces if not item.implied))

    def confirmed(self, mac_of: Callable[[str], str | None]) -> Result:
        """An implied interface is listed with its MAC, or left out if there is none: podman insists on a MAC."""
        interfaces = (
            Interface({**item.fields, "mac": mac}) if item.implied and (mac := mac_of(item.name)) else item
            for item in self.interfaces
        )
        return replace(self, interfaces=tuple(interfaces)).stated

    def interface(self, name: str, *, in_sandbox: bool = True) -> Interface | None:
        return next((item for item in self.interfaces if item.key == (name, in_sandbox)), None)
