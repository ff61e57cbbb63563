"""A table of nftables, as `nft -j` lists it, turned into the filters of a `walk`. Pure.

libnftables-json(5) describes the listing. A statement or expression that isn't known here is a maybe.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ...spec.addresses import Cidr
from ...spec.document import Json
from .walk import (
    Action,
    Answer,
    Condition,
    Filter,
    Packet,
    Span,
    Step,
    addresses_of,
    all_of,
    any_of,
    matches_interface,
    opposite,
)

VERSIONS = {"ip": (4,), "ip6": (6,), "inet": (4, 6)}  # The families whose tables see routed packets.
_ACTIONS = {
    "accept": Action.ACCEPT,
    "queue": Action.ACCEPT,  # Whoever reads it may accept.
    "drop": Action.REFUSE,
    "reject": Action.REFUSE,
    "return": Action.RETURN,
    "jump": Action.JUMP,
    "goto": Action.GOTO,
}
_CATCH_ALL = "*"  # In a map, the key for all that no other key matches.
_NO_CONDITIONS = ("counter", "log", "mangle")
_PROTOCOLS = {6: "tcp", 17: "udp", 132: "sctp"}
_TRANSPORTS = ("tcp", "udp", "sctp", "icmp", "icmpv6", "igmp", "esp", "ah", "dccp", "udplite", "gre")
_Sets = dict[str, list[Any]]  # The elements of each named set or map, by `@NAME`.


def filters_in(items: Sequence[Json]) -> list[Filter]:
    """A filter for each of a table's base chains of the type `filter`."""
    rules = [item["rule"] for item in items if "rule" in item]
    sets: _Sets = {}
    for item in items:
        declared = item.get("set") or item.get("map")
        # Packets fill the others, as in port knocking, so their present elements prove nothing.
        if declared and {"dynamic", "timeout"}.isdisjoint(_as_list(declared.get("flags", []))):
            sets[f"@{declared['name']}"] = declared.get("elem", [])
    for name in _sets_written_by(rules):  # Some releases of nft don't list the flag `dynamic`.
        sets.pop(name, None)
    chains: dict[str, list[Step]] = {}
    for rule in rules:
        chains.setdefault(rule["chain"], []).extend(_steps_of(rule, sets))
    return [
        Filter(
            program="nft",
            table=f"{chain['family']} {chain['table']}",
            chain=chain["name"],
            hook=chain["hook"],
            versions=VERSIONS[chain["family"]],
            drops_by_default=chain.get("policy") == "drop",
            chains=chains,
        )
        for chain in (item["chain"] for item in items if "chain" in item)
        if chain.get("type") == "filter"
    ]


def _sets_written_by(rules: Sequence[Json]) -> Iterator[str]:
    """The `@NAME` of each set whose elements one of these rules changes."""
    for statement in (statement for rule in rules for statement in rule["expr"]):
        if isinstance(statement, dict) and "set" in statement:
            yield statement["set"]["set"]


def _steps_of(rule: Json, sets: _Sets) -> Iterator[Step]:
    """The steps of one rule: one for its verdict, or one for each verdict of its map."""
    conditions: list[Condition] = []

    def step(verdict: Json, *further: Condition) -> Step:
        ((kind, details),) = verdict.items()
        needed = [*conditions, *further]
        target = details["target"] if kind in ("jump", "goto") else ""
        return Step(lambda packet: all_of(meets(packet) for meets in needed), _ACTIONS[kind], rule["handle"], target)

    for statement in rule["expr"]:
        kind = next(iter(statement)) if isinstance(statement, dict) else ""
        if kind in _ACTIONS:
            yield step(statement)
        elif isinstance(statement, str) and statement.startswith(("jump", "goto")):
            yield step({"accept": None}, _maybe)  # nft lists a chain that has no name only as text.
        elif kind == "match":
            conditions.append(partial(_meets, statement["match"], sets))
        elif kind == "vmap":
            entries = _elements(statement["vmap"]["data"], sets)
            if entries is None:
                yield step({"accept": None}, _maybe)
            for key, verdict in entries or ():
                match = {"op": "==", "left": statement["vmap"]["key"], "right": key}
                if key == _CATCH_ALL:
                    named = [named_key for named_key, _ in entries or () if named_key != _CATCH_ALL]
                    match |= {"op": "!=", "right": named}
                if "continue" not in verdict:
                    yield step(verdict, partial(_meets, match, sets))
        elif kind not in _NO_CONDITIONS:
            conditions.append(_maybe)


def _maybe(_: Packet) -> Answer:
    """The condition that can't be judged."""
    return None


def _as_list(operand: Any) -> list[Any]:
    """The operand if it is a list, and otherwise a list of it alone. nft prints a single flag without a list."""
    return operand if isinstance(operand, list) else [operand]


def _elements(operand: Any, sets: _Sets) -> list[Any] | None:
    """The elements of a set, of a list of flags, or of a single value. None for a named set that isn't known."""
    if isinstance(operand, str) and operand.startswith("@"):
        return sets.get(operand)
    if isinstance(operand, dict) and "set" in operand:
        return _as_list(operand["set"])
    return _as_list(operand)


def _meets(match: Json, sets: _Sets, packet: Packet) -> Answer:
    """Whether the packet meets a `match` statement."""
    left, elements = match["left"], _elements(match["right"], sets)
    if not _has_headers(packet, left):
        return False
    if elements is None or match["op"] not in ("==", "!=", "in"):
        return None
    if left == {"ct": {"key": "status"}} and match["op"] != "in":  # That compares all its flags, not just `dnat`.
        return None
    try:
        answer = any_of(_equals(packet, left, element) for element in elements)
    except (ValueError, TypeError, KeyError):  # An operand of a form that isn't known here.
        return None
    return opposite(answer) if match["op"] == "!=" else answer


def _has_headers(packet: Packet, left: Json) -> bool:
    """Whether the packet has the headers that an expression reads. If not, it meets no match, even one with `!=`."""
    if "concat" in left or "&" in left:
        parts = left.get("concat") or left["&"][:1]
        return all(_has_headers(packet, part) for part in parts)
    header = left.get("payload", {}).get("protocol")
    if header in VERSIONS:
        return packet.version in VERSIONS[header]
    return header == packet.protocol or header not in _TRANSPORTS


def _equals(packet: Packet, left: Json, element: Any) -> Answer:
    """Whether what the expression `left` reads of the packet is this element, or lies in it."""
    if isinstance(element, dict) and "elem" in element:  # It has a comment or a counter.
        element = element["elem"]["val"]
    if "concat" in left:
        return all_of(_equals(packet, *pair) for pair in zip(left["concat"], element["concat"], strict=True))
    field = _field_name(left)
    spans = {
        "payload saddr": packet.source,
        "payload daddr": packet.destination,
        "payload sport": packet.source_port,
        "payload dport": packet.destination_port,
        "ct original proto-dst": packet.dialled_port,
    }
    if field in spans:
        return spans[field].is_among([_span(element)])
    match field:
        case "meta iifname" | "meta iif":
            return matches_interface(packet.way_in, str(element), "*")
        case "meta oifname" | "meta oif":
            return matches_interface(packet.way_out, str(element), "*")
        case "meta nfproto":
            return bool(element == f"ipv{packet.version}")
        case "meta l4proto" | "payload protocol" | "payload nexthdr":
            return _PROTOCOLS.get(element, element) == packet.protocol
        case "ct state" if isinstance(element, str):
            return element == packet.state
        case "ct status" if element == "dnat":
            return bool(packet.host_port)
    return None


def _field_name(left: Json) -> str:
    """What an expression reads, in words such as `meta iifname`, `payload dport` or `ct original proto-dst`."""
    ((kind, details),) = left.items()
    if not isinstance(details, dict):
        return kind
    return " ".join(filter(None, (kind, details.get("dir"), details.get("key"), details.get("field"))))


def _span(element: Any) -> Span:
    """The ports or addresses of a number, an address, a prefix or a range."""
    if isinstance(element, int):
        return Span(element, element)
    if isinstance(element, str):
        return addresses_of(Cidr.host(element))
    if "prefix" in element:
        return addresses_of(Cidr(Cidr.host(element["prefix"]["addr"]).packed, element["prefix"]["len"]))
    first, last = element["range"]
    return Span(_span(first).first, _span(last).last)
