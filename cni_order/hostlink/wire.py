"""Planning a host link from the kernel's state, making it, and comparing it with its plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..config.hostlink import HostLink
from ..host.netlink import Netlink
from ..host.netns import Netns
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.errors import INVALID_CONFIG, IO_FAILURE, CniError
from . import plan as planned
from .plan import Names, PlannedRoute, of_family


def make_plan(
    wanted: HostLink, primary: str | None, addresses: list[Cidr], maps_ports: bool, host: Netns, container: Netns
) -> LinkPlan:
    """`addresses` are those of the container's `primary` interface."""
    from .. import cidr

    fixed = [address for address in wanted.addresses if of_family(addresses, address.version)]
    usable = [address for address in addresses if of_family(fixed, address.version)]
    if not usable or not primary:
        families = " or ".join(f"IPv{address.version}" for address in wanted.addresses)
        raise _refusal(f"the container has no address to speak from; its primary interface needs an {families} one")
    mtu = wanted.mtu or container.mtu(primary) or 1500
    if mtu < 1280 and of_family(fixed, 6):
        raise CniError(INVALID_CONFIG, f"hostLink.mtu: {mtu} is too small for IPv6, which needs 1280")
    netlink = Netlink(host)
    own = [address for one in fixed for address in netlink.addresses(one.family, but=one)]
    for address in usable:
        if address.alone in (*own, *fixed):
            raise _refusal(f"the primary address {address.ip} is an address of the host")
        if netlink.host_route(address):
            raise _already_routed(address)
        if cidr.network(address) in wanted.routes:
            raise CniError(INVALID_CONFIG, f"hostLink.routes: {cidr.network(address)} is the primary's own subnet")
    return LinkPlan(
        ifname=wanted.ifname,
        mtu=mtu,
        container=tuple(dict.fromkeys(address.alone for address in usable)),
        fixed=tuple(fixed),
        host=tuple(dict.fromkeys(one for one in own if any(cidr.contains(subnet, one) for subnet in usable))),
        routes=tuple(route for route in wanted.routes if of_family(fixed, route.version)),
        allow=wanted.allow,
        maps_ports=maps_ports,
    )


def _refusal(why: str) -> CniError:
    return CniError(INVALID_CONFIG, f"hostLink: {why}")


def _already_routed(address: Cidr) -> CniError:
    return _refusal(
        f"the host already routes {address.ip} to another attachment's link; networks with a host link must not overlap"
    )


class _End:
    """One end of the link, and what it should have."""

    def __init__(self, netns: Netns, names: Names, plan: LinkPlan) -> None:
        self.on_host = netns.is_own
        self.netns = netns
        self.netlink = Netlink(netns)
        self.name = names.host_end if self.on_host else plan.ifname
        macs = (names.host_mac, names.container_mac)
        self.mac, self.peer_mac = macs if self.on_host else macs[::-1]
        self.alias = names.mark if self.on_host else None
        self.addresses = plan.fixed if self.on_host else ()
        self.neighbours = plan.container if self.on_host else plan.fixed
        routes = planned.host_routes if self.on_host else planned.container_routes
        self.routes: list[PlannedRoute] = [route for fixed in plan.fixed for route in routes(plan, fixed)]
        settings = (planned.host_sysctls if self.on_host else planned.container_sysctls)(plan)
        self.sysctls = {f"/proc/sys/net/{key.replace('/', f'/conf/{self.name}/')}": v for key, v in settings.items()}

    def __str__(self) -> str:
        return f"{self.name} {'on the host' if self.on_host else 'in the container'}"


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CniError(IO_FAILURE, f"hostLink: can't {what}: {error.strerror}") from None


def create(names: Names, plan: LinkPlan, host: Netns, container: Netns) -> None:
    outer, inner = _End(host, names, plan), _End(container, names, plan)
    with _doing(f"make {outer}"):
        outer.netlink.add_veth(outer.name, inner.name, container, (outer.mac, inner.mac), plan.mtu)
    for end in (inner, outer):
        with _doing(f"set up {end}"):
            _write_sysctls(end)
            end.netlink.set_up(end.name, end.alias)
    for end in (outer, inner):
        index = end.netns.index(end.name) or 0
        with _doing(f"configure {end}"):
            for address in end.addresses:
                end.netlink.add_address(index, address)
            for address in end.neighbours:
                end.netlink.add_neighbour(index, address, end.peer_mac)
        for route in end.routes:
            _add_route(end, index, route)


def _write_sysctls(end: _End) -> None:
    with end.netns.entered():
        for path, value in end.sysctls.items():
            try:
                with open(path, "r+b", buffering=0) as file:
                    file.write(value.encode())
            except FileNotFoundError:
                continue  # There is no IPv6 here, in the kernel or at this MTU.


def _add_route(end: _End, index: int, route: PlannedRoute) -> None:
    with _doing(f"route {route[0]} to {end}"):
        try:
            end.netlink.add_route(index, *route)
        except FileExistsError:
            if end.on_host:
                raise _already_routed(route[0]) from None
            raise _refusal(f"the container already has a route to {route[0]}") from None


def differences(names: Names, plan: LinkPlan, host: Netns, container: Netns) -> Iterator[str]:
    for end in (_End(host, names, plan), _End(container, names, plan)):
        link = end.netlink.link(end.name)
        if not link:
            yield f"{end} is missing"
            continue
        facts = (("kind", link.kind, "veth"), ("MAC", link.mac, end.mac), ("MTU", link.mtu, plan.mtu))
        for what, actual, expected in (*facts, ("alias", link.alias, end.alias or link.alias)):
            if actual != expected:
                yield f"{end} has {what} {actual!r}, not {expected!r}"
        if not link.up:
            yield f"{end} is down"
        yield from (f"{end} lacks {what}" for what in _missing(end, link.index, plan))


def _missing(end: _End, index: int, plan: LinkPlan) -> Iterator[str]:
    families = [fixed.family for fixed in plan.fixed]
    addresses = [address for family in families for address in end.netlink.addresses(family, index=index)]
    yield from (f"the address {address.ip}" for address in end.addresses if address not in addresses)
    routes = {route for family in families for route in end.netlink.routes(family, index)}
    for destination, source, gateway in end.routes:
        if (destination, source.ip, gateway and gateway.ip) not in routes:
            yield f"the route to {destination} from {source.ip}"
    neighbours = {item for family in families for item in end.netlink.neighbours(family, index).items()}
    yield from (f"the neighbour {one.ip}" for one in end.neighbours if (one.ip, end.peer_mac) not in neighbours)
    for path, value in end.sysctls.items() if end.on_host else ():
        try:
            with open(path) as file:
                if file.read().strip() != value:
                    yield f"{path.rpartition('/')[2]}={value}"
        except FileNotFoundError:
            continue
