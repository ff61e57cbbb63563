"""Reading portmap's rules as they stand on the host. This is part of the kind in `ports`.

In iptables, a marked jump in the shared chain lists some host ports and leads to the owner's chain. There each mapping
is a DNAT rule, after the rules that ask for it to be masqueraded, and none of those carries a mark. In nftables each
mapping is one rule, whose comment is the container's ID.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..firewall import native
from ..firewall.listing import Listing
from ..firewall.ruleset import Rule, Table
from ..known import plugins as known
from ..spec.document import Json, get
from ..spec.parameters import is_name
from ..spec.value import value
from .owner import Mark, iptables_mark

ENTRY = "CNI-HOSTPORT-DNAT"
NATIVE = [
    (family, known.NATIVE_PORTS, chain)
    for family in ("ip", "ip6")
    for chain in ("hostports", "hostip_hostports", "masquerading")
]


@value
class Translation:
    """One host port that portmap's rules now send to an address."""

    protocol: str
    host_port: int
    host_ip: str  # Empty for every address of the host.
    target: str
    mark: Mark | None
    tool: str = ""  # The iptables program that has `rules`. Empty if it is `native`.
    rules: tuple[Rule, ...] = ()  # Those that ask for a masquerade, and last the DNAT rule.
    native: Json | None = None


def native_table(version: int) -> tuple[str, str]:
    """The family and name of portmap's nftables table for IPv4 or IPv6."""
    return native.family(version), known.NATIVE_PORTS


def native_comment(container_id: str) -> str:
    """The comment that portmap gives a container's nftables rules."""
    return container_id[: native.COMMENT_LIMIT]


def native_mark(rule: Json) -> Mark | None:
    """The container that a native rule's comment names, with no network. None if the comment is no ID."""
    comment = native.comment(rule)
    if not is_name(comment):
        return None
    return Mark("", comment, "", cut=len(comment) == native.COMMENT_LIMIT)


def native_target(rule: Json) -> str:
    """The container's address in a native rule: where a mapping leads, or what a masquerade rule is for."""
    mapped = (expression["dnat"].get("addr") for expression in rule.get("expr", ()) if "dnat" in expression)
    return str(next(mapped, None) or native.matched(rule, "daddr"))


def port_of(rule: Rule) -> tuple[str, str]:
    """The protocol and host port that a rule in an owner's chain matches, as iptables prints them."""
    return rule.value("-p"), rule.value("--dport")


def ports_of_jump(jump: Rule) -> list[tuple[str, str]]:
    """The protocol and number of each host port that a jump to an owner's chain lists."""
    return [(jump.value("-p"), port) for port in jump.value("--dports").split(",")]


def translations_behind(tool: str, nat: Table, jumps: Iterable[Rule]) -> Iterator[Translation]:
    """The translations in the chains that these jumps lead to, for the protocols that they match."""
    comments = {(jump.target, jump.value("-p")): jump.comment for jump in jumps}
    for (chain, protocol), comment in comments.items():
        mark = iptables_mark(comment, chain)
        masquerades: list[Rule] = []  # Each asks for the translation that follows it to be masqueraded.
        for rule in nat.rules(chain):
            if rule.value("-p") != protocol:
                continue
            port = rule.value("--dport")
            if not rule.dnat_ip:
                masquerades.append(rule)
            elif port.isdigit():
                rules = (*(earlier for earlier in masquerades if earlier.value("--dport") == port), rule)
                masquerades = []
                host_ip = rule.value("-d").partition("/")[0]
                yield Translation(protocol, int(port), host_ip, rule.dnat_ip, mark, tool, rules)


def native_translations(listing: Listing, version: int) -> Iterator[Translation]:
    """The translations in portmap's nftables table of one family."""
    for rule in listing.native_rules_in(native_table(version)):
        expressions = rule.get("expr", ())
        if len(expressions) < 2:
            continue
        match, verdict = expressions[-2:]
        protocol = get(match, "match", "left", "payload", "protocol")
        port = get(match, "match", "right")
        target = get(verdict, "dnat", "addr")
        if isinstance(target, str) and isinstance(port, int):
            yield Translation(protocol, port, native.matched(rule, "daddr"), target, native_mark(rule), native=rule)
