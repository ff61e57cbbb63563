"""What links with the same settings share: a number, a routing table and the rules that lead to it. Pure.

The number is a hash of the settings. It is the device group of their host ends, by which a packet finds its
firewall rules, and it names their routing table. So a further link of a network adds no rule of either kind.

The host's routes to containers are in those tables and not in `main`, where they would capture every packet for a
container, such as the replies to one that came through a router.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..config.hostlink import port_range
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.digest import sha512
from ..spec.routes import RoutingRule

NUMBERS, NUMBERS_MASK = 0x40000000, 0xC0000000
BEFORE_MAIN, AFTER_MAIN = 63, 32863  # The priorities of our routing rules.

# Bits of a packet's mark.
TO_LINK = 0x01000000  # Its connection belongs on a link.
ADMITTED = 0x02000000  # Before routing: its source is in a `from`. After: our rules grant it.
ROUTED = 0x04000000  # It is from a link, perhaps for `routes`. A strict reverse-path filter needs to know.
# In place of TO_LINK, if a linked container began the connection and it came by another way, such as a router. With
# TO_LINK, its replies and a reverse-path filter would look for that container on its own link.
ASIDE = 0x08000000  # It is a bit of the connection's mark too.
# Bits of a connection's mark, which keep it on its link.
DIALLED = 0x01000000  # A container began it, and our rules passed it.
SERVED = 0x02000000  # It came to a container by a mapped port or by `from`.
# In a container that keeps its clients' addresses: the bits of both marks that hold the link's `inner_number`.
INNER_MASK = 0x7FFF0000

LOOPBACK = Cidr.parse("127.0.0.0/8")
Policies = dict[int, LinkPlan]  # By number, the plan of any link that has it.


def number(plan: LinkPlan) -> int:
    """This must never change for a recorded plan. Zero, the default group, for a link of release 0.1."""
    if not plan.backend:
        return 0
    services = (f"{service.offered}={service.destination}" for service in plan.services)
    lists = (plan.fixed, plan.host, plan.routes, plan.clients, services, ("any",) if plan.allow is None else plan.allow)
    settings = [plan.backend, "keep" * plan.keeps_client, *(",".join(sorted(map(str, one))) for one in lists)]
    return NUMBERS | int(sha512(" ".join(settings))[:8], 16) & ~NUMBERS_MASK


def inner_number(plan: LinkPlan) -> int:
    """The container end's device group, and the mark and routing table of the replies that leave by it."""
    return NUMBERS | int(sha512(plan.ifname)[:8], 16) & INNER_MASK


def is_ours(rule: RoutingRule) -> bool:
    return rule.by_kernel and rule.priority in (BEFORE_MAIN, AFTER_MAIN) and rule.table & NUMBERS_MASK == NUMBERS


def of_family(cidrs: Iterable[Cidr], version: int) -> list[Cidr]:
    """Sorted, so that links with one number have the very same rules."""
    return sorted({cidr for cidr in cidrs if cidr.version == version}, key=lambda cidr: cidr.sort_key)


def versions(plan: LinkPlan) -> list[int]:
    return sorted(fixed.version for fixed in plan.fixed)


def reachable(plan: LinkPlan, version: int) -> list[Cidr]:
    """What the container may dial over the link."""
    return of_family((*plan.fixed, *plan.host, *plan.routes), version)


def allowed_ports(plan: LinkPlan, protocol: str) -> list[tuple[int, int]]:
    """First and last ports, in order, with no two ranges touching."""
    merged: list[tuple[int, int]] = []
    for kind, first, last in sorted(filter(None, map(port_range, plan.allow or ()))):
        if kind == protocol and merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        elif kind == protocol:
            merged.append((first, last))
    return merged


def routing_rules(table: int, plan: LinkPlan) -> list[RoutingRule]:
    """The host's. Each leads only to the links with this number."""
    rules = []
    for version in versions(plan):
        # The host's own packets: from an address that the container dials over the link, or with none chosen yet.
        sources = reachable(plan, version) + ([Cidr.host("0.0.0.0"), LOOPBACK] if version == 4 else [])
        for source in dict.fromkeys(sources):
            finds_source = version == 6 and source in plan.fixed
            rules.append(RoutingRule(version, BEFORE_MAIN, table, source, local=True, finds_source=finds_source))
        marked: list[tuple[Cidr | None, int]] = [(None, TO_LINK)]
        if of_family(plan.host, version):  # The host's own route to these leads nowhere. Others it reaches by a router.
            marked.append((None, ASIDE))
        marked += [(cidr if cidr.prefix else None, ADMITTED) for cidr in of_family(plan.clients, version)]
        marked += [(cidr, ROUTED) for cidr in of_family(plan.routes, version) if version == 4]
        rules += [RoutingRule(version, BEFORE_MAIN, table, source, mark=(bit, bit)) for source, bit in marked]
        # A reply is routed once before it can be marked, so it needs some route.
        rules.append(RoutingRule(version, AFTER_MAIN, table, local=True))
    return rules


def inner_routing_rules(plan: LinkPlan) -> list[RoutingRule]:
    """The container's, if it sees its real clients: replies leave by the link even where there is no other route."""
    if not plan.keeps_client:
        return []
    table = inner_number(plan)
    marked = [RoutingRule(v, BEFORE_MAIN, table, local=True, mark=(table, INNER_MASK)) for v in versions(plan)]
    return marked + [RoutingRule(own.version, AFTER_MAIN, table, own, local=True) for own in plan.container]
