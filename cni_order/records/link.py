"""What is remembered about a host link, and its JSON. A call on a network without one doesn't load this."""

from __future__ import annotations

from collections.abc import Callable

from ..config.hostlink import NFTABLES, HostLink, default_host_link, load_cidrs, save_cidrs
from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value
from .fields import NULL, require, take
from .migrate import keys_to_read, keys_to_write, may_have_group

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


@value
class LinkPlan(HostLink):
    """One host link, in full: its keys as they apply to it, and what its ADD found."""

    mtu: int = 0
    container: tuple[Cidr, ...] = ()  # The primary addresses.
    host: tuple[Cidr, ...] = ()  # The host's own addresses inside the primary's subnets.
    maps_ports: bool = False
    group: int = 0  # Its policy's number. Zero until it has one.

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release made the link in a way that this one doesn't. It can only be made anew."""
        return self.backend != NFTABLES or not self.group

    def to_json(self) -> Json:
        """The link as a record's `hostLink`."""
        keys = keys_to_write(self.backend)
        data = {key.stored_as or key.name: key.save(getattr(self, field)) for field, key in keys.items()}
        data["container"] = save_cidrs(self.container)
        data["host"] = save_cidrs(self.host)
        data["mapsPorts"] = self.maps_ports
        if self.group and may_have_group(data):
            data["group"] = self.group
        return data


def link_from_json(data: Json) -> LinkPlan:
    """Read a record's `hostLink`, as any release wrote it. Raises ValueError if it is invalid."""
    settings = dict(vars(default_host_link()))
    for field, key in keys_to_read(data).items():
        settings[field] = _load_field(data, key.stored_as or key.name, key.load)
    group = 0
    if may_have_group(data):
        group = take(data, "group", int, NULL) or 0
    require(not group or group >> 30 == 1, "group")  # Every policy's number has bit 30 as its highest.
    return LinkPlan(
        **settings,
        container=_load_field(data, "container", load_cidrs),
        host=_load_field(data, "host", load_cidrs),
        maps_ports=take(data, "mapsPorts", bool),
        group=group,
    )


def _load_field(data: Json, key: str, load: Callable[[object], object]) -> Any:
    """A field's value, converted by `load`. A ValueError from that is raised again with the field's key."""
    try:
        return load(data.get(key))
    except ValueError as error:
        raise ValueError(f'its "{key}" is missing or invalid: {error}') from None
