"""Whether a netns is the one that a record describes. Paths, PIDs and inode numbers are all reused."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..host.netns import Netns, boot_id
from ..known import plugins as known
from ..spec.results import Result
from .model import Record

# Opens a record's netns anew, if it can be seen. One that is held open can't end, so commands keep this instead.
Opener = Callable[[], Netns | None]
# Attachments that are alive, each with the means to open its netns.
Live = Sequence[tuple[Record, Opener]]


def is_recorded(record: Record, netns: Netns) -> bool:
    """Whether this netns is the very one in which the record's ADD ran."""
    if not record.origin.netns:
        return False
    inode, cookie = record.origin.netns
    if inode != netns.inode or record.origin.boot_id != boot_id():
        return False
    if cookie is not None:
        return cookie == netns.cookie
    # Before Linux 5.14 there is no cookie. A MAC that the ADD made is the next best proof.
    if not _has_recorded_mac(record, netns):
        return False
    mac_is_shared = any(chain.has(known.HAS_MASTERS_MAC) and chain.ips for chain in record.chains)
    return not mac_is_shared or bool(record.ips & addresses_in(netns))


def _has_recorded_mac(record: Record, netns: Netns) -> bool:
    """Whether an interface of the netns, found by its recorded name or index, has the MAC that the record gives it."""
    by_name = {name: mac for name, (_, mac) in record.inside.items()}
    if not by_name:
        results = [chain.result for chain in record.chains if chain.result]
        by_name = {item.name: item.mac for result in results for item in result.interfaces if item.in_sandbox}
    by_current_name = {netns.name(index) or "": mac for index, mac in record.inside.values()}
    expected = [*by_name.items(), *by_current_name.items()]
    return any(netns.mac(name) == mac for name, mac in expected if mac.strip("0:"))


def addresses_in(netns: Netns) -> set[str]:
    """The usable addresses on all interfaces of a netns."""
    from ..host.census import usable_addresses  # Only kernels without a cookie need these.
    from ..host.rtnetlink import Rtnetlink

    return {ip for ip, _ in usable_addresses(Rtnetlink(netns))}


def find_netns(record: Record, path: str = "") -> Netns | None:
    """The record's netns, at the given path or the recorded one. None if it is gone."""
    for candidate in dict.fromkeys((path, record.origin.path)):
        netns = Netns.open(candidate) if candidate else None
        if netns and is_recorded(record, netns):
            return netns
    return None


def is_later_life(record: Record, previous: Result, path: str) -> bool:
    """Whether a runtime's prevResult describes an interface that the container was given since, without a record."""
    ifname = record.attachment.ifname
    listed = previous.interface(ifname)
    if not listed or ifname not in record.inside:
        return False
    recorded_index, recorded_mac = record.inside[ifname]
    if listed.mac in ("", recorded_mac):
        return False
    netns = Netns.open(path)
    if not netns:
        return False
    is_same_interface = is_recorded(record, netns) and netns.index(ifname) == recorded_index
    return not is_same_interface and not netns.is_own and netns.mac(ifname) == listed.mac


def gone_interfaces(record: Record, netns: Netns | None) -> set[str]:
    """The names of the interfaces that the record's plugins made and that have left its netns. Empty with no netns."""
    if not netns:
        return set()
    made = (chain.ifname for chain in record.chains if chain.ifname in record.inside)
    return {name for name in made if not netns.name(record.inside[name][0])}
