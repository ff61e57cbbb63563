"""What is to be torn down, and what was observed of it and of the node, as plain values. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from ..config.chains import Chain
from ..objects.owner import Lease, Mark
from ..objects.sweep import Listings
from ..records.model import Record
from ..spec.errors import CniError
from ..spec.parameters import Attachment
from ..spec.results import Result
from ..spec.value import value

# Why it is to go. The first three are the runtime's own call for this attachment, and only those take a live one.
DEL = "DEL"
ROLLBACK = "a failed ADD"
REPLACED = "an ADD that replaces it"
UNLISTED = "a list of the living that lacks it"
ABANDONED = "no more than what can be proved"
CUT = "uninstalling, which takes its host link alone"
CUT_BY_FORCE = "the same, even if the link is up"
RUNTIMES_OWN = (DEL, ROLLBACK, REPLACED)

# What it is known from.
RECORD = "its record"
STDIN = "a config, as it has no record that may be touched"
DAMAGED = "a config, as its record is damaged"
MARKS = "the marks on its rules and leases"

Link = tuple[int, str]  # Index and MAC.
# Where an address is: the netns's inode and cookie, and the interface's index.
Use = tuple[tuple[int, int | None], int]


@value
class Leak:
    """What was found under one mark that no record explains."""

    mark: Mark
    chains: frozenset[str] = frozenset()
    ips: frozenset[str] = frozenset()
    alone: frozenset[str] = frozenset()  # Those of its addresses that nothing which stays is known to have.
    folders: tuple[str, ...] = ()  # Where its network's leases are.
    leases: tuple[Lease, ...] = ()  # Those that are to go with it.
    owns_ifb: bool = False
    passed_on: bool = False  # Its addresses are leased to others, who are known to be live.


@value
class Target:
    """One thing to tear down. Unless `source` is RECORD, `record` was pieced together, and is never saved."""

    attachment: Attachment
    cause: str
    source: str
    record: Record | None = None
    leak: Leak | None = None  # With neither, it is a host link that is known by its mark.
    netns: str = ""  # The path that the runtime gave.
    previous: Result | None = None  # Its prevResult.
    since: float = float("inf")  # What began after this moment can't have been on the caller's list.
    only_rules: bool = False  # Its host ports are wanted, and nobody can wait for its delegates. The record stays.

    @property
    def only_link(self) -> bool:
        return self.cause in (CUT, CUT_BY_FORCE)

    def __str__(self) -> str:
        if self.leak:
            mark = self.leak.mark
            what = " and ".join(["rules"] * bool(self.leak.chains) + ["leases"] * bool(self.leak.leases))
            if not mark.container_id:
                return f"the ownerless lease {self.leak.leases[0].path}"
            return f"the {what} of {mark.network or '?'}/{mark.container_id}{'...' if mark.cut else ''}"
        return str(self.attachment) if self.record and not self.only_link else f"the host link of {self.attachment}"


@value
class Facts:
    """What was observed of one target."""

    target: Target
    state: str  # One of those in `liveness`.
    # The interfaces, by name, of its recorded netns, or without a record of the given one. None if that is gone.
    inside: Mapping[str, Link] | None = None
    at_given_path: bool = False  # The runtime will hand that netns to the other plugins of the conflist.
    addresses_inside: tuple[tuple[str, int], ...] = ()  # Each with its interface's index. Read only if they may matter.
    outside: Mapping[str, Link] = {}  # Those of the host's links that it may have made.
    host_end: tuple[str, str, str] | None = None  # If it may have a host link: its name and MAC, and its peer's MAC.
    same_boot: bool = True
    same_host: bool = True
    siblings: tuple[Chain, ...] = ()  # The chains of the container's other attachments, host links included.
    leases: tuple[Lease, ...] = ()  # The container's on its networks, and any that can't be read.
    claims: frozenset[str] = frozenset()  # The addresses and ports that are claimed for it.
    files: frozenset[str] = frozenset()  # Those of its plugins' backups that exist.
    unknown: tuple[CniError, ...] = ()  # Why `siblings` or `leases` may be incomplete.


@value
class Holders:
    """Who has an address."""

    ip: str
    claimants: tuple[Record, ...] = ()
    leases: tuple[Lease, ...] = ()  # On any network.
    uses: frozenset[Use] = frozenset()  # Empty if no census was taken.
    unknown: CniError | None = None


@value
class Node:
    """What was observed for all targets together."""

    listings: Listings
    holders: Mapping[str, Holders]
    boot_id: str = ""
    lease_folders: frozenset[str] = frozenset()  # Those that exist.
    firewalld: bool = False

    def of(self, ip: str) -> Holders:
        return self.holders.get(ip) or Holders(ip)
