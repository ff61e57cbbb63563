"""One link's veth pair, compared with its plan.

Each way in which an end differs is a `Defect`, which carries its own remedy. So the same comparison makes a new link,
checks a link and mends one.
"""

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
)
from ..host.rtnetlink import Rtnetlink
from ..records.identity import Opener
from ..records.model import Record
from ..spec.addresses import MAIN_TABLE, Cidr, KernelRoute, RoutingRule, packed_mac
from ..spec.errors import CniError, LinkError
from ..spec.value import replace, value
from . import detours, guard, policy
from .plan import UNCHECKED_SYSCTLS, End, container_end, host_end, refusal
from .policy import Names

# A route that another link of the container has too gets a metric above this, which is IPv6's default.
_LATER_LINK_METRIC = 1024


@value
class Defect:
    """One way in which a link differs from its plan. With no `remedy`, it takes a restart of the container."""

    what: str
    remedy: Callable[[], object] | None = None


def put_right(defect: Defect) -> None:
    """Run a defect's remedy. Raises LinkError if it has none, or if the kernel refuses it."""
    if not defect.remedy:
        raise LinkError(defect.what)
    try:
        defect.remedy()
    except OSError as error:
        raise LinkError(f"{defect.what}, and the kernel refuses to put that right: {error.strerror}") from None


class View:
    """A namespace's addresses, neighbours and routes. Each list is read once, however many links ask.

    A `blank` view reads none of them and says that they are empty, as they are for a link that has just been made.
    """

    def __init__(self, netns: Netns, *, blank: bool = False) -> None:
        """Open a netlink socket in the namespace. With `blank`, its link is taken to be new, and nothing is listed."""
        self.netlink = Rtnetlink(netns)
        self.blank = blank
        self._routes: dict[tuple[int, int], dict[int, dict[KernelRoute, int]]] = {}

    @cached_property
    def addresses(self) -> set[tuple[int, Cidr]]:
        """Every address, after its link's index."""
        return set() if self.blank else set(self.netlink.addresses())

    @cached_property
    def neighbours(self) -> set[tuple[int, Cidr, str]]:
        """Every permanent neighbour, as link index, address and MAC."""
        return set() if self.blank else self.netlink.neighbours()

    @cached_property
    def our_tables(self) -> set[tuple[int, int]]:
        """The IP version and number of each routing table that one of our routing rules leads to."""
        if self.blank:
            return set()
        return {(rule.version, rule.table) for rule, _ in self.netlink.routing_rules() if policy.is_ours(rule)}

    def routes(self, version: int, table: int) -> dict[int, dict[KernelRoute, int]]:
        """One table's routes by link index. Each route maps to the protocol that added it."""
        if (version, table) not in self._routes:
            self._routes[version, table] = {} if self.blank else self.netlink.routes(version, table)
        return self._routes[version, table]

    def has_foreign_route(self, destination: Cidr) -> bool:
        """Whether a container's main table has a route to exactly this network that isn't over a host link.

        Only a link's routes have a gateway and yet claim to be the kernel's own.
        """
        return any(
            route.destination == destination and not (route.gateway and protocol == RTPROT_KERNEL)
            for routes in self.routes(destination.version, MAIN_TABLE).values()
            for route, protocol in routes.items()
        )


def routing_rule_defects(
    netlink: Rtnetlink, wanted: list[RoutingRule], side: str, owned_table: int | None = None
) -> Iterator[Defect]:
    """The `wanted` routing rules that a namespace lacks, and any other rule of ours that leads to `owned_table`.

    `side` is the namespace's name in messages: "host" or "container".
    """
    present = {rule: description for rule, description in netlink.routing_rules() if policy.is_ours(rule)}
    for rule in dict.fromkeys(wanted):
        if rule not in present:
            text = f"the {side} lacks the IPv{rule.version} routing rule {rule}"
            yield Defect(text, partial(netlink.add_routing_rule, rule))
    for rule, description in present.items():
        if rule.table == owned_table and rule not in wanted:
            text = f"the {side} still has the IPv{rule.version} routing rule {rule}"
            yield Defect(text, partial(netlink.delete_routing_rule, description))


class VethPair:
    """The veth pair of one record's link: `outer` is its end on the host, and `inner` its end in the container.

    It is compared in three stages: `pair_defects`, `device_defects` and `routing_defects`. Mend them in that order, and
    look anew for each, since a link that is down has lost its routes. The host's end is compared whatever is wrong with
    the container's, even where that is out of our sight.
    """

    def __init__(self, host: Netns, record: Record, open_netns: Opener) -> None:
        """Work out what both ends of the record's link should have. `open_netns` opens the container's netns."""
        assert record.link
        self._host = host
        self.record = record
        self.open_netns = open_netns
        self.plan = record.link
        self.names = Names(record.attachment)
        self.outer = host_end(self.names, self.plan)
        self.inner = container_end(self.names, self.plan)

    def sides(self, host: View) -> Iterator[tuple[End, View]]:
        """Each end with a view of its namespace: the host's, and then the container's if its netns can be opened."""
        yield self.outer, host
        if netns := self.open_netns():
            yield self.inner, View(netns, blank=host.blank)

    def pair_defects(self, end: End, view: View) -> Iterator[Defect]:
        """A defect if an end is missing or isn't ours. It has a remedy only if both ends are missing."""
        if link := view.netlink.link(end.name):
            if not self._is_ours(end, link):
                yield Defect(f"{end} is not the link that the ADD made")
        elif end.on_host and (netns := self.open_netns()) and not netns.index(self.inner.name):
            yield Defect(f"{end} is missing, and {self.inner} is missing", partial(self.add_pair, view, netns))
        elif end.on_host or self._host.index(self.outer.name):
            yield Defect(f"{end} is missing")

    def _is_ours(self, end: End, link: Link) -> bool:
        """Whether a link that has an end's name is that end: a veth with the recorded index, or with our MAC."""
        return link.kind == "veth" and (link.index == self._recorded_index(end) or link.mac == end.mac)

    def _our_link(self, end: End, view: View) -> Link | None:
        """The kernel's link for an end. None if it is missing, or if another link has its name."""
        link = view.netlink.link(end.name)
        return link if link and self._is_ours(end, link) else None

    def _recorded_index(self, end: End) -> int:
        """The interface index that the record has for an end, or zero if it has none yet."""
        identity = (self.record.outside if end.on_host else self.record.inside).get(end.name)
        return identity[0] if identity else 0

    def _rival(self, address: Cidr, host: View) -> str | None:
        """The name of another interface by which the host has a route to just this address, if there is one."""
        index, exact = host.netlink.route_to(address) or (0, False)
        name = self._host.name(index) if exact else None
        return name if name != self.outer.name else None

    def is_routed_to_another_link(self, address: Cidr, host: View) -> bool:
        """Whether the host routes this address over the host link of another attachment."""
        rival = self._rival(address, host)
        return rival is not None and rival.startswith(PREFIX)

    def refuse_rivals(self, host: View) -> None:
        """Raise CniError if the host has a route to just one of the container's addresses by another interface.

        Only ADD asks. Once the link is made, a route of the operator's gives way to it.
        """
        for address in self.plan.container:
            rival = self._rival(address, host)
            if rival and rival.startswith(PREFIX):
                raise _overlap_error(address)
            if rival:
                raise refusal(f"the host has a route to {address} by {rival}, which the link would overrule; delete it")

    def add_pair(self, host: View, netns: Netns) -> None:
        """Make the veth pair, with the recorded indexes if there are any, since a teardown knows the ends by those.

        The host end is in its group from the start, or no rule would apply to a link that is left half made.
        """
        outer, inner = self.outer, self.inner
        macs = outer.mac, inner.mac
        indexes = self._recorded_index(outer), self._recorded_index(inner)
        try:
            host.netlink.add_veth(outer.name, inner.name, netns, macs, self.plan.mtu, indexes, outer.group)
        except OSError as error:
            raise LinkError(f"can't make {self.outer}: {error.strerror}") from None

    def device_defects(self, end: End, view: View) -> Iterator[Defect]:
        """How an end differs in its group, alias, guard, MAC, MTU, state and sysctls.

        The host end's group and guard come first, as they are its policy, and it must never be up without them.
        """
        link = self._our_link(end, view)
        if not link:
            return
        change = partial(view.netlink.set_link, link.index)
        if end.on_host and link.group != end.group:
            yield Defect(f"{end} is in group {link.group}, not {end.group}", partial(change, IFLA_GROUP, end.group))
        if end.on_host and link.alias != self.names.unguarded_mark:
            mark = self.names.mark
            if link.alias != mark:
                text = f"{end} has alias {link.alias!r}, not {mark!r}"
                yield Defect(text, partial(change, IFLA_IFALIAS, mark.encode()))
            yield from self._guard_defects(view.netlink, link.index)
        if link.mac != end.mac:
            yield Defect(f"{end} has MAC {link.mac}, not {end.mac}", partial(change, IFLA_ADDRESS, packed_mac(end.mac)))
        if link.mtu != self.plan.mtu:
            yield Defect(f"{end} has MTU {link.mtu}, not {self.plan.mtu}", partial(change, IFLA_MTU, self.plan.mtu))
        if not link.up:
            yield Defect(f"{end} is down", partial(_bring_up, end, view.netlink))
        elif end.on_host:  # The container's sysctls are its own to change.
            yield from _sysctl_defects(end, view.netlink.netns)

    def _guard_defects(self, netlink: Rtnetlink, index: int) -> Iterator[Defect]:
        """A defect if the host end lacks one of the guard's tc filters that this kernel can have."""
        programs = {tc.EGRESS: guard.egress(self.plan), tc.INGRESS: guard.ingress(self.plan)}
        has_programs = all(tc.has_program(netlink, index, side, program) for side, program in programs.items())
        if has_programs and (tc.has_marker(netlink, index) or ebpf.marking_program(policy.UNJUDGED) is None):
            return
        yield Defect(f"{self.outer} lacks its guard", partial(self._attach_guard, netlink, index, programs))

    def _attach_guard(self, netlink: Rtnetlink, index: int, programs: dict[int, bytes]) -> None:
        """Attach the guard's filters to the host end. If this kernel can't have them, note that in the end's alias."""
        if not tc.attach(netlink, index, programs):
            self.refuse_loopback_services()
            netlink.set_link(index, IFLA_IFALIAS, self.names.unguarded_mark.encode())
        elif (marker := ebpf.marking_program(policy.UNJUDGED)) is not None:
            tc.attach_marker(netlink, index, marker)

    def refuse_loopback_services(self) -> None:
        """Raise CniError if a service goes to the host's loopback, which a link without a guard can't have safely."""
        for service in self.plan.services:
            if service.on_loopback:
                why = "a firewall reload would open the host's loopback, as this kernel lacks sch_ingress or cls_bpf"
                raise refusal(f"{service.offered} can't go to {service.target.ip}: {why}", "services")

    def routing_defects(self, end: End, view: View) -> Iterator[Defect]:
        """How an end differs in its addresses, neighbours and routes, and the container's in its group and rules."""
        link = self._our_link(end, view)
        if not link:
            return
        netlink = view.netlink
        for address in end.addresses:
            if (link.index, address) not in view.addresses:
                yield Defect(f"{end} lacks the address {address.ip}", partial(netlink.add_address, link.index, address))
            elif end.on_host and netlink.lacks_local_route(link.index, address):
                remedy = partial(netlink.add_local_route, link.index, address)
                yield Defect(f"{end} lacks the local route of {address.ip}", remedy)
        for address in end.neighbours:
            if (link.index, address, end.peer_mac) not in view.neighbours:
                remedy = partial(netlink.add_neighbour, link.index, address, end.peer_mac)
                yield Defect(f"{end} lacks the neighbour {address.ip}", remedy)
        yield from self._route_defects(end, view, link)
        if end.on_host:
            return
        if end.group and link.group != end.group:
            text = f"{end} is in group {link.group}, not {end.group}"
            yield Defect(text, partial(_put_in_group, end, netlink, link.index))
        wanted = policy.inner_routing_rules(self.plan)
        yield from routing_rule_defects(netlink, wanted, "container", policy.inner_number(self.plan))

    def detour_defects(self) -> Iterator[Defect]:
        """What the container lacks for keeping its other interfaces' traffic off the link.

        Ask once all of its links have their routes. A detour that is no longer wanted stays: it still works if the
        interface has only lost its default route, which Multus moves for a pod that asks.
        """
        netns = self.open_netns()
        if not netns:
            return
        netlink = Rtnetlink(netns)
        for detour in detours.wanted(netlink, self.plan):
            by_link = netlink.routes(detour.version, detour.table)
            present = {route.destination: (index, route) for index, routes in by_link.items() for route in routes}
            for index, route in detour.routes:
                if (old := present.get(route.destination)) != (index, route):
                    text = f"the container lacks the route from {detour.rules[0].source} to {route.destination}"
                    yield Defect(text, partial(_replace_route, netlink, old, index, route))
            yield from routing_rule_defects(netlink, detour.rules, "container")

    def _route_defects(self, end: End, view: View, link: Link) -> Iterator[Defect]:
        """The routes that an end lacks, and those of ours that it should no longer have.

        A stray route comes first only if it is in a wanted one's place. Else it goes last, so nothing is interrupted.
        """
        tables = {(route.destination.version, route.table) for route in end.routes}
        if end.on_host:
            tables |= view.our_tables
        protocols: dict[KernelRoute, int] = {}  # Of each route that the end has.
        for version, table in tables:
            protocols |= view.routes(version, table).get(link.index, {})
        places = {(route.destination, route.table) for route in end.routes}
        unwanted = [route for route in protocols if route not in end.routes]
        in_the_way = [route for route in unwanted if (route.destination, route.table) in places]

        def stray(route: KernelRoute) -> Defect:
            """The defect for a route that shouldn't be there. Its remedy deletes the route."""
            remedy = partial(view.netlink.delete_route, link.index, route)
            return Defect(f"{end} has a stray route to {route.destination}", remedy)

        yield from map(stray, in_the_way)
        for route in end.routes:
            if route not in protocols and not self._gives_way(route, view):
                remedy = partial(self._add_route, end, view, link.index, route)
                yield Defect(f"{end} lacks the route to {route.destination}", remedy)
        for route in unwanted:
            ours = route.destination in self.plan.container if end.on_host else route.gateway in self.plan.fixed
            if ours and protocols[route] in (RTPROT_KERNEL, RTPROT_STATIC) and route not in in_the_way:
                yield stray(route)

    def _gives_way(self, route: KernelRoute, view: View) -> bool:
        """Whether we do without a route to one of the host's addresses, because the container already has its own.

        That can happen with an address that the host has gained since the ADD.
        """
        if route.destination not in self.plan.host or route.destination in self.plan.routes:
            return False
        return view.has_foreign_route(route.destination)

    def _add_route(self, end: End, view: View, index: int, route: KernelRoute) -> None:
        """Add a route to an end. Raises CniError if another link or another route has its destination.

        Two links of one container may both lead to a host's address or to `routes`. Then the first is preferred.
        """
        if end.on_host and self.is_routed_to_another_link(route.destination, view):
            raise _overlap_error(route.destination)
        try:
            view.netlink.add_route(index, route)
        except FileExistsError:
            if end.on_host or not route.gateway or View(view.netlink.netns).has_foreign_route(route.destination):
                raise refusal(f"the {end.side} already has a route to {route.destination}") from None
            view.netlink.add_route(index, replace(route, metric=_LATER_LINK_METRIC + index))


def _replace_route(netlink: Rtnetlink, old: tuple[int, KernelRoute] | None, index: int, route: KernelRoute) -> None:
    """Add a route over a link, in place of the `old` one, which comes after its link's index, if there is one."""
    if old:
        netlink.delete_route(*old)
    netlink.add_route(index, route)


def _overlap_error(address: Cidr) -> CniError:
    """The error for an address that the link of another attachment has already."""
    rule = "networks with a host link must not overlap"
    return refusal(f"the host already routes {address.ip} to another attachment's link; {rule}")


def _put_in_group(end: End, netlink: Rtnetlink, index: int) -> None:
    """Write an end's sysctls, and put it in its device group."""
    _write_sysctls(end, netlink.netns)
    netlink.set_link(index, IFLA_GROUP, end.group)


def _bring_up(end: End, netlink: Rtnetlink) -> None:
    """Write an end's sysctls, and set it up."""
    _write_sysctls(end, netlink.netns)
    netlink.set_up(end.name)


def _sysctl_path(end: End, key: str) -> str:
    """The file under /proc/sys for an end's sysctl, whose key is like "ipv4/rp_filter"."""
    family, _, name = key.partition("/")
    return f"/proc/sys/net/{family}/conf/{end.name}/{name}"


def _write_sysctls(end: End, netns: Netns) -> None:
    """Give an end all of its sysctls, in its namespace."""
    with netns.entered():
        for key, setting in end.sysctls.items():
            # A file is missing where there is no IPv6, in the kernel or at this MTU.
            with suppress(FileNotFoundError), open(_sysctl_path(end, key), "r+b", buffering=0) as file:
                file.write(setting.encode())


def _sysctl_defects(end: End, netns: Netns) -> Iterator[Defect]:
    """One defect that names all of the host end's sysctls that have another value, if any has."""
    wrong = []
    for key, setting in end.sysctls.items():
        if key in UNCHECKED_SYSCTLS:
            continue
        with suppress(FileNotFoundError), open(_sysctl_path(end, key), "rb", buffering=0) as file:
            if file.read(16).strip() != setting.encode():
                wrong.append(f"{key.partition('/')[2]}={setting}")
    if wrong:
        yield Defect(f"{end} lacks {', '.join(wrong)}", partial(_write_sysctls, end, netns))
