"""Which address each runtime will report, foreseen from the configs alone. Pure.

Each chain gets an imagined result, with one address for each subnet in its IPAM config. Those are then ordered by the
very code that ADD uses.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...config.chains import Chain, Delegate, declared_pools
from ...config.settings import Settings
from ...findings import ERROR, NOTE, WARNING, Finding
from ...known import plugins as known
from ...known.runtimes import (
    FIRST_IFNAME,
    reported_interfaces,
)
from ...ordering import Ordered, order
from ...spec.addresses import Cidr
from ...spec.errors import ConfigError
from ...spec.results import Address, Interface, Result
from ...spec.value import replace
from .loading import Conflist, at

_UNKNOWN = Cidr.parse("0.0.0.0/0")  # Stands for whatever dhcp, or a plugin that we don't know, will give.


def forecast(conflist: Conflist) -> Iterator[Finding]:
    """Findings from ordering an imagined result: which address runtimes will report, and what can't work with it."""
    if not conflist.ours or not conflist.chains:
        return
    plugin, settings = next(iter(conflist.ours.items()))
    try:
        ordered = _ordered(conflist, settings, hopeful=True)
    except ConfigError as error:
        yield _unmatched_primary_finding(conflist, plugin, error)
        return
    if not conflist.definition:
        yield from _check_primary_is_reported(plugin, settings, ordered)
    if settings.host_link:
        yield from _check_link_is_possible(conflist, plugin, ordered)
    if not conflist.problems:
        yield _multus_address_note(conflist) if conflist.definition else _reported_address_note(conflist)


def _multus_address_note(conflist: Conflist) -> Finding:
    """The note that says whose address Multus will list for a definition in a pod's network-status annotation."""
    ifnames = dict.fromkeys(ifname for ifname, _ in _reported_addresses(conflist, hopeful=True))
    listed = f"the address of its {' and '.join(ifnames)}" if ifnames else f"no address for its {conflist.ifname}"
    return Finding("reported-address", NOTE, f"a pod's network-status lists {listed}; the pod's own IP doesn't change")


def _reported_address_note(conflist: Conflist) -> Finding:
    """The note that says whose address each runtime will report, or "unknown" where a third-party plugin decides."""
    at_best = reported_interfaces(_reported_addresses(conflist, hopeful=True))
    at_worst = reported_interfaces(_reported_addresses(conflist, hopeful=False))
    choices = []
    for runtime, ifname in at_best.items():
        if ifname == at_worst[runtime]:
            choices.append(f"{runtime} {ifname or 'none'}")
        else:
            choices.append(f"{runtime} unknown")
    return Finding("reported-address", NOTE, "the address reported is that of: " + ", ".join(choices))


def reported_ifnames(conflist: Conflist) -> set[str]:
    """The interfaces whose addresses cni-order's result is expected to have."""
    return {name for name, _ in _reported_addresses(conflist, hopeful=True)}


def primary_may_be_on_bridge(conflist: Conflist, settings: Settings) -> bool:
    """Whether the primary interface may be on a bridge. A plugin that we don't know may use one, as flannel does."""
    try:
        primary = _ordered(conflist, settings, hopeful=True).primary
    except ConfigError:
        return False
    primaries = (chain for chain in conflist.chains if (chain.ifname, True) == primary)
    return any(chain.has(known.ON_A_BRIDGE) or not chain.has(known.MAKES_INTERFACE) for chain in primaries)


def _reported_addresses(conflist: Conflist, *, hopeful: bool) -> list[tuple[str, int]]:
    """The interface and IP version of each address that cni-order's result is expected to have, in order.

    `hopeful` assumes that a third-party plugin gives an address.
    """
    settings = next(iter(conflist.ours.values()))
    try:
        ordered = _ordered(conflist, settings, hopeful=hopeful)
    except ConfigError:
        return []
    result = ordered.full if settings.report_secondaries else ordered.primary_only
    return [(address.interface[0], address.cidr.version) for address in result.addresses]


def _ordered(conflist: Conflist, settings: Settings, *, hopeful: bool) -> Ordered:
    """Order the chains' imagined results as ADD would. Raises ConfigError if nothing matches `primary`.

    `hopeful` assumes that a third-party plugin gives an address.
    """
    parts = [_imagined_result(chain, hopeful) for chain in conflist.chains]
    # An imagined address stands for its whole subnet, so a narrower preference matches it too.
    subnets = [address.cidr for part in parts for address in part.addresses if address.cidr != _UNKNOWN]
    widened = []
    for wanted in settings.primary.subnets:
        overlapping = (subnet for subnet in subnets if subnet.is_within([wanted]) or wanted.is_within([subnet]))
        widened.append(next(overlapping, wanted))
    return order(parts, replace(settings.primary, subnets=tuple(widened)), conflist.ifname)


def _imagined_result(chain: Chain, hopeful: bool) -> Result:
    """The result that the chain is expected to give, with each of its subnets standing for an address in it.

    A plugin that we don't know may bring its own IPAM, as flannel does. `hopeful` assumes that it does.
    """
    subnets = []
    for delegate in chain.delegates:
        if delegate.ipam_type:
            subnets += [subnet for subnet, _, _ in declared_pools(delegate)] or [_UNKNOWN]
    if hopeful and not all(delegate.is_stock or delegate.ipam_type for delegate in chain.delegates):
        subnets.append(_UNKNOWN)
    interface = Interface({"name": chain.ifname, "sandbox": "/"})
    others = [Interface({"name": delegate.bridge}) for delegate in chain.delegates if delegate.bridge]
    if chain.has(known.SETS_LO):
        others.append(Interface({"name": "lo", "sandbox": "/"}))
    return Result((interface, *others), tuple(Address(subnet, None, interface.key, {}) for subnet in subnets))


def _unmatched_primary_finding(conflist: Conflist, plugin: Delegate, error: ConfigError) -> Finding:
    """The finding for a `primary` that matches nothing imagined. It is milder where we can't foresee the result."""
    text = at(plugin, error.fault)
    strangers = [member.type for member in conflist.members if not member.is_stock]
    addresses = (address for chain in conflist.chains for address in _imagined_result(chain, True).addresses)
    if error.path == "primary.subnets" and (strangers or any(address.cidr == _UNKNOWN for address in addresses)):
        return Finding("reported-address", NOTE, "the address reported is unknown: it depends on what ADD leases")
    if strangers:
        return Finding("primary-unmatched", WARNING, text, f"correct it, unless {strangers[0]} makes that one")
    return Finding("primary-unmatched", ERROR, text, "correct it, or remove it")


def _check_primary_is_reported(plugin: Delegate, settings: Settings, ordered: Ordered) -> Iterator[Finding]:
    """Warnings for runtimes that won't report the primary address, or will fail for want of one on eth0."""
    if settings.report_secondaries:
        for name in ordered.sorting_before_primary:
            text = f"{at(plugin, 'secondaryAddresses')}: {name} sorts first, so Nomad and podman report it"
            yield Finding("primary-unreported", WARNING, text, 'rename it, or use "omit"')
    addresses = (ordered.full if settings.report_secondaries else ordered.primary_only).addresses
    if addresses and all(address.interface[0] != FIRST_IFNAME for address in addresses):
        text = f"{at(plugin, 'primary')}: containerd fails without an address on {FIRST_IFNAME}"
        remedy = 'use "secondaryAddresses": "report" there'
        if all(address.interface[0] != FIRST_IFNAME for address in ordered.full.addresses):
            text = f"{plugin.path or 'type'}: no plugin gives {FIRST_IFNAME} an address, without which containerd fails"
            remedy = f"for containerd, have a plugin with an ipam make {FIRST_IFNAME}"
        yield Finding("primary-unreported", WARNING, text, remedy)


def _check_link_is_possible(conflist: Conflist, plugin: Delegate, ordered: Ordered) -> Iterator[Finding]:
    """Findings if the primary interface can't have a host link: it has no address, or traffic would bypass the link."""
    where = at(plugin, "hostLink")
    if not ordered.primary_only.addresses:
        text = f"{where}: the primary interface gets no IPv4 or IPv6 address"
        yield Finding("link-impossible", ERROR, text, "give it an ipam")
    refused = {chain.ifname for chain in conflist.ours[plugin].chains if chain.obstacle_to_host_link}
    for chain in conflist.chains_up_to(plugin):
        if (chain.ifname, True) == ordered.primary and chain.obstacle_to_host_link:
            # A gateway before the wrapper leaves a link that works, though it isn't the only way to the host.
            severity = ERROR if chain.ifname in refused or chain.moves_routes else WARNING
            yield Finding("link-impossible", severity, f"{where}: {chain.obstacle_to_host_link}", "remove hostLink")
