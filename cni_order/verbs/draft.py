"""The record of an ADD that is under way, and its claims on addresses and host ports.

The record is always enough to undo what the ADD has done. An address is claimed only while the record on the disk
names it, so that no claim can be forgotten, and before any rule names it.
"""

from __future__ import annotations

import os

from ..context import Context
from ..host.netns import Netns
from ..records.model import ATTACHED, Record
from ..spec.errors import Failures
from ..spec.value import replace

_NO_MAC = "00:00:00:00:00:00"


class Draft:
    """One attempt's record. Each step replaces `record`, and calls `save` before it does what a DEL must undo."""

    def __init__(self, context: Context, record: Record, netns: Netns | None) -> None:
        self.record = record
        self.netns = netns
        self._context = context
        self._claimed: frozenset[str] = frozenset()
        self._settled_ips: set[str] = set()

    def save(self) -> None:
        """Write the record, with its interfaces' present indexes and MACs, and bring its claims up to date."""
        record = self.record
        results = [record.result, *(chain.result for chain in record.chains)]
        inside = self.netns.identities(record.ifnames) if self.netns else {}
        outside = self._context.host.identities(name for result in results if result for name in result.names_on_host)
        self.record = replace(record, inside=inside, outside=outside)
        self._withdraw_dropped_claims()
        self._context.store.save(self.record, lasting=record.state == ATTACHED)
        self.claim(record.claims)

    def claim(self, names: frozenset[str]) -> None:
        """Note on disk that the record has these addresses, host ports and reservations, unless this attempt has.

        A claim lets other calls find the record by such a name. It excludes nobody: `settle_clashes` does that.
        """
        if unclaimed := names - self._claimed:
            self._claimed |= unclaimed
            with self._context.locks.named(unclaimed):
                self._context.store.claim(self.record.attachment, unclaimed)

    def _withdraw_dropped_claims(self) -> None:
        """Give up the claims that the record no longer names, as when a delegate has discarded its prevResult."""
        if dropped := self._claimed - self.record.claims:
            with self._context.locks.named(dropped):
                self._context.store.withdraw(self.record.attachment, dropped)
            self._claimed -= dropped

    def settle_clashes(self, wanted: frozenset[str]) -> None:
        """Tear down dead attachments that claim these addresses or host ports. Raise if a live one has an address.

        Unless another attachment has claimed one of them, no record is read.
        """
        wanted -= self._settled_ips
        # An address that was only asked for is looked at again when it has been given.
        self._settled_ips |= wanted & self.record.ips
        claimants = self._context.store.claimants(*wanted, but=self.record.attachment)
        holders = [claimant for claimant in claimants if isinstance(claimant, Record)]
        if not holders:
            return
        from .clashes import settle_with_holders  # Few ADDs meet any, and it loads the teardown.

        if self.record.ips - self._claimed:  # Unless it is saved, the census would take our address for the holder's.
            self.save()
        settle_with_holders(self._context, self.record, holders, wanted)

    def roll_back(self) -> Failures:
        """Tear down whatever this attempt has started, and return the failures of that teardown."""
        from ..teardown.execute import tear_down  # Few ADDs fail.
        from ..teardown.facts import Cause, Source, Target

        record = self.record = replace(self.record, chains=self.record.started_chains)
        failures = Failures()
        with failures:
            self._withdraw_dropped_claims()
        with failures:
            target = Target(record.attachment, Cause.ROLLBACK, Source.RECORD, record, netns=record.origin.path)
            failures += tear_down(self._context, [target])[0].failures
        self._give_emptied_bridges_a_mac()
        return failures

    def _give_emptied_bridges_a_mac(self) -> None:
        """Give a random MAC to each gateway bridge that has none now. A failure is only logged.

        Until its MAC has been set, a bridge borrows a port's, and loses that with its last port. The bridge plugin
        would then fail the next attempt, or the next container's ADD, with "could not set bridge's mac".
        """
        from ..host.rtmessages import IFLA_ADDRESS  # Few ADDs fail.
        from ..host.rtnetlink import Rtnetlink

        host = self._context.host
        delegates = (delegate for chain in self.record.chains for delegate in chain.delegates)
        for name in {delegate.bridge for delegate in delegates if delegate.bridge and delegate.is_bridge_gateway}:
            try:
                if host.mac(name) == _NO_MAC and (index := host.index(name)):
                    Rtnetlink(host).set_link(index, IFLA_ADDRESS, b"\x02" + os.urandom(5))
            except OSError as error:
                self._context.log.warning(f"can't give {name} a MAC, so its next ADD may fail: {error.strerror}")
