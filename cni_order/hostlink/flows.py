"""Forgetting the tracked connections that a link, as it is now, would send elsewhere.

A connection keeps its translation and its marks for as long as packets keep coming, whatever the rules say by then.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..host.conntrack import Flow, forget, is_unanswered
from ..host.netns import Netns
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.value import replace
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


def _udp_ports(record: Record) -> set[int]:
    return {int(name.removeprefix("udp-")) for name in record.ports if name.startswith("udp-")}


def forget_astray(host: Netns, links: Sequence[tuple[LinkPlan, Record]], others: Mapping[Cidr, int] = {}) -> None:
    """For links that have come up or changed. Each has the plan that it had, which may be its record's.

    A UDP flow that began while a link or its rules were missing has had no answer, so it loses nothing. `others`
    are the addresses of links whose rules have come back with theirs, each with its group.
    """
    plans = {address: (old, r.link) for old, r in links if r.link for address in r.link.container}
    groups = {new.group: new for _, new in plans.values()}
    fellows = {one: replace(groups[group], container=(one,)) for one, group in others.items() if group in groups}
    plans = {address: (plan, plan) for address, plan in fellows.items()} | plans
    addresses = {*plans, *others, *(address for _, new in plans.values() for address in new.fixed)}
    clients = {cidr for _, new in plans.values() for cidr in new.clients}
    ports = {port for _, record in links for port in _udp_ports(record)}

    def is_astray(flow: Flow) -> bool:
        ends = {flow.client, flow.dialled[0], flow.server[0]}
        if flow.protocol == "udp" and not flow.answered:
            return bool(ends & addresses) or flow.dialled[1] in ports or is_within(flow.client, clients)
        return any(is_stale(flow, *plans[end]) for end in (flow.client, flow.dialled[0]) if end in plans)

    # A busy host tracks very many connections. Of those with an answer, only a service's matter, as a rule.
    served = {address.packed for old, new in plans.values() if _services_matter(old, new) for address in new.fixed}
    wider = any((old.routes, old.clients) != (new.routes, new.clients) for old, new in plans.values())

    def may_be(entry: bytes) -> bool:
        return wider or any(address in entry for address in served) or is_unanswered(entry)

    if plans:
        forget(host, is_astray, may_be if wider or served else is_unanswered)


def _services_matter(old: LinkPlan, new: LinkPlan) -> bool:
    return old.services != new.services or any(service.protocol == "udp" for service in new.services)
