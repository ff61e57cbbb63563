"""Listing as little of the firewall as some owners' rules need, or all of it that has marks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..context import Context
from ..host.iptables import Iptables
from ..ruleset import Table
from ..spec.errors import IO_FAILURE, CniError, as_cni_error
from . import masquerade, ports
from .native import NativeChain
from .owner import Owner
from .sweep import Listings, Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .kinds import Kind


_WORTH_ASKING = 50  # With more chains than this, the whole table is about to be listed anyway.


def list_owners(
    context: Context, owners: Iterable[tuple[Owner, Kind]], *, whole: bool = False, broken: Mapping[str, CniError] = {}
) -> Listings:
    """`whole` also shows who else jumps to their chains. A program in `broken` has failed, and isn't asked again."""
    wanted: set[Wanted] = set()
    native: set[NativeChain] = set()
    for owner, kind in owners:
        chains, native_chains = kind.wanted(owner)
        wanted.update(chains)
        native.update(native_chains)
    listings = Listings()
    listings.errors.update(broken)
    for tool in context.firewalls.all if wanted else ():
        try:
            for name in () if tool.name in broken else ("filter", "nat"):
                entries = {c: entry for table, c, entry, v in wanted if table == name and v in (0, tool.version)}
                _add(context, listings, tool, _read(tool, name, entries, whole))
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, sorted(native))
    return listings


def list_marks(context: Context) -> Listings:
    listings = Listings()
    for tool in context.firewalls.all:
        try:
            _add(context, listings, tool, table := tool.survey("nat", [masquerade.ENTRY, ports.ENTRY], whole=True))
            if table.unreadable:
                raise CniError(
                    IO_FAILURE, f"{tool.name}: a native nft rule makes nat {min(table.unreadable)} unreadable"
                )
        except (CniError, OSError) as error:
            listings.errors[tool.name] = as_cni_error(error)
    _add_native(context, listings, [masquerade.NATIVE, *ports.NATIVE])
    return listings


def _read(tool: Iptables, table: str, entries: dict[str, str], whole: bool) -> Table:
    """Where the kernel can say that a chain doesn't exist, the long chain that would jump to it isn't listed."""
    chains = [chain for chain in entries if len(entries) > _WORTH_ASKING or tool.may_have(table, chain)]
    return tool.survey(table, sorted({*chains, *map(entries.__getitem__, chains)} - {""}), whole and bool(chains))


def _add(context: Context, listings: Listings, tool: Iptables, table: Table) -> None:
    if table.text or table.unreadable:
        listings.tables[tool.name, table.name] = table
        if tool is context.firewalls.default(tool.version):
            listings.defaults.add(tool.name)


def _add_native(context: Context, listings: Listings, chains: list[NativeChain]) -> None:
    try:
        for chain in chains:
            if context.nft.has(*chain):
                # Of a container's own chains it is enough to know that they exist.
                listings.native[chain] = [] if "-" in chain[2] else context.nft.rules(*chain)
        listings.links = frozenset(context.host.names() if listings.native else ())
    except (CniError, OSError) as error:
        listings.errors["nft"] = as_cni_error(error)
