"""ADD: admit, record, run the chains, order their results, link to the host, record again."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial

from ..config.chains import Chain, Delegate, LentDevice, who_wrote_rules
from ..config.conflicts import conflicts, default_route_conflicts
from ..config.settings import Primary
from ..context import Context, Request, new_record
from ..host.netns import Netns, uptime
from ..known import plugins as known
from ..known.runtimes import PODMANS_CAPABILITIES, is_podman
from ..ordering import Ordered, behind_previous, carried_over, order, with_bridge_first
from ..records.model import ATTACHED, Record
from ..spec import versions
from ..spec.document import get, without
from ..spec.errors import (
    INVALID_CONFIG,
    INVALID_NETNS,
    TRY_AGAIN_LATER,
    CniError,
    ConfigError,
    DelegateError,
    DirectRulesError,
    Failures,
    as_cni_error,
)
from ..spec.parameters import is_ifname
from ..spec.results import Address, Result
from ..spec.value import replace
from .admission import admit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..delegates import Delegates
    from .direct_rules import DirectRules

_ROUTERS_TIME = 5  # Seconds.


def add(context: Context, request: Request) -> Result:
    settings = request.settings
    settings.problems.check()
    Failures(conflicts(settings.chains)).check()
    if settings.workloads:
        from . import workloads  # Most networks have none.

        request = workloads.tailored(request)
    previous, netns = request.previous(), request.open_netns()
    chains = _chains(request, previous)
    from_podman = is_podman(request.parameters.args)
    if from_podman:
        _refuse_dropped_capabilities(chains, request)
        chains = _with_podmans_ips(chains, request)
    for delegate in (delegate for chain in chains for delegate in chain.delegates):
        context.delegates().require(delegate)
    if any(chain.has(known.NEEDS_DAEMON) for chain in chains):
        from ..host.installed import absent_daemon  # Few networks use dhcp.

        if absent := absent_daemon(chains):  # Without it the ADD would fail halfway, and couldn't be undone.
            raise CniError(TRY_AGAIN_LATER, f"{absent}; start it with: dhcp daemon")
    if settings.host_link and (not netns or netns.is_own):
        raise CniError(INVALID_NETNS, f"hostLink: CNI_NETNS {request.parameters.netns} is not a container's netns")
    # In this order, since the ADD that has a reservation's lock may wait for its holder's.
    turn = context.locks.named(f"the reservation of {name}" for name in request.reserved)
    with turn if request.reserved else nullcontext(), context.locks.container(request.attachment.container_id):
        former = admit(context, request, chains, netns, previous)
        if request.reserved:
            workloads.take_over(context, request)
        ordered, record = _attach(context, request, chains, netns, previous, former)
        _shut_loopback(context, record)
        if former:
            context.store.forget_former(request.attachment)
    result = ordered.full if settings.report_secondaries else ordered.primary_only
    result = behind_previous(result.confirmed(lambda name: netns.mac(name) if netns else None), previous)
    result = with_bridge_first(result, _bridge_of(context.host, netns, record.primary, result))
    if not settings.report_secondaries:
        return _as_podman_needs(result, record) if from_podman else result
    for name in ordered.outranking:
        context.log.warning(f"{name} sorts before {record.primary}, so Nomad and podman will report its address")
    return result


def _shut_loopback(context: Context, record: Record) -> None:
    """Every ADD does so, as a portmap may come after us in the conflist. It fails no ADD: `doctor` tells of it."""
    from ..host import loopback  # It has loaded while the first delegate ran.

    loopback.shut(context.host)
    if any(get(mapping, "hostIP") for mapping in record.port_mappings):
        from ..objects import loopback_ports  # Few host ports are bound to one address.

        try:
            if loopback_ports.is_lacking(context, [record]):
                loopback_ports.write(context)
        except CniError as error:
            context.log.warning(f"the bridge's other ports may reach a host port on the loopback: {error.msg}")


def _attach(
    context: Context,
    request: Request,
    chains: tuple[Chain, ...],
    netns: Netns | None,
    previous: Result | None,
    former: frozenset[str],
) -> tuple[Ordered, Record]:
    """An attempt that fails is undone. There is another if its cause has been removed, or it asked for `former`."""
    wishing = None
    if former and not (request.requested_ips or request.reserved):
        from .reclaim import asking_for

        wishing = asking_for(chains, former)
    reclaimer, objection = None, "" if request.settings.direct_rules else '"directRules" is false'
    while True:
        adding = _Adding(context, request, new_record(context, request, wishing or chains, netns), netns, previous)
        adding.objection = objection
        adding.dictated = former if wishing else frozenset(request.reserved)
        try:
            return adding.run(), adding.record
        except DirectRulesError as error:
            objection = f"cni-order has just failed to write them: {error.msg}"
            context.log.warning(f"starting again, and leaving the rules to the plugins: {error.msg}")
        except CniError:
            if wishing and (adding.shortage or adding.met_cached):
                wishing = None
                continue
            if not adding.shortage:
                raise
            from .reclaim import Reclaimer

            reclaimer = reclaimer or Reclaimer(context, request)
            if not reclaimer.free_one(*adding.shortage):
                raise


def _chains(request: Request, previous: Result | None) -> tuple[Chain, ...]:
    """The configured chains. A prevResult starts that of CNI_IFNAME, which in chained mode is all there is."""
    attachment, settings = request.attachment, request.settings
    if settings.chained and previous is None:
        raise CniError(
            INVALID_CONFIG, 'there is no prevResult and no "delegates"; add delegates, or put cni-order last'
        )
    if previous is None:
        return settings.chains
    chains = list(settings.chains)
    if not chains or chains[0].ifname != attachment.ifname:
        chains.insert(0, Chain(attachment.ifname, attachment.network))
    chains[0] = replace(chains[0], result=previous)
    return tuple(
        replace(chain, inherited=not chain.delegates or previous.interface(chain.ifname) is not None)
        for chain in chains
    )


class _Adding:
    """An ADD under way. `record` is always what would have to be undone."""

    def __init__(
        self, context: Context, request: Request, record: Record, netns: Netns | None, previous: Result | None
    ) -> None:
        self._context = context
        self._request = request
        self._netns = netns
        self._previous = previous
        self._claimed: frozenset[str] = frozenset()
        self._met: set[str] = set()
        self._direct_rules: DirectRules | None = None
        self.objection = ""  # Why the plugins must write all their rules themselves.
        self.dictated: frozenset[str] = frozenset()  # The addresses that we, not host-local, have chosen.
        self.shortage: tuple[Chain, bool] | None = None  # The chain that failed, and whether for want of an address.
        self.met_cached = False  # It was refused an unwrapped container's address.
        self.record = record

    def run(self) -> Ordered:
        if any(chain.inherited for chain in self.record.chains):
            from .earlier_ports import with_earlier_ports  # As a rule no plugin stands before us.

            self.record = with_earlier_ports(self._context, self.record)
        if self.record.chained:
            return self._note_previous()
        self._context.store.save(self.record)
        try:
            self._claim(self.record.reservations)
            self._settle_claims(self.record.ports | self._request.requested_ips)
            self._run_chains()
            ordered = self._order()
            if self._request.settings.workloads:
                from .workloads import confirm

                confirm(self._request, ordered, self._netns)
            if self._request.settings.open_ports and self.record.ports:
                from ..objects.openports import open_ports

                self._save()
                open_ports(self._context, self.record)
            if self._request.settings.host_link:
                ordered = self._link(ordered)
            self._finish(ordered := self._with_dns(ordered))
        except Exception as cause:
            raise self._roll_back(as_cni_error(cause)) from cause
        return ordered

    def _note_previous(self) -> Ordered:
        """Chained mode. We make nothing, so there is nothing to undo and one write is enough."""
        ordered = self._with_dns(self._order())
        self._finish(ordered)
        self._settle_claims(self.record.ports | self.record.ips)
        return ordered

    def _settle_claims(self, wanted: frozenset[str]) -> None:
        """Unless another attachment has claimed one of these addresses or ports, no record is read."""
        wanted -= self._met
        self._met |= wanted & self.record.ips  # One that was only asked for is met again when it has been given.
        claimants = self._context.store.claimants(*wanted, but=self.record.attachment)
        if holders := [found for found in claimants if isinstance(found, Record)]:
            from .reclaim import settle_claims

            if self.record.ips - self._claimed:  # Or the census would take our address for the holder's.
                self._save()
            settle_claims(self._context, self.record, holders, wanted)

    def _run_chains(self) -> None:
        later = ["host.lan", "host.loopback", "records.cache"]
        if self._request.settings.host_link:
            later.append("hostlink.lifecycle")
        # These load while the first delegate runs.
        self._context.runner.meanwhile += (partial(__import__, f"cni_order.{name}") for name in later)
        if not self.objection and any(one.rules for chain in self.record.chains for one in chain.delegates):
            from .direct_rules import DirectRules  # Many networks have no such rules.

            self._direct_rules = DirectRules(self._context, self.record, self._save)
        for number, chain in enumerate(self.record.chains):
            for _ in chain.delegates:
                self._run_next(number)
        if self._direct_rules:
            self._direct_rules.write()

    def _run_next(self, number: int) -> None:
        chains = list(self.record.chains)
        chain = chains[number]
        steps = list(chain.delegates)
        with self._keeping_place_in_pool(steps[chain.added], chain):
            steps[chain.added], result = self._by_either_way(steps[chain.added], chain)
        if (done := steps[chain.added]).reason:
            self._context.log.debug(
                f"{done.path} ({done.type} on {chain.ifname}): {who_wrote_rules(done.direct, done.reason)}"
            )
        if chain.result and not versions.at_least(steps[chain.added].version, "0.3.0"):  # It can't pass all on.
            result = order([result, carried_over(chain.result, result)], Primary(), chain.ifname).full
            result = with_bridge_first(result, _bridge_of(self._context.host, self._netns, chain.ifname, result))
        chains[number] = replace(chain, delegates=tuple(steps), added=chain.added + 1, result=result)
        if done.has(known.TAKES_A_DEVICE) and self._netns:
            chains[number] = replace(chains[number], device=_lent_device(self._netns, chain.ifname))
        self.record = replace(self.record, chains=tuple(chains))
        self._refuse_cached(chains[number], result.ips - chain.ips)
        self._settle_claims(self.record.ips)

    def _keeping_place_in_pool(self, delegate: Delegate, chain: Chain) -> AbstractContextManager[None]:
        if not self.dictated or not delegate.has(known.LEASES_IN_FILES):
            return nullcontext()
        from ..objects.leases import keeping_place_in_pool  # Most addresses are host-local's own choice.
        from ..objects.owner import lease_folder

        return keeping_place_in_pool(lease_folder(chain), self.dictated, self._context.timeout)

    def _refuse_cached(self, chain: Chain, ips: frozenset[str]) -> None:
        """An unwrapped container claims no address."""
        if not ips or not chain.has(known.LEASES_IN_FILES):
            return
        from ..records.cache import having

        for entry in having(ips, self.record.attachment.network, self._context.store):
            from .reclaim import cached_duplicate

            if error := cached_duplicate(self._context, self.record, entry):
                # Undoing a delegate that has not run would take the rules that name the other's address.
                ran = tuple(replace(one, delegates=one.delegates[: one.added]) for one in self.record.chains)
                self.record = replace(self.record, chains=tuple(one for one in ran if one.delegates))
                self.met_cached = True
                raise error

    def _by_either_way(self, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
        if not delegate.rules:
            if self._direct_rules and not delegate.is_stock:
                self._direct_rules.write()
            return self._call(chain, delegate)
        if not self._direct_rules:
            return self._call(chain, replace(delegate, reason=self.objection))
        return self._direct_rules.add(delegate, chain, partial(self._call, chain))

    def _call(self, chain: Chain, delegate: Delegate) -> tuple[Delegate, Result]:
        # A teardown must know what may have run, and which addresses the next delegate may write rules for.
        if chain.ips or any(one.added for one in self.record.chains):
            self._save()
        try:
            if delegate.rules is known.MAPS_PORTS:
                from ..objects.localnet import add_portmap  # Many containers have no host port.

                delegate, result = add_portmap(self._context, self.record, delegate, chain)
            else:
                delegate, result = self._delegates.add(delegate, chain, self._request.parameters.netns)
        except DelegateError as error:
            self.shortage = chain, _may_lack_address(delegate, error.said)
            raise
        if delegate.rules in (known.MASQUERADES, known.MAPS_PORTS):
            delegate = replace(delegate, backend=self._backend_used(delegate, replace(chain, result=result)))
        return delegate, result

    def _backend_used(self, delegate: Delegate, chain: Chain) -> str:
        """The firewall back end in which a delegate has just written its rules."""
        from ..objects.backends import backend_in_use  # Most ADDs write direct rules, and run no such delegate.
        from ..objects.owner import owner_of

        owner = owner_of(self.record.attachment.container_id, chain)
        return backend_in_use(owner, delegate, self._context.host) or known.IPTABLES

    @cached_property
    def _delegates(self) -> Delegates:
        return self._context.delegates(self.record)

    def _order(self) -> Ordered:
        chains = self.record.chains
        if len(chains) > 1:
            Failures(default_route_conflicts(chains)).check()
        parts = [chain.result for chain in chains if chain.result]
        if self._previous and chains[0].delegates:
            parts.insert(1, carried_over(self._previous, parts[0]))
        in_order = partial(order, wanted=self._request.settings.primary, ifname=self._request.attachment.ifname)
        return in_order(self._with_routers_addresses(parts, in_order) if self._request.settings.slaac else parts)

    def _with_routers_addresses(self, parts: list[Result], in_order: Callable[[list[Result]], Ordered]) -> list[Result]:
        """They are in no chain's own result, since no plugin has leased them or written rules for them."""
        from ..host.lan import wait_for_router

        name = self._request.settings.primary.ifname or self._request.attachment.ifname
        with suppress(ConfigError):  # `primary.subnets` may be waiting for just these.
            name = (in_order(parts).primary or (name,))[0]
        known_already = {one.cidr.ip for part in parts for one in part.addresses}
        found = wait_for_router(self._netns, name, _ROUTERS_TIME) if self._netns else []
        if not found:
            self._context.log.warning(f"slaac: no router gave {name} an address within {_ROUTERS_TIME} seconds")
        new = tuple(
            Address(one, None, (name, True), {"address": str(one)}) for one in found if one.ip not in known_already
        )
        return [replace(part, addresses=part.addresses + new) if part.interface(name) else part for part in parts]

    def _with_dns(self, ordered: Ordered) -> Ordered:
        """The config's, and the link's own name server unless the config lists some."""
        given, link = self._request.settings.dns, self.record.link
        if link and link.dns and not get(given, "nameservers"):
            rest = without(given or get(ordered.full.fields, "dns") or {}, ["nameservers"])
            given = {
                **rest,
                "nameservers": [one.ip for one in link.fixed if one.version == link.dns_services[0].target.version],
            }
        if not given:
            return ordered
        full, primary_only = (
            replace(one, fields={**one.fields, "dns": given}) for one in (ordered.full, ordered.primary_only)
        )
        return replace(ordered, full=full, primary_only=primary_only)

    def _link(self, ordered: Ordered) -> Ordered:
        from ..hostlink import lifecycle

        wanted = self._request.settings.host_link
        assert wanted and self._netns
        self.record = replace(
            self.record, link=lifecycle.plan_link(self._context, self.record, wanted, ordered, self._netns)
        )
        self._save()
        plan, ordered = lifecycle.create(self._context, self.record, ordered, self._netns)
        self.record = replace(self.record, link=plan)
        return ordered

    def _finish(self, ordered: Ordered) -> None:
        self._announce(ordered.full)
        primary = ordered.primary and ordered.primary[0]
        self.record = replace(
            self.record,
            state=ATTACHED,
            finished=time.time(),
            finished_uptime=uptime(),
            result=ordered.full,
            primary=primary,
            reason=ordered.reason,
        )
        self._save()

    def _announce(self, result: Result) -> None:
        from ..host.lan import announce

        for name in dict.fromkeys(name for name, place in (a.interface for a in result.addresses) if place is True):
            try:
                if self._netns:
                    announce(self._netns, name, result.addresses_of(name))
            except (OSError, CniError) as error:
                self._context.log.info(f"can't announce the addresses of {name}: {error}")

    def _save(self) -> None:
        """An address is claimed only while the record on disk names it, so that no claim can be forgotten."""
        record = self.record
        results = filter(None, (record.result, *(chain.result for chain in record.chains)))
        on_host = (item.name for result in results for item in result.interfaces if not item.in_sandbox)
        inside, outside = (
            self._netns.identities(record.ifnames) if self._netns else {},
            self._context.host.identities(on_host),
        )
        self.record = replace(record, inside=inside, outside=outside)
        self._withdraw_dropped()
        self._context.store.save(self.record, lasting=record.state == ATTACHED)
        self._claim(record.claims)

    def _claim(self, names: frozenset[str]) -> None:
        if new := names - self._claimed:
            self._claimed |= new
            with self._context.locks.named(new):
                self._context.store.claim(self.record.attachment, new)

    def _withdraw_dropped(self) -> None:
        if dropped := self._claimed - self.record.claims:  # A delegate may discard its prevResult.
            with self._context.locks.named(dropped):
                self._context.store.withdraw(self.record.attachment, dropped)
            self._claimed -= dropped

    def _roll_back(self, cause: CniError) -> CniError:
        from ..teardown.execute import tear_down  # Few ADDs fail.
        from ..teardown.facts import Cause, Source, Target

        self.record, undoing = replace(self.record, chains=self.record.started_chains), Failures()
        with undoing:
            self._withdraw_dropped()
        with undoing:
            target = Target(
                self.record.attachment, Cause.ROLLBACK, Source.RECORD, self.record, netns=self._request.parameters.netns
            )
            undoing += tear_down(self._context, [target])[0].failures
        if not undoing:
            return cause
        self.shortage, self.met_cached = None, False
        return CniError(cause.code, f"{cause.msg}; undoing the ADD failed too: {undoing[0].msg}", cause.details)


def _may_lack_address(delegate: Delegate, said: str) -> bool:
    """Nobody knows how a third party's IPAM says so."""
    unknown = delegate.ipam_type and not known.is_stock(delegate.ipam_type)
    return known.error_says(said, known.NO_ADDRESS) or bool(unknown and not known.error_says(said, known.NO_INTERFACE))


def _lent_device(netns: Netns, ifname: str) -> LentDevice | None:
    """What host-device has just moved in, whose own name is in its alias. One with a DPDK driver has no interface."""
    from ..host.rtnetlink import Rtnetlink  # It is loaded while the first delegate runs.

    link = Rtnetlink(netns).link(ifname)
    return LentDevice(link.alias, physical=not link.kind) if link and is_ifname(link.alias) else None


def _bridge_of(host: Netns, netns: Netns | None, ifname: str | None, result: Result) -> str | None:
    """The bridge that a container's veth is plugged into. The kernel is asked only if the result may list it."""
    on_host = (item.name for item in result.interfaces if not item.in_sandbox)
    if not netns or not ifname or not netns.index(ifname) or all(map(known.is_stock_veth, on_host)):
        return None
    from ..host.rtnetlink import Rtnetlink  # It is loaded while the first delegate runs.

    inside = Rtnetlink(netns).link(ifname)
    if not inside or not inside.leads_to or not (peer := host.name(inside.leads_to[1])):
        return None
    host_end = Rtnetlink(host).link(peer)
    return host.name(host_end.master) if host_end and host_end.master else None


def _refuse_dropped_capabilities(chains: tuple[Chain, ...], request: Request) -> None:
    """When podman asks for an address and the first plugin lacks `ips`, it replaces all of its capabilities with that.

    The ports that the container publishes then never reach us, and nothing tells whether it has any.
    """
    if get(request.netconf, "capabilities") != {"ips": True}:
        return
    declared = {name for chain in chains for delegate in chain.delegates for name in delegate.capabilities}
    if lost := [name for name in PODMANS_CAPABILITIES if name in declared]:
        wanted = ", ".join(f'"{name}": true' for name in sorted({*declared, "ips"}))
        raise ConfigError(
            "capabilities",
            f'podman sends no {" or ".join(lost)}: on --ip and network reload it drops capabilities that lack "ips"',
            f'give cni-order "capabilities": {{{wanted}}}',
        )


def _with_podmans_ips(chains: tuple[Chain, ...], request: Request) -> tuple[Chain, ...]:
    """For `--ip` with `--ip6`, podman gives the first plugin the capability `ips` unasked. That is us now."""
    ips = get(request.netconf, "runtimeConfig", "ips")
    declared = any("ips" in d.capabilities for chain in chains for d in chain.delegates)
    if not ips or declared or not chains[0].delegates or chains[0].ifname != request.attachment.ifname:
        return chains
    first, *rest = chains[0].delegates
    config = {**first.config, "runtimeConfig": {**first.config.get("runtimeConfig", {}), "ips": ips}}
    return (replace(chains[0], delegates=(replace(first, config=config), *rest)), *chains[1:])


def _as_podman_needs(result: Result, record: Record) -> Result:
    """`podman network reload` picks a sandbox interface of the result at random, and ADDs again with its name."""
    made = set(record.ifnames) - {chain.ifname for chain in record.chains if chain.inherited}
    hidden = {(name, True) for name in made - {record.attachment.ifname, record.primary}}
    return replace(result, interfaces=tuple(item for item in result.interfaces if item.key not in hidden))
