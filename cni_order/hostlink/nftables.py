"""The host links' nftables table: its rules, and their difference from what the kernel has.

A map leads each device group to its policy's chain, and a list of ports or networks is a set in a single rule.
Every packet is judged, not just a connection's first, so a change of rules cuts open connections.

Two more maps hold the linked addresses, so that only packets to or from a link are marked. Marks are worked out anew
for each packet, after DNAT: other programs set and overwrite them earlier, and may use the same bits.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from ..config.hostlink import PREFIX
from ..config.services import Service
from ..context import Context
from ..host.netns import Netns
from ..host.nf_tables import nft_chains, nft_comments, nft_elements, nft_exists, nft_is_dormant, nft_sets
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.errors import RefusedError
from ..spec.parameters import sha512
from ..spec.value import value
from . import policy
from .groups import Groups
from .policy import ADMITTED, ASIDE, DIALLED, INNER_MASK, ROUTED, SERVED, STAMP, TO_LINK, Policies, of_family

TABLE = "cni_order"
MAPS = ("to_host", "through", "to_link", "services", "masq", "admit", "wildcard")
LINKED = {4: "linked4", 6: "linked6"}
STEER = "steer"
_KINDS, PROTOCOLS = (*MAPS, STEER), ("tcp", "udp")
_IP = {4: "ip", 6: "ip6"}
_FROM_LINK = f'iifname "{PREFIX}*" iifgroup & {policy.NUMBERS_MASK:#x} == {policy.NUMBERS:#x}'
_TRANSLATED, _UNTRANSLATED = "ct status dnat", "ct status & dnat == 0"
_REPLIES = ("ct state established ct direction reply", "ct state related")
_WILDCARD_SOCKET = "socket wildcard 1"
_ANY_LINK, _OUR_BITS = f'"{PREFIX}*"', TO_LINK | ADMITTED | ROUTED | ASIDE
# Priorities: with iptables' mangle table, around the usual DNAT, just before its filter table and SNAT, and last.
_MANGLE, _BEFORE_DNAT, _AFTER_DNAT, _BEFORE_FILTER, _BEFORE_SNAT, _LAST = -150, -105, -94, -5, 95, 300
_FIRST, _LAST_DNAT = -350, -90  # Before another program can see a mark, and after any has translated a port.
_TO_LINKED = [f"{_IP[version]} daddr vmap @{name}" for version, name in LINKED.items()]
# What differs, by name, each with the lines that put it right. In that order they are one transaction.
Changes = dict[str, list[str]]


def comment(rule: str) -> str:
    """A rule's comment. Rules are compared by that, as each version of nft prints a rule in its own way."""
    return f"cni-order {sha512(rule)[:8]}"


@value
class NftChain:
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
SHARED = {
    "passed": NftChain(
        [
            f"ct state new,established ct direction original {_set(DIALLED, kind='ct')}",
            f"{_TRANSLATED} ct direction reply {_set(SERVED, kind='ct')}",
        ]
    ),
    "granted": NftChain([f"{_GRANT} goto passed"]),
    # A linked container that came by another way, such as a router. These marks would lead its reverse path astray.
    "other_way": NftChain([f"{_TRANSLATED} {_has(TO_LINK)} {_set(ASIDE)}", _set(0, TO_LINK | ROUTED)]),
    # Only a link whose own rules are here loses the mark that the barrier blocks.
    "unjudged": NftChain(
        [f"{_FROM_LINK} meta mark {policy.UNJUDGED:#x} iifgroup vmap @admit"], ("filter", "prerouting", _FIRST)
    ),
    "source": NftChain(
        [
            # route_localnet, which host ports and services need, would otherwise open the host's loopback.
            f"{_FROM_LINK} ip daddr {policy.LOOPBACK} drop",
            # With this mark, the reverse path of a primary address is its own link, and no other's is.
            f"{_FROM_LINK} {_set(TO_LINK)} fib saddr . mark . iif oif missing drop",
        ],
        ("filter", "prerouting", _MANGLE),
    ),
    "steer_arriving": NftChain(
        [
            # These serve the reverse path.
            f"{_FROM_LINK} {_set(TO_LINK, _OUR_BITS)}",
            f"{_FROM_LINK} ct direction original {_UNTRANSLATED} {_set(ROUTED | ADMITTED, TO_LINK)}",
            f"{_FROM_LINK} ct direction reply {_has(ASIDE, 'ct')} {_set(0, TO_LINK)}",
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
    # It has been routed, and from here on that bit is part of a grant.
    "routed_input": NftChain([f"{_FROM_LINK} {_set(0, ADMITTED)}"], ("filter", "input", _MANGLE - 1)),
    "routed_forward": NftChain([f"{_FROM_LINK} {_set(0, ADMITTED)}"], ("filter", "forward", _MANGLE - 1)),
    "judge_input": NftChain([f"{_FROM_LINK} iifgroup vmap @to_host"], ("filter", "input", _BEFORE_FILTER)),
    "judge_from": NftChain([f"{_FROM_LINK} iifgroup vmap @through"], ("filter", "forward", _BEFORE_FILTER)),
    "judge_to": NftChain([f"oifname {_ANY_LINK} oifgroup vmap @to_link"], ("filter", "forward", _BEFORE_FILTER + 1)),
    "prerouting": NftChain([f"{_FROM_LINK} iifgroup vmap @services"], ("nat", "prerouting", _BEFORE_DNAT)),
    "untranslated": NftChain([f"{_FROM_LINK} iifgroup vmap @wildcard"], ("nat", "prerouting", _LAST_DNAT)),
    "postrouting": NftChain([f"oifname {_ANY_LINK} oifgroup vmap @masq"], ("nat", "postrouting", _BEFORE_SNAT)),
    "stamp": NftChain(
        [
            f"oifname {_ANY_LINK} {match} meta mark set {STAMP:#x}"
            for match in ("ct direction original", _has(DIALLED, "ct"))
        ],
        ("filter", "postrouting", _LAST),
    ),
}


def _declarations() -> list[str]:
    keys = {**dict.fromkeys(MAPS, "devgroup"), **{name: f"ipv{version}_addr" for version, name in LINKED.items()}}
    maps = (f"add map inet {TABLE} {name} {{ type {key} : verdict; }}" for name, key in keys.items())
    return [f"add table inet {TABLE}", *maps]


def _own_chain(kind: str, number: int) -> str:
    """The name of a policy's chain or set."""
    return f"{kind}_{number:08x}"


def chains(number: int) -> list[str]:
    return [_own_chain(kind, number) for kind in _KINDS]


def _number_of(name: str) -> int | None:
    kind, _, digits = name.rpartition("_")
    ours = kind and len(digits) == 8 and not digits.strip("0123456789abcdef")
    return int(digits, 16) if ours else None


def _port_sets(number: int, plan: LinkPlan) -> dict[str, list[tuple[int, int]]]:
    """They have names because nft 1.0.6 can't read its own listing of ports under `ct original proto-dst`."""
    return {_own_chain(one, number): spans for one in PROTOCOLS if (spans := policy.allowed_ports(plan, one))}


def _port_set_script(name: str, spans: list[tuple[int, int]]) -> list[str]:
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
    ports = {name.partition("_")[0]: f"@{name}" for name in _port_sets(number, plan)}
    to_host = [f"{protocol} dport {allowed} {grant}" for protocol, allowed in ports.items()]
    to_host += [f"meta l4proto {{ icmp, ipv6-icmp }} {grant}"] * ("icmp" in (plan.allow or ()))
    # What `allow` says of a port that the host has translated. With "any", that is not ours to refuse or to grant.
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


def _to_link(plan: LinkPlan) -> list[str]:
    """For what the host forwards to a container. What another link's `allow` has granted keeps that mark."""
    not_granted = f"meta mark & {policy.GRANTED_MASK:#x} != {policy.GRANTED:#x}"
    inbound = _set(policy.GRANTED_INBOUND, policy.GRANTED_MASK)
    return [
        *(f"{reply} {_GRANT} accept" for reply in _REPLIES),
        *(f"{match} {inbound}" for match in (f"iifname != {_ANY_LINK}", not_granted)),
        f"{_TRANSLATED} accept",
        *_from_clients(plan, f"{_set(SERVED, kind='ct')} accept"),
        "drop",
    ]


def _to_wildcard_servers(plan: LinkPlan) -> list[str]:
    """A UDP server that listens on all addresses answers from the fixed one, so send it what it must answer there."""
    if plan.allow is not None and not policy.allowed_ports(plan, "udp"):
        return []
    return [
        f"{_IP[fixed.version]} daddr != {fixed.ip} meta l4proto udp fib daddr type local {_WILDCARD_SOCKET} "
        f"dnat {_IP[fixed.version]} to {fixed.ip}"
        for version in policy.versions(plan)
        for fixed in of_family(plan.fixed, version)
    ]


def _policy_chains(number: int, plan: LinkPlan, can_match_sockets: bool) -> dict[str, NftChain]:
    services = [
        f"{_fixed(plan, one)} {one.protocol} dport {one.port} dnat {_IP[one.target.version]} to {one.destination}"
        for one in plan.services
    ]
    admit, wildcard = ["meta mark set 0"], _to_wildcard_servers(plan) if can_match_sockets else []
    lists = (*_from_link(number, plan), _to_link(plan), services, _masquerade(plan), admit, wildcard, _steering(plan))
    return {_own_chain(kind, number): NftChain(rules) for kind, rules in zip((*MAPS, STEER), lists, strict=True)}


def _container_table(plan: LinkPlan) -> str:
    return f"{TABLE}_{policy.inner_number(plan):08x}"


def _in_container(plan: LinkPlan) -> dict[str, NftChain]:
    number = policy.inner_number(plan)
    mark, arriving = _set(number, INNER_MASK), f"iifgroup {number:#x}"
    remember = f"{arriving} ct direction original {_set(number, INNER_MASK, 'ct')}"
    reply = f"ct mark & {INNER_MASK:#x} == {number:#x} ct direction reply {mark}"
    return {
        "prerouting": NftChain([f"{arriving} {mark}", remember], ("filter", "prerouting", _MANGLE)),
        "output": NftChain([reply], ("route", "output", _MANGLE)),
    }


class _Listing:
    """One of our tables, as it is now. An ADD reads no other policy's rules."""

    def __init__(self, netns: Netns, table: str = TABLE) -> None:
        self._netns = netns
        self._table = table

    @cached_property
    def chains(self) -> set[str]:
        return set(nft_chains(self._netns, "inet", self._table))

    def comments(self, chain: str) -> list[str] | None:
        return nft_comments(self._netns, "inet", self._table, chain)

    def differing(self, wanted: Mapping[str, NftChain]) -> Changes:
        stale = ((name, chain) for name, chain in wanted.items() if self.comments(name) != chain.comments)
        return {name: chain.script(self._table, name) for name, chain in stale}

    def _elements(self, name: str) -> list[tuple[bytes, bool, str]]:
        return nft_elements(self._netns, "inet", self._table, name)

    @cached_property
    def ways(self) -> dict[tuple[str, int], str]:
        """By map and device group, the chain that it leads to."""
        return {
            (kind, int.from_bytes(key, sys.byteorder)): chain for kind in MAPS for key, _, chain in self._elements(kind)
        }

    @cached_property
    def linked(self) -> dict[Cidr, str]:
        return {Cidr(key, len(key) * 8): chain for name in LINKED.values() for key, _, chain in self._elements(name)}

    def has_ports(self, name: str, spans: list[tuple[int, int]]) -> bool:
        wanted = {edge for first, last in spans for edge in ((first, False), (last + 1, True))}
        found = {(int.from_bytes(key, "big"), past) for key, past, _ in self._elements(name)}
        return found - {(0, True)} == wanted - {(65536, True)}

    @cached_property
    def numbers(self) -> set[int]:
        return set(filter(None, map(_number_of, (*self.chains, *self.sets))))

    @cached_property
    def sets(self) -> set[str]:
        return nft_sets(self._netns, "inet", self._table)


def _settle(context: Context, compare: Callable[[], Changes], write: bool) -> list[str]:
    """A flush can land between our look and our change, so a refusal makes us look again."""
    for _ in range(2):
        with suppress(RefusedError):
            return _load(context, compare(), write)
    return _load(context, compare(), write)


def _load(context: Context, changes: Changes, write: bool) -> list[str]:
    if write and changes:
        context.nft.load([line for lines in changes.values() for line in lines])
    return list(filter(None, changes))


def _wake(context: Context, netns: Netns, table: str, write: bool) -> list[str]:
    """The kernel takes no other change to a table in the transaction that wakes it."""
    dormant = nft_is_dormant(netns, "inet", table)
    return _load(context, {"(dormant)": [f"add table inet {table}"]} if dormant else {}, write)


def _element(verb: str, name: str, text: object) -> str:
    return f"{verb} element inet {TABLE} {name} {{ {text} }}"


def _dropping(chains: Collection[str]) -> list[str]:
    return [f"{verb} chain inet {TABLE} {chain}" for verb in ("flush", "delete") for chain in chains]


def _elements(listed: _Listing, policies: Policies, addresses: Mapping[Cidr, int]) -> Iterator[tuple[str, str]]:
    """Each line that a map needs, with that map's name."""
    wanted = [(kind, one, listed.ways.get((kind, one)), "goto", kind, one) for kind in MAPS for one in policies]
    linked = [(LINKED[a.version], a.ip, listed.linked.get(a), "jump", STEER, one) for a, one in addresses.items()]
    for name, key, found, verdict, kind, one in (*wanted, *linked):
        if found != (chain := _own_chain(kind, one)):
            yield from [(name, _element("delete", name, key))] if found is not None else ()
            yield name, _element("add", name, f"{key} : {verdict} {chain}")


def _differences(
    listed: _Listing, policies: Policies, addresses: Mapping[Cidr, int], *, can_match_sockets: bool = True
) -> Changes:
    wanted, changes = dict(SHARED), Changes()
    for one, plan in policies.items():
        wanted |= _policy_chains(one, plan, can_match_sockets)
        for name, spans in _port_sets(one, plan).items():
            changes |= {} if listed.has_ports(name, spans) else {f"@{name}": _port_set_script(name, spans)}
    changes |= listed.differing(wanted)
    declared = {"": _declarations()} if changes else {}  # Else a flush would leave a table with next to nothing.
    for name, line in _elements(listed, policies, addresses):
        changes.setdefault(f"@{name}", []).append(line)
    return declared | changes


def _lacks_sockets(context: Context) -> bool:
    """Whether the kernel lacks the module nft_socket, or `nft` is too old for it. A link must work without."""
    trial = NftChain([_WILDCARD_SOCKET], ("filter", "prerouting", 0))
    try:
        if context.runner.which("nft"):
            context.nft.load([f"add table inet {TABLE}", *trial.script(TABLE, "trial")], only_check=True)
    except RefusedError:
        return True
    return False


def sync(context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
    """Say how the host's rules differ from those of these policies, and put that right if told to `write`.

    `addresses` are those of their links, each with its policy's number.
    """

    def compare() -> Changes:
        listed = _Listing(context.host)
        changes = _differences(listed, policies, addresses)
        if any(_WILDCARD_SOCKET in line for lines in changes.values() for line in lines) and _lacks_sockets(context):
            return _differences(listed, policies, addresses, can_match_sockets=False)
        return changes

    names = _wake(context, context.host, TABLE, write)
    names += _settle(context, compare, write)
    return [f"nft rules differ in inet {TABLE} {' '.join(names)}"] if names else []


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    """Like `sync`, for a container's own rules, of which there are none unless it keeps its clients' addresses."""
    table = _container_table(plan)

    def compare() -> Changes:
        if not plan.keeps_client:
            return {table: [f"delete table inet {table}"]} if nft_exists(netns, "inet", table) else {}
        changes = _Listing(netns, table).differing(_in_container(plan))
        return changes and {"": [f"add table inet {table}"], **changes}

    with netns.entered():
        differs = _wake(context, netns, table, write) + _settle(context, compare, write)
    return [f"nft rules differ in inet {table}"] if differs else []


def has_policy(context: Context, plan: LinkPlan) -> bool:
    """Whether the rules under its number are those of its settings."""
    return not _differences(_Listing(context.host), {plan.group: plan}, {})


def in_force(context: Context) -> set[int]:
    """The policies whose rules judge what their links send to the host."""
    listed = _Listing(context.host)
    if nft_is_dormant(context.host, "inet", TABLE) or not listed.comments("judge_input"):
        return set()
    return {one for (kind, one), chain in listed.ways.items() if kind == MAPS[0] and listed.comments(chain)}


def numbers_with_rules(context: Context) -> set[int]:
    """The policies that have all of their chains."""
    listed = _Listing(context.host)
    return {number for number in listed.numbers if listed.chains.issuperset(chains(number))}


def drop_unknown_chains(context: Context, write: bool) -> list[str]:
    """Say which chains of our table are neither shared nor a policy's, and delete them if told to."""

    def compare() -> Changes:
        unknown = sorted(name for name in _Listing(context.host).chains - SHARED.keys() if not _number_of(name))
        return {f"the unused chains {' '.join(unknown)} of inet {TABLE}": _dropping(unknown)} if unknown else {}

    return _settle(context, compare, write)


def _unused_policy(number: int) -> str:
    return f"the rules of host link group {number:#x}, which has no link"


def _unused(listed: _Listing, groups: Groups) -> Changes:
    doomed = listed.numbers - groups.used if listed.numbers else set()
    changes = Changes()
    for address, chain in listed.linked.items():
        if (one := _number_of(chain)) != groups.addresses.get(address):
            what = (
                _unused_policy(one)
                if one and one in doomed
                else f"our nftables entry for {address.ip}, which has no link"
            )
            changes.setdefault(what, []).append(_element("delete", LINKED[address.version], address.ip))
    for one in sorted(doomed):
        lines = changes.setdefault(_unused_policy(one), [])
        lines += [_element("delete", kind, one) for kind in MAPS if (kind, one) in listed.ways]
        lines += _dropping(sorted(chain for chain in listed.chains if _number_of(chain) == one))
        lines += [f"delete set inet {TABLE} {name}" for name in sorted(listed.sets) if _number_of(name) == one]
    return changes


def prune(context: Context, groups: Groups, write: bool) -> list[str]:
    """Say which policies and addresses have no link, and remove them if told to."""
    return _settle(context, lambda: _unused(_Listing(context.host), groups), write)


def describe(context: Context, number: int) -> list[str]:
    listed, start = _Listing(context.host), f"nft inet {TABLE}"
    wanted = (one for one in chains(number) if one in listed.chains)
    sets = (one for one in sorted(listed.sets) if _number_of(one) == number)
    named = (*(("chain", one) for one in wanted), *(("set", one) for one in sets))
    return [f"{start} {one} {line}" for kind, one in named for line in context.nft.describe(kind, "inet", TABLE, one)]


def shared(context: Context) -> list[str]:
    return [f"our nftables table inet {TABLE}"] * nft_exists(context.host, "inet", TABLE)


def remove_shared(context: Context) -> None:
    _settle(context, lambda: {text: [f"delete table inet {TABLE}"] for text in shared(context)}, write=True)
