"""The protocol for each kind of object that an attachment has on the host. `kinds` lists the kinds.

A kind only describes. For a live attachment it says what is *wanted*, and `repair` compares and writes that. For a
teardown it says in which *places* to look, and *sweeps* what was listed there into a transaction. So the rules of all
kinds are written, and removed, in one run of each program.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..config.chains import Chain, Delegate
from ..firewall.listing import ChainPlace, Listing
from ..firewall.native import NativeChain
from ..spec.value import value
from .owner import Mark, Owner
from .sweep import Sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions
    from .wanted import Wanted

# The names of the kinds that other modules single out.
LEASES = "leases"
PORTS = "ports"
FORWARDING = "forwarding"
MASQUERADE = "masquerade"
RENEWALS = "renewals"  # The one kind that is slow to write.


@value
class Places:
    """What has to be listed to find some objects."""

    chains: Sequence[ChainPlace] = ()
    native: Sequence[NativeChain] = ()
    native_unread: Sequence[NativeChain] = ()  # It is enough to know whether these exist.
    devices: Sequence[str] = ()
    files: Sequence[str] = ()


class Kind:
    """One kind of object. A subclass overrides what applies to it."""

    name: str
    has_rules = True  # Its objects are firewall rules.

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

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterable[Wanted]:
        """All objects of this kind that one live interface should have, whether or not they are there."""
        return ()

    # For an ADD with direct rules, which writes what is `wanted` and so doesn't run the plugin.

    def reason_to_run_plugin(self, delegate: Delegate, *, may_have_firewalld: bool) -> str:
        """Why only the plugin itself can write this delegate's rules. Empty if ADD may write them directly."""
        return ""

    def variant(self, delegate: Delegate) -> object:
        """What in this call, beyond the config, decides which rules the plugin writes, as JSON.

        The plugin's rules are compared with ours once for each variant.
        """
        return None

    # For a teardown.

    def may_have(self, chain: Chain) -> bool:
        """Whether a teardown of these plugins has to look for objects of this kind."""
        return True

    def places(self, owner: Owner | None) -> Places:
        """Where an owner's objects would be. With no owner, where to look for `marks`."""
        return Places()

    def marks(self, listing: Listing) -> Iterable[tuple[Mark, str, str]]:
        """For every listed rule of this kind that names a container: whom it names, its chain, and any address."""
        return ()

    def addresses(self, owner: Owner, listing: Listing) -> set[str]:
        """The addresses in the listed rules of this kind that carry an owner's mark."""
        return set()

    def sweep(self, owner: Owner, sweep: Sweep) -> None:
        """Add an owner's objects of this kind to what the sweep is to remove."""

    def sweep_ahead_of_plugin(self, owner: Owner, sweep: Sweep) -> None:
        """Add an owner's objects to the sweep, but leave what the DEL of a plugin after cni-order needs to find."""
        self.sweep(owner, sweep)

    def has_unmarked_rules(self, ip: str, listing: Listing) -> bool:
        """Whether rules of this kind stand for an address, with nothing in them that says whose they are."""
        return False

    def plugin_needs_interface(self, chain: Chain) -> bool:
        """Whether the chain's own DEL removes objects of this kind only if it finds its interface."""
        return False

    def without_request(self, delegate: Delegate) -> Delegate:
        """The delegate with a config that makes its DEL leave objects of this kind alone, if a config can say so."""
        return delegate
