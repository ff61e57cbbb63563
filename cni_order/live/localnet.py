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
from ..host.conntrack import forget_udp_to
from ..host.netns import Netns, is_sysctl_on, with_hidden
from ..host.rtmessages import Link
from ..host.rtnetlink import Rtnetlink
from ..records.model import Record
from ..spec.document import get
from ..spec.results import Result

_FOLDER = "/proc/sys/net/ipv4/conf"
_CONTAINERS_ENDS = ("veth", PREFIX)


def add_portmap(context: Context, record: Record, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
    """portmap's ADD. It is shown an empty folder for the settings of an interface that must stay shut."""
    add = partial(context.delegates(record).add, delegate, chain, record.origin.path)
    link = _about_to_open(context, delegate, chain)
    if link and _must_stay_shut(context, record, chain, link):
        return with_hidden(f"{_FOLDER}/{link.name}", add)
    if link:
        _shut_loopback(context, link)
    return add()


def finish_for_portmap(context: Context, record: Record, chain: Chain) -> None:
    """Do what portmap does once its rules stand: set `route_localnet`, and forget the UDP flows to the host ports.

    This is for direct rules, where portmap isn't run. It must be the chain's only delegate.
    """
    (delegate,) = chain.delegates
    link = _about_to_open(context, delegate, chain)
    if link and not _must_stay_shut(context, record, chain, link):
        _shut_loopback(context, link)
        with open(f"{_FOLDER}/{link.name}/route_localnet", "wb", buffering=0) as file:
            file.write(b"1")
    udp_entries = (entry for entry in delegate.port_mappings if get(entry, "protocol").lower() == "udp")
    if ports := {get(entry, "hostPort") for entry in udp_entries}:
        try:
            forget_udp_to(context.host, ports, [address.version for address in chain.first_addresses])
        except OSError as error:  # To portmap, too, that is no reason to fail.
            context.log.warning(f"can't forget the UDP flows to the host ports: {error.strerror}")


def _shut_loopback(context: Context, link: Link) -> None:
    if not loopback.shut(context.host):
        context.log.warning(f"this kernel has no XFRM, so the host's 127.0.0.1 can be reached through {link.name}")


def _about_to_open(context: Context, delegate: Delegate, chain: Chain) -> Link | None:
    """The interface on which portmap would turn it on."""
    netlink, snat = Rtnetlink(context.host), get(delegate.config, "snat") is not False
    target = next((one for one in chain.addresses if one.version == 4 and snat), None)
    name = target and (route := netlink.route_to(target)) and context.host.name(route[0])
    return netlink.link(name) if name and not _is_on(name) else None


def _must_stay_shut(context: Context, record: Record, chain: Chain, link: Link) -> bool:
    """Whether the interface is an uplink that no host port needs opened."""
    if not leads_off_the_node(Rtnetlink(context.host), link):
        return False
    own = (netns := Netns.open(record.origin.path)) and Rtnetlink(netns).link(chain.ifname)
    beneath = own and own.leads_to and own.leads_to[1] == link.index  # It is the container's master, or its host end.
    if own and beneath and own.kind == "veth":
        return False
    # A master can't reach its own macvlans, and a host link serves 127.0.0.1 itself.
    return bool(beneath) or (get(record.config, "hostLink") is not None and not chain.host_is_gateway)


def _is_on(name: str) -> bool:
    return is_sysctl_on(name, "route_localnet")


def leads_off_the_node(netlink: Rtnetlink, link: Link) -> bool:
    """A veth is an uplink where the node is a container itself. Then it isn't named as a container's end is."""
    if link.kind == "bridge":
        ports = (one for one in netlink.links("") if one.master == link.index and one.kind != "tun")
        return any(leads_off_the_node(netlink, one) for one in ports)
    if link.kind == "veth":
        return bool(link.leads_to) and not link.name.startswith(_CONTAINERS_ENDS)
    return link.name != "lo"


def opened_interfaces(host: Netns) -> list[str]:
    """The interfaces that have it on, or `all`. A host link's own guard keeps its container out."""
    return [name for name in ("all", *host.names()) if name != "lo" and not name.startswith(PREFIX) and _is_on(name)]


def opened_uplinks(host: Netns) -> list[str]:
    """The uplinks that have it on by themselves. For `all`, kube-proxy has a firewall rule."""
    netlink = Rtnetlink(host)
    opened = [link for link in netlink.links("") if _is_on(link.name) and leads_off_the_node(netlink, link)]
    addressed = {index for index, address in netlink.addresses() if address.version == 4}
    return [link.name for link in opened if link.index in addressed or link.kind != "veth"]
