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
from ..spec.addresses import IPV4_LOOPBACK, Cidr, RoutingRule
from ..spec.parameters import Attachment, is_ifname, is_name, sha512

# Under this mask, all of our device groups and routing tables have these bits.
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

Policies = dict[int, LinkPlan]  # By number, the plan of any link that has it.
_LONGEST_ALIAS = 254  # The kernel takes 255 bytes, and the final NUL counts too.


def settings(plan: LinkPlan) -> str:
    """A text of all that a link's rules depend on. Links for which it is equal share a policy.

    It must never change for a recorded plan, so a key of a later release is in it only if it isn't at its default.
    """
    services = [f"{service.offered}={service.destination}" for service in plan.services]
    allow = ["any"] if plan.allow is None else plan.allow
    words = [plan.backend or "", "keep" if plan.keeps_client else ""]
    words += map(_joined, (plan.fixed, plan.host, plan.routes, plan.clients, services, allow))
    for field, key in KEYS.items():
        if not key.since and getattr(plan, field) != getattr(default_host_link(), field):
            words.append(f"{key.name}={key.save(getattr(plan, field))}")
    return " ".join(words)


def _joined(items: Iterable[object]) -> str:
    """The items as text, sorted and joined with commas."""
    return ",".join(sorted(map(str, items)))


def _number_for(text: str) -> int:
    """The number in our range of device groups and routing tables that a text hashes to."""
    return NUMBERS | int(sha512(text)[:8], 16) & ~NUMBERS_MASK


def candidates(plan: LinkPlan) -> Iterator[int]:
    """The endless series of numbers that a plan's policy may take. It takes the first that is free.

    As they are hashes of its settings, they mean the same in any saved firewall.
    """
    return (_number_for(f"{attempt} {settings(plan)}") for attempt in count(1))


def inner_number(plan: LinkPlan) -> int:
    """The number that a link uses inside its container, which is a hash of its interface's name.

    It is the container end's device group, and the mark and the routing table of the replies that leave by it. Its
    lower 16 bits are zero, and the numbers after it are the tables of the link's `detours`.
    """
    return NUMBERS | int(sha512(plan.ifname)[:8], 16) & INNER_MASK


def is_ours(rule: RoutingRule) -> bool:
    """Whether a routing rule is one that host links add, going by its protocol, priority and table."""
    return rule.by_kernel and rule.priority in (BEFORE_MAIN, AFTER_MAIN) and rule.table & NUMBERS_MASK == NUMBERS


def of_family(cidrs: Iterable[Cidr], version: int) -> list[Cidr]:
    """The distinct networks of one IP version, sorted so that links with one number have the very same rules."""
    return sorted({cidr for cidr in cidrs if cidr.version == version}, key=lambda cidr: cidr.sort_key)


def versions(plan: LinkPlan) -> list[int]:
    """The IP versions that a link carries, in order."""
    return sorted(fixed.version for fixed in plan.fixed)


def reachable(plan: LinkPlan, version: int) -> list[Cidr]:
    """The addresses and networks of one IP version that the container may dial over the link."""
    return of_family((*plan.fixed, *plan.host, *plan.routes), version)


def allowed_ports(plan: LinkPlan, protocol: str) -> list[tuple[int, int]]:
    """The ranges of one protocol's ports in `allow`, as first and last port, sorted and with no two touching."""
    merged: list[tuple[int, int]] = []
    for kind, first, last in sorted(filter(None, map(port_range, plan.allow or ()))):
        if kind != protocol:
            continue
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return merged


def tables(plan: LinkPlan, version: int) -> tuple[int, int]:
    """The numbers of the host's two routing tables for a link: that of its fixed address, and that of its networks.

    Those networks are its `routes` and the host's nearby addresses. If it has none, the two numbers are the same.
    """
    common = _number_for(f"table {_joined(of_family(plan.fixed, version))}")
    host, routes = of_family(plan.host, version), of_family(plan.routes, version)
    if not (host or routes):
        return common, common
    return common, _number_for(f"table {_joined(host)} {_joined(routes)} ")


def routing_rules(plan: LinkPlan) -> Iterator[RoutingRule]:
    """The routing rules that the host needs for a link."""
    for fixed in plan.fixed:
        version = fixed.version
        common, of_networks = tables(plan, version)
        host, routes = of_family(plan.host, version), of_family(plan.routes, version)
        before_main = partial(RoutingRule, version, BEFORE_MAIN)
        # The host's own packets: with no source chosen yet, or from an address that the container dials over the link.
        yield before_main(common, fixed, local=True, finds_source=version == 6)
        if version == 4:
            yield before_main(common, Cidr.host("0.0.0.0"), local=True)
            yield before_main(common, IPV4_LOOPBACK, local=True)
        for source in (*host, *routes):
            if source != fixed:
                yield before_main(of_networks, source, local=True)
        yield before_main(common, mark=(TO_LINK, TO_LINK))
        if host:  # The host's own route to these links' containers leads nowhere. Others it reaches by a router.
            yield before_main(of_networks, mark=(ASIDE, ASIDE))
        if version == 4:
            for network in routes:
                yield before_main(of_networks, network, mark=(ROUTED, ROUTED))
        # A reply is routed once before it can be marked, so it needs some route.
        yield RoutingRule(version, AFTER_MAIN, common, local=True)


def inner_routing_rules(plan: LinkPlan) -> list[RoutingRule]:
    """The routing rules that a container needs, which is none unless it sees its clients' own addresses.

    With them, replies leave by the link even where there is no other route.
    """
    if not plan.keeps_client:
        return []
    table = inner_number(plan)
    mark = table, INNER_MASK
    by_mark = [RoutingRule(version, BEFORE_MAIN, table, local=True, mark=mark) for version in versions(plan)]
    by_source = [RoutingRule(source.version, AFTER_MAIN, table, source, local=True) for source in plan.container]
    return by_mark + by_source


class Names:
    """The name, MACs and alias of a link. They follow from the attachment, so it can be removed without its record."""

    def __init__(self, attachment: Attachment) -> None:
        """Derive the host end's name and alias, and both ends' MACs, from the attachment."""
        digest = attachment.digest
        self.host_end = PREFIX + digest[:10]
        # Explicit, because systemd rewrites generated MACs, which would break the permanent neighbours.
        self.host_mac = (b"\x02" + bytes.fromhex(digest[10:20])).hex(":")
        self.container_mac = (b"\x06" + bytes.fromhex(digest[10:20])).hex(":")
        self.mark = _as_alias(f"cni-order {attachment}")  # The host end's alias.
        self.unguarded_mark = _as_alias(f"cni-order-unguarded {attachment}")  # Its alias if the kernel has no guard.


def _as_alias(text: str) -> str:
    """The text, cut to the length that an interface's alias can have."""
    return text.encode()[:_LONGEST_ALIAS].decode(errors="ignore")


def attachment_of(mark: str) -> Attachment | None:
    """The attachment that a host end's alias names, or None if it names none.

    The alias may have been cut short, so compare the attachment's `Names` with the link before trusting it.
    """
    parts = mark.partition(" ")[2].split("/")
    if len(parts) < 3:
        return None
    network, container_id, ifname = parts[:3]
    valid = is_name(network) and is_name(container_id) and is_ifname(ifname)
    return Attachment(network, container_id, ifname) if valid else None


def attachment_of_link(name: str, alias: str) -> Attachment | None:
    """The attachment that a link's alias names, if the link also has the name of that one's host end. Else None."""
    attachment = attachment_of(alias)
    return attachment if attachment and Names(attachment).host_end == name else None
