"""Seeing whether dhcp's daemon still renews a lease, and having it start again.

The daemon forgets its leases when it restarts. When one expires, it sets the interface down, which takes its routes. It
also goes on asking a silent server after we have given up, and tells nobody what it gets. So the record says that we
have asked, until we have seen the answer.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from ..config.chains import Chain
from ..context import Context
from ..host.installed import absent_daemon
from ..host.netns import Netns
from ..host.rtmessages import IFF_UP, RTPROT_BOOT
from ..host.rtnetlink import Rtnetlink
from ..live.outcome import Obstacle, Outcome
from ..objects.wanted import Renewal, Wanted
from ..records.identity import Live
from ..records.locks import wait_for
from ..records.model import Record
from ..spec.addresses import KernelRoute
from ..spec.errors import CniError, Failures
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
        record, ifname = wanted.record, renewal.chain.ifname
        assert record
        if ifname in record.lost_leases:
            return _lease_lost(wanted, renewal)
        if not record.origin.netns or absent_daemon([renewal.chain]):
            return None
        if ifname in record.pending_leases or self._census.lacks_daemon(record.origin.netns[0]):
            return Outcome(wanted, [renewal])
        return None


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
    """Have the daemon take one lease again, unless it is still waiting for the answer to our last request."""
    assert wanted.record
    netns = next(opener for record, opener in live if record is wanted.record)()
    if not netns:
        return _not_resumed(wanted, "its netns can't be seen from here")
    stored = context.store.load(wanted.record.attachment)  # Another of its leases may just have changed it.
    record = stored if isinstance(stored, Record) else wanted.record
    ifname = renewal.chain.ifname
    # A second request would leave the daemon with two leases, and no DEL ends the first.
    if ifname in record.pending_leases and not wait_for(lambda: not _is_asking(netns, ifname), _PATIENCE):
        return _not_resumed(wanted, f"the DHCP server gave no answer within {_PATIENCE} s")
    failures = Failures()
    with failures:
        return _take_lease(context, record, netns, wanted, renewal)
    return _not_resumed(wanted, failures[0].msg)


def _take_lease(context: Context, record: Record, netns: Netns, wanted: Wanted, renewal: Renewal) -> Outcome:
    """Ask the daemon for a lease anew, and put back what an expiry took. Another address is recorded as a loss."""
    chain, ifname = renewal.chain, renewal.chain.ifname
    has_expired = ifname in record.expired_leases or not (netns.flags(ifname) or 0) & IFF_UP
    if has_expired and chain.moves_routes:
        what = f"the DHCP lease of {ifname} has expired, and its routes were in a table of their own"
        return Outcome(replace(wanted, what=what), obstacle=Obstacle.RESTART)
    settled = replace(
        record,
        pending_leases=tuple(name for name in record.pending_leases if name != ifname),
        expired_leases=tuple(name for name in record.expired_leases if name != ifname),
    )
    expired = (*settled.expired_leases, ifname) if has_expired else settled.expired_leases
    with suppress(CniError):  # A disk that can't be written must not cost the container its lease.
        context.store.save(replace(settled, pending_leases=(*settled.pending_leases, ifname), expired_leases=expired))
    delegates = context.delegates(record, timeout=_PATIENCE)
    delegates.release_lease(renewal.delegate, chain)  # An ADD waits for ever while the daemon has an expired one.
    if delegates.take_lease(renewal.delegate, chain, netns.usable_path).ips <= chain.ips:
        if has_expired:
            _restore_routes(netns, chain)
        with suppress(CniError):
            context.store.save(settled)
        return Outcome(wanted, [renewal])
    context.store.save(replace(settled, lost_leases=(*record.lost_leases, ifname), expired_leases=expired))
    delegates.release_lease(renewal.delegate, chain)
    if has_expired:  # The daemon has set it up in order to ask, and its address may be another machine's by now.
        Rtnetlink(netns).set_down(ifname)
    return _lease_lost(wanted, renewal)


def _is_asking(netns: Netns, ifname: str) -> bool:
    """Whether a DHCP exchange is under way on an interface. The daemon has a packet socket for IPv4 there just then."""
    with netns.entered(), open("/proc/thread-self/net/packet") as sockets:
        protocols_and_indexes = [line.split()[3:5] for line in sockets]
    return ["0800", str(netns.index(ifname))] in protocols_and_indexes


def _restore_routes(netns: Netns, chain: Chain) -> None:
    """Set an interface up, and add the routes in its chain's result as its plugin did."""
    assert chain.result
    netlink = Rtnetlink(netns)
    netlink.set_up(chain.ifname)
    router = next((address.gateway for address in chain.result.addresses if address.gateway), None)
    for route in chain.result.routes:
        gateway = route.gateway or router
        if gateway and not any(gateway.packed):  # That is how a server says that the destination is on the link.
            gateway = None
        wanted = KernelRoute(route.destination.network, None, gateway, route.table, route.priority)
        with suppress(FileExistsError):
            netlink.add_route(netns.index(chain.ifname) or 0, wanted, RTPROT_BOOT)


def _lease_lost(wanted: Wanted, renewal: Renewal) -> Outcome:
    """The outcome for an interface whose address the server no longer gives. Only a restart mends that."""
    what = f"the DHCP server no longer gives {renewal.chain.ifname} its address, {min(renewal.chain.ips)}"
    return Outcome(replace(wanted, what=what), [renewal], obstacle=Obstacle.RESTART)


def _not_resumed(wanted: Wanted, why: str) -> Outcome:
    """The outcome for a renewal that failed to resume. With nothing `missing` it fails no CHECK: the lease may last."""
    return Outcome(wanted, obstacle=Obstacle.FAILED, detail=why)
