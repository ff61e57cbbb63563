"""portmap's `route_localnet`, which it sets for good on whichever interface routes the container's address.

That lets the host dial a host port at 127.0.0.1. `host.loopback` keeps everybody else out, so it is shut first. Not
every kernel can do that, so the setting is also kept off any uplink that has no need of it.
"""

from __future__ import annotations

from functools import partial

from ..config.chains import Chain, Delegate
from ..config.hostlink import PREFIX
from ..context import Context
from ..host import loopback
from ..host.background import with_hidden
from ..host.conntrack import forget_udp_to
from ..host.netns import Netns, is_sysctl_on
from ..host.rtmessages import Link
from ..host.rtnetlink import Rtnetlink
from ..records.model import Record
from ..spec.document import get
from ..spec.results import Result

_FOLDER = "/proc/sys/net/ipv4/conf"
_CONTAINERS_ENDS = ("veth", PREFIX)


def add_portmap(context: Context, record: Record, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
    """Run portmap's ADD without letting it expose the host's loopback, and return what `Delegates.add` does.

    The loopback is shut first. For an interface that must stay shut, portmap is shown an empty folder of settings.
    """
    add = partial(context.delegates(record).add, delegate, chain, record.origin.path)
    link = _link_that_portmap_opens(context, delegate, chain)
    if link and _must_stay_shut(context, record, chain, link):
        return with_hidden(f"{_FOLDER}/{link.name}", add)
    if link:
        _guard_host_loopback(context, link)
    return add()


def finish_for_portmap(context: Context, record: Record, chain: Chain) -> None:
    """Do what portmap does once its rules stand: set `route_localnet`, and forget the UDP flows to the host ports.

    This is for direct rules, where portmap isn't run. It must be the chain's only delegate.
    """
    (delegate,) = chain.delegates
    link = _link_that_portmap_opens(context, delegate, chain)
    if link and not _must_stay_shut(context, record, chain, link):
        open_for_host_ports(context, link)
    udp_entries = (entry for entry in delegate.port_mappings if get(entry, "protocol").lower() == "udp")
    if ports := {get(entry, "hostPort") for entry in udp_entries}:
        try:
            forget_udp_to(context.host, ports, [address.version for address in chain.first_addresses])
        except OSError as error:  # To portmap, too, that is no reason to fail.
            context.log.warning(f"can't forget the UDP flows to the host ports: {error.strerror}")


def open_for_host_ports(context: Context, link: Link) -> None:
    """Turn `route_localnet` on for one of the host's interfaces, after shutting the loopback to others."""
    _guard_host_loopback(context, link)
    with open(f"{_FOLDER}/{link.name}/route_localnet", "wb", buffering=0) as file:
        file.write(b"1")


def _guard_host_loopback(context: Context, link: Link) -> None:
    """Keep others away from the host's loopback before `link` is opened, or warn that this kernel can't."""
    if not loopback.shut(context.host):
        context.log.warning(f"this kernel has no XFRM, so the host's 127.0.0.1 can be reached through {link.name}")


def _link_that_portmap_opens(context: Context, delegate: Delegate, chain: Chain) -> Link | None:
    """The host's interface on which portmap would turn `route_localnet` on. None if it wouldn't, or it is on."""
    if get(delegate.config, "snat") is False:
        return None
    target = next((address for address in chain.addresses if address.version == 4), None)
    if not target:
        return None
    netlink = Rtnetlink(context.host)
    route = netlink.route_to(target)
    name = context.host.name(route[0]) if route else None
    if not name or _has_route_localnet(name):
        return None
    return netlink.link(name)


def _must_stay_shut(context: Context, record: Record, chain: Chain, link: Link) -> bool:
    """Whether `link` is an uplink on which no host port needs `route_localnet`, so that it must stay off."""
    if not leads_off_the_node(Rtnetlink(context.host), link):
        return False
    netns = Netns.open(record.origin.path)
    inner = Rtnetlink(netns).link(chain.ifname) if netns else None
    if inner and inner.leads_to and inner.leads_to[1] == link.index:
        # It is the container's host end, which needs it, or its master, which can't reach its own macvlans anyway.
        return inner.kind != "veth"
    # A host link serves 127.0.0.1 itself.
    return get(record.config, "hostLink") is not None and not chain.host_is_gateway


def _has_route_localnet(name: str) -> bool:
    """Whether `route_localnet` is on for an interface of the host, or for `all`."""
    return is_sysctl_on(name, "route_localnet")


def leads_off_the_node(netlink: Rtnetlink, link: Link) -> bool:
    """Whether a host's interface is an uplink, or a bridge that has one.

    A veth is an uplink where the node is a container itself. Then it isn't named as a container's end is.
    """
    if link.kind == "bridge":
        ports = (port for port in netlink.links("") if port.master == link.index and port.kind != "tun")
        return any(leads_off_the_node(netlink, port) for port in ports)
    if link.kind == "veth":
        return bool(link.leads_to) and not link.name.startswith(_CONTAINERS_ENDS)
    return link.name != "lo"


def opened_interfaces(host: Netns) -> list[str]:
    """The names of the interfaces that have `route_localnet` on, and `all` if that has.

    Host links are left out, since their own guard keeps their containers out.
    """
    return [
        name
        for name in ("all", *host.names())
        if name != "lo" and not name.startswith(PREFIX) and _has_route_localnet(name)
    ]


def opened_uplinks(host: Netns) -> list[str]:
    """The names of the uplinks that have `route_localnet` on by themselves. For `all`, kube-proxy has a rule."""
    netlink = Rtnetlink(host)
    opened = [
        link for link in netlink.links("") if _has_route_localnet(link.name) and leads_off_the_node(netlink, link)
    ]
    addressed = {index for index, address in netlink.addresses() if address.version == 4}
    return [link.name for link in opened if link.index in addressed or link.kind != "veth"]
