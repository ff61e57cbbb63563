"""What breaks a live container's path and isn't ours to put right: what is down, gone or elsewhere, and forwarding."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from ...config.chains import Chain
from ...context import Context
from ...findings import ERROR, WARNING, Finding
from ...host.lan import forwarding_remedy
from ...host.netns import Netns, forwarding_off, is_sysctl_on, uptime
from ...host.rtmessages import IFF_RUNNING, IFF_UP, RT_TABLE_UNSPEC, RTPROT_RA
from ...host.rtnetlink import Rtnetlink
from ...hostlink.policy import Names
from ...known import plugins as known
from ...live.outcome import Outcome
from ...records.cache import chains_with_earlier_plugins, is_unchanged
from ...records.identity import Live, gone_interfaces
from ...records.model import Record
from ...repair.masters import master_of
from ...repair.paths import recorded_path
from ...repair.veths import VethPath
from ...spec.addresses import Cidr
from ...spec.errors import CniError
from ...teardown.liveness import NetnsSearch
from .adoption import in_calls
from .mending import is_at_rest


def check_wiring(context: Context, live: Live, unmended: Iterable[Outcome]) -> Iterator[Finding]:
    """Findings for the live containers whose path on the host is broken in a way that `repair` leaves alone.

    `unmended` is what their host links and paths still lack. Until that is back, an attachment's routes say nothing.
    """
    in_need = {outcome.record.attachment if outcome.record else None for outcome in unmended}
    wiring = _Wiring(context)
    troubled: dict[Record, list[Finding]] = {}
    for record, opener in live:
        is_mended = record.attachment not in in_need and not (record.link and None in in_need)
        if findings := list(wiring.check(record, opener(), with_routes=is_mended)):
            troubled[record] = findings
    called = in_calls(context, troubled)
    for record, findings in troubled.items():
        if record.attachment.container_id not in called and is_at_rest(context, record):
            yield from findings


def check_severed(context: Context, stale: Iterable[Record]) -> Iterator[Finding]:
    """An error for each of these stale cache entries whose container still runs a task, though its interface is gone.

    With no record of its netns, the rest of cni-order takes such a container for one that has stopped.
    """
    search = NetnsSearch(context)
    booted = time.time() - uptime()
    for entry in stale:
        ifname, netns = entry.attachment.ifname, None
        with suppress(CniError):
            netns = Netns.open(entry.origin.path) if entry.created > booted else None
        if not netns or netns.is_own or netns.index(ifname) or not search.census.task(netns.inode):
            continue
        # A path may have passed to another container, whose netns is then younger than the entry.
        if os.stat(netns.fd).st_mtime <= entry.created and not in_calls(context, [entry]) and is_unchanged(entry):
            message = f"{entry.attachment}: {ifname} is gone, as when its master or host end is deleted"
            yield Finding("restart-needed", ERROR, message, "Restart the container.").about(entry.attachment)


class _Wiring:
    """One look at the host's interfaces, routes and forwarding."""

    def __init__(self, context: Context) -> None:
        """Open a netlink socket on the host, and read nothing yet."""
        self._context = context
        self._host = context.host
        self._netlink = Rtnetlink(context.host)
        self._forwarding_off = cache(forwarding_off)

    def check(self, record: Record, netns: Netns | None, *, with_routes: bool) -> Iterator[Finding]:
        """The findings for one attachment. Of each interface's faults, only those that the others may follow from."""
        for chain in chains_with_earlier_plugins(record):
            if not chain.ips:
                continue
            path = recorded_path(self._context, record, chain)
            device, addresses = _way_in(record, chain, path)
            faults = [*self._check_master(record, chain, netns), *self._check_host_interfaces(record, chain, path)]
            if not faults:
                faults += _check_container_side(netns, record, chain)
            if not faults and with_routes and not gone_interfaces(record, netns):
                faults += self._check_routes(record, device, addresses)
            yield from (finding.about(record.attachment) for finding in faults)
            if path:
                yield from self._check_forwarding(chain, path)

    def _check_master(self, record: Record, chain: Chain, netns: Netns | None) -> Iterator[Finding]:
        """An error if the chain's master is down, or has no carrier."""
        master = master_of(self._host, chain, netns)
        flags = self._host.flags(master) if master else None
        if not master or flags is None:
            return
        if not flags & IFF_UP:
            yield _interface_down(record, master)
        elif not flags & IFF_RUNNING:
            message = f"{record.attachment}: its master {master} has no carrier"
            yield Finding("interface-down", ERROR, message, "Check its cable and its switch port.")

    def _check_host_interfaces(self, record: Record, chain: Chain, path: VethPath | None) -> Iterator[Finding]:
        """Errors for the chain's interfaces on the host that are down or gone, or on another bridge than their own."""
        listed = chain.result.names_on_host if chain.result else ()
        for name in (name for name in listed if name in record.outside):
            if (flags := self._host.flags(name)) is not None and not flags & IFF_UP:
                yield _interface_down(record, name)
            elif flags is None and not (path and name == path.bridge):
                message = f"{record.attachment}: {name} on the host is gone"
                yield Finding("restart-needed", ERROR, message, "Restart the container.")
        if not path:
            return
        bridge = self._host.index(path.bridge) if path.bridge else None
        if path.bridge and not bridge:
            remedy = f"Bring {path.bridge} back, as the next container's start does, and run cni-order repair."
            yield Finding("interface-down", ERROR, f"{record.attachment}: its bridge {path.bridge} is gone", remedy)
        veth = self._netlink.link(path.veth)
        if veth and veth.master not in (0, bridge):
            master = self._netlink.link(self._host.name(veth.master) or "")
            if master and (path.bridge or master.kind == "bridge"):
                message = f"{record.attachment}: {veth.name} has been put on {master.name}"
                remedy = f"Run ip link set {veth.name} nomaster, and then cni-order repair."
                yield Finding("interface-down", ERROR, message, remedy)

    def _check_routes(self, record: Record, device: str, addresses: list[Cidr]) -> Iterator[Finding]:
        """An error for each of these addresses to which the host doesn't route by `device`."""
        index = self._host.index(device)
        for address in addresses:
            taken, _ = self._netlink.route_to(address) or (0, False)
            if taken == index:
                continue
            link = self._netlink.link(device)
            if not link or link.master:  # The routes of a VRF's interface are in that one's table.
                return
            instead = f"by {self._host.name(taken)}" if taken else "nowhere"
            message = f"{record.attachment}: the host routes {address.ip} {instead}, and not by {device}"
            remedy = f"Remove the route or rule that takes it, which ip route get {address.ip} fibmatch shows."
            yield Finding("subnets-overlap", ERROR, message, remedy)

    def _check_forwarding(self, chain: Chain, path: VethPath) -> Iterator[Finding]:
        """Warnings if the host is the chain's gateway, and doesn't forward, or not from that interface."""
        message = f"{chain.network} needs the host to forward"
        for version in sorted({gateway.version for gateway in path.gateways.values()}):
            if setting := self._forwarding_off(version):
                remedy = forwarding_remedy(self._host, version, setting)
                yield Finding("forwarding-off", WARNING, message, remedy, network=chain.network)
            elif version == 4 and self._host.index(path.device) and not is_sysctl_on(path.device, "forwarding"):
                remedy = f"Set net/ipv4/conf/{path.device}/forwarding=1."
                yield Finding("forwarding-off", WARNING, f"{message} from {path.device}", remedy, network=chain.network)


def _way_in(record: Record, chain: Chain, path: VethPath | None) -> tuple[str, list[Cidr]]:
    """The host's interface that leads straight to a chain's addresses, and those addresses. Both are empty if none."""
    if record.link and chain.ifname == record.primary:
        return Names(record.attachment).host_end, list(record.link.container)
    return (path.device, list(path.gateways)) if path else ("", [])


def _check_container_side(netns: Netns | None, record: Record, chain: Chain) -> Iterator[Finding]:
    """An error if the chain's interface in the container is down, or has lost its carrier or routes by its master."""
    if not netns or chain.ifname not in record.inside:
        return
    # A tap has no carrier until its program opens it.
    needed = IFF_UP | (IFF_RUNNING if chain.may_have(known.ON_A_MASTER) else 0)
    if (name := netns.name(record.inside[chain.ifname][0])) and (netns.flags(name) or 0) & needed != needed:
        message = f"{record.attachment}: {name} is down or has no carrier"
        yield Finding("interface-down", ERROR, message, "Set it, or its master, up.")
    elif name and chain.may_have(known.ON_A_MASTER) and _was_stripped_by_master(netns, name, chain):
        message = f"{record.attachment}: {name} has lost its routes, as when its master is set down"
        yield Finding("restart-needed", ERROR, message, "Restart the container.")


def _was_stripped_by_master(netns: Netns, name: str, chain: Chain) -> bool:
    """Whether an interface is a vlan that seems to have gone down with its master, and to have lost its routes then.

    A container may remove routes on purpose, so they are never put back. Nor do they count as lost unless the interface
    has been without carrier, all are gone, no other interface has taken one over, and it has none by any gateway.
    """
    netlink = Rtnetlink(netns)
    link = netlink.link(name)
    if not link or link.kind != "vlan" or not link.carrier_losses or not chain.result:
        return False
    recorded = {route.destination.network for route in chain.result.routes}
    recorded |= {address.network for address in chain.addresses if address.version == 6}  # IPv4 keeps its addresses.
    for version in (4, 6):
        for index, routes in netlink.routes(version, RT_TABLE_UNSPEC).items():
            # A router's advertisement brings its routes back by itself.
            for route in (route for route, protocol in routes.items() if protocol != RTPROT_RA):
                if route.destination in recorded or (index == link.index and route.gateway):
                    return False
    return bool(recorded)


def _interface_down(record: Record, name: str) -> Finding:
    """The error for a host interface of this attachment that is down."""
    remedy = f"Run ip link set {name} up, and then cni-order repair."
    return Finding("interface-down", ERROR, f"{record.attachment}: {name} is down", remedy)
