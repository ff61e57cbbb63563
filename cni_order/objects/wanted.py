"""What a live attachment should have on the host. Pure.

A `Wanted` is one thing as an operator would name it, such as the mapping of a host port. It is made of parts, and each
type of part is looked for and written in its own way. `live.outcome` has the type for what became of it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..config.chains import Chain, Delegate
from ..firewall.native import NativeRules
from ..firewall.ruleset import Rules
from ..records.model import Record
from ..spec.value import value
from .owner import Lease

NEW_PLAN = "new plan"  # The `kind` of what a host link wants because the host has changed, with nothing lost.
DETOUR = "detour"  # The `kind` of the routes that keep a container's other interfaces off its host link.


@value
class ZoneSource:
    """An address in a firewalld zone."""

    zone: str
    source: str


@value
class PortmapRun:
    """Native rules that only portmap can spell, so that it has to be run to write them.

    They stand if each of `chains` has a rule with the comment, and with the address if there is one.
    """

    table: tuple[str, str]  # Its family and name.
    chains: tuple[str, ...]
    record: Record
    delegate: Delegate
    chain: Chain
    comment: str = ""
    ip: str = ""


@value
class Renewal:
    """The renewing of one interface's lease by dhcp's daemon."""

    delegate: Delegate
    chain: Chain


Part = Rules | NativeRules | Lease | ZoneSource | PortmapRun | Renewal


@value
class Port:
    """A host port. An empty `host_ip` is every address."""

    protocol: str
    number: int
    host_ip: str


@value
class Wanted:
    """One thing that should be on the host."""

    what: str  # In words, such as "the lease of 10.0.0.2".
    parts: Sequence[Part] = ()  # Empty if nothing says what it is made of.
    ip: str = ""  # The container's address, if it is for one.
    guards: bool = False  # It refuses traffic or reserves the address, so nothing that grants comes back without it.
    port: Port | None = None  # If it is the mapping of a host port.
    # A kind leaves these two for `live.wants` to fill in.
    record: Record | None = None  # None for what attachments share.
    kind: str = ""
