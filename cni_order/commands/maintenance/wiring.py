"""For `doctor`: whether the live containers' interfaces, masters and gateways are there and up."""

from __future__ import annotations

from collections.abc import Iterator

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl.ifinfmsg import IFF_RUNNING, IFF_UP

from ...config.chains import Chain
from ...context import Context
from ...findings import ERROR, WARNING, Finding
from ...host.lan import forwarding_remedy
from ...host.netns import Netns, forwarding_off
from ...known import plugins as known
from ...records.identity import Live
from ...records.model import Record
from .mending import is_at_rest


def check_wiring(context: Context, live: Live) -> Iterator[Finding]:
    """Findings for live containers whose interfaces, masters or gateways are down or gone."""
    with IPRoute() as ip:
        host_ips = {message.get("local") or message.get("address") for message in ip.get_addr()}
    for record, opener in live:
        netns = opener()
        findings = []
        for chain in record.chains:
            if not chain.ips:
                continue
            if on_host := list(_check_host_side(context.host, record, chain)):
                findings += on_host
            else:  # A fault on the host would show inside too.
                findings += _check_container_side(netns, record, chain)
            findings += _check_gateways(context.host, host_ips, record, chain)
        if findings and is_at_rest(context, record):
            yield from findings


def _check_host_side(host: Netns, record: Record, chain: Chain) -> Iterator[Finding]:
    """Errors for the chain's master or host interfaces that are down, without a carrier, or gone."""
    for master in (delegate.master for delegate in chain.delegates if delegate.master):
        if (flags := host.flags(master)) is not None and not flags & IFF_UP:
            yield _interface_down(record, master)
        elif flags is not None and not flags & IFF_RUNNING:
            message = f"{record.attachment}: its master {master} has no carrier"
            yield Finding("interface-down", ERROR, message, "Check its cable and its switch port.")
    listed = chain.result.interfaces if chain.result else ()
    for name in (item.name for item in listed if not item.in_sandbox and item.name in record.outside):
        if (flags := host.flags(name)) is None:
            message = f"{record.attachment}: {name} on the host is gone"
            yield Finding("restart-needed", ERROR, message, "Restart the container.")
        elif not flags & IFF_UP:
            yield _interface_down(record, name)


def _check_container_side(netns: Netns | None, record: Record, chain: Chain) -> Iterator[Finding]:
    """An error if the chain's interface in the container is down, or is on a master and has no carrier."""
    if not netns or chain.ifname not in record.inside:
        return
    # A tap has no carrier until its program opens it. A master that no config names shows only in the carrier.
    needed = IFF_UP | (IFF_RUNNING if chain.may_have(known.ON_A_MASTER) else 0)
    if (name := netns.name(record.inside[chain.ifname][0])) and (netns.flags(name) or 0) & needed != needed:
        message = f"{record.attachment}: {name} is down or has no carrier"
        yield Finding("interface-down", ERROR, message, "Set it, or its master, up.")


def _check_gateways(host: Netns, host_ips: set[str], record: Record, chain: Chain) -> Iterator[Finding]:
    """Findings if the host should be the chain's gateway, but lacks that address or doesn't forward."""
    if not chain.result or not chain.host_is_gateway:
        return
    for gateway in (address.gateway for address in chain.result.addresses if address.gateway):
        if gateway.ip not in host_ips:
            message = f"{record.attachment}: the host no longer has its gateway address, {gateway.ip}"
            yield Finding("gateway-missing", ERROR, message, "Add it again, or restart the container.")
        if setting := forwarding_off(gateway.version):
            remedy = forwarding_remedy(host, gateway.version, setting)
            yield Finding("forwarding-off", WARNING, f"{chain.network} needs the host to forward", remedy)


def _interface_down(record: Record, name: str) -> Finding:
    """The error for a host interface of this attachment that is down."""
    return Finding("interface-down", ERROR, f"{record.attachment}: {name} is down", f"Run ip link set {name} up.")
