"""Whether a netns is the one that a record describes. Paths, PIDs and inode numbers are all reused."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..host.netns import Netns, boot_id
from ..known import plugins as known
from ..spec.results import Result
from .model import Record

# Opens a record's netns anew, if it can be seen. One that is held open can't end, so commands keep this instead.
Opener = Callable[[], Netns | None]
Live = Sequence[tuple[Record, Opener]]


def is_recorded(record: Record, netns: Netns) -> bool:
    identity = record.origin.netns
    if not identity or identity[0] != netns.inode or record.origin.boot_id != boot_id():
        return False
    if identity[1] is not None:
        return identity[1] == netns.cookie
    # Before Linux 5.14 there is no cookie. A MAC that the ADD made is the next best proof.
    macs = {name: mac for name, (_, mac) in record.inside.items()} or {
        item.name: item.mac
        for chain in record.chains
        if chain.result
        for item in chain.result.interfaces
        if item.in_sandbox
    }
    renamed = {netns.name(index) or "": mac for index, mac in record.inside.values()}
    if not any(netns.mac(name) == mac for name, mac in (*macs.items(), *renamed.items()) if mac.strip("0:")):
        return False
    shared = any(chain.has(known.HAS_MASTERS_MAC) and chain.ips for chain in record.chains)
    return not shared or bool(record.ips & addresses_in(netns))


def addresses_in(netns: Netns) -> set[str]:
    from ..host.census import usable_addresses  # Only kernels without a cookie need these.
    from ..host.netlink import Rtnetlink

    return {ip for ip, _ in usable_addresses(Rtnetlink(netns))}


def find_netns(record: Record, path: str = "") -> Netns | None:
    """The record's netns, at the given path or the recorded one. None if it is gone."""
    for one in dict.fromkeys((path, record.origin.path)):
        if one and (netns := Netns.open(one)) and is_recorded(record, netns):
            return netns
    return None


def is_later_life(record: Record, previous: Result, path: str) -> bool:
    """Whether a runtime's prevResult describes an interface that the container was given since, without a record."""
    ifname = record.attachment.ifname
    listed, recorded = previous.interface(ifname), record.inside.get(ifname)
    if not listed or not recorded or listed.mac in ("", recorded[1]) or not (netns := Netns.open(path)):
        return False
    same = is_recorded(record, netns) and netns.index(ifname) == recorded[0]
    return not same and not netns.is_own and netns.mac(ifname) == listed.mac


def gone_interfaces(record: Record, netns: Netns | None) -> set[str]:
    """Those that its plugins made, and that are no longer in its netns."""
    made = (chain.ifname for chain in record.chains if chain.ifname in record.inside)
    return {name for name in made if netns and not netns.name(record.inside[name][0])}
