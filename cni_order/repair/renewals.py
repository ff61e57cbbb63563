"""Seeing whether dhcp's daemon still renews a lease, and having it start again."""

from __future__ import annotations

from functools import cached_property

from ..context import Context
from ..host.installed import absent_daemon
from ..live.outcome import Obstacle, Outcome
from ..objects.wanted import Renewal, Wanted
from ..records.identity import Live
from ..spec.errors import Failures
from ..spec.value import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.census import Census

_PATIENCE = 8  # Seconds. A server may first probe the address, for two or three.


class RenewalCheck:
    """The daemon stays in a container's netns for as long as it renews a lease there, so one census shows them all."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _census(self) -> Census:
        """The namespaces of all processes, walked when first needed."""
        from ..host.census import Census  # Few networks use dhcp.

        return Census(self._context.host)

    def compare(self, wanted: Wanted, renewal: Renewal) -> Outcome | None:
        """The outcome for a lease that is lost, or that the daemon doesn't renew. None if it does, or nothing tells."""
        record = wanted.record
        assert record
        if renewal.chain.ifname in record.lost_leases:
            return _lease_lost(wanted, renewal)
        if not record.origin.netns or absent_daemon([renewal.chain]):
            return None
        return Outcome(wanted, [renewal]) if self._census.lacks_daemon(record.origin.netns[0]) else None


def resume_each(context: Context, live: Live, outcomes: list[Outcome]) -> list[Outcome]:
    """Resume the renewals that these outcomes lack, and return the outcomes with any new obstacle.

    A server may be silent, and the container's DEL waits meanwhile. So one failure ends this pass.
    """
    results, failure = [], ""
    for outcome in outcomes:
        renewal = outcome.missing[0] if outcome.missing else None
        if outcome.obstacle or not isinstance(renewal, Renewal):
            results.append(outcome)
        elif failure:
            results.append(_not_resumed(outcome.wanted, failure))
        else:
            results.append(_resume(context, live, outcome.wanted, renewal))
            failure = results[-1].detail
    return results


def _resume(context: Context, live: Live, wanted: Wanted, renewal: Renewal) -> Outcome:
    """Have the daemon take one lease again. If the server gives another address, record the loss and release that."""
    record, failures = wanted.record, Failures()
    assert record
    open_netns = next(opener for candidate, opener in live if candidate is record)
    netns = open_netns()
    if not netns:
        return _not_resumed(wanted, "its netns can't be seen from here")
    delegates = context.delegates(record, timeout=_PATIENCE)
    path = netns.usable_path
    with failures:
        if delegates.take_lease(renewal.delegate, renewal.chain, path).ips <= renewal.chain.ips:
            return Outcome(wanted, [renewal])
        context.store.save(replace(record, lost_leases=(*record.lost_leases, renewal.chain.ifname)))
        delegates.release_lease(renewal.delegate, renewal.chain)
        return _lease_lost(wanted, renewal)
    return _not_resumed(wanted, failures[0].msg)


def _lease_lost(wanted: Wanted, renewal: Renewal) -> Outcome:
    """The outcome for an interface whose address the server no longer gives. Only a restart mends that."""
    what = f"the DHCP server no longer gives {renewal.chain.ifname} its address, {min(renewal.chain.ips)}"
    return Outcome(replace(wanted, what=what), [renewal], obstacle=Obstacle.RESTART)


def _not_resumed(wanted: Wanted, why: str) -> Outcome:
    """The outcome for a renewal that failed to resume. With nothing `missing` it fails no CHECK: the lease may last."""
    return Outcome(wanted, obstacle=Obstacle.FAILED, detail=why)
