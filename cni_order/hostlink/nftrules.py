"""The host links' nftables rules, as text. Pure: `nftables` compares them with the kernel's, and loads them.

Our table has base chains that all links share, and for each policy a chain of each kind in CHAIN_KINDS. A map of the
same name as the kind leads each device group to its policy's chain, and a list of ports or networks is a set in a
single rule. Every packet is judged, not just a connection's first, so a change of rules cuts open connections.

Two more maps hold the linked addresses, and lead to the chains of the kind `steer`, so that only packets to or from a
link are marked. Marks are worked out anew for each packet, after DNAT: other programs set and overwrite them earlier,
and may use the same bits. `policy` says what each bit means.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..config.hostlink import PREFIX
from ..config.services import Service
from ..records.link import LinkPlan
from ..spec.addresses import IPV4_LOOPBACK
from ..spec.parameters import sha512
from ..spec.value import value
from . import policy
from .policy import ADMITTED, ASIDE, DIALLED, INNER_MASK, ROUTED, SERVED, STAMP, TO_LINK, of_family

TABLE = "cni_order"
GROUP_MAPS = ("to_host", "through", "to_link", "services", "masq", "admit", "wildcard")
ADDRESS_MAPS = {4: "linked4", 6: "linked6"}
STEER = "steer"
CHAIN_KINDS = (*GROUP_MAPS, STEER)
WILDCARD_SOCKET = "socket wildcard 1"

_IP = {4: "ip", 6: "ip6"}
_ANY_LINK = f'"{PREFIX}*"'
_FROM_LINK = f"iifname {_ANY_LINK} iifgroup & {policy.NUMBERS_MASK:#x} == {policy.NUMBERS:#x}"
_TO_LINKED = [f"{_IP[version]} daddr vmap @{name}" for version, name in ADDRESS_MAPS.items()]
_TRANSLATED = "ct status dnat"
_UNTRANSLATED = "ct status & dnat == 0"
_REPLIES = ("ct state established ct direction reply", "ct state related")
_GOTO_GRANTED = "goto granted"
_OUR_BITS = TO_LINK | ADMITTED | ROUTED | ASIDE

# The priorities of our base chains.
_FIRST = -350  # Before another program can see a mark.
_MANGLE = -150  # With iptables' mangle table.
BEFORE_DNAT = -105
_AFTER_DNAT = -94
_LAST_DNAT = -90  # After any program has translated a port.
_BEFORE_FILTER = -5  # Just before iptables' filter table.
_BEFORE_SNAT = 95
_LAST = 300


def comment(rule: str) -> str:
    """A rule's comment, which is a hash of its text. Rules are compared by it, as each nft prints in its own way."""
    return f"cni-order {sha512(rule)[:8]}"


@value
class NftChain:
    """The rules that a chain should have. A base chain also has a `hook`: its type, hook and priority."""

    rules: list[str]
    hook: tuple[str, str, int] | None = None

    @property
    def comments(self) -> list[str]:
        """The comment of each rule, in order."""
        return list(map(comment, self.rules))

    def script(self, table: str, name: str) -> list[str]:
        """The nft commands that make this chain under `name` if it is missing, and leave it with just these rules."""
        base = " {{ type {} hook {} priority {}; policy accept; }}".format(*self.hook) if self.hook else ""
        rules = (f'add rule inet {table} {name} {rule} comment "{comment(rule)}"' for rule in self.rules)
        return [f"add chain inet {table} {name}{base}", f"flush chain inet {table} {name}", *rules]


def _has_mark(bit: int, kind: str = "meta") -> str:
    """The match for a bit of the packet's mark, or with `kind` "ct" of its connection's."""
    return f"{kind} mark & {bit:#x} == {bit:#x}"


def _set_mark(bits: int, clear: int = 0, kind: str = "meta") -> str:
    """The statement that clears `clear` and sets `bits` in the packet's mark, or with "ct" in its connection's."""
    return f"{kind} mark set {kind} mark & {~(bits | clear) & 0xFFFFFFFF:#x} | {bits:#x}"


def _rule_for_set(match: str, items: Iterable[object], verdict: str) -> list[str]:
    """A list of the one rule `match { items } verdict`, or an empty list if there are no items."""
    listed = ", ".join(map(str, items))
    return [f"{match} {{ {listed} }} {verdict}"] if listed else []


_MARK_GRANTED = _set_mark(policy.GRANTED, policy.GRANTED_MASK)
SHARED_CHAINS = {
    "passed": NftChain(
        [
            f"ct state new,established ct direction original {_set_mark(DIALLED, kind='ct')}",
            f"{_TRANSLATED} ct direction reply {_set_mark(SERVED, kind='ct')}",
        ]
    ),
    "granted": NftChain([f"{_MARK_GRANTED} goto passed"]),
    # A linked container that came by another way, such as a router. These marks would lead its reverse path astray.
    "other_way": NftChain([f"{_TRANSLATED} {_has_mark(TO_LINK)} {_set_mark(ASIDE)}", _set_mark(0, TO_LINK | ROUTED)]),
    # Only a link whose own rules are here loses the mark that the barrier blocks.
    "unjudged": NftChain(
        [f"{_FROM_LINK} meta mark {policy.UNJUDGED:#x} iifgroup vmap @admit"], ("filter", "prerouting", _FIRST)
    ),
    "source": NftChain(
        [
            # route_localnet, which host ports and services need, would otherwise open the host's loopback.
            f"{_FROM_LINK} ip daddr {IPV4_LOOPBACK} drop",
            # With this mark, the reverse path of a primary address is its own link, and no other's is.
            f"{_FROM_LINK} {_set_mark(TO_LINK)} fib saddr . mark . iif oif missing drop",
        ],
        ("filter", "prerouting", _MANGLE),
    ),
    "steer_arriving": NftChain(
        [
            # The kernel's reverse-path filter goes by the marks that these three rules give.
            f"{_FROM_LINK} {_set_mark(TO_LINK, _OUR_BITS)}",
            f"{_FROM_LINK} ct direction original {_UNTRANSLATED} {_set_mark(ROUTED | ADMITTED, TO_LINK)}",
            f"{_FROM_LINK} ct direction reply {_has_mark(ASIDE, 'ct')} {_set_mark(0, TO_LINK)}",
            *_TO_LINKED,
            f"meta mark & {TO_LINK | ROUTED:#x} != 0 iifname != {_ANY_LINK} "
            f"fib saddr . mark oifname {_ANY_LINK} goto other_way",
        ],
        ("filter", "prerouting", _AFTER_DNAT),
    ),
    "steer_own": NftChain(
        # A new mark has the kernel route the packet again, and most are on the right way already.
        [f"oifname {_ANY_LINK} meta mark & {_OUR_BITS:#x} == 0 accept", *_TO_LINKED],
        ("route", "output", _AFTER_DNAT),
    ),
    # The packet has been routed, and from here on the bit ADMITTED is part of a grant.
    "routed_input": NftChain([f"{_FROM_LINK} {_set_mark(0, ADMITTED)}"], ("filter", "input", _MANGLE - 1)),
    "routed_forward": NftChain([f"{_FROM_LINK} {_set_mark(0, ADMITTED)}"], ("filter", "forward", _MANGLE - 1)),
    "judge_input": NftChain([f"{_FROM_LINK} iifgroup vmap @to_host"], ("filter", "input", _BEFORE_FILTER)),
    "judge_from": NftChain([f"{_FROM_LINK} iifgroup vmap @through"], ("filter", "forward", _BEFORE_FILTER)),
    "judge_to": NftChain([f"oifname {_ANY_LINK} oifgroup vmap @to_link"], ("filter", "forward", _BEFORE_FILTER + 1)),
    "prerouting": NftChain([f"{_FROM_LINK} iifgroup vmap @services"], ("nat", "prerouting", BEFORE_DNAT)),
    "untranslated": NftChain([f"{_FROM_LINK} iifgroup vmap @wildcard"], ("nat", "prerouting", _LAST_DNAT)),
    "postrouting": NftChain([f"oifname {_ANY_LINK} oifgroup vmap @masq"], ("nat", "postrouting", _BEFORE_SNAT)),
    "stamp": NftChain(
        [
            f"oifname {_ANY_LINK} {match} meta mark set {STAMP:#x}"
            for match in ("ct direction original", _has_mark(DIALLED, "ct"))
        ],
        ("filter", "postrouting", _LAST),
    ),
}


def declarations() -> list[str]:
    """The nft commands that make our table and its maps, if they are missing."""
    key_types = dict.fromkeys(GROUP_MAPS, "devgroup")
    key_types |= {name: f"ipv{version}_addr" for version, name in ADDRESS_MAPS.items()}
    maps = (f"add map inet {TABLE} {name} {{ type {key_type} : verdict; }}" for name, key_type in key_types.items())
    return [f"add table inet {TABLE}", *maps]


def name_for(kind: str, number: int) -> str:
    """The name of the chain or set of this kind that belongs to the policy with this number."""
    return f"{kind}_{number:08x}"


def number_in(name: str) -> int | None:
    """The number of the policy that a chain or set belongs to, by its name. None if it is no policy's."""
    kind, _, digits = name.rpartition("_")
    if kind and len(digits) == 8 and not digits.strip("0123456789abcdef"):
        return int(digits, 16)
    return None


def chain_names(number: int) -> list[str]:
    """The names of all chains of the policy with this number."""
    return [name_for(kind, number) for kind in CHAIN_KINDS]


def policy_chains(number: int, plan: LinkPlan, can_match_sockets: bool) -> dict[str, NftChain]:
    """The chains of the policy with this number and these settings, by name."""
    rules_by_kind = {
        "to_host": _to_host_rules(number, plan),
        "through": _through_host_rules(number, plan),
        "to_link": _to_link_rules(plan),
        "services": [_service_dnat_rule(plan, service) for service in plan.services],
        "masq": _source_nat_rules(plan),
        "admit": ["meta mark set 0"],
        "wildcard": _wildcard_server_rules(plan) if can_match_sockets else [],
        STEER: _steering_rules(plan),
    }
    return {name_for(kind, number): NftChain(rules) for kind, rules in rules_by_kind.items()}


def port_sets(number: int, plan: LinkPlan) -> dict[str, list[tuple[int, int]]]:
    """A policy's sets of allowed port ranges, by name: one for each protocol of which `allow` has ports.

    They have names because nft 1.0.6 can't read its own listing of ports under `ct original proto-dst`.
    """
    return {name_for(protocol, number): policy.allowed_ports(plan, protocol) for protocol in _protocols_allowed(plan)}


def port_set_script(name: str, ranges: list[tuple[int, int]]) -> list[str]:
    """The nft commands that make a set of ports if it is missing, and leave it with just these ranges."""
    listed = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in ranges)
    return [
        f"add set inet {TABLE} {name} {{ type inet_service; flags interval; }}",
        f"flush set inet {TABLE} {name}",
        f"add element inet {TABLE} {name} {{ {listed} }}",
    ]


def _protocols_allowed(plan: LinkPlan) -> list[str]:
    """Those of "tcp" and "udp" of which `allow` lists ports."""
    return [protocol for protocol in ("tcp", "udp") if policy.allowed_ports(plan, protocol)]


def _to_fixed_address(plan: LinkPlan, service: Service) -> str:
    """The match for a packet to the link's fixed address, in the IP version of a service."""
    version = service.target.version
    return f"{_IP[version]} daddr {of_family(plan.fixed, version)[0].ip}"


def _service_dnat_rule(plan: LinkPlan, service: Service) -> str:
    """The rule that sends a service's port at the link's fixed address on to the service's target."""
    match = f"{_to_fixed_address(plan, service)} {service.protocol} dport {service.port}"
    return f"{match} dnat {_IP[service.target.version]} to {service.destination}"


def _reply_and_service_rules(plan: LinkPlan) -> list[str]:
    """The rules with which both chains for packets from a link start: they grant replies, and its `services`."""
    rules = [_set_mark(0, ADMITTED), *(f"{reply} {_GOTO_GRANTED}" for reply in _REPLIES)]
    for service in plan.services:
        target = (
            f"{_IP[service.target.version]} daddr {service.target.ip} {service.protocol} dport {service.target_port}"
        )
        dialled = f"ct original {_to_fixed_address(plan, service)} ct original proto-dst {service.port}"
        rules.append(f"{target} {dialled} {_GOTO_GRANTED}")
    return rules


def _dialled_port_rules(number: int, plan: LinkPlan) -> list[str]:
    """The rules that apply `allow` to the port which a container dialled, before the host translated it."""
    if plan.allow is None:  # With "any", a translated port is not ours to refuse or to grant.
        return ["goto passed"]
    return [
        f"meta l4proto {protocol} ct original proto-dst @{name_for(protocol, number)} {_GOTO_GRANTED}"
        for protocol in _protocols_allowed(plan)
    ]


def _to_host_rules(number: int, plan: LinkPlan) -> list[str]:
    """The rules that judge a packet from a container to the host itself."""
    rules = _reply_and_service_rules(plan)
    for protocol in _protocols_allowed(plan):
        rules.append(f"{protocol} dport @{name_for(protocol, number)} {_GOTO_GRANTED}")
    if plan.allow and "icmp" in plan.allow:
        rules.append(f"meta l4proto {{ icmp, ipv6-icmp }} {_GOTO_GRANTED}")
    return [*rules, *_dialled_port_rules(number, plan), "drop"]


def _through_host_rules(number: int, plan: LinkPlan) -> list[str]:
    """The rules that judge a packet from a container which the host is to forward."""
    rules = _reply_and_service_rules(plan)
    # A port that the host maps to a container is forwarded, and still a port of the host, even inside `routes`.
    rules += [f"{_TRANSLATED} {rule}" for rule in (*_dialled_port_rules(number, plan), "drop")]
    for version, ip in _IP.items():
        rules += _rule_for_set(f"{ip} daddr", of_family(plan.routes, version), _GOTO_GRANTED)
    return [*rules, "drop"]


def _to_link_rules(plan: LinkPlan) -> list[str]:
    """The rules that judge a packet which the host forwards to a container.

    A packet that another link's `allow` has granted keeps that mark.
    """
    not_granted = f"meta mark & {policy.GRANTED_MASK:#x} != {policy.GRANTED:#x}"
    mark_inbound = _set_mark(policy.GRANTED_INBOUND, policy.GRANTED_MASK)
    return [
        *(f"{reply} {_MARK_GRANTED} accept" for reply in _REPLIES),
        f"iifname != {_ANY_LINK} {mark_inbound}",
        f"{not_granted} {mark_inbound}",
        f"{_TRANSLATED} accept",
        *_client_rules(plan, f"{_set_mark(SERVED, kind='ct')} accept"),
        "drop",
    ]


def _steering_rules(plan: LinkPlan) -> list[str]:
    """The rules that mark a packet for a container with TO_LINK, if it should go there by the link.

    A connection's mark may be another program's, so it is never enough by itself.
    """
    rules = [_set_mark(0, _OUR_BITS), f"ct direction original {_TRANSLATED} {_set_mark(TO_LINK)} return"]
    for version in policy.versions(plan):
        dialled = f"ct direction reply {_has_mark(DIALLED, 'ct')} ct original {_IP[version]} daddr"
        rules += _rule_for_set(dialled, policy.reachable(plan, version), _set_mark(TO_LINK))
    for match in ("ct state new", f"ct direction original {_has_mark(SERVED, 'ct')}"):
        rules += _client_rules(plan, _set_mark(TO_LINK), f"iif != 0 {match} ")
    return rules


def _client_rules(plan: LinkPlan, verdict: str, match: str = "") -> list[str]:
    """For each IP version, a rule with this verdict for packets from the networks in `from`. `match` narrows it."""
    rules = []
    for version, ip in _IP.items():
        rules += _rule_for_set(f"{match}{ip} saddr", of_family(plan.clients, version), verdict)
    return rules


def _source_nat_rules(plan: LinkPlan) -> list[str]:
    """The rules that decide whether a container sees a client's own address, or the host's in its place."""
    if not plan.keeps_client:  # The replies would otherwise leave by the primary interface.
        return [f"{_TRANSLATED} masquerade", *_client_rules(plan, "masquerade")]
    # A container can't answer 127.0.0.1, nor itself, over the link.
    rules = [f"ip saddr {IPV4_LOOPBACK} masquerade", f"iifname {_ANY_LINK} masquerade"]
    # Translating an address to itself keeps portmap's and ipMasq's chains from translating it.
    for version in policy.versions(plan):
        rules.append(f"meta nfproto ipv{version} snat {_IP[version]} to {_IP[version]} saddr")
    return rules


def _wildcard_server_rules(plan: LinkPlan) -> list[str]:
    """The rules that redirect UDP for a host's server that listens on all addresses to the link's fixed address.

    Such a server answers from the fixed address, whichever was dialled. Once redirected, its answer is translated back.
    """
    if plan.allow is not None and not policy.allowed_ports(plan, "udp"):
        return []
    return [
        f"{_IP[version]} daddr != {fixed.ip} meta l4proto udp fib daddr type local {WILDCARD_SOCKET} "
        f"dnat {_IP[version]} to {fixed.ip}"
        for version in policy.versions(plan)
        for fixed in of_family(plan.fixed, version)
    ]


def container_table(plan: LinkPlan) -> str:
    """The name of the table that a link has inside its container, if it keeps its clients' addresses."""
    return f"{TABLE}_{policy.inner_number(plan):08x}"


def container_chains(plan: LinkPlan) -> dict[str, NftChain]:
    """The chains inside a container, by name, that mark what came by its link so that the replies leave by it too."""
    number = policy.inner_number(plan)
    mark_packet = _set_mark(number, INNER_MASK)
    arriving = [
        f"iifgroup {number:#x} {mark_packet}",
        f"iifgroup {number:#x} ct direction original {_set_mark(number, INNER_MASK, 'ct')}",
    ]
    replying = [f"ct mark & {INNER_MASK:#x} == {number:#x} ct direction reply {mark_packet}"]
    return {
        "prerouting": NftChain(arriving, ("filter", "prerouting", _MANGLE)),
        "output": NftChain(replying, ("route", "output", _MANGLE)),
    }
