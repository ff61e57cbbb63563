"""The list of all kinds. An ADD with direct rules imports only the kinds that it writes, and not this."""

from __future__ import annotations

from .bandwidth import Bandwidth
from .forwarding import Forwarding
from .kind import Kind
from .leases import Leases
from .masquerade import Masquerade
from .openports import OpenPorts
from .ports import Ports
from .renewals import Renewals
from .spoofcheck import SpoofCheck
from .tuning import Tuning

# Listings and dry runs show them in this order: leases, rules from the outside in, and then the rest.
_KINDS = (
    Leases(),
    Ports(),
    Forwarding(),
    OpenPorts(),
    Masquerade(),
    SpoofCheck(),
    Bandwidth(),
    Tuning(),
    Renewals(),
)
_BY_NAME: dict[str, Kind] = {kind.name: kind for kind in _KINDS}


def kinds() -> dict[str, Kind]:
    """All kinds, by name."""
    return _BY_NAME
