"""What a kind may ask about the host while it says what is wanted. `live.state.HostState` gives the answers.

Only the type checker loads this module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ..config.chains import Delegate
from ..firewall.ruleset import Table
from ..records.model import Record
from .owner import Owner
from .ports_listed import Translation
from .wanted import Wanted


class HostQuestions(Protocol):
    """The questions that a kind may ask. None of them changes the host."""

    def record_of(self, owner: Owner) -> Record:
        """The record of the attachment that an interface belongs to."""

    def supports(self, owner: Owner, delegate: Delegate, feature: str) -> bool:
        """Whether the installed plugin has one of the features in `known.plugins`."""

    def is_native(self, owner: Owner, delegate: Delegate) -> bool:
        """Whether a delegate's masquerade or port rules belong in its own nftables tables."""

    def has_iptables(self, version: int) -> bool:
        """Whether iptables is installed for IPv4 or IPv6."""

    def default_nat(self, version: int) -> Table:
        """The nat table of plain iptables or ip6tables. Empty if that isn't installed."""

    def translations_of(self, wanted: Wanted) -> Sequence[Translation]:
        """The rules of portmap that now take a wanted mapping's host port, whoever's they are."""

    def firewalld_runs(self) -> bool:
        """Whether firewalld is running."""
