"""The renewal of a lease by dhcp's daemon, which forgets all of its leases when it restarts."""

from __future__ import annotations

from collections.abc import Iterator

from ..config.chains import Chain, Delegate
from ..known import plugins as known
from ..spec.errors import Failures
from ..spec.value import replace, value
from .kind import RENEWALS, Difference, Kind, Obstacle
from .owner import Owner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import HostState

_PATIENCE = 8  # Seconds. A server may first probe the address, for two or three.


@value
class _Renewal:
    delegate: Delegate
    chain: Chain


def _lost(wanted: Difference, chain: Chain) -> Difference:
    what = f"the DHCP server no longer gives {chain.ifname} its address, {min(chain.ips)}"
    return replace(wanted, what=what, obstacle=Obstacle.RESTART)


class Renewals(Kind):
    name, rank, has_rules = RENEWALS, 8, False

    def may_have(self, chain: Chain) -> bool:
        """The delegate's DEL ends it."""
        return False

    def wanted(self, owner: Owner, state: HostState) -> Iterator[Difference]:
        """Not for a cached attachment: a renewal that began under its DEL would keep its netns for ever."""
        for delegate in owner.chain.delegates if owner.ips and not state.record_of(owner).cache else ():
            if delegate.has(known.NEEDS_DAEMON):
                yield Difference(
                    f"the renewal of {min(owner.ips)} by dhcp's daemon", (_Renewal(delegate, owner.chain),)
                )

    def compare(self, wanted: Difference, state: HostState) -> Difference | None:
        """The daemon stays in a container's netns for as long as it renews a lease there."""
        from ..host.census import Census  # Few networks use dhcp.
        from ..host.installed import absent_daemon

        (part,), record = wanted.parts, wanted.record
        assert isinstance(part, _Renewal) and record
        if part.chain.ifname in record.lost_leases:
            return _lost(wanted, part.chain)
        if not record.origin.netns or absent_daemon([part.chain]):
            return None
        census = state.once(Census, lambda: Census(state.context.host))
        return wanted if census.lacks_daemon(record.origin.netns[0]) else None

    def write(self, state: HostState, differences: list[Difference]) -> list[Difference]:
        """A server may be silent, and the container's DEL waits meanwhile. So one failure ends this pass."""
        done, failed = [], ""
        for one in differences:
            if one.obstacle or not (one.parts and isinstance(part := one.parts[0], _Renewal)):
                done.append(one)
            else:
                done.append(_failed(one, failed) if failed else _resume(state, one, part))
                failed = done[-1].detail
        return done


def _failed(wanted: Difference, why: str) -> Difference:
    """With no parts it fails no CHECK: the lease may last until the server is back."""
    return replace(wanted, parts=(), obstacle=Obstacle.FAILED, detail=why)


def _resume(state: HostState, wanted: Difference, part: _Renewal) -> Difference:
    record, failures = wanted.record, Failures()
    assert record
    if not (netns := next(opener for one, opener in state.live if one is record)()):
        return _failed(wanted, "its netns can't be seen from here")
    delegates = state.context.delegates(record, timeout=_PATIENCE)
    path = netns.path if netns.still_at_path else netns.held_path
    with failures:
        if delegates.take_lease(part.delegate, part.chain, path).ips <= part.chain.ips:
            return wanted
        state.context.store.save(replace(record, lost_leases=(*record.lost_leases, part.chain.ifname)))
        delegates.release_lease(part.delegate, part.chain)
        return _lost(wanted, part.chain)
    return _failed(wanted, failures[0].msg)
