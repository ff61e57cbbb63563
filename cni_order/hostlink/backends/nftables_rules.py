"""The host links' nftables table. Pure.

A map leads each device group to its policy's chain, and a list of ports or networks is a set in a single rule.
Every packet is judged, not just a connection's first, so a change of rules cuts open connections.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...config.hostlink import Service
from ...records.link import LinkPlan
from ...spec.value import value
from .. import policy
from ..names import PREFIX
from ..policy import ADMITTED, ASIDE, DIALLED, INNER_MASK, ROUTED, SERVED, TO_LINK, of_family
from . import comment

TABLE = "cni_order"
MAPS = ("to_host", "through", "to_link", "services", "masq")
_CLIENTS = "clients"
_IP = {4: "ip", 6: "ip6"}
_FROM_LINK = f'iifname "{PREFIX}*" iifgroup & {policy.NUMBERS_MASK:#x} == {policy.NUMBERS:#x}'
_TRANSLATED, _UNTRANSLATED = "ct status dnat", "ct status & dnat == 0"
_REPLIES = ("ct state established ct direction reply", "ct state related")
# Priorities: with iptables' mangle table, and just before and after the usual DNAT and SNAT.
_MANGLE, _BEFORE_DNAT, _AFTER_DNAT, _BEFORE_SNAT = -150, -105, -95, 95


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


_MARKS = [
    f"ct state new {_TRANSLATED} {_set(TO_LINK)}",
    f"{_has(DIALLED, 'ct')} ct direction reply {_set(TO_LINK)}",
    f"{_has(SERVED, 'ct')} ct direction original {_set(TO_LINK)}",
]
_OTHER_PATH = "fib saddr . mark . iif oif missing"
SHARED = {
    "passed": Chain(
        [
            f"ct state new,established ct direction original {_set(DIALLED, kind='ct')}",
            f"{_TRANSLATED} ct direction reply {_set(SERVED, kind='ct')}",
        ]
    ),
    "source": Chain(
        [
            # route_localnet, which host ports and services need, would otherwise open the host's loopback.
            f"{_FROM_LINK} ip daddr {policy.LOOPBACK} drop",
            # With this mark, the reverse path of a primary address is its own link, and no other's is.
            f"{_FROM_LINK} {_set(TO_LINK)} {_OTHER_PATH} drop",
        ],
        ("filter", "prerouting", _MANGLE),
    ),
    "marks": Chain(
        [
            f"{_FROM_LINK} ct direction original {_UNTRANSLATED} {_set(ROUTED, TO_LINK)}",
            *_MARKS,
            # The mark would lead the reverse path astray, so this is a linked container that came by another way.
            f"ct state new {_has(TO_LINK)} fib saddr . iif oif exists {_OTHER_PATH} {_set(ASIDE, kind='ct')}",
            f"{_has(ASIDE, 'ct')} ct direction original {_set(ASIDE, TO_LINK)}",
            f"{_has(ASIDE, 'ct')} ct direction reply {_set(0, TO_LINK)}",
        ],
        ("filter", "prerouting", _AFTER_DNAT),
    ),
    "output": Chain(_MARKS, ("route", "output", _AFTER_DNAT)),
    "input": Chain([f"{_FROM_LINK} iifgroup vmap @to_host"], ("filter", "input", _MANGLE)),
    "forward_from": Chain([f"{_FROM_LINK} iifgroup vmap @through"], ("filter", "forward", _MANGLE)),
    "forward_to": Chain([f'oifname "{PREFIX}*" oifgroup vmap @to_link'], ("filter", "forward", _MANGLE + 1)),
    "prerouting": Chain([f"{_FROM_LINK} iifgroup vmap @services"], ("nat", "prerouting", _BEFORE_DNAT)),
    "postrouting": Chain([f'oifname "{PREFIX}*" oifgroup vmap @masq'], ("nat", "postrouting", _BEFORE_SNAT)),
}


def own_chain(kind: str, number: int) -> str:
    return f"{kind}_{number:08x}"


def own_chains(number: int) -> list[str]:
    return [own_chain(kind, number) for kind in (*MAPS, _CLIENTS)]


def number_of(chain: str) -> int | None:
    kind, _, digits = chain.rpartition("_")
    ours = kind in (*MAPS, _CLIENTS) and len(digits) == 8 and not digits.strip("0123456789abcdef")
    return int(digits, 16) if ours else None


def _fixed(plan: LinkPlan, service: Service) -> str:
    return f"{_IP[service.target.version]} daddr {of_family(plan.fixed, service.target.version)[0].ip}"


def _from_link(plan: LinkPlan) -> tuple[list[str], list[str]]:
    """To the host, and through it."""
    grant, ports = "goto passed", {}
    start = [f"{reply} {grant}" for reply in _REPLIES]
    for one in plan.services:
        target = f"{_IP[one.target.version]} daddr {one.target.ip} {one.protocol} dport {one.target_port}"
        start.append(f"{target} ct original {_fixed(plan, one)} ct original proto-dst {one.port} {grant}")
    for protocol in ("tcp", "udp"):
        ports[protocol] = [f"{a}-{b}" if a < b else a for a, b in policy.allowed_ports(plan, protocol)]
    to_host = [rule for protocol, spans in ports.items() for rule in _among(f"{protocol} dport", spans, grant)]
    to_host += [f"meta l4proto {{ icmp, ipv6-icmp }} {grant}"] * ("icmp" in (plan.allow or ()))
    # What `allow` says of a port that the host has translated. Without it, that is not ours to refuse.
    dialled = [grant] * (plan.allow is None)
    for protocol, spans in ports.items():
        dialled += _among(f"meta l4proto {protocol} ct original proto-dst", spans, grant)
    # A port that the host maps to a container is forwarded, and still a port of the host, even inside `routes`.
    through = [f"{_TRANSLATED} {rule}" for rule in (*dialled, "drop")]
    for version, ip in _IP.items():
        through += _among(f"{ip} daddr", of_family(plan.routes, version), grant)
    return [*start, *to_host, *dialled, "drop"], [*start, *through, "drop"]


def _from_clients(plan: LinkPlan, verdict: str, match: str = "") -> list[str]:
    return [rule for v, ip in _IP.items() for rule in _among(f"{match}{ip} saddr", of_family(plan.clients, v), verdict)]


def _masquerade(plan: LinkPlan) -> list[str]:
    if not plan.keeps_client:  # The replies would otherwise leave by the primary interface.
        return [f"{_TRANSLATED} masquerade", *_from_clients(plan, "masquerade")]
    # A container can't answer 127.0.0.1, nor itself, over the link.
    hidden = [f"ip saddr {policy.LOOPBACK} masquerade", f"{_has(DIALLED, 'ct')} masquerade"]
    # Translating an address to itself keeps portmap's and ipMasq's chains from translating it.
    return hidden + [f"meta nfproto ipv{v} snat {_IP[v]} to {_IP[v]} saddr" for v in policy.versions(plan)]


def own(number: int, plan: LinkPlan) -> dict[str, Chain]:
    services = [
        f"{_fixed(plan, one)} {one.protocol} dport {one.port} dnat {_IP[one.target.version]} to {one.destination}"
        for one in plan.services
    ]
    to_link = [f"{match} accept" for match in (*_REPLIES, _TRANSLATED)]
    to_link += [*_from_clients(plan, f"{_set(SERVED, kind='ct')} accept"), "drop"]
    lists = (*_from_link(plan), to_link, services, _masquerade(plan))
    chains = {own_chain(kind, number): Chain(rules) for kind, rules in zip(MAPS, lists, strict=True)}
    if marks := _from_clients(plan, _set(ADMITTED), "ct state new "):
        chains[own_chain(_CLIENTS, number)] = Chain(marks, ("filter", "prerouting", _AFTER_DNAT))
    return chains


def container_table(plan: LinkPlan) -> str:
    return f"{TABLE}_{policy.inner_number(plan):08x}"


def in_container(plan: LinkPlan) -> dict[str, Chain]:
    number = policy.inner_number(plan)
    mark, arriving = _set(number, INNER_MASK), f"iifgroup {number:#x}"
    remember = f"{arriving} ct state new {_set(number, INNER_MASK, 'ct')}"
    reply = f"ct mark & {INNER_MASK:#x} == {number:#x} ct direction reply {mark}"
    return {
        "prerouting": Chain([f"{arriving} {mark}", remember], ("filter", "prerouting", _MANGLE)),
        "output": Chain([reply], ("route", "output", _MANGLE)),
    }
