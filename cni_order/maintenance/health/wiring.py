"""Checks of what live attachments' interfaces stand on. `repair` leaves these alone: an operator may mean them."""

from __future__ import annotations

from collections.abc import Iterator

from ...config.chains import Chain
from ...context import Context
from ...findings import ERROR, WARNING, Finding
from ...host.netns import Netns
from ...host.rtnetlink import Rtnetlink
from ...known import plugins as known
from ...records.identity import Live
from ...records.model import Record
from ..repair import is_at_rest

_UP, _RUNNING = 0x1, 0x40
_FORWARDING = {4: "net.ipv4.ip_forward", 6: "net.ipv6.conf.all.forwarding"}


def examine(context: Context, live: Live) -> Iterator[Finding]:
    own = {address.ip for _, address in Rtnetlink(context.host).addresses()}
    for record, opener in live:
        found, netns = [], opener()
        for chain in (chain for chain in record.chains if chain.ips):
            found += list(_on_host(context.host, record, chain)) or list(_inside(netns, record, chain))
            found += _gateways(own, record, chain)
        yield from found if found and is_at_rest(context, record) else ()


def _on_host(host: Netns, record: Record, chain: Chain) -> Iterator[Finding]:
    for master in (one.master for one in chain.delegates if one.master):
        if (flags := host.flags(master)) is not None and not flags & _UP:
            yield _down(record, master)
        elif flags is not None and not flags & _RUNNING:
            message = f"{record.attachment}: its master {master} has no carrier"
            yield Finding("interface-down", ERROR, message, "Check its cable and its switch port.")
    listed = chain.result.interfaces if chain.result else ()
    for name in (item.name for item in listed if not item.in_sandbox and item.name in record.outside):
        if (flags := host.flags(name)) is None:
            message = f"{record.attachment}: {name} on the host is gone"
            yield Finding("restart-needed", ERROR, message, "Restart the container.")
        elif not flags & _UP:
            yield _down(record, name)


def _inside(netns: Netns | None, record: Record, chain: Chain) -> Iterator[Finding]:
    if not netns or chain.ifname not in record.inside:
        return
    # A tap has no carrier until its program opens it. A master that no config names shows only in the carrier.
    needed = _UP | (_RUNNING if chain.may_have(known.ON_A_MASTER) else 0)
    if (name := netns.name(record.inside[chain.ifname][0])) and (netns.flags(name) or 0) & needed != needed:
        message = f"{record.attachment}: {name} is down or has no carrier"
        yield Finding("interface-down", ERROR, message, "Set it, or its master, up.")


def _gateways(own: set[str], record: Record, chain: Chain) -> Iterator[Finding]:
    listed = chain.result.addresses if chain.result and chain.host_is_gateway else ()
    for gateway in (address.gateway for address in listed if address.gateway):
        if gateway.ip not in own:
            message = f"{record.attachment}: the host no longer has its gateway address, {gateway.ip}"
            yield Finding("gateway-missing", ERROR, message, "Add it again, or restart the container.")
        setting = _FORWARDING[gateway.version]
        with open("/proc/sys/" + setting.replace(".", "/")) as file:
            if file.read().strip() == "0":
                yield Finding(
                    "forwarding-off", WARNING, f"{chain.network} needs the host to forward", f"Set {setting}=1."
                )


def _down(record: Record, name: str) -> Finding:
    return Finding("interface-down", ERROR, f"{record.attachment}: {name} is down", f"Run ip link set {name} up.")
