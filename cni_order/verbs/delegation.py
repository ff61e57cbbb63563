"""ADD's step "delegate": running each chain's delegates in turn, and noting their results in the record.

A stock plugin that would only write firewall rules may not be run at all: see `direct_rules`. Its rules are then
queued, and written when a plugin that may look at them is about to run, or else at the end.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from ..config.chains import Chain, Delegate, LentDevice, declared_pools, who_wrote_rules
from ..context import Context, Request
from ..host.netns import Netns
from ..known import plugins as known
from ..spec import versions
from ..spec.document import without
from ..spec.errors import INVALID_CONFIG, CniError, DelegateError
from ..spec.parameters import is_ifname
from ..spec.results import Result
from ..spec.value import replace
from .draft import Draft
from .shaping import with_earlier_result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..delegates import Delegates
    from .direct_rules import DirectRules


class ChainFailure(CniError):
    """A delegate of `chain` failed its ADD. The cause may be a MAC or a device that a dead container still holds."""

    def __init__(self, error: DelegateError, chain: Chain) -> None:
        super().__init__(error.code, error.msg, error.details)
        self.caused_like(error)
        self.chain = chain


class AddressShortage(ChainFailure):
    """The delegate failed, as far as can be told, because its IPAM plugin had no address to give."""


class ChoiceRefused(CniError):
    """host-local refused an address that the probe had chosen, or found the part of its pool that it was shown full."""


class UnwrappedAddressClash(CniError):
    """host-local leased an address that a live container has, which was added without cni-order."""

    cause = "address-taken"


class Delegation:
    """Runs the delegates for one attempt of an ADD."""

    def __init__(
        self,
        context: Context,
        request: Request,
        draft: Draft,
        chosen_ips: frozenset[str],
        reason_to_run_plugins: str | None,
        *,
        whole_pools: bool,
    ) -> None:
        """Prepare to run the chains of the draft's record.

        `chosen_ips` are the addresses that we, not host-local, have chosen. With a `reason_to_run_plugins`, there are
        no direct rules. With `whole_pools`, host-local is shown all of its ranges, however many there are.
        """
        self._whole_pools = whole_pools
        self._context = context
        self._request = request
        self._draft = draft
        self._chosen_ips = chosen_ips
        self._reason_to_run_plugins = reason_to_run_plugins
        self._direct_rules: DirectRules | None = None
        self._probed_ips: Mapping[str, Sequence[str]] = {}

    def run_chains(self, probed_ips: Mapping[str, Sequence[str]]) -> None:
        """ADD every delegate of every chain. Afterwards the draft's record has their results, and their rules stand.

        `probed_ips` has the addresses that a delegate is to ask host-local for, by the delegate's path.
        """
        self._probed_ips = probed_ips
        self._preload_later_steps()
        chains = self._draft.record.chains
        has_rules = any(delegate.rules for chain in chains for delegate in chain.delegates)
        if has_rules and not self._reason_to_run_plugins:
            from .direct_rules import DirectRules  # Many networks have no such rules.

            self._direct_rules = DirectRules(self._context, self._draft.record)
        for chain_index, chain in enumerate(chains):
            for _ in chain.delegates:
                self._add_next_delegate(chain_index)
        self._write_queued_rules()

    def _preload_later_steps(self) -> None:
        """Have the modules that ADD needs later imported while the first delegate runs."""
        modules = ["host.lan", "host.loopback", "records.cache"]
        if self._request.settings.host_link:
            modules.append("hostlink.creation")
        self._context.load_meanwhile(modules)

    def _add_next_delegate(self, chain_index: int) -> None:
        """ADD a chain's next delegate, put its result in the record, and see that nobody else has the addresses."""
        draft = self._draft
        chains = list(draft.record.chains)
        chain = chains[chain_index]
        delegate = chain.delegates[chain.added]
        with self._keeping_place_in_pool(delegate, chain):
            delegate, result = self._add_delegate(delegate, chain)
        if delegate.reason:
            who_wrote = who_wrote_rules(delegate.direct, delegate.reason)
            self._context.log.debug(f"{delegate.path} ({delegate.type} on {chain.ifname}): {who_wrote}")
        if chain.result and not versions.at_least(delegate.version, "0.3.0"):
            result = with_earlier_result(result, chain.result, chain.ifname, self._context.host, draft.netns)

        delegates = list(chain.delegates)
        delegates[chain.added] = delegate
        advanced = replace(chain, delegates=tuple(delegates), added=chain.added + 1, result=result)
        if delegate.has(known.TAKES_A_DEVICE) and draft.netns:
            advanced = replace(advanced, device=_lent_device(draft.netns, chain.ifname))
        chains[chain_index] = advanced
        draft.record = replace(draft.record, chains=tuple(chains))

        new_ips = result.ips - chain.ips
        if new_ips and advanced.has(known.LEASES_IN_FILES):
            self._refuse_addresses_of_unwrapped(new_ips)
        draft.settle_clashes(draft.record.ips)

    def _keeping_place_in_pool(self, delegate: Delegate, chain: Chain) -> AbstractContextManager[None]:
        """A context in which leasing an address of our choice doesn't move host-local's place in its pool."""
        if not self._chosen_ips or not delegate.has(known.LEASES_IN_FILES):
            return nullcontext()
        from ..live.leases import keeping_place_in_pool  # Most addresses are host-local's own choice.
        from ..objects.owner import lease_folder

        return keeping_place_in_pool(lease_folder(chain), self._chosen_ips, self._context.timeout)

    def _refuse_addresses_of_unwrapped(self, ips: frozenset[str]) -> None:
        """Raise UnwrappedAddressClash if a live, unwrapped container on the same wire has one of these addresses.

        Such a container has no claims, so it is looked for in the runtime's cache.
        """
        from ..records.cache import having  # `Delegation` loaded it while the first delegate ran.

        record = self._draft.record
        for entry in having(ips, record.attachment.network, self._context.store):
            from .clashes import address_shared_with_unwrapped  # Few ADDs meet any, and it loads the teardown.

            if ip := address_shared_with_unwrapped(self._context, record, entry):
                # Undoing a delegate that has not run would take the rules that name the other container's address.
                chains_run = [replace(chain, delegates=chain.delegates[: chain.added]) for chain in record.chains]
                self._draft.record = replace(record, chains=tuple(chain for chain in chains_run if chain.delegates))
                raise UnwrappedAddressClash(
                    INVALID_CONFIG,
                    f"{ip} was leased while {entry.attachment}, which isn't wrapped, has it on the same bridge or "
                    "master; keep the two pools apart, or if a lease was lost run "
                    f"cni-order adopt {entry.attachment.network} and repair",
                )

    def _add_delegate(self, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
        """ADD one delegate, by its plugin or by direct rules. Returns the delegate to record, and its result."""
        if not delegate.rules:
            if not delegate.is_stock:  # It may look at the rules, or add to them.
                self._write_queued_rules()
            return self._run_plugin(delegate, chain)
        if self._reason_to_run_plugins:
            return self._run_plugin(replace(delegate, reason=self._reason_to_run_plugins), chain)
        assert self._direct_rules
        return self._add_by_verdict(self._direct_rules, delegate, chain)

    def _add_by_verdict(self, direct_rules: DirectRules, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
        """Queue a delegate's rules if its plugin is known to write the same as we do, and otherwise run the plugin.

        If there is no verdict on that yet, the plugin is run and its rules are compared with ours.
        """
        if any(queued.ifname != chain.ifname for queued in direct_rules.queued):
            # What goes to the top of a firewall chain must stand before what an earlier interface put there.
            self._write_queued_rules()
        case = direct_rules.look_up(delegate, chain)
        verdict = case.verdict
        if not verdict:
            self._write_queued_rules()
            with direct_rules.comparison_lock(delegate):
                verdict = case.reread_verdict()  # Another ADD may have compared them while this one waited.
                if not verdict:
                    baseline = direct_rules.list_baseline(delegate, chain)
                    delegate, result = self._run_plugin(delegate, chain)
                    reason = direct_rules.compare(case, delegate, chain, result, baseline)
                    return replace(delegate, reason=reason), result
        if verdict.reason_to_run_plugin:
            self._write_queued_rules()
            return self._run_plugin(replace(delegate, reason=verdict.reason_to_run_plugin), chain)

        if delegate.has(known.MAKES_INTERFACE):  # The plugin still has to make that, but it needn't masquerade.
            accepted, result = self._run_plugin(replace(delegate, config=without(delegate.config, ["ipMasq"])), chain)
            version = accepted.version
        else:
            assert chain.result
            result, version = chain.result, verdict.version
        delegate = replace(delegate, version=version, direct=True, reason="the plugin has been seen to write the same")
        direct_rules.queue(case, delegate, chain, result)
        return delegate, result

    def _write_queued_rules(self) -> None:
        """Write the direct rules that are queued, if any, once the record is saved and their addresses are claimed."""
        if self._direct_rules and self._direct_rules.queued:
            self._draft.save()
            self._direct_rules.write_queued()

    def _run_plugin(self, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
        """Run a delegate's plugin. Returns the delegate, with the version and back end that it used, and its result.

        If the plugin fails, this raises ChainFailure or AddressShortage.
        """
        # A teardown must know what may have run, and which addresses this delegate may write rules for.
        if chain.ips or any(recorded.added for recorded in self._draft.record.chains):
            self._draft.save()
        try:
            if delegate.rules is known.MAPS_PORTS:
                from ..live.localnet import add_portmap  # Many containers have no host port.

                delegate, result = add_portmap(self._context, self._draft.record, delegate, chain)
            elif delegate.path in self._probed_ips or self._shows_part_of_pool(delegate):
                delegate, result = self._add_with_our_choice(delegate, chain)
            else:
                delegate, result = self._delegates.add(delegate, chain, self._request.parameters.netns)
        except DelegateError as error:
            _name_disabled_ipv6(error, delegate)
            if _may_mean_no_address(delegate, error.said):
                raise AddressShortage(error, chain) from error
            raise ChainFailure(error, chain) from error
        if delegate.rules in (known.MASQUERADES, known.MAPS_PORTS):
            delegate = replace(delegate, backend=self._backend_used(delegate, replace(chain, result=result)))
        return delegate, result

    def _shows_part_of_pool(self, delegate: Delegate) -> bool:
        """Whether the delegate's host-local is to be shown only some of the ranges that reservations have left."""
        return bool(self._request.settings.workloads) and not self._whole_pools and delegate.has_many_ranges

    def _add_with_our_choice(self, delegate: Delegate, chain: Chain) -> tuple[Delegate, Result]:
        """Run a delegate's ADD, asking for what the probe chose and showing few ranges. The record has neither."""
        from ..config.ranges import asking_for  # The probe or `workloads` has loaded it.

        probed_ips = self._probed_ips.get(delegate.path, ())
        asking = asking_for(delegate, probed_ips)
        shows_part = self._shows_part_of_pool(delegate)
        if shows_part:
            from .pool_window import with_next_ranges  # Few networks have so many reservations.

            asking = with_next_ranges(asking, chain, replace(self._request, netconf=asking.config).requested_ips)
        try:
            accepted, result = self._delegates.add(asking, chain, self._request.parameters.netns)
        except DelegateError as error:
            names_one = any(ip in error.said.split() for ip in probed_ips)
            is_refused = names_one and known.error_says(error.said, known.REQUEST_REFUSED)
            if is_refused or (shows_part and known.error_says(error.said, known.NO_ADDRESS)):
                raise ChoiceRefused(error.code, error.msg, error.details) from error
            raise
        return replace(delegate, version=accepted.version), result

    def _backend_used(self, delegate: Delegate, chain: Chain) -> str:
        """The firewall back end in which a delegate has just written its rules."""
        from ..live.backends import backend_in_use  # Most ADDs write direct rules, and run no such delegate.
        from ..objects.owner import owner_of

        owner = owner_of(self._request.attachment.container_id, chain)
        return backend_in_use(owner, delegate, self._context.host) or known.IPTABLES

    @cached_property
    def _delegates(self) -> Delegates:
        """The caller of plugins for this attachment. It remembers which versions each of them speaks."""
        return self._context.delegates(self._draft.record)


def _name_disabled_ipv6(error: DelegateError, delegate: Delegate) -> None:
    """Add the setting at fault to the error of a gateway that was refused an address because IPv6 is off."""
    is_gateway = delegate.is_bridge_gateway or delegate.has(known.HOST_IS_GATEWAY)
    if not is_gateway or not known.error_says(error.said, known.ADDRESS_REFUSED):
        return
    from ..host.ipv6 import why_disabled  # Few ADDs fail so.

    has_ipv6 = any(subnet.version == 6 for subnet, _, _ in declared_pools(delegate))
    if has_ipv6 and (disabled := why_disabled(delegate.bridge)):
        cause, remedy = disabled
        error.msg += f"; {cause}: {remedy}"


def _may_mean_no_address(delegate: Delegate, said: str) -> bool:
    """Whether a delegate's error message may mean that its IPAM plugin had no address to give.

    Nobody knows how a third party's IPAM plugin says so. With one, any error may, unless it is about the interface.
    """
    if known.error_says(said, known.NO_ADDRESS):
        return True
    if not delegate.ipam_type or known.is_stock(delegate.ipam_type):
        return False
    return not known.error_says(said, known.NO_INTERFACE)


def _lent_device(netns: Netns, ifname: str) -> LentDevice | None:
    """The host's device that host-device has just moved into the container. Its name on the host is in its alias.

    It is None for a device with a DPDK driver, which has no interface.
    """
    from ..host.rtnetlink import Rtnetlink  # `Delegation` loaded it while the first delegate ran.

    link = Rtnetlink(netns).link(ifname)
    if not link or not is_ifname(link.alias):
        return None
    return LentDevice(link.alias, physical=not link.kind)
