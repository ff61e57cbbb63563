"""Forgetting the tracked connections that a link's present settings would send elsewhere.

A connection keeps its translation and its marks for as long as packets keep coming, whatever the rules say by then.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..host.conntrack import Flow, forget
from ..host.netns import Netns
from ..records.link import LinkPlan
from .plan import is_within


def is_stale(flow: Flow, old: LinkPlan, new: LinkPlan) -> bool:
    address, port = flow.dialled
    if flow.client not in new.container:
        return address in new.container and is_within(flow.client, old.clients) > is_within(flow.client, new.clients)
    if address not in new.fixed:
        return is_within(address, old.routes) > is_within(address, new.routes + new.host)
    was, now = (
        {(one.target, one.target_port) for one in plan.services if (one.port, one.protocol) == (port, flow.protocol)}
        for plan in (old, new)
    )
    # A UDP client that began while the rule was missing would never get through.
    return flow.server not in now and bool(flow.server in was or (now and flow.protocol == "udp"))


def forget_stale(host: Netns, changes: Iterable[tuple[LinkPlan, LinkPlan]]) -> None:
    """`changes` holds each link's old and new plan, which may be the same."""
    by_address = {address: plans for plans in changes for address in plans[1].container}

    def is_stale_for_an_end(flow: Flow) -> bool:
        ends = (by_address[address] for address in (flow.client, flow.dialled[0]) if address in by_address)
        return any(is_stale(flow, *plans) for plans in ends)

    # A busy host tracks very many connections. If only services matter, those to a fixed address are enough.
    fixed = {address.packed for _, new in by_address.values() for address in new.fixed}
    wider = any((old.routes, old.clients) != (new.routes, new.clients) for old, new in by_address.values())
    if by_address:
        forget(host, is_stale_for_an_end, lambda data: wider or any(address in data for address in fixed))
