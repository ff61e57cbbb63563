"""The nftables back end. The kernel is asked directly what is there, so `nft` runs only to change something."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from ...context import Context
from ...host import nftables
from ...host.netns import Netns
from ...records.link import LinkPlan
from ...spec.addresses import Cidr
from ...spec.errors import IO_FAILURE, CniError, RefusedError
from .. import policy
from ..groups import Groups
from ..policy import Policies
from . import nftables_rules as rules
from . import unused_policy
from .iptables import sync_accepts
from .nftables_rules import LINKED, MAPS, STEER, TABLE, Chain

# What differs, by name, each with the lines that put it right. In that order they are one transaction.
Changes = dict[str, list[str]]


class _Listing:
    """One of our tables, as it is now."""

    def __init__(self, netns: Netns, table: str = TABLE) -> None:
        self._netns = netns
        self._table = table
        self.chains = nftables.comments(netns, "inet", table)

    def differing(self, wanted: Mapping[str, Chain]) -> Changes:
        stale = ((name, chain) for name, chain in wanted.items() if self.chains.get(name) != chain.comments)
        return {name: chain.script(self._table, name) for name, chain in stale}

    def _elements(self, name: str) -> list[tuple[bytes, bool, str]]:
        return nftables.elements(self._netns, "inet", self._table, name)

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
        return set(filter(None, map(rules.number_of, (*self.chains, *self.sets))))

    @cached_property
    def sets(self) -> set[str]:
        return nftables.sets(self._netns, "inet", self._table)

    def released_leftovers(self, doomed: Collection[int] = ()) -> list[str]:
        """The shared chains of release 0.2, which mark others' packets, once none of its policies stays."""
        found = [name for name in rules.RELEASED_SHARED if name in self.chains]
        staying = self.numbers.difference(doomed) if found else ()
        return found if all(rules.own_chain(STEER, one) in self.chains for one in staying) else []


def _settle(context: Context, compare: Callable[[], Changes], write: bool) -> list[str]:
    """A flush can land between our look and our change, so a refusal makes us look again."""
    for _ in range(2):
        with suppress(RefusedError):
            return _load(context, compare(), write)
    return _load(context, compare(), write)


def _load(context: Context, changes: Changes, write: bool) -> list[str]:
    if write and changes:
        if not context.runner.which("nft"):
            raise CniError(IO_FAILURE, "hostLink: its rules need nft or the iptables back end, and nft isn't installed")
        context.nft.load([line for lines in changes.values() for line in lines])
    return list(filter(None, changes))


def _wake(context: Context, netns: Netns, table: str, write: bool) -> list[str]:
    """The kernel takes no other change to a table in the transaction that wakes it."""
    dormant = nftables.is_dormant(netns, "inet", table)
    return _load(context, {"(dormant)": [f"add table inet {table}"]} if dormant else {}, write)


def _element(verb: str, name: str, text: object) -> str:
    return f"{verb} element inet {TABLE} {name} {{ {text} }}"


def _dropping(chains: Collection[str]) -> list[str]:
    return [f"{verb} chain inet {TABLE} {chain}" for verb in ("flush", "delete") for chain in chains]


def works(context: Context) -> bool:
    """Whether this `nft` and this kernel have all that the rules use."""
    if not context.runner.which("nft"):
        return False
    if nftables.exists(context.host, "inet", TABLE, "stamp"):
        return True
    scripts = (line for name, chain in (rules.SHARED | rules.TRIAL).items() for line in chain.script(TABLE, name))
    try:
        context.nft.load([*rules.declarations(), *scripts], only_check=True)
    except RefusedError as error:
        context.log.info(f"hostLink: using iptables, since {error.msg}")
        return False
    return True


def _elements(listed: _Listing, policies: Policies, addresses: Mapping[Cidr, int]) -> Iterator[tuple[str, str]]:
    """Each line that a map needs, with that map's name."""
    wanted = [(kind, one, listed.ways.get((kind, one)), "goto", kind, one) for kind in MAPS for one in policies]
    linked = [(LINKED[a.version], a.ip, listed.linked.get(a), "jump", STEER, one) for a, one in addresses.items()]
    for name, key, found, verdict, kind, one in (*wanted, *linked):
        if found != (chain := rules.own_chain(kind, one)):
            yield from [(name, _element("delete", name, key))] if found is not None else ()
            yield name, _element("add", name, f"{key} : {verdict} {chain}")


def _differences(listed: _Listing, policies: Policies, addresses: Mapping[Cidr, int]) -> Changes:
    chains, changes = dict(rules.SHARED), Changes()
    for one, plan in policies.items():
        chains |= rules.own(one, plan)
        for name, spans in rules.port_sets(one, plan).items():
            changes |= {} if listed.has_ports(name, spans) else {f"@{name}": rules.port_set_script(name, spans)}
    changes |= listed.differing(chains)
    declared = {"": rules.declarations()} if changes else {}  # Else a flush would leave a table with next to nothing.
    for name, line in _elements(listed, policies, addresses):
        changes.setdefault(f"@{name}", []).append(line)
    return declared | changes | {name: _dropping([name]) for name in listed.released_leftovers()}


def sync(context: Context, policies: Policies, addresses: Mapping[Cidr, int], write: bool) -> list[str]:
    names = _wake(context, context.host, TABLE, write)
    names += _settle(context, lambda: _differences(_Listing(context.host), policies, addresses), write)
    found = [f"nft rules differ in inet {TABLE} {' '.join(names)}"] if names else []
    versions = sorted({version for plan in policies.values() for version in policy.versions(plan)})
    return found + sync_accepts(context, versions, write)


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    table = rules.container_table(plan)

    def compare() -> Changes:
        if not plan.keeps_client:
            return {table: [f"delete table inet {table}"]} if nftables.exists(netns, "inet", table) else {}
        changes = _Listing(netns, table).differing(rules.in_container(plan))
        return changes and {"": [f"add table inet {table}"], **changes}

    with netns.entered():
        differs = _wake(context, netns, table, write) + _settle(context, compare, write)
    return [f"nft rules differ in inet {table}"] if differs else []


def has_policy(context: Context, plan: LinkPlan) -> bool:
    return not _differences(_Listing(context.host), {policy.number(plan): plan}, {})


def in_force(context: Context) -> set[int]:
    listed = _Listing(context.host)
    if nftables.is_dormant(context.host, "inet", TABLE) or not any(map(listed.chains.get, ("judge_input", "input"))):
        return set()
    return {one for (kind, one), chain in listed.ways.items() if kind == MAPS[0] and listed.chains.get(chain)}


def _unused(listed: _Listing, groups: Groups) -> Changes:
    doomed = listed.numbers - groups.used if listed.numbers else set()
    changes = Changes()
    for address, chain in listed.linked.items():
        if (one := rules.number_of(chain)) != groups.addresses.get(address):
            what = (
                unused_policy(one)
                if one and one in doomed
                else f"our nftables entry for {address.ip}, which has no link"
            )
            changes.setdefault(what, []).append(_element("delete", LINKED[address.version], address.ip))
    for one in sorted(doomed):
        lines = changes.setdefault(unused_policy(one), [])
        lines += [_element("delete", kind, one) for kind in MAPS if (kind, one) in listed.ways]
        lines += _dropping([chain for chain in rules.own_chains(one) if chain in listed.chains])
        lines += [f"delete set inet {TABLE} {name}" for name in sorted(listed.sets) if rules.number_of(name) == one]
    if leftovers := listed.released_leftovers(doomed):
        changes["the nftables rules of release 0.2 that mark packets for host links"] = _dropping(leftovers)
    return changes


def prune(context: Context, groups: Groups, suspects: Collection[int] | None, write: bool) -> list[str]:
    """The kernel lists all of them quickly, so there is no need of `suspects`."""
    return _settle(context, lambda: _unused(_Listing(context.host), groups), write)


def describe(context: Context, number: int) -> list[str]:
    listed, start = _Listing(context.host), f"nft inet {TABLE}"
    chains = (one for one in rules.own_chains(number) if one in listed.chains)
    sets = (one for one in sorted(listed.sets) if rules.number_of(one) == number)
    named = (*(("chain", one) for one in chains), *(("set", one) for one in sets))
    return [f"{start} {one} {line}" for kind, one in named for line in context.nft.describe(kind, "inet", TABLE, one)]


def shared(context: Context) -> list[str]:
    return [f"our nftables table inet {TABLE}"] * nftables.exists(context.host, "inet", TABLE)


def remove_shared(context: Context) -> None:
    _settle(context, lambda: {text: [f"delete table inet {TABLE}"] for text in shared(context)}, write=True)
