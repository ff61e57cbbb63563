"""Listing the places where the kinds keep their objects, for a teardown. What can't be read is noted, never absent."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ..context import Context
from ..firewall.reader import Reader
from ..objects.kind import Places
from ..objects.kinds import kinds
from ..objects.sweep import HostListing
from ..spec.errors import CniError, as_cni_error


def list_places(
    context: Context, places: Sequence[Places], *, whole: bool = False, broken: Mapping[str, CniError] = {}
) -> HostListing:
    """List these chains, devices and files, and as little else as will do.

    `whole` also shows who else jumps to those chains. An iptables program in `broken` isn't asked again.
    """
    listing = HostListing()
    listing.errors.update(broken)
    reader = Reader(context.firewalls, context.nft, listing, whole=whole)
    reader.list_chains({chain for place in places for chain in place.chains})
    _list_native(context, reader, listing, places)
    for place in places:
        for name in place.devices:
            if index := context.host.index(name):
                listing.devices[name] = index
    listing.files = {path for place in places for path in place.files if os.path.lexists(path)}
    return listing


def list_marks(context: Context) -> HostListing:
    """List all of the firewall in which a rule may name a container."""
    listing, places = HostListing(), [kind.places(None) for kind in kinds().values()]
    reader = Reader(context.firewalls, context.nft, listing, whole=True)
    reader.list_tables([chain for place in places for chain in place.chains])
    _list_native(context, reader, listing, places)
    return listing


def _list_native(context: Context, reader: Reader, listing: HostListing, places: Sequence[Places]) -> None:
    """Add the places' nftables chains to the listing, and if there are any, the names of the host's links."""
    to_read = {chain for place in places for chain in place.native}
    to_probe = {chain for place in places for chain in place.native_unread}
    try:
        reader.list_native_chains(to_read, to_probe)
        if listing.native:
            listing.links = frozenset(context.host.names())
    except (CniError, OSError) as error:
        listing.errors["nft"] = as_cni_error(error)
