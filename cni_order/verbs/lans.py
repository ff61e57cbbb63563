"""Which delegates put a container on a LAN that other machines share, and by which interface the host is on it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..config.chains import Chain, Delegate
from ..host.bridge_ports import port_indexes
from ..host.netns import Netns
from ..known import plugins as known
from ..spec.document import get


def lan_interfaces(host: Netns, chains: Sequence[Chain]) -> dict[str, str]:
    """The host's interface on the LAN of each delegate whose addresses can be probed, by the delegate's path."""
    interfaces = {}
    for chain in chains:
        for delegate in chain.delegates:
            if not (delegate.has(known.LEASES_IN_FILES) or delegate.has(known.FIXED_ADDRESSES)):
                continue
            with suppress(OSError):  # The plugin will say so if it can't use the interface either.
                if name := _bridge_with_uplink(host, delegate) or _master(host, delegate):
                    interfaces[delegate.path] = name
    return interfaces


def _bridge_with_uplink(host: Netns, delegate: Delegate) -> str | None:
    """The name of the delegate's bridge, if it has a port that is no container's.

    With `vlan` there is none, since what the bridge itself sends would reach another VLAN than the container's.
    """
    index = host.index(delegate.bridge or "")
    name = host.name(index) if index else None  # The config may give an alternative name.
    if not index or not name or get(delegate.config, "vlan"):
        return None
    for port in port_indexes(name, index):
        port_name = host.name(port)
        if port_name and not port_name.startswith("veth"):
            return name
    return None


def _master(host: Netns, delegate: Delegate) -> str | None:
    """The name of the master of a macvlan, or of an ipvlan in L2 mode, if the host has that interface."""
    if not delegate.is_on_masters_lan:
        return None
    if delegate.master:
        return host.name(host.index(delegate.master) or 0)  # The config may give an alternative name.
    from ..host.rtnetlink import Rtnetlink  # Most calls load netlink later, while their first delegate runs.

    netlink = Rtnetlink(host)
    return next(iter(netlink.uplinks(4) or netlink.uplinks(6)), None)
