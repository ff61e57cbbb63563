"""What links with the same settings share: a number, routing tables and the rules that lead to them. Pure.

The number is the device group of their host ends, by which a packet finds its firewall rules. So a further link of a
network adds no rule.

The host's routes to containers are not in `main`, where they would capture every packet for a container, such as the
replies to one that came through a router. Each is in the table of its fixed address, which most links share, and in
that of the other networks which its link carries. So a further policy seldom adds a routing rule.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from ..config.hostlink import KEYS, PREFIX, default_host_link
from ..config.services import port_range
from ..records.link import LinkPlan
from ..spec.addresses import Cidr, RoutingRule
from ..spec.parameters import Attachment, is_ifname, is_name, sha512

NUMBERS, NUMBERS_MASK = 0x40000000, 0xC0000000
BEFORE_MAIN, AFTER_MAIN = 63, 32863  # The priorities of our routing rules.

# Bits of a packet's mark.
TO_LINK = 0x01000000  # Its connection belongs on a link.
ADMITTED = 0x02000000  # After routing, it is part of GRANTED.
ROUTED = 0x04000000  # It is from a link, perhaps for `routes`. A strict reverse-path filter needs to know.
# In place of TO_LINK, if a linked container began the connection and it came by another way, such as a router. With
# TO_LINK, its replies and a reverse-path filter would look for that container on its own link.
ASIDE = 0x08000000
# What nftables makes of ADMITTED for a packet that it grants, so that no single bit gets one past iptables' policy.
GRANTED, GRANTED_MASK = 0x60000000 | ADMITTED, 0xF0000000 | ADMITTED
# The same for a connection to a container. iptables accepts this one only after the operator's bans.
GRANTED_INBOUND = 0x70000000 | ADMITTED
# The mark of a packet that the guard has left for our rules to judge. While those are gone, other rules may still
# change it, so the mask leaves out the bits above and those that portmap, kube-proxy and Calico set.
UNJUDGED, UNJUDGED_MASK = 0x50001069, 0xF0001FFF
# The whole mark of a packet that nftables lets past the guard. It has TO_LINK, which is what other links' guards ask.
STAMP = 0x636E696F
# Bits of a connection's mark, which keep it on its link.
DIALLED = 0x01000000  # A container began it, and our rules passed it.
SERVED = 0x02000000  # It came to a container by a mapped port or by `from`.
# In a container that keeps its clients' addresses: the bits of both marks that hold the link's `inner_number`.
INNER_MASK = 0x7FFF0000

LOOPBACK = Cidr.parse("127.0.0.0/8")
Policies = dict[int, LinkPlan]  # By number, the plan of any link that has it.
_MARK, _UNGUARDED_MARK = "cni-order ", "cni-order-unguarded "


def settings(plan: LinkPlan) -> str:
    """All that its rules depend on. This must never change for a recorded plan."""
    services = (f"{service.offered}={service.destination}" for service in plan.services)
    lists = (plan.fixed, plan.host, plan.routes, plan.clients, services, ("any",) if plan.allow is None else plan.allow)
    changed = (f for f, key in KEYS.items() if not key.since and getattr(plan, f) != getattr(default_host_link(), f))
    newer = (f"{KEYS[field].name}={KEYS[field].save(getattr(plan, field))}" for field in changed)
    return " ".join((plan.backend or "", "keep" * plan.keeps_client, *map(_joined, lists), *newer))


def _joined(items: Iterable[object]) -> str:
    return ",".join(sorted(map(str, items)))


def _hashed(text: str) -> int:
    return NUMBERS | int(sha512(text)[:8], 16) & ~NUMBERS_MASK


def candidates(plan: LinkPlan) -> Iterator[int]:
    """The numbers that it may take, the first that is free. As hashes, they mean the same in any saved firewall."""
    return (_hashed(f"{attempt} {settings(plan)}") for attempt in count(1))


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


def tables(plan: LinkPlan, version: int) -> tuple[int, int]:
    """The routing table of its fixed address, and that of its other networks. They are one if it has no other."""
    common = _hashed(f"table {_joined(of_family(plan.fixed, version))}")
    host, routes = of_family(plan.host, version), of_family(plan.routes, version)
    return common, _hashed(f"table {_joined(host)} {_joined(routes)} ") if host or routes else common


def routing_rules(plan: LinkPlan) -> Iterator[RoutingRule]:
    """The host's."""
    for fixed in plan.fixed:
        version = fixed.version
        common, own = tables(plan, version)
        host, routes = of_family(plan.host, version), of_family(plan.routes, version)
        before_main = partial(RoutingRule, version, BEFORE_MAIN)
        # The host's own packets: with no source chosen yet, or from an address that the container dials over the link.
        yield before_main(common, fixed, local=True, finds_source=version == 6)
        for source in (Cidr.host("0.0.0.0"), LOOPBACK) if version == 4 else ():
            yield before_main(common, source, local=True)
        yield from (before_main(own, source, local=True) for source in (*host, *routes) if source != fixed)
        yield before_main(common, mark=(TO_LINK, TO_LINK))
        if host:  # The host's own route to these links' containers leads nowhere. Others it reaches by a router.
            yield before_main(own, mark=(ASIDE, ASIDE))
        yield from (before_main(own, cidr, mark=(ROUTED, ROUTED)) for cidr in routes if version == 4)
        # A reply is routed once before it can be marked, so it needs some route.
        yield RoutingRule(version, AFTER_MAIN, common, local=True)


def inner_routing_rules(plan: LinkPlan) -> list[RoutingRule]:
    """The container's, if it sees its real clients: replies leave by the link even where there is no other route."""
    if not plan.keeps_client:
        return []
    table = inner_number(plan)
    marked = [RoutingRule(v, BEFORE_MAIN, table, local=True, mark=(table, INNER_MASK)) for v in versions(plan)]
    return marked + [RoutingRule(own.version, AFTER_MAIN, table, own, local=True) for own in plan.container]


class Names:
    """Everything here follows from the attachment, so a link can be removed even if its record is lost."""

    def __init__(self, attachment: Attachment) -> None:
        digest = attachment.digest
        self.host_end = PREFIX + digest[:10]
        # Explicit, because systemd rewrites generated MACs, which would break the permanent neighbours.
        self.host_mac = (b"\x02" + bytes.fromhex(digest[10:20])).hex(":")
        self.container_mac = (b"\x06" + bytes.fromhex(digest[10:20])).hex(":")
        # The host end's alias, and what it is where the kernel can't have the guard. The final NUL counts too.
        self.mark, self.unguarded_mark = (
            f"{start}{attachment}".encode()[:254].decode(errors="ignore") for start in (_MARK, _UNGUARDED_MARK)
        )


def attachment_of(mark: str) -> Attachment | None:
    """What a mark claims. It may have been cut short, so compare the attachment's names before trusting it."""
    network, container_id, ifname, *_ = [*mark.partition(" ")[2].split("/"), "", ""]
    valid = is_name(network) and is_name(container_id) and is_ifname(ifname)
    return Attachment(network, container_id, ifname) if valid else None
