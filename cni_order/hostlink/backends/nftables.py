"""The nftables back end. The kernel is asked directly what is there, so `nft` runs only to change something."""

from __future__ import annotations

from collections.abc import Collection

from ...context import Context
from ...host import nftables
from ...host.netns import Netns
from ...records.link import LinkPlan
from ...spec.errors import IO_FAILURE, CniError
from ..policy import Policies
from . import nftables_rules as rules
from .nftables_rules import MAPS, TABLE, Chain


def _differing(netns: Netns, table: str, wanted: dict[str, Chain]) -> dict[str, Chain]:
    listed = {} if nftables.is_dormant(netns, "inet", table) else nftables.comments(netns, "inet", table)
    return {name: chain for name, chain in wanted.items() if listed.get(name) != chain.comments}


def _mapped(host: Netns, numbers: Collection[int]) -> set[tuple[str, int]]:
    """Which maps lead to these policies."""
    elements = {kind: nftables.undecoded_elements(host, "inet", TABLE, kind) for kind in MAPS}
    return {(kind, one) for kind in MAPS for one in numbers if rules.own_chain(kind, one).encode() in elements[kind]}


def _load(context: Context, lines: list[str]) -> None:
    if not context.runner.which("nft"):
        raise CniError(IO_FAILURE, "hostLink: its rules need iptables or, with backend nftables, nft; install it")
    context.nft.load(lines)


def _script(table: str, chains: dict[str, Chain]) -> list[str]:
    return [line for name, chain in chains.items() for line in chain.script(table, name)]


def sync(context: Context, policies: Policies, write: bool) -> list[str]:
    wanted = dict(rules.SHARED)
    for number, plan in policies.items():
        wanted |= rules.own(number, plan)
    chains = _differing(context.host, TABLE, wanted)
    unmapped = sorted({(kind, number) for kind in MAPS for number in policies} - _mapped(context.host, policies))
    if not chains and not unmapped:
        return []
    if write:
        lines = [
            f"add table inet {TABLE}",
            *(f"add map inet {TABLE} {kind} {{ type devgroup : verdict; }}" for kind in MAPS),
        ]
        lines += _script(TABLE, chains)
        lines += [
            f"add element inet {TABLE} {kind} {{ {one} : goto {rules.own_chain(kind, one)} }}" for kind, one in unmapped
        ]
        _load(context, lines)
    names = dict.fromkeys((*chains, *(f"@{kind}" for kind, _ in unmapped)))
    return [f"nft rules differ in inet {TABLE} {' '.join(names)}"]


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    table = rules.container_table(plan)
    if not plan.keeps_client:
        lines = [f"delete table inet {table}"] * nftables.exists(netns, "inet", table)
    elif chains := _differing(netns, table, rules.in_container(plan)):
        lines = [f"add table inet {table}", *_script(table, chains)]
    else:
        return []
    if write and lines:
        with netns.entered():
            _load(context, lines)
    return [f"nft rules differ in inet {table}"] if lines else []


def numbers(context: Context) -> set[int]:
    return set(filter(None, map(rules.number_of, nftables.comments(context.host, "inet", TABLE))))


def _chains_of(context: Context, numbers: Collection[int]) -> list[str]:
    listed = nftables.comments(context.host, "inet", TABLE)
    return [chain for number in numbers for chain in rules.own_chains(number) if chain in listed]


def remove(context: Context, numbers: Collection[int]) -> None:
    if chains := _chains_of(context, numbers):
        lines = [f"delete element inet {TABLE} {kind} {{ {one} }}" for kind, one in _mapped(context.host, numbers)]
        _load(
            context, lines + [f"{verb} chain inet {TABLE} {chain}" for chain in chains for verb in ("flush", "delete")]
        )


def describe(context: Context, number: int) -> list[str]:
    chains = _chains_of(context, [number])
    return [f"nft inet {TABLE} {one} {rule}" for one in chains for rule in context.nft.describe("inet", TABLE, one)]


def shared(context: Context) -> list[str]:
    return [f"our nftables table inet {TABLE}"] * nftables.exists(context.host, "inet", TABLE)


def remove_shared(context: Context) -> None:
    if shared(context):
        _load(context, [f"delete table inet {TABLE}"])
