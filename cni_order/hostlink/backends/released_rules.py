"""The iptables rules of the links that release 0.1 made, and their difference from a listing. Pure.

Each link has two chains of its own in the mangle table, which drop, and two in the filter table, which accept.
Rules are written as iptables prints them, so that they can be compared.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...records.link import LinkPlan
from ...ruleset import Change, Rule, Table
from ...spec.addresses import Cidr
from ..names import PREFIX, Names
from .iptables_rules import TO_ANY_LINK, rule

IN, FROM, TO, NAT = "CNI-ORDER-IN", "CNI-ORDER-FROM", "CNI-ORDER-TO", "CNI-ORDER-NAT"
GUARDED_TABLES = ("mangle", "filter")
TABLES = (*GUARDED_TABLES, "nat")
_ANY_LINK = PREFIX + "+"
_REPLY = ("-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED")
_MAPPED = ("-m", "conntrack", "--ctstate", "DNAT")

Match = tuple[str, ...]


def _of_family(cidrs: Iterable[Cidr], version: int) -> list[Cidr]:
    """In the record's order, which is that of the rules."""
    return [cidr for cidr in cidrs if cidr.version == version]


def _rule(chain: str, match: Match, target: str, mark: str = "cni-order") -> Rule:
    return Rule(chain, (*match, "-m", "comment", "--comment", mark, "-j", target))


def hooks(table: str) -> list[Rule]:
    """All that a packet of no host link passes, however many there are."""
    if table == "nat":
        return [_rule("POSTROUTING", ("-o", _ANY_LINK), NAT)]
    ways = (("INPUT", "-i", IN), ("FORWARD", "-i", FROM), ("FORWARD", "-o", TO))
    return [_rule(chain, (direction, _ANY_LINK), target) for chain, direction, target in ways]


def shared_chains(table: str) -> dict[str, list[Rule]]:
    """The shared chains whose rules are the same for every link."""
    if table == "nat":  # A mapped port's replies would otherwise leave by the primary interface.
        return {NAT: [_rule(NAT, _MAPPED, "MASQUERADE")]}
    passing = [_rule(TO, match, "RETURN" if table == "mangle" else "ACCEPT") for match in (_REPLY, _MAPPED)]
    return {TO: [*passing, _rule(TO, (), "DROP")] if table == "mangle" else passing}


def exemption(table: str) -> Rule:
    """What keeps the shared chains off newer links, whose `from` they would drop and whose clients they would hide."""
    return rule(NAT if table == "nat" else TO, f"{TO_ANY_LINK} -j RETURN")


def dispatch(names: Names) -> list[Rule]:
    chains = ((IN, names.input_chain), (FROM, names.forward_chain))
    return [_rule(chain, ("-i", names.host_end), target, names.mark) for chain, target in chains]


def versions(plan: LinkPlan) -> list[int]:
    """IPv4 can't be turned off on a link, so it is guarded even where only IPv6 is used."""
    return [4, 6] if _of_family(plan.fixed, 6) else [4]


def _allowed(plan: LinkPlan, version: int) -> list[tuple[str, str]]:
    """Each entry of `allow` as a protocol and its ports."""
    entries = (entry.rpartition("/") for entry in plan.allow or ())
    icmp = "icmp" if version == 4 else "ipv6-icmp"
    return [(protocol if ports else icmp, ports.replace("-", ":")) for ports, _, protocol in entries]


def _mapped_ports(plan: LinkPlan, version: int) -> list[Match]:
    """A port that the host maps to a container is forwarded, and still a port of the host, even inside `routes`."""
    reachable = dict.fromkeys(_of_family((*plan.fixed, *plan.host, *plan.routes), version))
    return [(*_MAPPED, "--ctorigdst", str(cidr)) for cidr in reachable]


def _granted(plan: LinkPlan, version: int) -> tuple[list[Match], list[Match]]:
    """What the container may send to the host, and through it."""
    allowed = _allowed(plan, version)
    to_host: list[Match] = [("-p", p, "-m", p, "--dport", ports) if ports else ("-p", p) for p, ports in allowed]
    routed = ("-m", "conntrack", "!", "--ctstate", "DNAT")
    through: list[Match] = [("-d", str(cidr), *routed) for cidr in _of_family(plan.routes, version)]
    through += [
        ("-p", protocol, *mapped, "--ctorigdstport", ports)
        for mapped in _mapped_ports(plan, version)
        for protocol, ports in allowed
        if ports
    ]
    return to_host, through


def own_chains(names: Names, plan: LinkPlan, table: str, version: int) -> dict[str, list[Rule]]:
    sources = [("-s", str(address)) for address in _of_family(plan.container, version)]
    to_host, through = _granted(plan, version)
    guarding = table == "mangle"
    if guarding and plan.allow is None:  # Not ours to refuse, nor to accept.
        to_host = [()]
        through += _mapped_ports(plan, version)

    def chain(name: str, granted: list[Match], refused: list[Match]) -> list[Rule]:
        passes = "RETURN" if guarding else "ACCEPT"
        steps: list[tuple[Match, str]] = [((*source, *_REPLY), passes) for source in sources]
        steps += [(match, "DROP") for match in refused if guarding]
        steps += [((*source, *match), passes) for source in sources for match in granted]
        steps += [((), "DROP")] if guarding else []
        return [_rule(name, match, target, names.mark) for match, target in steps]

    # route_localnet, which host ports need, would otherwise open the host's loopback services.
    loopback: list[Match] = [("-d", "127.0.0.0/8", "-m", "conntrack", "!", "--ctstate", "DNAT")] if version == 4 else []
    return {
        names.input_chain: chain(names.input_chain, to_host, loopback),
        names.forward_chain: chain(names.forward_chain, through, []),
    }


def _spelling(rule: Rule) -> tuple[str, ...]:
    """iptables versions differ in how they print a single address, and ICMPv6."""
    synonyms = {"icmpv6": "ipv6-icmp", "58": "ipv6-icmp"} if rule.value("-p") in ("icmpv6", "58") else {}
    return tuple(synonyms.get(w, w).removesuffix("/128" if ":" in w else "/32") for w in rule.words)


def _set_chains(change: Change, listed: Table, chains: dict[str, list[Rule]]) -> None:
    for chain, rules in chains.items():
        exempting = exemption(listed.name)
        found = [one for one in listed.rules(chain) if one.comment != exempting.comment]
        if chain not in listed or list(map(_spelling, found)) != list(map(_spelling, rules)):
            change.reset.append(chain)
            change.append += [exempting] * (chain == exempting.chain) + rules


def _once(change: Change, listed: Table, rules: Iterable[Rule], missing: list[Rule]) -> None:
    for wanted in rules:
        copies = [jump for jump in listed.jumps_to(wanted.target) if jump == wanted]
        change.delete += copies[1:]
        missing += [] if copies else [wanted]


def difference(listed: Table, existing: Collection[str], links: list[tuple[Names, LinkPlan]], version: int) -> Change:
    """What makes a table right for these links. `existing` says which of IN and FROM exist."""
    change = Change(listed.name)
    _set_chains(change, listed, shared_chains(listed.name))
    _once(change, listed, hooks(listed.name), change.insert)
    if listed.name in GUARDED_TABLES:
        # These hold the other links' jumps. Creating fails if one exists by now; resetting would flush it.
        change.create += [chain for chain in (IN, FROM) if chain not in existing]
        for names, plan in links:
            _set_chains(change, listed, own_chains(names, plan, listed.name, version))
            _once(change, listed, dispatch(names), change.append)
    return change


def is_our_chain(chain: str) -> bool:
    return chain in (IN, FROM, TO, NAT) or (chain.startswith(("CNI-ORDER-I-", "CNI-ORDER-F-")) and len(chain) == 28)
