"""Comparing the host links' nftables tables with the rules that `nftrules` gives, and loading what differs.

The kernel is read over netlink, which starts no program. `nft` runs only to change something, in one transaction.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property

from ..context import Context
from ..host.netns import Netns
from ..host.nf_tables import nft_chains, nft_comments, nft_elements, nft_exists, nft_is_dormant, nft_sets
from ..records.link import LinkPlan
from ..spec.addresses import Cidr
from ..spec.errors import RefusedError
from . import nftrules
from .groups import Groups
from .nftrules import ADDRESS_MAPS, GROUP_MAPS, SHARED_CHAINS, STEER, TABLE, NftChain, name_for, number_in
from .policy import Policies

# What differs, by its name in a report, each with the nft commands that put it right. In that order they are one
# transaction.
Changes = dict[str, list[str]]
_UNREPORTED = ""  # The name in Changes of the commands that only prepare for the others.


class ListedTable:
    """One of our tables. Each part is read when it is first asked for, so an ADD reads no other policy's."""

    def __init__(self, netns: Netns, table: str = TABLE) -> None:
        self._netns = netns
        self._table = table
        self._comments: dict[str, list[str] | None] = {}

    @cached_property
    def chains(self) -> set[str]:
        """The names of the table's chains."""
        return set(nft_chains(self._netns, "inet", self._table))

    @cached_property
    def sets(self) -> set[str]:
        """The names of the table's sets and maps."""
        return nft_sets(self._netns, "inet", self._table)

    @cached_property
    def numbers(self) -> set[int]:
        """The numbers of the policies that have a chain or a set in the table."""
        return {number for name in (*self.chains, *self.sets) if (number := number_in(name))}

    @cached_property
    def chain_of_group(self) -> dict[tuple[str, int], str]:
        """The chain that each entry of the maps of device groups leads to, by the map's name and the group."""
        return {
            (name, int.from_bytes(key, sys.byteorder)): chain
            for name in GROUP_MAPS
            for key, _, chain in self._elements(name)
        }

    @cached_property
    def chain_of_address(self) -> dict[Cidr, str]:
        """The steering chain that each linked address leads to."""
        return {
            Cidr.from_packed(key): chain for name in ADDRESS_MAPS.values() for key, _, chain in self._elements(name)
        }

    def comments(self, chain: str) -> list[str] | None:
        """The comments of a chain's rules, in order. None if there is no such chain."""
        if chain not in self._comments:
            self._comments[chain] = nft_comments(self._netns, "inet", self._table, chain)
        return self._comments[chain]

    def chain_changes(self, wanted: Mapping[str, NftChain]) -> Changes:
        """The commands that write anew each wanted chain that is missing, or has other rules."""
        return {
            name: chain.script(self._table, name)
            for name, chain in wanted.items()
            if self.comments(name) != chain.comments
        }

    def has_ports(self, name: str, ranges: list[tuple[int, int]]) -> bool:
        """Whether the set of this name holds exactly these ranges of ports."""
        # The kernel keeps a range as its first port and the first port past it. It has no port past the highest,
        # and may start with the end of a range that isn't there.
        wanted = {edge for first, last in ranges for edge in ((first, False), (last + 1, True))}
        present = {(int.from_bytes(key, "big"), past_range) for key, past_range, _ in self._elements(name)}
        return present - {(0, True)} == wanted - {(65536, True)}

    def _elements(self, name: str) -> list[tuple[bytes, bool, str]]:
        """The elements of one of the table's sets or maps, as `nft_elements` gives them."""
        return nft_elements(self._netns, "inet", self._table, name)


def sync(
    context: Context,
    policies: Policies,
    addresses: Mapping[Cidr, int],
    write: bool,
    just_listed: ListedTable | None = None,
) -> list[str]:
    """Say how the host's nftables rules differ from those of these policies. With `write`, put that right too.

    `addresses` are those of their links' containers, each with its policy's number. `just_listed` spares listing the
    table for the first comparison.
    """
    unused_listings = [just_listed] if just_listed else []

    def compare() -> Changes:
        """List the host's table, and return the changes that it needs for these links."""
        listed = unused_listings.pop() if unused_listings else ListedTable(context.host)
        changes = _changes_for(listed, policies, addresses)
        matches_sockets = any(nftrules.WILDCARD_SOCKET in line for lines in changes.values() for line in lines)
        if matches_sockets and _lacks_socket_match(context):
            return _changes_for(listed, policies, addresses, can_match_sockets=False)
        return changes

    names = _sync_dormancy(context, context.host, TABLE, write)
    names += _compare_and_load(context, compare, write)
    if not names:
        return []
    context.log.debug(f"nft rules differ in inet {TABLE} {' '.join(names)}")
    return ["their rules in nftables"]


def sync_container(context: Context, netns: Netns, plan: LinkPlan, write: bool) -> list[str]:
    """Say whether the link's table inside a container differs from its plan. With `write`, put that right too.

    A container should have that table only if it keeps its clients' addresses.
    """
    table = nftrules.container_table(plan)

    def compare() -> Changes:
        """List the table inside the container, and return the changes that make it what the plan wants."""
        if not plan.keeps_client:
            return {table: [f"delete table inet {table}"]} if nft_exists(netns, "inet", table) else {}
        changes = ListedTable(netns, table).chain_changes(nftrules.container_chains(plan))
        return {_UNREPORTED: [f"add table inet {table}"], **changes} if changes else {}

    with netns.entered():
        names = _sync_dormancy(context, netns, table, write)
        names += _compare_and_load(context, compare, write)
    return ["the link's rules in nftables"] if names else []


def has_policy(listed: ListedTable, plan: LinkPlan) -> bool:
    """Whether the rules that the host has under a plan's number are those of that plan's settings."""
    return not _changes_for(listed, {plan.group: plan}, {})


def numbers_in_force(context: Context) -> set[int]:
    """The numbers of the policies whose rules now judge what their links send to the host."""
    listed = ListedTable(context.host)
    if nft_is_dormant(context.host, "inet", TABLE) or not listed.comments("judge_input"):
        return set()
    entries = listed.chain_of_group.items()
    return {number for (name, number), chain in entries if name == "to_host" and listed.comments(chain)}


def numbers_with_rules(context: Context) -> set[int]:
    """The numbers of the policies that have all of their chains."""
    listed = ListedTable(context.host)
    return {number for number in listed.numbers if listed.chains.issuperset(nftrules.chain_names(number))}


def prune(context: Context, groups: Groups, write: bool) -> list[str]:
    """Say which policies and addresses in our table have no link. With `write`, remove them too."""
    return _compare_and_load(context, lambda: _removal_of_unused(ListedTable(context.host), groups), write)


def prune_unknown_chains(context: Context, write: bool) -> list[str]:
    """Say which chains of our table are neither shared nor a policy's. With `write`, delete them too."""

    def compare() -> Changes:
        """The change that deletes the chains of our table that are neither shared nor a policy's, if there are any."""
        unknown = sorted(
            name for name in ListedTable(context.host).chains - SHARED_CHAINS.keys() if not number_in(name)
        )
        if not unknown:
            return {}
        return {f"the unused chains {' '.join(unknown)} of inet {TABLE}": _delete_chains(unknown)}

    return _compare_and_load(context, compare, write)


def describe(context: Context, number: int) -> list[str]:
    """The rules and port sets of the policy with this number, as nft prints them, each line after its chain or set."""
    listed = ListedTable(context.host)
    sets = [("set", name) for name in sorted(listed.sets) if number_in(name) == number]
    chains = [("chain", name) for name in nftrules.chain_names(number) if name in listed.chains]
    return [
        f"nft inet {TABLE} {name} {line}"
        for kind, name in chains + sets
        for line in context.nft.describe(kind, "inet", TABLE, name)
    ]


def shared(context: Context) -> list[str]:
    """A list that names our table in words if the host has it, and is empty if not."""
    return [f"our nftables table inet {TABLE}"] if nft_exists(context.host, "inet", TABLE) else []


def remove_shared(context: Context) -> None:
    """Delete our table from the host, if it is there."""
    _compare_and_load(context, lambda: {text: [f"delete table inet {TABLE}"] for text in shared(context)}, write=True)


def _compare_and_load(context: Context, compare: Callable[[], Changes], write: bool) -> list[str]:
    """Return the names of the changes that `compare` finds. With `write`, load them too.

    A flush can land between our look and our change, so after a refusal it compares again, up to twice.
    """
    for _ in range(2):
        with suppress(RefusedError):
            return _load(context, compare(), write)
    return _load(context, compare(), write)


def _load(context: Context, changes: Changes, write: bool) -> list[str]:
    """Return the names of these changes. With `write`, load them too, as one transaction."""
    if write and changes:
        context.nft.load([line for lines in changes.values() for line in lines])
    return [name for name in changes if name != _UNREPORTED]


def _sync_dormancy(context: Context, netns: Netns, table: str, write: bool) -> list[str]:
    """Return ["(dormant)"] if the table is dormant, and with `write` wake it.

    That needs a transaction of its own, since the kernel takes no other change to a table in the one that wakes it.
    """
    if not nft_is_dormant(netns, "inet", table):
        return []
    return _load(context, {"(dormant)": [f"add table inet {table}"]}, write)


def _lacks_socket_match(context: Context) -> bool:
    """Whether the kernel lacks the module nft_socket, or `nft` is too old for it. A link must work without."""
    trial = NftChain([nftrules.WILDCARD_SOCKET], ("filter", "prerouting", 0))
    try:
        if context.runner.which("nft"):
            context.nft.load([f"add table inet {TABLE}", *trial.script(TABLE, "trial")], only_check=True)
    except RefusedError:
        return True
    return False


def _changes_for(
    listed: ListedTable, policies: Policies, addresses: Mapping[Cidr, int], *, can_match_sockets: bool = True
) -> Changes:
    """The changes that give the host's table the shared chains, and all that these policies and addresses need.

    `policies` has the links' settings by number, and `addresses` the number for each container address. Without
    `can_match_sockets` the rules avoid nftables' `socket` match.
    """
    wanted = dict(SHARED_CHAINS)
    changes = Changes()
    for number, plan in policies.items():
        wanted |= nftrules.policy_chains(number, plan, can_match_sockets)
        for name, ranges in nftrules.port_sets(number, plan).items():
            if not listed.has_ports(name, ranges):
                changes[f"@{name}"] = nftrules.port_set_script(name, ranges)
    changes |= listed.chain_changes(wanted)
    # A change to the maps alone declares nothing. After a flush it would leave a table with next to nothing in it.
    if changes:
        changes = {_UNREPORTED: nftrules.declarations(), **changes}
    return changes | _map_changes(listed, policies, addresses)


def _map_changes(listed: ListedTable, policies: Policies, addresses: Mapping[Cidr, int]) -> Changes:
    """The changes that make the maps lead each of these policies' groups, and each address, to its policy's chain."""
    changes = Changes()

    def lead(name: str, key: int | str, verdict: str, chain: str, present_chain: str | None) -> None:
        """Add the commands that make one key of a map lead to `chain`, unless it does already."""
        if present_chain == chain:
            return
        lines = changes.setdefault(f"@{name}", [])
        if present_chain is not None:
            lines.append(_delete_element(name, key))
        lines.append(f"add element inet {TABLE} {name} {{ {key} : {verdict} {chain} }}")

    for name in GROUP_MAPS:
        for number in policies:
            lead(name, number, "goto", name_for(name, number), listed.chain_of_group.get((name, number)))
    for address, number in addresses.items():
        present_chain = listed.chain_of_address.get(address)
        lead(ADDRESS_MAPS[address.version], address.ip, "jump", name_for(STEER, number), present_chain)
    return changes


def _removal_of_unused(listed: ListedTable, groups: Groups) -> Changes:
    """The changes that remove the map entries of addresses with no link, and the rules of policies with no link."""
    unused_numbers: set[int] = set()
    if listed.numbers:  # Without any, the host's links need not be listed.
        unused_numbers = listed.numbers - groups.used
    changes = Changes()
    for address, chain in listed.chain_of_address.items():
        number = number_in(chain)
        if number == groups.addresses.get(address):
            continue
        if number and number in unused_numbers:
            what = _describe_unused_policy(number)
        else:
            what = f"our nftables entry for {address.ip}, which has no link"
        changes.setdefault(what, []).append(_delete_element(ADDRESS_MAPS[address.version], address.ip))
    for number in sorted(unused_numbers):
        lines = changes.setdefault(_describe_unused_policy(number), [])
        lines += [_delete_element(name, number) for name in GROUP_MAPS if (name, number) in listed.chain_of_group]
        lines += _delete_chains(sorted(chain for chain in listed.chains if number_in(chain) == number))
        lines += [f"delete set inet {TABLE} {name}" for name in sorted(listed.sets) if number_in(name) == number]
    return changes


def _describe_unused_policy(number: int) -> str:
    """The words in a report for the rules of a policy that has no link."""
    return f"the rules of host link group {number:#x}, which has no link"


def _delete_element(name: str, key: int | str) -> str:
    """The nft command that deletes a key from one of our maps."""
    return f"delete element inet {TABLE} {name} {{ {key} }}"


def _delete_chains(chains: Collection[str]) -> list[str]:
    """The nft commands that delete these chains of our table. All are flushed first, as one may jump to another."""
    return [f"{verb} chain inet {TABLE} {chain}" for verb in ("flush", "delete") for chain in chains]
