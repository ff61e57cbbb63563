"""CHECK: make the attachment as its ADD left it, and then judge. A runtime destroys a network that fails."""

from __future__ import annotations

from contextlib import suppress

from ..config.chains import Chain, Delegate
from ..context import Context, Request, new_record
from ..findings import Report
from ..host.netns import Netns
from ..host.rtnetlink import Rtnetlink
from ..known import plugins as known
from ..objects import ports
from ..objects.kind import PORTS, Difference, kinds
from ..objects.state import HostState, noting
from ..records.identity import gone_interfaces, is_recorded
from ..records.model import ATTACHED, Record
from ..repair import loopback
from ..repair.loop import add_to_report, as_finding, compare_and_write, exposure, link_kinds
from ..spec.addresses import Cidr
from ..spec.document import get, without
from ..spec.errors import INTERNAL, INVALID_NETNS, UNKNOWN_CONTAINER, CniError, DelegateError, Failures
from ..spec.results import InterfaceKey, Result
from ..spec.value import replace
from ..teardown.facts import State
from ..teardown.liveness import NetnsSearch
from . import false_alarms


def check(context: Context, request: Request) -> None:
    netns = request.open_netns()
    with context.locks.container(request.attachment.container_id):
        found = context.store.load(request.attachment)
        if not isinstance(found, Record):
            cause = found.msg if found else "there is no record"
        elif _is_superseded(request, found, netns):
            cause = "the record is from an earlier life of this container"
        else:
            _check_recorded(context, request, found, netns)
            return
        context.log.warning(f"{cause}; checking {request.attachment.ifname} alone")
        _check_unrecorded(context, request)


def _is_superseded(request: Request, record: Record, netns: Netns | None) -> bool:
    if not netns or is_recorded(record, netns):
        return False
    previous, ifname = request.previous(), request.attachment.ifname
    return bool(previous and (listed := previous.interface(ifname)) and listed.mac == netns.mac(ifname))


def _check_unrecorded(context: Context, request: Request) -> None:
    """The container may be older than the wrapping, and Nomad destroys the netns if CHECK fails."""
    from ..teardown.observe import own_part  # Few containers lack a record.

    request.settings.delegate_problems.check()
    previous = request.previous()
    chains = tuple(
        replace(chain, result=previous and own_part(previous, chain, request))
        for chain in request.settings.chains
        if chain.ifname == request.attachment.ifname
    )
    _check_chains(context, new_record(context, request, chains, None), request.parameters.netns, None).check()


def _check_recorded(context: Context, request: Request, record: Record, netns: Netns | None) -> None:
    if record.state != ATTACHED:
        raise CniError(UNKNOWN_CONTAINER, f"{record.attachment} is not attached: its last ADD or DEL did not finish")
    if record.origin.netns and not (netns and is_recorded(record, netns)):
        raise CniError(
            INVALID_NETNS, f"{request.parameters.netns} is not the netns that {record.attachment} was added to"
        )
    # The stock plugins compare the path with the one in their result.
    recorded = Netns.open(record.origin.path)
    same = recorded and netns and recorded.inode == netns.inode
    final = None
    with suppress(CniError):  # The record is enough.
        final = request.previous()
    failures = _mend(context, record, netns) if netns else Failures()
    failures += _check_chains(context, record, record.origin.path if same else request.parameters.netns, final)
    failures.check()


def _mend(context: Context, record: Record, netns: Netns) -> Failures:
    """What can't be looked at is left to the delegates to judge."""
    report, refusal = Report(), exposure(context, record.attachment)
    if not refusal and gone_interfaces(record, netns):
        from ..repair import masters  # As a rule they are all there.

        record, found = masters.restore(context, record, netns, dry_run=False)
        add_to_report(report, "", [one for one in found if not one.obstacle])
        if record.link and masters.is_cut(context.host, record, lambda: netns):
            return Failures([CniError(INTERNAL, f"hostLink: it is down while {record.primary} is gone")])
    if NetnsSearch(context).look(record, netns.path).state != State.LIVE:
        return Failures([CniError(INTERNAL, "hostLink: the container's interfaces are gone")] if record.link else [])
    if refusal:
        context.log.warning(refusal.message)
        return Failures()
    loopback.mend(context, [record], report, dry_run=False)
    live = [(record, lambda: netns)]
    of_link, of_plugins = list[Difference](), list[Difference]()
    for chosen, own in ((link_kinds(live), of_link), (list(kinds().values()), of_plugins)):
        with noting(own, Difference("", record=record)):
            own.extend(compare_and_write(HostState(context, live, whole=False), chosen))
    add_to_report(report, str(record.attachment), of_link + of_plugins)
    for line in (*map(" ".join, report.changed), *(one.message for one in report.findings)):
        context.log.warning(line)
    if record.link and (record.link.is_outdated or not context.runner.which("nft")):
        of_link = []  # It works as an earlier release made it, and a new ADD might not.
    known_missing = (one for one in of_plugins if one.obstacle and one.parts)
    return Failures(
        [
            *(one.error or CniError(INTERNAL, f"hostLink: {one.what}") for one in of_link if one.obstacle),
            *(CniError(INTERNAL, as_finding(one, record.attachment).message) for one in known_missing),
        ]
    )


def _check_chains(context: Context, record: Record, path: str, final: Result | None) -> Failures:
    failures = Failures()
    for chain in (_as_left(chain, record.result, final) for chain in record.chains if chain.delegates):
        own_interface = chain.ifname == record.attachment.ifname  # No other gets the MAC in CNI_ARGS.
        shown = false_alarms.as_the_kernel_shows_it(chain, context.host, record.cni_args if own_interface else "")
        for delegate in shown.delegates:
            with failures:
                _check_delegate(context, record, shown, delegate, path)
    return failures


def _check_delegate(context: Context, record: Record, chain: Chain, delegate: Delegate, path: str) -> None:
    try:
        context.delegates(record).call("CHECK", delegate, chain, path)
    except DelegateError as error:
        corrected = false_alarms.corrected(delegate, chain, error.said, context.host, path)
        if corrected and corrected.config != delegate.config:
            _check_delegate(context, record, chain, corrected, path)
        elif not _is_false_alarm(context, record, chain, delegate, path, error.said):
            raise


def _is_false_alarm(context: Context, record: Record, chain: Chain, delegate: Delegate, path: str, said: str) -> bool:
    """Where a stock plugin is known to look in the wrong place, we look for ourselves."""
    # Other plugins share the stock ones' code for routes, but may also check routes that we know nothing of.
    if known.error_says(said, known.ROUTE_NOT_IN_MAIN) and (delegate.is_stock or chain.moves_routes):
        netns = Netns.open(path)
        return netns is not None and _has_only_moved_routes(netns, chain)
    if known.error_says(said, known.PORTS_UNCHECKED) and delegate.has(known.MAPS_PORTS):
        state = HostState(context, [(replace(record, chains=(chain,)), lambda: None)], whole=False)
        wanted = state.wanted(kinds()[PORTS])  # None, if they couldn't be worked out.
        return bool(wanted) and not any(ports.lacking(one, state) for one in wanted)
    if false_alarms.can_never_pass(delegate, said):
        netns = Netns.open(path)
        if not netns or not netns.index(chain.ifname):
            return False
        return not delegate.bridge or false_alarms.is_plugged_in(chain, delegate.bridge, context.host)
    return False


def _as_left(chain: Chain, ours: Result | None, final: Result | None) -> Chain:
    """A chain as its delegates should find it now. `ours` is our whole result, and `final` that of the whole list."""
    delegates = list(chain.delegates)
    for number, delegate in enumerate(delegates):
        if delegate.has(known.MAPS_PORTS) and delegate.backend == known.NFTABLES:  # Or it would choose anew.
            config = {**without(delegate.config, ["backend"]), "backend": delegate.backend}
            delegates[number] = replace(delegate, config=config)
        tuned = [mtu for one in delegates[number + 1 :] if one.has(known.TUNES) and (mtu := get(one.config, "mtu"))]
        if tuned and delegate.has(known.CHECKS_MTU) and get(delegate.config, "mtu"):
            delegates[number] = replace(delegate, config={**without(delegate.config, ["mtu"]), "mtu": tuned[-1]})
    result = chain.result
    if result and ours and final:
        result = _with_changes(_with_macs(result, final), ours, final, (chain.ifname, True))
    return replace(chain, delegates=tuple(delegates), result=result)


def _with_macs(own: Result, final: Result) -> Result:
    macs = {item.key: item.mac for item in final.interfaces if item.mac}
    interfaces = (
        replace(item, fields={**item.fields, "mac": macs[item.key]}) if item.mac and item.key in macs else item
        for item in own.interfaces
    )
    return replace(own, interfaces=tuple(interfaces))


def _with_changes(own: Result, ours: Result, final: Result, key: InterfaceKey) -> Result:
    """Less the addresses and routes that the final result has lost, and with what it has gained."""
    from_router = ours.ips - own.ips
    addresses = [
        address for address in final.addresses if address.interface == key and address.cidr.ip not in from_router
    ]
    if not {address.cidr for address in addresses} & {address.cidr for address in own.addresses}:
        return own  # We left this chain's addresses and routes out ourselves.
    listed = {item.key for item in ours.interfaces}
    theirs = _targets(ours) - _targets(own)
    return replace(
        own,
        interfaces=(*own.interfaces, *(item for item in final.interfaces if item.key not in listed)),
        addresses=(*addresses, *(address for address in own.addresses if address.interface != key)),
        routes=tuple(route for route in final.routes if (route.destination, route.gateway) not in theirs),
    )


def _targets(result: Result) -> set[tuple[Cidr, Cidr | None]]:
    return {(route.destination, route.gateway) for route in result.routes}


def _has_only_moved_routes(netns: Netns, chain: Chain) -> bool:
    """Whether the interface has its addresses, and each of its routes in a table that some rule leads to."""
    netlink, index, result = Rtnetlink(netns), netns.index(chain.ifname) or 0, chain.result or Result()
    if not {(index, address.alone) for address in chain.addresses} <= set(netlink.addresses()):
        return False
    if chain.has(known.LOSES_ROUTES):
        return True
    tables = {(rule.version, rule.table) for rule, _ in netlink.routing_rules() if rule.table}
    tables |= {(route.destination.version, route.table) for route in result.routes}
    found = [route for table in tables for route in netlink.routes(*table).get(index, ())]
    present = {(route.destination, gateway) for route in found for gateway in (route.gateway, None)}
    wanted = [(address, None) for address in chain.addresses] + [(r.destination, r.gateway) for r in result.routes]
    return all((destination.network, gateway) in present for destination, gateway in wanted)
