"""`slaac`: reporting the addresses that a router gives the primary interface.

They are in no chain's own result, since no plugin has leased them or written rules for them.
"""

from __future__ import annotations

from contextlib import suppress

from ..context import Context, Request
from ..host.lan import wait_for_router
from ..host.netns import Netns
from ..ordering import order
from ..spec.errors import ConfigError
from ..spec.results import Address, Result
from ..spec.value import replace

_SECONDS_TO_WAIT = 5


def with_slaac_addresses(context: Context, request: Request, parts: list[Result], netns: Netns | None) -> list[Result]:
    """Wait for a router to address the primary interface, and add those addresses to the results that list it."""
    ifname = _likely_primary(request, parts)
    cidrs = wait_for_router(netns, ifname, _SECONDS_TO_WAIT) if netns else []
    if not cidrs:
        context.log.warning(f"slaac: no router gave {ifname} an address within {_SECONDS_TO_WAIT} seconds")
    listed = {address.cidr.ip for part in parts for address in part.addresses}
    new = tuple(Address(cidr, None, (ifname, True), {"address": str(cidr)}) for cidr in cidrs if cidr.ip not in listed)
    return [replace(part, addresses=part.addresses + new) if part.interface(ifname) else part for part in parts]


def _likely_primary(request: Request, parts: list[Result]) -> str:
    """The name of the primary interface, as far as that can be told before the router has answered."""
    wanted, ifname = request.settings.primary, request.attachment.ifname
    with suppress(ConfigError):  # `primary.subnets` may match only the addresses that are still to come.
        if primary := order(parts, wanted, ifname).primary:
            return primary[0]
    return wanted.ifname or ifname
