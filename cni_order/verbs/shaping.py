"""ADD's step "order": from the chains' results to the one that the runtime gets.

`ordering` does the merging and sorting, and is pure. This adds what takes the config or a look at the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..config.chains import Chain
from ..config.conflicts import default_route_conflicts
from ..config.settings import Primary
from ..context import Context, Request
from ..host.netns import Netns
from ..known import plugins as known
from ..ordering import Ordered, carried_over, order, with_bridge_first, with_new_secondaries_last
from ..spec.document import Json, get, without
from ..spec.errors import Failures
from ..spec.results import Result
from ..spec.value import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..records.link import LinkPlan


def order_results(
    context: Context, request: Request, chains: Sequence[Chain], netns: Netns | None, previous: Result | None
) -> Ordered:
    """Merge the chains' results and the prevResult, with the primary interface first.

    It raises if two chains have a default route that clashes. With `slaac`, it waits for a router's addresses.
    """
    if len(chains) > 1:
        Failures(default_route_conflicts(chains)).check()
    parts = [chain.result for chain in chains if chain.result]
    if previous and chains[0].delegates:
        parts.insert(1, carried_over(previous, parts[0]))
    if request.settings.slaac:
        from .slaac import with_slaac_addresses  # Few networks ask for it.

        parts = with_slaac_addresses(context, request, parts, netns)
    return order(parts, request.settings.primary, request.attachment.ifname)


def with_earlier_result(result: Result, earlier: Result, ifname: str, host: Netns, netns: Netns | None) -> Result:
    """A delegate's result with its prevResult merged back in, since one before version 0.3.0 can't pass it all on."""
    merged = order([result, carried_over(earlier, result)], Primary(), ifname).full
    return with_bridge_first(merged, _bridge_of(host, netns, ifname, merged))


def with_dns(ordered: Ordered, configured: Json | None, link: LinkPlan | None) -> Ordered:
    """The merged result with the config's `dns`, and with the host link's name servers unless the config lists some."""
    dns = configured
    if link and link.dns and not get(configured, "nameservers"):
        version = link.dns_services[0].target.version
        nameservers = [address.ip for address in link.fixed if address.version == version]
        base = configured or get(ordered.full.fields, "dns") or {}
        dns = {**without(base, ["nameservers"]), "nameservers": nameservers}
    if not dns:
        return ordered
    return replace(
        ordered,
        full=replace(ordered.full, fields={**ordered.full.fields, "dns": dns}),
        primary_only=replace(ordered.primary_only, fields={**ordered.primary_only.fields, "dns": dns}),
    )


def result_for_runtime(
    context: Context, request: Request, ordered: Ordered, netns: Netns | None, previous: Result | None
) -> Result:
    """The result that ADD prints: the addresses to be reported, and the interfaces as later plugins expect them.

    It warns of each reported secondary interface that a runtime would take for the primary.
    """
    report_secondaries = request.settings.report_secondaries
    result = ordered.full if report_secondaries else ordered.primary_only
    result = result.confirmed(lambda ifname: netns.mac(ifname) if netns else None)
    result = with_new_secondaries_last(result, previous)
    result = with_bridge_first(result, _bridge_of(context.host, netns, ordered.primary_name, result))
    if report_secondaries:
        for ifname in ordered.sorting_before_primary:
            context.log.warning(
                f"{ifname} sorts before {ordered.primary_name}, so Nomad and podman will report its address"
            )
    return result


def _bridge_of(host: Netns, netns: Netns | None, ifname: str | None, result: Result) -> str | None:
    """The name of the bridge that a container's veth is plugged into, or None. None too if `result` can't list it."""
    if not netns or not ifname or not netns.index(ifname):
        return None
    if all(map(known.is_stock_veth, result.names_on_host)):
        return None
    from ..host.rtnetlink import Rtnetlink  # `Delegation` loaded it while the first delegate ran.

    container_end = Rtnetlink(netns).link(ifname)
    if not container_end or not container_end.leads_to:
        return None
    peer_name = host.name(container_end.leads_to[1])
    host_end = Rtnetlink(host).link(peer_name) if peer_name else None
    if not host_end or not host_end.master:
        return None
    return host.name(host_end.master)
