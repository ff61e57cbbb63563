"""Ending the tracked flows and open connections that a link's rules, new or changed, would not have let begin.

Both public functions take links as pairs: the plan that a link had, and its record, which has the plan that it has now.
The two are the same for a link that has only come up or been mended.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..host.conntrack import Flow, forget_flows, is_unanswered
from ..host.netns import Netns
from ..host.sockets import end_connection
from ..records.link import LinkPlan
from ..records.model import Record
from ..spec.addresses import Cidr
from ..spec.value import replace
from . import policy

ChangedLinks = Sequence[tuple[LinkPlan, Record]]


def forget_stale_flows(host: Netns, links: ChangedLinks, others: Mapping[Cidr, int] = {}) -> None:
    """Delete the tracked flows that would keep a wrong translation or route, now that links have come up or changed.

    A UDP flow that began while a link or its rules were missing has had no answer, so it loses nothing. `others`
    are the addresses of further links whose rules have come back with these links', each with its group.
    """
    plans = _plans_by_address(links, others)
    if not plans:
        return
    addresses = {*plans, *others, *(address for _, new in plans.values() for address in new.fixed)}
    clients = {cidr for _, new in plans.values() for cidr in new.clients}
    ports = {port for _, record in links for port in _mapped_udp_ports(record)}

    def is_stale(flow: Flow) -> bool:
        """Whether a flow is unanswered UDP that concerns these links, or uses something that a plan has dropped."""
        if flow.protocol == "udp" and not flow.answered:
            ends = {flow.client, flow.dialled[0], flow.server[0]}
            return bool(ends & addresses) or flow.dialled[1] in ports or flow.client.is_within(clients)
        return any(_is_outlived(flow, *plans[end]) for end in (flow.client, flow.dialled[0]) if end in plans)

    # A busy host tracks very many connections. Of those with an answer, only a service's matter, as a rule.
    served = {fixed.packed for old, new in plans.values() if _may_have_stale_services(old, new) for fixed in new.fixed}
    if any((old.routes, old.clients) != (new.routes, new.clients) for old, new in plans.values()):
        forget_flows(host, is_stale)
    elif served:
        forget_flows(host, is_stale, lambda entry: any(fixed in entry for fixed in served) or is_unanswered(entry))
    else:
        forget_flows(host, is_stale, is_unanswered)


def _plans_by_address(links: ChangedLinks, others: Mapping[Cidr, int]) -> dict[Cidr, tuple[LinkPlan, LinkPlan]]:
    """The old and the new plan for each container address of `links`, and for those of `others` in the same groups."""
    plans = {}
    for old, record in links:
        if record.link:
            for address in record.link.container:
                plans[address] = old, record.link
    plan_of_group = {new.group: new for _, new in plans.values()}
    for address, group in others.items():
        if group in plan_of_group and address not in plans:
            unchanged = replace(plan_of_group[group], container=(address,))
            plans[address] = unchanged, unchanged
    return plans


def _mapped_udp_ports(record: Record) -> set[int]:
    """The UDP ports of the host that are mapped to the record's container."""
    return {int(name.removeprefix("udp-")) for name in record.ports if name.startswith("udp-")}


def _may_have_stale_services(old: LinkPlan, new: LinkPlan) -> bool:
    """Whether an answered flow to a link's service may go to the wrong server: services changed, or one is UDP."""
    return old.services != new.services or any(service.protocol == "udp" for service in new.services)


def _is_outlived(flow: Flow, old: LinkPlan, new: LinkPlan) -> bool:
    """Whether a flow from or to a link's container uses a client, route or service target that the new plan lacks."""
    address, _ = flow.dialled
    if flow.client not in new.container:
        client_revoked = flow.client.is_within(old.clients) and not flow.client.is_within(new.clients)
        return address in new.container and client_revoked
    if address not in new.fixed:
        return address.is_within(old.routes) and not address.is_within(new.routes + new.host)
    targets = _service_targets(new, flow)
    if flow.server in targets:
        return False
    # A UDP client that began while the service's rule was missing would never get through.
    return flow.server in _service_targets(old, flow) or (bool(targets) and flow.protocol == "udp")


def _service_targets(plan: LinkPlan, flow: Flow) -> set[tuple[Cidr, int]]:
    """The addresses and ports to which the plan's services send the port and protocol that a flow dialled."""
    dialled = flow.dialled[1], flow.protocol
    return {
        (service.target, service.target_port)
        for service in plan.services
        if (service.port, service.protocol) == dialled
    }


def end_revoked_connections(host: Netns, links: ChangedLinks) -> None:
    """Reset the TCP connections from these links' containers to ports of the host that `allow` no longer has.

    Our rules drop their packets, but the guard passes all of an open connection's, so a reload would revive them.
    """
    changed = [record.link for old, record in links if record.link and record.link.allow not in (None, old.allow)]
    plans = {address: plan for plan in changed for address in plan.container}

    def end_if_revoked(flow: Flow) -> bool:
        """Reset a container's TCP connection to a port that its link no longer allows. Always returns False."""
        if flow.protocol == "tcp" and flow.client in plans and not _allows(plans[flow.client], flow):
            end_connection(host, flow.server, (flow.client, flow.client_port))
        return False  # The flow stays tracked, since the reset needs it on its way to the container.

    if plans:
        forget_flows(host, end_if_revoked, lambda entry: any(address.packed in entry for address in plans))


def _allows(plan: LinkPlan, flow: Flow) -> bool:
    """Whether `allow` or `services` has the port that a TCP connection dialled, or the one that it was sent to."""
    ports = (flow.dialled[1], flow.server[1])
    if any(first <= port <= last for first, last in policy.allowed_ports(plan, "tcp") for port in ports):
        return True
    return flow.dialled[0] in plan.fixed and bool(_service_targets(plan, flow))
