"""The one protocol for all that an attachment has on the host. A new kind is a subclass, in any file of this folder.

A kind says what is *wanted*, *finds* how the host differs, *writes* that, and *removes* what a teardown takes. Rules
are data to it: those of all kinds are written, and removed, in one transaction for each program.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cache

from ..config.chains import Chain, Delegate
from ..firewall.native import NativeChain
from ..firewall.ruleset import Rule
from ..records.model import Record
from ..spec.errors import CniError
from ..spec.value import replace, value
from .owner import Mark, Owner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..context import Context
    from .state import HostState
    from .sweep import Listings, Sweep

# The kinds of which a teardown knows more than this protocol says.
LEASES, PORTS, FORWARDING, MASQUERADE, SPOOFCHECK = "leases", "ports", "forwarding", "masquerade", "macspoofchk"
BANDWIDTH, TUNING, HOST_LINK = "bandwidth", "tuning", "hostLink"
RENEWALS = "renewals"  # The one kind that is slow to write.
LOCK = "the stock plugins' shared chains"
_NO_KINDS = ("__init__", "state", "backends", "direct", "transaction")  # A DEL need not load those.


class Kind:
    """A kind overrides what applies to it. `places`, `marks`, `addresses` and `sweep` must be pure."""

    name: str
    rank = 9  # The lowest comes first, in listings and in dry runs: leases, rules from the outside in, then the rest.
    has_rules = True

    # What a teardown asks, to decide whose these objects are and in which order they may go.
    names_address = False  # Each rule names an address, which tells two lives of one container apart.
    leads_to_address = False  # The rules let traffic reach an address, so its lease must stay for as long as they do.
    translates_flows = False  # A tracked flow keeps the rules' translation after they have gone.
    goes_with_interface = False  # The plugin that deletes the interface removes these too, and may fail without them.
    named_after_ifname = False  # The name has an ifname and no network, so it belongs to whoever has that ifname now.
    name_may_collide = False  # It is the device `Owner.ifb`, whose short name may be another owner's too.
    needs_whole_id = False  # It can't be found from a container ID that a comment has cut short.
    mark_may_lack_network = False  # Some of its rules name only a container.
    marks_every_holder = False  # On a network that has these rules, every container has one for each of its addresses.

    # For a live attachment.

    def wanted(self, owner: Owner, state: HostState) -> Iterable[Difference]:
        """All that one interface should have, as it would differ from an empty host."""
        return ()

    def find(self, state: HostState) -> Iterator[Difference]:
        """How the host differs from what the live attachments want."""
        return state.compare_each(self)

    def compare(self, wanted: Difference, state: HostState) -> Difference | None:
        """What is left of one, once all that the host has is taken away."""
        return replace(wanted, parts=parts) if (parts := state.lacking(wanted.parts)) else None

    def write_first(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        """Like `write`, for what must come before the rules: a reservation, or removing what is in their way."""
        return differences

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        """Put back those of their parts that are its own, and not rules. Returns them again, with any new obstacle."""
        return differences

    # For an ADD that writes what is `wanted`, and so doesn't run the plugin.

    def objection(self, delegate: Delegate, context: Context) -> str:
        """Why only the plugin itself can serve this request."""
        return ""

    def variant(self, delegate: Delegate) -> object:
        """What else than the config, as JSON, decides which of its rules a plugin shows. Each variant earns trust."""
        return None

    def finish(self, context: Context, record: Record, chain: Chain) -> None:
        """Do what the plugin does besides, once its rules stand. It is the chain's only delegate."""

    # For a teardown.

    def may_have(self, chain: Chain) -> bool:
        """Whether these plugins can have made any."""
        return True

    def places(self, owner: Owner | None) -> Places:
        """Where an owner's objects would be. With no owner, where to look for `marks`."""
        return Places()

    def marks(self, listings: Listings) -> Iterable[tuple[Mark, str, str]]:
        """For every marked rule on the host: whom it names, its chain, and its address or nothing."""
        return ()

    def addresses(self, owner: Owner, listings: Listings) -> set[str]:
        """Those that the rules under an owner's marks name."""
        return set()

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Add an owner's rules, and its other things, to what is to go."""

    def sweep_ahead_of_plugin(self, owner: Owner, sweep: Sweep) -> None:
        """Like `sweep`, but leave whatever the DEL of a plugin that runs after cni-order needs to find."""
        self.sweep(owner, sweep)

    def has_unmarked_rules(self, ip: str, listings: Listings) -> bool:
        """Whether rules of this kind stand for an address, with nothing in them that says whose they are."""
        return False

    def plugin_needs_interface(self, chain: Chain) -> bool:
        """Whether the chain's own DEL removes objects of this kind only if it finds its interface."""
        return False

    def without_request(self, delegate: Delegate) -> Delegate:
        """The delegate with a config that makes its DEL leave objects of this kind alone, if a config can say so."""
        return delegate

    def remove(self, context: Context, removals: Collection[Removal]) -> Mapping[Removal, CniError]:
        """Remove what isn't a rule. Returns the errors that concern only some of them."""
        return {}


@cache
def kinds() -> dict[str, Kind]:
    """Those of this folder, by name. The host link's is in a layer above."""
    files = sorted(name[:-3] for name in os.listdir(os.path.dirname(__file__)) if name.endswith(".py"))
    found = (kind for name in files if name not in _NO_KINDS for kind in kinds_in(name))
    return {kind.name: kind for kind in sorted(found, key=lambda kind: kind.rank)}


@cache
def kinds_in(file: str) -> list[Kind]:
    """This loads no more than that file."""
    module = __import__(f"{__package__}.{file}", fromlist=["*"])
    classes = (one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__)
    return [one() for one in classes if issubclass(one, Kind) and hasattr(one, "name")]


def named_addresses(owner: Owner, listings: Listings) -> set[str]:
    """Those that the rules of any kind under an owner's marks name."""
    return {ip for kind in kinds().values() for ip in kind.addresses(owner, listings)} - {""}


@value
class Places:
    """What has to be listed. One of `chains` is a table, a chain, any that jumps to it, and a family or 0 for both."""

    chains: Sequence[tuple[str, str, str, int]] = ()
    native: Sequence[NativeChain] = ()
    native_unread: Sequence[NativeChain] = ()  # It is enough to know whether these exist.
    devices: Sequence[str] = ()
    files: Sequence[str] = ()


@value
class Removal:
    """Something to remove that isn't a rule. `item` is for its kind, and `step` is what a dry run prints."""

    kind: str
    item: Any
    step: str


class Obstacle(Enum):
    """Why a difference stays."""

    FAILED = auto()
    BUSY = auto()  # Another call is working on its container.
    ADDRESS_TAKEN = auto()
    PORT_TAKEN = auto()
    UNRECORDED = auto()  # Nothing says how its plugin was configured.
    RESTART = auto()  # Only an ADD can make it.
    NO_MASTER = auto()  # Its interface can be made again once that is back.
    UNKNOWN_PLUGIN = auto()  # What that wrote can't even be compared.


@value
class Port:
    """A host port. An empty `host_ip` is every address."""

    protocol: str
    number: int
    host_ip: str


@value
class Difference:
    """Something that is wanted and isn't there, as an operator would name it.

    `parts` are what putting it right takes: `Rules`, `NativeRules`, or values that only its kind knows.
    """

    what: str
    parts: Sequence[object] = ()
    ip: str = ""
    guards: bool = False  # It refuses traffic or reserves the address, so nothing that grants comes back without it.
    port: Port | None = None
    record: Record | None = None  # None for what attachments share.
    obstacle: Obstacle | None = None
    detail: str = ""  # Of the obstacle.
    error: CniError | None = None  # If it couldn't even be compared.


@value
class Rules:
    """iptables rules of one chain, spelled as iptables-save prints them. If one is missing, all are written anew."""

    version: int
    table: str
    rules: tuple[Rule, ...]
    at_top: bool = False
    # What tells a rule from others, where its words may be printed in another way or differ between releases.
    identity: Callable[[Rule], object] | None = None
    # A chain, and the jump to it that has to stand before these if it exists. Spelling that means reading a plugin.
    behind: tuple[str, Callable[[], Rules]] | None = None
    # A chain that they jump to and that only its owner may make.
    foreign_chain: str = ""
    order: int = 0  # Among one owner's rules of that chain, where that isn't the order in which they are wanted.
    # They aren't missing, but are written anew with what is, so that the kernel refuses it all if they have just gone.
    standing: bool = False


def rule_in(chain: str, *words: str) -> Rule:
    return Rule(chain, words)


def commented(text: str) -> tuple[str, ...]:
    return "-m", "comment", "--comment", text
