"""Filling a `Listing` from the firewall's programs, with as few runs of them as will do.

A teardown plans in a pure function, so it lists beforehand all that it may need, and notes what fails: those are the
`list_` methods. A comparison for live attachments asks for each table when it first needs it, and gets any failure
raised: those are `table` and `with_native_table`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ..spec.errors import IO_FAILURE, CniError, as_cni_error
from .listing import ChainPlace, Listing
from .native import NativeChain
from .programs import Firewalls, Iptables, Nftables
from .ruleset import Table

_WORTH_ASKING = 50  # With more chains than this, the whole table is about to be listed anyway.


class Reader:
    """Lists the host's firewall into `listing`. Without `whole`, no table is listed where a few chains will do."""

    def __init__(self, firewalls: Firewalls, nft: Nftables, listing: Listing, *, whole: bool) -> None:
        """Read nothing yet. What is asked for goes into `listing`: whole tables if `whole`, else single chains."""
        self.firewalls = firewalls
        self.listing = listing
        self.whole = whole
        self._nft = nft
        self._expected: set[ChainPlace] = set()
        self._native_tables_read: set[tuple[str, str]] = set()
        # Asking again for each attachment would only repeat the wait, so a table's failure is remembered.
        self._failures: dict[tuple[str, str], CniError] = {}

    # On demand.

    def expect(self, places: Iterable[ChainPlace]) -> None:
        """Name chains that `table` is to list wherever it doesn't list the whole table."""
        for place in places:
            self._expected.add(ChainPlace(place.table, place.chain, version=place.version))
            if place.entry:
                self._expected.add(ChainPlace(place.table, place.entry, version=place.version))

    def forget(self) -> None:
        """Start a new listing, so that each table is read again when it is next asked for."""
        self.listing = Listing()
        self._native_tables_read = set()
        self._failures = {}

    def table(self, tool: Iptables, name: str) -> Table:
        """One iptables table, which is listed the first time that it is asked for."""
        key = tool.name, name
        if key not in self.listing.tables and key not in self._failures:
            chains = _entries_by_chain(self._expected, tool, name).keys()
            try:
                self.listing.tables[key] = tool.survey(name, chains, self.whole)
            except CniError as error:
                self._failures[key] = error
        self._raise_failure(key)
        return self.listing.tables[key]

    def with_native_table(self, table: tuple[str, str]) -> Listing:
        """The listing, once the nftables table of this family and name has been read into it."""
        if table not in self._native_tables_read:
            try:
                self.listing.add_native_table(table, self._nft.table(*table))
            except CniError as error:
                self._failures[table] = error
            self._native_tables_read.add(table)
        self._raise_failure(table)
        return self.listing

    def _raise_failure(self, key: tuple[str, str]) -> None:
        """Raise the error that listing this table gave, if it gave one."""
        if key in self._failures:
            raise self._failures[key].with_traceback(None)

    # Beforehand.

    def list_chains(self, places: Collection[ChainPlace]) -> None:
        """List these chains in every back end, except with a program that `listing.errors` says has failed."""
        if not places:
            return
        for tool in self.firewalls.all:
            if tool.name in self.listing.errors:
                continue
            try:
                for name in sorted({place.table for place in places}):
                    self._keep(tool, self._read_existing(tool, name, _entries_by_chain(places, tool, name)))
            except (CniError, OSError) as error:
                self.listing.errors[tool.name] = as_cni_error(error)

    def list_tables(self, places: Collection[ChainPlace]) -> None:
        """List the whole tables that these chains are in, in every back end, or failing that the chains alone."""
        for tool in self.firewalls.all:
            try:
                for name in dict.fromkeys(place.table for place in places):
                    table = tool.survey(name, [place.chain for place in places if place.table == name], whole=True)
                    self._keep(tool, table)
                    if table.unreadable:
                        why = f"{tool.name}: a native nft rule makes {name} {min(table.unreadable)} unreadable"
                        raise CniError(IO_FAILURE, why)
            except (CniError, OSError) as error:
                self.listing.errors[tool.name] = as_cni_error(error)

    def list_native_chains(self, to_read: Collection[NativeChain], to_probe: Collection[NativeChain]) -> None:
        """List the nftables chains `to_read`, and note which of those `to_probe` exist. It raises any failure."""
        for chain in sorted({*to_read, *to_probe}):
            if self._nft.has(*chain):
                self.listing.native[chain] = self._nft.rules(*chain) if chain in to_read else []

    def _read_existing(self, tool: Iptables, table: str, entries: dict[str, str]) -> Table:
        """List the chains that are the keys of `entries`, and the chains that jump to them, which are its values.

        Where the kernel can say that a chain doesn't exist, the long chain that would jump to it isn't listed.
        """
        chains = [chain for chain in entries if len(entries) > _WORTH_ASKING or tool.may_have(table, chain)]
        with_entries = {*chains, *(entries[chain] for chain in chains)} - {""}
        return tool.survey(table, sorted(with_entries), self.whole and bool(chains))

    def _keep(self, tool: Iptables, table: Table) -> None:
        """Add a table to the listing, unless nothing of it exists."""
        if table.text or table.unreadable:
            self.listing.tables[tool.name, table.name] = table
            if tool is self.firewalls.default(tool.version):
                self.listing.defaults.add(tool.name)


def _entries_by_chain(places: Iterable[ChainPlace], tool: Iptables, table: str) -> dict[str, str]:
    """Those of the chains that are in one table of a program's family, each with the chain that jumps to it."""
    return {place.chain: place.entry for place in places if place.table == table and place.version in (0, tool.version)}
