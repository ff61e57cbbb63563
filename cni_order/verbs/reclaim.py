"""An ADD whose delegate has failed: tearing down dead containers that may hold the address, MAC or device it lacks.

Few ADDs fail, so only those load this module.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from ..config.chains import Chain
from ..context import Context, Request
from ..known import plugins as known
from ..records.locks import wait_for
from ..records.model import DELETING, Record
from ..spec.parameters import Attachment
from ..teardown.facts import Cause, Source, State, Target
from ..teardown.liveness import NetnsSearch
from .clashes import are_neighbours, has_slow_delegates_without_ports, tear_down_dead
from .delegation import AddressShortage, ChainFailure


class Reclaimer:
    """Makes room for one ADD, between its attempts and within its timeout. It tries each dead holder once."""

    def __init__(self, context: Context, request: Request) -> None:
        self._context = context
        self._request = request
        self._deadline = time.monotonic() + context.timeout
        self._batch_size = 1
        self._tried: set[Attachment] = set()
        self._last_holders: set[Attachment] | None = None  # None until the first failure.

    def make_room(self, failure: ChainFailure) -> bool:
        """Tear down dead holders of what the failed chain lacks, or wait for a call that is doing so.

        Returns whether another attempt may succeed.
        """
        lacks_address = isinstance(failure, AddressShortage)
        search = NetnsSearch(self._context)
        holders = self._possible_holders(failure.chain, lacks_address)
        earlier_holders = self._last_holders
        self._last_holders = {holder.attachment for holder in holders}

        dead = self._untried_dead(holders, search, lacks_address)
        contested: set[str] = set()
        while self._has_time() and (batch := list(islice(dead, self._batch_size))):
            self._batch_size *= 2  # Each batch takes a census, so there should be few.
            targets = [Target(holder.attachment, Cause.ABANDONED, Source.RECORD, holder) for holder in batch]
            outcomes = tear_down_dead(self._context, self._request.attachment, targets, self._deadline)
            busy = {outcome.target.attachment for outcome in outcomes if outcome.busy}
            contested |= {attachment.container_id for attachment in busy}
            self._tried |= {holder.attachment for holder in batch} - busy
            spared = [outcome for outcome in outcomes if outcome.spared]
            if len(spared) < len(batch):
                return True

        if not self._has_time():
            return False
        # Another call may have freed something since this attempt began.
        if earlier_holders is None:
            if lacks_address and failure.chain.has(known.LEASES_IN_FILES):  # host-local is quick to ask again.
                return True
        elif earlier_holders - self._last_holders - self._tried:
            return True
        leaving = {holder.attachment.container_id for holder in holders if holder.state == DELETING}
        return self._wait_for_other_teardowns(leaving, contested)

    def _possible_holders(self, chain: Chain, lacks_address: bool) -> list[Record]:
        """The records, live or dead, that may hold what a chain lacks. The quickest to tear down come first."""
        may_hold = self._may_hold_address if lacks_address else _may_hold_device
        records = (record for record in self._context.store.all() if isinstance(record, Record))
        holders = [record for record in records if may_hold(record, chain)]
        return sorted(holders, key=lambda holder: (bool(holder.failure), has_slow_delegates_without_ports(holder)))

    def _untried_dead(self, holders: Sequence[Record], search: NetnsSearch, lacks_address: bool) -> Iterator[Record]:
        """The dead holders that this ADD hasn't tried to tear down, each looked at only when it is asked for.

        One whose netns is gone holds no MAC, so it counts only for an address or a lent device.
        """
        for holder in holders:
            if holder.attachment in self._tried:
                continue
            liveness = search.look(holder)
            if liveness.state == State.DEAD and (liveness.netns or lacks_address or _has_lent_device(holder)):
                yield holder

    def _may_hold_address(self, record: Record, chain: Chain) -> bool:
        """Whether a record may hold an address that the failed chain could use."""
        requested: frozenset[str] = frozenset()
        if chain.ifname == self._request.attachment.ifname:
            requested = self._request.requested_ips
        for holders_chain in record.chains:
            if holders_chain.network != chain.network or not holders_chain.delegates:
                continue
            if holders_chain.ips:
                if any(_would_serve(ip, requested) for ip in holders_chain.ips):
                    return True
            # An ADD that was killed may have a lease that its record doesn't name. One that still runs is asking too.
            elif not self._context.locks.is_busy(record.attachment.container_id):
                return True
        return False

    def _has_time(self) -> bool:
        """Whether the ADD's timeout, counted from its first failure, has yet to pass."""
        return time.monotonic() < self._deadline

    def _wait_for_other_teardowns(self, leaving: set[str], contested: set[str]) -> bool:
        """Wait until a call that is tearing down one of these containers ends. Returns whether to make another attempt.

        The `leaving` containers' records say that they are being deleted. The `contested` ones are dead, and another
        call had their locks: it may let go before it has torn them down. Only calls that are under way are waited for,
        since the runtime's next call may be waiting for this one.
        """
        locks = self._context.locks
        container_ids = (leaving | contested) - {self._request.attachment.container_id}
        busy = {container_id for container_id in container_ids if locks.is_busy(container_id)}
        if (container_ids & contested) - busy:
            return True
        if not busy:
            return not all(map(self._context.store.of_container, container_ids))  # A teardown may just have ended.
        self._context.log.warning(f"waiting for the teardown of {min(busy)}, which may free what this ADD needs")
        return wait_for(lambda: not all(map(locks.is_busy, busy)), self._deadline - time.monotonic())


def _would_serve(ip: str, requested: frozenset[str]) -> bool:
    """Whether an address would do for an ADD that asks for `requested`. Of a family that it doesn't name, any will."""
    is_ipv6 = ":" in ip
    return ip in requested or all((":" in requested_ip) != is_ipv6 for requested_ip in requested)


def _may_hold_device(record: Record, chain: Chain) -> bool:
    """Whether a dead container may keep a MAC, a master or a device of the host's from this chain.

    Its netns may outlive it in dhcp's daemon. Or the kernel may have returned its device under another name.
    """
    if chain.has(known.TAKES_A_DEVICE) and _has_lent_device(record):
        return True
    return any(held.has(known.NEEDS_DAEMON) and are_neighbours(chain, held) for held in record.chains)


def _has_lent_device(record: Record) -> bool:
    """Whether one of the record's delegates moved a device of the host into the container."""
    return any(chain.device for chain in record.chains)
