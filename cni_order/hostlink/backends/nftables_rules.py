"""The host links' nftables table. Pure.

A map leads each device group to its policy's chain, and a list of ports or networks is a set in a single rule.
Every packet is judged, not just a connection's first, so a change of rules cuts open connections.

Two more maps hold the linked addresses, so that only packets to or from a link are marked. Marks are worked out anew
for each packet, after DNAT: other programs set and overwrite them earlier, and may use the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...config.hostlink import Service
from ...records.link import LinkPlan
from ...spec.value import value
from .. import policy
from ..names import PREFIX
from ..policy import ADMITTED, ASIDE, DIALLED, INNER_MASK, ROUTED, SERVED, STAMP, TO_LINK, of_family
from . import comment

TABLE = "cni_order"
MAPS = ("to_host", "through", "to_link", "services", "masq")
LINKED = {4: "linked4", 6: "linked6"}
STEER = "steer"
# Release 0.2's own. Its links need the shared ones until they are converted.
RELEASED_SHARED, _RELEASED_OWN = ("marks", "output", "input", "forward_from", "forward_to"), "clients"
_KINDS, PROTOCOLS = (*MAPS, STEER, _RELEASED_OWN), ("tcp", "udp")
_IP = {4: "ip", 6: "ip6"}
_FROM_LINK = f'iifname "{PREFIX}*" iifgroup & {policy.NUMBERS_MASK:#x} == {policy.NUMBERS:#x}'
_TRANSLATED, _UNTRANSLATED = "ct status dnat", "ct status & dnat == 0"
_REPLIES = ("ct state established ct direction reply", "ct state related")
_ANY_LINK, _OUR_BITS = f'"{PREFIX}*"', TO_LINK | ADMITTED | ROUTED | ASIDE
# Priorities: with iptables' mangle table, around the usual DNAT, just before its filter table and SNAT, and last.
_MANGLE, _BEFORE_DNAT, _AFTER_DNAT, _BEFORE_FILTER, _BEFORE_SNAT, _LAST = -150, -105, -94, -5, 95, 300


@value
class Chain:
    rules: list[str]
    hook: tuple[str, str, int] | None = None  # Type, hook and priority.

    @property
    def comments(self) -> list[str]:
        return list(map(comment, self.rules))

    def script(self, table: str, name: str) -> list[str]:
        base = " {{ type {} hook {} priority {}; policy accept; }}".format(*self.hook) if self.hook else ""
        rules = (f'add rule inet {table} {name} {rule} comment "{comment(rule)}"' for rule in self.rules)
        return [f"add chain inet {table} {name}{base}", f"flush chain inet {table} {name}", *rules]


def _has(bit: int, kind: str = "meta") -> str:
    return f"{kind} mark & {bit:#x} == {bit:#x}"


def _set(bits: int, clear: int = 0, kind: str = "meta") -> str:
    return f"{kind} mark set {kind} mark & {~(bits | clear) & 0xFFFFFFFF:#x} | {bits:#x}"


def _among(match: str, items: Iterable[object], verdict: str) -> list[str]:
    listed = ", ".join(map(str, items))
    return [f"{match} {{ {listed} }} {verdict}"] if listed else []


_GRANT = _set(policy.GRANTED, policy.GRANTED_MASK)
_TO_LINKED = [f"{_IP[version]} daddr vmap @{name}" for version, name in LINKED.items()]
SHARED = {
    "passed": Chain(
        [
            f"ct state new,established ct direction original {_set(DIALLED, kind='ct')}",
            f"{_TRANSLATED} ct direction reply {_set(SERVED, kind='ct')}",
        ]
    ),
    "granted": Chain([f"{_GRANT} goto passed"]),
    # A linked container that came by another way, such as a router. These marks would lead its reverse path astray.
    "other_way": Chain([f"{_TRANSLATED} {_has(TO_LINK)} {_set(ASIDE)}", _set(0, TO_LINK | ROUTED)]),
    "source": Chain(
        [
            # route_localnet, which host ports and services need, would otherwise open the host's loopback.
            f"{_FROM_LINK} ip daddr {policy.LOOPBACK} drop",
            # With this mark, the reverse path of a primary address is its own link, and no other's is.
            f"{_FROM_LINK} {_set(TO_LINK)} fib saddr . mark . iif oif missing drop",
        ],
        ("filter", "prerouting", _MANGLE),
    ),
    "steer_arriving": Chain(
        [
            # These serve the reverse path, and links on iptables.
            f"{_FROM_LINK} {_set(TO_LINK, _OUR_BITS)}",
            f"{_FROM_LINK} ct direction original {_UNTRANSLATED} {_set(ROUTED | ADMITTED, TO_LINK)}",
            f"{_FROM_LINK} ct direction reply {_has(ASIDE, 'ct')} {_set(0, TO_LINK)}",
            *_TO_LINKED,
            f"meta mark & {TO_LINK | ROUTED:#x} != 0 iifname != {_ANY_LINK} "
            f"fib saddr . mark oifname {_ANY_LINK} goto other_way",
        ],
        ("filter", "prerouting", _AFTER_DNAT),
    ),
    "steer_own": Chain(
        # A new mark has the kernel route the packet again, and most are on the right way already.
        [f"oifname {_ANY_LINK} meta mark & {_OUR_BITS:#x} == 0 accept", *_TO_LINKED],
        ("route", "output", _AFTER_DNAT),
    ),
    # It has been routed. For a link on iptables, that bit would now be a grant.
    "routed_input": Chain([f"{_FROM_LINK} {_set(0, ADMITTED)}"], ("filter", "input", _MANGLE - 1)),
    "routed_forward": Chain([f"{_FROM_LINK} {_set(0, ADMITTED)}"], ("filter", "forward", _MANGLE - 1)),
    "judge_input": Chain([f"{_FROM_LINK} iifgroup vmap @to_host"], ("filter", "input", _BEFORE_FILTER)),
    "judge_from": Chain([f"{_FROM_LINK} iifgroup vmap @through"], ("filter", "forward", _BEFORE_FILTER)),
    "judge_to": Chain([f"oifname {_ANY_LINK} oifgroup vmap @to_link"], ("filter", "forward", _BEFORE_FILTER + 1)),
    "prerouting": Chain([f"{_FROM_LINK} iifgroup vmap @services"], ("nat", "prerouting", _BEFORE_DNAT)),
    "postrouting": Chain([f"oifname {_ANY_LINK} oifgroup vmap @masq"], ("nat", "postrouting", _BEFORE_SNAT)),
    "stamp": Chain(
        [
            f"oifname {_ANY_LINK} {match} meta mark set {STAMP:#x}"
            for match in ("ct direction original", _has(DIALLED, "ct"))
        ],
        ("filter", "postrouting", _LAST),
    ),
}
# With the shared chains, it uses all that a policy can.
TRIAL = {
    "trial_dnat": Chain(["tcp dport 1 dnat ip to 127.0.0.1:1"], ("nat", "prerouting", 0)),
    "trial_masq": Chain(["ct original ip daddr 127.0.0.1 masquerade"], ("nat", "postrouting", 0)),
}


def declarations() -> list[str]:
    keys = {**dict.fromkeys(MAPS, "devgroup"), **{name: f"ipv{version}_addr" for version, name in LINKED.items()}}
    maps = (f"add map inet {TABLE} {name} {{ type {key} : verdict; }}" for name, key in keys.items())
    return [f"add table inet {TABLE}", *maps]


def own_chain(kind: str, number: int) -> str:
    """Or set."""
    return f"{kind}_{number:08x}"


def own_chains(number: int) -> list[str]:
    return [own_chain(kind, number) for kind in _KINDS]


def number_of(name: str) -> int | None:
    kind, _, digits = name.rpartition("_")
    ours = kind in (*_KINDS, *PROTOCOLS) and len(digits) == 8 and not digits.strip("0123456789abcdef")
    return int(digits, 16) if ours else None


def port_sets(number: int, plan: LinkPlan) -> dict[str, list[tuple[int, int]]]:
    """They have names because nft 1.0.6 can't read its own listing of ports under `ct original proto-dst`."""
    return {own_chain(one, number): spans for one in PROTOCOLS if (spans := policy.allowed_ports(plan, one))}


def port_set_script(name: str, spans: list[tuple[int, int]]) -> list[str]:
    listed = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in spans)
    return [
        f"add set inet {TABLE} {name} {{ type inet_service; flags interval; }}",
        f"flush set inet {TABLE} {name}",
        f"add element inet {TABLE} {name} {{ {listed} }}",
    ]


def _fixed(plan: LinkPlan, service: Service) -> str:
    return f"{_IP[service.target.version]} daddr {of_family(plan.fixed, service.target.version)[0].ip}"


def _from_link(number: int, plan: LinkPlan) -> tuple[list[str], list[str]]:
    """To the host, and through it."""
    grant = "goto granted"
    start = [_set(0, ADMITTED), *(f"{reply} {grant}" for reply in _REPLIES)]
    for one in plan.services:
        target = f"{_IP[one.target.version]} daddr {one.target.ip} {one.protocol} dport {one.target_port}"
        start.append(f"{target} ct original {_fixed(plan, one)} ct original proto-dst {one.port} {grant}")
    ports = {name.partition("_")[0]: f"@{name}" for name in port_sets(number, plan)}
    to_host = [f"{protocol} dport {allowed} {grant}" for protocol, allowed in ports.items()]
    to_host += [f"meta l4proto {{ icmp, ipv6-icmp }} {grant}"] * ("icmp" in (plan.allow or ()))
    # What `allow` says of a port that the host has translated. Without it, that is not ours to refuse or to grant.
    dialled = ["goto passed"] * (plan.allow is None)
    dialled += [
        f"meta l4proto {protocol} ct original proto-dst {allowed} {grant}" for protocol, allowed in ports.items()
    ]
    # A port that the host maps to a container is forwarded, and still a port of the host, even inside `routes`.
    through = [f"{_TRANSLATED} {rule}" for rule in (*dialled, "drop")]
    for version, ip in _IP.items():
        through += _among(f"{ip} daddr", of_family(plan.routes, version), grant)
    return [*start, *to_host, *dialled, "drop"], [*start, *through, "drop"]


def _steering(plan: LinkPlan) -> list[str]:
    """For a packet to one of its containers. A connection's mark may be another program's, so it is never enough."""
    rules = [_set(0, _OUR_BITS), f"ct direction original {_TRANSLATED} {_set(TO_LINK)} return"]
    for version in policy.versions(plan):
        dialled = f"ct direction reply {_has(DIALLED, 'ct')} ct original {_IP[version]} daddr"
        rules += _among(dialled, policy.reachable(plan, version), _set(TO_LINK))
    for match in ("ct state new", f"ct direction original {_has(SERVED, 'ct')}"):
        rules += _from_clients(plan, _set(TO_LINK), f"iif != 0 {match} ")
    return rules


def _from_clients(plan: LinkPlan, verdict: str, match: str = "") -> list[str]:
    return [rule for v, ip in _IP.items() for rule in _among(f"{match}{ip} saddr", of_family(plan.clients, v), verdict)]


def _masquerade(plan: LinkPlan) -> list[str]:
    if not plan.keeps_client:  # The replies would otherwise leave by the primary interface.
        return [f"{_TRANSLATED} masquerade", *_from_clients(plan, "masquerade")]
    # A container can't answer 127.0.0.1, nor itself, over the link.
    hidden = [f"ip saddr {policy.LOOPBACK} masquerade", f"iifname {_ANY_LINK} masquerade"]
    # Translating an address to itself keeps portmap's and ipMasq's chains from translating it.
    return hidden + [f"meta nfproto ipv{v} snat {_IP[v]} to {_IP[v]} saddr" for v in policy.versions(plan)]


def own(number: int, plan: LinkPlan) -> dict[str, Chain]:
    services = [
        f"{_fixed(plan, one)} {one.protocol} dport {one.port} dnat {_IP[one.target.version]} to {one.destination}"
        for one in plan.services
    ]
    to_link = [_GRANT, *(f"{match} accept" for match in (*_REPLIES, _TRANSLATED))]
    to_link += [*_from_clients(plan, f"{_set(SERVED, kind='ct')} accept"), "drop"]
    lists = (*_from_link(number, plan), to_link, services, _masquerade(plan), _steering(plan))
    return {own_chain(kind, number): Chain(rules) for kind, rules in zip((*MAPS, STEER), lists, strict=True)}


def container_table(plan: LinkPlan) -> str:
    return f"{TABLE}_{policy.inner_number(plan):08x}"


def in_container(plan: LinkPlan) -> dict[str, Chain]:
    number = policy.inner_number(plan)
    mark, arriving = _set(number, INNER_MASK), f"iifgroup {number:#x}"
    remember = f"{arriving} ct direction original {_set(number, INNER_MASK, 'ct')}"
    reply = f"ct mark & {INNER_MASK:#x} == {number:#x} ct direction reply {mark}"
    return {
        "prerouting": Chain([f"{arriving} {mark}", remember], ("filter", "prerouting", _MANGLE)),
        "output": Chain([reply], ("route", "output", _MANGLE)),
    }
