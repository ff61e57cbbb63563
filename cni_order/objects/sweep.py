"""What a teardown is to remove, worked out from a listing of the host. Pure.

Each kind adds an owner's objects to the `Sweep`. Rules go into the firewall's transaction, and anything else becomes a
`Removal`. The sweep also keeps, for each owner, what the teardown's plan needs to know about them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..firewall.listing import Listing
from ..firewall.ruleset import Rule
from ..firewall.transaction import TableEdit, Transaction
from ..spec.document import Json
from ..spec.value import value
from .owner import Owner, is_marked


class HostListing(Listing):
    """A listing of the firewall, with the devices and files that the kinds asked about."""

    def __init__(self) -> None:
        super().__init__()
        self.links: frozenset[str] = frozenset()  # The names of all the host's, if a native rule may name one.
        self.devices: dict[str, int] = {}  # With their indexes.
        self.files: set[str] = set()


@value
class HostDevice:
    """A network device of the host that is to be deleted."""

    index: int


@value
class HostFile:
    """A file that is to be deleted."""

    path: str


@value
class Removal:
    """Something to remove that isn't a rule."""

    kind: str
    item: HostDevice | HostFile
    step: str  # What a dry run prints.


class Swept:
    """What a sweep has learned of one owner's objects."""

    def __init__(self) -> None:
        self.removed: set[str] = set()  # The names of the kinds whose rules go.
        self.unforwarded: set[str] = set()  # The addresses whose forwarding rules go.
        self.shared: set[str] = set()  # The names of the kinds of which a plugin's DEL would take another's too.
        self.removals: list[Removal] = []
        self.udp_targets: set[str] = set()  # The addresses whose UDP port mappings go.
        self.in_force: list[str] = []  # Why some of its rules may stay.
        self.empty: list[str] = []  # Why a chain stays, without its rules.


class Sweep:
    """The removals for any number of owners. Owners can share a chain: the last one out drops it."""

    def __init__(self, listing: HostListing) -> None:
        self.listing = listing
        self.transaction = Transaction(listing)
        self.dropped: dict[tuple[str, str, str], Owner] = {}  # For whom each chain goes, by program, table and name.
        self._swept: dict[Owner, Swept] = {}

    def about(self, owner: Owner) -> Swept:
        """What the sweep has learned of an owner's objects so far. Kinds add to it."""
        return self._swept.setdefault(owner, Swept())

    def edits_with_chain(self, owner: Owner, table: str, chain: str, entry: str = "") -> Iterator[TableEdit]:
        """The edit of the table in each back end and family that has the chain.

        One in which the chain, or the `entry` that jumps to it, is unreadable is left out and noted for the owner.
        """
        for edit in self.transaction.edits:
            if edit.table.name != table or chain not in edit.table:
                continue
            if unreadable := edit.table.unreadable & {chain, entry}:
                why = f"{edit.tool}: left {chain}: a native nft rule makes {min(unreadable)} unreadable"
                self.about(owner).in_force.append(why)
            else:
                yield edit

    def drop_if_unused(self, owner: Owner, edit: TableEdit, chain: str, users: list[Rule]) -> None:
        """Drop an owner's chain unless the rules in `users` still need it.

        A chain that another container uses is that container's now. If a stranger's rule keeps it, that is noted.
        """
        if not users:
            edit.drop(chain)
            self.dropped[edit.tool, edit.table.name, chain] = owner
        elif not any(is_marked(rule.comment) for rule in users):
            self.about(owner).empty.append(f"{edit.tool}: left {chain}, for a rule that isn't ours: {users[0].line()}")

    def delete_native(self, owner: Owner, kind: str, rules: Iterable[Json]) -> None:
        """Have nftables rules deleted, and note that the owner's rules of this kind go if there are any."""
        if doomed := list(rules):
            self.transaction.delete_native(doomed)
            self.about(owner).removed.add(kind)
