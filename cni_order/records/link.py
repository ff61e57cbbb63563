"""What is remembered about a host link, and its JSON. A call on a network without one doesn't load this."""

from __future__ import annotations

from collections.abc import Callable

from ..config.hostlink import KEYS, NFTABLES, HostLink, default_host_link, load_cidrs, save_cidrs
from ..spec.addresses import Cidr
from ..spec.document import Json
from ..spec.value import value
from .codec import require, take

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NONE = type(None)


@value
class LinkPlan(HostLink):
    """One host link, in full: its keys as they apply to it, and what its ADD found.

    The oldest records have no `backend`, and none of the keys that came with that.
    """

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
        keys = {field: key for field, key in KEYS.items() if self.backend or key.since == "0.1"}
        return {
            **{key.stored_as or key.name: key.save(getattr(self, field)) for field, key in keys.items()},
            "container": save_cidrs(self.container),
            "host": save_cidrs(self.host),
            "mapsPorts": self.maps_ports,
            **({"group": self.group} if self.backend and self.group else {}),
        }


def link_from_json(data: Json) -> LinkPlan:
    settings, of_later_release = dict(vars(default_host_link())), "backend" in data
    for field, key in KEYS.items():
        name = key.stored_as or key.name
        if key.since == "0.1" or (of_later_release and (key.since or name in data)):
            settings[field] = _loaded(data, name, key.load)
    group = (take(data, "group", int, _NONE) or 0) if of_later_release else 0
    require(not group or group >> 30 == 1, "group")
    return LinkPlan(
        **settings,
        container=_loaded(data, "container", load_cidrs),
        host=_loaded(data, "host", load_cidrs),
        maps_ports=take(data, "mapsPorts", bool),
        group=group,
    )


def _loaded(data: Json, key: str, load: Callable[[object], object]) -> Any:
    try:
        return load(data.get(key))
    except ValueError as error:
        raise ValueError(f'its "{key}" is missing or invalid: {error}') from None
