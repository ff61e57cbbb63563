"""A host link's plan, from its settings and what the kernel has, and from that what each end needs. Pure."""

from __future__ import annotations

from collections.abc import Iterable

from ..config.hostlink import KEYS, NFTABLES, HostLink
from ..records.link import LinkPlan
from ..spec.addresses import Cidr, KernelRoute
from ..spec.document import Json
from ..spec.errors import INVALID_CONFIG, CniError, LinkError
from ..spec.results import Result
from ..spec.value import replace, value
from . import guard, policy
from .policy import Names, of_family

# These are set when an end comes up, and never checked.
# NetworkManager resets addr_gen_mode on every interface as it exits.
UNCHECKED_SYSCTLS = ("ipv6/addr_gen_mode",)
_IPV6_MIN_MTU = 1280


def refusal(why: str, key: str = "") -> CniError:
    """The error for a link that its settings make impossible. `key` names the key of `hostLink` at fault, if one is."""
    return CniError(INVALID_CONFIG, f"hostLink.{key}: {why}") if key else LinkError(why, INVALID_CONFIG)


def make_plan(wanted: HostLink, primary: list[Cidr], mtu: int, maps_ports: bool, of_host: list[Cidr]) -> LinkPlan:
    """The plan of a new link, still without its policy's number. Raises CniError if there can be no such link.

    `primary` and `mtu` are the addresses and the MTU of the container's primary interface, and `of_host` are the host's
    addresses.
    """
    fixed = [address for address in wanted.fixed if of_family(primary, address.version)]
    usable = [address for address in primary if of_family(fixed, address.version)]
    if not usable:
        families = " or ".join(f"IPv{address.version}" for address in wanted.fixed)
        raise refusal(f"the container's primary interface has no {families} address")
    mtu = wanted.mtu or mtu
    if mtu < _IPV6_MIN_MTU and of_family(fixed, 6):
        raise refusal(f"{mtu} is too small for IPv6, which needs {_IPV6_MIN_MTU}", "mtu")
    for address in usable:
        if address.alone in (*of_host, *fixed):
            raise refusal(f"the primary address {address.ip} is an address of the host")
    container = tuple(dict.fromkeys(address.alone for address in usable))
    settings: Json = vars(wanted) | {"mtu": mtu, "fixed": tuple(fixed), "backend": NFTABLES}
    plan = LinkPlan(**settings, container=container, maps_ports=maps_ports)
    return with_settings(with_host(plan, usable, of_host), wanted, primary)


def primary_addresses(result: Result, ifname: str | None) -> list[Cidr]:
    """The addresses that a result gives one of the container's interfaces, except IPv6 link-local ones."""
    return [cidr for cidr in result.addresses_of(ifname) if not (cidr.version == 6 and cidr.is_link_local)]


def with_host(plan: LinkPlan, primary: list[Cidr], of_host: Iterable[Cidr]) -> LinkPlan:
    """The plan with its `host` set to those of the host's addresses that are in the primary interface's subnets."""
    subnets = [address for address in primary if address.alone in plan.container]
    of_link = (*plan.container, *plan.fixed)
    near = (address for address in of_host if address not in of_link and address.is_within(subnets))
    return replace(plan, host=tuple(dict.fromkeys(near)))


def numbered(plan: LinkPlan, before: LinkPlan | None = None) -> LinkPlan:
    """The plan with the first number that its settings hash to. Raises CniError if its guard would be too long.

    If `before` has the same settings and a number already, that very plan is returned instead.
    """
    if before and policy.settings(before) == policy.settings(plan) and before.group:
        return before
    if not guard.fits(plan):
        raise refusal(f"allow, routes and the host's {len(plan.host)} addresses are too many for the link's guard")
    return replace(plan, group=next(policy.candidates(plan)))


def with_settings(plan: LinkPlan, wanted: HostLink, primary: list[Cidr]) -> LinkPlan:
    """The plan with the `wanted` values of those settings that can change under a running container.

    Routes and clients of an IP version that the link doesn't carry are left out. Raises CniError for a service of such
    a version, and for a route to one of the `primary` addresses' own subnets.
    """
    used = policy.versions(plan)
    routes = tuple(route for route in wanted.routes if route.version in used)
    subnets = {address.network for address in primary}
    for route in routes:
        if route.network in subnets:
            raise refusal(f"{route} is the primary's own subnet", "routes")
    for service in (*wanted.services, *wanted.dns_services):
        if (version := service.target.version) not in used:
            why = f"{service.offered} goes to an IPv{version} address, and the container's primary interface has none"
            raise refusal(why, "services" if service in wanted.services else "dns")
    clients = tuple(cidr for cidr in wanted.clients if cidr.version in used)
    services = sorted((*wanted.services, *wanted.dns_services), key=lambda service: (service.port, service.protocol))
    live: Json = {field: getattr(wanted, field) for field, key in KEYS.items() if key.live}
    return replace(replace(plan, **live), routes=routes, services=tuple(services), clients=clients)


@value
class End:
    """What one end of a link should have. `sysctls` are those of its own interface, by keys like "ipv4/rp_filter"."""

    on_host: bool
    name: str
    mac: str
    peer_mac: str
    group: int
    sysctls: dict[str, str]
    addresses: tuple[Cidr, ...]
    neighbours: tuple[Cidr, ...]
    routes: list[KernelRoute]

    @property
    def side(self) -> str:
        """Where the end is, as a word for messages: "host" or "container"."""
        return "host" if self.on_host else "container"

    def __str__(self) -> str:
        """The end's name and where it is, such as `host0 in the container`."""
        return f"{self.name} {'on' if self.on_host else 'in'} the {self.side}"


def host_end(names: Names, plan: LinkPlan) -> End:
    """What the link's end on the host should have."""
    # Without an IPv6 primary we write no IPv6 rules, so the link must not carry it.
    sysctls = {"ipv6/disable_ipv6": "1", **_common_sysctls(plan)}
    if plan.maps_ports or any(service.on_loopback for service in plan.services):  # A host port is on 127.0.0.1 too.
        sysctls["ipv4/route_localnet"] = "1"
    # Its rules check the source strictly, and only then unmark the replies that `ASIDE` is about.
    sysctls["ipv4/rp_filter"] = "2"
    # A new interface may inherit an exemption from XFRM policies, and so from the barrier.
    sysctls |= {"ipv4/disable_policy": "0", "ipv6/disable_policy": "0"}
    routes = [
        KernelRoute(address, fixed, table=table)
        for fixed in plan.fixed
        for table in dict.fromkeys(policy.tables(plan, fixed.version))
        for address in of_family(plan.container, fixed.version)
    ]
    return End(
        on_host=True,
        name=names.host_end,
        mac=names.host_mac,
        peer_mac=names.container_mac,
        group=plan.group,
        sysctls=sysctls,
        addresses=plan.fixed,
        neighbours=plan.container,
        routes=routes,
    )


def container_end(names: Names, plan: LinkPlan) -> End:
    """What the link's end in the container should have."""
    number = policy.inner_number(plan) if plan.keeps_client else 0
    routes = []
    for fixed in plan.fixed:
        source = next(address for address in plan.container if address.version == fixed.version)
        routes.append(KernelRoute(fixed, source))
        for cidr in policy.reachable(plan, fixed.version):
            if cidr != fixed:
                routes.append(KernelRoute(cidr, source, gateway=fixed))
        if plan.keeps_client:
            routes.append(KernelRoute(Cidr.everything(fixed.version), source, gateway=fixed, table=number))
    return End(
        on_host=False,
        name=plan.ifname,
        mac=names.container_mac,
        peer_mac=names.host_mac,
        group=number,
        sysctls=_common_sysctls(plan),
        # Without an address here, the container's own REDIRECT rules and reverse-path filter drop what arrives.
        addresses=plan.container,
        neighbours=plan.fixed,
        routes=routes,
    )


def _common_sysctls(plan: LinkPlan) -> dict[str, str]:
    """The sysctls that both ends of a link get."""
    sysctls = {"ipv6/addr_gen_mode": "1", "ipv6/accept_ra": "0"}
    if 6 in policy.versions(plan):
        sysctls["ipv6/disable_ipv6"] = "0"
    sysctls["ipv4/src_valid_mark"] = "1"  # The reverse-path filter must go by the marks that the replies will.
    return sysctls
