"""The host links' iptables rules, and their difference from a listing. Pure.

What is refused is dropped in the mangle table, where no ACCEPT that somebody later puts at the top of a filter
chain can get ahead of it. What is granted is marked there and accepted in the filter table, so that it also passes
a DROP policy. Every packet is judged, not just a connection's first, so a change of rules cuts open connections.

A shared chain such as CNI-ORDER-HOST only leads each device group to its policy's chain, CNI-ORDER-HOST-NUMBER.
It decides nothing, since it may be left behind in the other iptables back end.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

from ..config.hostlink import PREFIX, Service
from ..context import Context
from ..host.firewalls import Firewalls, Iptables
from ..host.netlink import nft_undecoded_rules
from ..host.netns import Netns
from ..records.link import LinkPlan
from ..ruleset import Change, Rule, Table
from ..spec.addresses import Cidr
from ..spec.errors import CniError, LinkError
from . import Groups, comment, policy, unused_policy
from .policy import ADMITTED, ASIDE, DIALLED, INNER_MASK, ROUTED, SERVED, TO_LINK, Policies, of_family

HOST, THRU, LINK, PORT, PEER, KEEP, DNAT, SNAT = (
    f"CNI-ORDER-{name}" for name in ("HOST", "THRU", "LINK", "PORT", "PEER", "KEEP", "DNAT", "SNAT")
)
_PRE, _SOURCE, _MARK, _GRANT, _PASS = (f"CNI-ORDER-{name}" for name in ("PRE", "SOURCE", "MARK", "GRANT", "PASS"))
TABLES = ("mangle", "filter", "nat")
BUILT_IN = {
    "mangle": ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"),
    "filter": ("INPUT", "FORWARD"),
    "nat": ("PREROUTING", "POSTROUTING"),
}
# A policy's chains: from a link to the HOST, or THRU it; forwarded to a LINK; the PORT that was dialled, if it was
# translated; marking a PEER in `from`; and stopping portmap from hiding a client that we KEEP.
# Here are those of each table, and for those that a shared chain leads to, on what match.
KINDS = {"mangle": (HOST, THRU, LINK, PORT, PEER, KEEP), "filter": (), "nat": (DNAT, SNAT)}
_FROM_GROUP, _TO_GROUP = "-m devgroup --src-group {:#x} -g", "-m devgroup --dst-group {:#x} -g"
_WAYS = {**dict.fromkeys((HOST, THRU, DNAT), _FROM_GROUP), **dict.fromkeys((LINK, KEEP, SNAT), _TO_GROUP), PEER: "-j"}

_OUR_GROUPS = f"{policy.NUMBERS:#x}/{policy.NUMBERS_MASK:#x}"
_FROM_LINK = f"-i {PREFIX}+ -m devgroup --src-group {_OUR_GROUPS}"
TO_ANY_LINK = f"-o {PREFIX}+ -m devgroup --dst-group {_OUR_GROUPS}"
_STATE = "-m conntrack --ctstate"
_REPLIES = (f"{_STATE} ESTABLISHED --ctdir REPLY", f"{_STATE} RELATED")
_PORTMAP_MASQUERADES = 0x2000
_MOST_PORTS = 7  # multiport takes 15, and a range counts twice.

Chains = dict[str, list[str]]

# What lets the packets that an nftables link grants pass a DROP policy. They have no comment and no other match, since
# only so do they come back from `nft list ruleset` as rules that iptables can read.
ACCEPTS = [
    Rule(
        chain,
        (way, f"{PREFIX}+", "-m", "mark", "--mark", f"{policy.GRANTED:#x}/{policy.GRANTED_MASK:#x}", "-j", "ACCEPT"),
    )
    for chain, way in (("INPUT", "-i"), ("FORWARD", "-i"), ("FORWARD", "-o"))
]


def _has(bit: int, kind: str = "mark") -> str:
    return f"-m {kind} --mark {bit:#x}/{bit:#x}"


def _set(bits: int, clear: int = 0, target: str = "MARK") -> str:
    return f"-j {target} --set-xmark {bits:#x}/{bits | clear:#x}"


def _hooks(table: str) -> Chains:
    if table == "filter":
        accept = f"{_has(ADMITTED)} -j ACCEPT"
        return {"INPUT": [f"{_FROM_LINK} {accept}"], "FORWARD": [f"{_FROM_LINK} {accept}", f"{TO_ANY_LINK} {accept}"]}
    if table == "nat":
        return {"PREROUTING": [f"{_FROM_LINK} -j {DNAT}"], "POSTROUTING": [f"{TO_ANY_LINK} -j {SNAT}"]}
    return {
        "PREROUTING": [f"-j {_PRE}"],
        "INPUT": [f"{_FROM_LINK} -j {HOST}"],
        "FORWARD": [f"{_FROM_LINK} -j {THRU}", f"{TO_ANY_LINK} -j {LINK}"],
        "OUTPUT": [f"-j {_MARK}"],
        "POSTROUTING": [f"{TO_ANY_LINK} -j {KEEP}"],
    }


_SHARED_IN_MANGLE: Chains = {
    _PRE: [
        f"{_FROM_LINK} -j {_SOURCE}",
        f"-j {_MARK}",
        # The mark would lead the reverse path astray, so this is a linked container that came by another way.
        f"{_STATE} NEW {_has(TO_LINK)} -m rpfilter -m rpfilter --validmark --invert {_set(ASIDE, target='CONNMARK')}",
        f"{_has(ASIDE, 'connmark')} -m conntrack --ctdir ORIGINAL {_set(ASIDE, TO_LINK)}",
        f"{_has(ASIDE, 'connmark')} -m conntrack --ctdir REPLY {_set(0, TO_LINK)}",
        f"{_STATE} NEW -g {PEER}",
    ],
    _SOURCE: [
        _set(TO_LINK),  # With it, the reverse path of a primary address is its own link, and no other's is.
        "-m rpfilter --validmark --invert -j DROP",
        f"-m conntrack ! --ctstate DNAT --ctdir ORIGINAL {_set(ROUTED, TO_LINK)}",
    ],
    _MARK: [
        # This table comes before DNAT, so any new connection to the host may yet prove to be for a mapped port.
        f"{_STATE} NEW -m addrtype --dst-type LOCAL {_set(TO_LINK)}",
        f"{_has(DIALLED, 'connmark')} -m conntrack --ctdir REPLY {_set(TO_LINK)}",
        f"{_has(SERVED, 'connmark')} -m conntrack --ctdir ORIGINAL {_set(TO_LINK)}",
    ],
    _GRANT: [_set(ADMITTED), f"-g {_PASS}"],
    _PASS: [
        f"{_STATE} NEW,ESTABLISHED --ctdir ORIGINAL {_set(DIALLED, target='CONNMARK')}",
        f"{_STATE} DNAT --ctdir REPLY {_set(SERVED, target='CONNMARK')}",
    ],
}


def _shared(table: str, version: int) -> Chains:
    if table != "mangle":
        return {}
    # route_localnet, which host ports and services need, would otherwise open the host's loopback.
    loopback = [f"-d {policy.LOOPBACK} -j DROP"] * (version == 4)
    return {**_SHARED_IN_MANGLE, _SOURCE: loopback + _SHARED_IN_MANGLE[_SOURCE]}


def _own_chain(kind: str, number: int) -> str:
    return f"{kind}-{number:08x}"


def _number_of(chain: str) -> int | None:
    kind, _, digits = chain.rpartition("-")
    ours = (kind in _WAYS or kind == PORT) and len(digits) == 8 and not digits.strip("0123456789abcdef")
    return int(digits, 16) if ours else None


def _is_our_chain(chain: str) -> bool:
    return chain in _WAYS or chain in _SHARED_IN_MANGLE or _number_of(chain) is not None


def _span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}:{last}"


def _is_service(service: Service, plan: LinkPlan) -> str:
    (fixed,) = of_family(plan.fixed, service.target.version)
    dialled = f"-m conntrack --ctorigdst {fixed} --ctorigdstport {service.port}"
    return f"-d {service.target} -p {service.protocol} --dport {service.target_port} {dialled}"


def _mangle(number: int, plan: LinkPlan, version: int) -> Chains:
    grant, translated = f"-g {_GRANT}", f"{_STATE} DNAT -g {_own_chain(PORT, number)}"
    start = [_set(0, ADMITTED), *(f"{reply} {grant}" for reply in _REPLIES)]
    start += [f"{_is_service(one, plan)} {grant}" for one in plan.services if one.target.version == version]
    rest = f"-g {_PASS}" if plan.allow is None else "-j DROP"  # Without `allow`, not ours to refuse or to accept.
    to_host = [f"-p {'icmp' if version == 4 else 'ipv6-icmp'} {grant}"] * ("icmp" in (plan.allow or ()))
    dialled = []
    for protocol in ("tcp", "udp"):
        spans = [_span(*ports) for ports in policy.allowed_ports(plan, protocol)]
        for place in range(0, len(spans), _MOST_PORTS):
            to_host.append(
                f"-p {protocol} -m multiport --dports {','.join(spans[place : place + _MOST_PORTS])} {grant}"
            )
        dialled += [f"-p {protocol} -m conntrack --ctorigdstport {span} {grant}" for span in spans]
    clients = of_family(plan.clients, version)
    to_link = [_set(ADMITTED), f"{_REPLIES[0]} -j RETURN"]
    to_link += [f"{_STATE} NEW {_set(SERVED, target='CONNMARK')}"] * bool(clients)
    to_link += [f"{_STATE} RELATED,DNAT -j RETURN", *(f"-s {cidr} -j RETURN" for cidr in clients), "-j DROP"]
    return {
        HOST: [*start, *to_host, translated, rest],
        # A port that the host maps to a container is forwarded, and still a port of the host, even inside `routes`.
        THRU: [*start, translated, *(f"-d {cidr} {grant}" for cidr in of_family(plan.routes, version)), "-j DROP"],
        PORT: [*dialled, rest],
        LINK: to_link,
        PEER: [f"-s {cidr} {_set(ADMITTED)}" for cidr in clients],
        KEEP: [_set(0, _PORTMAP_MASQUERADES)] * plan.keeps_client,
    }


def _nat(plan: LinkPlan, version: int) -> Chains:
    (fixed,) = of_family(plan.fixed, version)
    services = [
        f"-d {fixed} -p {service.protocol} --dport {service.port} -j DNAT --to-destination {service.destination}"
        for service in plan.services
        if service.target.version == version
    ]
    if not plan.keeps_client:  # The replies would otherwise leave by the primary interface.
        return {DNAT: services, SNAT: [f"{_STATE} DNAT -j MASQUERADE", f"{_has(ADMITTED)} -j MASQUERADE"]}
    # A container can't answer 127.0.0.1, nor itself, over the link.
    hidden = [f"-s {policy.LOOPBACK}"] * (version == 4) + [_has(DIALLED, "connmark")]
    return {DNAT: services, SNAT: [*(f"{match} -j MASQUERADE" for match in hidden), "-j ACCEPT"]}


def _own(number: int, plan: LinkPlan, table: str, version: int) -> Chains:
    if table == "filter" or version not in policy.versions(plan):
        return {}
    chains = _mangle(number, plan, version) if table == "mangle" else _nat(plan, version)
    return {_own_chain(kind, number): rules for kind, rules in chains.items() if rules}


def commented_rule(chain: str, text: str, owner: str = "cni-order") -> Rule:
    words = text.split()
    place = next(place for place, word in enumerate(words) if word in ("-j", "-g"))
    return Rule(chain, (*words[:place], "-m", "comment", "--comment", comment(text, owner), *words[place:]))


def _way(chain: str) -> str:
    return f"{_WAYS[chain.rpartition('-')[0]].format(_number_of(chain))} {chain}"


def _ways_to(chains: Iterable[str]) -> list[Rule]:
    """The rules of the shared chains that lead to these of policies."""
    return [commented_rule(kind, _way(chain)) for chain in chains if (kind := chain.rpartition("-")[0]) in _WAYS]


def _marking_hooks(listed: Table) -> list[Rule]:
    """Those in the mangle table by which other packets than a link's get a mark."""
    return [one for chain in ("PREROUTING", "OUTPUT") for one in listed.rules(chain) if one.target in (_PRE, _MARK)]


def _chains_to_list(table: str, numbers: Iterable[int]) -> list[str]:
    own = [_own_chain(kind, number) for number in numbers for kind in KINDS[table]]
    return [*BUILT_IN[table], *_shared(table, 4), *(kind for kind in KINDS[table] if kind in _WAYS), *own]


def _set_hooks(change: Change, listed: Table, hooks: Chains, owner: str = "cni-order") -> Change:
    """Each once, and no other of this owner, in chains that others write to as well."""
    for chain in BUILT_IN[listed.name]:
        missing = {one.comment: one for one in (commented_rule(chain, text, owner) for text in hooks.get(chain, ()))}
        for found in listed.rules(chain):
            name, _, digest = found.comment.partition(" ")
            if name == owner and len(digest) == 8 and not missing.pop(found.comment, None):
                change.delete.append(found)
        change.insert += missing.values()
    return change


def _table_change(listed: Table, policies: Policies, version: int) -> Change:
    """What makes a table right for these policies, and leaves it as it is for any other."""
    table, change = listed.name, Change(listed.name)
    own: Chains = {}
    for number, plan in policies.items():
        own |= _own(number, plan, table, version)
    ways: Chains = {}
    for kind in (kind for kind in KINDS[table] if kind in _WAYS):
        targets = {*own, *(found.target for found in listed.rules(kind))}
        ways[kind] = [_way(one) for one in sorted(targets) if one.startswith(f"{kind}-") and _number_of(one)]
    for chain, texts in (_shared(table, version) | own | ways).items():
        if chain not in listed or [found.comment for found in listed.rules(chain)] != list(map(comment, texts)):
            change.reset.append(chain)
            change.append += [commented_rule(chain, text) for text in texts]
    return _set_hooks(change, listed, _hooks(table))


def _in_container(plan: LinkPlan) -> tuple[Chains, str]:
    """Its hooks in the mangle table, and their owner."""
    number = policy.inner_number(plan)
    mark, arriving = f"{number:#x}/{INNER_MASK:#x}", f"-m devgroup --src-group {number:#x}"
    hooks = {
        "PREROUTING": [
            f"{arriving} -j MARK --set-xmark {mark}",
            f"{arriving} {_STATE} NEW -j CONNMARK --set-xmark {mark}",
        ],
        "OUTPUT": [f"-m connmark --mark {mark} -m conntrack --ctdir REPLY -j MARK --set-xmark {mark}"],
    }
    return hooks if plan.keeps_client else {}, f"cni-order-{number:08x}"


def _default_tool(firewalls: Firewalls, version: int) -> Iptables:
    if not (tool := firewalls.default(version)):
        raise LinkError(f"its IPv{version} rules need iptables, which isn't installed")
    return tool


def _listing(tool: Iptables, table: str, chains: Collection[str], whole: bool = True) -> Table:
    listed = tool.survey(table, chains, whole)
    if listed.unreadable:
        chain = min(listed.unreadable)
        raise LinkError(f"{tool.name}: a native nft rule makes {table} {chain} unreadable")
    return listed


def settle(tool: Iptables, difference: Callable[[bool], list[Change]], write: bool) -> list[str]:
    """One restore at most."""
    changes = filter(None, tool.converge(difference) if write else difference(False))
    return [f"{tool.name} rules differ in {change.table} {' '.join(change.chains)}" for change in changes]


def sync(context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
    def difference(tool: Iptables, _: bool) -> list[Change]:
        # Others' rules in filter and nat may be many, and iptables-nft starts its listing over whenever one changes.
        listed = (_listing(tool, name, _chains_to_list(name, policies), name == "mangle") for name in TABLES)
        return [_table_change(table, policies, tool.version) for table in listed]

    # IPv4 can't be turned off on a link, so it is filtered even where only IPv6 is used.
    versions = sorted({4, *(version for plan in policies.values() for version in policy.versions(plan))})
    tools = [_default_tool(context.firewalls, version) for version in versions]
    return [text for tool in tools for text in settle(tool, partial(difference, tool), write)]


def sync_accepts(context: Context, versions: Iterable[int], write: bool) -> list[str]:
    """For links on nftables, which must work where iptables doesn't. Without a filter table nothing drops, so far."""

    def difference(tool: Iptables, _: bool) -> list[Change]:
        listed = tool.read("filter", BUILT_IN["filter"])
        lacking = (rule for rule in ACCEPTS if rule not in listed.rules(rule.chain))
        return [Change("filter", insert=[rule for rule in lacking if not _is_native(tool, listed, rule.chain)])]

    found = []
    for tool in filter(None, map(context.firewalls.default, versions)):
        try:
            found += settle(tool, partial(difference, tool), write) if write or tool.has_table("filter") else []
        except CniError as error:
            say = context.log.warning if tool.has_table("filter") else context.log.info
            say(f"a DROP policy of iptables may stop what the host link grants: {error.msg}")
    return found


def _is_native(tool: Iptables, listed: Table, chain: str) -> bool:
    """iptables lists a chain that nft made with another priority as empty, and refuses to add to it."""
    empty = not listed.rules(chain) and f"-P {chain} DROP" not in listed.text
    disguised = empty and "incompatible base-chains" in listed.text and tool.may_have(listed.name, chain)
    return disguised or chain in listed.unreadable


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    hooks, owner = _in_container(plan)
    wanted = [comment(text, owner).encode() for texts in hooks.values() for text in texts]

    def difference(tool: Iptables, _: bool) -> list[Change]:
        if tool.backend == "nft":  # To start a program in each container would take most of a repair's time.
            present = b"".join(nft_undecoded_rules(netns, "ip" if tool.version == 4 else "ip6", "mangle"))
            if all(one in present for one in wanted) and present.count(owner.encode()) == len(wanted):
                return []
        return [_set_hooks(Change("mangle"), _listing(tool, "mangle", BUILT_IN["mangle"]), hooks, owner)]

    firewalls = Firewalls(context.runner, netns)
    tools = [_default_tool(firewalls, v) for v in policy.versions(plan)] if plan.keeps_client else firewalls.all
    with netns.entered():
        return [text for tool in tools for text in settle(tool, partial(difference, tool), write)]


def _tables(tool: Iptables) -> Iterator[Table]:
    return (tool.survey(table, _chains_to_list(table, ()), whole=True) for table in TABLES)


def _numbers(tool: Iptables, whole: bool) -> set[int]:
    """The policies that have rules. Each has a way in one shared chain, unless that was flushed."""
    if whole:
        names = [name for table in TABLES for name in tool.chains(table)]
    else:
        listed = tool.read("mangle", [HOST])
        names = [*listed.chains, *(rule.target for kind in KINDS["mangle"] for rule in listed.rules(kind))]
    return set(filter(None, map(_number_of, names)))


def has_policy(context: Context, plan: LinkPlan) -> bool:
    policies = {policy.number(plan): plan}
    return not any(
        _table_change(_listing(tool, name, _chains_to_list(name, policies), name == "mangle"), policies, version)
        for version in policy.versions(plan)
        for tool in [_default_tool(context.firewalls, version)]
        for name in (("mangle", "nat") if plan.services else ("mangle",))
    )


def in_force(context: Context) -> set[int]:
    found: set[int | None] = set()
    for tool in context.firewalls.all:
        listed = tool.survey("mangle", _chains_to_list("mangle", ()), whole=True)
        ways = listed.rules(HOST) if listed.jumps_to(HOST) else []
        found.update(_number_of(way.target) for way in ways if listed.rules(way.target))
    return set(filter(None, found))


def _removal(tool: Iptables, doomed: Collection[int], last: bool, whole: bool) -> list[Change]:
    changes = []
    for table, kinds in KINDS.items():
        chains = sorted(tool.existing(table, [_own_chain(kind, number) for number in doomed for kind in kinds]))
        ways = _ways_to(chains)  # As we wrote them.
        if whole and chains:  # Only a refusal makes us look.
            listed = tool.read(table, kinds)
            ways = [found for way in ways for found in listed.rules(way.chain) if found.target == way.target]
        changes.append(Change(table, delete=ways + (_marking(tool) if last and table == "mangle" else []), drop=chains))
    return changes


def _marking(tool: Iptables) -> list[Rule]:
    used = tool.may_have("mangle", HOST)
    return _marking_hooks(tool.read("mangle", ("PREROUTING", "OUTPUT"))) if used else []


def prune(context: Context, groups: Groups, suspects: Collection[int] | None, write: bool) -> list[str]:
    """With the last policy goes what marks others' packets."""
    tools = [tool for tool in context.firewalls.all if any(map(tool.has_table, TABLES))]
    numbers = set(suspects or ()).union(*(_numbers(tool, suspects is None) for tool in tools))
    doomed = numbers - groups.used if numbers else set()
    last = doomed == numbers and (bool(doomed) or (suspects is None and any(map(_marking, tools))))
    for tool in tools if write and (doomed or last) else ():
        tool.converge(partial(_removal, tool, doomed, last))
    return list(map(unused_policy, sorted(doomed))) or ["the iptables rules that mark packets for host links"] * last


def chains(number: int) -> list[str]:
    return [_own_chain(kind, number) for kinds in KINDS.values() for kind in kinds]


def describe(context: Context, number: int) -> list[str]:
    return [
        f"{tool.name} -t {table} {rule.line()}"
        for tool in context.firewalls.all
        for table, kinds in KINDS.items()
        for chains in [[_own_chain(kind, number) for kind in kinds]]
        for listed in [tool.read(table, chains)]
        for chain in chains
        for rule in listed.rules(chain)
    ]


def _shared_removal(tool: Iptables, _: bool = True) -> list[Change]:
    changes = []
    for listed in _tables(tool):
        accepts = (rule for chain in BUILT_IN["filter"] for rule in listed.rules(chain) if rule in ACCEPTS)
        change = Change(listed.name, delete=accepts, drop=filter(_is_our_chain, listed.chains))
        changes.append(_set_hooks(change, listed, {}))
    return changes


def shared(context: Context) -> list[str]:
    return [f"our shared chains in {tool.name}" for tool in context.firewalls.all if any(_shared_removal(tool))]


def remove_shared(context: Context) -> None:
    for tool in context.firewalls.all:
        tool.converge(partial(_shared_removal, tool))
