"""One link's veth pair against its plan. The same list of differences makes it, checks it and mends it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial

from ..config.hostlink import PREFIX
from ..host import ebpf, tc
from ..host.netns import Netns
from ..host.rtmessages import (
    IFLA_ADDRESS,
    IFLA_GROUP,
    IFLA_IFALIAS,
    IFLA_MTU,
    RTPROT_KERNEL,
    RTPROT_STATIC,
    Link,
    packed_mac,
)
from ..host.rtnetlink import Rtnetlink
from ..objects.kind import Difference, Obstacle
from ..records.identity import Opener
from ..records.model import Record
from ..spec.addresses import Cidr, KernelRoute, RoutingRule
from ..spec.errors import CniError, LinkError
from . import guard, policy
from .plan import HARMLESS, End, container_end, host_end, refusal
from .policy import Names


def _lack(what: str, remedy: Callable[[], object] | None) -> Difference:
    """With no remedy it takes a restart of the container."""
    return Difference(what, [remedy]) if remedy else Difference(what, obstacle=Obstacle.RESTART)


def put_right(difference: Difference) -> None:
    """One that this module has found."""
    if difference.obstacle:
        raise LinkError(difference.what)
    try:
        for remedy in filter(callable, difference.parts):
            remedy()
    except OSError as error:
        message = f"{difference.what}, and the kernel refuses to put that right: {error.strerror}"
        raise LinkError(message) from None


class View:
    """What a namespace has. Each list is read once, however many links ask. A `blank` one is for a new link."""

    def __init__(self, netns: Netns, *, blank: bool = False) -> None:
        self.netlink = Rtnetlink(netns)
        self.blank = blank
        self._routes: dict[tuple[int, int], dict[int, dict[KernelRoute, int]]] = {}

    @cached_property
    def addresses(self) -> set[tuple[int, Cidr]]:
        return set() if self.blank else set(self.netlink.addresses())

    @cached_property
    def neighbours(self) -> set[tuple[int, Cidr, str]]:
        return set() if self.blank else self.netlink.neighbours()

    @cached_property
    def our_tables(self) -> set[tuple[int, int]]:
        """Each with its family."""
        rules = () if self.blank else self.netlink.routing_rules()
        return {(rule.version, rule.table) for rule, _ in rules if policy.is_ours(rule)}

    def routes(self, version: int, table: int) -> dict[int, dict[KernelRoute, int]]:
        if (version, table) not in self._routes:
            self._routes[version, table] = {} if self.blank else self.netlink.routes(version, table)
        return self._routes[version, table]


def routing_rule_differences(
    netlink: Rtnetlink, wanted: list[RoutingRule], where: str, owned_table: int | None = None
) -> Iterator[Difference]:
    """Any other rule of ours that leads to `owned_table` is one too many."""
    present = {rule: description for rule, description in netlink.routing_rules() if policy.is_ours(rule)}
    for rule in dict.fromkeys(wanted):
        if rule not in present:
            text = f"the {where} lacks the IPv{rule.version} routing rule {rule}"
            yield _lack(text, partial(netlink.add_routing_rule, rule))
    for rule, description in present.items():
        if rule.table == owned_table and rule not in wanted:
            text = f"the {where} still has the IPv{rule.version} routing rule {rule}"
            yield _lack(text, partial(netlink.delete_routing_rule, description))


class VethPair:
    """Mend `pair`, `devices` and `paths` in turn, looking anew each time: a link that is down has lost its routes.

    The host's end is compared whatever is wrong with the container's, and where that is out of our sight.
    """

    def __init__(self, host: Netns, record: Record, open_netns: Opener) -> None:
        assert record.link
        self._host = host
        self.record, self.open_netns, self.plan = record, open_netns, record.link
        self.names = Names(record.attachment)
        self.outer, self.inner = host_end(self.names, self.plan), container_end(self.names, self.plan)

    def sides(self, host: View) -> Iterator[tuple[End, View]]:
        yield self.outer, host
        if netns := self.open_netns():
            yield self.inner, View(netns, blank=host.blank)

    def pair(self, end: End, view: View) -> Iterator[Difference]:
        """Whether an end is there, and ours."""
        if link := view.netlink.link(end.name):
            yield from () if self._is_ours(end, link) else [_lack(f"{end} is not the link that the ADD made", None)]
        elif end.on_host and (netns := self.open_netns()) and not netns.index(self.inner.name):
            yield _lack(f"{end} is missing, and {self.inner} is missing", partial(self.add_pair, view, netns))
        elif end.on_host or self._host.index(self.outer.name):
            yield _lack(f"{end} is missing", None)

    def _is_ours(self, end: End, link: Link) -> bool:
        return link.kind == "veth" and (link.index == self._indexes[not end.on_host] or link.mac == end.mac)

    def _link(self, end: End, view: View) -> Link | None:
        link = view.netlink.link(end.name)
        return link if link and self._is_ours(end, link) else None

    def rival(self, address: Cidr, host: View) -> str | None:
        """Another interface by which the host has a route to just this address."""
        index, exact = host.netlink.route_to(address) or (0, False)
        name = self._host.name(index) if exact else None
        return name if name != self.outer.name else None

    def refuse_rivals(self, host: View) -> None:
        """For ADD. Once the link is made, a route of the operator's gives way to it."""
        for address in self.plan.container:
            if (name := self.rival(address, host)) and name.startswith(PREFIX):
                raise _overlap(address)
            if name:
                raise refusal(f"the host has a route to {address} by {name}, which the link would overrule; delete it")

    @property
    def _indexes(self) -> tuple[int, int]:
        outside, inside = self.record.outside.get(self.outer.name), self.record.inside.get(self.inner.name)
        return outside[0] if outside else 0, inside[0] if inside else 0

    def add_pair(self, host: View, netns: Netns) -> None:
        """With the recorded indexes, if any, by which a teardown knows the ends.

        The host end is in its group from the start, or no rule would apply to a link that is left half made.
        """
        outer, inner = self.outer, self.inner
        macs = outer.mac, inner.mac
        try:
            host.netlink.add_veth(outer.name, inner.name, netns, macs, self.plan.mtu, self._indexes, outer.group)
        except OSError as error:
            raise LinkError(f"can't make {self.outer}: {error.strerror}") from None

    def devices(self, end: End, view: View) -> Iterator[Difference]:
        """The host end's group and guard come first, as they are its policy, and it must never be up without them."""
        if not (link := self._link(end, view)):
            return
        change = partial(view.netlink.set_link, link.index)
        if end.on_host and link.group != end.group:
            yield _lack(f"{end} is in group {link.group}, not {end.group}", partial(change, IFLA_GROUP, end.group))
        if end.on_host and link.alias != self.names.unguarded_mark:
            if link.alias != (mark := self.names.mark):
                yield _lack(
                    f"{end} has alias {link.alias!r}, not {mark!r}", partial(change, IFLA_IFALIAS, mark.encode())
                )
            yield from self._guard(view.netlink, link.index)
        if link.mac != end.mac:
            yield _lack(f"{end} has MAC {link.mac}, not {end.mac}", partial(change, IFLA_ADDRESS, packed_mac(end.mac)))
        if link.mtu != (mtu := self.plan.mtu):
            yield _lack(f"{end} has MTU {link.mtu}, not {mtu}", partial(change, IFLA_MTU, mtu))
        if not link.up:
            yield _lack(f"{end} is down", partial(_set_up, end, view.netlink))
        elif end.on_host:  # Those in the container are its own to change.
            yield from _sysctl_differences(end, view.netlink.netns)

    def _guard(self, netlink: Rtnetlink, index: int) -> Iterator[Difference]:
        programs = {tc.EGRESS: guard.egress(self.plan), tc.INGRESS: guard.ingress(self.plan)}

        def attach() -> None:
            if not tc.attach(netlink, index, programs):
                self.check_needs_no_guard()
                netlink.set_link(index, IFLA_IFALIAS, self.names.unguarded_mark.encode())
            elif (marker := ebpf.marking_program(policy.UNJUDGED)) is not None:
                tc.attach_marker(netlink, index, marker)

        has_programs = all(tc.has_program(netlink, index, side, program) for side, program in programs.items())
        if not (has_programs and (tc.has_marker(netlink, index) or ebpf.marking_program(policy.UNJUDGED) is None)):
            yield _lack(f"{self.outer} lacks its guard", attach)

    def check_needs_no_guard(self) -> None:
        for service in self.plan.services:
            if service.on_loopback:
                why = "a firewall reload would open the host's loopback, as this kernel lacks sch_ingress or cls_bpf"
                raise refusal(f"{service.offered} can't go to {service.target.ip}: {why}", "services")

    def paths(self, end: End, view: View) -> Iterator[Difference]:
        if not (link := self._link(end, view)):
            return
        netlink, index = view.netlink, link.index
        for address in end.addresses:
            if (index, address) not in view.addresses:
                yield _lack(f"{end} lacks the address {address.ip}", partial(netlink.add_address, index, address))
        for address in end.neighbours:
            if (index, address, end.peer_mac) not in view.neighbours:
                remedy = partial(netlink.add_neighbour, index, address, end.peer_mac)
                yield _lack(f"{end} lacks the neighbour {address.ip}", remedy)
        yield from self._routes(end, view, link)
        if end.on_host:
            return
        if end.group and link.group != end.group:
            yield _lack(f"{end} is in group {link.group}, not {end.group}", partial(_regroup, end, netlink, index))
        wanted, table = policy.inner_routing_rules(self.plan), policy.inner_number(self.plan)
        yield from routing_rule_differences(netlink, wanted, "container", table)

    def _routes(self, end: End, view: View, link: Link) -> Iterator[Difference]:
        """One that is no longer wanted goes last, so that nothing is interrupted, unless it is in the way."""
        tables = {(route.destination.version, route.table) for route in end.routes}
        if end.on_host:
            tables |= view.our_tables
        present = {route: by for table in tables for route, by in view.routes(*table).get(link.index, {}).items()}
        places = {(route.destination, route.table) for route in end.routes}
        unwanted = {route: by for route, by in present.items() if route not in end.routes}

        def stray(route: KernelRoute) -> Difference:
            remedy = partial(view.netlink.delete_route, link.index, route)
            return _lack(f"{end} has a stray route to {route.destination}", remedy)

        yield from (stray(route) for route in unwanted if (route.destination, route.table) in places)
        for route in (route for route in end.routes if route not in present and not self._gives_way(route, view)):
            remedy = partial(self._add_route, end, view, link.index, route)
            yield _lack(f"{end} lacks the route to {route.destination}", remedy)
        for route, by in unwanted.items():
            ours = route.destination in self.plan.container if end.on_host else route.gateway in self.plan.fixed
            if ours and by in (RTPROT_KERNEL, RTPROT_STATIC) and (route.destination, route.table) not in places:
                yield stray(route)

    def _gives_way(self, route: KernelRoute, view: View) -> bool:
        """An address that the host has gained may be one that the container has a route to already."""
        if route.destination not in self.plan.host or route.destination in self.plan.routes:
            return False
        present = view.routes(route.destination.version, route.table).values()
        return any(one.destination == route.destination for some in present for one in some)

    def _add_route(self, end: End, view: View, index: int, route: KernelRoute) -> None:
        if end.on_host and (self.rival(route.destination, view) or "").startswith(PREFIX):
            raise _overlap(route.destination)
        try:
            view.netlink.add_route(index, route)
        except FileExistsError:
            raise refusal(f"the {end.side} already has a route to {route.destination}") from None


def _overlap(address: Cidr) -> CniError:
    rule = "networks with a host link must not overlap"
    return refusal(f"the host already routes {address.ip} to another attachment's link; {rule}")


def _regroup(end: End, netlink: Rtnetlink, index: int) -> None:
    _write_sysctls(end, netlink.netns)
    netlink.set_link(index, IFLA_GROUP, end.group)


def _set_up(end: End, netlink: Rtnetlink) -> None:
    _write_sysctls(end, netlink.netns)
    netlink.set_up(end.name)


def _path(end: End, key: str) -> str:
    return "/proc/sys/net/" + key.replace("/", f"/conf/{end.name}/")


def _write_sysctls(end: End, netns: Netns) -> None:
    with netns.entered():
        for key, setting in end.sysctls.items():
            # A file is missing where there is no IPv6, in the kernel or at this MTU.
            with suppress(FileNotFoundError), open(_path(end, key), "r+b", buffering=0) as file:
                file.write(setting.encode())


def _sysctl_differences(end: End, netns: Netns) -> Iterator[Difference]:
    wrong = []
    for key, setting in (item for item in end.sysctls.items() if item[0] not in HARMLESS):
        with suppress(FileNotFoundError), open(_path(end, key), "rb", buffering=0) as file:
            if file.read(16).strip() != setting.encode():
                wrong.append(f"{key.partition('/')[2]}={setting}")
    if wrong:
        yield _lack(f"{end} lacks {', '.join(wrong)}", partial(_write_sysctls, end, netns))
