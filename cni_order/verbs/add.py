"""ADD: admit, record, delegate, order, link, finish.

`add` checks the call, takes the locks and admits it. `_attempt` does the other five steps, and undoes them if one
fails. `_attach` makes another attempt if the type of the error says that one may succeed.
"""

from __future__ import annotations

import time
from contextlib import AbstractContextManager, ExitStack, nullcontext

from ..config.chains import Chain
from ..config.conflicts import conflicts
from ..context import Context, Request, new_record
from ..host.netns import Netns, uptime
from ..known.runtimes import is_podman
from ..ordering import Ordered, addressed_interfaces
from ..records.model import ATTACHED, Record
from ..spec.document import get
from ..spec.errors import INVALID_CONFIG, INVALID_NETNS, CniError, DirectRulesError, Failures, as_cni_error
from ..spec.results import Result
from ..spec.value import replace
from . import shaping
from .admission import admit, require_plugins
from .delegation import ChainFailure, ChoiceRefused, Delegation, UnwrappedAddressClash
from .draft import Draft
from .lans import lan_interfaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..host.background import Task
    from .probing import Probe

_MOST_REFUSED_CHOICES = 3


def add(context: Context, request: Request) -> Result:
    """Attach the container to the network, and return the result for the runtime."""
    settings = request.settings
    settings.problems.check()
    Failures(conflicts(settings.chains)).check()
    if settings.workloads:
        from . import workloads  # Most networks have none.

        request = workloads.with_entry_applied(request)
    previous = request.previous()
    netns = request.open_netns()
    chains = _chains_to_run(request, previous)
    from_podman = is_podman(request.parameters.args)
    if from_podman:
        from . import podman  # No other runtime needs it.

        podman.refuse_dropped_capabilities(chains, request)
        chains = podman.with_ips_passed_on(chains, request)
    require_plugins(context, chains)
    if settings.host_link and (not netns or netns.is_own):
        raise CniError(INVALID_NETNS, f"hostLink: CNI_NETNS {request.parameters.netns} is not a container's netns")

    with ExitStack() as locks:
        # The reservation's lock comes first, since the ADD that has it may wait for the lock of its holder's container.
        if request.reserved:
            locks.enter_context(context.locks.named(f"the reservation of {name}" for name in request.reserved))
        locks.enter_context(context.locks.container(request.attachment.container_id))
        old_ips = admit(context, request, chains, netns, previous)
        if request.reserved:
            workloads.free_reservation(context, request)
        ordered, record = _attach(context, request, chains, netns, previous, old_ips)
        _guard_host_loopback(context, record)
        if netns:
            _keep_off_earlier_links(context, record, netns)
        if old_ips:
            context.store.forget_former(request.attachment)

    result = shaping.result_for_runtime(context, request, ordered, netns, previous)
    if from_podman and not settings.report_secondaries:
        return podman.without_secondary_interfaces(result, record)
    return result


def _chains_to_run(request: Request, previous: Result | None) -> tuple[Chain, ...]:
    """The configured chains, with the prevResult as the start of the chain of CNI_IFNAME.

    In chained mode there is only that chain, and it has no delegates.
    """
    attachment, settings = request.attachment, request.settings
    if previous is None:
        if settings.chained:
            raise CniError(
                INVALID_CONFIG, 'there is no prevResult and no "delegates"; add delegates, or put cni-order last'
            )
        return settings.chains
    chains = list(settings.chains)
    if not chains or chains[0].ifname != attachment.ifname:
        chains.insert(0, Chain(attachment.ifname, attachment.network))
    chains[0] = replace(chains[0], result=previous)
    return tuple(
        replace(chain, inherited=not chain.delegates or previous.interface(chain.ifname) is not None)
        for chain in chains
    )


def _attach(
    context: Context,
    request: Request,
    chains: tuple[Chain, ...],
    netns: Netns | None,
    previous: Result | None,
    old_ips: frozenset[str],
) -> tuple[Ordered, Record]:
    """Make attempts until one succeeds, and return its merged result and its record.

    The first asks for `old_ips`, which the attachment had before. There is another attempt without them if they can't
    be had, without direct rules if those can't be written, whenever a dead container has been cleared away, and if
    host-local can't give the address, or from the ranges, that we have chosen. After such a refusal it is shown its
    whole pool, and after the third the LAN is no longer asked.
    """
    chains_with_old_ips = None
    if old_ips and not (request.requested_ips or request.reserved):
        chains_with_old_ips = _asking_for_old_ips(context, request, chains, old_ips)
    reason_to_run_plugins = None if request.settings.direct_rules else '"directRules" is false'
    reclaimer = None
    refused_choices = 0
    while True:
        draft = Draft(context, new_record(context, request, chains_with_old_ips or chains, netns), netns)
        chosen_ips = old_ips if chains_with_old_ips else frozenset(request.reserved)
        delegation = Delegation(
            context, request, draft, chosen_ips, reason_to_run_plugins, whole_pools=refused_choices > 0
        )
        try:
            with _probe(context, request, draft.record.chains) as probe:
                ordered = _attempt(context, request, draft, delegation, probe, previous)
            return ordered, draft.record
        except ChoiceRefused as refusal:
            refused_choices += 1
            if chains_with_old_ips:
                chains_with_old_ips = None
            elif refused_choices >= _MOST_REFUSED_CHOICES:
                context.log.warning(f"starting again, without asking the LAN who has the address: {refusal.msg}")
                request = replace(request, settings=replace(request.settings, probe_seconds=0))
        except DirectRulesError as error:
            reason_to_run_plugins = f"cni-order has just failed to write them: {error.msg}"
            context.log.warning(f"starting again, and leaving the rules to the plugins: {error.msg}")
        except UnwrappedAddressClash:
            if not chains_with_old_ips:
                raise
            chains_with_old_ips = None
        except ChainFailure as failure:
            if chains_with_old_ips:
                chains_with_old_ips = None
                continue
            from .reclaim import Reclaimer  # Few ADDs fail, and it loads the teardown.

            reclaimer = reclaimer or Reclaimer(context, request)
            if not reclaimer.make_room(failure):
                raise


def _asking_for_old_ips(
    context: Context, request: Request, chains: tuple[Chain, ...], old_ips: frozenset[str]
) -> tuple[Chain, ...]:
    """The chains, with host-local asked for those of `old_ips` that no other machine has taken meanwhile."""
    from .earlier_add import asking_for_old_ips  # Most attachments are new.

    with _probe(context, request, chains) as probe:
        return asking_for_old_ips(chains, probe.without_rivals(old_ips) if probe else old_ips)


def _probe(context: Context, request: Request, chains: tuple[Chain, ...]) -> AbstractContextManager[Probe | None]:
    """A context that gives a probe of the chains' LANs, or None if they are on none or `probe` is 0."""
    if not request.settings.probe_seconds or not (interfaces := lan_interfaces(context.host, chains)):
        return nullcontext()
    from .probing import probing  # Many networks touch no LAN.

    return probing(context, request, chains, interfaces)


def _attempt(
    context: Context,
    request: Request,
    draft: Draft,
    delegation: Delegation,
    probe: Probe | None,
    previous: Result | None,
) -> Ordered:
    """Record, delegate, order, link and finish, and return the merged result. If a step fails, undo them all.

    If the undoing fails too, the error is a plain CniError, so that no further attempt is made.
    """
    settings = request.settings
    if any(chain.inherited for chain in draft.record.chains):
        from .earlier_ports import with_earlier_ports  # As a rule no plugin stands before us.

        draft.record = with_earlier_ports(context, draft.record)
    if draft.record.chained:
        return _attempt_chained(context, request, draft, previous)

    context.store.save(draft.record)  # From here on, a DEL can undo whatever happens.
    try:
        draft.claim(draft.record.reservations)
        draft.settle_clashes(draft.record.ports | request.requested_ips)
        delegation.run_chains(probe.choose() if probe else {})
        ordered = shaping.order_results(context, request, draft.record.chains, draft.netns, previous)
        if settings.workloads:
            from .workloads import require_reservation_given  # Most networks have none.

            require_reservation_given(request, ordered, draft.netns)
        if settings.open_ports and draft.record.ports:
            from .open_ports import open_ports  # Few networks ask for it.

            draft.save()
            open_ports(context, draft.record, draft.netns)
        forgetting_flows = None
        if settings.host_link:
            ordered, forgetting_flows = _link(context, request, draft, ordered)
        ordered = shaping.with_dns(ordered, settings.dns, draft.record.link)
        _finish(context, draft, ordered)
        if forgetting_flows:
            forgetting_flows.wait()
    except Exception as cause:
        error = as_cni_error(cause)
        if failures := draft.roll_back():
            message = f"{error.msg}; undoing the ADD failed too: {failures[0].msg}"
            raise CniError(error.code, message, error.details).caused_like(error) from cause
        raise error from cause
    return ordered


def _attempt_chained(context: Context, request: Request, draft: Draft, previous: Result | None) -> Ordered:
    """Order and record the prevResult, in chained mode. Nothing is made, so there is nothing to undo."""
    ordered = shaping.order_results(context, request, draft.record.chains, draft.netns, previous)
    ordered = shaping.with_dns(ordered, request.settings.dns, draft.record.link)
    _finish(context, draft, ordered)
    draft.settle_clashes(draft.record.ports | draft.record.ips)
    return ordered


def _link(context: Context, request: Request, draft: Draft, ordered: Ordered) -> tuple[Ordered, Task]:
    """Plan the host link, save that plan, and make the link.

    Returns the merged result with the link in it, and the task that forgets the flows from before the link.
    """
    from ..hostlink import creation  # `Delegation` loaded it while the first delegate ran.

    wanted = request.settings.host_link
    assert wanted and draft.netns
    plan = creation.plan_link(context, draft.record, wanted, ordered, draft.netns)
    draft.record = replace(draft.record, link=plan)
    draft.save()
    plan, ordered, forgetting_flows = creation.create(context, draft.record, ordered, draft.netns)
    draft.record = replace(draft.record, link=plan)
    return ordered, forgetting_flows


def _finish(context: Context, draft: Draft, ordered: Ordered) -> None:
    """Announce the container's addresses, and save the record as `attached`, with the merged result."""
    if draft.netns:
        _announce_addresses(context, draft.netns, ordered.full)
    draft.record = replace(
        draft.record,
        state=ATTACHED,
        finished=time.time(),
        finished_uptime=uptime(),
        result=ordered.full,
        primary=ordered.primary_name,
        reason=ordered.reason,
    )
    draft.save()


def _announce_addresses(context: Context, netns: Netns, result: Result) -> None:
    """Tell the neighbours of each of the container's interfaces about its addresses. A failure is only logged."""
    from ..host.lan import announce  # `Delegation` loaded it while the first delegate ran.

    for ifname in addressed_interfaces(result):
        try:
            announce(netns, ifname, result.addresses_of(ifname))
        except (OSError, CniError) as error:
            context.log.info(f"can't announce the addresses of {ifname}: {error}")


def _keep_off_earlier_links(context: Context, record: Record, netns: Netns) -> None:
    """Keep the new interfaces' traffic off any host links that the container had before. A failure is only logged."""
    if set(netns.names()) <= {"lo", *record.ifnames}:
        return
    for sibling in context.store.of_container(record.attachment.container_id):
        if isinstance(sibling, Record) and sibling.link and sibling.attachment != record.attachment:
            from ..hostlink.creation import add_detours  # Few containers have a link from another network.

            try:
                add_detours(context, sibling, netns)
            except (CniError, OSError) as error:
                context.log.warning(
                    f"{sibling.link.ifname} may capture this network's replies: {as_cni_error(error).msg}"
                )


def _guard_host_loopback(context: Context, record: Record) -> None:
    """Keep other machines and containers from the host's 127.0.0.1, which portmap's `route_localnet` exposes.

    Every ADD does so, as a portmap may come after us in the conflist. A failure fails no ADD: `doctor` reports it.
    """
    from ..host import loopback  # `Delegation` loaded it while the first delegate ran.

    loopback.shut(context.host)
    if any(get(mapping, "hostIP") for mapping in record.port_mappings):
        from ..live import loopback_ports  # Few host ports are bound to one address.

        try:
            if loopback_ports.is_lacking(context, [record]):
                loopback_ports.write(context)
        except CniError as error:
            context.log.warning(f"the bridge's other ports may reach a host port on the loopback: {error.msg}")
