"""The renewal of a lease by dhcp's daemon, which forgets all of its leases when it restarts."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain
from ..known import plugins as known
from .kind import RENEWALS, Kind
from .owner import Owner
from .wanted import Renewal, Wanted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .questions import HostQuestions


class Renewals(Kind):
    name = RENEWALS
    has_rules = False

    def may_have(self, chain: Chain) -> bool:
        """Always false: the delegate's DEL ends a renewal, so a teardown needn't look for one."""
        return False

    def wanted(self, owner: Owner, state: HostQuestions) -> Iterator[Wanted]:
        """A renewal for each of the interface's plugins that uses dhcp.

        A cached attachment wants none: a renewal that began under its DEL would keep its netns for ever.
        """
        if not owner.ips or state.record_of(owner).cache:
            return
        for delegate in owner.chain.delegates:
            if delegate.has(known.NEEDS_DAEMON):
                yield Wanted(f"the renewal of {min(owner.ips)} by dhcp's daemon", (Renewal(delegate, owner.chain),))
